"""The kernels of grid sampling, against the NumPy definition."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.operations.grid_sampling import grid_sample
from tests.support import check_function, generate_normal, list_kernels


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((2, 3, 5, 1), "sample_planar_grid"),
        ((2, 9, 40, 30), "sample_planar_grid"),
        ((2, 19, 4, 5), "sample_interleaved_grid"),
    ],
)
def test_grid_sample_matches_numpy_with_non_finite_values(shape, kernel, mode):
    images, grid = generate_normal(*shape), generate_normal(2, 139, 2)
    images[0, 0, 0, 0], grid[0, :3, 0], grid[1, :3, 1] = np.inf, (np.nan, np.inf, -np.inf), (1, -1, 0)

    def sample_with_each_option(images, grid):
        images, paddings = ops.moveaxis(images, 1, 3), ("zeros", "border", "reflection")
        return [grid_sample(images, grid, mode, padding, align) for padding in paddings for align in (False, True)]

    assert kernel in list_kernels(check_function(sample_with_each_option, images, grid))


@pytest.mark.parametrize("channel_count", [1, 3, 40])
def test_grid_sample_of_symbolic_sizes_on_two_threads(channel_count):
    arrays = generate_normal(2, 9, 11, channel_count), generate_normal(2, 5000, 2)
    check_function(lambda *inputs: grid_sample(*inputs, "linear", "zeros", False), *arrays, symbolic=True, threads=2)


def test_grid_sample_rejects_an_image_of_no_pixels():
    arrays = generate_normal(1, 0, 4, 2), generate_normal(1, 3, 2)
    with pytest.raises(nnrt.Error, match="0 pixels"):
        check_function(lambda *inputs: grid_sample(*inputs, "linear", "border", False), *arrays)
