"""float32 GEMM of two non-constant operands, which may be batched, broadcast, transposed or strided.

Shapes with a small M, N or K have specialized kernels, which read the operands in place without packing or
cache blocking.
"""

from nnrt.kernels.abi cimport OK, Context, count_min_tasks, count_tasks, get_task_start, index_t, parallel_for
from nnrt.kernels.gemm.blocked cimport SCRATCH_FLOATS, GemmOperands, multiply_serial, multiply_parallel
from nnrt.kernels.gemm.epilogue cimport Epilogue, init_epilogue
from nnrt.kernels.simd.lanes cimport dot_rows, load_tail
from nnrt.kernels.gemm.gemv cimport STRIDED, multiply_vector_matrix
from nnrt.kernels.simd.vector cimport LANES, vfloat, vload, vload_part, vstore_small
from nnrt.kernels.gemm.microkernel cimport MAX_ROWS, add_outer_product, get_panel_width, init_accumulators
from nnrt.kernels.simd.functions cimport vsum


# Strides count floats. An axis of size 1 has stride 1.
cdef struct StridedGemmParams:
    const float* a
    const float* b
    float* out
    index_t row_count
    index_t depth
    index_t column_count
    index_t a_row_stride
    index_t a_depth_stride
    index_t b_depth_stride
    index_t b_column_stride
    float* scratch

ctypedef int (*GemmKernel)(const StridedGemmParams* params, Context* context) noexcept nogil

cdef enum:
    MAX_SMALL_M = 4          # Up to this M, horizontal sums cost less than transposing B.
    ACCUMULATOR_DEPTH = 512  # The maximum number of terms in one float32 accumulator.
    VECTOR_DEPTH = ACCUMULATOR_DEPTH * LANES
    RESULT_TILE_SIZE = 256


cdef void _sum_tile_in_blocks(const StridedGemmParams* tile, GemmKernel kernel, index_t block_depth) noexcept nogil:
    cdef float[RESULT_TILE_SIZE] block_sums
    cdef double[RESULT_TILE_SIZE] totals
    cdef StridedGemmParams block = tile[0]
    cdef index_t size = tile.row_count * tile.column_count, k = 0, i
    block.out = block_sums
    for i in range(size):
        totals[i] = 0
    while k < tile.depth:
        block.a, block.b = tile.a + k * tile.a_depth_stride, tile.b + k * tile.b_depth_stride
        block.depth = min(block_depth, tile.depth - k)
        kernel(&block, NULL)
        for i in range(size):
            totals[i] += block_sums[i]
        k += block_depth
    for i in range(size):
        tile.out[i] = <float>totals[i]


