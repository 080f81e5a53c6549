"""Reports how well each model's work would fill a given number of cores. It needs only one core itself.

A model is planned for `--threads` threads. The tasks of each parallel job then run one after another, and are timed.
"""

import argparse
import collections
import copy
import math
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import nnrt
from benchmarks.workloads import find_workloads
from nnrt._core import Frame
from nnrt.execution import thread_count as thread_limits
from nnrt.execution.profiling import MAX_EVENTS
from nnrt.executor import thread_pool
from nnrt.target.thresholds import override_thresholds, thresholds

PARALLEL_NANOSECONDS = 24_000  # The executor's default threshold, fixed so that autotuning does not change the jobs.
LISTED_KERNEL_COUNT = 4


class KernelCall(NamedTuple):
    kernel: str
    task_counts: list[int]
    """One for each of the call's parallel jobs."""
    nanoseconds: float
    serial_nanoseconds: float
    """The time outside the jobs."""
    ideal_nanoseconds: float
    """The time with a core for each thread, if dispatch and memory bandwidth cost nothing."""


def estimate_job_nanoseconds(job, thread_count):
    """Return the time of `job` in rounds of `thread_count` average tasks, or that of its longest task if greater."""
    round_count = math.ceil(job["task_count"] / thread_count)
    return max(round_count * job["nanoseconds"] / job["task_count"], job["max_task_nanoseconds"])


def record_calls(session, frame, arrays, thread_count):
    """Execute once on `frame`, and return a KernelCall for each call."""
    thread_pool.start_job_recording()
    try:
        session._execute(arrays, frame=frame)
    finally:
        pending_jobs = collections.deque(thread_pool.stop_job_recording())
    calls = []
    for debug_index, start, end in frame.take_timings()[1].tolist():
        jobs = []
        while pending_jobs and pending_jobs[0]["start"] < end:
            jobs.append(pending_jobs.popleft())
        serial = end - start - sum(job["nanoseconds"] for job in jobs)
        ideal = serial + sum(estimate_job_nanoseconds(job, thread_count) for job in jobs)
        kernel = frame.program.debug_info[debug_index].text
        calls.append(KernelCall(kernel, [job["task_count"] for job in jobs], end - start, serial, ideal))
    return calls


def measure_calls(model, arrays, thread_count, run_count):
    """Return the kernel calls of `model` on `arrays`, each from the run in which its ideal time was the lowest."""
    with (
        mock.patch.object(thread_limits, "get_thread_limit", return_value=thread_count),
        override_thresholds(copy.replace(thresholds), PARALLEL_NANOSECONDS),
    ):
        runtime = nnrt.Runtime(model, threads=thread_count)
        frame = Frame(runtime._variants.get_or_plan_exact(runtime._gather_inputs(arrays)).program, MAX_EVENTS)
        runs = [record_calls(runtime._fork_session(), frame, arrays, thread_count) for _ in range(run_count)]
    return [min(samples, key=lambda call: call.ideal_nanoseconds) for samples in zip(*runs, strict=True)]


def format_row(name, calls):
    """Return a Markdown row: the serial fraction, the jobs, their task counts, and the bound on the speedup."""
    total = sum(call.nanoseconds for call in calls)
    task_counts = [count for call in calls for count in call.task_counts]
    cells = (
        name,
        f"{sum(call.serial_nanoseconds for call in calls) / total:.1%}",
        str(len(task_counts)),
        "{:.0f}, {:.0f}, {:.0f}".format(*np.percentile(task_counts, (0, 50, 100))) if task_counts else "-",
        f"{total / sum(call.ideal_nanoseconds for call in calls):.1f}",
    )
    return f"| {' | '.join(cells)} |"


def format_idle_kernels(calls, thread_count):
    """Return a line for each of the kernels that leave the cores idle for the largest share of the ideal time."""
    idle_times, total = collections.Counter(), sum(call.ideal_nanoseconds for call in calls)
    for call in calls:
        label = f"{call.kernel}, {'parallel' if call.task_counts else 'serial'}"
        idle_times[label] += call.ideal_nanoseconds - call.nanoseconds / thread_count
    return "\n".join(f"{time / total:8.1%} {label}" for label, time in idle_times.most_common(LISTED_KERNEL_COUNT))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a directory of .onnx and .tflite files")
    parser.add_argument("--threads", type=int, default=16, help="the number of cores to plan for")
    parser.add_argument("--filter", default="", help="only the files whose names contain this text")
    parser.add_argument("--runs", type=int, default=4)
    parser.add_argument("--kernels", action="store_true", help="also list the kernels that leave the most cores idle")
    options = parser.parse_args()
    print("| Model | Serial fraction | Parallel jobs | Tasks per job: minimum, median, maximum | Speedup bound |")
    print("|---|--:|--:|--:|--:|")
    for workload in find_workloads(options.directory, options.threads):
        if workload.directory and options.filter in workload.name:
            calls = measure_calls(workload.request.path, workload.request.arrays, options.threads, options.runs)
            print(format_row(Path(workload.name).stem, calls), flush=True)
            if options.kernels:
                print(format_idle_kernels(calls, options.threads))


if __name__ == "__main__":
    main()
