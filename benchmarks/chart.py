"""Draw an SVG chart of each model's speedup over the fastest peer, by suite.

    python -m benchmarks.chart results.json

The input is the output of `benchmarks.speedups`, whose lines start with `SUITE MODEL 2.50x`, or pytest-benchmark's
JSON for test_models.py.
"""

import argparse
import html
import json
import math
import re
import statistics
from pathlib import Path

_LINE = re.compile(r"^(\w+) +(\S+?) *(?<![\d.])(\d+\.\d+)x(?:\s|$)", re.MULTILINE)
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 860, 230, 56, 58, 16
_STYLE = """text { font: 12px system-ui, sans-serif; fill: #24292f } .heading { font-weight: 600; font-size: 13px }
.page { fill: #fff } path { stroke: #8884 } .even { stroke: #888 } .faster { fill: #3b7dd8 } .slower { fill: #d8623b }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .page { fill: #0d1117 } }"""


def parse_speedups(text):
    """Return the speedups in `text`, keyed by suite and then by model."""
    suites = {}
    for suite, model, speedup in _parse_benchmark_json(text) if text.lstrip().startswith("{") else _LINE.findall(text):
        suites.setdefault(suite, {})[model] = float(speedup)
    return suites


def _parse_benchmark_json(text):
    medians = {}
    for result in json.loads(text).get("benchmarks", ()):
        if "suite" in (info := result["extra_info"]):
            medians.setdefault((info["suite"], info["model"]), {})[info["label"]] = result["stats"]["median"]
    for (suite, model), engines in medians.items():
        if (nnrt_seconds := engines.pop("nnrt", None)) and engines:
            yield suite, model, min(engines.values()) / nnrt_seconds


def render_chart(suites):
    """Bars start at 1x, on a logarithmic scale."""
    powers = [math.log2(speedup) for models in suites.values() for speedup in models.values()]
    low, high = math.floor(min(0, *powers)), math.ceil(max(1, *powers))
    height = _TOP + _ROW * (len(powers) + 2 * len(suites))

    def scale_x(speedup):
        return round(_LEFT + (math.log2(speedup) - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT), 1)

    def render_text(left, baseline, content, attributes=""):
        return f'<text x="{left}" y="{baseline}" {attributes}>{html.escape(content)}</text>'

    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img">'
    yield f'<style>{_STYLE}</style><rect class="page" width="100%" height="100%"/>'
    yield render_text(12, 22, "nnrt's speedup over the fastest peer on each model", 'class="heading"')
    for power in range(low, high + 1):
        yield f'<path class="{"" if power else "even"}" d="M{scale_x(2**power)} {_TOP - 8}V{height - 8}"/>'
        yield render_text(scale_x(2**power), _TOP - 14, f"{2**power:g}x", 'text-anchor="middle"')
    y = _TOP
    for suite, models in suites.items():
        mean = statistics.geometric_mean(models.values())
        yield render_text(12, y + 11, f"{suite}: geomean {mean:.1f}x", 'class="heading"')
        for model, speedup in sorted(models.items(), key=lambda pair: -pair[1]):
            y += _ROW
            (left, right), kind = sorted((scale_x(1), scale_x(speedup))), "faster" if speedup >= 1 else "slower"
            yield render_text(_LEFT - 10, y + 11, model, 'text-anchor="end"')
            yield f'<rect class="{kind}" x="{left}" y="{y + 1}" width="{right - left:.1f}" height="{_ROW - 4}"/>'
            yield render_text(round(right + 5, 1), y + 11, f"{speedup:.{1 if speedup >= 2 else 2}f}x")
        y += 2 * _ROW
    yield "</svg>"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("speedups.svg"))
    options = parser.parse_args(arguments)
    try:
        suites = parse_speedups(options.results.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.results}: {error}")
    if not suites:
        parser.error(f"{options.results} contains no speedups")
    options.output.write_text("\n".join(render_chart(suites)) + "\n", "utf-8")
    print(f"drew {sum(map(len, suites.values()))} models in {options.output}")


if __name__ == "__main__":
    main()
