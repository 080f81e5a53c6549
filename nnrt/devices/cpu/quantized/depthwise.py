"""Selects the kernel for a quantized depthwise convolution, and packs its weights.

kernels/quantized/depthwise.pyx defines pixel blocks, chunks and tap groups.
"""

import numpy as np

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.quantized.input_layout import BYTE_LANES, QConvInput
from nnrt.devices.cpu.quantized.operand_matching import get_conv_attributes, is_depthwise
from nnrt.devices.cpu.quantized.requantization import fits_dtype, get_requantization, get_uint8_shift
from nnrt.devices.cpu.quantized.weight_packing import QGemmOperands, WeightColumns
from nnrt.executor.memory import round_up
from nnrt.graph import Dim, dims
from nnrt.kernels import LANES

_MAX_BLOCK_CHUNKS = 9  # The weights of this many chunks still leave most of L1 to the input.


def _choose_block_pixels(conv_input: QConvInput, x: View) -> int:
    """Return the number of pixels per block that leaves the fewest lanes idle."""
    channels, width = conv_input.groups, conv_input.window.columns.output_size
    if x.strides[2] * conv_input.window.columns.stride != channels:
        return 1
    width = width if isinstance(width, int) else 1 << 20

    def count_chunks(block_pixels: int) -> int:
        block_count, remainder = divmod(width, block_pixels)
        return (
            block_count * round_up(block_pixels * channels, BYTE_LANES) + round_up(remainder * channels, BYTE_LANES)
        ) // BYTE_LANES

    return min(range(1, max(_MAX_BLOCK_CHUNKS * BYTE_LANES // channels, 1) + 1), key=count_chunks)


def _pack_chunks(columns: WeightColumns, taps: np.ndarray, block_pixels: int) -> np.ndarray:
    """Pack the chunks of a pixel block, from int8 `taps` with shape (tap groups, 4, channels)."""
    tap_groups = np.ascontiguousarray(taps.swapaxes(1, 2), np.int8).view(np.int32)[..., 0]
    rows = np.tile(np.vstack([columns.biases, columns.scales.view(np.int32), tap_groups]), block_pixels)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BYTE_LANES)))
    # `vzip` distributes each 16 bytes over four vectors, four bytes to each.
    return np.ascontiguousarray(rows.reshape(len(rows), -1, LANES // 4, 4, 4).transpose(1, 0, 3, 2, 4))


def _describe_params(
    context: LoweringContext,
    conv_input: QConvInput,
    x: View,
    columns: WeightColumns,
    taps: np.ndarray,
    block_pixels: int,
    requantization: Fields,
) -> Fields:
    """Return the fields of `QDepthwiseParams`."""
    height, width = conv_input.window.rows.output_size, conv_input.window.columns.output_size
    return {
        "x": x,
        "image_count": x.shape[0],
        "image_stride": x.strides[0],
        "row_stride": x.strides[1],
        "stride_height": conv_input.window.rows.stride,
        "block_stride": x.strides[2] * conv_input.window.columns.stride * block_pixels,
        "out": context.allocate_result(context.operation.outputs[0]),
        "height": height,
        "row_bytes": width * conv_input.groups,
        "block_bytes": block_pixels * conv_input.groups,
        "packed": _pack_chunks(columns, taps, block_pixels),
        "tap_group_count": len(taps),
        "requantization": requantization,
    }


def _center_weights(columns: WeightColumns) -> WeightColumns:
    """Subtract the zero point from each channel whose weights then still fit int8, and clear its correction.

    With a per-tensor zero point, few channels keep a correction.
    """
    if not columns.corrections.any():
        return columns
    centered = columns.weights + columns.corrections
    fits = (centered == centered.astype(np.int8)).all(0)
    return columns._replace(
        weights=np.where(fits, centered, columns.weights).astype(np.int8),
        corrections=np.where(fits, 0, columns.corrections),
    )


def _find_corrected_chunks(columns: WeightColumns, block_pixels: int) -> np.ndarray | None:
    """Return whether each chunk of a pixel block needs a zero-point correction, or None if none does."""
    has_correction = np.tile(columns.corrections != 0, block_pixels)
    return (
        np.logical_or.reduceat(has_correction, np.arange(0, len(has_correction), BYTE_LANES))
        if has_correction.any()
        else None
    )


def _make_sliding_taps(conv_input: QConvInput, columns: WeightColumns) -> np.ndarray | None:
    """Return the tap groups for the sliding kernel, or None if it does not support this convolution."""
    height, width = conv_input.weights.shape[:2]
    if (
        height != width
        or height not in (3, 5)
        or conv_input.window.rows.dilation > 1
        or conv_input.window.rows.stride > 2
    ):
        return None
    window = columns.weights.reshape(height, width, -1)
    if columns.corrections.any():
        if height > 3 or not fits_dtype(columns.corrections, window.dtype):
            return None
        window = np.vstack([window, np.tile(columns.corrections, (1, width, 1))])
    return np.pad(window, ((0, 0), (0, -width % 4), (0, 0))).reshape(-1, 4, conv_input.groups)


def _compute_gather_lanes(conv_input: QConvInput) -> np.ndarray | None:
    """Return the lanes of two vectors that hold every other pixel, for a 3x3 window with stride 2.

    Return None unless a pixel is a whole number of lanes, and a vector holds at least two pixels.
    """
    lanes, remainder = divmod(conv_input.groups, 4)
    rows, columns = conv_input.window.rows, conv_input.window.columns
    if remainder or 2 * lanes > LANES or (rows.taps, rows.stride, columns.stride) != (3, 2, 2):
        return None
    indices = np.arange(LANES, dtype=np.int32)
    return (indices + indices // lanes * lanes) % (2 * LANES)


def _make_general_taps(columns: WeightColumns, input_offsets: list[Dim]) -> tuple[np.ndarray, list[Dim]]:
    """Return the tap groups and each tap's input offset. A centered weight that exceeds int8 takes several taps."""
    taps: list[np.ndarray] = []
    offsets = []
    for offset, weights in zip(input_offsets, columns.weights + columns.corrections, strict=True):
        while weights.any() or not taps:
            taps.append(np.clip(weights, -128, 127))
            offsets.append(offset)
            weights = weights - taps[-1]
    padding_count = -len(taps) % 4
    return np.pad(taps, ((0, padding_count), (0, 0))).reshape(-1, 4, len(columns.biases)), offsets + offsets[
        -1:
    ] * padding_count


def select_quantized_depthwise(context: LoweringContext) -> object:
    operands, (result,) = QGemmOperands.from_operation(context.operation), context.operation.outputs
    if not is_depthwise(operands.weights, get_conv_attributes(context.operation)):
        return DECLINED
    conv_input = QConvInput.from_operation(context.operation)
    assert conv_input.groups == result.shape[-1], "the kernels take no channel multiplier"
    columns, requantization = WeightColumns.from_operands(operands).select_requantization(
        get_requantization(context.operation)
    )
    columns = _center_weights(columns)
    channels, work = conv_input.groups, 2 * result.size * len(columns.weights)
    if (tap_groups := _make_sliding_taps(conv_input, columns)) is not None:
        x = conv_input.get_uint8_view(context, operands.x_zero_point)
        gather_lanes = None if columns.corrections.any() else _compute_gather_lanes(conv_input)
        block_pixels = _choose_block_pixels(conv_input, x) if gather_lanes is None else BYTE_LANES // channels
        context.emit_call(
            "qconv_depthwise_sliding",
            work=work,
            params=_describe_params(context, conv_input, x, columns, tap_groups, block_pixels, requantization),
            window=len(conv_input.weights),
            input_height=x.shape[1],
            input_row_bytes=x.shape[2] * channels,
            tap_stride=conv_input.window.columns.dilation * channels,
            pad_top=conv_input.pads[0][0],
            pad_bytes=conv_input.pads[1][0] * channels,
            padding_value=operands.bias_zero_point,
            gather_lanes=gather_lanes,
            corrected_chunks=_find_corrected_chunks(columns, block_pixels),
        )
        return None
    x = (
        conv_input.emit_padded_copy(context, operands.x_zero_point)
        if conv_input.is_padded
        else conv_input.get_view(context)
    )
    tap_groups, offsets = _make_general_taps(columns, conv_input.compute_tap_offsets(x))
    context.emit_call(
        "qconv_depthwise_pixel" if dims.product(result.shape[:-1]) == 1 else "qconv_depthwise",
        work=work,
        params=_describe_params(
            context, conv_input, x, columns, tap_groups, _choose_block_pixels(conv_input, x), requantization
        ),
        sign_flip=get_uint8_shift(x.dtype),
        offsets=offsets,
    )
    return None
