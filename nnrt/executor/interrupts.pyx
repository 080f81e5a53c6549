"""Polling for the events that interrupt an execution: its deadlines, its cancel flag and Python's signal handlers."""

import os
import threading

from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_CLEAR, Py_INCREF
from posix.unistd cimport getpid

from nnrt.kernels.abi cimport OK
from nnrt.target.intrinsics cimport atomic_read, atomic_write, get_float_mode, read_clock, set_float_mode


cdef extern from "pythread.h":
    unsigned long PyThread_get_thread_ident() nogil

cdef enum:
    SIGNAL_INTERVAL_NANOSECONDS = 20_000_000
    BACKOFF_FACTOR = 40
    MAX_BACKOFF_NANOSECONDS = 200_000_000

# Handlers run on this thread alone, so the others need not wait for the GIL.
cdef unsigned long _main_thread = threading.main_thread().ident


def _reset_main_thread():
    global _main_thread
    _main_thread = PyThread_get_thread_ident()


os.register_at_fork(after_in_child=_reset_main_thread)


cdef int poll_interrupts(ExecutionContext* execution) noexcept nogil:
    """Return OK, or the reason to stop. Only the thread that called `execute` may call this."""
    cdef index_t now = read_clock()
    if execution.cancel_flag != NULL and execution.cancel_flag[0]:
        return CANCELLED
    if execution.deadline and now >= execution.deadline:
        return TIMED_OUT
    if execution.loop_start == 0:
        execution.loop_start = now
    if execution.loop_timeout and execution.loop_start > 0 and now - execution.loop_start >= execution.loop_timeout:
        return LOOP_TIMED_OUT
    if execution.last_signal_check == 0:
        execution.last_signal_check = now
    if now - execution.last_signal_check < SIGNAL_INTERVAL_NANOSECONDS:
        return OK
    execution.last_signal_check = now
    if PyThread_get_thread_ident() != _main_thread:
        return OK
    cdef int status = _handle_signals(execution)
    # While another thread runs Python, such as a planner, each check waits milliseconds for the GIL.
    execution.last_signal_check += min(BACKOFF_FACTOR * (read_clock() - now), MAX_BACKOFF_NANOSECONDS)
    return status


cdef bint must_stop(Context* context, index_t thread_index) noexcept nogil:
    """`poll_interrupts` from inside a kernel. Only the calling thread, index 0, polls; workers read its result."""
    cdef int status
    if thread_index == 0 and context.stop_status == OK:
        status = poll_interrupts(<ExecutionContext*>context)
        if status != OK:
            atomic_write(&context.stop_status, status)
    return atomic_read(&context.stop_status) != OK


cdef int _handle_signals(ExecutionContext* execution) noexcept with gil:
    cdef index_t process_id = getpid(), kernel_float_mode = get_float_mode()
    set_float_mode(execution.caller_float_mode)
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        return store_error(execution, error)
    finally:
        set_float_mode(kernel_float_mode)
    # In the child of a handler that forked, the tasks that workers were running will never end.
    return OK if getpid() == process_id else CANCELLED


cdef int store_error(ExecutionContext* execution, error) noexcept:
    Py_INCREF(error)
    execution.error = <PyObject*>error
    return PYTHON_ERROR


cdef int raise_stored_error(ExecutionContext* execution) except -1:
    try:
        raise <object>execution.error
    finally:
        Py_CLEAR(execution.error)
