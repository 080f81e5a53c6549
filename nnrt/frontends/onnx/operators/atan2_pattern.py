"""Recognizes PyTorch's export of atan2 on a DFT's output, and replaces it with atan2.

ONNX has no atan2, so PyTorch emits `Where(x < 0, Where(y > 0, a + pi, a - pi), a)` with `a = Atan(y / x)`. That is
NaN for a zero bin, and -pi for the negative real bins that were +pi in training. ONNX Runtime masks both errors if
the DFT length is not a power of two, because its transform then leaves rounding noise in every bin. nnrt's gives
exact zeros, which would corrupt a vocoder's output. So the pattern is replaced for those lengths only.
"""

import math

from nnrt import ops
from nnrt.graph import Operand
from nnrt.ir.tensor import Tensor
from nnrt.passes.rewriting import get_uniform_value, match_producer


def _get_producer_inputs(x: Operand, kind: str) -> list[Operand]:
    source = match_producer(x, kind)
    return source.inputs if source else []


def _is_result_of(x: Operand, kind: str, *expected: Operand | float) -> bool:
    """Return whether `x` is produced by a `kind` operation on the `expected` operands and scalar constants."""

    def matches_input(actual: Operand, pattern: Operand | float) -> bool:
        if isinstance(pattern, Operand):
            return actual is pattern
        value = get_uniform_value(actual)
        return value is not None and math.isclose(value, pattern, rel_tol=1e-3)

    inputs = _get_producer_inputs(x, kind)
    return bool(inputs) and all(map(matches_input, inputs, expected, strict=False))


def _is_non_power_of_two_dft(x: Operand) -> bool:
    while source := match_producer(x, "cast", "concat", "reshape", "slice", "transpose"):
        x = source.inputs[0]
    return match_producer(x, "dft") is not None and isinstance(x.shape[-1], int) and x.shape[-1].bit_count() > 1


def match_exported_atan2(condition: Tensor, corrected_angle: Tensor, angle: Tensor) -> Tensor | None:
    """Return the atan2 that `Where(condition, corrected_angle, angle)` implements, or None if it does not match."""
    parts = [
        part for quotient in _get_producer_inputs(angle, "atan") for part in _get_producer_inputs(quotient, "divide")
    ]
    if (
        not parts
        or not all(map(_is_non_power_of_two_dft, parts))
        or not (where_inputs := _get_producer_inputs(corrected_angle, "where"))
    ):
        return None
    (y, x), (is_above, above, below) = parts, where_inputs
    has_signs = _is_result_of(condition, "less", x, 0) and _is_result_of(is_above, "less", 0, y)
    if (
        not has_signs
        or not _is_result_of(above, "add", angle, math.pi)
        or not _is_result_of(below, "subtract", angle, math.pi)
    ):
        return None
    return ops.atan2(*(ops.where(ops.equal(part, 0), 0, part) for part in parts))  # Replaces -0.0 with +0.0.
