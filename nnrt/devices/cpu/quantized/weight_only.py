"""Weight-only quantization: float32 rows times weights that stay 4 or 8 bits wide.

"weight_only_gemm" takes `(x, scales, bias, quantized, zero_points)` and computes `x @ dequantize_blocks(...)`.
Weights with per-column scales are a single block. Only block_gemm.py rounds the rows.
"""

from typing import Any, NamedTuple, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.matmul.epilogue import Epilogue, EpilogueArguments, plan_epilogue
from nnrt.devices.cpu.matmul.packing import narrow_losslessly, pack_cached, pack_weights
from nnrt.devices.cpu.quantized.operand_matching import is_per_column, match_quantized_operand
from nnrt.devices.cpu.quantized.requantization import broadcast_per_column, get_constant_value, get_int8_shift
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.builder import emit, evaluate_operation, make_constant
from nnrt.ir.operations.block_quantization import expand_blocks, unpack_bit_fields
from nnrt.ir.registry import define_operation
from nnrt.kernels.gemm.blocked import SCRATCH_BYTES
from nnrt.kernels.gemm.packed import FORMATS
from nnrt.kernels.quantized.weight_only import MAX_DIRECT_ROWS, NIBBLES_PER_GROUP, PANEL_WIDTH
from nnrt.passes.rewriting import UseCounts, match_producer, rule
from nnrt.target.thresholds import thresholds

_MIN_COMPUTE_BOUND_ROWS = 32  # From this many rows the GEMM is compute-bound, and smaller weights save no time.


class WeightOnlyGemmAttributes(TypedDict):
    bits: int
    block: int
    allows_int8_input: bool
    epilogue: Epilogue


define_operation(
    "weight_only_gemm",
    lambda x, scales, *_, **__: (x.dtype, (*x.shape[:-1], scales.shape[-1])),
    attributes=WeightOnlyGemmAttributes,
)


def emit_weight_only_gemm(
    x: Operand, quantized: Operand, scales: np.ndarray, zero_points: Operand, **attributes: Any
) -> Any:
    parameters = make_constant(scales), make_constant(np.zeros_like(scales[0]))
    return emit("weight_only_gemm", x, *parameters, quantized, zero_points, epilogue=Epilogue(), **attributes)


def _replace_product(
    product: Operation, quantized: Operand, scales: np.ndarray, zero_points: Operand, **attributes: Any
) -> Any:
    x, (depth, columns) = product.inputs[0], product.inputs[1].shape
    if (
        x.dtype != np.float32
        or dims.is_provably_true(depth * columns <= thresholds.max_dequantized_size)
        or scales.shape[1] < PANEL_WIDTH // 2
    ):
        return None
    x = ops.reshape(x, (*x.shape[:-1], depth))  # Checks a symbolic depth before the kernel runs.
    return emit_weight_only_gemm(x, quantized, scales, zero_points, **attributes)


