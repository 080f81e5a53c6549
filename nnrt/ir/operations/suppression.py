"""Greedy non-maximum suppression."""

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, dims
from nnrt.ir.attributes import SuppressionAttributes
from nnrt.ir.builder import create_symbolic_size, emit, require
from nnrt.ir.operations.creation import TensorLike, asarray, zeros
from nnrt.ir.operations.movement import reshape
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

_MAX_BOX_COUNT = 2**31 - 1


def _infer_suppression(boxes: Operand, scores: Operand, *thresholds: Operand, limit: Dim, **_: bool) -> TensorType:
    if (boxes.ndim, scores.ndim) != (4, 3):
        raise ModelError(f"expected boxes of rank 4 and scores of rank 3, got {boxes.shape} and {scores.shape}")
    if any(x.dtype != np.float32 for x in (boxes, scores, *thresholds)) or any(x.ndim for x in thresholds):
        raise ModelError("expected float32 boxes and scores, and float32 scalar thresholds")
    unify_sizes(boxes.shape[0], scores.shape[0], "the batch sizes of the boxes and of the scores")
    if boxes.shape[1] != 1:
        unify_sizes(boxes.shape[1], scores.shape[1], "the class counts of the boxes and of the scores")
    box_count = unify_sizes(boxes.shape[2], scores.shape[2], "the numbers of boxes and of scores")
    unify_sizes(boxes.shape[3], 4, "the actual and expected numbers of a box's coordinates")
    require(box_count <= _MAX_BOX_COUNT, f"expected at most {_MAX_BOX_COUNT} boxes, got {{}}", box_count)
    require(limit >= 0, "expected limit >= 0, got {}", limit)
    return np.dtype(np.int64), (create_symbolic_size(), 3)


def _compute_iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the IoU of `box` with each of `others`. Each is (low, low, high, high)."""
    lows = np.maximum(box[:2], others[:, :2])
    highs = np.minimum(box[2:], others[:, 2:])
    intersections = (highs - lows).clip(0).prod(1)
    iou = intersections / ((others[:, 2:] - others[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - intersections)
    return np.where(iou > 0, iou, 0)


def _evaluate_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    iou_threshold: np.ndarray,
    score_threshold: np.ndarray,
    *,
    limit: int,
    is_iou_inclusive: bool,
    is_score_inclusive: bool,
) -> np.ndarray:
    lows = np.minimum(boxes[..., :2], boxes[..., 2:])
    highs = np.maximum(boxes[..., :2], boxes[..., 2:])
    boxes = np.concatenate([lows, highs], -1)
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    is_candidate = scores >= score_threshold if is_score_inclusive else scores > score_threshold
    selected = []
    for row in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[row], kind="stable")
        order = order[is_candidate[row][order]]
        for _ in range(limit):
            if not order.size:
                break
            selected.append((*row, order[0]))
            iou = _compute_iou(boxes[row][order[0]], boxes[row][order[1:]])
            order = order[1:][~(iou >= iou_threshold if is_iou_inclusive else iou > iou_threshold)]
    return np.array(selected, np.int64).reshape(-1, 3)


define_operation(
    "non_max_suppression",
    _infer_suppression,
    _evaluate_suppression,
    attributes=SuppressionAttributes,
    is_foldable=False,
    description="(boxes, scores, iou_threshold, score_threshold): the image, class and index of up to `limit` boxes "
    "per class, by greedy non-maximum suppression.",
)


def non_max_suppression(
    boxes: TensorLike,
    scores: TensorLike,
    limit: Dim,
    iou_threshold: TensorLike,
    score_threshold: TensorLike,
    *,
    is_iou_inclusive: bool = False,
    is_score_inclusive: bool = False,
) -> Tensor:
    """Return an int64 row (image, class, index) for each selected box, by image, class, descending score and index.

    `scores` is (images, classes, n), and `boxes` is (images, 1 or classes, n, 4). A box is two opposite corners.
    A box is selected if its score exceeds `score_threshold`, and its intersection over union (IoU) with no selected
    box of its class exceeds `iou_threshold`. An inclusive threshold also counts as exceeded by an equal value.
    A NaN score is never selected. A box whose area is zero, infinite or NaN has an IoU of 0 with every box.
    """
    boxes, scores = asarray(boxes, np.float32), asarray(scores, np.float32)
    if dims.is_provably_true(limit <= 0):
        return zeros((0, 3), np.int64)
    return emit(
        "non_max_suppression",
        boxes,
        scores,
        *(reshape(asarray(threshold, np.float32), ()) for threshold in (iou_threshold, score_threshold)),
        limit=dims.maximum(limit, 0),
        is_iou_inclusive=is_iou_inclusive,
        is_score_inclusive=is_score_inclusive,
    )
