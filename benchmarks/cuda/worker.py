"""Prepares one workload on one framework, and then times it for each line on standard input. It prints JSON lines."""

import json
import statistics
import sys
import time

from benchmarks.cuda.frameworks import FRAMEWORKS
from benchmarks.cuda.workloads import WORKLOADS

_ROUND_SECONDS = 0.1


def measure_median(run, inputs):
    durations = []
    while sum(durations) < _ROUND_SECONDS:
        start = time.perf_counter()
        run(inputs)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def main(framework_name, workload_name):
    workload = WORKLOADS[workload_name]()
    runners = FRAMEWORKS[framework_name]().create_runners(workload)
    print(json.dumps({name: run(workload.inputs).tolist() for name, run in runners.items()}), flush=True)
    for _ in sys.stdin:
        print(json.dumps({name: measure_median(run, workload.inputs) for name, run in runners.items()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
