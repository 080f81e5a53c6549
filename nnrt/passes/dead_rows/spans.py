"""Follows one index of a tensor, such as its token index, backwards through the operations that preserve it."""

from typing import NamedTuple

from msgspec import Struct

from nnrt.graph import Dim, Operand, Operation, Shape, dims
from nnrt.ir.attributes import SliceAttributes, TransposeAttributes
from nnrt.ir.registry import DEFINITIONS
from nnrt.passes.use_def import is_replaceable, match_producer

PRODUCT_KINDS = ("matmul", "ranged_attention")
_AXIS_KINDS = ("softmax", "normalize", "reduce", "arg_reduce", "cumulate", "concat")


class Span(Struct, frozen=True):
    """The index `flat_index // stride % extent` of a row-major tensor. A reshape leaves it unchanged.

    It may be one axis, a factor of an axis, or several adjacent axes.
    """

    stride: Dim
    extent: Dim


class SpanLocation(NamedTuple):
    """The shortest range of `axes` that contains a span. Their sizes multiply to `outer * extent * inner`."""

    axes: range
    outer: Dim
    inner: Dim


def get_axis_span(shape: Shape, axis: int) -> Span:
    return Span(dims.product(shape[axis:][1:]), shape[axis])


def _divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    if dividend == divisor:
        return 1
    if isinstance(dividend, int):
        return dividend // divisor if isinstance(divisor, int) and divisor and not dividend % divisor else None
    quotient = dims.floor_divide(dividend, divisor)
    return quotient if quotient * divisor == dividend else None


def locate_span(shape: Shape, span: Span) -> SpanLocation | None:
    """Return the location of `span` in `shape`, or None if the symbolic sizes do not prove one."""
    end, inner = len(shape), span.stride
    while end and (quotient := _divide_exactly(inner, shape[end - 1])) is not None:
        end, inner = end - 1, quotient
    for start in reversed(range(end)):
        if (outer := _divide_exactly(dims.product(shape[start:end]), span.extent * inner)) is not None:
            return SpanLocation(range(start, end), outer, inner)
    return None


def is_weights(x: Operand) -> bool:
    """Whether `x` is a constant, or a dequantized constant."""
    while producer := match_producer(x, "dequantize", "dequantize_blocks", "reshape", "transpose", "cast"):
        x = producer.inputs[0]
    return x.value is not None


def map_span(operation: Operation, span: Span) -> list[Span | None] | None:
    """Return the span of each input that corresponds to `span` of the outputs, or None for an input that is shared.

    Return None unless each index along `span` depends only on the same index of the inputs, and on the shared inputs.
    """
    kind, inputs = operation.kind, operation.inputs
    if kind not in DEFINITIONS or not operation.outputs or not is_replaceable(operation):
        return None
    shape = operation.outputs[0].shape
    if 0 in shape or operation.outputs[0].tracked_values is not None or not (location := locate_span(shape, span)):
        return None
    if kind == "reshape":
        return [span] if locate_span(inputs[0].shape, span) else None
    if (input_axes := _map_axes(operation, location.axes)) is None:
        return None
    spans: list[Span | None] = []
    for x, axes in zip(inputs, input_axes, strict=True):
        sizes = tuple(x.shape[axis] if axis is not None and axis >= 0 else 1 for axis in axes)
        if all(size == 1 for size in sizes):
            spans.append(None)
        elif sizes != shape[location.axes.start : location.axes.stop] or (kind == "matmul" and is_weights(x)):
            return None
        else:
            spans.append(Span(location.inner * dims.product(x.shape[axes[-1] :][1:]), span.extent))
    return spans


def _map_axes(operation: Operation, axes: range) -> list[list[int | None]] | None:
    """Return the adjacent axes of each input that correspond to output `axes`. None or a negative one is broadcast."""
    kind, attributes, rank = operation.kind, operation.attributes, operation.outputs[0].ndim
    aligned: list[list[int | None]] = [[axis - rank + x.ndim for axis in axes] for x in operation.inputs]
    if kind == "transpose":
        source_axes = operation.get_attributes(TransposeAttributes)["axes"][axes.start : axes.stop]
        is_adjacent = source_axes == tuple(range(source_axes[0], source_axes[0] + len(axes)))
        return [list(source_axes)] if is_adjacent else None
    if kind == "ranged_attention":  # Only the queries' axis, which the keys, values and sinks do not have.
        query_axes: list[list[int | None]] = [[2], [None], [None], [2], [None], [2]]
        return query_axes[: len(aligned)] if axes == range(1, 2) else None
    if kind == "matmul":
        is_independent = rank - 1 not in axes
        if rank - 2 in axes:
            aligned[1][-1] = None
    elif kind == "rotary":
        is_independent = rank - 1 not in axes
    elif kind == "slice":
        is_independent = set(axes).isdisjoint(find_sliced_axes(operation))
    elif kind == "fit_quantization":
        is_independent = axes.stop <= attributes["kept_axes"]
    elif kind in _AXIS_KINDS:
        is_independent = set(axes).isdisjoint(attributes.get("axes", [attributes.get("axis")]))
    else:
        is_independent = kind == "broadcast" or DEFINITIONS[kind].is_elementwise
    return aligned if is_independent else None


def find_sliced_axes(operation: Operation) -> list[int]:
    """Return the axes along which the `slice` operation is not the identity."""
    window = operation.get_attributes(SliceAttributes)
    windows = zip(window["sizes"], window["steps"], operation.inputs[0].shape, strict=True)
    return [axis for axis, (size, step, extent) in enumerate(windows) if (size, step) != (extent, 1)]
