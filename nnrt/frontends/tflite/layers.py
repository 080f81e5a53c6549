"""Lowerings of matrix multiplication, convolution, pooling and resize operators."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.tflite.lowering import Node, register_lowering
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations.dynamic_quantization import fake_quantize
from nnrt.ir.operations.spatial import get_effective_kernel_size
from nnrt.ir.scalars import require_static_dim
from nnrt.ops import Tensor
from nnrt.ops.resizing import resize_image

_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_PADDINGS = {0: "same", 1: "valid"}


def _apply_bias_and_activation(node: Node, product: Tensor, data_index: int = 0, bias_index: int = 2) -> Tensor:
    """Add input `bias_index` to `product` (of input `data_index` and the weights), then apply the activation."""
    if not node.has_input(bias_index) or node[bias_index].size == 0:
        return node.activation(product)
    bias = node[bias_index].reshape(node[bias_index].size)
    data_quantization, weight_quantization = node.get_quantization(data_index), node.get_quantization(1)
    if data_quantization and weight_quantization and bias.dtype.kind == "i":
        # LiteRT adds the bias to the integer accumulators, so its declared scale is ignored.
        bias = ops.dequantize(
            bias, np.asarray(np.multiply(data_quantization.scale, weight_quantization.scale), np.float32)
        )
    elif node.get_blockwise_operand(1) is not None and (declared := node.operation.inputs[bias_index].quantization):
        bias = ops.dequantize(bias, declared)
    return node.activation(product + bias)


def _quantize_hybrid_input(node: Node, x: Tensor, batch_rank: int) -> Tensor:
    """Quantize a float `x` dynamically if the weights are quantized, as LiteRT's hybrid kernels do.

    Each index into the first `batch_rank` axes (a row or an image) has its own scale.
    """
    return fake_quantize(x, batch_rank) if node[0].dtype == np.float32 and node.get_quantization(1) else x


@register_lowering("FULLY_CONNECTED")
def _lower_fully_connected(node: Node) -> Tensor:
    node.get_enum_option("weights_format", {0: "default"})
    weights = node.dequantize_weights(1, (1, 0))
    x = node[0] if node.get_option("keep_num_dims") else ops.reshape(node[0], (-1, weights.shape[0]))
    return _apply_bias_and_activation(
        node, _quantize_hybrid_input(node, node.dequantize_input(0, x), x.ndim - 1) @ weights
    )


@register_lowering("BATCH_MATMUL")
def _lower_batch_matmul(node: Node) -> Tensor:
    returns_accumulators = node.output.dtype == np.int32 and node[0].dtype == np.int8  # Scales are ignored.
    quantizations = filter(None, (node.get_quantization(0), node.get_quantization(1), node.output.quantization))
    if returns_accumulators and any(np.any(quantization.zero_point) for quantization in quantizations):
        raise UnsupportedError("int8 inputs with an int32 output must all have zero_point=0")

    def transpose_operand(index: int, option: str) -> Tensor:
        axes = list(range(node[index].ndim))
        axes[-2:] = axes[-2:][:: -1 if node.get_option(option) else 1]
        return (
            ops.permute_dims(node[index], axes).astype(np.int32)
            if returns_accumulators
            else node.dequantize_weights(index, axes)
        )

    x = transpose_operand(0, "adj_x")
    return _quantize_hybrid_input(node, x, x.ndim - 1) @ transpose_operand(1, "adj_y")


def _read_geometry(node: Node, axes: str) -> dict[str, Any]:
    return {
        "strides": [node.get_option(f"stride_{axis}") for axis in axes],
        "dilations": [node.get_option(f"dilation_{axis}_factor", 1) for axis in axes],
        "pads": node.get_enum_option("padding", _PADDINGS),
    }


def _convolve(node: Node, filters: Tensor, axes: str) -> Tensor:
    node.get_ranked_input(0, filters.ndim)
    groups = require_static_dim(dims.floor_divide(node[0].shape[-1], filters.shape[-2]), "the number of channels")
    x = (
        node.dequantize_input(0)
        if filters.shape[-2] == 1
        else _quantize_hybrid_input(node, node.dequantize_input(0), 1)
    )
    return _apply_bias_and_activation(node, ops.conv(x, filters, groups=groups, **_read_geometry(node, axes)))


@register_lowering("CONV_2D")
def _lower_conv_2d(node: Node) -> Tensor:
    return _convolve(node, node.dequantize_weights(1, (1, 2, 3, 0)), "hw")


@register_lowering("DEPTHWISE_CONV_2D")
def _lower_depthwise_conv_2d(node: Node) -> Tensor:
    return _convolve(node, node.dequantize_weights(1, (1, 2, 0, 3)), "hw")


@register_lowering("CONV_3D")
def _lower_conv_3d(node: Node) -> Tensor:
    return _convolve(node, node.dequantize_weights(1, range(5)), "dhw")


def _convolve_transposed(x: Tensor, filters: Tensor, sizes: Sequence[Dim], geometry: dict[str, Any]) -> Tensor:
    """Apply to `x` the transpose of the convolution that maps the spatial `sizes` to the shape of `x`."""
    if not x.ndim == filters.ndim == len(sizes) + 2:
        raise ModelError(
            f"expected an input and filters of rank {len(sizes) + 2} for output sizes {sizes}, "
            f"got shapes {x.shape} and {filters.shape}"
        )
    pads = []
    axes = zip(x.shape[1:], sizes, filters.shape, geometry["strides"], geometry["dilations"], strict=False)
    for input_size, output_size, kernel_size, stride, dilation in axes:
        if padding := geometry.get("pads"):
            expected = dims.ceil_divide(
                output_size
                if padding == "same"
                else output_size - get_effective_kernel_size(kernel_size, dilation) + 1,
                stride,
            )
            require(
                dims.equal(expected, input_size),
                "output size {}: expected input size {}, got {}",
                output_size,
                expected,
                input_size,
            )
        total_padding = (input_size - 1) * stride + get_effective_kernel_size(kernel_size, dilation) - output_size
        before = dims.maximum(total_padding, 0) // 2
        pads.append((before, total_padding - before))
    return ops.conv_transpose(x, filters, strides=geometry["strides"], dilations=geometry["dilations"], pads=pads)


@register_lowering("TRANSPOSE_CONV")
def _lower_transpose_conv(node: Node) -> Tensor:
    product = _convolve_transposed(
        node.dequantize_input(2),
        node.dequantize_weights(1, (1, 2, 3, 0)),
        node.get_dims(0)[1:-1],
        _read_geometry(node, "hw"),
    )
    return _apply_bias_and_activation(node, product, data_index=2, bias_index=3)


@register_lowering("CONV_3D_TRANSPOSE")
def _lower_conv_3d_transpose(node: Node) -> Tensor:
    product = _convolve_transposed(
        node.dequantize_input(2),
        node.dequantize_weights(1, (0, 1, 2, 4, 3)),
        node.get_dims(0)[1:-1],
        _read_geometry(node, "dhw"),
    )
    return _apply_bias_and_activation(node, product, data_index=2, bias_index=3)


@register_lowering("Convolution2DTransposeBias", custom=True)
def _lower_mediapipe_transpose_conv(node: Node) -> Tensor:
    """Lower MediaPipe's custom operator. Its options are a C struct, in which padding=1 means SAME."""
    options = node.get_option("options", b"")
    if not isinstance(options, bytes) or len(options) < _MEDIAPIPE_OPTIONS.size:
        raise ModelError(f"expected custom options with 3 int32 values (padding and strides), got {options!r:.80}")
    if any(options[_MEDIAPIPE_OPTIONS.size :]):
        raise UnsupportedError(f"options after the padding and two strides are not supported, got {options!r:.80}")
    padding, stride_w, stride_h = _MEDIAPIPE_OPTIONS.unpack_from(options)
    x, filters, strides = node.get_ranked_input(0, 4), node.dequantize_weights(1, (1, 2, 3, 0)), (stride_h, stride_w)
    sizes = [
        (size - 1) * stride
        + (dims.minimum(kernel_size, dims.modulo(size - 1, stride) + 1) if padding == 1 else kernel_size)
        for size, kernel_size, stride in zip(x.shape[1:], filters.shape, strides, strict=False)
    ]
    # The output size is ambiguous. LiteRT uses the declared one if the input has its declared shape.
    if x.shape[1:] == node.operation.inputs[0].declared.shape[1:] and len(node.output.declared.shape) == 4:
        sizes = list(node.output.declared.shape[1:-1])
    return _apply_bias_and_activation(
        node, _convolve_transposed(node.dequantize_input(0), filters, sizes, {"strides": strides, "dilations": (1, 1)})
    )


