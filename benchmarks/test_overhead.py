"""Measures the per-call overhead on a one-operation model, calling each engine's method without a wrapper."""

import itertools

import pytest

from nnrt.cli.engines import create_onnxruntime_session

CALL_COUNT = 1000
GROUP = f"{CALL_COUNT:,} calls of one operation"
pytestmark = pytest.mark.workloads("one_operation")


def test_execute(measure, workload):
    def call_repeatedly(execute, inputs):
        for _ in itertools.repeat(None, CALL_COUNT):
            outputs = execute(inputs)
        return outputs

    outputs = measure(GROUP, "nnrt", call_repeatedly, workload.open("nnrt"), workload.request.inputs)
    workload.check_outputs("nnrt", outputs, [[workload.request.arrays[0].clip(0)]])


def test_onnxruntime_run(measure, workload):
    def call_repeatedly(run, inputs):
        for _ in itertools.repeat(None, CALL_COUNT):
            run(None, inputs)

    if "onnxruntime" not in workload.engines:
        pytest.skip("onnxruntime is not installed")
    measure(
        GROUP, "onnxruntime", call_repeatedly, create_onnxruntime_session(workload.request).run, workload.request.inputs
    )
