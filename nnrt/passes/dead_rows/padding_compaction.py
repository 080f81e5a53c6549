"""Runs a transformer's row-wise layers only on the tokens that its mask keeps.

The operations that token_liveness.py finds run on the gathered live rows. Their results are expanded again for
attention, with a copy of a live row in place of each other row. Both that copy and the true row get a weight of exactly
zero, because both are within the proved bounds of magnitude_bounds.py. Where a run-time precondition of that proof
fails, all tokens are live.
"""

import collections
import functools
import math
from collections.abc import Iterable

import numpy as np

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, Subgraph, dims
from nnrt.ir.builder import Scope, emit, use_node_name
from nnrt.ir.tensor import Tensor
from nnrt.passes.dead_code import is_movable, remove_dead_code
from nnrt.passes.dead_rows.magnitude_bounds import ASSUMED_BOUND, MagnitudeBounds
from nnrt.passes.dead_rows.masked_attention import MaskedAttention, match_masked_attention
from nnrt.passes.dead_rows.row_cloning import (
    RowCloner,
    RowSelection,
    estimate_size,
    estimate_work,
)
from nnrt.passes.dead_rows.spans import PRODUCT_KINDS, Span, locate_span, map_span
from nnrt.passes.dead_rows.token_liveness import TokenLiveness
from nnrt.passes.use_def import UseCounts, match_producer
from nnrt.target.thresholds import thresholds

_NODE_NAME = "padding compaction"
_MAX_UNMASKED_BIAS = 64.0  # The largest magnitude of the mask at each query's least masked key.
_UNDERFLOW_MARGIN = 192.0  # exp(-104) rounds to zero in float32.
_MIN_HUGE_MASK = 1e20  # A mask of this magnitude outweighs even the elementwise bounds of the scores.


def compact_padded_tokens(main: Subgraph) -> None:
    """Run row-wise layers only on the tokens that are not masked, where the others provably reach no output."""
    if not any(operation.kind in ("softmax", "ranged_attention") for operation in main.operations):
        return
    hoistable, uses = _find_hoistable_operands(main), UseCounts(main)
    attentions_by_shape: dict[tuple[Dim, Dim], dict[Operation, MaskedAttention]] = collections.defaultdict(dict)
    for operation in main.operations:
        if attention := match_masked_attention(operation, uses, hoistable):
            attentions_by_shape[attention.value.shape[0], attention.value.shape[-2]][operation] = attention
    if not attentions_by_shape:
        return
    shape, attentions = max(attentions_by_shape.items(), key=lambda item: len(item[1]))
    if shape[1] == 1 or estimate_size(shape[0] * shape[1]) <= thresholds.min_compacted_rows:
        return
    analysis = TokenLiveness(main, shape, attentions, hoistable)
    if not _is_profitable(main, analysis.members):
        return
    mask_magnitude = min(map(_estimate_mask_magnitude, {tuple(a.get_mask_inputs()) for a in attentions.values()}))
    if mask_magnitude < _UNDERFLOW_MARGIN:
        return
    bounds = MagnitudeBounds(main.operations, analysis.bounded_operands, attentions, mask_magnitude < _MIN_HUGE_MASK)
    score_bound = max(map(bounds.get_score_bound, attentions.values()))
    # A masked key's score may exceed the unmasked maximum by twice the bound. The extra 5% covers rounding.
    mask_threshold = 2.1 * score_bound + _MAX_UNMASKED_BIAS + _UNDERFLOW_MARGIN
    if not mask_threshold < mask_magnitude or math.inf in map(bounds.get_bound, analysis.bounded_operands):
        return
    dependencies = [
        *bounds.assumed_operands,
        *dims.find_sources(shape),
        *(x for attention in attentions.values() for x in attention.get_mask_inputs()),
        *(x for reader in analysis.readers for x in reader.dependencies),
    ]
    prologue = {x.producer for x in _find_ancestors(dependencies) if x.producer}
    first_index = main.operations.index(next(iter(analysis.members)))
    operations = main.operations[first_index:]
    hoisted = [operation for operation in operations if operation in prologue]
    if any(operation in analysis.members or not is_movable(operation) for operation in hoisted):
        return
    main.operations[first_index:] = hoisted
    with Scope(None, main):
        with use_node_name(_NODE_NAME):
            is_live = _emit_liveness(analysis, mask_threshold, bounds.assumed_operands)
            selection, source_rows = _emit_row_indices(is_live)
        remaining = [operation for operation in operations if operation not in prologue]
        _emit_compacted_operations(main, remaining, analysis.members, selection, source_rows)
    for member in analysis.members:
        member.detach_outputs()
    remove_dead_code(main)


def _find_hoistable_operands(graph: Subgraph) -> set[Operand]:
    """Return the operands that depend on no matrix product, and so can be computed before the first layer."""
    hoistable = set(graph.inputs)
    for operation in graph.operations:
        is_cheap = operation.kind not in PRODUCT_KINDS and not operation.subgraphs
        if is_cheap and all(x in hoistable or x.value is not None for x in operation.inputs):
            hoistable.update(operation.outputs)
    return hoistable


