"""Masks that distinguish a model's weights from the structural zeros that rewrites insert.

A structural zero must not turn a non-finite input into NaN, and a zero weight of the model must. The operation
"masked_conv" is a "conv" with constant filters and the attribute `mask`, which its "fused_conv" retains: one bit per
weight, in C order, that is clear for a structural zero. kernels/conv/structural_zeros.pyx reads it.
"""

import math
from typing import Any

import numpy as np

from nnrt.graph import Operand, Operation
from nnrt.ir.attributes import ConvAttributes
from nnrt.ir.builder import emit, make_constant
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.passes import settings

CONVOLUTIONS = ("conv", "masked_conv")


class MaskedConvAttributes(ConvAttributes):
    mask: bytes


define_operation(
    "masked_conv",
    lambda x, filters, *, mask, **attributes: DEFINITIONS["conv"].infer(x, filters, **attributes),
    attributes=MaskedConvAttributes,
)


def unpack_mask(bits: bytes, shape: tuple[int, ...]) -> np.ndarray:
    flags = np.unpackbits(np.frombuffer(bits, np.uint8), count=math.prod(shape), bitorder="little")
    return flags.view(bool).reshape(shape)


def get_mask(operation: Operation) -> np.ndarray:
    """Return a boolean array with the shape of the constant filters, which is False for structural zeros."""
    shape, bits = np.asarray(operation.inputs[1].value).shape, operation.attributes.get("mask")
    return unpack_mask(bits, shape) if bits else np.broadcast_to(True, shape)


def emit_convolution(x: Operand, weights: np.ndarray, mask: np.ndarray, /, **attributes: Any) -> Any:
    """Emit a "masked_conv", or a "conv" if `mask` is all True. A "mask" in `attributes` is replaced.

    Return None if the mask could reach the generic kernel, which ignores it. The calling rule must then decline.
    """
    attributes = {"groups": 1} | {name: value for name, value in attributes.items() if name != "mask"}
    if mask.all():
        return emit("conv", x, make_constant(weights), **attributes)
    if x.ndim > 4 and "split_3d_window" in settings.skipped:
        return None
    return emit(
        "masked_conv", x, make_constant(weights), **attributes, mask=np.packbits(mask, bitorder="little").tobytes()
    )
