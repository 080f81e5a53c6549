from nnrt.kernels.abi cimport index_t


# The float64 counterpart of `apply_float32`, with the same contract.
cdef void apply_float64(index_t function, index_t vector_count, index_t lane_count, void* out, const void* a,
                        const void* b) noexcept nogil
