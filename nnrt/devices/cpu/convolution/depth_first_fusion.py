"""Depth-first fusion: groups windowed operations, such as expand, depthwise and project, to run over ring buffers.

kernels/conv/depth_first.pyx runs a group. Only a group's last output is visible outside it, and fusion does not change
its value.
"""

import math
from collections.abc import Iterator, Sequence
from copy import replace
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.backend.argument_packing import Fields, pack_struct
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.convolution.algorithm_selection import Convolution, plan_convolution
from nnrt.devices.cpu.convolution.fused_conv import select_fused_conv
from nnrt.devices.cpu.convolution.geometry import (
    TYPICAL_INPUT_SIZE,
    WindowAxis,
    WindowGeometry,
    count_vectors,
    estimate_image_size,
    get_window_axes,
)
from nnrt.devices.cpu.convolution.pooling import plan_pool
from nnrt.devices.cpu.convolution.resampling import plan_bilinear
from nnrt.devices.cpu.convolution.strassen_conv import prefers_strassen_to_fusion
from nnrt.devices.cpu.convolution.window_params import WindowParams, align_size, choose_block_shape, plan_empty_epilogue
from nnrt.devices.cpu.elementwise.fusion import FusedElementwiseAttributes
from nnrt.devices.cpu.elementwise.instructions import compile_instructions
from nnrt.devices.cpu.matmul.epilogue import EpilogueArguments, describe_fused_elementwise, plan_epilogue
from nnrt.graph import Dim, Operand, Operation, Subgraph, dims
from nnrt.graph.node_names import join_names
from nnrt.kernels.conv.depth_first import LIMITS
from nnrt.kernels.conv.dispatch import Algorithm
from nnrt.passes.fusion_groups import FusionGroup, fuse_groups
from nnrt.target.cpu_target import CPU_TARGET
from nnrt.target.thresholds import thresholds

_CACHE_BYTES = CPU_TARGET.caches.fit_to_level(2, 448 << 10)  # For the ring buffers and the weights.
_SMALL_IMAGE_WIDTH = 24
_MAX_RING_ROWS = 64


class RingBuffers(Struct, frozen=True):
    iteration_rows: int
    """The output rows of the last stage per iteration."""
    warmup_rows: int
    """How many rows of the last stage earlier the first iteration starts, to fill the ring buffers."""
    rows: dict[Operand, int]
    """The row count of each intermediate's ring buffer, a power of two."""


def _get_row_axis(stage: Operation) -> WindowAxis:
    size = stage.outputs[0].shape[1]
    return get_window_axes(stage)[0] if stage.kind in ("fused_conv", "pool") else WindowAxis(size, size)


def _iterate_row_windows(stage: Operation) -> Iterator[tuple[Operand, WindowAxis]]:
    """Yield each input of `stage`, with the window that maps output rows to its rows."""
    yield stage.inputs[0], _get_row_axis(stage)
    yield from ((x, WindowAxis(0, 0)) for x in stage.inputs[1:])


