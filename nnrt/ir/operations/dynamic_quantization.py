"""Dynamic quantization: the scale and zero point are computed from the values at run time."""

from typing import Any

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Operand
from nnrt.ir.attributes import FitQuantizationAttributes
from nnrt.ir.builder import emit_multiple
from nnrt.ir.operations.creation import TensorLike, asarray
from nnrt.ir.operations.quantization import dequantize, quantize
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.tensor import Tensor

UINT8_STEPS = 255


def _infer_fit(x: Operand, *, kept_axes: int) -> list[TensorType]:
    if x.dtype != np.float32 or not 0 <= kept_axes <= x.ndim:
        raise ModelError(f"expected a float32 tensor with at least kept_axes={kept_axes} axes, got {x}")
    shape = x.shape[:kept_axes] + (1,) * (x.ndim - kept_axes) if kept_axes else ()
    return [(x.dtype, shape), (np.dtype(np.int32), shape)]


def _evaluate_fit(x: np.ndarray, *, kept_axes: int) -> list[np.ndarray]:
    axes = tuple(range(kept_axes, x.ndim))
    options: dict[str, Any] = {"axis": axes, "keepdims": kept_axes > 0, "initial": 0}
    low, high = np.min(x, **options), np.max(x, **options)
    scale = np.where(high == low, np.float32(1), (high - low) / np.float32(UINT8_STEPS))
    zero_point = np.rint(-low / scale)
    zero_point = np.fmax(zero_point, 0)
    return [scale, np.fmin(zero_point, UINT8_STEPS)]


define_operation(
    "fit_quantization",
    _infer_fit,
    _evaluate_fit,
    attributes=FitQuantizationAttributes,
    description="(x): a uint8 scale and zero point for each index of the first `kept_axes` axes.",
)


def fit_quantization(x: TensorLike, kept_axes: int = 0) -> list[Tensor]:
    """Return the uint8 scale and zero point that cover zero and `x`, for each index of the first `kept_axes` axes.

    Both broadcast against `x`, and are scalars if `kept_axes` is 0.
    """
    return emit_multiple("fit_quantization", asarray(x, np.float32), kept_axes=kept_axes)


def fake_quantize(x: TensorLike, kept_axes: int = 0) -> Tensor:
    """Quantize and dequantize `x` dynamically. Its product with quantized weights then runs on integer kernels."""
    parameters = fit_quantization(x, kept_axes)
    return dequantize(quantize(x, *parameters, dtype=np.uint8), *parameters)
