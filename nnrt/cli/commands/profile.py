"""Time each kernel call, and total the times by operator."""

import argparse
from pathlib import Path

from nnrt.cli.options import LoadedModel, ModelInputs, add_execution_arguments, make_number_parser
from nnrt.cli.report import Report
from nnrt.errors import escape_unprintable
from nnrt.io.text_format import join_paragraphs, wrap_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_execution_arguments(parser)
    parser.add_argument(
        "--runs",
        type=make_number_parser(int, 1),
        default=5,
        metavar="N",
        help="report the minimum of N runs (default: 5)",
    )
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a trace for Perfetto or chrome://tracing")


def run_command(options: argparse.Namespace) -> Report:
    loaded = LoadedModel.from_options(options)
    inputs = ModelInputs.from_options(options, loaded.model)
    with inputs.track_activity("profiling"):
        profile = loaded.runtime.profile(inputs.arrays, runs=options.runs)
    if options.trace:
        profile.save_trace(options.trace)
    trace_note = escape_unprintable(f"wrote {options.trace}") if options.trace else ""
    data = {
        "generated": inputs.generated_names,
        "seconds": profile.seconds,
        "operators": profile.operators,
        "rows": profile.rows,
    }
    return Report(data, join_paragraphs(str(profile), wrap_lines(inputs.note), trace_note))
