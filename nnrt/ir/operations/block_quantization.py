"""Block-wise quantized weight matrices, with blocks along each column and optionally several values per byte.

This is a single operation so that no rewrite decomposes it before a backend has matched the matmul that uses it.
"""

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Operand, dims
from nnrt.ir.attributes import DequantizeBlocksAttributes
from nnrt.ir.builder import emit, require
from nnrt.ir.operations.creation import arange
from nnrt.ir.operations.elementwise import astype
from nnrt.ir.operations.indexing import take
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.shapes import unify_dtypes, unify_sizes
from nnrt.ir.tensor import Tensor


def _infer_type(
    quantized: Operand, scales: Operand, zero_points: Operand, *, bits: int, block: int, depth: int, **_: bool
) -> TensorType:
    if quantized.dtype != np.uint8 and (quantized.dtype, bits) != (np.int8, 8):
        raise ModelError(f"expected uint8 (or int8 for 8 bits) for {bits}-bit quantized values, got {quantized.dtype}")
    if block < 1 or quantized.ndim != 2 or scales.ndim != 2 or zero_points.shape not in ((), scales.shape):
        raise ModelError(f"expected matrices quantized in blocks of {block}, got {quantized}, {scales}, {zero_points}")
    require(quantized.shape[0] * (8 // bits) >= depth, "{} bytes are too few for {} values", quantized.shape[0], depth)
    unify_sizes(scales.shape[0], dims.ceil_divide(depth, block), "the numbers of blocks")
    return unify_dtypes(scales, kinds="f"), (
        depth,
        unify_sizes(quantized.shape[1], scales.shape[1], "the numbers of columns"),
    )


def unpack_bit_fields(quantized: np.ndarray, bits: int) -> np.ndarray:
    """Unpack the `bits`-bit fields of each byte into consecutive rows, least significant field first."""
    if bits == 8:
        return quantized
    return np.stack([quantized >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 1).reshape(
        -1, quantized.shape[1]
    )


def _evaluate_dequantize_blocks(
    quantized: np.ndarray, scales: np.ndarray, zero_points: np.ndarray, *, bits: int, block: int, depth: int, **_: bool
) -> np.ndarray:
    blocks = np.arange(depth) // block
    real = unpack_bit_fields(quantized, bits)[:depth].astype(np.promote_types(scales.dtype, np.float32))
    real -= zero_points[blocks] if zero_points.ndim else zero_points
    real *= scales[blocks]
    return real


define_operation(
    "dequantize_blocks",
    _infer_type,
    _evaluate_dequantize_blocks,
    is_foldable=False,
    attributes=DequantizeBlocksAttributes,
    description="(x, scales, zero_points): `depth` rows of `bits`-bit values, scaled per `block` rows.",
)


def dequantize_blocks(
    quantized: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    *,
    bits: int,
    block: int,
    depth: int,
    allows_int8_input: bool = False,
) -> Tensor:
    """Return the `depth` rows of `(quantized - zero_points) * scales`, in the dtype of `scales`.

    Each byte holds the values of `8 // bits` rows, least significant first. `scales` has one row per `block` rows, and
    so does `zero_points` unless it is a scalar. With `allows_int8_input`, a matmul by the result may round each
    `block` values of its other operand's rows to int8, relative to their largest magnitude.
    """
    block = min(block, max(depth, 1))
    attributes = {"bits": bits, "block": block, "depth": depth, "allows_int8_input": allows_int8_input}
    return emit("dequantize_blocks", quantized, scales, zero_points, **attributes)


def expand_blocks(
    quantized: Operand, scales: Operand, zero_points: Operand, *, bits: int, block: int, depth: int, **_: bool
) -> Tensor:
    """Emit the decomposition of `dequantize_blocks` into other core operations."""
    rows, compute_dtype = arange(depth), np.promote_types(scales.dtype, np.float32)
    fields = take(quantized, rows // (8 // bits))
    if bits < 8:
        fields = fields >> (rows % (8 // bits) * bits).astype(np.uint8)[:, None] & 2**bits - 1
    row_zero_points = take(zero_points, rows // block) if zero_points.ndim else zero_points
    return (
        (fields.astype(compute_dtype) - astype(row_zero_points, compute_dtype))
        * take(scales, rows // block).astype(compute_dtype)
    ).astype(scales.dtype)
