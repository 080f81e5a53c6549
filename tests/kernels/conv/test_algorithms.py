"""Each convolution algorithm matches the NumPy reference on shapes for which it is selected."""

import copy

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.devices.cpu.matmul.winograd_inner_product import HAS_SPARE_ADDERS
from nnrt.kernels import LANES
from nnrt.target.thresholds import override_thresholds, thresholds
from tests.kernels.conv.helpers import apply_conv, apply_depthwise, check_symbolic_plan, check_thread_count_invariance
from tests.reference import run_model
from tests.support import (
    allow_oversubscription,
    assert_outputs_close,
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)

LARGE_LAYER_ALGORITHM = "inner_product" if HAS_SPARE_ADDERS else "gemm"
ALGORITHM_CASES = [
    ("gemm", (1, 37, 70, 3), (3, 3), LANES, {"strides": 2}),
    ("gemm", (1, 9, 31, 8), (1, 1), 3 * LANES, {}),
    ("gemm", (1, 19, 45, 3), (3, 3), 2 * LANES, {"strides": 2}),
    ("gemm", (1, 7, 230, 3), (3, 3), LANES, {"strides": 2}),
    ("gemm", (2, 5, 101, 4), (3, 3), 4 * LANES, {"dilations": (1, 20)}),
    ("gemm", (1, 3, 100, 1), (1, 3), 4 * LANES, {"dilations": (1, 70)}),
    ("gemm", (2, 9, 11, 7), (3, 3), 70, {"strides": 2, "dilations": 30}),
    ("small_n", (1, 21, 23, 34), (1, 1), LANES // 2, {}),
    ("small_n", (1, 21, 23, 64), (3, 3), 3 * LANES // 2 - 1, {"strides": 2}),
    ("small_n", (1, 21, 23, 36), (1, 1), max(LANES // 4, 2), {}),
    ("small_n", (1, 21, 23, 24), (1, 1), 3 * LANES // 2, {}),
    ("small_n", (1, 41, 43, 3), (5, 5), LANES // 2, {"strides": 2}),
    (LARGE_LAYER_ALGORITHM, (2, 19, 21, 20), (3, 3), 100, {"strides": 2}),
    ("dot", (1, 9, 70, 64), (3, 3), 1, {"strides": 2}),
    ("dot", (2, 900, 96), (5,), 1, {"dilations": 30}),
    ("winograd", (2, 23, 29, 40), (3, 3), 70, {}),
    ("winograd", (1, 6, 6, 64), (3, 3), 64, {}),
    ("winograd", (1, 40, 37, 32), (3, 3), 32, {"dilations": (2, 3), "pads": "valid"}),
    ("winograd", (1, 24, 24, 96), (3, 3), 100, {}),
    ("winograd", (1, 14, 50, 32), (5, 5), 33, {}),
    ("winograd", (1, 7, 60, 32), (3, 21), 32, {}),
    *(("winograd", (2, 700, 48), (taps,), 64, {"dilations": 1 + taps % 5}) for taps in (2, 3, 4, 5, 6, 7, 11, 16)),
    ("winograd", (1, 25, 330, 32), (2, 21), 32, {"dilations": (22, 1)}),
    ("winograd", (1, 60, 64), (5,), 64, {}),
    ("winograd", (1, 200, 96), (5,), 100, {}),
]


@pytest.mark.parametrize(("algorithm", "shape", "window", "filters", "geometry"), ALGORITHM_CASES)
def test_selected_algorithm_matches_reference(algorithm, shape, window, filters, geometry):
    def build_graph(x):
        return ops.hard_swish(apply_conv(x, window, filters, **geometry))

    x, larger = generate_normal(*shape), (3, *(size + 5 for size in shape[1:-1]), shape[-1])
    with skip_passes("pack_positions"):
        assert f"conv_{algorithm}" in list_kernels(check_function(build_graph, x))
        check_function(
            lambda x: ops.leaky_relu(apply_conv(x, window, filters, **geometry), generate_normal(filters)), x
        )
        check_function(lambda x: ops.clip(apply_conv(x, window, filters, **geometry), 0, 1), x)
        check_function(lambda x: apply_conv(x, window, filters, **geometry) + build_graph(x), x)
        check_thread_count_invariance(build_graph, x)
    check_symbolic_plan(
        build_graph, [shape, larger, (1, *(size - 1 for size in shape[1:-1]), shape[-1])], thread_count=2
    )


@pytest.mark.parametrize(
    ("shape", "window"), [((1, 32, 32, 64), (3, 3)), ((1, 1024, 64), (3,)), ((1, 1024, 64), (11,))]
)
def test_winograd_error_is_near_float32_rounding(shape, window):
    x = np.abs(generate_normal(*shape))
    model = trace_function(lambda x: apply_conv(x, window, 64), x)
    runtime, (expected,) = nnrt.Runtime(model), run_model(model, [x])
    error = runtime.execute([x])[0] - expected
    assert "conv_winograd" in list_kernels(runtime)
    assert np.sqrt(np.mean(error**2) / np.mean(expected**2)) < 4e-6


@pytest.mark.parametrize("taps", [3, 5, 7])
@pytest.mark.parametrize("geometry", [{}, {"strides": 2}, {"strides": (2, 1)}, {"strides": (1, 2)}, {"dilations": 3}])
def test_square_depthwise_matches_reference(taps, geometry):
    def build_graph(x):
        y = apply_depthwise(x, taps, **geometry)
        return ops.relu(y + x if y.shape == x.shape else y)

    check_symbolic_plan(build_graph, [(2, 15, 9, 24), (1, 1, 1, 24), (1, 6, 300, 24), (1, 2, 3, 24)], thread_count=2)


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
@pytest.mark.parametrize("activation", [ops.relu, ops.hard_swish])
def test_square_depthwise_matches_reference_at_every_width(taps, stride, activation):
    shapes = [(1, 1 + width % 6, width, 2 * LANES + 2) for width in range(1, 20)]
    check_symbolic_plan(lambda x: activation(apply_depthwise(x, taps, strides=stride)), shapes, thread_count=1)


@pytest.mark.parametrize("columns", [np.s_[::-1], np.s_[::3], np.s_[2:9]])
def test_depthwise_reads_strided_view(columns):
    check_function(lambda x: apply_depthwise(x[:, :, columns, 3:23]), generate_normal(2, 7, 16, 40))


def test_large_stride_needs_small_arena():
    x, stride = generate_normal(1, 3, 5), 1 << 28
    weights = generate_normal(3, 5, 20)
    runtime = nnrt.Runtime(trace_function(lambda x: ops.conv(x, weights, strides=stride, pads=[(stride, stride)]), x))
    expected = np.zeros((1, 3, 20), np.float32)
    expected[0, 1] = np.tensordot(x[0], weights, 2)
    assert_outputs_close(runtime.execute([x]), [expected])
    assert runtime.plan().arena_bytes < 1 << 16


def test_pool_accepts_symbolic_channel_count():
    check_function(
        lambda x: (ops.max_pool(x, (2, 3)), ops.average_pool(x, (3, 2), pads="same")),
        generate_normal(2, 7, 9, 21),
        symbolic=True,
    )


def test_max_pool_propagates_nan():
    x = generate_normal(1, 6, 20, 3)
    x[0, 2, 5, 1] = np.nan
    check_function(lambda x: ops.max_pool(x, (3, 3), pads="same"), x)


@pytest.mark.parametrize("shape", [(0, 5, 5, 8), (1, 2, 5, 8), (1, 5, 2, 8)])
def test_symbolic_plan_accepts_empty_output(shape):
    def build_graph(x):
        return apply_conv(x, (3, 3), 8, pads="valid"), apply_depthwise(x, pads="valid"), ops.max_pool(x, (3, 3))

    check_symbolic_plan(build_graph, [(1, 5, 5, 8), (2, 6, 7, 8), shape], thread_count=1)


@pytest.mark.parametrize("is_rectified", [False, True])
@pytest.mark.parametrize(
    ("window", "stride", "channels", "filters"), [((1, 1), 2, 130, 603), ((3, 3), 2, 50, 520), ((3, 3), 1, 32, 523)]
)
def test_threads_that_share_the_filters_give_the_same_result(window, stride, channels, filters, is_rectified):
    x, weights = generate_normal(1, 7 * stride, 6 * stride, channels), generate_normal(*window, channels, filters) / 16
    x[0, 0, 0, 0], residual = np.nan, generate_normal(1, 7, 6, filters)  # The NaN sends a tile to Winograd's fallback.

    def build_layer(x, residual):
        return ops.tanh(ops.conv(ops.relu(x) if is_rectified else x, weights, strides=stride, pads="same") + residual)

    small_thresholds = copy.replace(thresholds, min_shared_filter_bytes=1)
    with allow_oversubscription(), override_thresholds(small_thresholds, parallel_nanoseconds=1):
        runtimes = [check_function(build_layer, x, residual, threads=threads) for threads in (1, 2, 5)]
        expected, *results = (runtime.execute([x, residual])[0] for runtime in runtimes)
    for result in results:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("window", "filters", "is_rectified"), [((1, 1), 45, False), ((1, 1), 64, True), ((3, 3), 32, False)]
)
def test_convolution_reads_the_parts_of_a_concatenation(window, filters, is_rectified):
    def build_graph(x):
        x = ops.relu(x) if is_rectified else x
        return apply_conv(ops.concat([x[..., 16:], x[:, ::-1], x[..., 2:13]], -1), window, filters)

    x = generate_normal(2, 19, 23, 48)
    assert not any(kernel.startswith("copy") for kernel in list_kernels(check_function(build_graph, x)))
    check_thread_count_invariance(build_graph, x)
    check_symbolic_plan(build_graph, [x.shape, (1, 2, 600, 48), (3, 1, 1, 48)], thread_count=2)
