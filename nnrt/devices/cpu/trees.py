"""Packs a tree ensemble into the tables of its kernel, which docs/internals/trees.md describes."""

from typing import NamedTuple

import numpy as np

from nnrt.backend.lowering_context import LoweringContext
from nnrt.errors import UnsupportedError
from nnrt.executor.memory import round_up
from nnrt.graph import dims
from nnrt.ir.operations.trees import TreeEnsembleAttributes, Trees
from nnrt.kernels import LANES
from nnrt.kernels.trees import (
    GROUP_SIZE,
    KEY_BYTES,
    KEY_OFFSET,
    LOW_CHILD,
    MAX_SMALL_LEAF_COUNT,
    RECORD_SIZE,
    THRESHOLD,
    TOP_LEVEL_COUNT,
    VALUE_OFFSET,
)
from nnrt.target.thresholds import thresholds

# Keys are computed as signed integers here. Flipping the sign bit gives the kernel's unsigned keys.
_MIN_KEY, _MAX_KEY = np.int32(np.iinfo(np.int32).min), np.int32(np.iinfo(np.int32).max)

# The time of the vectorized top levels and of one scalar level, in units of one branch of a small tree.
_TOP_LEVELS_COST, _STEP_COST = 8, 7


class _Keys(NamedTuple):
    """How features become keys, and what each branch compares."""

    columns: np.ndarray
    boundaries: np.ndarray
    column_indices: np.ndarray
    thresholds: np.ndarray


def _assign_keys(trees: Trees) -> _Keys:
    # Leaves read column 0, so it must exist even if there is no branch.
    codes = 2 * trees.features + trees.is_nan_low
    codes, column_indices = np.unique(codes, return_inverse=True) if codes.size else (np.zeros(1, int), codes)
    columns = np.zeros((len(codes), 4), np.int32)
    columns[:, 0], columns[:, 1] = codes // 2, np.where(codes % 2, _MIN_KEY, _MAX_KEY) ^ _MIN_KEY
    if trees.thresholds.dtype == np.float32:
        bits = trees.thresholds.view(np.int32)
        keys, boundaries = np.where(bits < 0, -(bits & _MAX_KEY), bits), np.zeros(0)
    else:
        values, ranks = np.unique(trees.thresholds, return_inverse=True)
        pairs, keys = np.unique(column_indices * len(values) + ranks, return_inverse=True)
        starts = np.searchsorted(pairs, np.arange(len(codes) + 1) * len(values))
        columns[:, 2], columns[:, 3] = starts[:-1], np.diff(starts)
        keys, boundaries = keys - starts[column_indices], values[pairs % len(values)] if values.size else np.zeros(1)
    return _Keys(columns, boundaries, column_indices, np.where(np.isnan(trees.thresholds), _MIN_KEY, keys))


