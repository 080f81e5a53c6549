"""Aligned allocation for arenas, and deduplicated storage for constants."""

import contextlib
import contextvars
import math
import mmap
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from nnrt.errors import ExecutionError
from nnrt.executor.plan_threads import get_plan_threads
from nnrt.io.memory_map import MappedFile

ALIGNMENT = 64
_HUGE_PAGE_BYTES = 2 << 20
# Scattered small pages collide in a physically indexed L2 cache well before it is full, and one huge page does not.
_MIN_HUGE_PAGE_BLOCK_BYTES = 384 << 10
MIN_LARGE_CONSTANT_BYTES = 32 << 10
"""A smaller constant is not worth storing early, nor its source worth releasing."""
MIN_ADOPTED_BYTES = 16 << 20
"""A constant of this size has its own mapping, of which at most 1/8 is small pages."""
_MIN_RELEASED_BYTES = 1 << 20
_MAX_DEFERRED_BYTES = 4 << 20
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 64 << 20, 256 << 20
_TEMPORARY_BLOCK_BYTES = 8 << 20  # A block stays resident until its last array has been packed.
_SAMPLE_BYTES = 509
_MAX_UNSAMPLED_BYTES = 16 << 10
_active_writer: contextvars.ContextVar[ConstantWriter | None] = contextvars.ContextVar("writer", default=None)


def allocate_aligned(byte_count: int) -> np.ndarray:
    """Return `byte_count` uninitialized bytes at a multiple of ALIGNMENT."""
    try:
        block = np.empty(byte_count + ALIGNMENT, np.uint8)
    except MemoryError:
        raise ExecutionError(f"cannot allocate {byte_count} bytes") from None
    return block[-_get_address(block) % ALIGNMENT :][:byte_count]


class _AnonymousMapping(mmap.mmap):
    """Private memory from `allocate_long_lived`, as opposed to a file or shared memory."""


