from nnrt.kernels.abi cimport index_t


cdef list invoke_callback(callback, index_t* registers, owners)
cdef int collect_results(callback, const index_t* registers, list results) except -1
