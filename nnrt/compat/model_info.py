"""Describes a model's inputs, outputs and metadata in ONNX Runtime's notation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnrt.errors import Error
from nnrt.graph import ModelGraph, TensorSpec
from nnrt.io.model_source import ModelSource
from nnrt.model import Model, trace

type Shape = list[int | str | None]


class NodeArg:
    """The name, type (such as `"tensor(float)"`) and shape of an input or output."""

    name: str
    type: str

    def __init__(self, name: str, type: str, shape: Shape | Callable[[], Shape]) -> None:
        self.name, self.type, self._shape = name, type, shape

    @staticmethod
    def from_spec(spec: TensorSpec) -> NodeArg:
        """Return the description of `spec` in ONNX Runtime's notation."""
        return NodeArg(spec.name, spec.type_name, _get_declared_shape(spec))

    @property
    def shape(self) -> Shape:
        """The sizes. A str is symbolic, and None is unknown."""
        return list(self._shape() if callable(self._shape) else self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    """The descriptive fields of an ONNX file, as returned by `InferenceSession.get_modelmeta`."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def read_metadata(file: ModelSource) -> ModelMetadata:
    from nnrt.frontends.onnx.zero_copy_parser import parse_model

    proto = parse_model(file.data)
    return ModelMetadata(
        proto.producer_name,
        proto.graph.name,
        proto.domain,
        proto.doc_string,
        proto.graph.doc_string,
        proto.model_version,
        {entry.key: entry.value for entry in proto.metadata_props},
    )


def describe_inputs(model: ModelGraph) -> tuple[list[NodeArg], list[NodeArg]]:
    """Return the inputs without an initializer, and those with one."""
    initializer_names = set()
    if model.source and any(spec.optional for spec in model.inputs):
        from nnrt.frontends.onnx.zero_copy_parser import parse_model

        graph = parse_model(model.source.data).graph
        initializer_names = {x.name for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))}
    return (
        [
            _describe_value(spec, _get_declared_shape(spec))
            for spec in model.inputs
            if spec.name not in initializer_names
        ],
        [NodeArg.from_spec(spec) for spec in model.inputs if spec.name in initializer_names],
    )


def describe_outputs(model: ModelGraph) -> list[NodeArg]:
    """Sizes that the file leaves unknown are inferred when a `shape` is first read, since that lowers the model."""
    input_sizes = {size for spec in model.inputs for size in spec.shape or ()} - {None}
    infer_outputs = functools.cache(functools.partial(_infer_outputs, model))

    def get_shape(index: int) -> Shape:
        spec = model.outputs[index]
        declared = _get_declared_shape(spec)
        is_resolved = spec.shape is not None and all(isinstance(x, int) or x in input_sizes for x in declared)
        if is_resolved or spec.kind != "tensor" or spec.optional:
            return declared
        inferred = [x if isinstance(x, int) or x in input_sizes else None for x in infer_outputs()[index].shape or ()]
        if spec.shape is None:
            return inferred
        if len(inferred) != len(declared):
            return declared
        return [
            new if old is None or (isinstance(new, int) and isinstance(old, str) and old not in input_sizes) else old
            for old, new in zip(declared, inferred, strict=True)
        ]

    return [_describe_value(spec, functools.partial(get_shape, index)) for index, spec in enumerate(model.outputs)]


def _describe_value(spec: TensorSpec, shape: Shape | Callable[[], Shape]) -> NodeArg:
    return NodeArg(spec.name, f"optional({spec.type_name})" if spec.optional else spec.type_name, shape)


def _get_declared_shape(spec: TensorSpec) -> Shape:
    return list(spec.shape or ()) if spec.kind == "tensor" else []


def _infer_outputs(model: ModelGraph) -> Sequence[TensorSpec]:
    specs = [spec for spec in model.inputs if not spec.optional]
    names, callable_model = [spec.name for spec in specs], Model.from_graph(model)
    try:
        return trace(lambda *inputs: tuple(callable_model(dict(zip(names, inputs, strict=True)))), *specs).outputs
    except Error:  # The shapes depend on the inputs' ranks or values.
        return model.outputs
