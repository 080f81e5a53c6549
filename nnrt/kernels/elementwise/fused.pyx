"""Kernels that evaluate a fused float32 elementwise expression over a matrix, in one pass over memory.

The matrix is covered with register tiles. A horizontal tile is consecutive vectors of one row. A vertical tile, for
short rows, is one vector from each of several consecutive rows.
"""

from nnrt.kernels.abi cimport OK, Context, count_min_tasks, index_t
from nnrt.kernels.elementwise.fused_conversion cimport load_integers
from nnrt.kernels.elementwise.fused_interpreter cimport MAX_TILE_VECTORS, run_tile
from nnrt.kernels.elementwise.gated_activations cimport apply_gated_activation
from nnrt.kernels.elementwise.generic cimport Function
from nnrt.kernels.gemm.grid cimport AxisPartition, Grid, parallelize_grid
from nnrt.kernels.simd.vector cimport LANES, vfloat, vsplat, vstore


cdef inline void _run_tiles(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                            index_t column_end, bint is_vertical, int vector_count,
                            index_t fixed_lane_count) noexcept nogil:
    """Run a block that tiles of one shape cover exactly. If `fixed_lane_count` is 0, a row's last vector is masked."""
    cdef vfloat[MAX_NODES * MAX_TILE_VECTORS] spill_slots
    cdef index_t start, lane_count
    while row < row_end:
        start = column
        while start < column_end:
            lane_count = fixed_lane_count if fixed_lane_count else min(column_end - start, <index_t>LANES)
            run_tile(
                instructions, spill_slots, row, start, lane_count, fixed_lane_count != 0, is_vertical, vector_count
            )
            start += LANES if is_vertical else vector_count * LANES
        row += vector_count if is_vertical else 1


cdef void _run_horizontal_8(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                            index_t column_end) noexcept nogil:
    _run_tiles(instructions, row, row_end, column, column_end, False, 8, LANES)


cdef void _run_horizontal_4(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                            index_t column_end) noexcept nogil:
    _run_tiles(instructions, row, row_end, column, column_end, False, 4, LANES)


cdef void _run_horizontal_2(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                            index_t column_end) noexcept nogil:
    _run_tiles(instructions, row, row_end, column, column_end, False, 2, LANES)


cdef void _run_vertical_8_full(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                               index_t column_end) noexcept nogil:
    _run_tiles(instructions, row, row_end, column, column_end, True, 8, LANES)


cdef inline void _run_vertical_8_with_tail(const Instruction* instructions, index_t row, index_t row_end,
                                           index_t column, index_t column_end, index_t fixed_lane_count) noexcept nogil:
    """Run rows that end in a partial vector. The full vectors before it need no mask."""
    cdef index_t tail_column = column_end - (column_end - column) % LANES
    while row < row_end:
        if column < tail_column:
            _run_vertical_8_full(instructions, row, row + 8, column, tail_column)
        _run_tiles(instructions, row, row + 8, tail_column, column_end, True, 8, fixed_lane_count)
        row += 8


cdef void _run_vertical_8_masked(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                                 index_t column_end) noexcept nogil:
    _run_vertical_8_with_tail(instructions, row, row_end, column, column_end, 0)


cdef void _run_vertical_8_half(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                               index_t column_end) noexcept nogil:
    """Run rows with an 8-lane tail. A masked access would overlap the next row and stall on its store."""
    _run_vertical_8_with_tail(instructions, row, row_end, column, column_end, 8)


cdef void _run_vertical_4(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                          index_t column_end) noexcept nogil:
    _run_tiles(instructions, row, row_end, column, column_end, True, 4, 0)


cdef void _run_vertical_2(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                          index_t column_end) noexcept nogil:
    _run_tiles(instructions, row, row_end, column, column_end, True, 2, 0)


cdef void _run_vertical_1(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                          index_t column_end) noexcept nogil:
    _run_tiles(instructions, row, row_end, column, column_end, True, 1, 0)


cdef inline bint _is_gated_activation(const Instruction* instructions) noexcept nogil:
    """Whether the expression is one SiLU, GELU or ELU between contiguous float32 operands."""
    return (
        instructions[1].opcode == CALL and instructions[1].slot >= Function.SILU and instructions[2].opcode == STORE
        and instructions[3].opcode == END and instructions[0].mode == instructions[2].mode == CONTIGUOUS
    )


cdef inline float* _locate_element(const Instruction* instruction, index_t row, index_t column) noexcept nogil:
    return <float*>(instruction.data + row * instruction.row_stride) + column


cdef inline bint _is_dequantization(const Instruction* instructions) noexcept nogil:
    """Whether the expression applies two affine functions to contiguous integers, and stores contiguous float32."""
    return (
        instructions[0].mode == INTEGERS and instructions[1].opcode == instructions[2].opcode == AFFINE
        and instructions[3].opcode == STORE and instructions[3].mode == CONTIGUOUS and instructions[4].opcode == END
    )


cdef void _dequantize_block(const Instruction* instructions, index_t row, index_t row_end, index_t column,
                            index_t column_end) noexcept nogil:
    """Run an expression that `_is_dequantization` on whole tiles of MAX_TILE_VECTORS, without the interpreter."""
    cdef Instruction source = instructions[0], first = instructions[1], second = instructions[2]
    cdef Instruction target = instructions[3]
    cdef vfloat[MAX_TILE_VECTORS] x
    cdef index_t start
    cdef int j
    for row in range(row, row_end):
        start = column
        while start < column_end:
            load_integers(x, MAX_TILE_VECTORS, source.storage_type,
                          source.data + row * source.row_stride + start * source.column_stride,
                          LANES * source.column_stride)
            for j in range(MAX_TILE_VECTORS):
                x[j] = x[j] * vsplat(first.first_immediate) + vsplat(first.second_immediate)
                x[j] = x[j] * vsplat(second.first_immediate) + vsplat(second.second_immediate)
                vstore(_locate_element(&target, row, start + j * LANES), x[j])
            start += MAX_TILE_VECTORS * LANES


