"""Dead-code elimination by mark and sweep, including unused branch results and loop carries."""

import itertools
import operator
from collections.abc import Set
from typing import Any

from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.ir.registry import DEFINITIONS

_get_shape, _get_values, _get_checks = map(operator.attrgetter, ("shape", "tracked_values", "checks"))


def is_pure(operation: Operation) -> bool:
    """Whether `operation` has no side effects. A loop is impure, because it may not terminate."""
    definition = DEFINITIONS.get(operation.kind)
    return operation.kind not in ("while", "callback") and (definition is None or definition.is_pure)


def is_movable(operation: Operation) -> bool:
    """Whether `operation` may be reordered. Moving a check changes only the time at which it fails."""
    return not operation.subgraphs and (is_pure(operation) or operation.kind == "check")


def remove_dead_code(main: Subgraph) -> None:
    """Remove the operations, branch results and loop carries that no output or side effect depends on."""
    if (live_operations := _mark_straight_line(main)) is not None:
        filter_operations(main, live_operations)
        return
    live = _LivenessMarker(main).live
    for graph in main.walk_subgraphs():
        filter_operations(graph, live)
        for operation in graph.operations:
            if operation.kind in ("if", "while"):
                _filter_results(operation, [output in live for output in operation.outputs])


def _mark_straight_line(graph: Subgraph) -> set[Operation] | None:
    """Return the live operations, in one backward pass that examines no symbol of a live operation.

    Return None if `graph` has control flow, or if a symbol could keep an otherwise dead operation alive.
    """
    used, live = set(graph.outputs), set()
    for operation in reversed(graph.operations):
        if operation.subgraphs:
            return None
        if not used.isdisjoint(operation.outputs) or not is_pure(operation):
            used.update(operation.inputs)
            live.add(operation)
        elif any(output.defines_symbols for output in operation.outputs):
            return None
    return live


def filter_operations(graph: Subgraph, live: Set[Operand | Operation]) -> None:
    """Delete the operations of `graph` itself that are not in `live`."""
    for operation in itertools.filterfalse(live.__contains__, graph.operations):
        operation.detach_outputs()
    graph.operations = list(filter(live.__contains__, graph.operations))


def _filter_results(operation: Operation, is_live: list[bool]) -> None:
    operation.outputs = list(itertools.compress(operation.outputs, is_live))
    if operation.kind == "while":
        (body,) = operation.subgraphs
        body.inputs = list(itertools.compress(body.inputs, is_live))
        is_live = [True, *is_live]
        operation.inputs = list(itertools.compress(operation.inputs, is_live))
    for graph in operation.subgraphs:
        graph.outputs = list(itertools.compress(graph.outputs, is_live))


class _LivenessMarker:
    def __init__(self, main: Subgraph) -> None:
        self.live: set[Operand | Operation] = set()
        self._dependencies: dict[Operand | Operation, list[Operand | Operation]] = {}
        operations = list(main.walk_operations())
        worklist: list[Operand | Operation] = [*main.outputs, *itertools.filterfalse(is_pure, operations)]
        for operation in operations:
            if operation.subgraphs:
                self._add_control_flow_edges(operation)
        while worklist:
            worklist += dims.find_sources(self._mark_dependencies(worklist))

    def _mark_dependencies(self, worklist: list[Any]) -> list[object]:
        """Empty `worklist`, marking what it reaches except through symbols. Return the values that may hold those."""
        live, dependencies = self.live, self._dependencies
        operands, operations = [], []
        for item in worklist:  # It grows while it is traversed.
            if item in live:
                continue
            live.add(item)
            if item in dependencies:
                worklist += dependencies[item]
            if type(item) is not Operation:
                operands.append(item)
                if item.producer:
                    worklist.append(item.producer)
            elif not item.subgraphs:
                operations.append(item)
                worklist += item.inputs
                if len(item.outputs) != 1 or item.outputs[0] not in live:
                    worklist += item.outputs
        worklist.clear()
        # Layers share most shapes and checks.
        repeated_values = {*map(_get_shape, operands), *map(_get_values, operands), *map(_get_checks, operations)}
        return [*repeated_values, *(value for x in operations for value in x.attributes.values())]

    def _add_control_flow_edges(self, operation: Operation) -> None:
        """Make each result depend only on its own inner values, and each inner operation on `operation`."""
        dependencies = self._dependencies
        dependencies.setdefault(operation, []).append(operation.inputs[0])
        for graph in operation.subgraphs:
            for inner in graph.operations:
                dependencies.setdefault(inner, []).append(operation)
        if operation.kind == "if":
            for index, output in enumerate(operation.outputs):
                dependencies[output] = [graph.outputs[index] for graph in operation.subgraphs]
            return
        (body,) = operation.subgraphs
        dependencies[operation].append(body.outputs[0])
        for carry in zip(operation.inputs[1:], body.inputs, body.outputs[1:], operation.outputs, strict=True):
            dependencies[carry[1]] = dependencies[carry[3]] = list(carry)
