"""Static partitioning: each thread gets one contiguous range, proportional to its recently measured throughput.

Cores differ: some processors have two kinds, and a virtual core runs at 60% while its SMT sibling on the host is busy.
Many small tasks balance themselves. This is for work in which each split has a cost.
"""

from nnrt.executor.thread_pool cimport run_tasks
from nnrt.target.intrinsics cimport atomic_add, atomic_read, compare_and_swap, read_clock

cdef enum:
    MAX_THREADS = 256  # The number of threads whose speed is tracked.

cdef struct Partition:
    RangeTask function
    const void* arguments
    index_t item_count
    index_t thread_count
    double total_speed  # The sum over all threads.
    index_t unclaimed  # The unclaimed items, times `thread_count + 1`, plus the tasks that have not started.
    index_t front
    index_t back
    double throughputs[MAX_THREADS]  # Each thread's items per nanosecond, or 0 if it claimed none.

# Each thread's relative speed, minus the mean of 1. Executions may race on these, which only makes a split less even.
cdef double speed_offsets[MAX_THREADS]


cdef index_t _claim_items(Partition* partition, index_t thread) noexcept nogil:
    """Claim and return the item count of one task. The last task to start claims the remainder."""
    cdef double speed = 1 + speed_offsets[thread % MAX_THREADS]
    cdef index_t fair_count = <index_t>(partition.item_count * speed / partition.total_speed + 0.5)
    cdef index_t unclaimed, item_count, task_count
    while True:
        unclaimed = atomic_read(&partition.unclaimed)
        item_count, task_count = unclaimed // (partition.thread_count + 1), unclaimed % (partition.thread_count + 1)
        if task_count > 1:
            item_count = min(item_count, max(fair_count, 1))
        if compare_and_swap(&partition.unclaimed, unclaimed, unclaimed - item_count * (partition.thread_count + 1) - 1):
            return item_count


cdef void _run_range(const void* arguments, index_t task, index_t thread) noexcept nogil:
    cdef Partition* partition = <Partition*>arguments
    cdef index_t item_count = _claim_items(partition, thread), start_time = read_clock()
    # As in the pool, the caller takes from the front and workers from the back.
    cdef index_t start
    if thread:
        start = atomic_add(&partition.back, -item_count)
    else:
        start = atomic_add(&partition.front, item_count) - item_count
    partition.function(partition.arguments, start, start + item_count, thread)
    partition.throughputs[thread % MAX_THREADS] = <double>item_count / (read_clock() - start_time + 1)


cdef void _update_speeds(const Partition* partition) noexcept nogil:
    cdef double total = 0, relative_speed
    cdef index_t thread
    for thread in range(partition.thread_count):
        if not partition.throughputs[thread]:
            return
        total += partition.throughputs[thread]
    for thread in range(partition.thread_count):
        relative_speed = partition.thread_count * partition.throughputs[thread] / total
        # Clamped, because a preempted thread is not persistently slow.
        speed_offsets[thread] += (min(max(relative_speed - 1, -0.5), 0.5) - speed_offsets[thread]) / 4


cdef void run_balanced_ranges(Context* context, RangeTask function, const void* arguments,
                              index_t item_count) noexcept nogil:
    cdef index_t thread_count = min(context.thread_count, <index_t>MAX_THREADS), thread
    cdef Partition partition
    partition.function, partition.arguments = function, arguments
    partition.item_count, partition.thread_count = item_count, thread_count
    partition.unclaimed = item_count * (thread_count + 1) + thread_count
    partition.total_speed, partition.front, partition.back = 0, 0, item_count
    for thread in range(thread_count):
        partition.total_speed += 1 + speed_offsets[thread]
        partition.throughputs[thread] = 0
    run_tasks(context, _run_range, &partition, thread_count)
    _update_speeds(&partition)
