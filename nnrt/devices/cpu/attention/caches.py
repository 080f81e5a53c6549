"""Selects the kernel that writes new rows into a key-value cache."""

from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.backend.views import slice_along_axis
from nnrt.devices.cpu.attention.operands import make_rows_contiguous
from nnrt.graph import Dim
from nnrt.ir.attributes import StoreCacheAttributes, UpdateCacheAttributes


def select_update_cache(context: LoweringContext) -> None:
    cache, rows, starts = map(context.get_view, context.operation.inputs)
    rows = make_rows_contiguous(context, rows)
    if context.operation.kind == "store_cache":
        _store_rows(context, cache, rows, starts)
        return
    axis = context.operation.get_attributes(UpdateCacheAttributes)["axis"]
    (output,) = context.operation.outputs
    if not (result := context.block.views.get(output)):  # A growing variable's result already holds the cache.
        result = context.allocate_result(output)
        context.emit_copy(cache, slice_along_axis(result, axis, 0, cache.shape[axis]))
    axes = (*(other for other in range(3) if other != axis), axis, 3)
    emit_row_update(context, result.transpose(axes), rows.transpose(axes), starts, cache.shape[axis])


def _store_rows(context: LoweringContext, buffer: View, rows: View, starts: View) -> None:
    attributes = context.operation.get_attributes(StoreCacheAttributes)
    layer = slice_along_axis(buffer, 0, attributes["layer"], 1).try_reshape(buffer.shape[1:])
    assert layer
    emit_row_update(context, slice_along_axis(layer, 2, 0, attributes["length"]), rows, starts, attributes["length"])
    context.bind_view(context.operation.outputs[0], buffer)


def emit_row_update(context: LoweringContext, cache: View, rows: View, starts: View, kept_length: Dim) -> None:
    """Zero the rows of `cache` from `kept_length` on, and write each batch item of `rows` from its row in `starts`.

    Both have shape (batch, heads, length, size), and a contiguous last axis.
    """
    item_size = cache.dtype.itemsize
    context.emit_call(
        "update_cache_rows",
        work=rows.size,
        cache=cache,
        cache_strides=[stride * item_size for stride in cache.strides[:3]],
        rows=rows,
        row_strides=[stride * item_size for stride in rows.strides[:3]],
        starts=starts,
        start_stride=starts.strides[0],
        sizes=rows.shape[:3],
        row_bytes=rows.shape[3] * item_size,
        kept_length=kept_length,
        length=cache.shape[2],
    )
