"""Collects a file's variables (variable tensors, resources and random counters) and computes their initial values."""

from collections.abc import Iterator

import numpy as np

from nnrt.errors import ExecutionError, ModelError
from nnrt.frontends.tflite.lowering import ModelState, find_unsupported, get_resource_name, lower_subgraph
from nnrt.frontends.tflite.schema import DOMAIN
from nnrt.frontends.tflite.tensors import get_checked_size
from nnrt.graph import Lifetime, Operand, Subgraph, Variable
from nnrt.ir.builder import Scope
from nnrt.ir.scalars import require_static_value


def find_state(entry_graphs: list[Subgraph]) -> ModelState:
    """Return the variables of every subgraph reachable from `entry_graphs`, with their values after CALL_ONCE."""
    graphs = list(dict.fromkeys(graph for main in entry_graphs for graph in main.walk_subgraphs()))
    state, used_names = ModelState(), set[str]()

    def make_unique_name(name: str) -> str:
        """Tensor names may be empty or duplicated, but `Runtime.variables` is keyed by name."""
        name = name if name and name not in used_names else f"{name}#{len(used_names)}"
        used_names.add(name)
        return name

    for operand in (operand for graph in graphs for operand in graph.operands):
        if operand.lifetime is Lifetime.VARIABLE:
            state.tensors[operand] = _create_zero_variable(make_unique_name(operand.name), operand)
    # Prefer an assigned constant as the source of the type and shape: other declared shapes can be wrong.
    for name, operand in sorted(_find_resource_accesses(graphs), key=lambda access: access[1].value is None):
        if name not in state.handles and not operand.declared.unsupported:
            state.handles[name] = len(state.resources)
            state.resources.append(_create_zero_variable(make_unique_name(name), operand))
    operations = [operation for graph in graphs for operation in graph.operations if operation.domain == DOMAIN]
    for operation in operations:
        if operation.attributes.get("seed") or operation.attributes.get("seed2"):
            state.generators[operation] = Variable(
                make_unique_name(f"{operation.name}/position"), np.zeros((), np.int64), is_random_state=True
            )
    calls = (operation for operation in operations if operation.kind == "CALL_ONCE")
    state.initializers = list(dict.fromkeys(graph for call in calls for graph in call.subgraphs))
    if not find_unsupported(state.initializers):
        _run_initializers(state)
    return state


def _create_zero_variable(name: str, operand: Operand) -> Variable:
    get_checked_size(operand)
    quantization = operand.quantization
    uses_zero_point = quantization is not None and quantization.axis is None and operand.dtype == np.int8
    zero = np.asarray(quantization.zero_point if quantization and uses_zero_point else 0).astype(operand.dtype)
    return Variable(name, np.broadcast_to(zero, operand.declared.shape))


def _find_resource_accesses(graphs: list[Subgraph]) -> Iterator[tuple[str, Operand]]:
    """Yield each resource variable's name with each tensor that is assigned to it or read from it."""
    names: dict[Operand, str] = {}
    for operation in (operation for graph in graphs for operation in graph.operations if operation.domain == DOMAIN):
        inputs, outputs = operation.inputs, operation.outputs
        if operation.kind == "VAR_HANDLE":
            names.update(dict.fromkeys(outputs, get_resource_name(operation.attributes.get)))
        elif operation.kind in ("ASSIGN_VARIABLE", "READ_VARIABLE") and inputs and inputs[0] in names:
            yield from ((names[inputs[0]], operand) for operand in (*inputs[1:], *outputs) if operand.declared)
        elif operation.subgraphs:
            receivers = [graph.inputs for graph in operation.subgraphs] + [outputs] * (operation.kind == "WHILE")
            for operands in receivers:
                pairs = zip(inputs[operation.kind == "IF" :], operands, strict=False)
                names.update({inner: names[outer] for outer, inner in pairs if outer in names})


def _run_initializers(state: ModelState) -> None:
    with Scope() as scope:
        for graph in state.initializers:
            lower_subgraph(graph, [], state)
        for index, variable in enumerate(state.resources):
            if variable in scope.assigned:
                try:
                    value = require_static_value(scope.assigned[variable], f"the initial value of {variable.name!r}")
                except ExecutionError as error:
                    raise ModelError(f"the initial value of {variable.name!r} cannot be computed: {error}") from error
                state.resources[index] = Variable(variable.name, value)
