from nnrt.kernels.abi cimport Context, index_t


cdef struct Worker:
    Context* context
    index_t thread


cdef inline bint must_stop(Worker worker) noexcept nogil:
    return worker.context.must_stop(worker.context, worker.thread)


# Sorts signed keys of 4 or 8 bytes, in a buffer that is padded to a multiple of TILE_BYTES. Returns False if the
# execution was stopped first.
cdef bint sort_keys(void* keys, index_t count, index_t key_bytes, Worker worker) noexcept nogil
