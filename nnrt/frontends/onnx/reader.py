"""Reads an ONNX file into a validated ModelGraph. Tensor names are resolved, and no protobuf message is retained."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError
from msgspec import Struct, field

from nnrt.errors import ModelError, escape_unprintable
from nnrt.frontends.onnx.schemas import ML, ONNX, Opsets, find_schema, normalize_domain, to_python_value
from nnrt.frontends.onnx.specification import AttributeProto
from nnrt.frontends.onnx.strings import StringTable
from nnrt.frontends.onnx.tensors import TensorStorage, decode_text, is_computable, to_tensor_spec
from nnrt.frontends.onnx.zero_copy_parser import parse_model
from nnrt.graph import Lifetime, ModelGraph, Operand, Operation, Subgraph, TensorSpec, Variable
from nnrt.graph.assembly import make_unique_names
from nnrt.graph.specs import STRING, Encoding
from nnrt.graph.validation import validate_model
from nnrt.io.model_source import ModelSource
from nnrt.limits import limits

if TYPE_CHECKING:
    from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto

_VALUE_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
}
# A message class looks an enumeration's values up slowly.
_INT, _INTS, _TENSOR = AttributeProto.INT, AttributeProto.INTS, AttributeProto.TENSOR
_FIRST_IR_WITH_DEFAULT_INPUTS = 4  # Before it, every initializer had to be listed as an input.


class OnnxModelData(Struct, frozen=True):
    """The `frontend_data` of an ONNX ModelGraph."""

    opsets: Opsets
    functions: dict[tuple[str, str], Opsets] = field(default_factory=dict)
    """The opsets of each local function, by domain and kind. A call has the body as its last subgraph."""
    file: memoryview | None = None
    """The bytes of the model file, or None if the model has external data."""
    draw_counters: dict[Operation, Variable] = field(default_factory=dict)
    """The execution counter of each seeded random operation."""
    strings: StringTable = field(default_factory=lambda: StringTable(Subgraph()))


class GraphAttribute(Struct, frozen=True):
    """The value of an attribute that is the operation's subgraph number `index`."""

    index: int


class AttributeReference(Struct, frozen=True):
    """The value of an attribute that takes the value of the calling node's attribute `name`."""

    name: str


def read_model(
    source: ModelSource, signature: str | None = None, *, external_data_directory: Path | None = None
) -> ModelGraph[OnnxModelData]:
    """Parse `source`. External data is read from `external_data_directory`, by default that of `source.path`.

    Afterwards `source.external_files` holds each external data file, by its location in the model.
    """
    if signature is not None:
        raise ModelError(f"{source} is an ONNX model, which has no signatures")
    try:
        proto = parse_model(source.data)
    except DecodeError as error:
        raise ModelError(f"{source} is not an ONNX or TFLite model, or is damaged: {error}") from error
    if not proto.HasField("graph"):
        raise ModelError(f"{source} is not an ONNX or TFLite model: it holds no graph")
    if not proto.graph.output:
        raise ModelError(f"{source} has no outputs")
    return validate_model(_build_model_graph(proto, source, external_data_directory))


def _build_model_graph(
    proto: ModelProto, source: ModelSource, external_data_directory: Path | None
) -> ModelGraph[OnnxModelData]:
    storage = TensorStorage(source, external_data_directory)
    reader = _Reader(storage, _read_opsets(proto.opset_import), proto.functions)
    main = reader.read_graph(proto.graph, _SymbolTable(reader.model_data.opsets))
    if proto.ir_version < _FIRST_IR_WITH_DEFAULT_INPUTS:
        main.inputs = [operand for operand in main.inputs if operand.value is None]
    main.inputs.sort(key=lambda operand: operand.value is not None)
    draw_counters, strings = _create_draw_counters(main), StringTable(main)
    outputs = [
        _make_output_spec(to_tensor_spec(decode_text(value.name), value.type), operand)
        for value, operand in zip(proto.graph.output, main.outputs, strict=True)
    ]
    return ModelGraph(
        main,
        tuple(_attach_strings(_make_input_spec(operand), strings) for operand in main.inputs),
        tuple(_attach_strings(spec, strings) for spec in outputs),
        format="onnx",
        referenced=list(main.walk_subgraphs())[1:],
        extensions=sorted({operation.domain for operation in main.walk_operations()} - {ONNX}),
        variables=list(draw_counters.values()),
        frontend_data=replace(
            reader.model_data,
            draw_counters=draw_counters,
            strings=strings,
            file=None if storage.is_external else source.data,
        ),
    )


