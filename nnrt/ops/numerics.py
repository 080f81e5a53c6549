"""Numerical, statistical and linear algebra functions, composed of core operations."""

import math
from collections.abc import Sequence

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import dims
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations import reduction
from nnrt.ir.operations.creation import TensorLike, asarray, promote_operands
from nnrt.ir.operations.linear import matmul
from nnrt.ir.operations.movement import concat, moveaxis, permute_dims, slice_axis
from nnrt.ir.operations.reduction import Axes
from nnrt.ir.shapes import normalize_axes, normalize_axis, unify_sizes
from nnrt.ir.tensor import Tensor


def _promote_to_float(*values: TensorLike) -> list[Tensor]:
    return [x if x.dtype.kind == "f" else x.astype(np.float32) for x in promote_operands(*values)]


def positive(x: TensorLike) -> Tensor:
    """Return `x` unchanged, as a tensor."""
    return asarray(x)


def log2(x: TensorLike) -> Tensor:
    """Return the base-2 logarithm of `x`, elementwise."""
    return ew.log(x) / math.log(2)


def log10(x: TensorLike) -> Tensor:
    """Return the base-10 logarithm of `x`, elementwise."""
    return ew.log(x) / math.log(10)


def signbit(x: TensorLike) -> Tensor:
    """Return whether the sign bit of each value is set. The result is False for every NaN."""
    (x,) = _promote_to_float(x)
    return (x < 0) | (1 / x < 0)  # The reciprocal exposes the sign of a zero.


def copysign(magnitude: TensorLike, sign: TensorLike) -> Tensor:
    """Return `magnitude` with the sign of `sign`, elementwise."""
    magnitude, sign = _promote_to_float(magnitude, sign)
    return ew.abs(magnitude) * (1 - 2 * signbit(sign).astype(sign.dtype))


def hypot(a: TensorLike, b: TensorLike) -> Tensor:
    """Return `sqrt(a * a + b * b)` without intermediate overflow."""
    a, b = map(ew.abs, _promote_to_float(a, b))
    larger, smaller = ew.maximum(a, b), ew.minimum(a, b)
    length = larger * ew.sqrt(ew.square(ew.where(a == b, 1, smaller / larger)) + 1)
    return ew.where((a == math.inf) | (b == math.inf), math.inf, length)


def logaddexp(a: TensorLike, b: TensorLike) -> Tensor:
    """Return `log(exp(a) + exp(b))` without intermediate overflow."""
    a, b = _promote_to_float(a, b)
    return ew.maximum(a, b) + ew.log1p(ew.exp(ew.where(a == b, 0, -ew.abs(a - b))))


def nextafter(x: TensorLike, toward: TensorLike) -> Tensor:
    """Return the next representable value after `x` in the direction of `toward`."""
    x, toward = _promote_to_float(x, toward)
    bits = ew.bitcast(x, f"i{x.dtype.itemsize}")
    neighbor = ew.bitcast(ew.where((toward > x) == (x > 0), bits + 1, bits - 1), x.dtype)
    neighbor = ew.where(x == 0, copysign(np.finfo(x.dtype).smallest_subnormal, toward), neighbor)
    return ew.where(x == toward, toward, ew.where(ew.isnan(x) | ew.isnan(toward), math.nan, neighbor))


def var(x: TensorLike, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """Return the variance along `axis`. The divisor is the element count minus `correction`."""
    (x,) = _promote_to_float(x)
    mean_square = reduction.mean(ew.square(x - reduction.mean(x, axis, keepdims=True)), axis, keepdims)
    if not correction:
        return mean_square
    count = asarray(dims.product(x.shape[index] for index in normalize_axes(axis, x.ndim)), np.float64)
    return mean_square * (count / ew.maximum(count - correction, 0)).astype(x.dtype)


def std(x: TensorLike, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """Return the standard deviation along `axis`: the square root of `var`."""
    return ew.sqrt(var(x, axis, correction=correction, keepdims=keepdims))


def count_nonzero(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the number of nonzero values along `axis`."""
    return reduction.sum(asarray(x, bool), axis, keepdims)


def diff(x: TensorLike, *, axis: int = -1, n: int = 1, prepend: TensorLike = None, append: TensorLike = None) -> Tensor:
    """Return the `n`-th forward difference along `axis`, after concatenating `prepend`, `x` and `append`."""
    x = concat([part for part in (prepend, x, append) if part is not None], axis)
    for _ in range(n):
        size = dims.maximum(x.shape[axis] - 1, 0)
        later, earlier = slice_axis(x, axis, 1, size), slice_axis(x, axis, 0, size)
        x = later != earlier if x.dtype == bool else later - earlier
    return x


def tensordot(a: TensorLike, b: TensorLike, axes: int | Sequence[Sequence[int] | int] = 2) -> Tensor:
    """Contract the last `axes` axes of `a` with the first of `b`, or the two lists of axes in `axes`."""
    a, b = promote_operands(a, b)
    axis_lists = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    a_axes, b_axes = (
        [normalize_axis(axis, x.ndim) for axis in ([axis_list] if isinstance(axis_list, int) else axis_list)]
        for x, axis_list in zip((a, b), axis_lists, strict=True)
    )
    if len(a_axes) != len(b_axes):
        raise ModelError(f"cannot contract the axes {a_axes} with {b_axes}")
    pairs = zip(a_axes, b_axes, strict=True)
    depth = dims.product([unify_sizes(a.shape[i], b.shape[j], "the sizes of contracted axes") for i, j in pairs])
    a = permute_dims(a, [*(axis for axis in range(a.ndim) if axis not in a_axes), *a_axes])
    b = permute_dims(b, [*b_axes, *(axis for axis in range(b.ndim) if axis not in b_axes)])
    rows, columns = a.shape[: a.ndim - len(a_axes)], b.shape[len(b_axes) :]
    return matmul(a.reshape(dims.product(rows), depth), b.reshape(depth, dims.product(columns))).reshape(rows + columns)


def vecdot(a: TensorLike, b: TensorLike, axis: int = -1) -> Tensor:
    """Return the dot products of the vectors of `a` and `b` along `axis`."""
    a, b = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    unify_sizes(a.shape[-1], b.shape[-1], "the lengths of the vectors")
    return reduction.sum(a * b, -1)


def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the outer product of flattened `a` and `b`."""
    a, b = promote_operands(a, b)
    return a.reshape(a.size, 1) * b.reshape(b.size)
