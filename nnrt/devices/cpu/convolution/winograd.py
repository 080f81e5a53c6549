"""Winograd convolution: its variants, cost model, block sizes and transformed weights.

The variant F(m, r) computes m outputs of an r-tap window with m + r - 1 products, by evaluating both as polynomials at
that many points. A 3x3 window is transformed along both axes, and any other only horizontally. A long window is split
into chunks of m taps, which share the transformed input.
"""

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnrt.devices.cpu.convolution.geometry import WindowAxis, WindowGeometry, count_vectors
from nnrt.devices.cpu.matmul.winograd_inner_product import is_inner_product_profitable
from nnrt.executor.memory import allocate_constant
from nnrt.executor.plan_threads import get_plan_threads
from nnrt.graph import Dim, dims
from nnrt.kernels import LANES
from nnrt.kernels.conv.dispatch import MAX_BLOCK_POSITIONS
from nnrt.kernels.gemm.weight_packing import transform_panels
from nnrt.passes import settings
from nnrt.target.thresholds import thresholds

# The interpolation points: each entry p stands for p and -p, and 0 and infinity are implied. A search minimized the
# rounding error, which is 1.3, 2.9, 6.8 and 18 times that of one product. The errors of two axes multiply.
_POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0), 10: (0.5, 0.875, 1.125, 2.25)}
_VARIANTS_1D = ((6, 4), (8, 4), (10, 4), (10, 5), (10, 6), (10, 8), (10, 9))  # (points, outputs)
_MAX_PAIRS, _MAX_POINTS = 4, 10
_MAX_RELATIVE_ERROR = 1e-4  # The error from an input outside of an output's window, relative to a typical output.
# By point count: the measured RMS error that an input position of energy 1 causes outside of its windows, at the
# worst position of a tile and K = 64. kernels/conv/winograd_guard.pyx defines the energy.
_ERRORS_1D, _ERRORS_2D = {6: 4e-7, 8: 1e-6, 10: 3.5e-6}, {4: 3e-7, 6: 1.45e-6}
_PEAK_TO_RMS = 4.5  # Measured over the errors of about 100,000 outputs.
_MIN_GUARD_MARGIN = 6  # The minimum ratio of the guard's limit to a uniform input's ratio. Less triggers it often.
_MAX_DILATION = 22  # Interleaved tiles along both axes must fit one block.
# Transformed weights are larger. These are the growth in bytes that is free, the limit for symbolic lengths, and the
# cycles that each further vector must save: at 16, a speech model used 20 MiB more to gain 3%.
_FREE_GROWTH, _MAX_SYMBOLIC_GROWTH, _GROWTH_COST = 1 << 18, 1 << 20, 24
INNER_PRODUCT_COST_RATIO = 0.82  # The time of Winograd's inner product relative to an ordinary GEMM.
_WEIGHT_TRANSFORM_COST = 10  # In cycles per point and vector, for each block that transforms the weights.
_BLOCK_TILES = 64
_TRANSFORM_COST = 10  # In cycles per point and vector, for the input or the output transform.


