"""Rewrite rules that reduce the work of a convolution or a pool, or convert it to a form with a fast kernel."""

import functools
import math
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.devices.cpu.convolution.geometry import build_window_attributes, get_geometry, get_window_axes
from nnrt.devices.cpu.convolution.masks import CONVOLUTIONS, emit_convolution, get_mask
from nnrt.devices.cpu.convolution.upsample_reordering import has_upsampled_part
from nnrt.devices.cpu.matmul.epilogue import get_channel_values, match_sole_local_producer
from nnrt.devices.cpu.matmul.winograd_inner_product import is_inner_product_profitable
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.attributes import ConvAttributes, PadAttributes, TransposeAttributes
from nnrt.ir.builder import emit
from nnrt.ir.shapes import replace_axis
from nnrt.kernels import LANES
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule

_MAX_SPLIT_TAPS = 16
_MAX_MATMUL_POSITIONS = 32
_MIN_FOLDED_SCALE = 1e-12  # A smaller scale could make the scaled weights underflow.


def _emit_modified(operation: Operation, *inputs: Any, **attributes: Any) -> Any:
    """Emit a copy of `operation` with its leading inputs and the specified attributes replaced."""
    operands = [*map(ops.asarray, inputs), *operation.inputs[len(inputs) :]]
    return emit(operation.kind, *operands, **operation.attributes | attributes)


def _match_padding(x: Operand) -> tuple[Any, Any, list[Any]] | None:
    """Match a pad, optionally transposed or reshaped. Return a builder of the unpadded `x`, the value and the pads."""
    view = match_producer(x, "transpose", "reshape")
    pad = match_producer(view.inputs[0] if view else x, "pad")
    if not pad:
        return None
    inner, pads = pad.inputs[0], list(pad.get_attributes(PadAttributes)["pads"])
    value = get_uniform_value(pad.inputs[1])
    if not view:
        return lambda: inner, value, pads
    if view.kind == "transpose":
        return (
            lambda: _emit_modified(view, inner),
            value,
            [pads[axis] for axis in view.get_attributes(TransposeAttributes)["axes"]],
        )
    non_unit_axes = [axis for axis, size in enumerate(view.inputs[0].shape) if size != 1]
    if [view.inputs[0].shape[axis] for axis in non_unit_axes] != [
        size for size in x.shape if size != 1
    ] or 0 in inner.shape:
        return None
    remaining_axes = iter(non_unit_axes)
    sources = [None if size == 1 else next(remaining_axes) for size in x.shape]
    shape = [1 if axis is None else inner.shape[axis] for axis in sources]
    return lambda: ops.reshape(inner, shape), value, [(0, 0) if axis is None else pads[axis] for axis in sources]


@rule("fold_padding", kinds=(*CONVOLUTIONS, "pool"), requires=("pad",))
def fold_padding(operation: Operation, _: UseCounts) -> Any:
    """Rewrite an explicit pad before a convolution or a pool into that operation's `pads`."""
    x, attributes = operation.inputs[0], operation.attributes
    if x.dtype != np.float32 or not (padding := _match_padding(x)):
        return None
    build_unpadded, value, (batch, *pads, channels) = padding
    if (batch, channels) != ((0, 0), (0, 0)) or value != (-math.inf if attributes.get("function") == "max" else 0):
        return None
    total = tuple((a + c, b + d) for (a, b), (c, d) in zip(pads, attributes["pads"], strict=True))
    if attributes.get("function") != "average":
        return _emit_modified(operation, build_unpadded(), pads=total)
    # Explicit zeros count in the average's divisor, so this is a depthwise convolution.
    window, channel_count = attributes["window"], x.shape[-1]
    if (
        total != tuple(pads)
        or not isinstance(channel_count, int)
        or not 0 < math.prod(window) * channel_count <= 1 << 16
    ):
        return None
    weights = np.full((*window, 1, channel_count), 1 / math.prod(window), np.float32)
    geometry = {name: attributes[name] for name in ("strides", "dilations")}
    return ops.conv(build_unpadded(), weights, groups=channel_count, pads=total, **geometry)


