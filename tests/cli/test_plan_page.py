"""Tests of the page that `nnrt plan --html` writes."""

from html.parser import HTMLParser

import pytest

from nnrt.cli.plan_page import render_plan_page
from nnrt.errors import escape_unprintable
from nnrt.planner.plan import Extent, KernelCall, Plan, Step

SPECIAL_NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x>',
    "</title></svg>",
    "$steps &amp;",
    "a\u202eb\n\udc80",
    "层" * 300,
]


class ParsedPage(HTMLParser):
    def __init__(self, plan, title="model"):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render_plan_page(plan, title).encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, tag_name):
        return [attributes for tag, attributes in self.tags if tag == tag_name]


def create_plan(name):
    execution = Step("execution", name, [KernelCall(name, name, name, name, name)])
    steps = [Step("while", target=6, name=name), Step("if", target=4), execution, Step("goto", target=5), execution]
    offsets, lifetimes = {name: Extent(0, 192), "b": Extent(192, 64)}, {name: (0, 3), "b": (2, 3)}
    return Plan([*steps, Step("goto", target=0)], offsets, lifetimes, 256, 256, {name + "'": 0}, {name: name})


@pytest.mark.parametrize("name", SPECIAL_NAMES, ids=range(len(SPECIAL_NAMES)))
def test_page_escapes_names(name):
    page = ParsedPage(create_plan(name), name)
    assert page.tags == ParsedPage(create_plan("ordinary")).tags
    assert page.text.count(escape_unprintable(name)) >= 10


def test_rectangles_span_live_interval_and_arena_range():
    low, high = (
        {key: float(box[key]) for key in ("x", "y", "width", "height")}
        for box in ParsedPage(create_plan("a")).find_all("rect")
    )
    assert (low["width"], low["height"]) == pytest.approx((2 * high["width"], 3 * high["height"]), abs=0.1)
    assert (high["x"], high["y"] + high["height"]) == pytest.approx((low["x"] + high["width"], low["y"]), abs=0.1)


def test_steps_are_nested_and_jump_targets_exist():
    page = ParsedPage(create_plan("a"))
    steps = [attributes for attributes in page.find_all("div") if "id" in attributes]
    assert [attributes["style"][-1] for attributes in steps[:-1]] == list("012221")
    assert {link["href"] for link in page.find_all("a")} <= {f"#{attributes['id']}" for attributes in steps}


def test_page_reports_a_plan_without_temporaries():
    assert "No temporary" in ParsedPage(Plan([], {}, {}, 0, 0, {}, {})).text
