"""The graph verifier. It shares no logic with the passes that maintain the invariants that it checks."""

from nnrt.graph import Operand, Subgraph, dims
from nnrt.ir.attribute_check import find_attribute_error
from nnrt.ir.registry import DEFINITIONS


def check_graph(graph: Subgraph, stage: str, outer_operands: frozenset[Operand] = frozenset()) -> None:
    """Raise AssertionError unless every operand and symbol is defined once before its uses, and attributes conform."""
    defined = {*outer_operands, *graph.inputs}

    def check_uses(operands: list[Operand], symbols: frozenset[dims.Symbol], user: object) -> None:
        for operand in (*operands, *(symbol.source for symbol in symbols)):
            if operand is None or (operand not in defined and operand.value is None):
                raise AssertionError(f"{stage}: {user} uses {operand}, whose definition does not dominate the use")

    for operation in graph.operations:
        definition = DEFINITIONS.get(operation.kind)
        if definition and (error := find_attribute_error(operation.attributes, definition.attributes)):
            raise AssertionError(f"{stage}: {operation}: {error}")
        check_uses(operation.inputs, frozenset(), operation)
        for child in operation.subgraphs:
            check_graph(child, stage, frozenset(defined))
        if any(output in defined or output.producer is not operation for output in operation.outputs):
            raise AssertionError(f"{stage}: an output of {operation} has another producer")
        defined.update(operation.outputs)
        check_uses([], operation.get_symbols(), operation)
    check_uses(graph.outputs, dims.find_symbols([operand.get_dims() for operand in graph.outputs]), "an output")


def take_snapshot(graph: Subgraph) -> tuple[list[int], list[object]]:
    """Return ids that change when a pass changes `graph`, and the objects, which keep those ids from being reused."""
    objects: list[object] = [
        part
        for operation in graph.walk_operations()
        for part in (operation, *operation.inputs, *operation.attributes.values())
    ]
    return list(map(id, objects)), objects
