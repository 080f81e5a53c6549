"""Times several functions in interleaved rounds, so that drift in the machine's speed affects all of them equally."""

import statistics
import timeit


def measure_interleaved(functions, round_count, round_seconds):
    """Return the median seconds per call of each of `functions`, by label. Each runs `round_seconds` per round."""
    call_counts = {}
    for label, function in functions.items():
        function()  # Warm up.
        call_counts[label] = 1 + int(round_seconds / timeit.timeit(function, number=1))
    samples = {label: [] for label in functions}
    for _ in range(round_count):
        for label, function in functions.items():
            samples[label].append(timeit.timeit(function, number=call_counts[label]) / call_counts[label])
    return {label: statistics.median(seconds) for label, seconds in samples.items()}
