"""Lowers quantized operators to QDQ patterns of core operations, which the CPU device fuses into integer kernels."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.onnx.node import Node, pad_inputs, register_lowering
from nnrt.frontends.onnx.operators.common import to_channels_first, to_channels_last
from nnrt.frontends.onnx.operators.windows import convolve_channels_last, to_filters_last
from nnrt.frontends.onnx.values import Value, widen_to_tensor
from nnrt.graph import Dim, dims
from nnrt.ir.operations.block_quantization import dequantize_blocks
from nnrt.ir.operations.dynamic_quantization import fit_quantization
from nnrt.ir.operations.movement import reshape_along_axis
from nnrt.ir.shapes import normalize_axis, replace_axis
from nnrt.ir.tensor import Tensor


def _reshape_per_axis(parameter: Tensor | None, axis: int, rank: int) -> Tensor:
    """Reshape a scale or zero point to broadcast. It is a scalar, a vector along `axis`, or already broadcastable."""
    if parameter is None:
        return ops.asarray(0, np.int32)
    if parameter.size == 1:
        return parameter.reshape(())
    return reshape_along_axis(parameter, axis, rank) if parameter.ndim == 1 else parameter


def dequantize_tensor(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = -1) -> Tensor:
    return ops.dequantize(x, _reshape_per_axis(scale, axis, x.ndim), _reshape_per_axis(zero_point, axis, x.ndim))


def quantize_tensor(x: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DTypeLike = np.uint8) -> Tensor:
    """Quantize `x` to the type of `zero_point`, or to `dtype` if `zero_point` is None."""
    dtype = dtype if zero_point is None else zero_point.dtype
    return ops.quantize(x, _reshape_per_axis(scale, -2, x.ndim), _reshape_per_axis(zero_point, -2, x.ndim), dtype=dtype)


def _subtract_zero_point(x: Tensor, zero_point: Tensor | None, axis: int = -1) -> Tensor:
    zero_point = _reshape_per_axis(zero_point, axis, x.ndim)
    if x.value is not None and x.dtype in (np.int8, np.uint8) and zero_point.value is not None:
        return ops.dequantize(x, 1, zero_point).astype(np.int32)  # A cast would fold to four times the weights' size.
    return x.astype(np.int32) - zero_point.astype(np.int32)


def align_parameters(x: Tensor, axis: int, block: Dim, *parameters: Tensor | None) -> list[Tensor]:
    """Return `x` and `parameters`, broadcastable together. `axis` is split into blocks if `block` divides it."""
    if dims.is_provably_true(block < 0):
        raise ModelError(f"expected a nonnegative block_size, got {block}")
    shaped = [_reshape_per_axis(parameter, axis, x.ndim) for parameter in parameters]
    if block == 0:
        return [x, *shaped]
    axis = normalize_axis(axis, x.ndim)
    if dims.is_provably_true(dims.equal(x.shape[axis] % block, 0)):
        blocks = x.reshape(replace_axis(x.shape, axis, x.shape[axis] // block, block))
        return [
            blocks,
            *(ops.expand_dims(parameter, axis + 1) if parameter.ndim else parameter for parameter in shaped),
        ]
    return [
        x,
        *(
            ops.take(parameter, ops.arange(x.shape[axis]) // block, axis) if parameter.ndim else parameter
            for parameter in shaped
        ),
    ]


def _align_node_parameters(node: Node, x: Tensor, *parameters: Tensor | None) -> list[Tensor]:
    return align_parameters(x, node.get("axis", 1), node.get("block_size", 0), *parameters)


def dequantize_widened(quantized_values: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Dequantize `quantized_values`, which may be floats that were widened from a storage type."""
    return (
        (quantized_values - zero_point) * scale
        if quantized_values.dtype.kind == "f"
        else ops.dequantize(quantized_values, scale, zero_point)
    )


