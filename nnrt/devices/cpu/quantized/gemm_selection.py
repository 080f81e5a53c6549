"""Selects the kernel for a quantized matrix product or convolution, and builds its arguments."""

import math
from typing import Any

import numpy as np

from nnrt.backend.argument_packing import Fields, pack_struct
from nnrt.backend.buffers import View, collapse_axes
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.matmul.epilogue import plan_epilogue
from nnrt.devices.cpu.matmul.packing import choose_panel_width
from nnrt.devices.cpu.quantized.gemm_rewrites import FLOAT_GEMM_INPUT_COUNT
from nnrt.devices.cpu.quantized.input_layout import BYTE_LANES, QConvInput, emit_uint8_copy
from nnrt.devices.cpu.quantized.int16_blocks import can_use_int16_blocks, plan_dynamic_int16_blocks, plan_int16_blocks
from nnrt.devices.cpu.quantized.k_group_order import KGroups, SortedKGroups, center_k_groups, sort_k_groups
from nnrt.devices.cpu.quantized.operand_matching import (
    count_leading_axes,
    get_conv_attributes,
    is_depthwise,
    is_prepackable,
)
from nnrt.devices.cpu.quantized.requantization import (
    Requantization,
    get_int8_shift,
    get_requantization,
    get_uint8_shift,
)
from nnrt.devices.cpu.quantized.small_k_blocks import can_use_small_k_blocks, plan_small_k_blocks
from nnrt.devices.cpu.quantized.weight_packing import MAX_OUTLIERS, QGemmOperands, WeightColumns
from nnrt.devices.cpu.quantized.winograd import can_use_winograd, describe_winograd
from nnrt.executor.memory import round_up
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.kernels import LANES
from nnrt.kernels.quantized.gemv import PANEL_WIDTH as GEMV_PANEL_WIDTH
from nnrt.kernels.quantized.int16_blocks import MAX_BLOCK_ROWS
from nnrt.kernels.quantized.microkernel import HEADER_ROW_COUNT, MAX_PANEL_WIDTH, USES_INT16_DOT, OutputKind
from nnrt.kernels.quantized.small_k import MAX_SMALL_K_GROUPS
from nnrt.kernels.quantized.small_k_blocks import PACKED_TILE_ROWS
from nnrt.passes.rewriting import get_uniform_value
from nnrt.target.thresholds import thresholds

_NO_REQUANTIZATION = Requantization(np.dtype(np.int8), 0, -128, 127)
# Up to this K, stores dominate, and the widest panel's whole-vector stores take 7% less time at K = 16.
_MAX_STORE_BOUND_DEPTH = 32
# By the output width in half vectors. K interleaving saves 20% to 50% of the time at K = 144.
_MIN_INTERLEAVED_K_GROUPS = {1: 1, 2: 6, 3: 3}
_MAX_GEMV_ROWS = 3 if USES_INT16_DOT else 1  # More rows share the cost of complementing the weights.


def _describe_axis(size: Dim = 1, x_stride: Dim = 0, packed_stride: Dim = 0, out_stride: Dim = 0) -> Fields:
    return {"size": size, "x_stride": x_stride, "packed_stride": packed_stride, "out_stride": out_stride}


def _find_segments(conv_input: QConvInput, x: View) -> tuple[int, list[Dim]]:
    """Return the length and the offsets of the contiguous input segments that make up one GEMM row."""
    (height, width, depth, _), offsets = conv_input.weights.shape, conv_input.compute_tap_offsets(x)
    for taps in (width, height):
        if taps > 1 and offsets[1] != depth:
            break
        depth, offsets = depth * taps, offsets[::taps]
    return depth, offsets


def _describe_gemm(conv_input: QConvInput, x: View, columns: WeightColumns, width: int) -> dict[str, Any]:
    """Return the fields of `QGemmArgs` other than `packed`, for weights that are neither centered nor sorted."""
    (depth, offsets), column_count = _find_segments(conv_input, x), len(columns.biases) // conv_input.groups
    return {
        "x": x,
        "rows": conv_input.window.positions,
        "width": conv_input.window.columns.output_size,
        "height": conv_input.window.rows.output_size,
        "pixel_stride": x.strides[2] * conv_input.window.columns.stride,
        "image_row_stride": x.strides[1] * conv_input.window.rows.stride,
        "image_stride": x.strides[0],
        "depth": depth,
        "segment_count": len(offsets),
        "is_k_interleaved": False,
        "max_extra_count": 0,
        "extra_starts": None,
        "orders": None,
        "int16_blocks": None,
        "small_k_blocks": None,
        "columns": column_count,
        "panel_width": width,
        "needs_row_sums": columns.corrections.any(),
        "uniform_correction": columns.uniform_correction,
        "zero_points": None,
        "zero_point_shift": 0,
        "scales": None,
        "parameter_rows": 1,
        "inner": _describe_axis(),
        "outer": _describe_axis(),
        "output_kind": OutputKind.OUTPUT_QUANTIZED,
        "out": None,
        "out_stride": 0,
        "requantization": _NO_REQUANTIZATION.describe(),
        "epilogue_index": len(offsets),
        "segment_offsets": offsets,
    }


