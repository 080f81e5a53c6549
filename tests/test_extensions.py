"""Custom operators implemented by Python and native functions, in each model format."""

import ctypes
import gc

import numpy as np
import onnx.parser
import pytest
from flatbuffers import flexbuffers

import nnrt
from nnrt.extensions import NativeFunction
from tests.frontends.nnapi.models import build_model
from tests.frontends.tflite import writer
from tests.frontends.tflite.writer import Graph, apply_operator, make_input, pack_model
from tests.support import trace_function

NAME = "com.example.Operation"
LIST = ("TENSOR_FLOAT32", (0,))
X = np.array([1, -2, 3], "f4")


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(nnrt.extensions, "EXTENSIONS", {})


def build_extension_model(*parameters):
    return build_model([LIST], lambda operation, x: operation(NAME, [x, *parameters], LIST))


def view_as_floats(tensor):
    shape = tuple(tensor.shape[axis] for axis in range(tensor.rank))
    return np.ctypeslib.as_array(ctypes.cast(tensor.data, ctypes.POINTER(ctypes.c_float)), shape or (1,))


def scale_native(inputs, input_count, outputs, output_count):
    view_as_floats(outputs[0])[...] = view_as_floats(inputs[0]) * view_as_floats(inputs[1])
    return 0 if (input_count, output_count) == (2, 1) else 7


def test_python_function_receives_none_for_omitted_input():
    nnrt.register_extension(NAME, lambda x, *_: x, lambda x, omitted, factor: x * factor + (omitted is None))
    assert nnrt.Runtime(build_extension_model(None, 2.0)).execute([X])[0].tolist() == [3, -3, 7]


def test_python_function_supports_data_dependent_size():
    nnrt.register_extension(NAME, lambda x: (x.dtype, [None]), lambda x: x[x > 0])
    runtime = nnrt.Runtime(build_extension_model())
    assert [runtime.execute([x])[0].tolist() for x in (X, -X, X * 0)] == [[1, 3], [2], []]


def test_shape_rule_that_needs_integers_triggers_specialization():
    nnrt.register_extension(NAME, lambda x: ("f4", [min(x.shape[0], 2)]), lambda x: x[:2])
    runtime = nnrt.Runtime(build_extension_model())
    assert [runtime.execute([X[:size]])[0].tolist() for size in (3, 1, 2)] == [[1, -2], [1], [1, -2]]


def make_capsule(pointer):
    create_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    return create_capsule(ctypes.cast(pointer, ctypes.c_void_p), None, None)


@pytest.mark.parametrize(
    "convert_pointer", [lambda p: p, lambda p: ctypes.cast(p, ctypes.c_void_p).value, make_capsule]
)
def test_native_function_runs_in_loop(convert_pointer):
    pointer = NativeFunction(scale_native)
    scaled = nnrt.register_extension(NAME, lambda x, factor: x, convert_pointer(pointer), attribute_inputs=["factor"])
    model = trace_function(lambda x: nnrt.fori_loop(0, 5, lambda _, x: scaled(x, factor=2.0), x), X)
    assert nnrt.Runtime(model).execute([X])[0].tolist() == [32, -64, 96]


@pytest.mark.parametrize("function", [lambda x, factor: x * factor, NativeFunction(scale_native)])
def test_registration_applies_to_onnx_and_tflite(function):
    nnrt.register_extension(NAME, lambda x, factor: x, function, attribute_inputs=["factor"])
    text = """<ir_version: 8, opset_import: ["": 18, "com.example": 1]>
        main (float[3] x) => (float[3] y) { y = com.example.Operation<factor = 2.0>(x) }"""
    custom = apply_operator(NAME, make_input(X), custom=bytes(flexbuffers.Dumps({"factor": 2.0})))
    for data in (onnx.parser.parse_model(text).SerializeToString(), pack_model(writer.build_model(Graph([custom])))):
        assert nnrt.Runtime(data).execute([X])[0].tolist() == [2, -4, 6]


def test_plan_keeps_native_function_alive():
    nnrt.register_extension(NAME, lambda x, factor: x, NativeFunction(scale_native))
    runtime = nnrt.Runtime(build_extension_model(3.0))
    runtime.execute([X])
    nnrt.unregister_extension(NAME)
    gc.collect()
    assert runtime.execute([X])[0].tolist() == [3, -6, 9]


def test_stateful_function_runs_once_per_iteration():
    calls = []
    count = nnrt.register_extension(NAME, lambda x: x, lambda x: calls.append(x) or x * len(calls))
    model = trace_function(lambda x: nnrt.fori_loop(0, 3, lambda _, total: total + count(x), x * 0), X)
    assert nnrt.Runtime(model).execute([X])[0].tolist() == [6, -12, 18]


@pytest.mark.parametrize("is_native", [False, True])
def test_function_receives_float16_unconverted(is_native):
    def copy_native(inputs, input_count, outputs, output_count):
        ctypes.memmove(outputs[0].data, inputs[0].data, 2 * inputs[0].shape[0])
        return 0

    half = ("TENSOR_FLOAT16", (3,))
    nnrt.register_extension(NAME, lambda x: x, NativeFunction(copy_native) if is_native else lambda x: x.view("f2"))
    model = build_model([half], lambda op, x: op("ABS", [op(NAME, [op("NEG", [x], half)], half)], half))
    assert nnrt.Runtime(model).execute([X.astype("f2")])[0].tolist() == [1, 2, 3]


FAILURES = [
    (nnrt.ExecutionError, "ZeroDivisionError", lambda x: x, lambda x: 1 // 0),
    (nnrt.ExecutionError, r"shape|\[2\]|\(2,\)", lambda x: x, lambda x: x[:2]),
    (nnrt.ExecutionError, "7", lambda x: x, NativeFunction(lambda *_: 7)),
    (nnrt.ModelError, "shape rule .* raised IndexError", lambda x: ("f4", [x.shape[5]]), abs),
    (nnrt.ModelError, "declared as .*float32.* gives .*int32", lambda x: ("i4", x.shape), abs),
    (nnrt.ModelError, "returned None for a size", lambda x: ("f4", [None]), NativeFunction(scale_native)),
    (nnrt.UnsupportedError, NAME, lambda x: x, None),
]


@pytest.mark.parametrize(("error", "cause", "shape_rule", "function"), FAILURES)
def test_error_names_extension_and_cause(error, cause, shape_rule, function):
    nnrt.register_extension(NAME, shape_rule, function)
    model = build_model([("TENSOR_FLOAT32", X.shape)], lambda operation, x: operation(NAME, [x], LIST))
    with pytest.raises(error, match=cause) as raised:
        nnrt.Runtime(model).execute([X])
    assert NAME in str(raised.value)


def test_unregistered_extension_is_unsupported():
    with pytest.raises(nnrt.UnsupportedError, match=NAME):
        nnrt.Runtime(build_extension_model()).execute([X])


@pytest.mark.parametrize("arguments", [("", abs, abs), (NAME, None, abs), (NAME, abs, 0), (NAME, abs, "abs")])
def test_registration_rejects_invalid_arguments(arguments):
    with pytest.raises(nnrt.InputError):
        nnrt.register_extension(*arguments)
