"""GEMM and GEMV with constant, prepacked weights and a fused epilogue. Results do not depend on the thread count."""

from libc.stdint cimport int32_t

from nnrt.kernels.abi cimport OK, Context, count_tasks, get_task_start, index_t, parallel_for
from nnrt.kernels.gemm.blocked cimport GemmOperands, multiply_parallel
from nnrt.kernels.gemm.epilogue cimport Epilogue, bind_epilogue, apply_fused_elementwise
from nnrt.kernels.gemm.gemv cimport (
    PACKED_BFLOAT16, PACKED_FLOAT16, PACKED_FLOAT32, GEMV_BLOCK_DEPTH, accumulate_gemv, accumulate_gemv_block,
)
from nnrt.kernels.gemm.panel_pairs cimport multiply_panel_pairs
from nnrt.kernels.gemm.small_m cimport MAX_STREAMED_ROWS, multiply_streamed
from nnrt.kernels.simd.vector cimport FAST_HALF, LANES, REGISTERS, prefetch, vfloat, vload, vsplat
from nnrt.kernels.gemm.microkernel cimport (
    Panel, init_panel, apply_panel_epilogue, multiply_panel, round_up_to_lanes, init_accumulators,
)

FORMATS = {"float32": PACKED_FLOAT32, "bfloat16": PACKED_BFLOAT16} | ({"float16": PACKED_FLOAT16} if FAST_HALF else {})

cdef enum:
    PREFETCH_ROWS = 32  # The prefetch distance, in rows of a panel.


cdef inline void _accumulate_prefetching(vfloat* accumulators, const float* x, const float* weights, index_t k,
                                         index_t end, index_t prefetch_offset) noexcept nogil:
    """Accumulate rows [`k`, `end`) of a panel of two vectors, alternating between two sets of accumulators."""
    cdef int i, j
    while k < end:
        for i in range(2):
            prefetch(weights + (k + i) * 2 * LANES + prefetch_offset)
            for j in range(2):
                accumulators[2 * i + j] = (
                    accumulators[2 * i + j] + vsplat(x[k + i]) * vload(weights + ((k + i) * 2 + j) * LANES)
                )
        k += 2


cdef inline void _accumulate_prefetched_panel(vfloat* accumulators, const PackedGemmParams* params,
                                              index_t offset) noexcept nogil:
    """The last PREFETCH_ROWS rows prefetch the first ones of the next panel in the current order."""
    cdef const float* weights = <const float*>params.operands.b + offset
    cdef const float* x = params.operands.a
    cdef index_t depth = params.operands.depth, end = depth & -2, distance = PREFETCH_ROWS * 2 * LANES
    cdef index_t boundary = max(end - PREFETCH_ROWS, 0)
    cdef int j
    accumulators[2] = accumulators[3] = vsplat(0)
    _accumulate_prefetching(accumulators, x, weights, 0, boundary, distance)
    _accumulate_prefetching(accumulators, x, weights, boundary, end, distance - params.is_reversed * depth * 4 * LANES)
    for j in range(2):
        if end < depth:
            accumulators[j] = accumulators[j] + vsplat(x[end]) * vload(weights + (end * 2 + j) * LANES)
        accumulators[j] = accumulators[j] + accumulators[2 + j]


cdef inline void _accumulate_terms(vfloat* accumulators, const GemmOperands* operands, index_t term_count,
                                   const int32_t* indices, index_t offset, const int format, const int vector_count,
                                   const bint is_k_blocked) noexcept nogil:
    if is_k_blocked:
        accumulate_gemv(
            accumulators, operands.a, 1, term_count, indices, operands.b, offset, vector_count * LANES, LANES, format,
            vector_count,
        )
    else:
        accumulate_gemv_block(
            accumulators, operands.a, 1, term_count, indices, operands.b, offset, vector_count * LANES, LANES, format,
            vector_count,
        )


