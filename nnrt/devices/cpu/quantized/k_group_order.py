"""Chooses the K groups of each packed weight panel and their order, without changing any sum.

A K group is four consecutive values of K. `panel_starts` holds the first column of each panel.
"""

from typing import NamedTuple

import numpy as np

from nnrt.devices.cpu.quantized.requantization import fits_dtype
from nnrt.devices.cpu.quantized.weight_packing import WeightColumns, to_columns
from nnrt.graph import Dim
from nnrt.kernels.gemm.weight_packing import find_max_pair_sums
from nnrt.kernels.quantized.microkernel import USES_INT16_DOT
from nnrt.passes import settings

# The bound on the sum of same-signed weights that accumulate into one int16, since each input can be 255.
_MAX_WEIGHT_SUM = 128
_MIN_PAIR_SAFE_COUNT = 16  # With fewer, the small-K microkernels are faster.
_PAIR_SAFE, _SAFE, _SATURATING = np.arange(3, dtype=np.int8)


class KGroups(NamedTuple):
    """Weights by K group. A panel visits a K group again for the part of its centered weights that exceeds int8."""

    weights: np.ndarray
    """The regular K groups, followed by as many extra K groups as any panel needs."""
    extra_indices: list[np.ndarray]
    """For each panel, the indices of the regular K groups that its extra K groups repeat."""


def center_k_groups(
    columns: WeightColumns, segment_count: int, panel_starts: list[int], max_extra_groups: float
) -> KGroups | None:
    """Subtract the weight zero points at pack time, so that the kernel needs no row-sum correction.

    Return None if a panel needs more than `max_extra_groups` extra K groups on average. With a per-tensor zero
    point, few centered weights exceed int8.
    """
    if not columns.corrections.any() or not fits_dtype(columns.corrections, columns.weights.dtype):
        return None
    k_groups = columns._replace(weights=columns.centered).split_k_groups(segment_count)
    clipped = np.clip(k_groups, np.int16(-128), np.int16(127))
    is_clipped = to_columns((k_groups != clipped).view(np.int8)).view(np.int32) != 0
    exceeds_int8 = np.logical_or.reduceat(is_clipped, panel_starts).T
    if exceeds_int8.sum(0).mean() > max_extra_groups:
        return None
    extra_indices = [np.flatnonzero(panel) for panel in exceeds_int8.T]
    residuals = np.zeros((max(map(len, extra_indices)), *k_groups.shape[1:]), np.int8)
    for rows, first, end in zip(extra_indices, panel_starts, [*panel_starts[1:], None], strict=True):
        residuals[: len(rows), :, first:end] = k_groups[rows, :, first:end] - clipped[rows, :, first:end]
    return KGroups(np.concatenate([clipped, residuals], dtype=np.int8), extra_indices)


class SortedKGroups(NamedTuple):
    weights: np.ndarray
    safe_counts: np.ndarray | int = 0
    """For each column, the number of leading K groups that are safe."""
    orders: np.ndarray | None = None


def sort_k_groups(k_groups: KGroups, panel_starts: list[int], offsets: list[Dim], k_offsets: range) -> SortedKGroups:
    """Sort each panel's K groups for x86's saturating byte multiply-add: pair-safe first, then safe, then the
    others.

    A K group is safe if no input can saturate the sum of two adjacent products, in any column of the panel. It is
    pair-safe if that also holds when it is added to the next K group. The K groups read at `k_offsets` within each
    of the segments at `offsets`.
    """
    is_static = all(isinstance(offset, int) for offset in offsets)
    if not USES_INT16_DOT or not is_static or settings.skipped & {"sort_k_groups", "all"}:
        return SortedKGroups(k_groups.weights)
    input_offsets = np.add.outer(np.array(offsets, np.int64), np.array(k_offsets, np.int64)).reshape(-1)
    columns, panel_ends = to_columns(k_groups.weights), [*panel_starts[1:], None]
    classes = _classify_saturation(np.split(columns[:, : 4 * len(input_offsets)], panel_starts[1:]))
    if (classes == _SATURATING).all():
        return SortedKGroups(k_groups.weights)
    sorted_columns, orders = columns.copy(), np.zeros((len(panel_starts), 2 + len(k_groups.weights)), np.int64)
    permutations = np.argsort(classes, 1, kind="stable")
    pair_safe_counts = (classes == _PAIR_SAFE).sum(1)
    orders[:, 0] = pair_safe_counts * (pair_safe_counts >= max(len(input_offsets) // 2, _MIN_PAIR_SAFE_COUNT))
    orders[:, 1] = (classes < _SATURATING).sum(1)
    orders[:, 2:][:, : len(input_offsets)] = input_offsets[permutations]
    for rows, first, end in zip(permutations, panel_starts, panel_ends, strict=True):
        sorted_columns.view(np.int32)[first:end, : len(rows)] = columns.view(np.int32)[first:end].take(rows, 1)
    weights = sorted_columns.T.reshape(k_groups.weights.shape)
    for order, rows in zip(orders, k_groups.extra_indices, strict=False):
        order[2 + len(input_offsets) :][: len(rows)] = input_offsets[rows]
    return SortedKGroups(weights, orders[:, 1].repeat(np.diff([*panel_starts, weights.shape[2]])), orders)


def _classify_saturation(panels: list[np.ndarray]) -> np.ndarray:
    """Return the saturation class of each panel and K group. A pair-safe pair starts at an even index.

    Each of `panels` has the shape (columns, K).
    """
    group_count = panels[0].shape[1] // 4
    scratch = np.zeros((2, 2 * group_count + 2), np.int16)
    singles, doubles = np.zeros((2, len(panels), 2 * group_count), np.int16)
    for panel, single, double in zip(panels, singles, doubles, strict=True):
        find_max_pair_sums(np.ascontiguousarray(panel).view(np.int16), scratch, single, double)
    singles, doubles = (np.maximum(sums[:, ::2], sums[:, 1::2]) for sums in (singles, doubles))
    classes = np.where(singles > _MAX_WEIGHT_SUM, _SATURATING, _SAFE)
    evens, odds = np.s_[:, : group_count - 1 : 2], np.s_[:, 1::2]
    is_pair_safe = doubles[evens] <= _MAX_WEIGHT_SUM
    classes[evens][is_pair_safe] = classes[odds][is_pair_safe] = _PAIR_SAFE
    return classes
