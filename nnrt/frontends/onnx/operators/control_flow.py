"""Lowers If, Loop, Scan and SequenceMap to core branches and loops."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.sequences import get_item, insert_item
from nnrt.frontends.onnx.subgraph_boundary import RebuildRequired, SubgraphBoundary
from nnrt.frontends.onnx.values import PackedSequence, StaticSequence, Value, as_sequence, as_tensor
from nnrt.graph import Dim, Operand, Subgraph, dims
from nnrt.ir.builder import get_current_scope, make_dims_tensor
from nnrt.ir.operations.branches import build_if, to_condition
from nnrt.ir.operations.loops import build_counted_loop, build_while
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

_UNBOUNDED_TRIP_COUNT = 1 << 62  # Exporters write `while` as a loop of INT64_MAX iterations.
LoopBody = Callable[[Dim, list[Value]], tuple[Dim, list[Value]]]
"""Maps the iteration index and the carries to the next condition, followed by the carries and scan outputs."""


def _rebuild_until_stable(build: Callable[[], list[Value]]) -> list[Value]:
    while True:
        with contextlib.suppress(RebuildRequired):
            return build()


def _reshape_to_min_ranks(results: list[Value], ranks: dict[int, int]) -> list[Value]:
    """Reshape each single-element result to the minimum rank that any branch gives it, as recorded in `ranks`.

    Paddle's exporter mixes scalars with single-element vectors. Outside a loop the planner can instead
    specialize on the branch condition, which preserves the exact rank.
    """
    results = list(results)
    for index, x in enumerate(results):
        if isinstance(x, Tensor) and x.size == 1:
            if x.ndim < ranks.setdefault(index, x.ndim):
                ranks[index] = x.ndim
                raise RebuildRequired
            results[index] = x.reshape((1,) * ranks[index])
    return results


@register_lowering("If", accepts_non_tensors=True)
def _lower_if(node: Node, condition: Value) -> list[Value]:
    predicate, graphs = to_condition(as_tensor(condition)), (node["then_branch"], node["else_branch"])
    if not isinstance(predicate, dims.Expr):
        return node.frame.lower_graph(graphs[not predicate])
    boundary, ranks = SubgraphBoundary(), dict[int, int]()

    def lower_branch(graph: Subgraph) -> list[Tensor]:
        results = node.frame.lower_graph(graph)
        return boundary.flatten_results(_reshape_to_min_ranks(results, ranks) if node.frame.is_in_loop else results)

    if_true, if_false = (functools.partial(lower_branch, graph) for graph in graphs)
    return _rebuild_until_stable(
        lambda: boundary.unflatten_values(build_if(predicate, if_true, if_false, defer_errors=True))
    )


def _build_value_loop(
    node: Node, limit: Dim | None, initial_condition: Dim, body: LoopBody, initial: Sequence[Value]
) -> list[Value]:
    """Build a loop of at most `limit` iterations.

    An initially true condition is assumed invariant. If the body disproves that, the loop is rebuilt.
    """
    # Disproved assumptions are cached, or each nesting level would double the number of rebuilds.
    boundary, assumptions, break_key = (
        SubgraphBoundary(initial),
        get_current_scope().build.loop_assumptions,
        (node.operation, "break"),
    )
    is_invariant = limit is not None and dims.is_provably_true(initial_condition) and break_key not in assumptions

    def evaluate_condition(carries: list[Tensor]) -> Dim:
        return dims.all_of(
            1 if is_invariant else to_dim(carries[1]), 1 if limit is None else to_dim(carries[0]) < limit
        )

    def build_iteration(carries: list[Tensor]) -> list[Tensor]:
        nonlocal is_invariant
        next_condition, results = body(to_dim(carries[0]), boundary.unflatten_values(carries[2:]))
        if is_invariant and not dims.is_provably_true(next_condition):
            is_invariant, assumptions[break_key] = False, True
            raise RebuildRequired
        scan_outputs = map(as_tensor, results[len(initial) :])
        flag = carries[1] if is_invariant else make_dims_tensor(next_condition, bool)
        return [carries[0] + 1, flag, *boundary.flatten_results(results[: len(initial)]), *scan_outputs]

    def build_loop() -> list[Value]:
        carries = [ops.asarray(0), make_dims_tensor(initial_condition, bool), *boundary.flatten_values(initial)]
        trip_count = dims.maximum(limit, 0) if is_invariant and limit is not None else None
        key = (node.operation, is_invariant)
        return boundary.unflatten_values(
            build_while(
                evaluate_condition, build_iteration, carries, key=key, trip_count=trip_count, defer_errors=True
            )[2:]
        )

    return _rebuild_until_stable(build_loop)


def _to_declared_shape(value: Dim, dtype: Any, operand: Operand) -> Tensor:
    """Convert `value` to the shape of `operand`: some exporters declare the index and condition with shape (1,)."""
    return make_dims_tensor([value] if operand.declared.shape == (1,) else value, dtype)


@register_lowering("Loop", accepts_non_tensors=True)
def _lower_loop(node: Node, trip_count: Value = None, condition: Value = None, *initial: Value) -> list[Value]:
    graph: Subgraph = node["body"]
    if len(graph.inputs) < 2 + len(initial) or len(graph.outputs) < 1 + len(initial):
        raise ModelError(
            f"expected a body with at least {2 + len(initial)} inputs and {1 + len(initial)} outputs, "
            f"got {len(graph.inputs)} and {len(graph.outputs)}"
        )
    limit = None if trip_count is None else to_dim(as_tensor(trip_count))

    def lower_body(iteration: Dim, carries: list[Value]) -> tuple[Dim, list[Value]]:
        arguments = [
            _to_declared_shape(iteration, np.int64, graph.inputs[0]),
            _to_declared_shape(1, bool, graph.inputs[1]),
            *carries,
        ]
        next_condition, *results = node.frame.enter_loop().lower_graph(graph, arguments)
        return to_condition(as_tensor(next_condition)), results

    initial_condition = 1 if condition is None else to_condition(as_tensor(condition))
    results = _build_value_loop(
        node,
        None if limit is None or dims.is_provably_true(limit >= _UNBOUNDED_TRIP_COUNT) else limit,
        initial_condition,
        lower_body,
        initial,
    )
    # A body that is ill-formed for these shapes never runs, so its scan outputs are empty.
    return results + [ops.zeros((0,), output.declared.dtype) for output in graph.outputs[1 + len(results) :]]


def _build_scan(
    node: Node, initial: Sequence[Tensor], scanned: Sequence[Tensor], directions: Sequence[int]
) -> list[Tensor]:
    """Scan along axis 0, and return the final states and the stacked scan outputs."""
    length = scanned[0].shape[0]
    for x in scanned:
        length = unify_sizes(length, x.shape[0], "the lengths of the scanned inputs")

    def lower_body(iteration: Dim, states: list[Tensor]) -> list[Tensor]:
        indices = [length - 1 - iteration if reverse else iteration for reverse in directions or [0] * len(scanned)]
        rows = [ops.squeeze(ops.slice_axis(x, 0, index, 1), 0) for x, index in zip(scanned, indices, strict=True)]
        return list(map(as_tensor, node.frame.enter_loop().lower_graph(node["body"], [*states, *rows])))

    return build_counted_loop(length, lower_body, initial, key=node.operation)


@register_lowering("Scan", limits="`sequence_lens`, in opset 8")
def _lower_scan(node: Node, *inputs: Tensor) -> list[Tensor]:
    if node.version < 9:
        return _lower_batched_scan(node, *inputs)
    state_count = _count_states(node, inputs)
    axes = node.get("scan_input_axes") or [0] * (len(inputs) - state_count)
    scanned = [ops.moveaxis(x, axis, 0) for x, axis in zip(inputs[state_count:], axes, strict=True)]
    results = _build_scan(node, inputs[:state_count], scanned, node.get("scan_input_directions"))
    defaults = [0] * (len(results) - state_count)
    output_layouts = node.get("scan_output_axes") or defaults, node.get("scan_output_directions") or defaults
    return results[:state_count] + [
        ops.moveaxis(ops.flip(x, 0) if reverse else x, 0, axis)
        for x, axis, reverse in zip(results[state_count:], *output_layouts, strict=True)
    ]


def _lower_batched_scan(node: Node, lengths: Tensor | None, *inputs: Tensor) -> list[Tensor]:
    if lengths is not None:
        raise UnsupportedError("Scan with `sequence_lens` is not supported")
    state_count = _count_states(node, inputs)

    def lower_body(batch: Dim, _: list[Tensor]) -> list[Tensor]:
        rows = [x[batch] for x in inputs]
        return _build_scan(node, rows[:state_count], rows[state_count:], node.get("directions"))

    return build_counted_loop(inputs[0].shape[0], lower_body, [], key=(node.operation, "batches"))


def _count_states(node: Node, inputs: Sequence[Tensor]) -> int:
    if not 0 < node["num_scan_inputs"] <= len(inputs):
        raise ModelError(f"expected num_scan_inputs from 1 to {len(inputs)}, got {node['num_scan_inputs']}")
    return len(inputs) - node["num_scan_inputs"]


@register_lowering("SequenceMap", accepts_non_tensors=True)
def _lower_sequence_map(node: Node, *inputs: Value) -> list[Value]:
    length = as_sequence(inputs[0]).count

    def lower_body(iteration: Dim, mapped: list[Value]) -> tuple[Dim, list[Value]]:
        items = [get_item(x, iteration) if isinstance(x, StaticSequence | PackedSequence) else x for x in inputs]
        results = node.frame.enter_loop().lower_graph(node["body"], items)
        return 1, [
            insert_item(as_sequence(sequence), as_tensor(item)) for sequence, item in zip(mapped, results, strict=True)
        ]

    mapped: list[Value] = [StaticSequence()] * node.output_count
    if isinstance(length, dims.Expr) or isinstance(inputs[0], PackedSequence):
        return _build_value_loop(node, length, 1, lower_body, mapped)
    for index in range(length):
        _, mapped = lower_body(index, mapped)
    return mapped
