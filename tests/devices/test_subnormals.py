"""Subnormals are preserved where they reach a logarithm, a division or a comparison, and flushed in products."""

import numpy as np
import pytest
from onnx import numpy_helper

import nnrt
from nnrt import ops
from nnrt.target.thresholds import Thresholds, override_thresholds
from tests.frontends.onnx.comparison import create_onnxruntime_oracle, parse_model
from tests.support import generate_normal, list_kernels, trace_function

TYPE_NAMES = {np.float32: "float", np.float64: "double"}
parametrize_dtype = pytest.mark.parametrize("dtype", TYPE_NAMES)
SUBNORMAL = np.float32(1e-39)


def generate_subnormals(dtype, count):
    """Return zero, the smallest subnormal, and distinct subnormals of many magnitudes, in random order."""
    limits, rng = np.finfo(dtype), np.random.default_rng(count)
    multiples = np.geomspace(4, 2.0 ** (limits.nmant - 4), count - 2).round() + np.arange(count - 2)
    return rng.permutation(np.array([0, 1, *multiples], dtype) * limits.smallest_subnormal)


def run_traced(function, *arrays, **options):
    return nnrt.Runtime(trace_function(function, *arrays), **{"threads": 1} | options).execute(list(arrays))[0]


def assert_matches_onnxruntime(body, x, result_type=None, **constants):
    name = TYPE_NAMES[x.dtype.type]
    proto = parse_model(f"main ({name}[n] x) => ({result_type or name}[?] y) {{ {body} }}")
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), key) for key, value in constants.items())
    (expected,) = create_onnxruntime_oracle(proto)([x])
    exact, symbolic = (nnrt.Runtime(proto.SerializeToString(), threads=1) for _ in range(2))
    exact.plan([x])
    for runtime in (exact, symbolic):
        np.testing.assert_allclose(runtime.execute([x])[0], expected, rtol=1e-5, atol=0, strict=True)


@parametrize_dtype
@pytest.mark.parametrize("count", [5, 3000])
@pytest.mark.parametrize(
    ("body", "result_type"),
    [
        ("y = Log(x)", None),
        ("y = Sqrt(x)", None),
        ("y = Sign(x)", None),
        ("y = Ceil(x)", None),
        ("y = Div(x, epsilon)", None),
        ("y = Div(x, two)", None),
        ("y = Div(epsilon, x)", None),
        ("y = Pow(x, exponent)", None),
        ("y = Max(x, epsilon)", None),
        ("y = ReduceMax(x)", None),
        ("y = Greater(x, zero)", "bool"),
        ("y = Equal(x, zero)", "bool"),
        ("y = Cast<to = 9>(x)", "bool"),
        ("y = ArgMax(x)", "int64"),
        ("values, y = TopK(x, three)", "int64"),
        ("root = Sqrt(x) y = Reciprocal(root)", None),
        ("total = Add(x, epsilon) y = Log(total)", None),
        ("doubled = Mul(x, two) y = Less(epsilon, doubled)", "bool"),
        ("amplified = Mul(x, gain) y = Add(amplified, two)", None),
        ("peak = ReduceMax(x) y = Div(x, peak)", None),
        ("total = ReduceSum(x) y = Div(x, total)", None),
    ],
)
def test_subnormal_inputs_match_onnxruntime(body, result_type, count, dtype):
    limits = np.finfo(dtype)
    values = {"zero": 0, "two": 2, "exponent": 0.3, "epsilon": limits.smallest_normal / 1024, "gain": limits.max}
    constants = {name: dtype(value) for name, value in values.items() if name in body}
    if "three" in body:
        constants["three"] = [3]
    assert_matches_onnxruntime(body, generate_subnormals(dtype, count), result_type, **constants)


@parametrize_dtype
@pytest.mark.parametrize("count", [3, 2000])
@pytest.mark.parametrize("function", [ops.exp, ops.sigmoid, lambda x: ops.softmax(ops.stack([x, x * 0], 1))[:, 0]])
def test_logarithm_inverts_subnormal_exponentials(function, count, dtype):
    x = (np.log(np.finfo(dtype).smallest_normal) - np.linspace(0.1, 8, count)).astype(dtype)
    np.testing.assert_allclose(run_traced(lambda x: ops.log(function(x)), x), x, rtol=1e-5)


