# One-dimensional parallel loops: work items of equal cost are split into contiguous ranges, one for each task.

from nnrt.kernels.abi cimport OK, Context, RangeTask, count_tasks, get_task_start, index_t, parallel_for


cdef struct RangeJob:
    RangeTask function
    const void* arguments
    index_t item_count
    index_t task_count


cdef inline void _run_range(const void* arguments, index_t task, index_t thread) noexcept nogil:
    cdef const RangeJob* job = <const RangeJob*>arguments
    cdef index_t start = get_task_start(job.item_count, task, job.task_count)
    cdef index_t end = get_task_start(job.item_count, task + 1, job.task_count)
    job.function(job.arguments, start, end, thread)


cdef inline void run_range_tasks(Context* context, RangeTask function, const void* arguments, index_t item_count,
                                 index_t task_count) noexcept nogil:
    cdef RangeJob job
    if task_count == 1:
        function(arguments, 0, item_count, 0)
    else:
        job = RangeJob(function, arguments, item_count, task_count)
        parallel_for(context, _run_range, &job, task_count)


cdef inline int parallelize_range(Context* context, RangeTask function, const void* arguments, index_t item_count,
                                  index_t nanoseconds) noexcept nogil:
    """Run `function` over `item_count` work items that together take about `nanoseconds` on one thread."""
    run_range_tasks(context, function, arguments, item_count, count_tasks(context, item_count, nanoseconds))
    return OK
