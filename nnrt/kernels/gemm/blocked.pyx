"""Cache-blocked, multithreaded float32 GEMM whose results do not depend on the thread count.

A row block of A stays in L2 while the panels of B stream past it; each panel is prefetched during the previous one.
The K blocking depends only on K, so the summation order is the same for every partition of M and N.
"""

from nnrt.kernels.abi cimport count_tasks
from nnrt.kernels.gemm.epilogue cimport bind_epilogue, apply_fused_elementwise
from nnrt.kernels.gemm.grid cimport AxisPartition, Grid, get_even_block_size, parallelize_grid
from nnrt.kernels.simd.lanes cimport load_transposed
from nnrt.kernels.gemm.gemv cimport (
    QUANTIZED_WEIGHTS, PACKED_BFLOAT16, PACKED_FLOAT16, PACKED_FLOAT32, STRIDED, load_weights,
)
from nnrt.kernels.simd.vector cimport LANES, vfloat, vload_part, vstore
from nnrt.kernels.gemm.microkernel cimport Panel, init_panel, configure_depth_block, multiply_panel, round_up_to_lanes
from nnrt.kernels.quantized.weight_format cimport QPANEL_WIDTH, QuantizedWeights, locate_weights, dequantize_panel

SCRATCH_BYTES = SCRATCH_FLOATS * sizeof(float)
MAX_UNBLOCKED_DEPTH = BLOCK_DEPTH

cdef enum:
    L2_BLOCK_FLOATS = 80 * 1024  # The L2 budget for a row block of A and its outputs.
    ROW_GRANULARITY = 24         # A multiple of every microkernel's row count.
    MAX_UNPACKED_ROWS = 24       # Up to this M, reading strided weights in place is faster than packing them.


