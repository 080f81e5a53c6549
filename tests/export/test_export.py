"""Saved models, run by ONNX Runtime, against the NumPy interpreter."""

import itertools

import numpy as np
import onnx
import pytest

import nnrt
from nnrt import cond, fori_loop, ops, scan, trace, while_loop
from nnrt.devices.onnxruntime import import_onnxruntime
from nnrt.export import models
from nnrt.graph import Variable
from nnrt.ir.builder import emit
from nnrt.ir.operations.dynamic_quantization import fake_quantize
from nnrt.ir.operations.grid_sampling import grid_sample
from nnrt.ir.operations.suppression import non_max_suppression
from nnrt.ir.registry import DEFINITIONS
from nnrt.ir.variables import assign_variable, read_variable
from tests.ops import test_array_api
from tests.reference import run_model
from tests.trees import apply_trees, generate_features, generate_trees

rng = np.random.default_rng(1)
DTYPES = [np.dtype(code) for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]]
IMAGE = rng.normal(size=(2, 7, 6, 4)).astype(np.float32)
FILTERS = rng.normal(size=(3, 2, 2, 6)).astype(np.float32)
FLOAT32_ONLY = {"acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "erf", "sinh", "tan"}
ROWS = np.array([1, -1, 0, 1])


def create_session(path):
    onnx.checker.check_model(path, full_check=True)
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return import_onnxruntime().InferenceSession(path, options)


def run_saved_model(model, arrays, output_directory):
    model.save(output_directory / "model.onnx")
    session = create_session(output_directory / "model.onnx")
    return session.run(None, {x.name: np.asarray(array) for x, array in zip(model.inputs, arrays, strict=True)})


def assert_outputs_match(outputs, expected):
    for index, (actual, expected_output) in enumerate(zip(outputs, expected, strict=True)):
        if expected_output.dtype.kind == "f":
            tolerance = 1e-2 if expected_output.dtype == np.float16 else 2e-5
            np.testing.assert_allclose(
                actual, expected_output, tolerance, tolerance, err_msg=f"output {index}", strict=True
            )
        else:
            np.testing.assert_array_equal(actual, expected_output, f"output {index}", strict=True)


def check_round_trip(function, arrays, output_directory, symbolic=True):
    specs = [nnrt.TensorSpec(dtype=x.dtype, shape=[None if symbolic else n for n in x.shape]) for x in arrays]
    model = trace(function, *specs)
    expected = run_model(model, arrays)
    assert_outputs_match(run_saved_model(model, arrays, output_directory), expected)
    assert_outputs_match(run_model(nnrt.load(output_directory / "model.onnx"), arrays), expected)


def make_edge_values(dtype):
    if dtype.kind == "f":
        return np.array([0, 1, -1, 0.5, -2.5, 1.5, 1e-3, -0.3, 7, np.inf, -np.inf], dtype)
    if dtype.kind == "b":
        return np.array([True, False])
    info = np.iinfo(dtype)
    return np.append(np.array([0, 1, -1, 2, -2, 7, -7, 9, 64]).astype(dtype), np.array([info.min, info.max], dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_elementwise_operations_round_trip_in_every_dtype(dtype, tmp_path):
    def apply_operations(a, b):
        results = {f"to_{other}": a.astype(other) for other in DTYPES if dtype.kind != "f" or other.kind in "bf"}
        results["where"] = ops.where(a < b, a, b)
        for kind, definition in DEFINITIONS.items():
            if definition.is_elementwise and kind not in ("cast", "where", "quantize", "dequantize"):
                is_binary = getattr(definition.evaluate, "nin", None) == 2 or kind in ("pow", "truncate_divide")
                if dtype == np.float64 and kind in FLOAT32_ONLY:
                    continue
                try:
                    results[kind] = emit(kind, *(a, b)[: 1 + is_binary])
                except nnrt.ModelError:  # It is not defined for this type.
                    continue
        return results

    values = make_edge_values(dtype)
    check_round_trip(apply_operations, [values[:, None], values], tmp_path)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_axis_operations_round_trip_in_every_dtype(dtype, tmp_path):
    def apply_operations(x, rows):
        results = [ops.pad(x, [(1, 0), (0, 2)], value=1), x[rows], x.at[1, 1:3].set(1), x.at[rows[:2]].set(0)]
        if dtype != np.uint64:
            results += [x.max(0), x.min(), x.argmax(1), ops.top_k(x, 2)]
        if dtype.kind != "b":
            results += [x.sum(1), x.prod(0), x.cumsum(1), x.cumprod(0), x @ x.T, x.at[rows].add(2), x.at[rows].max(2)]
        return results

    check_round_trip(apply_operations, [rng.integers(0, 4, (3, 5)).astype(dtype), ROWS], tmp_path)


def test_dtype_without_kernel_is_rejected_with_source_line(tmp_path):
    model = trace(lambda x: ops.tan(x), np.zeros(2))
    with pytest.raises(nnrt.UnsupportedError, match=r"test_export.py:\d+: ONNX Runtime has no Tan for float64"):
        model.save(tmp_path / "model.onnx")


def build_window_operations(x):
    filters = FILTERS.astype(x.dtype) if x.dtype.kind == "f" else (FILTERS * 4).astype(x.dtype)
    results = [ops.max_pool(x, (2, 3), strides=2, pads=pads) for pads in ("same", "valid", [(2, 0), (1, 1)])]
    results += [ops.conv(x, filters, groups=2, strides=(2, 1), dilations=(1, 2), pads=p) for p in ("same", "valid")]
    for pads in (None, [(1, 0), (0, 1)], [(-1, 2), (0, -2)]):
        results.append(ops.conv_transpose(x, filters, groups=2, strides=(2, 3), dilations=(2, 1), pads=pads))
    if x.dtype.kind == "f":
        results += [ops.average_pool(x, (3, 2), strides=2, dilations=(1, 2), pads=p) for p in ("same", "valid")]
    return results


def build_quantization(x):
    scales, zero_points = np.float32([0.1, 0.2, 0.3, 0.05]), np.int32([1, 2, 3, 4])
    parameters = [
        (0.01, 3),
        (scales, zero_points),
        (scales, zero_points[:2, None, None, None]),
        (abs(x[0, 0, 0, 0]), 0),
    ]
    pairs = [(quantization, dtype) for quantization in parameters for dtype in ("i1", "u1", "i2", "i4")]
    quantized_tensors = [ops.quantize(x, *quantization, dtype=dtype) for quantization, dtype in pairs]
    return quantized_tensors, [
        ops.dequantize(quantized, *quantization)
        for quantized, (quantization, _) in zip(quantized_tensors, pairs, strict=True)
    ]


def capture_dequantized_values(quantized, n):
    dequantized = ops.dequantize(quantized, 0.1, 3)
    return [
        fori_loop(0, n[0], lambda _, x, y=y: x + y, ops.zeros(y.shape))
        for y in (dequantized, dequantized.T, dequantized[1:].ravel())
    ]


def capture_casts(x, n):
    copies = [x.astype(a).astype(b).astype(a) for a, b in ("ef", "fd", "fe", "?B", "?q", "bi", "ib", "il", "hf", "if")]
    return [cond(n[0] > 0, lambda y=y: y[::-1], lambda y=y: y) for y in copies]


def build_quantized_bias(x, bias):
    quantized = ops.quantize(ops.conv(x, FILTERS, ops.dequantize(bias, 0.5), groups=2), 0.5, dtype="i1")
    return quantized.transpose(0, 3, 1, 2)


def build_slices(x, n):
    ends = [None, 0, n[1], n[0] + 3, -9, n[0] * 9]
    ranges = list(itertools.product(ends, ends, (1, -2, n[1], n[0] * 2)))
    return [x[0, slice(*bounds), 0] for bounds in ranges[::5]]


def build_size_arithmetic(n):
    a, b = n[0] * 7, n[1] * 2
    pairs = (a, b), (-a, b), (a, -b), (a, n[2]), (a, n[1])
    return [(p // q, p % q, ops.fmod(p, q), (p * q * 2**30).astype("i4"), ops.maximum(p, q), p < q) for p, q in pairs]


def build_control_flow(x, n):
    def build_iteration(carry):
        count, grown = carry
        return count + 1, cond(count % 2 == 0, lambda: ops.concat([grown, x[count]]), lambda: grown[1:] * 2)

    def scan_row(total, row):
        return total + row, (total, row[row > 0].sum())

    cond(n[0] > 0, lambda: None, lambda: None)
    while_loop(lambda _: n[0] < 0, lambda same: same, x)
    loops = [while_loop(lambda carry, n=n: carry[0] < n, build_iteration, (0, x[0])) for n in (x.shape[0], n[2])]
    return loops, scan(scan_row, x[0], x), scan(scan_row, x[0], x[: n[2]], reverse=True)


CASES = {
    "float32 windows": (build_window_operations, IMAGE),
    "float64 windows": (build_window_operations, IMAGE.astype(np.float64)),
    "int32 windows": (build_window_operations, (IMAGE * 9).astype(np.int32)),
    "computed filters": (lambda x: ops.conv_transpose(x, x[0, 0, 0, 0] * FILTERS, groups=2, strides=2), IMAGE),
    "quantization": (build_quantization, IMAGE),
    "captured dequantized values": (capture_dequantized_values, (IMAGE * 9).astype(np.int8), ROWS),
    "captured casts": (capture_casts, IMAGE * 9, ROWS),
    "quantized bias": (build_quantized_bias, IMAGE, np.arange(6, dtype=np.int32)),
    "slices": (build_slices, IMAGE, ROWS),
    "sizes": (build_size_arithmetic, ROWS),
    "control": (build_control_flow, IMAGE[0, :, :, 0], ROWS),
    "normalize": (lambda x: [ops.layer_norm(x, axis=a, center=c) for a in (-1, 1, (2, 3)) for c in (0, 1)], IMAGE),
    "softmax": (lambda x: (ops.softmax(x, 1), ops.log_softmax(x)), IMAGE),
    "grid_sample": (lambda x: grid_sample(x, x[:, 0, :, :2], "cubic", "reflection", False), IMAGE),
    "resample": (lambda x: ops.resample(x, [[0, 1], [2, 5]], [[0.5, 0.5], [0.1, 0.9]], 2), IMAGE),
    "random": (lambda key: ops.random_uniform((3, key.shape[0]), key[1]), ROWS),
    "coordinates": (lambda x, n: x[n, n + 2], IMAGE, ROWS),
    "bitcast": (lambda x: [(y, ops.bitcast(y, "f4")) for t in ("u1", "i4") for y in [ops.bitcast(x, t)]], IMAGE),
    "wrapping casts": (lambda x: [(x * 200).astype(dtype) for dtype in ("i1", "u1", "u2", "i4")], IMAGE),
    "small values": (lambda x: (ops.expm1(x * 1e-9) * 1e9, ops.log1p(x * 1e-9) * 1e9), IMAGE),
    "inputs as outputs": (lambda x: {"x": x, "again": x, "constant": 1.5}, IMAGE),
}
CASES |= {
    name: (lambda *tensors, function=function: function(ops, *tensors), *arrays)
    for name, (function, *arrays) in test_array_api.CASES.items()
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_saved_model_matches_reference(name, symbolic, tmp_path):
    function, *arrays = CASES[name]
    check_round_trip(function, arrays, tmp_path, symbolic)


@pytest.mark.parametrize(
    "function",
    [lambda x, n: x[n], lambda x, n: ops.window(x, [n - 3], [n]), lambda x, n: x[None][[0, 0], ops.stack([n, n])]],
)
def test_exported_bounds_checks_fail_in_onnx_runtime(function, tmp_path):
    model = trace(function, np.zeros(4, np.float32), np.int64(0))
    run_saved_model(model, [np.zeros(4, np.float32), np.int64(3)], tmp_path)
    with pytest.raises(Exception, match="out of data bounds"):
        run_saved_model(model, [np.zeros(4, np.float32), np.int64(4)], tmp_path)


def test_random_values_differ_from_run_to_run(tmp_path):
    trace(lambda: ops.random_uniform((64,))).save(tmp_path / "model.onnx")
    session = create_session(tmp_path / "model.onnx")
    assert (session.run(None, {})[0] != session.run(None, {})[0]).any()


def test_names_and_symbolic_dimensions_are_preserved(tmp_path):
    model = trace(lambda state: {"state": state + 1, "mean": state.mean(1)}, nnrt.TensorSpec(shape=("batch", 3)))
    model.save(tmp_path / "model.onnx")
    session = create_session(tmp_path / "model.onnx")
    actual = [(x.name, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
    assert actual == [("state", ["batch", 3]), ("state_out", ["batch", 3]), ("mean", ["batch"])]


def test_a_variable_is_an_input_with_a_default_and_an_output(tmp_path):
    total = Variable("total", np.float32([1, 2]))

    def accumulate_total(x):
        assign_variable(total, read_variable(total) + x)
        return -read_variable(total)

    x = np.float32([10, 10])
    trace(accumulate_total, x).save(tmp_path / "model.onnx")
    session = create_session(tmp_path / "model.onnx")
    (state,) = session.run(["total_out"], {"x": x})
    np.testing.assert_array_equal(session.run(["output"], {"x": x, "total": state})[0], [-21, -22])


def test_oversized_weights_are_saved_as_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "MAX_EMBEDDED_BYTES", 1000)
    weights = rng.normal(size=(2, 50, 50)).astype(np.float32)
    check_round_trip(lambda x: x @ weights[0] @ weights[1].T / 50, [weights[0]], tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert (tmp_path / "model.onnx").stat().st_size < weights[0].nbytes


def test_a_model_can_be_saved_over_the_file_that_it_maps(tmp_path):
    weights, path = rng.normal(size=(64, 64)).astype(np.float32), tmp_path / "model.onnx"
    trace(lambda x: x + weights, weights).save(path)
    loaded = nnrt.load(path)
    trace(lambda x: x, weights).save(path)
    np.testing.assert_array_equal(run_model(loaded, [weights])[0], 2 * weights)


def test_write_error_names_the_path(tmp_path):
    with pytest.raises(nnrt.Error, match="absent"):
        trace(lambda x: x, 1.0).save(tmp_path / "absent" / "model.onnx")


def test_onnx_file_is_saved_byte_for_byte(tmp_path):
    trace(lambda x: ops.expm1(x), 1.0).save(first := tmp_path / "first.onnx")
    nnrt.load(first).save(second := tmp_path / "second.onnx")
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(("dtype", "function", "has_vector_leaves"), [("f4", "sum", False), ("f8", "max", True)])
def test_tree_ensemble_round_trips(dtype, function, has_vector_leaves, tmp_path):
    random = np.random.default_rng(0)
    trees = generate_trees(random, dtype, target_count=3, has_vector_leaves=has_vector_leaves)
    check_round_trip(lambda x: apply_trees(x, trees, function), [generate_features(random, 9, dtype)], tmp_path)


@pytest.mark.parametrize("kept_axes", [0, 2])
def test_dynamic_quantization_round_trips(kept_axes, tmp_path):
    check_round_trip(lambda x: fake_quantize(x, kept_axes), [IMAGE], tmp_path)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
@pytest.mark.parametrize("column_count", [0, 3])
def test_integer_sums_and_products_wrap(dtype, column_count, tmp_path):
    x = np.full((2, column_count), np.iinfo(dtype).max - 2, dtype)
    check_round_trip(lambda x: [ops.sum(x, dtype=dtype), ops.prod(x, 1, dtype=dtype)], [x], tmp_path)


@pytest.mark.parametrize(
    ("box_set_count", "thresholds", "is_inclusive"),
    [
        (1, (0.5, 0.0), False),
        (1, (0.5, 1.0), True),
        (1, (0.5, -np.inf), True),
        (1, (0.0, 0.0), True),
        (3, (0.5, 0), False),
    ],
)
def test_non_max_suppression_round_trips(box_set_count, thresholds, is_inclusive, tmp_path):
    def suppress(boxes, scores):
        boxes = boxes.reshape(2, box_set_count, 30, 4)
        options = {"is_iou_inclusive": is_inclusive, "is_score_inclusive": is_inclusive}
        return non_max_suppression(boxes, scores, 20, *thresholds, **options)

    random = np.random.default_rng(0)
    arrays = [random.integers(-1, 3, shape).astype("f4") for shape in ((2, box_set_count, 30, 4), (2, 3, 30))]
    check_round_trip(suppress, arrays, tmp_path)
