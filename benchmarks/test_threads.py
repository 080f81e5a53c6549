"""Measures the speedup over one thread of a runtime's thread pool, and of Python threads that share one runtime."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import nnrt
from nnrt.execution.thread_count import resolve_thread_count

CALLS_PER_CORE = {"policy": 10_000, "recurrence": 200, "separable_convolutions": 100}


def test_default_threads(measure_alternately, workload):
    request = workload.request
    calls = {
        label: partial(nnrt.Runtime(request.path, signature=request.signature, threads=threads).execute, request.arrays)
        for label, threads in (("nnrt", None), ("on one thread", 1))
    }
    measure_alternately(f"default threads: {workload.name}", calls, rounds=31)


@pytest.mark.workloads(*CALLS_PER_CORE)
@pytest.mark.parametrize("label", ["nnrt", "on one thread"])
def test_shared_runtime(measure, workload, label):
    core_count, arrays = resolve_thread_count(None), workload.request.arrays
    execute = nnrt.Runtime(workload.request.path, threads=1).execute

    def run_calls(_):
        for _ in range(CALLS_PER_CORE[workload.name]):
            outputs = execute(arrays)
        return outputs

    with ThreadPoolExecutor(core_count if label == "nnrt" else 1) as pool:
        results = measure(
            f"{core_count} threads: {workload.name}", label, lambda: list(pool.map(run_calls, range(core_count)))
        )
    for outputs in results:
        workload.check_outputs("nnrt", outputs, [execute(arrays)])
