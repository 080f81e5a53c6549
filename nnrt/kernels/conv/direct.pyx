"""Direct convolution of one output block, as an implicit GEMM or as dot products.

Windows are read in place, or from a zero-padded copy in the scratch if the block touches the padding. Both give the
same summation order. A group's windows are always copied: in place, they would be short segments in few cache sets.
"""

from libc.stdint cimport int32_t
from libc.string cimport memset

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue, bind_epilogue
from nnrt.kernels.simd.lanes cimport sum_vectors
from nnrt.kernels.conv.window cimport (
    MAX_POSITIONS, MAX_SERIAL_TERMS, InputPart, WindowAxis, OutputBlock, WindowParams, get_input_part, get_input_row,
    load_lanes, get_window_start, store_activated_vector,
)
from nnrt.kernels.gemm.small_n cimport multiply_panel_small_n
from nnrt.kernels.gemm.inner_product cimport (
    INNER_PRODUCT_ROW_FLOATS, INNER_PRODUCT_ROWS, InnerProductWeights, InputRows, multiply_inner_product,
)
from nnrt.kernels.gemm.panel_pairs cimport multiply_panel_pairs
from nnrt.kernels.gemm.small_k cimport multiply_panel_small_k
from nnrt.kernels.gemm.sparse_input cimport multiply_sparse_rows
from nnrt.kernels.simd.vector cimport (
    LANES, prefetch, vequal, vfloat, vint, vlane, vload, vload_int, vload_part, vmask, vselect, vshuffle, vsplat,
    vstore, vstore_part,
)
from nnrt.kernels.gemm.microkernel cimport Panel, init_panel, multiply_panel, round_up_to_lanes


cdef enum:
    _MIN_PREFETCHED_WEIGHTS = 1 << 14  # Weights of more floats than this are prefetched.
    _MIN_PREFETCHED_INPUTS = 1 << 16  # An image of more floats than this is seldom in L2.
    _MIN_PREFETCHING_DEPTH = 48  # With a smaller K, the stores dominate.
    _MAX_COLOR_CHANNELS = 4
    _MIN_SPLIT_ROW_LENGTH = 96  # Splitting off the padded ends gains 12% for an input layer with rows of 112 or 128.
    _MAX_TILE_ROWS = 16

ctypedef void (*BlockFunction)(const WindowParams*, const OutputBlock*) noexcept nogil


# The input range that a block reads along one axis. If the dilation exceeds `span`, the gathered copy omits the
# positions between the taps.
cdef struct InputExtent:
    index_t start   # The first input position.
    index_t span    # The input positions that one tap covers.
    index_t pitch   # The distance between taps in the copy.
    index_t length  # The number of positions in the copy.


cdef inline InputExtent _compute_extent(const WindowAxis* axis, index_t position, index_t count) noexcept nogil:
    cdef index_t span = (count - 1) * axis.stride + 1, pitch = min(axis.dilation, span)
    return InputExtent(get_window_start(axis, position), span, pitch, (axis.taps - 1) * pitch + span)


cdef inline index_t _get_last_position(const WindowAxis* axis, const InputExtent* extent) noexcept nogil:
    return extent.start + (axis.taps - 1) * axis.dilation + extent.span - 1


cdef inline void _copy_floats(float* target, const float* source, index_t count) noexcept nogil:
    cdef index_t index = 0
    if count < LANES:
        vstore_part(target, vload_part(source, count), count)
        return
    while index < count - LANES:
        vstore(target + index, vload(source + index))
        index += LANES
    vstore(target + count - LANES, vload(source + count - LANES))


cdef inline void _clear_floats(float* target, index_t count) noexcept nogil:
    if count > LANES:
        memset(target, 0, count * sizeof(float))
    elif count:
        vstore_part(target, vsplat(0), count)


