"""NonMaxSuppression against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontends.onnx.comparison import GraphInput, check_node, make_float32


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize(
    "parameters",
    [
        [],
        [[-1]],
        [[5]],
        [[2**62], make_float32(0.5)],
        [GraphInput([40]), GraphInput(make_float32(0.25)), GraphInput(make_float32(0))],
    ],
    ids=["no limit", "negative limit", "no thresholds", "no score threshold", "run-time parameters"],
)
def test_suppression_matches_onnxruntime_with_ties_and_degenerate_boxes(parameters, center_point_box):
    random = np.random.default_rng(0)
    boxes = random.integers(-2, 6, (2, 150, 4)).astype("f4")
    scores = random.integers(-4, 5, (2, 3, 150)).astype("f4")
    boxes[0, :4] = np.where(np.eye(4), np.nan, boxes[0, :4])
    scores[:, :, 7] = -np.inf
    check_node("NonMaxSuppression", boxes, GraphInput(scores), *parameters, center_point_box=center_point_box)
