"""Model, the public handle of a network, and the functions that create one.

The front ends, tracing and export are imported on first use, since a start from the plan cache needs none of them.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

from nnrt.errors import InputError
from nnrt.graph import ModelGraph
from nnrt.io.model_source import ModelSource, ModelSourceLike
from nnrt.io.pickle_records import reduce_to_record


class Model(ModelGraph):
    """A validated, immutable network. Give it to a `Runtime`, call it inside `trace`, or save it as ONNX."""

    @classmethod
    def from_graph(cls, graph: ModelGraph, **changes: Any) -> Self:
        """Return a Model that shares the subgraphs, constants and variables of `graph`."""
        fields = {field.name: getattr(graph, field.name) for field in dataclasses.fields(ModelGraph)}
        return cls(**fields | changes)

    def __call__(self, *inputs: Any) -> Any:
        """Apply the model to traced tensors, given by position or as one mapping."""
        from nnrt.tracing import call_model

        return call_model(self, inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file."""
        from nnrt.export import save_model

        save_model(self, path)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self.source is None:
            return super().__reduce_ex__(protocol)
        return reduce_to_record("model", file=self.source, signature=self.signature and str(self.signature))


def load(source: ModelSourceLike, *, signature: str | None = None) -> Model:
    """Read and validate an ONNX or TFLite file from its path or its bytes.

    `signature` selects an entry point of a TFLite file that has several.
    """
    return read_model(ModelSource.open(source), signature)


def read_model(file: ModelSource, signature: str | None) -> Model:
    """Read `file` and return the Model for `signature`. The Models of all signatures share one `signatures` dict."""
    from nnrt.frontends import dispatch

    graph = dispatch.read_model(file, signature)
    signatures: dict[str, Any] = {}  # Every entry point shares this dict.
    models = {entry: Model.from_graph(entry, signatures=signatures) for entry in (graph, *graph.signatures.values())}
    signatures.update((name, models[entry]) for name, entry in graph.signatures.items())
    return models[graph]


def load_primary(source: ModelSourceLike) -> Model:
    """Like `load`, but default to the signature of the first subgraph, which LiteRT's `invoke` runs."""
    file = ModelSource.open(source)
    try:
        return read_model(file, None)
    except InputError:  # The file is valid, and has several signatures but no default.
        first_subgraph = read_model(file, "")
        signatures: Any = first_subgraph.signatures.values()
        return min(signatures, key=lambda model: model.frontend_data.subgraphs.index(model.main))


def trace(function: Callable[..., Any], /, *specs: Any, **keyword_specs: Any) -> Model:
    """Call `function` on symbolic tensors, described by `TensorSpec`s or example arrays, and return it as a Model.

    Inputs take their parameters' names, and a returned dict names the outputs. Dimensions of one name are equal.
    """
    from nnrt.tracing import trace_graph

    return Model.from_graph(trace_graph(function, *specs, **keyword_specs))


def remove_dead_operands(model: Model) -> Model:
    """Return a Model without unused operands, or the subgraphs, pools and extensions that only those referenced."""
    from nnrt.graph import dead_operands

    return Model.from_graph(dead_operands.remove_dead_operands(model))
