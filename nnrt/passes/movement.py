"""Rewrite rules that simplify reshapes, broadcasts, slices and concatenations."""

from typing import Any

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, Shape, dims
from nnrt.ir.attributes import AxisAttributes, SliceAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import DEFINITIONS
from nnrt.ir.shapes import broadcast_shapes, replace_axis
from nnrt.passes.rewriting import UseCounts, match_producer, rule

_MAX_MERGED_PARTS = 64  # Bounds the quadratic cost of merging a long sequence of concatenations.


@rule("merge_slices", kinds=("slice",))
def merge_slices(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a slice of a slice as one slice."""
    if not (inner := match_producer(operation.inputs[0], "slice")):
        return None
    first, second = inner.get_attributes(SliceAttributes), operation.get_attributes(SliceAttributes)
    starts = [a + step * b for a, step, b in zip(first["starts"], first["steps"], second["starts"], strict=True)]
    steps = [a * b for a, b in zip(first["steps"], second["steps"], strict=True)]
    # Each start has its own bounds check. Checking only their sum would miss an index that overruns the inner slice.
    if inner.checks and any(not dims.is_static(start) for start in second["starts"]):
        return None
    return ops.window(inner.inputs[0], starts, second["sizes"], steps)


@rule("simplify_slice_of_concat", kinds=("slice",))
def simplify_slice_of_concat(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a slice that lies within one input of a concatenation as a slice of that input."""
    if not (concat := match_producer(operation.inputs[0], "concat")):
        return None
    axis = concat.get_attributes(AxisAttributes)["axis"]
    window = operation.get_attributes(SliceAttributes)
    starts, sizes, steps = window["starts"], window["sizes"], window["steps"]
    start, size, step = starts[axis], sizes[axis], steps[axis]
    for part in concat.inputs:
        extent = part.shape[axis]
        if (start, size, step) == (0, extent, 1) or _is_in_bounds(start, start + (size - 1) * step, extent):
            return ops.window(part, replace_axis(starts, axis, start), sizes, steps)
        start -= extent
    return None


def _is_in_bounds(first: Dim, last: Dim, extent: Dim) -> bool:
    return all(dims.is_provably_true(end < extent) and dims.is_provably_true(end >= 0) for end in (first, last))


@rule("merge_concats", kinds=("concat",))
def merge_concats(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite nested concatenations along one axis as one concatenation."""
    axis, parts = operation.get_attributes(AxisAttributes)["axis"], []
    for part in operation.inputs:
        inner = uses.match_sole_producer(part, "concat")
        parts += inner.inputs if inner and inner.get_attributes(AxisAttributes)["axis"] == axis else [part]
    return ops.concat(parts, axis) if len(operation.inputs) < len(parts) <= _MAX_MERGED_PARTS else None


def match_axis_slice(part: Operand, axis: int) -> tuple[Operand, Dim] | None:
    """If `part` is a unit-step slice along `axis` only, return the sliced tensor and the start index."""
    if not (window := match_producer(part, "slice")):
        return None
    (source,), starts = window.inputs, window.get_attributes(SliceAttributes)["starts"]
    has_unit_steps = all(step == 1 for step in window.get_attributes(SliceAttributes)["steps"])
    return (
        (source, starts[axis])
        if has_unit_steps and replace_axis(source.shape, axis, part.shape[axis]) == part.shape
        else None
    )


@rule("replace_concat_with_update", kinds=("concat",))
def replace_concat_with_update(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `concat(x[:i], row, x[i + 1:])` as the in-place update `x[i] = row`."""
    axis, (result,) = operation.get_attributes(AxisAttributes)["axis"], operation.outputs
    if len(operation.inputs) < 3:
        return None
    head, *middle, tail = operation.inputs
    before, after = match_axis_slice(head, axis), match_axis_slice(tail, axis)
    if not before or not after or before[0] is not after[0] or before[0].shape != result.shape or before[1] != 0:
        return None
    if after[1] + tail.shape[axis] != result.shape[axis]:
        return None
    return ops.update_slice(
        before[0], ops.concat(middle, axis), replace_axis((0,) * result.ndim, axis, head.shape[axis])
    )


def _drop_unit_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@rule("sink_reshape", kinds=("elementwise",), requires=("reshape",))
def sink_reshape(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `f(reshape(x))` as `reshape(f(x))`, so that the elementwise `f` can fuse with the producer of `x`."""
    (result,) = operation.outputs
    for x in operation.inputs:
        if not x.producer or x.producer.kind != "reshape" or x.shape != result.shape or uses[x] > 1:
            continue
        (source,) = x.producer.inputs
        if source.producer is None or uses[source] > 1:
            continue
        if not DEFINITIONS[source.producer.kind].is_elementwise and source.producer.kind not in ("matmul", "normalize"):
            continue
        shapes = [
            source.shape if operand is x else _find_broadcast_shape(operand, result.shape, source.shape)
            for operand in operation.inputs
        ]
        if None not in shapes:
            inputs = [
                emit("reshape", operand, shape=shape) for operand, shape in zip(operation.inputs, shapes, strict=True)
            ]
            return emit("reshape", emit(operation.kind, *inputs, **operation.attributes), shape=result.shape)
    return None


def _find_broadcast_shape(x: Operand, old: Shape, new: Shape) -> Shape | None:
    """Return the shape in which `x` broadcasts against `new` as it did against `old`, or None if that needs a copy."""
    if x.size == 1:
        return ()
    if _drop_unit_axes(old) == _drop_unit_axes(new):
        padded = (1,) * (len(old) - x.ndim) + x.shape
        sizes = (size for size, full_size in zip(padded, old, strict=True) if full_size != 1)
        return tuple(1 if size == 1 else next(sizes) for size in new)
    if x.value is not None and x.shape == old:
        return new
    return x.shape[-1:] if new and x.size == x.shape[-1] and old[-1] == new[-1] else None


@rule("sink_broadcast", kinds=("elementwise",), requires=("broadcast",))
def sink_broadcast(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `f(broadcast(x))` as `broadcast(f(x))`, so that the elementwise `f` computes fewer elements."""
    if "broadcast" not in [x.producer.kind for x in operation.inputs if x.producer]:
        return None
    sources = [source.inputs[0] if (source := match_producer(x, "broadcast")) else x for x in operation.inputs]
    shape = operation.outputs[0].shape
    if not dims.is_static([x.shape for x in sources]) and not all(_is_broadcastable(x.shape, shape) for x in sources):
        return None
    smaller = emit(operation.kind, *sources, **operation.attributes)
    return smaller if broadcast_shapes(*(x.shape for x in sources)) == shape else ops.broadcast_to(smaller, shape)


def _is_broadcastable(shape: Shape, target: Shape) -> bool:
    return all(size in (1, full_size) for size, full_size in zip(reversed(shape), reversed(target), strict=False))


RULES = [
    merge_slices,
    simplify_slice_of_concat,
    merge_concats,
    replace_concat_with_update,
    sink_reshape,
    sink_broadcast,
]
