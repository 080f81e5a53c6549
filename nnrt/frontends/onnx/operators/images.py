"""Lowers image operators: resizing, grid sampling, region pooling and non-maximum suppression."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends import composites
from nnrt.frontends.onnx.node import Node, pad_inputs, register_lowering
from nnrt.frontends.onnx.operators.common import promote_to_float, to_channels_first, to_channels_last
from nnrt.frontends.onnx.operators.windows import (
    compute_tap_coordinates,
    resolve_window_axes,
    to_filters_last,
)
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations.grid_sampling import grid_sample
from nnrt.ir.operations.suppression import non_max_suppression
from nnrt.ir.scalars import to_dim, to_dims
from nnrt.ir.shapes import normalize_axis, unify_sizes
from nnrt.ir.tensor import Tensor
from nnrt.ops.resizing import Ratio, resize

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}


@register_lowering("DepthToSpace")
def _lower_depth_to_space(node: Node, x: Tensor) -> Tensor:
    is_crd = node.map_attribute("mode", {"DCR": False, "CRD": True}, "DCR")
    return to_channels_first(ops.depth_to_space(to_channels_last(x), node["blocksize"], is_crd))


@register_lowering("SpaceToDepth")
def _lower_space_to_depth(node: Node, x: Tensor) -> Tensor:
    y = ops.space_to_depth(to_channels_last(x), node["blocksize"])
    if node.map_attribute("mode", {"DCR": False, "CRD": True}, "DCR"):
        y = y.reshape(*y.shape[:-1], node["blocksize"] ** 2, x.shape[1]).mT.reshape(y.shape)
    return to_channels_first(y)


def _split_scalars(x: Tensor) -> list[Tensor]:
    """Split `x` into scalars. Look through concatenations, so that constant elements remain constants."""
    if x.producer and x.producer.kind == "concat":
        return [value for part in x.producer.inputs for value in _split_scalars(part)]  # type: ignore[arg-type]
    return ops.unstack(x.reshape(x.size))


def _compute_scaled_size(size: Dim, scale: Tensor, rounding: float = 0) -> Dim:
    if scale.value is not None:
        numerator, denominator = float(scale.value).as_integer_ratio()
        require(numerator > 0, f"expected a positive scale, got {scale.value}")
        if denominator <= 64 and not rounding:  # The float product is exact, so the size can stay an expression.
            return size * numerator // denominator
    return to_dim((scale * size + rounding).astype(np.int64))


def _resize_channels_last(x: Tensor, sizes: dict[int, Dim], mode: str, **keywords: Any) -> Tensor:
    """Resize in channels-last layout, so that the transposes cancel with those of adjacent convolutions."""
    if x.ndim < 3:
        return resize(x, sizes, mode, **keywords)
    axis_map = {0: 0, 1: x.ndim - 1} | {axis: axis - 1 for axis in range(2, x.ndim)}
    options: dict[str, Any] = {
        name: {axis_map[axis]: axis_value for axis, axis_value in value.items()} if isinstance(value, dict) else value
        for name, value in {"sizes": sizes, **keywords}.items()
    }
    return to_channels_first(resize(to_channels_last(x), mode=mode, **options))


def _select_ratio(ratios: Sequence[Ratio], is_preferred: Callable[[Dim, Dim], Dim]) -> Ratio:
    """Return the extremum of `ratios` under the comparison `is_preferred`."""
    best = ratios[0]
    for ratio in ratios[1:]:
        condition = is_preferred(ratio.numerator * best.denominator, best.numerator * ratio.denominator)
        best = Ratio(*(dims.select(condition, new, old) for new, old in zip(ratio, best, strict=True)))
    return best


@register_lowering("Upsample")
def _lower_upsample(node: Node, x: Tensor, scales_input: Tensor | None = None) -> Tensor:
    scales = dict(
        zip(
            range(x.ndim),
            _split_scalars(ops.asarray(node["scales"]) if scales_input is None else scales_input),
            strict=True,
        )
    )
    sizes = {axis: _compute_scaled_size(x.shape[axis], scale) for axis, scale in scales.items()}
    return _resize_channels_last(
        x,
        sizes,
        node.map_attribute("mode", _MODES),
        scales=scales,
        coordinates="asymmetric",
        rounding="floor_unless_shrinking",
    )


@register_lowering("Resize")
def _lower_resize(node: Node, x: Tensor, *inputs: Tensor | None) -> Tensor:
    if node.version < 11:
        return _lower_upsample(node, x, *inputs)
    roi, scales_input, sizes_input = (
        None if operand is None or operand.size == 0 else operand for operand in pad_inputs(3, inputs)
    )
    axes = [normalize_axis(axis, x.ndim) for axis in node.get("axes") or range(x.ndim)]
    scales: dict[int, Tensor | Ratio] = {}
    if sizes_input is not None and scales_input is None:
        sizes = dict(zip(axes, to_dims(sizes_input), strict=True))
        policies = {"stretch": None, "not_larger": operator.lt, "not_smaller": operator.gt}
        if is_preferred := node.map_attribute("keep_aspect_ratio_policy", policies, "stretch"):
            ratio = _select_ratio([Ratio(sizes[axis], x.shape[axis]) for axis in axes], is_preferred)
            scale = ops.asarray(ratio.numerator, np.float32) / ratio.denominator
            sizes, scales = (
                {axis: _compute_scaled_size(x.shape[axis], scale, 0.5) for axis in axes},
                dict.fromkeys(axes, ratio),
            )
    elif scales_input is not None and sizes_input is None:
        axis_scales = dict(zip(axes, _split_scalars(scales_input), strict=True))
        sizes = {axis: _compute_scaled_size(x.shape[axis], scale) for axis, scale in axis_scales.items()}
        scales.update(axis_scales)
    else:
        raise ModelError(
            f"expected exactly one of 'scales' and 'sizes', got {'neither' if sizes_input is None else 'both'}"
        )
    coordinates, crops = node["coordinate_transformation_mode"], {}
    if roi is not None and coordinates == "tf_crop_and_resize":
        ends = _split_scalars(roi.astype(np.float32))
        crops = dict(zip(axes, zip(ends[: len(axes)], ends[len(axes) :], strict=True), strict=True))
    return _resize_channels_last(
        x,
        sizes,
        node.map_attribute("mode", _MODES),
        scales=scales,
        crops=crops,
        coordinates=coordinates,
        rounding=node["nearest_mode"],
        antialias=bool(node.get("antialias")),
        cubic_coefficient=node["cubic_coeff_a"],
        exclude_outside=bool(node["exclude_outside"]),
        outside_value=node["extrapolation_value"],
    )


@register_lowering("GridSample")
def _lower_grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    unify_sizes(grid.shape[-1], x.ndim - 2, "the numbers of coordinates and of spatial axes")
    images, grid, mode = to_channels_last(x), promote_to_float(grid), node.map_attribute("mode", _MODES)
    padding = node.get_option("padding_mode", ("zeros", "border", "reflection"))
    align_corners = bool(node["align_corners"])
    if x.ndim == 4 and x.dtype in (np.float16, np.float32) and grid.dtype == np.float32:
        points = grid.reshape(grid.shape[0], dims.product(grid.shape[1:-1]), 2)
        samples = grid_sample(promote_to_float(images), points, mode, padding, align_corners)
        samples = samples.reshape(*grid.shape[:-1], x.shape[1]).astype(x.dtype)
    else:
        samples = composites.sampling.expand_grid_sample(
            images, grid, mode=mode, padding=padding, align_corners=align_corners
        )
    return to_channels_first(samples)


@register_lowering("DeformConv")
def _lower_deform_conv(
    node: Node, x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    window_axes, offset_groups = resolve_window_axes(node, x.shape[2:], w.shape[2:]), node["offset_group"]
    (batch, channels, *sizes), bases = x.shape, compute_tap_coordinates(window_axes)
    windows, taps = bases[0].shape
    shifts = ops.unstack(offsets.reshape(batch * offset_groups, taps, len(sizes), windows), 2)
    positions = [promote_to_float(shift).mT + base for shift, base in zip(shifts, bases, strict=True)]
    samples = composites.sampling.sample_images(
        to_channels_last(x.reshape(batch * offset_groups, channels // offset_groups, *sizes)), positions, "linear"
    )
    if mask is not None:
        samples = samples * mask.reshape(batch * offset_groups, taps, windows).mT[..., None]
    # With one row of samples per window, the rest is an ordinary convolution.
    rows = ops.moveaxis(samples.reshape(batch, offset_groups, windows, taps, channels // offset_groups), 1, 3)
    filters = to_filters_last(w).reshape(1, taps, w.shape[1], w.shape[0])
    y = ops.conv(rows.reshape(batch, windows, taps, channels), filters, bias, groups=node["group"])
    return to_channels_first(y.reshape(batch, *(window_axis.output_size for window_axis in window_axes), w.shape[0]))


@register_lowering("RoiAlign")
def _lower_roi_align(node: Node, x: Tensor, boxes: Tensor, batches: Tensor) -> Tensor:
    conventions = {"half_pixel": True, "output_half_pixel": False}
    pooled = composites.regions.roi_align(
        to_channels_last(x),
        boxes * node["spatial_scale"],
        batches,
        (node["output_height"], node["output_width"]),
        samples=(node["sampling_ratio"],) * 2,
        half_pixel=node.map_attribute("coordinate_transformation_mode", conventions, "output_half_pixel"),
        mode=node.map_attribute("mode", {"avg": "average", "max": "max"}),
    )
    return to_channels_first(pooled)


@register_lowering("MaxRoiPool")
def _lower_max_roi_pool(node: Node, x: Tensor, rois: Tensor) -> Tensor:
    boxes, batches = rois[:, 1:] * node["spatial_scale"], rois[:, 0].astype(np.int64)
    return to_channels_first(composites.regions.roi_pool(to_channels_last(x), boxes, batches, node["pooled_shape"]))


@register_lowering("NonMaxSuppression")
def _lower_non_max_suppression(node: Node, boxes: Tensor, scores: Tensor, *inputs: Tensor | None) -> Tensor:
    max_box_count, iou_threshold, score_threshold = (
        None if x is None or x.size == 0 else x.reshape(()) for x in pad_inputs(3, inputs)
    )
    if node["center_point_box"]:  # A box with a negative size is empty.
        centers, half_sizes = boxes[..., :2], ops.maximum(boxes[..., 2:], 0) / 2
        boxes = ops.concat([centers - half_sizes, centers + half_sizes], -1)
    return non_max_suppression(
        boxes[:, None],
        scores,
        0 if max_box_count is None else to_dim(max_box_count),
        0.0 if iou_threshold is None else iou_threshold,
        -math.inf if score_threshold is None else score_threshold,
        is_score_inclusive=score_threshold is None,
    )
