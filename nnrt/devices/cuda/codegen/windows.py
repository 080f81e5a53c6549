"""The input element that a tap of a convolution's or a pool's window reads."""

from typing import NamedTuple

from nnrt.devices.cuda.codegen.function_writer import FunctionWriter, Index
from nnrt.graph import Dim, Operation, dims
from nnrt.ir.attributes import WindowAttributes


class WindowElement(NamedTuple):
    element: Index
    is_inside: str
    """A C++ condition that is false in the padding, where `element` must not be read."""


def locate_window_element(
    writer: FunctionWriter, operation: Operation, position: tuple[Dim, ...], taps: tuple[Dim, ...], channel: Dim
) -> WindowElement:
    """`position` is the output's batch and spatial coordinates."""
    attributes, shape = operation.get_attributes(WindowAttributes), operation.inputs[0].shape
    is_transposed = operation.kind == "conv_transpose" or operation.attributes.get("is_transposed", False)
    geometry = attributes["strides"], attributes["dilations"], attributes["pads"]
    coordinates, conditions = [], ["true"]
    for output, tap, size, stride, dilation, (before, _) in zip(
        position[1:], taps, shape[1:-1], *geometry, strict=True
    ):
        if is_transposed:
            upsampled = output + before - tap * dilation
            conditions.append(f"{writer.format_dim(dims.modulo(upsampled, stride))} == 0")
            coordinate = dims.floor_divide(upsampled, stride)
        else:
            coordinate = output * stride + tap * dilation - before
        text = writer.format_dim(coordinate)
        conditions.append(f"{text} >= 0 && {text} < {writer.format_dim(size)}")
        coordinates.append(writer.bind_coordinate(text, size))
    return WindowElement(Index.from_coordinates((position[0], *coordinates, channel), shape), " && ".join(conditions))
