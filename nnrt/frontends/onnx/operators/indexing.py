"""Lowers gather, scatter, sorting and search operators, whose indices are run-time data."""

from collections.abc import Callable

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends import composites
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.common import require_sequence_lengths
from nnrt.graph import Dim, dims
from nnrt.ir.operations.indexing import require_nonnegative_indices, take_along_axis
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.operations.movement import reshape_along_axis
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor

_REDUCTIONS = {"none": None, "add": "add", "mean": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}

register_lowering("Gather")(lambda node, x, indices: ops.take(x, indices, node["axis"]))
register_lowering("GatherElements")(lambda node, x, indices: take_along_axis(x, indices, node["axis"]))
register_lowering("GatherND")(lambda node, x, indices: ops.gather_nd(x, indices, node.get("batch_dims", 0)))


def _apply_scatter(
    node: Node, write: Callable[[Tensor, Tensor, str | None], Tensor], x: Tensor, updates: Tensor
) -> Tensor:
    reduction = node.map_attribute("reduction", _REDUCTIONS, "none")
    if node.get("reduction") != "mean":
        return write(x, updates, reduction)
    accumulator = x.astype(np.float64 if x.dtype.kind == "f" else np.uint64 if x.dtype.kind == "u" else np.int64)
    sums, counts = write(accumulator, updates, "add"), write(ops.ones_like(accumulator), ops.ones_like(updates), "add")
    return (sums / counts if x.dtype.kind == "f" else sums // counts).astype(x.dtype)


@register_lowering("ScatterND")
def _lower_scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return _apply_scatter(
        node, lambda target, values, reduction: ops.scatter_nd(target, indices, values, reduction), x, updates
    )


@register_lowering("Scatter", "ScatterElements")
def _lower_scatter_elements(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    def write_elements(target: Tensor, values: Tensor, reduction: str | None) -> Tensor:
        return ops.put_along_axis(target, indices, values, node["axis"], reduction)

    return _apply_scatter(node, write_elements, x, updates)


@register_lowering("TensorScatter")
def _lower_tensor_scatter(node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis, is_circular = (
        normalize_axis(node["axis"], cache.ndim),
        node.map_attribute("mode", {"linear": 0, "circular": 1}),
    )
    if axis == 0:
        raise ModelError(f"expected a sequence axis, got axis={node['axis']}, which is the batch axis")
    if starts is None:
        return ops.update_slice(cache, update, (0,) * cache.ndim)
    if is_circular:
        starts = require_nonnegative_indices(starts)
        indices = reshape_along_axis(starts, 0, cache.ndim) + reshape_along_axis(
            ops.arange(update.shape[axis]), axis, cache.ndim
        )
        return ops.put_along_axis(cache, ops.broadcast_to(indices % cache.shape[axis], update.shape), update, axis)
    return composites.attention.update_batch_slices(cache, update, starts, axis)


@register_lowering("OneHot")
def _lower_one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    count, class_indices = to_dim(depth.astype(np.int64)), indices.astype(np.int64)
    off_value, on_value = ops.unstack(values.reshape(2))
    return ops.one_hot(
        ops.where(class_indices < 0, class_indices + count, class_indices), count, on_value, off_value, node["axis"]
    )


@register_lowering("Compress")
def _lower_compress(node: Node, x: Tensor, condition: Tensor) -> Tensor:
    return ops.take(
        x if "axis" in node.attributes else x.reshape(x.size), ops.flatnonzero(condition), node.get("axis", 0)
    )


@register_lowering("NonZero")
def _lower_non_zero(_: Node, x: Tensor) -> Tensor:
    return ops.stack(ops.nonzero(x if x.ndim else x.reshape(1)))


@register_lowering("TopK")
def _lower_top_k(node: Node, x: Tensor, count: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return ops.top_k(x, node["k"] if count is None else count, node["axis"], bool(node.get("largest", 1)))


@register_lowering("ReverseSequence")
def _lower_reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    require_sequence_lengths(lengths, x.shape[normalize_axis(node["time_axis"], x.ndim)])
    from nnrt.ops.rearrange import reverse_sequence  # It is rare, unlike the rest of this family.

    return reverse_sequence(x, lengths, node["time_axis"], node["batch_axis"])


@register_lowering("Unique")
def _lower_unique(node: Node, x: Tensor) -> list[Tensor]:
    x, axis = (x, node["axis"]) if "axis" in node.attributes else (x.reshape(x.size), 0)
    moved = ops.moveaxis(x, axis, 0)
    count, width = moved.shape[0], dims.product(moved.shape[1:])
    rows = moved.reshape(count, width)

    # Stable sorts by each column, from the last to the first, put the rows in lexicographic order.
    def sort_by_column(iteration: Dim, carries: list[Tensor]) -> list[Tensor]:
        return [carries[0][ops.argsort(rows[:, width - 1 - iteration][carries[0]])].reshape(count)]

    (order,) = build_counted_loop(width, sort_by_column, [ops.arange(count)], key=node.operation)
    row_indices = ops.arange(count)
    is_new = ops.any(rows[order] != rows[order[ops.maximum(row_indices - 1, 0)]], 1) | (row_indices == 0)
    starts = ops.flatnonzero(is_new)
    first_indices, counts = order[starts], ops.concat([starts, [count]])[1:] - starts
    groups = ops.cumulative_sum(is_new.astype(np.int64)) - 1
    if not node["sorted"]:
        by_appearance = ops.argsort(first_indices)
        first_indices, counts, groups = (
            first_indices[by_appearance],
            counts[by_appearance],
            ops.argsort(by_appearance)[groups],
        )
    return [ops.take(x, first_indices, axis), first_indices, ops.scatter(row_indices, order, groups), counts]
