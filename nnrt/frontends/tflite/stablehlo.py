"""Lowerings of the StableHLO operators in files converted from JAX and PyTorch, and of DILATE and REDUCE_WINDOW."""

from collections.abc import Callable, Sequence

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.composites.sliding import reduce_sliding_window
from nnrt.frontends.tflite.lowering import Node, register_lowering
from nnrt.graph import Dim, dims
from nnrt.ir.builder import require
from nnrt.ir.operations.indexing import resolve_slice
from nnrt.ir.shapes import replace_axis
from nnrt.ops import Tensor

_WINDOW_FUNCTIONS = {1: ops.add, 2: ops.multiply, 3: ops.minimum, 4: ops.maximum, 5: ops.logical_and, 6: ops.logical_or}
_SCATTER_REDUCTIONS = {
    (): None,
    ("STABLEHLO_ADD",): "add",
    ("STABLEHLO_MULTIPLY",): "multiply",
    ("STABLEHLO_MINIMUM",): "minimum",
    ("STABLEHLO_MAXIMUM",): "maximum",
}


def _get_per_axis_option(node: Node, option: str, count: int = 1, default: int | None = None) -> Sequence[int]:
    """Return `option`, which must have `count` values for each axis of input 0."""
    values = node.get_option(option, ()) or ([] if default is None else [default] * count * node[0].ndim)
    if len(values) != count * node[0].ndim:
        raise ModelError(
            f"{option}: expected {count * node[0].ndim} values for shape {node[0].shape}, got {len(values)}"
        )
    return values


def _dilate(x: Tensor, factors: Sequence[Dim], fill: Tensor) -> Tensor:
    if len(factors) != x.ndim:
        raise ModelError(f"expected {x.ndim} dilations for shape {x.shape}, got {len(factors)}")
    for axis, (size, factor) in enumerate(zip(x.shape, factors, strict=True)):
        require(factor >= 1, "expected dilation >= 1, got {}", factor)
        pads = [(0, factor - 1 if index == axis + 1 else 0) for index in range(x.ndim + 1)]
        dilated = ops.pad(ops.expand_dims(x, axis + 1), pads, value=fill).reshape(
            replace_axis(x.shape, axis, size * factor)
        )
        x = ops.slice_axis(dilated, axis, 0, dims.maximum((size - 1) * factor + 1, 0))
    return x


@register_lowering("DILATE")
def _lower_dilate(node: Node) -> Tensor:
    return _dilate(node[0], node.get_dims(1), node[2])


@register_lowering("STABLEHLO_PAD")
def _lower_pad(node: Node) -> Tensor:
    dilated = _dilate(node[0], [gap + 1 for gap in _get_per_axis_option(node, "interior_padding")], node[1])
    pads = zip(
        _get_per_axis_option(node, "edge_padding_low"), _get_per_axis_option(node, "edge_padding_high"), strict=True
    )
    return ops.pad(dilated, list(pads), value=node[1])


def _reduce_windows(x: Tensor, initial: Tensor, combine: Callable[..., Tensor], *geometry: Sequence[int]) -> Tensor:
    if any(len(values) != x.ndim for values in geometry):
        raise ModelError(f"expected {x.ndim} window sizes, strides and dilations for shape {x.shape}, got {geometry}")
    for axis, (window, stride, dilation) in enumerate(zip(*geometry, strict=True)):
        x = reduce_sliding_window(x, combine, axis, window, dilation)
        x = ops.slice_axis(x, axis, *resolve_slice(x.shape[axis], None, None, stride), stride)
    return combine(x, initial.reshape(()))


@register_lowering("REDUCE_WINDOW")
def _lower_builtin_reduce_window(node: Node) -> Tensor:
    combine = node.get_enum_option("reduce_function", _WINDOW_FUNCTIONS)
    return _reduce_windows(node[0], node[1], combine, node.get_axes(2), node.get_axes(3), node.get_axes(4))


@register_lowering("STABLEHLO_REDUCE_WINDOW")
def _lower_reduce_window(node: Node) -> Tensor:
    if (output_count := len(node.operation.subgraphs[0].outputs)) != 1:
        raise UnsupportedError(f"variadic reduction is not supported: expected 1 body output, got {output_count}")
    paddings = _get_per_axis_option(node, "padding", 2, default=0)
    x = _dilate(node[0], _get_per_axis_option(node, "base_dilations", default=1), node[1])
    x = ops.pad(x, list(zip(paddings[::2], paddings[1::2], strict=True)), value=node[1])
    geometry = (
        _get_per_axis_option(node, f"window_{name}", default=1) for name in ("dimensions", "strides", "dilations")
    )
    return _reduce_windows(x, node[1], lambda a, b: node.call_subgraph(0, [a, b])[0], *geometry)


