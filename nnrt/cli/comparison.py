"""Compares an engine's outputs with the reference runtime's, and names the rule behind each tolerance."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnrt.cli.engines import PEERS, REFERENCES, InferenceRequest
from nnrt.cli.values import convert_to_array, format_value_type

TOLERANCE = 2e-4
"""The default, relative to the largest finite magnitude of a float output."""
_ABSOLUTE_TOLERANCE = 1e-6
_MIN_EPSILONS = 4
_MAX_QUANTIZATION_STEPS = 3
_SPREAD_FACTOR = 3
RULES = {
    "relative": "--tolerance, {tolerance:g}, times the output's largest magnitude",
    "precision": f"{_MIN_EPSILONS} machine epsilons of the output's type, times its largest magnitude",
    "absolute": f"{_ABSOLUTE_TOLERANCE:g}, for a float output that is close to zero",
    "8-bit": f"{_MAX_QUANTIZATION_STEPS} quantization steps",
    "exact": "strings, booleans and integers wider than 8 bits must be equal",
    "spread": f"{_SPREAD_FACTOR} times the difference between the reference's optimized and unoptimized outputs",
    "type": "the element type and the shape must be equal",
}
"""The description of each tolerance rule, as a format string of `tolerance`."""
OutputArrays = Sequence[np.ndarray]


class Comparison(NamedTuple):
    error: float
    limit: float
    rule: str
    """The key in `RULES` of the rule that set `limit`."""
    problem: str = ""
    """Empty if the output is within `limit`."""


def compute_reference_outputs(request: InferenceRequest) -> list[OutputArrays]:
    """Run the reference runtime with and without optimizations. The spread between them estimates rounding error."""
    reference = PEERS[REFERENCES[request.format]]
    references = [reference.open(request)(request.arrays)]
    with contextlib.suppress(RuntimeError):  # Some LiteRT operators exist only in its delegate.
        references.append(reference.open(request, optimized=False)(request.arrays))
    return references


def compare_outputs(
    outputs: OutputArrays, references: Sequence[OutputArrays], tolerance: float = TOLERANCE
) -> list[Comparison]:
    """Compare each of `outputs` with the closest corresponding array in `references`."""
    if len(outputs) != len(references[0]):
        return [Comparison(math.inf, 0, "type", f"expected {len(references[0])} outputs, got {len(outputs)}")]
    return [
        _compare_output(actual, expected, tolerance) for actual, *expected in zip(outputs, *references, strict=True)
    ]


def find_mismatch(outputs: OutputArrays, references: Sequence[OutputArrays], tolerance: float = TOLERANCE) -> str:
    """Describe the first output that exceeds its tolerance, or return an empty string."""
    comparisons = enumerate(compare_outputs(outputs, references, tolerance))
    return next((f"output {index}: {result.problem}" for index, result in comparisons if result.problem), "")


def _compare_output(value: Any, reference_values: list[Any], tolerance: float) -> Comparison:
    actual_type, expected_type = format_value_type(value), format_value_type(reference_values[0])
    if actual_type != expected_type:
        return Comparison(math.inf, 0, "type", f"expected {expected_type}, got {actual_type}")
    actual, *references = map(convert_to_array, (value, *reference_values))
    expected = references[0]
    if expected.dtype.kind == "U":
        count = int(np.count_nonzero(actual != expected))
        return Comparison(count, 0, "exact", f"{count} strings differ" if count else "")
    limit, rule = _compute_limit(expected, tolerance)
    if limit < (spread_limit := _SPREAD_FACTOR * _compute_max_error(expected, references[-1])) < math.inf:
        limit, rule = spread_limit, "spread"
    error = min(_compute_max_error(actual, reference) for reference in references)
    problem = "" if error <= limit else f"error {error:.3g} exceeds the tolerance {limit:.3g}"
    return Comparison(error, limit, rule, problem)


def _compute_limit(expected: np.ndarray, tolerance: float) -> tuple[float, str]:
    """Return the maximum absolute error for `expected`, and the rule that contributes most to it."""
    if expected.dtype.kind != "f":
        is_8_bit = expected.dtype.kind in "iu" and expected.dtype.itemsize == 1
        return (_MAX_QUANTIZATION_STEPS, "8-bit") if is_8_bit else (0, "exact")
    precision = _MIN_EPSILONS * float(np.finfo(expected.dtype).eps)
    scaled_limit = max(tolerance, precision) * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    rule = "absolute" if scaled_limit < _ABSOLUTE_TOLERANCE else "precision" if precision > tolerance else "relative"
    return scaled_limit + _ABSOLUTE_TOLERANCE, rule


def _compute_max_error(a: np.ndarray, b: np.ndarray) -> float:
    """Return the largest absolute difference. An infinity or a NaN matches only itself."""
    if a.shape != b.shape:
        return math.inf
    is_unequal = (a != b) & ((a == a) | (b == b))
    errors = np.abs(a[is_unequal].astype(np.longdouble) - b[is_unequal])  # float64 would round large integers.
    return math.inf if np.isnan(errors).any() else float(errors.max(initial=0))
