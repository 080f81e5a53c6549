from nnrt.kernels.abi cimport Context, RangeTask, index_t


cdef void run_balanced_ranges(Context* context, RangeTask function, const void* arguments,
                              index_t item_count) noexcept nogil
