"""Hoists slices and gathers above the row-wise operations that feed them, so that only the selected rows are computed.

A backward sweep finds the rows that each tensor's users read. An operation is cloned for those rows only if all of
its users read the same ones, so no row is computed twice.
"""

import collections
from copy import replace

from msgspec import Struct

from nnrt import ops
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.ir.attributes import AxisAttributes, SliceAttributes
from nnrt.ir.builder import Scope, create_tensor, emit, require, set_tensor_name, use_node_name
from nnrt.ir.shapes import replace_axis
from nnrt.passes.dead_code import remove_dead_code
from nnrt.passes.dead_rows.row_cloning import (
    RowCloner,
    RowSelection,
    estimate_size,
    estimate_work,
    filter_downstream_of_products,
)
from nnrt.passes.dead_rows.spans import PRODUCT_KINDS, Span, find_sliced_axes, get_axis_span, map_span
from nnrt.passes.use_def import UseDefMap, is_replaceable, match_producer
from nnrt.target.thresholds import thresholds

_MAX_SELECTED_FRACTION = 0.75  # With more rows, copying them may cost as much as the others would.


class _Demand(Struct, frozen=True):
    """The rows of a tensor that its users read."""

    selection: RowSelection
    span: Span


def hoist_slices(main: Subgraph) -> bool:
    """Compute matrix products and the row-wise operations after them only for the rows that a slice or gather reads."""
    replaced: dict[Operand, Operand] = {}
    for graph in list(main.walk_subgraphs()):
        if any(operation.kind == "if" for operation in graph.operations):
            _move_into_branches(graph)
        kinds = {operation.kind for operation in graph.operations}
        if not kinds.isdisjoint(("slice", "take")) and not kinds.isdisjoint(PRODUCT_KINDS):
            _hoist_in_subgraph(graph, replaced)
    if not replaced:
        return False
    for graph in main.walk_subgraphs():
        for operands in (graph.outputs, *(operation.inputs for operation in graph.operations)):
            operands[:] = [replaced.get(x, x) for x in operands]
    remove_dead_code(main)
    return True


def _match_selection(operation: Operation) -> tuple[int, RowSelection] | None:
    """If `operation` reads few rows along an axis of its first input, return the first such axis and the rows."""
    if operation.kind not in ("slice", "take") or not operation.inputs[0].producer or not is_replaceable(operation):
        return None
    shape = operation.inputs[0].shape
    if operation.kind == "take":
        axis, indices = operation.get_attributes(AxisAttributes)["axis"], operation.inputs[1]
        candidates = [(axis, RowSelection(shape[axis], indices.size, indices=indices))]
    else:
        window = operation.get_attributes(SliceAttributes)
        candidates = [
            (axis, RowSelection(shape[axis], window["sizes"][axis], window["starts"][axis], window["steps"][axis]))
            for axis in find_sliced_axes(operation)
        ]
    for axis, selection in candidates:
        if 0 < estimate_size(selection.row_count) <= _MAX_SELECTED_FRACTION * estimate_size(selection.extent):
            return axis, selection
    return None


def _move_into_branches(graph: Subgraph) -> None:
    """Move each slice or gather that is the only user of a result of an `if` with matrix products into its branches."""
    uses = UseDefMap(graph.operations, graph.outputs)
    for root in list(filter(_match_selection, graph.operations)):
        x, (result,) = root.inputs[0], root.outputs
        branch = match_producer(x, "if")
        if not branch or branch not in graph.operations or len(uses.get_users(x)) > 1 or result.is_tracked:
            continue
        later_operations = set(graph.operations[graph.operations.index(branch) :])
        if x.get_defined_symbols() or any(
            y.producer in later_operations for y in root.get_dependencies() if y is not x
        ):
            continue
        if not any(
            operation.kind in PRODUCT_KINDS for child in branch.subgraphs for operation in child.walk_operations()
        ):
            continue
        index = next(index for index, output in enumerate(branch.outputs) if output is x)
        for child in branch.subgraphs:
            inputs, output = [child.outputs[index], *root.inputs[1:]], create_tensor(result.dtype, result.shape)
            child.operations.append(replace(root, inputs=inputs, outputs=[output]).attach_outputs())
            child.outputs[index] = output
        branch.outputs[index] = result
        branch.attach_outputs()
        graph.operations.remove(root)


