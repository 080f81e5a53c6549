from nnrt.kernels.abi cimport index_t


cdef index_t get_fork_generation() noexcept nogil


cdef class State:
    cdef readonly list values
    cdef list back_buffers
    cdef public bint serializes_calls  # Whether a call waits for the running one instead of failing.
    cdef index_t _busy_generation  # The process in which a call is using it: after `fork`, that call is not running.
    cdef unsigned long _owner_thread
    cdef object _idle_event  # It exists while some thread waits.

    cdef int acquire(self, index_t deadline, const char* cancel_flag) except -1
    cdef int release(self) except -1
    cdef int commit(self, tuple variable_indices, list new_values) except -1
    cdef int _require_idle(self, index_t deadline=*, const char* cancel_flag=*) except -1
