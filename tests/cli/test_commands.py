"""End-to-end tests of each command's text, JSON and exit status."""

import json
import os
import re
import sys
import threading
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import nnrt
from nnrt import TensorSpec, ops
from nnrt.cli import engines, report
from nnrt.cli.isolation import PeerError, run_in_subprocess
from tests.cli.conftest import WEIGHTS
from tests.frontends.tflite.writer import Graph, Tensor, apply_operator, make_input, write_model
from tests.missing_peers import requires_onnxruntime
from tests.support import assert_outputs_close, generate_normal, run_python, save_function

X = generate_normal(2, 4)


class MatMulDevice(nnrt.Device):
    name = "matmul_only"

    def cost(self, operation, preference):
        return 0.01 if operation.kind == "matmul" else None

    def prepare(self, model):
        return nnrt.Runtime(model).execute


class IncorrectMatMulDevice(MatMulDevice):
    crossing_cost = 0

    def prepare(self, model):
        run = super().prepare(model)
        return lambda arrays: [output + 1 for output in run(arrays)]


@pytest.fixture
def two_signatures(tmp_path):
    x = make_input(np.zeros((1, 3), "int8"), 0.5, 2, signature=(-1, 3))
    graphs = {
        "real": Graph([apply_operator("DEQUANTIZE", x, out=Tensor())]),
        "negative": Graph([apply_operator("NEG", make_input(X))]),
    }
    (tmp_path / "two.tflite").write_bytes(write_model(graphs))
    return "two.tflite"


def test_demo_computes_the_eigenvalue_in_a_loop(command):
    data = command("demo", "--json").data
    assert data["eigenvalue"] == pytest.approx(data["expected"], rel=1e-4) and data["iterations"] > 10
    assert "while" in [step["kind"] for step in data["plan"]["steps"]]


def test_package_runs_as_a_module():
    code = "import runpy, sys; sys.argv[1:] = ['--version']; runpy.run_module('nnrt', run_name='__main__')"
    assert run_python(code) == f"nnrt {nnrt.__version__}"


def test_run_saves_outputs_under_their_names(command, loop_file):
    np.save("x.npy", X)
    result = command("run", loop_file, "x.npy", "-o", "y.npz", "iterations=2", "--json")
    y = np.tanh(np.tanh(X @ WEIGHTS) @ WEIGHTS)
    with np.load("y.npz") as stored:
        assert_outputs_close([stored["file"], stored["total/sum"]], [y, y.sum()])
    summary = result.data["outputs"][0]
    assert (summary["name"], summary["shape"], result.data["generated"]) == ("file", [2, 4], [])
    assert [summary[key] for key in ("min", "mean", "max")] == pytest.approx([y.min(), y.mean(), y.max()], abs=1e-5)


def test_run_lists_generated_inputs(command, loop_file):
    text = command("run", loop_file, "--dim", "batch=3").text
    assert (
        "generated inputs: x float32[3, 4], iterations int64[]" in text and "float32[3, 4]" in text.split("output")[1]
    )


def test_non_finite_values_produce_valid_json(command):
    save_function(lambda x: (ops.log(x), x[:0]), "log.onnx", TensorSpec(shape=(3,)))
    logarithms, empty = command("run", "log.onnx", "x=[-1, 0, 1]", "--json").data["outputs"]
    assert (logarithms["first_values"], logarithms["not_finite"], empty["max"]) == ([None, None, 0], 2, None)
    assert "nan -inf 0 (2 not finite)" in command("run", "log.onnx", "x=[-1, 0, 1]").text


