"""Fuses the operations that follow a GEMM or convolution into its epilogue, and builds the epilogue's kernel arguments.

A fused operator is an operation with the inputs `(x, weights, bias, *extra_inputs)` and the attribute `epilogue`. Its
weights and bias are float32 constants; they and its one result have the output channels on their last axis.
`extra_inputs` holds the inputs specific to its kind, an optional residual, and the other inputs of the fused
elementwise expression.
"""

import math
from collections.abc import Iterator, Sequence
from copy import replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.elementwise.fusion import FusedExpression
from nnrt.devices.cpu.elementwise.instructions import Instruction, compile_instructions, describe_instructions
from nnrt.devices.cpu.matmul.cancellation import can_cancel_exactly
from nnrt.devices.cpu.matmul.packing import pad_columns, scale_last_axis
from nnrt.executor.memory import release_mapped_pages
from nnrt.graph import Operand, Operation, Shape, dims
from nnrt.ir.builder import emit_variant, get_current_scope, make_constant
from nnrt.kernels import LANES
from nnrt.passes.rewriting import Rule, UseCounts, get_uniform_value, match_producer
from nnrt.target.thresholds import thresholds

_SCALAR_KINDS = ("add", "subtract", "multiply", "divide", "minimum", "maximum")
_MAX_SCALAR_MAGNITUDE = 1e4  # Scalars within this factor of 1 can be reassociated without overflow.
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_MAX_WEIGHT_SCALE = 1e12  # Beyond this factor of 1, scaled weights could underflow, or their partial sums overflow.


class AffineClamp(NamedTuple):
    """`clip(y * slope + offset, low, high)`."""

    slope: float = 1.0
    offset: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    def compose(self, kind: str, value: float) -> AffineClamp | None:
        """Compose this with the operation `kind` on the scalar `value`. Return None if the result is not equivalent."""
        slope, offset, low, high = self
        if kind in ("minimum", "maximum"):
            return self._replace(**{"low" if kind == "maximum" else "high": value}) if low <= value <= high else None
        if kind in ("add", "subtract"):
            value = value if kind == "add" else -value
            return (
                AffineClamp(slope, offset + value, low + value, high + value)
                if abs(value) < _MAX_SCALAR_MAGNITUDE
                else None
            )
        if not 1 / _MAX_SCALAR_MAGNITUDE < abs(value) < _MAX_SCALAR_MAGNITUDE:
            return None
        value = value if kind == "multiply" else 1 / value
        return AffineClamp(slope * value, offset * value, *sorted((low * value, high * value)))


_IDENTITY = AffineClamp()


class Epilogue(Struct, frozen=True):
    """The operations that are applied to the sum of the accumulators and the bias, in field order."""

    has_residual: bool = False
    negative_slopes: tuple[float, ...] = ()
    """The per-channel slopes of a leaky ReLU, or empty."""
    affine_clamp: AffineClamp = _IDENTITY
    """Its slope and offset are the identity unless `hard_swish_shift` is set."""
    hard_swish_shift: float | None = None
    """If set, the result is the hard-swish `y * affine_clamp(y) + hard_swish_shift`."""
    expression: FusedExpression | None = None
    result_index: int = 0
    """The index of the operator's result among the inputs of the fused elementwise expression."""

    @property
    def is_linear(self) -> bool:
        return self == Epilogue(self.has_residual)


def match_sole_local_producer(operand: Operand, uses: UseCounts, *kinds: str) -> Operation | None:
    return match_local_producer(operand, *kinds) if uses.match_sole_producer(operand, *kinds) else None


def match_local_producer(operand: Operand, *kinds: str) -> Operation | None:
    """Like `match_producer`, but only in the subgraph being rewritten: fusion must not move work into a loop."""
    producer = match_producer(operand, *kinds)
    return producer if producer and producer in reversed(get_current_scope().graph.operations) else None


def get_channel_values(operand: Operand, channel_count: Any) -> np.ndarray | None:
    """Return the per-channel values of a finite constant that varies only along its last axis, or else None."""
    value = operand.value
    if value is None or value.size not in (1, *value.shape[-1:]) or value.size not in (1, channel_count):
        return None
    if not np.isfinite(value).all():
        return None
    return value.reshape(-1) if value.size == channel_count else value.repeat(channel_count)


def has_exact_sums(producer: Operation) -> bool:
    """Whether folding a constant into `producer` could lose an exact difference. Quantized sums are integers."""
    weights, bias = (np.asarray(x.value) for x in producer.inputs[1:3])
    is_exact = producer.kind in ("dense", "fused_conv") and can_cancel_exactly(weights, bias)
    release_mapped_pages(weights)  # One row of transposed weights spans all of their pages.
    return is_exact


