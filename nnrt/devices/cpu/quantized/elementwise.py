"""Rewrites and kernel selection for quantized add, multiply and quantize, which beat the fused elementwise kernel."""

import math
import struct
from typing import Any

from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.elementwise.fusion import is_fusible
from nnrt.devices.cpu.quantized.input_layout import BYTE_LANES
from nnrt.devices.cpu.quantized.operand_matching import count_leading_axes
from nnrt.devices.cpu.quantized.requantization import (
    PerTensorQuantized,
    RequantizationAttributes,
    get_requantization,
    get_uint8_shift,
    infer_requantized,
    match_per_tensor_dequantize,
    match_quantize,
)
from nnrt.graph import Dim, Operation, Shape, dims
from nnrt.graph.specs import QUANTIZED_DTYPES
from nnrt.ir.attributes import DtypeAttributes
from nnrt.ir.builder import emit
from nnrt.ir.operations import dynamic_quantization  # noqa: F401
from nnrt.ir.registry import define_operation
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule

_MAX_PRODUCT_SCALE = 1 << 15  # This times a product of two 8-bit values fits an int32.
# With the leading one and two 9-bit differences, the sum just fits an int32. XNNPACK uses the same precision.
_MULTIPLIER_BITS = 20
_TIE_MULTIPLE = 256  # Only multiples of this produce ties often enough for the tie-breaking rule to matter.


class QuantizedAddAttributes(RequantizationAttributes):
    """The result is `(a * multipliers[0] + b * multipliers[1] + offset) / 2**shift`, with `a` and `b` as uint8."""

    multipliers: tuple[int, int]
    offset: int
    shift: int


class QuantizedMultiplyAttributes(RequantizationAttributes):
    zero_points: tuple[int, int]
    """In the uint8 domain."""
    scale: float


define_operation("quantized_add", infer_requantized, attributes=QuantizedAddAttributes)
define_operation("quantized_multiply", infer_requantized, attributes=QuantizedMultiplyAttributes)
define_operation("quantize_rows", lambda x, scale, zero_point, *, dtype: (dtype, x.shape), attributes=DtypeAttributes)


def _count_batch_axes(shape: Shape, other: Shape) -> int | None:
    """Return n if `other` has one row per index of the first n axes of `shape`, or None if there is no such n."""
    other = (1,) * (len(shape) - len(other)) + other
    if not shape or not isinstance(shape[-1], int) or not shape[-1]:
        return None
    ones = (1,) * len(shape)
    return next((axes for axes in range(len(shape)) if other == shape[:axes] + ones[axes + 1 :] + shape[-1:]), None)


def _match_operands(operation: Operation) -> tuple[PerTensorQuantized, PerTensorQuantized] | None:
    """Match two per-tensor quantized operands. The second has the shape of the first, or is broadcast rows."""
    (a, b), shape = map(match_per_tensor_dequantize, operation.inputs), operation.outputs[0].shape
    if a and b and a.operand.shape != shape and operation.kind != "subtract":
        a, b = b, a
    if not a or not b or a.operand.shape != shape:
        return None
    return (a, b) if b.operand.shape == shape or _count_batch_axes(shape, b.operand.shape) is not None else None


def _get_uint8_zero_point(quantized: PerTensorQuantized) -> int:
    return quantized.zero_point + get_uint8_shift(quantized.operand.dtype)


