"""Fuses matmul, softmax and matmul into the "attention" operation, whose scores stay in cache, and selects its kernel.

Its inputs are the queries, the transposed keys, the values, an optional mask, and the extra inputs of its expressions.
The kernel selected here holds whole rows of scores, as those expressions need. Others use attention/online_softmax.py.
"""

from collections.abc import Sequence
from copy import replace
from typing import Any, NamedTuple, TypedDict

import numpy as np
from msgspec import Struct, field

from nnrt import ops
from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import collapse_axes
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.attention.operands import AttentionOperands, get_row_contiguous_view
from nnrt.devices.cpu.elementwise.fusion import FusedExpression
from nnrt.devices.cpu.elementwise.instructions import Instruction, compile_instructions, describe_instructions
from nnrt.devices.cpu.elementwise.selection import get_input_view
from nnrt.devices.cpu.matmul.epilogue import match_local_producer, match_sole_local_producer
from nnrt.devices.cpu.matmul.strided import broadcast_matrices
from nnrt.graph import Operand, Operation, Shape, dims
from nnrt.ir.attributes import TransposeAttributes
from nnrt.ir.builder import emit, require, use_node_name
from nnrt.ir.registry import define_operation
from nnrt.kernels import LANES
from nnrt.kernels.gemm.attention import LIMITS
from nnrt.passes.attention_recognition import extract_scale, match_grouped_heads, match_nan_guard
from nnrt.passes.expressions import match_scalar_operation
from nnrt.passes.rewriting import UseCounts, rule

_FUSIBLE_KINDS = ("matmul", "softmax", "reshape", "multiply", "divide", "add", "fused_elementwise")


class ScoreExpression(NamedTuple):
    """A fused elementwise expression that is applied to the scores or to the softmax output."""

    expression: FusedExpression
    score_index: int
    """The index of the scores among the expression's inputs."""
    extra_input_count: int


class AttentionAttributes(TypedDict):
    shape: Shape
    """The output shape before it is transposed by `axes`."""
    axes: tuple[int, ...]
    scale: float
    has_mask: bool
    pre_softmax: ScoreExpression | None
    post_softmax: ScoreExpression | None
    zeroes_nan_weights: bool
    is_grouped: bool
    """Whether each head of the keys and values serves several adjacent heads of the queries."""


define_operation(
    "attention",
    lambda q, *_, shape, axes, **__: (q.dtype, tuple(shape[axis] for axis in axes)),
    attributes=AttentionAttributes,
)


class _AttentionMatch(Struct):
    """The operations between the two matmuls, matched backwards from the second matmul."""

    operations: list[Operation] = field(default_factory=list)
    has_softmax: bool = False
    scale: float = 1.0
    has_mask: bool = False
    pre_softmax: ScoreExpression | None = None
    post_softmax: ScoreExpression | None = None
    extra_inputs: list[Operand] = field(default_factory=list)
    shape: Shape | None = None
    """The shape that `extra_inputs` broadcast to."""

    def extend_match(self, operation: Operation, input_index: int) -> _AttentionMatch | None:
        """Extend the match to input `input_index` of `operation`. Return None if the kernel cannot fuse `operation`."""
        result = operation.outputs[0]
        other_inputs = [*operation.inputs[:input_index], *operation.inputs[input_index + 1 :]]
        factor = match_scalar_operation(result, "multiply", "divide")[1] if input_index == 0 else None
        is_directly_before_softmax = self.has_softmax and self.scale == 1 and not self.has_mask
        changes: dict[str, Any]
        if operation.kind == "reshape" and operation.inputs[0].shape[-1:] == result.shape[-1:]:
            changes = {}
        elif operation.inputs[input_index].shape != result.shape or len(operation.outputs) > 1:
            return None
        elif operation.kind == "softmax" and operation.attributes == {"axis": result.ndim - 1, "log": False}:
            changes = {"has_softmax": True}
            if self.has_softmax:
                return None
        elif factor is not None and self.has_softmax and 1e-9 < abs(factor) < 1e9:
            changes, other_inputs = {"scale": self.scale * factor}, []
        elif operation.kind == "add" and is_directly_before_softmax and other_inputs[0].shape[-1:] == result.shape[-1:]:
            changes = {"has_mask": True}
        elif operation.kind == "fused_elementwise" and (
            (is_directly_before_softmax and not self.pre_softmax) or (not self.has_softmax and not self.post_softmax)
        ):
            stage = ScoreExpression(operation.attributes["expression"], input_index, len(other_inputs))
            changes = {"pre_softmax" if is_directly_before_softmax else "post_softmax": stage}
        else:
            return None
        if result.dtype != np.float32 or (other_inputs and self.shape not in (None, result.shape)):
            return None
        shape = result.shape if other_inputs else self.shape
        return replace(
            self,
            operations=[operation, *self.operations],
            extra_inputs=other_inputs + self.extra_inputs,
            shape=shape,
            **changes,
        )


