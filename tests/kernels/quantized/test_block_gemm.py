"""The integer GEMM with block-quantized weights, against NumPy."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.kernels.gemm.test_memory_bounds import copy_with_guard_pages
from tests.kernels.quantized.test_weight_only import FORMATS, BlockQuantizedWeights
from tests.support import assert_outputs_close, generate_normal, list_kernels, trace_function

KERNEL = "gemm_integer_blocks"


def create_weights(*arguments, **options):
    weights = BlockQuantizedWeights(*arguments, **options)
    weights.attributes["allows_int8_input"] = True
    return weights


def round_blocks(x, block):
    """Return `x` after rounding each `block` values of a row to int8."""
    magnitudes = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], block), 1).repeat(block, 1)[:, : x.shape[1]]
    return np.round(x * (np.float32(127) / magnitudes)).astype("f8") * magnitudes / 127


def execute_function(function, *arrays, threads=1):
    runtime = nnrt.Runtime(trace_function(function, *arrays), threads=threads)
    (result,) = runtime.execute(arrays)
    assert list_kernels(runtime) == [KERNEL]
    return result


@pytest.mark.parametrize("seed", range(18))
def test_all_formats_block_sizes_and_shapes_match_numpy(seed):
    def choose_random(*choices):
        return choices[rng.integers(len(choices))]

    rng = np.random.default_rng(seed)
    depth, columns = choose_random(256, 257, 272, 300, 1100), choose_random(33, 48, 64, 65, 130)
    options = choose_random("middle", "integer", "float"), choose_random("f2", "f4"), choose_random("C", "F")
    block = choose_random(16, 32, 48, 128, 2000)
    weights = create_weights(depth, columns, block, FORMATS[seed % len(FORMATS)], *options)
    runtime = nnrt.Runtime(nnrt.trace(lambda x: x @ weights(), nnrt.TensorSpec("x", "f4", ("rows", depth))), threads=1)
    runtime.prepare(freeze=True)
    for rows in (1, 2, 7, 21):
        x = copy_with_guard_pages(generate_normal(rows, depth), at_end=True)
        assert_outputs_close(runtime.execute([x]), [(round_blocks(x, block) @ weights.dequantized).astype("f4")])
        assert list_kernels(runtime) == [KERNEL]


@pytest.mark.parametrize("bits, value", [(4, 0), (4, 15), (8, 0), (8, 63), (8, 64), (8, 191), (8, 192), (8, 255)])
def test_extreme_values_do_not_overflow(bits, value):
    weights = create_weights(256, 64, storage=(bits, "u1", value, value + 1))
    x = np.float32([np.resize(signs, 256) for signs in ([1], [-1], [1, 1, -1, -1], [1] * 4 + [-1] * 4)] * 5)
    weights.zero_points = np.zeros_like(weights.zero_points) + 1
    expected = x @ ((value - 1.0) * weights.scales.repeat(32, 0))
    assert_outputs_close([execute_function(lambda x: x @ weights(), x)], [expected.astype("f4")])


def test_nonfinite_and_tiny_inputs_affect_only_their_rows():
    weights, x = create_weights(256, 64), generate_normal(6, 256)
    expected = (round_blocks(x[4:], 32) @ weights.dequantized).astype("f4")
    x[0, 40], x[1, 255], x[2], x[3] = np.nan, -np.inf, 0, 1e-39
    result = execute_function(lambda x: x @ weights(), x)
    assert np.isnan(result[:2]).all()
    assert np.abs(result[2:4]).max() < 1e-36
    assert_outputs_close([result[4:]], [expected])


@pytest.mark.parametrize("rows, columns", [(1, 4500), (5, 1001), (300, 75)])
def test_fused_epilogue_does_not_depend_on_thread_count(rows, columns):
    weights, bias = create_weights(1200, columns), generate_normal(columns)
    x, residual = generate_normal(rows, 1200), generate_normal(rows, columns)
    single_threaded, multithreaded = (
        execute_function(lambda x, residual: ops.tanh(x @ weights() + bias + residual), x, residual, threads=threads)
        for threads in (1, 3)
    )
    np.testing.assert_array_equal(single_threaded, multithreaded)
    expected = np.tanh(round_blocks(x, 32) @ weights.dequantized + bias + residual)
    assert_outputs_close([multithreaded], [expected.astype("f4")])


def test_block_size_without_integer_kernel_keeps_float_inputs():
    weights, x = create_weights(256, 64, block=20), generate_normal(3, 256)
    results = nnrt.Runtime(trace_function(lambda x: x @ weights(), x)).execute([x])
    assert_outputs_close(results, [(x @ weights.dequantized).astype("f4")])
