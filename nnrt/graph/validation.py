"""Validates the format-independent structure of a model: single assignment, definition before use, and limits."""

from nnrt.errors import ModelError
from nnrt.graph.model_graph import ModelGraph
from nnrt.graph.nodes import Lifetime, Operand, Operation, Subgraph
from nnrt.limits import limits

_ALWAYS_AVAILABLE = (Lifetime.CONSTANT_COPY, Lifetime.CONSTANT_REFERENCE, Lifetime.VARIABLE, Lifetime.NO_VALUE)


def validate_model[T: ModelGraph](model: T) -> T:
    """Return `model`, or raise ModelError."""
    validate_subgraph(model.main)
    if count_lowered_operations(model.main, {}) > limits.operations:
        raise ModelError(f"with its calls inlined, the model exceeds nnrt.limits.operations={limits.operations}")
    pools = set(map(id, model.pools))
    for graph in (model.main, *model.referenced):
        for operand in graph.operands:
            if operand.lifetime is Lifetime.CONSTANT_REFERENCE and id(operand.pool) not in pools:
                raise ModelError(f"operand {operand.name!r} is in a memory pool that is not in the model's pools")
    return model


def validate_subgraph(main: Subgraph) -> None:
    """Check that each operand is written once and before it is read, and that subgraphs nest within the limits."""
    count = sum(len(graph.operations) for graph in main.walk_subgraphs())
    if count > limits.operations:
        raise ModelError(f"the model has {count} operations; nnrt.limits.operations is {limits.operations}")
    undefined, _ = _SubgraphValidator().visit_subgraph(main)
    for operand, reader in undefined.items():
        raise ModelError(f"{reader} reads {operand.name!r}, which is not an input, a constant or an earlier output")


def count_lowered_operations(graph: Subgraph, cache: dict[Subgraph, int]) -> int:
    """Return the number of operations that lowering a valid `graph` visits.

    A subgraph is lowered once per referencing operation, and the condition of a TFLite or NNAPI loop three times.
    """
    if graph not in cache:
        calls = [operation for operation in graph.operations if operation.subgraphs]
        children = [child for call in calls for child in call.subgraphs]
        children += [call.subgraphs[0] for call in calls if call.kind == "WHILE"] * 2
        cache[graph] = len(graph.operations) + sum(count_lowered_operations(child, cache) for child in children)
    return cache[graph]


def _describe_operation(operation: Operation) -> str:
    return f"{operation.kind} {operation.name!r}"


class _SubgraphValidator:
    """Validates each subgraph once, however many operations reference it."""

    def __init__(self) -> None:
        self._stack: list[Subgraph] = []
        self._results: dict[Subgraph, tuple[dict[Operand, str], int]] = {}

    def visit_subgraph(self, graph: Subgraph) -> tuple[dict[Operand, str], int]:
        """Return the captures of `graph`, each with a label of its first reader, and the nesting depth below it."""
        if graph in self._stack:
            raise ModelError(f"subgraph {graph.name!r} references itself")
        if len(self._stack) + (self._results[graph][1] if graph in self._results else 0) > limits.nesting:
            raise ModelError(f"subgraphs nest deeper than nnrt.limits.nesting, which is {limits.nesting}")
        if graph not in self._results:
            self._stack.append(graph)
            self._results[graph] = self._check_subgraph(graph)
            self._stack.pop()
        return self._results[graph]

    def _check_subgraph(self, graph: Subgraph) -> tuple[dict[Operand, str], int]:
        written, captures, height = set(graph.inputs), dict[Operand, str](), 0

        def record_read(operand: Operand, reader: str | Operation) -> None:
            if operand not in written and operand.lifetime not in _ALWAYS_AVAILABLE:
                captures.setdefault(operand, reader if isinstance(reader, str) else _describe_operation(reader))

        for operation in graph.operations:
            for operand in operation.inputs:
                record_read(operand, operation)
            for child in operation.subgraphs:
                captured, child_height = self.visit_subgraph(child)
                height = max(height, child_height + 1)
                for operand, reader in captured.items():
                    record_read(operand, reader)
            for operand in operation.outputs:
                if operand.lifetime is Lifetime.NO_VALUE:
                    continue
                if operand in written or operand.value is not None:
                    raise ModelError(
                        f"{_describe_operation(operation)} writes {operand.name!r}, which already has a value"
                    )
                if operand in captures:
                    raise ModelError(
                        f"{captures[operand]} reads {operand.name!r} before {_describe_operation(operation)} writes it"
                    )
                written.add(operand)
        for operand in graph.outputs:
            record_read(operand, f"the output of subgraph {graph.name!r}")
        return captures, height
