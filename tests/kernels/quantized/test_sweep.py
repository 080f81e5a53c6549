"""Random quantized layers of every dtype and zero point kind, against exact arithmetic in NumPy."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.kernels.quantized.support import apply_weights, compute_exact_sums, subtract_zero_point
from tests.support import parametrize_seeds, skip_passes, trace_function


def choose_random(rng, *choices):
    return choices[rng.integers(len(choices))]


def generate_values(rng, shape, dtype=None):
    limits = np.iinfo(dtype or choose_random(rng, "int8", "uint8"))
    return rng.integers(limits.min, limits.max, shape, limits.dtype, endpoint=True)


def generate_weights(rng, shape):
    """Return weights and their zero points. None, a few or many of the weights exceed int8 when centered."""
    weights = generate_values(rng, shape)
    limits = np.iinfo(weights.dtype)
    middle = np.array(limits.min + 128, weights.dtype)
    zero_points = choose_random(
        rng, middle, middle - 20, middle + 9, *(generate_values(rng, x, weights.dtype) for x in ((), shape[-1]))
    )
    if (
        deviation := choose_random(rng, None, None, 15, 30, 45)
    ) is not None:  # Normally distributed, like trained weights.
        weights = np.clip(rng.normal(zero_points, deviation, shape), limits.min, limits.max).astype(weights.dtype)
    if (outliers := choose_random(rng, None, 0, 1, 2, 6)) is not None:
        weights = np.clip(weights, zero_points.astype(int) - 128, zero_points.astype(int) + 127).astype(weights.dtype)
        weights.flat[rng.integers(weights.size, size=outliers)] = (
            limits.max if zero_points.min() < middle else limits.min
        )
    return weights, zero_points


def generate_layer(rng):
    """Return the input shape, the weight shape, and the convolution attributes, which are empty for a matmul."""
    columns, depth = choose_random(rng, 3, 8, 16, 24, 40, 64, 96, 130, 200), choose_random(rng, 3, 8, 24, 50, 64)
    kind = choose_random(rng, "matrix", "dense", "dense", "grouped", "depthwise")
    if kind == "matrix":
        depth = choose_random(rng, depth, 1100)
        return (choose_random(rng, 1, 2, 9, 49, 170), depth), (depth, columns), {}
    groups, depth = {"dense": (1, depth), "grouped": (2, depth), "depthwise": (columns, 1)}[kind]
    window = choose_random(rng, (1, 1), (3, 3), (3, 3), (2, 3), (5, 5))
    pads = choose_random(rng, [[0, 0]] * 2, [[1, 1]] * 2, rng.integers(0, 3, (2, 2)).tolist())
    x = (choose_random(rng, 1, 2), *(int(taps + rng.integers(12)) for taps in window), depth * groups)
    weights = (*window, depth, columns * (1 + (kind == "grouped")))
    return x, weights, {"groups": groups, "strides": choose_random(rng, 1, 2), "pads": pads}


@parametrize_seeds
def test_integer_sums_are_exact(seed):
    """The pattern of ConvInteger and MatMulInteger, with a constant or a dynamic input zero point."""
    rng = np.random.default_rng([seed, 0])
    x_shape, shape, geometry = generate_layer(rng)
    x, (weights, zero_points) = generate_values(rng, x_shape), generate_weights(rng, shape)
    x_zero_point, is_dynamic, dtype = (
        generate_values(rng, (), x.dtype),
        choose_random(rng, False, True),
        choose_random(rng, "int32", "float32"),
    )

    def compute_output(x, dynamic_zero_point):
        return apply_weights(
            subtract_zero_point(x, dynamic_zero_point if is_dynamic else x_zero_point),
            subtract_zero_point(weights, zero_points),
            geometry,
        ).astype(dtype)

    (actual,) = nnrt.Runtime(trace_function(compute_output, x, x_zero_point), threads=choose_random(rng, 1, 3)).execute(
        [x, x_zero_point]
    )
    expected = compute_exact_sums(x.astype(int) - x_zero_point, weights.astype(int) - zero_points, **geometry)
    np.testing.assert_array_equal(actual, expected.astype(dtype))


# Two K groups of weights each. An int16 holds 255 * 128, whether from one pair or from the same pair of both groups.
SATURATION_BOUNDARIES = [
    [64, 64, -64, -64, 0, 0, 0, 0],
    [64, 65, 0, 0, 0, 0, 0, 0],
    [0, 0, 0, 0, 0, 0, -64, -65],
    [32, 32, -32, -32, 32, 32, -32, -32],
    [32, 32, 0, 0, 32, 33, 0, 0],
    [0, 0, -32, -33, 0, 0, -32, -32],
    [127, -128, -128, 127, 127, -128, -128, 127],
    [-128] * 8,
    [127] * 8,
]


@pytest.mark.parametrize("skipped", [(), ("sort_k_groups",)], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("boundary_weights", SATURATION_BOUNDARIES, ids=str)
def test_int16_intermediates_never_saturate(boundary_weights, skipped):
    rng = np.random.default_rng(0)
    weights = rng.integers(-9, 9, (20, 8, 40), np.int8)
    weights[rng.integers(20, size=6), :, rng.integers(40, size=6)] = boundary_weights
    weights = weights.reshape(160, 40)
    x = np.tile(255 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1), 20)[1:]
    with skip_passes("qgemm_int16_blocks", *skipped):
        (actual,) = nnrt.Runtime(
            trace_function(lambda x: subtract_zero_point(x, 0) @ subtract_zero_point(weights, 0), x)
        ).execute([x])
    np.testing.assert_array_equal(actual, compute_exact_sums(x, weights))


@parametrize_seeds
def test_requantized_outputs_are_exact(seed):
    """The pattern of QLinearConv and QLinearMatMul."""
    rng = np.random.default_rng([seed, 1])
    x_shape, shape, geometry = generate_layer(rng)
    x, (weights, zero_points) = generate_values(rng, x_shape), generate_weights(rng, shape)
    x_zero_point, limits = int(generate_values(rng, (), x.dtype)), np.iinfo(choose_random(rng, "int8", "uint8"))
    zero_point, upper_bound = limits.min + choose_random(rng, 0, 0, 100), choose_random(rng, 300, 300, 90)
    bias = rng.integers(-5000, 5000, shape[-1], "i4")
    sums = compute_exact_sums(x.astype(int) - x_zero_point, weights.astype(int) - zero_points, **geometry) + bias
    scales = (rng.uniform(100, 300, shape[-1]) / np.abs(sums).max()).astype("f4")

    def compute_output(x):
        y = apply_weights(ops.dequantize(x, 1, x_zero_point), ops.dequantize(weights, scales, zero_points), geometry)
        return ops.quantize(
            ops.minimum(y + ops.dequantize(bias, scales), upper_bound), 1, zero_point, dtype=limits.dtype
        )

    (actual,) = nnrt.Runtime(trace_function(compute_output, x), threads=choose_random(rng, 1, 3)).execute([x])
    expected = np.minimum(np.rint(sums.astype("f4") * scales), upper_bound) + zero_point
    np.testing.assert_array_equal(actual, np.clip(expected, limits.min, limits.max))


@parametrize_seeds
def test_sums_with_dynamic_weights_are_exact(seed):
    rng = np.random.default_rng([seed, 2])
    rows, depth, columns = (choose_random(rng, 1, 7, 24, 64, 150) for _ in range(3))
    arrays = [
        generate_values(rng, shape) for shape in [(2, rows, depth), (*choose_random(rng, (), (2,)), depth, columns)]
    ]
    zero_points, is_dynamic = [generate_values(rng, (), array.dtype) for array in arrays], rng.integers(2, size=2)

    def compute_output(x, y, *dynamic_zero_point):
        x_zero_point, y_zero_point = (dynamic_zero_point[i] if is_dynamic[i] else zero_points[i] for i in range(2))
        return subtract_zero_point(x, x_zero_point) @ subtract_zero_point(y, y_zero_point)

    (actual,) = nnrt.Runtime(trace_function(compute_output, *arrays, *zero_points)).execute(arrays + zero_points)
    np.testing.assert_array_equal(
        actual, compute_exact_sums(arrays[0].astype(int) - zero_points[0], arrays[1].astype(int) - zero_points[1])
    )
