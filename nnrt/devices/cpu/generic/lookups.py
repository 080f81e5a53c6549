"""Optimizes gathers and scatters with constant tables or indices, which exporters use for slicing and unfolding."""

from copy import replace
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.attributes import AxisAttributes, ScatterAttributes
from nnrt.ir.builder import emit
from nnrt.ir.shapes import replace_axis
from nnrt.passes.rewriting import UseCounts, match_producer, rule

_MAX_AFFINE_RANK = 4
_MIN_CONTIGUOUS_SIZE = 8  # Starting a contiguous copy costs as much as gathering this many elements.


class AffineIndices(Struct, frozen=True):
    """The indices `start + sum(index * step)`, for every multi-index into an array of shape `sizes`."""

    start: int
    sizes: tuple[int, ...]
    steps: tuple[int, ...]


def _match_affine_indices(indices: Operand, size: Dim) -> AffineIndices | None:
    """Return `indices` as AffineIndices if they are constant, evenly strided and below `size`. Otherwise None."""
    if indices.value is None or indices.value.size < 2:
        return None
    starts = indices.value.ravel().astype(np.int64)
    if starts.min() < 0 or not dims.is_provably_true(int(starts.max()) < size):
        return None
    pattern = AffineIndices(int(starts[0]), (), ())
    while starts.size > 1:
        step = int(starts[1] - starts[0])
        breaks = np.flatnonzero(np.diff(starts) != step)
        run_length = int(breaks[0]) + 1 if breaks.size else starts.size
        if starts.size % run_length or ((breaks + 1) % run_length).any() or len(pattern.sizes) == _MAX_AFFINE_RANK:
            return None
        starts, pattern = (
            starts[::run_length],
            AffineIndices(pattern.start, (run_length, *pattern.sizes), (step, *pattern.steps)),
        )
    return pattern


def select_take_view(context: LoweringContext) -> object:
    (x, indices), (result,), axis = (
        context.operation.inputs,
        context.operation.outputs,
        context.operation.get_attributes(AxisAttributes)["axis"],
    )
    pattern = _match_affine_indices(indices, x.shape[axis])
    if not pattern or dims.is_provably_true(
        pattern.sizes[-1] * dims.product(x.shape[axis + 1 :]) < _MIN_CONTIGUOUS_SIZE
    ):
        return DECLINED
    source = context.get_view(x)
    stride = source.strides[axis]
    source = replace(
        source,
        offset=source.offset + pattern.start * stride * x.dtype.itemsize,
        shape=replace_axis(x.shape, axis, *pattern.sizes),
        strides=replace_axis(source.strides, axis, *(step * stride for step in pattern.steps)),
    )
    if view := source.try_reshape(result.shape):
        context.bind_view(result, view)
    else:
        context.emit_copy(source, View.from_buffer(context.allocate_result(result).buffer, x.dtype, source.shape))
    return None


@rule("replace_scatter_with_update", kinds=("scatter",))
def replace_scatter_with_update(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a scatter whose constant indices cover a window of the reshaped rows into `update_slice`."""
    x, indices, updates = operation.inputs
    rows, pattern = x.shape[0], _match_affine_indices(indices, x.shape[0])
    if (
        not pattern
        or not isinstance(rows, int)
        or operation.get_attributes(ScatterAttributes)["reduction"]
        or min(pattern.steps) < 1
    ):
        return None
    steps, sizes = (*pattern.steps, 1), (*pattern.sizes, 1)
    extents, remainders = np.divmod((rows, *pattern.steps), steps)
    starts = pattern.start // np.array(steps) % np.maximum(extents, 1)
    if remainders.any() or (starts + sizes > extents).any():
        return None
    reshaped, window = ops.reshape(x, (*extents, *x.shape[1:])), ops.reshape(updates, (*sizes, *x.shape[1:]))
    return ops.reshape(ops.update_slice(reshaped, window, (*starts, *[0] * (x.ndim - 1))), x.shape)


@rule("fold_elementwise_into_table", kinds=("elementwise",), requires=("take",))
def fold_elementwise_into_table(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `f(take(table, indices))` into `take(f(table), indices)` if there are at least 2 indices per row."""
    lookups = [match_producer(x, "take") for x in operation.inputs if x.value is None]
    if not lookups or not lookups[0] or operation.kind == "dequantize":
        return None
    table, indices = lookups[0].inputs
    row_shape = table.shape[1:]
    for lookup in lookups:
        if not lookup or lookup.get_attributes(AxisAttributes)["axis"] or lookup.inputs[1] is not indices:
            return None
        if lookup.inputs[0].value is None or lookup.inputs[0].shape != table.shape:
            return None
    if not dims.is_provably_true(
        dims.all_of(2 * table.shape[0] <= indices.size, dims.product(row_shape) >= _MIN_CONTIGUOUS_SIZE)
    ):
        return None
    if any(x.value is not None and x.size != dims.product(x.shape[-len(row_shape) :]) for x in operation.inputs):
        return None
    tables = [
        x.producer.inputs[0] if x.producer else ops.reshape(x, x.shape[-len(row_shape) :]) for x in operation.inputs
    ]
    return ops.take(emit(operation.kind, *tables, **operation.attributes), indices)
