"""The array API's set functions and `searchsorted`, implemented by stable sorting."""

from typing import NamedTuple

import numpy as np

from nnrt.errors import ModelError
from nnrt.ir.operations import reduction
from nnrt.ir.operations.creation import TensorLike, arange, asarray, promote_operands, zeros
from nnrt.ir.operations.indexing import scatter, take
from nnrt.ir.operations.movement import concat
from nnrt.ir.operations.searching import argsort, flatnonzero, sort
from nnrt.ir.tensor import Tensor
from nnrt.ops.manipulation import roll
from nnrt.ops.numerics import diff


class UniqueAll(NamedTuple):
    """The result of `unique_all`."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`."""

    values: Tensor
    inverse_indices: Tensor


def _undo_permutation(values: Tensor, order: Tensor) -> Tensor:
    return scatter(zeros(order.shape, values.dtype), order, values)


def unique_all(x: TensorLike) -> UniqueAll:
    """Return the sorted distinct values, their first indices, the inverse indices and the counts. NaNs are distinct."""
    x = asarray(x)
    order = argsort(x.reshape(x.size))
    sorted_values = take(x.reshape(x.size), order)
    is_first = (sorted_values != roll(sorted_values, 1)) | (arange(x.size) == 0)
    starts = flatnonzero(is_first)
    inverse = _undo_permutation(reduction.cumulative_sum(is_first) - 1, order).reshape(x.shape)
    return UniqueAll(take(sorted_values, starts), take(order, starts), inverse, diff(starts, append=[x.size]))


def unique_values(x: TensorLike) -> Tensor:
    """Return the distinct values of `x` in ascending order."""
    return unique_all(x).values


def unique_counts(x: TensorLike) -> UniqueCounts:
    """Return the sorted distinct values of `x` and the count of each."""
    result = unique_all(x)
    return UniqueCounts(result.values, result.counts)


def unique_inverse(x: TensorLike) -> UniqueInverse:
    """Return the sorted distinct values of `x` and the indices into them that reconstruct `x`."""
    result = unique_all(x)
    return UniqueInverse(result.values, result.inverse_indices)


def searchsorted(
    sorted_values: TensorLike, values: TensorLike, side: str = "left", sorter: TensorLike = None
) -> Tensor:
    """Return the insertion index of each of `values`: before equal entries, or after them if `side` is "right"."""
    sorted_values, values = promote_operands(sorted_values, values)
    if side not in ("left", "right") or sorted_values.ndim != 1:
        raise ModelError(f"expected a vector and the side 'left' or 'right', got {sorted_values} and {side!r}")
    parts = [values.reshape(values.size), sorted_values if sorter is None else take(sorted_values, sorter)]
    # A stable sort of the concatenation keeps each value on its initial side of equal entries.
    order = argsort(concat(parts if side == "left" else parts[::-1]))
    first = 0 if side == "left" else sorted_values.size
    is_value = (order >= first) & (order < first + values.size)
    preceding_counts = _undo_permutation(reduction.cumulative_sum((~is_value).astype(np.int64)), order)
    return preceding_counts[first : first + values.size].reshape(values.shape)


def isin(x: TensorLike, candidates: TensorLike, invert: bool = False) -> Tensor:
    """Return whether each value of `x` is in `candidates`, or is not if `invert`."""
    x, candidates = promote_operands(x, candidates)
    sorted_values = sort(candidates.reshape(candidates.size))
    is_member = (searchsorted(sorted_values, x, "right") > searchsorted(sorted_values, x)) & (x == x)
    return ~is_member if invert else is_member
