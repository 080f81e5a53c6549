# Splits a loop that runs at plan time among the threads of executor/plan_threads.pyx.

from nnrt.kernels.abi cimport Context, count_tasks, get_task_start, index_t, parallel_for

ctypedef void (*RangeFunction)(const void* job, index_t start, index_t end) noexcept nogil

cdef struct PlanLoop:
    RangeFunction function
    const void* job
    index_t item_count, task_count


cdef inline void _run_loop_task(const void* arguments, index_t index, index_t thread) noexcept nogil:
    cdef const PlanLoop* loop = <const PlanLoop*>arguments
    cdef index_t start = get_task_start(loop.item_count, index, loop.task_count)
    loop.function(loop.job, start, get_task_start(loop.item_count, index + 1, loop.task_count))


cdef inline void run_plan_loop(size_t context_address, RangeFunction function, const void* job, index_t item_count,
                               index_t nanoseconds) noexcept:
    """Call `function`, without the GIL, on ranges that cover `item_count` items, which take `nanoseconds` in all.

    `context_address` is that of a `PlanThreads`.
    """
    cdef Context* context = <Context*>context_address
    cdef PlanLoop loop = PlanLoop(function, job, item_count, count_tasks(context, item_count, nanoseconds))
    with nogil:
        parallel_for(context, _run_loop_task, &loop, loop.task_count)
