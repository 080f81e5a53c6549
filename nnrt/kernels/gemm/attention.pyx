"""Fused attention, softmax(q @ k * scale + mask) @ v, per head and query block, so that the scores stay in cache.

It holds whole rows of scores, so that fused elementwise expressions can apply before and after the softmax.
"""

from libc.math cimport INFINITY
from libc.string cimport memcpy

from nnrt.kernels.abi cimport OK, Context, count_tasks, index_t
from nnrt.kernels.gemm.blocked cimport pack_panel
from nnrt.kernels.elementwise.fused cimport Instruction, run_block
from nnrt.kernels.reduce.loops cimport STORED_EXP, Terms, reduce_block, load_lanes, store_lanes
from nnrt.kernels.gemm.grid cimport AxisPartition, Grid, parallelize_grid
from nnrt.kernels.simd.lanes cimport dot_rows
from nnrt.kernels.gemm.gemv cimport multiply_vector_matrix
from nnrt.kernels.simd.vector cimport (
    LANES, vprefix_mask, vfloat, vlane, vload, vload_part, vmax, vselect, vsplat, vstore,
)
from nnrt.kernels.gemm.microkernel cimport Panel, get_panel_width, init_panel, multiply_panel, round_up_to_lanes
from nnrt.kernels.simd.functions cimport vmax_across

cdef enum:
    QUERY_BLOCK_SIZE = 24     # Queries per block: a multiple of every microkernel's row count.
    MAX_UNPACKED_QUERIES = 3  # Up to this many queries, packing the keys and values costs more than it saves.
    INTERLEAVED_HEADS = 4     # Heads that the unpacked path interleaves, to hide the latency of each stage.
    MAX_INSTRUCTIONS = 32
    QUERIES = 0
    KEYS = 1
    VALUES = 2
    MASK = 3
    OUT = 4
    OPERAND_COUNT = 5

LIMITS = {
    "query_block": QUERY_BLOCK_SIZE,
    "unpacked_queries": MAX_UNPACKED_QUERIES,
    "interleaved_heads": INTERLEAVED_HEADS,
    "instructions": MAX_INSTRUCTIONS,
}


# Strides count elements. The keys are (depth, key_count), contiguous along one axis; the others have contiguous rows.
cdef struct AttentionParams:
    char* data[OPERAND_COUNT]    # The mask may be NULL.
    index_t strides[OPERAND_COUNT]
    index_t key_stride
    index_t query_count
    index_t depth
    index_t key_count
    index_t value_size
    double scale
    float* scratch
    index_t scratch_floats       # For each thread: the scores, then the packed keys and values.
    index_t head_count
    index_t rank
    index_t pre_softmax_instruction_count
    index_t instruction_count
    Instruction instructions[1]  # An instruction whose `data` is `scratch` refers to the scores.
    # Followed, for each batch axis from the innermost, by its size and the byte stride of each operand and instruction.

cdef struct HeadPointers:
    char* data[OPERAND_COUNT + MAX_INSTRUCTIONS]


cdef inline void _locate_head(HeadPointers* head, const AttentionParams* params, index_t head_index) noexcept nogil:
    cdef const index_t* axis = <const index_t*>&params.instructions[params.instruction_count]
    cdef index_t index, i, remaining_axes = params.rank
    memcpy(head.data, params.data, sizeof(params.data))
    for i in range(params.instruction_count):
        head.data[OPERAND_COUNT + i] = params.instructions[i].data
    while remaining_axes:
        remaining_axes -= 1
        index = head_index
        if remaining_axes:
            index, head_index = head_index % axis[0], head_index // axis[0]
        for i in range(OPERAND_COUNT):
            head.data[i] += index * axis[1 + i]
        for i in range(OPERAND_COUNT, OPERAND_COUNT + params.instruction_count):
            head.data[i] += index * axis[1 + i]
        axis += 1 + OPERAND_COUNT + params.instruction_count


cdef inline float* _get_row(const AttentionParams* params, const HeadPointers* head, const int operand,
                            index_t row) noexcept nogil:
    return <float*>head.data[operand] + row * params.strides[operand]


cdef void _evaluate_expression(const AttentionParams* params, const HeadPointers* head, index_t start, index_t end,
                               float* scores, index_t row, index_t row_count) noexcept nogil:
    cdef Instruction[MAX_INSTRUCTIONS] instructions
    cdef index_t i
    for i in range(start, end):
        instructions[i] = params.instructions[i]
        if instructions[i].data == <char*>params.scratch:
            instructions[i].data = <char*>scores
        else:
            instructions[i].data = head.data[OPERAND_COUNT + i] + row * instructions[i].row_stride
    run_block(instructions + start, 0, row_count, 0, params.key_count)


