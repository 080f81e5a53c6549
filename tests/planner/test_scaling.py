"""Planning work grows linearly with the numbers of nodes, siblings and inputs."""

import sys

import onnx
import pytest

import nnrt
from nnrt import passes
from tests.support import generate_normal


def build_model(signature, body, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> main {signature} {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model.SerializeToString()


def count_planning_calls(model):
    """Return the number of Python function calls and generator resumptions made while planning `model`."""
    call_count, previous_profiler = 0, sys.getprofile()

    def count_call(frame, event, argument):
        nonlocal call_count
        call_count += event == "call"

    loaded = nnrt.load(model)
    sys.setprofile(count_call)
    try:
        nnrt.Runtime(loaded, threads=1).prepare()
    finally:
        sys.setprofile(previous_profiler)
    return call_count


def build_heads_model(head_count):
    heads = " ".join(f"h{index} = MatMul(x, w{index})" for index in range(head_count))
    names = ", ".join(f"h{index}" for index in range(head_count))
    weights = {f"w{index}": generate_normal(16, 4, seed=index) for index in range(head_count)}
    return build_model("(float[1, 16] x) => (float[1, ?] y)", f"{heads} y = Concat<axis = 1>({names})", **weights)


def build_sum_model(input_count):
    names = [f"x{index}" for index in range(input_count)]
    signature = f"({', '.join(f'float[?, 16] {name}' for name in names)}) => (float[?, 16] y)"
    return build_model(signature, f"y = Sum({', '.join(names)})")


def build_chain_model(layer_count):
    layers = " ".join(
        f"p{index} = MatMul(x{index}, w) t{index} = Tanh(p{index}) x{index + 1} = Add(t{index}, x{index})"
        for index in range(layer_count)
    )
    signature = f"(float[?, 16] x0) => (float[?, 16] x{layer_count})"
    return build_model(signature, layers, w=generate_normal(16, 16))


@pytest.mark.parametrize(("build", "size"), [(build_heads_model, 300), (build_sum_model, 125), (build_chain_model, 50)])
def test_planning_work_grows_linearly(monkeypatch, build, size):
    """Four times the size may take at most six times the calls."""
    monkeypatch.setattr(passes.settings, "verify", False)  # The verifier visits every symbol of every operation.
    count_planning_calls(build(4))  # Imports the planner's modules.
    assert count_planning_calls(build(4 * size)) <= 6 * count_planning_calls(build(size))
