"""Show a model's plan: a summary, its steps and kernel calls, and the offsets of its temporaries."""

import argparse
import collections
import contextlib
from pathlib import Path
from typing import Any

from nnrt.cli.options import LoadedModel, ModelInputs, add_execution_arguments, has_input_options
from nnrt.cli.plan_page import render_plan_page
from nnrt.cli.report import Report, show_progress
from nnrt.errors import InputError, escape_unprintable
from nnrt.io.text_format import join_paragraphs, wrap_lines
from nnrt.planner.plan import Plan
from nnrt.planner.plan_text import summarize_plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_execution_arguments(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="write an HTML page with a diagram of the offset map")


def run_command(options: argparse.Namespace) -> Report:
    loaded = LoadedModel.from_options(options)
    plan, inputs = None, ModelInputs({}, [])
    if not has_input_options(options):
        with contextlib.suppress(InputError), show_progress("planning"):  # Some plans require concrete shapes.
            plan = loaded.runtime.plan()
    if plan is None:
        inputs = ModelInputs.from_options(options, loaded.model)
        with inputs.track_activity("planning"):
            plan = loaded.runtime.plan(inputs.arrays)
    if options.html:
        options.html.write_text(render_plan_page(plan, options.model.name), "utf-8")
        paragraphs = [wrap_lines(*summarize_plan(plan), inputs.note), escape_unprintable(f"wrote {options.html}")]
    else:
        paragraphs = [str(plan), wrap_lines(inputs.note)]
    return Report({"generated": inputs.generated_names, **serialize_plan(plan)}, join_paragraphs(*paragraphs))


def serialize_plan(plan: Plan) -> dict[str, Any]:
    call_counts = collections.Counter(call.operator for step in plan.steps for call in step.calls)
    summary = {"steps": len(plan.steps), "calls": call_counts.total(), "operators": dict(call_counts.most_common())}
    return {"summary": summary} | vars(plan) | {"steps": list(map(vars, plan.steps))}
