"""Lowers Fourier transforms and filter banks. A complex tensor has a last axis of (real, imaginary)."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx.node import Node, register_lowering, require_static_ints
from nnrt.ir.builder import require
from nnrt.ir.scalars import require_static_dim, to_dim
from nnrt.ir.shapes import normalize_axis
from nnrt.ir.tensor import Tensor

_MEL_CORNER_HERTZ = 700


def _unpack_complex(x: Tensor) -> Any:
    if require_static_dim(x.shape[-1], "the size of the signal's last axis") not in (1, 2):
        raise ModelError(f"expected a signal whose last axis has size 1 (real) or 2 (complex), got shape {x.shape}")
    return x[..., 0] if x.shape[-1] == 1 else ops.ComplexTensor(x[..., 0], x[..., 1])


def _pack_complex(z: Any) -> Tensor:
    return ops.stack([z.real, z.imag] if isinstance(z, ops.ComplexTensor) else [z], -1)


@register_lowering("DFT")
def _lower_dft(node: Node, x: Tensor, length: Tensor | None = None, axis_input: Tensor | None = None) -> Tensor:
    (axis,) = (node.get("axis", -2),) if axis_input is None else require_static_ints(axis_input, "the axis")
    transforms = (ops.fft.ifft, ops.fft.irfft) if node["inverse"] else (ops.fft.fft, ops.fft.rfft)
    return _pack_complex(transforms[bool(node["onesided"])](_unpack_complex(x), length, normalize_axis(axis, x.ndim)))


@register_lowering("STFT")
def _lower_stft(
    node: Node, x: Tensor, hop: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    x, step = x[..., None] if x.ndim == 2 else x, to_dim(hop)
    size = to_dim(length) if length is not None else x.shape[1] if window is None else window.shape[0]
    require(step > 0, "expected a positive 'frame_step', got {}", step)
    require(size <= x.shape[1], "the frame length {} exceeds the signal length {}", size, x.shape[1])
    frames = ops.take(x, ops.arange((x.shape[1] - size) // step + 1)[:, None] * step + ops.arange(size), 1)
    signal = _unpack_complex(frames if window is None else frames * window[:, None])
    return _pack_complex(ops.fft.rfft(signal) if node["onesided"] else ops.fft.fft(signal))


@register_lowering("MelWeightMatrix")
def _lower_mel_weight_matrix(
    node: Node, bands: Tensor, length: Tensor, rate: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    count, size = to_dim(bands), to_dim(length)
    first, last = (ops.log1p(edge.astype(np.float64) / _MEL_CORNER_HERTZ) for edge in (low, high))
    hertz = (
        ops.expm1(ops.arange(count + 2).astype(np.float64) * ((last - first) / (count + 2)) + first) * _MEL_CORNER_HERTZ
    )
    edges = ops.floor(hertz * (size + 1) / rate)
    left, peak, right, bins = edges[:-2], edges[1:-1], edges[2:], ops.arange(size // 2 + 1)[:, None]
    slopes = ops.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = ops.where(bins == peak, 1, ops.where((bins > left) & (bins < right), slopes, 0))
    return weights.astype(node.get_dtype("output_datatype"))
