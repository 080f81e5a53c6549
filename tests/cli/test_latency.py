"""Tests of the latency statistics that `nnrt bench` reports."""

import numpy as np
import pytest

from nnrt.cli.latency import compute_statistics


@pytest.mark.parametrize(
    ("sample_count", "percentiles"),
    [(99, []), (100, ["p90"]), (1000, ["p90", "p99"]), (9999, ["p90", "p99"]), (10_000, ["p90", "p99", "p99.9"])],
)
def test_percentile_needs_ten_samples_above_it(sample_count, percentiles):
    statistics = compute_statistics(np.linspace(0, 100, sample_count))
    expected = {"min": 0, "p50": 50, **{name: float(name[1:]) for name in percentiles}, "max": 100}
    assert statistics == pytest.approx(expected)
