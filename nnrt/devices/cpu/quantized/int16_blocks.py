"""Plans the quantized products that accumulate blocks of K in int16. See kernels/quantized/int16_blocks.pyx."""

import math
from copy import replace

import numpy as np

from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.quantized.input_layout import BYTE_LANES, QConvInput
from nnrt.devices.cpu.quantized.weight_packing import QGemmOperands, WeightColumns
from nnrt.executor.memory import round_up
from nnrt.graph import Dim, Operation, dims
from nnrt.kernels import LANES
from nnrt.kernels.quantized.int16_blocks import (
    BLOCK_DEPTH,
    MAX_BLOCK_ROWS,
    SPARE_SCRATCH_BYTES,
    prepare_constant_panels,
)
from nnrt.kernels.quantized.microkernel import HEADER_ROW_COUNT, MAX_PANEL_WIDTH, USES_INT16_DOT
from nnrt.passes import settings
from nnrt.passes.rewriting import get_uniform_value
from nnrt.target.thresholds import thresholds

_MAX_PIXEL_CHANNELS = 4
_MAX_UNCENTERED_ZERO_POINT = 16  # It adds little to a block's norm, and uncentered inputs are faster to pack.


def are_int16_blocks_enabled() -> bool:
    return USES_INT16_DOT and not settings.skipped & {"qgemm_int16_blocks", "all"}


def is_centered(operands: QGemmOperands) -> bool:
    return get_uniform_value(operands.x_zero_point) is None or operands.bias_zero_point > _MAX_UNCENTERED_ZERO_POINT


def _is_large_enough(operands: QGemmOperands, depth: int, column_count: int) -> bool:
    # The output of a ReLU is not centered. Its norms are larger where it has few channels, as in the first layers.
    min_depth = thresholds.min_int16_block_depth_size * (1 if is_centered(operands) else 4)
    min_column_count = thresholds.min_int16_block_panels * MAX_PANEL_WIDTH
    return are_int16_blocks_enabled() and depth >= min_depth and column_count >= min_column_count


def can_use_int16_blocks(operation: Operation) -> bool:
    """Return whether a product with constant weights amortizes packing its input, whose norms are likely to be small.

    Pixels span their whole range, as does a row that was quantized with its own scale.
    """
    operands, conv_input = QGemmOperands.from_operation(operation), QConvInput.from_operation(operation)
    (*window, channels, column_count), rows = conv_input.weights.shape, conv_input.window.positions
    has_row_scales = operands.x_scale is not None and operands.x_scale.size == rows != 1
    # Large weights have one format for any row count, so that plans share them.
    is_small = isinstance(rows, int) and rows < thresholds.min_int16_block_rows
    is_small = is_small and conv_input.weights.size < thresholds.min_shared_int16_block_size
    return (
        _is_large_enough(operands, math.prod(window) * channels, column_count)
        and conv_input.groups == 1
        and channels > _MAX_PIXEL_CHANNELS
        and not has_row_scales
        and not is_small
    )


def _describe_packing(context: LoweringContext, operands: QGemmOperands, rows: Dim, row_bytes: int) -> Fields:
    scratch_bytes = 2 * dims.minimum(rows, MAX_BLOCK_ROWS) * row_bytes + SPARE_SCRATCH_BYTES
    return {
        "zero_point": operands.bias_zero_point,
        "scratch": context.allocate_scratch(context.thread_count * scratch_bytes),
        "scratch_bytes": scratch_bytes,
    }


def plan_int16_blocks(
    context: LoweringContext, conv_input: QConvInput, columns: WeightColumns, segment_count: int
) -> Fields:
    """Return the fields `packed`, `max_extra_count` and `int16_blocks` of `QGemmArgs`, for constant weights."""
    operands, k_groups = QGemmOperands.from_operation(context.operation), columns.split_k_groups(segment_count)
    k_group_count, column_count = len(k_groups), len(columns.biases)
    if padding := -k_group_count % (BLOCK_DEPTH // 4):
        k_groups = np.pad(k_groups, ((0, padding), (0, 0), (0, 0)))
    # Only a last panel that lacks a vector uses the general microkernel, which complements its K groups.
    panel_count, row_bytes = round_up(column_count, LANES) // MAX_PANEL_WIDTH, round_up(4 * k_group_count, BYTE_LANES)
    safe_counts = np.where(np.arange(column_count) < panel_count * MAX_PANEL_WIDTH, len(k_groups), 0)
    packed = columns.pack_panels(context, k_groups, 1, MAX_PANEL_WIDTH, safe_counts)
    squared_norms = np.empty(row_bytes // 2, np.float32)
    column_sums = np.empty(panel_count * MAX_PANEL_WIDTH, np.int32) if is_centered(operands) else None
    prepare_constant_panels(
        packed.ctypes.data,
        panel_count,
        4 * MAX_PANEL_WIDTH * (HEADER_ROW_COUNT + len(k_groups)),
        k_group_count,
        squared_norms.ctypes.data,
        0 if column_sums is None else column_sums.ctypes.data,
    )
    statistics = {"squared_norms": squared_norms, "column_sums": column_sums, "batch_stride": 0}
    params = {**statistics, **_describe_packing(context, operands, conv_input.window.positions, row_bytes)}
    return {"packed": packed, "max_extra_count": padding, "int16_blocks": params}


def plan_dynamic_int16_blocks(context: LoweringContext, batch_size: Dim) -> Fields | None:
    """Return the `Int16BlockParams` for weights that are packed on every call, or None if that would not be faster."""
    operands = QGemmOperands.from_operation(context.operation)
    rows, (depth, column_count) = operands.x.shape[-2], operands.weights.shape[-2:]
    if not (isinstance(rows, int) and isinstance(depth, int) and isinstance(column_count, int)):
        return None
    if rows < 4 * thresholds.min_int16_block_rows or not _is_large_enough(operands, depth, column_count):
        return None
    row_bytes = round_up(depth, BYTE_LANES)
    batch_stride = row_bytes // 2 + round_up(column_count, LANES)
    squared_norms = context.allocate_temporary(np.float32, (batch_size, batch_stride))
    column_sums = replace(squared_norms, offset=2 * row_bytes) if is_centered(operands) else None
    statistics = {"squared_norms": squared_norms, "column_sums": column_sums, "batch_stride": batch_stride}
    return {**statistics, **_describe_packing(context, operands, rows, row_bytes)}