def _pack_nodes(trees: Trees, keys: _Keys) -> tuple[np.ndarray, np.ndarray]:
    """Return the node table and the node of each root. Record i holds the two children of branch i."""
    references = np.concatenate([trees.children.ravel(), trees.roots, trees.roots[: len(trees.roots) % 2]])
    slots = np.arange(len(references))
    nodes = slots // 2 * RECORD_SIZE + slots % 2
    if max(len(references) * RECORD_SIZE, trees.leaf_values.size) > _MAX_KEY:
        raise UnsupportedError(f"a tree ensemble of {len(references)} nodes exceeds the range of int32 offsets")
    table = np.empty((len(references) // 2, RECORD_SIZE), np.int32)
    branches = references.clip(-1)  # -1 selects the entry that is appended for leaves.
    for offset, values in (
        (THRESHOLD, np.concatenate([keys.thresholds, [_MAX_KEY]])[branches] ^ _MIN_KEY),
        (KEY_OFFSET, np.concatenate([keys.column_indices, [0]])[branches] * KEY_BYTES),
        (LOW_CHILD, np.where(references < 0, nodes, references * RECORD_SIZE)),
        (VALUE_OFFSET, (~references).clip(0) * trees.leaf_values.shape[1]),
    ):
        table[:, offset : offset + 2] = values.reshape(-1, 2)
    return table.ravel(), nodes[trees.children.size :][: len(trees.roots)]


def _pack_top_levels(table: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Return the first levels of each tree as a complete binary tree, in which a leaf is both of its own children."""
    levels = [roots[:, None]] * 2  # Entry 0 is unused.
    for _ in range(TOP_LEVEL_COUNT - 1):
        low = table[levels[-1] + LOW_CHILD]
        levels.append(np.stack([low, low + (low != levels[-1])], -1).reshape(len(roots), 2 * low.shape[1]))
    nodes = np.concatenate(levels, 1)
    return np.stack([table[nodes + THRESHOLD] ^ _MIN_KEY, table[nodes + KEY_OFFSET], table[nodes + LOW_CHILD]], 1)


def _pack_small_trees(trees: Trees, table: np.ndarray, roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tables and the branch counts of the trees that are faster to evaluate in full than to descend."""
    leaf_counts = np.ones(len(trees.children) + 1, np.int64)  # The last entry stands for every leaf.
    for level in reversed(trees.levels):
        leaf_counts[level] = leaf_counts[trees.children[level].clip(-1)].sum(1).clip(max=_MAX_KEY)
    branch_counts = leaf_counts[trees.roots.clip(-1)] - 1
    descent_costs = _TOP_LEVELS_COST + _STEP_COST * (trees.depths - TOP_LEVEL_COUNT).clip(0)
    branch_counts *= (branch_counts < MAX_SMALL_LEAF_COUNT) & (branch_counts < descent_costs)
    packed, owners = np.zeros((len(roots), 4, MAX_SMALL_LEAF_COUNT), np.int32), np.flatnonzero(branch_counts)
    nodes, first_leaves = roots[owners], np.zeros(len(owners), np.int64)
    while nodes.size:
        is_leaf = table[nodes + LOW_CHILD] == nodes
        packed[owners[is_leaf], 3, first_leaves[is_leaf]] = nodes[is_leaf]
        owners, nodes, first_leaves = owners[~is_leaf], nodes[~is_leaf], first_leaves[~is_leaf]
        low_children = table[nodes + LOW_CHILD]
        low_counts = leaf_counts[trees.children[low_children // RECORD_SIZE, 0].clip(-1)]
        masks = ((1 << low_counts) - 1) << first_leaves
        fields = table[nodes + THRESHOLD] ^ _MIN_KEY, table[nodes + KEY_OFFSET], masks
        packed[owners, :3, first_leaves + low_counts - 1] = np.stack(fields, 1)
        owners, nodes = np.tile(owners, 2), np.concatenate([low_children, low_children + 1])
        first_leaves = np.concatenate([first_leaves, first_leaves + low_counts])
    return packed, branch_counts.astype(np.int32)


def select_tree_ensemble(context: LoweringContext) -> None:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    attributes = context.operation.get_attributes(TreeEnsembleAttributes)
    trees = attributes["trees"]
    tree_count, leaf_size, keys = len(trees.roots), trees.leaf_values.shape[1], _assign_keys(trees)
    table, roots = _pack_nodes(trees, keys)
    small_trees, small_branch_counts = _pack_small_trees(trees, table, roots)
    padded_tree_count, total_depth = round_up(tree_count, GROUP_SIZE), int(trees.depths.sum())
    padded_roots, depths = (np.resize(array, padded_tree_count).astype(np.int32) for array in (roots, trees.depths))
    row_stride = 1 if leaf_size == 1 else round_up(leaf_size, LANES)
    row_bytes = (len(keys.columns) + 1) * table.itemsize + max(row_stride, trees.target_count) * x.dtype.itemsize
    block_group_count = max(thresholds.tree_block_bytes // (row_bytes * GROUP_SIZE), 1)
    block_row_count = GROUP_SIZE * dims.clamp(dims.ceil_divide(x.shape[0], GROUP_SIZE), 1, block_group_count)
    scratch_bytes = block_row_count * row_bytes + padded_tree_count * table.itemsize
    context.emit_call(
        "evaluate_trees",
        work=x.shape[0] * (total_depth + tree_count * leaf_size),
        x=context.get_dense_view(x),
        result=context.allocate_result(result),
        is_double=x.dtype == np.float64,
        is_maximum=attributes["function"] == "max",
        row_count=x.shape[0],
        feature_count=x.shape[1],
        target_count=trees.target_count,
        leaf_size=leaf_size,
        columns=keys.columns,
        column_count=len(keys.columns),
        boundaries=keys.boundaries,
        roots=padded_roots,
        depths=depths,
        group_depths=depths.reshape(-1, GROUP_SIZE).max(1),
        first_trees=np.searchsorted(trees.targets, np.arange(trees.target_count + 1)).astype(np.int32),
        top_levels=_pack_top_levels(table, roots),
        small_trees=small_trees,
        small_branch_counts=small_branch_counts,
        tree_count=tree_count,
        total_depth=total_depth,
        nodes=table,
        leaf_values=np.pad(trees.leaf_values.ravel(), (0, LANES)),
        block_row_count=block_row_count,
        row_stride=row_stride,
        scratch=context.allocate_scratch(scratch_bytes * context.thread_count),
        scratch_bytes=scratch_bytes,
    )
