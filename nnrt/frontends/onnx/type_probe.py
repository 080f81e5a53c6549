"""Queries ONNX Runtime about an operator that nnrt lacks: whether it has a kernel, and its output types."""

import re

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper

from nnrt.errors import UnsupportedError
from nnrt.frontends.onnx.schemas import normalize_domain
from nnrt.io.onnxruntime_library import create_session_options, import_onnxruntime

_NUMERIC_TENSOR = re.compile(r"tensor\((bool|double|float|float16|u?int(8|16|32|64))\)")


def has_numeric_kernel(domain: str, kind: str, opset: int) -> bool:
    """Whether an installed ONNX Runtime runs the operator on numeric tensors, which are all that a device receives."""
    try:
        kernels = import_onnxruntime().capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    except UnsupportedError:
        return False
    return any(
        (normalize_domain(kernel.domain), kernel.op_name) == (normalize_domain(domain), kind)
        and kernel.version_range[0] <= opset <= kernel.version_range[1]
        and all(any(map(_NUMERIC_TENSOR.fullmatch, types)) for types in kernel.type_constraints.values())
        for kernel in kernels
    )


def probe_output_types(model: onnx.ModelProto) -> list[onnx.TypeProto]:
    """Return the output types of `model`, from ONNX Runtime's shape inference or else from a run on zeros."""
    # ONNX Runtime reports an unknown rank as a scalar. The shape of a Shape node's output distinguishes them.
    probe, output_count = ModelProto.FromString(model.SerializeToString()), len(model.graph.output)
    for output in model.graph.output:
        probe.graph.node.append(helper.make_node("Shape", [output.name], [f"{output.name}_shape"]))
        probe.graph.output.add(name=f"{output.name}_shape")
    try:
        session = import_onnxruntime().InferenceSession(
            probe.SerializeToString(), create_session_options(1), ["CPUExecutionProvider"]
        )
        output_infos, shapes_of_shapes = session.get_outputs()[:output_count], session.get_outputs()[output_count:]
        shapes = [output.shape for output in output_infos]
        if any(
            shape.shape != [len(output.shape)] for output, shape in zip(output_infos, shapes_of_shapes, strict=True)
        ):
            zeros = {value_info.name: _make_zeros(value_info.type.tensor_type) for value_info in model.graph.input}
            shapes = [[None] * result.ndim for result in session.run(None, zeros)[:output_count]]
        element_types = [
            TensorProto.DataType.Value(output.type.removeprefix("tensor(")[:-1].upper()) for output in output_infos
        ]
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime cannot run the node: {error}") from error
    return list(map(helper.make_tensor_type_proto, element_types, shapes, strict=True))


def _make_zeros(tensor_type: onnx.TypeProto.Tensor) -> np.ndarray:
    shape = [size.dim_value if size.HasField("dim_value") else 1 for size in tensor_type.shape.dim]
    return np.zeros(shape, helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
