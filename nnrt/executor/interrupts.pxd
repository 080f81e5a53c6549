from cpython.object cimport PyObject

from nnrt.kernels.abi cimport Context, index_t

# Why an execution ends early. These follow the statuses of abi.pxd.
cdef enum:
    PYTHON_ERROR = 16
    TIMED_OUT, LOOP_TIMED_OUT, CANCELLED, CHECK_FAILED, TOO_LARGE
    WORK_LIMIT_EXCEEDED, MEMORY_LIMIT_EXCEEDED, OUT_OF_MEMORY

# The settings and results of one execution.
cdef struct ExecutionContext:
    Context context  # First, so that a kernel's Context* can be cast to ExecutionContext*.
    index_t timeout  # In nanoseconds, for the error message.
    index_t deadline  # In nanoseconds on the monotonic clock, or 0.
    index_t loop_timeout  # In nanoseconds, or 0.
    const char* cancel_flag  # A flag that another thread may set, or NULL.
    bint release_gil
    index_t loop_start  # The time of the outermost running loop's first poll; 0 until then, and -1 outside loops.
    index_t loop_debug_index
    index_t last_signal_check
    index_t caller_float_mode
    index_t work  # The total, set when the execution ends.
    const index_t* last_instruction
    PyObject* error  # An owned reference, after PYTHON_ERROR.


cdef int poll_interrupts(ExecutionContext* execution) noexcept nogil
cdef bint must_stop(Context* context, index_t thread_index) noexcept nogil
cdef int store_error(ExecutionContext* execution, error) noexcept
cdef int raise_stored_error(ExecutionContext* execution) except -1
