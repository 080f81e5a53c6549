"""Times nnrt on a GPU beside PyTorch, JAX and nnrt's CPU device, and prints a Markdown table of milliseconds."""

import argparse
import json
import os
import statistics
import subprocess
import sys

import numpy as np

from benchmarks.cuda.frameworks import FRAMEWORKS
from benchmarks.cuda.workloads import WORKLOADS

_REFERENCE = "nnrt, one CPU thread"
_ROUND_COUNT = 3


def start_worker(python, framework_name, workload_name):
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [python, "-m", "benchmarks.cuda.worker", framework_name, workload_name]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def read_reply(worker):
    """Return an empty reply if the worker has failed. Its error is on standard error."""
    return json.loads(worker.stdout.readline() or "{}")


def is_correct(result, expected):
    """Floats agree within 1e-4 of the largest, which TF32 would not. Near ties may change a few searched tokens."""
    result, expected = np.array(result), np.array(expected)
    if expected.dtype.kind == "f":
        return np.abs(result - expected).max() <= 1e-4 * np.abs(expected).max()
    return (result == expected).mean() >= 0.95


def measure_workload(workers, results):
    """Return the median milliseconds of each runner that gives the right result. The workers run in turn."""
    rounds = [{} for _ in range(_ROUND_COUNT)]
    for durations in rounds:
        for worker in (worker for worker in workers if worker.poll() is None):
            print(file=worker.stdin, flush=True)
            durations |= read_reply(worker)
    names = [name for name, result in results.items() if is_correct(result, results[_REFERENCE])]
    return {name: 1e3 * statistics.median(durations[name] for durations in rounds) for name in names}


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: all")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has PyTorch and JAX")
    options = parser.parse_args()
    pythons = dict.fromkeys(FRAMEWORKS, options.peer_python) | {"nnrt": sys.executable}
    # All workers compile at once, and none is timed until all have finished.
    workers = {
        name: [start_worker(python, framework_name, name) for framework_name, python in pythons.items()]
        for name in options.workloads or WORKLOADS
    }
    results = {
        name: {k: v for worker in group for k, v in read_reply(worker).items()} for name, group in workers.items()
    }
    columns = list(dict.fromkeys(runner for by_runner in results.values() for runner in by_runner))
    print(f"| Workload | Speedup | {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) + 1)}")
    for name, group in workers.items():
        times = measure_workload(group, results[name])
        fastest_peer = min((value for runner, value in times.items() if not runner.startswith("nnrt")), default=np.nan)
        cells = [f"{times[runner]:.4g}" if runner in times else "wrong or failed" for runner in columns]
        print(f"| {name} | {fastest_peer / times.get('nnrt', np.nan):.2f} | {' | '.join(cells)} |", flush=True)
        for worker in group:
            worker.communicate()


if __name__ == "__main__":
    main()
