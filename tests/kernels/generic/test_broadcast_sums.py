"""Rewritten reductions over broadcast arithmetic change the plan and match the NumPy reference."""

import pytest

import nnrt
from nnrt import ops
from tests.support import check_function, generate_normal, list_kernels, skip_passes


def find_nearest_centres(points, centres):
    return ops.square(points[:, None] - centres).sum(-1).argmin(1)


def compute_forces(points, _):
    differences = points[None] - points[:, None]
    return (differences / (ops.square(differences).sum(-1, keepdims=True) + 1)).sum(1)


def find_farthest_point(points, centres):
    return nnrt.fori_loop(0, 3, lambda _, c: points[ops.abs(points - c).max(-1).argmax()], centres[0])


def compute_log_sum_exp(x, axis):
    max_value = x.max(axis, keepdims=True)
    return ops.log(ops.exp(x - max_value).sum(axis, keepdims=True)) + max_value


CASES = {
    "distances": ("transpose_broadcast", find_nearest_centres, generate_normal(70, 3), generate_normal(5, 3)),
    "forces": ("transpose_broadcast", compute_forces, generate_normal(37, 2), generate_normal(1)),
    "farthest": ("transpose_broadcast", find_farthest_point, generate_normal(99, 3), generate_normal(2, 3)),
    "product": (
        "replace_sum_with_matmul",
        lambda x, v: (v * x).sum(-1),
        generate_normal(9, 4, 50),
        generate_normal(1, 50),
    ),
    "batched product": (
        "replace_sum_with_matmul",
        lambda x, v: (x * v).sum(2),
        generate_normal(3, 21, 50),
        generate_normal(3, 1, 50),
    ),
    "weighted rows": (
        "replace_sum_with_matmul",
        lambda x, v: (x * v).sum(0),
        generate_normal(30, 3, 21),
        generate_normal(30, 1, 1),
    ),
    "batched weights": (
        "replace_sum_with_matmul",
        lambda x, v: (x * v).sum(1),
        generate_normal(3, 21, 50),
        generate_normal(3, 21, 1),
    ),
    "rows": ("fuse_exponential_sum", lambda x: compute_log_sum_exp(x, 1), 50 * generate_normal(7, 33)),
    "columns": ("fuse_exponential_sum", lambda x: compute_log_sum_exp(x, 0), 50 * generate_normal(7, 33)),
    "planes": ("fuse_exponential_sum", lambda x: compute_log_sum_exp(x, (0, 2)), 50 * generate_normal(7, 3, 33)),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_rule_changes_plan_and_preserves_results(case):
    rule, function, *arrays = case
    with skip_passes(rule):
        baseline = check_function(function, *arrays)
    fast = check_function(function, *arrays)
    assert (list_kernels(fast), fast.plan().offsets) != (list_kernels(baseline), baseline.plan().offsets)
    check_function(function, *arrays, symbolic=True)
