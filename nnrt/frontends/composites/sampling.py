"""Interpolation of channels-last images of any rank and type at run-time positions, by tables of taps."""

from collections.abc import Sequence

import numpy as np

from nnrt import ops
from nnrt.graph import Dim, dims
from nnrt.ir.operations.spatial import resample
from nnrt.ir.tensor import Tensor
from nnrt.ops.resizing import compute_filter_taps


def _apply_padding_mode(position: Tensor, size: Dim, padding: str, align_corners: bool) -> Tensor:
    """Map an out-of-bounds `position` into an axis of `size` according to the mode `padding`."""
    if padding == "reflection":
        low, width = (0.0, size - 1) if align_corners else (-0.5, size)
        span = ops.maximum(ops.asarray(width, position.dtype), 1)
        position = span - abs(abs(position - low) % (2 * span) - span) + low
    return position if padding == "zeros" else ops.clip(position, 0, size - 1)


def _compute_axis_taps(
    position: Tensor, size: Dim, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the integral float coordinate and the weight of each tap. Both are 0 for a tap that is out of bounds."""
    if mode != "cubic":
        position = _apply_padding_mode(position, size, padding, align_corners)
    floor = ops.floor(position)
    if mode == "nearest":
        taps = [(ops.round(position), ops.ones((), position.dtype))]
    elif mode == "linear":
        taps = [(floor, 1 - (position - floor)), (floor + 1, position - floor)]
    else:
        weights = ops.unstack(compute_filter_taps(position, mode)[1], -1)
        taps = [(floor + offset, weight) for offset, weight in enumerate(weights, -1)]
    masked_taps = []
    for tap, weight in taps:
        coordinate = _apply_padding_mode(tap, size, padding, align_corners)
        in_bounds = (coordinate >= 0) & (coordinate < size)
        masked_taps.append((ops.where(in_bounds, coordinate, 0), ops.where(in_bounds, weight, 0)))
    return masked_taps


def sample_images(
    images: Tensor, positions: Sequence[Tensor], mode: str, padding: str = "zeros", align_corners: bool = False
) -> Tensor:
    """Sample (batch, *spatial, channels) `images`. `positions` has one (batch, ...) tensor per spatial axis."""
    sizes, shape, channel_count = images.shape[:-1], positions[0].shape, images.shape[-1]
    pixels = images.reshape(dims.product(sizes), channel_count)
    # Index arithmetic in float32 is fused with that of the weights. It is exact below 2**24.
    index_dtype = np.float32 if dims.is_provably_true(pixels.shape[0] <= 2**24) else np.int64
    batches = ops.arange(sizes[0]).astype(index_dtype).reshape(sizes[0], *[1] * (len(shape) - 1))
    corners = [(batches, ops.ones((), positions[0].dtype))]
    for position, size in zip(positions, sizes[1:], strict=True):
        taps = _compute_axis_taps(position, size, mode, padding, align_corners)
        corners = [
            (index * size + coordinate.astype(index_dtype), weight * tap_weight)
            for index, weight in corners
            for coordinate, tap_weight in taps
        ]
    indices, weights = (
        ops.stack(column, -1).reshape(dims.product(shape), len(corners)) for column in zip(*corners, strict=True)
    )
    if mode == "nearest":
        samples = ops.where(weights != 0, ops.take(pixels, indices[:, 0].astype(np.int64)), 0)
    else:
        samples = resample(
            pixels.astype(np.result_type(pixels.dtype, weights.dtype)), indices.astype(np.int64), weights, 0
        )
    return samples.reshape(*shape, channel_count).astype(images.dtype)


def expand_grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding: str, align_corners: bool) -> Tensor:
    """Compute `grid_sample` from other operations. The last axis of `grid` has the spatial axes in reverse order."""
    positions = []
    for axis, size in enumerate(x.shape[1:-1]):
        shifted = grid[..., x.ndim - 3 - axis] + 1
        positions.append(shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2)
    return sample_images(x, positions, mode, padding, align_corners)
