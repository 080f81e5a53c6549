"""Lowers the fused operators that ONNX Runtime's graph optimizers emit."""

from copy import replace
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, pad_inputs, register_direct_lowerings, register_lowering
from nnrt.frontends.onnx.operators import find_lowering, linear, normalization, windows
from nnrt.frontends.onnx.operators.activations import resolve_activations
from nnrt.frontends.onnx.operators.common import add_optional
from nnrt.frontends.onnx.schemas import MICROSOFT, NEWEST_OPSET, ONNX, find_schema
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor

_EPSILON = 1e-12


def lower_as_standard(
    node: Node, kind: str, *inputs: Tensor | None, opset: int = NEWEST_OPSET, **attributes: Any
) -> Any:
    """Lower `node` as the standard operator `kind`, with `attributes` overriding those of `node`."""
    schema, lowering = find_schema(ONNX, kind, opset), find_lowering(ONNX, kind)
    if schema is None or lowering is None:
        raise ModelError(f"opset {opset} has no {kind}")
    operation = replace(node.operation, kind=kind)
    standard = Node(operation, schema.defaults | node.attributes | attributes, schema.version, node.frame)
    return lowering.function(standard, *inputs)


register_direct_lowerings(
    {
        "Gelu": ops.gelu,
        "BiasGelu": lambda x, bias: ops.gelu(x + bias),
        "FastGelu": lambda x, *bias: ops.gelu(add_optional(x, *pad_inputs(1, bias)), approximate=True),
    },
    MICROSOFT,
)
register_lowering("QuickGelu", domain=MICROSOFT)(lambda node, x: ops.sigmoid(x * node.get("alpha", 1.702)) * x)
register_lowering("GridSample", domain=MICROSOFT)(lambda node, *inputs: lower_as_standard(node, "GridSample", *inputs))


@register_lowering("SimplifiedLayerNormalization")
def _lower_simplified_layer_normalization(node: Node, x: Tensor, scale: Tensor) -> list[Tensor]:
    outputs = [normalization.lower_rms_norm(node, x, scale)]
    if node.has_output(1):
        axes = tuple(range(normalize_axis(node.get("axis", -1), x.ndim), x.ndim))
        _, mean_square = normalization.compute_moments(x, axes, center=False)
        outputs.append(ops.rsqrt(mean_square + node.get("epsilon", 1e-5)).astype(node.get_dtype("stash_type")))
    return outputs


@register_lowering("FusedConv", domain=MICROSOFT)
def _lower_fused_conv(
    node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    y, parameters = add_optional(windows.lower_conv(node, x, w, bias), residual), node.get("activation_params", ())
    if node.get("activation") == "Clip":
        return ops.clip(y, *parameters)
    if node.get("activation") == "HardSwish":
        return ops.hard_swish(y)
    return (
        resolve_activations([node["activation"]], parameters[:1], parameters[1:])[0](y) if node.get("activation") else y
    )


@register_lowering("FusedGemm", domain=MICROSOFT)
def _lower_fused_gemm(node: Node, *inputs: Tensor) -> Tensor:
    names = (["activation_alpha"], ["activation_beta", "activation_gamma"])
    parameters = ([node[name] for name in aliases if name in node.attributes] for aliases in names)
    return resolve_activations([node["activation"]], *parameters)[0](linear.lower_gemm(node, *inputs))


@register_lowering("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def _lower_fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    a, b = (ops.moveaxis(x, 0, -2) if node.get(name) else x for x, name in ((a, "transBatchA"), (b, "transBatchB")))
    return linear.multiply_transposed(node, a, b)


@register_lowering("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _lower_skip_layer_norm(node: Node, x: Tensor, skip: Tensor, scale: Tensor, *rest: Tensor | None) -> list[Tensor]:
    center = node.operation.kind == "SkipLayerNormalization"
    shift, bias = pad_inputs(2, rest if center else (None, *rest))
    total, epsilon = add_optional(x, bias) + skip, node.get("epsilon", _EPSILON)
    results = [ops.layer_norm(total, scale, shift, epsilon=epsilon, center=center), total, total, total]
    if node.has_output(1) or node.has_output(2):
        mean, variance = normalization.compute_moments(total, (-1,), center)
        results[1:3] = mean if center else ops.zeros_like(mean), ops.rsqrt(variance + epsilon)
    return results


@register_lowering("EmbedLayerNormalization", domain=MICROSOFT)
def lower_embed_layer_norm(node: Node, tokens: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    segments, word_embeddings, position_embeddings, segment_embeddings, scale, shift, mask, positions = pad_inputs(
        8, inputs
    )
    for indices in (tokens, segments, positions):
        if indices is not None:
            require_nonnegative_indices(indices)
    total = word_embeddings[tokens] + (
        ops.slice_axis(position_embeddings, 0, 0, tokens.shape[1])
        if positions is None
        else position_embeddings[positions]
    )
    total = total if segments is None else total + segment_embeddings[segments]
    lengths = ops.zeros(tokens.shape[:1]) if mask is None else ops.sum(mask == 1, 1)
    return [ops.layer_norm(total, scale, shift, epsilon=node.get("epsilon", _EPSILON)), lengths.astype(np.int32), total]
