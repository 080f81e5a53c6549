"""Measures the growth of resident memory over many executions, and over cycles of loading and releasing a model.

python -m tests.safety.resident --calls 1000000 --cycles 1000
"""

import argparse
import contextlib
import gc
import itertools
import mmap
from pathlib import Path

import numpy as np

import nnrt
from nnrt.execution.planner_threads import join_planner_threads
from tests.safety.seed_corpus import build_seed_corpus


def get_resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def measure_growth(actions, count):
    """Return the growth in bytes and objects over `count` round-robin calls of `actions`, after a warm-up.

    It is the smaller of two measurements, since a leak recurs and the heap's growth for a late plan does not.
    """
    readings = []
    for call_count in (0, count // 4, count, count):  # The second reading is the first whose list stays on the heap.
        for action in itertools.islice(itertools.cycle(actions), call_count):
            action()
        join_planner_threads()  # The exact plans that the warm-up requested are not growth.
        gc.collect()
        objects = len(gc.get_objects())  # First, since the list takes memory.
        readings.append((get_resident_bytes(), objects))
    return np.diff(readings[1:], axis=0).min(axis=0).tolist()


def measure_call_growth(count):
    """Execute the corpus models `count` times in total, including calls that fail or need input conversion."""
    calls = [(nnrt.Runtime(data, threads=1), arrays) for data, arrays in build_seed_corpus()]
    calls += [(runtime, [x.astype("f8") if x.dtype == "f4" else x for x in arrays]) for runtime, arrays in calls]
    lookup = nnrt.trace(lambda x, i: x[i], nnrt.TensorSpec(shape=(3,)), nnrt.TensorSpec(dtype="int64", shape=(2,)))
    failing = nnrt.Runtime(lookup)

    def execute_invalid_index():
        with contextlib.suppress(nnrt.ExecutionError):
            failing.execute([np.ones(3), np.array([0, 7])])

    return measure_growth(
        [execute_invalid_index, *(lambda call=call: call[0].execute(call[1]) for call in calls)], count
    )


def measure_reload_growth(count):
    return measure_growth(
        [lambda file=file: nnrt.Runtime(file[0]).execute(file[1]) for file in build_seed_corpus()], count
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--cycles", type=int, default=1000)
    options = parser.parse_args()
    for unit, count, measure in (
        ("calls", options.calls, measure_call_growth),
        ("cycles", options.cycles, measure_reload_growth),
    ):
        print("{} {}: {:+} resident bytes, {:+} objects".format(count, unit, *measure(count)))