@register_lowering(
    "QuantizeLinear", limits="to floats, and to integers narrower than 8 bits; a `precision` of bfloat16"
)
def lower_quantize_linear(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    dtype = node.get_dtype("output_dtype", np.uint8 if zero_point is None else zero_point.dtype)
    if zero_point is not None and zero_point.dtype != dtype:
        raise ModelError(f"expected a zero point of type output_dtype={dtype}, got {zero_point.dtype}")
    precision = node.get_dtype(
        "precision", scale.dtype if node.version >= 23 and scale.dtype.kind == "f" else np.float32
    )
    values, scale_values, zero_values = _align_node_parameters(node, x, scale, zero_point)
    if precision != np.float32:
        values, scale_values = _divide_in_precision(values, scale_values, precision), ops.asarray(1, np.float32)
    return ops.quantize(values, scale_values, zero_values, dtype=dtype).reshape(x.shape)


def _divide_in_precision(x: Tensor, scale: Tensor, precision: np.dtype[Any]) -> Tensor:
    """Compute `x / scale` in `precision`, as float32 values that round to the same integers."""
    if precision == np.float64:
        return ops.round(x.astype(precision) / scale.astype(precision)).astype(np.float32)
    if precision != np.float16:
        raise UnsupportedError(f"QuantizeLinear with the precision {precision} is not supported")

    def round_to_float16(values: Tensor) -> Tensor:  # Only an explicit cast rounds: arithmetic runs in float32.
        return values.astype(np.float16).astype(np.float32)

    return round_to_float16(round_to_float16(x) / round_to_float16(scale))


@register_lowering(
    "DequantizeLinear",
    accepts_non_tensors=True,
    limits="floats, and integers narrower than 8 bits, except as constants",
)
def lower_dequantize_linear(node: Node, quantized_values: Value, scale: Value, zero_point: Value = None) -> Tensor:
    x, scale_values = widen_to_tensor(quantized_values), widen_to_tensor(scale)
    zero_values = None if zero_point is None else widen_to_tensor(zero_point)
    if (dequantized_values := _try_dequantize_block_matrix(node, x, scale_values, zero_values)) is None:
        dequantized_values = dequantize_widened(*_align_node_parameters(node, x, scale_values, zero_values)).reshape(
            x.shape
        )
    return dequantized_values.astype(node.get_dtype("output_dtype", scale_values.dtype))


def _try_dequantize_block_matrix(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor | None:
    """Dequantize a constant matrix in the block format that matmul kernels read directly. Return None for others."""
    block, zero_point = node.get("block_size", 0), ops.asarray(0) if zero_point is None else zero_point
    if block <= 0 or x.value is None or x.ndim != 2 or x.dtype not in (np.int8, np.uint8):
        return None
    axis = normalize_axis(node.get("axis", 1), 2)
    depth = x.value.shape[axis]
    if scale.shape != replace_axis(x.shape, axis, -(-depth // block)) or zero_point.shape not in ((), scale.shape):
        return None
    operands = (parameter.T if axis and parameter.ndim else parameter for parameter in (x, scale, zero_point))
    dequantized_values = dequantize_blocks(*operands, bits=8, block=block, depth=depth)
    return dequantized_values.T if axis else dequantized_values


@register_lowering("DynamicQuantizeLinear")
def lower_dynamic_quantize(_: Node, x: Tensor) -> list[Tensor]:
    scale, zero_point = fit_quantization(x)
    return [ops.quantize(x, scale, zero_point, dtype=np.uint8), scale, zero_point.astype(np.uint8)]


@register_lowering("MatMulInteger")
def lower_matmul_integer(
    _: Node, a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return _subtract_zero_point(a, a_zero_point, -2) @ _subtract_zero_point(b, b_zero_point)


@register_lowering("ConvInteger")
def _lower_conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None
) -> Tensor:
    return to_channels_first(
        convolve_channels_last(
            node,
            _subtract_zero_point(to_channels_last(x), x_zero_point),
            _subtract_zero_point(to_filters_last(w), w_zero_point),
        )
    )


@register_lowering("QLinearMatMul")
def _lower_qlinear_matmul(_: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, scale, zero_point = inputs
    return quantize_tensor(
        dequantize_tensor(a, a_scale, a_zero_point, -2) @ dequantize_tensor(b, b_scale, b_zero_point), scale, zero_point
    )


@register_lowering("QLinearConv")
def _lower_qlinear_conv(node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, scale, zero_point, quantized_bias = pad_inputs(9, inputs)
    bias = None if quantized_bias is None else dequantize_tensor(quantized_bias, x_scale * w_scale, None)
    y = convolve_channels_last(
        node,
        dequantize_tensor(to_channels_last(x), x_scale, x_zero_point),
        dequantize_tensor(to_filters_last(w), w_scale, w_zero_point),
        bias,
    )
    return to_channels_first(quantize_tensor(y, scale, zero_point))
