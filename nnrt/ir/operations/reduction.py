"""Reductions, prefix scans, softmax and normalization. The core reductions keep the reduced axes, with size 1."""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Operand, dims
from nnrt.ir.attributes import (
    ArgReduceAttributes,
    CumulateAttributes,
    NormalizeAttributes,
    ReduceAttributes,
    SoftmaxAttributes,
)
from nnrt.ir.builder import emit, make_dims_tensor, require
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import TensorLike, asarray
from nnrt.ir.operations.movement import squeeze
from nnrt.ir.registry import TensorType, define_operation, document_function
from nnrt.ir.scalars import wrap_to_dtype
from nnrt.ir.shapes import normalize_axes, normalize_axis, replace_axis, unify_dtypes
from nnrt.ir.tensor import Tensor

type Axes = int | Sequence[int] | None
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
_SYMBOLIC_FUNCTIONS: dict[str, Any] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": dims.minimum,
    "max": dims.maximum,
}


def get_identity(function: str, dtype: np.dtype[Any]) -> Any:
    """Return the identity element of the reduction `function` for `dtype`."""
    if function not in ("min", "max"):
        return int(function == "prod")
    if dtype.kind == "b":
        return function == "min"
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if function == "min" else low


def widen_for_accumulation(x: np.ndarray) -> np.ndarray:
    """Return float `x` as float64, so that the accumulated rounding error is negligible."""
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def _infer_reduce(x: Operand, *, function: str, axes: tuple[int, ...]) -> TensorType:
    dtype = unify_dtypes(x, kinds={"mean": "f", "min": "biuf", "max": "biuf"}.get(function, "iuf"))
    return dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _evaluate_reduce(x: np.ndarray, *, function: str, axes: tuple[int, ...]) -> np.ndarray:
    dtype = np.dtype(np.float64) if x.dtype.kind == "f" else x.dtype  # NumPy converts in blocks, without a copy.
    result = _UFUNCS[function].reduce(x, axes, dtype, keepdims=True, initial=get_identity(function, x.dtype))
    return result / math.prod(x.shape[axis] for axis in axes) if function == "mean" else result


def _simplify_reduce(x: Operand, *, function: str, axes: tuple[int, ...]) -> Operand | None:
    if builtins.all(x.shape[axis] == 1 for axis in axes):
        return x
    if x.tracked_values is not None and len(axes) == x.ndim:
        value = wrap_to_dtype(functools.reduce(_SYMBOLIC_FUNCTIONS[function], x.tracked_values), x.dtype)
        return emit("reshape", make_dims_tensor(value, x.dtype), shape=(1,) * x.ndim)
    return None


def _infer_arg_reduce(x: Operand, *, function: str, axis: int) -> TensorType:
    require(x.shape[axis] > 0, f"an empty axis has no arg{function}")
    return np.dtype(np.int64), replace_axis(x.shape, axis, 1)


def _evaluate_arg_reduce(x: np.ndarray, *, function: str, axis: int) -> np.ndarray:
    return (np.argmax if function == "max" else np.argmin)(x, axis, keepdims=True)


def _evaluate_cumulate(x: np.ndarray, *, function: str, axis: int) -> np.ndarray:
    return _UFUNCS[function].accumulate(x, axis, x.dtype)


def _evaluate_softmax(x: np.ndarray, *, axis: int, log: bool) -> np.ndarray:
    shifted = widen_for_accumulation(x) - x.max(axis, keepdims=True, initial=-np.inf)
    total = np.exp(shifted).sum(axis, keepdims=True)
    return shifted - np.log(total) if log else np.exp(shifted) / total


def _evaluate_normalize(x: np.ndarray, *, axes: tuple[int, ...], epsilon: float, center: bool) -> np.ndarray:
    x = widen_for_accumulation(x)
    if center:
        x = x - _evaluate_reduce(x, function="mean", axes=axes)
    return x / np.sqrt(_evaluate_reduce(x * x, function="mean", axes=axes) + epsilon)


define_operation(
    "reduce",
    _infer_reduce,
    _evaluate_reduce,
    simplify=_simplify_reduce,
    attributes=ReduceAttributes,
    description="(x): `function` over `axes`, which remain with size 1.",
)
define_operation(
    "arg_reduce",
    _infer_arg_reduce,
    _evaluate_arg_reduce,
    attributes=ArgReduceAttributes,
    description="(x): the int64 index of the first minimum or maximum along `axis`, with size 1 there.",
)
define_operation(
    "cumulate",
    lambda x, **_: (unify_dtypes(x, kinds="iuf"), x.shape),
    _evaluate_cumulate,
    attributes=CumulateAttributes,
    description="(x): the inclusive prefix sum or product along `axis`.",
)
define_operation(
    "softmax",
    lambda x, **_: (unify_dtypes(x, kinds="f"), x.shape),
    _evaluate_softmax,
    attributes=SoftmaxAttributes,
    description="(x): the softmax along `axis`, or its logarithm if `log`.",
)
define_operation(
    "normalize",
    lambda x, **_: (unify_dtypes(x, kinds="f"), x.shape),
    _evaluate_normalize,
    attributes=NormalizeAttributes,
    description="(x): `x / sqrt(mean(x * x) + epsilon)` over `axes`, with `x` centered first if `center`.",
)