def _find_ancestors(operands: Iterable[Operand], follows_symbols: bool = True) -> set[Operand]:
    """Return `operands` and everything that they depend on."""
    ancestors: set[Operand] = set()
    worklist = list(operands)
    while worklist:
        if (x := worklist.pop()) not in ancestors:
            ancestors.add(x)
            if x.producer:
                worklist += x.producer.get_dependencies() if follows_symbols else x.producer.inputs
    return ancestors


def _estimate_mask_magnitude(mask_inputs: tuple[Operand, ...]) -> float:
    """Guess the magnitude of the mask at a padded token, to leave a graph alone whose tokens would all be live."""
    if mask_inputs[0].dtype == np.int64 and _depends_on_input_values(mask_inputs[:1]):
        return math.inf  # The key ranges of `ranged_attention`.
    if not _depends_on_input_values(mask_inputs):
        return 0  # A mask that depends only on sizes, such as a causal one, marks no padding.
    constants = (x.value for x in _find_ancestors(mask_inputs) if x.value is not None and x.dtype.kind == "f")
    return max((float(np.abs(value).max(initial=0)) for value in constants), default=math.inf)


def _depends_on_input_values(operands: Iterable[Operand]) -> bool:
    return any(x.value is None and not x.producer for x in _find_ancestors(operands, follows_symbols=False))


def _is_profitable(graph: Subgraph, members: dict[Operation, Span]) -> bool:
    """Whether the gathers to and from the live rows take a negligible time beside the products."""
    copied: set[Operand] = set()
    for operation in graph.operations:
        if operation in members:
            spans = map_span(operation, members[operation]) or ()
            copied.update(
                x for x, span in zip(operation.inputs, spans, strict=True) if span and x.producer not in members
            )
        elif operation.kind not in ("slice", "take"):
            copied.update(x for x in operation.inputs if x.producer in members)
    copied_size = sum(estimate_size(x.size) for x in copied)
    return estimate_work(members) > thresholds.min_compacted_element_work * copied_size


def _emit_liveness(analysis: TokenLiveness, mask_threshold: float, assumed_operands: list[Operand]) -> Tensor:
    """Emit whether each token of the batch is live, as a flat tensor. A comparison with NaN makes tokens live."""
    conditions = [reader.emit_is_read() for reader in analysis.readers]
    for attention in analysis.attentions.values():
        mask = attention.emit_additive_mask()
        mask = ops.reshape(mask, (1,) * (attention.result.ndim - mask.ndim) + mask.shape)
        inner_axes = tuple(range(1, mask.ndim - 1))
        is_masked = ops.max(mask, inner_axes) <= -mask_threshold
        unmasked_bias = ops.max(ops.abs(ops.max(mask, -1, keepdims=True)), inner_axes)
        # An item with a fully masked query keeps all its tokens. If that query's softmax is NaN, so does the batch.
        conditions.append(~(is_masked & (unmasked_bias <= _MAX_UNMASKED_BIAS) & (ops.max(unmasked_bias) < math.inf)))
    conditions += (~(ops.max(ops.abs(x)) <= ASSUMED_BOUND) for x in assumed_operands if x.size != 0)
    is_live = functools.reduce(ops.logical_or, dict.fromkeys(conditions))
    return ops.broadcast_to(is_live, analysis.shape).reshape(dims.product(analysis.shape))


def _emit_row_indices(is_live: Tensor) -> tuple[RowSelection, Tensor]:
    """Emit the indices of the live rows, and for every row the index among those of the row that it is copied from."""
    indices, extent, min_count = ops.flatnonzero(is_live), is_live.size, thresholds.min_compacted_rows
    # With a lower bound on the row count, the backend selects the kernels that it would for all rows.
    row_count = dims.minimum(dims.maximum(indices.size, min_count), extent)
    indices = ops.slice_axis(ops.pad(indices, [(0, min_count)]), 0, 0, row_count)
    source_rows = ops.cumulative_sum(is_live.astype(np.int64)) - 1  # -1 is the last row.
    return RowSelection(extent, row_count, indices=indices), source_rows


def _emit_compacted_operations(
    graph: Subgraph,
    operations: list[Operation],
    members: dict[Operation, Span],
    selection: RowSelection,
    source_rows: Tensor,
) -> None:
    """Append `operations` to `graph`, with `members` cloned for `selection` and expanded where the others read them."""
    cloner = RowCloner(selection)

    def expand_rows(x: Operand, span: Span) -> Operand:
        transpose = match_producer(x, "transpose")
        if transpose and (source := transpose.inputs[0]).producer in members:
            # Gathering before the transpose copies contiguous rows, and keeps the layout that the user would read.
            return emit("transpose", expand_rows(source, members[source.producer]), **transpose.attributes)
        location = locate_span(x.shape, span)
        assert location
        outer_size = dims.product(x.shape[: location.axes.start]) * location.outer
        rows = emit("reshape", cloner.get_rows(x, span), shape=(outer_size, selection.row_count, span.stride))
        return emit("reshape", ops.take(rows, source_rows, 1), shape=x.shape)

    for operation in operations:
        if operation in members:
            cloner.clone_operation(operation, members[operation])
        else:
            with use_node_name(_NODE_NAME):
                operation.inputs = [
                    expand_rows(x, members[x.producer]) if x.producer in members else x for x in operation.inputs
                ]
            graph.operations.append(operation)
