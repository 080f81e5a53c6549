"""Measures startup time and resident memory, each in a new process."""

import compileall
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import nnrt
from nnrt.cli import engines

ROUNDS = 3


@pytest.fixture(scope="module", autouse=True)
def _compile_bytecode():
    """pip compiled the peers. A checkout has no bytecode where PYTHONDONTWRITEBYTECODE is set."""
    compileall.compile_dir(Path(nnrt.__file__).parent, quiet=1)


@pytest.fixture
def launcher_factory(workload, tmp_path):
    """A factory of functions that start a process and return its time to first result and its resident bytes."""

    def create_launcher(engine, imports=(), **options):
        request_file = tmp_path / f"{engine}.pickle"
        request_file.write_bytes(pickle.dumps((engines.__file__, engine, tuple(workload.request), options, imports)))
        command = [sys.executable, Path(__file__).with_name("fresh_process.py"), request_file]

        def launch_process():
            process = subprocess.run(command, capture_output=True, text=True, timeout=600)
            if process.returncode:
                (pytest.fail if engine == "nnrt" else pytest.skip)(f"{engine} failed: {process.stderr[-300:]}")
            return tuple(map(float, process.stdout.split()[-2:]))

        return launch_process

    return create_launcher


def test_first_result_and_memory(benchmark, record, launcher_factory, workload, engine):
    """The time excludes imports. The memory is that of the whole process."""
    imports = {
        "nnrt": [f"nnrt.frontends.{workload.format}", "nnrt.planner.pipeline"],
        "litert": ["ai_edge_litert.interpreter"],
    }
    launch_process, runs = launcher_factory(engine, imports.get(engine, [engine])), []
    benchmark.group = "whole process, uncached"
    benchmark.pedantic(lambda: runs.append(launch_process()), rounds=ROUNDS)
    seconds, resident_bytes = map(min, zip(*runs, strict=True))
    benchmark.extra_info.update(first_result=seconds, resident_bytes=resident_bytes)
    record(f"first result: {workload.name}", engine, seconds)
    if engine in ("nnrt", engines.REFERENCES[workload.format]):
        record(f"resident memory: {workload.name}", engine, resident_bytes, lambda size: f"{size / 2**20:.0f} MiB")


def test_cached_start(measure_alternately, launcher_factory, workload, tmp_path):
    """The lifetime of a Python process with a warm plan cache, compared with the format's reference runtime."""
    launchers = {"nnrt": launcher_factory("nnrt", cache_dir=tmp_path / "cache")}
    if (peer := engines.REFERENCES[workload.format]) in workload.engines:
        launchers[peer] = launcher_factory(peer)
    measure_alternately(f"cached start: {workload.name}", launchers, rounds=3 * ROUNDS)
