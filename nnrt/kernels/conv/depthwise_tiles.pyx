"""Depthwise convolution for 3x3, 5x5 and 7x7 windows in tiles of two rows, for processors with 16 registers.

A tile holds one window row's weights at a time, which leaves enough accumulators to hide the FMA latency. Channels
are the inner loop, so memory is read sequentially. Padding rows point to a row of zeros in the scratch.
"""

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.conv.depthwise_sliding cimport clear_padding_row
from nnrt.kernels.conv.window cimport get_input_row, get_window_start
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.gemm.microkernel cimport HardSwishParams, activate_vector
from nnrt.kernels.simd.accumulate cimport vaccumulate_product
from nnrt.kernels.simd.vector cimport LANES, REGISTERS, make_opaque, vfloat, vload, vstore


cdef enum:
    MAX_TAPS = 7
    MAX_HEIGHT = 2
    MAX_WIDTH = 5
    MAX_LARGE_WINDOW_COLUMNS = 8  # On a wider image, a sliding 5x5 or 7x7 window is faster.
    CONFLICTING_STRIDE = 512      # In floats. With a multiple of it, a tile's inputs share two sets of the L1 cache.
    MAX_INPUT_ROWS = MAX_TAPS + 2


# The inputs of one or two output rows. Offsets and strides are in bytes.
cdef struct TileRows:
    const char* inputs[MAX_INPUT_ROWS]
    index_t vector_strides[MAX_INPUT_ROWS]  # Between the vectors of channels: 0 for a padding row.
    index_t row_stride                      # 1 or 2 input rows.
    index_t input_stride
    index_t input_end                       # The offset at which the right padding starts.
    index_t output_row_stride
    const float* weights

cdef struct Tile:
    vfloat accumulators[MAX_WIDTH * MAX_HEIGHT]
    vfloat weights[MAX_TAPS]
    const char* inputs[3][MAX_HEIGHT]  # For each row of a 3x3 window, or for the current row of a larger one.
    index_t offset  # Of the next input column.
    index_t input_stride
    index_t input_end


cdef inline void _add_column(Tile* tile, const int tap_row, const int column, const int taps, const int stride,
                             const int height, const int width) noexcept nogil:
    """Add input `column` to each output whose window contains it. Only half a window at each end can be padding."""
    cdef int column_count = (width - 1) * stride + taps, row, i
    cdef vfloat x
    if column >= column_count:
        return
    if taps // 2 <= column < column_count - taps // 2 or <size_t>tile.offset < <size_t>tile.input_end:
        for row in range(height):
            x = vload(<const float*>(tile.inputs[tap_row][row] + tile.offset))
            for i in range(width):
                if 0 <= column - i * stride < taps:
                    tile.accumulators[i * height + row] = vaccumulate_product(
                        tile.accumulators[i * height + row], x, tile.weights[column - i * stride]
                    )
    tile.offset = make_opaque(tile.offset + tile.input_stride)


cdef inline void _add_columns(Tile* tile, const int tap_row, const int first, const int taps, const int stride,
                              const int height, const int width) noexcept nogil:
    _add_column(tile, tap_row, first, taps, stride, height, width)
    _add_column(tile, tap_row, first + 1, taps, stride, height, width)
    _add_column(tile, tap_row, first + 2, taps, stride, height, width)
    _add_column(tile, tap_row, first + 3, taps, stride, height, width)
    _add_column(tile, tap_row, first + 4, taps, stride, height, width)


cdef inline void _add_tap_row(Tile* tile, const float* weights, const int tap_row, const int taps, const int stride,
                              const int height, const int width) noexcept nogil:
    """Add one row of the window. The columns are unrolled by hand, because the compiler does not unroll their loop."""
    cdef int i
    for i in range(taps):
        tile.weights[i] = vload(weights + i * LANES)
    _add_columns(tile, tap_row, 0, taps, stride, height, width)
    _add_columns(tile, tap_row, 5, taps, stride, height, width)
    _add_columns(tile, tap_row, 10, taps, stride, height, width)
    tile.offset = make_opaque(tile.offset - ((width - 1) * stride + taps) * tile.input_stride)


cdef inline void _store_tile(const Tile* tile, const Epilogue* epilogue, char* out, index_t row_stride,
                             const bint has_hard_swish, const int height, const int width) noexcept nogil:
    """Each activation has its own stores: merging their results first would spill registers."""
    cdef HardSwishParams hard_swish = epilogue.hard_swish
    cdef float low = epilogue.clamp_min, high = epilogue.clamp_max
    cdef index_t stride = epilogue.column_count * sizeof(float)
    cdef vfloat y
    cdef int row, i
    for i in range(width):
        for row in range(height):
            y = activate_vector(tile.accumulators[i * height + row], low, high, &hard_swish if has_hard_swish else NULL)
            vstore(<float*>(out + row * row_stride), y)
        out = <char*>make_opaque(<index_t>(out + stride))


