"""Buffers and strided views. A buffer has no address until memory planning assigns it an offset."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.graph import Dim, Shape, dims


class BufferKind(enum.Enum):
    TEMPORARY = enum.auto()
    CONSTANT = enum.auto()
    INPUT = enum.auto()
    OUTPUT = enum.auto()


# A plan has thousands of these three, and none is in a reference cycle, so the garbage collector need not track them.
class Buffer(Struct, eq=False, gc=False):
    size: Dim
    """In bytes."""
    name: str = ""
    kind: BufferKind = BufferKind.TEMPORARY
    data: np.ndarray | None = None
    """The value of a constant buffer."""
    is_variable: bool = False
    """Whether it holds a variable that grows in place. It is live throughout, and shares memory with nothing."""


class Address(Struct, frozen=True, gc=False):
    buffer: Buffer
    offset: Dim = 0
    """In bytes."""


class View(Struct, frozen=True, gc=False):
    """A strided tensor in a buffer. As a kernel argument it is the address of its first element."""

    buffer: Buffer
    offset: Dim
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    """In elements. They may be zero or negative."""

    @staticmethod
    def from_buffer(buffer: Buffer, dtype: np.dtype[Any], shape: Shape) -> View:
        return View(buffer, 0, dtype, shape, compute_dense_strides(shape))

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return dims.product((self.dtype.itemsize, *self.shape))

    @property
    def is_dense(self) -> bool:
        expected = compute_dense_strides(self.shape)
        return self.strides == expected or all(
            size == 1 or a == b for size, a, b in zip(self.shape, self.strides, expected, strict=True)
        )

    @property
    def is_whole(self) -> bool:
        """Whether the view is dense and covers its entire buffer."""
        return self.offset == 0 and self.nbytes == self.buffer.size and self.is_dense

    def slice_window(self, starts: Shape, sizes: Shape, steps: Shape | None = None) -> View:
        element_offset = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = self.strides if steps is None else tuple(a * b for a, b in zip(self.strides, steps, strict=True))
        return View(self.buffer, self.offset + element_offset * self.dtype.itemsize, self.dtype, sizes, strides)

    def _replace_layout(self, shape: Shape, strides: Shape) -> View:
        return View(self.buffer, self.offset, self.dtype, shape, strides)

    def transpose(self, axes: Sequence[int]) -> View:
        return self._replace_layout(tuple([self.shape[i] for i in axes]), tuple([self.strides[i] for i in axes]))

    def broadcast(self, shape: Shape) -> View:
        """Broadcast to `shape`. The operation's run-time checks guarantee that each size is the target size or 1."""
        if shape == self.shape:
            return self
        added_rank = len(shape) - len(self.shape)
        strides = (
            stride if size == target else dims.select(dims.equal(size, 1), 0, stride)
            for size, stride, target in zip(self.shape, self.strides, shape[added_rank:], strict=True)
        )
        return self._replace_layout(shape, (0,) * added_rank + tuple(strides))

    def try_reshape(self, shape: Shape) -> View | None:
        """Return a view of `shape` with the same element order, or None if the reshape needs a copy."""
        if self.strides == compute_dense_strides(self.shape):
            return self._replace_layout(shape, compute_dense_strides(shape))
        sizes, (strides,) = collapse_axes(self.shape, [self.strides])
        if len(sizes) <= 1:
            inner_stride = strides[0] if sizes else 1
            return self._replace_layout(shape, tuple(inner_stride * stride for stride in compute_dense_strides(shape)))
        segments, new_strides = list(zip(sizes, strides, strict=True)), []
        covered_size: Dim = 1
        for size in reversed(shape):
            if not segments and size != 1:
                return None
            new_strides.append(segments[-1][1] * covered_size if segments else 0)
            covered_size *= size
            if segments and covered_size == segments[-1][0]:
                segments.pop()
                covered_size = 1
        return None if segments else self._replace_layout(shape, tuple(new_strides[::-1]))


@dims.memoize_in_plan
def compute_dense_strides(shape: Shape) -> Shape:
    strides: list[Dim] = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1]) if shape else ()


def collapse_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[list[Dim], list[list[Dim]]]:
    """Merge the adjacent axes that are contiguous in every view. Return the sizes, and each view's strides."""
    sizes, merged = _collapse_axes(tuple(shape), *map(tuple, strides))
    return sizes.copy(), list(map(list.copy, merged))


@dims.memoize_in_plan
def _collapse_axes(shape: Shape, *strides: Shape) -> tuple[list[Dim], list[list[Dim]]]:
    sizes: list[Dim] = []
    merged: list[list[Dim]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        is_contiguous = bool(sizes) and all(
            merged_strides[-1] == view_strides[axis] * size
            for merged_strides, view_strides in zip(merged, strides, strict=True)
        )
        sizes.append(sizes.pop() * size if is_contiguous else size)
        for merged_strides, view_strides in zip(merged, strides, strict=True):
            merged_strides[len(sizes) - 1 :] = [view_strides[axis]]
    return sizes, merged
