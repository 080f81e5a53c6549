"""Lowers the 8-bit quantized operators that ONNX Runtime's quantizers emit."""

import itertools
from collections.abc import Callable
from typing import Any

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, pad_inputs, register_lowering
from nnrt.frontends.onnx.operators import quantization, recurrent, windows
from nnrt.frontends.onnx.operators.common import add_optional, to_channels_first, to_channels_last
from nnrt.frontends.onnx.operators.microsoft.attention import compute_self_attention
from nnrt.frontends.onnx.operators.microsoft.fused import lower_as_standard, lower_embed_layer_norm
from nnrt.frontends.onnx.operators.quantization import dequantize_tensor, quantize_tensor
from nnrt.frontends.onnx.schemas import MICROSOFT, NEWEST_OPSET
from nnrt.ir.tensor import Tensor

register_lowering("QuantizeLinear", domain=MICROSOFT)(quantization.lower_quantize_linear)
register_lowering("DequantizeLinear", domain=MICROSOFT, accepts_non_tensors=True)(quantization.lower_dequantize_linear)


@register_lowering("MatMulIntegerToFloat", domain=MICROSOFT)
def _lower_matmul_to_float(
    node: Node, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Tensor | None
) -> Tensor:
    a_zero_point, b_zero_point, bias = pad_inputs(3, rest)
    product = quantization.lower_matmul_integer(node, a, b, a_zero_point, b_zero_point)
    return add_optional(product.astype(a_scale.dtype) * (a_scale * b_scale), bias)


@register_lowering("DynamicQuantizeMatMul", domain=MICROSOFT)
def _lower_dynamic_matmul(node: Node, a: Tensor, b: Tensor, b_scale: Tensor, *rest: Tensor | None) -> Tensor:
    quantized_a, a_scale, a_zero_point = quantization.lower_dynamic_quantize(node, a)
    return _lower_matmul_to_float(node, quantized_a, b, a_scale, b_scale, a_zero_point, *rest)


@register_lowering("DynamicQuantizeLSTM", domain=MICROSOFT)
def _lower_dynamic_lstm(node: Node, x: Tensor, w: Tensor, r: Tensor, *rest: Tensor) -> list[Tensor]:
    return recurrent.lower_lstm(node, x, w.mT, r.mT, *rest)


@register_lowering("QAttention", domain=MICROSOFT, limits="as Attention")
def _lower_quantized_attention(node: Node, x: Tensor, weights: Tensor, *inputs: Tensor) -> list[Tensor]:
    bias, x_scale, w_scale, mask, x_zero_point, w_zero_point, past = pad_inputs(7, inputs)
    return compute_self_attention(
        node, _lower_matmul_to_float(node, x, weights, x_scale, w_scale, x_zero_point, w_zero_point, bias), mask, past
    )


@register_lowering("QEmbedLayerNormalization", domain=MICROSOFT)
def _lower_quantized_embed_norm(node: Node, tokens: Tensor, segments: Tensor | None, *inputs: Tensor) -> list[Tensor]:
    tables, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], pad_inputs(5, inputs[11:])
    float_inputs = [
        None if triple[0] is None else dequantize_tensor(*triple)
        for triple in zip(tables, scales, zero_points, strict=True)
    ]
    return lower_embed_layer_norm(node, tokens, segments, *float_inputs, mask)


@register_lowering("QGemm", domain=MICROSOFT)
def _lower_quantized_gemm(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, quantized_bias, scale, zero_point = pad_inputs(9, inputs)
    a, b = a.T if node.get("transA") else a, b.T if node.get("transB") else b
    bias = None if quantized_bias is None else dequantize_tensor(quantized_bias, a_scale * b_scale, None)
    y = add_optional(
        dequantize_tensor(a, a_scale, a_zero_point) @ dequantize_tensor(b, b_scale, b_zero_point), bias
    ) * node.get("alpha", 1)
    if zero_point is None:  # The zero point determines the output's type, but the scale applies without it.
        return y if scale is None else y / scale.reshape(())
    if scale is None:
        raise ModelError("the input 'y_zero_point' requires 'y_scale'")
    return quantize_tensor(y, scale, zero_point)


@register_lowering("QLinearConcat", domain=MICROSOFT)
def _lower_quantized_concat(node: Node, scale: Tensor, zero_point: Tensor, *inputs: Tensor) -> Tensor:
    if len(inputs) % 3:
        raise ModelError(
            f"each tensor needs a scale and a zero point: expected a multiple of 3 inputs, got {len(inputs)}"
        )
    parts = [dequantize_tensor(*triple) for triple in itertools.batched(inputs, 3, strict=True)]
    return quantize_tensor(ops.concat(parts, node["axis"]), scale, zero_point)


def _make_qlinear_lowering(function: Callable[..., Tensor], arity: int) -> Callable[..., Tensor]:
    """Wrap `function` as a lowering of `arity` (tensor, scale, zero point) triples and the output's parameters."""

    def lower_quantized(node: Node, *inputs: Tensor) -> Tensor:
        scale, zero_point = pad_inputs(2, inputs[3 * arity :])
        float_inputs = [dequantize_tensor(*pad_inputs(3, inputs[start:])) for start in range(0, 3 * arity, 3)]
        return quantize_tensor(function(node, *float_inputs), scale, zero_point, inputs[0].dtype)

    return lower_quantized


def _lower_activation(node: Node, x: Tensor) -> Tensor:
    kind, opset = node.operation.kind.removeprefix("QLinear"), node.get("opset", NEWEST_OPSET)
    return lower_as_standard(node, kind, x, opset=opset, axis=node.get("axis", -1))


def _lower_average_pool(node: Node, x: Tensor) -> Tensor:
    is_channels_last = node.get("channels_last")
    overrides: dict[str, Any] = {}
    x = to_channels_first(x) if is_channels_last else x
    if node.get("ceil_mode") and node.get("count_include_pad") and not node.get("auto_pad", "").startswith("SAME"):
        # Unlike AveragePool, this operator also counts the padding that `ceil_mode` adds.
        window_axes = [
            window_axis.apply_ceil_mode()
            for window_axis in windows.resolve_window_axes(node, x.shape[2:], node["kernel_shape"])
        ]
        pads = [window_axis.pad_before for window_axis in window_axes] + [
            window_axis.pad_after for window_axis in window_axes
        ]
        overrides = {"pads": pads, "ceil_mode": 0, "auto_pad": "NOTSET"}
    y = lower_as_standard(node, node.operation.kind.removeprefix("QLinear"), x, **overrides)
    return to_channels_last(y) if is_channels_last else y


@register_lowering("QLinearWhere", domain=MICROSOFT)
def _lower_quantized_where(node: Node, condition: Tensor, *inputs: Tensor) -> Tensor:
    return _make_qlinear_lowering(lambda _, *choices: ops.where(condition, *choices), 2)(node, *inputs)


register_lowering("QLinearAdd", domain=MICROSOFT)(_make_qlinear_lowering(lambda _, *inputs: ops.add(*inputs), 2))
register_lowering("QLinearMul", domain=MICROSOFT)(_make_qlinear_lowering(lambda _, *inputs: ops.multiply(*inputs), 2))
register_lowering("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax", domain=MICROSOFT)(
    _make_qlinear_lowering(_lower_activation, 1)
)
register_lowering("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)(
    _make_qlinear_lowering(_lower_average_pool, 1)
)
