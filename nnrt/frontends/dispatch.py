"""Dispatches reading and lowering to the front end for a model's format, which is imported on first use."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from nnrt.graph import CORE, ModelGraph
from nnrt.io.model_source import ModelSource, detect_format
from nnrt.ir.tensor import Tensor
from nnrt.ir.variables import assign_variable, read_variable


def _import_front_end(format: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{format}")


def lower_model(model: ModelGraph, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Lower `model` in the current scope and return its outputs. None in `inputs` is an omitted input."""
    if model.format != CORE:
        return _import_front_end(model.format).lower_model(model, inputs)
    from nnrt.ir.inlining import inline_subgraph  # A model file does not need it.

    results = inline_subgraph(model.main, [*inputs, *map(read_variable, model.variables)])  # type: ignore[list-item]
    for variable, value in zip(model.variables, results[len(model.outputs) :], strict=True):
        assign_variable(variable, value)
    return results[: len(model.outputs)]


def list_unsupported_operators(model: ModelGraph) -> list[str]:
    """Return the distinct operators in `model` that cannot be lowered."""
    return [] if model.format == CORE else _import_front_end(model.format).list_unsupported_operators(model)


def read_model(file: ModelSource, signature: str | None) -> ModelGraph:
    """Parse `file` with the front end for its format, and return the graph of `signature`."""
    format_name, directory = detect_format(file), file.external_data_directory
    keywords = {"external_data_directory": directory} if directory and format_name == "onnx" else {}
    model: ModelGraph = _import_front_end(format_name).read_model(file, signature, **keywords)
    for name, graph in ((signature, model), *model.signatures.items()):
        graph.source, graph.signature = file, name
    return model
