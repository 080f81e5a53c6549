"""Lowers NNAPI's object-detection operations: regions of interest, non-maximum suppression and keypoints.

A box is (x1, y1, x2, y2), except in DETECTION_POSTPROCESSING, where y comes first.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnrt import ops
from nnrt.frontends.composites import detection
from nnrt.frontends.composites.regions import roi_align, roi_pool
from nnrt.frontends.nnapi.node import Node, register_lowering
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ops import Tensor

_MAX_KEYPOINT_OFFSET = 1.5  # In pixels: a refined keypoint stays within the 3 x 3 patch of its fit.


def _get_ordered_boxes(node: Node) -> Tensor:
    boxes = node["boxes"]
    node.require_input("boxes", boxes[:, :2] <= boxes[:, 2:], "ordered so that x1 <= x2 and y1 <= y2")
    return boxes


def _get_regions(node: Node) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """Return the boxes in pixels of the feature map, their batch indices and the pooled size."""
    _, height, width, _ = node.get_raw("x").shape
    boxes = _get_ordered_boxes(node) * ops.stack(
        [1 / node.get_positive(f"stride_{axis}") for axis in ("width", "height") * 2]
    )
    node.require_input(
        "boxes", (boxes >= 0) & (boxes <= ops.asarray([width, height] * 2, np.float32)), "inside the image"
    )
    return boxes, node["batches"], (node.get_int("height"), node.get_int("width"))


@register_lowering("ROI_ALIGN")
def _lower_roi_align(node: Node) -> Tensor:
    samples = node.get_int("samples_height"), node.get_int("samples_width")
    return roi_align(node["x"], *_get_regions(node), samples=samples, extend_edges=True)


@register_lowering("ROI_POOLING")
def _lower_roi_pooling(node: Node) -> Tensor:
    return roi_pool(node.get_raw("x"), *_get_regions(node), fill=node.get_zero_point("x"))


def _apply_box_deltas(boxes: Tensor, deltas: Tensor, image_sizes: Tensor) -> Tensor:
    """Apply `deltas` to `boxes` and clip to the (height, width) `image_sizes`. All three broadcast."""
    low, high = boxes[..., :2], boxes[..., 2:]
    decoded = detection.decode_boxes(deltas, ops.concat([(low + high) / 2, high - low], -1), (1, 1, 1, 1))
    return ops.clip(decoded, 0, ops.take(image_sizes, [1, 0, 1, 0], -1))


@register_lowering("AXIS_ALIGNED_BBOX_TRANSFORM")
def _lower_bbox_transform(node: Node) -> Tensor:
    count, coordinates = node["deltas"].shape
    deltas = ops.reshape(node["deltas"], (count, coordinates // 4, 4))
    image_sizes = ops.take(node["image_sizes"], require_nonnegative_indices(node["batches"]))
    return _apply_box_deltas(_get_ordered_boxes(node)[:, None], deltas, image_sizes[:, None]).reshape(
        count, coordinates
    )


def _concatenate_image_results(
    count: Dim, process_image: Callable[[Dim], Sequence[Tensor]], empty_results: list[Tensor]
) -> list[Tensor]:
    """Call `process_image` for each of `count` images, and concatenate its results onto `empty_results`."""

    def append_image_results(image_index: Dim, accumulated: list[Tensor]) -> list[Tensor]:
        return [ops.concat(pair) for pair in zip(accumulated, process_image(image_index), strict=True)]

    return (
        empty_results
        if count == 0
        else build_counted_loop(count, append_image_results, empty_results, key=append_image_results)
    )


def _make_hard_nms_rules(node: Node, score_threshold: Tensor | float) -> detection.SuppressionRules:
    return detection.SuppressionRules(score_threshold, node["iou_threshold"], is_iou_inclusive=True)


def _suppress_with_kernel(node: Node, boxes: Tensor, scores: Tensor, limit: Dim) -> list[Tensor]:
    """Return the classes, indices and scores that one image of BOX_WITH_NMS_LIMIT selects."""
    iou_threshold, min_score = node["iou_threshold"], node["nms_score_threshold"]
    kernels: dict[int, Callable[[Tensor], Tensor]] = {
        0: lambda overlap: (overlap < iou_threshold).astype(np.float32),
        1: lambda overlap: ops.where(overlap < iou_threshold, 1, 1 - overlap),
        2: lambda overlap: ops.exp(-overlap * overlap / node["sigma"]),
    }
    decay = node.get_choice("kernel", kernels)
    # The hard kernel sets a score to 0, which removes the box only if `min_score` is positive.
    if decay is kernels[0] and min_score.value is not None and min_score.value > 0:
        rules = _make_hard_nms_rules(node, node["score_threshold"])
        results = labels, _, selected_scores = detection.suppress_each_class(boxes, scores, limit, rules)
        is_first_of_class = labels != ops.concat([[-1], labels])[:-1]  # It is selected before `min_score` applies.
        retained = ops.flatnonzero(is_first_of_class | (selected_scores >= min_score))
        return [ops.take(result, retained) for result in results]
    rules = detection.SuppressionRules(
        node["score_threshold"], math.inf, decay=decay, survives=lambda score: score >= min_score
    )
    return detection.suppress_each_class(boxes, scores, limit, rules)


@register_lowering("BOX_WITH_NMS_LIMIT")
def _lower_box_with_nms_limit(node: Node) -> list[Tensor]:
    """Class 0 is the background. Each image's boxes are ordered by class, then by descending score."""
    scores, batches = node["scores"], node["batches"]
    count, classes = scores.shape
    require(classes > 1, "expected at least 2 classes including the background, got {}", classes)
    unify_sizes(node["boxes"].shape[1], 4 * classes, "the actual and expected numbers of coordinates")
    boxes = ops.reshape(node["boxes"], (count, classes, 4))
    limit = dims.select(node.get_dim("limit") < 0, dims.MAX_SIZE, node.get_dim("limit"))
    positions = ops.arange(count)
    starts = ops.flatnonzero((positions == 0) | (batches != ops.take(batches, ops.maximum(positions - 1, 0))))
    boundaries = ops.concat([starts, [count]])

    def process_image(image_index: Dim) -> list[Tensor]:
        start = to_dim(boundaries[image_index])
        image_boxes, image_scores = (
            ops.moveaxis(ops.slice_axis(x, 0, start, to_dim(boundaries[image_index + 1]) - start)[:, 1:], 1, 0)
            for x in (boxes, scores)
        )
        labels, rows, selected_scores = _suppress_with_kernel(node, image_boxes, image_scores, limit)
        selected = ops.sort(ops.top_k(selected_scores, dims.minimum(limit, selected_scores.shape[0]))[1])
        return [ops.take(selected_scores, selected), ops.take(rows, selected) + start, ops.take(labels, selected) + 1]

    selected_scores, rows, labels = _concatenate_image_results(
        starts.shape[0], process_image, [ops.zeros((0,), dtype) for dtype in ("f4", "i8", "i8")]
    )
    return [selected_scores, boxes[rows, labels], labels, ops.take(batches, rows)]


