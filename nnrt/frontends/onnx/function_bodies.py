"""Expands an operator into the function body that its ONNX schema defines in terms of simpler operators."""

from collections.abc import Sequence
from typing import Any

from onnx import FunctionProto, defs

from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.onnx.node import Node
from nnrt.frontends.onnx.reader import read_function
from nnrt.frontends.onnx.schemas import ONNX, Opsets, Schema
from nnrt.frontends.onnx.to_proto import make_node_proto, make_type_proto
from nnrt.frontends.onnx.values import Value, as_tensor
from nnrt.graph import Subgraph
from nnrt.ir.operations.indexing import require_nonnegative_indices

# The input whose negative values ONNX Runtime rejects, though the body would accept them.
_NONNEGATIVE_INPUT_INDICES = {"Attention": 6, "RotaryEmbedding": 3}


def expand_function_body(node: Node, schema: Schema, inputs: Sequence[Value]) -> tuple[Subgraph, Opsets]:
    """Return the function body for `node` and its opsets. Each of its operations gets the node's name."""
    onnx_schema = _get_onnx_schema(node, schema)
    index = _NONNEGATIVE_INPUT_INDICES.get(node.operation.kind, len(inputs))
    if index < len(inputs) and inputs[index] is not None:
        require_nonnegative_indices(as_tensor(inputs[index]))
    if body_versions := onnx_schema.function_opset_versions:
        version = max(body_versions)
        data = onnx_schema.get_function_with_opset_version(version)
    else:
        version = max(onnx_schema.context_dependent_function_opset_versions)
        data = _build_context_dependent_body(node, schema, inputs, version)
    proto = FunctionProto.FromString(data)
    if not proto.node:
        raise ModelError(f"{node.operation.kind} is not defined for these inputs and attributes")
    del proto.output[node.output_count :]
    for output_index in range(len(proto.output)):
        if not node.has_output(output_index):
            proto.output[output_index] = ""
    body, opsets = read_function(proto, {ONNX: version})
    for graph in body.walk_subgraphs():
        for operation in graph.operations:
            operation.name = node.operation.name
        for operand in graph.operands:
            operand.name = ""
    return body, opsets


def _get_onnx_schema(node: Node, schema: Schema) -> Any:
    kind = node.operation.kind
    if not defs.has(kind, schema.version) or defs.get_schema(kind, schema.version).since_version != schema.version:
        raise UnsupportedError(f"{kind} of opset {schema.version} needs a newer onnx package")
    return defs.get_schema(kind, schema.version)


def _build_context_dependent_body(node: Node, schema: Schema, inputs: Sequence[Value], version: int) -> bytes:
    proto = make_node_proto(node, schema, inputs)
    types = [make_type_proto(None if value is None else as_tensor(value)).SerializeToString() for value in inputs]
    build_body = _get_onnx_schema(node, schema).get_context_dependent_function_with_opset_version
    try:
        return build_body(version, proto.SerializeToString(), types)
    except Exception as error:  # The builders are C++, and their exception types are unspecified.
        raise ModelError(f"{node.operation.kind} is not defined for these inputs and attributes: {error}") from error