cdef void pack_panel(float* panel, const float* b, index_t depth, index_t column_count, index_t depth_stride,
                     index_t column_stride) noexcept nogil:
    cdef vfloat[LANES] block
    cdef index_t width = round_up_to_lanes(column_count), vector, column, lane_count, k, i
    for vector in range(width // LANES):
        column = vector * LANES
        lane_count = min(column_count - column, <index_t>LANES)
        if column_stride == 1:
            for k in range(depth):
                vstore(panel + k * width + column, vload_part(b + k * depth_stride + column, lane_count))
        elif depth_stride == 1:
            k = 0
            while k < depth:
                load_transposed(
                    block, b + column * column_stride + k, column_stride, lane_count, min(depth - k, <index_t>LANES)
                )
                for i in range(LANES):
                    if k + i < depth:
                        vstore(panel + (k + i) * width + column, block[i])
                k += LANES
        else:
            for k in range(depth):
                for i in range(LANES):
                    panel[k * width + column + i] = (
                        b[k * depth_stride + (column + i) * column_stride] if i < lane_count else 0
                    )


cdef inline void _widen_weights(float* panel, const void* weights, index_t offset, index_t count,
                                const int format) noexcept nogil:
    cdef index_t i
    for i in range(count // LANES):
        vstore(panel + i * LANES, load_weights(weights, offset + i * LANES, format))


cdef inline void _prepare_weights(Panel* panel, const GemmOperands* operands, index_t row_count, index_t k,
                                  index_t column, float* scratch) noexcept nogil:
    cdef index_t offset = column * operands.depth + k * round_up_to_lanes(panel.column_count)
    panel.weights, panel.weight_stride = scratch, round_up_to_lanes(panel.column_count)
    if operands.format == PACKED_FLOAT32:
        panel.weights = <const float*>operands.b + offset
    elif operands.format == PACKED_FLOAT16:
        _widen_weights(scratch, operands.b, offset, panel.depth * panel.weight_stride, PACKED_FLOAT16)
    elif operands.format == PACKED_BFLOAT16:
        _widen_weights(scratch, operands.b, offset, panel.depth * panel.weight_stride, PACKED_BFLOAT16)
    elif operands.format == QUANTIZED_WEIGHTS:
        panel.weight_stride = QPANEL_WIDTH
        dequantize_panel(scratch, <const QuantizedWeights*>operands.b, column // QPANEL_WIDTH, k, panel.depth)
    elif (
        operands.b_column_stride == 1 and panel.column_count == panel.weight_stride
        and (row_count <= MAX_UNPACKED_ROWS or operands.b_depth_stride == panel.column_count)
    ):
        panel.weights = <const float*>operands.b + k * operands.b_depth_stride + column
        panel.weight_stride = operands.b_depth_stride
    else:
        offset = k * operands.b_depth_stride + column * operands.b_column_stride
        pack_panel(
            scratch, <const float*>operands.b + offset, panel.depth, panel.column_count, operands.b_depth_stride,
            operands.b_column_stride,
        )


cdef inline void _set_prefetch_range(Panel* panel, const GemmOperands* operands, index_t k,
                                     index_t column) noexcept nogil:
    """Make `panel` prefetch the weights that start at row `k` and column `column` of B."""
    cdef const QuantizedWeights* quantized = <const QuantizedWeights*>operands.b
    cdef index_t element_size = 4 if operands.format == PACKED_FLOAT32 else 2
    if operands.format == QUANTIZED_WEIGHTS:
        panel.prefetch_address = locate_weights(quantized, column // QPANEL_WIDTH, k, quantized.bits)
        panel.prefetch_bytes = panel.depth * QPANEL_WIDTH * quantized.bits // 8
    elif operands.format != STRIDED:
        panel.prefetch_address = (
            <const char*>operands.b + (column * operands.depth + k * operands.panel_width) * element_size
        )
        panel.prefetch_bytes = panel.depth * operands.panel_width * element_size


cdef void _multiply_rows(const GemmOperands* operands, const Epilogue* epilogue, index_t row, index_t row_count,
                         index_t start_column, index_t end_column, index_t block_depth, float* scratch) noexcept nogil:
    cdef Panel panel
    cdef index_t k = 0, column
    init_panel(&panel)
    panel.a_row_stride, panel.a_depth_stride = operands.a_row_stride, operands.a_depth_stride
    while True:
        panel.a = operands.a + row * operands.a_row_stride + k * operands.a_depth_stride
        panel.depth = min(block_depth, operands.depth - k)
        column = start_column
        while column < end_column:
            panel.column_count = min(operands.panel_width, end_column - column)
            _prepare_weights(&panel, operands, row_count, k, column, scratch)
            if column + operands.panel_width < end_column:
                _set_prefetch_range(&panel, operands, k, column + operands.panel_width)
            else:
                _set_prefetch_range(&panel, operands, k + panel.depth, start_column)
            bind_epilogue(&panel, epilogue, row, column)
            configure_depth_block(&panel, k == 0, k + panel.depth == operands.depth)
            multiply_panel(&panel, row_count)
            if k + panel.depth == operands.depth:
                apply_fused_elementwise(epilogue, row, row_count, column, panel.column_count)
            column += operands.panel_width
        k += panel.depth
        if k == operands.depth:
            return


cdef void _multiply_block(const GemmOperands* operands, const Epilogue* epilogue, index_t row, index_t end_row,
                          index_t start_column, index_t end_column, float* scratch) noexcept nogil:
    cdef index_t depth = get_even_block_size(operands.depth, BLOCK_DEPTH, LANES), row_count = end_row - row
    if row_count * (depth + 4 * operands.panel_width) > L2_BLOCK_FLOATS:
        row_count = get_even_block_size(row_count, L2_BLOCK_FLOATS // (depth + operands.panel_width), ROW_GRANULARITY)
    while row < end_row:
        _multiply_rows(operands, epilogue, row, min(row_count, end_row - row), start_column, end_column, depth, scratch)
        row += row_count


cdef void multiply_serial(const GemmOperands* operands, const Epilogue* epilogue, float* scratch) noexcept nogil:
    _multiply_block(operands, epilogue, 0, operands.row_count, 0, epilogue.column_count, scratch)


cdef struct BlockedGemmTask:
    const GemmOperands* operands
    const Epilogue* epilogue
    float* scratch


cdef void _run_block(const void* arguments, index_t row, index_t end_row, index_t column, index_t end_column,
                     index_t thread) noexcept nogil:
    cdef const BlockedGemmTask* task = <const BlockedGemmTask*>arguments
    _multiply_block(
        task.operands, task.epilogue, row, end_row, column, end_column, task.scratch + thread * SCRATCH_FLOATS
    )


cdef void multiply_parallel(const GemmOperands* operands, const Epilogue* epilogue, float* scratch,
                            Context* context) noexcept nogil:
    cdef index_t total_tasks = count_tasks(
        context, operands.row_count * epilogue.column_count,
        (operands.row_count + 2) * (operands.depth + 8) * epilogue.column_count // (7 * LANES),
    )
    cdef BlockedGemmTask task = BlockedGemmTask(operands, epilogue, scratch)
    cdef Grid grid = Grid(
        _run_block, &task, AxisPartition(operands.row_count, ROW_GRANULARITY, 1),
        AxisPartition(epilogue.column_count, operands.panel_width, 1),
    )
    # The larger of M and N is partitioned first, so that each thread reads only a part of the larger operand.
    parallelize_grid(context, &grid, total_tasks, operands.row_count >= epilogue.column_count)
