"""Immutable snapshots of files: later changes to a file do not affect its snapshot.

A user's file is never mapped, since writing over it would change a running model's weights or kill the process. Nor is
a large one kept in memory beside its packed weights. It is copied to a file that only nnrt writes, and that is mapped.
"""

import contextlib
import errno
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from nnrt.io import cache_directory
from nnrt.io.atomic_write import create_temporary_file
from nnrt.io.memory_map import MappedFile, allocate_blocks
from nnrt.io.permissions import get_cache_mode

MIN_COPY_BYTES = 1 << 20
MIN_SHARED_COPY_BYTES = 16 << 20
# /tmp is often held in memory, and /var/tmp seldom.
TEMPORARY_DIRECTORIES = ("/var/tmp", "/tmp")


def take_snapshot(
    file: BinaryIO,
    cache_dir: Path | None,
    *,
    is_public: bool = False,
    while_copying: Callable[[], object] | None = None,
) -> memoryview:
    """With `cache_dir`, processes share one copy there. If no directory has space, the bytes are read into memory.

    `while_copying` is optional work to overlap with the writing of a private copy.
    """
    size = os.fstat(file.fileno()).st_size
    if cache_dir and MIN_SHARED_COPY_BYTES <= size <= cache_directory.get_max_bytes():
        with contextlib.suppress(OSError):
            return _map_shared_copy(file, size, cache_dir, get_cache_mode(is_public))
    if size >= MIN_COPY_BYTES:
        for directory in filter(None, (os.environ.get("TMPDIR"), *TEMPORARY_DIRECTORIES)):
            with contextlib.suppress(OSError), create_temporary_file(Path(directory), 0o400) as copy:
                os.unlink(copy.name)
                _run_concurrently(functools.partial(_copy_extents, file, size, copy), while_copying)
                return memoryview(MappedFile(copy))
        os.lseek(file.fileno(), 0, os.SEEK_SET)
    return memoryview(file.read())


def _run_concurrently(write_copy: Callable[[], None], other_work: Callable[[], object] | None) -> None:
    """Run `write_copy` on another thread, since it spends its time in system calls that release the GIL."""
    errors: list[Exception] = []

    def write_and_record() -> None:
        try:
            write_copy()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=write_and_record, name="nnrt_snapshot")
    if other_work:
        with contextlib.suppress(RuntimeError):  # The process is at its thread limit, or is exiting.
            thread.start()
    if not other_work or thread.ident is None:
        write_copy()
        return
    try:
        other_work()
    finally:
        thread.join()
    if errors:
        raise errors.pop()


def _map_shared_copy(file: BinaryIO, size: int, cache_dir: Path, mode: int) -> memoryview:
    cache_dir.mkdir(parents=True, exist_ok=True)
    digest = cache_directory.get_file_digest(cache_dir, file)

    def write_copy(copy: BinaryIO) -> None:
        _copy_extents(file, size, copy)
        if cache_directory.hash_file(copy) != digest:
            raise OSError(errno.EIO, "the file changed while it was copied")
        cache_directory.evict_files(cache_dir, reserved_bytes=size)

    return memoryview(cache_directory.store_blob(cache_dir, digest, mode, write_copy))


def _copy_extents(file: BinaryIO, size: int, copy: BinaryIO) -> None:
    extents, space = list(_list_extents(file.fileno(), size)), os.fstatvfs(copy.fileno())
    if 2 * sum(end - start for start, end in extents) > space.f_bavail * space.f_frsize:
        raise OSError(errno.ENOSPC, "the copy would take over half of the free space")
    for start, end in extents:
        allocate_blocks(copy.fileno(), start, end - start)
        os.lseek(copy.fileno(), start, os.SEEK_SET)
        while start < end:
            copied_bytes = os.sendfile(copy.fileno(), file.fileno(), start, end - start)
            if not copied_bytes:
                raise OSError(errno.EIO, "the file was truncated while it was copied")
            start += copied_bytes
    os.ftruncate(copy.fileno(), size)


def _list_extents(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each data extent, skipping holes. A sparse file may claim any size."""
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO and os.fstat(descriptor).st_size == size:  # It ends in a hole.
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end
