"""The onnx package's own operator cases, through the backend adapter."""

import re
import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import nnrt
from nnrt import onnx_backend
from tests.frontends.onnx.comparison import parse_model

_SHARD_COUNT = 8
_TYPES = {getattr(TensorProto, name) for name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL")}
_TYPES |= {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)}
_HALF_TOLERANCES = {"float16": (4e-3, 1e-3), "bfloat16": (3e-2, 8e-3)}
_GENERATOR_DEPENDENT_CASES = re.compile("bernoulli|training_dropout")
_UNSUPPORTED_CASES = re.compile(
    "image_decoder|loop16_seq_none|dequantizepacked|dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        all_cases = load_model_tests(kind="node")
    # An expanded case is an operator's function body, and so repeats the cases of simpler operators.
    return [
        case for case in all_cases if not _GENERATOR_DEPENDENT_CASES.search(case.name) and "expanded" not in case.name
    ]


def _is_required_case(case):
    graph = case.model.graph
    if all(node.domain == "ai.onnx.ml" for node in graph.node):
        return True
    has_supported_types = all(_get_element_type(value.type) in _TYPES for value in (*graph.input, *graph.output))
    return (
        has_supported_types and not any(node.domain for node in graph.node) and not _UNSUPPORTED_CASES.search(case.name)
    )


def _get_element_type(declared):
    contents = getattr(declared, declared.WhichOneof("value")).elem_type
    return contents if isinstance(contents, int) else _get_element_type(contents)


def _to_arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, TensorProto) else value for value in values]


def _run_case(case):
    prepared = onnx_backend.prepare(case.model, threads=1)
    for inputs, outputs in case.data_sets:
        _assert_values_close(prepared.run(_to_arrays(inputs)), _to_arrays(outputs), case)


def _assert_values_close(actual, expected, case):
    if expected is None or isinstance(expected, list):
        assert (actual is None) == (expected is None)
        for actual_item, expected_item in zip(actual or (), expected or (), strict=True):
            _assert_values_close(actual_item, expected_item, case)
        return
    expected = np.asarray(expected, object if np.asarray(expected).dtype.kind == "U" else None)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    default_tolerances = case.rtol, max(case.atol, 1e-6)
    relative, absolute = _HALF_TOLERANCES.get(expected.dtype.name, default_tolerances)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(
        actual, expected, relative, absolute * abs(expected[np.isfinite(expected)]).max(initial=1)
    )


@pytest.mark.parametrize("shard", range(_SHARD_COUNT))
def test_node_cases_pass_or_are_known_unsupported(cases, shard):
    failures = {}
    for case in cases[shard::_SHARD_COUNT]:
        try:
            _run_case(case)
        except (AssertionError, nnrt.Error) as error:
            if _is_required_case(case) or not isinstance(error, nnrt.UnsupportedError):
                failures[case.name] = " ".join(str(error).split())[:200]
    assert len(cases) > 1000
    assert not failures


def test_run_node_uses_requested_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 5), np.float32)
    np.testing.assert_allclose(onnx_backend.run_node(node, [x])["y"], 0.2)
    np.testing.assert_allclose(onnx_backend.run_node(node, [x], opset_version=11)["y"], 0.1)


def test_compatibility_depends_on_the_operators_and_the_device():
    known, unknown = (
        parse_model(f"g (float[2] x) => (float[2] y) {{ y = {kind}(x) }}") for kind in ("Neg", "local.Odd")
    )
    assert onnx_backend.is_compatible(known)
    assert not onnx_backend.is_compatible(unknown)
    assert not onnx_backend.is_compatible(known, "CUDA")
    with pytest.raises(nnrt.UnsupportedError, match="CUDA"):
        onnx_backend.run_model(known, [np.ones(2)], "CUDA")
