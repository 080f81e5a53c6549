"""Converts ONNX's decision trees to `Trees`, whose only test is `feature <= threshold`. Nothing loops over nodes."""

import enum
from typing import Any, NamedTuple

import numpy as np

from nnrt.errors import ModelError
from nnrt.ir.operations.trees import Trees, sort_branches
from nnrt.limits import limits

_MAX_INDEX = np.iinfo(np.int32).max


class Mode(enum.IntEnum):
    """The test of a node, numbered as in TreeEnsemble."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


class Branches(NamedTuple):
    """The interior nodes. A reference is a branch's index, or ~index for a leaf, and is in range."""

    modes: np.ndarray
    features: np.ndarray
    values: np.ndarray
    is_nan_true: np.ndarray
    children: np.ndarray
    """References of shape (branches, 2): the true child, and the false child."""
    member_branches: np.ndarray
    """For each of `members`, the BRANCH_MEMBER node whose set it belongs to."""
    members: np.ndarray


class Weights(NamedTuple):
    """The contributions of the leaves to the targets. A leaf may have any number of them."""

    leaves: np.ndarray
    targets: np.ndarray
    values: np.ndarray
    leaf_count: int
    target_count: int


class _Comparisons(NamedTuple):
    """The fields of `Trees` that describe its branches."""

    features: np.ndarray
    thresholds: np.ndarray
    is_nan_low: np.ndarray
    children: np.ndarray


def require_indices(name: str, indices: np.ndarray, size: int) -> None:
    if (invalid := indices[(indices < 0) | (indices >= size)]).size:
        raise ModelError(f"attribute {name!r}: expected indices in [0, {size}), got {invalid[0]}")


def convert_trees(roots: np.ndarray, branches: Branches, weights: Weights, dtype: np.dtype[Any], is_sum: bool) -> Trees:
    """Return trees for features of `dtype`. Unless `is_sum`, a leaf's value is -inf for a target that it lacks."""
    require_indices("nodes_featureids", branches.features, _MAX_INDEX)
    require_indices("nodes_modes", branches.modes, len(Mode))
    # Sorting also rejects cycles, which the steps below assume absent.
    tree_targets = _find_tree_targets(roots, branches.children, sort_branches(branches.children), weights)
    leaf_size = weights.target_count if tree_targets is None else 1
    if weights.leaf_count * leaf_size * dtype.itemsize > limits.memory_bytes:
        raise ModelError(f"{weights.leaf_count} leaves of {leaf_size} targets exceed nnrt.limits.memory_bytes")
    leaf_values = np.full((weights.leaf_count, leaf_size), 0 if is_sum else -np.inf, dtype)
    offsets = weights.leaves * leaf_size + weights.targets % leaf_size
    with np.errstate(over="ignore", invalid="ignore"):
        combine: Any = np.add if is_sum else np.fmax
        combine.at(leaf_values.reshape(-1), offsets, weights.values.astype(dtype))
        roots, comparisons = _convert_branches(roots, branches, dtype)
    targets = np.zeros(len(roots), np.int64) if tree_targets is None else tree_targets
    order = np.argsort(targets, kind="stable")
    return Trees(roots[order], *comparisons, leaf_values, targets[order], weights.target_count)


def _find_tree_targets(
    roots: np.ndarray, children: np.ndarray, levels: list[np.ndarray], weights: Weights
) -> np.ndarray | None:
    """Return the one target of each tree, or None if a tree contributes to several."""
    # The leaves follow the branches in reverse, so that a reference is an index.
    lowest, highest = (np.full(len(children) + weights.leaf_count, bound) for bound in (_MAX_INDEX, 0))
    np.minimum.at(lowest, ~weights.leaves, weights.targets)
    np.maximum.at(highest, ~weights.leaves, weights.targets)
    for level in reversed(levels):
        lowest[level], highest[level] = lowest[children[level]].min(1), highest[children[level]].max(1)
    return None if (lowest[roots] < highest[roots]).any() else highest[roots]


def _round_down(values: np.ndarray, dtype: np.dtype[Any], is_strict: Any) -> np.ndarray:
    """Return the largest number of `dtype` that is at most each value, or less where `is_strict`. NaN if none is."""
    rounded = values.astype(dtype)
    previous = np.where(rounded == -np.inf, np.nan, np.nextafter(rounded, -np.inf))
    return np.where((rounded > values) | ((rounded == values) & is_strict), previous, rounded)