@pytest.mark.parametrize("size", [2, 11])
def test_softmax_of_negative_logits_keeps_subnormal_probability(size):
    x = np.array([-104.5, -6.5, *[-30] * (size - 2)], np.float32)
    np.testing.assert_allclose(run_traced(lambda x: ops.log(ops.softmax(x)), x), x + 6.5, atol=1e-2)


@parametrize_dtype
def test_sort_orders_subnormals(dtype):
    x = generate_subnormals(dtype, 100)
    np.testing.assert_array_equal(run_traced(ops.sort, x), np.sort(x))


def test_worker_threads_inherit_each_mode():
    x, weights = generate_subnormals(np.float32, 1 << 16).reshape(-1, 64), np.abs(generate_normal(64, 64))
    runtime = nnrt.Runtime(trace_function(lambda x: (ops.sqrt(x), x @ weights), x), threads=3)
    with override_thresholds(Thresholds(), parallel_nanoseconds=1):
        for _ in range(20):
            roots, products = runtime.execute(x)
            np.testing.assert_array_equal(roots, np.sqrt(x))
            assert not products.any()


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("activation", [lambda y: y, ops.relu, ops.elu, lambda y: y / ops.sqrt(ops.sum(y * y) + 1e-30)])
def test_products_flush_subnormal_weights_and_activations(activation, rows):
    ones, subnormals = np.ones((64, 64), np.float32), np.full((64, 64), SUBNORMAL)
    for x, weights in ((ones, subnormals), (subnormals, ones)):
        assert not run_traced(lambda x, weights=weights: activation(x @ weights), np.resize(x, (rows, 64))).any()


@pytest.mark.parametrize("rows", [1, 200])
def test_logarithm_of_subnormal_product_is_finite(rows):
    x, weights = np.full((rows, 64), SUBNORMAL), np.eye(64, dtype=np.float32)
    np.testing.assert_allclose(run_traced(lambda x: ops.log(x @ weights), x), np.log(x), rtol=1e-6)


@pytest.mark.parametrize("combine", [ops.add, ops.maximum])
def test_subnormal_constant_after_product_reaches_comparison(combine):
    x, weights = np.zeros((200, 64), np.float32), generate_normal(64, 64)
    assert run_traced(lambda x: combine(x @ weights, SUBNORMAL) > 0, x).all()


def test_only_activations_that_preserve_subnormals_are_not_fused():
    x, weights = generate_normal(200, 64), generate_normal(64, 64)
    for activation, call_count in ((ops.elu, 1), (ops.softplus, 1), (lambda y: ops.log(ops.sigmoid(y)), 2)):
        runtime = nnrt.Runtime(trace_function(lambda x, activation=activation: activation(x @ weights), x), threads=1)
        runtime.execute(x)
        assert len(list_kernels(runtime)) == call_count


@pytest.mark.parametrize("takes_true_branch", [False, True])
def test_subnormals_are_preserved_across_loops_and_branches(takes_true_branch):
    weights = generate_normal(8, 8) / 4

    def run_iteration(_, carry):
        decayed, state = carry
        state = nnrt.cond(state[0] < 2, lambda: ops.tanh(state @ weights), lambda: state)
        return decayed * 0.5, state

    def run_model(x, condition):
        decayed, state = nnrt.fori_loop(0, 140, run_iteration, (x, x))
        return nnrt.cond(condition, lambda: ops.log(decayed), lambda: -ops.log(decayed)), state

    result = run_traced(run_model, np.ones(8, np.float32), np.array(takes_true_branch))
    np.testing.assert_allclose(result, 140 * np.log(0.5 if takes_true_branch else 2), rtol=1e-6)


def test_short_loop_flushes_products_after_first_subnormal():
    weights = np.full((8, 8), SUBNORMAL)

    def run_model(x):
        return nnrt.fori_loop(0, 10, lambda _, carry: (carry[0] / ops.sum(carry[0]), carry[0] @ weights), (x, x))[::-1]

    assert not run_traced(run_model, np.ones(8, np.float32)).any()


def test_python_extension_receives_subnormal_inputs():
    x = np.full(2000, -95, np.float32)
    log = nnrt.register_extension("test.Log", lambda x: x, np.log)
    try:
        np.testing.assert_allclose(run_traced(lambda x: log(ops.exp(x)), x), x, rtol=1e-5)
    finally:
        nnrt.unregister_extension("test.Log")
