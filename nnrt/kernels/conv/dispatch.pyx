"""Entry points of the float32 sliding-window kernels: partitions the output into blocks and runs them in parallel.

The output does not depend on the partition.
"""

from nnrt.kernels.abi cimport MIN_PARALLEL_NANOSECONDS, OK, Context, count_tasks, get_task_start, index_t, parallel_for
from nnrt.kernels.conv.depthwise cimport convolve_depthwise, compute_pool
from nnrt.kernels.conv.direct cimport (
    convolve_dot, convolve_gemm, convolve_inner_product, convolve_small_n, convolve_sparse_input,
)
from nnrt.kernels.gemm.epilogue cimport apply_fused_elementwise
from nnrt.kernels.conv.window cimport MAX_INPUT_PARTS, MAX_POSITIONS, MAX_SERIAL_TERMS, OutputBlock, WindowParams
from nnrt.kernels.conv.resampling cimport resample_bilinear
from nnrt.kernels.conv.structural_zeros cimport recompute_nan_outputs
from nnrt.kernels.conv.winograd cimport convolve_winograd


cpdef enum Algorithm:
    GEMM, SPARSE_INPUT, SMALL_N, INNER_PRODUCT, DOT, WINOGRAD, DEPTHWISE, MAX_POOL, AVERAGE_POOL, BILINEAR
    ELEMENTWISE  # Only the epilogue's fused expression runs.

MAX_BLOCK_POSITIONS = MAX_POSITIONS
MAX_PART_COUNT = MAX_INPUT_PARTS
MAX_UNBLOCKED_TERMS = MAX_SERIAL_TERMS
PARALLEL_THRESHOLD_NANOSECONDS = MIN_PARALLEL_NANOSECONDS


