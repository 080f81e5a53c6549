"""Transposes sink until they cancel, and the outputs are unchanged."""

import numpy as np
import pytest

from nnrt import ops, passes
from nnrt.planner.lowering import lower_variant
from nnrt.planner.options import InputVariant
from tests.reference import Interpreter, run_model
from tests.support import assert_outputs_close, generate_normal, trace_function


def apply_conv(x, filters=6):
    """Apply a convolution as a channels-first front end lowers it."""
    weights = generate_normal(*[1] * (x.ndim - 2), x.shape[1], filters)
    return ops.moveaxis(ops.conv(ops.moveaxis(x, 1, -1), weights), -1, 1)


def shuffle_channels(x):
    batch, channels, *sizes = x.shape
    return ops.permute_dims(x.reshape(batch, 2, channels // 2, *sizes), (0, 2, 1, 3, 4)).reshape(x.shape)


def upsample_by_repetition(x):
    batch, channels, height, width = x.shape
    expanded = ops.broadcast_to(ops.expand_dims(x, (3, 5)), (batch, channels, height, 2, width, 2))
    return expanded.reshape(batch, channels, 2 * height, 2 * width)


INTERMEDIATE_OPERATIONS = {
    "activation": ops.hard_swish,
    "per channel": lambda x: (
        ops.leaky_relu(x * generate_normal(6, 1, 1), generate_normal(1, 6, 1, 1)) + generate_normal(1)
    ),
    "quantized": lambda x: ops.dequantize(ops.quantize(x, 0.5, 3, dtype="int8"), 0.5, 3),
    "squeeze and excite": lambda x: x * ops.sigmoid(apply_conv(ops.mean(x, (2, 3), keepdims=True))),
    "flat excite": lambda x: x * (ops.mean(x, (2, 3)) @ generate_normal(6, 6))[:, :, None, None],
    "concat": lambda x: ops.concat([x, apply_conv(x, 1), x[:, 1:3]], 1),
    "pad": lambda x: ops.pad(ops.pad(x, [(0, 0), (0, 1), (1, 2), (0, 0)]), [(0, 0)] * 3 + [(1, 1)], "edge"),
    "softmax": lambda x: ops.softmax(x, 1) + ops.cumulative_sum(x, 2),
    "instance norm": lambda x: ops.layer_norm(x, axis=(2, 3)),
    "group norm": lambda x: ops.layer_norm(x.reshape(x.shape[0], 2, 3, *x.shape[2:]), axis=(2, 3, 4)).reshape(x.shape),
    "resample": lambda x: ops.resample(ops.take(x, [3, 0, 0], 3), [[0, 1], [1, 2]], generate_normal(2, 2), 2),
    "repeat": upsample_by_repetition,
    "unit axes": lambda x: apply_conv(ops.tanh(ops.max(x, 2)))[:, :, None, :] + x,
    "merged axes": lambda x: apply_conv(x.reshape(x.shape[0], 6, -1)).reshape(x.shape),
}


def count_remaining_transposes(function, x):
    """Simplify the graph, check that its outputs are unchanged, and return its transpose count."""
    model = trace_function(function, x)
    graph = lower_variant(model, [InputVariant(x.dtype, x.shape)]).graph
    passes.run_passes(graph, (*passes.SIMPLIFICATIONS, passes.layout.DROP_UNIT_TRANSPOSES))
    assert_outputs_close(Interpreter().run(graph, [x]), run_model(model, [x]))
    return sum(operation.kind == "transpose" for operation in graph.operations)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", INTERMEDIATE_OPERATIONS)
def test_transposes_between_convolutions_cancel(name, batch):
    assert (
        count_remaining_transposes(
            lambda x: apply_conv(INTERMEDIATE_OPERATIONS[name](apply_conv(x))), generate_normal(batch, 3, 4, 5)
        )
        == 2
    )


def test_residual_from_input_takes_convolution_layout():
    def apply_residual_blocks(x):
        for _ in range(3):
            x = ops.relu(x + apply_conv(x))
        return x

    assert count_remaining_transposes(apply_residual_blocks, generate_normal(1, 6, 4, 5)) == 2


def test_channel_shuffle_keeps_one_transpose():
    assert (
        count_remaining_transposes(
            lambda x: apply_conv(ops.relu(shuffle_channels(apply_conv(x)))), generate_normal(1, 3, 4, 5)
        )
        == 3
    )


def test_unit_axis_transpose_becomes_reshape():
    assert count_remaining_transposes(lambda x: ops.relu(apply_conv(x)), generate_normal(2, 3, 1, 1)) == 0


@pytest.mark.parametrize("seed", range(60))
def test_random_data_movement_preserves_outputs(seed):
    def compute_outputs(x):
        rng = np.random.default_rng(seed)
        x = apply_conv(x)
        for _ in range(8):
            axis, choice = int(rng.integers(x.ndim)), rng.integers(8)
            sizes = [int(size) for size in rng.permutation([*x.shape, 1][: rng.integers(x.ndim, 6) + 1])]
            x = [
                lambda x=x: ops.permute_dims(x, rng.permutation(x.ndim).tolist()),
                lambda x=x, sizes=sizes: x.reshape(sizes) if len(sizes) < 6 else x,
                lambda x=x, axis=axis: x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]),
                lambda x=x, axis=axis: x - ops.max(x, axis, keepdims=True),
                lambda x=x, axis=axis: x * generate_normal(*x.shape[axis:]),
                lambda x=x, axis=axis: ops.concat([x, ops.flip(x, axis)], axis),
                lambda x=x, axis=axis: ops.take(x, [0, -1, 0], axis),
                lambda x=x: x + x.reshape(x.shape[::-1]).T,
            ][choice]()
        return x

    count_remaining_transposes(compute_outputs, generate_normal(1 + seed % 2, 3, 1 + seed % 3, 4))
