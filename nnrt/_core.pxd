cimport numpy as cnp

from nnrt.executor.dynamic_buffers cimport DynamicBuffer
from nnrt.executor.interrupts cimport ExecutionContext
from nnrt.executor.parallel_threshold cimport ThresholdTuner
from nnrt.kernels.abi cimport index_t


cdef class Frame:
    cdef readonly object program
    cdef index_t* registers
    cdef index_t entry
    cdef index_t dynamic_buffer_count
    cdef bint calls_python
    cdef object operands  # The input and output arrays, which a callback's views must keep alive.
    cdef ThresholdTuner _tuner
    cdef index_t _parallel_override  # From `executor_overrides`, or 0.
    cdef index_t _max_work
    cdef index_t _max_bytes
    cdef index_t _remaining_bytes  # `_max_bytes` minus the arena and the dynamic buffers.
    cdef cnp.ndarray _bytecode
    cdef cnp.ndarray _detached_capacities  # For each dynamic buffer, the capacity of its last detached block.
    cdef object _arena
    cdef list _callback_results  # Set by CALLBACK, and consumed by COPY_RESULTS.
    cdef bint has_resident_tensors  # Whether a call has told `step_runners` which tensors are on their device.
    cdef tuple step_runners  # For each callback, a StepRunner or None.
    cdef cnp.ndarray _totals
    cdef cnp.ndarray _events
    cdef index_t _event_count
    cdef bint _is_timed

    cdef int execute(self, ExecutionContext* execution) except -1
    cdef object detach_block(self, DynamicBuffer* buffer)
    cdef int _interpret(self, ExecutionContext* execution) noexcept nogil
    cdef int _run_timed_call(self, index_t* instruction, ExecutionContext* execution) noexcept nogil
    cdef int _reserve_buffer(self, const index_t* instruction) noexcept nogil
    cdef int _run_step(self, const index_t* instruction, ExecutionContext* execution) noexcept nogil
    cdef int _run_callback(self, const index_t* instruction, ExecutionContext* execution) noexcept with gil
    cdef int _raise_error(self, int status, ExecutionContext* execution) except -1
