"""Fallback lowerings of matmul, convolution, pooling and resampling, for any type and rank.

Each is one strided iteration: a sliding window is a view with axes for the output positions and for the taps.
"""

from copy import replace
from typing import Any

import numpy as np

from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.generic.indexing import emit_gather
from nnrt.devices.cpu.generic.reductions import emit_reduction, split_shape
from nnrt.devices.cpu.generic.strided_calls import emit_contraction, emit_elementwise, emit_fill
from nnrt.graph import Shape, dims
from nnrt.ir.attributes import AxisAttributes, ConvAttributes, PoolAttributes
from nnrt.ir.operations.reduction import get_identity
from nnrt.ir.operations.spatial import Pads, get_effective_kernel_size
from nnrt.kernels.elementwise.generic import Function


def _insert_axes(view: View, index: int, *sizes: Any) -> View:
    """Return `view` broadcast along new axes of `sizes`, inserted at `index`."""
    shape, strides = view.shape, view.strides
    return replace(
        view,
        shape=(*shape[:index], *sizes, *shape[index:]),
        strides=(*strides[:index], *[0] * len(sizes), *strides[index:]),
    )


def _split_groups(view: View, group_count: int) -> View:
    """Split the last axis into (group_count, channels per group)."""
    size, stride = view.shape[-1] // group_count, view.strides[-1]
    return replace(
        view, shape=(*view.shape[:-1], group_count, size), strides=(*view.strides[:-1], size * stride, stride)
    )


def _make_window_view(image: View, positions: Shape, window: Shape, attributes: dict[str, Any]) -> View:
    """Return the sliding-window view of `image`, of shape (batch, *positions, *window, channels)."""
    batch, *spatial, channel = image.strides
    steps = [a * b for name in ("strides", "dilations") for a, b in zip(spatial, attributes[name], strict=True)]
    return replace(
        image, shape=(image.shape[0], *positions, *window, image.shape[-1]), strides=(batch, *steps, channel)
    )


def _emit_padding(context: LoweringContext, image: View, pads: Pads, value: Any) -> View:
    if all(pair == (0, 0) for pair in pads):
        return image
    pads = ((0, 0), *pads, (0, 0))
    padded = context.allocate_temporary(
        image.dtype, tuple(size + sum(pair) for size, pair in zip(image.shape, pads, strict=True))
    )
    emit_fill(context, padded, value)
    context.emit_copy(image, padded.slice_window(tuple(before for before, _ in pads), image.shape))
    return padded


def select_generic_matmul(context: LoweringContext) -> None:
    (a, b), result = (
        map(context.get_view, context.operation.inputs),
        context.allocate_result(context.operation.outputs[0]),
    )
    rank = len(result.shape)
    shape = (*result.shape[:-1], a.shape[-1], result.shape[-1])
    emit_fill(context, result, 0)
    a, b = _insert_axes(a, len(a.shape), 1), _insert_axes(b, len(b.shape) - 2, 1)
    emit_contraction(context, _insert_axes(result, rank - 1, 1), b.broadcast(shape), a, range(rank - 1))


