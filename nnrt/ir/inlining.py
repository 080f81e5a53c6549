"""Clones a subgraph of core operations onto new inputs through the builder, which infers shapes and folds again."""

from collections.abc import Sequence

from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, Operation, Subgraph, dims
from nnrt.graph.node_names import attach_operator
from nnrt.ir.builder import emit_multiple, make_constant, make_dims_tensor, set_tensor_name, use_node_name
from nnrt.ir.operations.branches import build_if
from nnrt.ir.operations.loops import build_while
from nnrt.ir.scalars import to_dims, track_values
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor


class GraphCloner:
    """Maps old operands and symbols to new ones. An unbound operand or symbol maps to itself."""

    def __init__(self) -> None:
        self.values: dict[Operand, Tensor] = {}
        self.symbols: dict[dims.Symbol, Dim] = {}
        self._substitution_cache: dict[dims.Atom, Dim] = {}

    def bind(self, old: Operand, new: Tensor) -> None:
        """Map `old` to `new`, and the symbols that `old` defines to the sizes and values of `new`."""
        self.values[old] = new
        set_tensor_name(new, old.name)
        if old.ndim != new.ndim:
            raise ModelError(f"expected rank {old.ndim} for {old.name!r}, got shape {new.shape}")
        for symbol, index in old.get_defined_symbols().items():
            self.symbols[symbol] = new.shape[index] if index < new.ndim else to_dims(new)[index - new.ndim]
            self._substitution_cache.clear()

    def map_value(self, operand: Operand) -> Tensor:
        """Return the tensor that replaces `operand`."""
        if operand not in self.values and operand.value is not None:
            self.values[operand] = make_constant(operand.value)
        return self.values.get(operand, operand)  # type: ignore[arg-type]

    def clone_subgraph(self, graph: Subgraph, inputs: Sequence[Tensor] = ()) -> list[Tensor]:
        """Emit the operations of `graph` on `inputs` in the current scope, and return the outputs."""
        for old, new in zip(graph.inputs, inputs, strict=True):
            self.bind(old, new)
        for operation in graph.operations:
            self.clone_operation(operation)
        return [self.map_value(output) for output in graph.outputs]

    def clone_operation(self, operation: Operation) -> None:
        """Emit `operation` on its mapped inputs, and bind its outputs."""
        with use_node_name(attach_operator(operation.name, operation.kind)):
            for old, new in zip(operation.outputs, self._emit_results(operation), strict=True):
                self.bind(old, new)

    def _emit_results(self, operation: Operation) -> list[Tensor]:
        inputs = [self.map_value(operand) for operand in operation.inputs]
        attributes = {
            name: dims.substitute(x, self.symbols, self._substitution_cache) for name, x in operation.attributes.items()
        }
        if operation.kind == "if":
            if_true, if_false = operation.subgraphs
            return build_if(
                inputs[0],
                lambda: self.clone_subgraph(if_true),
                lambda: self.clone_subgraph(if_false),
                defer_errors=True,
            )
        if operation.kind == "while":
            (body,) = operation.subgraphs
            carried = build_while(
                lambda carries: carries[0],
                lambda carries: self.clone_subgraph(body, carries[1:]),
                inputs,
                key=operation,
                defer_errors=True,
            )
            return carried[1:]
        if operation.kind == "from_dims":
            return [make_dims_tensor(attributes["values"], attributes["dtype"]).reshape(attributes["shape"])]
        if operation.kind == "read":
            return [track_values(inputs[0])]
        return emit_multiple(operation.kind, *inputs, **attributes)


def inline_subgraph(graph: Subgraph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Emit `graph` on `inputs` in the current scope, with checks on the input shapes, and return its outputs."""
    cloner = GraphCloner()
    for old, new in zip(graph.inputs, inputs, strict=True):
        cloner.bind(old, new)
    for old, new in zip(graph.inputs, inputs, strict=True):
        for axis, (expected, size) in enumerate(
            zip(dims.substitute(old.shape, cloner.symbols), new.shape, strict=True)
        ):
            unify_sizes(expected, size, f"the expected and actual sizes of axis {axis} of {old.name!r}")
    return cloner.clone_subgraph(graph, inputs)
