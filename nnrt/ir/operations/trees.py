"""Ensembles of decision trees."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Operand
from nnrt.ir.builder import require
from nnrt.ir.registry import TensorType, define_operation


@dataclass(frozen=True, eq=False)
class Trees:
    """Binary decision trees, which may share subtrees. A reference is a branch's index, or ~index for a leaf."""

    roots: np.ndarray
    """A reference for each tree."""
    features: np.ndarray
    thresholds: np.ndarray
    """A row takes a branch's low child if its feature is at most the threshold, which may be NaN."""
    is_nan_low: np.ndarray
    """Whether a NaN feature takes the low child."""
    children: np.ndarray
    """References of shape (branches, 2): the low child, and the high child."""
    leaf_values: np.ndarray
    """Of shape (leaves, 1) or (leaves, target_count)."""
    targets: np.ndarray
    """For each tree, the target of its leaves' first value, in ascending order."""
    target_count: int

    @functools.cached_property
    def levels(self) -> list[np.ndarray]:
        return sort_branches(self.children)

    @functools.cached_property
    def depths(self) -> np.ndarray:
        """The number of branches on each tree's longest path."""
        depths = np.zeros(len(self.children) + 1, np.int64)  # The last entry stands for every leaf.
        for level in reversed(self.levels):
            depths[level] = depths[self.children[level].clip(-1)].max(1) + 1
        return depths[self.roots.clip(-1)]


class TreeEnsembleAttributes(TypedDict):
    trees: Trees
    function: Literal["sum", "max"]


def sort_branches(children: np.ndarray) -> list[np.ndarray]:
    """Return the branches' indices in levels, each after those of all its parents. Raise ModelError for a cycle."""
    parent_counts = np.bincount(children[children >= 0], minlength=len(children))
    levels, level = [], np.flatnonzero(parent_counts == 0)
    while level.size:
        levels.append(level)
        references = children[level]
        branches, counts = np.unique(references[references >= 0], return_counts=True)
        parent_counts[branches] -= counts
        level = branches[parent_counts[branches] == 0]
    if parent_counts.any():
        raise ModelError("a tree has a cycle: a node is its own descendant")
    return levels


def _infer_tree_ensemble(x: Operand, *, trees: Trees, function: str) -> TensorType:
    if x.ndim != 2 or x.dtype not in (np.float32, np.float64) or x.dtype != trees.thresholds.dtype:
        raise ModelError(f"expected a {trees.thresholds.dtype} matrix of features, got {x}")
    feature_count = int(trees.features.max(initial=0)) + 1
    require(x.shape[1] >= feature_count, "the trees need {} features, but the input has {}", feature_count, x.shape[1])
    return x.dtype, (x.shape[0], trees.target_count)


def _evaluate_tree_ensemble(x: np.ndarray, *, trees: Trees, function: str) -> np.ndarray:
    references = np.tile(trees.roots, (len(x), 1))
    while (is_branch := references >= 0).any():
        branches = references[is_branch]
        values = x[np.nonzero(is_branch)[0], trees.features[branches]]
        is_low = np.where(np.isnan(values), trees.is_nan_low[branches], values <= trees.thresholds[branches])
        references[is_branch] = trees.children[branches, np.where(is_low, 0, 1)]
    result = np.full((len(x), trees.target_count), 0 if function == "sum" else -np.inf, x.dtype)
    for leaves, target in zip(~references.T, trees.targets, strict=True):
        totals = result[:, target : target + trees.leaf_values.shape[1]]
        combine: Any = np.add if function == "sum" else np.fmax
        combine(totals, trees.leaf_values[leaves], out=totals)
    return result


define_operation(
    "tree_ensemble",
    _infer_tree_ensemble,
    _evaluate_tree_ensemble,
    attributes=TreeEnsembleAttributes,
    is_foldable=False,
    description="(x): for each row and target, the sum or the maximum of the leaves that the row reaches in `trees`.",
)
