"""Read-only file mappings and anonymous shared-memory files, without two limits of the standard library.

`mmap.mmap` keeps a descriptor open for each file, and a model may have a thousand. conda's Python lacks `memfd_create`.
"""

import os

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno
from posix.fcntl cimport fcntl
from posix.mman cimport MADV_DONTNEED, MAP_FAILED, MAP_SHARED, PROT_READ, madvise, mmap, munmap
from posix.types cimport off_t


cdef extern from "<sys/syscall.h>":
    long SYS_memfd_create
    long syscall(long number, ...)

cdef extern from "<fcntl.h>" nogil:
    int fallocate(int descriptor, int mode, off_t offset, off_t length)

# Linux's values. The headers that conda builds against lack their names too.
cdef enum:
    CLOSE_ON_EXEC = 1
    ALLOW_SEALING = 2
    ADD_SEALS = 1033
    SEAL_SHRINK = 2
    SEAL_GROW = 4


cdef _create_os_error():
    cdef int code = errno
    return OSError(code, os.strerror(code))


def create_memory_file(size):
    """Return an anonymous file sealed at `size` bytes, since shrinking it would raise SIGBUS in those who map it."""
    cdef int descriptor = syscall(SYS_memfd_create, <const char*>"nnrt-pool", CLOSE_ON_EXEC | ALLOW_SEALING)
    if descriptor < 0:
        raise _create_os_error()
    file = open(descriptor, "r+b", buffering=0)
    try:
        file.truncate(size)
        if fcntl(descriptor, ADD_SEALS, SEAL_SHRINK | SEAL_GROW) < 0:
            raise _create_os_error()
    except BaseException:
        file.close()
        raise
    return file


def allocate_blocks(int descriptor, off_t offset, off_t length):
    """Allocate a range of a file if its file system can, which makes writing it about a fifth faster.

    `os.posix_fallocate` would write to every block where the file system cannot.
    """
    with nogil:
        fallocate(descriptor, 0, offset, length)


@cython.final
cdef class MappedFile:
    """The read-only bytes of an open file. If the file is truncated, reading them raises SIGBUS."""

    cdef public object blob_path  # The file's path if it is a blob of a cache directory, else None.
    cdef void* _start
    cdef size_t _size

    def __cinit__(self, file):
        cdef size_t size = os.fstat(file.fileno()).st_size
        cdef void* start = mmap(NULL, size, PROT_READ, MAP_SHARED, file.fileno(), 0)
        if start == MAP_FAILED:
            raise _create_os_error()
        self._start, self._size = start, size

    def __dealloc__(self):
        if self._start != NULL:
            munmap(self._start, self._size)

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self._start, self._size, True, flags)

    def release_pages(self):
        """Drop the resident pages. They are read from the file again on the next access."""
        madvise(self._start, self._size, MADV_DONTNEED)
