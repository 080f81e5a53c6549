"""Converts nodes and types back to protobuf messages, for the onnx package and for other runtimes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TypeProto, helper, numpy_helper

from nnrt.errors import UnsupportedError
from nnrt.frontends.onnx.node import Node
from nnrt.frontends.onnx.schemas import ONNX, Schema
from nnrt.graph import Operand, Subgraph, TensorSpec


def make_node_proto(node: Node, schema: Schema | None, inputs: Sequence[object]) -> NodeProto:
    proto = helper.make_node(
        node.operation.kind,
        ["" if value is None else f"input{index}" for index, value in enumerate(inputs)],
        [f"output{index}" if node.has_output(index) else "" for index in range(node.output_count)],
        domain=to_proto_domain(node.operation.domain),
    )
    for name, value in node.attributes.items():
        is_empty = isinstance(value, tuple) and not value
        kind: Any = (schema and schema.attribute_types.get(name)) or (AttributeProto.INTS if is_empty else None)
        proto.attribute.append(helper.make_attribute(name, _convert_attribute_value(value), attr_type=kind))
    return proto


def _convert_attribute_value(value: Any) -> Any:
    if isinstance(value, Subgraph):
        raise UnsupportedError("an unknown operator with a subgraph is not supported")
    if isinstance(value, tuple):
        return list(map(_convert_attribute_value, value))
    if isinstance(value, TensorSpec):
        return make_type_proto(value)
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value


def make_type_proto(x: Operand | TensorSpec | None) -> TypeProto:
    if x is None:
        return TypeProto()
    shape = None if x.shape is None else [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def to_proto_domain(domain: str) -> str:
    return "" if domain == ONNX else domain
