"""Loads and stores that convert between a float32 tile and a memory operand of another type or stride."""

from libc.stdint cimport int8_t, int16_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

from nnrt.kernels.simd.vector cimport LANES, vsplat, vstore, vstore_half, vstore_int8, vstore_int16, vtruncate_to_int


cdef int[7] ITEM_SIZES = [4, 2, 1, 1, 2, 2, 4]


cdef inline void _store_from_float(void* data, vfloat x, int storage_type) noexcept nogil:
    if storage_type == FLOAT16:
        vstore_half(<uint16_t*>data, x)
    elif storage_type == INT8 or storage_type == UINT8:
        vstore_int8(<int8_t*>data, vtruncate_to_int(x))
    else:
        vstore_int16(<int16_t*>data, vtruncate_to_int(x))


cdef void load_converted(vfloat* tile, index_t vector_count, const Instruction* instruction, const char* data,
                         index_t vector_stride, index_t lane_count) noexcept nogil:
    cdef index_t item_size = ITEM_SIZES[instruction.storage_type], stride = instruction.column_stride, j, lane
    cdef uint32_t[LANES] items
    cdef int storage_type = instruction.storage_type
    if stride == item_size and lane_count == LANES:
        if storage_type == FLOAT16:
            _load_full_vectors(tile, vector_count, data, vector_stride, FLOAT16)
        else:
            _load_full_vectors(tile, vector_count, data, vector_stride, storage_type)
        return
    for j in range(vector_count):
        if stride == 0 and item_size == 1:  # For example, a mask with one value per row.
            tile[j] = vsplat(
                <float>(<int8_t>data[j * vector_stride]) if storage_type == INT8
                else <float>(<uint8_t>data[j * vector_stride])
            )
            continue
        vstore(<float*>items, vsplat(0))
        if item_size == 4:
            for lane in range(lane_count):
                items[lane] = (<const uint32_t*>(data + j * vector_stride + lane * stride))[0]
        elif item_size == 2:
            for lane in range(lane_count):
                (<uint16_t*>items)[lane] = (<const uint16_t*>(data + j * vector_stride + lane * stride))[0]
        else:
            for lane in range(lane_count):
                (<char*>items)[lane] = data[j * vector_stride + lane * stride]
        tile[j] = _load_as_float(items, storage_type)


cdef void store_converted(const vfloat* tile, index_t vector_count, const Instruction* instruction, char* data,
                          index_t vector_stride, index_t lane_count) noexcept nogil:
    cdef uint32_t[LANES] items
    cdef index_t j
    cdef int storage_type = instruction.storage_type
    for j in range(vector_count):
        if lane_count == LANES:
            _store_from_float(data + j * vector_stride, tile[j], storage_type)
        else:
            _store_from_float(items, tile[j], storage_type)
            memcpy(data + j * vector_stride, items, lane_count * ITEM_SIZES[storage_type])
