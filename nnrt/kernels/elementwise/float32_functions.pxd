from nnrt.kernels.abi cimport index_t


# Applies a Function to `vector_count` full vectors. Only the first `lane_count` lanes of each result are defined.
# `out` may alias `a` or `b`.
cdef void apply_float32(index_t function, index_t vector_count, index_t lane_count, void* out, const void* a,
                        const void* b) noexcept nogil
