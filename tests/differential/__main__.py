"""The long run, with one process for each instruction set; or one graph, with its operations and its plan."""

import argparse
import collections
import concurrent.futures
import faulthandler
import json
import os
import subprocess
import sys

from nnrt import kernels, passes
from tests.differential.cases import FAMILIES, ONNX_FAMILY, describe_failure, find_failure, run_case

# ONNX networks are one graph in 51, since each takes as long as ten others.
_ROTATION = [*FAMILIES] * 10 + [ONNX_FAMILY]
_TIMEOUT_SECONDS = 300
_PROGRESS_INTERVAL = 1000


def get_case(index):
    """Return the family and the seed of graph `index` of the long run. Each family's seeds are consecutive."""
    cycle, offset = divmod(index, len(_ROTATION))
    name = _ROTATION[offset]
    return name, cycle * _ROTATION.count(name) + _ROTATION[:offset].count(name)


def run_worker(start, stop):
    """Print a line of JSON for each graph: its failure, or null."""
    faulthandler.enable()
    for index in range(start, stop):
        faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)
        print(json.dumps(find_failure(*get_case(index))), flush=True)


def run_range(isa, start, stop):
    """Return a Counter of (family, passed). A crash or a timeout fails one graph, and a new worker runs the rest."""
    counts, index = collections.Counter(), start

    def record_result(failure):
        nonlocal index
        counts[get_case(index)[0], failure is None] += 1
        index += 1
        if failure:
            print(failure, flush=True)
        if index % _PROGRESS_INTERVAL == 0:
            print(f"{isa}: graphs {start} to {index - 1} are done", flush=True)

    while index < stop:
        command = [sys.executable, "-m", __package__, "--worker", f"--first={index}", f"--count={stop - index}"]
        environment = os.environ | {"NNRT_ISA": isa, "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as worker:
            for line in worker.stdout:
                record_result(json.loads(line))
        if index < stop:
            record_result(describe_failure(*get_case(index), f"the process exited with {worker.returncode}", isa))
    return counts


def run_all(isas, first, count):
    """Give each instruction set a contiguous part of the graphs. Return the number of failures."""
    bounds = [first + count * part // len(isas) for part in range(len(isas) + 1)]
    with concurrent.futures.ThreadPoolExecutor(len(isas)) as pool:
        results = list(pool.map(run_range, isas, bounds, bounds[1:]))
    print(f"{'family':16}{'instruction set':16}{'passed':>8}{'failed':>8}")
    for name in dict.fromkeys(_ROTATION):
        for isa, counts in zip(isas, results, strict=True):
            print(f"{name:16}{isa:16}{counts[name, True]:8}{counts[name, False]:8}")
    failure_count = sum(counts[name, False] for counts in results for name in set(_ROTATION))
    print(f"{'total':32}{count - failure_count:8}{failure_count:8}")
    return failure_count


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the index of the first graph")
    parser.add_argument("--count", type=int, default=50_000, help="the number of graphs")
    parser.add_argument("--family", choices=sorted(set(_ROTATION)), help="run one graph of this family")
    parser.add_argument("--seed", type=int, default=0, help="the seed of that graph")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    passes.settings.verify = True
    if options.family:
        run_case(options.family, options.seed, print)
    elif options.worker:
        run_worker(options.first, options.first + options.count)
    else:
        isas = [kernels.ISA] if os.environ.get("NNRT_ISA") else kernels.SUPPORTED_ISAS
        sys.exit(bool(run_all(isas, options.first, options.count)))


if __name__ == "__main__":
    main()
