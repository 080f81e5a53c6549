"""Presents the input of any quantized GEMM or convolution as NHWC images under a two-dimensional window."""

from copy import replace

import numpy as np
from msgspec import Struct

from nnrt.backend.buffers import View, compute_dense_strides
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.convolution.geometry import WindowAxis, WindowGeometry
from nnrt.devices.cpu.quantized.operand_matching import get_conv_attributes
from nnrt.devices.cpu.quantized.requantization import get_constant_value, get_uint8_shift
from nnrt.devices.cpu.quantized.weight_packing import QGemmOperands
from nnrt.graph import Dim, Operand, Operation, Shape, dims
from nnrt.ir.attributes import ConvAttributes, Pads
from nnrt.kernels import LANES

BYTE_LANES = 4 * LANES
_UNPADDED = ((0, 0), (0, 0))
_UNIT_AXIS = WindowAxis(1, 1)


def emit_uint8_copy(
    context: LoweringContext, x: Operand, shape: Shape, zero_point: Operand, pads: Pads = _UNPADDED
) -> View:
    """Emit a contiguous, padded uint8 copy of the images `x`. Kernels may read one vector past its end."""
    image_count, height, width, channels = shape
    padded_shape = image_count, height + sum(pads[0]), width + sum(pads[1]), channels
    copy = View.from_buffer(
        context.allocate_scratch(dims.product(padded_shape) + BYTE_LANES).buffer, np.dtype(np.uint8), padded_shape
    )
    context.emit_call(
        "qpad",
        work=0,
        x=context.get_dense_view(x),
        sign_flip=get_uint8_shift(x.dtype),
        image_count=image_count,
        height=height,
        row_bytes=width * channels,
        pad_top=pads[0][0],
        pad_left_bytes=pads[1][0] * channels,
        out_height=padded_shape[1],
        out_row_bytes=padded_shape[2] * channels,
        padding_values=context.get_dense_view(zero_point),
        padding_stride=int(zero_point.size != 1 and pads != _UNPADDED),
        out=copy,
    )
    return copy


def _list_axes(x: Operand, weights: np.ndarray, result_shape: Shape, conv: ConvAttributes) -> list[WindowAxis]:
    pads_before = [before for before, _ in conv["pads"]]
    fields = x.shape[1:-1], result_shape[1:-1], weights.shape[:-2], conv["strides"], conv["dilations"], pads_before
    return [WindowAxis(*values) for values in zip(*fields, strict=True)]


class QConvInput(Struct, frozen=True):
    """An input tensor and its constant weights, as those of a two-dimensional convolution."""

    operand: Operand
    weights: np.ndarray
    """With shape (window height, window width, channels per group, filters)."""
    window: WindowGeometry
    groups: int = 1
    pads: Pads = _UNPADDED
    """The declared padding, which may exceed what the last window reads."""

    @staticmethod
    def from_conv(x: Operand, weights: np.ndarray, result_shape: Shape, conv: ConvAttributes) -> QConvInput:
        """Keep the two spatial axes of a convolution as they are."""
        rows, columns = _list_axes(x, weights, result_shape, conv)
        return QConvInput(x, weights, WindowGeometry(x.shape[0], rows, columns), conv["groups"], conv["pads"])

    @staticmethod
    def from_operation(operation: Operation) -> QConvInput:
        """Drop the trivial spatial axes. A matrix product or a pointwise convolution becomes a single image row."""
        operands = QGemmOperands.from_operation(operation)
        conv = get_conv_attributes(operation)
        result_shape = operation.outputs[0].shape
        x, weights = operands.x, get_constant_value(operands.weights)
        groups, matrix_shape = conv["groups"] if conv else 1, weights.shape[-2:]
        padded_axes = zip(_list_axes(x, weights, result_shape, conv), conv["pads"], strict=True) if conv else ()
        selected = [(axis, pads) for axis, pads in padded_axes if (axis.input_size, axis.taps, pads) != (1, 1, (0, 0))]
        if all((axis.taps, axis.stride, pads) == (1, 1, (0, 0)) for axis, pads in selected):
            pixel_count = dims.product(result_shape[:-1])
            window = WindowGeometry(1, _UNIT_AXIS, WindowAxis(pixel_count, pixel_count))
            return QConvInput(x, weights.reshape(1, 1, *matrix_shape), window, groups)
        (rows, row_pads), (columns, column_pads) = [(_UNIT_AXIS, (0, 0)), *selected][-2:]
        weights = weights.reshape(rows.taps, columns.taps, *matrix_shape)
        return QConvInput(x, weights, WindowGeometry(x.shape[0], rows, columns), groups, (row_pads, column_pads))

    @property
    def shape(self) -> Shape:
        """The input's shape as NHWC."""
        return (
            self.window.images,
            self.window.rows.input_size,
            self.window.columns.input_size,
            self.weights.shape[2] * self.groups,
        )

    @property
    def is_padded(self) -> bool:
        return self.pads != _UNPADDED

    def get_view(self, context: LoweringContext) -> View:
        return context.get_reshaped_view(self.operand, self.shape, unit_stride=True)

    def get_uint8_view(self, context: LoweringContext, zero_point: Operand) -> View:
        """Return the input as contiguous uint8 without padding, copying it if necessary."""
        if self.operand.dtype != np.uint8:
            return emit_uint8_copy(context, self.operand, self.shape, zero_point)
        return replace(
            context.get_dense_view(self.operand), shape=self.shape, strides=compute_dense_strides(self.shape)
        )

    def emit_padded_copy(self, context: LoweringContext, zero_point: Operand) -> View:
        return emit_uint8_copy(context, self.operand, self.shape, zero_point, self.pads)

    def compute_tap_offsets(self, x: View) -> list[Dim]:
        """Return the byte offset in `x` of each tap, relative to the first."""
        row_step, column_step = x.strides[1] * self.window.rows.dilation, x.strides[2] * self.window.columns.dilation
        return [row * row_step + column * column_step for row, column in np.ndindex(self.weights.shape[:2])]
