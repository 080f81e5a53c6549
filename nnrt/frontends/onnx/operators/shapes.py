"""Lowers constants, shape operators and data movement: Reshape, Concat, Split, Slice, Pad and the like."""

import itertools

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, pad_inputs, register_direct_lowerings, register_lowering, require_static_ints
from nnrt.frontends.onnx.specification import TensorProto
from nnrt.frontends.onnx.values import Value, as_tensor, from_array
from nnrt.graph import Dim, dims
from nnrt.ir.builder import emit, make_dims_tensor, require
from nnrt.ir.operations.indexing import resolve_slice
from nnrt.ir.scalars import to_dim, to_dims
from nnrt.ir.shapes import broadcast_shapes, normalize_axis
from nnrt.ir.tensor import Tensor

_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}

register_direct_lowerings({"Size": lambda x: make_dims_tensor(x.size), "Tile": ops.tile})
register_lowering("Identity", accepts_non_tensors=True)(lambda _, value: [value])
register_lowering("Shape")(lambda node, x: make_dims_tensor(x.shape[node.get("start") : node.get("end")]))
register_lowering("Transpose")(lambda node, x: ops.permute_dims(x, node["perm"]) if "perm" in node.attributes else x.T)
register_lowering("Squeeze")(lambda node, x, axes=None: ops.squeeze(x, node.get_axes(axes) or None))
register_lowering("Unsqueeze")(lambda node, x, axes=None: ops.expand_dims(x, node.get_axes(axes) or ()))
register_lowering("Expand")(lambda _, x, shape: ops.broadcast_to(x, broadcast_shapes(x.shape, tuple(to_dims(shape)))))


@register_lowering("Constant")
def _lower_constant(node: Node) -> Value:
    if len(node.attributes) != 1:
        raise ModelError(f"expected exactly one attribute, got {list(node.attributes)}")
    (name,) = node.attributes
    return node.frame.make_constant(np.asarray(node[name], object if "string" in name else _CONSTANT_TYPES.get(name)))


@register_lowering("ConstantOfShape")
def _lower_constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    return ops.full(shape, as_tensor(from_array(node.get("value", np.float32(0)).reshape(()))))


