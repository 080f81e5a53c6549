"""The tree ensemble kernel against the NumPy reference."""

import copy

import numpy as np
import pytest

import nnrt
from nnrt.target.thresholds import override_thresholds, thresholds
from tests.reference import run_model
from tests.support import trace_function
from tests.trees import apply_trees, generate_features, generate_trees


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", ["sum", "max"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_depth": 0},
        {"tree_count": 0},
        {"max_depth": 3},
        {"max_depth": 5, "tree_count": 60},
        {"max_depth": 13, "tree_count": 5},
        {"target_count": 7, "tree_count": 9},
        {"target_count": 3, "has_vector_leaves": True},
        {"target_count": 19, "has_vector_leaves": True},
    ],
    ids=str,
)
def test_every_row_count_matches_the_reference(dtype, function, options):
    rng = np.random.default_rng(0)
    trees, x = generate_trees(rng, dtype, **options), generate_features(rng, 83, dtype)
    model = trace_function(lambda x: apply_trees(x, trees, function), x, symbolic=True)
    (expected,) = run_model(model, [x])
    with override_thresholds(copy.replace(thresholds, tree_block_bytes=2000)):
        runtime = nnrt.Runtime(model, threads=1)
        runtime.prepare(freeze=True)
    for row_count in (0, 1, 7, 8, 16, 33, 83):
        np.testing.assert_array_equal(runtime.execute(x[:row_count])[0], expected[:row_count])


@pytest.mark.parametrize("options", [{"target_count": 2}, {"target_count": 3, "has_vector_leaves": True}], ids=str)
def test_rounding_depends_on_neither_the_thread_count_nor_the_row_count(options):
    rng = np.random.default_rng(1)
    trees, x = generate_trees(rng, tree_count=100, **options), generate_features(rng, 150)
    trees = copy.replace(trees, leaf_values=rng.normal(size=trees.leaf_values.shape).astype("f4"))
    model = trace_function(lambda x: apply_trees(x, trees), x, symbolic=True)
    (expected,) = nnrt.Runtime(model, threads=1).execute(x)
    with override_thresholds(thresholds, parallel_nanoseconds=1):
        runtime = nnrt.Runtime(model, threads=3)
        for row_count in (1, 5, 150):
            np.testing.assert_array_equal(runtime.execute(x[:row_count])[0], expected[:row_count])


def test_input_with_too_few_features_is_an_error():
    trees = generate_trees(np.random.default_rng(0))
    runtime = nnrt.Runtime(nnrt.trace(lambda x: apply_trees(x, trees), nnrt.TensorSpec(shape=(1, None))))
    with pytest.raises(nnrt.Error, match="need 5 features, but the input has 4"):
        runtime.execute(np.zeros((1, 4)))
