"""Linear models, support vector machines, preprocessing and encoders against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import nnrt
from tests.frontends.onnx.comparison import create_onnxruntime_oracle
from tests.frontends.onnx.ml.models import build_model, check_operator, run_model
from tests.support import assert_outputs_close, generate_normal

X = generate_normal(9, 4)
INTEGERS = np.array([[0, 5, -1], [10**12, 3, 4]])
FLOATS = np.float32([[0, 5.7, np.nan], [-0.0, 3, 1e30]])
STRINGS = np.array([["a", "é", ""], ["unknown", "b", "a"]], object)


def generate_weights(count):
    return generate_normal(count).tolist()


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize(("score_count", "labels"), [(1, [4, 2]), (2, [0, 1]), (3, [5, 6, 7])])
def test_linear_models(transform, score_count, labels):
    options = {"coefficients": generate_weights(4 * score_count), "intercepts": generate_weights(score_count)}
    check_operator("LinearClassifier", X, classlabels_ints=labels, post_transform=transform, **options)
    check_operator("LinearRegressor", X, targets=score_count, post_transform=transform, **options)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regressor(kernel, one_class):
    options = {"support_vectors": generate_weights(24), "coefficients": generate_weights(6), "rho": [0.1]}
    options |= {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "one_class": one_class}
    check_operator("SVMRegressor", X, n_supports=6, **options)


def test_radial_kernel_is_accurate_for_distant_support_vectors():
    vectors = generate_normal(6, 4) * 1000
    options = {"support_vectors": vectors.ravel(), "coefficients": generate_weights(6), "rho": [0.0], "n_supports": 6}
    check_operator("SVMRegressor", vectors + X[:6], kernel_type="RBF", kernel_params=[0.3, 0.0, 0.0], **options)


@pytest.mark.parametrize("vector_counts", [[2, 4], [2, 0, 1, 3]])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_support_vector_classifier(vector_counts, has_probabilities):
    class_count = len(vector_counts)
    pair_values = generate_weights(class_count * (class_count - 1) // 2)
    check_operator(
        "SVMClassifier",
        X,
        classlabels_strings=list("abcd")[:class_count],
        vectors_per_class=vector_counts,
        support_vectors=generate_weights(24),
        coefficients=generate_weights(6 * (class_count - 1)),
        rho=pair_values,
        kernel_type="RBF",
        kernel_params=[0.3, 0.0, 0.0],
        **({"prob_a": pair_values[::-1], "prob_b": pair_values} if has_probabilities else {}),
    )


CASES = [
    ("SVMClassifier", [X], {"coefficients": generate_weights(12), "rho": [0.5], "classlabels_ints": [1, 2, 3]}),
    ("SVMRegressor", [X], {"coefficients": generate_weights(4), "rho": [0.5], "n_supports": 0}),
    ("Scaler", [X], {"offset": generate_weights(4), "scale": [1.0, 2.0, 3.0, 4.0]}),
    ("Scaler", [INTEGERS], {"offset": [1.0], "scale": [0.5]}),
    *(("Normalizer", [X * np.arange(9, dtype="f4")[:, None]], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Normalizer", [np.int32([1, -3])], {"norm": "L1"}),
    ("Binarizer", [X], {"threshold": 0.25}),
    ("Imputer", [FLOATS], {"imputed_value_floats": [1.0, 2.0, 3.0], "replaced_value_float": np.nan}),
    ("Imputer", [INTEGERS], {"imputed_value_int64s": [8], "replaced_value_int64": -1}),
    ("ArrayFeatureExtractor", [STRINGS, np.array([2, 0])], {}),
    ("ArrayFeatureExtractor", [X[0], np.array([[3], [1]])], {}),
    ("FeatureVectorizer", [X, X[:, :2].copy()], {"inputdimensions": [3, 4]}),
    ("OneHotEncoder", [STRINGS], {"cats_strings": ["b", "a", "é"]}),
    ("OneHotEncoder", [FLOATS], {"cats_int64s": [5, 0, 3]}),
    ("OneHotEncoder", [INTEGERS], {"cats_int64s": [10**12, -1, 4]}),
    ("CategoryMapper", [STRINGS], {"cats_strings": ["a", ""], "cats_int64s": [3, 5], "default_int64": 9}),
    ("CategoryMapper", [INTEGERS], {"cats_strings": ["a", ""], "cats_int64s": [3, 5]}),
    ("LabelEncoder", [STRINGS], {"opset": 1, "classes_strings": ["b", "a"]}),
    ("LabelEncoder", [STRINGS], {"keys_strings": ["b", "a"], "values_strings": ["x", "b"], "default_string": "?"}),
    ("LabelEncoder", [FLOATS], {"opset": 4, "keys_floats": [np.nan, 0.0, 3.0], "values_int64s": [1, 2, 3]}),
    ("LabelEncoder", [INTEGERS], {"keys_int64s": [-(2**63), 3, 2**63 - 1], "values_floats": [1.0, 2.0, 3.0]}),
    (
        "LabelEncoder",
        [FLOATS.astype("f8")],
        {"opset": 4, "keys_tensor": numpy_helper.from_array(np.array([3.0, np.nan])), "values_strings": ["x", "y"]},
    ),
]


@pytest.mark.parametrize(("kind", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_operator_matches_onnx_runtime(kind, inputs, attributes):
    check_operator(kind, *inputs, **attributes, **({"kernel_params": [0.0] * 3} if kind.startswith("SVM") else {}))


@pytest.mark.parametrize("offset", [0.5, 1e5])
def test_scaler_before_a_linear_model_keeps_its_accuracy(offset):
    x = X + np.float32(offset)
    proto = build_model("LinearRegressor", [x], coefficients=generate_weights(4), intercepts=[1.0])
    scaler = helper.make_node("Scaler", ["x0"], ["z"], domain="ai.onnx.ml", offset=[offset] * 4, scale=[2.0] * 4)
    proto.graph.node[0].input[0] = "z"
    proto.graph.node.insert(0, scaler)
    assert_outputs_close(run_model(proto, [x]), create_onnxruntime_oracle(proto)([x]), 2e-6)


@pytest.mark.parametrize(
    ("kind", "types", "value", "attributes", "expected"),
    [
        (
            "DictVectorizer",
            "STRING FLOAT",
            {"c": 1.5, "x": 2, "a": 3},
            {"string_vocabulary": ["c", "b", "a"]},
            [1.5, 0, 3],
        ),
        ("DictVectorizer", "STRING INT64", {"b": 2**60 + 1}, {"string_vocabulary": ["c", "b"]}, [0, 2**60 + 1]),
        ("DictVectorizer", "INT64 STRING", {9: "x", 4: "y"}, {"int64_vocabulary": [4, 1, 9]}, ["y", "", "x"]),
        ("CastMap", "INT64 FLOAT", {9: 1.5, 2: -2.5}, {"cast_to": "TO_INT64"}, [-2, 1]),
        ("CastMap", "INT64 FLOAT", {9: 1.5, 2: -2.5}, {"map_form": "SPARSE", "max_map": 4}, [0, 0, -2.5, 0]),
        (
            "CastMap",
            "INT64 STRING",
            {1: "x"},
            {"map_form": "SPARSE", "max_map": 2, "cast_to": "TO_STRING"},
            ["0.f", "x"],
        ),
    ],
)
def test_map_input_becomes_a_row(kind, types, value, attributes, expected):
    key_type, value_type = map(TensorProto.DataType.Value, types.split())
    declared = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(value_type, []))
    assert run_model(build_model(kind, [declared], **attributes), [value])[0].tolist() == [expected]


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "message"),
    [
        ("OneHotEncoder", [STRINGS], {"cats_strings": ["a"], "zeros": 0}, "unknown category"),
        ("Binarizer", [FLOATS], {}, "contains NaN"),
        ("ArrayFeatureExtractor", [X, np.array([-1])], {}, "index -1"),
        ("Scaler", [X], {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}, "each of 4 features, got 2"),
        ("LinearRegressor", [X], {"coefficients": [1.0] * 3}, "feature counts"),
        ("LabelEncoder", [INTEGERS], {"keys_strings": ["a"], "values_int64s": [1]}, "expected an input of strings"),
        ("Scaler", [X], {"offset": [1.0], "scale": [1.0], "shift": 1}, "shift=1 is not supported"),
    ],
)
def test_invalid_node_or_input_is_an_error(kind, inputs, attributes, message):
    with pytest.raises(nnrt.Error, match=message):
        run_model(build_model(kind, inputs, **attributes), inputs)
