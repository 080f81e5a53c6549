"""Pooling over regions of interest, as a loop over the regions.

Images are (batch, height, width, channels). A box is (x1, y1, x2, y2), in pixels of the image. The result is
(regions, *size, channels). A maximum is taken along each axis in turn, over only the rows that the box touches.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations import reduction
from nnrt.ir.operations.creation import TensorLike, arange, asarray, zeros
from nnrt.ir.operations.indexing import take
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.operations.movement import concat, reshape, slice_axis
from nnrt.ir.operations.spatial import resample
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor


def _map_regions(
    x: Tensor, boxes: TensorLike, batch_indices: TensorLike, size: Sequence[int], pool_region: Callable[..., Tensor]
) -> Tensor:
    boxes, batch_indices = asarray(boxes, np.float32), asarray(batch_indices)
    if (x.ndim, boxes.ndim, batch_indices.ndim) != (4, 2, 1):
        raise ModelError(f"expected images, boxes and their batch indices, got {x}, {boxes} and {batch_indices}")
    if len(size) != 2 or min(size) < 1:
        raise ModelError(f"the pooled size {tuple(size)} must be a positive height and width")
    unify_sizes(boxes.shape[1], 4, "the actual and expected numbers of a box's coordinates")
    count = unify_sizes(boxes.shape[0], batch_indices.shape[0], "the numbers of boxes and of batch indices")
    if count == 0:
        return zeros((0, *size, x.shape[3]), x.dtype)

    def pool_indexed_region(region_index: Dim, _: list[Tensor]) -> list[Tensor]:
        batch, box = to_dim(batch_indices[region_index]), boxes[region_index]
        require(batch >= 0, "the batch index {} is negative", batch)
        require(batch < x.shape[0], "the batch index {} is out of range for {} images", batch, x.shape[0])
        return [pool_region(batch, (box[1], box[3]), (box[0], box[2]))]

    return build_counted_loop(count, pool_indexed_region, [], key=object())[0]


def _crop_to_rows(image: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the smallest slice of `image` that contains `rows`, and `rows` relative to that slice."""
    first, last = reduction.min(rows), reduction.max(rows)
    return slice_axis(image, 0, to_dim(first), to_dim(last) - to_dim(first) + 1), rows - first


def _to_clamped_index(x: Tensor, size: Dim) -> Tensor:
    """Convert the integral floats `x` to int64, clamped to [0, `size`]."""
    return ew.clip(ew.clip(x, 0, 2.0**31).astype(np.int64), 0, size)


def _compute_bilinear_taps(
    start: Tensor, end: Tensor, size: Dim, bin_count: int, samples: int, extend_edges: bool
) -> tuple[Tensor, Tensor, Dim]:
    """Return indices and weights of shape (`bin_count`, taps) along one axis, and the number of samples per bin."""
    bin_size = (end - start) / bin_count
    sample_count = samples or to_dim(_to_clamped_index(ew.ceil(bin_size), dims.MAX_SIZE))
    count = dims.maximum(sample_count, 1)
    offsets = (arange(count).astype(np.float32) + 0.5) * bin_size / asarray(count, np.float32)
    points = (bin_size * arange(bin_count).astype(np.float32) + start)[:, None] + offsets
    is_inside = ew.logical_and(extend_edges or (points >= -1) & (points <= asarray(size, np.float32)), sample_count > 0)
    points = ew.clip(points, 0, asarray(size - 1, np.float32))
    lower_indices = _to_clamped_index(points, size - 1)
    fraction = points - lower_indices.astype(np.float32)
    weights = [ew.where(is_inside, weight, 0) for weight in (1 - fraction, fraction)]
    return concat([lower_indices, ew.minimum(lower_indices + 1, size - 1)], 1), concat(weights, 1), count