def _analyze_demands(graph: Subgraph) -> tuple[dict[Operation, _Demand], dict[Operation, tuple[int, RowSelection]]]:
    """Return the row-wise operations with the demands on their outputs, and the slices and gathers that cause those."""
    demands: dict[Operand, _Demand | None] = dict.fromkeys(graph.outputs)  # None stands for all rows.
    row_wise, roots = {}, {}
    for operation in reversed(graph.operations):
        output_demands = {demands[output] for output in operation.outputs if output in demands}
        demand = output_demands.pop() if len(output_demands) == 1 else None
        operands = operation.get_used_operands()
        input_demands: list[_Demand | None] = [None] * len(operands)
        root = _match_selection(operation)
        # A slice that precedes a selection of columns probably selects rows, which products can skip.
        if demand and not (root and demand.span.stride == 1) and (spans := map_span(operation, demand.span)):
            row_wise[operation] = demand
            input_demands = [_Demand(demand.selection, span) if span else None for span in spans]
        elif root:
            roots[operation] = root
            input_demands[0] = _Demand(root[1], get_axis_span(operands[0].shape, root[0]))
        for x, input_demand in zip(operands, input_demands, strict=True):
            demands[x] = input_demand if demands.get(x, input_demand) == input_demand else None
    return dict(reversed(row_wise.items())), roots


def _hoist_in_subgraph(graph: Subgraph, replaced: dict[Operand, Operand]) -> None:
    """Emit the clones before the slices and gathers that they replace, and add their results to `replaced`."""
    row_wise, roots = _analyze_demands(graph)
    spans_by_selection: dict[RowSelection, dict[Operation, Span]] = collections.defaultdict(dict)
    for operation, demand in row_wise.items():
        spans_by_selection[demand.selection][operation] = demand.span
    pending: dict[Operation, Span] = {}
    for spans in spans_by_selection.values():
        if estimate_work(spans) >= thresholds.min_sliced_product_work:
            pending |= filter_downstream_of_products(spans)
    if not pending:
        return
    members, cloners = set(pending), {selection: RowCloner(selection) for selection in spans_by_selection}
    indexes = {operation: index for index, operation in enumerate(graph.operations)}
    graph.operations = []
    with Scope(None, graph):
        for operation in indexes:
            graph.operations.append(operation)
            if operation in roots and operation.inputs[0].producer in members:
                # The clones follow the root, because its indices may be defined later than the originals.
                axis, selection = roots[operation]
                for member, span in sorted(_pop_ancestors(operation, pending), key=lambda item: indexes[item[0]]):
                    cloners[selection].clone_operation(member, span)
                replaced[operation.outputs[0]] = _emit_root_result(operation, axis, cloners[selection])


def _pop_ancestors(root: Operation, pending: dict[Operation, Span]) -> list[tuple[Operation, Span]]:
    """Remove and return the entries of `pending` that the first input of `root` depends on."""
    ancestors, worklist = [], [root.inputs[0]]
    while worklist:
        if (producer := worklist.pop().producer) and producer in pending:
            ancestors.append((producer, pending.pop(producer)))
            worklist += producer.inputs
    return ancestors


def _emit_root_result(root: Operation, axis: int, cloner: RowCloner) -> Operand:
    x, (result,) = root.inputs[0], root.outputs
    with use_node_name(root.name):
        for check in root.checks:
            require(check.condition, check.message, *check.values)
        rows = cloner.get_rows(x, get_axis_span(x.shape, axis))
        if root.kind == "slice":  # It may select along other axes too.
            window = root.get_attributes(SliceAttributes)
            starts, steps = replace_axis(window["starts"], axis, 0), replace_axis(window["steps"], axis, 1)
            rows = ops.window(rows, starts, window["sizes"], steps)
        rows = emit("reshape", rows, shape=result.shape)
    set_tensor_name(rows, result.name)
    return rows
