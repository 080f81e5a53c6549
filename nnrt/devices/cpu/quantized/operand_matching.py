"""Matches the operands of a "matmul" or "conv" as quantized values with a scale and a zero point.

A match guarantees that an integer kernel supports the operands' types, parameter shapes and padding.
"""

import math
from typing import NamedTuple

import numpy as np

from nnrt.devices.cpu.quantized.requantization import fits_dtype
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.graph.specs import QUANTIZED_DTYPES
from nnrt.ir.attributes import ConvAttributes, Pads
from nnrt.ir.builder import make_constant
from nnrt.passes.rewriting import get_uniform_value, match_producer

_MAX_PRODUCT = 255 * 255
# Some kernels poll for interrupts once per output row, which would take too long with a larger window.
MAX_WINDOW_TAPS = 1024
_MAX_PADDING_RATIO = 16
_PADDING_TOLERANCE = 1 << 16  # In pixels.


class QuantizedOperand(NamedTuple):
    """The real values `(quantized - zero_point) * scale`."""

    quantized: Operand
    scale: Operand
    zero_point: Operand


def match_quantized_operand(operand: Operand) -> QuantizedOperand | None:
    """Match a "dequantize" of 8-bit values, or their int32 differences from a zero point."""
    result, cast = None, match_producer(operand, "cast") if operand.dtype == np.int32 else None
    if source := match_producer(cast.inputs[0] if cast else operand, "dequantize"):
        result = QuantizedOperand(*source.inputs) if not cast or get_uniform_value(source.inputs[1]) == 1 else None
    elif operand.dtype == np.int32:
        shifted = match_producer(operand, "subtract")
        widened, zero_point = shifted.inputs if shifted else (operand, make_constant(0, np.int32))
        if cast := match_producer(widened, "cast"):
            result = QuantizedOperand(cast.inputs[0], make_constant(1, np.float32), zero_point)
    if (
        not result
        or result.quantized.dtype not in QUANTIZED_DTYPES
        or result.quantized.shape != operand.shape
        or 0 in operand.shape
    ):
        return None
    return (
        result
        if result.zero_point.value is None or fits_dtype(result.zero_point.value, result.quantized.dtype)
        else None
    )


def _match_int32_weights(operand: Operand) -> QuantizedOperand | None:
    """Recover int8 weights from an int32 constant, into which the builder has folded the cast and the zero point."""
    if operand.value is None or operand.dtype != np.int32 or not operand.value.size:
        return None
    columns = operand.value.reshape(-1, operand.value.shape[-1])
    low, high = columns.min(0).astype(np.int64), columns.max(0)
    if (high - low).max() > 255 or max(-low.min(), high.max()) > 255:
        return None
    zero_points = np.clip(0, -128 - low, 127 - high).astype(np.int32)
    quantized = operand.value + zero_points if zero_points.any() else operand.value
    return QuantizedOperand(
        make_constant(quantized.astype(np.int8)), make_constant(1, np.float32), make_constant(zero_points)
    )


def count_leading_axes(parameter: Operand, x: Operand) -> int | None:
    """Return n if `parameter` has one value per index of the first n axes of `x`, or None if there is no such n."""
    shape = (1,) * (x.ndim - parameter.ndim) + parameter.shape
    return next((axes for axes in range(x.ndim) if shape == x.shape[:axes] + (1,) * (x.ndim - axes)), None)


def is_per_column(parameter: Operand, weights: Operand) -> bool:
    return parameter.value is not None and parameter.size in (1, *parameter.shape[-1:]) and weights.value is not None


def _can_pad(x: QuantizedOperand) -> bool:
    """Return whether the zero point is provably in the range of the quantized type, so that it can be the padding."""
    if source := match_producer(x.zero_point, "cast", "fit_quantization"):
        return x.quantized.dtype == (source.inputs[0].dtype if source.kind == "cast" else np.uint8)
    return x.zero_point.value is not None