def roi_align(
    x: TensorLike,
    boxes: TensorLike,
    batch_indices: TensorLike,
    size: Sequence[int],
    *,
    samples: Sequence[int] = (0, 0),
    half_pixel: bool = False,
    extend_edges: bool = False,
    mode: str = "average",
) -> Tensor:
    """Pool each bin of each box from a grid of bilinear `samples`. A sample count of 0 means about one per pixel.

    With `half_pixel`, pixel centers are at half-integers; without it, a box is at least one pixel across.
    A sample beyond the image is zero, or with `extend_edges` the nearest pixel.
    The mode "max" is ONNX's: the largest of the weighted pixels that the samples read.
    """
    x = asarray(x)
    if mode not in ("average", "max") or min(samples) < 0:
        raise ModelError(f"expected mode 'average' or 'max' and samples >= 0, got {mode!r} and {tuple(samples)}")
    pixels = reshape(x, (dims.product(x.shape[:-1]), *x.shape[-1:]))

    def compute_taps(axis: int, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Dim]:
        start, end = (start - 0.5, end - 0.5) if half_pixel else (start, ew.maximum(end, start + 1))
        return _compute_bilinear_taps(start, end, x.shape[1 + axis], size[axis], samples[axis], extend_edges)

    def pool_region(batch: Dim, *extents: tuple[Tensor, Tensor]) -> Tensor:
        (rows, row_weights, height), (columns, column_weights, width) = (compute_taps(i, *extents[i]) for i in (0, 1))
        if mode == "average":  # Indexing all pixels, rather than a slice, copies a strided `x` only once.
            indices = ((rows + batch * x.shape[1]) * x.shape[2])[:, None, :, None] + columns[:, None]
            weights = (row_weights / asarray(height * width, np.float32))[:, None, :, None] * column_weights[:, None]
            table_shape = (size[0] * size[1], rows.shape[1] * columns.shape[1])
            pooled = resample(pixels, reshape(indices, table_shape), reshape(weights, table_shape), 0)
            return reshape(pooled, (*size, x.shape[3]))
        image, rows = _crop_to_rows(x[batch], rows)
        # No weight is negative, so the largest product can be found one axis at a time.
        for axis, indices, weights in ((1, columns, column_weights), (0, rows, row_weights)):
            weights = reshape(weights, (*weights.shape, *[1] * (2 - axis))).astype(x.dtype)
            image = reduction.max(take(image, indices, axis) * weights, axis + 1)
        return image

    return _map_regions(x, boxes, batch_indices, size, pool_region)


def _compute_bin_indices(start: Tensor, end: Tensor, size: Dim, bin_count: int) -> tuple[Tensor, Tensor]:
    """Return (`bin_count`, taps) indices along one axis, padded with each bin's last, and a mask of non-empty bins."""
    start, end = (ew.trunc(edge + ew.sign(edge) * 0.5) for edge in (start, end))
    edges = arange(bin_count + 1).astype(np.float32) * (ew.maximum(end - start + 1, 1) / bin_count)
    first, stop = (
        _to_clamped_index(ew.floor(edges[:-1]) + start, size),
        _to_clamped_index(ew.ceil(edges[1:]) + start, size),
    )
    taps = arange(dims.maximum(to_dim(reduction.max(stop - first)), 1))
    return ew.maximum(ew.minimum(first[:, None] + taps, stop[:, None] - 1), 0), first < stop


def roi_pool(
    x: TensorLike, boxes: TensorLike, batch_indices: TensorLike, size: Sequence[int], *, fill: TensorLike = 0
) -> Tensor:
    """Max-pool each bin of each box. Box corners are rounded and inclusive. An empty bin is `fill`."""
    x = asarray(x)

    def pool_region(batch: Dim, *extents: tuple[Tensor, Tensor]) -> Tensor:
        (rows, has_rows), (columns, has_columns) = (
            _compute_bin_indices(*extents[i], x.shape[1 + i], size[i]) for i in (0, 1)
        )
        image, rows = _crop_to_rows(x[batch], rows)
        largest = reduction.max(take(reduction.max(take(image, columns, 1), 2), rows, 0), 1)
        return ew.where(has_rows[:, None, None] & has_columns[:, None], largest, asarray(fill, x.dtype))

    return _map_regions(x, boxes, batch_indices, size, pool_region)
