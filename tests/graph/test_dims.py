"""The algebra of dimensions, against Python's integers and against the executor's registers."""

import gc
import operator
import pickle
import random
import weakref

import numpy as np
import pytest

import nnrt
from nnrt.graph import dims
from nnrt.ir.operations.indexing import resolve_slice
from nnrt.ir.shapes import broadcast_shapes


def guard_zero_divisor(function):
    return lambda a, b: function(a, b) if b else 0


FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.floor_divide, guard_zero_divisor(operator.floordiv)),
    (dims.truncate_divide, guard_zero_divisor(lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1))),
    (dims.modulo, guard_zero_divisor(operator.mod)),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, operator.lt),
    (dims.less_equal, operator.le),
    (dims.equal, operator.eq),
    (dims.not_equal, operator.ne),
    (lambda a, b: dims.select(dims.less(a, b), a + 1, b * 2), lambda a, b: a + 1 if a < b else b * 2),
]


@pytest.mark.parametrize("seed", range(200))
def test_simplification_preserves_value_and_bounds(seed):
    rng = random.Random(seed)
    symbols = [dims.Symbol(low=low, high=low + rng.choice([1, 9, 40])) for low in rng.choices([-7, 0, 0, 1], k=3)]
    points = [{symbol: rng.randint(symbol.low, symbol.high) for symbol in symbols} for _ in range(8)]
    pool = [(symbol.dim, [point[symbol] for point in points]) for symbol in symbols]
    pool += [(value, [value] * len(points)) for value in rng.choices(range(-4, 9), k=3)]
    for _ in range(12):
        (a, xs), (b, ys), (symbolic, reference) = rng.choice(pool), rng.choice(pool), rng.choice(FUNCTIONS)
        dim, expected = symbolic(a, b), list(map(reference, xs, ys, strict=True))
        assert [dims.substitute(dim, point) for point in points] == expected
        assert dims.get_bounds(dim)[0] <= min(expected) <= max(expected) <= dims.get_bounds(dim)[1]
        if max(map(abs, dims.get_bounds(dim))) < 1 << 30:
            pool.append((dim, expected))


def test_exported_shape_arithmetic_cancels():
    batch, length, index = dims.Symbol(low=1).dim, dims.Symbol(low=1).dim, dims.Symbol(high=98).dim
    assert (batch * length * 384) // (batch * 12) == 32 * length
    assert dims.minimum(length, dims.INT64_MAX) == length
    assert dims.minimum(index + 1, 100) - index == 1


SLICE_BOUNDS = [None, dims.INT64_MIN, dims.INT64_MAX, -(2**31), 2**31 - 1, *range(-5, 6)]


@pytest.mark.parametrize("seed", range(100))
def test_nested_symbolic_slices_match_python(seed):
    rng, length = random.Random(seed), dims.Symbol()
    size, ranges = length.dim, {n: range(n) for n in (*range(14), 2**31 - 1)}
    for _ in range(4):
        start, stop, added = rng.choice(SLICE_BOUNDS), rng.choice([None, rng.choice(SLICE_BOUNDS)]), rng.randrange(3)
        first, count = resolve_slice(size, start, stop)
        for n, values in ranges.items():
            offset, length_at_n = dims.substitute((first, count), {length: n})
            assert values[offset : offset + length_at_n] == values[start:stop] and length_at_n == len(
                values[start:stop]
            )
            ranges[n] = range(length_at_n + added)
        size = count + added


@pytest.mark.parametrize(("start", "stop", "added"), [(1, None, 0), (2, -3, 1), (None, -1, 0), (-64, None, 1)])
def test_repeatedly_sliced_size_stays_one_clamp(start, stop, added):
    size = dims.Symbol().dim
    for _ in range(30):
        size = resolve_slice(size + added, start, stop)[1]
    assert len(size.terms) == 1 and dims.get_depth(size) <= 2


