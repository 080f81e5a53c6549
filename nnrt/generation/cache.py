"""The key-value cache of a request or a session: buffers that the loop appends to in place."""

import math
import mmap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nnrt.backend.device_arrays import ResidentArray
from nnrt.errors import ExecutionError
from nnrt.generation.decoder_interface import UNPADDED_CAPACITY, get_length_axis
from nnrt.graph import TensorSpec
from nnrt.limits import limits

_MIN_GROWTH = 1024
"""Buffers have room for at least this many new tokens, if the request may need them, and then double."""


class Cache:
    """Rows from `length` on are unused, so a failed or rejected step needs no rollback."""

    def __init__(self, specs: Sequence[TensorSpec], row_count: int = 1) -> None:
        self.specs, self.row_count = specs, row_count
        self.buffers: dict[str, np.ndarray] = {}
        self.length = self.capacity = 0

    def reserve(self, length: int, max_length: int) -> None:
        """Make room for more than `length` tokens, of a request that has at most `max_length`."""
        if length >= self.capacity:
            capacity = max(min(max_length, length + max(length, _MIN_GROWTH)), 2 * self.length)
            self.buffers, self.capacity = self._copy_buffers(range(self.row_count), capacity), capacity

    def move_to_host(self) -> None:
        """Make `buffers` plain arrays, if they are on a device."""
        self.buffers = {name: x.release() if isinstance(x, ResidentArray) else x for name, x in self.buffers.items()}

    def write_rows(self, rows: Sequence[int], values: Iterable[np.ndarray], length: int, padding: int) -> None:
        """Set `rows` of each buffer to the first `length` tokens of its value, after `padding` unused ones."""
        self.move_to_host()
        for spec, value in zip(self.specs, values, strict=True):
            start = 0 if UNPADDED_CAPACITY in (spec.shape or ()) else padding
            target = _index_tokens(spec, rows, start, length)
            self.buffers[spec.name][target] = value[_index_tokens(spec, slice(None), 0, length)]

    def truncate(self, length: int) -> None:
        """Keep at most the first `length` tokens. A recurrent state cannot drop any, so it is cleared instead."""
        if length < self.length:
            self.length = length
            self.invalidate_recurrent_state()

    def invalidate_recurrent_state(self) -> None:
        """Clear the cache if it has a state that every step overwrites."""
        if not all(map(get_length_axis, self.specs)):
            self.buffers, self.length, self.capacity = {}, 0, 0

    def copy_rows(self, rows: Sequence[int]) -> Cache:
        """Return an independent cache with a copy of each of `rows`."""
        other = Cache(self.specs, len(rows))
        if self.length:
            other.buffers = self._copy_buffers(rows, self.capacity)
            other.length, other.capacity = self.length, self.capacity
        return other

    def _copy_buffers(self, rows: Sequence[int], capacity: int) -> dict[str, np.ndarray]:
        if self.length:
            self.move_to_host()
        buffers = {}
        for spec in self.specs:
            layer_count, _, *sizes = (size if isinstance(size, int) else capacity for size in spec.shape or ())
            buffer = buffers[spec.name] = _allocate_pages((layer_count, len(rows), *sizes), spec.dtype)
            for index, row in enumerate(rows if self.length else ()):
                source = self.buffers[spec.name][_index_tokens(spec, row, 0, self.length)]
                buffer[_index_tokens(spec, index, 0, self.length)] = source
        return buffers


def _index_tokens(spec: TensorSpec, rows: int | slice | Sequence[int], start: int, count: int) -> Any:
    """Return the index of a range of tokens in `rows`, for all layers."""
    axis = get_length_axis(spec)
    tokens = () if axis is None else (*[slice(None)] * (axis - 2), slice(start, start + count))
    return slice(None), rows, *tokens


def _allocate_pages(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Return zeros whose pages use memory only once they are written. NumPy would ask for huge pages."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count > limits.memory_bytes:
        raise ExecutionError(
            f"a cache of {byte_count} bytes would exceed nnrt.limits.memory_bytes={limits.memory_bytes}"
        )
    try:
        pages = mmap.mmap(-1, max(byte_count, 1), mmap.MAP_PRIVATE)
    except OSError as error:
        raise ExecutionError(f"cannot allocate {byte_count} bytes for a cache: {error}") from None
    return np.ndarray(shape, dtype, pages)
