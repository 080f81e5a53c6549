"""ONNX's tree operators against ONNX Runtime, and malformed trees."""

import numpy as np
import pytest
from onnx import numpy_helper

import nnrt
from tests.frontends.onnx.ml.models import build_model, check_operator, run_model

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TINY = float(np.finfo("f4").smallest_subnormal)
SPLITS = [-np.inf, -2, -TINY, -0.0, 0.0, TINY, 0.5, 1, 2, 3, 40, np.inf, np.nan]


def generate_rows(dtype="float32"):
    values = [*SPLITS, 0.5 + 1e-12, 1 - 1e-12, 1e-320, -1e-320, 1e300] if dtype == "float64" else SPLITS
    return np.random.default_rng(0).choice(values, (200, 3)).astype(dtype)


def generate_attributes(prefix, targets, seed=0, low_weight=-1.0):
    """Return six complete trees of depth 3, whose leaves have a weight for each of `targets`."""
    rng, node_ids, leaf_ids = np.random.default_rng(seed), np.tile(np.arange(15), 6), np.arange(7, 15)
    is_branch, weight_count = node_ids < 7, 6 * 8 * len(targets)
    return {
        "nodes_treeids": np.repeat(np.arange(6), 15),
        "nodes_nodeids": node_ids,
        "nodes_featureids": rng.integers(0, 3, 90),
        "nodes_modes": np.where(is_branch, rng.choice(MODES, 90), "LEAF").tolist(),
        "nodes_values": rng.choice(SPLITS, 90),
        "nodes_truenodeids": (2 * node_ids + 1) * is_branch,
        "nodes_falsenodeids": (2 * node_ids + 2) * is_branch,
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 90),
        f"{prefix}_treeids": np.repeat(np.arange(6), 8 * len(targets)),
        f"{prefix}_nodeids": np.tile(np.repeat(leaf_ids, len(targets)), 6),
        f"{prefix}_ids": np.resize(targets, weight_count),
        f"{prefix}_weights": rng.uniform(low_weight, 0.16, weight_count),
    }


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", range(3))
def test_every_mode_handles_nan_infinities_and_subnormals(dtype, seed):
    check_operator(
        "TreeEnsembleRegressor", generate_rows(dtype), n_targets=1, **generate_attributes("target", [0], seed)
    )


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_leave_a_target_without_weights_at_zero(aggregate):
    attributes = generate_attributes("target", [0, 2]) | {"base_values": [1.0, 0.0, 3.0]}
    check_operator("TreeEnsembleRegressor", generate_rows(), n_targets=3, aggregate_function=aggregate, **attributes)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"])
def test_multiclass_scores_are_transformed(transform):
    attributes = generate_attributes("class", [0, 1, 3], low_weight=0) | {"classlabels_strings": list("dacb")}
    check_operator("TreeEnsembleClassifier", generate_rows(), post_transform=transform, tolerance=1e-3, **attributes)


@pytest.mark.parametrize(
    ("transform", "low_weight", "base"),
    [("NONE", 0, {}), ("NONE", -0.2, {}), ("SOFTMAX", -0.2, {}), ("LOGISTIC", -0.2, {"base_values": [0.1]})],
)
def test_binary_classifier_derives_the_negative_class(transform, low_weight, base):
    attributes = generate_attributes("class", [0], low_weight=low_weight) | base
    check_operator(
        "TreeEnsembleClassifier", generate_rows(), classlabels_int64s=[7, -3], post_transform=transform, **attributes
    )


def test_two_classes_with_a_score_each_choose_the_higher():
    x, attributes = generate_rows(), generate_attributes("class", [0, 1], low_weight=0)
    labels, scores = run_model(build_model("TreeEnsembleClassifier", [x], classlabels_int64s=[7, 9], **attributes), [x])
    np.testing.assert_array_equal(labels, np.where(scores[:, 1] > scores[:, 0], 9, 7))


def test_double_thresholds_and_integer_features():
    attributes = generate_attributes("target", [0]) | {"n_targets": 1}
    integers = np.random.default_rng(0).integers(-3, 5, (50, 3))
    check_operator("TreeEnsembleClassifier", integers, classlabels_int64s=[0, 1], **generate_attributes("class", [0]))
    attributes["nodes_values_as_tensor"] = numpy_helper.from_array(attributes.pop("nodes_values") + 1e-12)
    check_operator("TreeEnsembleRegressor", generate_rows("float64"), **attributes)


