"""Small ONNX models, run on nnrt and on ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnrt
from tests.support import assert_outputs_close


class GraphInput:
    """Marks an array as a graph input. Unmarked arrays other than the first become initializers."""

    def __init__(self, array):
        self.array = np.asarray(array)


def parse_model(text, opset=21, ir_version=10):
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>\n{text}')


def create_onnxruntime_oracle(proto):
    import onnxruntime  # Where it is missing, only the tests that use it are skipped.

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return lambda arrays: session.run(None, dict(zip((x.name for x in proto.graph.input), arrays, strict=False)))


def create_reference_oracle(proto):
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(proto)
    return lambda arrays: evaluator.run(None, dict(zip(evaluator.input_names, arrays, strict=True)))


def compare_with_oracle(proto, *calls, oracle=create_onnxruntime_oracle, tolerance=2e-5):
    """Compare with `oracle` on each input list in `calls`. The first gets an exact plan, and others a general one."""
    runtime, expected = nnrt.Runtime(proto.SerializeToString(), threads=1), oracle(proto)
    for index, call in enumerate(calls):
        arrays = [np.asarray(value) for value in call]
        if index == 0:
            runtime.plan(arrays)
        assert_outputs_close(runtime.execute(arrays), expected(arrays), tolerance)
    return runtime


def build_single_node_model(kind, *arrays, opset=21, outputs=1, **attributes):
    """Return a single-node model, whose first input has symbolic sizes, and its input arrays. None omits an input."""
    domain, _, kind = kind.rpartition(".")
    inputs, constants, input_arrays = [], [], []
    for index, value in enumerate(arrays):
        if isinstance(value, GraphInput) or (index == 0 and value is not None):
            array = value.array if isinstance(value, GraphInput) else np.asarray(value)
            shape = array.shape if index else [f"size{axis}" for axis in range(array.ndim)]
            inputs.append(
                helper.make_tensor_value_info(f"x{index}", helper.np_dtype_to_tensor_dtype(array.dtype), shape)
            )
            input_arrays.append(array)
        elif value is not None:
            constants.append(numpy_helper.from_array(np.asarray(value), f"x{index}"))
    input_names = ["" if value is None else f"x{index}" for index, value in enumerate(arrays)]
    output_names = [f"y{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    node = helper.make_node(kind, input_names, output_names, "node", domain=domain, **attributes)
    results = [helper.make_empty_tensor_value_info(name) for name in output_names if name]
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "graph", inputs, results, constants)
    return helper.make_model(graph, opset_imports=imports, ir_version=10), input_arrays


def check_node(kind, *arrays, oracle=create_onnxruntime_oracle, tolerance=2e-5, **options):
    """Compare one node's results, planned for static and then for symbolic sizes."""
    proto, input_arrays = build_single_node_model(kind, *arrays, **options)
    runtime = compare_with_oracle(proto, input_arrays, oracle=oracle, tolerance=tolerance)
    dynamic_runtime = nnrt.Runtime(proto.SerializeToString(), threads=1)
    dynamic_runtime.prepare(input_arrays)
    assert_outputs_close(dynamic_runtime.execute(input_arrays), runtime.execute(input_arrays), tolerance)


def make_float32(*values):
    return np.array(values, np.float32)


def choose_random(rng, *choices):
    return choices[rng.integers(len(choices))]


def parametrize_rngs(count):
    return pytest.mark.parametrize("rng", list(map(np.random.default_rng, range(count))), ids=range(count))


def generate_ints(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()
