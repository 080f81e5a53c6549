"""Lowers reductions, cumulative sums and products, and the softmax family."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.frontends.onnx.node import Node, register_lowering, require_static_ints
from nnrt.frontends.onnx.operators.common import promote_to_float
from nnrt.frontends.onnx.operators.shapes import flatten_to_matrix
from nnrt.graph import Dim, dims
from nnrt.ir.builder import make_dims_tensor
from nnrt.ir.operations import reduction
from nnrt.ir.scalars import to_dims
from nnrt.ir.shapes import normalize_axes, normalize_axis
from nnrt.ir.tensor import Tensor

Axes = tuple[int, ...]


def _compute_sum(x: Tensor, axes: Axes) -> Tensor:
    return reduction.sum(x, axes, keepdims=True)


def _compute_mean(x: Tensor, axes: Axes) -> Tensor:
    return ops.mean(x, axes, keepdims=True) if x.dtype.kind == "f" else reduction.compute_integer_mean(x, axes)


def _widen_int32(x: Tensor, dtype: type[np.generic]) -> Tensor:
    """Cast `x` to `dtype` if it is int32, which ONNX Runtime accumulates without overflow."""
    return x.astype(dtype) if x.dtype == np.int32 else x


def _compute_product(x: Tensor, axes: Axes) -> Tensor:
    if x.dtype == np.int32 and x.is_tracked and len(axes) == x.ndim:
        # A product of sizes stays in registers. Clamping keeps each partial product within int64, and keeps its sign.
        product: Dim = 1
        for factor in to_dims(x):
            product = dims.clamp(product * factor, -(1 << 31), 1 << 31)
        return make_dims_tensor(product).reshape((1,) * x.ndim)
    return reduction.prod(_widen_int32(x, np.float64), axes, keepdims=True)


def _convert_result(result: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Cast `result` to `dtype`. As in ONNX Runtime, a result that was accumulated in a wider type saturates."""
    if dtype.kind != "i" or result.dtype == dtype:
        return result.astype(dtype)
    minimum, maximum = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.itemsize < 8:
        return ops.clip(result, minimum, maximum).astype(dtype)
    return ops.where(result >= maximum, maximum, ops.maximum(result, minimum).astype(dtype))


def _compute_log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    max_value = ops.max(promote_to_float(x), axes, keepdims=True)
    shift = ops.where(ops.isfinite(max_value), max_value, 0)
    return ops.log(_compute_sum(ops.exp(promote_to_float(x) - shift), axes)) + shift


def compute_lp_norm(x: Tensor, p: float, sum_powers: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the p-norm of `x` over the elements that `sum_powers` reduces."""
    return (sum_powers(promote_to_float(x if p == 2 else abs(x)) ** p) ** (1 / p)).astype(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda x, axes: _compute_sum(_widen_int32(x, np.int64), axes),
    "ReduceMean": _compute_mean,
    "ReduceMax": functools.partial(ops.max, keepdims=True),
    "ReduceMin": functools.partial(ops.min, keepdims=True),
    "ReduceProd": _compute_product,
    "ReduceL1": lambda x, axes: _compute_sum(abs(_widen_int32(x, np.int64)), axes),
    "ReduceL2": lambda x, axes: ops.sqrt(_compute_sum(ops.square(promote_to_float(x)), axes)),
    "ReduceSumSquare": lambda x, axes: _compute_sum(ops.square(_widen_int32(x, np.float64)), axes),
    "ReduceLogSum": lambda x, axes: ops.log(_compute_sum(promote_to_float(x), axes)),
    "ReduceLogSumExp": _compute_log_sum_exp,
}


@register_lowering(*_REDUCTIONS)
def _lower_reduce(node: Node, x: Tensor, axes_input: Tensor | None = None) -> Tensor:
    axes = normalize_axes(node.get_axes(axes_input) or (() if node.get("noop_with_empty_axes") else None), x.ndim)
    result = _convert_result(_REDUCTIONS[node.operation.kind](x, axes), x.dtype)
    return result if node["keepdims"] else ops.squeeze(result, axes)


@register_lowering("ArgMax", "ArgMin")
def _lower_arg_reduce(node: Node, x: Tensor) -> Tensor:
    arg_reduce, axis = (
        ops.argmax if node.operation.kind == "ArgMax" else ops.argmin,
        normalize_axis(node["axis"], x.ndim),
    )
    if node.get("select_last_index"):
        return x.shape[axis] - 1 - arg_reduce(ops.flip(x, axis), axis, node["keepdims"])
    return arg_reduce(x, axis, node["keepdims"])


@register_lowering("CumSum", "CumProd")
def _lower_cumulative(node: Node, x: Tensor, axis_input: Tensor) -> Tensor:
    (axis,), is_sum = (
        normalize_axes(require_static_ints(axis_input, "the axis"), x.ndim),
        node.operation.kind == "CumSum",
    )
    flipped = (axis,) if node["reverse"] else ()
    totals = (reduction.cumulative_sum if is_sum else reduction.cumulative_prod)(ops.flip(x, flipped), axis)
    if node["exclusive"]:
        shifted = ops.pad(totals, [(int(index == axis), 0) for index in range(x.ndim)], value=int(not is_sum))
        totals = ops.slice_axis(shifted, axis, 0, x.shape[axis])
    return ops.flip(totals, flipped)


def _compute_hardmax(x: Tensor, axis: int) -> Tensor:
    # Pad an empty axis to one element, so that argmax is defined.
    padded = ops.pad(x, [(0, dims.equal(size, 0) if index == axis else 0) for index, size in enumerate(x.shape)])
    return ops.one_hot(ops.argmax(padded, axis), x.shape[axis], axis=axis).astype(x.dtype)


_SOFTMAXES = {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax, "Hardmax": _compute_hardmax}


@register_lowering(*_SOFTMAXES)
def _lower_softmax(node: Node, x: Tensor) -> Tensor:
    function, axis = _SOFTMAXES[node.operation.kind], normalize_axis(node["axis"], x.ndim)
    if node.version >= 13 or all(size == 1 for size in x.shape[axis + 1 :]):
        return function(x, axis)
    return function(flatten_to_matrix(x, axis), 1).reshape(x.shape)
