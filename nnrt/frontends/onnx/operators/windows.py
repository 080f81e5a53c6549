"""Lowers convolution and pooling to channels-last operations. The planner cancels the transposes between them."""

import math
from collections.abc import Sequence
from copy import replace
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.onnx.node import Node, register_lowering, require_static_ints
from nnrt.frontends.onnx.operators.common import to_channels_first, to_channels_last
from nnrt.frontends.onnx.operators.reduction import compute_lp_norm
from nnrt.graph import Dim, Shape, dims
from nnrt.ir.builder import require
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.operations.spatial import compute_same_padding, get_effective_kernel_size
from nnrt.ir.scalars import require_static_dim, to_dims
from nnrt.ir.tensor import Tensor

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


class WindowAxis(Struct, frozen=True):
    """The geometry of a sliding window along one spatial axis."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    pad_before: Dim
    pad_after: Dim

    @property
    def effective_kernel_size(self) -> Dim:
        return get_effective_kernel_size(self.taps, self.dilation)

    @property
    def output_size(self) -> Dim:
        return (self.size + self.pad_before + self.pad_after - self.effective_kernel_size) // self.stride + 1

    def distribute_padding(self, total: Dim, is_extra_at_end: bool) -> WindowAxis:
        half = total // 2
        return (
            replace(self, pad_before=half, pad_after=total - half)
            if is_extra_at_end
            else replace(self, pad_before=total - half, pad_after=half)
        )

    def apply_ceil_mode(self) -> WindowAxis:
        """Extend `pad_after` to cover a last, partial window, unless that window would start in the padding."""
        return replace(
            self,
            pad_after=dims.maximum(
                dims.minimum(self.pad_after + self.stride, self.effective_kernel_size) - 1, self.pad_after
            ),
        )

    def compute_tap_positions(self) -> Tensor:
        """Return the input coordinate of each tap, with shape (windows, taps)."""
        return ops.arange(self.output_size)[:, None] * self.stride + (
            ops.arange(self.taps) * self.dilation - self.pad_before
        )


def _read_window_axes(node: Node, sizes: Shape, window: Sequence[Dim]) -> list[WindowAxis]:
    rank, taps = len(sizes), [require_static_dim(size, "the shape of the filters") for size in window]
    strides, dilations = node.get("strides") or (1,) * rank, node.get("dilations") or (1,) * rank
    is_explicit = node.get_option("auto_pad", _AUTO_PADS, "NOTSET") in ("NOTSET", "")
    pads = node["pads"] if node.get("pads") and is_explicit else (0,) * 2 * rank  # `auto_pad` overrides `pads`.
    if list(node.get("kernel_shape") or taps) != taps:
        raise ModelError(f"expected kernel_shape={taps}, as in the weights, got {node['kernel_shape']}")
    if (
        not rank
        or {len(taps), len(strides), len(dilations), len(pads) / 2} != {rank}
        or min(*taps, *strides, *dilations) < 1
    ):
        raise ModelError(
            f"expected a positive kernel size, stride and dilation and two pads for each spatial axis of {sizes}, "
            f"got kernel_shape={taps}, strides={strides}, dilations={dilations} and pads={pads}"
        )
    return list(map(WindowAxis, sizes, taps, strides, dilations, pads[:rank], pads[rank:], strict=True))


def resolve_window_axes(node: Node, sizes: Shape, window: Sequence[Dim]) -> list[WindowAxis]:
    window_axes, auto_pad = _read_window_axes(node, sizes, window), node.get("auto_pad", "")
    if not auto_pad.startswith("SAME"):
        return window_axes
    return [
        axis.distribute_padding(
            compute_same_padding(axis.size, axis.effective_kernel_size, axis.stride), auto_pad == "SAME_UPPER"
        )
        for axis in window_axes
    ]


def _to_window_options(window_axes: list[WindowAxis]) -> dict[str, Any]:
    return {
        "strides": [axis.stride for axis in window_axes],
        "dilations": [axis.dilation for axis in window_axes],
        "pads": [(axis.pad_before, axis.pad_after) for axis in window_axes],
    }


def to_filters_last(weights: Tensor) -> Tensor:
    """Transpose `weights` from (filters, channels, *window) to (*window, channels, filters)."""
    return ops.permute_dims(weights, (*range(2, weights.ndim), 1, 0))


def convolve_channels_last(node: Node, x: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve channels-last `x` with (*window, channels, filters) `filters`, using the attributes of `node`."""
    window_axes = resolve_window_axes(node, x.shape[1:-1], filters.shape[:-2])
    return ops.conv(x, filters, bias, groups=node.get("group", 1), **_to_window_options(window_axes))


