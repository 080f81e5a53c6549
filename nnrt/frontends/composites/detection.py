"""Non-maximum suppression, and the post-processing of single-shot detectors.

A box is two opposite corners, (a1, b1, a2, b2), where a and b are y and x in either order.
Among equal scores, the lower index comes first.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.errors import ModelError
from nnrt.graph import Dim, dims
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations import reduction, suppression
from nnrt.ir.operations.creation import TensorLike, arange, asarray, full, zeros
from nnrt.ir.operations.indexing import take
from nnrt.ir.operations.loops import build_counted_loop, build_while
from nnrt.ir.operations.movement import concat, reshape, slice_axis, stack, unstack
from nnrt.ir.operations.searching import flatnonzero, top_k
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor


class SuppressionRules(Struct, frozen=True):
    """The parameters of non-maximum suppression. Formats differ on whether a value equal to a threshold exceeds it."""

    score_threshold: TensorLike
    """A box is a candidate if its score exceeds this."""
    iou_threshold: TensorLike
    """A box is suppressed if its intersection over union (IoU) with a selected box exceeds this."""
    is_score_inclusive: bool = False
    is_iou_inclusive: bool = False
    decay: Callable[[Tensor], Tensor] | None = None
    """Soft-NMS: the factor by which this IoU scales a box's score. It makes the suppression a loop."""
    survives: Callable[[Tensor], Tensor] | None = None
    """Whether a score meets the threshold after decay, where that differs from `is_candidate`."""

    def is_candidate(self, scores: Tensor) -> Tensor:
        return scores >= self.score_threshold if self.is_score_inclusive else scores > self.score_threshold

    def is_suppressed(self, iou: Tensor) -> Tensor:
        return iou >= self.iou_threshold if self.is_iou_inclusive else iou > self.iou_threshold


def non_max_suppression(boxes: Tensor, scores: Tensor, limit: Dim, rules: SuppressionRules) -> list[Tensor]:
    """Return the int64 indices of up to `limit` of the (n, 4) `boxes`, best first, and their decayed float32 scores."""
    if boxes.ndim != 2 or scores.ndim != 1:
        raise ModelError(f"expected boxes of shape (n, 4) and n scores, got {boxes.shape} and {scores.shape}")
    if rules.decay:
        return _suppress_in_loop(boxes, scores, limit, rules)
    return suppress_each_class(boxes, scores[None], limit, rules)[1:]


def suppress_each_class(boxes: Tensor, scores: Tensor, limit: Dim, rules: SuppressionRules) -> list[Tensor]:
    """Run NMS per class. Return the classes, indices and scores of up to `limit` boxes per class, in class order.

    `scores` is (classes, n). `boxes` is (n, 4), or (classes, n, 4) for per-class boxes.
    """
    if rules.decay:
        return _suppress_each_class_in_loop(boxes, scores, limit, rules)
    selected = suppression.non_max_suppression(
        boxes[None] if boxes.ndim == 3 else boxes[None, None],
        scores[None],
        limit,
        rules.iou_threshold,
        rules.score_threshold,
        is_iou_inclusive=rules.is_iou_inclusive,
        is_score_inclusive=rules.is_score_inclusive,
    )
    _, classes, indices = unstack(selected, 1)
    return [classes, indices, asarray(scores, np.float32)[classes, indices]]


def expand_suppression(
    boxes: Tensor, scores: Tensor, iou_threshold: Tensor, score_threshold: Tensor, *, limit: Dim, **options: Any
) -> Tensor:
    """Compute the core operation `non_max_suppression` with loops."""
    rules = SuppressionRules(score_threshold, iou_threshold, **options)

    def suppress_image(image_index: Dim, selected: list[Tensor]) -> list[Tensor]:
        image_boxes = boxes[image_index, 0] if boxes.shape[1] == 1 else boxes[image_index]
        classes, indices, _ = _suppress_each_class_in_loop(image_boxes, scores[image_index], limit, rules)
        return [concat([selected[0], stack([full(indices.shape, image_index, np.int64), classes, indices], 1)])]

    empty_result = zeros((0, 3), np.int64)
    if scores.shape[0] == 0:
        return empty_result
    return build_counted_loop(scores.shape[0], suppress_image, [empty_result], key=suppress_image)[0]


