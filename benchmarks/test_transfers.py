"""Measures the overhead of a transfer between devices, and how partitioning time scales with the operation count.

The overhead is the time of `test_transfer_overhead[device]`, minus those of `[cpu]` and `[direct call]`, divided by
ITERATION_COUNT.
"""

import numpy as np
import pytest

import nnrt
from nnrt.planner.partition import partition_graph

ITERATION_COUNT = 1000
X = np.ones(16, np.float32)


class NegationDevice(nnrt.Device):
    name = "negation"

    def cost(self, operation, preference):
        return 0.1 if operation.kind == "negative" else None

    def prepare(self, model):
        return lambda arrays: [np.negative(arrays[0])]


@pytest.mark.benchmark(group=f"{ITERATION_COUNT} transfers")
@pytest.mark.parametrize("variant", ["device", "cpu", "direct call"])
def test_transfer_overhead(benchmark, variant):
    model = nnrt.trace(lambda x: nnrt.fori_loop(0, ITERATION_COUNT, lambda _, x: -nnrt.ops.abs(x), x), X)
    devices = [nnrt.devices.CpuDevice(), *[NegationDevice()] * (variant == "device")]
    runtime, run, arrays = nnrt.Runtime(model, devices=devices, threads=1), NegationDevice().prepare(None), [X]
    assert ("negation" in [step.device for step in runtime.plan().steps]) == (variant == "device")

    def call_directly(_):
        for _ in range(ITERATION_COUNT):
            results = run(arrays)
        return results

    np.testing.assert_array_equal(benchmark(call_directly if variant == "direct call" else runtime.execute, X), [-X])


# The garbage collector would add the cost of traversing every other object in the process.
@pytest.mark.benchmark(group="partitioning", disable_gc=True)
@pytest.mark.parametrize("operations", [1_000, 10_000])
def test_partitioning(benchmark, operations):
    def apply_operations(x):
        for _ in range(operations // 4):
            x = -nnrt.ops.sin(x) * x + 1
        return x

    def create_arguments():
        return (
            nnrt.trace(apply_operations, X).main,
            [NegationDevice(), nnrt.devices.CpuDevice()],
            "fast_single_answer",
        ), {}

    assert benchmark.pedantic(partition_graph, setup=create_arguments, rounds=5)