@rule("drop_padding_taps", kinds=CONVOLUTIONS)
def drop_padding_taps(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a convolution whose first or last taps read only padding into one without those taps."""
    (x, filters), axes = operation.inputs, get_window_axes(operation)
    tap_slices = [slice(None)] * len(axes)
    for axis_index, axis in enumerate(axes):
        if (
            isinstance(axis.input_size, int)
            and isinstance(axis.output_size, int)
            and isinstance(axis.padding_before, int)
        ):
            first = max(-(((axis.output_size - 1) * axis.stride - axis.padding_before) // axis.dilation), 0)
            end = min((axis.input_size - 1 + axis.padding_before) // axis.dilation + 1, axis.taps)
            before = axis.padding_before - first * axis.dilation
            if 0 < end - first < axis.taps and before >= 0:
                tap_slices[axis_index], axes[axis_index] = (
                    slice(first, end),
                    axis.replace(taps=end - first, padding_before=before),
                )
    if filters.value is None or tap_slices == [slice(None)] * len(axes):
        return None
    attributes = (
        operation.attributes
        | build_window_attributes(axes)
        | {"strides": operation.get_attributes(ConvAttributes)["strides"]}
    )
    return emit_convolution(x, filters.value[tuple(tap_slices)], get_mask(operation)[tuple(tap_slices)], **attributes)


@rule("fold_input_scale", kinds=CONVOLUTIONS)
def fold_input_scale(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite conv(x * scale, w), for a constant per-channel scale, into conv(x, w * scale).

    A shift is not folded, since inputs that it nearly cancels would lose precision.
    """
    (x, filters), groups = operation.inputs, operation.get_attributes(ConvAttributes)["groups"]
    producer = match_sole_local_producer(x, uses, "multiply")
    if not producer or filters.value is None or x.dtype != np.float32 or producer.inputs[0].shape != x.shape:
        return None
    values = get_channel_values(producer.inputs[1], x.shape[-1])
    if values is None or not filters.value.size or np.abs(values).min() < _MIN_FOLDED_SCALE:
        return None
    with np.errstate(all="ignore"):
        scaled = filters.value * np.repeat(values.reshape(groups, -1).T, filters.value.shape[-1] // groups, 1)
    return _emit_modified(operation, producer.inputs[0], scaled) if np.isfinite(scaled).all() else None


@rule("split_3d_window", kinds=(*CONVOLUTIONS, "pool"))
def split_3d_window(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a 3-D or higher convolution into a sum over its first axis's taps, and such a pool into two pools."""
    (x, *filters), (result,), attributes = operation.inputs, operation.outputs, operation.attributes
    if x.dtype != np.float32 or x.ndim < 5 or not dims.is_static([operand.shape for operand in filters]):
        return None
    axis = get_window_axes(operation)[0]
    if get_geometry(operation) or (axis.taps > _MAX_SPLIT_TAPS and operation.kind != "masked_conv"):
        return None
    inner_attributes = {
        name: attributes[name][1:] for name in ("strides", "dilations", "pads", "window") if name in attributes
    }
    if not filters:
        pooled_images = _emit_modified(
            operation, ops.reshape(x, (x.shape[0] * axis.input_size, *x.shape[2:])), **inner_attributes
        )
        flattened = pooled_images.reshape(x.shape[0], axis.input_size, dims.product(pooled_images.shape[1:]))
        return _emit_modified(
            operation, flattened, **{name: attributes[name][:1] for name in inner_attributes}
        ).reshape(result.shape)
    padded = ops.pad(x, [(0, 0), attributes["pads"][0], *[(0, 0)] * (x.ndim - 2)])
    tap_inputs = (
        ops.slice_axis(padded, 1, tap * axis.dilation, axis.output_size, axis.stride) for tap in range(axis.taps)
    )
    images = (tap_input.reshape(x.shape[0] * axis.output_size, *x.shape[2:]) for tap_input in tap_inputs)
    if operation.kind == "masked_conv":
        slices = zip(images, np.asarray(filters[0].value), get_mask(operation), strict=True)
        parts = (emit_convolution(*arguments, **attributes | inner_attributes) for arguments in slices)
    else:
        parts = (
            _emit_modified(operation, *pair, **inner_attributes)
            for pair in zip(images, ops.unstack(filters[0]), strict=True)
        )
    return functools.reduce(ops.add, parts).reshape(result.shape)


@rule(
    "hoist_elementwise_above_reshape",
    kinds=("add", "subtract", "multiply", "minimum", "maximum"),
    requires=("reshape",),
)
def hoist_elementwise_above_reshape(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite f(reshape(conv), constant) into reshape(f(conv, constant)), so that f can fuse into the convolution."""
    (x, other), (result,) = operation.inputs, operation.outputs
    reshape = match_sole_local_producer(x, uses, "reshape")
    if not reshape or x.shape != result.shape or reshape.inputs[0].shape[-1:] != x.shape[-1:] or not x.ndim:
        return None
    source = reshape.inputs[0]
    for _ in range(_MAX_SPLIT_TAPS):
        if producer := match_producer(source, *hoist_elementwise_above_reshape.kinds):
            source = producer.inputs[0]
    if not match_producer(source, *CONVOLUTIONS) or get_channel_values(other, x.shape[-1]) is None:
        return None
    return emit(operation.kind, reshape.inputs[0], ops.reshape(other, -1)).reshape(x.shape)


@rule("replace_depthwise_with_multiply", kinds=("conv",))
def replace_depthwise_with_multiply(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a 1x1 depthwise convolution into a per-channel multiplication.

    Converters write a batch normalization that follows an activation in this form.
    """
    (x, filters), (result,) = operation.inputs, operation.outputs
    is_scale = (
        x.shape == result.shape and filters.size == x.shape[-1] == operation.get_attributes(ConvAttributes)["groups"]
    )
    if not is_scale or x.dtype != np.float32 or not all(axis.is_pointwise for axis in get_window_axes(operation)):
        return None
    return x * ops.reshape(filters, -1)


@rule("widen_groups", kinds=CONVOLUTIONS)
def widen_groups(operation: Operation, _: UseCounts) -> Any:
    """Rewrite groups with less than a vector of filters into a depthwise convolution or block-diagonal groups."""
    (x, filters), groups = operation.inputs, operation.get_attributes(ConvAttributes)["groups"]
    if groups == 1 or x.dtype != np.float32 or not dims.is_static(filters.shape) or 0 in filters.shape:
        return None
    channels, filter_count = filters.shape[-2], filters.shape[-1] // groups
    assert isinstance(channels, int) and isinstance(filter_count, int)
    if channels == 1 and 1 < filter_count < LANES:
        repeated = ops.broadcast_to(ops.expand_dims(x, -1), (*x.shape, filter_count))
        return _emit_modified(
            operation,
            repeated.reshape(replace_axis(x.shape, x.ndim - 1, groups * filter_count)),
            groups=groups * filter_count,
        )
    merge_count = max(
        size for size in range(1, LANES + 1) if size == 1 or (groups % size == 0 and size * filter_count <= LANES)
    )
    if channels == 1 or merge_count == 1 or filters.value is None or not isinstance(x.shape[-1], int):
        return None
    weights, mask = (_merge_groups(array, groups, merge_count) for array in (filters.value, get_mask(operation)))
    return emit_convolution(x, weights, mask, **operation.attributes | {"groups": groups // merge_count})


def _merge_groups(filters: np.ndarray, groups: int, merge_count: int) -> np.ndarray:
    """Return block-diagonal filters in which every `merge_count` consecutive groups form one."""
    *window, channels, filter_count = filters.shape
    by_group = filters.reshape(-1, channels, groups // merge_count, merge_count, filter_count // groups)
    diagonal = np.zeros((len(by_group), merge_count, *by_group.shape[1:]), filters.dtype)
    for index in range(merge_count):
        diagonal[:, index, :, :, index] = by_group[..., index, :]
    return diagonal.reshape(*window, merge_count * channels, filter_count)


@rule("replace_conv_with_matmul", kinds=("conv",))
def replace_conv_with_matmul(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a pointwise convolution, or one whose window is the entire input, into a matrix multiplication.

    Pointwise convolutions of images with few channels remain, so that they can join depth-first groups.
    """
    (x, filters), (result,) = operation.inputs, operation.outputs
    if (
        operation.get_attributes(ConvAttributes)["groups"] > 1
        or x.dtype != np.float32
        or not dims.is_static(filters.shape)
    ):
        return None
    axes, depth, filter_count = get_window_axes(operation), dims.product(filters.shape[:-1]), filters.shape[-1]
    assert isinstance(depth, int) and isinstance(filter_count, int)
    is_global = all(
        (axis.output_size, axis.taps, axis.dilation, axis.padding_before) == (1, axis.input_size, 1, 0) for axis in axes
    )
    if not is_global and not all(axis.is_pointwise for axis in axes):
        return None
    is_image = sum(axis.input_size != 1 for axis in axes) == 2 and not dims.is_provably_true(
        dims.product(x.shape[1:-1]) <= _MAX_MATMUL_POSITIONS
    )
    is_image &= has_upsampled_part(x) or not is_inner_product_profitable(
        dims.product(x.shape[:-1]), depth, filter_count
    )
    if is_global or not (is_image and filters.value is not None):
        return ops.reshape(x, (*result.shape[:-1], depth)) @ ops.reshape(filters, (depth, filter_count))
    return None
