"""Builds networks with seeded random weights, so the benchmarks need no files. A builder returns a model and inputs."""

import functools
import itertools

import numpy as np

import nnrt
from nnrt import TensorSpec, ops
from nnrt.nnapi import FuseCode, ModelBuilder

DECODER_WIDTH, DECODER_TOKENS = 128, 48


class WeightGenerator:
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def __call__(self, *shape, fan_in=1):
        return (self._rng.normal(size=shape) / fan_in**0.5).astype("float32")

    def create_dense(self, inputs, outputs):
        matrix, bias = self(inputs, outputs, fan_in=inputs), self(outputs, fan_in=100)
        return lambda x: x @ matrix + bias

    def apply_conv(self, x, size, channels, stride=1, groups=1):
        depth = x.shape[-1] // groups
        filters, bias = self(size, size, depth, channels, fan_in=size * size * depth / 2), self(channels, fan_in=100)
        return ops.conv(x, filters, bias, strides=stride, pads="same", groups=groups)

    def create_gru(self, inputs, units):
        from_input, from_state = self.create_dense(inputs, 3 * units), self.create_dense(units, 3 * units)

        def run_cell(state, x):
            input_projection, state_projection = from_input(x), from_state(state)
            gates = ops.sigmoid(input_projection[:, : 2 * units] + state_projection[:, : 2 * units])
            candidate = ops.tanh(input_projection[:, 2 * units :] + gates[:, :units] * state_projection[:, 2 * units :])
            return candidate + gates[:, units:] * (state - candidate)

        return run_cell


def _trace_with_inputs(function, *arrays):
    return nnrt.trace(function, *arrays), arrays


def build_one_operation():
    return _trace_with_inputs(lambda x: ops.relu(x), WeightGenerator()(1, 8))


def build_policy(batch=1):
    weights = WeightGenerator()
    *hidden, last = (weights.create_dense(*sizes) for sizes in itertools.pairwise((48, 256, 128, 64, 12)))

    def compute_action(x):
        for layer in hidden:
            x = ops.elu(layer(x))
        return last(x)

    return _trace_with_inputs(compute_action, weights(batch, 48))


def build_recurrent_frame():
    """One frame of a streaming model: an encoder that does not depend on the state, then a GRU."""
    weights = WeightGenerator()
    first, second, cell, head = (
        weights.create_dense(256, 256),
        weights.create_dense(256, 64),
        weights.create_gru(64, 64),
        weights.create_dense(64, 1),
    )

    def process_frame(frame, state):
        state = cell(state, second(ops.relu(first(frame))))
        return {"score": ops.sigmoid(head(state)), "next_state": state}

    return _trace_with_inputs(process_frame, weights(1, 256), weights(1, 64))


def build_recurrence(iterations=200):
    weights = WeightGenerator()
    cell = weights.create_gru(32, 64)
    inputs = weights(iterations, 1, 32)
    return _trace_with_inputs(lambda xs: nnrt.scan(lambda h, x: (cell(h, x),) * 2, ops.zeros((1, 64)), xs)[1], inputs)


def build_solver():
    """Jacobi iteration, until the residual is below 1e-4."""

    def solve(matrix, target):
        def run_iteration(carry):
            x, residual = carry
            x = x + residual / 2
            return x, target - matrix @ x

        return nnrt.while_loop(
            lambda carry: ops.max(abs(carry[1])) > 1e-4, run_iteration, (ops.zeros_like(target), target)
        )[0]

    weights = WeightGenerator()
    return _trace_with_inputs(solve, 2 * np.eye(64, dtype="float32") + 1.5 * weights(64, 64, fan_in=64), weights(64))


def build_decoder_step():
    """A function of a token and the cached keys and values, which returns their next values."""
    weights, width = WeightGenerator(), DECODER_WIDTH
    table, head = weights(500, width), weights.create_dense(width, 500)
    query, key, value, up, down = (weights.create_dense(width, width) for _ in range(5))

    def run_step(token, keys, values):
        x = ops.asarray(table)[token]
        keys, values = ops.concat([keys, key(x)]), ops.concat([values, value(x)])
        x = ops.layer_norm(x + ops.softmax(query(x) @ keys.T * width**-0.5) @ values)
        return ops.argmax(head(x + down(ops.relu(up(x)))), axis=-1), keys, values

    return run_step


def build_decoder(step=None, iterations=DECODER_TOKENS):
    step = step or build_decoder_step()

    def decode(first, count):
        def decode_token(_, carry):
            tokens, *cache = carry
            token, *cache = step(tokens[-1][None], *cache)
            return ops.concat([tokens, token]), *cache

        return nnrt.fori_loop(0, count, decode_token, (first, *[ops.zeros((0, DECODER_WIDTH))] * 2))[0]

    return _trace_with_inputs(decode, np.array([1]), np.array(iterations))


def build_encoder(width=128, length=64):
    """Two transformer layers, for any length."""
    weights = WeightGenerator()
    layers = [[weights.create_dense(width, width) for _ in range(5)] for _ in range(2)]

    def encode(x):
        for query, key, value, up, down in layers:
            x = ops.layer_norm(x + ops.softmax(query(x) @ key(x).T * width**-0.5) @ value(x))
            x = ops.layer_norm(x + down(ops.gelu(up(x))))
        return x

    return nnrt.trace(encode, TensorSpec(shape=("length", width))), [weights(length, width)]