def _can_fold_scale(producer: Operation, scale: np.ndarray) -> bool:
    if not scale.all() or not 1 / _MAX_WEIGHT_SCALE < np.abs(scale).max(initial=0) < _MAX_WEIGHT_SCALE:
        return False
    return bool((np.abs(np.frexp(scale)[0]) == 0.5).all()) or not has_exact_sums(producer)


@np.errstate(all="ignore")
def _scale_channels(array: np.ndarray, scale: np.ndarray, *, divides: bool) -> np.ndarray | None:
    """Return None unless the result is finite."""
    if array.size and array.shape[-1:] == scale.shape and array.dtype == scale.dtype == np.float32:
        return scale_last_axis(array, scale, divides=divides)
    result = array / scale if divides else array * scale
    return result if np.isfinite(result).all() else None


def _can_fold_shift(producer: Operation, shift: np.ndarray) -> bool:
    """The bias is the first term of each sum, so a large one would round away the digits of all other terms."""
    max_magnitude = np.abs(shift).max(initial=0)
    return max_magnitude < _MAX_SCALAR_MAGNITUDE and not _is_subnormal(max_magnitude) and not has_exact_sums(producer)


def _is_subnormal(value: float) -> bool:
    """Whether `value` is subnormal in float32. A fused operator would flush it to zero."""
    return bool(0 < abs(value) < _SMALLEST_NORMAL)


def make_epilogue_rules(*kinds: str) -> list[Rule]:
    """Return the rules that fuse scale, bias, residual and activation into `kinds`, before elementwise fusion."""

    def match_fused_inputs(operation: Operation, uses: UseCounts) -> Iterator[tuple[Operation, Epilogue, Operand]]:
        for index in range(1 if operation.kind == "divide" else 2):
            producer = match_sole_local_producer(operation.inputs[index], uses, *kinds)
            if (
                producer
                and producer.outputs[0].shape == operation.outputs[0].shape
                and not producer.attributes["epilogue"].expression
            ):
                yield producer, producer.attributes["epilogue"], operation.inputs[1 - index]

    def fold_channel_scale(operation: Operation, uses: UseCounts) -> Any:
        """Rewrite a per-channel constant scale after a GEMM or convolution into scaled weights and bias."""
        for producer, epilogue, other in match_fused_inputs(operation, uses):
            x, weights, bias, *extra_inputs = producer.inputs
            scale = get_channel_values(other, bias.size)
            if scale is not None and epilogue == Epilogue() and _can_fold_scale(producer, scale):
                divides = operation.kind == "divide"
                scaled = [_scale_channels(np.asarray(x.value), scale, divides=divides) for x in (weights, bias)]
                if all(array is not None for array in scaled):
                    return _emit_with_epilogue(producer, [x, *map(make_constant, scaled), *extra_inputs])
        return None

    def fold_channel_bias(operation: Operation, uses: UseCounts) -> Any:
        """Rewrite a per-channel constant addition or subtraction after a GEMM or convolution into its bias."""
        for producer, epilogue, other in match_fused_inputs(operation, uses):
            x, weights, bias, *extra_inputs = producer.inputs
            shift = get_channel_values(other, bias.size)
            is_shift = operation.kind == "add" or other is operation.inputs[1]
            if shift is not None and epilogue.is_linear and is_shift and _can_fold_shift(producer, shift):
                shifted = bias.value + shift if operation.kind == "add" else bias.value - shift
                return _emit_with_epilogue(producer, [x, weights, make_constant(shifted), *extra_inputs])
        return None

    def fuse_residual(operation: Operation, uses: UseCounts) -> Any:
        """Rewrite the addition of a tensor to a GEMM or convolution result into a residual in its epilogue."""
        # Of two fused operators, the later takes the earlier as its residual, which preserves their order.
        for producer, epilogue, other in reversed(list(match_fused_inputs(operation, uses))):
            shape = producer.outputs[0].shape
            if _is_subnormal(get_uniform_value(other) or 0):
                continue
            if epilogue == Epilogue() and _broadcasts_as_matrix(other.shape, shape) and other.shape[-1:] == shape[-1:]:
                return _emit_with_epilogue(producer, [*producer.inputs, other], has_residual=True)
        return None

    def fuse_clamp(operation: Operation, uses: UseCounts) -> Any:
        """Rewrite a scalar minimum or maximum after a GEMM or convolution into a clamp in its epilogue."""
        for producer, epilogue, other in match_fused_inputs(operation, uses):
            limit = get_uniform_value(other)
            if (
                limit is not None
                and not _is_subnormal(limit)
                and epilogue.hard_swish_shift is None
                and (clamp := epilogue.affine_clamp.compose(operation.kind, limit))
            ):
                return _emit_with_epilogue(producer, producer.inputs, affine_clamp=clamp)
        return None

    def fuse_hard_swish(operation: Operation, uses: UseCounts) -> Any:
        """Rewrite `y * clip(a * y + b)` on a GEMM or convolution result `y` into a hard-swish in its epilogue."""
        (y, first), (other, second) = (_match_affine_clamp(x, uses) for x in operation.inputs)
        producer = match_local_producer(y, *kinds)
        if not producer or y is not other or uses[y] != 2 or not producer.attributes["epilogue"].is_linear:
            return None
        for scaled, clamp in ((first, second), (second, first)):
            if scaled == AffineClamp(scaled.slope) and (hard_swish := clamp.compose("multiply", scaled.slope)):
                return _emit_with_epilogue(producer, producer.inputs, affine_clamp=hard_swish, hard_swish_shift=0.0)
        return None

    def fold_into_hard_swish(operation: Operation, uses: UseCounts) -> Any:
        """Rewrite a scalar addition, multiplication or division after a fused hard-swish into its parameters."""
        for producer, epilogue, other in match_fused_inputs(operation, uses):
            value, shift = get_uniform_value(other), epilogue.hard_swish_shift
            if value is None or shift is None:
                continue
            if operation.kind == "add":
                return (
                    _emit_with_epilogue(producer, producer.inputs, hard_swish_shift=shift + value)
                    if abs(value) < _MAX_SCALAR_MAGNITUDE
                    else None
                )
            if clamp := epilogue.affine_clamp.compose(operation.kind, value):
                shift = shift * value if operation.kind == "multiply" else shift / value
                return _emit_with_epilogue(producer, producer.inputs, affine_clamp=clamp, hard_swish_shift=shift)
        return None

    return [
        Rule("fold_channel_scale", ("multiply", "divide"), fold_channel_scale),
        Rule("fold_channel_bias", ("add", "subtract"), fold_channel_bias),
        Rule("fuse_residual", ("add",), fuse_residual),
        Rule("fuse_clamp", ("minimum", "maximum"), fuse_clamp),
        Rule("fuse_hard_swish", ("multiply",), fuse_hard_swish, requires=("minimum", "maximum")),
        Rule("fold_into_hard_swish", ("add", "multiply", "divide"), fold_into_hard_swish),
    ]


