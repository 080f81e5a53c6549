"""Measure a model's load time, planning time and latency, beside the installed peers."""

import argparse
import textwrap
import time
from collections.abc import Callable
from typing import Any

from nnrt.cli.comparison import OutputArrays, find_mismatch
from nnrt.cli.engines import PEERS, InferenceRequest, list_installed_peers
from nnrt.cli.isolation import PeerError, run_in_subprocess
from nnrt.cli.latency import PERCENTILES, compute_statistics, get_min_sample_count, measure_latencies
from nnrt.cli.options import LoadedModel, ModelInputs, add_execution_arguments, make_number_parser
from nnrt.cli.report import Report, show_progress
from nnrt.io.text_format import Column, format_duration, format_table, join_paragraphs, wrap_lines

_WARM_UP_FRACTION = 0.1
_MAX_FAILURE_LENGTH = 200
_STARTUP_ROWS = {"load": "load_seconds", "planning": "planning_seconds", "first call": "first_call"}
_LEVELS = {f"p{level:g}": level for level in PERCENTILES}
type Measurement = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_execution_arguments(parser)
    parser.add_argument("--seconds", type=make_number_parser(float), default=2.0, help="per engine (default: 2)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: all installed; an empty list runs none")


def run_command(options: argparse.Namespace) -> Report:
    loaded = LoadedModel.from_options(options)
    inputs = ModelInputs.from_options(options, loaded.model)
    request = inputs.create_request(options, loaded.model)
    peers = list_installed_peers(request.format) if options.peers is None else options.peers
    with inputs.track_activity(f"timing nnrt (1 of {1 + len(peers)})"):
        loaded.plan_inputs(inputs.arrays)
        arrays = [inputs.arrays.get(spec.name) for spec in loaded.model.inputs]
        measurement, outputs = _measure_engine(loaded.runtime.execute, arrays, options.seconds)
    results, failures = {"nnrt": loaded.startup_times | measurement}, {}
    for number, name in enumerate(peers, 2):
        try:
            with show_progress(f"timing {name} ({number} of {1 + len(peers)})"):
                results[name], peer_outputs = run_in_subprocess(_measure_peer, name, request, options.seconds)
            results[name]["difference"] = find_mismatch(peer_outputs, [outputs]) or None
        except PeerError as error:
            failures[name] = str(error)
    data = {"generated": inputs.generated_names, "threads": request.thread_count, "engines": results}
    text = join_paragraphs(wrap_lines(inputs.note), _format_results(results), _format_notes(request, results, failures))
    return Report(data | {"failures": failures}, text)


def _measure_engine(
    run: Callable[[Any], OutputArrays], arrays: Any, seconds: float
) -> tuple[Measurement, OutputArrays]:
    start = time.perf_counter()
    outputs = run(arrays)
    first_call_seconds = time.perf_counter() - start
    measure_latencies(run, arrays, min_seconds=seconds * _WARM_UP_FRACTION, min_calls=1)
    latencies = measure_latencies(run, arrays, min_seconds=seconds)
    statistics = compute_statistics(latencies)
    return {"calls": len(latencies), "first_call": first_call_seconds, "seconds": statistics}, outputs


def _measure_peer(name: str, request: InferenceRequest, seconds: float) -> tuple[Measurement, OutputArrays]:
    """A peer loads and plans in one call, so its load time includes both."""
    start = time.perf_counter()
    run = PEERS[name].open(request)
    startup_times = {"load_seconds": time.perf_counter() - start, "planning_seconds": None}
    measurement, outputs = _measure_engine(run, request.arrays, seconds)
    return startup_times | measurement, outputs


def _format_results(results: dict[str, Measurement]) -> str:
    """Return a table with one column per engine."""

    def format_row(title: str, values: list[float | None]) -> list[str]:
        return [title, *("-" if seconds is None else format_duration(seconds) for seconds in values)]

    statistics = [result["seconds"] for result in results.values()]
    rows = [format_row(title, [result[key] for result in results.values()]) for title, key in _STARTUP_ROWS.items()]
    rows.append(["timed calls", *(f"{result['calls']:,}" for result in results.values())])
    for key in ("min", "p50", *_LEVELS, "max"):
        if any(key in engine_statistics for engine_statistics in statistics):
            rows.append(format_row(key, [engine_statistics.get(key) for engine_statistics in statistics]))
    if len(results) > 1:
        medians = [engine_statistics["p50"] for engine_statistics in statistics]
        rows.append(["p50 / nnrt's", *(f"{median / medians[0]:.2f}x" for median in medians)])
    return format_table([Column(), *(Column(name, is_numeric=True) for name in results)], rows)


def _format_notes(request: InferenceRequest, results: dict[str, Measurement], failures: dict[str, str]) -> str:
    notes = [f"threads: {request.thread_count}"]
    if omitted := [key for key in _LEVELS if any(key not in result["seconds"] for result in results.values())]:
        notes.append(f"{omitted[0]} needs {get_min_sample_count(_LEVELS[omitted[0]]):,} calls: increase --seconds")
    notes += [
        f"{name} differs from nnrt in {result['difference']}"
        for name, result in results.items()
        if result.get("difference")
    ]
    notes += [f"{name} failed: {textwrap.shorten(reason, _MAX_FAILURE_LENGTH)}" for name, reason in failures.items()]
    notes += [
        f"to compare with {name}: pip install {peer.package}"
        for name, peer in PEERS.items()
        if request.format in peer.formats and not peer.is_installed
    ]
    return wrap_lines(*notes)
