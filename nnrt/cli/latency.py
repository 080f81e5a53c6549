"""Measures the latency of individual calls, and computes the percentiles that the sample size supports."""

import array
import time
from collections.abc import Callable
from typing import Any

import numpy as np

PERCENTILES = (90, 99, 99.9)
MIN_TAIL_SAMPLES = 10
"""A percentile is reported only if this many samples lie above it. With fewer, single outliers determine it."""
_MIN_CALLS = 3


def measure_latencies(
    run: Callable[[Any], Any], inputs: Any, *, min_seconds: float = 0, min_calls: int = _MIN_CALLS
) -> np.ndarray:
    """Call `run(inputs)` at least `min_calls` times and for at least `min_seconds`. Return each call's seconds."""
    clock, latencies = time.perf_counter, array.array("d")
    end = clock()
    deadline = end + min_seconds
    while end < deadline or len(latencies) < min_calls:
        start = clock()
        run(inputs)
        end = clock()
        latencies.append(end - start)
    return np.array(latencies)


def get_min_sample_count(percentile: float) -> int:
    return round(MIN_TAIL_SAMPLES * 100 / (100 - percentile))


def compute_statistics(latencies: np.ndarray, percentiles: tuple[float, ...] = PERCENTILES) -> dict[str, float]:
    """Return the minimum, the median, those of `percentiles` that the sample supports, and the maximum."""
    levels = [50, *(level for level in percentiles if len(latencies) >= get_min_sample_count(level))]
    values = {f"p{level:g}": float(np.percentile(latencies, level)) for level in levels}
    return {"min": float(latencies.min()), **values, "max": float(latencies.max())}
