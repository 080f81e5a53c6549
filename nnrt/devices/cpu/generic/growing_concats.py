"""Builds concatenations that extend one another, as in a densely connected block, in one tensor."""

import itertools
from copy import replace

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, Subgraph, dims
from nnrt.ir.attributes import AxisAttributes
from nnrt.ir.builder import Scope, emit, use_node_name
from nnrt.passes.use_def import UseDefMap

_MIN_CHAIN_LENGTH = 3


def _get_appended_parts(previous: Operation, concat: Operation) -> list[Operand]:
    """Return the inputs that `concat` appends to the result or to the inputs of `previous`, or []."""
    for prefix in (previous.outputs, previous.inputs):
        if tuple(map(id, concat.inputs[: len(prefix)])) == tuple(map(id, prefix)):
            return concat.inputs[len(prefix) :]
    return []


def _is_channel_concat(operation: Operation) -> bool:
    if operation.kind != "concat":
        return False
    shape = operation.outputs[0].shape
    return operation.get_attributes(AxisAttributes)["axis"] == len(shape) - 1 and dims.is_static(shape[-1:])


def _find_chains(graph: Subgraph) -> list[list[Operation]]:
    """Return sequences of concatenations along the last axis, in which each result is dead when the next extends it."""
    concats = list(filter(_is_channel_concat, graph.operations))
    if len(concats) < _MIN_CHAIN_LENGTH:
        return []
    uses = UseDefMap(graph.operations, graph.outputs)
    indexes = {operation: index for index, operation in enumerate(graph.operations)}
    chains: list[list[Operation]] = [[]]
    for concat, successor in itertools.zip_longest(concats, concats[1:]):
        users = [user for user in uses.get_users(concat.outputs[0]) if not (successor and user is successor)]
        # An expression reads strided rows at full speed, and its result is not a view that extends the live range.
        expressions = [user for user in users if user and user.kind == "fused_elementwise"]
        is_member = len(expressions) == len(users)
        if is_member:
            chains[-1].append(concat)
        if not (
            is_member
            and successor
            and _get_appended_parts(concat, successor)
            and all(indexes[user] < indexes[successor] for user in expressions)
        ):
            chains.append([])
    return [chain for chain in chains if len(chain) >= _MIN_CHAIN_LENGTH]


def share_growing_concats(main: Subgraph) -> None:
    """Replace concatenations that extend one another with slices of one tensor, so that each part is copied once."""
    for graph in list(main.walk_subgraphs()):
        for chain in _find_chains(graph):
            _rewrite_chain(graph, chain)


def _rewrite_chain(graph: Subgraph, chain: list[Operation]) -> None:
    """Replace each concatenation of `chain` with updates of a shared tensor, and a slice that has the same output."""
    parts = {chain[0]: chain[0].inputs} | {pair[1]: _get_appended_parts(*pair) for pair in itertools.pairwise(chain)}
    (final,), operations, graph.operations = chain[-1].outputs, graph.operations, []
    origin = (0,) * final.ndim
    offset: Dim = 0
    with Scope(None, graph):
        for operation in operations:
            if operation not in parts:
                graph.operations.append(operation)
                continue
            with use_node_name(operation.name):
                if operation is chain[0]:
                    shared = emit("empty", shape=final.shape, dtype=final.dtype)
                for part in parts[operation]:
                    shared = ops.update_slice(shared, part, (*origin[:-1], offset))
                    offset += part.shape[-1]
            window = {"starts": origin, "sizes": operation.outputs[0].shape, "steps": (1,) * final.ndim}
            prefix = replace(operation, kind="slice", inputs=[shared], attributes=window)
            graph.operations.append(prefix.attach_outputs())
