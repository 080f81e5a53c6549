"""Stops a non-maximum suppression early if only its first rows are read, as by a detector's limit on detections.

The selection is greedy, so a limit of k for each class changes neither the first k rows nor whether there are k.
"""

from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.ir.attributes import AxisAttributes, SliceAttributes, SuppressionAttributes
from nnrt.passes.use_def import UseDefMap


def _starts_at_first_row(operation: Operation) -> bool:
    window = operation.get_attributes(SliceAttributes)
    return (window["starts"][0], window["steps"][0]) == (0, 1)


def _preserves_rows(operation: Operation, x: Operand) -> bool:
    """Whether each row of the result of `operation` is computed from the same row of `x` alone."""
    if operation.kind not in ("slice", "take", "reshape", "cast") or operation.inputs[0] is not x:
        return False
    (result,) = operation.outputs
    if result.shape[:1] != x.shape[:1] or not dims.is_static(result.shape[1:]):
        return False
    if operation.kind == "take":
        return operation.get_attributes(AxisAttributes)["axis"] > 0
    return operation.kind != "slice" or _starts_at_first_row(operation)


def _trace_rows(main: Subgraph, graph: Subgraph, x: Operand) -> tuple[list[Operand], int] | None:
    """Return the tensors that pass on the rows of `x` to a slice of the first k and to nothing else, and k."""
    users = UseDefMap(graph.operations, graph.outputs).get_users(x)
    if len(users) != 1 or not dims.as_symbol(x.shape[0]):
        return None
    (user,) = users
    if user is None:
        owners = [
            (outer, item) for outer in main.walk_subgraphs() for item in outer.operations if graph in item.subgraphs
        ]
        if len(owners) != 1 or owners[0][1].kind != "if":
            return None
        rest = _trace_rows(main, owners[0][0], owners[0][1].outputs[graph.outputs.index(x)])
    elif _preserves_rows(user, x):
        rest = _trace_rows(main, graph, user.outputs[0])
    elif user.kind == "slice" and _starts_at_first_row(user):
        rest = [], dims.get_bounds(user.outputs[0].shape[0])[1]
    else:
        return None
    return rest and ([x, *rest[0]], rest[1])


def _is_larger_count_observable(main: Subgraph, tensors: list[Operand], limit: int) -> bool:
    """Whether anything but `tensors` and their producers distinguishes row counts of `limit` and above."""
    excess = dims.Symbol()
    bindings = dict.fromkeys(dims.find_symbols([x.shape[0] for x in tensors]), limit + excess.dim)
    producers = {x.producer for x in tensors}
    operands = {x for graph in main.walk_subgraphs() for x in (*graph.inputs, *graph.outputs)}
    values: list[object] = []
    for operation in main.walk_operations():
        operands.update(operation.inputs, operation.outputs)
        values += (check.condition for check in operation.checks)
        if operation not in producers:
            values += operation.attributes.values()
    values += (x.get_dims() for x in operands.difference(tensors))
    dependent = tuple(value for value in values if not dims.find_symbols(value).isdisjoint(bindings))
    return not dims.find_symbols(dims.substitute(dependent, bindings)).isdisjoint([excess, *bindings])


def limit_suppressions(main: Subgraph) -> None:
    """Lower the limit of each non-maximum suppression to the number of its first rows that a slice reads."""
    for graph in main.walk_subgraphs():
        for operation in graph.operations:
            if operation.kind != "non_max_suppression" or not (trace := _trace_rows(main, graph, operation.outputs[0])):
                continue
            (tensors, row_count), limit = trace, operation.get_attributes(SuppressionAttributes)["limit"]
            is_lower = 0 < row_count < min(dims.get_bounds(limit)[1], dims.MAX_SIZE)
            if is_lower and not _is_larger_count_observable(main, tensors, row_count):
                operation.attributes = operation.attributes | {"limit": dims.minimum(limit, row_count)}