def _read_pool_geometry(node: Node) -> dict[str, Any]:
    return {"window": (node.get_option("filter_height"), node.get_option("filter_width")), **_read_geometry(node, "hw")}


@register_lowering("AVERAGE_POOL_2D")
def _lower_average_pool(node: Node) -> Tensor:
    return node.activation(ops.average_pool(node.dequantize_input(0), **_read_pool_geometry(node)))


@register_lowering("L2_POOL_2D")
def _lower_l2_pool(node: Node) -> Tensor:
    return node.activation(
        ops.sqrt(ops.average_pool(ops.square(node.dequantize_input(0)), **_read_pool_geometry(node)))
    )


@register_lowering("MAX_POOL_2D")
def _lower_max_pool(node: Node) -> Tensor:
    pooled = ops.max_pool(node[0], **_read_pool_geometry(node))
    return node.activation(node.dequantize_input(0, pooled)) if node.get_option("fused_activation_function") else pooled


def _lower_resize(node: Node, x: Tensor, mode: str) -> Tensor:
    sizes = node.get_dims(1)
    if x.ndim != 4 or len(sizes) != 2:
        raise ModelError(f"expected an input of rank 4 and 2 output sizes, got shape {x.shape} and sizes {sizes}")
    align_corners, half_pixel_centers = node.get_option("align_corners"), node.get_option("half_pixel_centers")
    if not (align_corners and half_pixel_centers):
        return resize_image(x, sizes, mode, align_corners, half_pixel_centers)
    if mode != "nearest":
        raise ModelError("align_corners and half_pixel_centers cannot both be true")
    for axis, size in enumerate(sizes, 1):
        x = ops.take(x, _compute_aligned_half_pixel_indices(x.shape[axis], size), axis)
    return x


def _compute_aligned_half_pixel_indices(input_size: Dim, output_size: Dim) -> Tensor:
    """Return nearest-neighbor indices with the scale of `align_corners` and the offset of `half_pixel_centers`."""
    is_aligned = dims.select(output_size > 1, 1, 0)
    scale = ops.asarray(input_size - is_aligned, np.float32) / ops.asarray(output_size - is_aligned, np.float32)
    positions = (ops.arange(output_size).astype(np.float32) + 0.5) * scale
    floor_positions = ops.floor(positions)
    return ops.minimum(
        ops.where(positions - floor_positions >= 0.5, floor_positions + 1, floor_positions).astype(np.int64),
        input_size - 1,
    )


@register_lowering("RESIZE_BILINEAR")
def _lower_resize_bilinear(node: Node) -> Tensor:
    return _lower_resize(node, node.dequantize_input(0), "linear")


@register_lowering("RESIZE_NEAREST_NEIGHBOR")
def _lower_resize_nearest_neighbor(node: Node) -> Tensor:
    return _lower_resize(node, node[0], "nearest")
