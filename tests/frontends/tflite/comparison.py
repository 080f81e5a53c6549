"""Differential testing of nnrt against LiteRT on generated files."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nnrt
from tests.frontends.tflite.writer import Graph, Tensor, build_model, make_constant, make_input, pack_model

ZERO_POINTS = {"uint8": 120, "int8": -9, "int16": 0}


class RandomValues:
    """Generates seeded random arrays, inputs and weights."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def make_array(self, shape, dtype="float32", low=-3, high=3):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.uniform(low, high, shape), dtype)
        if np.dtype(dtype) == bool:
            return np.asarray(self.rng.random(shape) < 0.5)
        return np.asarray(self.rng.integers(max(low, np.iinfo(dtype).min), high, shape, endpoint=True), dtype)

    def make_input(self, shape, dtype="float32", low=-3, high=3):
        """Return an input with real values in [low, high]. Types of 8 and 16 bits are quantized."""
        if dtype not in ZERO_POINTS:
            return make_input(self.make_array(shape, dtype, low, high))
        template = make_quantized_output(dtype, max(-low, high))
        quantized_values = np.rint(self.make_array(shape, "float64", low, high) / template.scale) + template.zero_point
        return make_input(np.asarray(quantized_values, dtype), template.scale, template.zero_point)

    def make_weights(self, shape, dtype="float32", axis=None, max_abs=1.0):
        """Return a constant. Signed types are quantized symmetrically, per channel along `axis` if it is set."""
        if dtype == "float32":
            return make_constant(self.make_array(shape, dtype, -max_abs, max_abs))
        if dtype == "uint8":
            return make_constant(self.make_array(shape, dtype, 0, 255), max_abs / 128, 131)
        max_quantized = np.iinfo(dtype).max
        scale = max_abs / max_quantized * (1 if axis is None else self.make_array(shape[axis], "float32", 0.5, 1))
        return make_constant(self.make_array(shape, dtype, -max_quantized, max_quantized), scale, 0, axis or 0)


def make_quantized_output(dtype, max_abs):
    """Return an output with the real range [-max_abs, max_abs]. Only types of 8 and 16 bits are quantized."""
    if dtype not in ZERO_POINTS:
        return Tensor(dtype)
    return Tensor(dtype, (), max_abs / (32000 if dtype == "int16" else 117), ZERO_POINTS[dtype])


class LiteRT:
    def __init__(self, data, resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        self.interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
        self.interpreter.allocate_tensors()

    def execute(self, arrays):
        interpreter = self.interpreter
        inputs = list(zip(interpreter.get_input_details(), arrays, strict=True))
        for detail, array in inputs:
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape)
                interpreter.allocate_tensors()
        for detail, array in inputs:
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [
            np.empty(detail["shape"], detail["dtype"])
            if 0 in detail["shape"]
            else interpreter.get_tensor(detail["index"])
            for detail in interpreter.get_output_details()
        ]


def _create_runtimes(graph):
    """Yield a runtime for `graph` with its static shapes, then one with every input dimension dynamic."""
    model = build_model(graph)
    yield nnrt.Runtime(pack_model(model), threads=1)
    main = model.subgraphs[0]
    for tensor in (main.tensors[index] for index in main.inputs):
        tensor.shapeSignature = [-1] * len(tensor.shape)
    runtime = nnrt.Runtime(pack_model(model), threads=1)
    runtime.prepare(graph.get_examples())
    yield runtime


def assert_close(actual, expected, integer_tolerance=0, tolerance=1e-5):
    """Integers may differ by `integer_tolerance`. For floats, `tolerance` is both absolute and relative."""
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for actual_array, expected_array in zip(actual, expected, strict=True):
        if actual_array.dtype.kind == "f":
            np.testing.assert_allclose(actual_array, expected_array, rtol=tolerance, atol=tolerance)
        elif integer_tolerance:
            np.testing.assert_allclose(actual_array.astype(np.int64), expected_array, rtol=0, atol=integer_tolerance)
        else:
            np.testing.assert_array_equal(actual_array, expected_array)


def assert_matches_litert(
    outputs, *, calls=1, inputs=(), resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, **tolerances
):
    """Compare a Graph, or the graph of `outputs`, `calls` times on its examples and then on each of `inputs`."""
    graph = outputs if isinstance(outputs, Graph) else Graph(outputs if isinstance(outputs, list) else [outputs])
    reference, arguments = (
        LiteRT(pack_model(build_model(graph)), resolver),
        [graph.get_examples()] * calls + list(inputs),
    )
    expected_outputs = [reference.execute(arrays) for arrays in arguments]
    for runtime in _create_runtimes(graph):
        for arrays, expected in zip(arguments, expected_outputs, strict=True):
            assert_close(runtime.execute(arrays), expected, **tolerances)
