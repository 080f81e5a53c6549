"""Lowers an ONNX ModelGraph to core operations.

Each node uses the first definition that exists: a local function, a registered extension, an entry in `LOWERINGS`,
or its schema's function body. A node with none becomes an `extension` operation for a device.
"""

import functools
from collections.abc import Iterator, Sequence
from copy import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct, field

from nnrt.errors import ModelError, UnsupportedError, escape_unprintable
from nnrt.frontends.onnx.attributes import Attributes, reject_unread_attributes
from nnrt.frontends.onnx.encodings import decode_input, encode_output
from nnrt.frontends.onnx.node import Lowering, Node, pad_inputs
from nnrt.frontends.onnx.operators import find_lowering
from nnrt.frontends.onnx.reader import AttributeReference, GraphAttribute, OnnxModelData
from nnrt.frontends.onnx.schemas import (
    MICROSOFT,
    ML,
    NEWEST_ML_OPSET,
    NEWEST_OPSET,
    OLDEST_OPSET,
    ONNX,
    Opsets,
    Schema,
    find_schema,
)
from nnrt.frontends.onnx.tensors import UNSUPPORTED_CONTAINER, is_computable
from nnrt.frontends.onnx.values import StringTensor, Value, as_optional, as_tensor, from_array
from nnrt.graph import Lifetime, ModelGraph, Operand, Operation, Subgraph, TensorSpec
from nnrt.graph.specialization import NonzeroSizesRequired
from nnrt.graph.specs import STRING, get_storage_dtype
from nnrt.ir import builder
from nnrt.ir.tensor import Tensor

if TYPE_CHECKING:
    from nnrt.extensions import Extension

# The exceptions that Python and NumPy raise in a lowering for invalid attribute or input values.
_INVALID_NODE_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# ONNX Runtime also runs these in the opsets before their first schema.
_EARLY_OPERATORS = ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")
# The operators that work on the indices of strings, and which of their inputs are strings.
_STRING_INPUTS = {
    **dict.fromkeys(
        "ArrayFeatureExtractor Compress Expand Flatten Gather GatherElements GatherND Reshape Slice Split Squeeze Tile "
        "Transpose Unsqueeze".split(),
        slice(1),
    ),
    "Where": slice(1, None),
    **dict.fromkeys(("Concat", "Equal", "Shape", "Size"), slice(None)),
}
_NUMERIC_RESULT_KINDS = ("Equal", "Shape", "Size")
# The inputs that ONNX Runtime 1.32 defines for operators whose lowerings take any number. Later releases append more.
_MICROSOFT_INPUT_COUNTS = {
    "DynamicQuantizeLSTM": 12,
    "DynamicQuantizeMatMul": 5,
    "EmbedLayerNormalization": 9,
    "FastGelu": 2,
    "MatMulIntegerToFloat": 7,
    "MatMulNBits": 6,
    "QAttention": 9,
    "QEmbedLayerNormalization": 18,
    "QGemm": 9,
    "QLinearWhere": 9,
    "SkipLayerNormalization": 5,
    "SkipSimplifiedLayerNormalization": 4,
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), 8),
    **{f"QLinear{kind}": 5 for kind in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")},
}


class _MissingOutput(Struct, eq=False):
    """An output that the lowering of `operation` does not produce. Only reading it is an error."""

    operation: Operation
    index: int

    def build_error(self) -> UnsupportedError:
        kind, name = self.operation.kind, self.operation.outputs[self.index].name
        error = UnsupportedError(escape_unprintable(f"output {self.index} of {kind}, {name!r}, is not supported"))
        builder.prefix_node_name(error, self.operation.name)
        return error


