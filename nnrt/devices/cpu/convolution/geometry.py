"""The geometry of a sliding window, normalized to a batch of two-dimensional images. Sizes may be symbolic."""

from copy import replace
from typing import Any

from msgspec import Struct

from nnrt.backend.argument_packing import Fields
from nnrt.graph import Dim, Operation, Shape, dims
from nnrt.ir.attributes import Pads
from nnrt.ir.operations.spatial import get_effective_kernel_size
from nnrt.kernels import LANES

TYPICAL_INPUT_SIZE = 256  # The assumed value of a symbolic height or width of a model's input.
_MIN_ESTIMATED_SIZE = 4
_TYPICAL_LENGTH = 1024  # The assumed length of a sequence of symbolic size.


def count_vectors(count: int) -> int:
    return -(-count // LANES)


def estimate_image_size(size: Dim) -> int:
    """Return a height or width. A symbolic one is estimated from a typical input, so it follows the downsampling."""
    if isinstance(size, int):
        return max(size, 1)
    return min(max(dims.estimate_value(size, TYPICAL_INPUT_SIZE), _MIN_ESTIMATED_SIZE), TYPICAL_INPUT_SIZE)


class WindowAxis(Struct, frozen=True):
    """A window along one spatial axis."""

    input_size: Dim
    output_size: Dim
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding_before: Dim = 0

    @property
    def effective_kernel_size(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padding_after(self) -> Dim:
        """The trailing padding that the last window reads; negative if that window ends before the input does."""
        return (
            (self.output_size - 1) * self.stride
            + get_effective_kernel_size(self.taps, self.dilation)
            - self.padding_before
            - self.input_size
        )

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.padding_before, self.output_size) == (1, 1, 0, self.input_size)

    def replace(self, **changes: Any) -> WindowAxis:
        return replace(self, **changes)

    def to_fields(self, block_size: Dim = 0, memory_stride: Dim = 0) -> Fields:
        """Return the fields of the `WindowAxis` struct in kernels/conv/window.pxd."""
        window = {
            "taps": self.taps,
            "stride": self.stride,
            "dilation": self.dilation,
            "padding_before": self.padding_before,
        }
        return {
            "input_size": self.input_size,
            "output_size": self.output_size,
            **window,
            "block_size": block_size,
            "memory_stride": memory_stride,
        }


def get_window_axes(operation: Operation) -> list[WindowAxis]:
    """Return the spatial axes of a convolution or a pool."""
    attributes, x = operation.attributes, operation.inputs[0]
    window = attributes.get("window") or operation.inputs[1].shape[:-2]
    steps = attributes["strides"], attributes["dilations"], attributes["pads"]
    return list(_build_window_axes(x.shape, operation.outputs[0].shape, window, *steps))


@dims.memoize_in_plan
def _build_window_axes(
    input_shape: Shape, output_shape: Shape, window: Any, strides: Any, dilations: Any, pads: Pads
) -> tuple[WindowAxis, ...]:
    columns = zip(input_shape[1:-1], output_shape[1:-1], window, strides, dilations, pads, strict=True)
    return tuple(
        WindowAxis(size, count, taps, 1 if count == 1 else stride, 1 if taps == 1 else dilation, before)
        for size, count, taps, stride, dilation, (before, _) in columns
    )


def build_window_attributes(axes: list[WindowAxis]) -> dict[str, Any]:
    """Return the strides, dilations and pads for `axes`. Each output size must include the last complete window."""
    return {
        "strides": tuple(axis.stride for axis in axes),
        "dilations": tuple(axis.dilation for axis in axes),
        "pads": tuple((axis.padding_before, dims.maximum(axis.padding_after, 0)) for axis in axes),
    }


class WindowGeometry(Struct, frozen=True):
    images: Dim
    rows: WindowAxis
    columns: WindowAxis

    @staticmethod
    def from_axes(batch: Dim, axes: list[WindowAxis]) -> WindowGeometry | None:
        """Return None if the window slides along more than two axes. A 1-D batch becomes the rows of one image."""
        axes = [axis for axis in axes if not (axis.is_pointwise and axis.input_size == 1)] or axes[-1:]
        while len(axes) > 2 and axes[0].is_pointwise:
            batch *= axes.pop(0).input_size
        if len(axes) == 1:
            return WindowGeometry(1, WindowAxis(batch, batch), *axes)
        return WindowGeometry(batch, *axes) if len(axes) == 2 else None

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def positions(self) -> Dim:
        return self.images * self.rows.output_size * self.columns.output_size

    @property
    def is_pointwise(self) -> bool:
        return self.rows.is_pointwise and self.columns.is_pointwise

    @property
    def is_sequence(self) -> bool:
        """Whether the window slides only along the columns. The rows are then usually the batch."""
        return self.rows.is_pointwise and not self.columns.is_pointwise

    def estimate_output_shape(self) -> tuple[int, int]:
        """Return the output height and width, with estimates for symbolic sizes."""
        rows, columns = self.rows.output_size, self.columns.output_size
        if not self.is_sequence:
            return estimate_image_size(rows), estimate_image_size(columns)
        rows = max(rows, 1) if isinstance(rows, int) else 1
        return rows, max(columns if isinstance(columns, int) else max(_TYPICAL_LENGTH // rows, 32), 1)


def get_geometry(operation: Operation) -> WindowGeometry | None:
    return _build_geometry(operation.inputs[0].shape[0], *get_window_axes(operation))


@dims.memoize_in_plan
def _build_geometry(batch: Dim, *axes: WindowAxis) -> WindowGeometry | None:
    return WindowGeometry.from_axes(batch, list(axes))
