# Partitions an output matrix into blocks, for cache blocking and for parallel tasks. The blocks are disjoint.

from libc.math cimport sqrt

from nnrt.kernels.abi cimport Context, get_task_start, index_t, parallel_for

ctypedef void (*BlockTask)(const void* arguments, index_t row, index_t end_row, index_t column, index_t end_column,
                           index_t thread) noexcept nogil

cdef struct AxisPartition:
    index_t size
    index_t granularity  # The size of every part but the last is a multiple of it.
    index_t part_count

cdef struct Grid:
    BlockTask function
    const void* arguments
    AxisPartition rows
    AxisPartition columns


cdef inline index_t get_even_block_size(index_t total, index_t limit, index_t multiple) noexcept nogil:
    """Return the block size, about `limit` at most, that splits `total` into the fewest equal blocks."""
    if total <= limit:
        return total
    cdef index_t block_count = (total + limit - 1) // limit
    return (total + block_count * multiple - 1) // (block_count * multiple) * multiple


cdef inline index_t _count_units(const AxisPartition* axis) noexcept nogil:
    return (axis.size + axis.granularity - 1) // axis.granularity


cdef inline index_t _get_part_start(const AxisPartition* axis, index_t part) noexcept nogil:
    return min(get_task_start(_count_units(axis), part, axis.part_count) * axis.granularity, axis.size)


cdef inline void _run_block(const void* arguments, index_t task, index_t thread) noexcept nogil:
    cdef const Grid* grid = <const Grid*>arguments
    cdef index_t row_part = task // grid.columns.part_count, column_part = task % grid.columns.part_count
    grid.function(
        grid.arguments, _get_part_start(&grid.rows, row_part), _get_part_start(&grid.rows, row_part + 1),
        _get_part_start(&grid.columns, column_part), _get_part_start(&grid.columns, column_part + 1), thread,
    )


cdef inline void parallelize_grid(Context* context, Grid* grid, index_t total_tasks,
                                  bint is_row_axis_first) noexcept nogil:
    """Run `grid` as at most `total_tasks` blocks. With few tasks, the first axis is split as finely as possible."""
    cdef AxisPartition* first = &grid.rows if is_row_axis_first else &grid.columns
    cdef AxisPartition* second = &grid.columns if is_row_axis_first else &grid.rows
    if total_tasks == 1:
        grid.function(grid.arguments, 0, grid.rows.size, 0, grid.columns.size, 0)
        return
    first.part_count = min(total_tasks, _count_units(first))
    if total_tasks > 4 * context.thread_count:
        # Near-square blocks: with thin slices, every task would read the whole of one operand.
        first.part_count = min(
            first.part_count, <index_t>sqrt(<double>total_tasks * first.size / max(second.size, 1)) + 1
        )
        first.part_count = min(max(first.part_count, total_tasks // max(_count_units(second), 1)), _count_units(first))
    second.part_count = min(total_tasks // first.part_count, _count_units(second))
    parallel_for(context, _run_block, grid, first.part_count * second.part_count)
