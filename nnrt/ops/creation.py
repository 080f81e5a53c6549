"""The array API's creation functions that are composed of several core operations."""

import numpy as np
from numpy.typing import DTypeLike

from nnrt.errors import ModelError
from nnrt.graph import dims
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import TensorLike, arange, asarray
from nnrt.ir.operations.movement import expand_dims, reshape_along_axis
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor
from nnrt.ops.manipulation import broadcast_arrays


def _make_diagonal_offsets(rows: TensorLike, columns: TensorLike) -> Tensor:
    """Return `column - row` for each element of a matrix."""
    return arange(to_dim(columns)) - expand_dims(arange(to_dim(rows)), 1)


def _get_diagonal_offsets(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ModelError(f"expected a tensor of rank 2 or more, got shape {x.shape}")
    return _make_diagonal_offsets(*x.shape[-2:])


def tril(x: TensorLike, k: TensorLike = 0) -> Tensor:
    """Return `x` with zeros above diagonal `k` of its last two axes."""
    x = asarray(x)
    return ew.where(_get_diagonal_offsets(x) <= k, x, asarray(0, x.dtype))


def triu(x: TensorLike, k: TensorLike = 0) -> Tensor:
    """Return `x` with zeros below diagonal `k` of its last two axes."""
    x = asarray(x)
    return ew.where(_get_diagonal_offsets(x) >= k, x, asarray(0, x.dtype))


def eye(n_rows: TensorLike, n_cols: TensorLike = None, k: TensorLike = 0, dtype: DTypeLike = np.float32) -> Tensor:
    """Return a matrix with ones on diagonal `k` and zeros elsewhere."""
    return (_make_diagonal_offsets(n_rows, n_rows if n_cols is None else n_cols) == k).astype(dtype)


def linspace(
    start: TensorLike, stop: TensorLike, num: TensorLike, *, dtype: DTypeLike = np.float32, endpoint: bool = True
) -> Tensor:
    """Return `num` evenly spaced values from `start` to `stop`, which is included if `endpoint`."""
    first, last, count = asarray(start, np.float64), asarray(stop, np.float64), to_dim(num)
    indices, intervals = arange(count), dims.maximum(count - int(endpoint), 1)
    values = indices.astype(np.float64) * ((last - first) / asarray(intervals, np.float64)) + first
    return ew.where(indices == intervals, last, values).astype(dtype)


def meshgrid(*arrays: TensorLike, indexing: str = "xy") -> list[Tensor]:
    """Return coordinate grids from vectors, with Cartesian ("xy") or matrix ("ij") `indexing`."""
    if indexing not in ("xy", "ij"):
        raise ModelError(f"expected indexing 'xy' or 'ij', got {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    vectors_and_axes = zip(map(asarray, arrays), axes, strict=True)
    return broadcast_arrays(*(reshape_along_axis(x, axis, len(axes)) for x, axis in vectors_and_axes))