def test_deeply_nested_size_survives_pickle_and_export(tmp_path):
    def subsample_repeatedly(xp, x):
        for _ in range(250):
            x = xp.repeat(x[::3], 2)
        return x + xp.arange(x.shape[0])

    model, x = (
        nnrt.trace(lambda x: subsample_repeatedly(nnrt.ops, x), nnrt.TensorSpec(dtype="int64", shape=(None,))),
        np.arange(3, 90),
    )
    model.save(tmp_path / "deep.onnx")
    for source in (model, pickle.loads(pickle.dumps(model)), tmp_path / "deep.onnx"):
        runtime = nnrt.Runtime(source)
        runtime.prepare()
        np.testing.assert_array_equal(runtime.execute([x])[0], subsample_repeatedly(np, x))


def test_clamped_size_broadcasts_with_its_unclamped_form():
    length = dims.Symbol().dim
    assert broadcast_shapes((resolve_slice(length, 2, None)[1],), (length - 2,)) == (length - 2,)
    with pytest.raises(nnrt.ModelError):
        nnrt.trace(lambda x: nnrt.ops.full(broadcast_shapes(x.shape, (-3,)), 1.0), np.ones(0))


OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.lt, operator.eq]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("seed", range(15))
def test_register_arithmetic_wraps_like_numpy(seed, dtype):
    def compute_values(a, b):
        rng, values = random.Random(seed), [a, b, a * 1103515245 + b, b * b]
        for _ in range(30):
            values.append(rng.choice(OPERATORS)(rng.choice(values), rng.choice(values)).astype(dtype))
        return values

    runtime = nnrt.Runtime(nnrt.trace(compute_values, *[nnrt.TensorSpec(dtype=dtype, shape=())] * 2))
    assert not any("elementwise" in call.kernel for step in runtime.plan().steps for call in step.calls)
    large = np.iinfo(dtype).max - 100
    for pair in ((3, -7), (0, 0), (large, -1), (-large, large // 3), (123456789, 987654321)):
        inputs = [np.array(value, dtype) for value in pair]
        with np.errstate(all="ignore"):
            assert list(runtime.execute(inputs)) == compute_values(*inputs)


def test_interned_applications_do_not_keep_graph_alive():
    weights = np.ones(1000, np.float32)
    model = nnrt.trace(lambda x: x[: x.shape[0] // 2, None] * weights, nnrt.TensorSpec(shape=(None,)))  # noqa: F821
    nnrt.Runtime(model, threads=1).prepare()
    weights_reference = weakref.ref(weights)
    del model, weights
    gc.collect()
    assert weights_reference() is None


def test_equal_expressions_are_one_object():
    n, m = dims.Symbol("n").dim, dims.Symbol("m").dim
    assert (n + 1) * (m + 2) is m * n + 2 + m + 2 * n
    assert dims.maximum(n - 3, m) // 2 is dims.maximum(n - 1 - 2, m) // 2


def test_narrowed_bounds_reach_cached_results():
    with dims.cache_arithmetic():
        index, size = dims.Symbol("index"), dims.Symbol("size")

        def build_conditions():
            return index.dim // 2 < 5, size.dim + 1 <= 100

        assert not any(map(dims.is_static, build_conditions()))
        index.high = 9
        assert list(map(dims.is_provably_true, build_conditions())) == [True, False]
        size.high = 99
        assert build_conditions() == (1, 1)


def test_memoized_function_runs_once_until_bounds_change():
    size, calls = dims.Symbol("size"), []

    @dims.memoize_in_plan
    def find_limit(shape):
        calls.append(shape)
        return 100 if dims.is_provably_true(dims.product(shape) <= 100) else None

    with dims.cache_arithmetic():
        assert [find_limit((size.dim, 2)), find_limit((size.dim, 2)), len(calls)] == [None, None, 1]
        size.high = 50
        assert find_limit((size.dim, 2)) == 100
    assert [find_limit((size.dim, 2)), len(calls)] == [100, 3]


def test_search_of_a_cyclic_list_raises_recursion_error():
    values = []
    values.append(values)
    with pytest.raises(RecursionError):
        dims.find_symbols(values)