cdef inline void _run_block(const Instruction* instructions, index_t row, index_t rows, index_t column,
                            index_t columns) noexcept nogil:
    """Cover the block greedily with the largest tiles that fit the remaining rows and columns."""
    cdef index_t row_end = row + rows, column_end = column + columns
    if _is_gated_activation(instructions):
        apply_gated_activation(
            instructions[1].slot, _locate_element(instructions + 2, row, column), instructions[2].row_stride >> 2,
            _locate_element(instructions, row, column), instructions.row_stride >> 2, rows, columns,
        )
        return
    if columns >= 8 * LANES:
        if _is_dequantization(instructions):
            _dequantize_block(instructions, row, row_end, column, column + (columns & -8 * LANES))
        else:
            _run_horizontal_8(instructions, row, row_end, column, column + (columns & -8 * LANES))
        column += columns & -8 * LANES
        if column == column_end:
            return
    if rows >= 8:
        if columns % LANES == 0:
            _run_vertical_8_full(instructions, row, row + (rows & -8), column, column_end)
        elif columns % LANES == 8:
            _run_vertical_8_half(instructions, row, row + (rows & -8), column, column_end)
        else:
            _run_vertical_8_masked(instructions, row, row + (rows & -8), column, column_end)
        row += rows & -8
        if row == row_end:
            return
    if rows & 4:
        _run_vertical_4(instructions, row, row + 4, column, column_end)
        row += 4
    if columns & 4 * LANES:
        _run_horizontal_4(instructions, row, row_end, column, column + 4 * LANES)
        column += 4 * LANES
    if columns & 2 * LANES:
        _run_horizontal_2(instructions, row, row_end, column, column + 2 * LANES)
        column += 2 * LANES
    if column == column_end:
        return
    if rows & 2:
        _run_vertical_2(instructions, row, row + 2, column, column_end)
    if rows & 1:
        _run_vertical_1(instructions, row_end - 1, row_end, column, column_end)


cdef void run_block(const Instruction* instructions, index_t row, index_t rows, index_t column,
                    index_t columns) noexcept nogil:
    _run_block(instructions, row, rows, column, columns)


cdef struct FusedVectorArguments:
    index_t columns
    Instruction instructions[1]


cdef inline int _run_single_vector(const Instruction* instructions, index_t columns,
                                   bint has_fixed_count) noexcept nogil:
    cdef vfloat[MAX_NODES] spill_slots
    run_tile(instructions, spill_slots, 0, 0, min(columns, <index_t>LANES), has_fixed_count, True, 1)
    return OK


cdef api int fused_elementwise_vector(const FusedVectorArguments* a, Context* context) noexcept nogil:
    """Evaluate a fused elementwise expression on one row of 1 to LANES elements that no fixed-size variant covers."""
    return _run_single_vector(a.instructions, a.columns, False)


cdef api int fused_elementwise_vector_1(const FusedVectorArguments* a, Context* context) noexcept nogil:
    """Evaluate a fused elementwise expression without masks; chosen for exactly 1 element."""
    return _run_single_vector(a.instructions, 1, True)


cdef api int fused_elementwise_vector_2(const FusedVectorArguments* a, Context* context) noexcept nogil:
    """Evaluate a fused elementwise expression without masks; chosen for one row of 2 elements."""
    return _run_single_vector(a.instructions, 2, True)


cdef api int fused_elementwise_vector_4(const FusedVectorArguments* a, Context* context) noexcept nogil:
    """Evaluate a fused elementwise expression without masks; chosen for one row of 4 elements."""
    return _run_single_vector(a.instructions, 4, True)


cdef api int fused_elementwise_vector_8(const FusedVectorArguments* a, Context* context) noexcept nogil:
    """Evaluate a fused elementwise expression without masks; chosen for one row of 8 elements, if LANES >= 8."""
    return _run_single_vector(a.instructions, 8, True)


cdef api int fused_elementwise_vector_16(const FusedVectorArguments* a, Context* context) noexcept nogil:
    """Evaluate a fused elementwise expression without masks; chosen for one row of 16 elements, if LANES is 16."""
    return _run_single_vector(a.instructions, 16, True)


cdef struct FusedMatrixArguments:
    index_t rows
    index_t columns
    Instruction instructions[1]


cdef void _run_grid_task(const void* instructions, index_t row, index_t end_row, index_t column, index_t end_column,
                         index_t thread) noexcept nogil:
    run_block(<const Instruction*>instructions, row, end_row - row, column, end_column - column)


cdef api int fused_elementwise_matrix(const FusedMatrixArguments* a, Context* context) noexcept nogil:
    """Evaluate a fused elementwise expression on a matrix; chosen for one thread, or too little work to parallelize."""
    cdef index_t min_task_count = count_min_tasks(a.rows * a.columns)  # Assumes 1 ns per element.
    cdef Grid grid
    if min_task_count > 1:
        grid = Grid(
            _run_grid_task, &a.instructions[0], AxisPartition(a.rows, BLOCK_ROWS, 1),
            AxisPartition(a.columns, BLOCK_COLUMNS, 1),
        )
        parallelize_grid(context, &grid, min_task_count, True)
    else:
        _run_block(a.instructions, 0, a.rows, 0, a.columns)
    return OK