class Frame(Struct, eq=False):
    """The call frame in which operations are lowered: the main graph or a function call, possibly inside a loop."""

    model_data: OnnxModelData
    opsets: Opsets
    arguments: dict[str, Any] = field(default_factory=dict)
    """The attributes of the calling node."""
    is_in_loop: bool = False
    values: dict[Operand, Value | _MissingOutput] = field(default_factory=dict)
    """Shared by all frames. Lowering a subgraph again overwrites its earlier entries."""

    def enter_loop(self) -> Frame:
        return replace(self, is_in_loop=True)

    def lower_graph(self, graph: Subgraph, inputs: Sequence[Value] = ()) -> list[Value]:
        """Lower `graph` and return its outputs. An omitted input has its default value, or None."""
        if len(inputs) > len(graph.inputs):
            raise ModelError(f"graph {graph.name!r}: expected at most {len(graph.inputs)} inputs, got {len(inputs)}")
        self.values.update(dict.fromkeys(graph.inputs) | dict(zip(graph.inputs, inputs, strict=False)))
        for operation in graph.operations:
            with builder.use_node_name(operation.name, operation.kind):
                self._bind_outputs(operation, self._lower_operation(operation))
        return [self._get_value(operand) for operand in graph.outputs]

    def _get_value(self, operand: Operand) -> Value:
        value = self.values.get(operand)
        if type(value) is Tensor:
            return value
        if isinstance(value, _MissingOutput):
            raise value.build_error()
        if value is None and operand.value is not None:
            value = self.values[operand] = self.make_constant(operand.value)
        return value

    def make_constant(self, array: np.ndarray) -> Value:
        if array.dtype == STRING:
            return StringTensor(builder.make_constant(self.model_data.strings.encode(array)))
        return from_array(array)

    def _bind_outputs(self, operation: Operation, results: Sequence[Value | _MissingOutput]) -> None:
        for index, operand in enumerate(operation.outputs):
            if operand.lifetime is Lifetime.NO_VALUE:
                continue
            if index >= len(results):
                raise ModelError(
                    f"{escape_unprintable(operation.kind)}: expected at most {len(results)} outputs, got {index + 1}"
                )
            result = self.values[operand] = results[index]
            if isinstance(result, Tensor):
                builder.set_tensor_name(result, operand.name)

    def _lower_operation(self, operation: Operation) -> Sequence[Value | _MissingOutput]:
        key, opset = (operation.domain, operation.kind), self.opsets.get(operation.domain, 0)
        inputs = list(map(self._get_value, operation.inputs))
        attributes = self._resolve_attributes(operation) if operation.attributes else {}
        if key in self.model_data.functions:
            return self._lower_call(operation.subgraphs[-1], self.model_data.functions[key], attributes, inputs)
        schema = find_schema(*key, opset)
        defaults = schema.defaults if schema else {}
        node = Node(operation, Attributes(defaults | attributes), schema.version if schema else opset, self)
        try:
            if extension := _find_extension(operation):
                return extension.lower(_as_tensors(inputs), attributes)
            if not is_built_in(*key, opset):
                return _lower_unsupported_node(node, schema, inputs)
            if lowering := find_lowering(*key):
                has_strings = operation.kind in _STRING_INPUTS and any(isinstance(x, StringTensor) for x in inputs)
                return (_apply_to_strings if has_strings else _apply_lowering)(lowering, node, inputs, defaults)
            from nnrt.frontends.onnx.function_bodies import expand_function_body  # It imports the onnx package.

            assert schema, key
            body, body_opsets = expand_function_body(node, schema, inputs)
            return self._lower_call(body, body_opsets, defaults | attributes, inputs)
        except NonzeroSizesRequired as request:
            if not request.is_resumable:
                raise
            return self._lower_operation(operation)
        except _INVALID_NODE_ERRORS as error:
            raise ModelError(f"the inputs or attributes of {operation.kind} are invalid: {error!r}") from error

    def _lower_call(
        self, body: Subgraph, opsets: Opsets, arguments: dict[str, Any], inputs: list[Value]
    ) -> list[Value]:
        return replace(self, opsets=opsets, arguments=arguments).lower_graph(body, inputs)

    def _resolve_attributes(self, operation: Operation) -> dict[str, Any]:
        attributes = {}
        for name, value in operation.attributes.items():
            if isinstance(value, GraphAttribute):
                attributes[name] = operation.subgraphs[value.index]
            elif not isinstance(value, AttributeReference):
                attributes[name] = value
            elif value.name in self.arguments:
                attributes[name] = self.arguments[value.name]
        return attributes


