"""The variables of a runtime or a stream, double-buffered so that a failed call leaves them unchanged."""

import os
import threading

from nnrt.errors import DeadlineError, ExecutionError, UnsupportedError

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident

from nnrt.executor.growing_variables cimport move_to_block_start
from nnrt.target.intrinsics cimport read_clock

cnp.import_array()


cdef index_t _fork_generation = 1
cdef double _POLL_SECONDS = 0.01  # How often a waiting call checks its deadline and its cancel flag.


def _count_fork():
    global _fork_generation
    _fork_generation += 1


os.register_at_fork(after_in_child=_count_fork)


cdef index_t get_fork_generation() noexcept nogil:
    """Return a positive number that is greater in a forked child than in its parent."""
    return _fork_generation


cdef list _freeze_values(list values):
    frozen = [value.copy() if value.flags.writeable else value for value in values]
    for value in frozen:
        value.flags.writeable = False
    return frozen


@cython.final
cdef class State:
    """The values of variables. A call writes new values to back buffers, and swaps them in only if it succeeds.

    An array that is read-only may be shared with other states, and is never written as a back buffer. One that a
    program appends to in place is strided: see growing_variables.pyx.
    """

    def __cinit__(self, values):
        self.values = list(values)
        self.back_buffers = [None] * len(self.values)

    @cython.critical_section
    def snapshot(self):
        """Return read-only values that no later call changes."""
        self._require_idle()
        return _freeze_values(self.values)

    @cython.critical_section
    def assign(self, values):
        self._require_idle()
        # In place, since a call reads these attributes before it acquires the state.
        self.values[:], self.back_buffers[:] = list(values), [None] * len(self.values)

    def check_dtypes(self, list expected):
        """Raise UnsupportedError unless the values, which may come from a pickle, have the `expected` dtypes."""
        dtypes = [value.dtype for value in self.values]
        if dtypes != expected:
            raise UnsupportedError(f"the stored variables have dtypes {dtypes}, but the model's have {expected}")

    @cython.critical_section
    cdef int acquire(self, index_t deadline, const char* cancel_flag) except -1:
        self._require_idle(deadline, cancel_flag)
        self._busy_generation, self._owner_thread = _fork_generation, PyThread_get_thread_ident()
        return 0

    cdef int release(self) except -1:
        with cython.critical_section(self):
            self._busy_generation = 0
            event, self._idle_event = self._idle_event, None
        if event is not None:
            event.set()
        return 0

    cdef int commit(self, tuple variable_indices, list new_values) except -1:
        cdef index_t index, variable_index
        for index in range(len(variable_indices)):
            variable_index = variable_indices[index]
            previous, value = self.values[variable_index], new_values[index]
            if value is self.back_buffers[variable_index]:  # The usual case, in which the two have one size.
                self.values[variable_index], self.back_buffers[variable_index] = value, previous
                continue
            value = move_to_block_start(value)
            # A variable whose size changes, or that was updated in place, cannot reuse its previous array.
            is_reusable = (
                cnp.PyArray_NBYTES(previous) == cnp.PyArray_NBYTES(value)
                and cnp.PyArray_DATA(previous) != cnp.PyArray_DATA(value)
            )
            self.values[variable_index], self.back_buffers[variable_index] = value, previous if is_reusable else None
        return 0

    cdef int _require_idle(self, index_t deadline=0, const char* cancel_flag=NULL) except -1:
        """The last test of `_busy_generation` is inside the critical section of `acquire`, which is thus atomic."""
        while self._busy_generation == _fork_generation:
            if not self.serializes_calls or self._owner_thread == <unsigned long>PyThread_get_thread_ident():
                raise ExecutionError(
                    "another call is using this state: calls that overlap need one stream each, from Runtime.stream"
                )
            if cancel_flag != NULL and cancel_flag[0]:
                raise ExecutionError("the execution was cancelled")
            if deadline and read_clock() >= deadline:
                raise DeadlineError("execution exceeded its timeout while waiting for another call")
            if self._idle_event is None:
                self._idle_event = threading.Event()
            else:
                self._idle_event.wait(_POLL_SECONDS)
        if self._busy_generation:  # Inherited through `fork`, when a waiting thread may have held the event's lock.
            self._idle_event = None
        return 0
