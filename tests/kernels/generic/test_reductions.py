import itertools

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.operations import reduction
from tests.kernels.generic.data import NUMBERS, TYPES, generate_sample, get_edge_values
from tests.support import check_function, list_kernels, trace_function


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions_match_reference_for_all_types_and_axes(dtype):
    functions = [reduction.sum, reduction.prod, ops.min, ops.max] + [ops.mean] * dtype.startswith("float")
    single_axis_functions = [ops.argmin, ops.argmax, reduction.cumulative_sum, reduction.cumulative_prod]
    sets = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]

    def apply_all(x):
        return [f(x, axes) for f in functions for axes in sets] + [
            f(x, axis) for f in single_axis_functions for axis in range(3)
        ]

    check_function(apply_all, generate_sample(dtype, 3, 2, 5), symbolic=dtype in ("int32", "float64"))


@pytest.mark.parametrize("dtype", ["float32", "int32", "float64"])
def test_empty_axes_match_reference(dtype):
    functions = [
        reduction.sum,
        reduction.prod,
        ops.min,
        ops.max,
        ops.mean,
        reduction.cumulative_sum,
        lambda x, _: ops.sort(x),
    ]

    def apply_all(x, count):
        x = x[:, :count]
        return [function(x, axis) for function in functions for axis in range(3)]

    check_function(apply_all, generate_sample(dtype, 3, 2, 5), np.int64(0))


def test_float64_softmax_and_normalize_match_reference():
    functions = [ops.softmax, ops.log_softmax, lambda x, axis: ops.layer_norm(x, axis=axis)]
    check_function(
        lambda x: [f(x, axis) for f in functions for axis in range(2)],
        generate_sample("float64", 4, 5),
        tolerance=1e-12,
    )


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("size", [60, 1500])
def test_top_k_keeps_ties_in_order(dtype, size):
    x = generate_sample(dtype, 4, size)
    x[3] = np.minimum(np.arange(size), np.arange(size)[::-1])  # The first and last values are worst-case pivots.
    x[1] = np.random.default_rng(0).choice(get_edge_values(dtype), size)
    x[2] = np.sort(x[0])
    cases = list(itertools.product([1, 5, 24, 25, size - 1, size], [True, False]))
    check_function(lambda x: [ops.argmax(x, 1), ops.argmin(x, 1)], x)
    check_function(
        lambda x: [y for count, largest in cases for y in ops.top_k(x, count, largest=largest)], x, threads=2
    )


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint16", "int8"])
@pytest.mark.parametrize("size", [127, 128, 191, 1024, 4095, 4096, 4097])
def test_top_k_filtered_by_column_minima_matches_reference(dtype, size):
    random = np.random.default_rng(size)
    x = random.permuted(np.tile(np.arange(size) - size // 2, (7, 1)), axis=1).astype(dtype)
    x[1] = np.sort(x[1])
    x[2] = np.sort(x[2])[np.argsort(np.argsort(np.arange(size) % 64, kind="stable"))]  # Extremes share a column.
    x[3] //= 8
    x[4, random.choice(size, 20)] = random.choice(get_edge_values(dtype), 20)
    x[5] = 3
    cases = list(itertools.product([5, 6, 9, 32, 33], [True, False]))
    check_function(lambda x: [y for count, largest in cases for y in ops.top_k(x, count, largest=largest)], x)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [1, 2, 7, 33, 300])
def test_grouped_top_k_matches_reference(dtype, size):
    x = generate_sample(dtype, 27, size)
    if dtype != "bool":
        x[8:16] = np.random.default_rng(0).choice(get_edge_values(dtype), (8, size))
    if dtype == "float64":
        x[16] = 1 + x[16] * 1e-15  # They differ only in the low bits that the packed keys omit.
    cases = list(itertools.product([size, size // 3], [True, False]))
    check_function(
        lambda x: [y for count, largest in cases for y in ops.top_k(x, count, largest=largest)], x, symbolic=size > 9
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("descending", [False, True])
def test_values_are_sorted_without_their_indices(dtype, descending):
    spec, random = nnrt.TensorSpec("x", dtype, (3, "n")), np.random.default_rng(0)
    runtime = nnrt.Runtime(nnrt.trace(lambda x: ops.sort(x, descending=descending), spec), threads=2)
    for size in [1, 15, 16, 17, 64, 127, 128, 129, 1024, 1025, 9000, *random.integers(30, 3000, 20)]:
        x = generate_sample(dtype, 3, size)
        if dtype != "bool":
            x[0] = random.uniform(-1e15, 1e15, size).astype("int64")
            x[1, ::2] = random.choice([*get_edge_values(dtype), *-get_edge_values(dtype)], x[1, ::2].size)
        np.testing.assert_array_equal(runtime.execute(x)[0], np.sort(x)[:, :: 1 - 2 * descending])
    assert list_kernels(runtime)[0] == "sort_rows"


def test_large_top_k_uses_sort():
    assert (
        list_kernels(check_function(lambda x: ops.top_k(x, 40)[0], generate_sample("float32", 5, 100)))[0]
        == "sort_rows"
    )


@pytest.mark.parametrize("dtype", NUMBERS)
def test_arg_reduce_returns_first_extreme_at_any_index(dtype):
    spec, random = nnrt.TensorSpec("x", dtype, ("rows", "columns")), np.random.default_rng(0)
    runtime = nnrt.Runtime(
        nnrt.trace(lambda x: [f(x, axis) for f in (ops.argmax, ops.argmin) for axis in (0, 1)], spec)
    )
    for shape in [(70, 31), (40, 32), (600, 33), (30, 129), (9, 8161), (9, 32641), (9, 70001)]:
        x = np.full(shape, 2, dtype)
        for row in x:
            row[random.integers(shape[1], size=4)] = random.choice(get_edge_values(dtype), 4)
        x[0], x[1, -1], x[-1, 0] = 2, 101, 101
        expected = [f(x, axis) for f in (np.argmax, np.argmin) for axis in (0, 1)]
        assert all(map(np.array_equal, runtime.execute(x), expected, strict=True))


@pytest.mark.parametrize("dtype", ["int16", "float64"])
def test_short_rows_match_reference(dtype):
    functions = [reduction.sum, ops.max, reduction.cumulative_sum, ops.argmin]
    check_function(
        lambda x: [function(x, axis) for function in functions for axis in (0, 1)],
        generate_sample(dtype, 700, 3),
        threads=2,
    )


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float64"])
@pytest.mark.parametrize("shape", [(3, 5001), (40, 300)])
def test_long_rows_match_reference(dtype, shape):
    x = generate_sample(dtype, *shape)
    x[1, 7::31] = np.resize(get_edge_values(dtype), x[1, 7::31].size)
    functions = [ops.argmax, ops.argmin, ops.max, ops.min, reduction.sum]
    check_function(lambda x: [function(x, axis) for function in functions for axis in (0, 1)], x, tolerance=1e-12)


def test_empty_tensor_with_huge_axes_terminates():
    def apply_all(x, long, count):
        x = ops.broadcast_to(x[:count], (long, long, count))
        return [
            ops.softmax(x),
            ops.log_softmax(x.mT, 1),
            ops.argmax(x, 1),
            reduction.cumulative_sum(x, 1),
            ops.sort(x),
            x.mT,
        ]

    arrays = generate_sample("float32", 1), np.int64(1 << 20), np.int64(0)
    results = nnrt.Runtime(trace_function(apply_all, *arrays)).execute(arrays)
    assert [result.size for result in results] == [0] * 6
