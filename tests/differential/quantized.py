"""Quantized networks. Blocks pass on dequantized (batch, height, width, channels).

The ratios between scales have small odd denominators, so few values come near a tie, and results must match exactly.
"""

import math

import numpy as np

from nnrt import ops
from nnrt.ir.operations.dynamic_quantization import fake_quantize, fit_quantization
from tests.differential.convolutional import draw_geometry, limit_size
from tests.differential.generator import GraphFamily

_SCALES = (3 / 125, 5 / 125, 7 / 125)
_CHANNEL_COUNTS = (1, 3, 4, 8, 12, 16, 20, 32, 40)


def draw_parameters(graph, is_rectified=False):
    """Return a scale, a zero point and a type."""
    dtype = graph.choose("int8", "uint8")
    return graph.choose(*_SCALES), np.iinfo(dtype).min + (0 if is_rectified else graph.draw_integer(100, 150)), dtype


def create_quantized_input(graph, *shape):
    scale, zero_point, dtype = draw_parameters(graph)
    quantized = graph.create_strided_input(*shape, dtype=dtype, limits=(np.iinfo(dtype).min, np.iinfo(dtype).max))
    return ops.dequantize(quantized, scale, zero_point)


def create_image(graph, channels=None, sizes=(3, 10)):
    shape = (
        graph.choose(1, 1, 2),
        graph.draw_size(*sizes),
        graph.draw_size(*sizes),
        channels or graph.choose(*_CHANNEL_COUNTS),
    )
    return create_quantized_input(graph, *shape)


FAMILY = GraphFamily("quantized", create_image, view_axes=(1, 2, 3))


def get_parameters(x):
    """Return the scale, zero point and dtype of the quantized source of `x`, through any views."""
    while x.producer.kind != "dequantize":
        x = x.producer.inputs[0]
    quantized, scale, zero_point = x.producer.inputs
    return float(scale.value), int(zero_point.value), quantized.dtype


def requantize(graph, x, parameters=None):
    scale, zero_point, dtype = parameters or draw_parameters(graph)
    quantized = ops.quantize(x, scale, zero_point, dtype=dtype)
    if graph.draw_boolean(0.05):
        graph.add_outputs(quantized)
    return ops.dequantize(quantized, scale, zero_point)


def draw_quantized_weights(graph, shape, deviation, is_symmetric=False):
    """Return quantized weights and their zero point. A few values are extreme, as in trained weights."""
    dtype, zero_point = (
        ("int8", 0) if is_symmetric else graph.choose(("int8", 0), ("int8", 0), ("uint8", 128), ("uint8", 117))
    )
    quantized = graph.draw_normal(*shape, scale=deviation).round() + zero_point
    quantized.flat[graph.draw_integers(0, quantized.size - 1, 2)] = -999, 999
    return quantized.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype), zero_point


def apply_layer(graph, x, shape, operator=ops.conv, is_rectified=None, is_pruned=False, is_symmetric=False, **geometry):
    """Return a quantized layer with weights of this shape. `operator` is `matmul` or a convolution."""
    if x.producer.kind == "broadcast":  # The layer would run in float32, whose errors can exceed the margin of a tie.
        x = requantize(graph, x, get_parameters(x))
    is_rectified = graph.draw_boolean() if is_rectified is None else is_rectified
    x_scale, parameters, depth = get_parameters(x)[0], draw_parameters(graph, is_rectified), math.prod(shape[:-1])
    denominator = min(round(graph.choose(20, 60) * math.sqrt(depth)), 900) | 1
    quantized, zero_point = draw_quantized_weights(
        graph, shape, denominator / 1.5 / math.sqrt(depth), is_symmetric or is_pruned
    )
    if is_pruned:
        quantized[..., ::2] = 0
    scales = graph.draw_integers(1, 2, graph.choose((), shape[-1:])) * parameters[0] / x_scale / denominator
    y = operator(x, ops.dequantize(quantized, scales, zero_point), **geometry)
    if graph.draw_boolean(0.8):
        y += ops.dequantize(
            graph.draw_integers(-9 * denominator, 9 * denominator, shape[-1], np.int32), scales * x_scale
        )
    if is_rectified or graph.draw_boolean(0.2):
        y = ops.relu(y) if graph.draw_boolean() else ops.clip(y, 0, 70 * parameters[0])
    return requantize(graph, y, parameters)