cdef int _sum_in_blocks(const StridedGemmParams* params, GemmKernel kernel, index_t block_depth) noexcept nogil:
    """Run `kernel` on each block of `block_depth` terms, and add the blocks' results in float64."""
    cdef StridedGemmParams tile = params[0]
    cdef index_t tile_row_count = max(RESULT_TILE_SIZE // max(params.column_count, 1), 1), row = 0, column
    while row < params.row_count:
        tile.a = params.a + row * params.a_row_stride
        tile.row_count = min(tile_row_count, params.row_count - row)
        column = 0
        while column < params.column_count:
            tile.b = params.b + column * params.b_column_stride
            tile.out = params.out + row * params.column_count + column
            tile.column_count = min(<index_t>RESULT_TILE_SIZE, params.column_count - column)
            _sum_tile_in_blocks(&tile, kernel, block_depth)
            column += RESULT_TILE_SIZE
        row += tile_row_count
    return OK


cdef api int dot_product(const StridedGemmParams* params, Context* context) noexcept nogil:
    """Dot product; chosen for M = N = 1 with both operands contiguous."""
    cdef index_t k = 0, count
    cdef vfloat[4] accumulators
    cdef int j
    if params.depth <= LANES:
        params.out[0] = vsum(vload_part(params.a, params.depth) * vload_part(params.b, params.depth))
        return OK
    if params.depth > 4 * VECTOR_DEPTH:
        return _sum_in_blocks(params, dot_product, 4 * VECTOR_DEPTH)
    init_accumulators(accumulators, NULL, 1, 4)
    while k + 4 * LANES <= params.depth:
        for j in range(4):
            accumulators[j] = accumulators[j] + vload(params.a + k + j * LANES) * vload(params.b + k + j * LANES)
        k += 4 * LANES
    for j in range(4):
        if k < params.depth:
            count = min(params.depth - k, <index_t>LANES)
            accumulators[j] = accumulators[j] + vload_part(params.a + k, count) * vload_part(params.b + k, count)
            k += LANES
    params.out[0] = vsum((accumulators[0] + accumulators[1]) + (accumulators[2] + accumulators[3]))
    return OK


cdef inline void _compute_dot_products(float* out, const float* matrix, index_t row_stride, index_t row_count,
                                       const float* x, index_t depth) noexcept nogil:
    cdef int group_size = 8 if LANES >= 8 else 4
    while row_count >= group_size:
        vstore_small(out, dot_rows(matrix, row_stride, group_size, x, depth, group_size), group_size)
        out, matrix, row_count = out + group_size, matrix + group_size * row_stride, row_count - group_size
    while row_count > 0:
        vstore_small(out, dot_rows(matrix, row_stride, row_count, x, depth, 4), min(row_count, 4))
        out, matrix, row_count = out + 4, matrix + 4 * row_stride, row_count - 4


cdef api int gemv_rows(const StridedGemmParams* params, Context* context) noexcept nogil:
    """GEMV as one dot product per row of A; chosen for N = 1 with both operands contiguous along K."""
    if params.depth > VECTOR_DEPTH:
        return _sum_in_blocks(params, gemv_rows, VECTOR_DEPTH)
    _compute_dot_products(params.out, params.a, params.a_row_stride, params.row_count, params.b, params.depth)
    return OK


cdef api int gemv_small_k(const StridedGemmParams* params, Context* context) noexcept nogil:
    """GEMV as one dot product per row of A; chosen instead of `gemv_rows` if K fits one vector."""
    # A load of the same size as the preceding store benefits from store-to-load forwarding.
    if params.depth == 8:
        _compute_dot_products(params.out, params.a, params.a_row_stride, params.row_count, params.b, 8)
    elif params.depth == 4:
        _compute_dot_products(params.out, params.a, params.a_row_stride, params.row_count, params.b, 4)
    else:
        _compute_dot_products(
            params.out, params.a, params.a_row_stride, params.row_count, params.b,
            ((params.depth - 1) & (LANES - 1)) + 1,
        )
    return OK


cdef api int gemm_transposed_b(const StridedGemmParams* params, Context* context) noexcept nogil:
    """GEMM as one dot product per output; chosen for M <= 4 with both operands contiguous along K."""
    cdef index_t row
    if params.depth > VECTOR_DEPTH:
        return _sum_in_blocks(params, gemm_transposed_b, VECTOR_DEPTH)
    for row in range(params.row_count):
        _compute_dot_products(
            params.out + row * params.column_count, params.b, params.b_column_stride, params.column_count,
            params.a + row * params.a_row_stride, params.depth,
        )
    return OK


cdef api int gemv_columns(const StridedGemmParams* params, Context* context) noexcept nogil:
    """GEMV as a weighted sum of the rows of B; chosen for M = 1 with B contiguous along N."""
    multiply_vector_matrix(
        params.out, params.a, params.a_depth_stride, params.b, params.b_depth_stride, params.depth, params.column_count,
        1,
    )
    return OK


cdef api int gemv_transposed(const StridedGemmParams* params, Context* context) noexcept nogil:
    """GEMV as a weighted sum of the columns of A; chosen for N = 1 with A contiguous along M."""
    multiply_vector_matrix(
        params.out, params.b, params.b_depth_stride, params.a, params.a_depth_stride, params.depth, params.row_count, 1
    )
    return OK


cdef inline void _multiply_small_n_tile(const StridedGemmParams* params, index_t row, index_t column_count,
                                        const int row_count) noexcept nogil:
    cdef vfloat[MAX_ROWS] accumulators
    cdef const float* a[MAX_ROWS]
    cdef float* out = params.out + row * column_count
    cdef vfloat weights
    cdef index_t k
    cdef int i
    for i in range(row_count):
        a[i] = params.a + (row + i) * params.a_row_stride
    init_accumulators(accumulators, NULL, row_count, 1)
    for k in range(params.depth):
        weights = load_tail(params.b + k * params.b_depth_stride, column_count)
        add_outer_product(accumulators, a, k * params.a_depth_stride, &weights, row_count, 1)
    for i in range(row_count):
        vstore_small(out + i * column_count, accumulators[i], column_count)


cdef inline void _multiply_small_n(const StridedGemmParams* params, index_t column_count) noexcept nogil:
    cdef index_t row = 0
    while row + 8 <= params.row_count:
        _multiply_small_n_tile(params, row, column_count, 8)
        row += 8
    if params.row_count & 4:
        _multiply_small_n_tile(params, row, column_count, 4)
        row += 4
    if params.row_count & 2:
        _multiply_small_n_tile(params, row, column_count, 2)
        row += 2
    if params.row_count & 1:
        _multiply_small_n_tile(params, row, column_count, 1)


cdef api int gemm_small_n(const StridedGemmParams* params, Context* context) noexcept nogil:
    """GEMM with one accumulator per row; chosen if N fits one vector and B is contiguous along N."""
    if params.depth > ACCUMULATOR_DEPTH:
        return _sum_in_blocks(params, gemm_small_n, ACCUMULATOR_DEPTH)
    if LANES >= 8 and params.column_count == 8:
        _multiply_small_n(params, 8)
    elif params.column_count == 4:
        _multiply_small_n(params, 4)
    elif params.column_count == 2:
        _multiply_small_n(params, 2)
    else:
        _multiply_small_n(params, params.column_count)
    return OK


cdef api int gemm_blocked(const StridedGemmParams* params, Context* context) noexcept nogil:
    """Cache-blocked GEMM that packs B at run time; the default for two non-constant operands."""
    cdef index_t panel_width = get_panel_width()
    cdef GemmOperands operands = GemmOperands(
        params.a, params.row_count, params.depth, params.a_row_stride, params.a_depth_stride, params.b, STRIDED,
        panel_width, params.b_depth_stride, params.b_column_stride,
    )
    cdef Epilogue epilogue
    init_epilogue(&epilogue, params.out, params.column_count)
    if context:  # NULL inside a parallel task.
        multiply_parallel(&operands, &epilogue, params.scratch, context)
    else:
        multiply_serial(&operands, &epilogue, params.scratch)
    return OK


cdef inline GemmKernel _choose_kernel(const StridedGemmParams* params) noexcept nogil:
    cdef bint is_k_contiguous = params.a_depth_stride == 1 and params.b_depth_stride == 1
    if params.column_count == 1 and is_k_contiguous:
        return dot_product if params.row_count == 1 else gemv_small_k if 0 < params.depth <= LANES else gemv_rows
    if params.column_count == 1 and params.a_row_stride == 1:
        return gemv_transposed
    if params.b_column_stride == 1 and params.row_count == 1:
        return gemv_columns
    if params.b_column_stride == 1 and params.column_count <= LANES:
        return gemm_small_n
    return gemm_transposed_b if is_k_contiguous and params.row_count <= MAX_SMALL_M else gemm_blocked


def choose_kernel_name(index_t row_count, index_t depth, index_t column_count, index_t a_row_stride,
                       index_t a_depth_stride, index_t b_depth_stride, index_t b_column_stride):
    """Return the name of the kernel that `gemm_batched` would run for each matrix of these sizes and strides."""
    cdef StridedGemmParams params = StridedGemmParams(
        NULL, NULL, NULL, row_count, depth, column_count, a_row_stride, a_depth_stride, b_depth_stride, b_column_stride,
        NULL,
    )
    names = {
        <size_t>dot_product: "dot_product",
        <size_t>gemv_rows: "gemv_rows",
        <size_t>gemv_transposed: "gemv_transposed",
        <size_t>gemv_columns: "gemv_columns",
        <size_t>gemm_small_n: "gemm_small_n",
        <size_t>gemm_transposed_b: "gemm_transposed_b",
        <size_t>gemv_small_k: "gemv_small_k",
        <size_t>gemm_blocked: "gemm_blocked",
    }
    return names[<size_t>_choose_kernel(&params)]


cdef struct GemmBatchAxis:
    index_t size
    index_t a_stride
    index_t b_stride

cdef struct BatchedGemmParams:
    StridedGemmParams gemm
    index_t batch_size
    index_t rank
    GemmBatchAxis axes[1]  # Innermost first. There is at least one.

cdef struct BatchedGemmTask:
    const BatchedGemmParams* params
    GemmKernel kernel
    index_t total_tasks


cdef void _multiply_batch_range(const BatchedGemmParams* params, GemmKernel kernel, index_t batch_index, index_t end,
                                index_t thread, Context* context) noexcept nogil:
    cdef StridedGemmParams gemm = params.gemm
    cdef index_t quotient, axis, inner_count, _
    gemm.scratch += thread * SCRATCH_FLOATS
    gemm.out += batch_index * gemm.row_count * gemm.column_count
    while batch_index < end:
        gemm.a, gemm.b, quotient, inner_count = params.gemm.a, params.gemm.b, batch_index, params.axes[0].size
        if batch_index:
            inner_count -= batch_index % inner_count
            for axis in range(params.rank):
                gemm.a += quotient % params.axes[axis].size * params.axes[axis].a_stride
                gemm.b += quotient % params.axes[axis].size * params.axes[axis].b_stride
                quotient //= params.axes[axis].size
        for _ in range(min(inner_count, end - batch_index)):
            kernel(&gemm, context)
            gemm.a = gemm.a + params.axes[0].a_stride
            gemm.b = gemm.b + params.axes[0].b_stride
            gemm.out = gemm.out + gemm.row_count * gemm.column_count
        batch_index += inner_count


cdef void _run_batch_task(const void* arguments, index_t task_index, index_t thread) noexcept nogil:
    cdef const BatchedGemmTask* task = <const BatchedGemmTask*>arguments
    cdef index_t end = get_task_start(task.params.batch_size, task_index + 1, task.total_tasks)
    _multiply_batch_range(
        task.params, task.kernel, get_task_start(task.params.batch_size, task_index,
                                                 task.total_tasks), end, thread, NULL
    )


cdef void _run_row_task(const void* arguments, index_t task_index, index_t thread) noexcept nogil:
    cdef const BatchedGemmTask* task = <const BatchedGemmTask*>arguments
    cdef StridedGemmParams gemm = task.params.gemm
    cdef index_t row = get_task_start(gemm.row_count, task_index, task.total_tasks)
    gemm.a = gemm.a + row * gemm.a_row_stride
    gemm.out = gemm.out + row * gemm.column_count
    gemm.row_count = get_task_start(gemm.row_count, task_index + 1, task.total_tasks) - row
    task.kernel(&gemm, NULL)


cdef api int gemm_batched(const BatchedGemmParams* params, Context* context) noexcept nogil:
    """Runs a strided GEMM kernel on each matrix; chosen for batches, symbolic M or N, and multithreaded GEMV."""
    cdef const StridedGemmParams* gemm = &params.gemm
    cdef BatchedGemmTask task = BatchedGemmTask(params, _choose_kernel(gemm), 1)
    cdef index_t estimated_ns = (
        params.batch_size * (10 + (gemm.row_count + 2) * gemm.depth * (gemm.column_count + 2) // (7 * LANES))
    )
    if params.batch_size == 1 and task.kernel in (gemv_rows, gemv_small_k, gemm_small_n):
        task.total_tasks = count_tasks(context, gemm.row_count, estimated_ns)
    elif (
        task.kernel != gemm_blocked
        or (params.batch_size >= 2 * context.thread_count and count_min_tasks(estimated_ns // params.batch_size) < 4)
    ):
        task.total_tasks = count_tasks(context, params.batch_size, estimated_ns)
    if task.total_tasks == 1:
        _multiply_batch_range(params, task.kernel, 0, params.batch_size, 0, context)
    else:
        parallel_for(context, _run_row_task if params.batch_size == 1 else _run_batch_task, &task, task.total_tasks)
    return OK
