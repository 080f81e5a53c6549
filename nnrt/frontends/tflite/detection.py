"""Lowerings of non-maximum suppression and SSD post-processing. Outputs are zero-padded to their maximum size."""

import math

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.composites.detection import (
    SuppressionRules,
    decode_boxes,
    detect_by_box,
    detect_by_class,
    non_max_suppression,
)
from nnrt.frontends.tflite.lowering import Node, register_lowering
from nnrt.graph import Dim
from nnrt.ir.builder import make_dims_tensor, require
from nnrt.ops import Tensor


def _pad_to_sizes(x: Tensor, *sizes: Dim) -> Tensor:
    """Zero-pad the leading axes of `x` to `sizes`."""
    pads = [(0, padded_size - size) for padded_size, size in zip(sizes, x.shape, strict=False)]
    return ops.pad(x, pads + [(0, 0)] * (x.ndim - len(sizes)))


def _lower_suppression(node: Node, sigma: Tensor | None) -> list[Tensor]:
    limit, overlap_threshold, score_threshold = node.get_dim(2), node[3].reshape(()), node[4].reshape(())
    require(limit >= 0, "expected max_output_size >= 0, got {}", limit)
    decay = None if sigma is None else lambda iou: ops.exp(ops.where(sigma > 0, -0.5 / sigma, 0) * iou * iou)
    rules = SuppressionRules(score_threshold, overlap_threshold, is_iou_inclusive=True, decay=decay)
    indices, scores = non_max_suppression(node[0], node[1], limit, rules)
    return [_pad_to_sizes(indices, limit), _pad_to_sizes(scores, limit), make_dims_tensor(indices.shape[0])]


@register_lowering("NON_MAX_SUPPRESSION_V4")
def _lower_hard_suppression(node: Node) -> list[Tensor]:
    return _lower_suppression(node, None)[::2]


@register_lowering("NON_MAX_SUPPRESSION_V5")
def _lower_soft_suppression(node: Node) -> list[Tensor]:
    sigma = node[5].reshape(())
    return _lower_suppression(node, None if sigma.value == 0 else sigma)


def _read_number(node: Node, name: str) -> float:
    """Return the numeric option `name`. An infinite value is valid: it disables a threshold."""
    value = node.get_option(name)
    if not isinstance(value, int | float) or math.isnan(value):
        raise ModelError(f"option {name}: expected a number, got {value!r}")
    return float(value)


def _read_count(node: Node, name: str, default: int = 0) -> int:
    value = node.get_option(name, default)
    if not isinstance(value, int | float) or not 1 <= value < 2**31:
        raise ModelError(f"option {name}: expected a positive int32, got {value!r}")
    return int(value)


@register_lowering("TFLite_Detection_PostProcess", custom=True)
def _lower_detection_post_process(node: Node) -> list[Tensor]:
    limit, class_count, classes_per_box = (
        _read_count(node, name) for name in ("max_detections", "num_classes", "max_classes_per_detection")
    )
    encodings, scores = (
        node.dequantize_input(index, ops.squeeze(node.get_ranked_input(index, 3), 0)) for index in (0, 1)
    )
    boxes = decode_boxes(encodings, node.dequantize_input(2), [_read_number(node, f"{axis}_scale") for axis in "yxhw"])
    scores = ops.slice_axis(scores, 1, scores.shape[1] - class_count, class_count)  # Skip background classes.
    score_threshold, iou_threshold = _read_number(node, "nms_score_threshold"), _read_number(node, "nms_iou_threshold")
    rules = SuppressionRules(score_threshold, iou_threshold, is_score_inclusive=True)
    output_count = limit * classes_per_box
    if _read_number(node, "use_regular_nms"):
        detections_per_class = min(_read_count(node, "detections_per_class", 100), limit)
        indices, classes, scores = detect_by_class(boxes, scores, limit, detections_per_class, rules)
        results = [_pad_to_sizes(x, output_count) for x in (ops.take(boxes, indices), classes, scores)]
    else:
        node.get_option("detections_per_class")  # Converters always write it, but only regular NMS uses it.
        indices, classes, scores = detect_by_box(boxes, scores, limit, classes_per_box, rules)
        selected_boxes = ops.broadcast_to(ops.expand_dims(ops.take(boxes, indices), 1), (*classes.shape, 4))
        results = [
            _pad_to_sizes(x, limit, classes_per_box).reshape(output_count, *x.shape[2:])
            for x in (selected_boxes, classes, scores)
        ]
    return [*(ops.expand_dims(x, 0) for x in results), make_dims_tensor([indices.shape[0]]).astype(np.float32)]
