"""Assembles a validated ModelGraph from a finished subgraph of core operations."""

from collections.abc import Iterable, Sequence

from nnrt.graph import dims
from nnrt.graph.dims import Dim
from nnrt.graph.model_graph import ModelGraph
from nnrt.graph.nodes import CORE, Lifetime, Operand, Subgraph, Variable
from nnrt.graph.specs import Quantization, TensorSpec
from nnrt.graph.validation import validate_model


def make_spec(operand: Operand, name: str, quantization: Quantization | None = None) -> TensorSpec:
    """Return the TensorSpec of `operand`. A size that is a named input dimension keeps that name."""
    shape = [size if isinstance(size, int) else _get_dimension_name(size) for size in operand.shape]
    return TensorSpec(name, operand.dtype, shape, quantization)


def _get_dimension_name(size: Dim) -> str | None:
    symbol = dims.as_symbol(size)
    return symbol.name if symbol and symbol.name else None


def make_unique_names(names: Iterable[str], used_names: Iterable[str] = ()) -> list[str]:
    """Return `names`, with a numeric suffix on each that repeats an earlier one or is in `used_names`."""
    unique_names, counts = list(names), dict.fromkeys(used_names, 0)
    reserved = set(unique_names)
    for index, name in enumerate(unique_names):
        while unique_names[index] in counts or (unique_names[index] != name and unique_names[index] in reserved):
            counts[name] += 1
            unique_names[index] = f"{name}_{counts[name]}"
        counts[unique_names[index]] = 0
    return unique_names


def assemble_model(
    main: Subgraph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], variables: Sequence[Variable] = ()
) -> ModelGraph:
    """Return a validated model that owns `main`, whose trailing inputs and outputs are the `variables`."""
    graphs = list(main.walk_subgraphs())
    declared = {operand for graph in graphs for operand in graph.inputs}
    for graph in graphs:
        for output in graph.outputs:
            if output.lifetime is Lifetime.TEMPORARY_VARIABLE:
                output.lifetime = Lifetime.SUBGRAPH_OUTPUT
        used = [operand for operation in graph.operations for operand in (*operation.inputs, *operation.outputs)]
        new_operands = [operand for operand in dict.fromkeys(used + graph.outputs) if operand not in declared]
        graph.operands = graph.inputs + new_operands
        declared.update(new_operands)
    domains = dict.fromkeys(operation.domain for graph in graphs for operation in graph.operations)
    extensions = [domain for domain in domains if domain != CORE]
    return validate_model(
        ModelGraph(
            main, tuple(inputs), tuple(outputs), referenced=graphs[1:], extensions=extensions, variables=[*variables]
        )
    )
