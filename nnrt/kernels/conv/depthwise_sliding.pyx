"""Depthwise convolution for 3x3, 5x5 and 7x7 windows, with the weights in registers while the window slides.

Each input is loaded once and added to every accumulator whose window contains it. All input rows share one offset, so
padding rows point to a row of zeros in the scratch.
"""

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.conv.window cimport (
    WindowAxis, OutputBlock, WindowParams, store_activated_vectors, get_input_row, load_lanes, get_window_start,
    store_lanes,
)
from nnrt.kernels.simd.vector cimport LANES, REGISTERS, make_opaque, vfloat, vload, vsplat, vstore
from nnrt.kernels.simd.functions cimport vclamp


cdef enum:
    MAX_TAPS = 7
    MAX_HEIGHT = 4


# A few rows of a block, restricted to the columns of one dilation phase.
cdef struct RowSet:
    const float* input_rows[MAX_TAPS]  # The input rows.
    index_t masks[MAX_TAPS]            # ANDed with the channel offset in each input row: 0 for a padding row.
    index_t first                      # [first, end) are the output positions in the first row.
    index_t end
    index_t x                          # The first input column.
    index_t first_channel

cdef struct SlidingState:
    vfloat weights[MAX_TAPS][MAX_TAPS]
    vfloat accumulators[MAX_TAPS][MAX_HEIGHT]  # For the output columns in progress.
    const float* input_rows[MAX_TAPS]
    index_t offset                             # The offset of the next input in each row.
    index_t offset_stride
    index_t end                                # The offset at which the right padding starts.