@register_lowering("Conv")
def lower_conv(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return to_channels_first(convolve_channels_last(node, to_channels_last(x), to_filters_last(weights), bias))


@register_lowering("ConvTranspose")
def _lower_conv_transpose(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    groups, (channels, filters_per_group, *window), rank = node["group"], weights.shape, x.ndim - 2
    grouped = weights.reshape(groups, channels // groups, filters_per_group, *window)
    filters = ops.permute_dims(grouped, (*range(3, 3 + rank), 1, 0, 2)).reshape(
        *window, channels // groups, groups * filters_per_group
    )
    output_sizes, extras = node.get("output_shape", ())[-rank:], node.get("output_padding") or (0,) * rank
    window_axes = []
    for axis, (window_axis, extra) in enumerate(zip(_read_window_axes(node, x.shape[2:], window), extras, strict=True)):
        if output_sizes or node["auto_pad"].startswith("SAME"):
            full_size = (window_axis.size - 1) * window_axis.stride + window_axis.effective_kernel_size + extra
            total = full_size - (output_sizes[axis] if output_sizes else window_axis.size * window_axis.stride)
            # If the requested size exceeds the full output, extend the output at its end.
            window_axis = window_axis.distribute_padding(dims.maximum(total, 0), node["auto_pad"] == "SAME_UPPER")
            extra -= dims.minimum(total, 0)
        window_axes.append(replace(window_axis, pad_after=window_axis.pad_after - extra))
    return to_channels_first(
        ops.conv_transpose(to_channels_last(x), filters, bias, groups=groups, **_to_window_options(window_axes))
    )


def _resolve_pool_axes(node: Node, x: Tensor) -> tuple[list[WindowAxis], list[WindowAxis]]:
    """Return the window axes with the node's declared padding, and with the extra padding of `ceil_mode`."""
    window_axes = resolve_window_axes(node, x.shape[2:], node["kernel_shape"])
    # The specification's text never rounds up under VALID, but its shape inference and ONNX Runtime do.
    rounds_up = node.get("ceil_mode") and not node["auto_pad"].startswith("SAME")
    return window_axes, [axis.apply_ceil_mode() for axis in window_axes] if rounds_up else window_axes


def _average_with_padding(x: Tensor, counted: list[WindowAxis], window_axes: list[WindowAxis]) -> Tensor:
    """Average-pool `x`. The padding of `counted` is included in the divisor, and further padding is not."""
    padded = ops.pad(to_channels_last(x), [(0, 0), *_to_window_options(counted)["pads"], (0, 0)])
    remaining_axes = [
        replace(axis, pad_before=0, pad_after=axis.pad_after - counted_axis.pad_after)
        for axis, counted_axis in zip(window_axes, counted, strict=True)
    ]
    return to_channels_first(
        ops.average_pool(padded, [axis.taps for axis in window_axes], **_to_window_options(remaining_axes))
    )


@register_lowering(
    "AveragePool", limits="`count_include_pad` with dilations and no pads, where `ceil_mode` adds a window"
)
def _lower_average_pool(node: Node, x: Tensor) -> Tensor:
    declared_axes, window_axes = _resolve_pool_axes(node, x)
    if node.get("count_include_pad"):
        # As in PyTorch and ONNX Runtime, the divisor excludes the part of a last window beyond the declared padding.
        # ONNX's conformance test for a dilated pool without pads includes it, so that case is rejected as ambiguous.
        is_ambiguous = any(axis.dilation > 1 for axis in declared_axes) and all(
            axis.pad_before == axis.pad_after == 0 for axis in declared_axes
        )
        if is_ambiguous and any(
            old.output_size != new.output_size for old, new in zip(declared_axes, window_axes, strict=True)
        ):
            raise UnsupportedError(
                "AveragePool with count_include_pad=1, dilations and no pads has no agreed result for the partial "
                "window that ceil_mode=1 adds"
            )
        return _average_with_padding(x, declared_axes, window_axes)
    return to_channels_first(
        ops.average_pool(to_channels_last(x), node["kernel_shape"], **_to_window_options(window_axes))
    )


@register_lowering("LpPool")
def _lower_lp_pool(node: Node, x: Tensor) -> Tensor:
    (_, window_axes), taps = _resolve_pool_axes(node, x), math.prod(node["kernel_shape"])
    return compute_lp_norm(
        x, node["p"], lambda powers: _average_with_padding(powers, window_axes, window_axes) * float(taps)
    )


def compute_tap_coordinates(window_axes: list[WindowAxis]) -> list[Tensor]:
    """Return the input coordinates of all taps along each spatial axis, with the flattened shape (windows, taps)."""
    rank, taps = len(window_axes), [window_axis.taps for window_axis in window_axes]
    counts = [window_axis.output_size for window_axis in window_axes]
    coordinates = []
    for axis, window_axis in enumerate(window_axes):
        expanded = ops.expand_dims(
            window_axis.compute_tap_positions(), [index for index in range(2 * rank) if index % rank != axis]
        )
        coordinates.append(ops.broadcast_to(expanded, counts + taps).reshape(dims.product(counts), math.prod(taps)))
    return coordinates


def flatten_coordinates(coordinates: Sequence[Tensor], sizes: Shape) -> tuple[Tensor, Tensor]:
    """Return the row-major indices of `coordinates`, with 0 for those outside `sizes`, and the in-bounds mask."""
    flat, in_bounds = ops.asarray(0), ops.asarray(True)
    for coordinate, size in zip(coordinates, sizes, strict=True):
        flat, in_bounds = flat * size + coordinate, in_bounds & (coordinate >= 0) & (coordinate < size)
    return ops.where(in_bounds, flat, 0), in_bounds


def _flatten_spatial_axes(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0] * x.shape[1], dims.product(x.shape[2:]))


@register_lowering("MaxPool")
def _lower_max_pool(node: Node, x: Tensor) -> list[Tensor]:
    _, window_axes = _resolve_pool_axes(node, x)
    maxima = to_channels_first(
        ops.max_pool(to_channels_last(x), node["kernel_shape"], **_to_window_options(window_axes))
    )
    if not node.has_output(1):
        return [maxima]
    coordinates, planes = compute_tap_coordinates(window_axes), _flatten_spatial_axes(x)
    flat_indices, in_bounds = flatten_coordinates(coordinates, x.shape[2:])
    tap_values = ops.take(planes, flat_indices, 1)
    is_maximum = in_bounds & ((tap_values == _flatten_spatial_axes(maxima)[..., None]) | ops.isnan(tap_values))
    if node["storage_order"]:
        flat_indices, _ = flatten_coordinates(coordinates[::-1], x.shape[2:][::-1])
    max_indices = flat_indices[ops.arange(flat_indices.shape[0]), ops.argmax(is_maximum.astype(np.uint8), -1)]
    return [maxima, (max_indices + ops.arange(planes.shape[0])[:, None] * planes.shape[1]).reshape(maxima.shape)]


@register_lowering("MaxUnpool")
def _lower_max_unpool(node: Node, x: Tensor, indices: Tensor, output_shape: Tensor | None = None) -> Tensor:
    window_axes = _read_window_axes(node, x.shape[2:], node["kernel_shape"])
    shape = (
        *x.shape[:2],
        *(
            (axis.size - 1) * axis.stride + axis.effective_kernel_size - axis.pad_before - axis.pad_after
            for axis in window_axes
        ),
    )
    if output_shape is not None:
        shape = tuple(to_dims(output_shape))
    flat_indices = require_nonnegative_indices(indices.reshape(indices.size))
    return ops.scatter(ops.zeros(dims.product(shape), x.dtype), flat_indices, x.reshape(x.size)).reshape(shape)


@register_lowering("Col2Im")
def _lower_col2im(node: Node, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    sizes, window = tuple(to_dims(image_shape)), require_static_ints(block_shape, "the shape of the blocks")
    flat_indices, in_bounds = flatten_coordinates(
        compute_tap_coordinates(resolve_window_axes(node, sizes, window)), sizes
    )
    (windows, taps), (batch, rows, block_count) = flat_indices.shape, x.shape
    require(dims.equal(block_count, windows), "expected {} blocks for 'image_shape', got {}", windows, block_count)
    blocks = x.reshape(batch * (rows // taps), taps, windows).T
    updates = ops.where(in_bounds[..., None], blocks, ops.zeros((), x.dtype)).reshape(
        flat_indices.size, blocks.shape[2]
    )
    image = ops.scatter(
        ops.zeros((dims.product(sizes), blocks.shape[2]), x.dtype),
        flat_indices.reshape(flat_indices.size),
        updates,
        "add",
    )
    return image.T.reshape(batch, rows // taps, *sizes)


@register_lowering("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _lower_global_pool(node: Node, x: Tensor) -> Tensor:
    image, axes = to_channels_last(x), tuple(range(1, x.ndim - 1))
    if "p" in node.attributes:
        return to_channels_first(compute_lp_norm(image, node["p"], lambda powers: ops.sum(powers, axes, keepdims=True)))
    reduce = ops.max if node.operation.kind == "GlobalMaxPool" else ops.mean
    return to_channels_first(reduce(image, axes, keepdims=True))
