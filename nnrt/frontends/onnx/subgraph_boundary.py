"""Flattens sequences and optionals into tensors at subgraph boundaries, since core control flow passes only tensors.

All paths to a boundary must use the same layout for a value. The first path sets the layout. If a later path does
not match it, the layout is widened and the control flow is rebuilt, until a fixed point is reached.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.errors import ModelError
from nnrt.frontends.onnx import values
from nnrt.frontends.onnx.values import OptionalValue, PackedSequence, PartialShape, StaticSequence, Value
from nnrt.graph import Operand, dims
from nnrt.ir.builder import get_current_scope, make_dims_tensor
from nnrt.ir.operations.branches import uses_inner_symbol
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor


class RebuildRequired(Exception):
    """An assumption about a boundary value was widened, so the control flow must be rebuilt."""


class _Layout(Struct, frozen=True):
    """The flattened representation of a sequence or an optional. The layout of a tensor is None."""

    count: int | None
    """The number of tensors that are passed separately, or None if they are packed."""
    patterns: frozenset[PartialShape]
    dtypes: frozenset[np.dtype[Any]]
    optional: bool = False
    holds_tensor: bool = False

    @property
    def pattern(self) -> PartialShape:
        return values.merge_partial_shapes(list(self.patterns))


def _get_layout(value: Value, inner_operands: set[Operand]) -> _Layout | None:
    """Return the layout of `value`. Sizes defined by `inner_operands` are unknown outside the subgraph."""
    optional = value if isinstance(value, OptionalValue) else None
    sequence = optional.content if optional else value
    if isinstance(sequence, StaticSequence):
        count, tensors = sequence.count, sequence.items
        shapes: list[PartialShape] = [item.shape for item in tensors]
    elif isinstance(sequence, PackedSequence):
        count, tensors, shapes = None, (sequence.values,), [sequence.pattern]
    else:
        return None
    patterns = frozenset(
        tuple(None if uses_inner_symbol(size, inner_operands) else size for size in shape) for shape in shapes
    )
    dtypes = frozenset(tensor.dtype for tensor in tensors)
    return _Layout(count, patterns, dtypes, bool(optional), bool(optional and optional.holds_tensor))


def _widen_layout(layout: _Layout | None, value: Value, inner_operands: set[Operand]) -> _Layout | None:
    other = _get_layout(values.as_optional(value) if layout and layout.optional else value, inner_operands)
    if layout is None and other is None:
        return None
    if layout is None or other is None:
        raise ModelError("expected the same kind of value on all paths, got a tensor and a sequence or an optional")
    if len(layout.dtypes | other.dtypes) > 1:
        dtype_names = sorted(map(str, layout.dtypes | other.dtypes))
        raise ModelError(f"expected one dtype for the tensors of a sequence, got {dtype_names}")
    patterns = layout.patterns | other.patterns
    by_rank = [[pattern for pattern in patterns if len(pattern) == rank] for rank in set(map(len, patterns))]
    return _Layout(
        layout.count if layout.count == other.count else None,
        frozenset(map(values.merge_partial_shapes, by_rank)),
        layout.dtypes | other.dtypes,
        other.optional,
        layout.holds_tensor or other.holds_tensor,
    )


def _flatten_value(value: Value, layout: _Layout | None) -> list[Tensor]:
    if layout is None:
        return [values.as_tensor(value)]
    optional = values.as_optional(value)
    presence_flag = [make_dims_tensor(optional.present, bool)] if layout.optional else []
    if isinstance(optional.content, StaticSequence) and layout.count is not None:
        return [*presence_flag, *optional.content.items]
    packed = values.pack_sequence(optional.content, next(iter(layout.dtypes)), layout.pattern)
    return [*presence_flag, packed.values, make_dims_tensor(packed.count) if packed.table is None else packed.table]


def _unflatten_value(tensors: Iterator[Tensor], layout: _Layout | None) -> Value:
    if layout is None:
        return next(tensors)
    present = to_dim(next(tensors)) if layout.optional else 1
    sequence: StaticSequence | PackedSequence
    if layout.count is not None:
        sequence = StaticSequence(tuple(next(tensors) for _ in range(layout.count)))
    elif None in layout.pattern:
        flat_values, table = next(tensors), next(tensors)
        sequence = PackedSequence(flat_values, table.shape[0], layout.pattern, table)
    else:
        sequence = PackedSequence(next(tensors), dims.maximum(to_dim(next(tensors)), 0), layout.pattern)
    return OptionalValue(present, sequence, layout.holds_tensor) if layout.optional else sequence


class SubgraphBoundary:
    """The layouts of the values at one subgraph boundary."""

    def __init__(self, initial: Sequence[Value] | None = None) -> None:
        self._layouts = None if initial is None else [_get_layout(value, set()) for value in initial]

    def flatten_results(self, results: Sequence[Value]) -> list[Tensor]:
        """Flatten the `results` of the current subgraph. Raise RebuildRequired if a layout had to be widened."""
        inner_operands = (
            set() if all(isinstance(x, Tensor) for x in results) else get_current_scope().graph.get_defined_operands()
        )
        if self._layouts is None:
            self._layouts = [_get_layout(value, inner_operands) for value in results]
        if len(results) != len(self._layouts):
            raise ModelError(f"expected equal output counts on all paths, got {len(self._layouts)} and {len(results)}")
        widened = [
            _widen_layout(layout, value, inner_operands) for layout, value in zip(self._layouts, results, strict=True)
        ]
        if widened != self._layouts:
            self._layouts = widened
            raise RebuildRequired
        return self.flatten_values(results)

    def flatten_values(self, boundary_values: Sequence[Value]) -> list[Tensor]:
        return [
            x
            for value, layout in zip(boundary_values, self._layouts or (), strict=True)
            for x in _flatten_value(value, layout)
        ]

    def unflatten_values(self, tensors: Sequence[Tensor]) -> list[Value]:
        """Reconstruct the boundary values from the leading `tensors`, and append the remaining tensors."""
        remaining = iter(tensors)
        return [*(_unflatten_value(remaining, layout) for layout in self._layouts or ()), *remaining]
