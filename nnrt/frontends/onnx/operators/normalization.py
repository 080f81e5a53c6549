"""Lowers the normalization operators. Statistics are computed in at least float32."""

import numpy as np

from nnrt import ops
from nnrt.frontends import composites
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.common import add_optional, promote_to_float, to_channels_first, to_channels_last
from nnrt.frontends.onnx.operators.reduction import compute_lp_norm
from nnrt.frontends.onnx.specification import TensorProto
from nnrt.graph import dims
from nnrt.ir.shapes import normalize_axes, normalize_axis
from nnrt.ir.tensor import Tensor


def _reshape_per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Reshape `values` to broadcast against `x`, starting at its channel axis."""
    return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))


def compute_moments(x: Tensor, axes: tuple[int, ...], center: bool = True) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance over `axes`, or the mean and the mean square if `center` is false."""
    mean = ops.mean(promote_to_float(x), axes, keepdims=True)
    return mean, ops.mean(
        ops.square(promote_to_float(x) - mean if center else promote_to_float(x)), axes, keepdims=True
    )


def _apply_stash_type(node: Node, x: Tensor) -> Tensor:
    """Cast `x` to float64 if `stash_type` requests it. Statistics use at least float32, even for a narrower one."""
    return x.astype(np.float64) if node.get("stash_type") == TensorProto.DOUBLE else x


@register_lowering("BatchNormalization")
def _lower_batch_norm(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> list[Tensor]:
    statistics, axes = [], (0, *range(2, x.ndim)) if node.get("spatial", 1) else (0,)
    # Before opset 14, declaring the outputs for the statistics selects training mode, even if nothing reads them.
    if node.get("training_mode", any(map(node.has_output, range(1, node.output_count)))):
        batch_moments = [statistic.reshape(mean.shape) for statistic in compute_moments(x, axes)]
        for old, new in zip((mean, variance), batch_moments, strict=True):
            statistics.append((old * node["momentum"] + new * (1 - node["momentum"])).astype(old.dtype))
        mean, variance = batch_moments
        # As in ONNX Runtime, `saved_var` is the inverse standard deviation.
        statistics += [mean.astype(x.dtype), ops.rsqrt(variance + node["epsilon"]).astype(x.dtype)]
    factor = promote_to_float(scale) / ops.sqrt(promote_to_float(variance) + node["epsilon"])
    shift = promote_to_float(bias) - promote_to_float(mean) * factor
    return [
        x * _reshape_per_channel(factor, x).astype(x.dtype) + _reshape_per_channel(shift, x).astype(x.dtype),
        *statistics,
    ]


@register_lowering("InstanceNormalization")
def _lower_instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return ops.layer_norm(
        x, _reshape_per_channel(scale, x), _reshape_per_channel(bias, x), range(2, x.ndim), node["epsilon"]
    )


@register_lowering("GroupNormalization")
def _lower_group_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups = x.reshape(x.shape[0], node["num_groups"], dims.product(x.shape[1:]) // node["num_groups"])
    if node.version < 21:
        return _lower_instance_norm(node, groups, scale, bias).reshape(x.shape)
    normalized = (
        ops.layer_norm(_apply_stash_type(node, groups), epsilon=node["epsilon"]).astype(x.dtype).reshape(x.shape)
    )
    return normalized * _reshape_per_channel(scale, x) + _reshape_per_channel(bias, x)


def _get_normalized_axes(node: Node, x: Tensor) -> tuple[int, ...]:
    return tuple(range(normalize_axis(node.get("axis", -1), x.ndim), x.ndim))


@register_lowering("LayerNormalization")
def lower_layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    axes, epsilon = _get_normalized_axes(node, x), node.get("epsilon", 1e-5)
    stashed = _apply_stash_type(node, x)
    results = [add_optional(ops.layer_norm(stashed, axis=axes, epsilon=epsilon).astype(x.dtype) * scale, bias)]
    if node.has_output(1) or node.has_output(2):
        mean, variance = compute_moments(stashed, axes)
        results += [
            statistic.astype(node.get_dtype("stash_type")) for statistic in (mean, ops.rsqrt(variance + epsilon))
        ]
    return results


@register_lowering("RMSNormalization")
def lower_rms_norm(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    stashed = _apply_stash_type(node, x)
    normalized = ops.layer_norm(
        stashed, axis=_get_normalized_axes(node, x), epsilon=node.get("epsilon", 1e-5), center=False
    )
    return normalized.astype(scale.dtype) * scale


@register_lowering("MeanVarianceNormalization")
def _lower_mean_variance_normalization(node: Node, x: Tensor) -> Tensor:
    """The attributes `across_channels` and `normalize_variance` belong to the experimental operator before opset 9."""
    axes = node.get("axes", (0, 1, 2, 3) if node.get("across_channels") else (0, 2, 3))
    mean, variance = compute_moments(x, normalize_axes(axes or None, x.ndim))
    centered = promote_to_float(x) - mean
    if node.get("normalize_variance", 1):
        centered = centered / (ops.sqrt(variance) + node.get("epsilon", 1e-9))
    return centered.astype(x.dtype)


@register_lowering("LpNormalization")
def _lower_lp_normalization(node: Node, x: Tensor) -> Tensor:
    norm = compute_lp_norm(
        x, node.map_attribute("p", {1: 1, 2: 2}), lambda powers: ops.sum(powers, node["axis"], keepdims=True)
    )
    return ops.where(norm == 0, 0, x / norm)


@register_lowering("LRN")
def _lower_local_response_norm(node: Node, x: Tensor) -> Tensor:
    size, image = node["size"], to_channels_last(promote_to_float(x))
    return to_channels_first(
        composites.normalization.local_response_norm(
            image, (size - 1) // 2, size // 2, node["bias"], node["alpha"] / size, node["beta"]
        )
    ).astype(x.dtype)
