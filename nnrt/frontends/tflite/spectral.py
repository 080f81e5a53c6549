"""Lowerings of the Fourier transform and complex operators. A complex64 is stored bit for bit as a uint64."""

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.tflite.lowering import Node, register_lowering
from nnrt.ops import Tensor


def unpack_complex(node: Node, index: int) -> list[Tensor]:
    """Return the real and imaginary parts of input `index`. A real input has a zero imaginary part."""
    if node.is_complex(index):
        return ops.unstack(ops.bitcast(node[index], np.float32), -1)
    return [node[index].astype(np.float32), ops.zeros(node[index].shape)]


def pack_complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return ops.bitcast(ops.stack([real, imaginary], -1), np.uint64)


@register_lowering("REAL")
def _lower_real(node: Node) -> Tensor:
    return unpack_complex(node, 0)[0]


@register_lowering("IMAG")
def _lower_imag(node: Node) -> Tensor:
    return unpack_complex(node, 0)[1]


@register_lowering("COMPLEX_ABS")
def _lower_complex_abs(node: Node) -> Tensor:
    real, imaginary = unpack_complex(node, 0)
    return ops.sqrt(real * real + imaginary * imaginary)


@register_lowering("RFFT2D")
def _lower_rfft2d(node: Node) -> Tensor:
    x, lengths = node[0].astype(np.float32), node.get_dims(1)
    if x.ndim < 2 or len(lengths) != 2:
        raise ModelError(f"expected an input of rank >= 2 and 2 FFT lengths, got shape {x.shape} and lengths {lengths}")
    rows, columns = lengths
    x = ops.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, rows - x.shape[-2]), (0, columns - x.shape[-1])])
    real, imaginary = (ops.slice_axis(part, -1, 0, columns // 2 + 1) for part in ops.dft(x))
    return pack_complex(real, imaginary) if rows == 1 else pack_complex(*ops.dft(real, imaginary, -2))
