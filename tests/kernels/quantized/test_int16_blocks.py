"""Products that accumulate blocks of K in int16 are exact for any input. Elsewhere these test the general kernel."""

import numpy as np
import pytest
from nnrt.kernels.quantized.microkernel import MAX_PANEL_WIDTH

import nnrt
from tests.kernels.quantized.support import check_exact_sums, compute_exact_sums, subtract_zero_point
from tests.support import trace_function

COLUMN_COUNT = 4 * MAX_PANEL_WIDTH + 3


def generate_normal(shape, mean, deviation, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).normal(mean, deviation, shape).clip(limits.min, limits.max).astype(dtype)


@pytest.mark.parametrize("deviation", [10, 35, 60, 300])
@pytest.mark.parametrize(("zero_point", "is_dynamic"), [(0, False), (9, False), (131, False), (0, True), (250, True)])
@pytest.mark.parametrize(("row_count", "depth"), [(9, 128), (301, 150)])
def test_sums_are_exact_for_any_input_magnitude(row_count, depth, zero_point, is_dynamic, deviation):
    x = generate_normal((row_count, depth), zero_point, deviation, "uint8")
    x[::7, ::29], x[3::7, 1::31] = 255, 0
    weights = generate_normal((depth, COLUMN_COUNT), 0, 35, "int8")
    check_exact_sums(x, zero_point, weights, is_dynamic=is_dynamic, threads=1 + 2 * is_dynamic)


@pytest.mark.parametrize("zero_point", [0, 128, 255])
@pytest.mark.parametrize("weight", [-128, -77, 0, 40, 127])
@pytest.mark.parametrize("pattern", [[1] * 16, [1, -1] * 8, [1, 1, 0, 0, 0, 0, 0, 0] * 2, [1, 1] + [0] * 14], ids=str)
def test_sums_are_exact_on_both_sides_of_the_bound(pattern, weight, zero_point):
    """Inputs that are proportional to the weights attain the bound. Few blocks have them, so they become residuals."""
    x = np.full((511, 8, 16), zero_point)
    x[np.arange(511), np.arange(511) % 8] += np.outer(np.random.default_rng(0).permutation(511) - 255, pattern)
    weights = np.tile(weight * np.array(pattern)[:, None], (8, COLUMN_COUNT)).clip(-128, 127).astype("int8")
    check_exact_sums(x.clip(0, 255).astype("uint8").reshape(511, -1), zero_point, weights)


@pytest.mark.parametrize("zero_point", [0, 128])
@pytest.mark.parametrize("weight", [-128, 3, 127])
@pytest.mark.parametrize("magnitude", [1, 5, 8, 16, 17])
def test_sums_of_merged_blocks_are_exact(magnitude, weight, zero_point):
    """Constant inputs and weights attain the bound. The last rows have blocks that must be split, or are larger."""
    x = np.full((31, 1001), zero_point + magnitude)
    x[-2, 100:104], x[-1, 500:600] = [255, 255, 1, 1], zero_point + 2 * magnitude
    check_exact_sums(x.astype("uint8"), zero_point, np.full((1001, COLUMN_COUNT), weight, "int8"))


@pytest.mark.parametrize("deviation", [10, 300])
@pytest.mark.parametrize("zero_point", [0, 128])
@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_few_rows_with_large_weights_are_exact(row_count, zero_point, deviation):
    x = generate_normal((row_count, 512), zero_point, deviation, "uint8")
    check_exact_sums(x, zero_point, generate_normal((512, 512), 0, 35, "int8"))


@pytest.mark.parametrize("zero_point", [-128, 5])
@pytest.mark.parametrize(("window", "channels"), [((3, 3), 15), ((17, 1), 8), ((11, 1), 12), ((1, 1), 160)])
def test_strided_convolution_with_weight_zero_points_is_exact(window, channels, zero_point):
    x = generate_normal((2, 19, 6, channels), zero_point, 25, "int8")
    weights = generate_normal((*window, channels, COLUMN_COUNT), 120, 30, "uint8")
    weight_zero_points = 110 + np.arange(COLUMN_COUNT) % 23
    check_exact_sums(x, zero_point, weights, weight_zero_points, groups=1, strides=2, pads=[[1, 0], [0, 1]])


@pytest.mark.parametrize("deviation", [15, 45, 300])
@pytest.mark.parametrize("zero_point", [0, 120])
@pytest.mark.parametrize("depth", [128, 150])
def test_sums_with_dynamic_weights_are_exact(depth, zero_point, deviation):
    x = generate_normal((3, 41, depth), zero_point, deviation, "uint8")
    weights = generate_normal((3, depth, COLUMN_COUNT), 133, 35, "uint8")
    weights[0], weights[2, ::2] = 133, 0  # Each matrix has its own norms.
    model = trace_function(lambda x, y: subtract_zero_point(x, zero_point) @ subtract_zero_point(y, 133), x, weights)
    expected = compute_exact_sums(x.astype(int) - zero_point, weights.astype(int) - 133)
    np.testing.assert_array_equal(nnrt.Runtime(model, threads=3).execute([x, weights])[0], expected)
