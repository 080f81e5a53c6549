"""Renders a plan as one HTML page without scripts or external resources. `_escape_text` escapes every name."""

import html
import itertools
import string
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from nnrt.errors import escape_unprintable
from nnrt.io.text_format import format_bytes
from nnrt.planner.plan import KernelCall, Plan, Step
from nnrt.planner.plan_text import compute_nesting_depths, summarize_plan

_WIDTH, _HEIGHT = 1000, 420
_LEFT, _TOP, _RIGHT, _BOTTOM = 76, 12, 16, 42
_CHARACTER_WIDTH, _LINE_HEIGHT = 6.7, 14
_COLOR_COUNT = 6
_MIN_LABEL_LENGTH = 12


def render_plan_page(plan: Plan, title: str) -> str:
    template = string.Template(resources.files(__package__).joinpath("plan_page.html").read_text("utf-8"))
    temporaries = [
        (name, f"{offset:,}", f"{size:,}", "{} to {}".format(*plan.lifetimes[name]))
        for name, (offset, size) in plan.offsets.items()
    ]
    temporaries += [(name, f"buffer {index}", "dynamic", "") for name, index in plan.growing.items()]
    return template.substitute(
        title=_escape_text(title),
        summary="<br>".join(map(_escape_text, summarize_plan(plan))),
        offset_map="\n".join(_render_offset_map(plan))
        if plan.arena_bytes
        else "<p>No temporary has a static offset.</p>",
        placement=_render_table(
            "Placement", "reasons", ("Node", "Why it is not on a preferred device"), plan.reasons.items()
        ),
        steps="\n".join(_render_steps(plan.steps)),
        temporaries=_render_table("Temporaries", "sizes", ("Name", "Offset", "Bytes", "Live"), temporaries),
    )


def _escape_text(text: str) -> str:
    return html.escape(escape_unprintable(text))


def _render_table(heading: str, css_class: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = "\n".join("<tr>" + "".join(f"<td>{_escape_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    head = "".join(f"<th>{column}</th>" for column in columns)
    return body and f'<h2>{heading}</h2>\n<table class="{css_class}"><tr>{head}</tr>\n{body}</table>'


def _render_steps(steps: Sequence[Step]) -> Iterator[str]:
    for index, (step, depth) in enumerate(zip(steps, compute_nesting_depths(steps), strict=True)):
        link = f'<a href="#step-{step.target}">{step.target}</a>'
        if step.kind == "execution":
            heading, calls = f"EXECUTE on {_escape_text(step.device or '')}", "".join(map(_render_call, step.calls))
            body = f"<details open><summary>{heading}</summary><ul>{calls}</ul></details>"
        elif step.kind == "goto":
            body = f"<div><em>GOTO</em> {link}</div>"
        else:
            body = f"<div><em>{step.kind.upper()}</em> <bdi>{_escape_text(step.name)}</bdi> else {link}</div>"
        yield f'<div class="step" id="step-{index}" style="--depth: {depth}"><i>{index}</i>{body}</div>'
    yield f'<div class="step" id="step-{len(steps)}"><i>{len(steps)}</i><div><em>END</em></div></div>'


def _render_call(call: KernelCall) -> str:
    cells = (call.operator, call.dtype + call.shape, call.kernel, call.node)
    return "<li>" + "".join(f"<span>{_escape_text(cell)}</span>" for cell in cells) + "</li>"


def _render_offset_map(plan: Plan) -> Iterator[str]:
    """Draw each temporary as a rectangle: its live interval on the x axis, and its arena range on the y axis."""
    start = min(first for first, _ in plan.lifetimes.values())
    end = max(last for _, last in plan.lifetimes.values()) + 1
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def scale_x(action_index: int) -> float:
        return _LEFT + (action_index - start) / (end - start) * (right - _LEFT)

    def scale_y(offset: int) -> float:
        return bottom - offset / plan.arena_bytes * (bottom - _TOP)

    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="The offset map: bytes against time">'
    for offset in range(0, plan.arena_bytes + 1, 1 << (plan.arena_bytes // 8).bit_length()):
        yield f'<path class="grid" d="M{_LEFT} {scale_y(offset):.1f}H{right}"/>'
        yield f'<text x="{_LEFT - 8}" y="{scale_y(offset) + 4:.1f}" text-anchor="end">{format_bytes(offset)}</text>'
    strides = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    stride = next(stride for stride in strides if stride * 12 >= end - start)
    for action_index in range(start + -start % stride, end, stride):
        center = (scale_x(action_index) + scale_x(action_index + 1)) / 2
        yield f'<text x="{center:.1f}" y="{bottom + 17}" text-anchor="middle">{action_index}</text>'
    yield f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 5}" text-anchor="middle">time, in actions</text>'
    for index, (name, (offset, size)) in enumerate(plan.offsets.items()):
        first, last = plan.lifetimes[name]
        width, height = scale_x(last + 1) - scale_x(first), max(scale_y(offset) - scale_y(offset + size), 0.5)
        box = f'x="{scale_x(first):.2f}" y="{scale_y(offset + size):.2f}" width="{width:.2f}" height="{height:.2f}"'
        tooltip = f"<title>{_escape_text(name)}: {size:,} bytes at {offset:,}</title>"
        yield f'<rect class="c{index % _COLOR_COUNT}" {box}>{tooltip}</rect>'
        label, max_length = escape_unprintable(name), int((width - 8) / _CHARACTER_WIDTH)
        if height >= _LINE_HEIGHT and max_length >= min(
            len(label), _MIN_LABEL_LENGTH
        ):  # The inner svg clips wide scripts.
            label = label if len(label) <= max_length else f"…{label[1 - max_length :]}"
            yield f'<svg {box}><text x="4" y="{height / 2 + 4:.1f}">{_escape_text(label)}</text></svg>'
    yield f'<path class="peak" d="M{_LEFT} {scale_y(plan.peak_live_bytes):.1f}H{right}"/></svg>'