def _match_attention(x: Operand, uses: UseCounts, match: _AttentionMatch) -> _AttentionMatch | None:
    producer = match_sole_local_producer(x, uses, *_FUSIBLE_KINDS)
    if not producer or len(match.operations) > 8:
        return None
    if producer.kind == "matmul":
        return replace(match, operations=[producer, *match.operations]) if match.has_softmax else None
    for index, source in enumerate(producer.inputs):
        if (extended := match.extend_match(producer, index)) and (result := _match_attention(source, uses, extended)):
            return result
    return None


def _match_guarded_attention(weights: Operand, uses: UseCounts) -> _AttentionMatch | None:
    """Match attention without expressions whose NaN weights are replaced by zero."""
    unguarded = match_nan_guard(weights, uses)
    softmax = None if unguarded is None else match_local_producer(unguarded, "softmax")
    match = softmax and _AttentionMatch().extend_match(softmax, 0)
    match = softmax and match and _match_attention(softmax.inputs[0], uses, match)
    return match if match and not match.pre_softmax else None


def _align_inputs(matrices: list[Operand], match: _AttentionMatch, score_shape: Shape) -> list[Operand] | None:
    """Reshape the inputs to broadcast together, if the mask or expressions were applied to reshaped scores."""
    broadcast_shape = match.shape
    if broadcast_shape is None or broadcast_shape == score_shape:
        return matrices + match.extra_inputs
    if any(x.shape[:-2] != score_shape[:-2] for x in matrices):
        return None
    if broadcast_shape[-2:] == score_shape[-2:]:
        return [ops.reshape(x, (*broadcast_shape[:-2], *x.shape[-2:])) for x in matrices] + match.extra_inputs
    # Grouped-query attention: the queries of heads that share keys are concatenated along M.
    if (
        min(len(broadcast_shape), len(score_shape)) < 3
        or broadcast_shape[:-3] != score_shape[:-3]
        or not dims.is_static((broadcast_shape[-3], score_shape[-3]))
    ):
        return None
    key_head_count, group_size = score_shape[-3], broadcast_shape[-3] // score_shape[-3]
    if group_size * broadcast_shape[-2] != score_shape[-2]:
        return None
    queries, *keys_and_values = matrices
    results = [ops.reshape(queries, (*score_shape[:-2], group_size, broadcast_shape[-2], queries.shape[-1]))]
    results += [ops.expand_dims(x, -3) for x in keys_and_values]
    for x in match.extra_inputs:
        *batch_shape, head_count, row_count, column_count = (1,) * (len(broadcast_shape) - x.ndim) + x.shape
        if head_count not in (1, broadcast_shape[-3]):
            return None
        head_axes = (1, 1) if head_count == 1 else (key_head_count, group_size)
        results.append(ops.reshape(x, (*batch_shape, *head_axes, row_count, column_count)))
    return list(results)