@register_lowering("GENERATE_PROPOSALS")
def _lower_generate_proposals(node: Node) -> list[Tensor]:
    batch, height, width, anchor_count = node["scores"].shape
    sizes = (*node["deltas"].shape, node["anchors"].shape[0], node["image_sizes"].shape[0])
    for size, expected in zip(sizes, (batch, height, width, 4 * anchor_count, anchor_count, batch), strict=True):
        unify_sizes(size, expected, "the sizes of the deltas, anchors or image sizes and those that the scores imply")
    count = height * width * anchor_count
    scores, deltas = ops.reshape(node["scores"], (batch, count)), ops.reshape(node["deltas"], (batch, count, 4))
    is_x = np.array([1, 0, 1, 0], np.float32)
    x_shifts = (ops.arange(width).astype(np.float32) * node["stride_width"])[:, None, None] * is_x
    y_shifts = (ops.arange(height).astype(np.float32) * node["stride_height"])[:, None, None, None] * (1 - is_x)
    anchors = ops.reshape(node["anchors"] + (x_shifts + y_shifts), (count, 4))
    pre_nms_limit, post_nms_limit = (
        dims.select(node.get_dim(name) > 0, dims.minimum(node.get_dim(name), count), count)
        for name in ("limit_before", "limit_after")
    )

    def process_image(image_index: Dim) -> list[Tensor]:
        top_scores, order = ops.top_k(scores[image_index], pre_nms_limit)
        image_size = node["image_sizes"][image_index]
        boxes = _apply_box_deltas(ops.take(anchors, order), ops.take(deltas[image_index], order), image_size)
        extents = boxes[:, 2:] - boxes[:, :2]
        is_valid = ops.all((extents > node["min_size"]) & (boxes[:, :2] + extents / 2 < image_size[::-1]), 1)
        rules = _make_hard_nms_rules(node, -math.inf)
        rows, selected_scores = detection.non_max_suppression(
            boxes, ops.where(is_valid, top_scores, -math.inf), post_nms_limit, rules
        )
        return [selected_scores, ops.take(boxes, rows), ops.full(rows.shape, image_index, np.int32)]

    return _concatenate_image_results(
        batch, process_image, [ops.zeros((0,)), ops.zeros((0, 4)), ops.zeros((0,), np.int32)]
    )