def _create_draw_counters(main: Subgraph) -> dict[Operation, Variable]:
    seeded = [
        operation for operation in main.walk_operations() if operation.domain == ONNX and "seed" in operation.attributes
    ]
    random_operations = [
        operation for operation in seeded if operation.kind != "Dropout" or len(operation.inputs) > 2
    ]  # The third is "training".
    names = make_unique_names(f"{operation.name}/draws" for operation in random_operations)
    return {
        operation: Variable(name, np.zeros((), np.int64), is_random_state=True)
        for operation, name in zip(random_operations, names, strict=True)
    }


def _make_input_spec(operand: Operand) -> TensorSpec:
    spec = operand.declared
    if operand.value is None:
        return spec
    return TensorSpec(spec.name, operand.value.dtype, spec.shape, optional=True, encoding=spec.encoding)


def _make_output_spec(spec: TensorSpec, operand: Operand) -> TensorSpec:
    """Return the declared `spec`, with the encoding of an optional tensor, or with the keys of ZipMap's maps."""
    if (producer := operand.producer) and (producer.domain, producer.kind) == (ML, "ZipMap"):
        strings, integers = (producer.attributes.get(f"classlabels_{kind}", ()) for kind in ("strings", "int64s"))
        keys = tuple(np.ravel(np.array(strings, object) if np.size(strings) else integers).tolist())
        encoding = Encoding("map_sequence", "float32", "object" if np.size(strings) else "int64", keys=keys)
        return TensorSpec(spec.name, encoding=encoding)
    if spec.optional and not spec.encoding and is_computable(spec.dtype):
        return replace(spec, encoding=Encoding("tensor", spec.dtype.name))
    return spec


def _attach_strings(spec: TensorSpec, strings: StringTable) -> TensorSpec:
    if spec.encoding and spec.kind != "map_sequence" and STRING.name in (spec.dtype.name, spec.encoding.key_dtype):
        return replace(spec, encoding=spec.encoding._replace(strings=strings.list_strings()))
    return spec


def read_function(proto: FunctionProto, opsets: Opsets) -> tuple[Subgraph, Opsets]:
    """Read the function body of an operator's schema, and return it with its opsets."""
    reader = _Reader(TensorStorage(ModelSource(memoryview(b""))), opsets, [])
    return reader.read_function(proto), reader.model_data.functions[_get_function_key(proto)]


def _read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {normalize_domain(decode_text(opset.domain)): opset.version for opset in imports}


@functools.lru_cache(maxsize=1024)
def _get_operator_key(domain: str, name: str, overload: str) -> tuple[str, str]:
    return normalize_domain(decode_text(domain)), decode_text(name) + (f":{decode_text(overload)}" if overload else "")


def _get_function_key(proto: FunctionProto) -> tuple[str, str]:
    return _get_operator_key(proto.domain, proto.name, proto.overload)


