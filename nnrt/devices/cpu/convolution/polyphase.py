"""Polyphase rewrites: convolutions that compute several adjacent output positions as extra filters of one position.

This implements transposed convolution, and fills the vectors of a convolution with few filters. The operation "unpack"
(depth to space) interleaves the phases. Inserted zeros are masked, so non-finite inputs stay local.
"""

import math
from typing import Any, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.convolution.algorithm_selection import choose_algorithm
from nnrt.devices.cpu.convolution.fused_conv import has_kernel
from nnrt.devices.cpu.convolution.geometry import WindowAxis, WindowGeometry, build_window_attributes, get_window_axes
from nnrt.devices.cpu.convolution.masks import CONVOLUTIONS, emit_convolution, get_mask
from nnrt.devices.cpu.matmul.epilogue import get_channel_values, match_sole_local_producer
from nnrt.graph import Operand, Operation, Shape, dims
from nnrt.ir.attributes import ConvAttributes
from nnrt.ir.builder import emit, make_constant
from nnrt.ir.registry import TensorType, define_operation
from nnrt.kernels import LANES
from nnrt.passes.rewriting import UseCounts, match_producer, rule

_MAX_FILTER_GROWTH = 64  # The maximum factor by which inserted zeros may enlarge the filters.
_COPY_COST = 6  # In cycles per copied vector.


class UnpackAttributes(TypedDict):
    factors: tuple[int, ...]
    groups: int
    starts: Shape
    sizes: Shape


