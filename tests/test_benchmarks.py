"""Tests of the benchmarks' workloads, the table of speedups and the chart."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import chart, parallelism, speedups
from benchmarks.workloads import find_workloads
from nnrt import TensorSpec, ops
from tests.missing_peers import requires_onnxruntime
from tests.support import generate_normal, save_function, trace_function


def test_workload_inputs_come_from_files_the_manifest_or_the_generator(tmp_path):
    for name in ("stored", "listed", "unlisted"):
        save_function(lambda x: -x, tmp_path / f"{name}.onnx", TensorSpec(shape=(None,)))
    np.savez(tmp_path / "stored.onnx.npz", in_0=[1.0, 2.0])
    entry = {"file": "listed.onnx", "suite": "mine", "inputs": [{"shape": [3], "value": 7}]}
    (tmp_path / "manifest.json").write_text(json.dumps([entry]))
    listed, stored, generated = (workload for workload in find_workloads(tmp_path, 1) if workload.directory)
    assert (listed.suite, listed.request.arrays[0].tolist(), stored.request.arrays[0].tolist()) == (
        "mine",
        [7, 7, 7],
        [1, 2],
    )
    assert generated.open_checked("nnrt")(generated.request.arrays)[0].shape == (1,)
    with pytest.raises(pytest.fail.Exception, match="incorrect"):
        generated.check_outputs("nnrt", [np.ones(1)], [[np.zeros(1)]])


def test_json_and_text_results_give_the_speedup_over_the_fastest_peer():
    runs = [
        {"extra_info": {"suite": "loops", "model": "a.onnx", "label": label}, "stats": {"median": median}}
        for label, median in (("nnrt", 2), ("onnxruntime", 30), ("openvino", 25))
    ]
    text = (
        "loops  a.onnx  12.50x  onnxruntime 3.0 us\nloops  b.onnx  exit 1\n1 of 2 right; geomean 12.50x, worst 12.50x"
    )
    assert (
        chart.parse_speedups(json.dumps({"benchmarks": runs}))
        == chart.parse_speedups(text)
        == {"loops": {"a.onnx": 12.5}}
    )


def test_chart_bars_start_at_one_on_a_logarithmic_scale(tmp_path):
    (tmp_path / "results").write_text("s <a> 2.00x\ns b 8.00x\ns c 0.50x\n")
    chart.main([str(tmp_path / "results"), "-o", str(tmp_path / "chart.svg")])
    _, *bars = ElementTree.parse(tmp_path / "chart.svg").iterfind("{*}rect")
    (start, eight), (_, two), (left, half) = ((float(bar.get("x")), float(bar.get("width"))) for bar in bars)
    assert (eight, half, left + half) == pytest.approx((3 * two, two, start), abs=0.3)


def test_speedups_prints_the_table_by_suite_and_reports_failures(tmp_path, capsys, monkeypatch):
    medians = iter([{"nnrt": 1, "onnxruntime": 2, "openvino": 3}, {"nnrt": 1, "onnxruntime": 9, "openvino": 8}])
    monkeypatch.setattr(speedups, "measure_interleaved", lambda *_: next(medians))
    monkeypatch.setattr(speedups, "open_correct_peers", lambda *_: {})
    for name in ("a", "b"):
        save_function(lambda x: -x, tmp_path / f"{name}.onnx", TensorSpec(shape=(2,)))
    (tmp_path / "truncated.onnx").write_bytes((tmp_path / "a.onnx").read_bytes()[:20])
    assert speedups.main([str(tmp_path)]) == 1
    text = capsys.readouterr().out
    assert "| files | 2 | 4.00 | 2.00 |" in text and "FAILED" in text
    assert chart.parse_speedups(text) == {"files": {"a.onnx": 2, "b.onnx": 8}}


@requires_onnxruntime
def test_speedups_excludes_peers_with_incorrect_outputs(tmp_path):
    save_function(lambda x: -x, tmp_path / "negate.onnx", TensorSpec(shape=(2,)))
    (tmp_path / "manifest.json").write_text(json.dumps([{"file": "negate.onnx", "openvino": False}]))
    workload = find_workloads(tmp_path, 1)[-1]
    assert list(speedups.measure_workload(workload, 1)) == ["nnrt", "onnxruntime", "onnxruntime (unoptimized)"]
    assert speedups.open_correct_peers(workload, [[np.ones(2, "float32")]]) == {}


def test_parallelism_attributes_jobs_to_their_kernel_calls():
    arrays = [generate_normal(4096, 256), generate_normal(3)]
    model = trace_function(lambda large, small: (ops.softmax(large), ops.exp(small)), *arrays)
    serial, parallel = sorted(parallelism.measure_calls(model, arrays, 16, 2), key=lambda call: call.task_counts)
    assert serial.task_counts == [] and serial.serial_nanoseconds == serial.nanoseconds
    assert min(parallel.task_counts) >= 16 and 0 <= parallel.serial_nanoseconds < parallel.nanoseconds


@pytest.mark.parametrize(("task_count", "max_task_nanoseconds", "expected"), [(4, 40, 40), (20, 8, 16), (32, 70, 70)])
def test_parallelism_estimates_jobs_by_rounds_or_the_longest_task(task_count, max_task_nanoseconds, expected):
    job = {"nanoseconds": 160, "task_count": task_count, "max_task_nanoseconds": max_task_nanoseconds}
    assert parallelism.estimate_job_nanoseconds(job, 16) == expected