def _match_affine_clamp(x: Operand, uses: UseCounts, max_depth: int = 6) -> tuple[Operand, AffineClamp]:
    """Return the source of `x` and the AffineClamp applied to it, through at most `max_depth` single-use operations."""
    producer = uses.match_sole_producer(x, *_SCALAR_KINDS)
    if max_depth and producer and (value := get_uniform_value(producer.inputs[1])) is not None:
        source, affine_clamp = _match_affine_clamp(producer.inputs[0], uses, max_depth - 1)
        if composed := affine_clamp.compose(producer.kind, value):
            return source, composed
    return x, _IDENTITY


def make_leaky_relu_rules(*kinds: str) -> list[Rule]:
    """Return the rule that fuses a leaky ReLU into `kinds`, whose kernels must support negative slopes."""

    def fuse_leaky_relu(operation: Operation, uses: UseCounts) -> Any:
        """Rewrite `where(y < 0, y * slope, y)` on a GEMM or convolution result into a leaky ReLU in its epilogue."""
        is_negative, scaled, y = operation.inputs
        comparison, product = (
            uses.match_sole_producer(is_negative, "less"),
            uses.match_sole_producer(scaled, "multiply"),
        )
        producer = match_local_producer(y, *kinds)
        if not (producer and comparison and product and uses[y] == 3 and producer.attributes["epilogue"].is_linear):
            return None
        if comparison.inputs[0] is not y or product.inputs[0] is not y or get_uniform_value(comparison.inputs[1]) != 0:
            return None
        slopes = get_channel_values(product.inputs[1], producer.inputs[2].size)
        return (
            None
            if slopes is None
            else _emit_with_epilogue(producer, producer.inputs, negative_slopes=tuple(slopes.tolist()))
        )

    return [Rule("fuse_leaky_relu", ("where",), fuse_leaky_relu)]