def _apply_lowering(
    lowering: Lowering, node: Node, inputs: Sequence[Value], defaults: dict[str, Any]
) -> list[Value | _MissingOutput]:
    """Apply `lowering` to `node`. An input, attribute or output that it ignores is an error."""
    operation = node.operation
    if operation.domain == MICROSOFT:
        for index in range(_MICROSOFT_INPUT_COUNTS.get(operation.kind, len(inputs)), len(inputs)):
            if inputs[index] is not None:
                raise UnsupportedError(f"input {index} of {operation.kind} is not supported")
    returned = lowering.function(node, *(inputs if lowering.accepts_non_tensors else _as_tensors(inputs)))
    if not node.attributes.read_names.issuperset(operation.attributes):
        reject_unread_attributes(operation.domain, operation.kind, node.attributes, defaults)
    if type(returned) is Tensor and len(operation.outputs) == 1:
        return [returned]
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    # These pass omitted values on, and the file sets their count.
    if lowering.accepts_non_tensors or operation.subgraphs:
        return results
    padded = pad_inputs(node.output_count, results)
    return [_MissingOutput(operation, index) if result is None else result for index, result in enumerate(padded)]


def _apply_to_strings(lowering: Lowering, node: Node, inputs: Sequence[Value], defaults: dict[str, Any]) -> list[Any]:
    kind, arguments = node.operation.kind, list(inputs)
    strings = [x for x in inputs[_STRING_INPUTS[kind]] if isinstance(x, StringTensor)]
    if len(strings) != len(inputs[_STRING_INPUTS[kind]]):
        raise ModelError(f"{kind}: expected inputs of one type, got strings and numbers")
    arguments[_STRING_INPUTS[kind]] = [x.indices for x in strings]
    results: list[Any] = _apply_lowering(lowering, node, arguments, defaults)
    return results if kind in _NUMERIC_RESULT_KINDS else list(map(StringTensor, results))


def _lower_unsupported_node(node: Node, schema: Schema | None, inputs: Sequence[Value]) -> list[Tensor | None]:
    from nnrt.frontends.onnx.to_proto import make_node_proto, make_type_proto, to_proto_domain
    from nnrt.frontends.onnx.unsupported_nodes import emit_unsupported_node  # These import the onnx package.

    opsets = {to_proto_domain(domain): version for domain, version in node.frame.opsets.items()}
    declared = [make_type_proto(output.declared) for output in node.operation.outputs]
    return emit_unsupported_node(make_node_proto(node, schema, inputs), opsets, _as_tensors(inputs), declared)


def _as_tensors(inputs: Sequence[Value]) -> list[Tensor | None]:
    return [value if value is None or type(value) is Tensor else as_tensor(value) for value in inputs]


