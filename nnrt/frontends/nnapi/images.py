"""Lowers NNAPI's convolution, pooling, resize and block operations. `Node` supplies images in NHWC layout."""

from collections.abc import Sequence

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.nnapi.movement import get_pad_pairs
from nnrt.frontends.nnapi.node import LOWERINGS, Node, register_lowering
from nnrt.frontends.nnapi.specification.enumerations import PaddingCode
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations.spatial import PadsLike
from nnrt.ir.scalars import require_static_dim, to_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ops import Tensor, rearrange
from nnrt.ops.resizing import resize_image

_PADDINGS: dict[int, str] = {PaddingCode.SAME: "same", PaddingCode.VALID: "valid"}

LOWERINGS.update(
    DEPTH_TO_SPACE=lambda node: rearrange.depth_to_space(node.get_raw("x"), node.get_dim("block")),
    SPACE_TO_DEPTH=lambda node: rearrange.space_to_depth(node.get_raw("x"), node.get_dim("block")),
    BATCH_TO_SPACE_ND=lambda node: rearrange.batch_to_space(node.get_raw("x"), node.get_dims("block"), [(0, 0)] * 2),
    SPACE_TO_BATCH_ND=lambda node: rearrange.space_to_batch(
        node.get_raw("x"), node.get_dims("block"), get_pad_pairs(node), node.get_zero_point("x")
    ),
    INSTANCE_NORMALIZATION=lambda node: ops.layer_norm(
        node["x"], node["gamma"], node["beta"], (1, 2), node.get_float("epsilon")
    ),
)


def _get_spatial_pair(node: Node, name: str) -> list[int]:
    return [node.get_int(f"{name}_{axis}", 1) for axis in ("height", "width")]


def _get_pads(node: Node) -> PadsLike:
    if "padding" in node:
        return node.get_choice("padding", _PADDINGS)
    return [(node.get_dim("top"), node.get_dim("bottom")), (node.get_dim("left"), node.get_dim("right"))]


def _build_conv(node: Node, filters: Tensor, groups: int) -> Tensor:
    strides, dilations = _get_spatial_pair(node, "stride"), _get_spatial_pair(node, "dilation")
    return ops.conv(
        node["x"], filters, node.get_bias(), strides=strides, dilations=dilations, pads=_get_pads(node), groups=groups
    )


@register_lowering("CONV_2D", "GROUPED_CONV_2D")
def _lower_conv(node: Node) -> Tensor:
    return _build_conv(node, node.get_dequantized("filters", (1, 2, 3, 0)), node.get_int("groups", 1))


@register_lowering("DEPTHWISE_CONV_2D")
def _lower_depthwise_conv(node: Node) -> Tensor:
    filters, channels = node.get_dequantized("filters", (1, 2, 0, 3)), node.get_raw("x").shape[3]
    unify_sizes(
        filters.shape[3], channels * node.get_dim("multiplier"), "the filters and the channels times the multiplier"
    )
    return _build_conv(node, filters, require_static_dim(channels, "the number of channels"))


@register_lowering("TRANSPOSE_CONV_2D")
def _lower_transpose_conv(node: Node) -> Tensor:
    x, filters, strides, pads = (
        node["x"],
        node.get_dequantized("filters", (1, 2, 3, 0)),
        _get_spatial_pair(node, "stride"),
        _get_pads(node),
    )
    if isinstance(pads, str):
        output_size = node.get_dims("shape")[2:] if node.is_channels_first else node.get_dims("shape")[1:3]
        axes = zip(x.shape[1:3], output_size, filters.shape, strides, strict=False)
        pads = [_compute_transpose_padding(*axis, is_same=pads == "same") for axis in axes]
    return ops.conv_transpose(x, filters, node.get_bias(), strides=strides, pads=pads)


def _compute_transpose_padding(size: Dim, output_size: Dim, window: Dim, stride: int, is_same: bool) -> Sequence[Dim]:
    """Return the padding of the forward convolution that maps `output_size` to `size` along one axis."""
    expected_input_size = dims.ceil_divide(output_size if is_same else output_size - window + 1, stride)
    require(
        dims.equal(expected_input_size, size),
        "output size {}: expected input size {}, got {}",
        output_size,
        expected_input_size,
        size,
    )
    total_padding = (size - 1) * stride + window - output_size
    before = dims.maximum(total_padding, 0) // 2
    return before, total_padding - before


@register_lowering("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
def _lower_pool(node: Node) -> Tensor:
    window, strides, pads = _get_spatial_pair(node, "window"), _get_spatial_pair(node, "stride"), _get_pads(node)
    for size, pair in zip(window, () if isinstance(pads, str) else pads, strict=False):
        require(dims.maximum(*pair) < size, "padding of {} and {} must be less than window size {}", *pair, size)
    if node.kind == "MAX_POOL_2D":
        return ops.max_pool(node.get_raw("x"), window, strides=strides, pads=pads)
    if node.kind == "L2_POOL_2D":
        return ops.sqrt(ops.average_pool(ops.square(node["x"]), window, strides=strides, pads=pads))
    return ops.average_pool(node["x"], window, strides=strides, pads=pads)


@register_lowering("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _lower_resize(node: Node) -> Tensor:
    align_corners, half_pixel_centers = node.get_bool("align_corners"), node.get_bool("half_pixel_centers")
    if align_corners and half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers cannot both be true")
    x = node["x"] if node.kind == "RESIZE_BILINEAR" else node.get_raw("x")
    sizes = [
        node.get_dim(axis)
        if axis in node
        else to_dim((ops.asarray(size, np.float32) * node[f"{axis}_scale"]).astype(np.int64))
        for axis, size in zip(("height", "width"), x.shape[1:3], strict=True)
    ]
    require(dims.minimum(*sizes) > 0, "expected a positive resize height and width, got {} and {}", *sizes)
    mode = "linear" if node.kind == "RESIZE_BILINEAR" else "nearest"
    return resize_image(x, sizes, mode, align_corners, half_pixel_centers)
