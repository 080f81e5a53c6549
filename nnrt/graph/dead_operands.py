"""Removes the unreferenced operands of a model, without modifying the original."""

from copy import replace

from nnrt.graph.model_graph import ModelGraph
from nnrt.graph.nodes import Subgraph


def remove_dead_operands(model: ModelGraph) -> ModelGraph:
    """Return a copy without unused operands, or the subgraphs, pools and extensions that only those referenced.

    Unused inputs are retained. The remaining operands keep their order and are renumbered.
    """
    reachable = list(model.main.walk_subgraphs())
    operations = [operation for graph in reachable for operation in graph.operations]
    used = {operand for graph in reachable for operand in (*graph.inputs, *graph.outputs)}
    used.update(operand for operation in operations for operand in (*operation.inputs, *operation.outputs))

    copies = {graph: Subgraph(list(graph.inputs), list(graph.outputs), name=graph.name) for graph in reachable}
    for graph, copy in copies.items():
        copy.operands = [operand for operand in graph.operands if operand in used]
        copy.operations = [
            replace(operation, subgraphs=[copies[child] for child in operation.subgraphs])
            if operation.subgraphs
            else operation
            for operation in graph.operations
        ]
    pools = {id(operand.pool) for operand in used}
    domains = {operation.domain for operation in operations}
    return replace(
        model,
        main=copies[model.main],
        referenced=[copies[graph] for graph in model.referenced if graph in copies],
        pools=[pool for pool in model.pools if id(pool) in pools],
        extensions=[name for name in model.extensions if name in domains],
    )
