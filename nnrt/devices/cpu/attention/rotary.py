"""Selects the kernel for rotary position embeddings."""

from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.attention.operands import get_row_contiguous_view
from nnrt.ir.attributes import RotaryAttributes


def select_rotary(context: LoweringContext) -> None:
    operation = context.operation
    attributes = operation.get_attributes(RotaryAttributes)
    views = [get_row_contiguous_view(context, x) for x in operation.inputs]
    result = context.allocate_result(operation.outputs[0])
    x, cosines, sines = (
        {"data": view, "strides": view.broadcast((*result.shape[:3], view.shape[3])).strides[:3]} for view in views
    )
    context.emit_call(
        "rotate_pairs",
        out=result,
        x=x,
        cosines=cosines,
        sines=sines,
        sizes=result.shape[:3],
        head_size=result.shape[3],
        pair_count=attributes["pair_count"],
        second_angle_offset=views[1].shape[3] - attributes["pair_count"],
        is_interleaved=attributes["is_interleaved"],
    )