def make_elementwise_epilogue_rules(*kinds: str) -> list[Rule]:
    """Return the rule that fuses an elementwise expression into `kinds`. It runs after elementwise fusion."""

    def fuse_elementwise_epilogue(operation: Operation, uses: UseCounts) -> Any:
        """Rewrite an elementwise expression on a large GEMM or convolution result into a per-block epilogue."""
        result, *other_outputs = operation.outputs
        if (
            other_outputs
            or result.dtype != np.float32
            or dims.is_provably_true(result.size <= thresholds.min_epilogue_size)
        ):
            return None
        if operation.attributes["expression"].preserves_subnormals:
            return None
        if not all(_broadcasts_as_matrix(x.shape, result.shape) for x in operation.inputs):
            return None
        for index, x in enumerate(operation.inputs):
            producer = match_sole_local_producer(x, uses, *kinds)
            if producer and x.shape == result.shape and not producer.attributes["epilogue"].expression:
                inputs = [*producer.inputs, *operation.inputs[:index], *operation.inputs[index + 1 :]]
                return _emit_with_epilogue(
                    producer, inputs, expression=operation.attributes["expression"], result_index=index
                )
        return None

    return [Rule("fuse_elementwise_epilogue", ("fused_elementwise",), fuse_elementwise_epilogue)]


def _emit_with_epilogue(producer: Operation, inputs: list[Operand], **changes: Any) -> Operand:
    epilogue = replace(producer.attributes["epilogue"], **changes)
    build = get_current_scope().build
    build.name = producer.name or build.name
    return emit_variant(producer, producer.kind, inputs, producer.attributes | {"epilogue": epilogue})


def _broadcasts_as_matrix(shape: Shape, result_shape: Shape) -> bool:
    """Whether an operand broadcasts to a result's rows and columns with one stride for each."""
    padded_shape = (1,) * (len(result_shape) - len(shape)) + shape
    has_row_stride = padded_shape[:-1] == result_shape[:-1] or dims.product(padded_shape[:-1]) == 1
    return has_row_stride and padded_shape[-1] in (1, result_shape[-1])


class EpilogueArguments(Struct, frozen=True):
    out: View
    fields: Fields
    """The `Epilogue` struct of kernels/gemm/epilogue.pxd."""
    in_place: list[tuple[View, View]]


def describe_fused_elementwise(instructions: Sequence[Instruction], views: Sequence[View], output: View) -> Fields:
    """Return the `Epilogue` struct fields that evaluate `instructions` over the matrices `views`."""
    # Rows can be coalesced only if every view has the output's strides or broadcasts one element.
    is_flat = bool(instructions) and all(view.strides in (output.strides, (0, 0)) for view in views)
    # Kernels copy the struct, so it includes one instruction even if there is no expression.
    structs: Sequence[Fields | None] = describe_instructions(instructions, views, [view.strides for view in views])
    return {"is_flat": is_flat, "instruction_count": len(instructions), "instructions": structs or [None]}


def plan_epilogue(context: LoweringContext, source: View, own_input_count: int = 3) -> EpilogueArguments:
    """Allocate the fused operator's result and build its epilogue arguments. `source` is the kernel's main input."""
    bias, extra_inputs = context.operation.inputs[2], context.operation.inputs[own_input_count:]
    (result,), epilogue = context.operation.outputs, context.operation.attributes["epilogue"]
    shape = (dims.product(result.shape[:-1]), result.shape[-1])
    views = [
        context.get_reshaped_view(x, (dims.product(x.shape[:-1]), dims.product(x.shape[-1:])), unit_stride=True)
        for x in extra_inputs
    ]
    out = View.from_buffer(context.allocate_result(result).buffer, result.dtype, shape)
    residual_column_count = views[0].shape[1] if epilogue.has_residual else shape[1]
    residual = views.pop(0).broadcast((shape[0], residual_column_count)) if epilogue.has_residual else None
    views = [view.broadcast(shape) for view in views]
    can_overwrite_residual = (
        residual and residual.is_dense and all(residual.buffer is not view.buffer for view in (source, *views))
    )
    instructions: Sequence[Instruction] = ()
    if epilogue.expression:
        views.insert(epilogue.result_index, out)
        instructions, views = compile_instructions(epilogue.expression, len(views)), [*views, out]
    assert bias.value is not None
    slopes = np.array(epilogue.negative_slopes, np.float32)
    slope, offset, low, high = epilogue.affine_clamp
    fields = {
        "bias": pad_columns(bias.value),
        "residual": residual,
        "residual_stride": residual.strides[0] if residual else 0,
        "residual_column_count": residual_column_count,
        "out": out,
        "column_count": shape[1],
        "negative_slopes": np.resize(slopes, slopes.size + LANES) if slopes.size else None,
        "clamp_min": low,
        "clamp_max": high,
        "hard_swish": {"slope": slope, "offset": offset, "shift": epilogue.hard_swish_shift or 0},
        "has_hard_swish": epilogue.hard_swish_shift is not None,
        **describe_fused_elementwise(instructions, views, out),
    }
    in_place = [(residual, out)] if residual and can_overwrite_residual and residual_column_count == shape[1] else []
    return EpilogueArguments(out, fields, in_place)
