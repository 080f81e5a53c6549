"""Reading ONNX files: weight storage, external data and the errors for malformed files."""

import contextlib
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import nnrt
from nnrt import extensions
from nnrt.frontends.onnx import read_model
from nnrt.io.model_source import ModelSource
from tests.frontends.onnx.comparison import (
    build_single_node_model,
    choose_random,
    compare_with_oracle,
    make_float32,
    parse_model,
)
from tests.support import assert_outputs_close, generate_normal

X, W = generate_normal(2, 64), generate_normal(64, 32)


def _write_external_data_model(directory, location="weights.bin"):
    proto, _ = build_single_node_model("MatMul", X, W)
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, directory / "model.onnx", save_as_external_data=True, location="weights.bin")
    proto.graph.initializer[0].external_data[0].value = location
    (directory / "model.onnx").write_bytes(proto.SerializeToString())
    return directory / "model.onnx"


def _assert_multiplies(source):
    assert_outputs_close(nnrt.Runtime(source).execute([X]), [X @ W])


def test_weights_are_views_of_the_file(tmp_path):
    weights = generate_normal(2048, 1024)
    inner = helper.make_node("Constant", [], ["r"], value=numpy_helper.from_array(-weights))
    branch = helper.make_graph([inner], "branch", [], [helper.make_empty_tensor_value_info("r")])
    proto, _ = build_single_node_model("If", True, then_branch=branch, else_branch=branch)
    proto.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(proto, tmp_path / "model.onnx")
    nnrt.load(tmp_path / "model.onnx")
    tracemalloc.start()
    model = nnrt.load(tmp_path / "model.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes / 20
    initializers = [x.value for x in model.main.operands if x.name == "w"]
    assert_outputs_close([*initializers, model.referenced[1].operations[0].attributes["value"]], [weights, -weights])


def test_inlined_external_data_is_read_from_the_model_file(tmp_path):
    proto = onnx.load(_write_external_data_model(tmp_path))
    assert proto.graph.initializer[0].HasField("data_location")
    _assert_multiplies(proto.SerializeToString())


def test_external_data_offset_may_exceed_four_gigabytes(tmp_path):
    path, offset = _write_external_data_model(tmp_path), (1 << 32) + 3
    proto = onnx.load(path, load_external_data=False)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == "offset").value = str(offset)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(nnrt.ModelError, match="outside the 8192 bytes"):
        nnrt.load(path)
    with (tmp_path / "weights.bin").open("wb") as file:
        file.seek(offset)
        file.write(W.tobytes())
    _assert_multiplies(path)
    with pytest.raises(nnrt.ModelError, match="from its path"):
        nnrt.load(path.read_bytes())


@pytest.mark.parametrize(
    "location", ["../weights.bin", "sub/../../weights.bin", "{}/weights.bin", "link", "up/weights.bin"]
)
def test_external_data_is_confined_to_the_model_directory(tmp_path, location):
    _write_external_data_model(tmp_path)
    path = _write_external_data_model(tmp_path / "model", location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "weights.bin")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(nnrt.ModelError, match="outside the model's directory"):
        nnrt.load(path)


@pytest.mark.parametrize("location", ["missing.bin", ".", "a\0b", "x" * 5000])
def test_external_data_must_be_a_file(tmp_path, location):
    with pytest.raises(nnrt.ModelError):
        nnrt.load(_write_external_data_model(tmp_path, location))