@FAMILY.register("dense", "pointwise", "grouped", "depthwise", "multiplier", "sliding", "padded", "transposed")
def add_convolution(graph, x, variant):
    (window, geometry), channels, filters = draw_geometry(graph, x), x.shape[-1], graph.choose(*_CHANNEL_COUNTS)
    if variant == "pointwise":
        return apply_layer(graph, x, (1, 1, channels, filters))
    if variant == "transposed":
        return apply_layer(
            graph, limit_size(graph, x), (graph.choose(2, 3), 2, channels, 5), ops.conv_transpose, strides=2
        )
    if variant == "padded":
        return apply_layer(graph, ops.pad(x, [(0, 0), (1, 1), (2, 1), (0, 0)]), (3, 3, channels, filters))
    if variant == "grouped":
        x = apply_layer(graph, x, (1, 1, channels, 12))
        return apply_layer(graph, x, (*window, 6, 2 * filters), groups=2, **geometry)
    if variant == "sliding":
        window, geometry = (graph.choose(3, 3, 5),) * 2, {"strides": graph.choose(1, 2), "pads": "same"}
    if variant == "dense":
        return apply_layer(graph, x, (*window, channels, filters), **geometry)
    return apply_layer(graph, x, (*window, 1, channels * (1 + (variant == "multiplier"))), groups=channels, **geometry)


@FAMILY.register()
def add_narrow_convolution(graph):
    x = create_quantized_input(graph, 1, graph.draw_size(2, 6), graph.choose(8, 12), channels := graph.choose(1, 3, 4))
    return apply_layer(graph, x, (3, 3, channels, graph.choose(1, 2)), pads="same")


@FAMILY.register()
def add_winograd_convolution(graph):
    x = create_image(graph, channels := graph.choose(16, 20), (11, 16))
    return apply_layer(graph, x, (3, 3, channels, graph.choose(57, 64)), pads="same")


@FAMILY.register("basic", "odd width", "pruned")
def add_inverted_residual(graph, variant):
    x = create_quantized_input(
        graph, 1, graph.draw_size(3, 8), graph.choose(7, 11, 16), channels := graph.choose(4, 8, 12)
    )
    width, stride = 35 if variant == "odd width" else graph.choose(32, 48), graph.choose(1, 2)
    y = apply_layer(graph, x, (1, 1, channels, width), is_rectified=True, is_pruned=variant == "pruned")
    if variant != "pruned" or graph.draw_boolean(0.3):
        y = apply_layer(graph, y, (3, 3, 1, width), groups=width, pads="same", strides=stride)
    y = apply_layer(graph, y, (1, 1, width, channels))
    return requantize(graph, x + y) if x.shape == y.shape else y


@FAMILY.register("row", "asymmetric row", "rows", "narrow", "pixel", "variable")
def add_product(graph, variant):
    if variant == "pixel":
        x = create_quantized_input(graph, 1, 2, 4, channels := graph.choose(8, 70))
        return apply_layer(graph, x, (2, 4, 1, channels), groups=channels)
    depth, columns = (
        (graph.choose(200, 260), 1) if variant == "narrow" else (graph.choose(7, 32, 90), graph.choose(17, 40, 70))
    )
    x = create_quantized_input(graph, 1, *((1, 1) if variant.endswith("row") else (2, graph.draw_size(1, 12))), depth)
    if variant != "variable":
        return apply_layer(graph, x, (depth, columns), ops.matmul, is_symmetric=variant in ("row", "narrow"))
    product = x @ create_quantized_input(graph, graph.choose(1, 2), depth, columns)
    graph.add_outputs(requantize(graph, product, (1, 3, "int8")) if graph.draw_boolean() else product)
    return None


