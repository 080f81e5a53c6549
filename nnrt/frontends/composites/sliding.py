"""Reductions over a window that slides along one axis."""

from collections.abc import Callable

from nnrt.errors import ModelError
from nnrt.graph import dims
from nnrt.ir.operations.movement import slice_axis
from nnrt.ir.tensor import Tensor


def reduce_sliding_window(
    x: Tensor, combine: Callable[[Tensor, Tensor], Tensor], axis: int, window: int, dilation: int = 1
) -> Tensor:
    """Reduce each window of `window` values, `dilation` apart along `axis`, with the associative `combine`.

    Windows double in length, so the work grows with the logarithm of `window`.
    """
    if min(window, dilation) < 1:
        raise ModelError(f"expected a positive window and dilation, got window={window} and dilation={dilation}")

    def combine_windows(first: Tensor, length: int, second: Tensor) -> Tensor:
        """Combine each window of `first`, of `length` values, with the window of `second` that follows it."""
        size = dims.maximum(second.shape[axis] - length * dilation, 0)
        return combine(slice_axis(first, axis, 0, size), slice_axis(second, axis, length * dilation, size))

    result, length = x, 1
    for bit in f"{window:b}"[1:]:
        result, length = combine_windows(result, length, result), 2 * length
        if bit == "1":
            result, length = combine_windows(result, length, x), length + 1
    return result
