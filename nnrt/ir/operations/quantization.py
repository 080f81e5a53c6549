"""Affine quantization and dequantization.

A quantized operator is represented in QDQ form: dequantize, the float operation, quantize. The CPU backend
matches that pattern and runs it on integer kernels.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnrt.errors import ModelError
from nnrt.graph import Operand, Quantization
from nnrt.ir.attributes import DtypeAttributes, NoAttributes
from nnrt.ir.builder import emit
from nnrt.ir.operations.creation import TensorLike, asarray
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.shapes import broadcast_shapes, unify_dtypes
from nnrt.ir.tensor import Tensor


def _infer_quantize(x: Operand, scale: Operand, zero_point: Operand, *, dtype: np.dtype[Any]) -> TensorType:
    if dtype.kind not in "iu" or dtype.itemsize > 4:
        raise ModelError(f"cannot quantize to {dtype}")
    return dtype, broadcast_shapes(x.shape, scale.shape, zero_point.shape)


def _evaluate_quantize(x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, *, dtype: np.dtype[Any]) -> np.ndarray:
    limits = np.iinfo(dtype)
    rounded = np.rint(x / scale)
    # A sum that is inexact in float32 then saturates anyway.
    is_narrow = dtype.itemsize <= 2 and zero_point.size == 1 and abs(zero_point.item()) < 1 << 16
    values = np.asarray(
        np.add(rounded, zero_point, dtype=np.result_type(rounded, np.float32 if is_narrow else np.float64))
    )
    np.fmax(values, limits.min, out=values)
    return np.fmin(values, limits.max, out=values).astype(dtype)


def _infer_dequantize(x: Operand, scale: Operand, zero_point: Operand) -> TensorType:
    unify_dtypes(x, kinds="iu")
    return scale.dtype, broadcast_shapes(x.shape, scale.shape, zero_point.shape)


def _evaluate_dequantize(x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    return (x.astype(np.int64) - zero_point).astype(np.float32) * scale


define_operation(
    "quantize",
    _infer_quantize,
    _evaluate_quantize,
    is_elementwise=True,
    attributes=DtypeAttributes,
    description="(x, scale, zero_point): `round(x / scale) + zero_point`, saturated to `dtype`.",
)
# Not foldable: weights stay quantized until the backend has selected its kernels.
define_operation(
    "dequantize",
    _infer_dequantize,
    _evaluate_dequantize,
    is_elementwise=True,
    is_foldable=False,
    attributes=NoAttributes,
    description="(x, scale, zero_point): `(x - zero_point) * scale`.",
)


def _convert_parameters(x: Tensor, scale: TensorLike | Quantization, zero_point: TensorLike) -> tuple[Tensor, Tensor]:
    if isinstance(scale, Quantization):
        scale, zero_point = scale.to_arrays(x.ndim)
    return asarray(scale, np.float32), asarray(zero_point, np.int32)


def quantize(
    x: TensorLike, scale: TensorLike | Quantization, zero_point: TensorLike = 0, *, dtype: DTypeLike
) -> Tensor:
    """Return `round(x / scale) + zero_point`, with ties to even, saturated to `dtype`. The parameters broadcast."""
    x = asarray(x, np.float32)
    return emit("quantize", x, *_convert_parameters(x, scale, zero_point), dtype=np.dtype(dtype))


def dequantize(x: TensorLike, scale: TensorLike | Quantization, zero_point: TensorLike = 0) -> Tensor:
    """Return `(x - zero_point) * scale`, in float32."""
    x = asarray(x)
    return emit("dequantize", x, *_convert_parameters(x, scale, zero_point))
