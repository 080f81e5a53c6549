"""Stable sorting, top-k selection and the indices of nonzero values."""

import numpy as np

from nnrt.graph import Dim, Operand, dims
from nnrt.ir.attributes import NoAttributes, TopKAttributes
from nnrt.ir.builder import create_symbolic_size, emit, emit_multiple, require
from nnrt.ir.operations.creation import TensorLike, asarray
from nnrt.ir.operations.movement import moveaxis, reshape
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor

_INT64 = np.dtype(np.int64)


def _infer_top_k(x: Operand, *, count: Dim, largest: bool) -> list[TensorType]:
    require(dims.all_of(count >= 0, count <= x.shape[-1]), "cannot take the top {} of {} values", count, x.shape[-1])
    return [(x.dtype, (*x.shape[:-1], count)), (_INT64, (*x.shape[:-1], count))]


def _evaluate_top_k(x: np.ndarray, *, count: int, largest: bool) -> list[np.ndarray]:
    if largest:
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(x, kind="stable")
    return [np.take_along_axis(x, order[..., :count], -1), order[..., :count]]


define_operation(
    "top_k",
    _infer_top_k,
    _evaluate_top_k,
    attributes=TopKAttributes,
    description="(x): the `count` largest or smallest values of the last axis, sorted, and their indices.",
)
define_operation(
    "nonzero",
    lambda mask: (_INT64, (create_symbolic_size(),)),
    np.flatnonzero,
    attributes=NoAttributes,
    description="(mask): the int64 indices of the true values of a one-dimensional `mask`.",
)


def top_k(x: TensorLike, count: TensorLike, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the `count` largest or smallest values, sorted stably, and their int64 indices. NaN is the largest."""
    values, indices = emit_multiple("top_k", moveaxis(x, axis, -1), count=to_dim(count), largest=bool(largest))
    return moveaxis(values, -1, axis), moveaxis(indices, -1, axis)


def sort(x: TensorLike, axis: int = -1, descending: bool = False) -> Tensor:
    """Return `x` sorted along `axis`."""
    x = asarray(x)
    return top_k(x, x.shape[normalize_axis(axis, x.ndim)], axis, descending)[0]


def argsort(x: TensorLike, axis: int = -1, descending: bool = False) -> Tensor:
    """Return the int64 indices that sort `x` stably along `axis`."""
    x = asarray(x)
    return top_k(x, x.shape[normalize_axis(axis, x.ndim)], axis, descending)[1]


def flatnonzero(x: TensorLike) -> Tensor:
    """Return the int64 indices of the nonzero values of flattened `x`."""
    mask = asarray(x, bool)
    return emit("nonzero", reshape(mask, (mask.size,)))


def nonzero(x: TensorLike) -> tuple[Tensor, ...]:
    """Return the coordinates of the nonzero values, one tensor for each axis."""
    x = asarray(x)
    flat = flatnonzero(x)
    quotients = [flat // dims.product(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    return tuple(quotient % x.shape[axis] if axis else quotient for axis, quotient in enumerate(quotients))
