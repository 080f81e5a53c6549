"""Lowers TreeEnsemble, and its predecessors TreeEnsembleClassifier and TreeEnsembleRegressor."""

import itertools

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.operators.ml.common import (
    POST_TRANSFORMS,
    convert_result,
    get_class_labels,
    get_floats,
    get_integers,
    get_post_transform,
    require_length,
    take_constants,
    to_feature_matrix,
    transform_binary_scores,
    transform_scores,
)
from nnrt.frontends.onnx.operators.ml.tree_conversion import Branches, Mode, Weights, convert_trees, require_indices
from nnrt.frontends.onnx.schemas import ML
from nnrt.frontends.onnx.values import Value
from nnrt.graph import dims
from nnrt.ir.builder import emit
from nnrt.ir.tensor import Tensor

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # In the order of TreeEnsemble's enumeration.
_MAX_TARGET_COUNT = 1 << 24
_LEAF, _UNKNOWN_MODE = -1, -2
_MODES_BY_NAME = {mode.name: int(mode) for mode in Mode if mode != Mode.BRANCH_MEMBER} | {"LEAF": _LEAF}


def _get_columns(node: Node, length: int, *names: str) -> list[np.ndarray]:
    """Return the integer attributes `names`, each of which must have `length` values."""
    columns = [get_integers(node, name) for name in names]
    for name, column in zip(names, columns, strict=True):
        require_length(name, column, length)
    return columns


def _get_nan_directions(node: Node, node_count: int) -> np.ndarray:
    flags = get_integers(node, "nodes_missing_value_tracks_true")
    require_length("nodes_missing_value_tracks_true", flags, node_count, 0)
    return flags == 1 if flags.size else np.zeros(node_count, bool)


def _require_target_count(count: int) -> None:
    if not 0 < count <= _MAX_TARGET_COUNT:
        raise ModelError(f"attribute 'n_targets': expected 1 to {_MAX_TARGET_COUNT}, got {count}")


