"""Lowerings of operators that convert between element types or quantization parameters."""

import numpy as np

from nnrt import ops
from nnrt.errors import UnsupportedError
from nnrt.frontends.composites.bfloat16 import round_to_bfloat16
from nnrt.frontends.composites.saturation import cast_saturating
from nnrt.frontends.tflite import blocks
from nnrt.frontends.tflite.lowering import Node, register_lowering
from nnrt.frontends.tflite.spectral import pack_complex, unpack_complex
from nnrt.frontends.tflite.tensors import PACKED_RANGES
from nnrt.ops import Tensor


@register_lowering("CAST")
def _lower_cast(node: Node) -> Tensor:
    """Floats saturate and integers wrap. Quantization parameters are ignored."""
    type_name, dtype = node.output.declared.type, node.output.dtype
    if type_name == "COMPLEX64":
        return pack_complex(*unpack_complex(node, 0))
    x = unpack_complex(node, 0)[0] if node.is_complex(0) else node[0]
    x = cast_saturating(x, dtype) if x.dtype.kind == "f" and dtype.kind in "iu" else x.astype(dtype)
    if type_name == "BFLOAT16":
        return round_to_bfloat16(x)
    value_range = PACKED_RANGES.get(type_name)
    return ops.clip(x, value_range[0], value_range[-1]) if value_range else x


@register_lowering("DEQUANTIZE", "QUANTIZE")
def _lower_quantization(node: Node) -> Tensor:
    """Unlike other operators, QUANTIZE and DEQUANTIZE apply the scale of an int32 input."""
    x, source, target, dtype = (
        node[0],
        node.operation.inputs[0].quantization,
        node.output.quantization,
        node.output.dtype,
    )
    if (operand := node.get_blockwise_operand(0)) is not None:
        return blocks.dequantize_tensor(operand, x)
    if source is None:
        return node.dequantize_input(0)
    if target is None or max(x.dtype.itemsize, dtype.itemsize) <= 2:
        return ops.dequantize(x, source)
    # float32 cannot represent every integer above 2**24.
    (input_scale, input_zero_point), (output_scale, output_zero_point) = (
        source.to_arrays(x.ndim),
        target.to_arrays(x.ndim),
    )
    multiplier = ops.asarray(input_scale, np.float64) / ops.asarray(output_scale, np.float64)
    scaled = (x.astype(np.float64) - input_zero_point.astype(np.float64)) * multiplier
    return cast_saturating(ops.round(scaled) + output_zero_point.astype(np.float64), dtype)


@register_lowering("BITCAST")
def _lower_bitcast(node: Node) -> Tensor:
    if "BFLOAT16" in (x.declared.type for x in (*node.operation.inputs, node.output) if x.declared):
        raise UnsupportedError("BITCAST to or from BFLOAT16 is not supported")
    return ops.bitcast(node[0], node.output.dtype)
