"""Run a model once, and summarize or save its outputs."""

import argparse
import math
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from nnrt.cli.options import LoadedModel, ModelInputs, add_execution_arguments, make_number_parser
from nnrt.cli.report import OUTPUT_NAME_COLUMN, Report
from nnrt.cli.values import convert_to_array, format_value_type
from nnrt.errors import InputError, escape_unprintable
from nnrt.io.text_format import Column, format_duration, format_table, join_paragraphs, wrap_lines
from nnrt.outputs import Outputs

_PREVIEW_VALUE_COUNT = 6
_COLUMNS = (
    OUTPUT_NAME_COLUMN,
    Column("type", min_width=32),
    *(Column(title, is_numeric=True) for title in ("min", "mean", "max")),
    Column("values", min_width=48),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_execution_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="an .npz file, or .npy for a single output")
    parser.add_argument(
        "--timeout", type=make_number_parser(float), metavar="SECONDS", help="the execution's time limit"
    )


def run_command(options: argparse.Namespace) -> Report:
    loaded = LoadedModel.from_options(options)
    if options.output and options.output.suffix == ".npy" and (output_count := len(loaded.model.outputs)) != 1:
        raise InputError(f"an .npy file holds 1 output, but the model has {output_count}: use an .npz file")
    inputs = ModelInputs.from_options(options, loaded.model)
    with inputs.track_activity("running"):
        loaded.plan_inputs(inputs.arrays)
        start = time.perf_counter()
        outputs = loaded.runtime.execute(inputs.arrays, timeout=options.timeout)
        seconds = time.perf_counter() - start
    if options.output:
        _save_outputs(outputs, options.output)

    summaries = list(map(_summarize_output, outputs.names, outputs, strict=True))
    times = {"load": loaded.load_seconds, "planning": loaded.planning_seconds, "first call": seconds}
    text = join_paragraphs(
        wrap_lines(inputs.note),
        format_table(_COLUMNS, map(_format_row, summaries, outputs, strict=True), wrap_index=len(_COLUMNS) - 1),
        wrap_lines(", ".join(f"{phase} {format_duration(duration)}" for phase, duration in times.items())),
        escape_unprintable(f"wrote {options.output}") if options.output else "",
    )
    data = {"generated": inputs.generated_names, "outputs": summaries, **loaded.startup_times, "seconds": seconds}
    return Report(data, text)


def _summarize_output(name: str, value: Any) -> dict[str, Any]:
    """The statistics exclude infinities, NaNs and strings."""
    array = convert_to_array(value)
    numbers = np.zeros(0) if array.dtype.kind == "U" else array
    finite = numbers[np.isfinite(numbers)]
    return {
        "name": name,
        "dtype": array.dtype.name if numbers is array else "string",
        "shape": array.shape,
        "min": finite.min().item() if finite.size else None,
        "mean": finite.mean(dtype=np.float64).item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "not_finite": numbers.size - finite.size,
        "first_values": array.flat[:_PREVIEW_VALUE_COUNT].tolist(),
    }


def _format_row(summary: dict[str, Any], value: Any) -> tuple[str, ...]:
    is_truncated = math.prod(summary["shape"]) > _PREVIEW_VALUE_COUNT
    values = " ".join(map(_format_number, summary["first_values"])) + " ..." * is_truncated
    if summary["not_finite"]:
        values += f" ({summary['not_finite']} not finite)"
    statistics = (_format_number(summary[key]) for key in ("min", "mean", "max"))
    return summary["name"], format_value_type(value), *statistics, values


def _format_number(value: float | str | None) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else repr(value)


def _save_outputs(outputs: Outputs, path: Path) -> None:
    if path.suffix == ".npy":
        np.save(path, convert_to_array(outputs[0]))
        return
    # `numpy.savez` takes names as keyword arguments, so it cannot save an output named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in dict(zip(outputs.names, outputs, strict=True)).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, convert_to_array(array))
