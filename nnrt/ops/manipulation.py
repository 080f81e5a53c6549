"""The array API's manipulation functions that are composed of several core operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import dims
from nnrt.ir.builder import require
from nnrt.ir.operations import reduction
from nnrt.ir.operations.creation import TensorLike, asarray, ones, zeros
from nnrt.ir.operations.indexing import scatter, take
from nnrt.ir.operations.movement import broadcast_to, concat, expand_dims, permute_dims, split
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import broadcast_shapes, normalize_axis, replace_axis
from nnrt.ir.tensor import Tensor


def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    """Return `arrays` broadcast to their common shape."""
    tensors = [asarray(x) for x in arrays]
    return [broadcast_to(x, broadcast_shapes(*(other.shape for other in tensors))) for x in tensors]


def swapaxes(x: TensorLike, first: int, second: int) -> Tensor:
    """Return `x` with the axes `first` and `second` swapped."""
    x = asarray(x)
    axes = list(range(x.ndim))
    axes[normalize_axis(first, x.ndim)], axes[normalize_axis(second, x.ndim)] = second, first
    return permute_dims(x, axes)


def roll(x: TensorLike, shift: Any, axis: int | Sequence[int] | None = None) -> Tensor:
    """Return `x` shifted cyclically by `shift` along `axis`, or in flattened order if `axis` is None."""
    x = asarray(x)
    if axis is None:
        return roll(x.reshape(x.size), shift, 0).reshape(x.shape)
    axes = axis if isinstance(axis, Sequence) else [axis]
    shifts = shift if isinstance(shift, Sequence) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise ModelError(f"cannot roll the axes {axis} by {shift}")
    for roll_axis, amount in zip(axes, shifts, strict=True):
        size = x.shape[normalize_axis(roll_axis, x.ndim)]
        wrapped = dims.modulo(to_dim(amount), size)
        x = concat(split(x, [size - wrapped, wrapped], roll_axis)[::-1], roll_axis)
    return x


def repeat(x: TensorLike, repeats: TensorLike, axis: int | None = None) -> Tensor:
    """Repeat each value along `axis`. `repeats` is one count for all values, or a count for each."""
    x, counts = asarray(x), asarray(repeats)
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if counts.size == 1:
        copies = broadcast_to(expand_dims(x, axis + 1), replace_axis(x.shape, axis, size, to_dim(counts)))
        return copies.reshape(replace_axis(x.shape, axis, size * to_dim(counts)))
    counts = broadcast_to(counts.astype(np.int64), (size,))
    require(to_dim(reduction.all(counts >= 0)), "a value cannot be repeated a negative number of times")
    total = to_dim(reduction.sum(counts))
    boundaries = scatter(zeros(total + 1, np.int64), reduction.cumulative_sum(counts), ones(size, np.int64), "add")
    return take(x, reduction.cumulative_sum(boundaries)[:total], axis)
