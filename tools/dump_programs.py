"""Print a digest of every program that the planner makes for a directory of models.

A refactoring must leave the output unchanged. The digest excludes kernel names, so they may change:

    python -m tools.dump_programs MODEL_DIRECTORY > before.txt
"""

import argparse
import contextlib
import hashlib
from pathlib import Path

import msgspec
import numpy as np

import nnrt
from benchmarks.workloads import find_workloads
from nnrt.planner import pipeline


def format_program(program):
    digest = hashlib.sha256()
    for field in (*msgspec.structs.astuple(program), *program.constants):
        if isinstance(field, np.ndarray):
            digest.update(field.tobytes())
    sizes = f"{len(program.bytecode)} words, {len(program.calls)} calls, arena {program.arena_bytes}"
    return f"{digest.hexdigest()[:16]} {sizes}"


def dump_programs(workload):
    """Print the digests of the static-shape program for one thread, and of the symbolic program for two."""
    request, plan_program = workload.request, pipeline.plan_program

    def plan_and_print(*arguments):
        program, plan = plan_program(*arguments)
        print(workload.name, format_program(program), flush=True)
        return program, plan

    pipeline.plan_program = plan_and_print
    try:
        nnrt.Runtime(request.path, signature=request.signature, threads=1).plan(request.arrays)
        with contextlib.suppress(nnrt.InputError):  # The plan depends on the values of the inputs.
            nnrt.Runtime(request.path, signature=request.signature, threads=2).prepare()
    finally:
        pipeline.plan_program = plan_program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--filter", default="", help="only the models whose names contain this text")
    options = parser.parse_args()
    for workload in find_workloads(options.directory, 1):
        if options.filter in workload.name:
            dump_programs(workload)
