"""Dequantizes tensors that have a scale and a zero point for each block of elements."""

from collections.abc import Sequence

import numpy as np

from nnrt import ops
from nnrt.frontends.tflite.tensors import PACKED_RANGES, BlockQuantization
from nnrt.graph import Operand, dims
from nnrt.ir.builder import make_constant, require
from nnrt.ir.operations.block_quantization import dequantize_blocks
from nnrt.ops import Tensor


def dequantize_tensor(operand: Operand, values: Tensor, rows: Tensor | None = None) -> Tensor:
    """Return the real float32 `values` of `operand`, or only its `rows`."""
    blocks: BlockQuantization = operand.declared.blocks
    shape = operand.declared.shape
    is_declared_shape = dims.all_of(values.ndim == len(shape), *map(dims.equal, values.shape, shape, strict=False))
    require(is_declared_shape, f"a tensor with blockwise quantization must keep its declared shape, {list(shape)}")

    def expand_parameters(parameters: np.ndarray) -> Tensor:
        expanded = make_constant(parameters)
        for axis, block_size in enumerate(blocks.shape):
            if parameters.shape[axis] != 1:
                indices = ops.arange(shape[axis]) if rows is None or axis else rows
                expanded = ops.take(expanded, indices // block_size, axis)
        return expanded

    selected = values if rows is None else ops.take(values, rows)
    return (selected.astype(np.float32) - expand_parameters(blocks.zero_points)) * expand_parameters(blocks.scales)


def dequantize_weights(operand: Operand, values: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the real right operand of a matrix product, transposed to `axes`. A constant matrix stays packed."""
    blocks: BlockQuantization = operand.declared.blocks
    if values.value is None or values.ndim != 2 or values.dtype.itemsize != 1 or not values.value.size:
        return ops.permute_dims(dequantize_tensor(operand, values), axes)
    quantized, (block_depth, block_width) = values.value.transpose(axes), (blocks.shape[axis] for axis in axes)
    depth, column_count = quantized.shape
    value_range, offset = PACKED_RANGES.get(operand.declared.type), 0
    if value_range:
        offset = -value_range[0]
        fields = np.pad((quantized + offset).view(np.uint8), [(0, depth % 2), (0, 0)])
        quantized = fields[::2] | fields[1::2] << 4

    def expand_columns(parameters: np.ndarray) -> Tensor:
        grid = np.broadcast_to(parameters.transpose(axes), (-(-depth // block_depth), -(-column_count // block_width)))
        return make_constant(grid[:, np.arange(column_count) // block_width])

    zero_points = blocks.zero_points + offset
    return dequantize_blocks(
        make_constant(quantized),
        expand_columns(blocks.scales),
        make_constant(zero_points.reshape(())) if zero_points.size == 1 else expand_columns(zero_points),
        bits=4 if value_range else 8,
        block=block_depth,
        depth=depth,
        allows_int8_input=True,  # LiteRT quantizes the other operand too.
    )