@pytest.mark.parametrize("nan_position", [None, 0, 3])
def test_chain_of_equality_tests_is_a_categorical_split(nan_position):
    categories = [3.0, 40.0, -2.0, 3.0, np.nan, 0.0, 2.0]
    check_operator(
        "TreeEnsembleRegressor",
        generate_rows(),
        n_targets=1,
        nodes_treeids=[0] * 9,
        nodes_nodeids=range(9),
        nodes_featureids=[1] * 6 + [2, 0, 0],
        nodes_modes=["BRANCH_EQ"] * 7 + ["LEAF"] * 2,
        nodes_values=[*categories, 0.0, 0.0],
        nodes_truenodeids=[8] * 7 + [0, 0],
        nodes_falsenodeids=[*range(1, 8), 0, 0],
        nodes_missing_value_tracks_true=[int(index == nan_position) for index in range(9)],
        target_treeids=[0, 0],
        target_nodeids=[7, 8],
        target_ids=[0, 0],
        target_weights=[1.0, 2.0],
    )


def make_membership_attributes(dtype="float32"):
    return {
        "opset": 5,
        "n_targets": 2,
        "tree_roots": [0, 3],
        "nodes_modes": numpy_helper.from_array(np.uint8([6, 1, 6, 6])),
        "nodes_featureids": [0, 1, 2, 1],
        "nodes_splits": numpy_helper.from_array(np.array([0, 0.5, 0, 0], dtype)),
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5],
        "nodes_falseleafs": [0, 1, 1, 1],
        "nodes_missing_value_tracks_true": [0, 1, 1, 0],
        "membership_values": numpy_helper.from_array(np.array([1, 3, 40, np.nan, 2, np.nan, 0, -2, np.nan], dtype)),
        "leaf_targetids": [0, 1, 0, 1, 1, 0],
        "leaf_weights": numpy_helper.from_array(np.array([1, 2, 4, 8, 16, 32], dtype)),
    }


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensemble_tests_set_membership(dtype, aggregate):
    x = np.random.default_rng(0).choice([-2, 0, 1, 2, 3, 4, 40, np.nan], (100, 3)).astype(dtype)
    check_operator("TreeEnsemble", x, aggregate_function=aggregate, **make_membership_attributes(dtype))


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("nodes_truenodeids", 3, 0, "has a cycle"),
        ("nodes_falsenodeids", 20, 5, "has a cycle"),
        ("nodes_falsenodeids", 16, 15, "tree 1 has no node 15"),
        ("nodes_truenodeids", 0, -1, "tree 0 has no node -1"),
        ("nodes_truenodeids", 0, 1 << 32, "tree 0 has no node"),
        ("nodes_nodeids", 14, 13, "two nodes with the ID 13"),
        ("nodes_featureids", 0, -1, "nodes_featureids.*got -1"),
        ("nodes_featureids", 0, 3, "need 4 features"),
        ("nodes_modes", 0, "BRANCH", "nodes_modes.*got 'BRANCH'"),
        ("nodes_modes", slice(1), [], "expected 89 values, got 90"),
        ("target_ids", 0, 1, "target_ids.*got 1"),
        ("target_treeids", 0, 6, "tree 6 has no node 7"),
    ],
)
def test_malformed_node_lists_are_errors(name, index, value, message):
    x, attributes = generate_rows(), generate_attributes("target", [0])
    attributes[name][index] = value
    with pytest.raises(nnrt.Error, match=message):
        run_model(build_model("TreeEnsembleRegressor", [x], n_targets=1, **attributes), [x])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_trueleafs": [0, 0, 1, 1]}, "has a cycle"),
        ({"nodes_truenodeids": [1, 0, 2, 6]}, "nodes_truenodeids.*got 6"),
        ({"tree_roots": [4]}, "tree_roots.*got 4"),
        ({"n_targets": 1 << 40}, "n_targets"),
        ({"nodes_modes": numpy_helper.from_array(np.uint8([6, 6, 6, 6]))}, "expected 4 sets, got 3"),
    ],
)
def test_malformed_tree_ensemble_is_an_error(change, message):
    x = generate_rows()
    with pytest.raises(nnrt.Error, match=message):
        run_model(build_model("TreeEnsemble", [x], **make_membership_attributes() | change), [x])
