"""Bit-exact fixed-point arithmetic for integer LSTMs, whose recurrence would amplify any rounding difference.

Values are int64, so that nothing overflows before it is saturated. Sigmoid and tanh are lookup tables over all 65,536
int16 inputs, computed with gemmlowp's 16-bit algorithm, which defines them in TFLite and NNAPI.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnrt.ir.builder import make_constant
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.indexing import take
from nnrt.ir.tensor import Tensor

ONE = 32767
"""The Q0.15 value nearest to 1."""


def shift_right(x: Any, bits: Any) -> Any:
    """Return `x / 2**bits`, rounding ties away from zero. `x` and `bits` may each be a tensor or an array."""
    return (x + ((1 << bits) >> 1) - ((x < 0) & (bits > 0)).astype(np.int64)) >> bits


def multiply(a: Any, b: Any) -> Any:
    """Multiply `a` and `b`, one of which is Q0.15, rounding ties up."""
    return (a * b + (1 << 14)) >> 15


def rescale(x: Tensor, factor: ArrayLike) -> Tensor:
    """Return `x * factor`: a rounding multiplication by a 31-bit multiplier, then a rounding right shift."""
    fraction, exponent = np.frexp(np.nan_to_num(np.asarray(factor, np.float64)))
    multiplier = np.where(exponent < -31, 0, np.floor(fraction * 2.0**31 + 0.5)).astype(np.int64)
    exponent = np.clip(exponent, -31, 31).astype(np.int64)
    high = (x * (multiplier << np.maximum(exponent, 0)) + (1 << 30)) >> 31
    return shift_right(high, np.maximum(-exponent, 0))


def saturate(x: Tensor, bits: int = 16) -> Tensor:
    return ew.clip(x, -(1 << bits - 1), (1 << bits - 1) - 1)


def sigmoid(x: Tensor) -> Tensor:
    """Return the Q0.15 sigmoid of Q3.12 `x`."""
    return take(make_constant(_build_sigmoid_table()), x + 32768).astype(np.int64)


def tanh(x: Tensor, integer_bits: int = 3) -> Tensor:
    """Return the Q0.15 tanh of int16 `x`, which has `integer_bits` integer bits."""
    return take(make_constant(_build_tanh_table(integer_bits)), x + 32768).astype(np.int64)


@functools.cache
def _build_sigmoid_table() -> np.ndarray:
    x = np.arange(-32768, 32768, dtype=np.int64)
    upper = _shift_left(_compute_twice_reciprocal(_compute_negative_exp(-np.abs(x), 3)), 1)
    return np.select([x > 0, x < 0], [upper, ONE - upper], 1 << 14).astype(np.int16)


@functools.cache
def _build_tanh_table(integer_bits: int) -> np.ndarray:
    x = np.arange(-32768, 32768, dtype=np.int64)
    # With one more integer bit, the same bits mean twice the value. tanh(x) = 2 / (1 + exp(-2x)) - 1.
    magnitude = _shift_left(
        _compute_twice_reciprocal(_compute_negative_exp(-np.abs(x), integer_bits + 1)) - _to_fixed_point(1, 2), 2
    )
    return (np.sign(x) * magnitude).astype(np.int16)


def _to_fixed_point(value: float, integer_bits: int = 0) -> int:
    return round(value * 2 ** (15 - integer_bits))


def _shift_left(x: np.ndarray, bits: int) -> np.ndarray:
    return np.clip(x << bits, -32768, ONE)


def _compute_negative_exp(x: np.ndarray, integer_bits: int) -> np.ndarray:
    """Return exp(x) for `x` <= 0: a Taylor series about -1/8 for `x` modulo 1/4, times a factor per higher bit."""
    fractional_bits, quarter = 15 - integer_bits, _to_fixed_point(0.25, integer_bits)
    remainder = (x & quarter - 1) - quarter
    t = _shift_left(remainder, integer_bits) + _to_fixed_point(1 / 8)
    t2 = multiply(t, t)
    higher_terms = multiply(shift_right(multiply(t2, t2), 2) + multiply(t2, t), _to_fixed_point(1 / 3)) + t2
    center = _to_fixed_point(math.exp(-1 / 8))
    result = np.minimum(center + multiply(center, t + shift_right(higher_terms, 1)), ONE)
    for power in range(-2, min(integer_bits, 5)):
        is_set = (remainder - x) >> fractional_bits + power & 1
        result = np.where(is_set, multiply(result, _to_fixed_point(math.exp(-(2**power)))), result)
    return np.select([x == 0, x < -_to_fixed_point(32, integer_bits)], [ONE, 0], result)


def _compute_twice_reciprocal(x: np.ndarray) -> np.ndarray:
    """Return 2 / (1 + x) in Q2.13 for `x` in [0, 1], by three Newton-Raphson iterations."""
    half = (x + ONE + 1) >> 1
    estimate = _to_fixed_point(48 / 17, 2) + multiply(half, _to_fixed_point(-32 / 17, 2))
    for _ in range(3):
        estimate = estimate + _shift_left(multiply(estimate, _to_fixed_point(1, 2) - multiply(half, estimate)), 2)
    return estimate
