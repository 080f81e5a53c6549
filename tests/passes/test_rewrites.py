"""Each rewrite reduces the call count or the work, and preserves the outputs."""

import numpy as np
import pytest

import nnrt
from nnrt import ops, passes
from nnrt.graph.dims import Expr
from nnrt.ir.scalars import to_dim
from tests.support import assert_outputs_close, check_function, generate_normal, list_kernels, skip_passes

X, ROW, WEIGHTS, TABLE = (
    generate_normal(20, 64),
    generate_normal(1, 64),
    generate_normal(64, 64) / 8,
    generate_normal(50, 64),
)
LONG = generate_normal(300, 64)


def write_by_concat(x, row, i):
    index = to_dim(i)
    return ops.concat([ops.slice_axis(x, 0, 0, index), row, ops.slice_axis(x, 0, index + 1, 19 - index)])


def write_by_mask(x, row, i):
    mask, value = (ops.update_slice(ops.zeros_like(x), update, (i, 0)) for update in (ops.ones_like(row), row))
    return (1 - mask) * x + value


def make_recurrence(step, trip_count=None):
    return lambda xs, h: nnrt.scan(lambda h, x: (step(h, x),) * 2, h, xs[:trip_count])


def run_decoder(h, _):
    def run_iteration(_, carry):
        h, token = carry
        h = ops.tanh(ops.concat([ops.asarray(TABLE)[token][None], h], 1) @ np.concatenate([WEIGHTS, -WEIGHTS.T]))
        return h, ops.argmax(h[0, :50])

    return nnrt.fori_loop(0, 9, run_iteration, (h, 0))


def grow_cache(x, _):
    heads = x.reshape(4, 1, 16)
    return nnrt.fori_loop(0, 9, lambda _, c: ops.concat([c, ops.tanh(ops.mean(c, 1, keepdims=True) + heads)], 1), heads)


CASES = {
    "merge_concats": (lambda x, r: ops.concat([ops.concat([x, x], 1), x], 1), X, ROW),
    "simplify_slice_of_concat": (lambda x, r: ops.concat([x, ops.exp(x)], 1)[:, 3:9], X, ROW),
    "replace_concat_with_update": (write_by_concat, X, ROW, 7),
    "replace_one_hot_sum_with_update": (write_by_mask, X, ROW, 7),
    "sink_reshape": (lambda x, r: ops.exp(x).reshape(1, 20, 64) + r, X, ROW),
    "sink_broadcast": (lambda x, r: ops.exp(ops.broadcast_to(r, x.shape)).T, X, ROW),
    "drop_identity_operand": (lambda x, r: ops.softmax(x) + np.zeros(64, "f4"), X, ROW),
    "skip_exact_cast": (lambda x, r: (x > 0).astype("int64").astype("float32"), X, ROW),
    "hoist_invariants": (lambda x, r: nnrt.fori_loop(0, 3, lambda _, c: c + ops.softmax(r), x), X, ROW),
    "shrink_loop_products": (run_decoder, ROW, ROW),
    "append_in_place": (grow_cache, ROW, ROW),
    "batch_iterations": (make_recurrence(lambda h, x: ops.tanh(x @ WEIGHTS + h @ WEIGHTS.T)), LONG, ROW),
    "fuse_elementwise": (lambda x, r: ops.gelu(x * r), X, ROW),
}


def measure_cost(runtime, arrays):
    rows = runtime.profile(arrays, runs=1).rows
    return sum(row.calls for row in rows), round(sum(row.gflops * row.seconds * 1e9 for row in rows))


@pytest.mark.parametrize("name", CASES)
def test_rewrite_reduces_calls_or_work(name):
    function, *arrays = CASES[name]
    with skip_passes(name):
        baseline = measure_cost(check_function(function, *arrays), arrays)
    rewritten = measure_cost(check_function(function, *arrays), arrays)
    assert rewritten[0] < baseline[0] or rewritten[1] < baseline[1]
    if name not in ("replace_concat_with_update", "replace_one_hot_sum_with_update"):
        check_function(function, *arrays, symbolic=name in ("batch_iterations", "fuse_elementwise", "hoist_invariants"))


def test_arithmetic_identities_are_bit_exact():
    x = np.concatenate([X.ravel(), np.array([0, np.inf, np.nan], "f4")])
    runtime = nnrt.Runtime(nnrt.trace(lambda x: (x / 8, x / 3, 1 + -x, x - -x, x[3:][2:9:2][::-1]), x))
    for actual, expected in zip(runtime.execute(x), (x / 8, x / 3, 1 - x, x + x, x[3:][2:9:2][::-1]), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_fallible_invariant_is_not_speculated():
    runtime = check_function(lambda x, i, n: nnrt.fori_loop(0, n, lambda _, c: c + ops.exp(x[i]), x[0]), X, 3, 2)
    assert_outputs_close(runtime.execute([X, 99, 0]), [X[0]])
    with pytest.raises(nnrt.ExecutionError, match="index 99"):
        runtime.execute([X, 99, 1])


def test_induction_variable_bounds_make_slice_size_static():
    def compute_outputs(x):
        def run_iteration(t, total):
            assert not isinstance(x[t : t + 1].shape[0], Expr)
            return total + x[t : t + 1]

        return nnrt.fori_loop(0, x.shape[0], run_iteration, x[:1])

    assert "fused_elementwise" in "".join(list_kernels(check_function(compute_outputs, X[:, :1], symbolic=True)))


@pytest.mark.parametrize("name", ["fold_paddings", "remove_dead_code"])
def test_skipping_an_unknown_or_required_name_is_an_error(name):
    with skip_passes("fold_padding", name), pytest.raises(nnrt.InputError, match=rf"unknown names \['{name}'\]"):
        check_function(ops.tanh, X)


def test_every_simplification_and_rule_has_description():
    descriptions = passes.describe_skippable_names(passes.SIMPLIFICATIONS)
    assert [name for name, description in descriptions.items() if not description.endswith(".")] == []
    assert descriptions["merge_slices"] == "Rewrite a slice of a slice as one slice."
    assert "`merge_slices`" in descriptions["simplify"]
    assert "fold_matmul_into_table" in descriptions and "remove_dead_code" not in descriptions
