"""Interpolation of images at run-time coordinates."""

import itertools
import typing

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Operand, dims
from nnrt.ir.attributes import GridSampleAttributes, SamplingPadding
from nnrt.ir.builder import emit, require
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}
MAX_PIXEL_COUNT = 2**31 - 1
_CUBIC_COEFFICIENT = -0.75


def _infer_grid_sample(x: Operand, grid: Operand, *, mode: str, padding: str, align_corners: bool) -> TensorType:
    if (x.ndim, grid.ndim) != (4, 3) or x.dtype != np.float32 or grid.dtype != np.float32:
        raise ModelError(f"expected float32 images of rank 4 and a float32 grid of rank 3, got {x} and {grid}")
    if mode not in TAPS_PER_AXIS or padding not in typing.get_args(SamplingPadding):
        raise ModelError(f"unknown sampling mode {mode!r} or padding {padding!r}")
    unify_sizes(grid.shape[2], 2, "the numbers of coordinates and of spatial axes")
    batch_count = unify_sizes(x.shape[0], grid.shape[0], "the batch sizes of the images and of the grid")
    pixel_count = x.shape[1] * x.shape[2]
    require(pixel_count <= MAX_PIXEL_COUNT, f"expected at most {MAX_PIXEL_COUNT} pixels, got {{}}", pixel_count)
    require(dims.any_of(pixel_count > 0, grid.size <= 0), "cannot sample an image of 0 pixels")
    return x.dtype, (batch_count, grid.shape[1], x.shape[3])


def _pad_coordinates(coordinates: np.ndarray, size: int, padding: str, align_corners: bool) -> np.ndarray:
    if padding == "reflection":
        low, span = (0, max(size - 1, 1)) if align_corners else (-0.5, size)
        coordinates = span - abs(abs(coordinates - low) % (2 * span) - span) + low
    return coordinates if padding == "zeros" else np.clip(coordinates, 0, size - 1)


def _evaluate_axis_taps(
    grid: np.ndarray, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices and weights of each tap. Both are 0 for a tap that is out of bounds."""
    positions = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if mode != "cubic":
        positions = _pad_coordinates(positions, size, padding, align_corners)
    first = np.rint(positions) if mode == "nearest" else np.floor(positions) - (mode == "cubic")
    taps, a = [], _CUBIC_COEFFICIENT
    for offset in range(TAPS_PER_AXIS[mode]):
        distances = abs(first + offset - positions)
        weights = np.ones_like(distances) if mode == "nearest" else 1 - distances
        if mode == "cubic":
            near = ((a + 2) * distances - (a + 3)) * distances * distances + 1
            far = (((distances - 5) * distances + 8) * distances - 4) * a
            weights = np.select([distances <= 1, distances < 2], [near, far])
        coordinates = _pad_coordinates(first + offset, size, padding, align_corners)
        in_bounds = (coordinates >= 0) & (coordinates < size)
        taps.append((np.where(in_bounds, coordinates, 0).astype(np.int64), np.where(in_bounds, weights, 0)))
    return taps


def _evaluate_grid_sample(
    x: np.ndarray, grid: np.ndarray, *, mode: str, padding: str, align_corners: bool
) -> np.ndarray:
    total, batches = np.zeros((*grid.shape[:2], x.shape[3])), np.arange(len(x))[:, None]
    taps = (_evaluate_axis_taps(grid[..., 1 - i], x.shape[1 + i], mode, padding, align_corners) for i in (0, 1))
    for (rows, row_weights), (columns, column_weights) in itertools.product(*taps):
        weights = (row_weights * column_weights)[..., None]
        total += np.where(weights == 0, 0, x[batches, rows, columns]) * weights
    return total


define_operation(
    "grid_sample",
    _infer_grid_sample,
    _evaluate_grid_sample,
    attributes=GridSampleAttributes,
    description="(x, grid): channels-last images, interpolated at each (x, y) of `grid`, which spans -1 to 1.",
)


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """Sample (batch, height, width, channels) `x` at (batch, points, 2) `grid`, into (batch, points, channels).

    The options are those of ONNX's GridSample. A pixel whose weight is 0 is ignored, even if it is not finite.
    """
    return emit("grid_sample", x, grid, mode=mode, padding=padding, align_corners=align_corners)
