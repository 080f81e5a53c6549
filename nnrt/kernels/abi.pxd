# The contract between the executor and a kernel.
#
# A kernel is `cdef api int name(const Arguments* a, Context* context) noexcept nogil`. Every field of its argument
# struct takes eight bytes (an index_t, a pointer, a double, or an array or struct of those), and is packed by name from
# the keywords of `emit_call`. Variable-length lists follow the struct. A kernel never allocates, and never accesses a
# byte outside its operands, which may be empty and need not be aligned.
#
# Deadlines are polled between tasks. So a kernel that does much more than one pass over its operands splits its work
# with `count_tasks`, even on one thread. Once `parallel_for` has skipped tasks, no result of the kernel is used.

from libc.stdint cimport int64_t

ctypedef int64_t index_t

cdef enum Status:
    OK = 0
    INDEX_OUT_OF_RANGE = 1
    KERNEL_FAILED = 2

cdef enum:
    MAX_RANK = 64
    # The default threshold. Dispatching to a worker costs 1 to 3 us, and moving data between distant caches more.
    MIN_PARALLEL_NANOSECONDS = 24000
    # Work that takes at least twice this long is split into tasks of about this length, so that deadlines are polled.
    LONG_TASK_NANOSECONDS = 1 << 23
    MAX_TASKS = 1 << 16  # So that `get_task_start` cannot overflow.

# One task of a parallel loop. `thread` is below `Context.thread_count`, and is unique among the running tasks.
ctypedef void (*Task)(const void* arguments, index_t index, index_t thread) noexcept nogil
ctypedef void (*RangeTask)(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil

cdef struct Context:
    index_t thread_count
    index_t min_parallel_nanoseconds  # Shorter work is not split. It varies: see executor/parallel_threshold.pxd.
    void (*run_tasks)(Context* context, Task task, const void* arguments, index_t count) noexcept nogil
    # Lets a long task poll for an interrupt. It reads the clock.
    bint (*must_stop)(Context* context, index_t thread) noexcept nogil
    index_t stop_status  # Why the executor is stopping, or OK.
    index_t fault[2]  # The values for a failed kernel's error message.
    # Gives each thread one range of the items, which may be empty, in proportion to its measured throughput.
    void (*run_balanced_ranges)(Context* context, RangeTask function, const void* arguments,
                                index_t item_count) noexcept nogil

ctypedef int (*Kernel)(const void* arguments, Context* context) noexcept nogil


cdef inline void parallel_for(Context* context, Task task, const void* arguments, index_t count) noexcept nogil:
    """Run `count` tasks, unless the execution is stopped. How work is split into tasks must not change any result."""
    if count > 1:
        context.run_tasks(context, task, arguments, count)
    elif count == 1:
        task(arguments, 0, 0)


cdef inline index_t count_min_tasks(index_t nanoseconds) noexcept nogil:
    """Return the number of tasks that work of this duration needs in order to be interrupted in time."""
    return min(nanoseconds // LONG_TASK_NANOSECONDS, <index_t>MAX_TASKS)


cdef inline index_t count_tasks(const Context* context, index_t item_count, index_t nanoseconds) noexcept nogil:
    """Return the number of tasks for `item_count` work items that together take about `nanoseconds` on one thread."""
    if nanoseconds < context.min_parallel_nanoseconds:
        return 1
    cdef index_t count = min(4 * context.thread_count, 4 * nanoseconds // max(context.min_parallel_nanoseconds, 8000))
    return max(min(item_count, max(count if context.thread_count > 1 else 1, count_min_tasks(nanoseconds))), 1)


cdef inline index_t get_task_start(index_t item_count, index_t index, index_t task_count) noexcept nogil:
    """Return the first work item of task `index`. Its range ends where the next task's starts."""
    return item_count * index // task_count


cdef inline int report_index_error(Context* context, index_t index, index_t size) noexcept nogil:
    context.fault[0] = index
    context.fault[1] = size
    return INDEX_OUT_OF_RANGE