cdef inline void _add_input(SlidingState* state, const int input_index, const int tap, index_t lanes, const int taps,
                            const int stride, const int height) noexcept nogil:
    """Accumulate one input, which lies under window column `tap` of the next output to be completed."""
    cdef vfloat x, weight
    cdef int row, lookahead
    if input_index < (height - 1) * stride + taps:
        x = load_lanes(state.input_rows[input_index] + state.offset, lanes)
        for row in range(height):
            if 0 <= input_index - row * stride < taps:
                for lookahead in range(tap // stride + 1):
                    weight = state.weights[input_index - row * stride][tap - lookahead * stride]
                    state.accumulators[lookahead][row] = state.accumulators[lookahead][row] + x * weight


cdef inline void _add_column(SlidingState* state, const int tap, index_t lanes, const int taps, const int stride,
                             const int height) noexcept nogil:
    if <size_t>state.offset < <size_t>state.end:  # Unrolled by hand: the compiler does not unroll this loop.
        _add_input(state, 0, tap, lanes, taps, stride, height)
        _add_input(state, 1, tap, lanes, taps, stride, height)
        _add_input(state, 2, tap, lanes, taps, stride, height)
        _add_input(state, 3, tap, lanes, taps, stride, height)
        _add_input(state, 4, tap, lanes, taps, stride, height)
        _add_input(state, 5, tap, lanes, taps, stride, height)
        _add_input(state, 6, tap, lanes, taps, stride, height)
    state.offset = make_opaque(state.offset + state.offset_stride)


cdef inline void _convolve_channel_vector(const WindowParams* params, const Epilogue* epilogue, const RowSet* row_set,
                                          index_t channel, index_t lanes, const bint is_clamp_only, const int taps,
                                          const int stride, const int height) noexcept nogil:
    """Compute the output positions of `row_set` for one vector of channels."""
    cdef SlidingState state
    cdef const float* weights = params.weights + channel * taps * taps
    cdef index_t dilation = params.columns.dilation, width = params.columns.output_size, first = row_set.first
    cdef index_t end = row_set.end
    cdef int pending_count = (taps - 1) // stride, i, j
    cdef index_t position = first - pending_count * dilation, pitch = width * epilogue.column_count, offset
    cdef vfloat bias = vload(epilogue.bias + channel)
    for i in range(taps):
        for j in range(taps):
            state.weights[i][j] = vload(weights + (i * taps + j) * LANES)
    for i in range((height - 1) * stride + taps):
        state.input_rows[i] = <const float*>make_opaque(<index_t>(row_set.input_rows[i] + (channel & row_set.masks[i])))
    state.offset = row_set.x * params.columns.memory_stride
    state.offset_stride = dilation * params.columns.memory_stride
    state.end = params.columns.input_size * params.columns.memory_stride
    for j in range(pending_count + 1):
        for i in range(height):
            state.accumulators[j][i] = bias
    while position < end:
        _add_column(&state, taps - stride, lanes, taps, stride, height)
        if stride == 2:
            _add_column(&state, taps - 1, lanes, taps, stride, height)
        if position >= first and is_clamp_only:
            offset = position * epilogue.column_count + channel
            for i in range(height):
                store_lanes(
                    epilogue.out + offset,
                    vclamp(state.accumulators[0][i], vsplat(epilogue.clamp_min), vsplat(epilogue.clamp_max)), lanes,
                )
                offset = make_opaque(offset + pitch)
        elif position >= first:
            store_activated_vectors(epilogue, state.accumulators[0], position, width, channel, lanes, height)
        for i in range(height):
            for j in range(pending_count):
                state.accumulators[j][i] = state.accumulators[j + 1][i]
            state.accumulators[pending_count][i] = bias
        position = make_opaque(position + dilation)


cdef inline void _convolve_row_set(const WindowParams* params, const Epilogue* epilogue, const RowSet* row_set,
                                   const bint is_clamp_only, const int taps, const int stride,
                                   const int height) noexcept nogil:
    cdef index_t channel = row_set.first_channel
    while channel + LANES <= epilogue.column_count:
        _convolve_channel_vector(params, epilogue, row_set, channel, LANES, is_clamp_only, taps, stride, height)
        channel += LANES
    if channel < epilogue.column_count:
        _convolve_channel_vector(
            params, epilogue, row_set, channel, epilogue.column_count & (LANES - 1), is_clamp_only, taps, stride, height
        )


cdef void clear_padding_row(float* row, const WindowAxis* columns, index_t x, index_t end_column) noexcept nogil:
    cdef index_t end = min(
        get_window_start(columns, end_column - 1) + (columns.taps - 1) * columns.dilation + 1, columns.input_size,
    )
    while x < end:
        if x >= 0:
            vstore(row + x * columns.memory_stride, vsplat(0))
        x += columns.dilation


cdef void _init_row_set(RowSet* row_set, const WindowParams* params, const OutputBlock* block, index_t row,
                        index_t phase, index_t input_row_count) noexcept nogil:
    cdef index_t taps = params.columns.taps, stride = params.columns.stride, dilation = params.columns.dilation, i, y
    row_set.first = block.first_position + row * params.columns.output_size + phase
    row_set.end = row_set.first - phase + block.column_count
    row_set.x = get_window_start(&params.columns, block.column + phase - (taps - 1) // stride * dilation)
    row_set.x += (taps - stride) * dilation
    for i in range(input_row_count):
        y = get_window_start(&params.rows, block.row + row) + i * params.rows.dilation
        row_set.masks[i] = -(0 <= y < params.rows.input_size)
        row_set.input_rows[i] = get_input_row(params, block, y) if row_set.masks[i] else <const float*>block.scratch
    if not (row_set.masks[0] and row_set.masks[input_row_count - 1]):
        clear_padding_row(<float*>block.scratch, &params.columns, row_set.x, block.column + block.column_count)


cdef inline index_t _convolve_rows(const WindowParams* params, const OutputBlock* block, index_t row,
                                   index_t first_channel, const int taps, const int stride,
                                   const int height) noexcept nogil:
    """Compute rows from `row` on in groups of `height`, and return the first row that remains."""
    cdef Epilogue epilogue = block.epilogue[0]
    cdef RowSet row_set
    cdef index_t phase
    row_set.first_channel = first_channel
    while row + height <= block.row_count:
        for phase in range(min(params.columns.dilation, block.column_count)):
            _init_row_set(&row_set, params, block, row, phase, (height - 1) * stride + taps)
            if taps < 7 and not (epilogue.residual or epilogue.negative_slopes or epilogue.has_hard_swish):
                _convolve_row_set(params, &epilogue, &row_set, True, taps, stride, height)
            else:
                _convolve_row_set(params, &epilogue, &row_set, False, taps, stride, height)
        row += height
    return row


cdef inline void _convolve_block(const WindowParams* params, const OutputBlock* block, index_t first_channel,
                                 const int taps, const int stride) noexcept nogil:
    cdef index_t row = 0
    if params.rows.stride == stride and params.rows.dilation == 1:
        if 3 * stride + taps < MAX_TAPS and REGISTERS >= 32:
            row = _convolve_rows(params, block, row, first_channel, taps, stride, 4)
        if 2 * stride + taps < MAX_TAPS and REGISTERS >= 32:
            row = _convolve_rows(params, block, row, first_channel, taps, stride, 3)
        if stride + taps <= MAX_TAPS:
            row = _convolve_rows(params, block, row, first_channel, taps, stride, 2)
    _convolve_rows(params, block, row, first_channel, taps, stride, 1)


cdef bint try_convolve_square(const WindowParams* params, const OutputBlock* block,
                              index_t first_channel) noexcept nogil:
    cdef index_t taps = params.columns.taps, stride = params.columns.stride
    if params.rows.taps != taps or params.columns.memory_stride <= 0 or (stride > 1 and params.columns.dilation > 1):
        return False
    if taps == 3 and stride == 1:
        _convolve_block(params, block, first_channel, 3, 1)
    elif taps == 3 and stride == 2:
        _convolve_block(params, block, first_channel, 3, 2)
    elif taps == 5 and stride == 1:
        _convolve_block(params, block, first_channel, 5, 1)
    elif taps == 5 and stride == 2:
        _convolve_block(params, block, first_channel, 5, 2)
    elif taps == 7 and stride == 1:
        _convolve_block(params, block, first_channel, 7, 1)
    else:
        return False
    return True