def _suppress_in_loop(boxes: Tensor, scores: Tensor, limit: Dim, rules: SuppressionRules) -> list[Tensor]:
    """Select one box per iteration, and update the scores of all others."""
    unify_sizes(boxes.shape[0], scores.shape[0], "the numbers of boxes and of scores")
    scores = asarray(scores, np.float32)
    candidates = flatnonzero(rules.is_candidate(scores))
    if candidates.shape[0] == 0 or dims.is_provably_true(limit <= 0):
        return [zeros((0,), np.int64), zeros((0,))]
    compute_iou = _make_iou_function(asarray(take(reshape(boxes, (boxes.shape[0], 4)), candidates), np.float32))
    positions = arange(candidates.shape[0])

    def has_candidates(carries: list[Tensor]) -> Tensor:
        count, remaining = carries
        return (count < limit) & (reduction.max(remaining) > -math.inf)

    def select_best_box(carries: list[Tensor]) -> list[Tensor]:
        """Select the best remaining box. Selected and suppressed boxes have the score -inf."""
        count, remaining = carries
        best = reduction.argmax(remaining, 0)
        overlap, decayed = compute_iou(best), remaining
        is_retained = (positions != best) & ~rules.is_suppressed(overlap)
        if rules.decay:
            decayed = remaining * rules.decay(overlap)
            is_retained = is_retained & (rules.survives or rules.is_candidate)(decayed) & (remaining > -math.inf)
        return [count + 1, ew.where(is_retained, decayed, -math.inf), take(candidates, best), take(remaining, best)]

    initial = ew.maximum(take(scores, candidates), float(np.finfo(np.float32).min))
    return build_while(has_candidates, select_best_box, [0, initial], key=select_best_box)[-2:]


def _make_iou_function(boxes: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that computes the IoU of box `index` with all `boxes`. An empty box has IoU 0."""
    a1, b1, a2, b2 = unstack(boxes, 1)
    spans = [(ew.minimum(start, end), ew.maximum(start, end)) for start, end in ((a1, a2), (b1, b2))]
    areas = (spans[0][1] - spans[0][0]) * (spans[1][1] - spans[1][0])

    def compute_iou(index: Tensor) -> Tensor:
        a, b = (
            ew.maximum(ew.minimum(high, take(high, index)) - ew.maximum(low, take(low, index)), 0)
            for low, high in spans
        )
        intersection = a * b
        iou = intersection / (areas + take(areas, index) - intersection)
        return ew.where(iou > 0, iou, 0)

    return compute_iou


def _suppress_each_class_in_loop(boxes: Tensor, scores: Tensor, limit: Dim, rules: SuppressionRules) -> list[Tensor]:
    def suppress_class(class_index: Dim, accumulated: list[Tensor]) -> list[Tensor]:
        class_boxes = boxes[class_index] if boxes.ndim == 3 else boxes
        indices, selected_scores = _suppress_in_loop(class_boxes, scores[class_index], limit, rules)
        class_results = (full(indices.shape, class_index, np.int64), indices, selected_scores)
        return [concat(pair) for pair in zip(accumulated, class_results, strict=True)]

    empty_results = [zeros((0,), np.int64), zeros((0,), np.int64), zeros((0,))]
    return (
        empty_results
        if scores.shape[0] == 0
        else build_counted_loop(scores.shape[0], suppress_class, empty_results, key=suppress_class)
    )


def decode_boxes(encodings: Tensor, anchors: Tensor, scales: Sequence[TensorLike]) -> Tensor:
    """Decode (..., n, 4 or more) `encodings` relative to `anchors` into corners.

    `encodings`, `anchors` and `scales` are ordered y, x, height, width.
    """
    offsets = slice_axis(encodings, -1, 0, 4) / concat([reshape(asarray(s, encodings.dtype), (1,)) for s in scales])
    sizes = slice_axis(anchors, -1, 2, 2)
    centers = slice_axis(offsets, -1, 0, 2) * sizes + slice_axis(anchors, -1, 0, 2)
    half_sizes = ew.exp(slice_axis(offsets, -1, 2, 2)) * sizes * 0.5
    return concat([centers - half_sizes, centers + half_sizes], -1)


def detect_by_class(
    boxes: Tensor, scores: Tensor, limit: Dim, class_limit: Dim, rules: SuppressionRules
) -> list[Tensor]:
    """Return the indices, classes and scores of the top `limit` detections after per-class NMS.

    `scores` is (n, classes).
    """
    classes, indices, selected_scores = suppress_each_class(boxes, scores.T, class_limit, rules)
    best_scores, order = top_k(selected_scores, dims.minimum(limit, selected_scores.shape[0]))
    return [take(indices, order), take(classes, order), best_scores]


def detect_by_box(
    boxes: Tensor, scores: Tensor, limit: Dim, classes_per_box: Dim, rules: SuppressionRules
) -> list[Tensor]:
    """Run NMS on each box's maximum score. Return up to `limit` indices, and those boxes' top classes and scores.

    `scores` is (n, classes). The last two results have a row for each box.
    """
    indices, _ = non_max_suppression(boxes, reduction.max(scores, 1), limit, rules)
    best_scores, classes = top_k(take(scores, indices), dims.minimum(classes_per_box, scores.shape[1]))
    return [indices, classes, best_scores]