def _make_reduction(
    name: str, meaning: str, function: str, prepare: Callable[[Tensor], Tensor] = lambda x: x
) -> Callable[..., Tensor]:
    def reduce(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
        x = prepare(asarray(x))
        axes = normalize_axes(axis, x.ndim)
        result = emit("reduce", x, function=function, axes=axes)
        return result if keepdims else squeeze(result, axes)

    return document_function(reduce, name, f"Return {meaning} along `axis`, or over all axes by default.")


def _convert_bool_to_int(x: Tensor) -> Tensor:
    return x.astype(np.int64) if x.dtype == bool else x


sum = _make_reduction("sum", "the sum", "sum", _convert_bool_to_int)
prod = _make_reduction("prod", "the product", "prod", _convert_bool_to_int)
mean = _make_reduction("mean", "the mean", "mean", lambda x: x if x.dtype.kind == "f" else x.astype(np.float32))
min = _make_reduction("min", "the minimum", "min")
max = _make_reduction("max", "the maximum", "max")
all = _make_reduction("all", "whether all values are nonzero", "min", lambda x: x.astype(bool))
any = _make_reduction("any", "whether any value is nonzero", "max", lambda x: x.astype(bool))


def compute_integer_mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return the exact mean of integer `x`, rounded toward zero, in its dtype. `axes` remain with size 1."""
    count = dims.product(x.shape[axis] for axis in axes)
    require(count <= 1 << 31, "an integer mean of {} values is not supported: the maximum is 2**31", count)
    if x.dtype.itemsize < 8:
        return ew.truncate_divide(sum(x.astype(np.int64), axes, keepdims=True), count).astype(x.dtype)
    # The mean of the high halves is less than 2**33 below the result, so the residual of a wrapping sum fits uint64.
    divisor = asarray(count, x.dtype)
    estimate = ew.floor_divide(sum(x >> 32, axes, keepdims=True), divisor) << 32
    residual = (sum(x, axes, keepdims=True) - estimate * divisor).astype(np.uint64)
    floor = estimate + ew.floor_divide(residual, divisor.astype(np.uint64)).astype(x.dtype)
    return floor + ((floor < 0) & (residual % divisor.astype(np.uint64) != 0)).astype(x.dtype)


def _make_arg_reduction(function: str) -> Callable[..., Tensor]:
    def arg_reduce(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
        x = asarray(x)
        if axis is None:
            return arg_reduce(x.reshape(x.size), 0).reshape((1,) * x.ndim * keepdims)
        result = emit("arg_reduce", x, function=function, axis=normalize_axis(axis, x.ndim))
        return result if keepdims else squeeze(result, axis)

    docstring = f"Return the int64 index of the first {function}imum along `axis`, or in flattened `x` by default."
    return document_function(arg_reduce, f"arg{function}", docstring)


argmin, argmax = _make_arg_reduction("min"), _make_arg_reduction("max")


def _emit_cumulate(x: Tensor, function: str, axis: int | None) -> Tensor:
    if axis is None and x.ndim != 1:
        raise ModelError(f"axis is required unless the tensor has rank 1, got shape {x.shape}")
    return emit("cumulate", _convert_bool_to_int(x), function=function, axis=normalize_axis(axis or 0, x.ndim))


def cumulative_sum(x: TensorLike, axis: int | None = None) -> Tensor:
    """Return the inclusive prefix sums along `axis`."""
    return _emit_cumulate(asarray(x), "sum", axis)


def cumulative_prod(x: TensorLike, axis: int | None = None) -> Tensor:
    """Return the inclusive prefix products along `axis`."""
    return _emit_cumulate(asarray(x), "prod", axis)


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """Return `exp(x) / sum(exp(x))` along `axis`, computed without overflow."""
    x = asarray(x)
    return emit("softmax", x, axis=normalize_axis(axis, x.ndim), log=False)


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """Return the logarithm of the softmax along `axis`, computed without overflow."""
    x = asarray(x)
    return emit("softmax", x, axis=normalize_axis(axis, x.ndim), log=True)


def layer_norm(
    x: TensorLike,
    scale: TensorLike = None,
    bias: TensorLike = None,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    center: bool = True,
) -> Tensor:
    """Normalize `x` to zero mean and unit variance along `axis`, then apply `scale` and `bias`.

    With `center=False` the mean is not subtracted, which is RMS normalization.
    """
    x = asarray(x)
    x = emit("normalize", x, axes=normalize_axes(axis, x.ndim), epsilon=float(epsilon), center=bool(center))
    x = x if scale is None else ew.multiply(x, scale)
    return x if bias is None else ew.add(x, bias)
