"""Halves the multiplications of a bank of symmetric and antisymmetric filters, such as a windowed Fourier basis."""

from typing import Any, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.convolution.geometry import get_window_axes
from nnrt.graph import Dim, Operation
from nnrt.ir.attributes import ConvAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import define_operation
from nnrt.passes.rewriting import UseCounts, rule
from nnrt.target.thresholds import thresholds


class FoldWindowsAttributes(TypedDict):
    """The fields of `FoldWindowsArgs` in kernels/conv/symmetric_windows.pyx."""

    window_count: Dim
    stride: int
    taps: int
    mirror: int


define_operation(
    "fold_windows",
    lambda x, *, window_count, mirror, **_: (x.dtype, (2, x.shape[0], window_count, mirror // 2 + 1)),
    attributes=FoldWindowsAttributes,
)


def _count_leading_symmetric(weights: np.ndarray, mirror: int) -> int | None:
    """Return n if the first n columns of `weights` are symmetric and the others antisymmetric, and otherwise None."""
    first, end = mirror - len(weights) + 1, (mirror + 1) // 2
    forward, backward = weights[first:end], weights[mirror - first : mirror - end : -1]
    if (np.abs(forward[-1]) != np.abs(backward[-1])).any():  # One pair of taps rejects nearly all other filters.
        return None
    count = int(np.logical_and.accumulate((forward == backward).all(0)).sum())
    return count if (forward[:, count:] == -backward[:, count:]).all() else None


@rule("fold_symmetric_filters", kinds=("conv",))
def fold_symmetric_filters(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a signal's convolution with symmetric, then antisymmetric filters into products of half the depth."""
    (x, filters), (result,) = operation.inputs, operation.outputs
    if filters.value is None or x.dtype != np.float32 or x.shape[-1] != 1:
        return None
    long_axes = [
        (axis, pads)
        for axis, pads in zip(get_window_axes(operation), operation.get_attributes(ConvAttributes)["pads"], strict=True)
        if (axis.input_size, axis.taps, axis.output_size, axis.padding_before) != (1, 1, 1, 0)
    ]
    if len(long_axes) != 1:
        return None
    ((axis, pads),) = long_axes
    # With fewer filters, the folded windows would be much larger than the result.
    if not max(thresholds.min_folded_tap_size, 2) <= axis.taps <= 2 * filters.value.shape[-1] or axis.dilation != 1:
        return None
    weights = filters.value.reshape(axis.taps, -1)
    for mirror in range(axis.taps - 1, axis.taps + (axis.taps > 2)):
        if (count := _count_leading_symmetric(weights, mirror)) is not None and np.isfinite(weights).all():
            signals = ops.pad(ops.reshape(x, (x.shape[0], axis.input_size)), [(0, 0), pads])
            folded = emit(
                "fold_windows",
                signals,
                window_count=axis.output_size,
                stride=axis.stride,
                taps=axis.taps,
                mirror=mirror,
            )
            parts = np.split(weights[: mirror // 2 + 1], [count], 1)
            products = [folded[index] @ part for index, part in enumerate(parts) if part.size]
            return ops.concat(products, -1).reshape(result.shape)
    return None


def select_fold_windows(context: LoweringContext) -> None:
    x = context.get_dense_view(context.operation.inputs[0])
    context.emit_call(
        "fold_windows",
        x=x,
        signal_count=x.shape[0],
        signal_length=x.shape[1],
        **context.operation.attributes,
        out=context.allocate_result(context.operation.outputs[0]),
    )
