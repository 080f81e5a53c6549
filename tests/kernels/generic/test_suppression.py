"""The kernels of non-maximum suppression, against the NumPy definition."""

import numpy as np
import pytest

import nnrt
from nnrt.ir.operations.suppression import non_max_suppression
from tests.support import check_function, trace_function


def generate_boxes(random, shape, max_size):
    """Return boxes with integer corners in any order, so that empty boxes and IoUs of exactly 0.5 occur."""
    corners = random.integers(0, 8 * max_size, (*shape, 2))
    return np.concatenate([corners, corners + random.integers(-max_size, max_size + 1, (*shape, 2))], -1).astype("f4")


@pytest.mark.parametrize("is_inclusive", [False, True])
@pytest.mark.parametrize("box_set_count", [1, 3])
@pytest.mark.parametrize(("box_count", "limit"), [(0, 4), (1, 4), (63, 100), (64, 5), (200, 40), (1500, 10)])
def test_suppression_matches_numpy_with_ties_and_non_finite_values(box_count, limit, box_set_count, is_inclusive):
    random = np.random.default_rng(box_count)
    boxes, scores = generate_boxes(random, (2, box_set_count, box_count), 3), random.integers(-9, 9, (2, 3, box_count))
    boxes, scores = (
        np.where(random.random(x.shape) < 0.02, random.choice([np.nan, np.inf, -np.inf, -0.0], x.shape), x).astype("f4")
        for x in (boxes, scores)
    )

    def suppress(boxes, scores):
        options = {"is_iou_inclusive": is_inclusive, "is_score_inclusive": is_inclusive}
        thresholds = [(0.5, 0.0), (0.0, -np.inf), (1.0, 8.0), (-1.0, 0.0), (np.nan, 3.0), (0.5, np.nan)]
        return [non_max_suppression(boxes, scores, limit, *pair, **options) for pair in thresholds]

    check_function(suppress, boxes, scores, symbolic=is_inclusive)


@pytest.mark.parametrize("limit", [30, 600, 2**40])
@pytest.mark.parametrize("layout", ["uniform", "diagonal", "column", "duplicates"])
def test_batches_and_buckets_do_not_affect_the_result(layout, limit):
    random = np.random.default_rng(0)
    boxes, scores = generate_boxes(random, (1, 1, 2000), 20), random.random((1, 2, 2000), "f4")
    if layout == "diagonal":
        boxes += 200 * random.integers(0, 9, (2000, 1))
    elif layout == "column":
        boxes[..., 0], boxes[..., 2] = 0, 1
    elif layout == "duplicates":  # Every batch is exhausted before the limit is reached.
        boxes = boxes[:, :, random.integers(0, 25, 2000)]
    iou_threshold = 0.9 if layout == "column" else 0.3
    check_function(lambda *inputs: non_max_suppression(*inputs, limit, iou_threshold, 0.1), boxes, scores, threads=2)


def test_suppression_of_one_class_stops_at_the_timeout():
    # The boxes intersect but suppress nothing, so 2e10 pairs would be tested.
    boxes, scores = np.tile(np.float32([0, 0, 1, 1]), (1, 1, 200_000, 1)), np.ones((1, 1, 200_000), "f4")
    model = trace_function(lambda *inputs: non_max_suppression(*inputs, 200_000, 1.0, 0.0), boxes, scores)
    runtime = nnrt.Runtime(model, threads=1)
    with pytest.raises(nnrt.DeadlineError):
        runtime.execute([boxes, scores], timeout=0.5)
