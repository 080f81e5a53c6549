"""Compare a model's outputs with those of its format's reference runtime."""

import argparse

from nnrt.cli.comparison import RULES, TOLERANCE, Comparison, compare_outputs, compute_reference_outputs
from nnrt.cli.engines import PEERS, REFERENCES
from nnrt.cli.isolation import PeerError, run_in_subprocess
from nnrt.cli.options import LoadedModel, ModelInputs, add_execution_arguments, make_number_parser
from nnrt.cli.report import OUTPUT_NAME_COLUMN, Report
from nnrt.graph import ModelGraph
from nnrt.io.text_format import Column, format_table, join_paragraphs, wrap_lines

_DYNAMIC_QUANTIZATION_NOTE = (
    "This model uses dynamic quantization, which can amplify a difference in the last bit to several percent.",
    "Check its float version to distinguish that from a bug.",
)
_COLUMNS = (
    OUTPUT_NAME_COLUMN,
    Column("max error", is_numeric=True),
    Column("tolerance", is_numeric=True),
    Column("rule"),
    Column("result"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_execution_arguments(parser)
    description = f"relative to each float output's largest magnitude (default: {TOLERANCE})"
    parser.add_argument(
        "--tolerance", type=make_number_parser(float), default=TOLERANCE, metavar="FRACTION", help=description
    )


def run_command(options: argparse.Namespace) -> Report:
    loaded = LoadedModel.from_options(options)
    model = loaded.model
    reference, inputs = REFERENCES[model.format], ModelInputs.from_options(options, model)
    if not PEERS[reference].is_installed:
        raise PeerError(f"the reference runtime is not installed: pip install {PEERS[reference].package}")
    with inputs.track_activity("running nnrt"):
        outputs = loaded.runtime.execute(inputs.arrays)
    with inputs.track_activity(f"running {reference}"):
        try:
            references = run_in_subprocess(compute_reference_outputs, inputs.create_request(options, model))
        except PeerError as error:
            raise PeerError(f"{reference} cannot run the model: {error}") from error

    results = list(zip(outputs.names, compare_outputs(outputs, references, options.tolerance), strict=False))
    agrees = not any(result.problem for _, result in results)
    text = join_paragraphs(
        wrap_lines(inputs.note),
        _format_results(results, options.tolerance),
        wrap_lines(*(f"{name}: {result.problem}" for name, result in results if result.problem)),
        f"nnrt {'agrees with' if agrees else 'differs from'} {reference}",
        wrap_lines(*_DYNAMIC_QUANTIZATION_NOTE) if not agrees and _has_dynamic_quantization(model) else "",
    )
    data = {
        "generated": inputs.generated_names,
        "reference": reference,
        "agrees": agrees,
        "outputs": [{"name": name, **result._asdict()} for name, result in results],
    }
    return Report(data, text, agrees)


def _format_results(results: list[tuple[str, Comparison]], tolerance: float) -> str:
    rows = [
        (name, f"{result.error:.3g}", f"{result.limit:.3g}", result.rule, "FAILED" if result.problem else "ok")
        for name, result in results
    ]
    rules = dict.fromkeys(result.rule for _, result in results)
    legend = wrap_lines(*(f"{rule}: {RULES[rule].format(tolerance=tolerance)}" for rule in rules))
    return join_paragraphs(format_table(_COLUMNS, rows), legend)


def _has_dynamic_quantization(model: ModelGraph) -> bool:
    return any(operation.kind.startswith("DynamicQuantize") for operation in model.main.walk_operations())