def _size_ring_buffers(stages: Sequence[Operation], iteration_rows: int) -> RingBuffers | None:
    """Return the ring buffer sizes, or None if strides conflict or a buffer exceeds _MAX_RING_ROWS.

    Rows are relative to the start of an iteration of the last stage. `advances` are the rows produced per iteration.
    """
    last = stages[-1].outputs[0]
    advances, intermediates = {last: iteration_rows}, {stage.outputs[0] for stage in stages[:-1]}
    first: dict[Operand, Dim] = {last: 0}
    end: dict[Operand, Dim] = {last: iteration_rows}
    oldest: dict[Operand, Dim] = {}
    for stage in reversed(stages):
        (result,) = stage.outputs
        for x, axis in _iterate_row_windows(stage):
            if x not in intermediates:
                continue
            if advances.setdefault(x, advances[result] * axis.stride) != advances[result] * axis.stride:
                return None
            start, retained = (
                row * axis.stride - axis.padding_before for row in (first[result], end[result] - advances[result])
            )
            stop = (end[result] - 1) * axis.stride - axis.padding_before + axis.effective_kernel_size
            first[x], oldest[x] = (
                dims.minimum(first.get(x, start), start),
                dims.minimum(oldest.get(x, retained), retained),
            )
            end[x] = dims.maximum(end.get(x, stop), stop)
    live_rows = {x: max(dims.get_bounds(end[x] - oldest[x])[1], advances[x]) for x in oldest}
    warmup_rows = max(-(-dims.get_bounds(end[x] - first[x])[1] // advances[x]) - 1 for x in end)
    if max(warmup_rows, *live_rows.values()) > _MAX_RING_ROWS:
        return None
    return RingBuffers(
        iteration_rows, warmup_rows * iteration_rows, {x: 1 << (rows - 1).bit_length() for x, rows in live_rows.items()}
    )


def _fit_ring_buffers(stages: Sequence[Operation]) -> RingBuffers | None:
    """Return the ring buffers for the most rows per iteration that are profitable and fit in _CACHE_BYTES."""
    weights = sum(dims.get_bounds(stage.inputs[1].nbytes)[1] for stage in stages if stage.kind == "fused_conv")
    for iteration_rows in (
        (8, 4) if estimate_image_size(stages[-1].outputs[0].shape[2]) < _SMALL_IMAGE_WIDTH else (4, 2)
    ):
        if rings := _size_ring_buffers(stages, iteration_rows):
            floats = sum(
                rows * estimate_image_size(x.shape[2]) * dims.get_bounds(x.shape[3])[1]
                for x, rows in rings.rows.items()
            )
            if 4 * floats + weights <= _CACHE_BYTES:
                return rings
    return None


def _can_be_stage(operation: Operation) -> bool:
    if operation.kind not in ("fused_conv", "pool", "bilinear", "fused_elementwise") or len(operation.outputs) != 1:
        return False
    (result,), x = operation.outputs, operation.inputs[0] if operation.inputs else None
    if x is None or result.ndim != 4 or 1 in result.shape[1:3] or not isinstance(result.shape[3], int):
        return False
    if any(operand.dtype != np.float32 for operand in (x, result)):
        return False
    expression = operation.attributes.get("expression") or getattr(
        operation.attributes.get("epilogue"), "expression", None
    )
    if expression and len(compile_instructions(expression, len(expression.nodes))) > LIMITS["patches"] - 2:
        return False  # Each instruction, the output and the residual may need an address patch.
    if operation.kind == "fused_elementwise":
        per_channel = [(1,) * rank + result.shape[3:] for rank in range(4)]
        return all(operand.shape in (result.shape, *per_channel) for operand in operation.inputs)
    return operation.kind != "fused_conv" or not (
        Convolution.from_operation(operation).choose_algorithm().algorithm == Algorithm.WINOGRAD
        or prefers_strassen_to_fusion(operation)
    )


def _has_float_mode_conflict(stages: Sequence[Operation]) -> bool:
    """A group has one floating-point mode, and its convolutions are slow unless that mode flushes subnormals."""
    return any(stage.kind == "fused_conv" for stage in stages) and any(
        stage.kind == "fused_elementwise"
        and stage.get_attributes(FusedElementwiseAttributes)["expression"].preserves_subnormals
        for stage in stages
    )


def _grow_group(group: FusionGroup, large_bytes: int) -> None:
    """Add producers whose outputs only the group uses, while an intermediate of `large_bytes` per image remains."""

    def is_large(operation: Operation) -> bool:
        return 4 * math.prod(map(estimate_image_size, operation.outputs[0].shape[1:])) >= large_bytes

    stages, is_full = group.members, False
    while any(map(is_large, group.frontier)):
        candidate = group.pop_candidate()
        (result,) = candidate.outputs
        users = [stage for stage in stages if result in set(stage.inputs)]
        if group.find_external_users(result) or not all(_can_read_ring_buffer(user, result) for user in users):
            continue
        if _has_float_mode_conflict([candidate, *stages]):
            continue
        if len(stages) < LIMITS["stages"] and _fit_ring_buffers([candidate, *stages]):
            group.add_member(candidate)
        else:
            is_full = True
    while len(stages) > 1 and not is_large(stages[0]):
        del stages[0]
    # A full group starts at a bottleneck, so that the large intermediates before it all go to the next group.
    tails = (stages[start:] for start in range(len(stages) * is_full))
    input_bytes = _estimate_input_bytes(stages)
    group.members = next((tail for tail in tails if 2 * _estimate_input_bytes(tail) <= input_bytes), stages)


def _list_group_inputs(stages: Sequence[Operation]) -> list[Operand]:
    intermediates = {stage.outputs[0] for stage in stages}
    return list(
        dict.fromkeys(x for stage in stages for x in stage.inputs if x not in intermediates and x.value is None)
    )


def _estimate_input_bytes(stages: Sequence[Operation]) -> int:
    return sum(dims.estimate_value(x.nbytes, TYPICAL_INPUT_SIZE) for x in _list_group_inputs(stages))


def _can_read_ring_buffer(consumer: Operation, x: Operand) -> bool:
    is_window_input = consumer.kind != "fused_elementwise" and x not in set(consumer.inputs[1:])
    return consumer.kind != "bilinear" and (is_window_input or x.shape == consumer.outputs[0].shape)


def fuse_depth_first(main: Subgraph) -> None:
    """Replace sequences of windowed operations that have large intermediates with "depth_first_group" operations."""
    for graph in main.walk_subgraphs():
        candidates = list(filter(_can_be_stage, graph.operations))
        graph.operations = _form_groups(
            graph.operations, candidates, graph.outputs, thresholds.min_parallel_depth_first_bytes
        )


def _form_groups(
    operations: Sequence[Operation], candidates: Sequence[Operation], outputs: Sequence[Operand], large_bytes: int
) -> list[Operation]:
    def fuse_group(group: FusionGroup) -> Operation | None:
        _grow_group(group, large_bytes)
        return _make_group(group.members) if len(group.members) > 1 else None

    if all(operation.kind == "fused_elementwise" for operation in candidates):
        return list(operations)
    return fuse_groups(operations, outputs, candidates, fuse_group)


def _make_group(stages: list[Operation]) -> Operation:
    inputs = _list_group_inputs(stages)
    symbols = tuple(symbol.dim for stage in stages for symbol in stage.get_symbols())
    # Later passes may replace the inputs, so "stage_inputs" records the operands that the stages refer to.
    attributes = {"stages": tuple(stages), "stage_inputs": tuple(inputs), "symbols": symbols}
    name = join_names(stage.name for stage in stages)
    checks = tuple(check for stage in stages for check in stage.checks)
    group = Operation("depth_first_group", inputs, list(stages[-1].outputs), attributes, name=name, checks=checks)
    group.outputs[0].producer = group
    return group


def _plan_elementwise_stage(context: LoweringContext) -> tuple[WindowParams, EpilogueArguments]:
    operation = context.operation
    (result,) = operation.outputs
    instructions = compile_instructions(
        operation.get_attributes(FusedElementwiseAttributes)["expression"], len(operation.inputs)
    )
    images, rows, columns, channels = result.shape
    assert isinstance(channels, int)
    views = [
        context.get_reshaped_view(x, (dims.product(x.shape[:-1]), channels), unit_stride=True) for x in operation.inputs
    ]
    epilogue_arguments = plan_empty_epilogue(context, views[0])
    views = [view.broadcast(epilogue_arguments.out.shape) for view in (*views, epilogue_arguments.out)]
    fields = {**epilogue_arguments.fields, **describe_fused_elementwise(instructions, views, epilogue_arguments.out)}
    geometry = WindowGeometry(images, WindowAxis(rows, rows), WindowAxis(columns, columns))
    block, cost = choose_block_shape(geometry, 256, 1), 4 * len(instructions) * count_vectors(channels)
    params = WindowParams(Algorithm.ELEMENTWISE, geometry, context.get_view(result), block, cost, result.size)
    return params, replace(epilogue_arguments, fields=fields)


def _plan_stage(context: LoweringContext) -> tuple[WindowParams, EpilogueArguments]:
    if context.operation.kind == "fused_elementwise":
        return _plan_elementwise_stage(context)
    if context.operation.kind == "fused_conv":
        params = plan_convolution(context)
        return params, plan_epilogue(context, params.x)
    params = plan_pool(context) if context.operation.kind == "pool" else plan_bilinear(context)
    return params, plan_empty_epilogue(context, params.x)


def select_depth_first(context: LoweringContext) -> None:
    operation = context.operation
    for original, current in zip(operation.attributes["stage_inputs"], operation.inputs, strict=True):
        if original is not current:
            context.bind_view(original, context.get_view(current))
    stages = operation.attributes["stages"]
    for part in (
        [operation]
        if context.thread_count > 1
        else _form_groups(stages, stages, operation.outputs, thresholds.min_depth_first_bytes)
    ):
        if part.kind == "depth_first_group":
            _emit_group_call(context.derive_context(part))
        elif part.kind == "fused_conv":  # Not Strassen's method: the result must equal that on several threads.
            select_fused_conv(context.derive_context(part))
        else:
            context.derive_context(part).select_kernels()


def _emit_group_call(context: LoweringContext) -> None:
    """Emit the call for a group. Each stage is planned separately; the intermediates get no arena memory."""
    operation, thread_count = context.operation, context.thread_count
    stages = operation.attributes["stages"]
    planned = []
    for stage in stages:
        context.operation, context.thread_count = stage, 1
        planned.append(_plan_stage(context))
    context.operation, context.thread_count = operation, thread_count

    rings = _fit_ring_buffers(stages)
    assert rings
    masks = [rings.rows[stage.outputs[0]] - 1 for stage in stages[:-1]] + [-1]
    stage_indices = {epilogue_arguments.out.buffer: index for index, (_, epilogue_arguments) in enumerate(planned[:-1])}
    scratch_bytes: Dim = 0
    for params, _ in planned:
        scratch_bytes = dims.maximum(scratch_bytes, align_size(params.scratch_bytes))
    stage_fields: list[Fields] = []
    packed_params: list[Any] = []
    start = LIMITS["header_length"] + len(stages) * LIMITS["stage_length"]
    for stage, (params, epilogue_arguments), mask in zip(stages, planned, masks, strict=True):
        patches = [
            (index, stage_indices[value.buffer])
            for index, value in enumerate(pack_struct("gemm.epilogue.Epilogue", epilogue_arguments.fields))
            if isinstance(value, View) and value.buffer in stage_indices
        ]
        source = -1 if stage.kind == "fused_elementwise" else stage_indices.get(params.x.buffer, -1)
        contiguous_stages = [index for _, index in patches]
        if source >= 0 and params.geometry.rows.is_pointwise:
            contiguous_stages.append(source)
        wrap_mask = min((masks[index] for index in contiguous_stages), default=(1 << 62) - 1)
        stage_fields.append(
            {
                "params_index": start + len(packed_params),
                "source_stage": source,
                "ring_offset": scratch_bytes,
                "ring_mask": mask,
                "wrap_mask": wrap_mask,
                "patch_count": len(patches),
                "patches": [{"field_index": index, "stage": producer_index} for index, producer_index in patches],
            }
        )
        packed = pack_struct("conv.window.WindowParams", params.to_fields(epilogue_arguments))
        packed_params += [0 if isinstance(value, View) and value.buffer in stage_indices else value for value in packed]
        scratch_bytes += align_size((mask + 1) * dims.product(stage.outputs[0].shape[2:]) * 4)
    context.emit_call(
        "conv_depth_first",
        work=sum(params.work for params, _ in planned),
        images=operation.outputs[0].shape[0],
        scratch=context.allocate_scratch(thread_count * scratch_bytes),
        scratch_bytes=scratch_bytes,
        iteration_rows=rings.iteration_rows,
        warmup_rows=rings.warmup_rows,
        stage_count=len(stages),
        stages=stage_fields,
        trailing=packed_params,
    )
