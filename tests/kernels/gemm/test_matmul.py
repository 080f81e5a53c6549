"""Compares the float32 GEMM and GEMV kernels with the NumPy reference, across sizes, strides and thread counts."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.support import check_function, generate_normal, trace_function

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 25, 32, 33, 48, 50, 64, 65, 80, 100, 150)


def draw_sizes(seed, count):
    return np.random.default_rng(seed).choice(SIZES, count).tolist()


@pytest.mark.parametrize("seed", range(60))
def test_packed_gemm_matches_reference_for_random_sizes(seed):
    row_count, depth, column_count = draw_sizes(seed, 3)
    row_count = 1 if seed % 3 == 0 else row_count
    weights, bias = generate_normal(depth, column_count, seed=1), generate_normal(column_count)
    check_function(
        lambda x, residual: ops.clip(x @ weights + bias + residual, -1, 2),
        generate_normal(row_count, depth),
        generate_normal(row_count, column_count, seed=2),
    )


@pytest.mark.parametrize("seed", range(40))
def test_strided_gemm_matches_reference_for_every_layout(seed):
    row_count, depth, column_count = draw_sizes(seed, 3)
    row_count, column_count = 1 if seed % 4 == 0 else row_count, 1 if seed % 5 == 0 else column_count

    def list_layouts(x, transposed, strided):
        return [x, transposed.mT, strided[::-1, ::2]]

    def multiply_all_layouts(*operands):
        return [a @ b for a in list_layouts(*operands[:3]) for b in list_layouts(*operands[3:])]

    shapes = [shape for m, n in ((row_count, depth), (depth, column_count)) for shape in ((m, n), (n, m), (m, 2 * n))]
    check_function(
        multiply_all_layouts,
        *(generate_normal(*shape, seed=index) for index, shape in enumerate(shapes)),
        symbolic=seed % 3 == 0,
    )


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5, 2, 2), (5, 2, 2)),
        ((2, 1, 3, 13, 33), (4, 1, 33, 70)),
        ((3, 4, 1, 20), (3, 1, 20, 9)),
        ((6, 7, 20), (20, 40)),
        ((7, 20), (3, 20, 1)),
        ((3, 0), (0, 40)),
        ((2, 0, 5), (5, 3)),
        ((0, 4, 5), (0, 5, 3)),
        ((9,), (9,)),
    ],
)
def test_batch_axes_are_broadcast(a_shape, b_shape, symbolic):
    check_function(ops.matmul, generate_normal(*a_shape), generate_normal(*b_shape, seed=1), symbolic=symbolic)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("rectify", [lambda x: ops.relu(x @ generate_normal(701, 701)), lambda x: ops.relu(ops.sin(x))])
@pytest.mark.parametrize("column_scale", [1, np.inf])
def test_zero_skipping_matches_reference_for_finite_and_infinite_weights(rectify, column_scale, threads):
    weights = generate_normal(701, 630)
    weights[:, 5] *= column_scale
    for x in (generate_normal(1, 701), np.zeros((1, 701), "f4")):
        check_function(lambda x: rectify(x) @ weights, x, threads=threads)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((1, 700), (700, 1100)), ((250, 1100), (1100, 90)), ((30, 300), (300, 500)),
     ((5, 500), (500, 700)), ((9000, 70), (70, 1)),
     ((3000, 60), (60, 4)), ((6, 40, 50), (6, 50, 90))],
)  # fmt: skip
@pytest.mark.parametrize("is_constant", [False, True])
def test_gemm_is_independent_of_thread_count(a_shape, b_shape, is_constant):
    a, b = generate_normal(*a_shape), generate_normal(*b_shape)
    arrays = [a] if is_constant else [a, b]

    def multiply_matrices(a, b=b):
        return ops.relu(a @ b)

    expected = check_function(multiply_matrices, *arrays).execute(arrays)[0]
    runtime = nnrt.Runtime(trace_function(multiply_matrices, *arrays), threads=3)
    for _ in range(2):
        np.testing.assert_array_equal(runtime.execute(arrays)[0], expected)