def _convert_branches(roots: np.ndarray, branches: Branches, dtype: np.dtype[Any]) -> tuple[np.ndarray, _Comparisons]:
    modes = branches.modes
    is_negated = np.isin(modes, (Mode.BRANCH_GTE, Mode.BRANCH_GT, Mode.BRANCH_NEQ))
    thresholds = _round_down(branches.values, dtype, np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE)))
    comparisons = _Comparisons(
        branches.features,
        np.where(is_negated & np.isnan(branches.values), np.inf, thresholds),  # No feature exceeds NaN.
        (branches.is_nan_true | (modes == Mode.BRANCH_NEQ)) != is_negated,
        np.where(is_negated[:, None], branches.children[:, ::-1], branches.children),
    )
    if not (is_set := modes >= Mode.BRANCH_EQ).any():
        return roots, comparisons
    equalities = np.flatnonzero(is_set & (modes != Mode.BRANCH_MEMBER))
    owners = np.concatenate([equalities, branches.member_branches])
    members = np.concatenate([branches.values[equalities], branches.members])
    return _expand_sets(roots, comparisons, is_set, owners, members)


def _merge_set_chains(roots: np.ndarray, comparisons: _Comparisons, is_set: np.ndarray) -> np.ndarray:
    """Return, for each branch, the first of the chain of membership tests that it belongs to.

    Converters write a categorical split as a chain of equality tests with one true child. Each chain's first branch
    is updated in place to stand for all of it.
    """
    features, _, is_nan_member, children = comparisons
    references = np.concatenate([roots, children.ravel()])
    parent_counts = np.bincount(references[references >= 0], minlength=len(children))
    parents = np.flatnonzero(is_set & (children[:, 1] >= 0))
    following = children[parents, 1]
    is_linked = is_set[following] & (parent_counts[following] == 1) & (features[following] == features[parents])
    is_linked &= children[following, 0] == children[parents, 0]
    heads = np.arange(len(children))
    heads[following[is_linked]] = parents[is_linked]
    while not np.array_equal(heads, jumped := heads[heads]):
        heads = jumped
    tails = np.setdiff1d(np.flatnonzero(is_set), parents[is_linked])
    children[heads[tails], 1] = children[tails, 1]
    is_nan_member[heads[is_nan_member]] = True
    return heads


def _expand_sets(
    roots: np.ndarray, comparisons: _Comparisons, is_set: np.ndarray, owners: np.ndarray, members: np.ndarray
) -> tuple[np.ndarray, _Comparisons]:
    """Replace each membership test, whose low child is for members, with a binary search for the member's interval."""
    heads = _merge_set_chains(roots, comparisons, is_set)
    features, thresholds, is_nan_low, children = comparisons
    sets = np.unique(heads[is_set])
    is_number = ~np.isnan(members)
    empty_sets = np.setdiff1d(sets, heads[owners[is_number]])  # Each gets the member NaN, whose interval is empty.
    owners = np.concatenate([heads[owners[is_number]], empty_sets])
    members = np.concatenate([members[is_number], np.full(len(empty_sets), np.nan)])
    order = np.lexsort((members, owners))
    owners, members = owners[order], members[order]
    is_distinct = np.concatenate([[True], (owners[1:] != owners[:-1]) | (members[1:] != members[:-1])])
    owners, members = owners[is_distinct], members[is_distinct]
    # The intervals between consecutive boundaries are alternately outside and inside a set.
    boundaries = _round_down(members[:, None], thresholds.dtype, np.array([True, False])).ravel()
    owners = np.repeat(owners, 2)
    starts, ends = np.searchsorted(owners, sets), np.searchsorted(owners, sets, "right")
    is_nan_below = np.ones(len(boundaries), bool)  # NaN ends in the first interval, or in the second if it is a member.
    is_nan_below[starts] = ~is_nan_low[sets]

    is_kept, first_search = ~is_set, np.count_nonzero(~is_set)
    new_indices = np.cumsum(is_kept) - 1
    new_indices[sets] = first_search + (starts + ends) // 2

    def renumber_references(references: np.ndarray) -> np.ndarray:
        return np.where(references < 0, references, new_indices[references.clip(0)])

    children, search_children = renumber_references(children), np.empty((len(boundaries), 2), np.int64)
    while starts.size:
        middles = (starts + ends) // 2
        starts, ends = np.stack([starts, middles + 1], 1), np.stack([middles, ends], 1)
        outcomes = children[owners[middles, None], 1 - starts % 2]
        search_children[middles] = np.where(starts < ends, first_search + (starts + ends) // 2, outcomes)
        starts, ends = starts[starts < ends], ends[starts < ends]
    kept = features[is_kept], thresholds[is_kept], is_nan_low[is_kept], children[is_kept]
    searches = features[owners], boundaries, is_nan_below, search_children
    return renumber_references(roots), _Comparisons(*map(np.concatenate, zip(kept, searches, strict=True)))
