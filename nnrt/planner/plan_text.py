"""Formats a Plan as text: a summary, the steps with their kernel calls, the temporaries and the device placement.

Long names are abbreviated to fit the terminal. The Plan itself keeps them complete.
"""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from nnrt.errors import escape_unprintable
from nnrt.io.text_format import (
    Column,
    format_bytes,
    format_count,
    format_rows,
    format_table,
    get_terminal_width,
    join_paragraphs,
    truncate_text,
    wrap_lines,
)

if TYPE_CHECKING:
    from nnrt.planner.plan import KernelCall, Plan, Step

CALL_COLUMNS = (Column("operator", min_width=30), Column("output", min_width=24), Column("kernel", min_width=28))
NODE_COLUMN = Column("node", min_width=20, keeps_suffix=True)
_CALL_INDENT = " " * 8
_SUMMARY_OPERATOR_COUNT = 4
_PLANNER_SUFFIX = re.compile(r"( scratch)?( #\d+)?$")


def format_plan(plan: Plan) -> str:
    return join_paragraphs(
        wrap_lines(*summarize_plan(plan)), _format_steps(plan.steps), _format_temporaries(plan), _format_reasons(plan)
    )


def summarize_plan(plan: Plan) -> list[str]:
    """Return one line each on the steps, the most frequent operators and the memory."""
    calls = [call for step in plan.steps for call in step.calls]
    kind_counts = collections.Counter(step.kind for step in plan.steps)
    devices = ", ".join(dict.fromkeys(step.device for step in plan.steps if step.device))
    steps = f"plan: {format_count(len(calls), 'kernel call')} in {format_count(len(plan.steps), 'step')}"
    steps += f" on {devices}" if devices else ""
    for kind, singular, plural in (("while", "loop", "loops"), ("if", "branch", "branches")):
        steps += f", {format_count(kind_counts[kind], singular, plural)}" if kind_counts[kind] else ""

    operator_counts = collections.Counter(call.operator for call in calls).most_common()
    operators = [
        f"{format_inline_name(operator)} ({count:,})" for operator, count in operator_counts[:_SUMMARY_OPERATOR_COUNT]
    ]
    if other_count := sum(count for _, count in operator_counts[_SUMMARY_OPERATOR_COUNT:]):
        operators.append(f"other ({other_count:,})")

    temporaries = format_count(len(plan.offsets), "temporary", "temporaries")
    memory = f"memory: {format_bytes(plan.arena_bytes)} arena for {temporaries}"
    memory += f", {format_bytes(plan.peak_live_bytes)} live at the peak"
    memory += f", {format_count(len(plan.growing), 'dynamic buffer')}" if plan.growing else ""
    return [steps, *([f"calls: {', '.join(operators)}"] if calls else []), memory]


def abbreviate_name(name: str, operator: str = "") -> str:
    """Return the first of the names in `name` and a count of the others, without a TFLite `operator` prefix."""
    suffix = _PLANNER_SUFFIX.search(name)
    assert suffix
    first_name, *fused_names = name[: suffix.start()].split(" + ")
    prefix, _, remainder = first_name.partition(" ")
    if remainder and prefix in operator.split("+"):
        first_name = remainder
    # The TFLite converter joins the names of the nodes that it fused with ";".
    return first_name.partition(";")[0] + (f" (+{len(fused_names)})" if fused_names else "") + suffix[0]


def compute_nesting_depths(steps: Sequence[Step]) -> Iterator[int]:
    """Yield, for each step, the number of IF and WHILE steps that enclose it."""
    end_indexes: list[int] = []
    for index, step in enumerate(steps):
        end_indexes = [end_index for end_index in end_indexes if end_index > index]
        yield len(end_indexes)
        if step.kind in ("if", "while") and step.target is not None:
            # The GOTO that ends an IF's first branch jumps over its second.
            end_indexes.append(max(step.target, steps[step.target - 1].target or 0))


def format_step(step: Step) -> str:
    return "\n".join([_format_heading(step), *_format_calls(step.calls)[1:]])


def _format_steps(steps: Sequence[Step]) -> str:
    calls = [call for step in steps for call in step.calls]
    call_lines = iter(_format_calls(calls))
    lines = ["step" + next(call_lines)[len("step") :]] if steps else []
    for index, (step, depth) in enumerate(zip(steps, compute_nesting_depths(steps), strict=True)):
        lines.append(truncate_text(f"{index:4}  {'| ' * depth}{_format_heading(step)}", get_terminal_width()))
        lines += [next(call_lines) for _ in step.calls]
    return "\n".join(lines)


def _format_heading(step: Step) -> str:
    if step.kind == "execution":
        return escape_unprintable(f"EXECUTE on {step.device}")
    if step.kind == "goto":
        return f"GOTO {step.target}"
    name = format_inline_name(abbreviate_name(step.name, step.kind.upper()))
    return " ".join(filter(None, (step.kind.upper(), name, f"else {step.target}")))


def _format_calls(calls: Sequence[KernelCall]) -> list[str]:
    """Return the header, then the text of each call."""
    rows = [
        (call.operator, call.dtype + call.shape, call.kernel, abbreviate_name(call.node, call.operator))
        for call in calls
    ]
    return format_rows((*CALL_COLUMNS, NODE_COLUMN), rows, len(CALL_COLUMNS), _CALL_INDENT)


def format_inline_name(name: str) -> str:
    """Truncate `name` to half of the terminal's width, for use inside a sentence."""
    return truncate_text(escape_unprintable(name), get_terminal_width() // 2, keep_suffix=True)


def _format_temporaries(plan: Plan) -> str:
    rows = [(f"{offset:,}", f"{size:,}", abbreviate_name(name)) for name, (offset, size) in plan.offsets.items()]
    rows += [(f"buffer {index}", "dynamic", abbreviate_name(name)) for name, index in plan.growing.items()]
    columns = (
        Column("offset", is_numeric=True),
        Column("bytes", is_numeric=True),
        NODE_COLUMN._replace(title="temporary"),
    )
    return format_table(columns, rows) if rows else ""


def _format_reasons(plan: Plan) -> str:
    lines = [f"{format_inline_name(abbreviate_name(node))}: {reason}" for node, reason in plan.reasons.items()]
    return f"placement\n{wrap_lines(*lines, indent='  ')}" if lines else ""
