"""Input generators and result checks for the tests of the quantized kernels."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.reference import run_model
from tests.support import list_kernels, trace_function

parametrize_dtypes = pytest.mark.parametrize("dtype", ["int8", "uint8"])
ZERO_POINTS = {"int8": -7, "uint8": 131}


def generate_quantized(*shape, dtype="int8", seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def dequantize_input(x, scale=0.05):
    return ops.dequantize(x, scale, ZERO_POINTS[str(x.dtype)])


def quantize_output(x, scale, dtype):
    return ops.quantize(x, scale, ZERO_POINTS[dtype], dtype=dtype)


def check_quantized(function, *arrays, kernel, symbolic=False, threads=1):
    """Compare with the reference, and assert that `kernel` runs.

    The reference rounds its sums in float32, so a few quantized values may differ by one.
    """
    model = trace_function(function, *arrays, symbolic=symbolic)
    runtime, (expected,) = nnrt.Runtime(model, threads=threads), run_model(model, arrays)
    if symbolic:
        runtime.prepare(arrays)
    (actual,) = runtime.execute(arrays)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    errors = np.abs(actual.astype(int) - expected)
    assert errors.max(initial=0) <= 1
    assert errors.sum() <= 1 + errors.size // 200
    assert kernel in list_kernels(runtime)
    return runtime


def make_layer(shape, dtype, weight_zero_point=None, is_clipped=False, **geometry):
    """Return a quantized layer whose outputs span the 8-bit range: a convolution if `shape` has a window, else a
    matmul.
    """
    weights, rng = generate_quantized(*shape, dtype=dtype, seed=1), np.random.default_rng(2)
    scales = rng.uniform(0.01, 0.02, shape[-1]).astype("f4")
    weight_zero_point = {"int8": 0, "uint8": 120}[dtype] if weight_zero_point is None else weight_zero_point
    bias = rng.integers(-5000, 5000, shape[-1], "i4")

    def apply_layer(x):
        filters = ops.dequantize(weights, scales, weight_zero_point)
        y = ops.conv(dequantize_input(x), filters, **geometry) if len(shape) > 2 else dequantize_input(x) @ filters
        y = y + ops.dequantize(bias, np.float32(0.05) * scales)
        scale = 0.1 * np.sqrt(np.prod(shape[:-1]))
        return quantize_output(ops.clip(y, -20 * scale, 50 * scale) if is_clipped else y, scale, dtype)

    return apply_layer


def generate_geometry(rng, rank):
    window = rng.integers(1, 5, rank).tolist()
    geometry = {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
    sizes = [(taps - 1) * d + int(rng.integers(1, 12)) for taps, d in zip(window, geometry["dilations"], strict=True)]
    return window, sizes, geometry | {"pads": (rng.integers(0, 4, (rank, 2)) * rng.integers(2)).tolist()}


def subtract_zero_point(x, zero_point):
    return ops.astype(x, "int32") - ops.astype(zero_point, "int32")


def compute_exact_sums(x, weights, groups=None, strides=1, pads=None):
    x, weights = x.astype(float), weights.astype(float)
    if groups is None:
        return (x @ weights).astype(int)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), *pads, (0, 0)]), weights.shape[:2], (1, 2))
    windows = windows[:, ::strides, ::strides]
    grouped = windows.reshape(*windows.shape[:3], groups, -1, *weights.shape[:2])
    sums = np.einsum("nyxgcij,ijcgf->nyxgf", grouped, weights.reshape(*weights.shape[:3], groups, -1), optimize=True)
    return sums.reshape(*sums.shape[:3], -1).astype(int)


def apply_weights(x, weights, geometry):
    return ops.conv(x, weights, **geometry) if geometry else x @ weights


def check_exact_sums(x, x_zero_point, weights, weight_zero_point=0, *, is_dynamic=False, threads=1, **geometry):
    """Compare the int32 sums with NumPy's, and return the names of the kernels. `is_dynamic` is for `x_zero_point`."""
    x_zero_point, weight_zero_point = np.array(x_zero_point, x.dtype), np.array(weight_zero_point, weights.dtype)

    def compute_sums(x, dynamic_zero_point):
        centered = subtract_zero_point(x, dynamic_zero_point if is_dynamic else x_zero_point)
        return apply_weights(centered, subtract_zero_point(weights, weight_zero_point), geometry)

    runtime = nnrt.Runtime(trace_function(compute_sums, x, x_zero_point), threads=threads)
    expected = compute_exact_sums(x.astype(int) - x_zero_point, weights.astype(int) - weight_zero_point, **geometry)
    np.testing.assert_array_equal(runtime.execute([x, x_zero_point])[0], expected)
    return list_kernels(runtime)