cdef inline void _scale_in_place(float* x, index_t count, float factor) noexcept nogil:
    while count > 0:
        store_lanes(x, load_lanes(x, min(count, <index_t>LANES)) * vsplat(factor), min(count, <index_t>LANES))
        x, count = x + LANES, count - LANES


cdef inline void _evaluate_expression_on_rows(const AttentionParams* params, const HeadPointers* heads, index_t start,
                                              index_t end, float* scores, index_t row, index_t row_count,
                                              const bint is_row_per_head) noexcept nogil:
    cdef index_t i
    for i in range(row_count if is_row_per_head else 1):
        _evaluate_expression(
            params, heads + i, start, end, scores + i * round_up_to_lanes(params.key_count), row,
            1 if is_row_per_head else row_count,
        )


cdef inline void _apply_softmax(const AttentionParams* params, const HeadPointers* heads, float* scores, float* factors,
                                index_t row, index_t row_count, const bint is_row_per_head) noexcept nogil:
    """Exponentiate rows of scores in place, and store their normalization factors in `factors`.

    The caller applies the factors to the output, which is cheaper. With `is_row_per_head`, the rows belong to one query
    in several heads; otherwise, to several queries in one head.
    """
    cdef index_t key_count = params.key_count, stride = round_up_to_lanes(key_count), i, j
    cdef vfloat max_score, exponential_sum
    cdef float* row_values
    if params.pre_softmax_instruction_count:
        _evaluate_expression_on_rows(
            params, heads, 0, params.pre_softmax_instruction_count, scores, row, row_count, is_row_per_head
        )
    for i in range(row_count if key_count else 0):
        row_values = scores + i * stride
        if key_count != stride:  # Padding lanes get a weight of zero.
            max_score = vselect(
                vprefix_mask(key_count & (LANES - 1)), vload(row_values + stride - LANES), vsplat(-INFINITY)
            )
            vstore(row_values + stride - LANES, max_score)
        max_score = vload(row_values + stride - LANES)
        for j in range(stride // LANES - 1):
            max_score = vmax(max_score, vload(row_values + j * LANES))
        factors[i] = vlane(vmax_across(max_score), 0)
    for i in range(row_count):
        row_values = scores + i * stride
        exponential_sum = reduce_block(STORED_EXP, Terms(row_values, NULL, row_values), 0, stride, vsplat(factors[i]))
        factors[i] = <float>1 / vlane(exponential_sum, 0) if key_count else 1
    if params.instruction_count > params.pre_softmax_instruction_count:
        for i in range(row_count):
            _scale_in_place(scores + i * stride, stride, factors[i])
            factors[i] = 1
        _evaluate_expression_on_rows(
            params, heads, params.pre_softmax_instruction_count, params.instruction_count, scores, row, row_count,
            is_row_per_head,
        )


cdef inline void _score_keys(const AttentionParams* params, const HeadPointers* head, float* scores, index_t row,
                             index_t key, index_t count, const int group_size) noexcept nogil:
    cdef const float* keys = <const float*>head.data[KEYS] + key * params.key_stride
    cdef vfloat x = dot_rows(
        keys, params.key_stride, count, _get_row(params, head, QUERIES, row), params.depth, group_size
    )
    x = x * vsplat(<float>params.scale)
    if params.data[MASK]:
        x = x + vload_part(_get_row(params, head, MASK, row) + key, count)
    vstore(scores + key, x)


cdef inline void _score_row(const AttentionParams* params, const HeadPointers* head, float* scores,
                            index_t row) noexcept nogil:
    cdef index_t key = 0, end = params.key_count
    while key + LANES <= end:
        _score_keys(params, head, scores, row, key, LANES, LANES)
        key += LANES
    if end - key > LANES // 2:
        _score_keys(params, head, scores, row, key, end - key, LANES)
    elif key < end:
        _score_keys(params, head, scores, row, key, end - key, LANES // 2)


cdef void _combine_values(const AttentionParams* params, const HeadPointers* head, const float* weights, index_t row,
                          float factor) noexcept nogil:
    multiply_vector_matrix(
        _get_row(params, head, OUT, row), weights, 1, _get_row(params, head, VALUES, 0), params.strides[VALUES],
        params.key_count, params.value_size, factor,
    )


cdef void _pack_matrix(float* packed, const char* matrix, index_t depth, index_t column_count, index_t depth_stride,
                       index_t column_stride) noexcept nogil:
    cdef index_t column = 0, count
    while column < column_count:
        count = min(column_count - column, get_panel_width())
        pack_panel(
            packed + column * depth, <const float*>matrix + column * column_stride, depth, count, depth_stride,
            column_stride,
        )
        column += count


cdef void _multiply_packed(Panel* panel, index_t row_count, const float* packed, index_t column_count) noexcept nogil:
    while column_count > 0:
        panel.column_count = min(column_count, get_panel_width())
        panel.weights = packed
        panel.weight_stride = round_up_to_lanes(panel.column_count)
        multiply_panel(panel, row_count)
        packed = packed + panel.column_count * panel.depth
        column_count = column_count - panel.column_count
        panel.out = panel.out + panel.column_count
        if panel.residual:
            panel.residual += panel.column_count


cdef void _attend_to_query_block(const AttentionParams* params, const HeadPointers* head, float* scores,
                                 const float* keys, const float* values, index_t row, index_t row_count) noexcept nogil:
    cdef float[QUERY_BLOCK_SIZE] factors
    cdef Panel panel
    cdef index_t i
    init_panel(&panel)
    panel.a = _get_row(params, head, QUERIES, row)
    panel.a_row_stride = params.strides[QUERIES]
    panel.depth = params.depth
    panel.out, panel.out_stride = scores, round_up_to_lanes(params.key_count)
    if params.data[MASK]:
        panel.residual, panel.residual_stride = _get_row(params, head, MASK, row), params.strides[MASK]
    _multiply_packed(&panel, row_count, keys, params.key_count)
    _apply_softmax(params, head, scores, factors, row, row_count, False)
    panel.a = scores
    panel.a_row_stride = round_up_to_lanes(params.key_count)
    panel.depth = params.key_count
    panel.residual = NULL
    panel.out, panel.out_stride = _get_row(params, head, OUT, row), params.strides[OUT]
    _multiply_packed(&panel, row_count, values, params.value_size)
    for i in range(row_count):
        _scale_in_place(_get_row(params, head, OUT, row + i), params.value_size, factors[i])


cdef void _run_packed(const void* arguments, index_t start, index_t end, index_t head_index, index_t end_head,
                      index_t thread) noexcept nogil:
    cdef const AttentionParams* params = <const AttentionParams*>arguments
    cdef float* scores = params.scratch + thread * params.scratch_floats
    cdef float* keys = scores + QUERY_BLOCK_SIZE * round_up_to_lanes(params.key_count)
    cdef float* values = keys + params.depth * round_up_to_lanes(params.key_count)
    cdef char* packed_keys = NULL  # Consecutive heads may share keys and values.
    cdef char* packed_values = NULL
    cdef HeadPointers head
    cdef index_t row
    while head_index < end_head:
        _locate_head(&head, params, head_index)
        if head.data[KEYS] != packed_keys:
            _pack_matrix(keys, head.data[KEYS], params.depth, params.key_count, params.strides[KEYS], params.key_stride)
            if params.scale != 1:
                _scale_in_place(keys, params.depth * round_up_to_lanes(params.key_count), <float>params.scale)
        if head.data[VALUES] != packed_values:
            _pack_matrix(values, head.data[VALUES], params.key_count, params.value_size, params.strides[VALUES], 1)
        packed_keys, packed_values, row = head.data[KEYS], head.data[VALUES], start
        while row < end:
            _attend_to_query_block(params, &head, scores, keys, values, row, min(end - row, <index_t>QUERY_BLOCK_SIZE))
            row += QUERY_BLOCK_SIZE
        head_index += 1


cdef void _run_unpacked(const void* arguments, index_t start, index_t end, index_t head_index, index_t end_head,
                        index_t thread) noexcept nogil:
    cdef const AttentionParams* params = <const AttentionParams*>arguments
    cdef float* scores = params.scratch + thread * params.scratch_floats
    cdef HeadPointers[INTERLEAVED_HEADS] heads
    cdef float[INTERLEAVED_HEADS] factors
    cdef index_t row, count, i
    while head_index < end_head:
        count = min(end_head - head_index, <index_t>INTERLEAVED_HEADS)
        for i in range(count):
            _locate_head(&heads[i], params, head_index + i)
        for row in range(start, end):
            for i in range(count):
                _score_row(params, &heads[i], scores + i * round_up_to_lanes(params.key_count), row)
            _apply_softmax(params, heads, scores, factors, row, count, True)
            for i in range(count):
                _combine_values(params, &heads[i], scores + i * round_up_to_lanes(params.key_count), row, factors[i])
        head_index += count


cdef api int attention_fused(const AttentionParams* params, Context* context) noexcept nogil:
    """Computes softmax(q @ k * scale + mask) @ v in blocks; chosen for fused expressions or few keys."""
    cdef Grid grid = Grid(
        _run_packed, params, AxisPartition(params.query_count, QUERY_BLOCK_SIZE, 1),
        AxisPartition(params.head_count, 1, 1),
    )
    cdef index_t estimated_ns = (
        params.head_count * (params.query_count + 4) * params.key_count * (params.depth + params.value_size + 20)
        // (7 * LANES)
    )
    if params.query_count <= MAX_UNPACKED_QUERIES and params.strides[KEYS] == 1:
        grid.function = _run_unpacked
    if params.query_count:
        parallelize_grid(
            context, &grid, count_tasks(context, params.head_count * params.query_count, estimated_ns), False
        )
    return OK
