"""The weight-only quantized GEMM, against NumPy."""

import tracemalloc

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.operations.block_quantization import dequantize_blocks
from tests.support import (
    assert_outputs_close,
    check_function,
    generate_normal,
    list_kernels,
    skip_passes,
    trace_function,
)

KERNEL = "gemm_quantized_weights"
# Storage bits, dtype, and the half-open range of the quantized values.
FORMATS = [
    (2, "u1", 0, 4),
    (4, "u1", 0, 16),
    (8, "u1", 0, 256),
    (8, "i1", -128, 128),
    (8, "i1", -8, 8),
    (8, "u1", 0, 16),
]
FORMATS += [(8, "i1", -8, 9), (8, "u1", 0, 17), (8, "i1", 0, 16)]


class BlockQuantizedWeights:
    def __init__(self, depth, columns, block=32, storage=FORMATS[1], zero_points="integer", scales="f4", order="F"):
        rng, (bits, dtype, low, high) = np.random.default_rng([depth, columns]), storage
        shape, per_byte = (-(-depth // block), columns), 8 // bits
        quantized = rng.integers(low, high, (-(-depth // per_byte) * per_byte, columns), dtype)
        self.quantized = np.asarray(sum(quantized[i::per_byte] << bits * i for i in range(per_byte)), order=order)
        self.scales = (rng.normal(size=shape) / high / depth**0.5).astype(scales).astype("f4")
        self.zero_points = {
            "middle": np.array((low + high) // 2),
            "integer": rng.integers(low, high, shape, dtype),
            "float": rng.uniform(low, high, shape).astype("f4"),
        }[zero_points]
        self.attributes = {"bits": bits, "block": block, "depth": depth}
        zero_point, scale = (
            np.broadcast_to(x, shape).repeat(block, 0)[:depth] for x in (self.zero_points, self.scales)
        )
        self.dequantized = (quantized[:depth].astype("f8") - zero_point) * scale

    def __call__(self):
        return dequantize_blocks(*map(ops.asarray, (self.quantized, self.scales, self.zero_points)), **self.attributes)


@pytest.mark.parametrize("seed", range(72))
def test_all_formats_block_sizes_and_shapes_match_numpy(seed):
    def choose_random(*choices):
        return choices[rng.integers(len(choices))]

    rng = np.random.default_rng(seed)
    depth, columns = choose_random(256, 257, 263, 300, 520, 1100), choose_random(33, 48, 64, 65, 130)
    options = choose_random("middle", "integer", "float"), choose_random("f2", "f4"), choose_random("C", "F")
    weights = BlockQuantizedWeights(
        depth, columns, choose_random(3, 8, 16, 20, 32, 128, 256, 2000), FORMATS[seed % len(FORMATS)], *options
    )
    runtime = nnrt.Runtime(nnrt.trace(lambda x: x @ weights(), nnrt.TensorSpec("x", "f4", ("rows", depth))), threads=1)
    for rows in (1, 7, 53, 0):
        x = generate_normal(rows, depth)
        assert_outputs_close(runtime.execute([x]), [(x @ weights.dequantized).astype("f4")])
        assert not rows or list_kernels(runtime) == [KERNEL]


@pytest.mark.parametrize("rows", [1, 6, 70])
@pytest.mark.parametrize("activation", [ops.relu, ops.hard_swish, ops.leaky_relu])
def test_epilogue_is_fused(rows, activation):
    weights = BlockQuantizedWeights(600, 75)

    def compute_output(x, residual):
        return activation(x @ weights() * generate_normal(75, seed=1) + generate_normal(75) + residual)

    assert list_kernels(check_function(compute_output, generate_normal(rows, 600), generate_normal(rows, 75))) == [
        KERNEL
    ]


@pytest.mark.parametrize("rows", [1, 5, 100])
def test_thread_count_does_not_change_results(rows):
    weights, x = BlockQuantizedWeights(600, 4200 // rows + 200), generate_normal(rows, 600)
    single_threaded, multithreaded = (
        check_function(lambda x: ops.tanh(x @ weights()), x, threads=threads) for threads in (1, 3)
    )
    assert list_kernels(multithreaded) == [KERNEL]
    np.testing.assert_array_equal(single_threaded.execute([x])[0], multithreaded.execute([x])[0])


@pytest.mark.parametrize("rows", [1, 4, 70])
def test_zero_weight_is_exactly_zero(rows):
    weights, x = BlockQuantizedWeights(256, 64), np.zeros((rows, 256), "f4")
    x[:, 40] = 1e30
    (result,) = nnrt.Runtime(trace_function(lambda x: x @ weights(), x)).execute([x])
    assert (weights.dequantized[40] == 0).any()
    np.testing.assert_allclose(result, x @ weights.dequantized, rtol=1e-6)


@pytest.mark.parametrize("storage", FORMATS[:4], ids=str)
def test_unfused_block_dequantization_matches_numpy(storage):
    weights, x = BlockQuantizedWeights(131, 70, 16, storage), generate_normal(3, 131)
    expected = [(x @ weights.dequantized).astype("f4")]
    with skip_passes("all"):
        assert_outputs_close(nnrt.Runtime(trace_function(lambda x: x @ weights(), x)).execute([x]), expected)

    def compute_output(x, *operands):
        return x @ dequantize_blocks(*operands, **weights.attributes)

    arrays = [x, weights.quantized, weights.scales, weights.zero_points]
    assert_outputs_close(nnrt.Runtime(trace_function(compute_output, *arrays)).execute(arrays), expected)


def test_symbolic_depth_is_checked_before_kernel_runs():
    weights, x = BlockQuantizedWeights(256, 64), generate_normal(2, 256)
    runtime = check_function(lambda x: x @ weights(), x, symbolic=True)
    for depth in (3, 100_000):
        with pytest.raises(nnrt.Error, match=r"256|512"):
            runtime.execute([generate_normal(2, depth)])


def test_plans_share_weights_without_dequantizing():
    weights = BlockQuantizedWeights(2048, 2048, zero_points="middle")
    runtime = nnrt.Runtime(nnrt.trace(lambda x: x @ weights(), nnrt.TensorSpec("x", "f4", ("rows", 2048))), threads=1)
    first, second = generate_normal(64, 2048), generate_normal(1, 2048)
    runtime.execute([first])
    tracemalloc.start()
    try:
        runtime.plan([second])
        assert tracemalloc.get_traced_memory()[1] < 3 * weights.quantized.nbytes
    finally:
        tracemalloc.stop()
    first_weights, second_weights = (
        max(executable.program.constants, key=len) for executable in runtime._variants.executables
    )
    np.testing.assert_array_equal(first_weights, second_weights)  # Equal constants are stored once per runtime.
    assert first_weights.nbytes == weights.quantized.nbytes