# In the three vectors of LANES RGB pixels, the values of one color are all in different lanes. For each color, this is
# the pixel of each lane; and for each vector, the color of each lane.
cdef int32_t[3][LANES] _RGB_PIXELS
cdef float[3][LANES] _RGB_COLORS
for _index in range(3 * LANES):
    _RGB_PIXELS[_index % 3][_index % LANES] = _index // 3
    _RGB_COLORS[_index // LANES][_index % LANES] = _index % 3


cdef inline void _interleave_rgb(float* target, const float* source, index_t channel_stride,
                                 index_t pixels) noexcept nogil:
    cdef vfloat[3] colors
    cdef vint[3] shuffles
    cdef vmask[3] is_red, is_green
    cdef index_t pixel = 0
    cdef int i
    for i in range(3):
        shuffles[i] = vload_int(_RGB_PIXELS[i])
        is_red[i], is_green[i] = vequal(vload(_RGB_COLORS[i]), vsplat(0)), vequal(vload(_RGB_COLORS[i]), vsplat(1))
    while pixel < pixels:
        pixel = min(pixel, pixels - LANES)
        for i in range(3):
            colors[i] = vload(source + i * channel_stride + pixel)
            colors[i] = vshuffle(colors[i], colors[i], shuffles[i])
        for i in range(3):
            vstore(
                target + 3 * pixel + i * LANES,
                vselect(is_red[i], colors[0], vselect(is_green[i], colors[1], colors[2])),
            )
        pixel += LANES


cdef void _gather_row(const WindowParams* params, float* target, const float* source, index_t start,
                      index_t length) noexcept nogil:
    """Copy `length` pixels from column `start` on to the dense `target`, with zeros outside the input."""
    cdef index_t channels = params.channels, column_stride = params.columns.memory_stride, pixel, channel
    cdef index_t padding_count = min(max(-start, 0), length)
    cdef index_t inside_count = max(min(start + length, params.columns.input_size) - start - padding_count, 0)
    _clear_floats(target, padding_count * channels)
    target += padding_count * channels
    source += (start + padding_count) * column_stride
    if params.channel_stride == 1 and column_stride == channels:
        _copy_floats(target, source, inside_count * channels)
    elif params.channel_stride == 1:
        for pixel in range(inside_count):
            _copy_floats(target + pixel * channels, source + pixel * column_stride, channels)
    elif channels == 3 and column_stride == 1 and inside_count >= LANES:
        _interleave_rgb(target, source, params.channel_stride, inside_count)
    else:
        for channel in range(channels):
            for pixel in range(inside_count):
                target[pixel * channels + channel] = source[pixel * column_stride + channel * params.channel_stride]
    _clear_floats(target + inside_count * channels, (length - padding_count - inside_count) * channels)


cdef void _gather_block(const WindowParams* params, const OutputBlock* block, const InputExtent* vertical,
                        const InputExtent* horizontal, float* target) noexcept nogil:
    cdef index_t row_length = horizontal.length * params.channels, y = vertical.start, row, tap
    for row in range(vertical.length):
        if y < 0 or y >= params.rows.input_size:
            _clear_floats(target, row_length)
        elif horizontal.pitch == params.columns.dilation:
            _gather_row(params, target, get_input_row(params, block, y), horizontal.start, horizontal.length)
        else:
            for tap in range(params.columns.taps):
                _gather_row(
                    params, target + tap * horizontal.span * params.channels, get_input_row(params, block, y),
                    horizontal.start + tap * params.columns.dilation, horizontal.span,
                )
        target += row_length
        y += 1
        if vertical.pitch != params.rows.dilation and (row + 1) % vertical.span == 0:
            y += params.rows.dilation - vertical.span


cdef void _gather_parts(const WindowParams* params, const OutputBlock* block, float* target) noexcept nogil:
    """Concatenate the parts of a pointwise layer's input, at the block's positions."""
    cdef index_t channels = params.channels, index, row, column
    cdef InputPart part
    cdef const float* source
    for index in range(params.part_count):
        part = get_input_part(params, block, index)
        for row in range(block.row_count):
            source = part.x + (block.row + row) * part.row_stride + block.column * part.column_stride
            for column in range(row * block.column_count, (row + 1) * block.column_count):
                _copy_floats(target + column * channels, source, part.channels)
                prefetch(source + block.column_count * block.row_count * part.column_stride)
                source += part.column_stride
        target += part.channels


cdef float* _prepare_windows(Panel* panel, const WindowParams* params, const OutputBlock* block,
                             index_t* offsets, bint merges_taps) noexcept nogil:
    """Set `panel` to the block's windows as matrix rows. Return the unused scratch.

    If `merges_taps`, the taps of a window row are one segment where they are contiguous, which may vary by block.
    """
    cdef InputExtent vertical = _compute_extent(&params.rows, block.row, block.row_count)
    cdef InputExtent horizontal = _compute_extent(&params.columns, block.column, block.column_count)
    cdef index_t bottom = _get_last_position(&params.rows, &vertical), row_stride = params.rows.memory_stride
    cdef index_t column_stride = params.columns.memory_stride
    cdef index_t row_tap = params.rows.dilation, column_tap = params.columns.dilation
    cdef index_t row_segments = params.columns.taps, i, j
    cdef index_t columns = block.column_count
    cdef index_t* segment_offsets = <index_t*>block.scratch
    cdef float* copy = <float*>block.scratch + round_up_to_lanes(2 * params.rows.taps * params.columns.taps)
    cdef bint is_inside = (
        min(vertical.start, horizontal.start) >= 0 and bottom < params.rows.input_size
        and _get_last_position(&params.columns, &horizontal) < params.columns.input_size
    )
    cdef bint is_copied = params.channel_stride != 1 or (params.groups > 1 and params.rows.taps * row_segments > 1)
    if is_inside and not is_copied and not params.part_count and (vertical.start ^ bottom) & ~block.ring_mask == 0:
        panel.a = get_input_row(params, block, vertical.start) + horizontal.start * column_stride
    else:
        if params.part_count:
            _gather_parts(params, block, copy)
        else:
            _gather_block(params, block, &vertical, &horizontal, copy)
        panel.a, column_stride, row_stride = copy, params.channels, horizontal.length * params.channels
        row_tap, column_tap = vertical.pitch, horizontal.pitch

    panel.depth = params.channels
    if merges_taps and column_tap * column_stride == panel.depth:
        panel.depth, row_segments = panel.depth * row_segments, 1
    panel.segment_count, panel.segment_offsets = params.rows.taps * row_segments, segment_offsets
    for i in range(params.rows.taps):
        for j in range(row_segments):
            segment_offsets[i * row_segments + j] = i * row_tap * row_stride + j * column_tap * column_stride

    panel.a_row_stride, row_stride = params.columns.stride * column_stride, params.rows.stride * row_stride
    if block.column_count == 1:
        panel.a_row_stride = row_stride
    elif block.row_count > 1 and row_stride != block.column_count * panel.a_row_stride:
        # Locals cannot alias `offsets`, so the loop vectorizes.
        panel.row_offsets, column_stride = offsets, panel.a_row_stride
        for i in range(block.row_count):
            for j in range(columns):
                offsets[i * columns + j] = i * row_stride + j * column_stride
    return copy + round_up_to_lanes(vertical.length * horizontal.length * params.channels)


cdef inline void _prefetch_image(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    """Prefetch the input rows that the next block adds, for an input layer: the caller's image is seldom in L2."""
    cdef const WindowAxis* rows = &params.rows
    cdef index_t first = get_window_start(rows, block.row + block.row_count - 1) + (rows.taps - 1) * rows.dilation + 1
    cdef index_t y
    cdef index_t channel, x
    cdef index_t length = params.columns.input_size * params.columns.memory_stride
    if block.column or block.ring_mask != -1 or params.columns.memory_stride > _MAX_COLOR_CHANNELS:
        return
    for y in range(first, min(first + block.row_count * rows.stride, rows.input_size)):
        for channel in range(1 if params.channel_stride == 1 else params.channels):
            for x in range(length // 16):
                prefetch(get_input_row(params, block, y) + channel * params.channel_stride + 16 * x)


cdef inline index_t _find_next_inputs(const WindowParams* params, const OutputBlock* block,
                                      const char** address) noexcept nogil:
    """Set `address` to the inputs that the next block adds. Return their size in bytes, or 0 if they may be in L2."""
    cdef const WindowAxis* rows = &params.rows
    cdef index_t count, y = get_window_start(rows, block.row + block.row_count - 1)
    if (
        block.ring_mask != -1 or params.part_count
        or params.channels * rows.taps * params.columns.taps < _MIN_PREFETCHING_DEPTH
        or params.channel_stride != 1 or rows.input_size * rows.memory_stride <= _MIN_PREFETCHED_INPUTS
    ):
        return 0
    if block.column_count == params.columns.output_size:
        address[0] = <const char*>get_input_row(params, block, y + (rows.taps - 1) * rows.dilation + 1)
        count = block.row_count * rows.stride * rows.memory_stride
    else:
        address[0] = <const char*>(
            get_input_row(params, block, y)
            + get_window_start(&params.columns, block.column + block.column_count) * params.columns.memory_stride
        )
        count = block.column_count * params.columns.stride * params.columns.memory_stride if rows.taps == 1 else 0
    return max(count, 0) * <index_t>sizeof(float)


cdef inline void _convolve_split_rows(const WindowParams* params, const OutputBlock* block, BlockFunction convolve,
                                      const index_t tile) noexcept nogil:
    """Split each row so that only the tiles that touch the padding are gathered, where the copy would dominate."""
    cdef const WindowAxis* axis = &params.columns
    cdef OutputBlock part = block[0]
    cdef index_t last_tap_offset = (axis.taps - 1) * axis.dilation, left = 0, right = block.column_count, row
    cdef index_t part_index
    while left < right and get_window_start(axis, block.column + left) < 0:
        left = min(left + tile, right)
    while right > left and get_window_start(axis, block.column + right - 1) + last_tap_offset >= axis.input_size:
        right = (right - 1) & -tile
    cdef index_t[4] boundaries = [0, left, right, block.column_count]
    for row in range(block.row_count):
        for part_index in range(3):
            part.row, part.row_count, part.column = block.row + row, 1, block.column + boundaries[part_index]
            part.column_count = boundaries[part_index + 1] - boundaries[part_index]
            part.first_position = block.first_position + row * axis.output_size + boundaries[part_index]
            if part.column_count:
                convolve(params, &part)


cdef void multiply_windows(const Panel* panel, index_t rows) noexcept nogil:
    if panel.segment_count * panel.depth > MAX_SERIAL_TERMS:
        multiply_panel(panel, rows)
    else:
        multiply_panel_small_k(panel, rows)


cdef inline void _convolve_group(const WindowParams* params, const OutputBlock* block, index_t group_start,
                                 index_t column, index_t filters) noexcept nogil:
    """Compute filters [`column`, `filters`) of the group whose first output channel is `group_start`."""
    cdef index_t[MAX_POSITIONS] offsets
    cdef Panel panel
    cdef const char* next_inputs = NULL
    cdef index_t next_input_bytes = _find_next_inputs(params, block, &next_inputs) if params.groups == 1 else 0
    init_panel(&panel)
    _prepare_windows(&panel, params, block, offsets, True)
    _prefetch_image(params, block)
    panel.weights = params.weights + column * panel.segment_count * panel.depth
    if block.row_count * block.column_count == 2 and panel.segment_count * panel.depth <= MAX_SERIAL_TERMS:
        column += multiply_panel_pairs(
            &panel, block.epilogue, block.first_position, group_start + column, filters - column, params.panel_width
        )
        panel.weights = params.weights + column * panel.segment_count * panel.depth
    while column < filters:
        panel.column_count = min(filters - column, params.panel_width)
        panel.weight_stride = round_up_to_lanes(panel.column_count)
        bind_epilogue(&panel, block.epilogue, block.first_position, group_start + column)
        if (
            column + params.panel_width < filters
            and panel.segment_count * panel.depth * filters > _MIN_PREFETCHED_WEIGHTS
        ):
            panel.prefetch_bytes = panel.segment_count * panel.depth * panel.weight_stride * <index_t>sizeof(float)
            panel.prefetch_address = <const char*>panel.weights + panel.prefetch_bytes
        elif next_input_bytes:  # The remaining panels share the next block's inputs.
            panel.prefetch_bytes = next_input_bytes // ((filters - column - 1) // params.panel_width + 1)
            panel.prefetch_address, next_inputs = next_inputs, next_inputs + panel.prefetch_bytes
            next_input_bytes -= panel.prefetch_bytes
        multiply_windows(&panel, block.row_count * block.column_count)
        panel.prefetch_bytes = 0
        panel.weights += panel.segment_count * panel.depth * panel.weight_stride
        column += params.panel_width


cdef void _convolve_gemm_block(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    cdef WindowParams group_params
    cdef OutputBlock group_block
    cdef index_t filters = block.epilogue.column_count, group
    if params.groups == 1:
        _convolve_group(params, block, 0, block.first_filter, block.end_filter)
        return
    group_params, group_block, filters = params[0], block[0], filters // params.groups
    group_params.channels //= params.groups
    for group in range(params.groups):
        _convolve_group(&group_params, &group_block, group * filters, 0, filters)
        group_block.x += group_params.channels * params.channel_stride
        group_params.weights += (
            params.rows.taps * params.columns.taps * group_params.channels * round_up_to_lanes(filters)
        )


cdef void convolve_gemm(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    """Compute a block as an implicit GEMM. Each group's weights are packed by `pack_weights`."""
    cdef bint is_input_layer = params.channels <= _MAX_COLOR_CHANNELS and params.channel_stride == 1
    if is_input_layer and block.column_count >= _MIN_SPLIT_ROW_LENGTH:
        _convolve_split_rows(params, block, _convolve_gemm_block, _MAX_TILE_ROWS)
    else:
        _convolve_gemm_block(params, block)


cdef void convolve_sparse_input(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    """Compute a block of one group as an implicit GEMM that skips the zero inputs, including the padding."""
    cdef index_t[MAX_POSITIONS] offsets
    cdef Panel panel
    init_panel(&panel)
    cdef float* scratch = _prepare_windows(&panel, params, block, offsets, False)  # The segments set the sum's order.
    panel.weights = params.weights
    multiply_sparse_rows(
        &panel, block.row_count * block.column_count, block.epilogue, block.first_position, block.first_filter,
        block.end_filter, scratch,
    )


cdef void convolve_small_n(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    """Compute a block with the small-N microkernel, whose K unroll factor is `params.panel_width`."""
    cdef index_t[MAX_POSITIONS] offsets
    cdef Panel panel
    init_panel(&panel)
    _prepare_windows(&panel, params, block, offsets, True)
    _prefetch_image(params, block)
    panel.weights, panel.column_count = params.weights, block.epilogue.column_count
    bind_epilogue(&panel, block.epilogue, block.first_position, 0)
    multiply_panel_small_n(&panel, block.row_count * block.column_count, params.panel_width)


cdef void multiply_panel_inner_product(const WindowParams* params, index_t matrix_index, const Panel* panel,
                                       index_t rows, index_t length, const Epilogue* epilogue, index_t first_result,
                                       float* scratch) noexcept nogil:
    cdef const index_t* sizes = <const index_t*>params.tables[1]
    cdef index_t corrections = sizes[0] + sizes[1] + sizes[2], row, segment, k
    cdef const float* start = <const float*>params.tables[2] + matrix_index * (corrections + sizes[3])
    cdef InnerProductWeights weights = InnerProductWeights(
        start, start + sizes[0], start + sizes[0] + sizes[1], start + corrections, sizes[4], sizes[5], sizes[6], False
    )
    cdef InputRows windows = InputRows(
        panel.a + panel.segment_offsets[0], panel.a_row_stride, NULL, weights.depth // length, length
    )
    cdef const float** entry = (
        <const float**>(scratch + min(rows, <index_t>INNER_PRODUCT_ROWS) * INNER_PRODUCT_ROW_FLOATS)
    )
    cdef const float* window
    if windows.segment_count > 1 or panel.row_offsets:
        windows.indirection = entry
        for row in range(rows):
            window = panel.a + (panel.row_offsets[row] if panel.row_offsets else row * panel.a_row_stride)
            for segment in range(panel.segment_count):
                k = 0
                while k < panel.depth:
                    entry[0] = window + panel.segment_offsets[segment] + k
                    entry, k = entry + 1, k + length
    multiply_inner_product(&windows, rows, &weights, 0, epilogue.column_count, epilogue, first_result, scratch)


cdef void convolve_inner_product(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    """Compute a block with Winograd's inner product. `params.panel_width` is the segment length."""
    cdef index_t[MAX_POSITIONS] offsets
    cdef Panel panel
    init_panel(&panel)
    cdef float* scratch = _prepare_windows(&panel, params, block, offsets, True)
    multiply_panel_inner_product(
        params, 0, &panel, block.row_count * block.column_count, params.panel_width, block.epilogue,
        block.first_position, scratch,
    )


cdef enum:
    DOT_WINDOWS = LANES - LANES // 16 * 8  # Limited by the general registers for their addresses.


cdef inline void _add_products(vfloat* accumulators, const float** windows, index_t offset, const float* weights,
                               index_t lanes) noexcept nogil:
    cdef vfloat loaded = load_lanes(weights, lanes)
    cdef int i
    for i in range(DOT_WINDOWS):
        accumulators[i] = accumulators[i] + load_lanes(windows[i] + offset, lanes) * loaded


cdef inline vfloat _compute_dot_products(const Panel* panel, const float** windows, const float* weights,
                                         index_t length) noexcept nogil:
    """Return the dot products of DOT_WINDOWS windows with one filter in the low lanes, summed in spans of `length`."""
    cdef vfloat[DOT_WINDOWS] accumulators
    cdef index_t segment, offset, k
    cdef int i
    for i in range(DOT_WINDOWS):
        accumulators[i] = vsplat(0)
    for segment in range(panel.segment_count):
        offset = panel.segment_offsets[segment]
        while offset < panel.segment_offsets[segment] + panel.depth:
            k = 0
            while k + LANES <= length:
                _add_products(accumulators, windows, offset + k, weights + k, LANES)
                k += LANES
            if k < length:
                _add_products(accumulators, windows, offset + k, weights + k, (length - k) & (LANES - 1))
            offset, weights = offset + length, weights + length
    return sum_vectors(accumulators, DOT_WINDOWS)


cdef void _convolve_dot_block(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    cdef index_t[MAX_POSITIONS] offsets
    cdef const float* windows[DOT_WINDOWS]
    cdef Epilogue epilogue = block.epilogue[0]
    cdef Panel panel
    cdef vfloat totals
    cdef const float* weights
    cdef bint is_residual_contiguous = epilogue.residual_stride == 1 or not epilogue.residual
    cdef bint is_contiguous = epilogue.column_count == 1 and not epilogue.negative_slopes and is_residual_contiguous
    cdef index_t positions = block.row_count * block.column_count, position = 0, count, column, i, window_index
    init_panel(&panel)
    _prepare_windows(&panel, params, block, offsets, True)
    while position < positions:
        count = min(positions - position, <index_t>DOT_WINDOWS)
        for i in range(DOT_WINDOWS):
            window_index = min(position + i, positions - 1)
            windows[i] = panel.a + (offsets[window_index] if panel.row_offsets else window_index * panel.a_row_stride)
        for column in range(epilogue.column_count):
            weights = params.weights + column * panel.segment_count * panel.depth
            totals = _compute_dot_products(&panel, windows, weights, params.panel_width) + vsplat(epilogue.bias[column])
            if is_contiguous:
                store_activated_vector(&epilogue, totals, block.first_position + position, 0, count)
            else:
                for i in range(count):
                    store_activated_vector(
                        &epilogue, vsplat(vlane(totals, i)), block.first_position + position + i, column, 1,
                    )
        position += DOT_WINDOWS


cdef void convolve_dot(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    """Compute a block of one group with few filters, vectorized along the window. The weights are (filters, K).

    `params.panel_width` is the length of a segment that is contiguous both in place and in a gathered copy, so the
    summation order is the same for both.
    """
    if block.column_count < 4 * DOT_WINDOWS:
        _convolve_dot_block(params, block)
    else:
        _convolve_split_rows(params, block, _convolve_dot_block, DOT_WINDOWS)
