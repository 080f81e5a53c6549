"""Random ONNX image networks at real sizes, planned with the default thresholds and compared with ONNX Runtime."""

import math
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import nnrt
from tests.frontends.onnx.comparison import create_onnxruntime_oracle
from tests.support import assert_outputs_close


class NetworkBuilder:
    """An ONNX graph under construction. A tensor is its name; `channels` and `size` describe the latest result."""

    def __init__(self, seed):
        self.random, self.numpy = random.Random(f"network {seed}"), np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self.channels, self.size = self.choose(3, 3, 8, 16), self.choose(56, 64, 75, 96, 112)

    def choose(self, *options):
        return self.random.choice(options)

    def add_node(self, kind, *inputs, output_count=1, **attributes):
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        outputs = [f"{kind}{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs if output_count > 1 else outputs[0]

    def add_constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def draw_normal(self, *shape, scale=0.3):
        return self.numpy.standard_normal(shape, np.float32) * np.float32(scale)

    def add_conv(self, x, channels, filters, window=None, groups=1, stride=1):
        window = window or self.choose(1, 3)
        shape = filters, channels // groups, window, window
        weights = self.draw_normal(*shape, scale=math.prod(shape[1:]) ** -0.5)
        options = {"pads": [window // 2] * 4, "group": groups, "strides": [stride] * 2}
        return self.add_node("Conv", x, weights, self.draw_normal(filters), **options)

    def add_activation(self, x):
        kind = self.choose("Relu", "Relu", "LeakyRelu", "HardSwish", "Tanh", "Identity", "Swish")
        return self.add_node("Mul", x, self.add_node("Sigmoid", x)) if kind == "Swish" else self.add_node(kind, x)


def add_convolution(network, x):
    channels, network.channels, stride = (
        network.channels,
        network.choose(8, 16, 24, 32, 48),
        1 + (network.size > 70) * network.choose(0, 1),
    )
    network.size = -(-network.size // stride)
    return network.add_activation(network.add_conv(x, channels, network.channels, stride=stride))


def add_inverted_residual(network, x):
    width = network.choose(24, 32, 64)
    y = network.add_activation(network.add_conv(x, network.channels, width, 1))
    y = network.add_activation(network.add_conv(y, width, width, network.choose(3, 5), groups=width))
    return network.add_node("Add", network.add_conv(y, width, network.channels, 1), x)


def add_split(network, x):
    half = network.choose(8, 16, 24)
    left, right = network.add_node(
        "Split", network.add_conv(x, network.channels, 2 * half), output_count=2, axis=1, num_outputs=2
    )
    kind, network.channels = network.choose("Relu", "Max", "Mul"), half
    if kind == "Relu":
        return network.add_conv(network.add_node(kind, network.choose(left, right)), half, half)
    return network.add_conv(network.add_node(kind, left, network.add_node("Sigmoid", right)), half, half)


def add_inception(network, x):
    pooled = network.add_node(network.choose("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], pads=[1] * 4)
    branches = [network.add_activation(network.add_conv(source, network.channels, 16)) for source in (x, x, pooled)]
    network.channels = 48
    return network.add_activation(network.add_node("Concat", *branches, axis=1))


def add_normalization(network, x):
    scale, bias, mean, variance = (network.draw_normal(network.channels) for _ in range(4))
    return network.add_activation(
        network.add_node("BatchNormalization", x, scale + 1, bias, mean, np.abs(variance) + 1)
    )


def add_squeeze_excitation(network, x):
    summary = network.add_activation(network.add_conv(network.add_node("GlobalAveragePool", x), network.channels, 8, 1))
    return network.add_node(
        "Mul", x, network.add_node("HardSigmoid", network.add_conv(summary, 8, network.channels, 1))
    )


def add_skip_connection(network, x):
    x = network.add_node("Slice", x, [0, 0], [network.size // 2 * 2] * 2, [2, 3])
    y = network.add_conv(network.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), network.channels, 16)
    if mode := network.choose("nearest", "linear", None):
        y = network.add_node("Resize", network.add_activation(y), "", np.float32([1, 1, 2, 2]), mode=mode)
    else:
        y = network.add_node("ConvTranspose", y, network.draw_normal(16, 16, 2, 2), strides=[2, 2])
    network.size = network.size // 2 * 2
    return network.add_conv(network.add_node("Concat", x, y, axis=1), network.channels + 16, network.channels)


def add_view(network, x):
    kind = network.choose("Transpose", "Slice", "Pad")
    if kind == "Transpose":
        return network.add_node(kind, x, perm=[0, 1, 3, 2])
    if kind == "Slice":
        return network.add_node(kind, x, [-1], [-1000], [network.choose(1, 2, 3)], [-1])
    network.size += 2
    return network.add_node(kind, x, [0, 0, 1, 1, 0, 0, 1, 1], mode=network.choose("constant", "reflect"))


BLOCKS = (
    add_split,
    add_convolution,
    add_inverted_residual,
    add_inception,
    add_normalization,
    add_squeeze_excitation,
    add_skip_connection,
    add_view,
)


def compare_network(seed, log):
    """Raise an exception unless the network of this seed gives ONNX Runtime's results."""
    network = NetworkBuilder(seed)
    shape, threads = (network.choose(1, 1, 1, 3), network.channels, network.size, network.size), network.choose(1, 2)
    declared_shape = network.choose(shape, shape, ("batch", network.channels, "height", "width"))
    results = ["x"]
    for block in [
        add_convolution,
        BLOCKS[seed % len(BLOCKS)],
        *network.random.choices(BLOCKS, k=network.choose(0, 1, 2)),
    ]:
        results.append(
            network.add_activation(block(network, results[-1]))
            if network.choose(0, 0, 1)
            else block(network, results[-1])
        )
    outputs = map(helper.make_empty_tensor_value_info, dict.fromkeys([results[-1], network.choose(*results[2:])]))
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, declared_shape)]
    graph = helper.make_graph(network.nodes, "network", inputs, list(outputs), network.constants)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    node_kinds = " ".join(node.op_type for node in network.nodes)
    log(f"input {shape}, declared {declared_shape}, {threads} threads: {node_kinds}")
    runtime, arrays = nnrt.Runtime(proto.SerializeToString(), threads=threads), [network.draw_normal(*shape, scale=1)]
    runtime.prepare(arrays)
    log(runtime.plan())
    assert_outputs_close(runtime.execute(arrays), create_onnxruntime_oracle(proto)(arrays), 1e-4)