def test_run_and_check_accept_a_signature(command, two_signatures):
    command("run", two_signatures, "in0=[[2, 4, -2]]", "--signature", "real", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [[0, 1, -2]]
    assert command("check", two_signatures, "--signature", "negative", "--json").data["agrees"]


def test_inspect_lists_signatures_and_quantization(command, two_signatures):
    data = command("inspect", two_signatures, "--json").data
    assert command("inspect", two_signatures).status == 0
    assert (data["signature"], data["signatures"]) == ("real", ["real", "negative"])
    assert (data["inputs"][0]["shape"], data["inputs"][0]["quantization"]["scale"]) == ([None, 3], 0.5)
    assert "int8[?, 3]  scale 0.5, zero point 2" in command("inspect", two_signatures).text.replace("    ", " ")


def test_inspect_lists_unsupported_operators_and_fails(command):
    text = """<ir_version: 8, opset_import: ["" : 17, "odd" : 1]> g (float[2] x) => (float[2] y) {
        a = Relu(x) b = odd.Twist(a) y = Relu(b) }"""
    model = onnx.parser.parse_model(text)
    model.graph.input[0].name = model.graph.node[0].input[0] = "x\x1b[2J"
    onnx.save(model, "odd.onnx")
    data = command("inspect", "odd.onnx", "--json").data
    assert data["operators"] == {"Relu": 2, "Twist": 1} and "Twist" in data["unsupported"][0]
    result = command("inspect", "odd.onnx")
    assert "x\\x1b[2J" in result.text and result.status == 1


def test_plan_is_symbolic_without_input_options(command, loop_file):
    assert command("plan", loop_file).text.strip() == str(nnrt.Runtime(loop_file).plan())
    assert command("plan", loop_file, "--shape", "x=64x4", "--json").data["generated"] == ["x", "iterations"]


def test_plan_reports_placement_reasons(command, loop_file):
    arguments = ("plan", loop_file, "--dim", "batch=64", "--device", f"{__name__}:MatMulDevice", "--device", "cpu")
    data = command(*arguments, "--json").data
    assert "matmul_only" in [step["device"] for step in data["steps"]]
    assert any("matmul_only" in reason for reason in data["reasons"].values())
    assert "Why it is not" in Path(command(*arguments, "--html", "p.html").text.split()[-1]).read_text()


def test_profile_counts_loop_iterations(command, loop_file):
    rows = command("profile", loop_file, "iterations=7", "--trace", "trace.json", "--json").data["rows"]
    assert 7 in [row["calls"] for row in rows]
    assert len(json.loads(Path("trace.json").read_text())["traceEvents"]) == sum(row["calls"] for row in rows)


@requires_onnxruntime
def test_bench_continues_after_a_peer_fails(command, loop_file):
    data = command("bench", loop_file, "--seconds", 0, "--peers", "litert", "onnxruntime", "--json").data
    assert (list(data["engines"]), list(data["failures"])) == (["nnrt", "onnxruntime"], ["litert"])
    assert data["engines"]["onnxruntime"]["difference"] is None
    assert list(data["engines"]["nnrt"]["seconds"]) == ["min", "p50", "max"]
    assert data["engines"]["onnxruntime"]["load_seconds"] > 0


@requires_onnxruntime
def test_check_distinguishes_correct_from_incorrect_outputs(command, loop_file):
    text = command("check", loop_file, "--tolerance", 0.001).text
    assert text.endswith("nnrt agrees with onnxruntime\n") and "relative: --tolerance, 0.001," in text
    result = command("check", loop_file, "--device", f"{__name__}:IncorrectMatMulDevice", "--device", "cpu")
    assert result.status == 1 and "exceeds the tolerance" in result.text and "amplify" not in result.text


@requires_onnxruntime
def test_check_explains_a_difference_under_dynamic_quantization(command):
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[2, 2] x) => (float[2, 2] y, uint8[2, 2] quantized) {
        y = MatMul(x, x)  quantized, scale, zero = DynamicQuantizeLinear(x) }"""
    onnx.save(onnx.parser.parse_model(text), "dynamic.onnx")
    result = command("check", "dynamic.onnx", "--device", f"{__name__}:IncorrectMatMulDevice", "--device", "cpu")
    assert result.status == 1 and "amplify" in result.text


def test_check_names_the_missing_package(command, loop_file, monkeypatch):
    monkeypatch.setitem(engines.PEERS, "onnxruntime", engines.PEERS["onnxruntime"]._replace(module="absent"))
    assert "pip install onnxruntime" in command("check", loop_file).errors


def test_run_and_bench_report_load_and_planning_time(command, loop_file):
    bench_arguments = ("bench", loop_file, "--seconds", 0, "--peers")
    for times in (
        command("run", loop_file, "--json").data,
        command(*bench_arguments, "--json").data["engines"]["nnrt"],
    ):
        assert times["load_seconds"] > 0 and times["planning_seconds"] > 0
    for text in (command("run", loop_file).text, command(*bench_arguments).text):
        assert re.search(r"load +[\d.]+ [um]?s,?\splanning +[\d.]+ [um]?s", text)
    assert "p90 needs 100 calls" in text and "p99" not in text


def test_plan_and_profile_json_describe_each_call(command, loop_file):
    plan, profile = (command(name, loop_file, "--dim", "batch=3", "--json").data for name in ("plan", "profile"))
    calls = [call for step in plan["steps"] for call in step["calls"]]
    assert plan["summary"]["calls"] == len(calls)
    for rows in (calls, profile["rows"]):
        assert ("MatMul", "float32", "[3,4]") in [(row["operator"][:6], row["dtype"], row["shape"]) for row in rows]
    assert sum(total["seconds"] for total in profile["operators"]) == pytest.approx(profile["seconds"])


@pytest.mark.parametrize("arguments", ["inspect", "run", "plan", "profile", "bench --seconds 0 --peers"])
def test_output_fits_the_terminal_despite_long_names(command, monkeypatch, arguments):
    save_function(lambda x: {"scope/" * 100: ops.tanh(x @ WEIGHTS)}, "long.onnx", X)
    monkeypatch.setenv("COLUMNS", "80")
    name, *options = arguments.split()
    assert 0 < max(map(len, command(name, "long.onnx", *options).text.splitlines())) <= 80


def test_subprocess_exit_raises_peer_error():
    with pytest.raises(PeerError, match="status 3"):
        run_in_subprocess(os._exit, 3)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("run absent.onnx", 1, "cannot read 'absent.onnx'"),
        ("run MODEL y=1", 1, "there is no input 'y'"),
        ("run MODEL iterations=0.5", 1, "'iterations' must be int64"),
        ("run MODEL --shape x=2,5", 1, "must have shape ('batch', 4)"),
        ("run MODEL --shape x=two", 2, "expected a name and sizes"),
        ("run MODEL --dim batch=99999999999", 1, "exceeds nnrt.limits"),
        ("run MODEL --dim bach=2", 1, "expected one of ['batch']"),
        ("run MODEL -o y.npy", 1, "use an .npz file"),
        ("run MODEL -o no/directory.npz", 1, "No such file"),
        ("run MODEL iterations=1000000000000 --timeout 0.01", 1, "generated inputs: x"),
        ("run MODEL --threads 0", 1, "threads must be"),
        ("plan MODEL --device gpu", 1, "unknown device 'gpu'"),
        ("plan MODEL --device absent:Device", 1, "No module named 'absent'"),
        ("bench MODEL --seconds nan", 2, "expected a finite float >= 0"),
        ("run MODEL --thread-count 2", 2, "unrecognized arguments: --thread-count"),
        ("inspect MODEL x.npy", 2, "unrecognized arguments: x.npy"),
        ("walk", 2, "invalid choice"),
    ],
)
def test_error_message_is_one_line(command, loop_file, arguments, status, message):
    result = command(*(loop_file if argument == "MODEL" else argument for argument in arguments.split()))
    assert (result.status, result.text, result.errors.count("\n")) == (status, "", 1)
    assert message in result.errors


def test_progress_appears_only_after_its_delay(monkeypatch):
    written, has_output = [], threading.Event()

    class Log:
        def isatty(self):
            return False

        def write(self, text):
            written.append(text)
            has_output.set()

    monkeypatch.setattr(sys, "stderr", Log())
    monkeypatch.setattr(report, "PROGRESS_SECONDS", 1000)
    with report.show_progress("quick"):
        pass
    monkeypatch.setattr(report, "PROGRESS_SECONDS", 0.001)
    with report.show_progress("slow"):
        has_output.wait(60)
    assert "".join(written) == "slow...\n"


def test_text_outside_the_encoding_of_stdout_is_escaped(loop_file, tmp_path):
    path = tmp_path / "modèle.onnx"
    path.write_bytes(loop_file.read_bytes())
    code = f"import sys, nnrt.cli; sys.exit(nnrt.cli.main(['inspect', {str(path)!a}]))"
    assert r"mod\xe8le.onnx" in run_python(code, PYTHONIOENCODING="ascii")
