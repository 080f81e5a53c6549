"""Finds QDQ node units, so that each is assigned to one device.

A quantized operator lowers to `dequantize`, a few float operations and `quantize`. A device that receives the whole
unit can compute on the quantized values with the format's rounding. A split unit uses float rounding, and the
differences accumulate in a deep network.
"""

from copy import replace

from nnrt.graph import Operand, Operation, Subgraph
from nnrt.ir.builder import create_tensor
from nnrt.passes.dead_code import is_pure, remove_dead_code
from nnrt.passes.rewriting import match_producer

_MAX_OPERATIONS = 16  # A larger region is a float network with quantized boundaries, and may be split.

QdqNodeUnit = tuple[Operation, ...]


def isolate_node_units(main: Subgraph) -> dict[Operation, QdqNodeUnit]:
    """Give each node unit its own `dequantize` operations and make it consecutive. Return each operation's unit."""
    node_units: dict[Operation, QdqNodeUnit] = {}
    for graph in main.walk_subgraphs():
        regions = {
            region[-1]: region for region in _find_quantize_regions(graph) if _has_only_dequantized_inputs(region)
        }
        moved = {operation for region in regions.values() for operation in region}
        operations, graph.operations = graph.operations, []
        for operation in operations:
            if operation in regions:
                node_unit = _duplicate_dequantize_inputs(regions[operation])
                node_units.update(dict.fromkeys(node_unit, node_unit))
                graph.operations += node_unit
            elif operation not in moved:
                graph.operations.append(operation)
    if node_units:
        remove_dead_code(main)
    return node_units


def _find_quantize_regions(graph: Subgraph) -> list[list[Operation]]:
    """For each `quantize`, return the float operations that it post-dominates, followed by itself."""
    sinks: dict[Operand, set[Operation | None]] = {output: {None} for output in graph.outputs}
    reversed_regions: dict[Operation, list[Operation]] = {}
    for operation in reversed(graph.operations):
        reached_sinks = {sink for output in operation.outputs for sink in sinks.get(output, ())}
        sink = reached_sinks.pop() if len(reached_sinks) == 1 and _is_float_operation(operation) else None
        if sink := operation if operation.kind == "quantize" else sink:
            reversed_regions.setdefault(sink, []).append(operation)
        for operand in operation.get_used_operands():
            sinks.setdefault(operand, set()).add(sink)
    return [region[::-1] for region in reversed_regions.values() if len(region) <= _MAX_OPERATIONS]


def _is_float_operation(operation: Operation) -> bool:
    is_eligible = operation.kind != "dequantize" and not operation.subgraphs and is_pure(operation)
    return is_eligible and all(x.dtype.kind == "f" and not x.get_defined_symbols() for x in operation.outputs)


def _has_only_dequantized_inputs(region: list[Operation]) -> bool:
    produced = {output for member in region for output in member.outputs}
    float_inputs = [
        x for member in region for x in member.inputs if x.dtype.kind == "f" and x.value is None and x not in produced
    ]
    return bool(float_inputs) and all(match_producer(x, "dequantize") for x in float_inputs)


def _duplicate_dequantize_inputs(region: list[Operation]) -> QdqNodeUnit:
    """Prepend private copies of the `dequantize` inputs, since units that share one may go to different devices."""
    private_inputs: dict[Operand, Operand] = {}
    copies = []
    for member in region:
        for x in member.inputs:
            if x not in private_inputs and (shared := match_producer(x, "dequantize")):
                private_inputs[x] = create_tensor(x.dtype, x.shape, x.name)
                copies.append(replace(shared, inputs=list(shared.inputs), outputs=[private_inputs[x]]).attach_outputs())
        member.inputs = [private_inputs.get(x, x) for x in member.inputs]
    return (*copies, *region)
