"""Print nnrt's speedup over the fastest correct peer on each model in a directory, then the manual's table by suite.

    python -m benchmarks.speedups DIRECTORY

`benchmarks.chart` reads this output. The exit status is 1 if nnrt fails on any model.
"""

import argparse
import contextlib
import functools
import statistics
import sys
from pathlib import Path

import nnrt
from benchmarks.timing import measure_interleaved
from benchmarks.workloads import find_workloads
from nnrt.cli.engines import PEERS, REFERENCES
from nnrt.cli.options import make_number_parser
from nnrt.errors import escape_unprintable
from nnrt.io.text_format import format_duration

ROUND_SECONDS = 0.03


def open_correct_peers(workload, references):
    """Return a run function, by label, for each mode of each peer whose outputs match `references`."""
    peers = {}
    for name in workload.engines[1:]:
        modes = {name: {}}
        if name in REFERENCES.values():
            modes[f"{name} (unoptimized)"] = {"optimized": False}
        for label, options in modes.items():
            with contextlib.suppress(Exception):  # Each peer has its own exception types for an unsupported model.
                run = PEERS[name].open(workload.request, **options)
                if not workload.find_mismatch(run(workload.request.arrays), references):
                    peers[label] = run
    return peers


def measure_workload(workload, round_count):
    """Return the median seconds per call of nnrt and of each correct peer. Raise nnrt.Error if nnrt is incorrect."""
    run, arrays = workload.open("nnrt"), workload.request.arrays
    outputs = run(arrays)
    try:
        references = workload.references or [outputs]
    except Exception:  # The reference runtime cannot run the model, so the other peers must agree with nnrt.
        references = [outputs]
    if mismatch := workload.find_mismatch(outputs, references):
        raise nnrt.Error(mismatch)
    runs = {"nnrt": run, **open_correct_peers(workload, references)}
    functions = {label: functools.partial(run, arrays) for label, run in runs.items()}
    return measure_interleaved(functions, round_count, ROUND_SECONDS)


def format_summary(speedups_by_suite):
    lines = ["| Suite | Files | Geometric mean | Minimum |", "|---|--:|--:|--:|"]
    lines += [
        f"| {suite} | {len(speedups)} | {statistics.geometric_mean(speedups):.2f} | {min(speedups):.2f} |"
        for suite, speedups in speedups_by_suite.items()
    ]
    return "\n".join(lines)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="contains .onnx and .tflite files, and optionally manifest.json")
    parser.add_argument("--threads", type=make_number_parser(int, 1), default=1, help="for every engine (default: 1)")
    parser.add_argument("--rounds", type=make_number_parser(int, 1), default=7, help="per engine (default: 7)")
    parser.add_argument("--suites", nargs="+", metavar="NAME", help="only these suites of the manifest")
    parser.add_argument("--filter", default="", metavar="TEXT", help="only the files whose names contain this text")
    options = parser.parse_args(arguments)
    if not options.directory.is_dir():
        parser.error(f"{options.directory} is not a directory")
    workloads = [
        workload
        for workload in find_workloads(options.directory, options.threads)
        if workload.directory
        and options.filter in workload.name
        and workload.suite in (options.suites or [workload.suite])
    ]
    if not workloads:
        parser.error(f"{options.directory} contains no matching model")
    return workloads, options.rounds


def main(arguments=None):
    workloads, round_count = parse_arguments(arguments)
    speedups_by_suite, failure_count = {}, 0
    for workload in workloads:
        prefix = escape_unprintable(f"{workload.suite:8} {workload.name:34}")
        try:
            medians = measure_workload(workload, round_count)
        except (nnrt.Error, OSError, ImportError) as error:
            failure_count += 1
            print(prefix, "FAILED:", escape_unprintable(str(error)), flush=True)
            continue
        nnrt_seconds = medians.pop("nnrt")
        if not medians:
            print(prefix, f"no correct peer; nnrt {format_duration(nnrt_seconds)}", flush=True)
            continue
        peer = min(medians, key=medians.get)
        speedups_by_suite.setdefault(workload.suite, []).append(speedup := medians[peer] / nnrt_seconds)
        times = f"nnrt {format_duration(nnrt_seconds)}, {peer} {format_duration(medians[peer])}"
        print(prefix, f"{speedup:7.2f}x  {times}", flush=True)
    print(f"\n{format_summary(speedups_by_suite)}")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
