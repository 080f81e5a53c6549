"""Data rearrangements that several model formats share. Images are channels last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import ShapeLike, TensorLike, arange, as_shape, asarray
from nnrt.ir.operations.indexing import index, resolve_slice, take_along_axis
from nnrt.ir.operations.movement import broadcast_to, expand_dims, permute_dims, reshape, reshape_along_axis
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor
from nnrt.ops.padding import pad


def _divide_exactly(size: Dim, block: Dim) -> Dim:
    is_divisible = dims.all_of(block > 0, dims.equal(dims.modulo(size, block), 0))
    require(is_divisible, "size {} is not divisible into blocks of {}", size, block)
    return dims.floor_divide(size, block)


def _require_image_shape(x: Tensor) -> tuple[Dim, ...]:
    if x.ndim != 4:
        raise ModelError(f"expected an image of rank 4, got shape {x.shape}")
    return x.shape


def depth_to_space(x: Tensor, block: Dim, channels_first: bool = False) -> Tensor:
    """Move channels into `block` by `block` squares of a (batch, height, width, channels) image.

    The input channels are ordered (block, block, channels), or (channels, block, block) if `channels_first`.
    """
    batch, height, width, depth = _require_image_shape(x)
    channels = _divide_exactly(_divide_exactly(depth, block), block)
    if channels_first:
        x = permute_dims(reshape(x, (batch, height, width, channels, block, block)), (0, 1, 4, 2, 5, 3))
    else:
        x = permute_dims(reshape(x, (batch, height, width, block, block, channels)), (0, 1, 3, 2, 4, 5))
    return reshape(x, (batch, height * block, width * block, channels))


def space_to_depth(x: Tensor, block: Dim) -> Tensor:
    """Move each `block` by `block` square of a (batch, height, width, channels) image into the channels."""
    batch, height, width, channels = _require_image_shape(x)
    rows, columns = _divide_exactly(height, block), _divide_exactly(width, block)
    x = permute_dims(reshape(x, (batch, rows, block, columns, block, channels)), (0, 1, 3, 2, 4, 5))
    return reshape(x, (batch, rows, columns, block * block * channels))


def _expand_pads(x: Tensor, blocks: Sequence[Dim], pairs: Sequence[ShapeLike], sign: int) -> list[tuple[Dim, ...]]:
    """Return pads for every axis of `x`: `pairs` times `sign` for the axes that follow the batch, else zero."""
    if len(pairs) != len(blocks) or x.ndim <= len(blocks):
        raise ModelError(
            f"{len(blocks)} block sizes and {len(pairs)} pairs of pads or crops do not fit shape {x.shape}"
        )
    amounts = list(map(as_shape, pairs))
    for amount in (item for pair in amounts for item in pair):
        require(amount >= 0, "expected a nonnegative pad or crop, got {}", amount)
    inner = [tuple(sign * amount for amount in pair) for pair in amounts]
    return [(0, 0), *inner, *[(0, 0)] * (x.ndim - 1 - len(blocks))]


def space_to_batch(x: Tensor, blocks: Sequence[Dim], pads: Sequence[ShapeLike], value: TensorLike = 0) -> Tensor:
    """Pad the axes that follow the batch axis, and move each offset within `blocks` into the batch axis."""
    x, count = pad(x, _expand_pads(x, blocks, pads, 1), value=value), len(blocks)
    sizes, trailing_shape = list(map(_divide_exactly, x.shape[1:], blocks, strict=False)), x.shape[1 + count :]
    blocked = reshape(
        x, (x.shape[0], *(size for pair in zip(sizes, blocks, strict=True) for size in pair), *trailing_shape)
    )
    transposed = permute_dims(
        blocked, (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, blocked.ndim))
    )
    return reshape(transposed, (x.shape[0] * dims.product(blocks), *sizes, *trailing_shape))


def batch_to_space(x: Tensor, blocks: Sequence[Dim], crops: Sequence[ShapeLike]) -> Tensor:
    """Return the inverse of `space_to_batch`, cropped by `crops`."""
    negative_pads, count = _expand_pads(x, blocks, crops, -1), len(blocks)
    batch = x.shape[0]
    for block in blocks:
        batch = _divide_exactly(batch, block)
    blocked = reshape(x, (*blocks, batch, *x.shape[1:]))
    interleaved = (axis for position in range(count) for axis in (count + 1 + position, position))
    transposed = permute_dims(blocked, (count, *interleaved, *range(2 * count + 1, blocked.ndim)))
    sizes = (size * block for size, block in zip(x.shape[1:], blocks, strict=False))
    return pad(reshape(transposed, (batch, *sizes, *x.shape[1 + count :])), negative_pads)


def one_hot(indices: Tensor, depth: Dim, on: TensorLike = 1.0, off: TensorLike = 0.0, axis: int = -1) -> Tensor:
    """Insert an `axis` of size `depth` that is `on` at each index. An index out of range, even -1, is all `off`."""
    axis = normalize_axis(axis, indices.ndim + 1)
    require(depth >= 0, "a one-hot axis cannot have the size {}", depth)
    positions = reshape(arange(depth), (depth, *[1] * (indices.ndim - axis)))
    return ew.where(expand_dims(asarray(indices, np.int64), axis) == positions, on, off)


def reverse_sequence(x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    """Return `x` with the first `lengths[i]` steps of each sequence `i` reversed."""
    time_axis, batch_axis = normalize_axis(time_axis, x.ndim), normalize_axis(batch_axis, x.ndim)
    if time_axis == batch_axis:
        raise ModelError(f"axis {time_axis} cannot be both the time and the batch")
    times = reshape_along_axis(arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = reshape_along_axis(reshape(asarray(lengths, np.int64), (x.shape[batch_axis],)), batch_axis, x.ndim)
    return take_along_axis(x, broadcast_to(ew.where(times < ends, ends - 1 - times, times), x.shape), time_axis)


class SliceMasks(NamedTuple):
    """The masks of TensorFlow's strided slice. Bit `i` of each applies to slice entry `i`."""

    begin: int = 0
    end: int = 0
    shrink_axis: int = 0
    ellipsis: int = 0
    new_axis: int = 0