def test_external_data_works_through_the_links_of_a_hub_cache(tmp_path):
    snapshot = _write_external_data_model(tmp_path / "snapshots" / "main" / "onnx").parent
    (tmp_path / "blobs").mkdir()
    for name, digest in (("model.onnx", "1a"), ("weights.bin", "2b")):
        (snapshot / name).rename(tmp_path / "blobs" / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    _assert_multiplies(snapshot / "model.onnx")


def build_hub_cache(cache_directory, shared_names):
    """Return the model's path in a Hugging Face cache whose shared blob store holds the files in `shared_names`."""
    repository, store = cache_directory / "models--owner--name", cache_directory / "blobs"
    model_path = _write_external_data_model(repository / "snapshots" / "main")
    (repository / "blobs").mkdir()
    store.mkdir()
    (store / ".huggingface-shared-blobs").write_text("1\n")
    for name, digest in (("model.onnx", "1a" * 32), ("weights.bin", "2b" * 32)):
        blob_path = model_path.with_name(name).rename(repository / "blobs" / digest)
        model_path.with_name(name).symlink_to(f"../../blobs/{digest}")
        if name in shared_names:
            (store / digest[:2]).mkdir()
            blob_path.rename(store / digest[:2] / digest)
            blob_path.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return model_path


@pytest.mark.parametrize("shared_names", [["model.onnx"], ["weights.bin"], ["model.onnx", "weights.bin"]])
def test_external_data_loads_from_shared_blob_store(tmp_path, shared_names):
    _assert_multiplies(build_hub_cache(tmp_path, shared_names))


@pytest.mark.parametrize("target", ["weights.bin", "hub/weights.bin", "hub/other/blobs/weights.bin", "blobs/2b/2b"])
def test_blob_link_that_leaves_the_cache_stores_is_refused(tmp_path, target):
    model_path = build_hub_cache(tmp_path / "hub", ["model.onnx"])
    blob_path, target_path = model_path.with_name("weights.bin").resolve(), tmp_path / target
    target_path.parent.mkdir(parents=True, exist_ok=True)
    blob_path.rename(target_path)
    blob_path.symlink_to(target_path)
    with pytest.raises(nnrt.ModelError, match="outside the model's directory"):
        nnrt.load(model_path)


def test_shared_blob_store_requires_its_marker(tmp_path):
    model_path = build_hub_cache(tmp_path, ["weights.bin"])
    (tmp_path / "blobs" / ".huggingface-shared-blobs").unlink()
    with pytest.raises(nnrt.ModelError, match="outside the model's directory"):
        nnrt.load(model_path)


def test_external_data_directory_applies_to_in_memory_model(tmp_path):
    source = ModelSource.open(_write_external_data_model(tmp_path).read_bytes())
    _assert_multiplies(read_model(source, external_data_directory=tmp_path))
    assert [file.path for file in source.external_files.values()] == [tmp_path / "weights.bin"]
    escaping_source = ModelSource.open(_write_external_data_model(tmp_path / "inner", "../weights.bin").read_bytes())
    with pytest.raises(nnrt.ModelError, match="outside the model's directory"):
        read_model(escaping_source, external_data_directory=tmp_path / "inner")


@pytest.mark.parametrize("length", [{}, {"length": "0"}])
@pytest.mark.parametrize("element_type", [TensorProto.INT8, TensorProto.INT4, TensorProto.FLOAT4E2M1])
def test_unspecified_external_data_length_follows_from_shape(tmp_path, element_type, length):
    values = np.array([1, -2, 3]).astype(helper.tensor_dtype_to_np_dtype(element_type))
    tensor = numpy_helper.from_array(values, "w")
    (tmp_path / "weights.bin").write_bytes(tensor.raw_data + b"trailing bytes")
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": "weights.bin", **length}.items():
        tensor.external_data.add(key=key, value=value)
    proto = parse_model("g (float[3] x) => (float[3] y) { c = Cast<to = 1>(w)  y = Add(x, c) }", opset=23)
    proto.graph.initializer.append(tensor)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    assert_outputs_close(
        nnrt.Runtime(tmp_path / "model.onnx").execute([make_float32(0, 0, 0)]), [make_float32(1, -2, 3)]
    )


def test_tar_magic_inside_a_model_is_accepted():
    proto, _ = build_single_node_model("MatMul", X, W)
    proto.doc_string = "#" * 400
    data = bytearray(proto.SerializeToString())
    data[257:262] = b"ustar"
    _assert_multiplies(data)


def test_an_initializer_that_is_an_input_is_its_default():
    text = "g (float[2] w, float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Sub(x, w) }"
    runtime = nnrt.Runtime(parse_model(text).SerializeToString())
    assert [(spec.name, spec.optional) for spec in runtime.inputs] == [("x", False), ("w", True)]
    assert_outputs_close(runtime.execute({"x": make_float32(5, 5), "w": make_float32(0, 1)}), [make_float32(5, 4)])
    assert_outputs_close(runtime.execute([make_float32(5, 5)]), [make_float32(4, 3)])
    assert [spec.name for spec in nnrt.load(parse_model(text, 8, ir_version=3).SerializeToString()).inputs] == ["x"]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_match_onnxruntime(indices):
    proto = parse_model("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(make_float32(7, 8), "w"), numpy_helper.from_array(np.array(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    compare_with_oracle(proto, [generate_normal(2, 3)])


def test_nodes_out_of_order_are_sorted():
    proto = parse_model("""g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] r) { r = Neg(b) }, else_branch = e () => (float[2] r) { r = Abs(x) }>
        b = Exp(a)  a = Sin(x) }""")
    assert_outputs_close(
        nnrt.Runtime(proto.SerializeToString()).execute([make_float32(1, 2), True]),
        [-np.exp(np.sin(make_float32(1, 2)))],
    )


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(z)", "'z' is not a graph input"),
        ("y = Neg(x)  y = Abs(x)", "defined twice"),
        ("y = Neg(z)  z = Abs(y)", "its own output"),
        ("[adder] y = Add(x)", "Add 'adder': expected at least 2 inputs, got 1"),
        ('y = Add(x, "")', "input 'B' is missing"),
        ("y = Concat(x)", "attribute 'axis' is missing"),
        ("y = Concat<axis = 0.5>(x)", "wrong type"),
        ("y = Neg<axis = 0>(x)", "no attribute 'axis'"),
        ("[joiner] y = Concat<axis = 3>(x)", "joiner: axis 3 is out of range"),
        ("y = Cast<to = 999>(x)", "999 is not a tensor type"),
        ("y = SequenceLength(x)", "expected a sequence"),
        ('y = local.F(x) } <domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x)', "itself"),
    ],
)
def test_invalid_graph_raises_descriptive_error(nodes, message):
    with pytest.raises(nnrt.ModelError, match=message):
        nnrt.Runtime(parse_model(f"g (float[2] x) => (float[2] y) {{ {nodes} }}").SerializeToString())


