"""Equilibrates and packs weights for Winograd's inner product, and rejects those for which it would lose accuracy.

The kernel, kernels/gemm/inner_product.pyx, adds inputs to weights, so they must have similar magnitudes.
"""

import math
from typing import NamedTuple

import numpy as np

from nnrt.devices.cpu.matmul.packing import pack_rows, pad_columns
from nnrt.executor.memory import allocate_constant, round_up
from nnrt.graph import Dim, dims
from nnrt.kernels import LANES
from nnrt.kernels.gemm.inner_product import LIMITS
from nnrt.kernels.gemm.weight_packing import scale_panels, sum_column_magnitudes, sum_row_magnitudes, summarize_pairs
from nnrt.passes import settings
from nnrt.target.cpu_target import CPU_TARGET

HAS_SPARE_ADDERS = CPU_TARGET.has_separate_fadd_units and CPU_TARGET.instruction_set == "avx512"
"""Whether FADD units are separate from the FMA units, and the tile fits in the registers. Otherwise it is slower."""

_MIN_SCALE = 2.0**-100  # Dead channels have such weights, whose errors are far too small to matter.
_DEAD_COLUMN_RATIO = 2.0**-40  # Relative to the median column. Weight decay leaves such channels, which count as dead.
_SMALL_WEIGHT_RATIO = 1 / 32  # Relative to the mean magnitude. 2% of normally distributed weights are that small.
_NEGLIGIBLE_WEIGHT_RATIO = (
    2.0**-8
)  # Relative to the mean magnitude. A product with such a weight can be smaller than its error.
_MAX_DIRECT_FRACTION = 0.7  # With more direct columns, the gain does not cover the cost of packing the rows.
_MAX_CORRECTION = 1024  # Typically 20. The product of two paired outliers would dominate the sum.


class InnerProductWeights(NamedTuple):
    """The weights are `depth_scales[:, None] * balanced * column_scales`, and the scales are powers of two."""

    panels: np.ndarray
    depth_scales: np.ndarray
    column_scales: np.ndarray
    corrections: np.ndarray
    """For each K block and column, the negated sum of the products of paired weights.

    NaN marks a panel that uses the direct product, because a few weights dominate one of its columns.
    """
    depth: int
    third_depth: int
    max_negligible_count: int
    """The maximum number of negligible weights in one K block of a column. A row needs more significant values."""


def is_inner_product_profitable(row_count: Dim, depth: int, column_count: int) -> bool:
    """The measured gain is 10% at K = N = 96, 12% at K = 48 and N = 288 or the reverse, and 28% at K = N = 384."""
    is_allowed = HAS_SPARE_ADDERS and not settings.skipped & {"gemm_inner_product", "all"}
    is_large = min(depth, column_count) >= 48 and depth * column_count >= 96 * 96
    has_single_vector_panel = 0 < column_count - LIMITS["width"] <= LANES  # After one full panel, it cancels the gain.
    return is_allowed and is_large and not has_single_vector_panel and not dims.is_provably_true(row_count < 8)


def get_inner_product_scratch(row_count: Dim) -> tuple[Dim, Dim]:
    """Return the number of rows that each thread packs at once, and their size in bytes."""
    packed_row_count = dims.minimum(row_count, LIMITS["rows"])
    return packed_row_count, packed_row_count * LIMITS["row_bytes"]


