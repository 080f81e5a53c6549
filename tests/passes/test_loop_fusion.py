"""Loop fusion merges only small independent loops with equal trip counts."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.support import check_function, generate_normal, skip_passes


def run_recurrence(state, start, stop, step=1, seed=0):
    weights = generate_normal(state.size, state.size, seed=seed) / state.size

    def compute_iteration(carry):
        return carry[0] + step, ops.tanh(carry[1] @ weights) + carry[1] / 2 + carry[0].astype("float32")

    return nnrt.while_loop(lambda carry: carry[0] < stop, compute_iteration, (start, state))[1]


def count_loops(runtime):
    return str(runtime.plan()).count("WHILE")


@pytest.mark.parametrize("trip_count", [0, 1, 9])
@pytest.mark.parametrize(
    ("function", "loop_count"),
    [
        (
            lambda x, n: [
                run_recurrence(x, 0, n) * 2,
                run_recurrence(ops.sin(x), 0, n, seed=1),
                run_recurrence(-x, 0, n),
            ],
            1,
        ),
        (lambda x, n: [run_recurrence(run_recurrence(x, 0, n) * 2, 0, n)], 2),
        (
            lambda x, n: [
                run_recurrence(x, 0, n),
                run_recurrence(x, 1, n),
                run_recurrence(x, 1, n, 2),
                run_recurrence(x, 1, n + 1, 2),
            ],
            4,
        ),
        (lambda x, n: [run_recurrence(x, 0, n), run_recurrence(ops.tile(x, (30,)), 0, n)], 2),
        (lambda x, n: [nnrt.while_loop(lambda y: ops.sum(y) < 99, lambda y: y * y + 2, y) for y in (x, x * 9)], 2),
    ],
)
def test_only_small_independent_loops_with_equal_trip_counts_are_fused(function, loop_count, trip_count):
    with skip_passes("batch_iterations"):
        assert count_loops(check_function(function, generate_normal(4), np.int64(trip_count))) == loop_count
