"""Integer Div and Mod fail on a zero divisor, as in ONNX Runtime, and saving a model preserves its behavior."""

import numpy as np
import onnx
import pytest

import nnrt
from nnrt import ops
from nnrt.frontends import dispatch
from nnrt.ir.builder import Scope
from nnrt.tracing import add_inputs
from tests.frontends.onnx.comparison import compare_with_oracle, create_onnxruntime_oracle, parse_model
from tests.support import assert_outputs_close

OPERATORS = ["Div", "Mod", "Mod<fmod = 1>"]


def list_lowered_kinds(proto):
    model = nnrt.load(proto.SerializeToString())
    with Scope() as scope:
        dispatch.lower_model(model, add_inputs(scope, model.inputs))
    return {operation.kind for operation in scope.graph.operations}


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_zero_divisor_is_an_execution_error(operator, dtype, size):
    proto = parse_model(f"g ({dtype}[{size}] a, {dtype}[{size}] b) => ({dtype}[{size}] y) {{ y = {operator}(a, b) }}")
    dividend, divisor = np.full(size, 7, dtype), np.full(size, 2, dtype)
    runtime = compare_with_oracle(proto, [dividend, divisor])
    divisor[-1] = 0
    with pytest.raises(nnrt.ExecutionError, match="division by zero"):
        runtime.execute([dividend, divisor])


def test_float_division_by_zero_is_infinite():
    proto = parse_model("g (float[2] a, float[2] b) => (float[2] y) { y = Div(a, b) }")
    compare_with_oracle(proto, [np.float32([1, -1]), np.float32([0, 0])])


@pytest.mark.parametrize("divisor", ["Identity(two)", "Max(b, two)", "Clip(b, two, nine)"])
def test_provably_nonzero_divisor_is_not_checked(divisor):
    proto = parse_model(f"""g (int64[100] a, int64[100] b) => (int64[100] y) <int64 two = {{2}}, int64 nine = {{9}}> {{
        d = {divisor}  y = Div(a, d) }}""")
    assert "check" not in list_lowered_kinds(proto)
    compare_with_oracle(proto, [np.arange(100), np.arange(100) - 50])


def test_shape_divisor_is_checked_without_a_kernel():
    proto = parse_model("g (float[n, m] x) => (int64[2] y) <int64 total = {12}> { s = Shape(x)  y = Div(total, s) }")
    assert list_lowered_kinds(proto).isdisjoint({"not_equal", "reduce", "read"})
    runtime = compare_with_oracle(proto, *([np.zeros((size, size), np.float32)] for size in (2, 3)))
    with pytest.raises(nnrt.InputError, match="division by zero"):  # An empty input is planned for its exact shape.
        runtime.execute([np.zeros((0, 3), np.float32)])


def test_constant_zero_divisor_is_a_model_error():
    proto = parse_model("g (int32[2] a) => (int32[2] y) <int32[2] b = {1, 0}> { y = Div(a, b) }")
    with pytest.raises(nnrt.ModelError, match="division by zero"):
        nnrt.Runtime(proto.SerializeToString())


@pytest.mark.parametrize("size", [1, 100])
def test_saved_traced_model_still_returns_zero(size, tmp_path):
    arrays = [np.full(size, 7), np.zeros(size, np.int64)]
    model = nnrt.trace(lambda a, b: (a // b, a % b, ops.fmod(a, b), a // 0, a[0] // b[0], a[0] % b[0]), *arrays)
    model.save(path := tmp_path / "model.onnx")
    expected = list(nnrt.Runtime(model).execute(arrays))
    assert not any(output.any() for output in expected)
    assert_outputs_close(nnrt.Runtime(path).execute(arrays), expected)
    assert_outputs_close(create_onnxruntime_oracle(onnx.load(path))(arrays), expected)


def test_saved_onnx_model_still_fails(tmp_path):
    model = nnrt.load(
        parse_model("g (int64[100] a, int64[100] b) => (int64[100] y) { y = Div(a, b) }").SerializeToString()
    )
    arrays = [np.full(100, 7), np.arange(100)]
    nnrt.trace(model, *arrays).save(path := tmp_path / "model.onnx")
    with pytest.raises(nnrt.ExecutionError):
        nnrt.Runtime(path).execute(arrays)
    with pytest.raises(Exception, match="division by zero"):
        create_onnxruntime_oracle(onnx.load(path))(arrays)
