"""Selects the kernel for a fused elementwise expression from its collapsed shape and the thread count."""

from collections.abc import Sequence
from typing import Any

from nnrt.backend.buffers import View, collapse_axes
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.elementwise.fusion import FusedElementwiseAttributes
from nnrt.devices.cpu.elementwise.instructions import Instruction, compile_instructions, describe_instructions
from nnrt.devices.cpu.strided_iterator import may_overwrite
from nnrt.graph import Dim, Operand, Shape, dims
from nnrt.kernels import LANES
from nnrt.target.thresholds import thresholds


def select_fused_elementwise(context: LoweringContext) -> None:
    operation = context.operation
    shape = operation.outputs[0].shape
    inputs = _pack_narrow_inputs(
        context, [get_input_view(context, operand, shape) for operand in operation.inputs], shape
    )
    views = [*inputs, *map(context.allocate_result, operation.outputs)]
    instructions = compile_instructions(operation.get_attributes(FusedElementwiseAttributes)["expression"], len(inputs))
    sizes, strides = collapse_axes(shape, [view.strides for view in views])
    if not sizes:
        sizes, strides = [1], [[int(index >= len(inputs))] for index in range(len(views))]
    if len(sizes) == 1:
        sizes, strides = [1, *sizes], [[0, *view_strides] for view_strides in strides]
    *outer_sizes, rows, columns = sizes
    size = dims.product(sizes)
    call_options: dict[str, Any] = {
        "work": size * (len(instructions) - 1),
        "in_place": _find_in_place_pairs(instructions, views, len(inputs)),
    }
    structs = describe_instructions(instructions, views, [view_strides[-2:] for view_strides in strides])
    if rows == 1 and dims.is_provably_true(dims.all_of(columns > 0, columns <= LANES)):
        kernel = f"fused_elementwise_vector_{columns}" if columns in (1, 2, 4, 8, 16) else "fused_elementwise_vector"
        context.emit_call(kernel, **call_options, columns=columns, instructions=structs)
    elif not outer_sizes and (context.thread_count == 1 or dims.is_provably_true(size <= thresholds.serial_fused_size)):
        context.emit_call("fused_elementwise_matrix", **call_options, rows=rows, columns=columns, instructions=structs)
    else:
        outer_axes: list[Dim] = []
        for axis in reversed(range(len(outer_sizes))):
            byte_strides = [
                view_strides[axis] * view.dtype.itemsize for view_strides, view in zip(strides, views, strict=True)
            ]
            outer_axes += [
                outer_sizes[axis],
                *(
                    0 if instruction.operand is None else byte_strides[instruction.operand]
                    for instruction in instructions
                ),
            ]
        context.emit_call(
            "fused_elementwise_batched",
            **call_options,
            batch_count=dims.product(outer_sizes),
            rows=rows,
            columns=columns,
            outer_rank=len(outer_sizes),
            instruction_count=len(instructions),
            instructions=structs,
            trailing=outer_axes,
        )


def get_input_view(context: LoweringContext, operand: Operand, shape: Shape) -> View:
    """Return `operand` broadcast to `shape`. A large transposed view is copied first, to avoid gathers."""
    view = context.get_view(operand)
    _, (strides,) = collapse_axes(view.shape, [view.strides])
    is_transposed = bool(strides) and strides[-1] not in (0, 1) and 1 in strides
    if is_transposed and not dims.is_provably_true(view.size <= thresholds.max_gathered_size):
        view = context.get_dense_view(operand)
    return view.broadcast(shape)


def _pack_narrow_inputs(context: LoweringContext, views: list[View], shape: Shape) -> list[View]:
    """Replace narrow column slices with dense copies, if the rows then collapse into one that fills whole vectors."""
    sizes, _ = collapse_axes(shape, [view.strides for view in views])
    if (
        len(sizes) < 2
        or not dims.is_provably_true(4 * sizes[-1] <= LANES)
        or dims.is_provably_true(dims.product(sizes) < thresholds.min_packed_size)
    ):
        return views
    operands = context.operation.inputs
    if any(x.size != 1 and x.size != dims.product(shape) for x in operands):
        return views
    return [context.get_dense_view(x).broadcast(shape) for x in operands]


def _find_in_place_pairs(
    instructions: Sequence[Instruction], views: list[View], input_count: int
) -> list[tuple[View, View]]:
    """Return the (input, output) pairs that may alias: the input is read elementwise, and only before the store."""
    pairs, inputs = [], views[:input_count]
    for index, instruction in enumerate(instructions):
        if instruction.operand is None or instruction.operand < input_count:
            continue
        output = views[instruction.operand]
        accessed_later = {views[other.operand].buffer for other in instructions[index:] if other.operand is not None}
        pairs += [
            (view, output)
            for view in inputs
            if view.buffer not in accessed_later and may_overwrite(output, view, inputs)
        ]
    return pairs
