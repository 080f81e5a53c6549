"""Convolutional networks. Blocks pass on (batch, height, width, channels)."""

import numpy as np

from nnrt import ops
from nnrt.ops.resizing import resize
from tests.differential.generator import GraphFamily

_CHANNEL_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 40)


def create_image(graph, channels=None, sizes=(4, 14)):
    batch = graph.draw_size(1, 3) if graph.draw_boolean(0.3) else 1
    shape = batch, graph.draw_size(*sizes), graph.draw_size(*sizes), channels or graph.choose(*_CHANNEL_COUNTS)
    return graph.create_strided_input(*shape) if graph.draw_boolean() else graph.create_input(*shape)


FAMILY = GraphFamily("convolutional", create_image, view_axes=(1, 2, 3, 3))


def draw_geometry(graph, x, max_window=5):
    """Return a window and the strides, dilations and pads with which it fits `x`."""
    window, strides, dilations, pads = [], [], [], []
    for size in x.shape[1:-1]:
        taps, dilation = min(graph.choose(1, 2, 3, 3, 3, 5), max_window), graph.choose(1, 1, 1, 2)
        dilated_span = (taps - 1) * dilation
        before = graph.draw_integer(0, min(taps - 1, 2))
        after = max(graph.draw_integer(0, min(taps - 1, 2)), dilated_span + 1 - graph.get_range(size)[0] - before)
        window.append(taps)
        strides.append(graph.choose(1, 1, 2, 3))
        dilations.append(dilation)
        pads.append((before, after))
    return window, {"strides": strides, "dilations": dilations, "pads": "same" if graph.draw_boolean(0.3) else pads}


