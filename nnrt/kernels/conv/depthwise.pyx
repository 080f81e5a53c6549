"""Depthwise convolution and pooling for any 2-D window, vectorized over channels. Padding is never read.

The weights have the layout (channel vectors, taps, LANES).
"""

from libc.math cimport INFINITY

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.conv.window cimport (
    MAX_SERIAL_TERMS, OutputBlock, WindowParams, find_end_tap, find_first_tap, get_input_row, load_lanes,
    get_window_start, store_activated_vectors,
)
from nnrt.kernels.simd.vector cimport LANES, vfloat, vload, vsplat
from nnrt.kernels.conv.depthwise_sliding cimport try_convolve_square
from nnrt.kernels.conv.depthwise_tiles cimport try_convolve_tiles
from nnrt.kernels.simd.functions cimport vmaximum


cdef enum WindowReduction:
    WEIGHTED_SUM, MAXIMUM, AVERAGE

cdef enum:
    MAX_TILE = 8
    SUM_BLOCK_TERMS = 256


cdef struct OutputRow:
    const WindowParams* params
    const OutputBlock* block
    index_t top             # The input row under the first tap.
    index_t first_tap       # Window rows [first_tap, end_tap) are inside the input.
    index_t end_tap
    index_t first_position  # The index of column 0 among all output positions.


cdef inline OutputRow _make_output_row(const WindowParams* params, const OutputBlock* block,
                                       index_t row) noexcept nogil:
    cdef index_t top = get_window_start(&params.rows, block.row + row)
    cdef index_t first = block.first_position + row * params.columns.output_size - block.column
    return OutputRow(params, block, top, find_first_tap(&params.rows, top), find_end_tap(&params.rows, top), first)


cdef inline void _reduce_channel_vector(const OutputRow* output_row, const Epilogue* epilogue, index_t column,
                                        index_t first, index_t end, index_t channel, index_t lanes, const int reduction,
                                        const bint is_blocked, const int position_count) noexcept nogil:
    """Compute `position_count` outputs for one vector of channels, from window columns [`first`, `end`)."""
    cdef const WindowParams* params = output_row.params
    cdef vfloat[MAX_TILE] accumulators, totals
    cdef index_t term_count = 0
    cdef vfloat weight, value
    cdef index_t column_stride = params.columns.memory_stride, position_stride = params.columns.stride * column_stride
    cdef index_t row, tap
    cdef index_t tap_count = max(output_row.end_tap - output_row.first_tap, 0) * max(end - first, 0)
    cdef const float* filters = params.weights + channel * params.rows.taps * params.columns.taps
    cdef const float* x
    cdef int i
    for i in range(position_count):
        totals[i] = vsplat(0)
        if reduction == WEIGHTED_SUM:
            accumulators[i] = vload(epilogue.bias + channel)
        else:
            accumulators[i] = vsplat(-INFINITY if reduction == MAXIMUM else 0)
    for row in range(output_row.first_tap, output_row.end_tap if tap_count else 0):
        x = get_input_row(params, output_row.block, output_row.top + row * params.rows.dilation) + channel
        x += (get_window_start(&params.columns, column) + first * params.columns.dilation) * column_stride
        for tap in range(first, end):
            if reduction == WEIGHTED_SUM:
                weight = vload(filters + (row * params.columns.taps + tap) * LANES)
            for i in range(position_count):
                value = load_lanes(x + i * position_stride, lanes)
                if reduction == WEIGHTED_SUM:
                    accumulators[i] = accumulators[i] + value * weight
                else:
                    accumulators[i] = (
                        vmaximum(accumulators[i], value) if reduction == MAXIMUM else accumulators[i] + value
                    )
            x += params.columns.dilation * column_stride
            term_count += 1
            if is_blocked and term_count % SUM_BLOCK_TERMS == 0:
                for i in range(position_count):
                    totals[i], accumulators[i] = totals[i] + accumulators[i], vsplat(0)
    if is_blocked:
        for i in range(position_count):
            accumulators[i] = totals[i] + accumulators[i]
    if reduction == AVERAGE:
        for i in range(position_count):
            accumulators[i] = accumulators[i] / vsplat(max(tap_count, 1))
    store_activated_vectors(
        epilogue, accumulators, output_row.first_position + column, 1, channel, lanes, position_count,
    )


cdef inline void _reduce_tile(const OutputRow* output_row, const Epilogue* epilogue, index_t column, index_t first,
                              index_t end, const int reduction, const bint is_blocked,
                              const int position_count) noexcept nogil:
    cdef index_t channel = 0
    while channel + LANES <= epilogue.column_count:
        _reduce_channel_vector(
            output_row, epilogue, column, first, end, channel, LANES, reduction, is_blocked, position_count,
        )
        channel += LANES
    if channel < epilogue.column_count:
        _reduce_channel_vector(
            output_row, epilogue, column, first, end, channel, epilogue.column_count & (LANES - 1), reduction,
            is_blocked, position_count,
        )


cdef inline void _reduce_block(const WindowParams* params, const OutputBlock* block, const int reduction,
                               const bint is_blocked) noexcept nogil:
    cdef Epilogue epilogue = block.epilogue[0]
    cdef OutputRow output_row
    cdef index_t taps = params.columns.taps, stride = params.columns.stride, end = block.column + block.column_count
    cdef index_t last_start = params.columns.input_size - 1 - (taps - 1) * params.columns.dilation, row, column, start
    for row in range(block.row_count):
        output_row, column = _make_output_row(params, block, row), block.column
        while column < end:
            start = get_window_start(&params.columns, column)
            if start >= 0 and column + 8 <= end and start + 7 * stride <= last_start:
                _reduce_tile(&output_row, &epilogue, column, 0, taps, reduction, is_blocked, 8)
                column += 8
            elif start >= 0 and column + 2 <= end and start + stride <= last_start:
                _reduce_tile(&output_row, &epilogue, column, 0, taps, reduction, is_blocked, 2)
                column += 2
            else:
                _reduce_tile(
                    &output_row, &epilogue, column, find_first_tap(&params.columns, start),
                    find_end_tap(&params.columns, start), reduction, is_blocked, 1,
                )
                column += 1


cdef void _reduce_long_windows(const WindowParams* params, const OutputBlock* block, int reduction) noexcept nogil:
    """Sum in blocks of SUM_BLOCK_TERMS taps, which limits the rounding error."""
    if reduction == AVERAGE:
        _reduce_block(params, block, AVERAGE, True)
    else:
        _reduce_block(params, block, WEIGHTED_SUM, True)


cdef void convolve_depthwise(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    cdef index_t channels = block.epilogue.column_count
    if params.rows.taps * params.columns.taps > MAX_SERIAL_TERMS:
        _reduce_long_windows(params, block, WEIGHTED_SUM)
    elif try_convolve_tiles(params, block):
        if channels % LANES:
            try_convolve_square(params, block, channels & -LANES)
    elif not try_convolve_square(params, block, 0):
        _reduce_block(params, block, WEIGHTED_SUM, False)


cdef void compute_pool(const WindowParams* params, const OutputBlock* block, bint is_max) noexcept nogil:
    if is_max:
        _reduce_block(params, block, MAXIMUM, False)
    elif params.rows.taps * params.columns.taps > MAX_SERIAL_TERMS:
        _reduce_long_windows(params, block, AVERAGE)
    else:
        _reduce_block(params, block, AVERAGE, False)
