"""Exports an ONNX node that nnrt has no lowering for, converting it to the exported opset if necessary."""

from typing import TYPE_CHECKING, Any

import onnx.compose
import onnx.version_converter
from onnx import ModelProto, helper

from nnrt.errors import UnsupportedError, escape_unprintable
from nnrt.export.writer import OPSET, OnnxValue
from nnrt.frontends.onnx.unsupported_nodes import UnsupportedNode
from nnrt.graph import Operation

if TYPE_CHECKING:
    from nnrt.export.graphs import GraphWriter


def translate_unsupported_node(
    writer: GraphWriter, operation: Operation, *, name: str, **attributes: Any
) -> list[OnnxValue] | None:
    unsupported_node: UnsupportedNode | None = attributes.get("onnx")
    if unsupported_node is None:
        return None
    model = _upgrade_opset(unsupported_node.model, name)
    domains = {node.domain for node in model.graph.node}
    for opset in model.opset_import:
        if opset.domain in domains:
            writer.context.require_opset(opset.domain, opset.version)
    graph = onnx.compose.add_prefix_graph(model.graph, f"{writer.context.make_unique_name('foreign')}/")
    for value_info, operand in zip(graph.input, operation.inputs, strict=True):
        writer.nodes.append(helper.make_node("Identity", [writer.get_value(operand).name], [value_info.name]))
    writer.nodes += [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    writer.nodes += graph.node
    return [
        OnnxValue(value_info.name, output.dtype)
        for value_info, output in zip(graph.output, operation.outputs, strict=True)
    ]


def _upgrade_opset(model: ModelProto, name: str) -> ModelProto:
    """Return `model`, converted to OPSET if its standard operator's schema has changed since its own opset."""
    (node,) = model.graph.node
    version = next((opset.version for opset in model.opset_import if not opset.domain), OPSET)
    if node.domain or version >= OPSET or not onnx.defs.has(node.op_type):
        return model
    if onnx.defs.get_schema(node.op_type, OPSET).since_version <= version:
        return model
    try:
        return onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"{escape_unprintable(name)} cannot be converted from opset {version} to {OPSET}"
        ) from error
