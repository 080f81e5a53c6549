"""Functions of the C library and of CPython's C API that the standard library does not expose."""

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer


cdef extern from *:
    """
    #ifdef __GLIBC__
    #include <malloc.h>
    #else
    #define malloc_trim(pad) 0
    #endif
    """
    int malloc_trim(size_t pad)


def release_free_memory():
    """Return free heap pages to the system. glibc retains those between live blocks: half the heap after planning."""
    malloc_trim(0)


def get_capsule_address(capsule):
    return <size_t>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))
