"""Changes the storage order of loop carries, so that they grow and shrink in place.

Coalescing can resize a buffer only at its end. So a carry that grows along an inner axis, such as an attention cache,
is stored with that axis first, and one that changes at its front, such as a queue, is stored reversed. Its users read
a view in the original order.
"""

from typing import NamedTuple

from nnrt import ops
from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.ir import builder
from nnrt.ir.attributes import AxisAttributes
from nnrt.ir.operations.branches import uses_inner_symbol
from nnrt.passes.dead_code import remove_dead_code
from nnrt.passes.movement import match_axis_slice


class _StorageOrder(NamedTuple):
    """A storage order: `axis` is outermost, and reversed if `is_reversed`."""

    axis: int
    is_reversed: bool

    def convert_tensor(self, x: Operand) -> Operand:
        return self.apply_reversal(ops.moveaxis(x, self.axis, 0))

    def apply_reversal(self, x: Operand) -> Operand:
        return ops.flip(x, 0) if self.is_reversed else x


def append_in_place(main: Subgraph) -> None:
    """Transpose or reverse each resized loop carry, so that appending to it or dropping from it needs no copy."""
    has_changed = False
    for graph in list(main.walk_subgraphs()):
        for loop in [operation for operation in graph.operations if operation.kind == "while"]:
            for index in range(len(loop.outputs)):
                for order in _list_candidate_orders(loop.subgraphs[0], index):
                    if versions := _find_carry_versions(loop, index, order):
                        _StorageRewriter(order, versions).rewrite_graph(graph)
                        has_changed = True
                        break
    if has_changed:
        remove_dead_code(main)


def _list_candidate_orders(body: Subgraph, index: int) -> list[_StorageOrder]:
    """Return the other storage orders that would move a resizable end of carry `index` to the end of its buffer."""
    carry = body.inputs[index]
    axes = [axis for axis, size in enumerate(carry.shape) if uses_inner_symbol(size, set(body.inputs))]
    inner = [axis for axis in axes if dims.product(carry.shape[:axis]) != 1]
    return [_StorageOrder(axis, False) for axis in inner] + [_StorageOrder(axis, True) for axis in axes]


def _find_carry_versions(loop: Operation, index: int, order: _StorageOrder) -> set[Operand] | None:
    """Return every version of carry `index`, or None unless each changes only the end that `order` stores last."""
    (body,) = loop.subgraphs
    versions, worklist = {loop.outputs[index], body.inputs[index]}, [body.outputs[index + 1]]
    body_operations = set(body.walk_operations())
    while worklist:
        if (x := worklist.pop()) in versions:
            continue
        versions.add(x)
        if not (producer := x.producer) or producer not in body_operations:
            return None
        if producer.subgraphs:
            output_index = _find_index(x, producer.outputs)
            worklist += [graph.outputs[output_index + (producer.kind == "while")] for graph in producer.subgraphs]
            if producer.kind == "while":
                versions.add(producer.subgraphs[0].inputs[output_index])
                worklist.append(producer.inputs[output_index + 1])
        elif producer.kind == "concat" and producer.get_attributes(AxisAttributes)["axis"] == order.axis:
            worklist.append(producer.inputs[-order.is_reversed])
        elif producer.kind == "update_cache" and order == (producer.attributes["axis"], False):
            worklist.append(producer.inputs[0])
        elif (part := match_axis_slice(x, order.axis)) and _is_stored_prefix(x, *part, order):
            worklist.append(part[0])
        else:
            return None
    return versions if len(versions) > 2 else None


def _find_index(x: Operand, operands: list[Operand]) -> int:
    return next(index for index, operand in enumerate(operands) if operand is x)


def _is_stored_prefix(part: Operand, whole: Operand, start: dims.Dim, order: _StorageOrder) -> bool:
    return start == (whole.shape[order.axis] - part.shape[order.axis] if order.is_reversed else 0)


class _StorageRewriter:
    """Computes each of `versions` in the storage order, and redefines the original operand as a view of it."""

    def __init__(self, order: _StorageOrder, versions: set[Operand]) -> None:
        self._order, self._versions = order, versions
        self._stored: dict[Operand, Operand] = {}

    def rewrite_graph(self, graph: Subgraph) -> None:
        operations, graph.operations = graph.operations, []
        with builder.Scope(graph=graph) as scope:
            self._rewrite_boundary(graph.inputs)
            for operation in operations:
                scope.build.name = operation.name
                if self._versions.isdisjoint(operation.outputs):
                    graph.operations.append(operation)
                elif operation.subgraphs:
                    self._rewrite_control_flow(operation, graph)
                else:
                    self._rewrite_resize(operation)

    def _get_stored_form(self, x: Operand) -> Operand:
        return self._stored[x] if x in self._stored else self._order.convert_tensor(x)

    def _rewrite_control_flow(self, operation: Operation, graph: Subgraph) -> None:
        is_loop = operation.kind == "while"
        indexes = [index + is_loop for index, x in enumerate(operation.outputs) if x in self._versions]
        for index in indexes if is_loop else ():
            operation.inputs[index] = self._get_stored_form(operation.inputs[index])
        for child in operation.subgraphs:
            self.rewrite_graph(child)
            for index in indexes:
                child.outputs[index] = self._stored[child.outputs[index]]
        graph.operations.append(operation)
        self._rewrite_boundary(operation.outputs)
        operation.attach_outputs()

    def _rewrite_boundary(self, boundary: list[Operand]) -> None:
        """Replace each version in `boundary` with its stored form, which then defines its size symbols."""
        axis = self._order.axis
        for index, old in enumerate(boundary):
            if old in self._versions and old not in self._stored:
                shape = (old.shape[axis], *old.shape[:axis], *old.shape[axis + 1 :])
                boundary[index] = builder.create_tensor(old.dtype, shape, old.name)
                for symbol in old.get_defined_symbols():
                    symbol.source = boundary[index]
                self._define_as_view(old, boundary[index])

    def _rewrite_resize(self, operation: Operation) -> None:
        (old,), inputs = operation.outputs, operation.inputs
        parts = [self._get_stored_form(x) for x in (inputs if operation.kind == "concat" else inputs[:2])]
        for check in operation.checks:
            builder.require(check.condition, check.message, *check.values)
        if operation.kind == "concat":
            self._define_as_view(old, ops.concat(parts[::-1] if self._order.is_reversed else parts))
        elif operation.kind == "update_cache":
            self._define_as_view(old, builder.emit("update_cache", *parts, inputs[2], axis=0, length=old.shape[2]))
        else:
            self._define_as_view(old, ops.slice_axis(parts[0], 0, 0, old.shape[self._order.axis]))

    def _define_as_view(self, old: Operand, stored: Operand) -> None:
        self._stored[old], axis = stored, self._order.axis
        axes = (*range(1, axis + 1), 0, *range(axis + 1, old.ndim))
        builder.get_current_scope().append(
            Operation("transpose", [self._order.apply_reversal(stored)], [old], {"axes": axes})
        )
