"""Clones row-wise operations for a subset of their rows."""

from collections.abc import Iterable

from msgspec import Struct

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, Shape, dims
from nnrt.ir.builder import emit, emit_multiple, require, use_node_name
from nnrt.passes.dead_rows.spans import PRODUCT_KINDS, Span, locate_span, map_span
from nnrt.passes.use_def import match_producer

# A backend fuses these kinds into their users, which a slice or gather between the two would prevent.
_REMATERIALIZED_KINDS = ("dequantize", "reshape", "transpose", "broadcast")
_MAX_REMATERIALIZATION_DEPTH = 8
_TYPICAL_SIZE = 64


class RowSelection(Struct, frozen=True):
    """`row_count` of `extent` rows: those at `indices`, or without `indices` those from `start`, `step` apart."""

    extent: Dim
    row_count: Dim
    start: Dim = 0
    step: Dim = 1
    indices: Operand | None = None

    def _get_key(self) -> tuple[Dim, ...]:
        return self.extent, self.row_count, self.start, self.step, id(self.indices)

    def __eq__(self, other: object) -> bool:  # `==` on `indices` would emit an operation.
        return isinstance(other, RowSelection) and self._get_key() == other._get_key()

    __ne__ = object.__ne__

    def __hash__(self) -> int:
        return hash(self._get_key())

    def select_along_axis(self, x: Operand, axis: int) -> Operand:
        if self.indices is None:
            return ops.slice_axis(x, axis, self.start, self.row_count, self.step)
        return ops.take(x, emit("reshape", self.indices, shape=(self.row_count,)), axis)


def estimate_size(size: Dim) -> int:
    """Return a typical value of `size`, for cost heuristics."""
    return dims.estimate_value(size, _TYPICAL_SIZE)


def estimate_work(operations: Iterable[Operation]) -> int:
    """Return the typical number of multiply-adds in the matrix products among `operations`."""
    return sum(
        estimate_size(operation.outputs[0].size * operation.inputs[1].shape[-2])
        for operation in operations
        if operation.kind in PRODUCT_KINDS
    )


def filter_downstream_of_products(spans: dict[Operation, Span]) -> dict[Operation, Span]:
    """Return the matrix products in `spans`, which is in program order, and the operations that depend on them.

    The others are cheap, and may fuse into a producer that computes all rows.
    """
    members: dict[Operation, Span] = {}
    for operation, span in spans.items():
        if operation.kind in PRODUCT_KINDS or any(x.producer in members for x in operation.inputs):
            members[operation] = span
    return members


def _is_rematerialized(operation: Operation) -> bool:
    if operation.kind == "quantize":
        return match_producer(operation.inputs[1], "fit_quantization") is not None
    return operation.kind in (*_REMATERIALIZED_KINDS, "fit_quantization")


class RowCloner:
    """Emits, in the current scope, the rows in `selection` of tensors and operations."""

    def __init__(self, selection: RowSelection) -> None:
        self._selection = selection
        self._rows: dict[tuple[Operand, Span], Operand] = {}

    def clone_operation(self, operation: Operation, span: Span, max_depth: int = _MAX_REMATERIALIZATION_DEPTH) -> None:
        """Emit `operation` for the selected rows along `span` of its outputs. `map_span` must accept both."""
        pairs = zip(operation.inputs, map_span(operation, span) or (), strict=True)
        inputs = [x if input_span is None else self.get_rows(x, input_span, max_depth) for x, input_span in pairs]
        shape = self._get_selected_shape(operation.outputs[0].shape, span)
        attributes = operation.attributes | {name: shape for name in ("shape", "sizes") if name in operation.attributes}
        with use_node_name(operation.name):
            results = emit_multiple(operation.kind, *inputs, **attributes)
            cloned_checks = results[0].producer.checks if results[0].producer else ()
            for check in operation.checks:
                if check not in cloned_checks:
                    require(check.condition, check.message, *check.values)
        self._rows.update(((output, span), result) for output, result in zip(operation.outputs, results, strict=True))

    def get_rows(self, x: Operand, span: Span, max_depth: int = _MAX_REMATERIALIZATION_DEPTH) -> Operand:
        """Return the selected rows of `x` along `span`: the result of a clone, or else a slice or gather of `x`."""
        if (x, span) not in self._rows:
            if max_depth and x.producer and _is_rematerialized(x.producer) and map_span(x.producer, span):
                self.clone_operation(x.producer, span, max_depth - 1)
            else:
                rows = select_rows(x, span, self._selection)
                self._rows[x, span] = emit("reshape", rows, shape=self._get_selected_shape(x.shape, span))
        return self._rows[x, span]

    def _get_selected_shape(self, shape: Shape, span: Span) -> Shape:
        """Return `shape` with the selected rows in the last axis that contains `span`, and size 1 in the others."""
        location = locate_span(shape, span)
        assert location
        axes, outer, inner = location
        size = outer * self._selection.row_count * inner
        return (*shape[: axes.start], *(1,) * (len(axes) - 1), size, *shape[axes.stop :])


def select_rows(x: Operand, span: Span, selection: RowSelection) -> Operand:
    """Emit a slice or gather of `x` along `span`, which gets an axis of its own in the result."""
    location = locate_span(x.shape, span)
    assert location
    axes, outer, inner = location
    leading = (*x.shape[: axes.start], *(() if outer == 1 else (outer,)))
    trailing = (*(() if inner == 1 else (inner,)), *x.shape[axes.stop :])
    return selection.select_along_axis(emit("reshape", x, shape=(*leading, span.extent, *trailing)), len(leading))