def pack_inner_product_weights(weights: np.ndarray) -> InnerProductWeights | None:
    """Pack a (K, N) matrix, or return None if Winograd's inner product would lose accuracy.

    Its error is proportional to the norms of the whole row and column. That matches the direct product only if every
    input contributes to every output, which excludes sparse, banded and triangular matrices.
    """
    depth, column_count, width = math.prod(weights.shape[:-1]), weights.shape[-1], LIMITS["width"]
    block_count = -(-depth // (3 * LIMITS["third_depth"]))
    third_depth = -(-depth // (3 * block_count))
    block_count, padded_count = -(-depth // (3 * third_depth)), round_up(column_count, LANES)
    # The source row of each packed row: a block interleaves its thirds. All later steps work in this order, in place.
    rows = np.arange(block_count * 3 * third_depth).reshape(-1, 3, third_depth).swapaxes(1, 2).reshape(block_count, -1)
    blocks = allocate_constant((block_count, 3 * third_depth * padded_count), np.dtype(np.float32))
    for block, block_rows in zip(blocks, rows, strict=True):
        pack_rows(weights, np.ascontiguousarray(block_rows), width, block)
    with np.errstate(all="ignore"):
        row_scales, column_scales = _compute_scales(blocks, depth, column_count)
        if not (np.isfinite(row_scales).all() and np.isfinite(column_scales).all()):
            return None
        # With all-positive inputs the products within pairs would accumulate; these signs make them cancel.
        row_scales[:, ::3][:, np.bitwise_count(np.arange(third_depth)) % 2 == 1] *= -1
        scale_panels(blocks, width, _invert_scales(row_scales), pad_columns(_invert_scales(column_scales)))
        is_live_row, is_live_column = np.abs(row_scales) > _MIN_SCALE, _find_live_columns(column_scales)
        counts, products = np.empty((2, block_count, padded_count), np.float32), np.empty((block_count, padded_count))
        row_weights = is_live_row.astype(np.float32)
        summarize_pairs(blocks, width, row_weights, _SMALL_WEIGHT_RATIO, _NEGLIGIBLE_WEIGHT_RATIO, counts, products)
        corrections = -products[:, :column_count].astype(np.float32)
    small_counts, negligible_counts = counts[..., :column_count]
    is_ill_scaled = _find_ill_scaled_columns(small_counts.sum(0, np.float64), int(is_live_row.sum()), is_live_column)
    is_ill_scaled |= (np.abs(corrections) > _MAX_CORRECTION).any(0)
    is_direct = np.logical_or.reduceat(is_ill_scaled, np.arange(0, column_count, width)).repeat(width)[:column_count]
    if np.count_nonzero(is_direct) / column_count > _MAX_DIRECT_FRACTION:
        return None
    corrections[:, is_direct] = np.nan
    depth_scales = np.zeros(rows.size + LANES, np.float32)
    depth_scales[rows] = row_scales
    depth_scales[depth:] = 0
    return InnerProductWeights(
        blocks.reshape(-1),
        depth_scales[: depth + LANES],
        pad_columns(column_scales),
        pad_columns(corrections),
        depth,
        third_depth,
        int(negligible_counts[:, is_live_column & ~is_direct].max(initial=0)),
    )


def _compute_scales(blocks: np.ndarray, depth: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return powers of two for the packed rows of each block and for the columns, whose products match the weights."""
    width, padded_count = LIMITS["width"], round_up(column_count, LANES)

    def compute_column_scales(row_factors: np.ndarray) -> np.ndarray:
        sums = np.zeros(padded_count, np.float32)
        sum_column_magnitudes(blocks, width, row_factors, sums)
        return _round_to_power_of_two(sums[:column_count])

    row_sums = np.zeros((len(blocks), blocks.shape[1] // padded_count), np.float32)
    initial_column_scales = compute_column_scales(np.full_like(row_sums, 1 / depth))
    sum_row_magnitudes(blocks, width, pad_columns(_invert_scales(initial_column_scales) / column_count), row_sums)
    row_scales = _round_to_power_of_two(row_sums)
    return row_scales, compute_column_scales(_invert_scales(row_scales) / depth)


def _round_to_power_of_two(magnitudes: np.ndarray) -> np.ndarray:
    """Round each magnitude to the nearest power of two. Zero stays zero."""
    return np.exp2(np.round(np.log2(np.maximum(magnitudes, _MIN_SCALE)))) * (magnitudes != 0)


def _invert_scales(scales: np.ndarray) -> np.ndarray:
    return 1 / np.where(scales == 0, 1, scales)


def _find_live_columns(column_scales: np.ndarray) -> np.ndarray:
    return column_scales > max(_MIN_SCALE, _DEAD_COLUMN_RATIO * float(np.sort(column_scales)[len(column_scales) // 2]))


def _find_ill_scaled_columns(small_counts: np.ndarray, live_row_count: int, is_live_column: np.ndarray) -> np.ndarray:
    """`small_counts` has each column's number of live rows whose equilibrated weight is below _SMALL_WEIGHT_RATIO."""
    small_fraction = small_counts / max(live_row_count, 1)
    live_fractions = small_fraction[is_live_column]
    if not (live_row_count and live_fractions.size) or 2 * (live_fractions > 1 / 10).sum() > live_fractions.size:
        return np.ones_like(is_live_column)
    return is_live_column & (small_fraction > 1 / 4)
