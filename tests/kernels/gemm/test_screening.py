"""The screened argmax and top-k of a product, against NumPy."""

import copy

import ml_dtypes
import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.target.thresholds import override_thresholds, thresholds
from tests.support import assert_outputs_close, generate_normal, list_kernels, skip_passes, trace_function

KERNEL = "gemm_selected_elements"
DEPTH, COLUMNS = 256, 1301
WEIGHTS = generate_normal(DEPTH, COLUMNS) + 3 * generate_normal(DEPTH, 1)


@pytest.fixture(autouse=True)
def screen_small_matrices():
    with override_thresholds(copy.replace(thresholds, min_screened_weight_bytes=1), parallel_nanoseconds=1):
        yield


def execute_function(function, *arrays, is_screened=True, threads=1, symbolic=False):
    runtime = nnrt.Runtime(trace_function(function, *arrays, symbolic=symbolic), threads=threads)
    results = runtime.execute(arrays)
    assert (KERNEL in list_kernels(runtime)) == is_screened
    return results


def select_largest(logits):
    return ops.argmax(logits, -1)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_argmax_and_top_k_match_numpy(dtype, threads):
    weights, x = WEIGHTS.astype(dtype).astype("f4"), generate_normal(2, 9, DEPTH)
    logits = x.astype("f8") @ weights
    order = np.argsort(-logits)[..., :5]
    results = execute_function(lambda x: select_largest(x @ weights), x, threads=threads, symbolic=True)
    assert_outputs_close(results, [order[..., 0]])
    results = execute_function(lambda x: ops.top_k(x @ weights, 5), x, threads=threads)
    assert_outputs_close(results, [np.take_along_axis(logits, order, -1).astype("f4"), order])


@pytest.mark.parametrize(
    "process",
    [
        lambda module, logits, values: logits + 30 * values,
        lambda module, logits, values: 30 * values - logits,
        lambda module, logits, values: logits * values,
        lambda module, logits, values: (logits - 5) / values,
        lambda module, logits, values: module.where(values < 1, -np.inf, logits),
        lambda module, logits, values: module.where(values < 2, logits, np.nan),
        lambda module, logits, values: logits + module.where(values < 9, -np.inf, values),
    ],
)
def test_monotonic_logit_processing_is_screened(process):
    x, values = generate_normal(6, DEPTH), generate_normal(6, COLUMNS)
    expected = process(np, x.astype("f8") @ WEIGHTS, values).argmax(-1)
    results = execute_function(lambda x, values: select_largest(process(ops, x @ WEIGHTS, values)), x, values)
    assert_outputs_close(results, [expected])


def test_bound_holds_where_quantization_errors_align():
    """The best column's errors all lower its approximation, and those of the second best raise its own."""
    weights = np.zeros((DEPTH, 600), "f4")
    weights[:, 100], weights[:, 200] = 0.501, 0.499
    weights[::32, [100, 200]] = 63
    weights[1, 200] += 1
    # Negated columns make the mean column zero.
    weights, x = np.concatenate([weights, -weights], 1), np.ones((1, DEPTH), "f4")
    assert (x @ weights).argmax() == 200
    assert_outputs_close(execute_function(lambda x: select_largest(x @ weights), x), [[200]])


def test_bound_holds_where_input_rounding_hides_the_largest():
    x, weights = np.full((1, DEPTH), 0.49, "f4"), np.zeros((DEPTH, COLUMNS), "f4")
    x[0, ::32], weights[0, 3], weights[:, 900] = 127, 0.9, 1
    weights[::32, 900] = 0
    assert_outputs_close(execute_function(lambda x: select_largest(x @ weights), x), [[900]])


@pytest.mark.parametrize("select", [select_largest, lambda logits: ops.top_k(logits, 4)[1]])
def test_ties_and_extreme_rows_match_the_plain_product(select):
    weights = np.tile(WEIGHTS[:, :500], 3)
    x = generate_normal(8, DEPTH) * np.float32([1, 0, 1e-25, 1e-11, 1e11, 1e25, 1, 1])[:, None]
    x[6, 3], x[7, 200] = np.nan, np.inf
    with skip_passes("screen_products"):
        expected = execute_function(lambda x: select(x @ weights), x, is_screened=False)
    assert_outputs_close(execute_function(lambda x: select(x @ weights), x), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_extreme_weights_are_not_screened(value):
    weights, x = WEIGHTS.copy(), np.abs(generate_normal(2, DEPTH))
    weights[7, 1001] = value
    assert_outputs_close(execute_function(lambda x: select_largest(x @ weights), x, is_screened=False), [[1001] * 2])


def test_logits_with_another_use_are_computed_in_full():
    x = generate_normal(2, DEPTH)
    results = execute_function(lambda x: (select_largest(logits := x @ WEIGHTS), logits), x, is_screened=False)
    assert_outputs_close(results, [(x @ WEIGHTS).argmax(-1), x @ WEIGHTS])


@pytest.mark.parametrize("order", ["C", "F"])
def test_decoding_loop_holds_tied_embeddings_once(order):
    weights, token = np.asarray(generate_normal(DEPTH, COLUMNS), order=order), np.array([5])

    def decode_step(module, token):
        return module.argmax(module.roll(module.take(weights.T, token, 0), 1, 1) @ weights, -1)

    def decode_tokens(token):
        first = decode_step(ops, token)
        return nnrt.fori_loop(0, 9, lambda _, token: decode_step(ops, token), first)

    runtime = nnrt.Runtime(trace_function(decode_tokens, token), threads=1)
    results = runtime.execute([token])
    for _ in range(10):
        token = decode_step(np, token)
    assert_outputs_close(results, [token])
    assert list_kernels(runtime).count(KERNEL) == 2
    (executable,) = runtime._variants.executables
    stored_bytes = {constant.ctypes.data: constant.nbytes for constant in executable.program.constants}
    assert sum(stored_bytes.values()) < 1.4 * weights.nbytes
