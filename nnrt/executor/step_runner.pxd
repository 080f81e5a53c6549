from nnrt.executor.interrupts cimport ExecutionContext
from nnrt.kernels.abi cimport index_t


cdef class StepRunner:
    cdef int launch(self, index_t* registers, ExecutionContext* execution) noexcept nogil
    cdef int copy_results(self, const index_t* registers, ExecutionContext* execution) noexcept nogil
