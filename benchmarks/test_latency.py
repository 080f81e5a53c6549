"""Measures first-call latency, tail latency, and the latency at a sequence length that has not been seen before."""

import statistics

import numpy as np
import pytest

import nnrt
from nnrt.cli.latency import compute_statistics, measure_latencies

CALL_COUNT, COLD_START_COUNT = 1_000_000, 9
LENGTHS = range(65, 128)
control_workloads = pytest.mark.workloads("policy", "go1_policy.onnx")


def open_prepared(workload, engine):
    if engine != "nnrt":
        return workload.open(engine)
    runtime = nnrt.Runtime(workload.request.path, threads=workload.thread_count)
    runtime.prepare(workload.request.arrays)
    return runtime.execute


def resize_inputs(arrays, axis, length):
    """Truncate or repeat `axis` to `length`. In inputs of lower rank, replace values equal to the old length."""
    old_length = arrays[0].shape[axis]
    return [
        np.take(x, range(length), axis, mode="wrap") if x.ndim > axis else np.where(x == old_length, length, x)
        for x in arrays
    ]


@control_workloads
def test_first_call(measure, workload, engine):
    def create_arguments():
        return (open_prepared(workload, engine), workload.request.arrays), {}

    measure(
        f"first call: {workload.name}",
        engine,
        lambda run, arrays: run(arrays),
        setup=create_arguments,
        rounds=COLD_START_COUNT,
    )


@control_workloads
def test_tail_latency(benchmark, record, workload, engine):
    benchmark.group, calls = f"{CALL_COUNT:,} calls", 1000 if benchmark.disabled else CALL_COUNT
    times = benchmark.pedantic(
        measure_latencies, (open_prepared(workload, engine), workload.request.arrays), {"min_calls": calls}
    )
    benchmark.extra_info.update(compute_statistics(times, (99, 99.99)))
    for name in ("p50",) if benchmark.disabled else ("p50", "p99.99"):
        record(f"{name} of {calls:,} calls: {workload.name}", engine, benchmark.extra_info[name])


@pytest.mark.workloads("encoder", "minilm_l6.onnx", "ppocr_v4_rec.onnx", "piper_ljspeech.onnx")
def test_unseen_length(measure, record, workload, engine):
    """nnrt's second pass over the same lengths isolates the cost of a new length."""
    if engine == "openvino":
        pytest.skip("OpenVINO's model is compiled for one shape")
    run, arrays = open_prepared(workload, engine), workload.request.arrays
    declared = nnrt.load(workload.request.path).inputs[0].shape
    axis = max(axis for axis, size in enumerate(declared) if not isinstance(size, int))
    calls = [resize_inputs(arrays, axis, length) for length in LENGTHS]
    run(arrays)
    setup = (((call,), {}) for call in calls).__next__
    measure(f"unseen length: {workload.name}", engine, run, setup=setup, rounds=len(calls))
    if engine == "nnrt":
        repeat_seconds = statistics.median(measure_latencies(run, call, min_calls=1)[0] for call in calls)
        record(f"the same lengths again: {workload.name}", engine, repeat_seconds)
