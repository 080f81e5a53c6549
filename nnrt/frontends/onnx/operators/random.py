"""Lowers random operators. A node with a `seed` is deterministic, and keeps its draw count in a variable."""

import numpy as np

from nnrt import ops
from nnrt.frontends.composites.lookup import sample_multinomial
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.common import promote_to_float
from nnrt.ir.operations.branches import build_if
from nnrt.ir.tensor import Tensor
from nnrt.ir.variables import assign_variable, read_variable


def _generate_key(node: Node) -> Tensor | None:
    if "seed" not in node.attributes:
        return None
    counter = node.frame.model_data.draw_counters[node.operation]
    draw_count = read_variable(counter)
    assign_variable(counter, draw_count + 1)
    return ops.asarray(np.float64(node["seed"]).view(np.uint64)) + draw_count.astype(np.uint64)


@register_lowering("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _lower_random(node: Node, like: Tensor | None = None) -> Tensor:
    shape, dtype = (node["shape"], np.float32) if like is None else (like.shape, like.dtype)
    if "scale" in node.attributes:
        samples = ops.random_normal(shape, _generate_key(node)) * node["scale"] + node["mean"]
    else:
        samples = ops.random_uniform(shape, _generate_key(node)) * (node["high"] - node["low"]) + node["low"]
    return samples.astype(node.get_dtype("dtype", dtype))


@register_lowering("Bernoulli")
def _lower_bernoulli(node: Node, probabilities: Tensor) -> Tensor:
    return (ops.random_uniform(probabilities.shape, _generate_key(node)) < probabilities).astype(
        node.get_dtype("dtype", probabilities.dtype)
    )


@register_lowering("Multinomial")
def _lower_multinomial(node: Node, logits: Tensor) -> Tensor:
    return sample_multinomial(promote_to_float(logits), node["sample_size"], _generate_key(node)).astype(
        node.get_dtype("dtype", np.int32)
    )


@register_lowering("Dropout")
def _lower_dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, is_training: Tensor | None = None
) -> list[Tensor]:
    def build_inference() -> list[Tensor]:
        return [x, ops.ones(x.shape, bool if node.version >= 10 else x.dtype)] if node.has_output(1) else [x]

    def build_training() -> list[Tensor]:
        drop_ratio = 0.5 if ratio is None else promote_to_float(ratio)
        mask = ops.random_uniform(x.shape, _generate_key(node)) >= drop_ratio
        return [ops.where(mask, x / (1 - drop_ratio), 0).astype(x.dtype), mask][: 1 + node.has_output(1)]

    return build_if(False if is_training is None else is_training, build_training, build_inference)
