"""Random ensembles of decision trees for the core operation."""

import numpy as np

from nnrt.ir.builder import emit
from nnrt.ir.operations.trees import Trees


def generate_trees(rng, dtype="float32", tree_count=21, max_depth=7, target_count=1, has_vector_leaves=False):
    """Return unbalanced trees over 5 features. Thresholds and leaves are small integers, so that sums are exact."""
    children, leaf_count = [], 0

    def grow_subtree(depth):
        nonlocal leaf_count
        if depth == max_depth or rng.random() < 0.25:
            leaf_count += 1
            return -leaf_count
        children.append([grow_subtree(depth + 1), grow_subtree(depth + 1)])
        return len(children) - 1

    roots = np.array([grow_subtree(0) for _ in range(tree_count)], np.int64)
    return Trees(
        roots,
        rng.integers(0, 5, len(children)),
        rng.integers(-4, 5, len(children)).astype(dtype),
        rng.random(len(children)) < 0.5,
        np.array(children, np.int64).reshape(-1, 2),
        rng.integers(-9, 9, (leaf_count, target_count if has_vector_leaves else 1)).astype(dtype),
        np.sort(rng.integers(0, 1 if has_vector_leaves else target_count, tree_count)),
        target_count,
    )


def generate_features(rng, row_count, dtype="float32"):
    return rng.choice([*range(-5, 6), -0.0, 0.5, np.nan, np.inf, -np.inf], (row_count, 5)).astype(dtype)


def apply_trees(x, trees, function="sum"):
    return emit("tree_ensemble", x, trees=trees, function=function)