class WinogradVariant(NamedTuple):
    """F(m, r) along one axis. With one point there is no transform, and each tap is a chunk."""

    points: int
    outputs: int
    chunks: int

    @property
    def extent(self) -> int:
        """The input positions that one tile reads."""
        return self.points + (self.chunks - 1) * self.outputs

    def count_tiles(self, axis: WindowAxis, positions: Dim) -> Dim:
        return dims.ceil_divide(positions, self.outputs * axis.dilation) * axis.dilation

    def count_input_tiles(self, axis: WindowAxis, tiles: Dim) -> Dim:
        return tiles + (self.chunks - 1) * axis.dilation

    def locate_taps(self, tap_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each tap's index within its chunk, and the index of that chunk."""
        taps = np.arange(tap_count)
        chunk_indices = np.minimum(taps // self.outputs, self.chunks - 1)
        return taps - chunk_indices * self.outputs, chunk_indices

    def build_weight_transform(self) -> np.ndarray:
        """Return the weight transform of one chunk, of shape (points, taps per chunk)."""
        if self.points == 1:
            return np.ones((1, 1))
        length = self.points - self.outputs + 1
        points = [0.0, *(sign * point for point in _POINTS[self.points] for sign in (1, -1))]
        rows = [p ** np.arange(length) / np.prod([p - q for q in points if q != p]) for p in points]
        return np.array([*rows, np.arange(length) == length - 1])


WinogradVariants = tuple[WinogradVariant, WinogradVariant]


def _enumerate_variants(geometry: WindowGeometry) -> Iterator[WinogradVariants]:
    rows, columns = geometry.rows, geometry.columns
    if (
        rows.stride > 1
        or columns.stride > 1
        or columns.taps < 2
        or max(rows.dilation, columns.dilation) > _MAX_DILATION
    ):
        return
    if rows.taps == columns.taps == 3:
        yield from ((WinogradVariant(points, points - 2, 1),) * 2 for points in (4, 6))
        return
    for points, outputs in _VARIANTS_1D:
        chunks = 1 + max(-((points - outputs + 1 - columns.taps) // outputs), 0)
        if chunks == 1 or 2 * outputs <= points + 1:
            yield WinogradVariant(1, 1, rows.taps), WinogradVariant(points, outputs, chunks)


def compute_max_energy_ratio(variants: WinogradVariants, channels: int) -> float:
    """Return the ratio of a tile's energy to a window's at which the peak error reaches _MAX_RELATIVE_ERROR."""
    vertical, horizontal = variants
    error = (_ERRORS_2D if vertical.points > 1 else _ERRORS_1D)[horizontal.points]
    depth = vertical.chunks * horizontal.chunks * channels
    variance = error**2 * (depth + 24) / (64 + 24)  # The transforms round as much as 24 more products would.
    return (_MAX_RELATIVE_ERROR / _PEAK_TO_RMS) ** 2 / variance


def estimate_gemm_cost(rows: int, depth: int, filters: int) -> float:
    """Return the cycles of a GEMM on the microkernel, including the loads of its weights from an outer cache."""
    weights = depth * count_vectors(filters)
    return weights * (max(rows, 3) * (1.15 if filters <= LANES else 1) + (4 if weights * LANES > 1 << 16 else 1.5))


@dims.memoize_in_plan
def _estimate_tile_count(geometry: WindowGeometry, variants: WinogradVariants) -> int:
    axes = zip(variants, (geometry.rows, geometry.columns), geometry.estimate_output_shape(), strict=True)
    return dims.get_bounds(dims.product(variant.count_tiles(axis, count) for variant, axis, count in axes))[0]


def _compute_growth(geometry: WindowGeometry, variants: WinogradVariants, channels: int, filters: int) -> int:
    """Return the bytes that transforming the weights adds."""
    vertical, horizontal = variants
    count = vertical.points * horizontal.points * vertical.chunks * horizontal.chunks
    return 4 * (count - geometry.taps) * channels * filters


def choose_weight_transform(
    geometry: WindowGeometry, variants: WinogradVariants, channels: int, filters: int
) -> tuple[float, bool]:
    """Return the cost of the transformed weights for one image, and whether each block computes them at run time."""
    growth = _compute_growth(geometry, variants, channels, filters)
    block_count = -(-_estimate_tile_count(geometry, variants) // _BLOCK_TILES)
    if variants[0].points > 1 and growth >= block_count * thresholds.min_run_time_transform_bytes:
        points = variants[0].points * variants[1].points
        return _WEIGHT_TRANSFORM_COST * block_count * points * channels * count_vectors(filters), True
    free_growth = _FREE_GROWTH * (2 if variants[0].points > 1 else 1)  # Square tiles save about twice as much.
    return _GROWTH_COST * max(growth - free_growth, 0) / (4 * LANES), False


@dims.memoize_in_plan
def choose_variants(
    geometry: WindowGeometry, channels: int, filters: int, groups: int
) -> tuple[float, WinogradVariants] | None:
    """Return the minimum cost per output position and its variants, or None. `channels` counts those of one group."""
    height, width = geometry.estimate_output_shape()
    candidates = []
    for vertical, horizontal in _enumerate_variants(geometry):
        uniform_ratio = vertical.extent * horizontal.extent / geometry.taps
        if compute_max_energy_ratio((vertical, horizontal), channels) < _MIN_GUARD_MARGIN * uniform_ratio:
            continue
        points, chunks = vertical.points * horizontal.points, vertical.chunks * horizontal.chunks
        tiles = _estimate_tile_count(geometry, (vertical, horizontal))
        growth = _compute_growth(geometry, (vertical, horizontal), channels, filters)
        if growth > _MAX_SYMBOLIC_GROWTH and geometry.is_sequence and not dims.is_static(geometry.columns.output_size):
            continue
        vector_count = count_vectors(channels) * (1.25 if chunks > 1 else 1) + count_vectors(filters // groups)
        gemm_cost = estimate_gemm_cost(tiles, chunks * channels, filters // groups)
        cost = groups * points * (gemm_cost + _TRANSFORM_COST * tiles * vector_count)
        cost += choose_weight_transform(geometry, (vertical, horizontal), channels, filters)[0]
        candidates.append((cost / (height * width), (vertical, horizontal)))
    return min(candidates, default=None)


def _compute_coefficients(roots: np.ndarray) -> np.ndarray:
    """Return the coefficients of the monic polynomial with `roots`, constant term first."""
    return np.atleast_1d(np.poly(roots))[::-1]


@functools.cache
def _pack_variant(variant: WinogradVariant) -> bytes:
    powers, vanishing = np.zeros((_MAX_PAIRS, _MAX_POINTS), np.float32), np.zeros(_MAX_PAIRS, np.float32)
    others, points = np.zeros((_MAX_PAIRS, _MAX_PAIRS), np.float32), np.array(_POINTS.get(variant.points, ()))
    vanishing[: len(points)] = _compute_coefficients(points**2)[:-1]
    for index, point in enumerate(points):
        powers[index] = point ** np.arange(_MAX_POINTS)
        others[index, : len(points)] = _compute_coefficients(np.delete(points, index) ** 2)
    weight_factors, transform = np.zeros((_MAX_POINTS, 3), np.float32), variant.build_weight_transform()[:, :3]
    weight_factors[: variant.points, : transform.shape[1]] = transform
    return struct.pack("iii", *variant) + b"".join(x.tobytes() for x in (powers, vanishing, others, weight_factors))


def build_variant_table(variants: WinogradVariants) -> np.ndarray:
    """Return the two `WinogradVariant` structs of kernels/conv/winograd_transforms.pxd."""
    return np.frombuffer(b"".join(map(_pack_variant, variants)), np.uint8)


def pack_transformed_weights(
    weights: np.ndarray, variants: WinogradVariants, groups: int, panel_width: int
) -> np.ndarray:
    """Transform `weights` of shape (rows, columns, channels, filters) to (panels, points, chunks * channels, width).

    The result is flat, and each group's last panel is padded to whole vectors.
    """
    (vertical, horizontal), (row_count, column_count, channels, filters) = variants, weights.shape
    matrix, source_taps = _build_transform(variants, row_count, column_count)
    rows = (source_taps[:, None] * channels + np.arange(channels)).reshape(-1)
    depth, group_size = len(matrix) * vertical.chunks * horizontal.chunks * channels, filters // groups
    packed = allocate_constant((depth * groups * count_vectors(group_size) * LANES,), np.dtype(np.float32))
    by_tap, threads = weights.reshape(-1, channels, filters), get_plan_threads()
    for source, target in zip(np.split(by_tap, groups, 2), packed.reshape(groups, -1), strict=True):
        transform_panels(source, rows, matrix, panel_width, target, threads.address)
    return packed


@functools.cache
def _build_transform(variants: WinogradVariants, row_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (points, taps per chunk) transform, and the window's tap or -1 for each such tap and each chunk."""
    vertical, horizontal = variants
    row_matrix, column_matrix = vertical.build_weight_transform(), horizontal.build_weight_transform()
    row_taps, row_chunks = vertical.locate_taps(row_count)
    column_taps, column_chunks = horizontal.locate_taps(column_count)
    source_taps = np.full((row_matrix.shape[1], column_matrix.shape[1], vertical.chunks, horizontal.chunks), -1)
    taps = np.arange(row_count * column_count).reshape(row_count, column_count)
    source_taps[row_taps[:, None], column_taps, row_chunks[:, None], column_chunks] = taps
    return np.kron(row_matrix, column_matrix), source_taps.reshape(-1)


def should_use_inner_product(geometry: WindowGeometry, variants: WinogradVariants, channels: int, filters: int) -> bool:
    """Return whether the GEMMs use Winograd's inner product. It does not support the zero padding of chunks."""
    tiles, is_single_chunk = _estimate_tile_count(geometry, variants), variants[1].chunks == 1
    is_allowed = "conv_inner_product" not in settings.skipped and tiles >= 24 and is_single_chunk
    return is_allowed and is_inner_product_profitable(tiles, variants[0].chunks * channels, filters)


@dims.memoize_in_plan
def choose_block_tiles(
    geometry: WindowGeometry, variants: WinogradVariants, channels: int, filters: int, thread_count: int
) -> tuple[Dim, Dim]:
    """Return a block's height and width in tiles: small enough for the cache, large enough to amortize weight loads."""
    vertical, horizontal = variants
    rows, columns = geometry.rows, geometry.columns
    target_size: Dim = _BLOCK_TILES if filters <= LANES or channels * filters > 1024 else _BLOCK_TILES // 2
    target_size = dims.minimum(target_size, MAX_BLOCK_POSITIONS // rows.dilation)
    height, width = (
        vertical.count_tiles(rows, dims.maximum(rows.output_size, 1)),
        horizontal.count_tiles(columns, dims.maximum(columns.output_size, 1)),
    )
    if thread_count > 1:
        target_size = dims.clamp(dims.ceil_divide(geometry.images * height * width, thread_count), 8, target_size)
    # Tiles that only later chunks read are transformed again by the next block.
    has_row_chunks = vertical.chunks > 1
    tile_columns = _split_evenly(width, target_size, columns.dilation)
    tile_rows = dims.minimum(8 * target_size, 256) // tile_columns if has_row_chunks else target_size // tile_columns
    return _split_evenly(height, tile_rows, rows.dilation), tile_columns


def _split_evenly(total: Dim, target_size: Dim, unit: int) -> Dim:
    """Return a multiple of `unit`, at most `target_size` if possible, that splits `total` into nearly equal parts."""
    units = total // unit
    return dims.ceil_divide(units, dims.ceil_divide(units, dims.maximum(target_size // unit, 1))) * unit