@register_lowering("Range")
def _lower_range(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    stash_dtype = np.float64 if node.get("stash_type") == TensorProto.DOUBLE else np.float32
    dtype = stash_dtype if start.dtype == np.float16 else start.dtype
    return ops.arange(start.astype(dtype), limit.astype(dtype), delta.astype(dtype)).astype(start.dtype)


@register_lowering("EyeLike")
def _lower_eye_like(node: Node, x: Tensor) -> Tensor:
    return ops.eye(x.shape[-2], x.shape[-1], node["k"], node.get_dtype("dtype", x.dtype))


@register_lowering("Trilu")
def _lower_trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    return (ops.triu if node["upper"] else ops.tril)(x, 0 if k is None else to_dim(k))


@register_lowering("Reshape")
def _lower_reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    sizes = to_dims(shape)
    if not node.get("allowzero"):
        sizes[: x.ndim] = [_resolve_zero_size(x, sizes, axis) for axis in range(min(len(sizes), x.ndim))]
    return ops.reshape(x, sizes)


def _resolve_zero_size(x: Tensor, sizes: list[Dim], axis: int) -> Dim:
    """Return `sizes[axis]`, where a zero denotes the size of `x` along `axis`.

    A run-time select prevents proofs of equal sizes, so it is omitted where possible for derived sizes.
    """
    size, copied = sizes[axis], x.shape[axis]
    if isinstance(size, dims.Expr) and all(symbol.is_size for symbol in size.symbols):
        if dims.is_provably_true(size > 0) or _is_multiple(copied, size):
            return size
        others = sizes[:axis] + sizes[axis + 1 :]
        if _is_multiple(x.size, size) and all(dims.is_provably_true(other > 0) for other in others):
            return size  # `x` is empty where `size` is zero, so no nonzero size could be copied.
        if all(symbol.low > 0 for symbol in size.symbols):  # Input sizes: an empty input has a plan of its own.
            condition = dims.any_of(dims.not_equal(size, 0), dims.equal(copied, 0))
            require(condition, f"the size 0 for axis {axis} of a Reshape would copy the input's size, {{}}", copied)
            return size
    return dims.select(dims.equal(size, 0), copied, size)


def _is_multiple(size: Dim, factor: Dim) -> bool:
    return size == factor or dims.floor_divide(size, factor) * factor == size


def flatten_to_matrix(x: Tensor, axis: int) -> Tensor:
    """Reshape `x` to a matrix: the axes before `axis` form its rows, and the others its columns."""
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return emit("reshape", x, shape=(dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


register_lowering("Flatten")(lambda node, x: flatten_to_matrix(x, node["axis"]))


@register_lowering("Concat")
def _lower_concat(node: Node, *parts: Tensor) -> Tensor:
    # PyTorch ignores an input of shape (0,), whatever the rank of the other inputs.
    return ops.concat([part for part in parts if part.shape != (0,)] or parts, node["axis"])


@register_lowering("Split")
def _lower_split(node: Node, x: Tensor, split: Tensor | None = None) -> list[Tensor]:
    count, extent = node.output_count, x.shape[normalize_axis(node["axis"], x.ndim)]
    sizes = node.get("split") if split is None else to_dims(split)
    if node.get("num_outputs", count) != count:
        raise ModelError(f"expected num_outputs={count}, the node's output count, got {node['num_outputs']}")
    if not sizes and "num_outputs" in node.attributes:
        size = dims.ceil_divide(extent, node["num_outputs"])
        # The sizes are differences of offsets, so that they provably sum to `extent`.
        ends = [0, *(dims.minimum(index * size, extent) for index in range(1, count)), extent]
        sizes = [end - start for start, end in itertools.pairwise(ends)]
    if sizes and len(sizes) != count:
        raise ModelError(f"expected {count} sizes in 'split', one per output, got {len(sizes)}")
    return ops.split(x, sizes or count, node["axis"])


@register_lowering("Slice")
def lower_slice(node: Node, x: Tensor, *inputs: Tensor | None) -> Tensor:
    begin, stop, axes_input, steps_input = pad_inputs(4, inputs)
    starts, ends = (node["starts"], node["ends"]) if begin is None else map(to_dims, (begin, stop))
    axes = node.get_axes(axes_input) or range(len(starts))
    steps: list[Dim] = [1] * len(starts) if steps_input is None else to_dims(steps_input)
    window: list[tuple[Dim, Dim, Dim]] = [(0, size, 1) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[normalize_axis(axis, x.ndim)]
        # Unlike Python's, a backward slice that starts before the beginning takes the first value.
        start = dims.select(step > 0, start, dims.maximum(start, -size))
        # Exporters for 32-bit indices write "to the end" as INT32_MAX, and no size is larger.
        end = dims.INT64_MAX if dims.is_provably_true(end >= dims.MAX_SIZE) else end
        window[axis] = (*resolve_slice(size, start, end, step), step)
    return ops.window(x, *zip(*window, strict=True)) if window else x


@register_lowering("Pad")
def _lower_pad(
    node: Node, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    amounts = node["pads"] if pads is None else to_dims(pads)
    padded = range(x.ndim) if axes is None else require_static_ints(axes, "the input 'axes'")
    if len(amounts) != 2 * len(padded):
        raise ModelError(f"expected {2 * len(padded)} pads, got {len(amounts)}")
    pairs: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for index, axis in enumerate(padded):
        pairs[normalize_axis(axis, x.ndim)] = amounts[index], amounts[index + len(padded)]
    if node["mode"] != "constant":
        return ops.pad(x, pairs, node["mode"])
    # Apply negative pads last, since they may remove more elements than `x` has.
    fill = node.get("value", 0) if value is None or value.size == 0 else value
    extended = ops.pad(x, [[dims.maximum(amount, 0) for amount in pair] for pair in pairs], value=fill)
    return ops.pad(extended, [[dims.minimum(amount, 0) for amount in pair] for pair in pairs])
