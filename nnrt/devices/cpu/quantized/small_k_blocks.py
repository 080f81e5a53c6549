"""Plans the small-K quantized products that accumulate blocks in int16. See kernels/quantized/small_k_blocks.pyx."""

import math

import numpy as np

from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.quantized.input_layout import QConvInput
from nnrt.devices.cpu.quantized.int16_blocks import are_int16_blocks_enabled, is_centered
from nnrt.devices.cpu.quantized.weight_packing import QGemmOperands, WeightColumns
from nnrt.executor.memory import round_up
from nnrt.graph import Dim
from nnrt.kernels.quantized.int16_blocks import BLOCK_DEPTH
from nnrt.kernels.quantized.microkernel import MAX_PANEL_WIDTH
from nnrt.kernels.quantized.small_k_blocks import MAX_TILE_BLOCKS, SPARE_TILE_BYTES, TILE_BLOCK_BYTES
from nnrt.passes.rewriting import get_uniform_value
from nnrt.target.thresholds import thresholds

_MAX_INT16 = 32767
_MAX_HALF_SQUARE_SUM = _MAX_INT16 - 1  # The kernel's sums saturate, so `_MAX_INT16` must exceed the limit.
# For each value of a block, which of the two int16 sums its product is added to.
_INT16_SELECTORS = np.eye(2, dtype=np.float32)[np.arange(BLOCK_DEPTH) // 2 % 2]


def has_small_k_block_shape(conv_input: QConvInput) -> bool:
    """Return whether a product has small K, and amortizes packing its input and converting its weights."""
    (*window, depth, column_count), rows = conv_input.weights.shape, conv_input.window.positions
    return (
        (*window, conv_input.groups) == (1, 1, 1)
        and BLOCK_DEPTH <= depth <= min(thresholds.max_small_k_block_depth_size, MAX_TILE_BLOCKS * BLOCK_DEPTH)
        and column_count >= thresholds.min_small_k_block_panels * MAX_PANEL_WIDTH
        and not (isinstance(rows, int) and rows < thresholds.min_small_k_block_rows)
    )


def can_use_small_k_blocks(operands: QGemmOperands, conv_input: QConvInput, columns: WeightColumns) -> bool:
    """Return whether a product with a quantized result and the constant weights `columns` uses these blocks."""
    if not are_int16_blocks_enabled() or not has_small_k_block_shape(conv_input):
        return False
    if get_uniform_value(operands.x_zero_point) is None:
        return False
    if not is_centered(operands):
        # The output of a ReLU has larger norms where it has few channels. Signed weights have no room for a zero point.
        return len(columns.weights) >= thresholds.min_int16_block_depth_size and not columns.corrections.any()
    return not columns.corrections.any() or (columns.uniform_correction != 0 and columns.has_few_outliers())


def _compute_limits(weights: np.ndarray) -> tuple[int, int]:
    """Return the limit on the inputs of one int16 sum for one block, and for two. `weights` has shape (K, columns)."""
    squares = np.zeros((weights.shape[1], round_up(len(weights), 2 * BLOCK_DEPTH)), np.float32)
    np.square(weights.T, out=squares[:, : len(weights)], dtype=np.float32)
    block_sums = squares.reshape(-1, BLOCK_DEPTH) @ _INT16_SELECTORS

    def compute_limit(squared_norms: np.ndarray) -> int:
        # By the Cauchy-Schwarz inequality, inputs up to this norm cannot overflow.
        norm = _MAX_INT16 / math.sqrt(max(squared_norms.max(), 1))
        # The sum of |x| * (|x| >> 1) over up to 16 inputs of norm r is at least r * (r - 4) / 2.
        return min(int(norm * (norm - 4) / 2), _MAX_HALF_SQUARE_SUM)

    return compute_limit(block_sums), compute_limit(block_sums[::2] + block_sums[1::2])


def plan_small_k_blocks(
    context: LoweringContext, operands: QGemmOperands, columns: WeightColumns, tile_count: Dim
) -> Fields:
    """Return the `SmallKBlockParams` for packing up to `tile_count` tiles at a time."""
    weights = columns.centered
    if is_centered(operands):
        # A constant filter may have lost its correction, along with its weights.
        correction = int(columns.corrections[np.abs(columns.corrections).argmax()])
        center, weight_offset = operands.bias_zero_point, 128 - correction
        limits = [_compute_limits(weights)]
    else:  # The inputs are not negative, so only the weights of one sign add up.
        center, weight_offset = 0, 0
        limits = [_compute_limits(np.maximum(weights, 0)), _compute_limits(np.minimum(weights, 0))]
    limit, merged_limit = map(min, zip(*limits, strict=True))
    scratch_bytes = tile_count * -(-len(weights) // BLOCK_DEPTH) * TILE_BLOCK_BYTES + SPARE_TILE_BYTES
    return {
        "max_half_square_sum": limit,
        "max_merged_sum": merged_limit,
        "center": center,
        "weight_offset": weight_offset,
        "scratch": context.allocate_scratch(context.thread_count * scratch_bytes),
        "scratch_bytes": scratch_bytes,
    }
