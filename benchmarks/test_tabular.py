"""Times classical models, as their converters write them by default, beside ONNX Runtime and their own predictors."""

import functools

import numpy as np
import pytest

from nnrt.cli.engines import PEERS, InferenceRequest, open_nnrt
from nnrt.cli.values import convert_to_array

FEATURE_COUNT, ROUND_COUNT = 30, 7
ESTIMATORS = {
    "random forest": ("sklearn.ensemble", "RandomForestClassifier", {"max_depth": 12, "random_state": 0}),
    "histogram boosting": ("sklearn.ensemble", "HistGradientBoostingClassifier", {"random_state": 0}),
    "logistic regression": ("sklearn.linear_model", "LogisticRegression", {}),
    "support vectors": ("sklearn.svm", "SVC", {}),
    "XGBoost": ("xgboost", "XGBClassifier", {}),
    "LightGBM": ("lightgbm", "LGBMClassifier", {"verbose": -1}),
}


@functools.cache
def train_estimator(name):
    """Return the fitted estimator, the bytes of its ONNX model, and rows that it has not seen."""
    module, class_name, options = ESTIMATORS[name]
    estimator, rng = getattr(pytest.importorskip(module), class_name)(**options), np.random.default_rng(0)
    x = rng.normal(size=(4000, FEATURE_COUNT)).astype(np.float32)
    signal = x[:, 0] + x[:, 1] * x[:, 2] + np.sin(3 * x[:, 3:9]).sum(1)
    estimator.fit(x[1000:], (signal > 0)[1000:].astype(np.int64))
    if module.startswith("sklearn"):
        proto = pytest.importorskip("skl2onnx").to_onnx(estimator, x[:1])
    else:
        tools = pytest.importorskip("onnxmltools")
        input_type = tools.convert.common.data_types.FloatTensorType([None, FEATURE_COUNT])
        proto = getattr(tools, f"convert_{module}")(estimator, initial_types=[("X", input_type)])
    return estimator, proto.SerializeToString(), x[:1000]


def get_own_predictor(estimator, thread_count):
    """Return the library's fastest call: a booster's skips the validation in its scikit-learn wrapper."""
    if "n_jobs" in estimator.get_params() and not hasattr(estimator, "coef_"):
        estimator.set_params(n_jobs=thread_count)
    if hasattr(estimator, "get_booster"):
        return estimator.get_booster().inplace_predict
    if hasattr(estimator, "booster_"):
        return functools.partial(estimator.booster_.predict, num_threads=thread_count)
    return getattr(estimator, "predict_proba", estimator.predict)


@pytest.mark.parametrize("row_count", [1, 1000])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_classifier(measure_alternately, request, tmp_path, name, row_count):
    (estimator, model_bytes, x), thread_count = train_estimator(name), request.config.option.threads
    (path := tmp_path / "model.onnx").write_bytes(model_bytes)
    inference = InferenceRequest(path, "onnx", {"X": x[:row_count]}, (), thread_count)
    engines = {"nnrt": open_nnrt(inference)}
    if PEERS["onnxruntime"].is_installed:
        engines["onnxruntime"] = PEERS["onnxruntime"].open(inference)

    labels, scores = engines["nnrt"]([x])
    assert np.mean(labels != estimator.predict(x)) <= 0.002  # A tie can be rounded either way.
    if hasattr(estimator, "predict_proba"):
        np.testing.assert_allclose(convert_to_array(scores), estimator.predict_proba(x), atol=1e-5)
    functions = {label: functools.partial(run, inference.arrays) for label, run in engines.items()}
    functions[ESTIMATORS[name][0].partition(".")[0]] = functools.partial(
        get_own_predictor(estimator, thread_count), x[:row_count]
    )
    with pytest.importorskip("threadpoolctl").threadpool_limits(thread_count):
        measure_alternately(f"{name}, {row_count} x {FEATURE_COUNT}", functions, ROUND_COUNT)
