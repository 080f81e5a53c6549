"""Depth-first groups respect the strides of their inputs and the subnormal mode of their stages."""

import numpy as np
import onnx
import pytest

import nnrt
from nnrt import ops
from tests.frontends.onnx.comparison import create_onnxruntime_oracle, parse_model
from tests.support import assert_outputs_close, generate_normal, list_kernels, trace_function


def check_fused_model(graph_text, x, thread_count, **constants):
    model = parse_model(graph_text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    runtime = nnrt.Runtime(model.SerializeToString(), threads=thread_count)
    assert_outputs_close(runtime.execute([x]), create_onnxruntime_oracle(model)([x]), 1e-4)
    assert "conv_depth_first" in list_kernels(runtime)


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize(
    "nodes",
    [
        "h = Relu(a) y = Conv(h, projection)",
        "gate = Sigmoid(b) h = Mul(a, gate) y = Conv(h, projection)",
        "h = Max(a, b) y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(h)",
    ],
    ids=["relu", "gated_linear_unit", "maxout"],
)
def test_elementwise_stage_reads_channel_slice(nodes, thread_count):
    """`h` has 512 KiB, so it is fused with its consumer. Its inputs are views whose row stride is 64, not 32."""
    graph = f"""g (float[1,32,64,64] x) => (float[1,32,?,?] y) {{
        c = Conv(x, expansion) a, b = Split<axis = 1, num_outputs = 2>(c) {nodes} }}"""
    constants = {"expansion": generate_normal(64, 32, 1, 1), "projection": generate_normal(32, 32, 1, 1)}
    check_fused_model(graph, generate_normal(1, 32, 64, 64), thread_count, **constants)


def test_local_response_normalization_fuses_with_pool():
    """The layer order of AlexNet: LRN sums channel slices of its padded squares."""
    graph = """g (float[1,64,55,55] x) => (float[1,64,27,27] y) {
        c = Conv(x, w) r = Relu(c) n = LRN<size = 5>(r) y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(n) }"""
    check_fused_model(graph, 10 * generate_normal(1, 64, 55, 55), 1, w=generate_normal(64, 64, 1, 1))


def test_expression_that_preserves_subnormals_does_not_join_a_group():
    """The convolutions must still flush the subnormal input, and the sigmoid must not flush its result."""

    def build_graph(x):
        y = ops.conv(ops.conv(x, np.full((1, 1, 8, 32), 1e37, "float32")), np.ones((3, 3, 1, 32), "float32"), groups=32)
        return ops.log(ops.sigmoid(y - 90))

    x = np.full((1, 96, 96, 8), 1e-39, "float32")
    runtime = nnrt.Runtime(trace_function(build_graph, x), threads=1)
    np.testing.assert_allclose(runtime.execute([x])[0], -90, rtol=1e-6)
    assert list_kernels(runtime)[0] == "conv_depth_first"
    assert len(list_kernels(runtime)) == 2