cdef inline void _multiply_panel(const PackedGemmParams* params, index_t column, index_t column_count, const int format,
                                 const int vector_count, const bint is_k_blocked) noexcept nogil:
    cdef const GemmOperands* operands = &params.operands
    cdef const Epilogue* epilogue = &params.epilogue
    cdef index_t offset = column * operands.depth
    cdef vfloat[8] accumulators
    cdef Panel panel
    init_accumulators(accumulators, epilogue.bias + column, 1, vector_count)
    if params.nonzero_indices:
        _accumulate_terms(
            accumulators, operands, params.nonzero_indices[0], params.nonzero_indices + 1, offset, format, vector_count,
            is_k_blocked,
        )
    elif format == PACKED_FLOAT32 and vector_count == 2 and not is_k_blocked and params.is_prefetched:
        _accumulate_prefetched_panel(accumulators, params, offset)
    else:
        _accumulate_terms(accumulators, operands, operands.depth, NULL, offset, format, vector_count, is_k_blocked)
    panel.column_count = column_count
    bind_epilogue(&panel, epilogue, 0, column)
    apply_panel_epilogue(accumulators, &panel, 0, 1, vector_count)


cdef inline void _multiply_panels(const PackedGemmParams* params, index_t column, index_t column_increment,
                                  index_t start, index_t end, const int format, const bint is_k_blocked) noexcept nogil:
    cdef index_t column_count
    while start <= column < end:
        column_count = min(params.operands.panel_width, end - column)
        if REGISTERS >= 32 and column_count > 3 * LANES:
            _multiply_panel(params, column, column_count, format, 4, is_k_blocked)
        elif column_count > 2 * LANES:
            _multiply_panel(params, column, column_count, format, 3, is_k_blocked)
        elif column_count > LANES:
            _multiply_panel(params, column, column_count, format, 2, is_k_blocked)
        else:
            _multiply_panel(params, column, column_count, format, 1, is_k_blocked)
        column += column_increment


cdef inline index_t _get_first_column(const PackedGemmParams* params, index_t column, index_t end,
                                      index_t* column_increment) noexcept nogil:
    column_increment[0] = params.operands.panel_width
    if params.is_reversed:
        while column + params.operands.panel_width < end:
            column += params.operands.panel_width
        column_increment[0] = -column_increment[0]
    return column


cdef inline void _multiply_columns(const PackedGemmParams* params, index_t start, index_t end,
                                   const bint is_k_blocked) noexcept nogil:
    cdef index_t column_increment, column = _get_first_column(params, start, end, &column_increment)
    if params.operands.format == PACKED_FLOAT32:
        _multiply_panels(params, column, column_increment, start, end, PACKED_FLOAT32, is_k_blocked)
    elif params.operands.format == PACKED_BFLOAT16:
        _multiply_panels(params, column, column_increment, start, end, PACKED_BFLOAT16, is_k_blocked)
    elif FAST_HALF:
        _multiply_panels(params, column, column_increment, start, end, PACKED_FLOAT16, is_k_blocked)
    apply_fused_elementwise(&params.epilogue, 0, 1, start, end - start)


cdef void _run_gemv_large_k(const PackedGemmParams* params, index_t start, index_t end) noexcept nogil:
    """A separate function, because K blocking would increase the register pressure of the common path."""
    _multiply_columns(params, start, end, True)


cdef void _run_gemv(const PackedGemmParams* params, index_t start, index_t end) noexcept nogil:
    if params.operands.depth > GEMV_BLOCK_DEPTH:
        _run_gemv_large_k(params, start, end)
    else:
        _multiply_columns(params, start, end, False)


cdef inline void _find_nonzero_indices(int32_t* nonzero_indices, const float* x, index_t depth) noexcept nogil:
    cdef index_t term_count = 0, k
    for k in range(depth):
        nonzero_indices[1 + term_count] = <int32_t>k
        term_count += (<const int32_t*>x)[k] != 0
    nonzero_indices[0] = <int32_t>term_count