@rule("fuse_attention", kinds=("matmul",))
def fuse_attention(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `softmax(q @ k) @ v`, with any scale, mask and elementwise operations, into one `attention` operation."""
    (weights, values), (result,) = operation.inputs, operation.outputs
    if result.dtype != np.float32:
        return None
    guarded_match = _match_guarded_attention(weights, uses)
    match = guarded_match or _match_attention(weights, uses, _AttentionMatch())
    if not match or not (
        weights.shape == match.operations[0].outputs[0].shape and weights.shape[:-1] == result.shape[:-1]
    ):
        return None
    stages = [stage for stage in (match.pre_softmax, match.post_softmax) if stage]
    if (
        sum(len(compile_instructions(stage.expression, stage.extra_input_count + 1)) for stage in stages)
        > LIMITS["instructions"]
    ):
        return None
    (queries, query_scale), (keys, key_scale) = (extract_scale(x, uses) for x in match.operations[0].inputs)
    if not (inputs := _align_inputs([queries, keys, values], match, weights.shape)):
        return None
    for condition, message, sizes in (check for fused in match.operations for check in fused.checks):
        require(condition, message, *sizes)
    shape = (*(result.shape[:-1] if inputs[0] is queries else inputs[0].shape[:-1]), result.shape[-1])
    may_group = not stages and len(shape) == 4 and all(x.ndim == 4 and x.shape[:2] == shape[:2] for x in inputs[:3])
    if grouped := match_grouped_heads(ops.matrix_transpose(inputs[1]), inputs[2]) if may_group else None:
        inputs[1:3] = ops.matrix_transpose(grouped[0]), grouped[1]
    attributes = {
        "zeroes_nan_weights": guarded_match is not None,
        "is_grouped": grouped is not None,
        "has_mask": match.has_mask,
        "pre_softmax": match.pre_softmax,
        "post_softmax": match.post_softmax,
        "axes": tuple(range(len(shape))),
    }
    scale = match.scale * query_scale * key_scale
    return emit("attention", *inputs, shape=shape, scale=scale, **attributes).reshape(result.shape)


@rule("fuse_attention_output_transpose", kinds=("transpose",))
def fuse_attention_output_transpose(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a transpose of an `attention` result into an `attention` that stores its output transposed."""
    attention = match_sole_local_producer(operation.inputs[0], uses, "attention")
    axes = operation.get_attributes(TransposeAttributes)["axes"]
    if not attention or axes[-1] != len(axes) - 1:
        return None
    combined = tuple(attention.get_attributes(AttentionAttributes)["axes"][axis] for axis in axes)
    with use_node_name(attention.name):
        return emit("attention", *attention.inputs, **(attention.attributes | {"axes": combined}))


def select_attention_kernel(context: LoweringContext) -> None:
    operation = context.operation
    attributes = operation.get_attributes(AttentionAttributes)
    queries, keys, values, *extra_inputs = operation.inputs
    operands = AttentionOperands(
        get_row_contiguous_view(context, queries),
        context.get_view(keys),
        get_row_contiguous_view(context, values),
        get_row_contiguous_view(context, extra_inputs.pop(0)) if attributes["has_mask"] else None,
        context.allocate_result(operation.outputs[0]).transpose(np.argsort(attributes["axes"]).tolist()),
    )
    *batch_sizes, query_count, value_size = operands.output.shape
    batch, (depth, key_count) = tuple(batch_sizes), operands.keys.shape[-2:]
    score_shape, padded_key_count = (*batch, query_count, key_count), (key_count + LANES - 1) // LANES * LANES
    views = [
        *(broadcast_matrices(view, batch) for view in (operands.queries, operands.keys, operands.values)),
        operands.mask and operands.mask.broadcast(score_shape),
        operands.output,
    ]
    operand_count = len(views)
    assert views[1]
    key_depth_stride, key_stride = views[1].strides[-2:]
    is_unpacked = key_depth_stride == 1 and dims.is_provably_true(query_count <= LIMITS["unpacked_queries"])
    padded_value_size = (value_size + LANES - 1) // LANES * LANES
    scratch_floats = (
        padded_key_count
        * (LIMITS["interleaved_heads"] if is_unpacked else LIMITS["query_block"] + depth + padded_value_size)
        + LANES
    )
    scratch = context.allocate_temporary(np.float32, (context.thread_count * scratch_floats,))
    scores_view = replace(scratch, shape=score_shape, strides=(*(0 for _ in batch), padded_key_count, 1))

    instruction_lists: list[Sequence[Instruction]] = []
    instruction_fields: list[Fields] = []
    for stage in (attributes["pre_softmax"], attributes["post_softmax"]):
        instruction_lists.append(compile_instructions(stage.expression, stage.extra_input_count + 1) if stage else [])
        if stage:
            stage_views = [
                get_input_view(context, extra_inputs.pop(0), score_shape) for _ in range(stage.extra_input_count)
            ] + [scores_view]
            stage_views.insert(stage.score_index, scores_view)
            instruction_fields += describe_instructions(
                instruction_lists[-1], stage_views, [view.strides[-2:] for view in stage_views]
            )
            views += [
                None if instruction.operand is None else stage_views[instruction.operand]
                for instruction in instruction_lists[-1]
            ]
    byte_strides = [
        tuple(view.strides[axis] * view.dtype.itemsize if view else 0 for axis in range(len(batch))) for view in views
    ]
    sizes, strides = collapse_axes(batch, byte_strides)
    context.emit_call(
        "attention_fused",
        work=2 * dims.product(score_shape) * (depth + value_size),
        data=views[:operand_count],
        strides=[view.strides[-2] if view else 0 for view in views[:operand_count]],
        key_stride=key_stride,
        query_count=query_count,
        depth=depth,
        key_count=key_count,
        value_size=value_size,
        scale=float(attributes["scale"]),
        scratch=scratch,
        scratch_floats=scratch_floats,
        head_count=dims.product(sizes),
        rank=len(sizes),
        pre_softmax_instruction_count=len(instruction_lists[0]),
        instruction_count=len(instruction_fields),
        instructions=instruction_fields,
        trailing=[value for axis in list(zip(sizes, *strides, strict=True))[::-1] for value in axis],
    )
