"""Rewrites and kernel selection for the elementwise operations that a fused expression does not support."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.elementwise.fusion import is_fusible, is_small
from nnrt.devices.cpu.generic.strided_calls import emit_elementwise
from nnrt.graph import Operation
from nnrt.ir.attributes import NoAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.ir.shapes import broadcast_shapes
from nnrt.kernels.elementwise.generic import Function
from nnrt.passes.rewriting import UseCounts, rule

# The minimum of the third input and the maximum of the first two.
define_operation(
    "clip", lambda *inputs: (inputs[0].dtype, broadcast_shapes(*(x.shape for x in inputs))), attributes=NoAttributes
)

ELEMENTWISE_KINDS = tuple(kind for kind in DEFINITIONS if kind.upper() in Function.__members__)


def select_generic_elementwise(context: LoweringContext) -> None:
    operation = context.operation
    inputs = [context.get_view(x) for x in operation.inputs]
    if operation.kind == "where":
        inputs.append(inputs.pop(0))
    emit_elementwise(context, Function[operation.kind.upper()], context.allocate_result(operation.outputs[0]), *inputs)


def select_generic_cast(context: LoweringContext) -> None:
    x, result = context.get_view(context.operation.inputs[0]), context.allocate_result(context.operation.outputs[0])
    name = f"TO_{result.dtype.name.upper()}"
    emit_elementwise(
        context, Function.__members__.get(name) or Function[f"TO_{8 * result.dtype.itemsize}_BITS"], result, x
    )


@rule("expand_wide_quantization", kinds=("quantize", "dequantize"))
def expand_wide_quantization(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a quantize or dequantize whose integers exceed float32's precision into 64-bit arithmetic."""
    if is_fusible(operation):
        return None
    (x, scale, zero_point), dtype = operation.inputs, operation.outputs[0].dtype
    if operation.kind == "dequantize":
        return (ops.astype(x, np.int64) - ops.astype(zero_point, np.int64)).astype(np.float32) * scale
    quantized_values, limits = (
        ops.astype(ops.round(ops.divide(x, scale)), np.float64) + ops.astype(zero_point, np.float64),
        np.iinfo(dtype),
    )
    return ops.minimum(ops.where(quantized_values > limits.min, quantized_values, limits.min), limits.max).astype(dtype)


@rule("fuse_clip", kinds=("minimum",))
def fuse_clip(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `minimum(maximum(x, low), high)` into one `clip`, for types that a fused expression does not support."""
    maximum, high = uses.match_sole_producer(operation.inputs[0], "maximum"), operation.inputs[1]
    if not maximum or is_fusible(maximum) or maximum.outputs[0].shape != operation.outputs[0].shape:
        return None
    return emit("clip", *maximum.inputs, high)


@rule("combine_masks_as_bytes", kinds=("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"))
def combine_masks_as_bytes(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a logical operation on large, materialized bool tensors into a bitwise operation on uint8.

    A fused expression would convert them to floats and back, at a tenth of the speed.
    """
    inputs = operation.inputs
    if inputs[0].dtype != np.bool_ or is_small(operation):
        return None
    if any(x.producer and is_fusible(x.producer) for x in inputs):
        return None
    masks = [ops.bitcast(x, np.uint8) for x in inputs]
    return ops.bitcast(masks[0] ^ 1 if len(masks) == 1 else emit(operation.kind, *masks), bool)
