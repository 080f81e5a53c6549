"""Quantized operations whose sums can overflow int32, and inputs that must not reach unrelated outputs."""

import numpy as np
import pytest

import nnrt
from nnrt import TensorSpec, ops
from nnrt.ir.operations.dynamic_quantization import fake_quantize
from tests.frontends.onnx.comparison import GraphInput, build_single_node_model
from tests.kernels.quantized.support import generate_quantized
from tests.support import assert_outputs_close, generate_normal, list_kernels, trace_function

SCALE = 2**-8
DEPTHS = (5, 33_025, 33_026, 40_000, 140_000)


def prepare_symbolic(function, *specs):
    runtime = nnrt.Runtime(nnrt.trace(function, *specs), threads=1)
    runtime.prepare()
    return runtime


@pytest.mark.parametrize("is_requantized", [False, True])
@pytest.mark.parametrize(("dtype", "value", "zero_point"), [("uint8", 255, 0), ("int8", -128, 127)])
def test_product_with_symbolic_depth_does_not_overflow(dtype, value, zero_point, is_requantized):
    def multiply_matrices(a, b):
        product = ops.dequantize(a, SCALE, zero_point) @ ops.dequantize(b, SCALE, zero_point)
        return ops.quantize(ops.minimum(product, 100_000), 1000, 3, dtype="uint8") if is_requantized else product

    specs = [TensorSpec(dtype=dtype, shape=shape) for shape in ((2, 3, "depth"), (2, "depth", 4))]
    runtime = prepare_symbolic(multiply_matrices, *specs)
    assert "qgemm" in list_kernels(runtime)
    for depth in DEPTHS:
        (actual,) = runtime.execute([np.full((2, 3, depth), value, dtype), np.full((2, depth, 4), value, dtype)])
        product = depth * (255 * SCALE) ** 2
        expected = round(min(product, 100_000) / 1000) + 3 if is_requantized else product
        np.testing.assert_allclose(actual, np.full((2, 3, 4), expected), rtol=2e-3)


@pytest.mark.parametrize("is_convolution", [False, True])
def test_layer_with_large_static_depth_does_not_overflow(is_convolution):
    def apply_layer(x):
        x, weights = ops.dequantize(x, SCALE), ops.dequantize(np.full((40_000, 4), 255, np.uint8), SCALE)
        return ops.conv(x, weights.reshape(1, 40_000, 4)) if is_convolution else x @ weights

    x = np.full((1, 2, 40_000), 255, np.uint8)
    (actual,) = nnrt.Runtime(trace_function(apply_layer, x), threads=1).execute([x])
    np.testing.assert_allclose(actual, np.full((1, 2, 4), 40_000 * (255 * SCALE) ** 2), rtol=2e-3)


@pytest.mark.parametrize("scale", [2**-33, 2**-29, 2**-25])
def test_filter_with_bias_near_int32_limit_is_requantized(scale):
    """Quantizers widen the scale of a filter with negligible weights just enough for its bias to fit int32."""
    x, weights = generate_quantized(9, 64, dtype="uint8"), generate_quantized(64, 20)
    scales, bias = np.full(20, 2**-11, "f4"), np.zeros(20, "i4")
    scales[:3], bias[:3], weights[:, 2] = scale, (2_147_269_000, -2_147_269_000, 2_147_269_000), 0

    def apply_layer(x):
        y = ops.dequantize(x, 1, 3) @ ops.dequantize(weights, scales) + ops.dequantize(bias, scales)
        return ops.quantize(y, 1, 128, dtype="uint8")

    runtime = nnrt.Runtime(trace_function(apply_layer, x), threads=1)
    expected = np.rint(((x.astype(int) - 3) @ weights + bias) * scales) + 128
    np.testing.assert_array_equal(runtime.execute([x])[0], expected.clip(0, 255))
    assert list_kernels(runtime) == ["qgemm"]


@pytest.mark.parametrize("row_count", [1 << 23, 8_500_000])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_mean_of_many_quantized_rows_does_not_overflow(row_count, is_symbolic):
    spec = TensorSpec(dtype="uint8", shape=(None if is_symbolic else row_count, 4))
    runtime = prepare_symbolic(lambda x: ops.mean(ops.dequantize(x, SCALE), 0), spec)
    np.testing.assert_allclose(runtime.execute([np.full((row_count, 4), 255, np.uint8)])[0], 255 * SCALE, rtol=1e-3)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("has_constant_weights", [False, True])
@pytest.mark.parametrize("zero_points", [(0, 0), (255, 3)])
def test_matmul_integer_wraps(zero_points, has_constant_weights, is_symbolic):
    a, b = generate_quantized(3, 70_000, dtype="uint8") | 240, generate_quantized(70_000, 5, dtype="uint8") | 240
    a = 255 - a if zero_points[0] else a
    proto, inputs = build_single_node_model(
        "MatMulInteger", a, b if has_constant_weights else GraphInput(b), *np.uint8(zero_points)
    )
    runtime = nnrt.Runtime(proto.SerializeToString(), threads=1)
    if not is_symbolic:
        runtime.plan(inputs)
    exact = (a.astype(np.int64) - zero_points[0]) @ (b.astype(np.int64) - zero_points[1])
    assert np.abs(exact).min() > 2**31
    assert_outputs_close(runtime.execute(inputs), [exact.astype(np.int32)])


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize("row_count", [3, 7, 70])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_outlier_in_float_input_changes_only_its_row(is_dynamic, row_count, outlier):
    """K is odd and the rows are a slice, so that a read beyond the end of a row would load an outlier."""
    weights = generate_quantized(301, 45)

    def apply_layer(x):
        rows = fake_quantize(x[:, :301], 1) if is_dynamic else x[:, :301]
        return rows @ ops.dequantize(weights, 0.01, 0 if is_dynamic else 3)

    runtime, x = prepare_symbolic(apply_layer, TensorSpec(shape=(None, 304))), generate_normal(row_count, 304)
    assert ("qgemm" if is_dynamic else "gemm_quantized_weights") in list_kernels(runtime)
    expected = np.delete(runtime.execute([x])[0], 1, 0)
    x[1, 0] = x[:, 301:] = outlier
    assert_outputs_close([np.delete(runtime.execute([x])[0], 1, 0)], [expected], tolerance=0)


def test_padding_of_dequantized_tensor_ignores_nan_scale():
    inputs = [generate_quantized(4), np.array(np.nan, np.float32)]
    model = trace_function(lambda x, scale: ops.pad(ops.dequantize(x, scale), 1), *inputs)
    np.testing.assert_array_equal(nnrt.Runtime(model, threads=1).execute(inputs)[0], [0, *[np.nan] * 4, 0])
