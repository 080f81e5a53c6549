"""StepRunner: runs one frame's step on another device without the GIL, in place of a Python callback."""

from nnrt.errors import ExecutionError

cimport numpy as cnp
from libc.string cimport memset

from nnrt.executor.interrupts cimport PYTHON_ERROR, must_stop, raise_stored_error
from nnrt.executor.thread_pool cimport run_tasks
from nnrt.kernels.abi cimport KERNEL_FAILED, MIN_PARALLEL_NANOSECONDS, OK
from nnrt.target.intrinsics cimport get_float_mode

cnp.import_array()


cdef class StepRunner:
    """A device overrides both native methods, which return a status. Its tensors' bindings index `registers`."""

    cdef int launch(self, index_t* registers, ExecutionContext* execution) noexcept nogil:
        """Run the step to its end, and write the sizes that it determines."""
        return KERNEL_FAILED

    cdef int copy_results(self, const index_t* registers, ExecutionContext* execution) noexcept nogil:
        """Copy the results to their tensors, which the program has allocated since `launch`."""
        return KERNEL_FAILED

    def run_phase(self, cnp.ndarray registers, bint is_launch):
        """Call `launch` or else `copy_results` on int64 `registers`, on one thread and with no deadline."""
        cdef ExecutionContext execution
        cdef index_t* data = <index_t*>cnp.PyArray_DATA(registers)
        cdef int status
        memset(&execution, 0, sizeof(execution))
        execution.loop_start, execution.caller_float_mode = -1, get_float_mode()
        execution.context.thread_count, execution.context.min_parallel_nanoseconds = 1, MIN_PARALLEL_NANOSECONDS
        execution.context.run_tasks, execution.context.must_stop = run_tasks, must_stop
        with nogil:
            status = self.launch(data, &execution) if is_launch else self.copy_results(data, &execution)
        if status == PYTHON_ERROR:
            raise_stored_error(&execution)
        if status != OK:
            raise ExecutionError(f"the step failed with status {status}")
