cimport numpy as cnp

from nnrt.executor.dynamic_buffers cimport DynamicBuffer
from nnrt.kernels.abi cimport index_t


cdef int lend_variable(DynamicBuffer* buffer, cnp.ndarray value, index_t axis) except -1
cdef cnp.ndarray create_variable_view(const DynamicBuffer* buffer, char* data, cnp.dtype dtype, int rank,
                                      const index_t* shape, index_t axis)
cdef cnp.ndarray move_to_block_start(cnp.ndarray value)
