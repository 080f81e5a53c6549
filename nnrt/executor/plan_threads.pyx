"""The threads that a planner uses for its loops over weights, none of which takes the GIL.

With several threads, tasks run in the process's pool. Otherwise a helper thread shares them, since the pool's workers
would outlive the planning. Between tasks the helper faults in the memory that the planner will fill next: the kernel
takes about as long to supply a page as the planner takes to pack it, and in a virtual machine up to five times as long.
"""

import contextlib
import contextvars

cimport cython
from libc.stdint cimport int64_t, uint8_t
from posix.unistd cimport getpid

from nnrt.executor.thread_pool cimport leave_core, run_tasks
from nnrt.kernels.abi cimport Context, Task, index_t
from nnrt.target.intrinsics cimport (
    atomic_add, atomic_read, atomic_write, compare_and_swap, get_float_mode, read_clock, set_float_mode,
)

from nnrt.target.cgroups import count_usable_cores


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t*, const void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t*, int is_shared, unsigned value)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)

cdef extern from "<sched.h>" nogil:
    int sched_yield()
    int sched_getcpu()

cdef enum:
    PAGE_BYTES = 4096
    MIN_WAKEUP_BYTES = 2 << 20
    MIN_PARALLEL_NANOSECONDS = 100_000  # Shorter work is not split, since the other threads may be asleep.
    SPIN_NANOSECONDS = 1_000_000  # Spans the planner's Python code between two operations' weights.

cdef struct Helper:
    Context context  # It comes first, so that `_share_tasks` can cast it.
    Task task
    const void* arguments
    index_t unclaimed_count, unfinished_count, caller_core, caller_float_mode
    index_t prefault_start, prefault_end, touched_end  # Addresses.
    index_t is_enabled, is_sleeping
    int process_id  # Of the process that started the thread, or 0. A child of `fork` does not have the thread.
    pthread_t thread
    sem_t wakeups


cdef bint _run_next_task(Helper* helper, index_t thread) noexcept nogil:
    """Return False if no task is unclaimed. The job cannot change until a claimed task is counted as finished."""
    cdef index_t count = atomic_read(&helper.unclaimed_count)
    if count and compare_and_swap(&helper.unclaimed_count, count, count - 1):
        if thread:
            set_float_mode(helper.caller_float_mode)
        helper.task(helper.arguments, count - 1, thread)
        atomic_add(&helper.unfinished_count, -1)
    return count > 0


cdef bint _touch_next_page(Helper* helper) noexcept nogil:
    """The planner may be writing to the page. MADV_POPULATE_WRITE would block its allocations."""
    cdef index_t page = (max(helper.touched_end, atomic_read(&helper.prefault_start)) + PAGE_BYTES - 1) & -PAGE_BYTES
    if page + PAGE_BYTES > atomic_read(&helper.prefault_end):
        return False
    compare_and_swap(<int64_t*>page, 0, 0)
    atomic_write(&helper.touched_end, page + PAGE_BYTES)
    return True


cdef void* _run_helper(void* argument) noexcept nogil:
    cdef Helper* helper = <Helper*>argument
    cdef index_t spin_end = 0
    leave_core(atomic_read(&helper.caller_core))
    while atomic_read(&helper.is_enabled):
        if _run_next_task(helper, 1):
            spin_end = read_clock() + SPIN_NANOSECONDS
        elif _touch_next_page(helper):
            pass
        elif read_clock() < spin_end:
            sched_yield()
        elif not atomic_read(&helper.is_sleeping):
            compare_and_swap(&helper.is_sleeping, 0, 1)  # The next iteration finds any work that preceded this.
        else:
            sem_wait(&helper.wakeups)
            leave_core(atomic_read(&helper.caller_core))
    return NULL


cdef void _wake_helper(Helper* helper) noexcept nogil:
    """Start the thread on first use. If that fails, the caller runs every task."""
    atomic_write(&helper.caller_core, sched_getcpu())
    if compare_and_swap(&helper.is_sleeping, 1, 0):
        sem_post(&helper.wakeups)
    elif helper.is_enabled and not helper.process_id:
        if pthread_create(&helper.thread, NULL, _run_helper, helper):
            helper.is_enabled = False
        else:
            helper.process_id = getpid()


cdef void _share_tasks(Context* context, Task task, const void* arguments, index_t task_count) noexcept nogil:
    """The caller waits only for a task that the helper has claimed, so a helper that has no core costs nothing."""
    cdef Helper* helper = <Helper*>context
    helper.task, helper.arguments, helper.caller_float_mode = task, arguments, get_float_mode()
    atomic_write(&helper.unfinished_count, task_count)
    atomic_write(&helper.unclaimed_count, task_count)
    _wake_helper(helper)
    while atomic_read(&helper.unfinished_count):
        if not _run_next_task(helper, 0):
            sched_yield()


cdef bint _never_stop(Context* context, index_t thread) noexcept nogil:
    return False


@cython.final
cdef class PlanThreads:
    """A kernel `Context` at `address`, through which one planner runs tasks."""

    cdef Helper _helper
    cdef object _prefaulted_block
    cdef readonly size_t address

    def __cinit__(self, index_t thread_count, bint has_helper):
        cdef Context* context = &self._helper.context
        context.thread_count, context.run_tasks = thread_count, run_tasks
        if has_helper and thread_count == 1:
            context.thread_count, context.run_tasks = 2, _share_tasks
        context.min_parallel_nanoseconds, context.must_stop = MIN_PARALLEL_NANOSECONDS, _never_stop
        self._helper.is_enabled, self.address = has_helper, <size_t>context
        sem_init(&self._helper.wakeups, False, 0)

    def prefault_range(self, uint8_t[::1] block, index_t start, index_t end):
        """Start to fault in `block[start:end]`, in place of the previous range, without changing its bytes.

        Every call must pass the same `block`, which is kept until `stop_helper`.
        """
        cdef Helper* helper = &self._helper
        cdef index_t address = <index_t>&block[0]
        self._prefaulted_block = block
        atomic_write(&helper.prefault_start, address + start)
        atomic_write(&helper.prefault_end, address + min(end, block.shape[0]))
        if helper.prefault_end - max(helper.prefault_start, atomic_read(&helper.touched_end)) >= MIN_WAKEUP_BYTES:
            _wake_helper(helper)

    def stop_helper(self):
        """Wait for the helper thread to end. Any later tasks run without it."""
        cdef Helper* helper = &self._helper
        atomic_write(&helper.is_enabled, False)
        if helper.process_id == getpid():
            sem_post(&helper.wakeups)
            with nogil:
                pthread_join(helper.thread, NULL)
        helper.process_id, self._prefaulted_block = 0, None


_active_threads = contextvars.ContextVar("plan_threads", default=PlanThreads(1, False))


def get_plan_threads():
    """Return the threads of the enclosing `use_plan_threads`, or else only the calling thread."""
    return _active_threads.get()


@contextlib.contextmanager
def use_plan_threads(thread_count):
    """Within the block, loops over weights use `thread_count` threads, and a helper if a second core is usable."""
    threads = PlanThreads(thread_count, count_usable_cores() > 1)
    with _active_threads.set(threads):
        try:
            yield
        finally:
            threads.stop_helper()
