"""Lowers NNAPI's data-movement and lookup operations. Quantized values are moved without dequantization."""

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.composites.lookup import look_up_hashtable, project_lsh
from nnrt.frontends.composites.mirror_padding import pad_mirrored
from nnrt.frontends.nnapi.node import LOWERINGS, Node, ensure_1d, register_lowering
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import normalize_axis, replace_axis
from nnrt.ops import Tensor
from nnrt.ops.rearrange import SliceMasks, strided_slice

_PROJECTIONS = {1: "sparse_without_offsets", 2: "dense", 3: "sparse"}

LOWERINGS.update(
    RESHAPE=lambda node: ops.reshape(node.get_raw("x"), node.get_dims("shape")),
    EXPAND_DIMS=lambda node: ops.expand_dims(node.get_raw("x"), node.get_int("axis")),
    CONCATENATION=lambda node: ops.concat(node.requantize_inputs("parts"), node.get_int("axis")),
    PACK=lambda node: ops.stack(node.requantize_inputs("parts"), node.get_int("axis")),
    REVERSE=lambda node: ops.flip(node.get_raw("x"), node.get_int("axis")),
    TILE=lambda node: ops.tile(node.get_raw("x"), node.get_dims("multiples")),
    FILL=lambda node: ops.full(node.get_dims("shape"), node["value"]),
    RANK=lambda node: ops.asarray(node.get_raw("x").ndim),
    GATHER=lambda node: ops.take(node.get_raw("x"), require_nonnegative_indices(node["indices"]), node.get_int("axis")),
    EMBEDDING_LOOKUP=lambda node: ops.take(node.get_raw("x"), require_nonnegative_indices(node["indices"])),
    HASHTABLE_LOOKUP=lambda node: look_up_hashtable(node["lookups"], node["keys"], node.get_raw("x")),
    LSH_PROJECTION=lambda node: project_lsh(
        node["seeds"],
        node.get_as_declared_type("x"),
        node.get_optional("weights"),
        node.get_choice("kind", _PROJECTIONS),
    ),
)


def get_pad_pairs(node: Node) -> list[list[Dim]]:
    amounts = node.get_dims("pads")
    for amount in amounts:
        require(amount >= 0, f"{node.describe_input('pads')} must be non-negative, got {{}}", amount)
    return [amounts[start : start + 2] for start in range(0, len(amounts), 2)]


@register_lowering("SQUEEZE")
def _lower_squeeze(node: Node) -> Tensor:
    return ensure_1d(ops.squeeze(node.get_raw("x"), node.get_ints("axes") if "axes" in node else None))


@register_lowering("TRANSPOSE")
def _lower_transpose(node: Node) -> Tensor:
    x = node.get_raw("x")
    return ops.permute_dims(x, node.get_ints("axes")) if "axes" in node else x.T


@register_lowering("SPLIT")
def _lower_split(node: Node) -> list[Tensor]:
    count = len(node.outputs)
    require(dims.equal(node.get_dim("count"), count), f"expected split count {count}, got {{}}", node.get_dim("count"))
    return ops.split(node.get_raw("x"), count, node.get_int("axis"))


@register_lowering("SLICE")
def _lower_slice(node: Node) -> Tensor:
    x, starts = node.get_raw("x"), node.get_dims("begin")
    axes = zip(node.get_dims("size"), starts, x.shape, strict=True)
    return ops.window(
        x, starts, [dims.select(dims.equal(size, -1), axis_size - start, size) for size, start, axis_size in axes]
    )


@register_lowering("STRIDED_SLICE")
def _lower_strided_slice(node: Node) -> Tensor:
    x, strides = node.get_raw("x"), node.get_dims("strides")
    masks = SliceMasks(node.get_int("begin_mask"), node.get_int("end_mask"))
    shrink_axes = [axis for axis in range(x.ndim) if node.get_int("shrink_axis_mask") >> axis & 1]
    for axis in shrink_axes:
        require(strides[axis] > 0, f"axis {axis} is in shrink_axis_mask: expected stride > 0, got {{}}", strides[axis])
    return ensure_1d(
        ops.squeeze(strided_slice(x, node.get_dims("begin"), node.get_dims("end"), strides, masks), shrink_axes)
    )


@register_lowering("PAD", "PAD_V2")
def _lower_pad(node: Node) -> Tensor:
    x, value = node.get_raw("x"), node["value"] if "value" in node else ops.asarray(node.get_zero_point("x"))
    if node.get_quantization("x"):
        bounds = np.iinfo(x.dtype)
        is_in_range = to_dim((value >= bounds.min) & (value <= bounds.max))
        require(is_in_range, f"pad value {{}} is out of range for {x.dtype}", to_dim(value))
    return ops.pad(x, get_pad_pairs(node), value=value)


@register_lowering("MIRROR_PAD")
def _lower_mirror_pad(node: Node) -> Tensor:
    return pad_mirrored(node.get_raw("x"), get_pad_pairs(node), node.get_choice("mode", {0: "reflect", 1: "symmetric"}))


@register_lowering("CHANNEL_SHUFFLE")
def _lower_channel_shuffle(node: Node) -> Tensor:
    x, groups = node.get_raw("x"), node.get_int("groups")
    if groups < 1:
        raise ModelError(f"{node.describe_input('groups')} must be positive, got {groups}")
    axis = normalize_axis(node.get_int("axis"), x.ndim)
    require(
        dims.equal(x.shape[axis] % groups, 0), "channel count {} is not divisible by groups={}", x.shape[axis], groups
    )
    grouped = ops.reshape(x, replace_axis(x.shape, axis, groups, x.shape[axis] // groups))
    return ops.reshape(ops.moveaxis(grouped, axis, axis + 1), x.shape)
