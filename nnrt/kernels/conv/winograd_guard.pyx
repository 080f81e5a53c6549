"""Detects the tiles in which Winograd's method would spread an outlier, and computes them by direct convolution.

The rounding error of every output of a tile is proportional to the tile's largest inputs, whether or not they are in
that output's window. The energy of an input position is the sum of the squares of its channels, each scaled by the
RMS of its weights. A tile is unsafe if its total energy is not finite, or exceeds a multiple of the smallest energy of
its windows. The decision reads only the tile's own inputs, so block sizes and thread counts do not affect it.

Both steps use the block's scratch from its start: one runs before the transforms, and the other after them.
"""

from libc.math cimport INFINITY
from libc.string cimport memcpy, memset

from nnrt.kernels.gemm.epilogue cimport bind_epilogue
from nnrt.kernels.simd.lanes cimport sum_vectors
from nnrt.kernels.conv.window cimport InputPart, get_input_part, load_lanes, store_lanes
from nnrt.kernels.simd.vector cimport LANES, vfloat, vload, vmax, vmin, vsplat, vstore
from nnrt.kernels.gemm.microkernel cimport Panel, init_panel, multiply_panel, round_up_to_lanes
from nnrt.kernels.conv.winograd_tiling cimport advance_tile


cdef enum:
    POSITIONS = LANES - LANES // 16 * 8  # The number of positions whose energies are summed together.
    UNROLL = 4
    OVERRUN = UNROLL * LANES             # The floats that `_reduce_windows` may access after the end of an array.

OVERRUN_FLOATS = OVERRUN


# `params.tables[3]`, which devices/cpu/convolution/winograd_guard.py builds.
cdef struct WinogradGuard:
    float window_factor      # A safe tile's energy is at most `window_factor * smallest window energy + bias_term`.
    float bias_term
    int core_row             # The rectangle of taps over which a window's energy is summed.
    int core_rows
    int core_column
    int core_columns
    float channel_scales[1]  # Padded to whole vectors.


cdef const void* get_next_guard(const void* guard, index_t channels) noexcept nogil:
    return &(<const WinogradGuard*>guard).channel_scales[round_up_to_lanes(channels)]


cdef inline void _add_squares(vfloat* accumulators, const float* x, index_t stride, const float* scales, index_t lanes,
                              vfloat slope, const bint has_slope) noexcept nogil:
    cdef vfloat scale = vload(scales), value
    cdef int i
    for i in range(POSITIONS):
        value = load_lanes(x + i * stride, lanes) * scale
        if has_slope:
            value = vmax(value * slope, value)
        accumulators[i] = accumulators[i] + value * value


cdef inline void _add_row_energies(const WindowParams* params, const InputPart* part, const float* x,
                                   const float* scales, index_t count, const float* previous, float* energies,
                                   const bint has_slope) noexcept nogil:
    """Set `energies` to `previous` plus the energies of `count` positions of `part`. The two must not overlap.

    The last group of positions overlaps the one before. Fewer than one group are computed one at a time.
    """
    cdef vfloat[POSITIONS] accumulators
    cdef vfloat slope = vsplat(<float>params.input_slope)
    cdef index_t group_size = POSITIONS if count >= POSITIONS else 1, channels = part.channels, position = 0, channel
    cdef index_t column_stride = part.column_stride, stride = column_stride if count >= POSITIONS else 0
    cdef const float* first
    cdef int i
    while position < count:
        position = min(position, count - group_size)
        first, channel = x + position * column_stride, 0
        for i in range(POSITIONS):
            accumulators[i] = vsplat(0)
        while channel + LANES <= channels:
            _add_squares(accumulators, first + channel, stride, scales + channel, LANES, slope, has_slope)
            channel += LANES
        if channel < channels:
            _add_squares(
                accumulators, first + channel, stride, scales + channel, channels & (LANES - 1), slope, has_slope,
            )
        store_lanes(
            energies + position, vload(previous + position) + sum_vectors(accumulators, POSITIONS), group_size
        )
        position += group_size


cdef void _compute_energies(const WindowParams* params, const OutputBlock* block, index_t height, index_t width,
                            float* energies, float* previous) noexcept nogil:
    """Compute the energies of `height` by `width` input positions from the block's first window on; 0 for padding.

    `previous` is scratch for one row.
    """
    cdef index_t top = block.row - params.rows.padding_before, left = block.column - params.columns.padding_before, y
    cdef index_t start = max(left, 0), count = min(left + width, params.columns.input_size) - start, index
    cdef const float* scales = (<const WinogradGuard*>params.tables[3]).channel_scales
    cdef InputPart part
    cdef const float* x
    cdef float* target
    memset(energies, 0, (height * width + OVERRUN) * sizeof(float))
    memset(previous, 0, (width + OVERRUN) * sizeof(float))
    for index in range(params.part_count if count > 0 else 0):
        part = get_input_part(params, block, index)
        for y in range(max(top, 0), min(top + height, params.rows.input_size)):
            x = part.x + y * part.row_stride + start * part.column_stride
            target = energies + (y - top) * width + start - left
            if index:
                memcpy(previous, target, count * sizeof(float))
            if params.input_slope == 1:
                _add_row_energies(params, &part, x, scales, count, previous, target, False)
            else:
                _add_row_energies(params, &part, x, scales, count, previous, target, True)
        scales += part.channels