def lower_model(model: ModelGraph[OnnxModelData], inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Lower the main graph of `model` and return its outputs. None in `inputs` is an omitted input."""
    arguments = []
    for operand, spec, x in zip(model.main.inputs, model.inputs, inputs, strict=False):
        value = None if x is None else decode_input(x, spec)
        arguments.append(as_optional(value) if operand.declared.optional else value)
    outputs = Frame(model.frontend_data, model.frontend_data.opsets).lower_graph(model.main, arguments)
    results = []
    for spec, value in zip(model.outputs, outputs, strict=True):
        with builder.use_node_name(spec.name):
            results.append(encode_output(value, spec))
    return results


def list_unsupported_operators(model: ModelGraph[OnnxModelData]) -> list[str]:
    """Return a description of each operator, input and output of `model` that cannot be lowered."""
    descriptions = dict.fromkeys(_describe_operator(*pair) for pair in _list_unsupported_nodes(model))
    return [*descriptions, *_list_unsupported_types(model)]


def can_delegate_to_onnxruntime(model: ModelGraph[OnnxModelData]) -> bool:
    """Whether OnnxRuntimeDevice can supply everything that `list_unsupported_operators` returns."""
    from nnrt.frontends.onnx.type_probe import has_numeric_kernel

    return not _list_unsupported_types(model) and all(
        not operation.subgraphs
        and has_numeric_kernel(operation.domain, operation.kind, opsets.get(operation.domain, 0))
        for operation, opsets in _list_unsupported_nodes(model)
    )


def _list_unsupported_types(model: ModelGraph[OnnxModelData]) -> list[str]:
    return [
        f"the {role} {spec.name!r}, which is "
        + ("a nested container" if spec.dtype == UNSUPPORTED_CONTAINER else spec.type_name)
        for role, specs in (("input", model.inputs), ("output", model.outputs))
        for spec in specs
        if not _is_supported_type(spec, role)
    ]


def _is_supported_type(spec: TensorSpec, role: str) -> bool:
    if spec.kind == "map":
        return role == "input" and not spec.optional
    if spec.encoding and spec.kind == "map_sequence":
        return bool(spec.encoding.keys)
    if spec.dtype == STRING:
        return spec.kind == "tensor" and (role == "input" or not spec.optional)
    return is_computable(get_storage_dtype(spec.dtype))


def _list_unsupported_nodes(model: ModelGraph[OnnxModelData]) -> list[tuple[Operation, Opsets]]:
    return list(_find_unsupported_operators(model.main, model.frontend_data.opsets, model.frontend_data, set()))


def _find_unsupported_operators(
    graph: Subgraph, opsets: Opsets, model_data: OnnxModelData, visited: set[Subgraph]
) -> Iterator[tuple[Operation, Opsets]]:
    visited.add(graph)
    for operation in graph.operations:
        key = (operation.domain, operation.kind)
        function_opsets = model_data.functions.get(key)
        if (
            function_opsets is None
            and not is_built_in(*key, opsets.get(operation.domain, 0))
            and not _find_extension(operation)
        ):
            yield operation, opsets
        for child in operation.subgraphs:
            if child not in visited:
                is_body = function_opsets is not None and child is operation.subgraphs[-1]
                yield from _find_unsupported_operators(
                    child, function_opsets if function_opsets and is_body else opsets, model_data, visited
                )


def _find_extension(operation: Operation) -> Extension | None:
    """Return the extension that is registered for an operator of a custom domain."""
    if operation.domain == ONNX:
        return None
    from nnrt.extensions import find_extension

    return find_extension(operation.kind, operation.domain)


@functools.lru_cache(maxsize=4096)
def is_built_in(domain: str, kind: str, opset: int) -> bool:
    """Whether the operator has a lowering or a function body for its version in `opset`."""
    if domain != ONNX or find_schema(domain, kind, NEWEST_OPSET) is None:
        return find_lowering(domain, kind) is not None and (domain != ML or opset <= NEWEST_ML_OPSET)
    schema, oldest = find_schema(ONNX, kind, opset), find_schema(ONNX, kind, OLDEST_OPSET)
    if schema is None:
        return kind in _EARLY_OPERATORS
    is_known = (oldest.version if oldest else 0) <= schema.version <= NEWEST_OPSET
    return is_known and (schema.has_body or find_lowering(ONNX, kind) is not None)


def _describe_operator(operation: Operation, opsets: Opsets) -> str:
    if operation.domain != ONNX:
        return escape_unprintable(f"{operation.domain}.{operation.kind}")
    return escape_unprintable(operation.kind) + (
        f" in opset {opsets[ONNX]}" if find_lowering(ONNX, operation.kind) else ""
    )
