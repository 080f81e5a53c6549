"""Attribute access, input conversion, class labels and score transforms that the `ai.onnx.ml` operators share."""

import math
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node
from nnrt.frontends.onnx.values import StringTensor
from nnrt.ir.tensor import Tensor

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of TreeEnsemble's enumeration."""
_MAX_ZERO_SCORE = 1e-7  # SOFTMAX_ZERO treats a score up to this magnitude as zero.
_WINITZKI_CONSTANT = 0.147


def get_integers(node: Node, name: str) -> np.ndarray:
    """Return the list attribute `name` as int64, empty if it is absent."""
    values = np.ravel(node.get(name, ()))
    if values.size and values.dtype.kind not in "iu":
        raise ModelError(f"attribute {name!r}: expected integers, got {values.dtype}")
    return values.astype(np.int64, copy=False)


def get_floats(node: Node, name: str) -> np.ndarray:
    """Return the list attribute `name` or its tensor form as float64, empty if both are absent."""
    values, tensor = np.ravel(node.get(name, ())), np.ravel(node.get(f"{name}_as_tensor", ()))
    if values.size and tensor.size:
        raise ModelError(f"expected one of the attributes {name!r} and '{name}_as_tensor', got both")
    return (tensor if tensor.size else values).astype(np.float64)


def require_length(name: str, values: Any, *lengths: int) -> None:
    if len(values) not in lengths:
        expected = " or ".join(map(str, dict.fromkeys(lengths)))
        raise ModelError(f"attribute {name!r}: expected {expected} values, got {len(values)}")


def to_feature_matrix(x: Tensor) -> Tensor:
    """Return `x` with one row for each sample, as float64 if it has that type and otherwise as float32."""
    if x.ndim not in (1, 2):
        raise ModelError(f"expected features of rank 1 or 2, got shape {x.shape}")
    return (x if x.ndim == 2 else x[None]).astype(np.float64 if x.dtype == np.float64 else np.float32)


def convert_result(node: Node, x: Tensor) -> Tensor:
    """Return the node's last output as float32, unless the graph declares it as float64, as skl2onnx can."""
    declared = node.operation.outputs[-1].declared
    return x.astype(np.float64 if declared and declared.dtype == np.float64 else np.float32)


def get_class_labels(node: Node, integer_name: str) -> np.ndarray:
    """Return the labels in `classlabels_strings` as an object array, or else those in attribute `integer_name`."""
    strings, integers = node.get("classlabels_strings", ()), get_integers(node, integer_name)
    if bool(len(strings)) == bool(len(integers)):
        raise ModelError(f"expected exactly one of the attributes 'classlabels_strings' and {integer_name!r}")
    return np.array(strings, object) if len(strings) else integers


def take_constants(node: Node, table: np.ndarray, indices: Tensor) -> Tensor | StringTensor:
    """Return the entries of `table`, which may hold strings, at the int64 `indices`."""
    numbers = node.frame.model_data.strings.encode(table) if table.dtype == object else table
    is_identity = numbers.dtype == np.int64 and np.array_equal(numbers, np.arange(len(numbers)))
    result = indices if is_identity else ops.take(numbers, indices)
    return StringTensor(result) if table.dtype == object else result


def transform_binary_scores(scores: Tensor, transform: str, is_probability: bool) -> Tensor:
    """Return both classes' scores from the positive class's column. As in ONNX Runtime, a softmax is not applied."""
    negative_offset = transform == "PROBIT" or (is_probability and transform != "LOGISTIC")
    scores = scores * np.array([-1, 1], scores.dtype) + np.array([negative_offset, 0], scores.dtype)
    return transform_scores(scores, transform if transform in ("LOGISTIC", "PROBIT") else "NONE")


def transform_scores(scores: Tensor, transform: str) -> Tensor:
    """Apply a `post_transform`. As in ONNX Runtime, only PROBIT applies to a single column."""
    if transform == "PROBIT":
        return math.sqrt(2) * _approximate_inverse_erf(2 * scores - 1)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "SOFTMAX_ZERO":
        is_zero = abs(scores) <= _MAX_ZERO_SCORE
        return ops.softmax(ops.where(is_zero, -np.inf, scores))
    return ops.sigmoid(scores) if transform == "LOGISTIC" else ops.softmax(scores)


def _approximate_inverse_erf(x: Tensor) -> Tensor:
    """Winitzki's approximation, which ONNX's reference implementation and ONNX Runtime both use."""
    logarithm = ops.log((1 - x) * (1 + x))
    offset = 2 / (math.pi * _WINITZKI_CONSTANT) + logarithm / 2
    return ops.copysign(ops.sqrt(ops.sqrt(offset * offset - logarithm / _WINITZKI_CONSTANT) - offset), x)


def get_post_transform(node: Node) -> str:
    return node.get_option("post_transform", POST_TRANSFORMS, "NONE")
