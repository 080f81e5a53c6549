"""Requantization: how an integer kernel rounds, offsets and clamps its results to 8 bits, and matchers for it."""

import functools
import math
from typing import Any, NamedTuple, TypedDict

import numpy as np
from msgspec import Struct

from nnrt.backend.argument_packing import Fields
from nnrt.graph import Operand, Operation
from nnrt.graph.specs import QUANTIZED_DTYPES
from nnrt.ir.registry import TensorType
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer

_MODE_MAGIC_BIAS, _MODE_ZERO_POINT, _MODE_SIGN_FLIP, _MODE_CLAMP = range(4)


def get_uint8_shift(dtype: np.dtype[Any]) -> int:
    """Return the constant to add to convert values of `dtype` to uint8. Kernels flip that bit instead."""
    return 128 * (dtype.kind == "i")


def get_int8_shift(dtype: np.dtype[Any]) -> int:
    """Return the constant to subtract to convert values of `dtype` to int8."""
    return 128 - get_uint8_shift(dtype)


def get_constant_value(constant: Operand) -> np.ndarray:
    assert constant.value is not None
    return constant.value


def broadcast_per_column(parameter: Operand, weights: Operand) -> np.ndarray:
    """Return a constant parameter's value for each column of the constant `weights`."""
    values, column_count = get_constant_value(parameter).reshape(-1), get_constant_value(weights).shape[-1]
    return values.repeat(column_count) if values.size == 1 else values


@functools.cache
def _get_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def fits_dtype(value: Any, dtype: np.dtype[Any]) -> bool:
    """Return whether `value` is known and all its elements are in the range of `dtype`."""
    low, high = _get_range(dtype)
    if type(value) is int:
        return low <= value <= high
    return value is not None and bool(low <= np.min(value) and np.max(value) <= high)


class PerTensorQuantized(Struct, frozen=True):
    """The input of a "quantize" or "dequantize" that has 8-bit values and one constant scale and zero point."""

    operand: Operand
    scale: np.float32
    zero_point: int


def _match_per_tensor(operation: Operation | None) -> PerTensorQuantized | None:
    """Match a "quantize" or "dequantize" with 8-bit values and constant per-tensor parameters."""
    if operation is None:
        return None
    x, scale, zero_point = operation.inputs[0], *map(get_uniform_value, operation.inputs[1:])
    dtype = operation.attributes.get("dtype", x.dtype)
    if dtype not in QUANTIZED_DTYPES or x.shape != operation.outputs[0].shape or not fits_dtype(zero_point, dtype):
        return None
    return PerTensorQuantized(x, np.float32(scale), zero_point) if scale is not None and 1e-30 < scale < 1e30 else None


def match_per_tensor_dequantize(operand: Operand) -> PerTensorQuantized | None:
    return _match_per_tensor(match_producer(operand, "dequantize"))


class Requantization(NamedTuple):
    """Adds `zero_point` to a rounded value, and clamps the sum to [low, high]."""

    dtype: np.dtype[Any]
    zero_point: int
    low: int
    high: int

    @property
    def is_relu(self) -> bool:
        """Whether this only saturates to uint8, as after a ReLU."""
        return self == (np.dtype(np.uint8), 0, 0, 255)

    def describe(self, *, uses_magic_bias: bool = False) -> Fields:
        """Return the fields of `RequantizationParams` in kernels/simd/integer.pxd."""
        sign_flip = get_uint8_shift(self.dtype)
        zero_point, low, high = (limit + sign_flip for limit in self[1:])
        mode = _MODE_CLAMP if (low, high) != (0, 255) else _MODE_SIGN_FLIP if sign_flip else _MODE_ZERO_POINT
        mode = _MODE_MAGIC_BIAS if uses_magic_bias else mode
        zero_points = int(np.full(2, zero_point, np.int16).view(np.int32)[0])
        min_values, max_values, sign_flips = (
            np.array([low, high, sign_flip], np.uint8).repeat(4).view(np.int32).tolist()
        )
        return {
            "zero_points": zero_points,
            "min_values": min_values,
            "max_values": max_values,
            "sign_flips": sign_flips,
            "mode": mode,
        }


class RequantizationAttributes(TypedDict):
    requantization: Requantization


def get_requantization(operation: Operation) -> Requantization:
    return operation.get_attributes(RequantizationAttributes)["requantization"]


def infer_requantized(x: Operand, *_: Operand, requantization: Requantization, **__: Any) -> TensorType:
    """Infer an output with the shape of `x` and the type of `requantization`."""
    return requantization.dtype, x.shape


class QuantizeMatch(Struct, frozen=True):
    """The combined effect on `source` of a "quantize" and the clamps that precede it."""

    source: Operand
    scale: np.float32
    requantization: Requantization


def match_quantize(quantize: Operation, uses: UseCounts) -> QuantizeMatch | None:
    if not (target := _match_per_tensor(quantize)):
        return None
    source, dtype = target.operand, quantize.outputs[0].dtype
    low, high = _get_range(dtype)
    while (clip := uses.match_sole_producer(source, "minimum", "maximum")) and clip.inputs[0].shape == source.shape:
        if (bound := get_uniform_value(clip.inputs[1])) is None or math.isnan(bound):
            break
        with np.errstate(over="ignore"):
            limit = int(np.clip(np.rint(np.float32(bound) / target.scale) + target.zero_point, low, high))
        source, (low, high) = clip.inputs[0], (low, limit) if clip.kind == "minimum" else (limit, high)
    return QuantizeMatch(source, target.scale, Requantization(dtype, target.zero_point, low, high))