class _NodeIndex:
    """Finds the position of a node in the attribute lists from its tree ID and node ID."""

    def __init__(self, tree_ids: np.ndarray, node_ids: np.ndarray) -> None:
        require_indices("nodes_treeids", tree_ids, dims.MAX_SIZE)
        require_indices("nodes_nodeids", node_ids, dims.MAX_SIZE)
        keys = tree_ids << 32 | node_ids
        self._order = np.argsort(keys, kind="stable")
        self._keys = np.concatenate([keys[self._order], [dims.INT64_MAX]])
        if (repeated := self._order[np.diff(self._keys) == 0]).size:
            raise ModelError(f"tree {tree_ids[repeated[0]]} has two nodes with the ID {node_ids[repeated[0]]}")

    def find_positions(self, name: str, tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        keys = tree_ids << 32 | node_ids
        ranks = np.searchsorted(self._keys, keys)
        if (missing := np.flatnonzero((self._keys[ranks] != keys) | ((tree_ids | node_ids) >> 31 != 0))).size:
            raise ModelError(f"attribute {name!r}: tree {tree_ids[missing[0]]} has no node {node_ids[missing[0]]}")
        return self._order[ranks]


def _read_node_lists(node: Node, prefix: str, target_count: int) -> tuple[np.ndarray, Branches, Weights]:
    """Read the trees of the older operators. `prefix` starts the names of the attributes for the leaves' weights."""
    mode_names = node.get("nodes_modes", ())
    modes = np.fromiter(map(_MODES_BY_NAME.get, mode_names, itertools.repeat(_UNKNOWN_MODE)), np.int64)
    if (unknown := np.flatnonzero(modes == _UNKNOWN_MODE)).size:
        raise ModelError(f"attribute 'nodes_modes': expected {list(_MODES_BY_NAME)}, got {mode_names[unknown[0]]!r}")
    tree_ids, node_ids, features, true_ids, false_ids = _get_columns(
        node, len(modes), *(f"nodes_{name}ids" for name in ("tree", "node", "feature", "truenode", "falsenode"))
    )
    values, is_branch, index = get_floats(node, "nodes_values"), modes != _LEAF, _NodeIndex(tree_ids, node_ids)
    require_length("nodes_values", values, len(modes))
    references = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    children = [
        references[index.find_positions(name, tree_ids[is_branch], ids[is_branch])]
        for name, ids in (("nodes_truenodeids", true_ids), ("nodes_falsenodeids", false_ids))
    ]
    branches = Branches(
        modes[is_branch],
        features[is_branch],
        values[is_branch],
        _get_nan_directions(node, len(modes))[is_branch],
        np.stack(children, 1),
        member_branches=np.zeros(0, np.int64),
        members=np.zeros(0),
    )

    weights = get_floats(node, f"{prefix}_weights")
    targets, *ids = _get_columns(node, len(weights), f"{prefix}_ids", f"{prefix}_treeids", f"{prefix}_nodeids")
    require_indices(f"{prefix}_ids", targets, target_count)
    leaves = ~references[index.find_positions(f"{prefix}_nodeids", *ids)]
    is_leaf = leaves >= 0  # Old converters also gave weights to branches, which ONNX Runtime ignores.
    leaf_count = len(modes) - len(branches.modes)
    roots = references[np.sort(np.unique(tree_ids, return_index=True)[1])]  # Each tree's first node.
    return roots, branches, Weights(leaves[is_leaf], targets[is_leaf], weights[is_leaf], leaf_count, target_count)


def _emit_ensemble(x: Tensor, roots: np.ndarray, branches: Branches, weights: Weights, aggregate: str) -> Tensor:
    sign, is_sum = -1 if aggregate == "MIN" else 1, aggregate in ("SUM", "AVERAGE")
    trees = convert_trees(roots, branches, weights._replace(values=sign * weights.values), x.dtype, is_sum)
    totals = emit("tree_ensemble", x, trees=trees, function="sum" if is_sum else "max")
    if is_sum:
        return totals / max(len(roots), 1) if aggregate == "AVERAGE" else totals
    return ops.where(totals == -np.inf, 0, sign * totals)  # A target that no leaf contributed to is zero.


def _add_base_values(scores: Tensor, base_values: np.ndarray) -> Tensor:
    return scores + base_values.astype(scores.dtype) if base_values.any() else scores


@register_lowering("TreeEnsembleRegressor", domain=ML)
def _lower_tree_regressor(node: Node, x: Tensor) -> Tensor:
    target_count, base_values = node["n_targets"], get_floats(node, "base_values")
    _require_target_count(target_count)
    require_length("base_values", base_values, 0, target_count)
    aggregate = node.get_option("aggregate_function", _AGGREGATES, "SUM")
    scores = _emit_ensemble(to_feature_matrix(x), *_read_node_lists(node, "target", target_count), aggregate)
    return convert_result(node, transform_scores(_add_base_values(scores, base_values), get_post_transform(node)))


@register_lowering("TreeEnsembleClassifier", domain=ML)
def _lower_tree_classifier(node: Node, x: Tensor) -> list[Value]:
    labels, base_values = get_class_labels(node, "classlabels_int64s"), get_floats(node, "base_values")
    roots, branches, weights = _read_node_lists(node, "class", len(labels))
    x, transform = to_feature_matrix(x), get_post_transform(node)
    # Converters write a binary classifier's one score, that of the positive class, as class 0.
    has_one_score = len(labels) == 2 and not weights.targets.any()
    require_length("base_values", base_values, 0, len(labels), 1 if len(labels) == 2 else 0)
    if has_one_score:
        scores = _emit_ensemble(x, roots, branches, weights._replace(target_count=1), "SUM")
        scores = _add_base_values(scores, base_values[:1])
        is_probability = transform != "LOGISTIC" and bool((weights.values >= 0).all())
        classes = (scores[:, 0] > (0.5 if is_probability else 0)).astype(np.int64)
        scores = transform_binary_scores(scores, transform, is_probability)
    else:
        scores = _add_base_values(_emit_ensemble(x, roots, branches, weights, "SUM"), base_values)
        classes, scores = ops.argmax(scores, axis=1), transform_scores(scores, transform)
    return [take_constants(node, labels, classes), convert_result(node, scores)]


def _read_branch_lists(node: Node, leaf_count: int) -> Branches:
    modes = get_integers(node, "nodes_modes")
    children = []
    for side in ("true", "false"):
        indices, is_leaf = _get_columns(node, len(modes), f"nodes_{side}nodeids", f"nodes_{side}leafs")
        require_indices(f"nodes_{side}nodeids", indices[is_leaf == 0], len(modes))
        require_indices(f"nodes_{side}nodeids", indices[is_leaf != 0], leaf_count)
        children.append(np.where(is_leaf, ~indices, indices))
    (features,), splits = _get_columns(node, len(modes), "nodes_featureids"), get_floats(node, "nodes_splits")
    require_length("nodes_splits", splits, len(modes))
    members, member_branches = get_floats(node, "membership_values"), np.flatnonzero(modes == Mode.BRANCH_MEMBER)
    is_delimiter = np.isnan(members)
    set_count = np.count_nonzero(is_delimiter[:-1]) + bool(members.size)
    if set_count != len(member_branches):
        raise ModelError(f"attribute 'membership_values': expected {len(member_branches)} sets, got {set_count}")
    owners = member_branches[np.cumsum(is_delimiter)[~is_delimiter]]
    is_nan_true = _get_nan_directions(node, len(modes))
    return Branches(modes, features, splits, is_nan_true, np.stack(children, 1), owners, members[~is_delimiter])


@register_lowering("TreeEnsemble", domain=ML)
def _lower_tree_ensemble(node: Node, x: Tensor) -> Tensor:
    values, roots, target_count = get_floats(node, "leaf_weights"), get_integers(node, "tree_roots"), node["n_targets"]
    (targets,), branches = _get_columns(node, len(values), "leaf_targetids"), _read_branch_lists(node, len(values))
    _require_target_count(target_count)
    require_indices("leaf_targetids", targets, target_count)
    require_indices("tree_roots", roots, len(branches.modes))
    weights = Weights(np.arange(len(values)), targets, values, len(values), target_count)
    aggregate = node.map_attribute("aggregate_function", dict(enumerate(_AGGREGATES)), 1)
    scores = _emit_ensemble(to_feature_matrix(x), roots, branches, weights, aggregate)
    transform = node.map_attribute("post_transform", dict(enumerate(POST_TRANSFORMS)), 0)
    return transform_scores(scores, transform).astype(x.dtype)