def apply_conv(graph, x, filters=None, window=None, groups=1, **geometry):
    """Return a convolution of `x`, usually with a bias. By default it keeps the spatial sizes."""
    filters, window = filters or graph.choose(*_CHANNEL_COUNTS), window or (graph.choose(1, 3),) * (x.ndim - 2)
    weights = graph.draw_weights(*window, x.shape[-1] // groups, filters)
    bias = graph.draw_normal(filters, scale=0.3) if graph.draw_boolean(0.7) else None
    return ops.conv(x, weights, bias, groups=groups, **{"pads": "same"} | geometry)


def limit_size(graph, x):
    """Return `x`, strided if it is too large to upsample."""
    return x[:, ::3, ::3] if graph.get_range(x.shape[1] * x.shape[2])[1] > 200 else x


@FAMILY.register("dense", "grouped", "depthwise", "multiplier", "variable", "float64", "float16")
def add_convolution(graph, x, variant):
    window, geometry = draw_geometry(graph, x)
    if variant == "grouped":
        groups = graph.choose(2, 4)
        x = apply_conv(graph, x, groups * graph.choose(2, 3, 8))
        return graph.apply_activation(
            apply_conv(graph, x, groups * graph.choose(1, 2, 2, 9), window, groups, **geometry)
        )
    if variant in ("depthwise", "multiplier"):
        filters = x.shape[-1] * (graph.choose(2, 3) if variant == "multiplier" and x.shape[-1] < 40 else 1)
        return graph.apply_activation(apply_conv(graph, x, filters, window, x.shape[-1], **geometry))
    if variant == "dense":
        return graph.apply_activation(apply_conv(graph, x, None, window, **geometry))
    weights = graph.create_strided_input(*window, x.shape[-1], graph.choose(1, 5, 18)) * 0.2
    dtype = "float32" if variant == "variable" else variant
    y = ops.conv(x.astype(dtype), weights.astype(dtype), **geometry)
    graph.add_outputs(y)
    # The rounding errors of float16 would widen the tolerance of later blocks.
    return None if variant == "float16" else y.astype("float32")


@FAMILY.register("winograd", "paired", "one filter", "few filters", "packed positions")
def add_convolution_method(graph, method):
    channels, filters, window, geometry = {
        "winograd": (graph.choose(32, 35), graph.choose(32, 48), (3, 3), {"dilations": graph.choose(1, 1, 2)}),
        "paired": (graph.choose(48, 50), graph.choose(48, 96), (2, 2), {"strides": 2}),
        "one filter": (graph.choose(32, 64), 1, (graph.choose(1, 3), 2), {"strides": 3}),
        "few filters": (graph.choose(8, 12), graph.choose(2, 4), (3, 3), {"dilations": 2}),
        "packed positions": (graph.choose(1, 3), graph.choose(1, 2), (graph.choose(3, 5), 5), {}),
    }[method]
    x = create_image(graph, channels, (12, 18) if method != "packed positions" else (26, 34))
    return graph.apply_activation(apply_conv(graph, x, filters, window, **geometry))


@FAMILY.register()
def add_atrous_convolution(graph):
    x = graph.create_strided_input(graph.choose(1, 2), graph.choose(8, 9), graph.choose(8, 9), 200)
    return graph.apply_activation(apply_conv(graph, x, graph.choose(16, 24), (3, 3), dilations=graph.choose(6, 7)))


@FAMILY.register("flat", "nested")
def add_dense_block(graph, x, variant):
    parts = [x]
    for _ in range(graph.choose(3, 4)):
        parts.append(apply_conv(graph, ops.relu(x + graph.draw_normal(x.shape[-1])), graph.choose(3, 8)))
        x = ops.concat(parts if variant == "flat" else [x, parts[-1]], 3)
    return ops.tanh(x)


@FAMILY.register()
def add_pixel_shuffle(graph, x):
    x, channels = limit_size(graph, x), graph.choose(3, 8)
    batch, height, width, _ = x.shape
    split = apply_conv(graph, x, 4 * channels, (3, 3)).reshape(batch, height, width, channels, 2, 2)
    return split.transpose(0, 1, 4, 2, 5, 3).reshape(batch, 2 * height, 2 * width, channels)


@FAMILY.register()
def add_segmentation_output(graph):
    scores = apply_conv(graph, graph.create_input(graph.choose(1, 2), 4, 5, 8), graph.choose(2, 21))
    sizes = {1: graph.choose(16, 19), 2: graph.choose(20, 33)}
    graph.add_outputs(ops.moveaxis(resize(scores, sizes, "linear"), 3, 1))


@FAMILY.register("leaky", "strided", "any")
def add_signal_convolution(graph, variant):
    channels = graph.choose(32, 48) if variant != "any" else graph.choose(*_CHANNEL_COUNTS)
    x = graph.create_strided_input(graph.choose(1, 1, 2), graph.draw_size(100, 160), channels)
    if variant == "leaky":
        y = (
            apply_conv(
                graph, ops.leaky_relu(x, 0.1), channels, (graph.choose(3, 7, 11),), dilations=graph.choose(1, 1, 3)
            )
            + x
        )
    elif variant == "strided":
        y = apply_conv(graph, x, 48, (graph.choose(14, 16),), strides=2)
    else:
        window, geometry = draw_geometry(graph, x)
        y = apply_conv(graph, x, None, window, **geometry)
    graph.add_outputs(graph.apply_activation(y))


@FAMILY.register()
def add_symmetric_filter_bank(graph):
    filters, first = graph.draw_weights(64, 1, 40), graph.choose(0, 1)
    filters[first:] += np.repeat(np.float32([1, -1]), [21, 19]) * filters[first:][::-1]
    x = graph.create_strided_input(graph.choose(1, 2), graph.draw_size(100, 160), 1)
    graph.add_outputs(ops.conv(x, filters, strides=graph.choose(16, 25), pads=[graph.choose((0, 0), (8, 3))]))


@FAMILY.register("convolution", "pool")
def add_volume(graph, variant):
    x = graph.create_strided_input(
        graph.choose(1, 2), graph.draw_size(3, 5), graph.draw_size(3, 6), 5, graph.choose(1, 3, 8)
    )
    window, geometry = draw_geometry(graph, x, max_window=3)
    if variant == "pool":
        graph.add_outputs(graph.choose(ops.max_pool, ops.average_pool)(x, window, **geometry))
    else:
        graph.add_outputs(ops.relu(apply_conv(graph, x, graph.choose(2, 9), window, **geometry)))


@FAMILY.register("constant", "variable")
def add_transposed_convolution(graph, x, variant):
    x, window = limit_size(graph, x), (graph.choose(2, 3, 4), graph.choose(2, 3))
    groups = graph.choose(1, 1, x.shape[-1])
    shape = *window, x.shape[-1] // groups, groups * (graph.choose(1, 3, 8) if groups == 1 else 1)
    weights = graph.draw_weights(*shape) if variant == "constant" else graph.create_input(*shape) * 0.2
    pads = [(graph.choose(0, 1), graph.choose(0, -1)) for _ in window]
    geometry = {
        "strides": (graph.choose(1, 2, 2), graph.choose(1, 2, 3)),
        "dilations": graph.choose(1, 1, 2),
        "pads": pads,
    }
    return graph.apply_activation(
        ops.conv_transpose(x, weights, graph.draw_normal(shape[-1]), groups=groups, **geometry)
    )


@FAMILY.register("max", "average", "large", "float64")
def add_pool(graph, x, variant):
    window, geometry = ((5, 6), {"pads": "same"}) if variant == "large" else draw_geometry(graph, x)
    pool = ops.max_pool if variant == "max" or (variant != "average" and graph.draw_boolean()) else ops.average_pool
    # A dilated window can cover nothing but padding, whose maximum is infinite.
    y = pool(x.astype("float64") if variant == "float64" else x, window, **geometry)
    return ops.maximum(y.astype("float32"), -9)


@FAMILY.register("pool", "mean of sum", "whole window")
def add_squeeze_excitation(graph, x, variant):
    if variant != "mean of sum":
        x = graph.create_strided_input(graph.choose(1, 2), graph.choose(3, 4), graph.choose(2, 7), graph.choose(5, 16))
    if variant == "pool":
        summary = graph.choose(ops.average_pool, ops.max_pool)(x, x.shape[1:3])
    elif variant == "whole window":
        summary = apply_conv(graph, x, None, x.shape[1:3], pads="valid")
    else:
        summary = ops.mean(apply_conv(graph, x, x.shape[-1]) + x, (1, 2), keepdims=True)
    return x * ops.sigmoid(apply_conv(graph, ops.relu(apply_conv(graph, summary, 4, (3, 3))), x.shape[-1], (1, 1)))


@FAMILY.register()
def add_gated_projection(graph):
    x = graph.create_strided_input(1, graph.choose(8, 11), 9, graph.choose(5, 24))
    logits = apply_conv(graph, ops.mean(x, (1, 2), keepdims=True), x.shape[-1], (1, 1))
    gate = ops.sigmoid(logits) if graph.draw_boolean() else ops.clip(logits + 3, 0, 6) / 6
    return graph.apply_activation(apply_conv(graph, x * gate, graph.choose(28, 32), (1, 1)))


@FAMILY.register()
def add_mean_of_two_layers(graph, x):
    first, second = (ops.relu(apply_conv(graph, x, 20, (3, 3))) for _ in range(2))
    return first * ops.mean(first + second, (1, 2), keepdims=True)


@FAMILY.register()
def add_wide_groups(graph):
    x = create_image(graph, 64, (12, 18))
    return graph.apply_activation(apply_conv(graph, x, graph.choose(64, 70), (3, 3), 2))


@FAMILY.register("zeros", "max", "average", "reflect")
def add_padding(graph, x, variant):
    pads = [(0, 0), (1, graph.choose(1, 2)), (graph.choose(1, 2), 1), (0, 0)]
    if variant == "max":
        return ops.max_pool(ops.pad(x, pads, value=-np.inf), (3, 3), strides=graph.choose(1, 2))
    if variant == "average":
        return ops.average_pool(ops.pad(x, pads), (3, 3), strides=graph.choose(1, 2))
    mode = (
        "constant"
        if variant == "zeros"
        else "reflect"
        if min(graph.get_range(n)[0] for n in x.shape[1:3]) > 2
        else "edge"
    )
    return apply_conv(graph, ops.pad(x, pads, mode), None, (3, 3), pads="valid", strides=graph.choose(1, 2))


@FAMILY.register("any", "convolution", "mean", "skip connection", "float64", "weighted sum")
def add_resize(graph, x, variant):
    x = (
        limit_size(graph, x)
        if variant in ("any", "float64")
        else graph.create_strided_input(1, 4, graph.choose(3, 6), 16)
    )
    sizes = {1: 2 * x.shape[1], 2: x.shape[2] * graph.choose(2, 4)}
    if variant in ("any", "float64"):
        x = x.astype("float64") if variant == "float64" else x
        return ops.resize(x, sizes, graph.choose("linear", "cubic", *["nearest"] * (variant == "any"))).astype(
            "float32"
        )
    if variant == "weighted sum":
        indices = graph.draw_integers(0, 3, (6, 3))
        return ops.sum(ops.take(x, indices, 1) * graph.draw_normal(6, 3, 1, 1), 2)
    large = ops.resize(x, sizes, "linear", coordinates=graph.choose("half_pixel", "align_corners", "asymmetric"))
    if variant == "mean":
        return x * ops.mean(large, (1, 2), keepdims=True)
    if variant == "skip connection":
        large = ops.concat(
            [large, graph.create_strided_input(*large.shape[:3], graph.choose(3, 16))][:: graph.choose(1, -1)], -1
        )
    return graph.apply_activation(apply_conv(graph, large, graph.choose(8, 12), (1, 1)))


@FAMILY.register("relu", "gate", "maxout", "shuffle")
def add_split(graph, x, variant):
    half = graph.choose(3, 8, 16)
    left, right = ops.split(apply_conv(graph, x, 2 * half), 2, -1)[:: graph.choose(1, -1)]
    if variant == "shuffle":
        interleaved = ops.stack([left, ops.relu(apply_conv(graph, right, half))], -1)
        return apply_conv(graph, interleaved.reshape(*x.shape[:3], 2 * half))
    y = {"relu": lambda: ops.relu(left), "gate": lambda: ops.tanh(left) * ops.sigmoid(right)}.get(variant)
    return apply_conv(graph, y() if y else ops.maximum(left, right))


@FAMILY.register()
def add_concatenated_input(graph):
    x = create_image(graph, 16, (8, 14))
    parts = [x, graph.create_strided_input(*x.shape), apply_conv(graph, x, graph.choose(5, 16))]
    return graph.apply_activation(apply_conv(graph, ops.concat(parts, -1), graph.choose(24, 35)))


@FAMILY.register()
def add_inception(graph, x):
    branches = [
        graph.apply_activation(apply_conv(graph, x, graph.choose(4, 16), (1, 1))),
        apply_conv(graph, ops.relu(apply_conv(graph, x, 8)), graph.choose(5, 16), (3, 3)),
        ops.max_pool(x, (3, 3), pads="same"),
    ]
    return apply_conv(graph, graph.apply_activation(ops.concat(graph.random.sample(branches, graph.choose(2, 3)), -1)))


@FAMILY.register("basic", "inverted", "padded", "view")
def add_residual(graph, x, variant):
    channels = x.shape[-1]
    if variant == "padded":
        shortcut = ops.pad(x, [(0, 0)] * 3 + [(0, 17)])
        return ops.relu(apply_conv(graph, x, channels + 17, (1, 2)) + shortcut)
    y = graph.apply_activation(apply_conv(graph, x, width := graph.choose(8, 20)))
    if variant == "inverted":
        y = graph.apply_activation(apply_conv(graph, y, width, (graph.choose(3, 5),) * 2, width))
    return graph.apply_activation(
        apply_conv(graph, y, channels) + (ops.flip(x, graph.choose(1, 2, 3)) if variant == "view" else x)
    )


@FAMILY.register("before", "after", "depthwise", "instance", "reshaped")
def add_normalization(graph, x, variant):
    channels = x.shape[-1]
    scale, shift = graph.draw_normal(channels, scale=0.2) + 1, graph.draw_normal(channels, scale=0.2)
    if variant == "before":
        return apply_conv(graph, (x + shift) * scale, None, (3, 3)) + apply_conv(graph, x * scale + shift, 1)
    if variant == "depthwise":
        return apply_conv(graph, ops.relu(x), channels, (1, 1), channels)
    if variant == "instance":
        return ops.layer_norm(x, axis=(1, 2), epsilon=0.01) * scale + shift
    y = apply_conv(graph, x, channels, (3, 3))
    if variant == "reshaped":
        graph.add_outputs(ops.relu(y.reshape(y.shape[0], y.shape[1] * y.shape[2], channels) + shift))
    return ops.leaky_relu(y * scale + shift, shift) if variant == "after" else None


@FAMILY.register("elementwise", "concat", "slice", "groups", "depth to space")
def add_channels_first(graph, x, variant):
    """The pattern that the ONNX front end emits: transposes around each convolution."""
    y, z = (ops.moveaxis(apply_conv(graph, x, 8), -1, 1) for _ in range(2))
    batch, _, height, width = y.shape
    if variant == "elementwise":
        y = graph.apply_activation(y * graph.draw_normal(8, 1, 1) + z)
    elif variant == "concat":
        y = ops.concat([y, ops.relu(z)], graph.choose(1, 1, 3))
    elif variant == "slice":
        y = ops.softmax(ops.pad(y[:, 1 :: graph.choose(1, 2)], [(0, 0), (1, 0), (0, 1), (0, 0)]), 1)
    elif variant == "groups":
        y = ops.swapaxes(y.reshape(batch, 2, 4, height, width), 1, 2).reshape(y.shape)
    else:
        y = ops.moveaxis(ops.depth_to_space(limit_size(graph, ops.moveaxis(y, 1, -1)), 2, channels_first=True), -1, 1)
    return apply_conv(graph, ops.moveaxis(y, 1, -1))


@FAMILY.register()
def add_batched_network(graph):
    x = graph.create_input(graph.choose(6, 9, 35), 6, 5, 3)
    y = ops.relu(apply_conv(graph, graph.apply_activation(apply_conv(graph, x, 16)), 12))
    graph.add_outputs(ops.mean(apply_conv(graph, y, 6), (1, 2)))


@FAMILY.register("between layers", "after pool", "transposed")
def add_expression(graph, x, variant):
    if variant == "after pool":
        return graph.apply_expression(ops.max_pool(graph.apply_expression(x), (2, 2), pads="same"))
    y = graph.apply_view(apply_conv(graph, x), FAMILY.view_axes) if graph.draw_boolean(0.3) else apply_conv(graph, x)
    if variant == "transposed":
        y = ops.conv_transpose(
            limit_size(graph, y), graph.draw_weights(2, 3, y.shape[-1], graph.choose(2, 9)), strides=2
        )
    return apply_conv(graph, graph.apply_expression(y)) if graph.draw_boolean() else graph.apply_expression(y)


@FAMILY.register()
def add_layer_graph(graph, x):
    """Layers that each read any earlier results of the same sizes."""
    channels = graph.choose(3, 8, 12)
    results = [apply_conv(graph, x, channels)]
    for _ in range(graph.draw_integer(3, 7)):
        a, b = graph.choose(*results[-2:]), graph.choose(*results)
        y = graph.choose(
            lambda a, b: (
                apply_conv(
                    graph, a, channels, (graph.choose(1, 2, 3), graph.choose(1, 3)), dilations=graph.choose(1, 1, 2)
                )
                + b
            ),
            lambda a, b: apply_conv(graph, a, channels, (graph.choose(1, 3, 5), 3), channels),
            lambda a, b: apply_conv(graph, ops.concat([a, b], -1), channels),
            lambda a, b: graph.choose(ops.max_pool, ops.average_pool)(a, (graph.choose(2, 3), 2), pads="same_lower"),
            lambda a, b: ops.tanh(a) * ops.flip(b, graph.choose(1, 2, 3)),
            lambda a, b: ops.sigmoid(a) * b,
            lambda a, b: ops.maximum(a, b) * 0.8,
        )(a, b)
        results.append(graph.apply_activation(y))
    window, geometry = draw_geometry(graph, x)
    return apply_conv(graph, results[-1] + graph.choose(*results), None, window, **geometry)
