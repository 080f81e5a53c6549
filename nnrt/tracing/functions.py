"""Traces a Python function into a validated ModelGraph, naming its inputs and outputs."""

import annotationlib
import inspect
from collections.abc import Callable, Sequence
from copy import replace
from typing import Any

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.graph import Dim, ModelGraph, Subgraph, TensorSpec, dims
from nnrt.graph.assembly import assemble_model, make_spec, make_unique_names
from nnrt.graph.specialization import SpecializationRequired
from nnrt.ir.builder import Scope
from nnrt.ir.tensor import Tensor
from nnrt.ir.variables import read_variable
from nnrt.outputs import Outputs
from nnrt.tracing.locations import TracingBuildState, prefix_errors_with_location
from nnrt.tracing.snapshots import ArraySnapshots
from nnrt.tracing.trees import Path, Tree, flatten_tree, unflatten_tree, walk_leaves


def trace_graph(function: Callable[..., Tree], /, *specs: Tree, **keyword_specs: Tree) -> ModelGraph:
    """Run `function` on symbolic tensors, and return the graph of the operations that it applies."""
    scope, snapshots = Scope(), ArraySnapshots()
    scope.build = TracingBuildState(capture_array=snapshots.capture_array)
    with prefix_errors_with_location(), scope:
        inputs = _make_input_specs(function, specs, keyword_specs)
        positional, keywords = unflatten_tree((specs, keyword_specs), add_inputs(scope, inputs))
        try:
            returned = function(*positional, **keywords)
        except SpecializationRequired as request:
            error = UnsupportedError(f"{request}{_format_specialization_hint(request, scope.graph)}")
            raise error.with_traceback(request.__traceback__) from None
        results = [ops.asarray(leaf) for leaf in flatten_tree(returned)]
        if not results:
            raise ModelError("the traced function returns no tensor")
        model = finish_model(
            scope, inputs, results, list(map(make_spec, results, _make_output_names(returned), strict=True))
        )
    _copy_mutable_constants(model, snapshots)
    return model


def add_inputs(scope: Scope, specs: Sequence[TensorSpec]) -> list[Tensor]:
    """Add an input to `scope` for each spec, with one symbol per dimension name and one per None."""
    named_dims: dict[str, Dim] = {}

    def convert_size(size: int | str | None) -> Dim:
        if isinstance(size, int):
            return size
        return named_dims.setdefault(size, dims.Symbol(size).dim) if size else dims.Symbol().dim

    tensors = []
    for spec in specs:
        if spec.shape is None:
            raise ModelError(f"input {spec.name!r} needs a shape: write () for a scalar, and None for an unknown size")
        tensors.append(scope.add_input(spec.dtype, list(map(convert_size, spec.shape)), spec.name))
    return tensors


def finish_model(
    scope: Scope, inputs: Sequence[TensorSpec], results: Sequence[Tensor], outputs: Sequence[TensorSpec]
) -> ModelGraph:
    """Return the model of the outermost `scope`, with the variables that it used."""
    used_variables = list(scope.build.variables)
    with scope:
        scope.graph.outputs = [*results, *map(read_variable, used_variables)]
    for operand in scope.graph.get_dependencies():
        if operand.value is None:
            origin = f"from {operand.producer.name} " if operand.producer and operand.producer.name else ""
            raise ModelError(
                f"the tensor {operand} {origin}is used outside the function that it belongs to: "
                "return it from the loop's body or the branch, or pass it as an input"
            )
    names = make_unique_names(variable.name for variable in used_variables)
    variables = [v if v.name == name else replace(v, name=name) for v, name in zip(used_variables, names, strict=True)]
    return assemble_model(scope.graph, inputs, outputs, variables)


def _make_input_specs(
    function: Callable[..., Tree], specs: Sequence[Tree], keywords: dict[str, Tree]
) -> list[TensorSpec]:
    # An annotation may name a type that only a type checker imports.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    try:
        signature.bind(*specs, **keywords)
    except TypeError as error:
        raise ModelError(f"the specs do not fit the parameters {signature}: {error}") from None
    parameters = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL][: len(specs)]
    parameters += [
        getattr(specs[index], "name", "") or f"input_{index}" for index in range(len(parameters), len(specs))
    ]
    trees = [*zip(parameters, specs, strict=True), *keywords.items()]
    leaf_specs = [(path, _convert_to_spec(leaf)) for name, tree in trees for path, leaf in walk_leaves(tree, (name,))]
    names = make_unique_names(_join_path(path) for path, _ in leaf_specs)
    spec_names = [spec.name for _, spec in leaf_specs]
    return [
        replace(
            spec,
            name=name,
            optional=False,
            aliases=(spec.name,) if spec.name and (names + spec_names).count(spec.name) == 1 else (),
        )
        for (_, spec), name in zip(leaf_specs, names, strict=True)
    ]


def _convert_to_spec(example: Any) -> TensorSpec:
    if isinstance(example, TensorSpec):
        return example
    tensor = ops.asarray(example)
    return make_spec(tensor, "")


def _make_output_names(returned: Tree) -> list[str]:
    if names := returned.names if isinstance(returned, Outputs) else getattr(returned, "_fields", None):
        returned = dict(zip(names, returned, strict=True))
    paths = [path for path, _ in walk_leaves(returned)]
    return make_unique_names(
        _join_path(path if path and isinstance(path[0], str) else ("output", *path)) for path in paths
    )


def _join_path(path: Path) -> str:
    return "_".join(map(str, path))


def _format_specialization_hint(request: SpecializationRequired, graph: Subgraph) -> str:
    dynamic_inputs = {symbol.source for symbol in request.sizes}
    hints = [f"give {x.name!r} a static shape" for x in graph.inputs if x in dynamic_inputs]
    hints += [f"use a constant instead of {x.name!r}" for x in graph.inputs if x in request.inputs]
    return f": {', or '.join(hints)}" if hints else ""


def _copy_mutable_constants(model: ModelGraph, snapshots: ArraySnapshots) -> None:
    """Copy the constants that `asarray` did not capture, such as those of a called model."""
    for graph in (model.main, *model.referenced):
        for operand in graph.operands:
            if operand.value is not None:
                operand.value = snapshots.capture_array(operand.value)