cdef inline void _convolve_tile(const Epilogue* epilogue, const TileRows* rows, index_t offset, char* out,
                                const int taps, const int stride, const int height, const int width) noexcept nogil:
    cdef Tile tile
    cdef const float* weights = rows.weights
    cdef const float* bias = epilogue.bias
    cdef const float* bias_end = bias + (epilogue.column_count & -LANES)
    cdef index_t tap_row
    cdef const char* inputs[MAX_INPUT_ROWS]
    cdef int input_row_count = taps + 2 * (height - 1), row, i
    tile.offset, tile.input_stride, tile.input_end = offset, rows.input_stride, rows.input_end
    for i in range(input_row_count):
        inputs[i] = rows.inputs[i]
    for i in range(3):
        for row in range(height):
            tile.inputs[i][row] = rows.inputs[i + row * rows.row_stride]
    while bias < bias_end:
        for i in range(height * width):
            tile.accumulators[i] = vload(bias)
        if taps == 3:
            _add_tap_row(&tile, weights, 0, taps, stride, height, width)
            _add_tap_row(&tile, weights + 3 * LANES, 1, taps, stride, height, width)
            _add_tap_row(&tile, weights + 6 * LANES, 2, taps, stride, height, width)
            for i in range(3):
                for row in range(height):
                    tile.inputs[i][row] += rows.vector_strides[i + row * rows.row_stride]
        else:
            tap_row = 0
            while tap_row < taps:
                for row in range(height):
                    tile.inputs[0][row] = inputs[tap_row + row * rows.row_stride]
                _add_tap_row(&tile, weights + tap_row * taps * LANES, 0, taps, stride, height, width)
                tap_row = make_opaque(tap_row + 1)
            for i in range(input_row_count):
                inputs[i] = <const char*>make_opaque(<index_t>(inputs[i] + rows.vector_strides[i]))
        if epilogue.has_hard_swish:
            _store_tile(&tile, epilogue, out, rows.output_row_stride, True, height, width)
        else:
            _store_tile(&tile, epilogue, out, rows.output_row_stride, False, height, width)
        weights, bias, out = weights + taps * taps * LANES, bias + LANES, out + sizeof(vfloat)


cdef inline void _convolve_rows(const Epilogue* epilogue, const TileRows* rows, index_t offset, char* out,
                                index_t count, const int taps, const int stride, const int height) noexcept nogil:
    """Compute `count` columns at `out`. The first window starts at `offset` in its rows."""
    cdef int max_width = 5 if taps == 3 else 4  # Wider tiles spill registers.
    cdef index_t width
    while count > 0:
        if count == max_width or count >= max_width + 3:
            width = max_width
            _convolve_tile(epilogue, rows, offset, out, taps, stride, height, max_width)
        elif max_width > 4 and count >= 4 and count != 6:
            width = 4
            _convolve_tile(epilogue, rows, offset, out, taps, stride, height, 4)
        elif count >= 3:
            width = 3
            _convolve_tile(epilogue, rows, offset, out, taps, stride, height, 3)
        else:
            width = 1
            _convolve_tile(epilogue, rows, offset, out, taps, stride, height, 1)
        offset += width * stride * rows.input_stride
        out, count = out + width * epilogue.column_count * sizeof(float), count - width


cdef void _locate_rows(TileRows* rows, const WindowParams* params, const OutputBlock* block, index_t row,
                       index_t height) noexcept nogil:
    cdef index_t top = get_window_start(&params.rows, block.row + row), i
    cdef index_t count = (height - 1) * params.rows.stride + params.rows.taps
    for i in range(MAX_INPUT_ROWS):
        if i < count and 0 <= top + i < params.rows.input_size:
            rows.inputs[i], rows.vector_strides[i] = <const char*>get_input_row(params, block, top + i), sizeof(vfloat)
        else:
            rows.inputs[i], rows.vector_strides[i] = block.scratch, 0
    if top < 0 or top + count > params.rows.input_size:
        clear_padding_row(
            <float*>block.scratch, &params.columns, get_window_start(&params.columns, block.column),
            block.column + block.column_count,
        )


cdef inline void _convolve_block(const WindowParams* params, const OutputBlock* block, const int taps,
                                 const int stride) noexcept nogil:
    cdef const Epilogue* epilogue = block.epilogue
    cdef TileRows rows
    cdef index_t row = 0, height, offset
    cdef char* out = <char*>(epilogue.out + block.first_position * epilogue.column_count)
    rows.weights, rows.input_stride = params.weights, params.columns.memory_stride * sizeof(float)
    rows.row_stride = params.rows.stride
    rows.input_end = params.columns.input_size * rows.input_stride
    rows.output_row_stride = params.columns.output_size * epilogue.column_count * sizeof(float)
    offset = get_window_start(&params.columns, block.column) * rows.input_stride
    while row < block.row_count:
        height = min(block.row_count - row, <index_t>MAX_HEIGHT)
        _locate_rows(&rows, params, block, row, height)
        if height == MAX_HEIGHT:
            _convolve_rows(epilogue, &rows, offset, out, block.column_count, taps, stride, MAX_HEIGHT)
        else:
            _convolve_rows(epilogue, &rows, offset, out, block.column_count, taps, stride, 1)
        row, out = row + height, out + height * rows.output_row_stride


cdef bint try_convolve_tiles(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    cdef index_t taps = params.columns.taps, stride = params.columns.stride
    cdef index_t last_start = get_window_start(&params.columns, params.columns.output_size - 1)
    if (
        REGISTERS >= 32 or params.rows.taps != taps or params.rows.stride > 2
        or params.rows.dilation > 1 or params.columns.dilation > 1 or params.columns.memory_stride <= 0
        or params.columns.padding_before > taps // 2 or last_start + taps // 2 >= params.columns.input_size
        or block.epilogue.residual or block.epilogue.negative_slopes
        or (taps > 3 and params.columns.output_size > MAX_LARGE_WINDOW_COLUMNS)
        or params.columns.memory_stride % CONFLICTING_STRIDE == 0
    ):
        return False
    if taps == 3 and stride == 1:
        _convolve_block(params, block, 3, 1)
    elif taps == 3 and stride == 2:
        _convolve_block(params, block, 3, 2)
    elif taps == 5 and stride == 1:
        _convolve_block(params, block, 5, 1)
    elif taps == 7 and stride == 1:
        _convolve_block(params, block, 7, 1)
    else:
        return False
    return True
