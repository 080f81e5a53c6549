"""Rewrites and kernel selection for softmax, sums and max pooling of 8-bit tensors. Sums never overflow int32."""

from typing import Any, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.convolution.geometry import get_geometry
from nnrt.devices.cpu.quantized.input_layout import BYTE_LANES
from nnrt.devices.cpu.quantized.operand_matching import MAX_WINDOW_TAPS, is_cheap_to_pad
from nnrt.devices.cpu.quantized.requantization import (
    RequantizationAttributes,
    get_uint8_shift,
    infer_requantized,
    match_per_tensor_dequantize,
    match_quantize,
)
from nnrt.graph import Operation, dims
from nnrt.graph.specs import QUANTIZED_DTYPES
from nnrt.ir.attributes import PoolAttributes, ReduceAttributes, SoftmaxAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import define_operation
from nnrt.kernels import LANES
from nnrt.kernels.quantized.reductions import SOFTMAX_ROWS
from nnrt.passes.rewriting import UseCounts, rule

_MAX_SHORT_ROW = 16  # The float32 kernel packs short rows into vectors: 25 us for 9,216 rows of 5, against 120.
_MAX_SMALL_TENSOR = 64
_MAX_SUMMED_ROWS = 1 << 23  # The sum of this many 8-bit values fits an int32.


class QuantizedSoftmaxAttributes(RequantizationAttributes):
    scales: tuple[float, float]
    """The input scale and the output scale."""


class QuantizedSumAttributes(TypedDict):
    zero_point: int


define_operation("quantized_softmax", infer_requantized, attributes=QuantizedSoftmaxAttributes)
define_operation(
    "quantized_sum",
    lambda x, *, zero_point: (np.dtype(np.int32), (x.shape[0], x.shape[2])),
    attributes=QuantizedSumAttributes,
)


@rule("convert_to_quantized_softmax", kinds=("quantize",))
def convert_to_quantized_softmax(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite dequantize, softmax over the last axis and quantize into one 8-bit softmax."""
    result = match_quantize(operation, uses)
    softmax = result and uses.match_sole_producer(result.source, "softmax")
    if not result or not softmax or not (x := match_per_tensor_dequantize(softmax.inputs[0])) or result.scale < 2**-30:
        return None
    attributes = softmax.get_attributes(SoftmaxAttributes)
    if attributes["log"] or attributes["axis"] != x.operand.ndim - 1:
        return None
    if dims.is_provably_true(x.operand.shape[-1] <= _MAX_SHORT_ROW) and not dims.is_provably_true(
        x.operand.size <= _MAX_SMALL_TENSOR
    ):
        return None
    return emit(
        "quantized_softmax",
        x.operand,
        scales=(float(x.scale), float(result.scale)),
        requantization=result.requantization,
    )


def select_quantized_softmax(context: LoweringContext) -> None:
    attributes = context.operation.get_attributes(QuantizedSoftmaxAttributes)
    x, (scale, result_scale) = context.get_dense_view(context.operation.inputs[0]), attributes["scales"]
    out, requantization = context.allocate_result(context.operation.outputs[0]), attributes["requantization"]
    context.emit_call(
        "qsoftmax",
        in_place=[(x, out)],
        x=x,
        sign_flip=get_uint8_shift(x.dtype),
        rows=dims.product(x.shape[:-1]),
        columns=x.shape[-1],
        exp_tables=np.exp(-scale * np.outer(LANES ** np.arange(4), np.arange(LANES))).astype(np.float32),
        inverse_output_scale=1 / result_scale,
        out=out,
        scratch=context.allocate_scratch(
            context.thread_count * SOFTMAX_ROWS * 4 * BYTE_LANES * dims.ceil_divide(x.shape[-1], BYTE_LANES)
        ),
        requantization=requantization.describe(),
    )


def _get_summed_axes(operation: Operation) -> tuple[int, ...]:
    """Return the axes that a sum, a mean or a global average pool reduces; () for any other operation."""
    if operation.kind == "reduce":
        reduction = operation.get_attributes(ReduceAttributes)
        return reduction["axes"] if reduction["function"] in ("sum", "mean") else ()
    x, attributes = operation.inputs[0], operation.get_attributes(PoolAttributes)
    is_global = attributes["window"] == x.shape[1:-1] and set(attributes["pads"]) == {(0, 0)}
    return tuple(range(1, x.ndim - 1)) if is_global and attributes["function"] == "average" else ()


@rule("convert_to_quantized_sum", kinds=("reduce", "pool"))
def convert_to_quantized_sum(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a sum, mean or global average pool of a dequantized tensor into an int32 sum and a dequantize."""
    x, axes = match_per_tensor_dequantize(operation.inputs[0]), sorted(_get_summed_axes(operation))
    if not x or not axes or axes[-1] - axes[0] >= len(axes):
        return None
    shape = x.operand.shape
    batch_size, rows, columns = map(
        dims.product, (shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :])
    )
    if not isinstance(rows, int) or not 0 < rows <= _MAX_SUMMED_ROWS or dims.is_provably_true(columns < 4):
        return None
    sums = emit("quantized_sum", emit("reshape", x.operand, shape=(batch_size, rows, columns)), zero_point=x.zero_point)
    scale = x.scale if operation.attributes["function"] == "sum" else x.scale / np.float32(rows)
    return ops.dequantize(emit("reshape", sums, shape=operation.outputs[0].shape), scale)


def select_quantized_sum(context: LoweringContext) -> None:
    x = context.get_dense_view(context.operation.inputs[0])
    zero_point = context.operation.get_attributes(QuantizedSumAttributes)["zero_point"]
    out = context.allocate_result(context.operation.outputs[0])
    sign_flip = get_uint8_shift(x.dtype)
    context.emit_call(
        "qreduce_sum",
        x=x,
        sign_flip=sign_flip,
        batch_size=x.shape[0],
        rows=x.shape[1],
        columns=x.shape[2],
        zero_point=zero_point + sign_flip,
        out=out,
    )


def select_quantized_max_pool(context: LoweringContext) -> object:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    if x.dtype not in QUANTIZED_DTYPES or not (geometry := get_geometry(context.operation)):
        return DECLINED
    columns, pads = geometry.columns, context.operation.get_attributes(PoolAttributes)["pads"]
    if not is_cheap_to_pad(x, pads) or dims.is_provably_true(columns.taps > MAX_WINDOW_TAPS):
        return DECLINED
    row_bytes = (columns.padding_before + columns.input_size + dims.maximum(columns.padding_after, 0)) * x.shape[
        -1
    ] + BYTE_LANES
    context.emit_call(
        "qpool_max",
        x=context.get_dense_view(x),
        sign_flip=get_uint8_shift(x.dtype),
        image_count=geometry.images,
        rows=geometry.rows.to_fields(),
        columns=columns.to_fields(),
        channels=x.shape[-1],
        out=context.allocate_result(result),
        scratch=context.allocate_scratch(context.thread_count * row_bytes),
        scratch_bytes=row_bytes,
    )
    return None


QUANTIZED_REDUCTION_RULES = (convert_to_quantized_softmax, convert_to_quantized_sum)
