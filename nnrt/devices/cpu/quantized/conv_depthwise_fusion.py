"""Fuses a small-K quantized convolution with the 3x3 depthwise convolution that follows it, with identical results.

"quantized_conv_depthwise" takes the inputs of two "quantized_gemm" operations; the second's `x` is a placeholder.
Its kernel is in kernels/quantized/conv_depthwise.pyx.
"""

import math
from typing import Any

import numpy as np

from nnrt.backend.argument_packing import Fields
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.matmul.epilogue import match_sole_local_producer
from nnrt.devices.cpu.matmul.packing import choose_panel_width
from nnrt.devices.cpu.quantized.gemm_selection import make_qgemm_arguments, prepare_input
from nnrt.devices.cpu.quantized.input_layout import QConvInput
from nnrt.devices.cpu.quantized.int16_blocks import can_use_int16_blocks
from nnrt.devices.cpu.quantized.operand_matching import get_conv_attributes, is_depthwise
from nnrt.devices.cpu.quantized.requantization import Requantization, fits_dtype, get_constant_value, get_requantization
from nnrt.devices.cpu.quantized.small_k_blocks import (
    can_use_small_k_blocks,
    has_small_k_block_shape,
    plan_small_k_blocks,
)
from nnrt.devices.cpu.quantized.weight_packing import MAX_OUTLIERS, QGemmOperands, WeightColumns
from nnrt.graph import Dim, Operand, Operation, Shape, dims
from nnrt.graph.node_names import join_names
from nnrt.ir.attributes import ConvAttributes, Pads
from nnrt.ir.builder import emit, get_current_scope, make_constant, use_node_name
from nnrt.ir.registry import TensorType, define_operation
from nnrt.kernels import LANES
from nnrt.kernels.quantized.microkernel import MAX_PANEL_WIDTH, USES_INT16_DOT
from nnrt.kernels.quantized.small_k import MAX_SMALL_K_GROUPS
from nnrt.passes.rewriting import UseCounts, get_uniform_value, rule
from nnrt.target.cpu_target import CPU_TARGET

_DEPTHWISE_INPUT_INDEX = 6
_POINTWISE = ConvAttributes(groups=1, strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)))
# A narrower image gains only if a row plus one padding pixel fills its groups of four. A width of 5 loses 15%.
_MIN_UNALIGNED_WIDTH = 6 if USES_INT16_DOT else 14
_MAX_PACKED_ROWS = 58  # Input rows. A row block recomputes up to two of them.
_PIXEL_GROUP_BYTES = (8 if USES_INT16_DOT else 4) * MAX_PANEL_WIDTH
_RING_BYTES = CPU_TARGET.caches.fit_to_level(1, 20 << 10)


class ConvDepthwiseAttributes(ConvAttributes):
    """The inherited attributes are those of the first convolution."""

    depthwise_stride: int
    depthwise_pads: Pads
    shapes: tuple[Shape, Shape]
    """The output shape of each convolution."""
    requantizations: tuple[Requantization, Requantization]
    is_channel_blocked: bool