cdef void compute_block(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    cdef index_t row, filters = block.end_filter - block.first_filter
    if params.algorithm == GEMM:
        convolve_gemm(params, block)
    elif params.algorithm == DEPTHWISE:
        convolve_depthwise(params, block)
    elif params.algorithm == WINOGRAD:
        convolve_winograd(params, block)
    elif params.algorithm == SPARSE_INPUT:
        convolve_sparse_input(params, block)
    elif params.algorithm == SMALL_N:
        convolve_small_n(params, block)
    elif params.algorithm == INNER_PRODUCT:
        convolve_inner_product(params, block)
        return  # The inner-product kernel has already applied the fused expression.
    elif params.algorithm == DOT:
        convolve_dot(params, block)
    elif params.algorithm == BILINEAR:
        resample_bilinear(params, block)
    elif params.algorithm != ELEMENTWISE:
        compute_pool(params, block, params.algorithm == MAX_POOL)
    if params.mask:
        recompute_nan_outputs(params, block, params.algorithm == DEPTHWISE)
    if block.column_count == params.columns.output_size:
        apply_fused_elementwise(
            block.epilogue, block.first_position, block.row_count * block.column_count, block.first_filter, filters
        )
    else:
        for row in range(block.row_count):
            apply_fused_elementwise(
                block.epilogue, block.first_position + row * params.columns.output_size, block.column_count,
                block.first_filter, filters,
            )


cdef struct WindowArguments:
    index_t images
    char* scratch
    index_t scratch_bytes  # Per thread.
    index_t parallel_rows  # Rows per block in a parallel run; at most the block size of `params.rows`.
    index_t filter_unit    # Threads may share a block's filters in multiples of this; or 0.
    WindowParams params

cdef struct BlockPartition:
    const WindowArguments* arguments
    index_t rows_per_block
    index_t row_blocks     # Per image.
    index_t column_blocks  # Per row block.
    index_t filter_parts   # Per block.
    index_t tasks


cdef inline void _run_block(const WindowArguments* args, index_t image, index_t row, index_t rows, index_t column,
                            index_t first_filter, index_t end_filter, index_t thread) noexcept nogil:
    cdef const WindowParams* params = &args.params
    cdef OutputBlock block = OutputBlock(
        row, min(rows, params.rows.output_size - row),
        column, min(params.columns.block_size, params.columns.output_size - column),
        (image * params.rows.output_size + row) * params.columns.output_size + column,
        params.x + image * params.image_stride, -1, &params.epilogue, args.scratch + thread * args.scratch_bytes,
        first_filter, end_filter,
    )
    compute_block(params, &block)


cdef inline index_t _get_first_filter(const BlockPartition* partition, index_t part) noexcept nogil:
    cdef index_t filters = partition.arguments.params.epilogue.column_count, unit = partition.arguments.filter_unit
    if part == partition.filter_parts:
        return filters
    return unit * get_task_start(filters // unit, part, partition.filter_parts) if part else 0


cdef inline index_t _count_filter_parts(const WindowArguments* args, index_t block_count,
                                        index_t thread_count) noexcept nogil:
    """Return the fewest parts that give each thread equal work. Each part gathers the block's input again."""
    cdef index_t part_count = 1
    if args.filter_unit and block_count < 4 * thread_count:
        while (
            block_count * part_count % thread_count
            and (part_count + 1) * args.filter_unit <= args.params.epilogue.column_count
        ):
            part_count += 1
    return part_count


cdef void _run_task(const void* arguments, index_t task, index_t thread) noexcept nogil:
    cdef const BlockPartition* partition = <const BlockPartition*>arguments
    cdef const WindowArguments* args = partition.arguments
    cdef index_t block_count = args.images * partition.row_blocks * partition.column_blocks, block_index, row_block
    cdef index_t item_count = block_count * partition.filter_parts, item, part = 0
    cdef index_t start = get_task_start(item_count, task, partition.tasks)
    for item in range(start, get_task_start(item_count, task + 1, partition.tasks)):
        block_index = item
        if partition.filter_parts > 1:
            part, block_index = item // block_count, item % block_count
        row_block = block_index // partition.column_blocks
        _run_block(
            args, row_block // partition.row_blocks, row_block % partition.row_blocks * partition.rows_per_block,
            partition.rows_per_block, block_index % partition.column_blocks * args.params.columns.block_size,
            _get_first_filter(partition, part), _get_first_filter(partition, part + 1), thread,
        )


cdef int _run_blocks(const WindowArguments* args, Context* context) noexcept nogil:
    cdef const WindowParams* params = &args.params
    cdef index_t rows = params.rows.output_size, columns = params.columns.output_size
    cdef BlockPartition partition
    if args.images == 0 or rows == 0 or columns == 0:
        return OK
    cdef bint is_one_block = args.images == 1 and rows <= args.parallel_rows and columns <= params.columns.block_size
    if is_one_block and not args.filter_unit:
        _run_block(args, 0, 0, rows, 0, 0, params.epilogue.column_count, 0)
        return OK
    partition = BlockPartition(
        args, args.parallel_rows, (rows - 1) // args.parallel_rows + 1, (columns - 1) // params.columns.block_size + 1,
        1, 0,
    )
    cdef index_t block_count = args.images * partition.row_blocks * partition.column_blocks
    partition.filter_parts = _count_filter_parts(args, block_count, context.thread_count)
    partition.tasks = count_tasks(
        context, block_count * partition.filter_parts,
        args.images * rows * columns * params.position_picoseconds // 1000,
    )
    if partition.tasks == 1:
        partition.rows_per_block, partition.filter_parts = params.rows.block_size, 1
        partition.row_blocks = (rows - 1) // params.rows.block_size + 1
    parallel_for(context, _run_task, &partition, partition.tasks)
    return OK


# The entry points differ only in name, so that plans and profiles show the algorithm.
cdef api int conv_gemm(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 convolution as an implicit GEMM; the default, and the only choice for run-time weights."""
    return _run_blocks(args, context)


cdef api int conv_sparse_input(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 convolution that skips zero inputs; replaces `conv_gemm` for wide layers whose input is rectified."""
    return _run_blocks(args, context)


cdef api int conv_small_n(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 convolution with 2 or 4 K values per lane group; chosen by cost for at most 1.5 vectors of filters."""
    return _run_blocks(args, context)


cdef api int conv_inner_product(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 convolution by Winograd's inner product; chosen for large layers on CPUs with separate FADD units."""
    return _run_blocks(args, context)


cdef api int conv_dot(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 convolution as dot products vectorized over the window; chosen by cost for under a vector of filters."""
    return _run_blocks(args, context)


cdef api int conv_winograd(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 convolution by Winograd's minimal filtering; chosen by cost for stride 1 and constant weights."""
    return _run_blocks(args, context)


cdef api int conv_depthwise(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 depthwise convolution; chosen when each group has one input channel and one filter."""
    return _run_blocks(args, context)


cdef api int pool_max(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 max pooling that propagates NaN; chosen for windows over one or two axes."""
    return _run_blocks(args, context)


cdef api int pool_average(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 average pooling that excludes padding; chosen for windows over one or two axes."""
    return _run_blocks(args, context)


cdef api int resize_bilinear(const WindowArguments* args, Context* context) noexcept nogil:
    """float32 bilinear resize in one pass; chosen when constant two-tap tables resample both axes of an image."""
    return _run_blocks(args, context)
