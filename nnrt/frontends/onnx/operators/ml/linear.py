"""Lowers linear models and support vector machines."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.ml.common import (
    convert_result,
    get_class_labels,
    get_floats,
    get_integers,
    get_post_transform,
    require_length,
    take_constants,
    to_feature_matrix,
    transform_binary_scores,
    transform_scores,
)
from nnrt.frontends.onnx.schemas import ML
from nnrt.frontends.onnx.values import Value
from nnrt.graph import Dim
from nnrt.ir.operations.loops import build_counted_loop, build_while
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

# A squared distance is expanded into a matrix product, whose terms cancel. While gamma times a support vector's
# squared norm is below this, float32 gives the kernel's value to 1e-5.
_MAX_FLOAT32_EXPONENT = 32
_MAX_FOLDED_OFFSET = 4  # In scaled units. A larger offset would cancel against the products.
# The constants of LIBSVM's probability estimates.
_MIN_PROBABILITY, _COUPLING_TOLERANCE, _MAX_COUPLING_ITERATIONS = 1e-7, 0.005, 100


def _get_matrix(node: Node, name: str, row_count: int) -> np.ndarray:
    values = get_floats(node, name)
    if row_count < 1 or not values.size or values.size % row_count:
        raise ModelError(f"attribute {name!r}: expected {row_count} rows of equal length, got {values.size} values")
    return values.reshape(row_count, -1)


def _apply_weights(x: Tensor, weights: np.ndarray, intercepts: np.ndarray) -> Tensor:
    unify_sizes(x.shape[1], weights.shape[1], "the feature counts of the input and the model")
    products = x @ weights.T.astype(x.dtype)
    return products + intercepts.astype(x.dtype) if intercepts.size else products


def _get_constant_operand(x: Tensor, kind: str) -> tuple[Any, np.ndarray] | None:
    """Return the operands of the `kind` operation that produces `x`, if the second is a finite constant per feature."""
    if x.producer is None or x.producer.kind != kind:
        return None
    source, constant = x.producer.inputs
    if constant.value is None or constant.ndim > 1 or source.shape != x.shape:
        return None
    return (source, constant.value) if np.isfinite(constant.value).all() else None


def _apply_linear_model(x: Tensor, weights: np.ndarray, intercepts: np.ndarray) -> Tensor:
    """Like `_apply_weights`, with a Scaler that produces `x` folded into the weights if that loses no accuracy."""
    if x.shape[1] == weights.shape[1] and (scaled := _get_constant_operand(x, "multiply")):
        source, offsets = _get_constant_operand(scaled[0], "subtract") or (scaled[0], np.zeros(1))
        if abs(offsets * scaled[1]).max() <= _MAX_FOLDED_OFFSET:
            x, weights = source, weights * scaled[1]
            intercepts = (intercepts if intercepts.size else 0) - (weights * offsets).sum(1)
    return _apply_weights(x, weights, intercepts)


@register_lowering("LinearRegressor", domain=ML)
def _lower_linear_regressor(node: Node, x: Tensor) -> Tensor:
    weights, intercepts = _get_matrix(node, "coefficients", node.get("targets", 1)), get_floats(node, "intercepts")
    require_length("intercepts", intercepts, 0, len(weights))
    scores = _apply_linear_model(to_feature_matrix(x), weights, intercepts)
    return convert_result(node, transform_scores(scores, get_post_transform(node)))


@register_lowering("LinearClassifier", domain=ML)
def _lower_linear_classifier(node: Node, x: Tensor) -> list[Value]:
    intercepts, transform = get_floats(node, "intercepts"), get_post_transform(node)
    has_labels = len(intercepts) != 1 or any(len(node.get(f"classlabels_{kind}", ())) for kind in ("ints", "strings"))
    labels = get_class_labels(node, "classlabels_ints") if has_labels else np.arange(2)
    require_length("intercepts", intercepts, 0, len(labels), 1 if len(labels) == 2 else 0)
    weights = _get_matrix(node, "coefficients", len(intercepts) or len(labels))
    scores = _apply_linear_model(to_feature_matrix(x), weights, intercepts)
    if len(weights) == len(labels):
        classes, scores = ops.argmax(scores, axis=1), transform_scores(scores, transform)
    else:
        classes = (scores[:, 0] > 0).astype(np.int64)
        scores = transform_binary_scores(scores, transform, True) if has_labels else transform_scores(scores, transform)
    return [take_constants(node, labels, classes), convert_result(node, scores)]


def _compute_kernel_values(node: Node, x: Tensor, vector_count: int) -> Tensor:
    """Return the kernel function of each row of `x` and each support vector."""
    vectors, parameters = _get_matrix(node, "support_vectors", vector_count), get_floats(node, "kernel_params")
    require_length("kernel_params", parameters, 0, 3)
    gamma, offset, degree = parameters.tolist() or (0.0, 0.0, 0.0)
    kernel = node.get_option("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"), "LINEAR")
    if kernel == "LINEAR":
        return _apply_weights(x, vectors, np.zeros(0))
    if kernel == "RBF":
        unify_sizes(x.shape[1], vectors.shape[1], "the feature counts of the input and the model")
        center = vectors.mean(0).astype(np.float32)
        exponents = gamma * ((vectors - center) ** 2).sum(1)
        centered = x.astype(x.dtype if exponents.max() < _MAX_FLOAT32_EXPONENT else np.float64) - center
        products = _apply_weights(centered, 2 * gamma * (vectors - center), -exponents)
        return ops.exp((products - gamma * ops.sum(centered * centered, axis=1, keepdims=True)).astype(x.dtype))
    products = _apply_weights(x, gamma * vectors, np.array([offset]))
    return ops.tanh(products) if kernel == "SIGMOID" else products**degree


@register_lowering("SVMRegressor", domain=ML)
def _lower_svm_regressor(node: Node, x: Tensor) -> Tensor:
    x, intercepts = to_feature_matrix(x), get_floats(node, "rho")
    require_length("rho", intercepts, 1)
    if vector_count := node.get("n_supports", 0):
        x = _compute_kernel_values(node, x, vector_count)
    scores = _apply_weights(x, _get_matrix(node, "coefficients", 1), intercepts)
    if node.get("one_class", 0):
        scores = ops.where(scores > 0, np.float32(1), np.float32(-1))
    return convert_result(node, transform_scores(scores, get_post_transform(node)))


@register_lowering("SVMClassifier", domain=ML)
def _lower_svm_classifier(node: Node, x: Tensor) -> list[Value]:
    x, labels, transform = to_feature_matrix(x), get_class_labels(node, "classlabels_ints"), get_post_transform(node)
    vector_counts, intercepts = get_integers(node, "vectors_per_class"), get_floats(node, "rho")
    if not vector_counts.any():
        scores = _apply_weights(x, _get_matrix(node, "coefficients", len(labels)), intercepts[:1])
        classes, scores = ops.argmax(scores, axis=1), transform_scores(scores, transform)
        return [take_constants(node, labels, classes), convert_result(node, scores)]

    class_count = len(labels)
    require_length("vectors_per_class", vector_counts, class_count)
    require_length("rho", intercepts, class_count * (class_count - 1) // 2)
    coefficients = _get_matrix(node, "coefficients", class_count - 1)
    if (vector_counts < 0).any() or sum(vector_counts.tolist()) != coefficients.shape[1]:
        raise ModelError(f"attribute 'vectors_per_class': expected counts that sum to {coefficients.shape[1]}")
    # There is a classifier for each pair of classes. Its weights for one class's vectors are in the other class's row.
    first, second = (indices[:, None] for indices in np.triu_indices(class_count, 1))
    owners = np.repeat(np.arange(class_count), vector_counts)
    weights = (owners == first) * coefficients[second[:, 0] - 1] + (owners == second) * coefficients[first[:, 0]]
    scores = _apply_weights(_compute_kernel_values(node, x, len(owners)), weights, intercepts)
    wins, losses = (np.arange(class_count) == indices for indices in (first, second))
    votes = _apply_weights((scores > 0).astype(np.float32), (1.0 * wins - losses).T, losses.sum(0))

    slopes, offsets = get_floats(node, "prob_a"), get_floats(node, "prob_b")
    require_length("prob_a", slopes, 0, len(intercepts))
    require_length("prob_b", offsets, len(slopes))
    if slopes.size:
        pairwise = ops.sigmoid(-(scores * slopes.astype(x.dtype) + offsets.astype(x.dtype)))
        scores = _couple_probabilities(node, ops.clip(pairwise, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY), class_count)
    if scores.shape[1] == 1:
        scores = transform_binary_scores(scores, transform, transform != "NONE")
    else:
        scores = transform_scores(scores, transform)
    return [take_constants(node, labels, ops.argmax(votes, axis=1)), convert_result(node, scores)]


def _couple_probabilities(node: Node, pairwise: Tensor, class_count: int) -> Tensor:
    """Return class probabilities from those of each pair's first class, by the second method of Wu, Lin and Weng.

    It minimizes p'Qp by coordinate descent, and each row stops at the iteration at which LIBSVM does.
    """
    row_count = pairwise.shape[0]
    first, second = np.triu_indices(class_count, 1)
    positions = np.full((class_count, class_count), 2 * len(first))
    positions[first, second], positions[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    # The rows are last, since that axis is the long one.
    ratios = ops.take(ops.concat([pairwise.T, 1 - pairwise.T, ops.zeros((1, row_count), pairwise.dtype)]), positions)
    diagonal, identity = ops.sum(ratios * ratios, axis=0), np.eye(class_count, dtype=pairwise.dtype)[:, :, None]
    matrix = identity * diagonal - ratios * ops.swapaxes(ratios, 0, 1)

    def compute_gradient(probabilities: Tensor) -> Tensor:
        products = ops.sum(matrix * probabilities[:, None], axis=0)
        return products - ops.sum(products * probabilities, axis=0)

    def find_unconverged(probabilities: Tensor) -> Tensor:
        return ops.max(abs(compute_gradient(probabilities)), axis=0) >= _COUPLING_TOLERANCE / class_count

    def update_class(index: Dim, carries: list[Tensor]) -> list[Tensor]:
        step = -compute_gradient(carries[0])[index] / diagonal[index]
        return [(carries[0] + ops.asarray(identity)[index] * step) / (1 + step)]

    def update_classes(carries: list[Tensor]) -> list[Tensor]:
        iteration, probabilities, is_unconverged = carries
        (updated,) = build_counted_loop(class_count, update_class, [probabilities], key=(node.operation, "class"))
        updated = ops.where(is_unconverged, updated, probabilities)
        return [iteration + 1, updated, find_unconverged(updated)]

    uniform = ops.full((class_count, row_count), 1 / class_count, pairwise.dtype)
    return build_while(
        lambda carries: (carries[0] < _MAX_COUPLING_ITERATIONS) & ops.any(carries[2]),
        update_classes,
        [0, uniform, find_unconverged(uniform)],
        key=node.operation,
    )[1].T