def _emit_convolution(context: LoweringContext, target: View, image: View, filters: View, parallel_axes: range) -> None:
    """`target` and `image` are (batch, *positions, *window, channels)."""
    group_count, rank, window_rank = (
        context.operation.get_attributes(ConvAttributes)["groups"],
        len(image.shape),
        len(filters.shape) - 2,
    )
    image = _insert_axes(_split_groups(image, group_count), rank + 1, filters.shape[-1] // group_count)
    target = _insert_axes(_split_groups(target, group_count), rank, image.shape[-2])
    filters = _split_groups(filters, group_count).transpose(
        [*range(window_rank), window_rank + 1, window_rank, window_rank + 2]
    )
    emit_contraction(context, target, filters.broadcast(image.shape), image, parallel_axes)


def select_generic_conv(context: LoweringContext) -> None:
    (x, filters), attributes = map(context.get_view, context.operation.inputs), context.operation.attributes
    result, window = context.allocate_result(context.operation.outputs[0]), filters.shape[:-2]
    image = _make_window_view(_emit_padding(context, x, attributes["pads"], 0), result.shape[1:-1], window, attributes)
    emit_fill(context, result, 0)
    _emit_convolution(context, _insert_axes(result, len(window) + 1, *window), image, filters, range(len(window) + 1))


def select_generic_conv_transpose(context: LoweringContext) -> None:
    (x, filters), attributes = map(context.get_view, context.operation.inputs), context.operation.attributes
    (result,), window = context.operation.outputs, filters.shape[:-2]
    # One buffer holds both the uncropped result and the cropped one, which is larger if pads are negative.
    sizes, uncropped_starts, result_starts = [], [], []
    geometry = (attributes[name] for name in ("strides", "dilations", "pads"))
    for size, taps, result_size, stride, dilation, (before, _) in zip(
        x.shape[1:], window, result.shape[1:], *geometry, strict=False
    ):
        uncropped_starts.append(dims.maximum(-before, 0))
        result_starts.append(dims.maximum(before, 0))
        sizes.append(
            dims.maximum(
                uncropped_starts[-1] + (size - 1) * stride + get_effective_kernel_size(taps, dilation),
                result_starts[-1] + result_size,
            )
        )
    uncropped = context.allocate_temporary(result.dtype, (result.shape[0], *sizes, result.shape[-1]))
    emit_fill(context, uncropped, 0)
    target = _make_window_view(
        uncropped.slice_window((0, *uncropped_starts, 0), uncropped.shape), x.shape[1:-1], window, attributes
    )
    _emit_convolution(context, target, _insert_axes(x, len(window) + 1, *window), filters, range(1))
    context.bind_view(result, uncropped.slice_window((0, *result_starts, 0), result.shape))


def _emit_pool(context: LoweringContext, function: str, target: View, image: View) -> None:
    attributes = context.operation.attributes
    window = attributes["window"]
    padded = _emit_padding(context, image, attributes["pads"], get_identity(function, image.dtype))
    windows = _make_window_view(padded, target.shape[1:-1], window, attributes)
    emit_reduction(context, function, target, windows, _insert_axes(target, len(window) + 1, *[1] * len(window)))


def select_generic_pool(context: LoweringContext) -> None:
    x, result = context.get_view(context.operation.inputs[0]), context.allocate_result(context.operation.outputs[0])
    if context.operation.get_attributes(PoolAttributes)["function"] == "max":
        _emit_pool(context, "max", result, x)
        return
    counts, one = (
        context.allocate_temporary(x.dtype, (1, *result.shape[1:-1], 1)),
        context.add_constant(np.ones((), x.dtype)),
    )
    _emit_pool(context, "sum", result, x)
    _emit_pool(context, "sum", counts, one.broadcast((1, *x.shape[1:-1], 1)))
    emit_elementwise(context, Function.MAXIMUM, counts, counts, one)
    emit_elementwise(context, Function.DIVIDE, result, result, counts)


def select_generic_resample(context: LoweringContext) -> None:
    (x, indices, weights), axis = context.operation.inputs, context.operation.get_attributes(AxisAttributes)["axis"]
    batch_count, _, column_count = split_shape(x.shape, axis)
    gathered = context.allocate_temporary(x.dtype, (batch_count, *indices.shape, column_count))
    emit_gather(context, gathered, x, indices, axis)
    # A tap of weight 0 must not turn an infinity into NaN.
    is_used, masked = (
        context.allocate_temporary(np.bool_, weights.shape),
        context.allocate_temporary(x.dtype, gathered.shape),
    )
    zero = context.add_constant(np.zeros((), x.dtype))
    emit_elementwise(context, Function.NOT_EQUAL, is_used, context.get_view(weights), zero)
    emit_elementwise(context, Function.WHERE, masked, gathered, zero, _insert_axes(is_used, 2, 1))
    result = context.allocate_result(context.operation.outputs[0])
    emit_fill(context, result, 0)
    target = View.from_buffer(result.buffer, x.dtype, (batch_count, indices.shape[0], 1, column_count))
    emit_contraction(context, target, masked, _insert_axes(context.get_view(weights), 2, 1))
