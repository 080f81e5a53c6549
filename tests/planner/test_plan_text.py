"""Tests of the call labels in plans and profiles, and of their text."""

import unicodedata

import numpy as np
import onnx.parser
import pytest

import nnrt
from nnrt.execution.profiling import Profile, ProfileRow
from nnrt.planner import pipeline
from nnrt.planner.plan import Extent, KernelCall, Plan, Step
from nnrt.planner.plan_text import abbreviate_name
from tests.frontends.tflite.writer import Graph, apply_operator, make_input, write_model

X = np.ones((3, 2), np.float32)


@pytest.fixture
def model_bytes():
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[batch, 2] x) => (float[batch, 4] y, int64[batch, 1] i)
        <float[2, 4] weights = {1, 2, 3, 4, 5, 6, 7, 9}> {
        product = MatMul(x, weights)  y = Relu(product)  i = ArgMax<axis = 1>(x) }"""
    return onnx.parser.parse_model(text).SerializeToString()


def collect_labels(calls):
    return {(call.operator, call.dtype, call.shape) for call in calls}


def test_calls_show_onnx_operators_and_dimension_names(model_bytes):
    (step,) = nnrt.Runtime(model_bytes).plan().steps
    assert collect_labels(step.calls) >= {("MatMul+Relu", "float32", "[batch,4]"), ("ArgMax", "int64", "[batch,1]")}


def test_calls_show_fused_tflite_operators():
    graph = Graph([apply_operator("SIN", apply_operator("ABS", make_input(X)))])
    (step,) = nnrt.Runtime(write_model(graph)).plan().steps
    assert collect_labels(step.calls) == {("ABS+SIN", "float32", "[3,2]")}


def test_labels_survive_the_plan_cache(model_bytes, tmp_path, monkeypatch):
    expected_plan = nnrt.Runtime(model_bytes, cache_dir=tmp_path).plan([X])
    monkeypatch.setattr(pipeline, "plan_program", lambda *_: pytest.fail("the plan was not cached"))
    runtime = nnrt.Runtime(model_bytes, cache_dir=tmp_path)
    assert runtime.plan([X]) == expected_plan
    assert ("MatMul+Relu", "float32", "[3,4]") in collect_labels(runtime.profile([X], runs=1).rows)


def test_profile_totals_by_operator():
    rows = [
        ProfileRow("a", "gemm", 1, 4.0, 1.0, 1.0, "Gemm"),
        ProfileRow("b", "conv", 2, 3.0, 10.0, 2.0, "Conv"),
        ProfileRow("c", "conv", 5, 3.0, 20.0, 4.0, "Conv"),
    ]
    profile = Profile(rows, [])
    assert profile.operators == [("Conv", 7, 6, 15, 3), ("Gemm", 1, 4, 1, 1)]
    assert str(profile).startswith("profile: 10.00 s in 8 kernel calls, 60% of it in Conv\n")


def test_plan_opens_with_a_summary(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    calls = [KernelCall("gemm", "a", "Gemm"), *[KernelCall("conv", "b", "Conv")] * 2]
    steps = [Step("while", target=3), Step("execution", "cpu", calls), Step("goto", target=0)]
    assert str(Plan(steps, {"t": Extent(0, 1024)}, {"t": (0, 1)}, 2048, 1024, {"u": 0}, {})).splitlines()[:3] == [
        "plan: 3 kernel calls in 3 steps on cpu, 1 loop",
        "calls: Conv (2), Gemm (1)",
        "memory: 2 KiB arena for 1 temporary, 1 KiB live at the peak, 1 dynamic buffer",
    ]


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.parametrize("name", ["scope/" * 400, "\x1b[2J\n\u202e" * 40, "层" * 300], ids=["long", "control", "wide"])
def test_text_is_printable_and_fits_the_terminal(monkeypatch, name, width):
    monkeypatch.setenv("COLUMNS", str(width))
    steps = [Step("while", target=3, name=name), Step("execution", "cpu", [KernelCall(*[name] * 5)]), Step("goto")]
    plan = Plan(steps, {name: Extent(0, 64)}, {name: (0, 1)}, 64, 64, {name: 0}, {name: "unsupported"})
    profile = Profile([ProfileRow(name, name, 1000, 0.5, 100.0, 10.0, name, name, name)], [])
    for line in f"{plan}\n{profile}\n{steps[1]}".split("\n"):
        assert line.isprintable()
        assert sum(1 + (unicodedata.east_asian_width(char) == "W") for char in line) <= width


def test_empty_plan_and_profile_print_their_summaries():
    assert str(Plan([], {}, {}, 0, 0, {}, {})).startswith("plan: 0 kernel calls in 0 steps\n")
    assert str(Profile([], [])) == "profile: 0.00 us in 0 kernel calls"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("CONV_2D a/b;a/c + ADD d;e + ADD f", "a/b (+2)"), ("a;b scratch #2", "a scratch #2"), ("my node", "my node")],
)
def test_abbreviated_name_keeps_the_first_node_and_the_suffix(name, expected):
    assert abbreviate_name(name, "CONV_2D+ADD") == expected
