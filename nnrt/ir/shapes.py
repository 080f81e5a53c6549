"""Helpers for shape rules: axis normalization, unification of sizes and dtypes, and broadcasting."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, Shape, dims
from nnrt.ir.builder import require

_MAX_BROADCAST_HISTORY = 8  # An unbounded search would make planning quadratic.


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a nonnegative index, or raise ModelError if it is out of range for `rank`."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Return the distinct normalized `axes` in ascending order. None selects all axes."""
    if axes is None:
        return tuple(range(rank))
    return tuple(sorted({normalize_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])}))


def replace_axis(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """Return `shape` with entry `axis` replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def unify_sizes(a: Dim, b: Dim, description: str) -> Dim:
    """Require two sizes to be equal, and return the static one if there is one. `description` is for the error."""
    if a != b:
        require(dims.equal(a, b), f"{description} differ: {{}} and {{}}", a, b)
    return b if isinstance(b, int) else a


def unify_dtypes(*inputs: Operand, kinds: str = "biuf") -> np.dtype[Any]:
    """Return the dtype that all `inputs` must share, which must be of one of NumPy's dtype `kinds`."""
    dtype = inputs[0].dtype
    if any(x.dtype != dtype for x in inputs):
        raise ModelError(f"expected operands of one dtype, got {' and '.join(str(x.dtype) for x in inputs)}")
    if dtype.kind not in kinds:
        raise ModelError(f"the operation is not defined for {dtype}")
    return dtype


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape to which `shapes` broadcast, by NumPy's rules."""
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(_broadcast_size, column) for column in columns)[::-1]


def _broadcast_size(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for size, clamped in ((a, b), (b, a)):
        if dims.maximum(size, 0) == clamped:  # Every size is nonnegative, but only a slice's is clamped explicitly.
            return size
    a_is_one, b_is_one = dims.equal(a, 1), dims.equal(b, 1)
    require(dims.any_of(dims.equal(a, b), a_is_one, b_is_one), "sizes {} and {} do not broadcast", a, b)
    if b_is_one == 0 or _is_broadcast_of(b, a):
        return b
    if _is_broadcast_of(a, b) or _is_one_if_symbol_is_one(b, a):
        return a
    return b if _is_one_if_symbol_is_one(a, b) else dims.select(a_is_one, b, a)


def _is_one_if_symbol_is_one(size: Dim, other: Dim) -> bool:
    """Whether `other` is a symbol that is never broadcast to `size`, as a length is not to `minimum(length, 512)`."""
    symbol = dims.as_symbol(other)
    return symbol is not None and dims.get_depth(size) <= 2 and dims.substitute(size, {symbol: 1}) == 1


def _is_broadcast_of(result: Dim, size: Dim) -> bool:
    """Whether `result` is already a broadcast of `size`, as at the addition of a residual connection."""
    for _ in range(_MAX_BROADCAST_HISTORY):
        atom = dims.as_atom(result)
        if not isinstance(atom, dims.Application) or atom.function != "select":
            return False
        condition, second, result = atom.arguments
        if condition != dims.equal(result, 1):
            return False
        if size in (result, second):
            return True
    return False