cdef api int gemv_packed_small_n(const PackedGemmParams* params, Context* context) noexcept nogil:
    """GEMV with packed float32 weights; chosen for M = 1 on one thread if N fits a vector and no expression follows."""
    if params.operands.depth > GEMV_BLOCK_DEPTH:
        _run_gemv_large_k(params, 0, params.epilogue.column_count)
    else:
        _multiply_panel(params, 0, params.epilogue.column_count, PACKED_FLOAT32, 1, False)
    return OK


cdef api int gemv_packed(PackedGemmParams* params, Context* context) noexcept nogil:
    """GEMV with packed weights; chosen for M = 1 on one thread."""
    # Alternating the panel order makes each call start with the panels that the previous call left in the cache.
    params.is_reversed ^= 1
    if params.nonzero_indices:
        _find_nonzero_indices(params.nonzero_indices, params.operands.a, params.operands.depth)
    _run_gemv(params, 0, params.epilogue.column_count)
    return OK


cdef api int gemm_packed_small_m(PackedGemmParams* params, Context* context) noexcept nogil:
    """Unblocked GEMM with packed float32 weights; chosen for 2 <= M <= 16 and K <= 512 on one thread."""
    cdef const GemmOperands* operands = &params.operands
    cdef index_t column_count = params.epilogue.column_count, start = 0, column, column_increment
    cdef Panel panel
    params.is_reversed ^= 1
    init_panel(&panel)
    panel.a = operands.a
    panel.a_row_stride = operands.a_row_stride
    panel.a_depth_stride = operands.a_depth_stride
    panel.depth = operands.depth
    if operands.row_count == 2:
        panel.weights = <const float*>operands.b
        start = multiply_panel_pairs(&panel, &params.epilogue, 0, 0, column_count, operands.panel_width)
    column = _get_first_column(params, start, column_count, &column_increment)
    while start <= column < column_count:
        panel.column_count = min(operands.panel_width, column_count - column)
        panel.weights = <const float*>operands.b + column * operands.depth
        panel.weight_stride = round_up_to_lanes(panel.column_count)
        bind_epilogue(&panel, &params.epilogue, 0, column)
        multiply_panel(&panel, operands.row_count)
        column += column_increment
    apply_fused_elementwise(&params.epilogue, 0, operands.row_count, 0, column_count)
    return OK


cdef struct GemvTask:
    const PackedGemmParams* params
    index_t panel_count
    index_t total_tasks


cdef void _run_gemv_task(const void* arguments, index_t task_index, index_t thread) noexcept nogil:
    cdef const GemvTask* task = <const GemvTask*>arguments
    cdef index_t width = task.params.operands.panel_width
    cdef index_t end = min(
        get_task_start(task.panel_count, task_index + 1, task.total_tasks) * width, task.params.epilogue.column_count
    )
    _run_gemv(task.params, get_task_start(task.panel_count, task_index, task.total_tasks) * width, end)


cdef api int gemm_packed(PackedGemmParams* params, Context* context) noexcept nogil:
    """Cache-blocked, multithreaded GEMM with packed weights; the default for constant weights."""
    cdef const GemmOperands* operands = &params.operands
    cdef index_t column_count = params.epilogue.column_count
    if params.is_streamed and 0 < operands.row_count <= MAX_STREAMED_ROWS:
        multiply_streamed(operands, &params.epilogue, context)
        return OK
    if operands.row_count != 1 or operands.a_depth_stride != 1:
        multiply_parallel(operands, &params.epilogue, params.scratch, context)
        return OK
    cdef GemvTask task = GemvTask(params, 0, count_tasks(context, column_count, operands.depth * column_count // 32))
    if task.total_tasks == 1:
        return gemv_packed(params, context)
    if params.nonzero_indices:
        _find_nonzero_indices(params.nonzero_indices, operands.a, operands.depth)
    task.panel_count = (column_count + operands.panel_width - 1) // operands.panel_width
    task.total_tasks = min(task.total_tasks, task.panel_count)
    parallel_for(context, _run_gemv_task, &task, task.total_tasks)
    return OK
