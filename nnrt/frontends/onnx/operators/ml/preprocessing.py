"""Lowers the operators that scale, impute and select numeric features."""

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.ml.common import (
    convert_result,
    get_floats,
    get_integers,
    require_length,
    to_feature_matrix,
)
from nnrt.frontends.onnx.operators.shapes import flatten_to_matrix
from nnrt.frontends.onnx.schemas import ML
from nnrt.graph import dims
from nnrt.ir.builder import require
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor


def _require_one_per_feature(name: str, values: np.ndarray, x: Tensor) -> None:
    """Require one value in total, or one for each feature on the last axis of `x`."""
    if len(values) != 1:
        message = f"attribute {name!r}: expected 1 value or one for each of {{}} features, got {len(values)}"
        require(dims.equal(x.shape[-1], len(values)), message, x.shape[-1])


@register_lowering("Scaler", domain=ML)
def _lower_scaler(node: Node, x: Tensor) -> Tensor:
    x = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
    offsets, scales = (get_floats(node, name).astype(x.dtype) for name in ("offset", "scale"))
    _require_one_per_feature("offset", offsets, x)
    _require_one_per_feature("scale", scales, x)
    return convert_result(node, (x - offsets) * scales)


def _is_distribution(x: Tensor) -> bool:
    producer = x.producer
    return producer is not None and (producer.kind, producer.attributes) == (
        "softmax",
        {"axis": x.ndim - 1, "log": False},
    )


@register_lowering("Normalizer", domain=ML)
def _lower_normalizer(node: Node, x: Tensor) -> Tensor:
    rows, norm = to_feature_matrix(x), node.get_option("norm", ("MAX", "L1", "L2"), "MAX")
    if norm == "L1" and _is_distribution(x):  # skl2onnx normalizes the result of a softmax.
        return convert_result(node, x)
    if norm == "MAX":
        norms = ops.max(rows, axis=1, keepdims=True)
    else:
        norms = ops.sum(abs(rows) if norm == "L1" else rows * rows, axis=1, keepdims=True)
        norms = norms if norm == "L1" else ops.sqrt(norms)
    return convert_result(node, rows / ops.where(norms == 0, 1, norms)).reshape(x.shape)


@register_lowering("Binarizer", domain=ML)
def _lower_binarizer(node: Node, x: Tensor) -> Tensor:
    require(dims.negate(to_dim(ops.any(ops.isnan(x)))), "the input contains NaN")
    return ((x if x.dtype.kind == "f" else x.astype(np.float64)) > node.get("threshold", 0.0)).astype(x.dtype)


@register_lowering("Imputer", domain=ML)
def _lower_imputer(node: Node, x: Tensor) -> Tensor:
    floats, integers = get_floats(node, "imputed_value_floats"), get_integers(node, "imputed_value_int64s")
    replaced_float, replaced_integer = node.get("replaced_value_float", 0.0), node.get("replaced_value_int64", 0)
    if x.dtype.kind == "f":
        name, imputed, replaced = "imputed_value_floats", floats, replaced_float
    else:
        name, imputed, replaced = "imputed_value_int64s", integers, replaced_integer
    _require_one_per_feature(name, imputed, x)
    return ops.where(ops.isnan(x) if np.isnan(replaced) else x == replaced, imputed.astype(x.dtype), x)


@register_lowering("ArrayFeatureExtractor", domain=ML)
def _lower_array_feature_extractor(_: Node, x: Tensor, indices: Tensor) -> Tensor:
    if not x.ndim:
        raise ModelError("expected features of rank 1 or more, got a scalar")
    return ops.take(x if x.ndim > 1 else x[None], require_nonnegative_indices(indices).reshape(indices.size), -1)


@register_lowering("FeatureVectorizer", domain=ML)
def _lower_feature_vectorizer(node: Node, *inputs: Tensor) -> Tensor:
    sizes = get_integers(node, "inputdimensions")
    require_length("inputdimensions", sizes, len(inputs))
    matrices = [flatten_to_matrix(x, int(x.ndim > 1)).astype(np.float32) for x in inputs]
    # Each input is truncated or zero-padded to its size.
    return ops.concat([ops.pad(x, [(0, 0), (0, int(n) - x.shape[1])]) for x, n in zip(matrices, sizes, strict=True)], 1)
