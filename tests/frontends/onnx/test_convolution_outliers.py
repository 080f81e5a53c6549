"""Convolutions keep fill values, infinities and NaN in the outputs where ONNX Runtime has them."""

import numpy as np
import pytest

import nnrt
from tests.frontends.onnx.comparison import build_single_node_model, create_onnxruntime_oracle
from tests.support import generate_normal


def run_nnrt_and_onnxruntime(kind, x, weights, **attributes):
    """Returns the outputs of nnrt and of ONNX Runtime."""
    proto, inputs = build_single_node_model(kind, x, weights, **attributes)
    return nnrt.Runtime(proto.SerializeToString(), threads=1).execute(inputs)[0], create_onnxruntime_oracle(proto)(
        inputs
    )[0]


@pytest.mark.parametrize("padding_value", [1e6, 1e20, np.nan])
def test_causal_convolution_ignores_later_padding(padding_value):
    x = generate_normal(1, 64, 200)
    x[:, :, 101:] = padding_value
    actual, expected = run_nnrt_and_onnxruntime("Conv", x, generate_normal(64, 64, 3) / 14, pads=[2, 0])
    np.testing.assert_allclose(actual[..., :101], expected[..., :101], atol=1e-4, equal_nan=False)


def test_convolution_confines_fill_value_to_its_receptive_field():
    x, is_outside = generate_normal(1, 64, 32, 32), np.ones((32, 32), bool)
    x[:, :, 10, 10], is_outside[9:12, 9:12] = 1e20, False
    actual, expected = run_nnrt_and_onnxruntime("Conv", x, generate_normal(64, 64, 3, 3) / 24, pads=[1, 1, 1, 1])
    np.testing.assert_allclose(actual[..., is_outside], expected[..., is_outside], atol=1e-4, equal_nan=False)


def test_grouped_convolution_confines_nan_to_its_group():
    x = generate_normal(1, 16, 200)
    x[:, 0] = np.nan
    for output in run_nnrt_and_onnxruntime("Conv", x, generate_normal(16, 2, 3), pads=[1, 1], group=8):
        assert np.flatnonzero(np.isnan(output).any((0, 2))).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("kind", "weights_shape", "attributes"),
    [
        ("Conv", (64, 64, 3, 3), {"pads": [1, 1, 1, 1]}),
        ("Conv", (64, 2, 3, 3), {"group": 32}),
        ("ConvTranspose", (64, 16, 3, 3), {"strides": [2, 2]}),
    ],
)
def test_infinite_input_affects_only_its_windows(kind, weights_shape, attributes):
    x = generate_normal(1, 64, 32, 32)
    x[0, 0, 14, 14] = np.inf
    actual, expected = run_nnrt_and_onnxruntime(kind, x, generate_normal(*weights_shape) / 24, **attributes)
    assert np.isinf(expected).any((0, 1)).sum() == 9
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)