cdef inline void _reduce_windows(float* target, const float* source, index_t count, index_t taps, index_t stride,
                                 const bint is_minimum) noexcept nogil:
    """target[i] is the sum or minimum of source[i + tap * step] over the taps. `target` may be `source`."""
    cdef vfloat[UNROLL] totals
    cdef vfloat value
    cdef index_t start = 0, tap
    cdef int i
    while start < count:
        for i in range(UNROLL):
            totals[i] = vload(source + start + i * LANES)
        for tap in range(1, taps):
            for i in range(UNROLL):
                value = vload(source + start + tap * stride + i * LANES)
                totals[i] = vmin(totals[i], value) if is_minimum else totals[i] + value
        for i in range(UNROLL):
            vstore(target + start + i * LANES, totals[i])
        start += OVERRUN


cdef inline index_t _find_last_start(const WinogradTiling* tiling) noexcept nogil:
    cdef index_t last = tiling.tile_count - 1
    return last // tiling.dilation * tiling.dilation * tiling.outputs + last % tiling.dilation


cdef inline index_t _count_outputs(const WinogradTiling* tiling, index_t remaining) noexcept nogil:
    """Return the output count of a tile that starts `remaining` positions before the end of the block."""
    if (tiling.outputs - 1) * tiling.dilation < remaining:
        return tiling.outputs
    return (remaining - 1) // tiling.dilation + 1


cdef index_t find_unsafe_tiles(const WindowParams* params, const OutputBlock* block, const WinogradTiling* vertical,
                               const WinogradTiling* horizontal, char* is_unsafe) noexcept nogil:
    """The scratch holds two grids and two rows of energies, each followed by OVERRUN floats."""
    cdef WinogradGuard guard = (<const WinogradGuard*>params.tables[3])[0]
    cdef WinogradTiling columns = horizontal[0]
    cdef index_t start_count = _find_last_start(horizontal) + 1, dilation = horizontal.dilation
    cdef index_t height = _find_last_start(vertical) + (vertical.extent - 1) * vertical.dilation + 1
    cdef index_t width = start_count + (horizontal.extent - 1) * dilation, row_stride = vertical.dilation * width
    cdef index_t window_count = (block.row_count - 1) * width + block.column_count
    cdef index_t top = 0, row_phase = 0, unsafe_count = 0, left, phase, column, _row
    cdef float* energies = <float*>block.scratch
    cdef float* windows = energies + height * width + OVERRUN
    cdef float* totals = windows + height * width + OVERRUN
    cdef float* minima = totals + width + OVERRUN
    cdef bint is_safe
    _compute_energies(params, block, height, width, energies, totals)
    _reduce_windows(
        windows, energies + guard.core_row * row_stride + guard.core_column * dilation,
        window_count + (guard.core_rows - 1) * row_stride, guard.core_columns, dilation, False,
    )
    if guard.core_rows > 1:
        _reduce_windows(windows, windows, window_count, guard.core_rows, row_stride, False)
    for _row in range(vertical.tile_count):
        _reduce_windows(totals, energies + top * width, width, vertical.extent, row_stride, False)
        _reduce_windows(
            minima, windows + top * width, block.column_count, _count_outputs(vertical, block.row_count - top),
            row_stride, True,
        )
        for column in range(block.column_count, start_count + (columns.outputs - 1) * dilation):
            minima[column] = INFINITY
        _reduce_windows(totals, totals, start_count, columns.extent, dilation, False)
        _reduce_windows(minima, minima, start_count, columns.outputs, dilation, True)
        left, phase = 0, 0
        for column in range(columns.tile_count):
            # An infinite total gives NaN or infinity here, so it is unsafe like a NaN.
            is_safe = totals[left] - guard.window_factor * minima[left] <= guard.bias_term
            is_unsafe[column] = not is_safe
            unsafe_count += not is_safe
            advance_tile(&columns, &left, &phase)
        is_unsafe += columns.tile_count
        advance_tile(vertical, &top, &row_phase)
    return unsafe_count