def strided_slice(
    x: Tensor,
    begins: Sequence[Dim],
    ends: Sequence[Dim],
    steps: Sequence[Dim],
    masks: SliceMasks,
    relative_ends: bool = False,
) -> Tensor:
    """Return TensorFlow's strided slice of `x`. With `relative_ends`, each end is an offset from its begin."""
    if not len(begins) == len(ends) == len(steps):
        raise ModelError(f"begins, ends and strides differ in length: {len(begins)}, {len(ends)} and {len(steps)}")
    key: list[Any] = []
    for position, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        flags = SliceMasks(*(mask >> position & 1 for mask in masks))
        if flags.ellipsis or flags.new_axis:
            key.append(... if flags.ellipsis else None)
        elif flags.shrink_axis:
            key.append(0 if flags.begin else begin)
        else:
            key.append(slice(None if flags.begin else begin, None if flags.end else end, step))
    return index(x, tuple(_make_ends_absolute(key, x) if relative_ends else key))


def _make_ends_absolute(key: list[Any], x: Tensor) -> list[Any]:
    sizes, result = list(x.shape), []
    for position, item in enumerate(key):
        if item is ...:
            sizes = sizes[len(sizes) - sum(later_item is not None for later_item in key[position + 1 :]) :]
        elif item is not None and sizes:
            size = sizes.pop(0)
            if isinstance(item, slice) and item.stop is not None:
                start, _ = resolve_slice(size, item.start, None, item.step)
                item = slice(item.start, start + item.stop, item.step)
        result.append(item)
    return result
