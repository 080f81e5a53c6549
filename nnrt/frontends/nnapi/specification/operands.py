"""Operand declarations and constant values, validated against NNAPI's rules for types, shapes and quantization."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.errors import ModelError
from nnrt.frontends.nnapi.specification.enumerations import OperandType
from nnrt.graph import Operand, Quantization
from nnrt.graph.dims import MAX_SIZE
from nnrt.limits import limits

_DTYPES = {
    "FLOAT32": "f4", "FLOAT16": "f2", "INT32": "i4", "UINT32": "u4", "BOOL": "?", "BOOL8": "?", "MODEL": "u1",
    "QUANT8_ASYMM": "u1", "QUANT8_ASYMM_SIGNED": "i1", "QUANT8_SYMM": "i1", "QUANT8_SYMM_PER_CHANNEL": "i1",
    "QUANT16_ASYMM": "u2", "QUANT16_SYMM": "i2",
}  # fmt: skip
_FLOAT32_MAX = float(np.finfo(np.float32).max)

DeclaredShape = tuple[int | None, ...] | None
"""None is an unknown size, or an unknown rank."""


class Declaration(Struct, frozen=True):
    """The `Operand.declared` of an NNAPI operand."""

    index: int
    type: OperandType
    shape: DeclaredShape


def get_dtype(kind: OperandType) -> np.dtype[Any]:
    return np.dtype(_DTYPES[kind.name.removeprefix("TENSOR_")])


def is_quantized(kind: OperandType) -> bool:
    return kind.name.startswith("TENSOR_QUANT")


def describe_operand(operand: Operand) -> str:
    label = f"operand {operand.declared.index}"
    return label if operand.name == label else f"{label} ({operand.name!r})"


def declare_operand(
    index: int,
    kind: OperandType,
    dimensions: Sequence[int],
    scale: float,
    zero_point: int,
    channel_scales: Sequence[float] | None,
    channel_dim: int | None,
) -> Operand:
    """Create a temporary operand from the fields of NNAPI's operand type."""
    sizes = tuple(map(operator.index, dimensions))
    is_tensor = kind.name.startswith("TENSOR_")
    if sizes and not is_tensor:
        raise ModelError(f"{kind.name} has no dimensions, got {sizes}")
    if len(sizes) > limits.rank:
        raise ModelError(f"rank {len(sizes)} exceeds nnrt.limits.rank={limits.rank}")
    if not all(0 <= size <= MAX_SIZE for size in sizes):
        raise ModelError(f"each dimension must be from 0, for unknown, to {MAX_SIZE}, got {sizes}")
    dtype = get_dtype(kind)
    if math.prod(size or 1 for size in sizes) * dtype.itemsize > limits.memory_bytes:
        raise ModelError(f"shape {sizes} exceeds nnrt.limits.memory_bytes={limits.memory_bytes}")

    quantization = _make_per_tensor_quantization(kind, dtype, scale, operator.index(zero_point))
    if kind is OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL:
        quantization = _make_per_channel_quantization(sizes, channel_scales, channel_dim)
    elif channel_scales is not None or channel_dim is not None:
        raise ModelError(f"{kind.name} has no channel_scales or channel_dim")
    shape = None if is_tensor and not sizes else tuple(size or None for size in sizes)
    return Operand(f"operand {index}", dtype, quantization=quantization, declared=Declaration(index, kind, shape))


def _validate_scale(scale: float) -> float:
    if not 0 < scale <= _FLOAT32_MAX or not np.float32(scale):
        raise ModelError(f"a scale must be positive and finite, got {scale}")
    return float(np.float32(scale))


def _make_per_tensor_quantization(
    kind: OperandType, dtype: np.dtype[Any], scale: float, zero_point: int
) -> Quantization | None:
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if "ASYMM" in kind.name else (0, 0)
    if not low <= zero_point <= high:
        expected = f"from {low} to {high}" if low < high else "0"
        raise ModelError(f"the zero_point of {kind.name} must be {expected}, got {zero_point}")
    is_scaled_bias = kind is OperandType.TENSOR_INT32 and scale != 0
    if is_scaled_bias or (is_quantized(kind) and kind is not OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL):
        return Quantization(_validate_scale(scale), zero_point)
    if scale != 0:
        raise ModelError(f"the scale of {kind.name} must be 0, got {scale}")
    return None


def _make_per_channel_quantization(
    sizes: tuple[int, ...], scales: Sequence[float] | None, axis: int | None
) -> Quantization:
    if scales is None or axis is None:
        raise ModelError("TENSOR_QUANT8_SYMM_PER_CHANNEL needs channel_scales and channel_dim")
    if not 0 <= axis < len(sizes) or not sizes[axis]:
        raise ModelError(f"channel_dim {axis} is not an axis of known size in {sizes}")
    if len(scales) != sizes[axis]:
        raise ModelError(f"expected {sizes[axis]} channel_scales, got {len(scales)}")
    return Quantization(tuple(map(_validate_scale, scales)), (0,) * len(scales), operator.index(axis))


def get_constant_shape(operand: Operand) -> tuple[int, ...]:
    shape = operand.declared.shape
    if operand.declared.type is OperandType.MODEL:
        raise ModelError("the value of a MODEL operand must be a finished Model")
    if shape is None or None in shape:
        raise ModelError(f"a constant must declare all of its dimensions, got shape {shape}")
    return shape


def convert_constant_value(operand: Operand, value: Any) -> np.ndarray:
    """Return a read-only copy of `value` in the operand's type and shape. `value` may be flattened, or raw bytes."""
    shape, dtype = get_constant_shape(operand), operand.dtype
    array = np.frombuffer(value, dtype) if isinstance(value, bytes | bytearray) else np.asarray(value)
    if array.shape not in (shape, (math.prod(shape),)) and not array.size == math.prod(shape) == 1:
        raise ModelError(f"expected a value of shape {shape}, got {array.shape}")
    if array.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
        raise ModelError(f"expected a value of type {dtype}, got {array.dtype}")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, order="C")
    if dtype.kind != "f" and array.dtype != dtype and (converted != array).any():
        raise ModelError(f"value {array[converted != array].flat[0]} is out of range for {dtype}")
    converted.flags.writeable = False
    return converted.reshape(shape)