def is_cheap_to_pad(x: Operand, pads: Pads) -> bool:
    """Return whether a padded copy of `x` is small. Large strides and dilations permit arbitrarily large `pads`."""
    lower_bounds = [
        (dims.get_bounds(size)[0], dims.get_bounds(sum(pair))[0]) for size, pair in zip(x.shape[1:], pads, strict=False)
    ]
    return (
        math.prod(map(sum, lower_bounds))
        <= _MAX_PADDING_RATIO * math.prod(size for size, _ in lower_bounds) + _PADDING_TOLERANCE
    )


class QuantizedProduct(NamedTuple):
    """A matrix product of quantized operands, or a convolution if `conv` is set."""

    x: QuantizedOperand
    weights: QuantizedOperand
    conv: ConvAttributes | None

    @property
    def operands(self) -> list[Operand]:
        return [self.x.quantized, self.weights.quantized, self.x.zero_point, self.weights.zero_point]

    @property
    def is_prepackable(self) -> bool:
        """Whether the weights can be packed at plan time."""
        return is_prepackable(self.weights.quantized, self.weights.zero_point, self.conv)

    @property
    def is_depthwise(self) -> bool:
        return is_depthwise(self.weights.quantized, self.conv)

    @property
    def max_accumulator(self) -> Dim:
        """An upper bound on the magnitude of an accumulator. It is symbolic if K is."""
        shape = self.weights.quantized.shape
        return _MAX_PRODUCT * dims.product(shape[:-1] if self.conv else shape[-2:-1])


def get_conv_attributes(operation: Operation) -> ConvAttributes | None:
    """Return the attributes of a "conv" or of a quantized convolution, or None for a matrix product."""
    if "groups" not in operation.attributes:
        return None
    conv = operation.get_attributes(ConvAttributes)
    return ConvAttributes(
        groups=conv["groups"], strides=conv["strides"], dilations=conv["dilations"], pads=conv["pads"]
    )


def is_prepackable(weights: Operand, zero_point: Operand, conv: ConvAttributes | None) -> bool:
    return is_per_column(zero_point, weights) and (conv is not None or weights.ndim == 2)


def is_depthwise(weights: Operand, conv: ConvAttributes | None) -> bool:
    return conv is not None and conv["groups"] > 1 and weights.shape[-2] == 1


def match_quantized_product(operation: Operation | None) -> QuantizedProduct | None:
    if operation is None:
        return None
    x, weights = match_quantized_operand(operation.inputs[0]), match_quantized_operand(operation.inputs[1])
    if not x or not (weights := weights or _match_int32_weights(operation.inputs[1])) or 0 in weights.quantized.shape:
        return None
    product = QuantizedProduct(x, weights, get_conv_attributes(operation))
    axes = count_leading_axes(x.zero_point, x.quantized)
    if axes is None or not all(
        parameter.size == 1 or is_per_column(parameter, weights.quantized) for parameter in weights[1:]
    ):
        return None
    if product.conv:
        if not product.is_prepackable or x.quantized.ndim > 4 or axes > 1 or not _can_pad(x):
            return None
        if product.is_depthwise and dims.product(weights.quantized.shape[:-1]) > MAX_WINDOW_TAPS:
            return None
        product = _fold_pad(product)
        return product if product.conv and is_cheap_to_pad(product.x.quantized, product.conv["pads"]) else None
    return product if product.is_prepackable or (axes == 0 and weights.zero_point.size == 1) else None


def _fold_pad(product: QuantizedProduct) -> QuantizedProduct:
    """Fold a preceding "pad" into the convolution, if it pads the spatial axes with the zero point."""
    (x, weights, conv), pad = product, match_producer(product.x.quantized, "pad")
    if not conv or not pad or x.zero_point.value is None or get_uniform_value(pad.inputs[1]) is None:
        return product
    batch, *spatial, channels = pad.attributes["pads"]
    if get_uniform_value(pad.inputs[1]) != get_uniform_value(x.zero_point) or (*batch, *channels) != (0, 0, 0, 0):
        return product
    pads = tuple((a[0] + b[0], a[1] + b[1]) for a, b in zip(spatial, conv["pads"], strict=True))
    return QuantizedProduct(x._replace(quantized=pad.inputs[0]), weights, conv | {"pads": pads})
