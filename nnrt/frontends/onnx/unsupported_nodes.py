"""Wraps each ONNX node that has no lowering in an `extension` operation, which a device may execute."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import onnx
from msgspec import Struct
from onnx import helper, numpy_helper

import nnrt.extensions  # noqa: F401  Defines the `extension` operation.
from nnrt.errors import UnsupportedError, escape_unprintable
from nnrt.frontends.onnx.type_probe import has_numeric_kernel, probe_output_types
from nnrt.graph import Dim
from nnrt.ir.builder import emit_multiple
from nnrt.ir.tensor import Tensor

_MAX_INSPECTED_VALUES = 1024  # Shape rules read only small constants, such as axes and sizes.


class UnsupportedNode(Struct, frozen=True, eq=False):
    """The `onnx` attribute of the `extension` operation."""

    model: onnx.ModelProto
    """A single-node model whose inputs and outputs are those of the operation."""

    def has_onnxruntime_kernel(self) -> bool:
        (node,), opsets = self.model.graph.node, {opset.domain: opset.version for opset in self.model.opset_import}
        return has_numeric_kernel(node.domain, node.op_type, opsets.get(node.domain, 0))


def emit_unsupported_node(
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    inputs: Sequence[Tensor | None],
    declared_types: Sequence[onnx.TypeProto | None] = (),
) -> list[Tensor | None]:
    """Return the outputs of `node`, with None for omitted ones. `declared_types` are their types in the file."""
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    present_inputs = [x for x in inputs if x is not None]
    sizes = {
        f"size{i}": size for i, size in enumerate(n for x in present_inputs for n in x.shape if not isinstance(n, int))
    }
    model = _build_single_node_model(node, opsets, inputs, {size: size_name for size_name, size in sizes.items()})
    declared_output_types = [
        declared_type for declared_type, output in zip(declared_types, node.output, strict=False) if output
    ]
    for output_types in _infer_output_types(model, present_inputs, declared_output_types):
        if len(output_types) == len(model.graph.output) and all(
            output_type.tensor_type.HasField("shape") for output_type in output_types
        ):
            break
    else:
        raise UnsupportedError(f"{escape_unprintable(name)} is not supported, and its output types cannot be inferred")
    types = []
    for output, output_type in zip(model.graph.output, output_types, strict=True):
        output.type.tensor_type.elem_type = output_type.tensor_type.elem_type
        shape = (
            n.dim_value if n.HasField("dim_value") else sizes.get(n.dim_param)
            for n in output_type.tensor_type.shape.dim
        )
        types.append((helper.tensor_dtype_to_np_dtype(output_type.tensor_type.elem_type), tuple(shape)))
    results = iter(
        emit_multiple("extension", *present_inputs, name=name, types=tuple(types), onnx=UnsupportedNode(model))
    )
    return [next(results) if output else None for output in node.output]


def _build_single_node_model(
    node: onnx.NodeProto, opsets: Mapping[str, int], inputs: Sequence[Tensor | None], size_names: Mapping[Dim, str]
) -> onnx.ModelProto:
    """Return a model that contains only `node`, with untyped outputs."""
    input_names = ["" if x is None else f"nnrt_input{index}" for index, x in enumerate(inputs)]
    output_names = [output and f"nnrt_output{index}" for index, output in enumerate(node.output)]
    copy = helper.make_node(node.op_type, input_names, output_names, domain=node.domain)
    copy.attribute.extend(node.attribute)
    input_infos = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [n if isinstance(n, int) else size_names[n] for n in x.shape],
        )
        for name, x in zip(input_names, inputs, strict=True)
        if x is not None
    ]
    graph = helper.make_graph(
        [copy], "node", input_infos, [onnx.ValueInfoProto(name=name) for name in output_names if name]
    )
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(
        graph, opset_imports=imports, ir_version=max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
    )


def _infer_output_types(
    model: onnx.ModelProto, inputs: Sequence[Tensor], declared_output_types: Sequence[onnx.TypeProto | None]
) -> Iterator[list[onnx.TypeProto]]:
    """Yield candidate lists of output types, the most reliable first."""
    inference_model = onnx.ModelProto()
    inference_model.CopyFrom(model)
    del inference_model.graph.input[:]
    for value_info, x in zip(model.graph.input, inputs, strict=True):
        if x.value is not None and x.value.size <= _MAX_INSPECTED_VALUES:
            inference_model.graph.initializer.append(numpy_helper.from_array(x.value, value_info.name))
        else:
            inference_model.graph.input.append(value_info)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        yield [output.type for output in onnx.shape_inference.infer_shapes(inference_model).graph.output]
    # Only ONNX Runtime has the schemas of its own operators.
    with contextlib.suppress(UnsupportedError):
        yield probe_output_types(inference_model)
    # Exporters' sizes are often wrong, so only the rank is used.
    yield [
        helper.make_tensor_type_proto(
            declared_type.tensor_type.elem_type, [None] * len(declared_type.tensor_type.shape.dim)
        )
        for declared_type in declared_output_types
        if declared_type and declared_type.tensor_type.elem_type and declared_type.tensor_type.HasField("shape")
    ]
