"""Defines the options, parametrizes tests by workload and engine, and prints the summary table of speedups."""

from pathlib import Path

import pytest

from benchmarks.timing import measure_interleaved
from benchmarks.workloads import find_workloads
from nnrt.io.text_format import Column, format_duration, format_table

_RESULTS = pytest.StashKey[dict]()
_ROUND_SECONDS = 0.01


def pytest_addoption(parser):
    parser.addoption("--models", type=Path, help="a directory of additional .onnx and .tflite files")
    parser.addoption("--generative-models", type=Path, help="a directory of directories that Generator reads")
    parser.addoption("--threads", type=int, default=1, help="threads for every engine")


def pytest_configure(config):
    config.addinivalue_line("markers", "workloads(*names): only these, of the built-in workloads and those in --models")
    config.stash[_RESULTS] = {}


def pytest_generate_tests(metafunc):
    """A test that takes `workload` runs on each, and one that also takes `engine` runs on each that can read it."""
    if "workload" not in metafunc.fixturenames:
        return
    options, marker = metafunc.config.option, metafunc.definition.get_closest_marker("workloads")
    workloads = [x for x in find_workloads(options.models, options.threads) if not marker or x.name in marker.args]
    if "engine" in metafunc.fixturenames:
        pairs = [pytest.param(x, engine, id=f"{x.suite}-{x.name}-{engine}") for x in workloads for engine in x.engines]
        metafunc.parametrize(("workload", "engine"), pairs)
    else:
        metafunc.parametrize("workload", workloads, ids=[f"{x.suite}-{x.name}" for x in workloads])


@pytest.fixture
def record(request):
    """Add a lower-is-better value to the summary table, which compares the label "nnrt" with the rest of its group."""

    def record_value(group, label, value, format_value=format_duration):
        request.config.stash[_RESULTS].setdefault(group, {})[label] = (value, format_value(value))

    return record_value


@pytest.fixture
def measure(benchmark, record):
    """Time `function(*arguments)` and record its median. Keyword arguments go to `benchmark.pedantic`."""

    def measure_median(group, label, function, *arguments, **pedantic):
        benchmark.group, benchmark.extra_info["label"] = group, label
        result = benchmark.pedantic(function, arguments, **pedantic) if pedantic else benchmark(function, *arguments)
        if benchmark.stats:
            record(group, label, benchmark.stats["median"])
        return result

    return measure_median


@pytest.fixture
def measure_alternately(benchmark, record):
    """Time `functions`, keyed by label, in interleaved rounds, and record their medians."""

    def measure_median(group, functions, rounds):
        benchmark.group = group
        medians = benchmark.pedantic(
            measure_interleaved, (functions, 1 if benchmark.disabled else rounds, _ROUND_SECONDS)
        )
        benchmark.extra_info.update(medians)
        for label, median in medians.items():
            record(group, label, median)

    return measure_median


def pytest_terminal_summary(terminalreporter, config):
    rows = []
    for group, results in config.stash[_RESULTS].items():
        alternatives = [value for label, (value, _) in results.items() if label != "nnrt"]
        speedup = f"{min(alternatives) / results['nnrt'][0]:.2f}x" if alternatives and "nnrt" in results else ""
        rows.append((group, speedup, "  ".join(f"{label} {text}" for label, (_, text) in results.items())))
    if rows:
        terminalreporter.section("nnrt's speedup over the best alternative")
        terminalreporter.write_line(format_table([Column(), Column(is_numeric=True), Column()], rows))
