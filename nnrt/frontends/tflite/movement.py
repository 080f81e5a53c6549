"""Lowerings of tensor-creation and data-movement operators. Quantized values are copied without dequantization."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.composites import lookup
from nnrt.frontends.composites.mirror_padding import pad_mirrored
from nnrt.frontends.tflite import blocks
from nnrt.frontends.tflite.lowering import LOWERINGS, Node, register_lowering
from nnrt.graph import Dim, dims
from nnrt.ir.builder import make_dims_tensor, require
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.shapes import broadcast_shapes, normalize_axis
from nnrt.ops import Tensor, rearrange

LOWERINGS.update(
    BATCH_TO_SPACE_ND=lambda node: rearrange.batch_to_space(node[0], node.get_dims(1), _get_padding_pairs(node, 2)),
    BROADCAST_ARGS=lambda node: make_dims_tensor(broadcast_shapes(tuple(node.get_dims(0)), tuple(node.get_dims(1)))),
    BROADCAST_TO=lambda node: ops.broadcast_to(node[0], node.get_dims(1)),
    DENSIFY=lambda node: node[0],  # Sparse constants are densified by the reader.
    DEPTH_TO_SPACE=lambda node: rearrange.depth_to_space(node[0], node.get_option("block_size")),
    EXPAND_DIMS=lambda node: ops.expand_dims(node[0], node.get_axis(1)),
    FILL=lambda node: ops.full(node.get_dims(0), node[1].reshape(())),
    GATHER_ND=lambda node: ops.gather_nd(node[0], require_nonnegative_indices(node[1])),
    PACK=lambda node: ops.stack([node.requantize_input(index) for index in range(len(node))], node.get_option("axis")),
    RANGE=lambda node: ops.arange(node[0], node[1], node[2]),
    RANK=lambda node: ops.asarray(node[0].ndim),
    REVERSE_V2=lambda node: ops.flip(node[0], node.get_axes(1)),
    SHAPE=lambda node: make_dims_tensor(node[0].shape),
    SPACE_TO_DEPTH=lambda node: rearrange.space_to_depth(node[0], node.get_option("block_size")),
    SQUEEZE=lambda node: ops.squeeze(node[0], node.get_option("squeeze_dims") or None),
    TILE=lambda node: ops.tile(node[0], _get_per_axis_input(node, 1)),
    TRANSPOSE=lambda node: ops.permute_dims(node[0], node.get_axes(1)),
    ZEROS_LIKE=lambda node: ops.full(node[0].shape, _get_zero_point(node), node[0].dtype),
)


def _get_per_axis_input(node: Node, index: int) -> list[Dim]:
    """Return the values of input `index`, which must have one integer for each axis of input 0."""
    values = node.get_dims(index)
    if len(values) != node[0].ndim:
        raise ModelError(f"input {index}: expected one value per axis of shape {node[0].shape}, got {len(values)}")
    return values


def _get_padding_pairs(node: Node, index: int) -> list[tuple[Dim, Dim]]:
    """Return the paddings or crops in input `index` as a (before, after) pair for each axis."""
    values = node.get_dims(index)
    for value in values:
        require(value >= 0, f"the paddings or crops in input {index} must not be negative, got {{}}", value)
    return list(zip(values[::2], values[1::2], strict=False))


def _get_zero_point(node: Node) -> Any:
    """Return the output's per-tensor zero point, or 0 if it has none."""
    quantization = node.output.quantization
    return quantization.zero_point if quantization and quantization.axis is None else 0


@register_lowering("RESHAPE")
def _lower_reshape(node: Node) -> Tensor:
    shape = node.get_option("new_shape", ())  # A shape input overrides it.
    if node.has_input(1) and node[1].ndim == 1 and node[1].dtype.kind == "i":
        return ops.reshape(node[0], node.get_dims(1))
    return ops.reshape(node[0], () if shape == (0,) else shape)  # Old converters wrote a scalar's shape as [0].


@register_lowering("CONCATENATION")
def _lower_concatenation(node: Node) -> Tensor:
    parts = map(
        node.dequantize_input if node.get_option("fused_activation_function") else node.requantize_input,
        range(len(node)),
    )
    return node.activation(ops.concat(list(parts), node.get_option("axis")))


