"""Transformers, in the operator patterns of several exporters. Blocks pass on (batch, tokens, features)."""

import math

import numpy as np

from nnrt import ops
from nnrt.ir.builder import emit
from nnrt.ir.operations.attention import attend_to_ranges
from nnrt.ir.operations.block_quantization import dequantize_blocks
from tests.differential.generator import GraphFamily


def create_tokens(graph, features=None):
    batch, tokens = (
        graph.choose(1, 1, graph.draw_integer(2, 3)),
        1 if graph.draw_boolean(0.25) else graph.draw_size(1, 40),
    )
    return graph.create_strided_input(batch, tokens, features or graph.choose(3, 8, 16, 20, 33, 64))


FAMILY = GraphFamily("transformer", create_tokens, view_axes=(1, 2))


def split_heads(x, head_count):
    return x.reshape(*x.shape[:2], head_count, x.shape[2] // head_count).transpose(0, 2, 1, 3)


def apply_softmax(graph, x):
    if graph.draw_boolean():
        return ops.softmax(x)
    exponentials = ops.exp(x - ops.max(x, -1, keepdims=True))
    return exponentials / ops.sum(exponentials, -1, keepdims=True)


@FAMILY.register("basic", "additive mask", "causal", "soft cap", "cache", "shared keys", "rotary", "fused projection")
def add_attention(graph, x, variant):
    heads, depth = graph.choose(1, 2, 4), graph.choose(2, 8, 10, 16)
    if variant == "fused projection":
        projections = ops.split(graph.apply_dense(x, 3 * heads * depth), 3, -1)
    else:
        projections = [graph.apply_dense(x, heads * depth) for _ in range(3)]
    queries, keys, values = (split_heads(tensor, heads) for tensor in projections)
    if variant == "cache":
        past = graph.create_input(2, x.shape[0], heads, graph.draw_size(1, 20), depth)
        keys, values = ops.concat([past[0], keys], 2), ops.concat([past[1], values], 2)
        graph.add_outputs(keys, values)
    elif variant == "shared keys":
        keys, values = keys[:, :1], ops.broadcast_to(values[:, :1], values.shape)
    elif variant == "rotary":
        angles = ops.arange(x.shape[1]).astype("float32")[:, None] * graph.draw_normal(depth, scale=0.05)
        queries, keys = (
            tensor * ops.cos(angles)
            + ops.concat([-tensor[..., depth // 2 :], tensor[..., : depth // 2]], -1) * ops.sin(angles)
            for tensor in (queries, keys)
        )
    scores = queries @ keys.mT / math.sqrt(depth) if graph.draw_boolean() else (queries * depth**-0.5) @ keys.mT
    positions = ops.arange(x.shape[1])
    if variant == "additive mask":
        scores += ops.where(positions % 3 == 1, graph.choose(-np.inf, -30.0), 0.0)
    elif variant == "causal":
        scores = ops.where(positions[:, None] >= positions, scores, -np.inf)
    elif variant == "soft cap":
        scores = ops.tanh(scores / 5) * 5
    context = (apply_softmax(graph, scores) @ values).transpose(0, 2, 1, 3).reshape(*x.shape[:2], heads * depth)
    return graph.apply_dense(context, x.shape[2]) + x


@FAMILY.register("first token", "last token", "gather", "mean", "all tokens")
def add_padded_encoder(graph, variant):
    batch, length, heads, depth = graph.choose(1, 2, 3), graph.draw_size(4, 20), graph.choose(1, 2), graph.choose(4, 10)
    x = ops.layer_norm(graph.create_strided_input(batch, length, heads * depth), epsilon=0.01)
    is_kept = (graph.create_input(batch, length, dtype="int64", limits=(0, 1)) != 0) | (ops.arange(length) == 1)
    mask = ops.where(is_kept[:, None, None], np.float32(0), np.float32(graph.choose(-np.inf, -1e9, -10000)))
    for _ in range(graph.choose(1, 2)):
        queries, keys, values = (split_heads(graph.apply_dense(x, heads * depth), heads) for _ in range(3))
        context = (ops.softmax(queries @ keys.mT / depth + mask) @ values).transpose(0, 2, 1, 3).reshape(x.shape)
        x = ops.layer_norm(ops.tanh(graph.apply_dense(context, heads * depth)) + x, epsilon=0.01)
    if variant == "mean":
        return ops.sum(x * is_kept[..., None].astype("float32"), 1, keepdims=True) / 8
    if variant == "gather":
        return ops.take(x, graph.create_input(2, dtype="int64", limits=(-4, 3)), 1)
    return {"first token": lambda: x[:, :1], "last token": lambda: x[:, -1:]}.get(variant, lambda: x)()


@FAMILY.register("causal", "random")
def add_ranged_attention(graph, variant):
    batch, key_heads, depth = graph.choose(1, 2), graph.choose(1, 2), graph.choose(4, 10, 16)
    heads, query_count, key_count = (
        key_heads * graph.choose(1, 3),
        graph.draw_size(1, graph.choose(3, 30)),
        graph.draw_size(1, 40),
    )
    query = graph.create_strided_input(batch, heads, query_count, depth)
    key, value = (graph.create_strided_input(batch, key_heads, key_count, depth) for _ in range(2))
    if variant == "causal":
        ends = ops.arange(query_count) + (key_count - query_count + 1)
        key_ranges = ops.stack([ends - graph.choose(3, 99), ends], -1)
    else:
        key_ranges = graph.create_input(batch, 1, query_count, 2, dtype="int64", limits=(-2, 30))
    sinks = ops.asarray(graph.draw_normal(heads)) if graph.draw_boolean() else None
    bias = graph.create_strided_input(graph.choose(1, heads), query_count, key_count) if graph.draw_boolean() else None
    y = attend_to_ranges(query, key, value, key_ranges, sinks, bias, scale=depth**-0.5, softcap=graph.choose(0, 3.0))
    return y.reshape(batch, query_count, heads * depth)


@FAMILY.register("concat", "offsets")
def add_decoder_attention(graph, variant):
    batch, key_heads, group, depth = graph.choose(1, 2), graph.choose(1, 2), graph.choose(1, 3), graph.choose(4, 18)
    length, past_length = graph.draw_size(1, 20), graph.draw_size(3, 60)
    angles = graph.create_input(length, 1, depth)
    query, key = (
        (
            x * ops.cos(angles) + ops.concat([-x[..., depth // 2 :], x[..., : depth // 2]], -1) * ops.sin(angles)
        ).transpose(0, 2, 1, 3)
        for x in (graph.create_strided_input(batch, length, heads, depth) for heads in (key_heads * group, key_heads))
    )
    past, key_count = graph.create_strided_input(batch, key_heads, past_length, depth), past_length + length
    if variant == "concat":
        cache = ops.concat([past, key], 2)
    else:
        starts = graph.create_input(batch, dtype="int64", limits=(0, 1))
        cache = emit("update_cache", past, key, starts, axis=2, length=key_count)
    keys, values = (
        ops.broadcast_to(x[:, :, None], (batch, key_heads, group, key_count, depth)).reshape(
            batch, key_heads * group, key_count, depth
        )
        for x in (cache, ops.tanh(cache))
    )
    is_visible = ops.arange(key_count) <= graph.create_input(length, 1, dtype="int64", limits=(-1, 80))
    is_visible &= graph.create_input(batch, 1, 1, key_count, dtype="int64", limits=(0, 3)) != 0
    weights = ops.softmax(query @ keys.mT / depth + ops.where(is_visible, np.float32(0), np.float32(-np.inf)))
    # The oracle expects a NaN input to reach every result that depends on it, which the guard alone would prevent.
    context = ops.where(ops.isnan(weights), 0, weights) @ values + ops.sum(query * 0) + ops.sum(cache * 0)
    return context.transpose(0, 2, 1, 3).reshape(batch, length, key_heads * group * depth)


@FAMILY.register("operator", "PyTorch", "Flax", "Keras", "RMS", "residual", "float64")
def add_normalization(graph, x, variant):
    scale, bias = graph.draw_normal(x.shape[2], scale=0.2) + 1, graph.draw_normal(x.shape[2], scale=0.2)
    if variant in ("operator", "residual", "float64"):
        x = {"residual": lambda: x + ops.tanh(x), "float64": lambda: x.astype("float64")}.get(variant, lambda: x)()
        return ops.layer_norm(x, epsilon=0.01, center=graph.draw_boolean()).astype("float32") * scale + bias
    mean, mean_square = ops.mean(x, -1, keepdims=True), ops.mean(x * x, -1, keepdims=True)
    if variant == "RMS":
        return x * ops.rsqrt(mean_square + 0.01) * scale
    if variant == "Flax":
        return (x - mean) * (ops.rsqrt(ops.maximum(mean_square - mean * mean, 0) + 0.01) * scale) + bias
    variance = ops.mean((x - mean) ** 2, -1, keepdims=True)
    if variant == "PyTorch":
        return (x - mean) / ops.sqrt(variance + 0.01) * scale + bias
    factor = ops.rsqrt(variance + 0.01) * scale
    return x * factor + (bias - mean * factor)


_FEED_FORWARD_ACTIVATIONS = {
    "erf": lambda graph, x: x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5,
    "tanh": lambda graph, x: 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "gated": lambda graph, x: graph.apply_activation(x[..., ::2]) * x[..., 1::2],
    "linear": lambda graph, x: x,
    "reshaped": lambda graph, x: ops.relu(x.reshape(-1, x.shape[2]) + 0.5).reshape(x.shape),
    "any": lambda graph, x: graph.apply_activation(x * graph.choose(1, 0.7)),
}


@FAMILY.register(*_FEED_FORWARD_ACTIVATIONS)
def add_feed_forward(graph, x, variant):
    hidden = _FEED_FORWARD_ACTIVATIONS[variant](graph, graph.apply_dense(x, graph.choose(4, 34, 64, 130)))
    return graph.apply_dense(hidden, x.shape[2]) + x


@FAMILY.register("paired", "one row", "short row", "few rows", "float16 weights", "siblings", "flattened")
def add_dense(graph, variant):
    rows = {"paired": graph.draw_integer(8, 30), "few rows": graph.draw_integer(2, 12), "flattened": 6}.get(variant, 1)
    x = graph.create_strided_input(
        1, rows, graph.choose(96, 100, 131) if variant != "few rows" else graph.choose(9, 40)
    )
    if variant == "float16 weights":
        return ops.relu(x) @ graph.draw_weights(x.shape[2], graph.choose(50, 140)).astype("float16").astype("float32")
    if variant == "siblings":
        return ops.sigmoid(graph.apply_dense(x, 12)) * ops.tanh(graph.apply_dense(x, 12))
    if variant == "flattened":
        return graph.apply_activation(graph.apply_dense(x[0], 20).reshape(2, 3, 20) + graph.create_input(2, 3, 20))
    columns = {"paired": graph.choose(96, 130), "short row": graph.choose(2, 4)}.get(variant, graph.choose(20, 140))
    return graph.apply_activation(graph.apply_dense(graph.apply_activation(x), columns))


@FAMILY.register("dense", "convolution")
def add_strassen_product(g, variant):
    """With reduced thresholds, these sizes use Strassen's method. It mixes the rows that pass its guards."""
    length, columns = g.draw_size(50, 80), g.choose(128, 200)
    if variant == "dense":
        return g.apply_activation(g.apply_dense(g.create_input(1, length, g.choose(32, 64)), columns))
    x, pads = g.create_input(1, length, 8), [(0, g.choose(0, 2))]
    return g.apply_activation(ops.conv(x, g.draw_weights(4, 8, columns), strides=2, pads=pads))


@FAMILY.register("dense", "convolution")
def add_rectified_product(g, variant):
    """A wide layer skips the zeros that a ReLU leaves in its input."""
    x, columns = ops.relu(g.create_input(1, g.draw_size(20, 40), g.choose(50, 72))), g.choose(128, 200)
    if variant == "dense":
        return g.apply_activation(g.apply_dense(x, columns))
    return g.apply_activation(ops.conv(x, g.draw_weights(3, x.shape[-1], columns), strides=2, pads=[(1, 1)]))


@FAMILY.register("columns", "transposed", "blocks", "variable blocks", "integer blocks")
def add_quantized_weights(graph, variant):
    depth, columns = graph.choose(64, 100, 128), graph.choose(70, 96, 144)
    x = graph.create_strided_input(1, graph.draw_size(1, 20), depth)
    if variant in ("columns", "transposed"):
        quantized = graph.draw_integers(-(limit := graph.choose(7, 127)), limit, (depth, columns), np.int8)
        scales, zero_point = (graph.draw_normal(columns, scale=0.1) + 1) * 0.2 / limit, graph.choose(0, 3)
        weights = ops.dequantize(quantized, scales, zero_point)
        if variant == "transposed":
            weights = ops.dequantize(quantized.T, scales[:, None], zero_point).T
    else:
        bits, block = graph.choose(4, 8, 2), graph.choose(16, 32, 20)
        shape = depth * bits // 8, columns
        is_constant = variant != "variable blocks"
        quantized = graph.draw_integers(0, 255, shape, np.uint8) if is_constant else None
        quantized = (
            ops.asarray(quantized) if is_constant else graph.create_input(*shape, dtype="uint8", limits=(0, 255))
        )
        scales = graph.draw_normal(-(-depth // block), columns, scale=0.3 / 2**bits)
        zero_points = graph.draw_integers(0, 2**bits - 1, graph.choose((), scales.shape), np.uint8)
        parameters = ops.asarray(scales), ops.asarray(zero_points)
        if allows_int8_input := variant == "integer blocks":  # These inputs are exact in int8.
            x = graph.create_input(*x.shape, dtype="int8", limits=(-1, 1)).astype("float32")
        weights = dequantize_blocks(
            quantized, *parameters, bits=bits, block=block, depth=depth, allows_int8_input=allows_int8_input
        )
    return graph.apply_activation(x @ weights + graph.draw_normal(columns))


@FAMILY.register("float", "blocks", "integer blocks")
def add_gathered_weights(graph, variant):
    count, depth, columns, size = 3, graph.choose(64, 96), graph.choose(40, 64), graph.draw_size(2, 9)
    x = graph.create_input(size, graph.choose(1, 2), depth, dtype="int8", limits=(-1, 1)).astype("float32")
    stack = ops.asarray(graph.draw_normal(count, depth, columns, scale=0.1))
    if variant != "float":
        quantized = ops.asarray(graph.draw_integers(0, 255, (depth // 2, count * columns), np.uint8))
        parameters = ops.asarray(graph.draw_normal(depth // 32, count * columns, scale=0.02)), ops.asarray(8)
        stack = dequantize_blocks(
            quantized, *parameters, bits=4, block=32, depth=depth, allows_int8_input=variant == "integer blocks"
        )
        stack = stack.reshape(depth, count, columns).transpose(1, 0, 2)
    return x @ ops.take(stack, graph.create_input(size, dtype="int32", limits=(-count, count - 1)), 0)


@FAMILY.register("argmax", "top-k")
def add_token_selection(graph, variant):
    """The logits are exact integers, so that their order and their ties are the reference's."""
    depth, columns = graph.choose(32, 64), graph.choose(200, 333)
    x = graph.create_input(graph.draw_size(1, 5), depth, dtype="int8", limits=(-3, 3)).astype("float32")
    logits = x @ graph.draw_integers(-2, 2, (depth, columns), np.int8).astype("float32")
    if graph.draw_boolean():
        logits = ops.where(graph.draw_integers(0, 3, (columns,)) == 0, -np.inf, logits)
    graph.add_outputs(*([ops.argmax(logits, -1)] if variant == "argmax" else ops.top_k(logits, 3)))


@FAMILY.register("gather rows", "gather scores")
def add_relative_positions(graph, variant):
    length, depth = graph.choose(5, 9), graph.choose(16, 20)
    queries, table = graph.create_strided_input(length, graph.choose(2, 3), depth), graph.draw_weights(depth, 64)
    distances = np.subtract.outer(np.arange(length), np.arange(length)) + graph.draw_integer(length, 64 - length)
    if variant == "gather rows":
        indices = graph.create_input(length, length, dtype="int64", limits=(0, 7))
        return queries @ ops.take(table.T[:8], indices).mT
    return ops.take_along_axis(queries @ table, distances[:, None])


@FAMILY.register("lookup", "one-hot")
def add_embedding(graph, variant):
    table = graph.draw_normal(graph.choose(5, 7), graph.choose(8, 20))
    tokens = graph.create_input(
        2, graph.draw_size(7, 12), dtype=graph.choose("int32", "int64"), limits=(0, len(table) - 1)
    )
    return ops.tanh(ops.take(table, tokens) * 0.7) if variant == "lookup" else ops.one_hot(tokens, len(table)) @ table


@FAMILY.register("log softmax", "log-sum-exp", "confidence", "mixer")
def add_head(graph, x, variant):
    if variant == "mixer":
        return ops.softmax(x @ x.mT * 0.1, 1) @ ops.tanh(x)
    logits = graph.apply_dense(x, graph.choose(2, 10, 70))
    largest = ops.max(logits, -1, keepdims=True)
    if variant == "confidence":
        return ops.max(graph.choose(ops.softmax, ops.log_softmax)(logits), -1, keepdims=True)
    correction = ops.log(ops.sum(ops.exp(logits - largest), -1, keepdims=True))
    return logits - largest - correction if variant == "log softmax" else correction + largest


@FAMILY.register("dense", "scores")
def add_expression(graph, x, variant):
    if variant == "dense":
        return graph.apply_expression(graph.apply_dense(graph.apply_expression(x), graph.choose(1, 7, 16, 40)))
    weights = ops.softmax(graph.apply_expression(graph.apply_expression(x) @ x.mT / x.shape[2]))
    return (graph.apply_expression(weights) if graph.draw_boolean(0.3) else weights) @ ops.tanh(x) / 4


@FAMILY.register("normalization", "softmax")
def add_near_pattern(graph, variant):
    """Statistics along random axes of a cube, which broadcast back even where they do not match the fused pattern."""
    x, axis = graph.create_strided_input(*(graph.choose(4, 9),) * 3), graph.draw_integer(0, 2)

    def apply_reduction(function, y):
        return function(y, graph.choose(axis, axis, axis, graph.draw_integer(0, 2)), keepdims=graph.draw_boolean(0.8))

    if variant == "softmax":
        exponentials = ops.exp(x - apply_reduction(ops.max, x))
        return ops.tanh(exponentials / apply_reduction(ops.sum, graph.choose(exponentials, exponentials, ops.exp(x))))
    centered = x - apply_reduction(ops.mean, x)
    return graph.choose(x, centered) * ops.rsqrt(apply_reduction(ops.mean, ops.square(graph.choose(x, centered))) + 0.1)
