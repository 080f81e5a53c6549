"""Checks the rounding errors of long sums, of normalization, and of constants that are folded into weights."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.frontends.onnx.comparison import build_single_node_model
from tests.support import generate_normal, list_kernels, trace_function

parametrize_symbolic = pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
DEPTH = 100_003
# Equal terms round in the same direction: one float32 accumulator has a relative error of 1e-4 to 1e-3 at DEPTH.
TERM = np.float32(0.1)
INCIDENCE = np.diff(np.eye(8, dtype=np.float32))


def create_runtime(function, *arrays, symbolic=False, threads=1):
    runtime = nnrt.Runtime(trace_function(function, *arrays, symbolic=symbolic), threads=threads)
    if symbolic:
        runtime.prepare(list(arrays))
    return runtime


def run_traced(function, *arrays, **options):
    return create_runtime(function, *arrays, **options).execute(list(arrays))[0]


@parametrize_symbolic
@pytest.mark.parametrize("transposes", [(), (0,), (1,), (0, 1)])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (9, 1), (1, 19), (4, 4), (3, 19), (7, 19)])
def test_strided_gemm_with_large_k_is_accurate(row_count, column_count, transposes, symbolic):
    operands = [np.full((row_count, DEPTH), TERM), np.ones((DEPTH, column_count), np.float32)]
    stored = [operand.T.copy() if index in transposes else operand for index, operand in enumerate(operands)]

    def multiply_matrices(a, b):
        return (a.T if 0 in transposes else a) @ (b.T if 1 in transposes else b)

    np.testing.assert_allclose(
        run_traced(multiply_matrices, *stored, symbolic=symbolic), DEPTH * float(TERM), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("row_count", "depth", "column_count"), [(300, 8200, 1), (2, 8200, 300), (70, 1100, 4), (1, 2100, 45)]
)
def test_k_blocks_sum_every_term_with_any_thread_count(row_count, depth, column_count):
    a, b = generate_normal(row_count, depth), generate_normal(depth, column_count)
    function, arrays = ((lambda a, b: a @ b.T), (a, b.T.copy())) if row_count == 2 else (ops.matmul, (a, b))
    serial, parallel = (run_traced(function, *arrays, threads=threads) for threads in (1, 3))
    np.testing.assert_allclose(serial, a.astype(np.float64) @ b, atol=3e-4)
    np.testing.assert_array_equal(parallel, serial)


@pytest.mark.parametrize(("row_count", "column_count"), [(1, 3), (1, 24), (5, 24)])
def test_packed_gemm_with_large_k_is_accurate(row_count, column_count):
    weights = np.full((DEPTH, column_count), TERM)
    result = run_traced(lambda x: x @ weights, np.ones((row_count, DEPTH), np.float32))
    np.testing.assert_allclose(result, DEPTH * float(TERM), rtol=1e-5)


def test_zero_skipping_gemv_with_large_k_sums_every_term():
    x, weights = generate_normal(1, 3000), generate_normal(3000, 128)
    expected = np.maximum(x, 0).astype(np.float64) @ weights
    np.testing.assert_allclose(run_traced(lambda x: ops.relu(x) @ weights, x), expected, atol=2e-4)


@pytest.mark.parametrize("query_count", [1, 7])
def test_attention_over_long_sequence_is_accurate(query_count):
    queries, keys, values = np.zeros((query_count, 4), np.float32), generate_normal(DEPTH, 4), np.full((DEPTH, 8), TERM)
    result = run_traced(lambda q, k, v: ops.softmax(q @ k.T) @ v, queries, keys, values)
    np.testing.assert_allclose(result, TERM, rtol=1e-5)


def test_convolution_with_long_filter_is_accurate():
    tap_count, channel_count = 4001, 16
    filters = np.full((tap_count, channel_count, 16), TERM)
    result = run_traced(lambda x: ops.conv(x, filters), np.ones((1, tap_count + 6, channel_count), np.float32))
    np.testing.assert_allclose(result, tap_count * channel_count * float(TERM), rtol=1e-5)


@parametrize_symbolic
@pytest.mark.parametrize("shape", [(DEPTH,), (DEPTH, 2), (DEPTH, 11)])
def test_long_reductions_are_accurate(shape, symbolic):
    x = np.full(shape, TERM)

    def reduce_input(x):
        return ops.sum(x, 0), ops.mean(x, 0), ops.sum(x * x, 0), ops.softmax(x, 0)[0]

    results = create_runtime(reduce_input, x, symbolic=symbolic).execute(x)
    for result, expected in zip(results, (DEPTH * TERM, TERM, DEPTH * TERM * TERM, 1 / DEPTH), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5)


NORMALIZATIONS = {
    "LayerNormalization": ((2, 300), 300, {}),
    "InstanceNormalization": ((1, 6, 15, 13), 6, {}),
    "GroupNormalization": ((1, 6, 15, 13), 6, {"num_groups": 2}),
}


@pytest.mark.parametrize("value", [1234.567, -3.3e9, 1e37])
@pytest.mark.parametrize("kind", NORMALIZATIONS)
def test_normalization_of_constant_input_is_zero(kind, value):
    shape, size, attributes = NORMALIZATIONS[kind]
    parameters = np.ones(size, np.float32), np.zeros(size, np.float32)
    proto, inputs = build_single_node_model(kind, np.full(shape, value, np.float32), *parameters, **attributes)
    np.testing.assert_array_equal(nnrt.Runtime(proto.SerializeToString(), threads=1).execute(inputs)[0], 0)


def normalize_explicitly(x, axes, xp):
    deviations = x - xp.mean(x, axes, keepdims=True)
    return deviations / xp.sqrt(xp.mean(deviations * deviations, axes, keepdims=True) + 1e-5)


@parametrize_symbolic
@pytest.mark.parametrize(("dtype", "mean"), [(np.float32, 1234.567), (np.float64, 1.234567e12)])
@pytest.mark.parametrize("axes", [(2,), (1,), (0, 2)])
def test_normalization_with_large_mean_is_accurate(axes, dtype, mean, symbolic):
    def normalize_input(x):
        return normalize_explicitly(x, axes, ops)

    constant = np.full((3, 300, 19), mean, dtype)
    np.testing.assert_array_equal(run_traced(normalize_input, constant, symbolic=symbolic), 0)
    x = constant + generate_normal(*constant.shape, dtype=dtype)
    expected = normalize_explicitly((x - constant).astype(np.float64), axes, np)
    np.testing.assert_allclose(
        run_traced(normalize_input, x, symbolic=symbolic), expected, atol=1.1 * np.spacing(dtype(mean))
    )


@pytest.mark.parametrize("row_count", [1, 4, 700])
@pytest.mark.parametrize(
    "postprocess",
    [
        lambda y: y @ generate_normal(7, 4),
        lambda y: y * np.float32(0.3),
        lambda y: y / generate_normal(7),
        lambda y: y + generate_normal(7),
        lambda y: y - np.float32(0.3),
    ],
)
def test_folding_into_weights_preserves_exact_differences(postprocess, row_count):
    x = generate_normal(row_count, 8) * 3 + np.float32(5e6)
    expected = postprocess(x.astype(np.float64) @ INCIDENCE)
    np.testing.assert_allclose(run_traced(lambda x: postprocess(x @ INCIDENCE), x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("stencil", [(1, -1), (100, -200, 100)])
def test_folding_into_filters_preserves_exact_differences(stencil):
    x, scale, shift = np.round(generate_normal(1, 50, 1) * 3) + np.float32(5e4), np.float32(0.3), np.float32(0.7)
    result = run_traced(lambda x: ops.conv(x, np.array(stencil, np.float32).reshape(-1, 1, 1)) * scale + shift, x)
    np.testing.assert_allclose(result.ravel(), np.correlate(x.ravel(), stencil) * scale + shift, atol=1e-3)


def test_adding_and_subtracting_large_constant_rounds_to_integers():
    x, weights, constant = generate_normal(4, 8), generate_normal(8, 8), np.float32(1.5 * 2**23)
    np.testing.assert_array_equal(run_traced(lambda x: (x @ weights + constant) - constant, x), np.round(x @ weights))


@pytest.mark.parametrize(
    "postprocess", [lambda y: y * np.float32(1e-25), lambda y: y @ (generate_normal(8, 8) * np.float32(1e-25))]
)
def test_folding_does_not_underflow_weights(postprocess):
    x, weights = generate_normal(4, 8) * np.float32(1e30), generate_normal(8, 8, seed=1) * np.float32(1e-20)
    np.testing.assert_allclose(run_traced(lambda x: postprocess(x @ weights), x), postprocess(x @ weights), rtol=1e-3)


def test_batch_normalization_folds_into_ordinary_convolution():
    x, filters = generate_normal(1, 6, 6, 8), generate_normal(3, 3, 8, 16).astype(np.float16).astype(np.float32)
    runtime = create_runtime(
        lambda x: ops.relu((ops.conv(x, filters) - generate_normal(16)) * generate_normal(16, seed=1) + 0.5), x
    )
    runtime.execute(x)
    assert len(list_kernels(runtime)) == 1
