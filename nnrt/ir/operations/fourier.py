"""The discrete Fourier transform, on separate real and imaginary tensors."""

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Operand
from nnrt.ir.attributes import NoAttributes
from nnrt.ir.builder import emit_multiple
from nnrt.ir.operations.creation import TensorLike, promote_operands
from nnrt.ir.operations.movement import broadcast_to, moveaxis
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.shapes import unify_dtypes
from nnrt.ir.tensor import Tensor


def _infer_dft(real: Operand, imaginary: Operand) -> list[TensorType]:
    if real.shape != imaginary.shape or not real.ndim:
        raise ModelError(f"expected parts of equal shape and nonzero rank, got {real.shape} and {imaginary.shape}")
    return [(unify_dtypes(real, imaginary, kinds="f"), real.shape)] * 2


def _evaluate_dft(real: np.ndarray, imaginary: np.ndarray) -> list[np.ndarray]:
    spectrum = np.fft.fft(real.astype(np.complex128) + 1j * imaginary) if real.size else real
    return [spectrum.real, spectrum.imag]


define_operation(
    "dft",
    _infer_dft,
    _evaluate_dft,
    attributes=NoAttributes,
    description="(real, imaginary): both parts of the discrete Fourier transform along the last axis.",
)


def dft(real: TensorLike, imaginary: TensorLike = 0, axis: int = -1, inverse: bool = False) -> tuple[Tensor, Tensor]:
    """Return the real and imaginary parts of the DFT along `axis`, of any length. `inverse` divides by the length."""
    real, imaginary = promote_operands(real, imaginary)
    if inverse:  # Swapping the parts conjugates the transform.
        imaginary, real = dft(broadcast_to(imaginary, real.shape), real, axis)
        return real / real.shape[axis], imaginary / real.shape[axis]
    parts = emit_multiple("dft", moveaxis(real, axis, -1), moveaxis(broadcast_to(imaginary, real.shape), axis, -1))
    return moveaxis(parts[0], -1, axis), moveaxis(parts[1], -1, axis)
