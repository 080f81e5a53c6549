"""Pads tensors in NumPy's constant, edge, reflect, symmetric and wrap modes."""

from collections.abc import Sequence

from nnrt.errors import ModelError
from nnrt.graph import Dim, dims
from nnrt.ir.builder import emit
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import ShapeLike, TensorLike, arange, as_shape, asarray
from nnrt.ir.operations.indexing import take
from nnrt.ir.operations.movement import broadcast_to, concat, reshape, slice_axis, window
from nnrt.ir.shapes import replace_axis
from nnrt.ir.tensor import Tensor


def pad(x: TensorLike, pads: Sequence[ShapeLike], mode: str = "constant", value: TensorLike = 0) -> Tensor:
    """Extend each axis by a (before, after) pair; a negative amount crops first.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    x, pairs = asarray(x), [as_shape(pair) for pair in pads]
    if len(pairs) != x.ndim or any(len(pair) != 2 for pair in pairs):
        raise ModelError(f"expected {x.ndim} pairs of pads, got {pairs}")
    positive_pads = tuple((dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in pairs)
    starts = [positive_pair[0] - pair[0] for positive_pair, pair in zip(positive_pads, pairs, strict=True)]
    x = window(
        x,
        starts,
        [
            size + sum(pair) - sum(positive_pair)
            for size, pair, positive_pair in zip(x.shape, pairs, positive_pads, strict=True)
        ],
    )
    if mode == "constant":
        return emit("pad", x, reshape(asarray(value, x.dtype), ()), pads=positive_pads)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ModelError(f"expected padding mode 'constant', 'edge', 'reflect', 'symmetric' or 'wrap', got {mode!r}")
    for axis, (before, after) in enumerate(positive_pads):
        if (before, after) != (0, 0):
            x = _pad_axis(x, axis, before, after, mode)
    return x


def _pad_axis(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    size, edge_offset = x.shape[axis], int(mode == "reflect")
    if mode == "edge":
        head = broadcast_to(slice_axis(x, axis, 0, 1), replace_axis(x.shape, axis, before))
        tail = broadcast_to(slice_axis(x, axis, size - 1, 1), replace_axis(x.shape, axis, after))
    elif not dims.is_provably_true(dims.maximum(before, after) <= size - edge_offset):
        period = size if mode == "wrap" else dims.maximum(2 * (size - edge_offset), 1)
        positions = arange(-before, size + after) % period
        return take(
            x, positions if mode == "wrap" else ew.minimum(positions, period - 1 + edge_offset - positions), axis
        )
    elif mode == "wrap":
        head, tail = slice_axis(x, axis, size - before, before), slice_axis(x, axis, 0, after)
    else:
        head, tail = (
            slice_axis(x, axis, before - 1 + edge_offset, before, -1),
            slice_axis(x, axis, size - 1 - edge_offset, after, -1),
        )
    return concat([head, x, tail], axis)
