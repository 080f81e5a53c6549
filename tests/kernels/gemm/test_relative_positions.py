"""Products with gathered rows of a table, and gathers from a product, equal NumPy's with less work."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from tests.kernels.conv.helpers import list_optimized_operations
from tests.support import check_function, generate_normal, list_kernels, skip_passes

DISTANCES = np.subtract.outer(np.arange(70), np.arange(72))  # A smaller gather of constants would be folded.
QUERIES = generate_normal(70, 3, 64)


def is_rule_applied(name, function, x):
    with skip_passes(name):
        unchanged = list_optimized_operations(function, x)
    return list_optimized_operations(function, x) != unchanged


@pytest.mark.parametrize(
    ("row_count", "indices", "is_hoisted"),
    [
        (8, DISTANCES.clip(-4, 3) + 4, True),
        (8, DISTANCES.clip(-4, 3), True),
        (200, DISTANCES + 100, True),
        (800, 5 * DISTANCES + 400, False),
    ],
)
def test_product_with_rows_at_constant_indices(row_count, indices, is_hoisted):
    table = generate_normal(row_count, 64)

    def multiply_rows(queries):
        return queries @ ops.take(table, indices).mT

    check_function(multiply_rows, QUERIES)
    assert is_rule_applied("hoist_product_above_take", multiply_rows, QUERIES) == is_hoisted


@pytest.mark.parametrize("symbolic", [False, True])
def test_product_with_rows_at_variable_indices_checks_bounds(symbolic):
    table, indices = generate_normal(8, 64), DISTANCES.clip(-8, 7)

    def multiply_rows(queries, indices):
        return queries.reshape(len(DISTANCES), -1, 64) @ ops.take(table, indices.reshape(len(DISTANCES), -1)).mT

    runtime = check_function(multiply_rows, QUERIES, indices, symbolic=symbolic)
    assert "gemm_batched" not in list_kernels(runtime)
    with pytest.raises(nnrt.ExecutionError):
        runtime.execute([QUERIES, np.where(DISTANCES == -71, 8, indices)])


@pytest.mark.parametrize(
    ("offset", "step", "is_narrowed"), [(71, 1, True), (200, -1, True), (370, 1, True), (220, 3, False)]
)
def test_gather_from_product_computes_only_the_columns_that_it_reads(offset, step, is_narrowed):
    def gather_scores(queries):
        scores = queries.transpose(1, 0, 2) @ generate_normal(3, 64, 440)
        return ops.take_along_axis(scores, (offset + step * DISTANCES)[None])

    check_function(gather_scores, QUERIES)
    assert is_rule_applied("drop_ungathered_columns", gather_scores, QUERIES) == is_narrowed
