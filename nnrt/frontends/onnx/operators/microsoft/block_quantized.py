"""Lowers ONNX Runtime's operators on block-quantized weights, usually of four bits."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.onnx.node import Node, pad_inputs, register_lowering
from nnrt.frontends.onnx.operators.common import add_optional
from nnrt.frontends.onnx.operators.quantization import align_parameters, dequantize_widened
from nnrt.frontends.onnx.schemas import MICROSOFT
from nnrt.frontends.onnx.values import Value, as_tensor, widen_to_tensor
from nnrt.graph import dims
from nnrt.ir.operations.block_quantization import dequantize_blocks
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor

INT8_ACCURACY_LEVEL = 4  # `accuracy_level` is a minimum precision for the input, and float32 meets the lower levels.
_BITS = {2: 2, 4: 4, 8: 8}
# The bitsandbytes codebooks: each 4-bit value as a fraction of its block's maximum magnitude.
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4 = [
    -1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
]  # fmt: skip


def unpack_fields(packed: Tensor, bits: int) -> Tensor:
    """Unpack each byte into fields of `bits` bits along the last axis, least significant first."""
    # Constant folding rejects this much growth in size, so NumPy unpacks constant weights.
    source: Any = packed if packed.value is None else packed.value
    stack: Any = ops.stack if packed.value is None else np.stack
    fields = [source >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return ops.reshape(stack(fields, -1), (*packed.shape[:-1], packed.shape[-1] * len(fields)))


@register_lowering("MatMulNBits", domain=MICROSOFT, limits="`weight_prepacked`")
def _lower_matmul_n_bits(node: Node, a: Tensor, b: Tensor, scales: Tensor, *rest: Tensor | None) -> Tensor:
    zero_points, groups, bias = pad_inputs(3, rest)
    if node.get("weight_prepacked"):
        raise UnsupportedError(f"MatMulNBits with weight_prepacked={node['weight_prepacked']} is not supported")
    bits, column_count = node.map_attribute("bits", _BITS, 4), node["N"]
    blocks = dims.ceil_divide(node["K"], node["block_size"])
    block_scales = scales.reshape(column_count, blocks)
    if zero_points is None:
        zero_values = ops.asarray(2 ** (bits - 1))
    elif zero_points.dtype.kind == "f":
        zero_values = zero_points.reshape(block_scales.shape).T
    else:
        zero_values = unpack_fields(zero_points.reshape(column_count, -1), bits)[:, :blocks].T
    quantized_values = b.reshape(column_count, blocks * node["block_size"] * bits // 8)
    block_size, depth, block_scales = node["block_size"], node["K"], block_scales.T
    if groups is not None:  # `g_idx` gives a block index per row, so each row becomes a block of size 1.
        block_indices = require_nonnegative_indices(ops.slice_axis(groups, 0, 0, depth))
        block_size, block_scales, zero_values = (
            1,
            block_scales[block_indices],
            zero_values[block_indices] if zero_values.ndim else zero_values,
        )
    weights = dequantize_blocks(
        quantized_values.T,
        block_scales,
        zero_values,
        bits=bits,
        block=block_size,
        depth=depth,
        allows_int8_input=node.get("accuracy_level") == INT8_ACCURACY_LEVEL,
    )
    return add_optional(a @ weights.astype(a.dtype), bias)


@register_lowering("MatMulBnb4", domain=MICROSOFT)
def _lower_matmul_bnb4(node: Node, a: Tensor, b: Tensor, absmax: Tensor) -> Tensor:
    codebook, size = np.asarray(node.map_attribute("quant_type", {0: _FP4, 1: _NF4}), np.float32), node["N"] * node["K"]
    # The high nibble of each byte comes first.
    quantized_values = ops.flip(unpack_fields(b.reshape(b.size, 1), 4), 1).reshape(2 * b.size)
    blocks = ops.pad(quantized_values, [(0, absmax.size * node["block_size"] - quantized_values.size)]).reshape(
        absmax.size, -1
    )
    weights = (ops.take(codebook, blocks) * absmax.reshape(-1, 1)).reshape(-1)[:size].reshape(node["N"], node["K"])
    return a @ (weights.T if node.get("transB", 1) else weights).astype(a.dtype)


@register_lowering("GatherBlockQuantized", domain=MICROSOFT, accepts_non_tensors=True)
def _lower_gather_block_quantized(
    node: Node, data: Value, indices_input: Value, scales: Value, zero_points: Value = None
) -> Tensor:
    """Only the rows that are gathered are dequantized. An index that is out of range selects zeros."""
    table, indices, block_scales = widen_to_tensor(data), as_tensor(indices_input), widen_to_tensor(scales)
    axis = normalize_axis(node.get("gather_axis", 0), table.ndim)
    blocked_axis = normalize_axis(node.get("quantize_axis", 1), table.ndim)
    block = node.get("block_size", 128) or table.shape[blocked_axis]
    is_packed = isinstance(data, Tensor)  # int4 and uint4 constants are storage values, not Tensors.
    bits = node.map_attribute("bits", _BITS, 4) if is_packed else 8
    if bits < 8 and axis == table.ndim - 1:
        raise ModelError(f"expected a gather_axis other than the packed last axis for bits={bits}, got {axis}")
    is_in_range = (indices >= -table.shape[axis]) & (indices < table.shape[axis])
    indices = ops.where(is_in_range, indices, 0)
    is_in_range = is_in_range.reshape(indices.shape + (1,) * (table.ndim - 1 - axis))
    rows = indices % table.shape[axis] // block if axis == blocked_axis else indices

    def gather_rows(x: Tensor, row_indices: Tensor) -> Tensor:
        is_shared = x is block_scales and x.shape[axis] == 1
        return ops.take(x, ops.zeros_like(row_indices) if is_shared else row_indices, axis)

    quantized_values, scale = gather_rows(table, indices), gather_rows(block_scales, rows)
    zero = (
        ops.asarray(2 ** (bits - 1) * is_packed)
        if zero_points is None
        else gather_rows(widen_to_tensor(zero_points), rows)
    )
    if bits < 8:
        quantized_values = unpack_fields(quantized_values, bits)
        zero = unpack_fields(zero, bits)[..., : scale.shape[-1]] if zero.ndim else zero
    if axis == blocked_axis:
        values = dequantize_widened(quantized_values, scale, zero)
    else:
        blocked_axis += (indices.ndim - 1) * (blocked_axis > axis)
        values = dequantize_widened(*align_parameters(quantized_values, blocked_axis, block, scale, zero)).reshape(
            quantized_values.shape
        )
    return ops.where(is_in_range, values, 0).astype(block_scales.dtype)
