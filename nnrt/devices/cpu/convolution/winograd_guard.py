"""Builds the table and scratch size for kernels/conv/winograd_guard.pyx, which confines an outlier to its windows."""

import math
import struct
from typing import NamedTuple

import numpy as np

from nnrt.devices.cpu.convolution.geometry import WindowGeometry
from nnrt.devices.cpu.convolution.masks import unpack_mask
from nnrt.devices.cpu.convolution.winograd import WinogradVariants, compute_max_energy_ratio
from nnrt.devices.cpu.matmul.packing import pad_columns
from nnrt.executor.plan_threads import get_plan_threads
from nnrt.graph import Dim
from nnrt.kernels.conv.winograd_guard import OVERRUN_FLOATS
from nnrt.kernels.gemm.weight_packing import sum_squares

_MIN_CHANNEL_SCALE = 1e-15  # So that an input that overflows the transform has infinite energy, even with zero weights.
_MIN_FILTER_ENERGY = 1e-12  # Relative to the mean. Weight decay leaves dead filters below this.


class TapRectangle(NamedTuple):
    """A rectangle of taps that every filter uses, so that each output depends on the inputs under it."""

    row: int
    rows: int
    column: int
    columns: int


class WeightStatistics(NamedTuple):
    channel_scales: np.ndarray
    """For each group, the RMS of each input channel's weights."""
    is_live: np.ndarray
    """For each filter, whether its weights are not negligible."""
    core: TapRectangle | None


def _find_true_ranges(flags: np.ndarray) -> list[list[int]]:
    """Return [start, end] for each maximal range of True values in `flags`."""
    ranges: list[list[int]] = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    return ranges


def _find_largest_rectangle(is_common: np.ndarray) -> TapRectangle | None:
    """Return the largest all-True rectangle of the (rows, columns) array `is_common`."""
    if is_common.all():
        return TapRectangle(0, is_common.shape[0], 0, is_common.shape[1])
    heights = np.zeros((len(is_common) + 1, is_common.shape[1]), int)  # Consecutive True values from each tap down.
    for row in reversed(range(len(is_common))):
        heights[row] = (heights[row + 1] + 1) * is_common[row]
    candidates = (
        TapRectangle(row, height, left, right - left)
        for row, row_heights in enumerate(heights)
        for height in sorted(set(row_heights.tolist()) - {0})
        for left, right in _find_true_ranges(row_heights >= height)
    )
    return max(candidates, key=lambda core: core.rows * core.columns, default=None)


def has_common_tap(mask: np.ndarray) -> bool:
    """Return whether some tap of a (*window, channels, filters) mask has no structural zero, ignoring empty filters."""
    by_tap = mask.reshape(-1, *mask.shape[-2:])
    return bool(by_tap.all(1)[:, by_tap.any((0, 1))].all(1).any())


def compute_weight_statistics(
    weights: np.ndarray, row_taps: int, groups: int, mask_bits: bytes | None
) -> WeightStatistics:
    by_tap = weights.reshape(row_taps, -1, *weights.shape[-2:])
    with np.errstate(all="ignore"):
        group_weights = np.split(weights.reshape(-1, *weights.shape[-2:]), groups, 2)
        channel_sums, tap_sums = zip(*(sum_squares(x, get_plan_threads().address) for x in group_weights), strict=True)
        channel_energies = np.array(channel_sums) / group_weights[0][:, 0].size
        tap_energies = np.concatenate(tap_sums, 1).reshape(*by_tap.shape[:2], -1)
        filter_energies = tap_energies.sum((0, 1))
        is_live = filter_energies > _MIN_FILTER_ENERGY * filter_energies.mean()
    is_used = tap_energies > 0
    if mask_bits:
        is_used &= unpack_mask(mask_bits, by_tap.shape).all(2)
    channel_scales = np.maximum(np.sqrt(channel_energies), np.float32(_MIN_CHANNEL_SCALE))
    return WeightStatistics(channel_scales, is_live, _find_largest_rectangle(is_used[..., is_live].all(2)))


def build_guard_table(
    statistics: WeightStatistics, bias: np.ndarray, geometry: WindowGeometry, variants: WinogradVariants
) -> np.ndarray:
    """Return a `WinogradGuard` struct for each group. A typical output's square is window energy plus squared bias."""
    max_ratio = compute_max_energy_ratio(variants, statistics.channel_scales.shape[1])
    core, live_bias = statistics.core, np.abs(bias[statistics.is_live])
    window_factor = max_ratio * geometry.taps / (core.rows * core.columns) if core else 0
    # `np.median` would import `numpy.ma`, which takes 7 ms.
    median_bias = float(np.sort(live_bias)[(live_bias.size - 1) // 2]) if live_bias.size else 0
    typical_bias = 0 if math.isnan(median_bias) else min(median_bias, 1e15)
    header = struct.pack("2f4i", window_factor, max_ratio * typical_bias**2, *(core or TapRectangle(0, 1, 0, 1)))
    return np.frombuffer(b"".join(header + row.tobytes() for row in pad_columns(statistics.channel_scales)), np.uint8)


def compute_guard_scratch_bytes(geometry: WindowGeometry, variants: WinogradVariants, block: tuple[Dim, Dim]) -> Dim:
    """Return the bytes for a block's energies. A tile's direct convolution needs less than the transformed inputs."""
    height, width = (
        size + (variant.extent - variant.outputs) * axis.dilation
        for size, variant, axis in zip(block, variants, (geometry.rows, geometry.columns), strict=True)
    )
    return 4 * (2 * (height + 1) * width + 4 * OVERRUN_FLOATS)
