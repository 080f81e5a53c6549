"""Lowers the discrete Fourier transform to the FFT kernel. Unsupported lengths use Bluestein's algorithm.

Twiddle tables are emitted as operations, so they are constant-folded when the length is static.
"""

import math
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.backend.lowering_context import LoweringContext
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.attributes import NoAttributes
from nnrt.ir.builder import emit, emit_multiple
from nnrt.ir.registry import define_operation
from nnrt.kernels import LANES
from nnrt.kernels.fft import MAX_RADIX
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule

Complex = tuple[Any, Any]

define_operation("fft", lambda *inputs: [(inputs[-1].dtype, inputs[-1].shape)] * 2, attributes=NoAttributes)


def _get_lane_count(dtype: np.dtype[Any]) -> int:
    return LANES if dtype == np.float32 else 1


def _compute_roots(powers: Any, order: Dim, dtype: np.dtype[Any]) -> Complex:
    """Return `exp(-2 pi i / order) ** powers`."""
    angles = ops.astype(ops.remainder(powers, order), np.float64) * -math.tau / ops.astype(order, np.float64)
    return ops.cos(angles).astype(dtype), ops.sin(angles).astype(dtype)


def _multiply_complex(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _is_zero(x: Operand) -> bool:
    source = match_producer(x, "broadcast", "reshape", "transpose")
    return _is_zero(source.inputs[0]) if source else get_uniform_value(x) == 0


def _emit_fft(signal: Complex) -> Complex:
    size, dtype = signal[0].shape[-1], signal[0].dtype
    lane_count = _get_lane_count(dtype)
    # A dynamic length is a power of two.
    columns = (
        max(count for count in range(1, lane_count + 1) if size % count == 0) if isinstance(size, int) else lane_count
    )
    rows = size // columns
    tables = (
        ops.stack(_compute_roots(ops.arange(rows), rows, dtype), 1),
        ops.stack(_compute_roots(ops.arange(columns), columns, dtype), 1),
        ops.stack(_compute_roots(ops.arange(rows)[:, None] * ops.arange(lane_count), size, dtype), 1),
    )
    real, imaginary = emit_multiple("fft", *tables, *signal[: 1 if _is_zero(signal[1]) else 2])
    return real, imaginary


def _has_small_factors(size: int) -> bool:
    return math.factorial(MAX_RADIX) ** size.bit_length() % size == 0


def _emit_bluestein(signal: Complex) -> Complex:
    """Bluestein's algorithm: the transform is a convolution with a chirp, which may be padded to any length."""
    size, dtype = signal[0].shape[-1], signal[0].dtype
    padded_size: Dim = 2 * LANES
    for bits in range(LANES.bit_length(), min(dims.get_bounds(size)[1], dims.MAX_SIZE).bit_length() + 1):
        padded_size = dims.select(2 * size - 1 > 1 << bits, 2 << bits, padded_size)

    def compute_chirp(indices: Any) -> Complex:
        return _compute_roots(indices * indices, 2 * size, dtype)

    chirp, indices = compute_chirp(ops.arange(size)), ops.arange(padded_size)
    cosines, sines = compute_chirp(ops.minimum(indices, padded_size - indices))
    scale = ops.astype(padded_size, dtype)
    spectrum = _emit_fft((cosines / scale, -sines / scale))
    pads = [(0, 0)] * (signal[0].ndim - 1) + [(0, padded_size - size)]
    real, imaginary = (ops.pad(part, pads) for part in _multiply_complex(signal, chirp))
    # Swapping the parts before and after makes the transform the inverse one.
    imaginary, real = _emit_fft(_multiply_complex(_emit_fft((real, imaginary)), spectrum)[::-1])
    return _multiply_complex((ops.slice_axis(real, -1, 0, size), ops.slice_axis(imaginary, -1, 0, size)), chirp)


@rule("expand_dft", kinds=("dft",))
def expand_dft(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `dft` into one `fft`, or into Bluestein's algorithm if the length is dynamic or has a large factor."""
    real, imaginary = operation.inputs
    size = real.shape[-1]
    if size in (0, 1):
        return real, imaginary
    if isinstance(size, int) and _has_small_factors(size):
        results = _emit_fft((real, imaginary))
    else:
        results = _emit_bluestein((real, imaginary))
    return [emit("reshape", part, shape=real.shape) for part in results]


def select_fft(context: LoweringContext) -> None:
    tables, parts = context.operation.inputs[:3], context.operation.inputs[3:]
    dtype, signal_count, size = parts[0].dtype, dims.product(parts[0].shape[:-1]), parts[0].shape[-1]
    sources = [context.get_reshaped_view(part, (signal_count, size), unit_stride=True) for part in parts]
    context.emit_call(
        f"fft_{dtype.name}",
        work=5 * signal_count * size * dims.get_bounds(size)[0].bit_length(),
        signal_count=signal_count,
        rows=tables[0].shape[0],
        columns=tables[1].shape[0],
        sources=[{"data": view, "stride": view.strides[0] * dtype.itemsize} for view in sources],
        targets=[
            {"data": context.allocate_result(part), "stride": size * dtype.itemsize}
            for part in context.operation.outputs
        ],
        roots=context.get_dense_view(tables[0]),
        row_roots=context.get_dense_view(tables[1]),
        twiddles=context.get_dense_view(tables[2]),
        scratch=context.allocate_scratch(
            4 * tables[0].shape[0] * _get_lane_count(dtype) * dtype.itemsize * context.thread_count
        ),
    )