def _infer_unpack(x: Operand, *, factors: tuple[int, ...], groups: int, starts: Shape, sizes: Shape) -> TensorType:
    """The channels of `x` are (groups, *factors, filters). `starts` and `sizes` crop the spatial axes."""
    return x.dtype, (x.shape[0], *sizes, x.shape[-1] // math.prod(factors))


define_operation("unpack", _infer_unpack, attributes=UnpackAttributes)


def select_unpack(context: LoweringContext) -> None:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    attributes = context.operation.get_attributes(UnpackAttributes)
    factors, groups, rank = attributes["factors"], attributes["groups"], x.ndim - 2
    split = context.get_reshaped_view(x, (*x.shape[:-1], groups, *factors, result.shape[-1] // groups))
    pairs = (index for axis in range(1, rank + 1) for index in (axis, axis + rank + 1))
    ordered = split.transpose([0, *pairs, rank + 1, 2 * rank + 2])
    shape = (x.shape[0], *(size * factor for size, factor in zip(x.shape[1:], factors, strict=False)), result.shape[-1])
    if not (uncropped := ordered.try_reshape(shape)):
        copy = context.allocate_temporary(x.dtype, ordered.shape)
        context.emit_copy(ordered, copy)
        uncropped = copy.try_reshape(shape)
    assert uncropped
    context.bind_view(result, uncropped.slice_window((0, *attributes["starts"], 0), result.shape))


@rule("hoist_elementwise_above_unpack", kinds=("elementwise",), requires=("unpack",))
def hoist_elementwise_above_unpack(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite f(unpack(x), constants) into unpack(f(x, tiled constants)), so that f can fuse into the convolution."""
    (x, *others), (result,) = operation.inputs, operation.outputs
    unpack = match_sole_local_producer(x, uses, "unpack")
    if not unpack or (x.dtype, x.shape) != (result.dtype, result.shape):
        return None
    inputs, groups, phases = (
        [unpack.inputs[0]],
        unpack.get_attributes(UnpackAttributes)["groups"],
        math.prod(unpack.get_attributes(UnpackAttributes)["factors"]),
    )
    for other in others:
        if (values := get_channel_values(other, x.shape[-1])) is None:
            return None
        inputs.append(
            make_constant(values[0] if other.size == 1 else np.tile(values.reshape(groups, -1), phases).ravel())
        )
    return emit("unpack", emit(operation.kind, *inputs, **operation.attributes), **unpack.attributes)


def _split_phases(filters: np.ndarray, axis: int, stride: int, dilation: int) -> np.ndarray:
    """Split a transposed convolution's taps along `axis` into two axes: convolution taps and phases."""
    filters = np.moveaxis(filters, axis, 0)
    if stride > 1 and (dilation > 1 or len(filters) % stride):
        taps = (len(filters) - 1) * dilation // stride + 1
        dilated = np.zeros((taps * stride, *filters.shape[1:]), filters.dtype)
        dilated[::dilation][: len(filters)] = filters
        filters = dilated
    return np.moveaxis(filters.reshape(-1, stride, *filters.shape[1:])[::-1], (0, 1), (axis, -2))


@rule("decompose_conv_transpose", kinds=("conv_transpose",))
def decompose_conv_transpose(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a transposed convolution with constant filters into a polyphase convolution and an "unpack"."""
    (x, filters), (result,), attributes = operation.inputs, operation.outputs, operation.get_attributes(ConvAttributes)
    strides, dilations, groups = attributes["strides"], attributes["dilations"], attributes["groups"]
    if filters.value is None or x.dtype != np.float32 or not filters.value.size or not isinstance(x.shape[-1], int):
        return None
    window = filters.value.shape[:-2]
    axis_parameters = zip(window, strides, dilations, strict=True)
    if (
        math.prod(max(dilation, stride / taps) for taps, stride, dilation in axis_parameters if stride > 1)
        > _MAX_FILTER_GROWTH
    ):
        return None
    weights = filters.value.reshape(*filters.value.shape[:-1], groups, -1)
    mask, axes, starts = np.ones(weights.shape, bool), [], []
    for axis_index, (stride, dilation, (before, _after)) in enumerate(
        zip(strides, dilations, attributes["pads"], strict=True)
    ):
        weights, size = _split_phases(weights, axis_index, stride, dilation), x.shape[1 + axis_index]
        mask = _split_phases(mask, axis_index, stride, dilation)
        axis = WindowAxis(size, 0, weights.shape[axis_index], 1, 1 if stride > 1 else dilation)
        first = dims.minimum(before // stride, axis.effective_kernel_size - 1)
        end = dims.maximum(dims.ceil_divide(before + result.shape[1 + axis_index], stride), size)
        axes.append(axis.replace(output_size=end - first, padding_before=axis.effective_kernel_size - 1 - first))
        starts.append(before - first * stride)
    if match_producer(x, "dequantize"):  # Its values are finite, and the integer kernels take only a "conv".
        mask = np.ones_like(mask)
    shape = (*weights.shape[: x.ndim - 1], -1)
    packed = emit_convolution(
        x, weights.reshape(shape), mask.reshape(shape), groups=groups, **build_window_attributes(axes)
    )
    if packed is None:
        return None
    if packed.shape == result.shape and not any(start != 0 for start in starts) and set(strides) == {1}:
        return packed
    return emit("unpack", packed, factors=strides, groups=groups, starts=tuple(starts), sizes=result.shape[1:-1])


def _find_column_axis(axes: list[WindowAxis]) -> int:
    """Return the index of the spatial axis that the kernels treat as the columns."""
    return max((axis_index for axis_index, axis in enumerate(axes) if axis.input_size != 1), default=len(axes) - 1)


def _estimate_cost(
    batch: Any, axes: list[WindowAxis], axis_index: int, axis: WindowAxis, channels: int, filters: int
) -> float:
    geometry = WindowGeometry.from_axes(batch, [*axes[:axis_index], axis, *axes[axis_index + 1 :]])
    return choose_algorithm(geometry, channels, filters).cost if geometry else math.inf


def _make_axis_pads(axis: int, rank: int, pair: Any) -> list[Any]:
    """Return pads that are `pair` for `axis` and zero for the other axes."""
    return [pair if index == axis else (0, 0) for index in range(rank)]


def _remove_stride(axis: WindowAxis) -> WindowAxis:
    taps = -(-axis.taps // axis.stride)
    return WindowAxis(axis.output_size + taps - 1, axis.output_size, taps)


def _estimate_unstrided_cost(
    batch: Any, axes: list[WindowAxis], axis_index: int, axis: WindowAxis, channels: int, filters: int
) -> float:
    """Return the cost after `fold_stride_into_channels`, including its copy and a margin."""
    if axis.stride == 1 or axis.dilation > 1 or axis.taps < 3 * axis.stride:
        return math.inf
    depth = channels * axis.stride
    return 1.3 * (
        _estimate_cost(batch, axes, axis_index, _remove_stride(axis), depth, filters) + _COPY_COST * depth / LANES
    )


def _get_ungrouped_weights(operation: Operation) -> np.ndarray | None:
    return (
        operation.inputs[1].value
        if operation.get_attributes(ConvAttributes)["groups"] == 1 and has_kernel(operation)
        else None
    )


def _repeat_shifted(filters: np.ndarray, axis: int, stride: int, count: int) -> np.ndarray:
    """Return `count` copies of `filters` along the last axis, each `stride` taps later along `axis`, among zeros."""
    source = np.moveaxis(filters, axis, 0)
    shape = [*filters.shape[:-1], count, filters.shape[-1]]
    shape[axis] += (count - 1) * stride
    result = np.zeros(shape, filters.dtype)
    target = np.moveaxis(result, axis, 0)
    for index in range(count):
        target[index * stride :][: len(source), ..., index, :] = source
    return result.reshape(*result.shape[:-2], -1)


@rule("pack_positions", kinds=CONVOLUTIONS)
def pack_positions(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a convolution with few filters into one with shifted copies of them and a larger stride, and "unpack"."""
    (x, _filters), (result,) = operation.inputs, operation.outputs
    if (weights := _get_ungrouped_weights(operation)) is None or weights.shape[-1] >= LANES:
        return None
    axes, (channels, filters) = get_window_axes(operation), weights.shape[-2:]
    axis_index = _find_column_axis(axes)
    axis = axes[axis_index]
    if axis.dilation > 1 or axis.stride > axis.taps:
        return None
    options = []
    for factor in {LANES // filters, 2 * LANES // filters} - {1}:
        count, taps = dims.ceil_divide(axis.output_size, factor), axis.taps + (factor - 1) * axis.stride
        packed_axis = axis.replace(output_size=count, taps=taps, stride=axis.stride * factor)
        if not dims.is_provably_true(count < 4):
            cost = min(
                estimate(x.shape[0], axes, axis_index, packed_axis, channels, filters * factor)
                for estimate in (_estimate_cost, _estimate_unstrided_cost)
            )
            options.append(((cost + 3) / factor, factor, packed_axis))
    if not options or min(options)[0] > 0.8 * _estimate_cost(x.shape[0], axes, axis_index, axis, channels, filters):
        return None
    _, factor, axes[axis_index] = min(options)
    weights, mask = (
        _repeat_shifted(array, axis_index, axis.stride, factor) for array in (weights, get_mask(operation))
    )
    packed = emit_convolution(x, weights, mask, **build_window_attributes(axes))
    if packed is None:
        return None
    factors = tuple(factor if index == axis_index else 1 for index in range(len(axes)))
    return emit("unpack", packed, factors=factors, groups=1, starts=(0,) * len(axes), sizes=result.shape[1:-1])


@rule("fold_stride_into_channels", kinds=CONVOLUTIONS)
def fold_stride_into_channels(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a long strided convolution into space to depth and a stride-1 convolution, which Winograd supports."""
    if (weights := _get_ungrouped_weights(operation)) is None:
        return None
    x, axes, (channels, filters) = operation.inputs[0], get_window_axes(operation), weights.shape[-2:]
    axis_index = _find_column_axis(axes)
    axis, stride = axes[axis_index], axes[axis_index].stride
    arguments = (x.shape[0], axes, axis_index, axis, channels, filters)
    if stride == 1 or _estimate_unstrided_cost(*arguments) >= _estimate_cost(*arguments):
        return None
    axes[axis_index] = _remove_stride(axis)
    taps = axes[axis_index].taps
    pads = _make_axis_pads(
        axis_index + 1,
        x.ndim,
        (axis.padding_before, axes[axis_index].input_size * stride - axis.padding_before - axis.input_size),
    )
    folded_input = ops.pad(x, pads).reshape(
        x.shape[0], *(folded_axis.input_size for folded_axis in axes), channels * stride
    )
    tap_pads = _make_axis_pads(axis_index, x.ndim, (0, taps * stride - axis.taps))
    shape = (*(folded_axis.taps for folded_axis in axes), -1, filters)
    weights, mask = (np.pad(array, tap_pads).reshape(shape) for array in (weights, get_mask(operation)))
    return emit_convolution(folded_input, weights, mask, **build_window_attributes(axes))
