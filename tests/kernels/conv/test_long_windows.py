"""Windows of tens of thousands of terms are summed accurately, and planned in memory proportional to their weights."""

import tracemalloc

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.support import generate_normal, trace_function

MAX_RELATIVE_ERROR = 6e-7  # ONNX Runtime's is 4e-7 at 64,000 terms, and that of a serial float32 sum is 4e-6.


def compute_relative_error(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2) / np.mean(expected**2))


def extract_windows(x, tap_count, stride=1):
    """Return the float64 windows of the first image of `x`, as (positions, channels, taps)."""
    return np.lib.stride_tricks.sliding_window_view(x[0].astype("float64"), tap_count, 0)[::stride]


@pytest.mark.parametrize(
    ("channel_count", "filter_count", "tap_count", "stride"),
    [(64, 4, 1000, 2), (64, 1, 1000, 2), (8, 8, 8000, 1), (3, 8, 21_000, 2), (1, 1, 64_000, 1)],
)
def test_long_convolution_sum_is_accurate(channel_count, filter_count, tap_count, stride):
    x = generate_normal(1, tap_count + 99 * stride, channel_count)
    weights = generate_normal(tap_count, channel_count, filter_count)
    (actual,) = nnrt.Runtime(trace_function(lambda x: ops.conv(x, weights, strides=stride), x)).execute([x])
    expected = np.einsum("pct,tcf->pf", extract_windows(x, tap_count, stride), weights)
    assert compute_relative_error(actual[0], expected) < MAX_RELATIVE_ERROR


def test_long_depthwise_sum_is_accurate():
    x, weights, bias = generate_normal(1, 64_010, 11), generate_normal(64_000, 1, 11), generate_normal(11)
    (actual,) = nnrt.Runtime(trace_function(lambda x: ops.conv(x, weights, bias, groups=11), x)).execute([x])
    expected = np.einsum("pct,tc->pc", extract_windows(x, 64_000), weights[:, 0]) + bias
    assert compute_relative_error(actual[0], expected) < MAX_RELATIVE_ERROR


def test_long_average_pool_is_accurate():
    x = 1 + generate_normal(1, 64_010, 11)
    (actual,) = nnrt.Runtime(trace_function(lambda x: ops.average_pool(x, (64_000,)), x)).execute([x])
    assert compute_relative_error(actual[0], extract_windows(x, 64_000).mean(-1)) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize(
    ("input_sizes", "window"), [((68_000,), (64_001,)), ((28_000,), (24_001,)), ((3400, 400), (3000, 5))]
)
def test_planning_memory_is_proportional_to_the_weights(input_sizes, window):
    x, weights = generate_normal(1, *input_sizes, 1), generate_normal(*window, 1, 16)
    weights[3] = 0  # Winograd's guard then searches for a rectangle of nonzero taps.
    model = trace_function(lambda x: ops.conv(x, weights), x)
    tracemalloc.start()
    try:
        nnrt.Runtime(model, threads=1).plan([x])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20 * weights.nbytes
