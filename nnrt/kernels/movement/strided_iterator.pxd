# Iteration over up to MAX_VIEWS strided views of one shape, one matrix of the two innermost axes at a time.
#
# The iterator partitions one axis among the threads, and polls for cancellation and timeouts.

from nnrt.kernels.abi cimport (
    LONG_TASK_NANOSECONDS, MAX_RANK, Context, count_tasks, get_task_start, index_t, parallel_for,
)

cdef enum:
    MAX_VIEWS = 4
    # There may be no axis to partition into tasks, so the iterator itself polls the deadline at this interval.
    ELEMENTS_PER_POLL = 1 << 23
    # A kernel may process this many short rows column by column, so block heights are multiples of it.
    SHORT_ROWS_PER_BLOCK = 256
    CACHED_TRAFFIC_BYTES = 1 << 19  # About the size of L2.

cdef struct StridedAxis:
    index_t size
    index_t strides[MAX_VIEWS]  # In bytes.

cdef struct ViewPointers:
    char* data[MAX_VIEWS]  # The target comes first.

cdef struct StridedIterator:
    index_t function
    index_t type
    index_t item_sizes[MAX_VIEWS]  # In bytes; 0 for an unused view.
    ViewPointers views
    index_t parallel_axis          # The axis that is partitioned among threads, or -1.
    index_t traffic_bytes          # Bytes read and written.
    index_t rank                   # At least 2.
    StridedAxis axes[2]            # Innermost first.

# Processes one `rows` by `columns` matrix of the two innermost axes.
ctypedef void (*MatrixFunction)(const StridedIterator* iterator, const ViewPointers* views, index_t rows,
                                index_t columns) noexcept nogil

cdef struct IteratorJob:
    const StridedIterator* iterator
    MatrixFunction function
    Context* context
    index_t task_total


cdef inline index_t estimate_traffic_nanoseconds(index_t traffic_bytes) noexcept nogil:
    """Return the time to read and write `traffic_bytes`. Bytes beyond L2 take about five times as long."""
    return traffic_bytes // 128 + max(traffic_bytes - CACHED_TRAFFIC_BYTES, 0) // 32


cdef inline void advance_pointers(ViewPointers* views, const StridedAxis* axis, index_t distance) noexcept nogil:
    cdef int view
    for view in range(MAX_VIEWS):
        views.data[view] += distance * axis.strides[view]


cdef inline bint _iterate_blocks(const IteratorJob* job, ViewPointers row_pointers, index_t rows, index_t columns,
                                 index_t thread) noexcept nogil:
    """Process a large matrix in blocks, polling before each. Return False if the execution must stop.

    A reduced row is split at offsets that depend only on its length, so results are deterministic. Other blocks have
    enough rows for a transposing copy.
    """
    cdef const StridedAxis* axes = job.iterator.axes
    cdef index_t block_columns = min(columns, ELEMENTS_PER_POLL // (64 if axes[0].strides[0] else 1))
    cdef index_t block_rows = ELEMENTS_PER_POLL // block_columns, remaining_columns
    if block_rows > SHORT_ROWS_PER_BLOCK:
        block_rows &= -SHORT_ROWS_PER_BLOCK
    cdef ViewPointers block
    while rows > 0:
        block, remaining_columns = row_pointers, columns
        while remaining_columns > 0:
            if job.context.must_stop(job.context, thread):
                return False
            job.function(job.iterator, &block, min(rows, block_rows), min(remaining_columns, block_columns))
            advance_pointers(&block, axes, block_columns)
            remaining_columns -= block_columns
        advance_pointers(&row_pointers, axes + 1, block_rows)
        rows -= block_rows
    return True


cdef inline void _run_iterator_task(const void* arguments, index_t task, index_t thread) noexcept nogil:
    cdef const IteratorJob* job = <const IteratorJob*>arguments
    cdef const StridedIterator* iterator = job.iterator
    cdef const StridedAxis* axes = iterator.axes
    cdef ViewPointers views = iterator.views
    cdef index_t[2 * MAX_RANK] sizes, indices  # A sliding window has two axes per tensor axis.
    cdef index_t axis, start, elements_since_poll = 0
    for axis in range(iterator.rank):
        sizes[axis], indices[axis] = axes[axis].size, 0
        if axis == iterator.parallel_axis and job.task_total > 1:
            start = get_task_start(sizes[axis], task, job.task_total)
            sizes[axis] = get_task_start(sizes[axis], task + 1, job.task_total) - start
            advance_pointers(&views, axes + axis, start)
        if sizes[axis] == 0:
            return
    while True:
        elements_since_poll += sizes[1] * sizes[0]
        if elements_since_poll < ELEMENTS_PER_POLL:
            job.function(iterator, &views, sizes[1], sizes[0])
        elif _iterate_blocks(job, views, sizes[1], sizes[0], thread):
            elements_since_poll = 0
        else:
            return
        axis = 2
        while axis < iterator.rank and indices[axis] == sizes[axis] - 1:
            advance_pointers(&views, axes + axis, -indices[axis])
            indices[axis] = 0
            axis += 1
        if axis == iterator.rank:
            return
        indices[axis] += 1
        advance_pointers(&views, axes + axis, 1)


cdef inline void iterate_matrices(const StridedIterator* iterator, Context* context,
                                  MatrixFunction function) noexcept nogil:
    cdef IteratorJob job = IteratorJob(iterator, function, context, 1)
    # The iterator polls the deadline itself, so tasks are created only for parallelism.
    cdef index_t nanoseconds = min(estimate_traffic_nanoseconds(iterator.traffic_bytes), <index_t>LONG_TASK_NANOSECONDS)
    if iterator.parallel_axis >= 0:
        job.task_total = count_tasks(context, iterator.axes[iterator.parallel_axis].size, nanoseconds)
    if job.task_total > 1 or iterator.rank > 2 or iterator.axes[1].size * iterator.axes[0].size >= ELEMENTS_PER_POLL:
        parallel_for(context, _run_iterator_task, &job, job.task_total)
    elif iterator.axes[0].size and iterator.axes[1].size:
        function(iterator, &iterator.views, iterator.axes[1].size, iterator.axes[0].size)
