"""The multithreaded kernel for a fused elementwise expression over a batch of matrices."""

from libc.string cimport memcpy

from nnrt.kernels.abi cimport MAX_RANK, Context, index_t
from nnrt.kernels.elementwise.fused cimport BLOCK_COLUMNS, BLOCK_ROWS, MAX_INSTRUCTIONS, Instruction, run_block
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES


cdef struct FusedBatchedArguments:
    index_t batch_count
    index_t rows
    index_t columns
    index_t outer_rank
    index_t instruction_count
    Instruction instructions[1]
    # Trailing data, per outer axis from the innermost: its size, then each instruction's stride along it in bytes.


cdef inline index_t _count_row_blocks(const FusedBatchedArguments* a) noexcept nogil:
    return (a.rows + BLOCK_ROWS - 1) // BLOCK_ROWS


cdef inline index_t _count_column_blocks(const FusedBatchedArguments* a) noexcept nogil:
    return (a.columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS


cdef inline void _advance_operands(const FusedBatchedArguments* a, Instruction* instructions, index_t* indices,
                                   index_t matrix_count) noexcept nogil:
    """Advance each instruction's operand by `matrix_count` matrices. It divides only when an axis index wraps."""
    cdef index_t instruction_count = a.instruction_count, axis = 0, index, i
    cdef const index_t* axis_fields = <const index_t*>&a.instructions[instruction_count]
    while matrix_count and axis < a.outer_rank:
        index, matrix_count = indices[axis] + matrix_count, 0
        if index >= axis_fields[0]:
            matrix_count, index = index // axis_fields[0], index % axis_fields[0]
        for i in range(instruction_count):
            instructions[i].data += (index - indices[axis]) * axis_fields[1 + i]
        indices[axis] = index
        axis, axis_fields = axis + 1, axis_fields + 1 + instruction_count


cdef inline void _run_matrix_blocks(const FusedBatchedArguments* a, const Instruction* instructions, index_t block,
                                    index_t end_block) noexcept nogil:
    cdef index_t column_block_count = _count_column_blocks(a), row, column
    if column_block_count == 1:
        run_block(
            instructions, block * BLOCK_ROWS, min(a.rows, end_block * BLOCK_ROWS) - block * BLOCK_ROWS, 0, a.columns
        )
        return
    for block in range(block, end_block):
        row, column = block // column_block_count * BLOCK_ROWS, block % column_block_count * BLOCK_COLUMNS
        run_block(
            instructions, row, min(a.rows - row, <index_t>BLOCK_ROWS), column,
            min(a.columns - column, <index_t>BLOCK_COLUMNS),
        )


cdef void _run_block_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const FusedBatchedArguments* a = <const FusedBatchedArguments*>arguments
    cdef index_t blocks_per_matrix = _count_row_blocks(a) * _count_column_blocks(a), matrix_advance, axis
    cdef Instruction[MAX_INSTRUCTIONS] instructions
    cdef index_t[MAX_RANK] indices
    if start == end:
        return
    memcpy(instructions, a.instructions, a.instruction_count * sizeof(Instruction))
    for axis in range(a.outer_rank):
        indices[axis] = 0
    matrix_advance = start // blocks_per_matrix
    start, end = start - matrix_advance * blocks_per_matrix, end - matrix_advance * blocks_per_matrix
    while end > 0:
        _advance_operands(a, instructions, indices, matrix_advance)
        _run_matrix_blocks(a, instructions, start, min(end, blocks_per_matrix))
        start, end, matrix_advance = 0, end - blocks_per_matrix, 1


cdef api int fused_elementwise_batched(const FusedBatchedArguments* a, Context* context) noexcept nogil:
    """Evaluate a fused elementwise expression in parallel; chosen for over two collapsed axes, or large outputs."""
    cdef index_t nanoseconds = a.batch_count * a.rows * a.columns * a.instruction_count // (3 * LANES)
    return parallelize_range(
        context, _run_block_range, a, a.batch_count * _count_row_blocks(a) * _count_column_blocks(a), nanoseconds
    )