def _infer_conv_depthwise(
    *_: Operand,
    shapes: tuple[Shape, Shape],
    requantizations: tuple[Requantization, Requantization],
    is_channel_blocked: bool,
    **__: Any,
) -> TensorType:
    image_count, height, width, channels = shapes[1]
    shape = (image_count, channels // LANES, height * width, LANES) if is_channel_blocked else shapes[1]
    return requantizations[1].dtype, shape


define_operation("quantized_conv_depthwise", _infer_conv_depthwise, attributes=ConvDepthwiseAttributes)


def _is_fusible_depthwise(operation: Operation) -> bool:
    operands, conv = QGemmOperands.from_operation(operation), get_conv_attributes(operation)
    if not conv or not is_depthwise(operands.weights, conv) or operands.weights.shape != (3, 3, 1, conv["groups"]):
        return False
    if isinstance(width := operands.x.shape[2], int) and width < _MIN_UNALIGNED_WIDTH and width % 4 != 3:
        return False
    return conv["strides"] in ((1, 1), (2, 2)) and conv["dilations"] == (1, 1)


def _is_fusible_conv(operation: Operation) -> bool:
    operands = QGemmOperands.from_operation(operation)
    conv = get_conv_attributes(operation)
    requantization = get_requantization(operation)
    if not conv or conv["groups"] > 1 or not requantization.is_relu:
        return False
    *window, depth, filters = get_constant_value(operands.weights).shape
    k_group_count = math.prod(window) * -(-depth // 4)
    if filters < LANES or k_group_count + MAX_OUTLIERS > MAX_SMALL_K_GROUPS:
        return False
    # The fused kernel has int16 blocks only for small K, and they save more than the fusion.
    conv_input, needs_blocks = QConvInput.from_operation(operation), can_use_int16_blocks(operation)
    if needs_blocks and not has_small_k_block_shape(conv_input):
        return False
    if (columns := WeightColumns.from_operands(operands).convert_for_magic_bias(requantization)) is None:
        return False
    return can_use_small_k_blocks(operands, conv_input, columns) if needs_blocks else columns.has_few_outliers()


@rule("fuse_conv_depthwise", kinds=("quantized_gemm",))
def fuse_conv_depthwise(second: Operation, uses: UseCounts) -> Any:
    """Fuse a small-K quantized convolution with a ReLU and the next 3x3 depthwise one into one operation."""
    first = match_sole_local_producer(second.inputs[0], uses, "quantized_gemm")
    if (
        not first
        or not _is_fusible_depthwise(second)
        or get_uniform_value(second.inputs[2]) != 0
        or not _is_fusible_conv(first)
    ):
        return None
    if not USES_INT16_DOT:  # The taps are int8, with at most one residual.
        filters = WeightColumns.from_operands(QGemmOperands.from_operation(second))
        if not fits_dtype(filters.corrections, np.dtype(np.int8)):
            return None
    get_current_scope().build.name = join_names((first.name, second.name))
    depthwise = second.get_attributes(ConvAttributes)
    return emit(
        "quantized_conv_depthwise",
        *first.inputs,
        make_constant(0, np.uint8),
        *second.inputs[1:],
        shapes=(first.outputs[0].shape, second.outputs[0].shape),
        **dict(get_conv_attributes(first) or {}),
        depthwise_stride=depthwise["strides"][0],
        depthwise_pads=depthwise["pads"],
        requantizations=(get_requantization(first), get_requantization(second)),
        is_channel_blocked=False,
    )


@rule("use_channel_blocked_layout", kinds=("quantized_gemm",))
def use_channel_blocked_layout(operation: Operation, uses: UseCounts) -> Any:
    """Make a fused conv-depthwise output channel-blocked, and its pointwise consumer a convolution over the blocks.

    The producer then stores whole vectors, and the consumer reads the channel blocks as the rows of one tall window.
    """
    (x, weights, *parameters), conv = operation.inputs, get_conv_attributes(operation)
    source = match_sole_local_producer(x, uses, "quantized_conv_depthwise")
    if not source or conv != _POINTWISE or weights.shape[:2] != (1, 1) or x.shape[3] % LANES:
        return None
    if source.get_attributes(ConvDepthwiseAttributes)["is_channel_blocked"] or x.shape[3] > 4 * MAX_SMALL_K_GROUPS:
        return None
    if can_use_int16_blocks(operation):  # They pack contiguous rows faster.
        return None
    with use_node_name(source.name):
        blocked = emit("quantized_conv_depthwise", *source.inputs, **source.attributes | {"is_channel_blocked": True})
    block_weights = emit("reshape", weights, shape=(x.shape[3] // LANES, 1, LANES, weights.shape[3]))
    result = emit("quantized_gemm", blocked, block_weights, *parameters, **operation.attributes)
    return result.reshape(operation.outputs[0].shape)


def _align_taps(weights: np.ndarray) -> np.ndarray:
    """Return twelve weight vectors per channel vector: each window row, rotated for each of the four start pixels.

    A blend of two pixel groups holds its two later pixels first.
    """
    rows = np.pad(weights.astype(np.int8).reshape(3, 3, -1, LANES), ((0, 0), (0, 1), (0, 0), (0, 0)))
    rotations = np.stack([np.roll(rows, start, 1) for start in range(4)], 1)
    return np.ascontiguousarray(rotations.transpose(3, 0, 1, 4, 2)).view(np.int32).reshape(-1, 12, LANES)


def _align_tap_pairs(weights: np.ndarray) -> np.ndarray:
    """Return twelve int16 weight vectors per channel vector: each window row as two pairs, for both start pixels."""
    taps = np.zeros((3, 8, weights.shape[1]), np.int16)
    taps[:, :3] = taps[:, 5:] = weights.reshape(3, 3, -1)
    return np.ascontiguousarray(taps.reshape(12, 2, -1, LANES).transpose(2, 0, 3, 1)).view(np.int32)[..., 0]


def _describe_filters(columns: WeightColumns) -> Fields:
    """Return the fields `taps`, `residuals` and `residual_taps` of `ConvDepthwiseArgs`."""
    header = np.stack([columns.biases, columns.scales.view(np.int32)]).reshape(2, -1, LANES).swapaxes(0, 1)
    if USES_INT16_DOT:
        taps = np.concatenate([header, _align_tap_pairs(columns.centered)], 1)
        return {"taps": taps, "residuals": None, "residual_taps": None}
    clipped = np.clip(columns.centered, -128, 127)
    taps, residuals = np.concatenate([header, _align_taps(clipped)], 1), columns.centered - clipped
    row_masks = np.array([1, 2, 4]) @ residuals.reshape(3, 3, -1, LANES).any((1, 3))
    if not row_masks.any():
        return {"taps": taps, "residuals": None, "residual_taps": None}
    table = np.stack([row_masks, np.cumsum(row_masks > 0) - 1], 1)
    return {"taps": taps, "residuals": table, "residual_taps": _align_taps(residuals)[row_masks > 0]}


def select_conv_depthwise(context: LoweringContext) -> None:
    operation, (result,) = context.operation, context.operation.outputs
    first = QGemmOperands.from_operation(operation)
    second = QGemmOperands.from_operation(operation, _DEPTHWISE_INPUT_INDEX)
    attributes = operation.get_attributes(ConvDepthwiseAttributes)
    (intermediate_shape, shape), requantizations = attributes["shapes"], attributes["requantizations"]
    stride, ((pad_top, _), (pad_left, _)) = attributes["depthwise_stride"], attributes["depthwise_pads"]
    channels = get_constant_value(second.weights).shape[3]
    channel_indices = np.arange(-(-channels // LANES) * LANES)
    channel_indices[-LANES:] = np.arange(channels - LANES, channels)
    columns, _ = WeightColumns.from_operands(first).select_requantization(requantizations[0])
    filters, requantization = WeightColumns.from_operands(second).select_requantization(requantizations[1])
    conv_input = QConvInput.from_conv(first.x, get_constant_value(first.weights), intermediate_shape, attributes)
    x = prepare_input(context, conv_input, first.x_zero_point)
    width, small_k_blocks = min(choose_panel_width(channels), MAX_PANEL_WIDTH), None
    if can_use_small_k_blocks(first, conv_input, columns):
        tile_count = dims.minimum(intermediate_shape[1], _MAX_PACKED_ROWS) * dims.ceil_divide(intermediate_shape[2], 4)
        width, small_k_blocks = MAX_PANEL_WIDTH, plan_small_k_blocks(context, first, columns, tile_count)
    groups_per_row = _count_pixel_groups(intermediate_shape[2], shape[2], stride, pad_left)
    row_bytes = groups_per_row * _PIXEL_GROUP_BYTES
    ring_rows = 4 + 4 * (8 * row_bytes <= _RING_BYTES) + 8 * (16 * row_bytes <= _RING_BYTES)
    context.emit_call(
        "qconv_fused_depthwise",
        work=2 * (dims.product(intermediate_shape) * len(columns.weights) + 9 * result.size),
        image_count=shape[0],
        height=shape[1],
        width=shape[2],
        stride=stride,
        pad_top=pad_top,
        pad_left=pad_left,
        **_describe_filters(filters.take_columns(channel_indices)),
        out=context.allocate_result(result),
        channels=channels,
        is_channel_blocked=attributes["is_channel_blocked"],
        requantization=requantization,
        scratch=context.allocate_scratch(context.thread_count * (ring_rows + 1) * row_bytes),
        ring_rows=ring_rows,
        groups_per_row=groups_per_row,
        max_block_rows=(_MAX_PACKED_ROWS - 2) // stride if small_k_blocks else 0,
        conv=make_qgemm_arguments(
            context,
            conv_input,
            x,
            columns.take_columns(channel_indices) if channels % LANES else columns,
            width,
            allow_row_sums=False,
            small_k_blocks=small_k_blocks,
        ),
    )


def _count_pixel_groups(width: Dim, result_width: Dim, stride: int, pad_left: Dim) -> Dim:
    """Return the pixel groups per ring buffer row: all that the first stage writes or the second reads."""
    read_count = dims.ceil_divide(result_width, 4) * stride + 1
    return dims.maximum(read_count, dims.ceil_divide(pad_left + width, 4) + int(USES_INT16_DOT))
