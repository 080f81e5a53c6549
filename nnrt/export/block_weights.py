"""Writes a product with block-quantized weights as ONNX Runtime's MatMulNBits, so that the weights stay quantized."""

from typing import NamedTuple

import numpy as np

from nnrt.export.writer import NodeWriter, OnnxValue
from nnrt.frontends.onnx.operators.microsoft.block_quantized import INT8_ACCURACY_LEVEL
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.ir.attributes import DequantizeBlocksAttributes
from nnrt.ir.operations.block_quantization import unpack_bit_fields
from nnrt.passes.use_def import UseCounts, match_producer

_DOMAIN = "com.microsoft"
_BLOCK_SIZES = (16, 32, 64, 128, 256)  # Those that ONNX Runtime implements.


class BlockWeights(NamedTuple):
    """The constant inputs and the attributes of a MatMulNBits node."""

    constants: list[np.ndarray]
    attributes: dict[str, int]

    def emit_product(self, writer: NodeWriter, x: OnnxValue) -> OnnxValue:
        writer.context.require_opset(_DOMAIN, 1)
        inputs = [x, *map(writer.context.add_constant, self.constants)]
        return writer.add_node("MatMulNBits", inputs, [x.dtype], domain=_DOMAIN, **self.attributes)[0]


def find_block_weights(main: Subgraph) -> dict[Operand, BlockWeights]:
    """Return the results of `dequantize_blocks` that MatMulNBits can express, and that only products read."""
    product_counts: dict[Operand, int] = {}
    for operation in main.walk_operations():
        if operation.kind == "matmul" and match_producer(operation.inputs[1], "dequantize_blocks"):
            product_counts[operation.inputs[1]] = product_counts.get(operation.inputs[1], 0) + 1
    uses = UseCounts(main)
    return {
        operand: weights
        for operand, count in product_counts.items()
        if count == uses[operand] and operand.producer and (weights := _convert_weights(operand.producer))
    }


def _convert_weights(operation: Operation) -> BlockWeights | None:
    quantized, scales, zero_points = (operand.value for operand in operation.inputs)
    attributes = operation.get_attributes(DequantizeBlocksAttributes)
    block, depth = attributes["block"], attributes["depth"]
    if quantized is None or scales is None or zero_points is None or not scales.size:
        return None
    if len(scales) == 1:  # The builder shortens a block that is longer than the column.
        block = next((size for size in _BLOCK_SIZES if size >= depth), block)
    if block not in _BLOCK_SIZES or scales.dtype not in (np.float16, np.float32) or (zero_points % 1 != 0).any():
        return None
    values = unpack_bit_fields(quantized, attributes["bits"])[:depth]
    low, high = min(int(values.min()), int(zero_points.min())), max(int(values.max()), int(zero_points.max()))
    # Signed values become unsigned by adding the same offset to them and to the zero points.
    for bits in (4, 8):
        offset = 1 << bits - 1 if low < 0 else 0
        if low + offset >= 0 and high + offset < 1 << bits:
            break
    else:
        return None
    padded = np.pad(values.T.astype(np.int16) + offset, ((0, 0), (0, -depth % block)))
    constants = [_pack_fields(padded, bits).reshape(len(padded), len(scales), -1), scales.T.reshape(-1)]
    zero_points = np.broadcast_to(zero_points.astype(np.int16) + offset, scales.shape).T
    if (zero_points != 1 << bits - 1).any():
        constants.append(_pack_fields(zero_points, bits).reshape(-1))
    accuracy = {"accuracy_level": INT8_ACCURACY_LEVEL} if attributes["allows_int8_input"] else {}
    return BlockWeights(constants, {"K": depth, "N": len(padded), "bits": bits, "block_size": block, **accuracy})


def _pack_fields(values: np.ndarray, bits: int) -> np.ndarray:
    """Pack each row of unsigned `values` into whole bytes, least significant field first."""
    if bits == 8:
        return values.astype(np.uint8)
    padded = np.pad(values, ((0, 0), (0, values.shape[1] % 2)))
    return (padded[:, ::2] | padded[:, 1::2] << 4).astype(np.uint8)
