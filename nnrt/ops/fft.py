"""Fourier transforms of any length along one axis, with NumPy's arguments."""

from typing import Any

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Dim
from nnrt.ir.builder import require
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import TensorLike, asarray
from nnrt.ir.operations.fourier import dft
from nnrt.ir.operations.movement import concat, slice_axis
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor, is_complex
from nnrt.ops.complex_tensor import ComplexTensor, conj, imag, real
from nnrt.ops.padding import pad

__all__ = ["fft", "ifft", "irfft", "rfft"]


def fft(x: Any, n: TensorLike = None, axis: int = -1, norm: str | None = "backward") -> ComplexTensor:
    """Return the discrete Fourier transform of `x` along `axis`, truncated or zero-padded to `n` values first."""
    return _compute_transform(x, n, axis, norm, inverse=False)


def ifft(x: Any, n: TensorLike = None, axis: int = -1, norm: str | None = "backward") -> ComplexTensor:
    """Return the inverse of `fft`."""
    return _compute_transform(x, n, axis, norm, inverse=True)


def rfft(x: TensorLike, n: TensorLike = None, axis: int = -1, norm: str | None = "backward") -> ComplexTensor:
    """Return the first `n // 2 + 1` bins of the transform of real values."""
    if is_complex(x):
        raise ModelError("rfft takes real values: use fft")
    return fft(x, n, axis, norm).map(lambda part: slice_axis(part, axis, 0, part.shape[axis] // 2 + 1))


def irfft(x: Any, n: TensorLike = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
    """Return the `n` real values whose `rfft` is `x`. By default `n` is even."""
    spectrum = ComplexTensor(real(x), imag(x))
    size = 2 * (spectrum.shape[normalize_axis(axis, spectrum.ndim)] - 1) if n is None else to_dim(n)
    require(size > 0, "a transform cannot have the length {}", size)
    lower = spectrum.map(lambda part: _pad_or_truncate(part, size // 2 + 1, axis))
    upper = conj(lower.map(lambda part: slice_axis(part, axis, (size - 1) // 2, (size - 1) // 2, -1)))
    return ifft(
        ComplexTensor(*(concat(halves, axis) for halves in zip(lower, upper, strict=True))), None, axis, norm
    ).real


def _pad_or_truncate(x: Tensor, size: Dim, axis: int) -> Tensor:
    return pad(x, [(0, size - x.shape[axis] if index == axis % x.ndim else 0) for index in range(x.ndim)])


def _compute_transform(x: Any, n: TensorLike, axis: int, norm: str | None, inverse: bool) -> ComplexTensor:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ModelError(f"expected norm 'backward', 'ortho' or 'forward', got {norm!r}")
    z = ComplexTensor(real(x), imag(x))
    size = z.shape[normalize_axis(axis, z.ndim)] if n is None else to_dim(n)
    require(size > 0, "a transform cannot have the length {}", size)
    z = z.map(lambda part: _pad_or_truncate(part if part.dtype.kind == "f" else part.astype(np.float32), size, axis))
    result = ComplexTensor(*dft(z.real, z.imag, axis, inverse))
    if norm in (None, "backward"):
        return result
    scale = asarray(size, result.real.dtype)
    scale = ew.sqrt(scale) if norm == "ortho" else scale
    return result * scale if inverse else result / scale
