"""Models as skl2onnx and onnxmltools write them by default, against the training libraries' own predictions."""

import numpy as np
import pytest

import nnrt
from tests.support import generate_normal

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:sklearn")
skl2onnx = pytest.importorskip("skl2onnx")
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing, svm  # noqa: E402

X = generate_normal(200, 4)
X[:, 3] = np.arange(200) % 40  # A categorical feature.
WITH_NAN = np.where(generate_normal(200, 4, seed=1) > 1, np.nan, X).astype("f4")
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + 2 * np.sin(7 * X[:, 3])
TARGETS = {"binary": (SIGNAL > 0) * 1, "multiclass": np.digitize(SIGNAL, [-1, 1]), "regression": SIGNAL}
TARGETS["strings"] = np.array(["high", "low", "medium"])[TARGETS["multiclass"]]


def check_predictions(model, proto, x, tolerance=1e-5):
    predictions, *scores = nnrt.Runtime(proto.SerializeToString(), threads=1).execute([x])
    if not scores:
        np.testing.assert_allclose(predictions.ravel(), model.predict(x), rtol=0, atol=tolerance)
        return
    np.testing.assert_array_equal(predictions, model.predict(x))
    if hasattr(model, "predict_proba"):
        rows = [[row[label] for label in model.classes_] for row in scores[0]] if type(scores[0]) is list else scores[0]
        np.testing.assert_allclose(rows, model.predict_proba(x), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("model", "target", "x"),
    [
        (ensemble.RandomForestClassifier(5, random_state=0), "binary", WITH_NAN),
        (ensemble.RandomForestClassifier(5, min_samples_leaf=7, random_state=0), "strings", X.astype("f8")),
        (ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0), "multiclass", X),
        (ensemble.HistGradientBoostingClassifier(max_iter=5), "binary", WITH_NAN),
        (ensemble.GradientBoostingRegressor(n_estimators=5, random_state=0), "regression", X.astype("f8")),
        (pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()), "strings", X),
        (pipeline.make_pipeline(impute.SimpleImputer(), linear_model.Ridge()), "regression", WITH_NAN),
        (svm.SVC(), "multiclass", X),
        (svm.SVR(), "regression", X),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scikit_learn(model, target, x):
    check_predictions(model.fit(x, TARGETS[target]), skl2onnx.to_onnx(model, x[:1]), x)


def test_scikit_learn_pipeline_with_string_categories():
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    columns = compose.make_column_transformer((encoder, [0]), (preprocessing.OrdinalEncoder(), [1]))
    x = np.stack([np.roll(TARGETS["strings"], 1), TARGETS["strings"]], 1).astype(object)
    model = pipeline.make_pipeline(columns, linear_model.LogisticRegression()).fit(x, TARGETS["binary"])
    x[0, 0] = "unseen"
    check_predictions(model, skl2onnx.to_onnx(model, x[:1]), x)


@pytest.mark.parametrize("target", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("library_name", ["xgboost", "lightgbm"])
def test_boosted_trees_with_missing_values_and_categorical_splits(library_name, target):
    library, onnxmltools = pytest.importorskip(library_name), pytest.importorskip("onnxmltools")
    role, types = "Regressor" if target == "regression" else "Classifier", onnxmltools.convert.common.data_types
    if library_name == "xgboost":
        options = {"enable_categorical": True, "feature_types": ["q", "q", "q", "c"]}
        model = getattr(library, f"XGB{role}")(n_estimators=5, n_jobs=1, **options).fit(WITH_NAN, TARGETS[target])
    else:
        options = {"min_data_per_group": 2, "cat_smooth": 1, "min_child_samples": 5, "verbose": -1}
        model = getattr(library, f"LGBM{role}")(n_estimators=5, n_jobs=1, **options)
        model.fit(WITH_NAN, TARGETS[target], categorical_feature=[3])
    convert = getattr(onnxmltools, f"convert_{library_name}")
    proto = convert(model, initial_types=[("x", types.FloatTensorType([None, 4]))])
    assert b"BRANCH_EQ" in proto.SerializeToString()
    check_predictions(model, proto, WITH_NAN)