def _compute_window_indices(node: Node, sizes: Sequence[Dim], *options: str) -> list[tuple[Tensor, Tensor]]:
    """Return, for each axis of input 0, the window start indices and the offsets within a window.

    Both broadcast to the shape of the gather's output or the scatter's updates. `options` are three option names: of
    that shape's window axes, of the collapsed input axes, and of the input axes that the index vector addresses.
    """
    window_axes, collapsed_axes, indexed_axes = (list(node.get_option(name, ())) for name in options)
    indices, vector_axis = node[1].astype(np.int64), node.get_option("index_vector_dim")
    indices = ops.expand_dims(indices, -1) if vector_axis == indices.ndim else ops.moveaxis(indices, vector_axis, -1)
    spanned_axes = [axis for axis in range(node[0].ndim) if axis not in collapsed_axes]
    if (
        len(spanned_axes) != len(window_axes)
        or indices.shape[-1] != len(indexed_axes)
        or window_axes != sorted(window_axes)
    ):
        raise ModelError(f"{', '.join(options)} are inconsistent with shapes {node[0].shape} and {node[1].shape}")
    starts = {
        axis: ops.expand_dims(x, window_axes) for axis, x in zip(indexed_axes, ops.unstack(indices, -1), strict=True)
    }
    ones = (1,) * (indices.ndim - 1 + len(window_axes))
    offsets = {
        axis: ops.arange(sizes[axis]).reshape(replace_axis(ones, window_axis, sizes[axis]))
        for axis, window_axis in zip(spanned_axes, window_axes, strict=True)
    }
    origin = ops.expand_dims(ops.zeros(indices.shape[:-1], np.int64), window_axes)
    return [(starts.get(axis, origin), offsets.get(axis, ops.asarray(0))) for axis in range(node[0].ndim)]


@register_lowering("STABLEHLO_GATHER")
def _lower_gather(node: Node) -> Tensor:
    """Start indices are clamped so that each slice is within bounds."""
    x, sizes = node[0], _get_per_axis_option(node, "slice_sizes")
    windows = _compute_window_indices(node, sizes, "offset_dims", "collapsed_slice_dims", "start_index_map")
    flat_indices = ops.asarray(0)
    for (start, offset), extent, size in zip(windows, x.shape, sizes, strict=True):
        require(size <= extent, "slice size {} exceeds dimension size {}", size, extent)
        flat_indices = flat_indices * extent + ops.clip(start, 0, extent - size) + offset
    return ops.take(x.reshape(x.size), flat_indices)


@register_lowering("STABLEHLO_SCATTER")
def _lower_scatter(node: Node) -> Tensor:
    """Out-of-bounds updates are dropped."""
    x, updates = node[0], node[2]
    computation = tuple(operation.kind for operation in node.operation.subgraphs[0].operations)
    if computation not in _SCATTER_REDUCTIONS:
        raise UnsupportedError(f"an update computation of {', '.join(computation)} is not supported")
    extents = (size for axis, size in enumerate(updates.shape) if axis in node.get_option("update_window_dims", ()))
    sizes = [1 if axis in node.get_option("inserted_window_dims", ()) else next(extents, 1) for axis in range(x.ndim)]
    windows = _compute_window_indices(
        node, sizes, "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"
    )
    flat_indices, is_inside = ops.asarray(0), ops.asarray(True)
    for (start, offset), extent in zip(windows, x.shape, strict=True):
        coordinate = start + offset
        flat_indices, is_inside = (
            flat_indices * extent + coordinate,
            is_inside & (coordinate >= 0) & (coordinate < extent),
        )
    target_indices = ops.broadcast_to(ops.where(is_inside, flat_indices, x.size), updates.shape).reshape(updates.size)
    padded = ops.pad(x.reshape(x.size), [(0, 1)])
    result = ops.scatter(padded, target_indices, updates.reshape(updates.size), _SCATTER_REDUCTIONS[computation])
    return ops.slice_axis(result, 0, 0, x.size).reshape(x.shape)
