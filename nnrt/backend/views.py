"""Lowers data movement operations to views of their input, or to copies, most of which the planner then elides."""

from copy import replace

from nnrt.backend.actions import Action
from nnrt.backend.buffers import View, compute_dense_strides
from nnrt.backend.lowering_context import KernelSelector, LoweringContext
from nnrt.graph import Dim
from nnrt.ir.attributes import (
    AxisAttributes,
    PadAttributes,
    SliceAttributes,
    TransposeAttributes,
    UpdateSliceAttributes,
)
from nnrt.ir.shapes import replace_axis


def slice_along_axis(view: View, axis: int, start: Dim, size: Dim) -> View:
    return view.slice_window(replace_axis((0,) * len(view.shape), axis, start), replace_axis(view.shape, axis, size))


def select_reshape(context: LoweringContext) -> None:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    context.bind_view(result, context.get_reshaped_view(x, result.shape))


def select_transpose(context: LoweringContext) -> None:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    axes = context.operation.get_attributes(TransposeAttributes)["axes"]
    context.bind_view(result, context.get_view(x).transpose(axes))


def select_broadcast(context: LoweringContext) -> None:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    context.bind_view(result, context.get_view(x).broadcast(result.shape))


def select_slice(context: LoweringContext) -> None:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    context.bind_view(result, context.get_view(x).slice_window(**context.operation.get_attributes(SliceAttributes)))


def select_bitcast(context: LoweringContext) -> None:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    view = replace(
        context.get_dense_view(x), dtype=result.dtype, shape=result.shape, strides=compute_dense_strides(result.shape)
    )
    context.bind_view(result, view)


def select_empty(context: LoweringContext) -> None:
    context.append_action(
        Action(defines=context.mark_defined([context.allocate_result(context.operation.outputs[0]).buffer]))
    )


def select_concat(context: LoweringContext) -> None:
    axis = context.operation.get_attributes(AxisAttributes)["axis"]
    parts = [context.get_view(part) for part in context.operation.inputs]
    result = context.allocate_result(context.operation.outputs[0])
    start: Dim = 0
    for part in parts:
        context.emit_copy(part, slice_along_axis(result, axis, start, part.shape[axis]))
        start += part.shape[axis]


def select_update_slice(context: LoweringContext) -> None:
    x, update = map(context.get_view, context.operation.inputs)
    result = context.allocate_result(context.operation.outputs[0])
    context.emit_copy(x, result)
    starts = context.operation.get_attributes(UpdateSliceAttributes)["starts"]
    context.emit_copy(update, result.slice_window(starts, update.shape))


def select_pad(context: LoweringContext) -> None:
    x, fill = map(context.get_view, context.operation.inputs)
    inner = context.allocate_result(context.operation.outputs[0])
    borders = []
    for axis, (before, after) in enumerate(context.operation.get_attributes(PadAttributes)["pads"]):
        head, inner, tail = (
            slice_along_axis(inner, axis, start, size)
            for start, size in ((0, before), (before, x.shape[axis]), (before + x.shape[axis], after))
        )
        borders += [border for border in (head, tail) if border.size != 0]
    context.emit_copy(x, inner)
    for border in borders:
        context.emit_copy(fill.broadcast(border.shape), border)


VIEW_SELECTORS: dict[str, KernelSelector] = {
    "reshape": select_reshape,
    "transpose": select_transpose,
    "broadcast": select_broadcast,
    "slice": select_slice,
    "bitcast": select_bitcast,
    "empty": select_empty,
    "update_slice": select_update_slice,
    "pad": select_pad,
    "concat": select_concat,
}
"""They need no kernel but a copy, so every backend can use them."""
