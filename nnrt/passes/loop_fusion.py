"""Fuses small independent loops that have equal trip counts.

A small recurrence is latency-bound, since each operation depends on the previous one. Interleaving the directions of
a bidirectional layer, or the groups of a grouped one, provides instruction-level parallelism.
"""

from collections.abc import Hashable

from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.passes.dead_code import is_movable
from nnrt.passes.induction_variables import find_induction_variables
from nnrt.target.thresholds import thresholds

_MAX_OPERATIONS = 128
_ITERATION = dims.Symbol("iteration").dim


def fuse_loops(main: Subgraph) -> None:
    """Merge small independent loops with equal trip counts into one loop that interleaves their bodies."""
    for graph in list(main.walk_subgraphs()):
        if sum(operation.kind == "while" for operation in graph.operations) > 1:
            graph.operations = _fuse_sibling_loops(graph.operations)


def _fuse_sibling_loops(operations: list[Operation]) -> list[Operation]:
    """Return the fused list. A loop and its dependents are deferred until an operation that cannot be reordered."""
    scheduled: list[Operation] = []
    deferred: list[Operation] = []
    deferred_outputs: set[Operand] = set()
    for operation in operations:
        is_independent = not deferred or deferred_outputs.isdisjoint(operation.get_dependencies())
        trip_count_key = _make_trip_count_key(operation)
        if (
            deferred
            and is_independent
            and trip_count_key
            and trip_count_key == _make_trip_count_key(deferred[0])
            and _are_small_loops(deferred[0], operation)
        ):
            _merge_loops(deferred[0], operation)
            deferred_outputs.update(operation.outputs)
        elif trip_count_key or operation.subgraphs or not is_movable(operation):
            scheduled += deferred if trip_count_key else [*deferred, operation]
            deferred, deferred_outputs = ([operation], set(operation.outputs)) if trip_count_key else ([], set())
        elif is_independent:
            scheduled.append(operation)
        else:
            deferred.append(operation)
            deferred_outputs.update(operation.outputs)
    return scheduled + deferred


def _make_trip_count_key(loop: Operation) -> Hashable:
    """Return a key that is equal for loops with equal trip counts, or None unless `loop` is small and counted."""
    if loop.kind != "while" or not all(map(is_movable, loop.subgraphs[0].operations)) or not _are_small_loops(loop):
        return None
    (body,) = loop.subgraphs
    counters = {
        symbol: variable.first + variable.step * _ITERATION
        for symbol, variable in find_induction_variables(loop).items()
    }
    condition, inner = body.outputs[0].get_scalar(), body.get_defined_operands()
    if any(symbol.source in inner and symbol not in counters for symbol in dims.find_symbols(condition)):
        return None
    return loop.inputs[0].get_scalar(), dims.substitute(condition, counters)


def _are_small_loops(*loops: Operation) -> bool:
    weights = {x for loop in loops for x in loop.subgraphs[0].get_captures() if x.value is not None}
    operation_count = sum(len(loop.subgraphs[0].operations) for loop in loops)
    return operation_count <= _MAX_OPERATIONS and dims.is_provably_true(
        sum(x.nbytes for x in weights) <= thresholds.fused_loop_weight_bytes
    )


def _merge_loops(loop: Operation, other: Operation) -> None:
    (body,), (other_body,) = loop.subgraphs, other.subgraphs
    # Interleave the bodies evenly, preserving the order within each.
    bodies = body.operations, other_body.operations
    relative_positions = {
        operation: index / len(operations) for operations in bodies for index, operation in enumerate(operations)
    }
    body.operations = sorted(relative_positions, key=relative_positions.__getitem__)
    body.inputs += other_body.inputs
    body.outputs += other_body.outputs[1:]
    loop.inputs += other.inputs[1:]
    loop.outputs += other.outputs
    loop.checks += other.checks
    loop.attach_outputs()
