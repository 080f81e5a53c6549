"""A backward sweep that finds the tensors whose users read only *live* tokens.

A token is live if, at run time, some query does not mask it, a pooling gives it a nonzero weight, or a slice or gather
reads it.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, Subgraph, dims
from nnrt.ir.attributes import AxisAttributes, SliceAttributes
from nnrt.ir.tensor import Tensor
from nnrt.passes.dead_rows.magnitude_bounds import get_bounded_operands
from nnrt.passes.dead_rows.masked_attention import MaskedAttention
from nnrt.passes.dead_rows.row_cloning import (
    filter_downstream_of_products,
)
from nnrt.passes.dead_rows.spans import Span, get_axis_span, map_span


class _TokenSpans(Struct, frozen=True):
    """The spans of a tensor that index the batch items and their tokens. `batch` is None for a batch of 1."""

    batch: Span | None
    token: Span

    def merge(self) -> Span | None:
        """Return the span of all the batch's tokens, if the two spans are adjacent."""
        if not self.batch:
            return self.token
        is_adjacent = self.batch.stride == self.token.stride * self.token.extent
        return Span(self.token.stride, self.batch.extent * self.token.extent) if is_adjacent else None


def _get_token_spans(x: Operand, token_axis: int) -> _TokenSpans:
    return _TokenSpans(None if x.shape[0] == 1 else get_axis_span(x.shape, 0), get_axis_span(x.shape, token_axis))


class _TokenReader(Struct, frozen=True):
    """An operation other than attention that reads only some tokens."""

    dependencies: list[Operand]
    emit_is_read: Callable[[], Tensor]
    """Emits a boolean tensor that broadcasts to (batch, tokens)."""


class TokenLiveness:
    """Finds the operations whose results are read only at the live tokens of a batch of `shape`."""

    def __init__(
        self,
        graph: Subgraph,
        shape: tuple[Dim, Dim],
        attentions: dict[Operation, MaskedAttention],
        hoistable: set[Operand],
    ) -> None:
        self.shape, self.attentions, self._hoistable = shape, attentions, hoistable
        self.readers: list[_TokenReader] = []
        self.bounded_operands = [x for attention in attentions.values() for x in get_bounded_operands(attention)]
        """The operands that are multiplied by zero at the tokens that are not live, or that decide the weights."""
        self._demands: dict[Operand, _TokenSpans | None] = dict.fromkeys(graph.outputs)  # None stands for all tokens.
        self._row_wise: dict[Operation, Span] = {}
        inner = {operation for attention in attentions.values() for operation in attention.operations}
        for operation in reversed(graph.operations):
            if operation in attentions:
                self._visit_attention(attentions[operation])
            elif operation not in inner:
                self._add_demands(operation.get_used_operands(), self._find_input_demands(operation))
        self.members = filter_downstream_of_products(dict(reversed(self._row_wise.items())))
        """The operations to run on the live rows, each with the span of the rows in its outputs."""

    def _add_demands(self, operands: list[Operand], demands: list[_TokenSpans | None]) -> None:
        """Record the `demands` on the first `operands`. All tokens of the others are read."""
        for index, x in enumerate(operands):
            demand = demands[index] if index < len(demands) else None
            self._demands[x] = demand if self._demands.get(x, demand) == demand else None

    def _visit_attention(self, attention: MaskedAttention) -> None:
        key_axis, result_axis = attention.get_token_axes()
        reads_live_queries = self._demands.get(attention.result) == _get_token_spans(attention.result, result_axis)
        query_demand = _get_token_spans(attention.query, -2) if reads_live_queries else None
        self._add_demands(
            [attention.query, attention.key, attention.value],
            [query_demand, _get_token_spans(attention.key, key_axis), _get_token_spans(attention.value, -2)],
        )
        # The mask and any biases are in `hoistable`, so no member computes them and they need no demand.

    def _find_input_demands(self, operation: Operation) -> list[_TokenSpans | None]:
        demands = {self._demands[output] for output in operation.outputs if output in self._demands}
        demand = demands.pop() if len(demands) == 1 else None
        if demand and (token_spans := map_span(operation, demand.token)):
            batch_spans = map_span(operation, demand.batch) if demand.batch else [None] * len(token_spans)
            if batch_spans:
                if (rows := demand.merge()) and map_span(operation, rows):
                    self._row_wise[operation] = rows
                return [
                    _TokenSpans(batch, token) if token and (batch or not demand.batch) else None
                    for batch, token in zip(batch_spans, token_spans, strict=True)
                ]
        if operation.kind in ("slice", "take"):
            return self._match_selection(operation)
        return self._match_pooling(operation) if operation.kind in ("multiply", "where") else []

    def _match_selection(self, operation: Operation) -> list[_TokenSpans | None]:
        """Match a slice of the tokens of each item, or a gather from the tokens of each item or of the whole batch."""
        x, (batch_size, length) = operation.inputs[0], self.shape
        if x in self._hoistable or x.value is not None:
            return []
        if operation.kind == "slice":
            window = operation.get_attributes(SliceAttributes)
            if x.shape[:2] != self.shape or window["steps"][1] != 1 or window["sizes"][1] == length:
                return []
            start, end = window["starts"][1], window["starts"][1] + window["sizes"][1]
            reader = _TokenReader(
                dims.find_sources((start, end)), lambda: (ops.arange(length) >= start) & (ops.arange(length) < end)
            )
        else:
            axis, indices = operation.get_attributes(AxisAttributes)["axis"], operation.inputs[1]
            if x.shape[: axis + 1] not in (self.shape, (batch_size * length,)):
                return []
            if indices not in self._hoistable and indices.value is None:
                return []

            def emit_is_gathered() -> Tensor:
                is_gathered = ops.scatter(
                    ops.zeros((x.shape[axis],), dtype=bool), ops.reshape(indices, (indices.size,)),
                    ops.ones((indices.size,), dtype=bool),
                )  # fmt: skip
                return is_gathered if axis else is_gathered.reshape(self.shape)

            reader = _TokenReader([indices], emit_is_gathered)
            if not axis:
                self.readers.append(reader)
                token = Span(dims.product(x.shape[1:]), length)
                return [_TokenSpans(None if batch_size == 1 else Span(token.stride * length, batch_size), token)]
        self.readers.append(reader)
        return [_get_token_spans(x, 1)]

    def _match_pooling(self, operation: Operation) -> list[_TokenSpans | None]:
        """Match `x * weights`, `where(mask, x, fill)` or `where(mask, fill, x)`, with one weight or flag per token."""
        inputs, (result,) = operation.inputs, operation.outputs
        varying = [index for index, x in enumerate(inputs) if x not in self._hoistable and x.value is None]
        if len(varying) != 1 or result.shape[:2] != self.shape or result.dtype != np.float32:
            return []
        (index,) = varying
        x, mask = inputs[index], inputs[1 - index if operation.kind == "multiply" else 0]
        mask_shape = (1,) * (result.ndim - mask.ndim) + mask.shape
        if x is mask or x.shape != result.shape or mask_shape != (*self.shape, *(1,) * (result.ndim - 2)):
            return []
        compare = ops.equal if index == 2 else ops.not_equal
        self.readers.append(_TokenReader([mask], lambda: compare(ops.reshape(mask, self.shape), mask.dtype.type(0))))
        if operation.kind == "multiply":
            self.bounded_operands.append(x)
        return [*[None] * index, _get_token_spans(x, 1)]