def _emit_binary_call(context: LoweringContext, kernel: str, **arguments: Any) -> None:
    """Emit a call of `kernel`, whose struct is `QBinaryOperands` followed by `arguments`."""
    (x, other) = map(context.get_dense_view, context.operation.inputs)
    out = context.allocate_result(context.operation.outputs[0])
    in_place = [(view, out) for view in (x, other) if view.shape == out.shape and x.buffer is not other.buffer]
    batch_size: Dim = 1
    count, period, stride, phase_step = x.size, x.size + BYTE_LANES, 0, BYTE_LANES
    if other.shape != x.shape:
        axes, period = _count_batch_axes(x.shape, other.shape), x.shape[-1]
        assert isinstance(period, int)
        batch_size, count = dims.product(x.shape[:axes]), dims.product(x.shape[axes:])
        repeats, phase_step = -(-BYTE_LANES // period) + 1, BYTE_LANES % period
        rows = context.get_reshaped_view(context.operation.inputs[1], (batch_size, 1, period)).broadcast(
            (batch_size, repeats, period)
        )
        context.emit_copy(rows, other := context.allocate_temporary(rows.dtype, rows.shape))
        stride = repeats * period
    context.emit_call(
        kernel,
        in_place=in_place,
        operands={
            "x": x,
            "batch_size": batch_size,
            "count": count,
            "other": other,
            "other_stride": stride,
            "period": period,
            "phase_step": phase_step,
            "sign_flips": [get_uint8_shift(view.dtype) for view in (x, other)],
            "out": out,
            "requantization": get_requantization(context.operation).describe(),
        },
        **arguments,
    )


@rule("convert_to_quantized_add", kinds=("quantize",))
def convert_to_quantized_add(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a quantized add or subtract of two dequantized tensors into one fixed-point addition."""
    result = match_quantize(operation, uses)
    add = result and uses.match_sole_producer(result.source, "add", "subtract")
    if not result or not add or not (terms := _match_operands(add)):
        return None
    if not 2**-10 <= (max_ratio := max(float(term.scale) for term in terms) / float(result.scale)) < 2**8:
        return None
    shift = _MULTIPLIER_BITS - math.floor(math.log2(max_ratio))
    first, second = (round(float(term.scale / result.scale) * 2**shift) for term in terms)
    multipliers = first, second if add.kind == "add" else -second
    offset = -sum(x * _get_uint8_zero_point(term) for x, term in zip(multipliers, terms, strict=True))
    quantized = (term.operand for term in terms)
    return emit(
        "quantized_add",
        *quantized,
        multipliers=multipliers,
        offset=offset,
        shift=shift,
        requantization=result.requantization,
    )


def select_quantized_add(context: LoweringContext) -> None:
    attributes = context.operation.get_attributes(QuantizedAddAttributes)
    multipliers, offset, shift = attributes["multipliers"], attributes["offset"], attributes["shift"]
    multiplier_low_bits, multiplier_high_bits = struct.unpack(
        "2i", struct.pack("4h", *(x & 127 for x in multipliers), *(x >> 7 for x in multipliers))
    )
    _emit_binary_call(
        context,
        "qadd",
        multiplier_low_bits=multiplier_low_bits,
        multiplier_high_bits=multiplier_high_bits,
        offset=offset + (1 << shift - 1),
        shift=shift,
        rounds_to_even=any(x % _TIE_MULTIPLE == 0 for x in multipliers),
    )


@rule("convert_to_quantized_multiply", kinds=("quantize",))
def convert_to_quantized_multiply(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a quantized product of two dequantized tensors into one 8-bit multiplication."""
    result = match_quantize(operation, uses)
    product = result and uses.match_sole_producer(result.source, "multiply")
    if not result or not product or not (operands := _match_operands(product)):
        return None
    a, b = operands
    if not (scale := float(a.scale) * float(b.scale) / float(result.scale)) < _MAX_PRODUCT_SCALE:
        return None
    zero_points = _get_uint8_zero_point(a), _get_uint8_zero_point(b)
    return emit(
        "quantized_multiply",
        a.operand,
        b.operand,
        zero_points=zero_points,
        scale=scale,
        requantization=result.requantization,
    )


def select_quantized_multiply(context: LoweringContext) -> None:
    attributes = context.operation.get_attributes(QuantizedMultiplyAttributes)
    _emit_binary_call(context, "qmultiply", zero_points=attributes["zero_points"], scale=attributes["scale"])


@rule("convert_to_quantize_rows", kinds=("quantize",))
def convert_to_quantize_rows(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite an 8-bit quantize that cannot end a fused elementwise expression into a call of its own kernel."""
    x, scale, zero_point = operation.inputs
    if operation.outputs[0].dtype not in QUANTIZED_DTYPES or (x.producer and is_fusible(x.producer) and uses[x] == 1):
        return None
    is_fitted = scale.producer is zero_point.producer and match_producer(scale, "fit_quantization")
    constant_zero_point = get_uniform_value(zero_point)
    if (is_fitted and count_leading_axes(scale, x) is not None) or (
        scale.size == zero_point.size == 1 and constant_zero_point is not None and abs(constant_zero_point) < 1 << 16
    ):
        return emit("quantize_rows", *operation.inputs, **operation.attributes)
    return None


def select_quantize(context: LoweringContext) -> None:
    x, scales, zero_points = map(context.get_dense_view, context.operation.inputs)
    axes = count_leading_axes(*context.operation.inputs[1::-1]) or 0
    out = context.allocate_result(context.operation.outputs[0])
    context.emit_call(
        "quantize_rows",
        x=x,
        rows=dims.product(x.shape[:axes]),
        columns=dims.product(x.shape[axes:]),
        scales=scales,
        zero_points=zero_points,
        sign_flip=get_uint8_shift(out.dtype),
        out=out,
    )


def select_fit_quantization(context: LoweringContext) -> None:
    x, axes = context.get_dense_view(context.operation.inputs[0]), context.operation.attributes["kept_axes"]
    context.emit_call(
        "fit_quantization",
        x=x,
        rows=dims.product(x.shape[:axes]),
        columns=dims.product(x.shape[axes:]),
        scales=context.allocate_result(context.operation.outputs[0]),
        zero_points=context.allocate_result(context.operation.outputs[1]),
    )


QUANTIZED_ELEMENTWISE_RULES = (convert_to_quantized_add, convert_to_quantized_multiply)
