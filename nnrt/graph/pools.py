"""Shared memory for zero-copy exchange between models, calls and processes.

The mapping owns the file descriptor and every view references the mapping, so the memory is freed with its last
reference. An anonymous pool has no path in any file system, so it cannot leak.
"""

import contextlib
import math
import mmap
import operator
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnrt.errors import InputError
from nnrt.io.memory_map import create_memory_file


class MemoryPool:
    """`nbytes` of zero-initialized shared memory. It pickles as a handle to the same memory."""

    nbytes: int
    writable: bool
    path: str | None
    """The file that it maps, if any."""

    def __init__(self, nbytes: int) -> None:
        with (
            _convert_errors(f"cannot make a pool of {nbytes!r} bytes"),
            create_memory_file(operator.index(nbytes)) as file,
        ):
            self._map_descriptor(file.fileno(), writable=True, path=None)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, writable: bool | None = None) -> MemoryPool:
        """Map the whole file at `path`. Writes go to the file; `writable` defaults to the file's permission."""
        path = os.path.abspath(path)
        return _open_pool(path, os.access(path, os.W_OK) if writable is None else writable, path)

    def array(self, dtype: DTypeLike, shape: int | Sequence[int], offset: int = 0) -> np.ndarray:
        """Return a NumPy view of the pool from byte `offset`. The view keeps the memory alive."""
        with _convert_errors(f"cannot view a pool as {dtype} of shape {shape} at offset {offset}"):
            sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
            count = math.prod(sizes)
            end = operator.index(offset) + count * np.dtype(dtype).itemsize
            if min(offset, *sizes, 0) < 0:
                raise ValueError("sizes and offsets cannot be negative")
            if end > self.nbytes:
                raise ValueError(f"the view ends at byte {end}, but the pool has {self.nbytes} bytes")
            return np.frombuffer(self._mapping, dtype, count, offset).reshape(sizes)

    def _map_descriptor(self, descriptor: int, writable: bool, path: str | None) -> None:
        """Map the open file `descriptor`. The caller must still close it."""
        from multiprocessing.reduction import ForkingPickler

        self.nbytes, self.writable, self.path = os.fstat(descriptor).st_size, writable, path
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self._mapping = mmap.mmap(descriptor, self.nbytes, access=access) if self.nbytes else mmap.mmap(-1, 1)
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self._mapping, os.close, self._descriptor)
        ForkingPickler.register(MemoryPool, _reduce_for_multiprocessing)

    def __reduce__(self) -> tuple[Any, ...]:
        location = self.path or f"/proc/{os.getpid()}/fd/{self._descriptor}"
        return _open_pool, (location, self.writable, self.path, _get_file_identity(os.fstat(self._descriptor)))

    def __repr__(self) -> str:
        return f"<nnrt.MemoryPool of {self.nbytes} bytes{f' in {self.path!r}' if self.path else ''}>"


@contextlib.contextmanager
def _convert_errors(message_prefix: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{message_prefix}: {getattr(error, 'strerror', None) or error}") from error


def _get_file_identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _open_pool(location: str, writable: bool, path: str | None, identity: tuple[int, int] | None = None) -> MemoryPool:
    with _convert_errors(f"cannot map {path!r}" if path else "cannot open a pool that its sender no longer holds"):
        if not os.path.isfile(location):
            raise ValueError("there is no such regular file")
        descriptor = os.open(location, os.O_RDWR if writable else os.O_RDONLY)
        if identity not in (None, _get_file_identity(os.fstat(descriptor))):
            os.close(descriptor)
            raise ValueError("the path now refers to a different file")
        return _adopt_descriptor(descriptor, writable, path)


def _adopt_descriptor(descriptor: int, writable: bool, path: str | None) -> MemoryPool:
    pool = MemoryPool.__new__(MemoryPool)
    try:
        pool._map_descriptor(descriptor, writable, path)
    finally:
        os.close(descriptor)
    return pool


def _reduce_for_multiprocessing(pool: MemoryPool) -> tuple[Any, ...]:
    """Have `multiprocessing` transfer the descriptor itself, so that the sender may release a pool in transit."""
    from multiprocessing.reduction import DupFd

    return _receive_pool, (DupFd(pool._descriptor), pool.writable, pool.path)


def _receive_pool(duplicate: Any, writable: bool, path: str | None) -> MemoryPool:
    with _convert_errors("cannot receive a pool whose sending process has exited"):
        return _adopt_descriptor(duplicate.detach(), writable, path)
