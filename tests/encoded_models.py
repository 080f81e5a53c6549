"""ONNX models whose inputs and outputs are not numeric tensors."""

import onnx

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
CLASSIFIER = """
    classifier (string[n] color) => (string[n] label, seq(map(string, float)) probabilities, string[n] echo)
    <float[3] scale = {1, 2, 3}> {
        encoded = ai.onnx.ml.OneHotEncoder<cats_strings = ["red", "green", "blue"]>(color)
        features = Mul(encoded, scale)
        label, scores = ai.onnx.ml.LinearClassifier<
            coefficients = [1.0, 0.0, 0.0, 0.0, 1.0, 1.0], intercepts = [0.0, 0.5],
            classlabels_strings = ["warm", "cold"]>(features)
        probabilities = ai.onnx.ml.ZipMap<classlabels_strings = ["warm", "cold"]>(scores)
        echo = Identity(color)
    }
"""


def parse_graph(text):
    return onnx.parser.parse_model(HEADER + text)


def serialize_graph(text):
    return parse_graph(text).SerializeToString()
