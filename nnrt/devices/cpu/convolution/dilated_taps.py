"""Splits a convolution whose dilation is comparable to its input's size, so that no tap multiplies padding."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.devices.cpu.convolution.algorithm_selection import Convolution, choose_algorithm
from nnrt.devices.cpu.convolution.fused_conv import has_kernel
from nnrt.devices.cpu.convolution.geometry import WindowAxis, WindowGeometry, count_vectors, get_window_axes
from nnrt.graph import Operation, dims
from nnrt.passes.rewriting import UseCounts, rule

_MAX_TAPS = 9
_PARTIAL_SUM_COST = 8  # The cycles to pad and add one vector of a tap's result.
_MAX_COST_RATIO = 0.8  # The margin covers the extra calls, and the loss of depth-first fusion.


class _TapRange(Struct, frozen=True):
    """The positions along one axis at which a tap reads the input rather than padding."""

    tap: int
    input_slice: slice
    output_pads: tuple[int, int]
    size: int


def _list_tap_ranges(axis: WindowAxis) -> list[_TapRange]:
    """Return the nonempty ranges of `axis`, which must be static and have stride 1."""
    input_size, output_size, padding = axis.input_size, axis.output_size, axis.padding_before
    assert isinstance(input_size, int) and isinstance(output_size, int) and isinstance(padding, int)
    ranges = []
    for tap in range(axis.taps):
        offset = tap * axis.dilation - padding
        start, end = max(-offset, 0), min(input_size - offset, output_size)
        if start < end:
            ranges.append(_TapRange(tap, slice(start + offset, end + offset), (start, output_size - end), end - start))
    return ranges


def _count_positions(ranges: tuple[_TapRange, ...]) -> int:
    return math.prod(tap_range.size for tap_range in ranges)


def _is_split_profitable(conv: Convolution, taps: list[tuple[_TapRange, ...]]) -> bool:
    position_count = math.prod(conv.geometry.estimate_output_shape())
    split_cost = float(len(taps) * position_count * count_vectors(conv.filter_count) * _PARTIAL_SUM_COST)
    for ranges in taps:
        geometry = WindowGeometry(1, *(WindowAxis(tap_range.size, tap_range.size) for tap_range in ranges))
        split_cost += _count_positions(ranges) * choose_algorithm(geometry, conv.channels, conv.filter_count).cost
    return split_cost < _MAX_COST_RATIO * position_count * conv.choose_algorithm().cost


@rule("split_dilated_taps", kinds=("conv",))
def split_dilated_taps(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a dilated convolution that mostly reads padding into a sum of pointwise convolutions of input slices."""
    (x, filters), axes = operation.inputs, get_window_axes(operation)
    if len(axes) != 2 or all(axis.dilation == 1 for axis in axes) or filters.value is None or not has_kernel(operation):
        return None
    conv = Convolution.from_operation(operation)
    if conv.groups > 1 or conv.geometry.taps > _MAX_TAPS or conv.geometry.is_sequence:
        return None
    if any(
        axis.stride > 1 or not dims.is_static((axis.input_size, axis.output_size, axis.padding_before)) for axis in axes
    ):
        return None
    taps = sorted(itertools.product(*map(_list_tap_ranges, axes)), key=_count_positions)
    if not taps or not np.isfinite(filters.value).all() or not _is_split_profitable(conv, taps):
        return None
    # The largest tap is last. It usually needs no padding, so the sum and the activation fuse into its epilogue.
    terms = (
        ops.pad(
            ops.conv(
                ops.asarray(x)[:, rows.input_slice, columns.input_slice],
                filters.value[None, None, rows.tap, columns.tap],
            ),
            [(0, 0), rows.output_pads, columns.output_pads, (0, 0)],
        )
        for rows, columns in taps
    )
    return functools.reduce(ops.add, terms)