def _read_output_count(node: Node, option: str) -> int:
    if node.get_option(option) != len(node.operation.outputs):
        raise ModelError(f"expected {option}={node.get_option(option)} outputs, got {len(node.operation.outputs)}")
    return node.get_option(option)


@register_lowering("SPLIT")
def _lower_split(node: Node) -> list[Tensor]:
    return ops.split(node[1], _read_output_count(node, "num_splits"), node.get_axis(0))


@register_lowering("SPLIT_V")
def _lower_split_v(node: Node) -> list[Tensor]:
    x, sizes = node[0], node.get_dims(1)
    if len(sizes) != _read_output_count(node, "num_splits"):
        raise ModelError(f"input 1: expected num_splits={node.get_option('num_splits')} sizes, got {len(sizes)}")
    axis = normalize_axis(node.get_axis(2), x.ndim)
    inferred_size = x.shape[axis] - sum(dims.maximum(size, 0) for size in sizes)
    return ops.split(x, [dims.select(dims.equal(size, -1), inferred_size, size) for size in sizes], axis)


@register_lowering("UNPACK")
def _lower_unpack(node: Node) -> list[Tensor]:
    axis = node.get_option("axis")
    return [ops.squeeze(part, axis) for part in ops.split(node[0], [1] * _read_output_count(node, "num"), axis)]


@register_lowering("SLICE")
def _lower_slice(node: Node) -> Tensor:
    x, starts = node[0], _get_per_axis_input(node, 1)
    axes = zip(x.shape, starts, _get_per_axis_input(node, 2), strict=True)
    return ops.window(
        x, starts, [dims.select(dims.equal(size, -1), extent - start, size) for extent, start, size in axes]
    )


@register_lowering("STRIDED_SLICE")
def _lower_strided_slice(node: Node) -> Tensor:
    masks = rearrange.SliceMasks(*(node.get_option(f"{name}_mask") for name in rearrange.SliceMasks._fields))
    return rearrange.strided_slice(
        node[0], node.get_dims(1), node.get_dims(2), node.get_dims(3), masks, node.get_option("offset")
    )


@register_lowering("SPACE_TO_BATCH_ND")
def _lower_space_to_batch(node: Node) -> Tensor:
    return rearrange.space_to_batch(node[0], node.get_dims(1), _get_padding_pairs(node, 2), _get_zero_point(node))


@register_lowering("REVERSE_SEQUENCE")
def _lower_reverse_sequence(node: Node) -> Tensor:
    return rearrange.reverse_sequence(node[0], node[1], node.get_option("seq_dim"), node.get_option("batch_dim"))


@register_lowering("ONE_HOT")
def _lower_one_hot(node: Node) -> Tensor:
    return rearrange.one_hot(
        node[0], node.get_dim(1), node[2].reshape(()), node[3].reshape(()), node.get_option("axis")
    )


@register_lowering("DYNAMIC_UPDATE_SLICE")
def _lower_dynamic_update_slice(node: Node) -> Tensor:
    x, update = node[0], node.get_ranked_input(1, node[0].ndim)
    axes = zip(_get_per_axis_input(node, 2), x.shape, update.shape, strict=True)
    return ops.update_slice(x, update, [dims.clamp(start, 0, extent - size) for start, extent, size in axes])


@register_lowering("PAD", "PADV2")
def _lower_pad(node: Node) -> Tensor:
    return ops.pad(node[0], _get_padding_pairs(node, 1), value=node[2] if node.has_input(2) else _get_zero_point(node))


@register_lowering("MIRROR_PAD")
def _lower_mirror_pad(node: Node) -> Tensor:
    return pad_mirrored(
        node[0], _get_padding_pairs(node, 1), node.get_enum_option("mode", {0: "reflect", 1: "symmetric"})
    )


