"""Single-node `ai.onnx.ml` models, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

import nnrt
from tests.frontends.onnx.comparison import create_onnxruntime_oracle
from tests.support import assert_outputs_close


def build_model(kind, inputs, opset=3, **attributes):
    """`inputs` are arrays, whose first size becomes symbolic, or TypeProtos."""
    types = [
        helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [None, *x.shape[1:]])
        if isinstance(x, np.ndarray)
        else x
        for x in inputs
    ]
    input_infos = [helper.make_value_info(f"x{index}", declared) for index, declared in enumerate(types)]
    outputs = ["label", "scores"] if kind.endswith("Classifier") else ["y"]
    node = helper.make_node(kind, [x.name for x in input_infos], outputs, "node", domain="ai.onnx.ml", **attributes)
    graph = helper.make_graph([node], "graph", input_infos, list(map(helper.make_empty_tensor_value_info, outputs)))
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", opset)]
    return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=imports, ir_version=10))


def run_model(proto, inputs):
    return nnrt.Runtime(proto.SerializeToString(), threads=1).execute(inputs)


def check_operator(kind, *inputs, tolerance=2e-5, **options):
    proto = build_model(kind, inputs, **options)
    assert_outputs_close(run_model(proto, inputs), create_onnxruntime_oracle(proto)(inputs), tolerance)
