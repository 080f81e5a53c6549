"""Decides where Strassen's method is profitable and accurate, and builds the arguments of kernels/gemm/strassen.pyx.

The kernel reads the same packed weights as the direct product, so the method adds only a few values per row and column.
"""

from typing import NamedTuple

import numpy as np

from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.matmul.cancellation import can_cancel_exactly
from nnrt.devices.cpu.matmul.packing import choose_panel_width, pack_cached
from nnrt.executor.memory import round_up
from nnrt.executor.plan_threads import get_plan_threads
from nnrt.graph import Dim, dims
from nnrt.kernels import LANES
from nnrt.kernels.gemm.microkernel import PANEL_VECTORS
from nnrt.kernels.gemm.strassen import LIMITS, compute_scratch_bytes
from nnrt.kernels.gemm.strassen_analysis import DEAD_COLUMN_SCALE, measure_weights
from nnrt.passes import settings
from nnrt.target.cpu_target import CPU_TARGET
from nnrt.target.thresholds import thresholds

IS_TUNED_FOR_TARGET = CPU_TARGET.instruction_set == "avx2"
"""Whether the kernel's gain and thresholds were measured with this instruction set."""
USES_INNER_PRODUCT = CPU_TARGET.has_separate_fadd_units
"""Whether the seven products use Winograd's inner product."""

_MAX_BLOCK_DEPTH = 384  # The sums of half as many rows of a panel stay in L1.
_MIN_SQUARED_WEIGHT = 2.0**-40  # Relative to its column's mean. With a smaller weight, an output ignores that input.
_MIN_SUITABLE_FRACTION = 0.5  # Of the weights. With fewer, the gain does not cover the cost of packing the rows.
_MAX_UNIFORM_ENERGY_RATIO = 4  # Of error to signal, for inputs of equal magnitude. More would often fail the guard.


class StrassenGuard(NamedTuple):
    """The fields of `StrassenGemmParams` that depend on the weights."""

    column_scales: np.ndarray
    signal_weights: np.ndarray
    error_weights: np.ndarray
    block_depth: int
    min_row_count: int


def is_strassen_profitable(row_count: Dim, depth: int, column_count: int) -> bool:
    """Whether the shape suits the kernel. It checks a symbolic `row_count` at run time."""
    return (
        IS_TUNED_FOR_TARGET
        and not settings.skipped & {"gemm_strassen", "all"}
        and min(depth, column_count) >= thresholds.min_strassen_axis_size * (1 if USES_INNER_PRODUCT else 2)
        and depth * column_count >= 3 * thresholds.min_strassen_axis_size**2
        and depth % LIMITS["depth_multiple"] == 0
        and choose_panel_width(column_count) == PANEL_VECTORS * LANES
        and not dims.is_provably_true(row_count < _get_min_row_count(depth, column_count))
    )


def _get_min_row_count(depth: int, column_count: int) -> int:
    """The larger the weights, the fewer rows cover the cost of packing them and of combining the products."""
    tile_row_count: int = LIMITS["tile_rows"]
    axis_size, row_count = thresholds.min_strassen_axis_size, 2 * thresholds.min_strassen_rows
    if USES_INNER_PRODUCT and depth >= 4 * axis_size:
        row_count = row_count // 2 if min(depth, column_count) >= 8 * axis_size else row_count * 2 // 3
    return max(row_count, tile_row_count)


def build_strassen_guard(context: LoweringContext, weights: np.ndarray, packed: np.ndarray) -> StrassenGuard | None:
    """Return the guard for the (..., N) `weights`, or None if they are sparse, ill-scaled or compute exact sums."""
    column_count = weights.shape[-1]
    if can_cancel_exactly(weights, np.zeros(column_count, np.float32)):
        return None
    return pack_cached(context, _measure_packed_weights, packed, weights.size // column_count, column_count)


def _measure_packed_weights(packed: np.ndarray, depth: int, column_count: int) -> StrassenGuard | None:
    block_count = -(-depth // _MAX_BLOCK_DEPTH)
    block_depth = round_up(-(-depth // block_count), LIMITS["block_depth_multiple"])
    column_scales, square_sums, min_squares = measure_weights(
        packed.ctypes.data, depth, column_count, block_depth, get_plan_threads().address
    )
    live_count = np.count_nonzero(column_scales > DEAD_COLUMN_SCALE)
    if live_count < _MIN_SUITABLE_FRACTION * len(column_scales) * column_count:
        return None
    measured_counts = np.maximum((column_scales >= 0).sum(1, np.float32), 1)
    mean_squares = square_sums / measured_counts.repeat(block_depth)[:depth]
    # Only an input that every output depends on may justify a rounding error.
    signal_weights = mean_squares * (min_squares >= _MIN_SQUARED_WEIGHT)
    # An input is added to the one at the same offset in the other half of its block, and so meets both weights. The
    # inner product also multiplies it by a value near 1.
    halves = [mean_squares[k : k + block_depth].reshape(2, -1) for k in range(0, depth, block_depth)]
    error_weights = np.concatenate([np.maximum(pair, pair[::-1]) for pair in halves], axis=None).clip(1)
    if error_weights.sum() > _MAX_UNIFORM_ENERGY_RATIO * signal_weights.sum():
        return None
    padding = np.zeros(LANES, np.float32)  # The kernel reads whole vectors.
    signal_weights, error_weights = np.append(signal_weights, padding), np.append(error_weights, padding)
    min_row_count = _get_min_row_count(depth, column_count)
    return StrassenGuard(column_scales, signal_weights, error_weights, block_depth, min_row_count)


def build_strassen_fields(
    context: LoweringContext, guard: StrassenGuard, batch_count: Dim = 1, batch_stride: Dim = 0
) -> Fields:
    """Allocate the scratch, and return the fields of `StrassenGemmParams` other than `gemm`."""
    fixed_bytes = compute_scratch_bytes(0, guard.block_depth)
    tile_bytes = compute_scratch_bytes(LIMITS["tile_rows"], guard.block_depth) - fixed_bytes
    tile_count = max(thresholds.strassen_block_bytes // tile_bytes, 1)
    block_row_count = min(tile_count * LIMITS["tile_rows"], LIMITS["block_rows"])
    scratch_bytes = compute_scratch_bytes(block_row_count, guard.block_depth)
    return guard._asdict() | {
        "block_row_count": block_row_count,
        "uses_inner_product": USES_INNER_PRODUCT,
        "batch_count": batch_count,
        "batch_stride": batch_stride,
        "scratch": context.allocate_scratch(context.thread_count * scratch_bytes),
        "scratch_bytes": scratch_bytes,
    }
