from nnrt.kernels.abi cimport index_t


cpdef enum Combination:
    SUM, PROD, MIN, MAX
    DOT      # Adds the product of two sources.
    RUNNING  # Added to the first four: the target is the result of combining the two sources.


# Combines `count` adjacent elements of `source` into those of `target`.
cdef void combine_row(index_t function, index_t type, void* target, const void* source, index_t count) noexcept nogil
