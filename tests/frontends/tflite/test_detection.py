import numpy as np
import pytest
from flatbuffers import flexbuffers

import nnrt
from tests.frontends.tflite.comparison import LiteRT, RandomValues, assert_close, assert_matches_litert
from tests.frontends.tflite.writer import Graph, apply_operator, make_constant, make_input, write_model


@pytest.mark.parametrize("sigma", [None, 0.0, 0.4])
@pytest.mark.parametrize(
    "count, limit, threshold", [(40, 8, 0.1), (40, 50, 0.3), (5, 3, 2.0), (9, 0, 0.0), (0, 2, 0.0)]
)
def test_non_max_suppression_matches_litert(values, count, limit, threshold, sigma):
    boxes, scores = values.make_input((count, 4)), values.make_input((count,), low=0, high=1)
    inputs = boxes, scores, (make_input if limit == 8 else make_constant)(limit), 0.3, make_input(threshold)
    if sigma is None:
        assert_matches_litert(apply_operator("NON_MAX_SUPPRESSION_V4", *inputs, out=["int32", "int32"]))
    else:
        assert_matches_litert(
            apply_operator("NON_MAX_SUPPRESSION_V5", *inputs, sigma, out=["int32", "float32", "int32"])
        )


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("threshold", [-np.inf, 0.2, 0.9, 1.5])
@pytest.mark.parametrize("regular, per_box, background", [(False, 1, 1), (False, 2, 0), (True, 1, 1)])
def test_detection_post_process_matches_litert(regular, per_box, background, threshold, dtype):
    values = RandomValues(per_box)
    anchors = values.make_input((30, 4), dtype, 0.2, 0.8)
    anchors = make_constant(anchors.example, anchors.scale, anchors.zero_point)
    scores = values.make_input((1, 30, 3 + background), dtype, 0, 1)
    if dtype == "uint8":  # LiteRT does not define the order of a box's classes that have equal scores.
        scores = make_input(
            values.rng.permutation(256)[: scores.example.size].astype(dtype).reshape(scores.shape), 1 / 255
        )
    options = {
        "max_detections": 7,
        "max_classes_per_detection": per_box,
        "num_classes": 3,
        "detections_per_class": 3,
        "nms_score_threshold": threshold,
        "nms_iou_threshold": 0.4,
        "use_regular_nms": regular,
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
    }
    inputs, custom = (values.make_input((1, 30, 4), dtype), scores, anchors), bytes(flexbuffers.Dumps(options))
    graph = Graph(apply_operator("TFLite_Detection_PostProcess", *inputs, out=["float32"] * 4, custom=custom))
    expected = LiteRT(write_model(graph)).execute(graph.get_examples())
    for unwritten in expected[:3]:  # LiteRT leaves unused output rows uninitialized.
        unwritten[:, int(expected[3][0]) * per_box :] = 0
    assert_close(nnrt.Runtime(write_model(graph)).execute(graph.get_examples()), expected)


def test_box_with_nan_score_is_never_selected():
    boxes = make_input(np.float32([[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]))
    assert_matches_litert(
        apply_operator(
            "NON_MAX_SUPPRESSION_V4", boxes, make_input([0.5, np.nan, 0.7]), 3, 0.5, 0.0, out=["int32", "int32"]
        )
    )
