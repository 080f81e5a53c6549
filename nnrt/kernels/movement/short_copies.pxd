# An inline memcpy for short lengths, at which the call overhead of libc exceeds the cost of the copy.

from libc.string cimport memcpy

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.vector cimport LANES


cdef inline void _copy_ends(char* target, const char* source, index_t byte_count,
                            const index_t chunk_bytes) noexcept nogil:
    """Copy the first and last `chunk_bytes`, which may overlap. Requires chunk_bytes <= byte_count <= 2 * chunk_bytes.
    """
    memcpy(target, source, chunk_bytes)
    memcpy(target + byte_count - chunk_bytes, source + byte_count - chunk_bytes, chunk_bytes)


cdef inline void copy_bytes(char* target, const char* source, index_t byte_count) noexcept nogil:
    """Copy in full vectors where possible, so that the next kernel's loads benefit from store forwarding."""
    cdef index_t offset = 0, vector_bytes = 4 * LANES
    if byte_count >= vector_bytes:
        if byte_count > 2048:
            memcpy(target, source, byte_count)
            return
        while offset + vector_bytes <= byte_count:
            memcpy(target + offset, source + offset, vector_bytes)
            offset += vector_bytes
        if offset < byte_count:
            memcpy(target + byte_count - vector_bytes, source + byte_count - vector_bytes, vector_bytes)
    elif byte_count >= 32:
        _copy_ends(target, source, byte_count, 32)
    elif byte_count >= 16:
        _copy_ends(target, source, byte_count, 16)
    elif byte_count >= 8:
        _copy_ends(target, source, byte_count, 8)
    elif byte_count >= 4:
        _copy_ends(target, source, byte_count, 4)
    elif byte_count >= 2:
        _copy_ends(target, source, byte_count, 2)
    elif byte_count:
        target[0] = source[0]
