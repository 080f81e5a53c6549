"""Lowerings of operators that work along axes: reductions, normalizations, sorting and segment reductions."""

import functools
from collections.abc import Callable

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.composites.normalization import l2_normalize, local_response_norm
from nnrt.frontends.tflite.lowering import LOWERINGS, Node, register_lowering
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations import reduction
from nnrt.ir.operations.reduction import get_identity
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import normalize_axes, normalize_axis
from nnrt.ops import Tensor
from nnrt.ops.sets import unique_all


def _compute_mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if x.dtype.kind == "f":
        return ops.mean(x, axes, keepdims)
    count = dims.product(x.shape[axis] for axis in normalize_axes(axes, x.ndim))
    return ops.truncate_divide(reduction.sum(x.astype(np.int64), axes, keepdims), count)


def _lower_reduction(function: Callable[..., Tensor], stays_quantized: bool, node: Node) -> Tensor:
    x = node.requantize_input(0) if stays_quantized else node.dequantize_input(0)
    return function(x, node.get_axes(1) if x.ndim else [], bool(node.get_option("keep_dims")))


LOWERINGS.update(
    MEAN=functools.partial(_lower_reduction, _compute_mean, False),
    SUM=functools.partial(_lower_reduction, reduction.sum, False),
    REDUCE_PROD=functools.partial(_lower_reduction, reduction.prod, False),
    REDUCE_MAX=functools.partial(_lower_reduction, ops.max, True),
    REDUCE_MIN=functools.partial(_lower_reduction, ops.min, True),
    REDUCE_ANY=functools.partial(_lower_reduction, ops.any, True),
    REDUCE_ALL=functools.partial(_lower_reduction, ops.all, True),
    ARG_MAX=lambda node: ops.argmax(node[0], node.get_axis(1)),
    ARG_MIN=lambda node: ops.argmin(node[0], node.get_axis(1)),
    SOFTMAX=lambda node: ops.softmax(node.dequantize_input(0) * node.get_option("beta")),
    LOG_SOFTMAX=lambda node: ops.log_softmax(node.dequantize_input(0)),
    TOPK_V2=lambda node: ops.top_k(node[0], node.get_dim(1)),
)


@register_lowering("L2_NORMALIZATION")
def _lower_l2_normalization(node: Node) -> Tensor:
    return node.activation(l2_normalize(node.dequantize_input(0)))


@register_lowering("LOCAL_RESPONSE_NORMALIZATION")
def _lower_local_response_normalization(node: Node) -> Tensor:
    return local_response_norm(
        node.dequantize_input(0), *map(node.get_option, ("radius", "radius", "bias", "alpha", "beta"))
    )


@register_lowering("CUMSUM")
def _lower_cumsum(node: Node) -> Tensor:
    x = node.dequantize_input(0)
    axis = normalize_axis(node.get_axis(1), x.ndim)
    reversed_axes = [axis] * bool(node.get_option("reverse"))
    sums = reduction.cumulative_sum(ops.flip(x, reversed_axes), axis)
    if node.get_option("exclusive"):
        shifted = ops.pad(sums, [(int(index == axis), 0) for index in range(x.ndim)])
        sums = ops.slice_axis(shifted, axis, 0, x.shape[axis])
    return ops.flip(sums, reversed_axes)


@register_lowering("WHERE")
def _lower_where(node: Node) -> Tensor:
    if not node[0].ndim:
        raise ModelError("expected a condition of rank >= 1, got a scalar")
    return ops.stack(ops.nonzero(node[0]), 1)


@register_lowering("UNIQUE")
def _lower_unique(node: Node) -> list[Tensor]:
    """Return the distinct values in order of first occurrence, and the inverse indices."""
    sorted_unique = unique_all(node.get_ranked_input(0, 1))
    order = ops.argsort(sorted_unique.indices)
    return [ops.take(sorted_unique.values, order), ops.take(ops.argsort(order), sorted_unique.inverse_indices)]


def _reduce_segments(x: Tensor, ids: Tensor, count: Dim, function: str) -> Tensor:
    """Reduce the rows of `x` that have equal `ids` into `count` segments. A row with a negative id is dropped."""
    row_shape = x.shape[ids.ndim :]
    identity = get_identity(function, x.dtype)
    if x.dtype.kind == "f":
        identity = np.clip(identity, np.finfo(x.dtype).min, np.finfo(x.dtype).max)
    rows = ops.maximum(ids.reshape(ids.size).astype(np.int64) + 1, 0)
    scatter_reduction = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}[function]
    initial = ops.full((count + 1, *row_shape), identity, x.dtype)
    return ops.slice_axis(ops.scatter(initial, rows, x.reshape(ids.size, *row_shape), scatter_reduction), 0, 1, count)


@register_lowering("SEGMENT_SUM")
def _lower_segment_sum(node: Node) -> Tensor:
    ids = node.get_ranked_input(1, 1)
    increments = ids - ops.slice_axis(ops.pad(ids, [(1, 0)], value=-1), 0, 0, ids.shape[0])
    is_valid = (ids >= 0) & (increments >= 0) & (increments <= 1)
    require(to_dim(ops.all(is_valid)), "segment ids must start at 0 and increase in steps of 0 or 1")
    return _reduce_segments(node.dequantize_input(0), ids, to_dim(ops.maximum(ops.max(ids), -1)) + 1, "sum")


def _lower_unsorted_segments(function: str, node: Node) -> Tensor:
    return _reduce_segments(node.dequantize_input(0), node[1], node.get_dim(2), function)


LOWERINGS.update(
    (f"UNSORTED_SEGMENT_{function.upper()}", functools.partial(_lower_unsorted_segments, function))
    for function in ("sum", "prod", "min", "max")
)