def build_separable_convolutions(batch=1, size=128):
    weights = WeightGenerator()

    def classify(image):
        x = ops.clip(weights.apply_conv(image, 3, 16, 2), 0, 6)
        for channels, stride in ((32, 1), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2)):
            x = ops.clip(weights.apply_conv(x, 3, x.shape[-1], stride, groups=x.shape[-1]), 0, 6)
            x = ops.clip(weights.apply_conv(x, 1, channels), 0, 6)
        return weights.create_dense(256, 100)(ops.mean(x, axis=(1, 2)))

    return _trace_with_inputs(classify, weights(batch, size, size, 3))


def build_inverted_residuals(batch=1, size=128):
    """With squeeze-and-excite gates, and channel counts that do not fill vectors."""
    weights = WeightGenerator()

    def apply_block(x, channels, taps, stride):
        expanded_channels = 4 * x.shape[-1]
        y = ops.hard_swish(weights.apply_conv(x, 1, expanded_channels))
        y = ops.hard_swish(weights.apply_conv(y, taps, expanded_channels, stride, groups=expanded_channels))
        squeezed = ops.relu(weights.apply_conv(ops.mean(y, axis=(1, 2), keepdims=True), 1, expanded_channels // 4))
        y = weights.apply_conv(y * ops.sigmoid(weights.apply_conv(squeezed, 1, expanded_channels)), 1, channels)
        return x + y if x.shape == y.shape else y

    def classify(image):
        x = ops.hard_swish(weights.apply_conv(image, 3, 16, 2))
        for channels, taps, stride in ((24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (72, 3, 2), (72, 3, 1)):
            x = apply_block(x, channels, taps, stride)
        return weights.create_dense(72, 100)(ops.mean(x, axis=(1, 2)))

    return _trace_with_inputs(classify, weights(batch, size, size, 3))


def build_residual_convolutions(batch=1, size=64):
    weights = WeightGenerator()

    def classify(image):
        x = image
        for channels, stride in ((16, 1), (32, 2), (64, 2)):
            x = ops.relu(weights.apply_conv(x, 3, channels, stride))
            x = ops.relu(x + weights.apply_conv(ops.relu(weights.apply_conv(x, 3, channels)), 3, channels))
        return weights.create_dense(64, 10)(ops.mean(x, axis=(1, 2)))

    return _trace_with_inputs(classify, weights(batch, size, size, 3))


def build_nnapi_classifier():
    weights, builder, same_padding = WeightGenerator(), ModelBuilder(), 1

    def add_constant(value):
        is_tensor = isinstance(value, np.ndarray)
        index = builder.add_operand("TENSOR_FLOAT32", value.shape) if is_tensor else builder.add_operand("INT32")
        builder.set_operand_value(index, value)
        return index

    def add_layer(kind, x, *parameters):
        y = builder.add_operand("TENSOR_FLOAT32")
        builder.add_operation(kind, [x, *map(add_constant, parameters)], [y])
        return y

    x = image = builder.add_operand("TENSOR_FLOAT32", (1, 32, 32, 3))
    for input_channels, output_channels in itertools.pairwise((3, 16, 32, 64)):
        filters = weights(output_channels, 3, 3, input_channels, fan_in=9 * input_channels)
        x = add_layer("CONV_2D", x, filters, weights(output_channels), same_padding, 1, 1, FuseCode.RELU)
        x = add_layer("MAX_POOL_2D", x, same_padding, 2, 2, 2, 2, FuseCode.NONE)
    scores = add_layer("FULLY_CONNECTED", x, weights(10, 1024, fan_in=1024), weights(10), FuseCode.NONE)
    builder.identify_inputs_and_outputs([image], [scores])
    return builder.finish(), [weights(1, 32, 32, 3)]


def _index_by_name(*builders):
    return {_get_workload_name(build): build for build in builders}


def _get_workload_name(build):
    """The workload of `build_policy` is named "policy"."""
    return build.__name__.removeprefix("build_")


def _create_size_variants(build, **sizes):
    """Return a builder, by workload name, for each value of each argument in `sizes`."""
    return {
        f"{_get_workload_name(build)}_{name}_{value}": functools.partial(build, **{name: value})
        for name, values in sizes.items()
        for value in values
    }


SUITES = {
    "built_loops": _index_by_name(build_recurrence, build_solver, build_decoder),
    "built_small": _index_by_name(build_one_operation, build_policy, build_recurrent_frame, build_encoder),
    "built_vision": _index_by_name(build_separable_convolutions, build_inverted_residuals, build_residual_convolutions),
    "built_nnapi": _index_by_name(build_nnapi_classifier),
    "resized": {
        **_create_size_variants(build_recurrence, iterations=[2000]),
        **_create_size_variants(build_decoder, iterations=[10 * DECODER_TOKENS]),
        **_create_size_variants(build_policy, batch=[8, 64]),
        **_create_size_variants(build_encoder, length=[8, 512]),
        **_create_size_variants(build_separable_convolutions, batch=[8, 64], size=[256]),
        **_create_size_variants(build_inverted_residuals, batch=[8, 64], size=[256]),
        **_create_size_variants(build_residual_convolutions, batch=[8, 64], size=[128]),
    },
}