def _map_anonymous(byte_count: int) -> mmap.mmap:
    try:
        return _AnonymousMapping(-1, byte_count, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise ExecutionError(f"cannot allocate {byte_count} bytes") from None


def allocate_long_lived(byte_count: int) -> np.ndarray:
    """Like `allocate_aligned`, but a large block uses transparent huge pages if the system has them."""
    if byte_count < _MIN_HUGE_PAGE_BLOCK_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return allocate_aligned(byte_count)
    # From two huge pages on, the remainder uses small pages instead of being rounded up.
    huge_bytes = (
        round_up(byte_count, _HUGE_PAGE_BYTES)
        if byte_count < 2 * _HUGE_PAGE_BYTES
        else byte_count - byte_count % _HUGE_PAGE_BYTES
    )
    mapping = _map_anonymous(max(huge_bytes, byte_count) + _HUGE_PAGE_BYTES)
    block = np.frombuffer(mapping, np.uint8)
    start = -_get_address(block) % _HUGE_PAGE_BYTES
    with contextlib.suppress(OSError):  # The kernel may be built without them.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, huge_bytes)
    return block[start : start + byte_count]


def _discard_huge_pages(array: np.ndarray) -> None:
    """Free the pages of `array`, a part of an `_AnonymousMapping`, from its first multiple of the huge page size."""
    mapping, skipped_bytes = get_memory_owner(array), -_get_address(array) % _HUGE_PAGE_BYTES
    if isinstance(mapping, _AnonymousMapping) and skipped_bytes < len(array):
        start = _get_address(array) - _get_address(np.frombuffer(mapping, np.uint8)) + skipped_bytes
        mapping.madvise(mmap.MADV_DONTNEED, start, len(array) - skipped_bytes)


def allocate_constant(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Return an uninitialized array for packed weights.

    A ConstantStore keeps it without a copy if it is very large, or was allocated in `ConstantWriter.activate`.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count >= MIN_ADOPTED_BYTES:
        return allocate_long_lived(byte_count).view(dtype).reshape(shape)
    if (writer := _active_writer.get()) and (reserved := writer.reserve_bytes(byte_count)) is not None:
        return reserved.view(dtype).reshape(shape)
    return np.empty(shape, dtype)


class _TemporaryPool(threading.local):
    """A bump allocator over blocks of huge pages. A block is freed with the last array in it."""

    def __init__(self) -> None:
        self._get_block: Callable[[], np.ndarray | None] = lambda: None
        self._offset = 0

    def allocate_bytes(self, byte_count: int) -> np.ndarray:
        block = self._get_block()
        if block is None or self._offset + byte_count > len(block):
            block, self._offset = _track_views(allocate_long_lived(_TEMPORARY_BLOCK_BYTES)), 0
            self._get_block = weakref.ref(block)
        start, self._offset = self._offset, self._offset + round_up(byte_count)
        return block[start : start + byte_count]


_temporary_pool = _TemporaryPool()


def get_memory_order(array: np.ndarray) -> list[int]:
    """Return the axes of `array` by decreasing magnitude of stride."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def allocate_temporary_like(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """Like `np.empty_like`, for weights that a pass computes. Small pages' faults would take longer than it does."""
    byte_count = array.size * dtype.itemsize
    if not _MIN_HUGE_PAGE_BLOCK_BYTES <= byte_count < 2 * _HUGE_PAGE_BYTES:  # NumPy uses huge pages from there on.
        return np.empty_like(array, dtype)
    axes = get_memory_order(array)
    ordered = _temporary_pool.allocate_bytes(byte_count).view(dtype).reshape([array.shape[axis] for axis in axes])
    return ordered.transpose(np.argsort(axes).tolist())


def _track_views(array: np.ndarray) -> np.ndarray:
    """Return the bytes `array` as an array that is the base of its views, and so stays alive while any of them does."""
    return np.frombuffer(memoryview(array), np.uint8)


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return -(-value // multiple) * multiple


def view_as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def get_memory_owner(array: np.ndarray) -> object:
    """Return the object that owns the memory of `array`, or None if NumPy allocated it."""
    base: object = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    return base


def is_mapped(array: np.ndarray) -> bool:
    """Whether `array` is a view of a file or of shared memory."""
    owner = get_memory_owner(array)
    return isinstance(owner, MappedFile | mmap.mmap) and not isinstance(owner, _AnonymousMapping)


def release_mapped_pages(array: np.ndarray) -> None:
    """If `array` is large and in a model file, drop that file's resident pages. A pass that reads it all calls this."""
    if array.nbytes >= _MIN_RELEASED_BYTES and isinstance(owner := get_memory_owner(array), MappedFile):
        owner.release_pages()


def _get_address(array: np.ndarray) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _is_adoptable(array: np.ndarray) -> bool:
    """Whether `array` is contiguous, aligned memory that `allocate_constant` mapped for it."""
    return (
        array.nbytes >= MIN_ADOPTED_BYTES
        and array.flags.c_contiguous
        and isinstance(get_memory_owner(array), _AnonymousMapping)
        and _get_address(array) % ALIGNMENT == 0
    )


def _compute_key(array: np.ndarray) -> tuple[int, int]:
    """Return the size, and a checksum of the bytes or of a sample of them that does not depend on the type."""
    if array.nbytes <= _MAX_UNSAMPLED_BYTES:
        return array.nbytes, zlib.crc32(array.tobytes())
    step = array.nbytes // _SAMPLE_BYTES | 1
    if array.flags.c_contiguous:
        return array.nbytes, zlib.crc32(view_as_bytes(array)[::step].tobytes())
    offsets = np.arange(0, array.nbytes, step)
    items = np.ascontiguousarray(array.flat[offsets // array.itemsize]).view(np.uint8).reshape(-1, array.itemsize)
    return array.nbytes, zlib.crc32(items[np.arange(len(offsets)), offsets % array.itemsize].tobytes())


def _has_equal_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    """Compare in chunks, because NumPy's comparison allocates a temporary as large as its operands."""
    if len(a) <= _MAX_UNSAMPLED_BYTES:
        return a.tobytes() == b.tobytes()
    chunks = (slice(start, start + _HUGE_PAGE_BYTES) for start in range(0, len(a), _HUGE_PAGE_BYTES))
    return all(np.array_equal(a[chunk], b[chunk]) for chunk in chunks)


class ConstantStore:
    """The constants of a runtime's plans. Equal bytes are stored once, for as long as a plan uses them."""

    def __init__(self) -> None:
        self._constants: weakref.WeakValueDictionary[tuple[int, int], np.ndarray] = weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._constants)

    def intern(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Return each array's bytes. New ones are copied into one aligned block, and `arrays` is emptied meanwhile."""
        return ConstantWriter(self).finish(arrays)

    def adopt(self, constants: Iterable[np.ndarray]) -> None:
        """Let later plans share `constants`, which came from the plan cache."""
        self._constants.update({_compute_key(constant): constant for constant in constants})

    def find_equal(self, key: tuple[int, int], array: np.ndarray) -> np.ndarray | None:
        stored = self._constants.get(key)
        return stored if stored is not None and _has_equal_bytes(stored, view_as_bytes(array)) else None

    def add(self, key: tuple[int, int], stored: np.ndarray) -> None:
        self._constants[key] = stored


class ConstantWriter:
    """Moves one plan's constants into a ConstantStore.

    A small model's constants are stored at the end, in one block of the exact size. A large model's are stored as
    they are produced, so that each temporary is freed before the next one is allocated.
    """

    def __init__(self, store: ConstantStore) -> None:
        self._store = store
        self.is_first_plan = not store
        """Later plans find most of their constants in the store, and may be made while calls are running."""
        self._unused = np.empty(0, np.uint8)
        self._reservation: tuple[weakref.ref[np.ndarray], np.ndarray] | None = None
        """The last result of `reserve_bytes` until it is added, and `_unused` from before it."""
        self._added_bytes = 0
        self._results: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """By `id`, each array that is in its final memory, and its bytes."""
        self._deferred_limit = _MAX_DEFERRED_BYTES
        self._prefaulted_block: np.ndarray | None = None
        self._prefault_bytes = 0

    @contextlib.contextmanager
    def enable_prefaulting(self, source_bytes: int) -> Iterator[None]:
        """Within the block, `prefault_bytes` may use the helper thread, for the packed form of `source_bytes`."""
        if self.is_first_plan and source_bytes > _MAX_DEFERRED_BYTES:
            # Widening float16 doubles the size. Pages that are never written take no memory.
            self._unused = self._prefaulted_block = allocate_long_lived(2 * source_bytes + _MIN_BLOCK_BYTES)
            self._deferred_limit = -1
        try:
            yield
        finally:
            self._stop_prefaulting()

    def prefault_bytes(self, byte_count: int) -> None:
        """Start to fault in the next `byte_count` bytes of final memory."""
        self._prefault_bytes = byte_count
        if (block := self._prefaulted_block) is not None:
            start = len(block) - len(self._unused)
            get_plan_threads().prefault_range(block, start, start + byte_count)

    def _stop_prefaulting(self) -> None:
        if self._prefaulted_block is not None:
            self.prefault_bytes(0)
            self._prefaulted_block = None
            _discard_huge_pages(self._unused)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Within the block, `allocate_constant` may return final memory, which saves a copy and its page faults."""
        token = _active_writer.set(self)
        try:
            yield
        finally:
            _active_writer.reset(token)

    def reserve_bytes(self, byte_count: int) -> np.ndarray | None:
        """Return final memory for an array that will probably be added next, or None. It is reused if it is freed."""
        if byte_count < MIN_LARGE_CONSTANT_BYTES or self._added_bytes <= self._deferred_limit:
            return None
        if self._reservation and self._reservation[0]() is not None:
            return None
        self._ensure_capacity(byte_count)
        reserved = _track_views(self._unused[:byte_count])
        self._reservation, self._unused = (weakref.ref(reserved), self._unused), self._unused[round_up(byte_count) :]
        self.prefault_bytes(max(self._prefault_bytes - byte_count, 0))
        return reserved

    def add(self, array: np.ndarray) -> np.ndarray:
        """Return an array that equals `array`. If it is worth storing early, the result is in its final memory."""
        if array.nbytes < MIN_LARGE_CONSTANT_BYTES or id(array) in self._results:
            return array
        self._added_bytes += array.nbytes
        if self._added_bytes <= self._deferred_limit:
            return array
        key, stored = self._find_stored(array)
        if stored is None:
            self._ensure_capacity(array.nbytes)
            stored = self._copy_to_block(key, array)
        result = stored.view(array.dtype).reshape(array.shape)
        self._results[id(result)] = result, stored
        return result

    def keep_mapped(self, array: np.ndarray) -> None:
        """Use the contiguous, mapped `array` in place, where only the pages that are read take memory."""
        self._results[id(array)] = array, view_as_bytes(array)

    def finish(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Store the plan's remaining constants, and return the bytes of each of `arrays`, which is emptied."""
        matches = list(map(self._find_stored, arrays))
        new_bytes = sum(round_up(key[0]) for key, stored in matches if stored is None)
        self._end_reservation()
        if new_bytes > len(self._unused) or not new_bytes:
            self._unused = allocate_long_lived(new_bytes)
        arrays.reverse()
        results = []
        for key, stored in matches:
            array = arrays.pop()
            if stored is None and (stored := self._store.find_equal(key, array)) is None:
                stored = self._copy_to_block(key, array)
            results.append(stored)
        return results

    def _ensure_capacity(self, byte_count: int) -> None:
        self._end_reservation()
        if byte_count > len(self._unused):
            self._stop_prefaulting()
            block_bytes = min(max(self._added_bytes, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
            self._unused = allocate_long_lived(max(block_bytes, round_up(byte_count)))

    def _end_reservation(self) -> None:
        """Reclaim the reserved memory, unless an array still uses it."""
        if self._reservation and self._reservation[0]() is None:
            self._unused = self._reservation[1]
        self._reservation = None

    def _is_reserved(self, array: np.ndarray) -> bool:
        reserved = self._reservation[0]() if self._reservation else None
        return reserved is not None and array.flags.c_contiguous and _get_address(array) == _get_address(reserved)

    def _find_stored(self, array: np.ndarray) -> tuple[tuple[int, int], np.ndarray | None]:
        """Return the key of `array` if it needs one, and its bytes in their final memory if no copy is needed."""
        if id(array) in self._results:
            return (array.nbytes, 0), self._results[id(array)][1]
        if array.nbytes >= _HUGE_PAGE_BYTES and array.flags.c_contiguous and is_mapped(array):
            # Such as an embedding table: only the pages that are read take memory.
            return (array.nbytes, 0), view_as_bytes(array)
        key = _compute_key(array)
        if (stored := self._store.find_equal(key, array)) is None:
            if is_reserved := self._is_reserved(array):
                self._reservation = None
            if is_reserved or _is_adoptable(array):
                self._store.add(key, stored := view_as_bytes(array))
        return key, stored

    def _copy_to_block(self, key: tuple[int, int], array: np.ndarray) -> np.ndarray:
        stored, self._unused = self._unused[: array.nbytes], self._unused[round_up(array.nbytes) :]
        stored.view(array.dtype).reshape(array.shape)[...] = array
        self._store.add(key, stored)
        return stored