@register_lowering("DETECTION_POSTPROCESSING")
def _lower_detection_postprocessing(node: Node) -> list[Tensor]:
    scales = [node.get_positive(f"scale_{name}") for name in ("y", "x", "height", "width")]
    boxes, scores = detection.decode_boxes(node["deltas"], node["anchors"], scales), node["scores"][:, :, 1:]
    require(scores.shape[2] > 0, "expected at least 1 class besides the background, got 0")
    is_regular, limit = node.get_bool("regular"), to_dim(node.get_positive("limit"))
    inner_limit = to_dim(node.get_positive("detections_per_class" if is_regular else "classes_per_detection"))
    capacity, rules = limit if is_regular else limit * inner_limit, _make_hard_nms_rules(node, node["score_threshold"])

    def process_image(image_index: Dim, _: list[Tensor]) -> list[Tensor]:
        detect = detection.detect_by_class if is_regular else detection.detect_by_box
        rows, labels, selected_scores = detect(boxes[image_index], scores[image_index], limit, inner_limit, rules)
        rows = rows if is_regular else ops.broadcast_to(rows[:, None], labels.shape)
        rows, labels, selected_scores = (x.reshape(x.size) for x in (rows, labels, selected_scores))
        results = [selected_scores, ops.take(boxes[image_index], rows), labels + node.get_bool("background_in_labels")]
        padded = [ops.update_slice(ops.zeros((capacity, *x.shape[1:]), x.dtype), x, (0,) * x.ndim) for x in results]
        return [*padded, ops.asarray(rows.shape[0])]

    return build_counted_loop(scores.shape[0], process_image, [], key=process_image)


@register_lowering("HEATMAP_MAX_KEYPOINT")
def _lower_heatmap_max_keypoint(node: Node) -> list[Tensor]:
    """Refine each heatmap's argmax to the peak of a quadratic fit to its 3 x 3 patch, reflected at the borders."""
    count, height, width, keypoints = node["x"].shape
    size, boxes = unify_sizes(height, width, "the height and width of the heatmaps"), _get_ordered_boxes(node)
    require(size >= 2, "expected a heatmap size of at least 2, got {}", size)
    unify_sizes(count, boxes.shape[0], "the numbers of heatmaps and of boxes")
    heatmaps = ops.reshape(node["x"], (count, size * size, keypoints))
    peak = ops.argmax(heatmaps, 1)
    row, column = peak // size, peak % size

    def get_neighbor(row_offset: int, column_offset: int) -> Tensor:
        y, x = (size - 1 - abs(size - 1 - abs(coordinate)) for coordinate in (row + row_offset, column + column_offset))
        return ops.take_along_axis(heatmaps, (y * size + x)[:, None], 1)[:, 0]

    slope_x, slope_y = (get_neighbor(0, 1) - get_neighbor(0, -1)) / 2, (get_neighbor(1, 0) - get_neighbor(-1, 0)) / 2
    xx, yy = (
        get_neighbor(0, -1) - 2 * get_neighbor(0, 0) + get_neighbor(0, 1),
        get_neighbor(-1, 0) - 2 * get_neighbor(0, 0) + get_neighbor(1, 0),
    )
    xy = (get_neighbor(1, 1) - get_neighbor(1, -1) - get_neighbor(-1, 1) + get_neighbor(-1, -1)) / 4
    determinant, tolerance = xx * yy - xy * xy, 1e-3 if node.outputs[0].operand.dtype == np.float16 else 1e-5
    is_flat = abs(determinant) < tolerance * (1 + xx * yy)
    dx, dy = (
        ops.where(is_flat, 0, n / determinant) for n in (xy * slope_y - yy * slope_x, xy * slope_x - xx * slope_y)
    )
    shrink = _MAX_KEYPOINT_OFFSET / ops.maximum(ops.maximum(abs(dx), abs(dy)), _MAX_KEYPOINT_OFFSET)
    dx, dy = dx * shrink, dy * shrink
    score = get_neighbor(0, 0) + slope_x * dx + slope_y * dy + (xx * dx * dx + yy * dy * dy) / 2 + xy * dx * dy
    coordinates = ops.stack([column + dx, row + dy], 2)
    low, high = boxes[:, None, :2], boxes[:, None, 2:]
    return [score, (coordinates + 0.5) / ops.asarray(size, np.float32) * (high - low) + low]