def make_qgemm_arguments(
    context: LoweringContext,
    conv_input: QConvInput,
    x: View,
    columns: WeightColumns,
    width: int,
    *,
    allow_row_sums: bool = True,
    is_k_interleaved: bool = False,
    small_k_blocks: Fields | None = None,
) -> dict[str, Any]:
    """Return the fields of `QGemmArgs` for constant weights. The caller sets those that describe the output.

    Weight zero points are handled by extra K groups or, with `allow_row_sums`, by a row-sum correction if that is
    cheaper.
    """
    fields = _describe_gemm(conv_input, x, columns, width)
    depth, offsets, column_count = fields["depth"], fields["segment_offsets"], fields["columns"]
    vectors, k_group_bytes = -(-column_count // LANES), 8 if is_k_interleaved else 4
    columns = columns.interleave_k() if is_k_interleaved else columns
    row_sum_cycles = 3 + 0.8 * vectors + 2 * len(offsets) * -(-depth // BYTE_LANES) if allow_row_sums else math.inf
    panel_starts = [
        group * column_count + first for group in range(conv_input.groups) for first in range(0, column_count, width)
    ]
    centered = center_k_groups(columns, len(offsets), panel_starts, 2 * row_sum_cycles / vectors)
    k_groups, k_offsets = centered or KGroups(columns.split_k_groups(len(offsets)), []), range(0, depth, k_group_bytes)
    # Centered inputs seldom exceed the bound of their blocks, so sorting for that case would only slow planning.
    is_sorted = not small_k_blocks or not small_k_blocks["center"]
    weights, safe_counts, orders = (
        sort_k_groups(k_groups, panel_starts, offsets, k_offsets) if is_sorted else SortedKGroups(k_groups.weights)
    )
    packed = columns.pack_panels(context, weights, conv_input.groups, width, safe_counts)
    extra_counts = list(map(len, k_groups.extra_indices))
    extra_positions = (divmod(int(k_group), len(k_offsets)) for panel in k_groups.extra_indices for k_group in panel)
    extra_offsets = [offsets[segment] + k_offsets[k_group] for segment, k_group in extra_positions]
    return fields | {
        "is_k_interleaved": is_k_interleaved,
        "max_extra_count": max(extra_counts) if extra_offsets else 0,
        "extra_starts": np.cumsum([len(offsets), *extra_counts]) if extra_offsets else None,
        "orders": orders,
        "small_k_blocks": small_k_blocks,
        "packed": packed,
        "inner": _describe_axis(conv_input.groups, conv_input.weights.shape[2], packed[0].nbytes, column_count),
        "epilogue_index": len(offsets) + len(extra_offsets),
        "segment_offsets": offsets + extra_offsets,
        **({"needs_row_sums": False, "uniform_correction": 0} if centered else {}),
    }


def _is_k_interleaving_profitable(conv_input: QConvInput, x: View, columns: WeightColumns) -> bool:
    """Return whether K interleaving fills an otherwise empty half vector, or halves the loads of a single vector."""
    half_vectors, remainder = divmod(2 * len(columns.biases), LANES)
    if (
        MAX_PANEL_WIDTH < 4 * LANES
        or conv_input.groups > 1
        or remainder
        or half_vectors > 3
        or _find_segments(conv_input, x)[0] % 8
    ):
        return False
    k_group_count = len(columns.weights) // 8
    return (
        _MIN_INTERLEAVED_K_GROUPS[half_vectors] <= k_group_count <= MAX_SMALL_K_GROUPS - MAX_OUTLIERS
        and columns.has_few_outliers()
    )


def prepare_input(context: LoweringContext, conv_input: QConvInput, zero_point: Operand) -> View:
    """Return a view of the input, or a copy if it is padded, has the wrong type or would be read out of bounds."""
    is_usable = not conv_input.is_padded and conv_input.operand.dtype == np.uint8
    if is_usable and _find_segments(conv_input, x := conv_input.get_view(context))[0] % 4 == 0:
        return x
    return conv_input.emit_padded_copy(context, zero_point)


def _describe_input_parameters(context: LoweringContext, operands: QGemmOperands) -> Fields:
    """Return the fields for the dynamic input zero points and scales."""
    parameters = [operands.x_zero_point if get_uniform_value(operands.x_zero_point) is None else None, operands.x_scale]
    axes = max(
        (count_leading_axes(operand, operands.x) or 0 for operand in parameters if operand is not None), default=0
    )
    rows = dims.product(context.operation.outputs[0].shape[axes:-1])
    zero_points, scales = (None if operand is None else context.get_dense_view(operand) for operand in parameters)
    return {
        "zero_points": zero_points,
        "zero_point_shift": get_uint8_shift(operands.x.dtype),
        "scales": scales,
        "parameter_rows": rows,
    }


def _find_requantization(operation: Operation) -> Requantization | None:
    return get_requantization(operation) if operation.kind == "quantized_gemm" else None


def _count_work(context: LoweringContext, depth: Dim) -> Dim:
    return 2 * context.operation.outputs[0].size * depth


def select_qgemm_small_n(context: LoweringContext) -> object:
    operands = QGemmOperands.from_operation(context.operation)
    if get_conv_attributes(context.operation) or not is_prepackable(operands.weights, operands.weight_zero_point, None):
        return DECLINED
    conv_input = QConvInput.from_operation(context.operation)
    depth, column_count = conv_input.weights.shape[-2:]
    # A dot product costs one instruction per vector of K, plus about 16 to reduce. A tile costs one per K group.
    if (
        column_count * (depth // BYTE_LANES + 16) > depth // 4
        or column_count > LANES
        or (columns := WeightColumns.from_operands(operands)).corrections.any()
    ):
        return DECLINED
    x = conv_input.get_view(context)
    context.emit_call(
        "qgemm_small_n",
        work=_count_work(context, depth),
        x=x,
        sign_flip=get_uint8_shift(x.dtype),
        rows=x.shape[2],
        row_stride=x.strides[2],
        depth=depth,
        weights=np.pad(columns.weights.T, ((0, 0), (0, -depth % BYTE_LANES))),
        columns=column_count,
        biases=columns.biases,
        scales=columns.scales,
        out=context.allocate_result(context.operation.outputs[0]),
        requantization=get_requantization(context.operation).describe(),
    )
    return None


def _is_prepacked_gemm(operation: Operation) -> bool:
    operands, conv = QGemmOperands.from_operation(operation), get_conv_attributes(operation)
    return is_prepackable(operands.weights, operands.weight_zero_point, conv) and not is_depthwise(
        operands.weights, conv
    )


def _can_use_qgemv(context: LoweringContext, conv_input: QConvInput) -> bool:
    row_count, weight_count = conv_input.window.positions, conv_input.weights.size
    if row_count == 1 and context.operation.kind == "quantized_gemm":
        return context.thread_count == 1 or weight_count <= thresholds.serial_weight_size
    return (
        row_count in range(1, _MAX_GEMV_ROWS + 1)
        and row_count == conv_input.window.columns.output_size
        and weight_count < thresholds.min_shared_int16_block_size
    )


def select_qgemv(context: LoweringContext) -> object:
    if not _is_prepacked_gemm(context.operation):
        return DECLINED
    operands, conv_input = QGemmOperands.from_operation(context.operation), QConvInput.from_operation(context.operation)
    if not _can_use_qgemv(context, conv_input) or (columns := WeightColumns.from_operands(operands)).corrections.any():
        return DECLINED
    is_padded = conv_input.is_padded
    x = conv_input.emit_padded_copy(context, operands.x_zero_point) if is_padded else conv_input.get_view(context)
    gemm = _describe_gemm(conv_input, x, columns, GEMV_PANEL_WIDTH)
    k_groups = columns.split_k_groups(gemm["segment_count"])
    gemm |= {
        # This kernel complements no K group, so all count as safe.
        "packed": columns.pack_panels(
            context, k_groups, conv_input.groups, GEMV_PANEL_WIDTH, safe_counts=len(k_groups)
        ),
        "inner": _describe_axis(conv_input.groups, conv_input.weights.shape[2]),
    }
    plane_bytes = round_up(4 * len(k_groups) + BYTE_LANES, BYTE_LANES)
    output_fields, options = _plan_output(context, x, columns)
    context.emit_call(
        "qgemv",
        sign_flip=get_uint8_shift(x.dtype),
        scratch=context.allocate_scratch(2 * gemm["rows"] * plane_bytes),
        plane_bytes=plane_bytes,
        gemm=gemm | output_fields,
        **options,
    )
    return None


def select_packed_qgemm(context: LoweringContext) -> object:
    if not _is_prepacked_gemm(context.operation):
        return DECLINED
    operands, conv_input = QGemmOperands.from_operation(context.operation), QConvInput.from_operation(context.operation)
    columns = WeightColumns.from_operands(operands)
    if not can_use_winograd(conv_input, columns):
        return _emit_qgemm(context, conv_input, prepare_input(context, conv_input, operands.x_zero_point), columns)
    x = conv_input.emit_padded_copy(context, operands.x_zero_point)
    conv = _describe_gemm(conv_input, x, columns, MAX_PANEL_WIDTH)
    k_groups = columns.split_k_groups(1)
    conv |= {
        "packed": columns.pack_panels(context, k_groups, 1, MAX_PANEL_WIDTH, len(k_groups)),
        "needs_row_sums": False,
    }
    output_fields, options = _plan_output(context, x, columns)
    context.emit_call("qconv_winograd", **describe_winograd(context, conv_input), conv=conv | output_fields, **options)
    return None


def _plan_output(context: LoweringContext, x: View, columns: WeightColumns) -> tuple[dict[str, Any], dict[str, Any]]:
    """Allocate the result. Return the fields of `QGemmArgs` that its epilogue reads, and the options of `emit_call`."""
    operation, (result,) = context.operation, context.operation.outputs
    requantization = _find_requantization(operation)
    fields = dict(_describe_input_parameters(context, QGemmOperands.from_operation(operation)))
    epilogue = (
        plan_epilogue(context, x, FLOAT_GEMM_INPUT_COUNT) if operation.kind == "quantized_gemm_to_float" else None
    )
    integer_kind = OutputKind.OUTPUT_QUANTIZED if requantization else OutputKind.OUTPUT_INT32
    fields |= {
        "output_kind": OutputKind.OUTPUT_FLOAT32 if epilogue else integer_kind,
        "out": epilogue.out if epilogue else context.allocate_result(result),
        "out_stride": len(columns.biases) * result.dtype.itemsize,
        "requantization": (requantization or _NO_REQUANTIZATION).describe(),
    }
    return fields, {
        "work": _count_work(context, len(columns.weights)),
        "in_place": epilogue.in_place if epilogue else (),
        "trailing": pack_struct("gemm.epilogue.Epilogue", epilogue.fields) if epilogue else (),
    }


def _emit_qgemm(context: LoweringContext, conv_input: QConvInput, x: View, columns: WeightColumns) -> object:
    output_fields, options = _plan_output(context, x, columns)
    operands, requantization = QGemmOperands.from_operation(context.operation), _find_requantization(context.operation)
    if requantization and can_use_small_k_blocks(operands, conv_input, columns):
        columns, output_fields["requantization"] = columns.select_requantization(requantization)
        tile_count = dims.minimum(conv_input.window.positions, MAX_BLOCK_ROWS) // PACKED_TILE_ROWS
        blocks = plan_small_k_blocks(context, operands, columns, tile_count)
        arguments = make_qgemm_arguments(
            context, conv_input, x, columns, MAX_PANEL_WIDTH, allow_row_sums=False, small_k_blocks=blocks
        )
    elif can_use_int16_blocks(context.operation):
        arguments = _describe_gemm(conv_input, x, columns, MAX_PANEL_WIDTH)
        arguments |= plan_int16_blocks(context, conv_input, columns, arguments["segment_count"])
    else:
        if requantization:
            columns, output_fields["requantization"] = columns.select_requantization(requantization)
        width = min(choose_panel_width(len(columns.biases) // conv_input.groups), MAX_PANEL_WIDTH)
        is_k_interleaved = bool(requantization) and _is_k_interleaving_profitable(conv_input, x, columns)
        if is_k_interleaved or (requantization and len(columns.weights) <= _MAX_STORE_BOUND_DEPTH):
            width = MAX_PANEL_WIDTH
        arguments = make_qgemm_arguments(
            context,
            conv_input,
            x,
            columns,
            width,
            allow_row_sums=not is_k_interleaved,
            is_k_interleaved=is_k_interleaved,
        )
    context.emit_call("qgemm", **arguments | output_fields, **options)
    return None


def _emit_dense_copy(context: LoweringContext, view: View) -> View:
    """Emit a contiguous copy, with three bytes of slack for the last K group to read."""
    copy = View.from_buffer(context.allocate_scratch(view.size + 3).buffer, view.dtype, view.shape)
    context.emit_copy(view, copy)
    return copy


def select_dynamic_qgemm(context: LoweringContext) -> None:
    """Emit a GEMM whose weights are not one constant matrix, and so are packed on every call."""
    operands = QGemmOperands.from_operation(context.operation)
    (result,) = context.operation.outputs
    requantization = _find_requantization(context.operation)
    *batch, rows, column_count = result.shape
    depth = operands.weights.shape[-2]
    x, weights = context.get_view(operands.x), context.get_view(operands.weights)
    if x.dtype != np.uint8:
        x = View.from_buffer(
            emit_uint8_copy(context, operands.x, (1, 1, 1, x.size), operands.x_zero_point).buffer,
            np.dtype(np.uint8),
            x.shape,
        )
    elif x.strides[-1] != 1 or depth % 4 != 0:
        x = _emit_dense_copy(context, x)
    if 1 not in weights.strides[-2:]:
        weights = context.get_dense_view(operands.weights)
    x, weights = (operand.broadcast((*batch, *operand.shape[-2:])) for operand in (x, weights))
    sizes, (x_strides, weight_strides) = collapse_axes(tuple(batch), [x.strides, weights.strides])
    if len(sizes) > 2:
        x, weights = _emit_dense_copy(context, x), _emit_dense_copy(context, weights)
        sizes, (x_strides, weight_strides) = collapse_axes(tuple(batch), [x.strides, weights.strides])
    *_, outer, inner = [(1, 0, 0), (1, 0, 0), *zip(sizes, x_strides, weight_strides, strict=True)]
    packed_rows = HEADER_ROW_COUNT + dims.ceil_divide(depth, 4)
    matrix_bytes = packed_rows * dims.ceil_divide(column_count, LANES) * BYTE_LANES
    zero_point = get_uniform_value(operands.weight_zero_point)
    correction = None if zero_point is None else get_int8_shift(weights.dtype) - zero_point
    int16_blocks = plan_dynamic_int16_blocks(context, outer[0] * inner[0])
    # A last block reads up to three more K groups, which it multiplies by zero.
    packed = context.allocate_scratch(outer[0] * inner[0] * matrix_bytes + 12 * MAX_PANEL_WIDTH * bool(int16_blocks))
    context.emit_call(
        "qgemm_pack_weights",
        work=0,
        weights=weights,
        sign_flip=get_int8_shift(weights.dtype),
        depth=depth,
        columns=column_count,
        depth_stride=weights.strides[-2],
        column_stride=weights.strides[-1],
        zero_point=context.get_dense_view(operands.weight_zero_point),
        x_zero_point=operands.bias_zero_point,
        scale=float(np.ravel(operands.scales)[0]),
        packed=packed,
        matrix_bytes=matrix_bytes,
        inner_size=inner[0],
        inner_stride=inner[2],
        outer_size=outer[0],
        outer_stride=outer[2],
        int16_blocks=int16_blocks,
    )
    context.emit_call(
        "qgemm",
        work=_count_work(context, depth),
        x=x,
        rows=rows,
        width=rows,
        height=1,
        pixel_stride=x.strides[-2],
        image_row_stride=0,
        image_stride=0,
        depth=depth,
        segment_count=1,
        is_k_interleaved=False,
        max_extra_count=0,
        extra_starts=None,
        orders=None,
        int16_blocks=int16_blocks,
        small_k_blocks=None,
        packed=packed,
        columns=column_count,
        panel_width=MAX_PANEL_WIDTH,
        needs_row_sums=correction != 0,
        uniform_correction=correction or 0,
        **_describe_input_parameters(context, operands),
        inner=_describe_axis(inner[0], inner[1], matrix_bytes, rows * column_count),
        outer=_describe_axis(outer[0], outer[1], inner[0] * matrix_bytes, inner[0] * rows * column_count),
        output_kind=OutputKind.OUTPUT_QUANTIZED if requantization else OutputKind.OUTPUT_INT32,
        out=context.allocate_result(result),
        out_stride=column_count * result.dtype.itemsize,
        requantization=(requantization or _NO_REQUANTIZATION).describe(),
        epilogue_index=1,
        segment_offsets=[0],
    )