class _SymbolTable:
    """The symbol table of one graph. Its names shadow those of the enclosing graphs."""

    def __init__(self, opsets: Opsets, outer: _SymbolTable | None = None) -> None:
        self.opsets, self.outer = opsets, outer
        self.graph = Subgraph()
        self.defined: dict[str, Operand] = {}
        self.node_outputs: dict[str, Operand] = {}
        self.is_sorted = True

    def declare_operand(self, name: str, lifetime: Lifetime = Lifetime.TEMPORARY_VARIABLE) -> Operand:
        operand = Operand(decode_text(name), lifetime=lifetime)
        self.graph.operands.append(operand)
        return operand

    def add_input(self, name: str) -> Operand:
        if name in self.defined:
            raise ModelError(f"two inputs are named {name!r}")
        operand = self.defined[name] = self.declare_operand(name, Lifetime.SUBGRAPH_INPUT)
        self.graph.inputs.append(operand)
        return operand

    def add_constant(self, name: str, value: np.ndarray) -> None:
        """An input of the same name takes `value` as its default."""
        if name not in self.defined:
            self.defined[name] = self.declare_operand(name)
        operand = self.defined[name]
        operand.lifetime, operand.value = Lifetime.CONSTANT_COPY, value

    def resolve_name(self, name: str) -> Operand:
        if not name:
            return self.declare_operand("", Lifetime.NO_VALUE)
        if name in self.defined:
            return self.defined[name]
        for symbols in self._iterate_scopes():
            if name in symbols.defined:
                return symbols.defined[name]
        for symbols in self._iterate_scopes():
            if name in symbols.node_outputs:
                symbols.is_sorted = False
                return symbols.node_outputs[name]
        raise ModelError(f"tensor {name!r} is not a graph input, an initializer or a node output")

    def define_output(self, name: str) -> Operand:
        if not name:
            return self.declare_operand("", Lifetime.NO_VALUE)
        if name in self.defined:
            raise ModelError(f"tensor {name!r} is defined twice")
        self.defined[name] = self.node_outputs[name]
        return self.defined[name]

    def _iterate_scopes(self) -> Iterator[_SymbolTable]:
        symbols: _SymbolTable | None = self
        while symbols:
            yield symbols
            symbols = symbols.outer


