"""Selects a float32 convolution algorithm by a cost model, and plans its packed weights, blocks and scratch.

The selection does not depend on the thread count, so neither does the output.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.convolution import winograd, winograd_guard
from nnrt.devices.cpu.convolution.geometry import WindowAxis, WindowGeometry, count_vectors, get_geometry
from nnrt.devices.cpu.convolution.masks import unpack_mask
from nnrt.devices.cpu.convolution.window_params import (
    CYCLES_PER_NANOSECOND,
    KERNEL_NAMES,
    WindowParams,
    build_inner_product_tables,
    choose_block_shape,
    choose_tall_block_shape,
    get_image_view,
)
from nnrt.devices.cpu.matmul import sparse_input
from nnrt.devices.cpu.matmul.packing import choose_panel_width, pack_cached, pack_weights
from nnrt.devices.cpu.matmul.winograd_inner_product import (
    InnerProductWeights,
    get_inner_product_scratch,
    is_inner_product_profitable,
    pack_inner_product_weights,
)
from nnrt.executor.memory import is_mapped, round_up
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.attributes import ConvAttributes
from nnrt.kernels import LANES
from nnrt.kernels.conv.dispatch import MAX_UNBLOCKED_TERMS, PARALLEL_THRESHOLD_NANOSECONDS, Algorithm
from nnrt.passes import settings
from nnrt.passes.rewriting import match_producer
from nnrt.target.thresholds import thresholds

_MAX_GATHERED_FLOATS = 1 << 16  # The target size of a block's gathered input.
_MAX_SHORT_LAYER_TASKS = 4


class AlgorithmChoice(NamedTuple):
    cost: float
    """In cycles per output position; see CYCLES_PER_NANOSECOND."""
    algorithm: Algorithm
    variants: winograd.WinogradVariants | None = None


def _get_segment_length(geometry: WindowGeometry, channels: int) -> int:
    """Return the number of contiguous values in a window of a dense input."""
    return channels * (geometry.columns.taps if geometry.columns.dilation == 1 else 1)


def _choose_small_n_kr(channels: int, filters: int) -> int:
    """Return the K unroll factor of kernels/gemm/small_n.pyx."""
    return 4 if 4 * max(filters, 2) <= LANES and channels % 4 == 0 else 2


def choose_algorithm(
    geometry: WindowGeometry,
    channels: int,
    filters: int,
    groups: int = 1,
    *,
    has_constant_weights: bool = True,
    mask: np.ndarray | None = None,
    may_skip_zeros: bool = False,
) -> AlgorithmChoice:
    """Return the algorithm of minimum cost, among those whose kernel names are not in NNRT_SKIP.

    A `mask` of structural zeros excludes INNER_PRODUCT, and excludes WINOGRAD if its guard would have no tap to use.
    DOT and SMALL_N do not sum in blocks, so long sums exclude them.
    """
    if channels == filters == groups > 1:
        return AlgorithmChoice((geometry.taps + 4) * count_vectors(channels), Algorithm.DEPTHWISE)
    height, width = geometry.estimate_output_shape()
    positions, depth, store_cost = height * width, geometry.taps * channels // groups, 3 * count_vectors(filters)
    gemm_cost = groups * winograd.estimate_gemm_cost(positions, depth, filters // groups) / positions
    default, choices = AlgorithmChoice(gemm_cost + store_cost, Algorithm.GEMM), []
    if not has_constant_weights or "all" in settings.skipped or (groups > 1 and mask is not None):
        return default
    best_winograd = "conv_winograd" not in settings.skipped and winograd.choose_variants(
        geometry, channels // groups, filters, groups
    )
    if best_winograd and (mask is None or winograd_guard.has_common_tap(mask)):
        choices.append(AlgorithmChoice(best_winograd[0] * 1.1, Algorithm.WINOGRAD, best_winograd[1]))
    if groups > 1:
        return min([default, *choices])
    segment_length = _get_segment_length(geometry, channels)
    segment_count, kr = depth // segment_length, _choose_small_n_kr(channels, filters)
    dot_terms, small_n_terms = segment_count * count_vectors(segment_length), segment_count * -(-segment_length // kr)
    if filters < LANES and dot_terms <= MAX_UNBLOCKED_TERMS:
        load_cost = dot_terms * (2.8 if channels % LANES else 1.6)  # Unaligned loads cost double.
        dot_cost = max(8 / positions, 1) * filters * (load_cost + (6 if filters == 1 else 10))
        choices.append(AlgorithmChoice(dot_cost, Algorithm.DOT))
    supports_small_n = 2 * filters <= 3 * LANES and (channels % 2 == 0 or geometry.columns.dilation == 1)
    if supports_small_n and small_n_terms <= MAX_UNBLOCKED_TERMS:
        small_n_cost = winograd.estimate_gemm_cost(positions, small_n_terms, kr * filters) / positions
        choices.append(AlgorithmChoice(small_n_cost + store_cost + 2 * count_vectors(filters), Algorithm.SMALL_N))
    if may_skip_zeros:
        choices.append(AlgorithmChoice(sparse_input.COST_RATIO * gemm_cost + store_cost, Algorithm.SPARSE_INPUT))
    if mask is None and is_inner_product_profitable(geometry.positions, depth, filters):
        choices.append(
            AlgorithmChoice(winograd.INNER_PRODUCT_COST_RATIO * gemm_cost + store_cost, Algorithm.INNER_PRODUCT)
        )
    return min([default, *(choice for choice in choices if KERNEL_NAMES[choice.algorithm] not in settings.skipped)])


class Convolution(Struct, frozen=True):
    """A "conv" or "masked_conv" that has a kernel, or a "fused_conv"."""

    x: Operand
    filters: Operand
    geometry: WindowGeometry
    channels: int
    filter_count: int
    groups: int
    mask_bits: bytes | None
    has_input_slope: bool

    @staticmethod
    def from_operation(operation: Operation) -> Convolution:
        (x, filters, *_), geometry = operation.inputs, get_geometry(operation)
        channels, filter_count = x.shape[-1], filters.shape[-1]
        assert geometry and isinstance(channels, int) and isinstance(filter_count, int)
        groups, mask_bits = operation.get_attributes(ConvAttributes)["groups"], operation.attributes.get("mask")
        return Convolution(
            x, filters, geometry, channels, filter_count, groups, mask_bits, "input_slope" in operation.attributes
        )

    @property
    def weights(self) -> np.ndarray:
        assert self.filters.value is not None
        return self.filters.value

    def choose_algorithm(self) -> AlgorithmChoice:
        has_constant_weights = self.filters.value is not None
        mask = unpack_mask(self.mask_bits, self.weights.shape) if self.mask_bits else None
        return choose_algorithm(
            self.geometry,
            self.channels,
            self.filter_count,
            self.groups,
            has_constant_weights=has_constant_weights,
            mask=mask,
            may_skip_zeros=not self.has_input_slope
            and sparse_input.is_sparse_input_profitable("conv_sparse_input", self.x, self.channels, self.filter_count),
        )


def plan_convolution(context: LoweringContext) -> WindowParams:
    conv = Convolution.from_operation(context.operation)
    cost, algorithm, variants = conv.choose_algorithm()
    # A short layer runs in parallel only if inter-thread latency is low, so it gets smaller blocks only in that case.
    is_short = dims.is_provably_true(
        conv.geometry.positions < int(PARALLEL_THRESHOLD_NANOSECONDS * CYCLES_PER_NANOSECOND / cost)
    )
    thread_count = 1 if is_short else context.thread_count
    inner_product_weights = (
        pack_cached(context, _pack_inner_product_weights, conv.weights)
        if algorithm == Algorithm.INNER_PRODUCT
        else None
    )
    if algorithm == Algorithm.INNER_PRODUCT and not inner_product_weights:
        algorithm = Algorithm.GEMM
    if algorithm == Algorithm.SPARSE_INPUT:
        packed = pack_cached(context, pack_group_panels, conv.weights, 1, choose_panel_width(conv.filter_count))
        algorithm = algorithm if pack_cached(context, sparse_input.is_finite, packed) else Algorithm.GEMM
    if algorithm == Algorithm.DEPTHWISE:
        block = choose_tall_block_shape(
            conv.geometry, max(thresholds.convolution_block_size // conv.filter_count, 64), thread_count
        )
        fields: dict[str, Any] = {"block": block, "weights": _pack_filters(context, conv.filters, 1, LANES)}
    else:
        fields = (
            _build_winograd_fields(context, conv, variants, thread_count)
            if variants
            else _build_direct_fields(context, conv, algorithm, inner_product_weights, thread_count)
        )
    if conv.mask_bits and not variants:
        fields |= _build_fallback_fields(context, conv, algorithm)
    if is_short and context.thread_count > 1:
        row_multiple = variants[0].outputs * conv.geometry.rows.dilation if variants else 1
        task_count = min(context.thread_count, _MAX_SHORT_LAYER_TASKS)
        fields["parallel_rows"] = (
            dims.maximum(dims.ceil_divide(conv.geometry.rows.output_size, task_count * row_multiple), 1) * row_multiple
        )
    work, concat = 2 * conv.geometry.positions * conv.filters.size, match_producer(conv.x, "virtual_concat")
    if concat or variants:
        parts = [get_image_view(context, part, conv.geometry) for part in (concat.inputs if concat else [conv.x])]
        return WindowParams(algorithm, conv.geometry, parts[0], cost=cost, work=work, parts=parts, **fields)
    gathers_channels = algorithm in (Algorithm.GEMM, Algorithm.SMALL_N) and conv.channels <= 3
    x = get_image_view(context, conv.x, conv.geometry, unit_stride=not gathers_channels)
    # These algorithms need identical K segments whether a block is read in place or from a gathered copy.
    needs_dense_segments = algorithm in (Algorithm.DOT, Algorithm.INNER_PRODUCT) or (
        algorithm == Algorithm.SMALL_N and conv.channels % 2
    )
    if (
        needs_dense_segments
        and x.strides[2] != conv.channels
        and not (conv.channels > 1 and dims.is_provably_true(x.strides[3] > 1))
    ):
        x = context.get_dense_view(conv.x).try_reshape(x.shape) or x
    if algorithm == Algorithm.DEPTHWISE and conv.geometry.rows.taps > 1:  # A zero row with the input's strides.
        fields["scratch_bytes"] = 4 * (x.shape[2] * dims.maximum(x.strides[2], 0) + LANES)
    return WindowParams(algorithm, conv.geometry, x, cost=cost, work=work, **fields)


def _build_fallback_fields(context: LoweringContext, conv: Convolution, algorithm: Algorithm) -> dict[str, Any]:
    """Return the fields of the NaN and outlier fallback. GEMM and DEPTHWISE share their packed weights with it."""
    if algorithm in (Algorithm.SMALL_N, Algorithm.DOT):
        weights, width = pack_cached(context, _transpose_weights, conv.weights), 1
    elif algorithm == Algorithm.DEPTHWISE:
        weights, width = pack_cached(context, pack_group_panels, conv.weights, 1, LANES), LANES
    else:
        width = choose_panel_width(conv.filter_count // conv.groups)
        weights = pack_cached(context, pack_group_panels, conv.weights, conv.groups, width)
    mask = np.frombuffer(conv.mask_bits, np.uint8) if conv.mask_bits else None
    return {"mask": mask, "direct_weights": weights, "direct_panel_width": width}


def _build_mapped_fallback_fields(context: LoweringContext, conv: Convolution) -> dict[str, Any]:
    """Return the fields with which Winograd's fallback packs large weights from the model's file, or else {}."""
    *_, outermost = context.block.walk_ancestors()
    weights = conv.weights.reshape(conv.geometry.rows.taps, -1, conv.channels, conv.filter_count)
    in_memory_order = weights.transpose(np.argsort(np.negative(weights.strides)).tolist())
    is_large = weights.nbytes >= thresholds.min_mapped_fallback_bytes and conv.filter_count > 1
    if not (is_large and outermost.constants and is_mapped(weights) and in_memory_order.flags.c_contiguous):
        return {}
    outermost.constants.keep_mapped(in_memory_order)
    return {
        "direct_weights": in_memory_order,
        "direct_strides": [stride // weights.itemsize for stride in weights.strides],
        "direct_panel_width": choose_panel_width(conv.filter_count),
    }


def _transpose_weights(weights: np.ndarray) -> np.ndarray:
    """Return `weights` as (filters, K), which equals panels of width 1."""
    return np.ascontiguousarray(weights.reshape(-1, weights.shape[-1]).T)


def _pack_inner_product_weights(weights: np.ndarray) -> InnerProductWeights | None:
    return pack_inner_product_weights(weights)


def _pack_winograd_weights(
    weights: np.ndarray, rows: int, variants: winograd.WinogradVariants, groups: int, allows_inner_product: bool
) -> tuple[Any, list[np.ndarray]]:
    """Return (packed transformed weights, []), or (None, tables) if Winograd's inner product applies."""
    weights, filter_count = weights.reshape(rows, -1, *weights.shape[-2:]), weights.shape[-1]
    if allows_inner_product:
        width = count_vectors(filter_count) * LANES
        matrices = winograd.pack_transformed_weights(weights, variants, 1, width)
        matrices = matrices.reshape(variants[0].points * variants[1].points, -1, width)[..., :filter_count]
        if tables := build_inner_product_tables([pack_inner_product_weights(matrix) for matrix in matrices]):
            return None, tables
    return winograd.pack_transformed_weights(weights, variants, groups, choose_panel_width(filter_count // groups)), []


def _compute_offset_table_bytes(conv: Convolution) -> int:
    """Return the size of the int64 offsets at the start of the scratch, one per K segment."""
    return 4 * LANES * count_vectors(2 * conv.geometry.taps)


def _build_winograd_fields(
    context: LoweringContext, conv: Convolution, variants: winograd.WinogradVariants, thread_count: int
) -> dict[str, Any]:
    (vertical, horizontal), rows, columns = variants, conv.geometry.rows, conv.geometry.columns
    channels, group_size = conv.channels // conv.groups, conv.filter_count // conv.groups
    is_plain, width = conv.groups == 1 and not conv.mask_bits, choose_panel_width(group_size)
    allows_inner_product = is_plain and winograd.should_use_inner_product(conv.geometry, variants, channels, group_size)
    _, transforms_at_run_time = winograd.choose_weight_transform(conv.geometry, variants, channels, conv.filter_count)
    weights, tables = (
        (pack_cached(context, pack_group_panels, conv.weights, conv.groups, width), [])
        if transforms_at_run_time
        else pack_cached(
            context, _pack_winograd_weights, conv.weights, rows.taps, variants, conv.groups, allows_inner_product
        )
    )
    filter_unit, thread_count = (0, thread_count) if tables else _choose_filter_unit(conv, weights.nbytes, thread_count)
    tile_rows, tile_columns = winograd.choose_block_tiles(conv.geometry, variants, channels, group_size, thread_count)
    width = count_vectors(group_size) * LANES if tables else width
    inputs = (
        vertical.count_input_tiles(rows, tile_rows)
        * horizontal.count_input_tiles(columns, tile_columns)
        * count_vectors(channels)
        * LANES
    )
    floats = vertical.points * horizontal.points * (inputs + tile_rows * tile_columns * width + 2 * LANES)
    floats += transforms_at_run_time * vertical.points * horizontal.points * (channels * width + LANES)
    inner_product_bytes = (
        get_inner_product_scratch(tile_rows * tile_columns)[1]
        + 8 * tile_rows * tile_columns * vertical.chunks * horizontal.chunks
        if tables
        else 0
    )
    block = (tile_rows * vertical.outputs, tile_columns * horizontal.outputs)
    guard_bytes = winograd_guard.compute_guard_scratch_bytes(conv.geometry, variants, block)
    statistics = pack_cached(
        context, winograd_guard.compute_weight_statistics, conv.weights, rows.taps, conv.groups, conv.mask_bits
    )
    bias = context.operation.inputs[2].value if context.operation.kind == "fused_conv" else np.zeros(conv.filter_count)
    guard = winograd_guard.build_guard_table(statistics, np.asarray(bias), conv.geometry, variants)
    mapped_fields = _build_mapped_fallback_fields(context, conv) if is_plain and not transforms_at_run_time else {}
    fallback_fields = mapped_fields or _build_fallback_fields(context, conv, Algorithm.WINOGRAD)
    floats += conv.geometry.taps * conv.channels * mapped_fields.get("direct_panel_width", 0)
    return {
        "block": block,
        "scratch_bytes": dims.maximum(
            _compute_offset_table_bytes(conv) + 4 * floats + inner_product_bytes, guard_bytes
        ),
        "groups": conv.groups,
        "filter_unit": filter_unit,
        "weights": weights,
        "transforms_weights": transforms_at_run_time,
        "panel_width": width,
        **fallback_fields,
        "tables": [winograd.build_variant_table(variants), *tables, *[None] * (2 - len(tables)), guard],
        "input_slope": float(context.operation.attributes.get("input_slope", 1.0)),
    }


def _choose_filter_unit(conv: Convolution, weight_bytes: Dim, thread_count: int) -> tuple[int, int]:
    """Return the unit in which threads share the filters or 0, and the number of threads that share the positions.

    Each block reads all of its weights, so a layer with large weights keeps its blocks large. The kernel must be GEMM,
    SPARSE_INPUT, or WINOGRAD without the inner product.
    """
    unit = 4 * choose_panel_width(conv.filter_count)
    is_large = dims.is_provably_true(weight_bytes * thread_count >= thresholds.min_shared_filter_bytes)
    if thread_count == 1 or conv.groups > 1 or conv.mask_bits or not is_large or conv.filter_count < 2 * unit:
        return 0, thread_count
    return unit, -(-thread_count // (conv.filter_count // unit))


def _build_direct_fields(
    context: LoweringContext,
    conv: Convolution,
    algorithm: Algorithm,
    inner_product_weights: InnerProductWeights | None,
    thread_count: int,
) -> dict[str, Any]:
    geometry, channels = conv.geometry, conv.channels
    filter_unit = 0
    if algorithm in (Algorithm.GEMM, Algorithm.SPARSE_INPUT):
        filter_unit, thread_count = _choose_filter_unit(conv, conv.filters.nbytes, thread_count)
    # Blocks whose inputs overlap gather some rows twice, so they are made larger.
    min_positions = (
        160 if inner_product_weights else 96 if geometry.rows.effective_kernel_size <= geometry.rows.stride else 256
    )
    if not getattr(context.operation.attributes.get("epilogue"), "expression", None):
        # The result is not read again, so it need not stay in L1. Each panel's set-up is shared by more rows.
        min_positions = max(min_positions, 2 * thresholds.convolution_block_size // channels)
    max_positions = max(_MAX_GATHERED_FLOATS // (channels * min(geometry.rows.stride, 4) * geometry.columns.stride), 24)
    if algorithm == Algorithm.SPARSE_INPUT:  # Each block reads all the weights, from beyond L2 in a wide layer.
        min_positions, max_positions = (
            sparse_input.BLOCK_ROW_COUNT,
            max(4 * max_positions, sparse_input.BLOCK_ROW_COUNT),
        )
    block = choose_block_shape(
        geometry,
        min(max(thresholds.convolution_block_size // max(conv.filter_count, channels), min_positions), max_positions),
        thread_count,
    )
    if any(axis.stride > 64 * axis.taps for axis in (geometry.rows, geometry.columns)):
        block = (1, 1)  # A larger block would mostly gather the gaps between windows.
    gathered_floats = (
        _compute_gathered_length(geometry.rows, block[0])
        * _compute_gathered_length(geometry.columns, block[1])
        * channels
    )
    fields: dict[str, Any] = {
        "block": block,
        "groups": conv.groups,
        "filter_unit": filter_unit,
        "scratch_bytes": _compute_offset_table_bytes(conv) + 4 * gathered_floats,
    }
    if algorithm == Algorithm.SPARSE_INPUT:
        fields["scratch_bytes"] += sparse_input.SCRATCH_BYTES + 4 * LANES
    segment_length = _get_segment_length(geometry, channels)
    if inner_product_weights:
        positions = block[0] * block[1]
        fields["scratch_bytes"] += (
            get_inner_product_scratch(positions)[1]
            + 8 * positions * (inner_product_weights.depth // segment_length)
            + 4 * LANES
        )
        return fields | {
            "panel_width": segment_length,
            "tables": [None, *build_inner_product_tables([inner_product_weights])],
        }
    if algorithm == Algorithm.DOT:
        return fields | {
            "panel_width": segment_length,
            "weights": pack_cached(context, _transpose_weights, conv.weights),
        }
    if algorithm == Algorithm.SMALL_N:
        segments, kr = (
            conv.weights.reshape(-1, segment_length, conv.filter_count),
            _choose_small_n_kr(channels, conv.filter_count),
        )
        padded = np.zeros(
            (len(segments), round_up(segment_length, 2), round_up(conv.filter_count, LANES // kr)), np.float32
        )
        padded[:, :segment_length, : conv.filter_count] = segments
        if segment_length % 2:  # The last input is broadcast to both lanes. A zero weight would turn inf into NaN.
            padded[:, -2:] = padded[:, -2:-1] / 2
        interleaved = np.ascontiguousarray(padded.reshape(-1, kr, padded.shape[-1]).swapaxes(1, 2))
        return fields | {"panel_width": kr, "weights": interleaved}
    width = choose_panel_width(conv.filter_count // conv.groups)
    return fields | {"panel_width": width, "weights": _pack_filters(context, conv.filters, conv.groups, width)}


def _compute_gathered_length(axis: WindowAxis, count: Dim) -> Dim:
    span = (count - 1) * axis.stride + 1
    return (axis.taps - 1) * dims.minimum(axis.dilation, span) + span


def _emit_weight_packing(context: LoweringContext, matrices: View, width: int) -> View:
    """Emit copies that pack `matrices`, of shape (groups, K, N), in the layout of `pack_weights` for each group."""
    groups, depth, columns = matrices.shape
    assert isinstance(columns, int)
    full_columns, tail_columns = columns - columns % width, columns % width
    packed = context.allocate_temporary(np.float32, (groups, depth * count_vectors(columns) * LANES))
    if tail_columns % LANES:
        context.emit_copy(context.add_constant(np.zeros((), np.float32)).broadcast(packed.shape), packed)
    for start, panels, size in ((0, full_columns // width, width), (full_columns, 1, tail_columns)):
        if panels and size:
            source, pitch = matrices.slice_window((0, 0, start), matrices.shape), count_vectors(size) * LANES
            (group_stride, row_stride, column_stride), shape = source.strides, (groups, panels, depth, size)
            target = View(
                packed.buffer, 4 * start * depth, packed.dtype, shape, (packed.strides[0], depth * pitch, pitch, 1)
            )
            context.emit_copy(
                View(
                    source.buffer,
                    source.offset,
                    source.dtype,
                    shape,
                    (group_stride, size * column_stride, row_stride, column_stride),
                ),
                target,
            )
    return packed


def pack_group_panels(weights: np.ndarray, groups: int, width: int) -> np.ndarray:
    return pack_weights(weights, width, groups)


def _pack_filters(context: LoweringContext, filters: Operand, groups: int, width: int) -> np.ndarray | View:
    if filters.value is not None:
        return pack_cached(context, pack_group_panels, filters.value, groups, width)
    shape = (dims.product(filters.shape[:-1]), groups, filters.shape[-1] // groups)
    return _emit_weight_packing(context, context.get_reshaped_view(filters, shape).transpose((1, 0, 2)), width)
