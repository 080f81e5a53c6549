"""Runs a scenario, a generator of results, on `nnrt.compat` and on a peer, and compares what it yields."""

import numpy as np
import onnx.parser
import pytest

from nnrt import compat


def assert_results_match(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_results_match(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_results_match(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    else:
        assert actual == expected


def compare_with_peer(run_scenario, peer, *arguments):
    assert_results_match(list(run_scenario(compat, *arguments)), list(run_scenario(peer, *arguments)))


def get_error_type(function, *arguments, **keywords):
    """Return the built-in base class of the exception that `function` raises."""
    with pytest.raises((ValueError, RuntimeError)) as caught:
        function(*arguments, **keywords)
    return ValueError if isinstance(caught.value, ValueError) else RuntimeError


def parse_onnx(graph):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
