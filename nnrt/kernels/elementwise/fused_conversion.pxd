# The storage types of an expression's memory operands, and their conversion to float32 vectors.

from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t, uint16_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.elementwise.fused cimport Instruction
from nnrt.kernels.simd.vector cimport (
    vfloat, vload, vload_half, vload_int, vload_int8, vload_int16, vload_uint8, vload_uint16, vto_float,
)


cpdef enum StorageType:
    FLOAT32, FLOAT16, INT8, UINT8, INT16, UINT16, INT32


cdef inline vfloat _load_as_float(const void* data, int storage_type) noexcept nogil:
    if storage_type == FLOAT32:
        return vload(<const float*>data)
    if storage_type == FLOAT16:
        return vload_half(<const uint16_t*>data)
    if storage_type == INT8:
        return vto_float(vload_int8(<const int8_t*>data))
    if storage_type == UINT8:
        return vto_float(vload_uint8(<const uint8_t*>data))
    if storage_type == INT16:
        return vto_float(vload_int16(<const int16_t*>data))
    if storage_type == UINT16:
        return vto_float(vload_uint16(<const uint16_t*>data))
    return vto_float(vload_int(<const int32_t*>data))


cdef inline void _load_full_vectors(vfloat* tile, index_t vector_count, const char* data, index_t vector_stride,
                                    int storage_type) noexcept nogil:
    cdef index_t j
    for j in range(vector_count):
        tile[j] = _load_as_float(data + j * vector_stride, storage_type)


cdef inline void load_integers(vfloat* tile, index_t vector_count, int storage_type, const char* data,
                               index_t vector_stride) noexcept nogil:
    """Convert the common integer types inline, because a function call would spill the accumulator."""
    if storage_type == UINT8:
        _load_full_vectors(tile, vector_count, data, vector_stride, UINT8)
    elif storage_type == INT8:
        _load_full_vectors(tile, vector_count, data, vector_stride, INT8)
    elif storage_type == INT16:
        _load_full_vectors(tile, vector_count, data, vector_stride, INT16)
    else:
        _load_full_vectors(tile, vector_count, data, vector_stride, INT32)


# Each transfers `vector_count` vectors of `lane_count` values. Consecutive vectors are `vector_stride` bytes apart.
cdef void load_converted(vfloat* tile, index_t vector_count, const Instruction* instruction, const char* data,
                         index_t vector_stride, index_t lane_count) noexcept nogil
cdef void store_converted(const vfloat* tile, index_t vector_count, const Instruction* instruction, char* data,
                          index_t vector_stride, index_t lane_count) noexcept nogil
