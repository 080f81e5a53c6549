from cpython.object cimport PyObject

from nnrt.kernels.abi cimport index_t


# Stored at the start of each allocation.
cdef struct BlockHeader:
    index_t reference_count  # One for the dynamic buffer, and one for each BlockReference.
    index_t max_capacity  # The capacity that the buffer can reach without moving.
    index_t mapped_bytes  # 0 if it is on the heap.
    PyObject* external_array  # The array that owns the data, if it came from `set_allocator`.

# Stored in three registers of a frame, which are zero while it is empty.
cdef struct DynamicBuffer:
    char* data
    index_t capacity
    BlockHeader* block


cdef bint grow_buffer(DynamicBuffer* buffer, index_t min_bytes, index_t preferred_bytes, index_t max_bytes,
                      bint preserves_contents) noexcept nogil
cdef void release_buffer(DynamicBuffer* buffer) noexcept nogil
cdef object retain_block(const DynamicBuffer* buffer)
cdef const DynamicBuffer* get_retained_buffer(object base) noexcept
