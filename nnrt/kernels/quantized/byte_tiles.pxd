# Transposes tiles of 16 by 16 bytes in registers.

from nnrt.kernels.simd.integer cimport vzip_high_bytes, vzip_low_bytes
from nnrt.kernels.simd.vector cimport vint


cdef inline void _interleave_vectors(vint* vectors) noexcept nogil:
    cdef vint[16] zipped
    cdef int i
    for i in range(8):
        zipped[2 * i] = vzip_low_bytes(vectors[i], vectors[i + 8])
        zipped[2 * i + 1] = vzip_high_bytes(vectors[i], vectors[i + 8])
    for i in range(16):
        vectors[i] = zipped[i]


cdef inline void transpose_byte_tiles(vint* vectors) noexcept nogil:
    """Transpose the tile in each 128 bits of 16 vectors."""
    _interleave_vectors(vectors)
    _interleave_vectors(vectors)
    _interleave_vectors(vectors)
    _interleave_vectors(vectors)