@rule("keep_weights_quantized", kinds=("matmul",))
def keep_weights_quantized(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a matmul of few float32 rows and dequantized 8-bit weights into a weight-only quantized GEMM."""
    x, weights = operation.inputs[0], match_quantized_operand(operation.inputs[1])
    if (
        not weights
        or weights.quantized.ndim != 2
        or not all(is_per_column(operand, weights.quantized) for operand in weights[1:])
    ):
        return None
    depth = len(get_constant_value(weights.quantized))
    if dims.is_provably_true(x.size >= _MIN_COMPUTE_BOUND_ROWS * depth):
        return None
    return _replace_product(
        operation,
        weights.quantized,
        broadcast_per_column(weights.scale, weights.quantized)[None],
        weights.zero_point,
        bits=8,
        block=depth,
        allows_int8_input=False,
    )


@rule("keep_blocks_quantized", kinds=("matmul",))
def keep_blocks_quantized(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a matmul with block-quantized weights into a weight-only quantized GEMM.

    This applies for any row count: such models are large, and their plans must share one copy of the weights.
    """
    source = match_producer(operation.inputs[1], "dequantize_blocks")
    if not source or any(operand.value is None for operand in source.inputs):
        return None
    (quantized, scales, zero_points), attributes = source.inputs, source.attributes
    return _replace_product(
        operation,
        quantized,
        get_constant_value(scales),
        zero_points,
        bits=attributes["bits"],
        block=attributes["block"],
        allows_int8_input=attributes["allows_int8_input"],
    )


WEIGHT_ONLY_RULES = (keep_weights_quantized, keep_blocks_quantized)


@rule("dequantize_other_blocks", kinds=("dequantize_blocks",))
def dequantize_other_blocks(operation: Operation, _: UseCounts) -> Any:
    """Rewrite any remaining block dequantization into a float constant or into core operations."""
    values = [x.value for x in operation.inputs]
    if any(value is None for value in values):
        return expand_blocks(*operation.inputs, **operation.attributes)
    return make_constant(
        evaluate_operation(operation.kind, values, operation.attributes, [operation.outputs[0].dtype])[0]
    )


class _PackedWeights(NamedTuple):
    panels: np.ndarray
    bits: int
    offset: int
    """The constant that was subtracted from each value to make it signed."""


def _pack_panels(values: np.ndarray, width: int = PANEL_WIDTH) -> np.ndarray:
    """Pack a matrix into whole panels, with one row of the result per panel."""
    if padding_count := -values.shape[1] % width:
        values = np.pad(values, [(0, 0), (0, padding_count)])
    return pack_weights(values, width).reshape(values.shape[1] // width, -1)


def pack_nibbles(quantized: np.ndarray, bits: int) -> np.ndarray:
    """Pack the low nibbles of each eight consecutive values of a column into a uint32."""
    if bits == 4 and len(quantized) % 4 == 0 and quantized.strides[0] == 1:
        return quantized.T.view(np.uint32).T
    quantized = unpack_bit_fields(quantized, bits)
    groups = np.zeros_like(quantized[::NIBBLES_PER_GROUP], np.uint32)
    for index in range(NIBBLES_PER_GROUP):
        nibbles = quantized[index::NIBBLES_PER_GROUP] & 15
        groups[: len(nibbles)] |= np.left_shift(nibbles.view(np.uint8), 4 * index, dtype=np.uint32)
    return groups


def _pack_quantized(quantized: np.ndarray, bits: int, has_whole_groups: bool) -> _PackedWeights:
    """Pack weights in the format of kernels/quantized/weight_format.pxd.

    Bytes whose values all fit 4 bits, such as ONNX's int4, are packed as nibbles.
    """
    low, high = (int(quantized.min()), int(quantized.max())) if bits == 8 else (0, 15)
    offset = 0 if low >= -8 and high < 8 else 8
    if has_whole_groups and offset - 8 <= low and high < offset + 8:
        panels = _pack_panels(pack_nibbles(quantized, bits))
        panels ^= 0x11111111 * offset
        return _PackedWeights(panels, 4, offset)
    panels, offset = _pack_panels(unpack_bit_fields(quantized, bits)), get_int8_shift(quantized.dtype)
    panels ^= offset
    return _PackedWeights(panels, 8, offset)


def _pack_block_values(values: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    kind, compact_values = narrow_losslessly(values, FORMATS)
    return _pack_panels(compact_values, width), FORMATS[kind]


def describe_block_parameters(
    context: LoweringContext, scales: np.ndarray, zero_points: np.ndarray, offset: int, width: int
) -> Fields:
    """Return the fields `scales` and `zero_points`, in panels of `width` columns, for weights less `offset`."""
    packed = {"scales": pack_cached(context, _pack_block_values, scales, width), "zero_points": (None, 0)}
    if (zero_points != offset).any():
        shifted = np.broadcast_to(zero_points.astype(np.float32) - offset, scales.shape)
        packed["zero_points"] = _pack_block_values(shifted, width)
    return {name: {"values": values, "format": kind} for name, (values, kind) in packed.items()}


def build_weight_only_fields(context: LoweringContext) -> dict[str, Any]:
    """Return the weight and scratch fields of `WeightOnlyGemmArgs`."""
    x, attributes = context.operation.inputs[0], context.operation.get_attributes(WeightOnlyGemmAttributes)
    scales, _, quantized, zero_points = map(get_constant_value, context.operation.inputs[1:5])
    block = attributes["block"]
    packed = pack_cached(
        context, _pack_quantized, quantized, attributes["bits"], len(scales) == 1 or block % NIBBLES_PER_GROUP == 0
    )
    weights = {
        "quantized": packed.panels,
        "bits": packed.bits,
        "panel_bytes": packed.panels[0].nbytes,
        "block_size": block,
        "block_count": len(scales),
        **describe_block_parameters(context, scales, zero_points, packed.offset, PANEL_WIDTH),
    }
    is_direct = dims.is_provably_true(dims.product(x.shape[:-1]) <= MAX_DIRECT_ROWS)
    scratch = None if is_direct else context.allocate_scratch(context.thread_count * SCRATCH_BYTES)
    return {"weights": weights, "scratch": scratch}


def describe_rows(context: LoweringContext, own_input_count: int) -> tuple[dict[str, Any], EpilogueArguments]:
    """Allocate the result, and return the input and output fields that the weight-only kernels share."""
    x = context.operation.inputs[0]
    rows, depth = dims.product(x.shape[:-1]), x.shape[-1]
    view = context.get_reshaped_view(x, (rows, depth), unit_stride=True)
    epilogue = plan_epilogue(context, view, own_input_count)
    fields = {"x": view, "rows": rows, "row_stride": view.strides[0], "depth": depth, "epilogue": epilogue.fields}
    return fields, epilogue


def emit_weight_only_call(context: LoweringContext, kernel: str, weight_fields: Fields) -> None:
    fields, epilogue = describe_rows(context, own_input_count=5)
    work = 2 * fields["depth"] * epilogue.out.size
    context.emit_call(kernel, work=work, in_place=epilogue.in_place, **fields, **weight_fields)


def select_weight_only_gemm(context: LoweringContext) -> None:
    emit_weight_only_call(context, "gemm_quantized_weights", build_weight_only_fields(context))