@register_lowering("GATHER")
def _lower_gather(node: Node) -> Tensor:
    x, indices = node[0], require_nonnegative_indices(node[1])
    axis, batch_dims = normalize_axis(node.get_option("axis"), x.ndim), node.get_option("batch_dims")
    batch_dims += indices.ndim * (batch_dims < 0)
    if not batch_dims:
        return ops.take(x, indices, axis)
    if not 0 <= batch_dims <= min(axis, indices.ndim):
        raise ModelError(f"expected 0 <= batch_dims <= min(axis={axis}, indices rank={indices.ndim}), got {batch_dims}")
    gathered = ops.gather_nd(ops.moveaxis(x, axis, batch_dims), ops.expand_dims(indices, -1), batch_dims)
    # gather_nd puts the axes between the batch axes and `axis` after the index axes: restore their order.
    axes, end = list(range(gathered.ndim)), indices.ndim + axis - batch_dims
    axes[batch_dims:end] = axes[indices.ndim : end] + axes[batch_dims : indices.ndim]
    return ops.permute_dims(gathered, axes)


@register_lowering("EMBEDDING_LOOKUP")
def _lower_embedding_lookup(node: Node) -> Tensor:
    ids, quantization = require_nonnegative_indices(node[0]), node.get_quantization(1)
    if (table := node.get_blockwise_operand(1)) is not None:
        return blocks.dequantize_tensor(table, node[1], ids)
    rows = ops.take(node[1], ids)
    if quantization is None or node.output.dtype.kind != "f":
        return rows
    scale, zero_point = quantization.to_arrays(node[1].ndim)
    if zero_point.any():
        raise UnsupportedError("a quantized table with a float output must have zero_point=0")
    # The table is symmetric, and signed whatever its declared type.
    rows = ops.bitcast(rows, np.int8) if rows.dtype == np.uint8 else rows
    return ops.dequantize(rows, ops.take(scale, ids) if quantization.axis == 0 else scale)


@register_lowering("HASHTABLE_LOOKUP")
def _lower_hashtable_lookup(node: Node) -> tuple[Tensor, Tensor]:
    return lookup.look_up_hashtable(node[0], node[1], node[2])


@register_lowering("LSH_PROJECTION")
def _lower_lsh_projection(node: Node) -> Tensor:
    kind = node.get_enum_option("type", {1: "sparse", 2: "dense"})
    return lookup.project_lsh(node[0], node[1], node[2] if node.has_input(2) else None, kind)


@register_lowering("SCATTER_ND")
def _lower_scatter_nd(node: Node) -> Tensor:
    """Updates with duplicate indices are summed relative to the zero point."""
    updates, zero = node[1], np.asarray(_get_zero_point(node)).astype(node[1].dtype)
    updates, reduction = (updates, "maximum") if updates.dtype == bool else (updates - zero, "add")
    return ops.scatter_nd(
        ops.full(node.get_dims(2), zero, updates.dtype), require_nonnegative_indices(node[0]), updates, reduction
    )


@register_lowering("SPARSE_TO_DENSE")
def _lower_sparse_to_dense(node: Node) -> Tensor:
    indices = require_nonnegative_indices(node.get_ranked_input(0, 0, 1, 2))
    indices = indices if indices.ndim == 2 else indices.reshape(indices.size, 1)
    values = ops.broadcast_to(node[2], indices.shape[:1])
    return ops.scatter_nd(ops.full(node.get_dims(1), node[3].reshape(())), indices, values)


def _set_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    if x.ndim < 2 or diagonal.ndim != x.ndim - 1:
        raise ModelError(
            f"expected a matrix of rank >= 2 and a diagonal with one axis fewer, got {x.shape} and {diagonal.shape}"
        )
    rows, columns = x.shape[-2:]
    by_row = ops.pad(diagonal, [*[(0, 0)] * (x.ndim - 2), (0, rows - dims.minimum(rows, columns))])
    return ops.where(ops.expand_dims(ops.arange(rows), 1) == ops.arange(columns), ops.expand_dims(by_row, -1), x)


@register_lowering("MATRIX_DIAG")
def _lower_matrix_diag(node: Node) -> Tensor:
    diagonal = node[0]
    return _set_diagonal(ops.zeros(diagonal.shape + diagonal.shape[-1:], diagonal.dtype), diagonal)


@register_lowering("MATRIX_SET_DIAG")
def _lower_matrix_set_diag(node: Node) -> Tensor:
    return _set_diagonal(node[0], node[1])