cdef void _gather_tile(const WindowParams* params, const OutputBlock* block, index_t top, index_t left, index_t height,
                       index_t width, float* target) noexcept nogil:
    """Copy `height` by `width` input positions, one dilation apart, with zero padding and the input's leaky ReLU."""
    cdef vfloat slope = vsplat(<float>params.input_slope), value
    cdef index_t channels = params.channels, index, row, column, y, x, channel, lanes
    cdef InputPart part
    cdef const float* source
    memset(target, 0, height * width * channels * sizeof(float))
    for index in range(params.part_count):
        part = get_input_part(params, block, index)
        for row in range(height):
            y = block.row + top + row * params.rows.dilation - params.rows.padding_before
            for column in range(width if 0 <= y < params.rows.input_size else 0):
                x = block.column + left + column * params.columns.dilation - params.columns.padding_before
                source, channel = part.x + y * part.row_stride + x * part.column_stride, 0
                while channel < part.channels and 0 <= x < params.columns.input_size:
                    lanes = min(part.channels - channel, <index_t>LANES)
                    value = load_lanes(source + channel, lanes)
                    store_lanes(target + (row * width + column) * channels + channel, vmax(value * slope, value), lanes)
                    channel += LANES
        target += part.channels


cdef void _convolve_tile(const WindowParams* params, const OutputBlock* block, index_t top, index_t left, index_t rows,
                         index_t columns) noexcept nogil:
    """Compute `rows` by `columns` outputs, one dilation apart, from position (`top`, `left`) of the block."""
    cdef index_t taps = params.rows.taps, width = columns + params.columns.taps - 1
    cdef index_t filters = block.end_filter
    cdef index_t row_stride = width * params.channels, column = block.first_filter, row, position
    cdef index_t* run_offsets = <index_t*>block.scratch
    cdef float* inputs = <float*>block.scratch + round_up_to_lanes(2 * taps)
    cdef Panel panel
    _gather_tile(params, block, top, left, rows + taps - 1, width, inputs)
    for row in range(taps):
        run_offsets[row] = row * row_stride
    init_panel(&panel)
    panel.a_row_stride = params.channels
    panel.depth = params.columns.taps * params.channels
    panel.segment_count = taps
    panel.segment_offsets = run_offsets
    while column < filters:
        panel.column_count = min(filters - column, params.direct_panel_width)
        panel.weights = params.direct_weights + column * taps * panel.depth
        panel.weight_stride = round_up_to_lanes(panel.column_count)
        for row in range(rows):
            position = block.first_position + (top + row * params.rows.dilation) * params.columns.output_size + left
            bind_epilogue(&panel, block.epilogue, position, column)
            panel.a = inputs + row * row_stride
            panel.out_stride *= params.columns.dilation
            panel.residual_stride *= params.columns.dilation
            multiply_panel(&panel, columns)
        column += params.direct_panel_width


cdef void _convolve_tiles(const WindowParams* params, const OutputBlock* block, const WinogradTiling* vertical,
                          const WinogradTiling* horizontal, const char* is_unsafe) noexcept nogil:
    cdef index_t top = 0, row_phase = 0, left, phase, row, column
    for row in range(vertical.tile_count):
        left, phase = 0, 0
        for column in range(horizontal.tile_count):
            if is_unsafe[row * horizontal.tile_count + column]:
                _convolve_tile(
                    params, block, top, left, _count_outputs(vertical, block.row_count - top),
                    _count_outputs(horizontal, block.column_count - left),
                )
            advance_tile(horizontal, &left, &phase)
        advance_tile(vertical, &top, &row_phase)


cdef void _pack_panel(const WindowParams* params, index_t first_filter, index_t filter_count,
                      float* target) noexcept nogil:
    """Pack `filter_count` filters of the strided `params.direct_weights` into one panel."""
    cdef index_t width = round_up_to_lanes(filter_count), row, column, _channel, index
    cdef const index_t* strides = params.direct_strides
    cdef const float* source
    for row in range(params.rows.taps):
        for column in range(params.columns.taps):
            source = params.direct_weights + row * strides[0] + column * strides[1] + first_filter * strides[3]
            for _channel in range(params.channels):
                vstore(target + width - LANES, vsplat(0))
                for index in range(filter_count):
                    target[index] = source[index * strides[3]]
                source, target = source + strides[2], target + width


cdef void convolve_unsafe_tiles(const WindowParams* params, const OutputBlock* block, const WinogradTiling* vertical,
                                const WinogradTiling* horizontal, const char* is_unsafe) noexcept nogil:
    if not params.direct_strides[3]:
        _convolve_tiles(params, block, vertical, horizontal, is_unsafe)
        return
    cdef WindowParams panel_params = params[0]
    cdef OutputBlock panel_block = block[0]
    cdef index_t depth = params.rows.taps * params.columns.taps * params.channels
    panel_block.scratch += depth * params.direct_panel_width * <index_t>sizeof(float)
    while panel_block.first_filter < block.end_filter:
        panel_block.end_filter = min(panel_block.first_filter + params.direct_panel_width, block.end_filter)
        _pack_panel(
            params, panel_block.first_filter, panel_block.end_filter - panel_block.first_filter, <float*>block.scratch
        )
        panel_params.direct_weights = <const float*>block.scratch - panel_block.first_filter * depth
        _convolve_tiles(&panel_params, &panel_block, vertical, horizontal, is_unsafe)
        panel_block.first_filter = panel_block.end_filter
