"""The commands on models with strings, maps and sequences."""

import numpy as np
import onnx
import pytest

from tests.encoded_models import CLASSIFIER, parse_graph
from tests.missing_peers import requires_onnxruntime

CONTAINERS = """g (seq(float[2]) items, map(int64, float) weights) => (seq(float[2]) copy, float[1, 2] row)
    { copy = Identity(items) row = ai.onnx.ml.DictVectorizer<int64_vocabulary = [4, 7]>(weights) }"""


@pytest.fixture(autouse=True)
def model_files(tmp_path):
    onnx.save(parse_graph(CLASSIFIER), tmp_path / "classifier.onnx")
    onnx.save(parse_graph(CONTAINERS), tmp_path / "containers.onnx")


def test_strings_and_maps_are_shown_and_saved(command):
    result = command("run", "classifier.onnx", "--input", 'color=["red", "blue"]', "-o", "outputs.npz")
    assert "'warm' 'cold'" in result.text and "2 x map of ['cold', 'warm']" in result.text
    saved = np.load("outputs.npz")
    assert (saved["label"].tolist(), saved["probabilities"].tolist()) == (["warm", "cold"], [[0.5, 1], [3.5, 0]])
    assert "seq(map(string,tensor(float)))" in command("inspect", "classifier.onnx").text


@requires_onnxruntime
def test_generated_strings_agree_with_onnx_runtime(command):
    assert command("check", "classifier.onnx", "--json").data["agrees"]


def test_sequences_and_maps_are_read_from_json_or_generated(command):
    inputs = "--input", "items=[[1, 2], [3]]", "--input", 'weights={"7": 0.5}'
    outputs = command("run", "containers.onnx", *inputs, "--json").data["outputs"]
    assert [output["first_values"] for output in outputs] == [[1, 2, 3], [0, 0.5]]
    assert command("run", "containers.onnx", "--json").data["outputs"][1]["first_values"] == [0, 0]
