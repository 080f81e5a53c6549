from nnrt.kernels.abi cimport Context, Task, index_t


cdef void run_tasks(Context* context, Task task, const void* arguments, index_t task_count) noexcept nogil
cdef bint leave_core(index_t caller_core) noexcept nogil
