"""Loop-invariant code motion. An operation that can fail is never executed speculatively."""

from nnrt.graph import Operation, Subgraph
from nnrt.passes.dead_code import is_movable


def hoist_invariants(main: Subgraph) -> None:
    """Move each loop-invariant operation from the loop's body to before the loop."""
    # Inner loops come first, so that an operation can be hoisted out of several.
    for graph in reversed(list(main.walk_subgraphs())):
        operations = []
        for operation in graph.operations:
            if operation.kind == "while":
                operations += _extract_invariants(operation)
            operations.append(operation)
        graph.operations = operations


def has_data_dependent_indexes(operation: Operation) -> bool:
    """Whether the kernel of `operation` can fail on an out-of-range index in its data."""
    return operation.kind in ("take", "scatter", "positions", "resample", "update_cache")


def _can_fail(operation: Operation) -> bool:
    return bool(operation.checks) or has_data_dependent_indexes(operation)


def _extract_invariants(loop: Operation) -> list[Operation]:
    """Remove and return the invariants of `loop`. One that can fail is hoisted only if the loop always runs."""
    (body,) = loop.subgraphs
    always_runs = loop.inputs[0].value is not None and bool(loop.inputs[0].value)
    varying, hoisted, remaining = set(body.inputs), [], []
    for operation in body.operations:
        if (
            varying.isdisjoint(operation.inputs)
            and is_movable(operation)
            and (always_runs or not _can_fail(operation))
            and varying.isdisjoint(operation.get_dependencies())
        ):
            hoisted.append(operation)
        else:
            remaining.append(operation)
            varying.update(operation.outputs)
    body.operations = remaining
    return hoisted