@FAMILY.register("add", "multiply", "table", "column table", "same parameters", "concat", "float concat", "wide")
def add_elementwise(graph, x, variant):
    if variant in ("add", "multiply"):
        other = graph.choose(
            lambda: requantize(graph, ops.flip(x, 2)), lambda: create_quantized_input(graph, x.shape[-1])
        )()
        return requantize(graph, x * other if variant == "multiply" else graph.choose(ops.add, ops.subtract)(x, other))
    if variant == "table":
        return requantize(graph, graph.choose(ops.sigmoid, ops.hard_swish, ops.tanh, ops.silu)(x))
    if variant == "column table":
        return requantize(graph, ops.leaky_relu(create_image(graph, 18, (8, 14)), graph.draw_normal(18, scale=0.3)))
    if variant == "wide":
        graph.add_outputs(
            ops.dequantize(ops.quantize(x, 1 / 125, 7, dtype=graph.choose("int16", "int32", "int32")), 0.5, 1)
        )
        return None
    parameters = get_parameters(x)
    if variant == "same parameters":
        return requantize(graph, x.transpose(0, 2, 1, 3), parameters)
    other = requantize(graph, -x, parameters) if variant == "concat" else -x
    return requantize(graph, ops.concat([x, other], graph.choose(2, 3)))


@FAMILY.register("max", "average", "mean", "softmax")
def add_reduction(graph, x, variant):
    if variant == "max":
        return requantize(graph, ops.max_pool(x, (graph.choose(2, 3), 3), strides=graph.choose(1, 2), pads="same"))
    if variant == "softmax":
        x = create_quantized_input(graph, 1, 2, graph.draw_size(1, 3), graph.choose(17, 40, 100))
        graph.add_outputs(ops.quantize(ops.softmax(x), 1 / 256, -128, dtype="int8"))
        return None
    x = create_quantized_input(graph, graph.choose(1, 2), 5, graph.choose(3, 7), graph.choose(4, 9, 70))
    pooled = ops.mean(x, (1, 2), keepdims=True) if variant == "mean" else ops.average_pool(x, (3, 3), strides=2)
    return requantize(graph, pooled)


@FAMILY.register("per tensor", "per row", "ONNX", "ONNX depthwise", "integer sums", "static")
def add_dynamic_quantization(graph, variant):
    x = graph.create_strided_input(1, graph.draw_size(1, 3), 3, depth := graph.choose(6, 16, 33))
    quantized, zero_point = draw_quantized_weights(graph, (depth, columns := graph.choose(5, 24, 70)), 40)
    scales = (graph.draw_normal(columns, scale=0.1) + 1) / 200
    if variant == "static":
        return apply_layer(graph, requantize(graph, x), (3, 1, depth, columns), pads="same")
    if variant in ("per tensor", "per row"):
        y = fake_quantize(x, 3 * (variant == "per row")) @ ops.dequantize(quantized, scales, zero_point)
    else:
        scale, x_zero = fit_quantization(x)
        x_zero = x_zero.astype("uint8")
        centered = ops.quantize(x, scale, x_zero.astype("int32"), dtype="uint8").astype("int32") - x_zero.astype(
            "int32"
        )
        weights = quantized.astype(np.int32) - zero_point
        if variant == "ONNX depthwise":
            y = ops.conv(centered, weights.T[:3].reshape(1, 3, 1, depth), groups=depth).astype("float32") * scale / 200
        elif variant == "integer sums":
            graph.add_outputs(centered @ weights)
            return None
        else:
            y = (centered @ weights).astype("float32") * (scale * scales)
    graph.add_outputs(graph.apply_activation(y + graph.draw_normal(y.shape[-1])))
    return None


@FAMILY.register()
def add_per_channel_movement(graph):
    shape, axis = (graph.choose(2, 4), graph.choose(4, 6), graph.choose(4, 6)), graph.draw_integer(0, 2)
    parameter_shape = [size if index == axis else 1 for index, size in enumerate(shape)][graph.draw_integer(0, axis) :]
    quantized = graph.create_strided_input(*shape, dtype="int8", limits=(-128, 127))
    x = ops.dequantize(
        quantized, graph.draw_integers(1, 7, parameter_shape) / 125, graph.draw_integers(-9, 9, parameter_shape)
    )
    for _ in range(graph.draw_integer(1, 3)):
        x = graph.choose(
            lambda x: graph.apply_view(x, (0, 1, 2)),
            lambda x: x.reshape(graph.random.sample(x.shape, 3)),
            lambda x: ops.take(x, np.array([0, -1, 0]), graph.draw_integer(0, 2)),
            lambda x: ops.pad(x, [(0, 1)] * 3),
        )(x)
    graph.add_outputs(x, ops.quantize(x, 3 / 125, graph.draw_integers(-9, 9, x.shape[-1]), dtype="int8"))
