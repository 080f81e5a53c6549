"""Strings, maps, sequences, optionals and bfloat16 as inputs and outputs."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import nnrt
from tests.encoded_models import CLASSIFIER, parse_graph, serialize_graph
from tests.frontends.onnx.comparison import create_onnxruntime_oracle
from tests.missing_peers import requires_onnxruntime

COLORS = np.array(["blue", "mauve", "red", "ochre", "mauve"], object)
BFLOAT16 = "g (bfloat16[n] x, float[n] y) => (bfloat16[n] z, float[n] rounded) <bfloat16 two = {16384}> "
BFLOAT16 += "{ z = Mul(x, two) half = Cast<to = 16>(y) rounded = Cast<to = 1>(half) }"


def assert_values_equal(actual, expected):
    """Compare Python types too, and the order of each dict."""
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape, repr(actual.tolist())) == (
            expected.dtype,
            expected.shape,
            repr(expected.tolist()),
        )
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_values_equal(*pair)
    else:
        assert repr(actual) == repr(expected)


def check_classifier(runtime, colors=COLORS):
    assert_values_equal(list(runtime.execute([colors])), create_onnxruntime_oracle(parse_graph(CLASSIFIER))([COLORS]))


@pytest.mark.parametrize("colors", [COLORS, COLORS.astype(str), COLORS.astype(bytes), COLORS.astype("T"), list(COLORS)])
def test_strings_and_maps_have_the_python_types_of_onnx_runtime(colors):
    check_classifier(nnrt.Runtime(serialize_graph(CLASSIFIER)), colors)


def test_strings_and_maps_survive_pickling_caching_and_saving(tmp_path):
    source = serialize_graph(CLASSIFIER)
    check_classifier(runtime := nnrt.Runtime(source, cache_dir=tmp_path / "cache"))
    check_classifier(cached := nnrt.Runtime(source, cache_dir=tmp_path / "cache"))
    assert (cached.plan_count, cached.outputs) == (0, runtime.outputs)
    check_classifier(pickle.loads(pickle.dumps(runtime)))
    assert_values_equal(list(pickle.loads(pickle.dumps(runtime.execute(COLORS)))), list(runtime.execute(COLORS)))

    proto = parse_graph(CLASSIFIER)
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([1, 2, 3]), "scale"))
    onnx.save(proto, tmp_path / "external.onnx", save_as_external_data=True, size_threshold=0)
    for index, model in enumerate(map(nnrt.load, (source, tmp_path / "external.onnx"))):
        (directory := tmp_path / str(index)).mkdir()
        model.save(directory / "saved.onnx")
        check_classifier(nnrt.Runtime(directory / "saved.onnx"))


def test_streams_convert_each_frame():
    stream = nnrt.Runtime(serialize_graph(CLASSIFIER)).stream()
    labels, maps, _ = stream.execute_many(COLORS[:4].reshape(2, 2))
    assert (labels[1].tolist(), maps[1]) == (["warm", "cold"], stream.execute(COLORS[2:4])[1])


def test_strings_are_compared_and_moved():
    proto = parse_graph("""g (string[n] a, string[n] b) => (string[m] y) <string[1] fill = {"same"}>
        { is_equal = Equal(a, b) merged = Where(is_equal, fill, a) y = Concat<axis = 0>(merged, b) }""")
    (y,) = nnrt.Runtime(proto.SerializeToString()).execute([["p", "q"], ["p", "r"]])
    assert y.tolist() == ["same", "q", "p", "r"]


@pytest.mark.parametrize(("type_name", "dtype"), [("float", "f4"), ("int8", "i1"), ("bool", "?"), ("double", "f8")])
def test_sequences_of_any_length_rank_and_shapes_pass_through(type_name, dtype):
    proto = parse_graph(f"""g (seq({type_name}[]) items, {type_name}[] x) => (seq({type_name}[]) y, int64 count)
        {{ y = SequenceInsert(items, x) count = SequenceLength(items) }}""")
    runtime = nnrt.Runtime(proto.SerializeToString())
    for shapes in ([(3,), (0,), (2,)], [(2, 3), (1, 1)], [(), ()], [(4,)], [(5,), (1,), (2,), (2,)]):
        *items, x = (np.asarray(np.arange(np.prod(shape)).reshape(shape) % 3, dtype) for shape in shapes)
        assert_values_equal(list(runtime.execute([items, x])), [[*items, x], np.array(len(items))])


def test_empty_optionals_are_none():
    runtime = nnrt.Runtime(
        serialize_graph("""
        g (bool flag, float[n] x, optional(seq(float[])) items) => (optional(float[n]) y, optional(seq(float[])) copy) {
            y = If(flag) <
                then_branch = a () => (optional(float[n]) full) { full = Optional(x) },
                else_branch = b () => (optional(float[n]) empty) { empty = Optional<type = float[n]>() }>
            copy = Identity(items)
        }""")
    )
    x = np.float32([1, 2])
    assert_values_equal(list(runtime.execute([True, x, [x]])), [x, [x]])
    assert_values_equal(list(runtime.execute([False, x, []])), [None, []])
    assert_values_equal(list(runtime.execute([False, x])), [None, None])


def test_bfloat16_is_rounded_where_it_is_cast_or_returned(tmp_path):
    y = np.float32([1.00390625, 1.01171875, -3.4e38, np.inf, np.nan, 1e-40, 0.1])
    x = y.astype(ml_dtypes.bfloat16)
    for _ in range(2):  # The second runtime reads its specs from the cache.
        z, rounded = nnrt.Runtime(serialize_graph(BFLOAT16), cache_dir=tmp_path).execute([x, y])
        assert_values_equal(z, x + x)
        assert_values_equal(rounded, x.astype("f4"))


@pytest.mark.parametrize(
    ("graph", "call", "message"),
    [
        (CLASSIFIER, lambda runtime: runtime.execute([np.ones(2)]), "'color' must be strings, got float64"),
        (CLASSIFIER, lambda runtime: runtime.execute([None]), "'color' is missing"),
        (CLASSIFIER, lambda runtime: runtime.execute(COLORS, out={"label": COLORS}), "out for 'label' must be None"),
        (CLASSIFIER, lambda runtime: runtime.stream({"echo": "color"}), "must be a plain numeric tensor"),
        ("g (seq(float[]) x) => (seq(float[]) y) { y = Identity(x) }", lambda r: r.execute({"x": 1}), "list of arrays"),
        ("g (seq(float[]) x) => (seq(float[]) y) { y = Identity(x) }", lambda r: r.execute([[1, [2]]]), "one rank"),
        ("g (string[1] x) => (float[1] y) { y = Cast<to = 1>(x) }", None, "strings are supported only"),
        ("g (float[1] x) => (string[1] y) { y = Identity(x) }", None, "expected strings"),
    ],
)
def test_invalid_use_is_an_error(graph, call, message):
    with pytest.raises(nnrt.Error, match=message):
        call(nnrt.Runtime(serialize_graph(graph)))


@requires_onnxruntime
@pytest.mark.parametrize(
    ("graph", "is_suggested"),
    [
        ("g (float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.Inverse(x) }", True),
        ("g (float[2] x) => (float[2] y) { y = com.microsoft.Missing(x) }", False),
        ("g (string[2] x) => (string[2] y) { y = StringNormalizer(x) }", False),
        ("g (float[2, 2] x, seq(string[]) z) => (float[2, 2] y) { y = com.microsoft.Inverse(x) }", False),
    ],
)
def test_onnx_runtime_device_is_suggested_only_if_it_would_work(graph, is_suggested):
    proto = parse_graph(graph)
    proto.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(nnrt.UnsupportedError) as error:
        nnrt.Runtime(proto.SerializeToString())
    assert ("OnnxRuntimeDevice" in str(error.value)) == is_suggested
