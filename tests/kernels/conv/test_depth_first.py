"""Depth-first groups match the NumPy reference for any thread count, and allocate only ring buffers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.target.thresholds import thresholds
from tests.kernels.conv.helpers import apply_conv, apply_depthwise, check_symbolic_plan, check_thread_count_invariance
from tests.support import (
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)


def apply_random_network(x, seed):
    random = np.random.default_rng(seed)

    def apply_bottleneck(x):
        return x + apply_conv(
            ops.clip(apply_depthwise(ops.relu(apply_conv(x, (1, 1), 40)), 5), 0, 6), (1, 1), x.shape[-1]
        )

    layers = [
        apply_bottleneck,
        lambda x: ops.hard_swish(apply_conv(x, (1, 1), 24)),
        lambda x: apply_conv(x, (3, 2), 7, strides=(1, 2)),
        lambda x: apply_conv(x, (1, 1), 16, strides=2),
        lambda x: apply_depthwise(x, strides=2),
        lambda x: ops.tanh(apply_depthwise(x, dilations=2)) * x,
        lambda x: apply_depthwise(x, pads=[(4, 0), (1, 1)]),
        lambda x: ops.max_pool(x, (3, 3), strides=2, pads="same") + apply_depthwise(x, 5, strides=2),
        lambda x: abs(ops.average_pool(x, (2, 2), pads="same")) * generate_normal(x.shape[-1]),
    ]
    for choice in random.integers(len(layers), size=4):
        x = layers[choice](x)
    return x


@pytest.mark.parametrize("seed", range(24))
def test_random_group_matches_reference(seed, monkeypatch):
    monkeypatch.setattr(thresholds, "min_parallel_depth_first_bytes", 0)
    monkeypatch.setattr(thresholds, "min_depth_first_bytes", 0 if seed % 3 == 0 else 40_000)

    def build_graph(x):
        return apply_random_network(x, seed)

    x = generate_normal(1 + seed % 2, 61 + seed, 40, 6)
    with skip_passes("conv_winograd"):
        assert "conv_depth_first" in list_kernels(check_function(build_graph, x, threads=1 + seed % 3))
        check_thread_count_invariance(build_graph, x)
        if seed % 3 == 0:
            check_symbolic_plan(
                build_graph, [(1, 30, 21, 6), (3, 47, 20, 6), (2, 1, 2, 6), (1, 9, 600, 6)], thread_count=2
            )


@pytest.mark.parametrize("thread_count", [2, 3, 7])
def test_group_output_is_independent_of_load_balancing(thread_count):
    """The callers compete for the pool and the cores, so the row partition varies between calls."""
    inputs = generate_normal(4, 1, 14, 40, 8)
    model = trace_function(
        lambda x: apply_conv(ops.relu(apply_depthwise(ops.relu(apply_conv(x, (1, 1), 96)))), (1, 1), 8), inputs[0]
    )
    serial, parallel = (nnrt.Runtime(model, threads=count) for count in (1, thread_count))
    expected = np.stack([serial.execute([x])[0] for x in inputs])
    assert list_kernels(parallel) == ["conv_depth_first"]
    with ThreadPoolExecutor(2) as callers:
        results = list(callers.map(lambda call: parallel.execute([inputs[call % 4]])[0], range(400)))
    np.testing.assert_array_equal(results, np.concatenate([expected] * 100))


def test_group_allocates_only_ring_buffers():
    def build_graph(x):
        return apply_conv(ops.relu(apply_depthwise(ops.relu(apply_conv(x, (1, 1), 96)))), (1, 1), 8)

    x = generate_normal(1, 128, 64, 8)
    runtime = check_function(build_graph, x)
    assert list_kernels(runtime) == ["conv_depth_first"]
    assert runtime.plan().arena_bytes < 128 * 64 * 96 * 4 // 6


@pytest.mark.parametrize("is_in_loop", [False, True])
def test_group_reads_concatenated_parts_that_a_later_pass_replaces(is_in_loop):
    def apply_block(x):
        parts = [ops.tanh(x @ generate_normal(16, 16)), ops.sigmoid(x @ generate_normal(16, 32))]
        return apply_conv(apply_depthwise(apply_conv(ops.concat(parts, -1), (1, 1), 96)), (1, 1), 16)

    def build_graph(x):
        return (
            nnrt.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, apply_block(c[1])), (0, x))[1]
            if is_in_loop
            else apply_block(x)
        )

    runtime = check_function(build_graph, generate_normal(1, 48, 40, 16))
    assert "conv_depth_first" in list_kernels(runtime)
    assert "Concat" not in str(runtime.plan()).title()