def test_exponential_function_inlining_exceeds_operation_limit():
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    levels = [f"{header} F{n} (x) => (y) {{ t = local.F{n + 1}(x)  y = local.F{n + 1}(t) }}" for n in range(40)]
    levels.append(f"{header} F40 (x) => (y) {{ y = Identity(x) }}")
    text = "g (float[2] x) => (float[2] y) { y = local.F0(x) } " + " ".join(levels)
    with pytest.raises(nnrt.Error, match=r"limits\.operations"):
        nnrt.Runtime(parse_model(text).SerializeToString())


def test_error_lists_all_unsupported_operators():
    proto = parse_model("""g (float[2] x, bool c, seq(string[1]) s) => (float[2] y) { a = local.First(x)  b = Unheard(a)
        y = If(c) <then_branch = t () => (float[2] r) { r = local.Second(b) }, else_branch = e ()
            => (float[2] r) { r = local.First(x) }> }""")
    with pytest.raises(nnrt.UnsupportedError, match=r"local\.First, Unheard, local\.Second, the input 's'"):
        nnrt.Runtime(proto.SerializeToString())
    with pytest.raises(nnrt.UnsupportedError, match="Add in opset 6"):
        nnrt.Runtime(parse_model("g (float[2] x) => (float[2] y) { y = Add(x, x) }", 6).SerializeToString())


def test_custom_domain_operator_uses_registered_extension():
    proto = parse_model('g (float[2] x) => (float[2] y) { y = local.Apply<name = "square">(x) }')
    extensions.register_extension("local.Apply", lambda x, name: x, lambda x, name: getattr(np, name)(x))
    try:
        assert_outputs_close(
            nnrt.Runtime(proto.SerializeToString()).execute([make_float32(2, 3)]), [make_float32(4, 9)]
        )
    finally:
        extensions.unregister_extension("local.Apply")


def test_truncated_file_is_rejected():
    data = build_single_node_model("MatMul", X, W)[0].SerializeToString()
    for size in (*range(1, 120), 5000, len(data) - 1):
        with pytest.raises(nnrt.ModelError):
            nnrt.load(data[:size])


def test_non_utf8_names_are_escaped():
    data = parse_model("g (float[2] xx) => (float[2] y) { y = Softmax<axis = 0>(xx) }").SerializeToString()
    assert nnrt.Runtime(data.replace(b"xx", b"x\xff")).execute({"x\\xff": make_float32(1, 1)})[0].tolist() == [0.5, 0.5]
    with pytest.raises(nnrt.ModelError, match="no attribute"):
        nnrt.load(data.replace(b"axis", b"ax\xffs"))


def _generate_attribute(rng, name, kind):
    numbers = [choose_random(rng, -2, -1, 0, 0, 1, 1, 2, 3, 2**40) for _ in range(rng.integers(5))]
    values = {
        AttributeProto.INT: (*numbers, 1)[0],
        AttributeProto.INTS: numbers,
        AttributeProto.FLOAT: choose_random(rng, 0.0, 0.5, -1.0, np.nan, np.inf),
        AttributeProto.FLOATS: list(map(float, numbers)),
        AttributeProto.STRING: choose_random(rng, "", "SAME_UPPER", "linear", "ij,jk", "LEFT", "TF"),
    }
    return [helper.make_attribute(name, values[kind], attr_type=kind)] if kind in values else []


def generate_random_node(rng, schema):
    """Return a node that matches `schema`, with random inputs and attributes."""
    arrays = []
    for _ in range(rng.integers(schema.min_input, min(schema.max_input, schema.min_input + 4) + 1)):
        shape = [choose_random(rng, 0, 1, 1, 2, 2, 2, 3) for _ in range(rng.integers(5))]
        arrays.append(rng.integers(-2, 4, shape).astype(choose_random(rng, "f4", "f4", "f4", "i8", "i8", "u1", "?")))
    outputs = int(rng.integers(schema.min_output, min(schema.max_output, 4) + 1))
    proto, input_arrays = build_single_node_model(
        schema.name, *arrays, opset=max(schema.since_version, 7), outputs=max(outputs, 1)
    )
    for name, attribute in schema.attributes.items():
        if attribute.required or rng.random() < 0.3:
            proto.graph.node[0].attribute.extend(_generate_attribute(rng, name, attribute.type.value))
    return proto, input_arrays


@pytest.mark.parametrize("seed", range(2))
def test_random_nodes_raise_only_nnrt_errors(seed):
    rng, success_count = np.random.default_rng(seed), 0
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            proto, input_arrays = generate_random_node(rng, schema)
            with contextlib.suppress(nnrt.Error):
                nnrt.Runtime(proto.SerializeToString(), threads=1).execute(input_arrays, timeout=10)
                success_count += 1
    assert success_count > 100