class _Reader:
    def __init__(self, storage: TensorStorage, opsets: Opsets, functions: Sequence[FunctionProto]) -> None:
        self.model_data = OnnxModelData(opsets)
        self._storage = storage
        self._functions = {_get_function_key(function): function for function in functions}
        self._bodies: dict[tuple[str, str], Subgraph] = {}
        self._depth = self._node_count = 0

    def read_graph(self, proto: GraphProto, symbols: _SymbolTable) -> Subgraph:
        symbols.graph.name = decode_text(proto.name)
        for value in proto.input:
            symbols.add_input(value.name).declared = to_tensor_spec(decode_text(value.name), value.type)
        for tensor in proto.initializer:
            symbols.add_constant(tensor.name, self._storage.read_array(tensor))
        for sparse in proto.sparse_initializer:
            symbols.add_constant(sparse.values.name, self._storage.read_dense_array(sparse))
        self._read_nodes(proto.node[:], [value.name for value in proto.output], symbols)
        for operand, value in zip(symbols.graph.outputs, proto.output, strict=True):
            operand.declared = operand.declared or to_tensor_spec(operand.name, value.type)
        for value in proto.value_info:  # Used only for the output types of unsupported nodes.
            result = symbols.node_outputs.get(value.name)
            if result and result.producer and result.producer.domain != ONNX:
                result.declared = to_tensor_spec(result.name, value.type)
        return symbols.graph

    def read_function(self, proto: FunctionProto) -> Subgraph:
        key = _get_function_key(proto)
        if key not in self._bodies:
            symbols = _SymbolTable({**self.model_data.opsets, **_read_opsets(proto.opset_import)})
            self._bodies[key], self.model_data.functions[key] = symbols.graph, symbols.opsets
            symbols.graph.name = key[1]
            for name in proto.input:
                symbols.add_input(name)
            self._read_nodes(proto.node, proto.output, symbols)
        return self._bodies[key]

    def _read_nodes(self, nodes: Sequence[NodeProto], outputs: Sequence[str], symbols: _SymbolTable) -> None:
        self._node_count += len(nodes)
        if self._node_count > limits.operations:
            raise ModelError(f"the operation count exceeds nnrt.limits.operations={limits.operations}")
        if self._depth > limits.nesting:
            raise ModelError(f"subgraphs nest deeper than nnrt.limits.nesting={limits.nesting}")
        graph = symbols.graph
        symbols.node_outputs = {
            name: symbols.declare_operand(name) for node in nodes for name in node.output[:] if name
        }
        self._depth += 1
        for node in nodes:
            name = decode_text(node.name or next(filter(None, node.output), ""))
            try:
                graph.operations.append(self._read_node(node, name, symbols))
            except ModelError as error:
                raise ModelError(f"{escape_unprintable(decode_text(node.op_type))} {name!r}: {error}") from error
        self._depth -= 1
        graph.outputs = [symbols.resolve_name(name) for name in outputs]
        defined_operands = graph.get_defined_operands()
        for operand in graph.outputs:
            if operand in defined_operands and operand.lifetime is Lifetime.TEMPORARY_VARIABLE:
                operand.lifetime = Lifetime.SUBGRAPH_OUTPUT
        if not symbols.is_sorted:
            graph.operations = _sort_topologically(graph.operations)

    def _read_node(self, node: NodeProto, name: str, symbols: _SymbolTable) -> Operation:
        domain, kind = key = _get_operator_key(node.domain, node.op_type, node.overload)
        if domain == ONNX and ONNX not in symbols.opsets:
            raise ModelError("opset_import has no entry for the default domain")
        function = self._functions.get(key)
        # Slicing a repeated field is several times faster than iterating over it.
        input_names, output_names, attributes = node.input[:], node.output[:], node.attribute[:]
        if function is None and (schema := find_schema(domain, kind, symbols.opsets.get(domain, 0))):
            schema.validate_node(input_names, len(output_names), attributes)
        operation = Operation(kind, list(map(symbols.resolve_name, input_names)), [], {}, (), name, domain)
        for attribute in (*function.attribute_proto, *attributes) if function else attributes:
            operation.attributes[decode_text(attribute.name)] = self._read_attribute(attribute, operation, symbols)
        if function is not None:
            operation.subgraphs = (*operation.subgraphs, self.read_function(function))
        operation.outputs = list(map(symbols.define_output, output_names))
        for output in operation.outputs:
            output.producer = operation
        return operation

    def _read_attribute(self, attribute: AttributeProto, operation: Operation, symbols: _SymbolTable) -> Any:
        if attribute.ref_attr_name:
            return AttributeReference(attribute.ref_attr_name)
        if (attribute_type := attribute.type) == _INTS and operation.domain != ML:  # The most common types.
            return tuple(attribute.ints[:])
        if attribute_type == _INT:
            return attribute.i
        if attribute_type == _TENSOR:
            return self._storage.read_array(attribute.t)
        match attribute_type:
            case AttributeProto.TENSORS:
                return tuple(map(self._storage.read_array, attribute.tensors))
            case AttributeProto.SPARSE_TENSOR:
                return self._storage.read_dense_array(attribute.sparse_tensor)
            case AttributeProto.TYPE_PROTO:
                return to_tensor_spec("", attribute.tp)
            case AttributeProto.GRAPH:
                graph = self.read_graph(attribute.g, _SymbolTable(symbols.opsets, symbols))
                operation.subgraphs = (*operation.subgraphs, graph)
                return GraphAttribute(len(operation.subgraphs) - 1)
            case AttributeProto.GRAPHS | AttributeProto.SPARSE_TENSORS | AttributeProto.TYPE_PROTOS:
                raise ModelError(f"attribute {attribute.name!r} is a list of graphs, sparse tensors or types")
            case AttributeProto.STRINGS:
                encoded = list(attribute.strings)  # A tree ensemble repeats a few modes, once for each node.
                return tuple(map({string: decode_text(string) for string in set(encoded)}.get, encoded))
            case AttributeProto.FLOATS if operation.domain == ML:  # These lists hold a classical model's weights.
                return np.array(attribute.floats, np.float32)
            case AttributeProto.INTS:
                return np.array(attribute.ints, np.int64)
        return to_python_value(getattr(attribute, _VALUE_FIELDS[attribute.type])) if attribute.type else None


def _sort_topologically(operations: list[Operation]) -> list[Operation]:
    """Sort `operations` topologically. ONNX requires that order, but some exporters violate it."""
    import graphlib  # Few files need it.

    operation_set = set(operations)

    def list_dependencies(operation: Operation) -> list[Operation]:
        subgraphs = [graph for child in operation.subgraphs for graph in child.walk_subgraphs()]
        captures = [x for graph in subgraphs for inner_operation in graph.operations for x in inner_operation.inputs]
        captures += [x for graph in subgraphs for x in graph.outputs]
        return [x.producer for x in operation.inputs + captures if x.producer in operation_set]

    try:
        return list(
            graphlib.TopologicalSorter(
                {operation: list_dependencies(operation) for operation in operations}
            ).static_order()
        )
    except graphlib.CycleError as error:
        raise ModelError(f"node {error.args[1][0].name!r} depends on its own output") from None
