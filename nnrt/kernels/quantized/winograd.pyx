"""An exact quantized 3x3 convolution by Winograd's F(4x4, 3x3), with int16 operands and int32 sums that wrap.

The transforms are scaled to integers. Transformed inputs are at most 100 * 255 in magnitude, and transformed weights
49 * 255, so both fit int16. The output transform gives a multiple of each sum modulo 2**32, by a factor that divides
576 = 9 * 64. The factor 9 has an inverse modulo 2**32, so the sum is recovered if it fits SUM_BITS bits.

Weights are transformed on every call, from the panels of the direct kernel, since they would take eight times the
memory. A pair of int16 holds bytes 0 and 2 of a K group, or bytes 1 and 3.
"""

from libc.stdint cimport int32_t, uint8_t

from nnrt.kernels.abi cimport OK, Context, count_tasks, get_task_start, index_t, parallel_for
from nnrt.kernels.gemm.epilogue cimport apply_fused_elementwise
from nnrt.kernels.quantized.gemm cimport QGemmArgs, broadcast_input_parameters, init_output, init_panel, select_panel
from nnrt.kernels.quantized.microkernel cimport (
    CORRECTION_ROW, HEADER_ROWS, MAX_VECTORS, OUTPUT_FLOAT32, OUTPUT_QUANTIZED, QuantizedPanel, get_max_panel_width,
    store_panel_sums, vbroadcast_k_group,
)
from nnrt.kernels.simd.vector cimport LANES, prefetch, vint, vsplat_int
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, count_chunks, vaccumulate, vblend_int16, vdot_bytes, vdot_int16, vint16, vload_bytes, vpin_int,
    vstore_bytes, vuint16,
)

cpdef enum:
    SUM_BITS = 26
    POINTS = 36
    MAX_BLOCK_TILES = 36
    SCRATCH_HEADER_BYTES = 64
    CHUNK_CHANNELS = 64  # The transformed weights of six points stay in L1.

cdef enum:
    TILE_ROWS = 6
    CHUNK_K_GROUPS = CHUNK_CHANNELS >> 2
    CHUNK_BYTES = 2 * CHUNK_CHANNELS
    INVERSE_OF_9 = 0x38e38e39


cdef struct QWinogradArgs:
    index_t image_count
    index_t channels       # A multiple of 4.
    index_t block_tiles    # The maximum number of tiles that share one transform of the weights.
    char* scratch          # For each thread: a header, a block's products with one panel, and its transformed inputs.
    index_t scratch_bytes
    QGemmArgs conv         # Its input is padded, and one vector past its end may be read.

cdef struct QWinogradJob:
    const QWinogradArgs* args
    index_t tile_rows
    index_t tile_columns
    index_t block_count
    index_t column_block_count  # Per block of tiles.
    index_t tasks

# Consecutive tiles.
cdef struct TileBlock:
    index_t first
    index_t count
    index_t pitch   # The tiles between points. It is odd, so that the points of a tile use different cache sets.
    char* inputs    # By chunk of channels, point and tile. The pairs of even channels precede those of odd ones.
    char* products  # By point and tile.

# The top left output pixel of a tile.
cdef struct TilePosition:
    index_t image
    index_t row
    index_t column


cdef inline TilePosition _locate_tile(const QWinogradJob* job, index_t tile) noexcept nogil:
    cdef index_t tile_row = tile // job.tile_columns
    return TilePosition(tile_row // job.tile_rows, 4 * (tile_row % job.tile_rows), 4 * (tile % job.tile_columns))


cdef inline void _transform_input_line(char* out, index_t stride, const vint16* x) noexcept nogil:
    cdef vint16 even_step = x[4] - x[2], odd_step = x[3] - x[1]
    cdef vint16 even = x[4] - (x[2] << 2), odd = x[3] - (x[1] << 2)
    vstore_bytes(out, <vint>(((x[0] - x[2]) << 2) + even_step))
    vstore_bytes(out + stride, <vint>(even + odd))
    vstore_bytes(out + 2 * stride, <vint>(even - odd))
    vstore_bytes(out + 3 * stride, <vint>(even_step + odd_step + odd_step))
    vstore_bytes(out + 4 * stride, <vint>(even_step - odd_step - odd_step))
    vstore_bytes(out + 5 * stride, <vint>(x[5] - x[3] - (odd_step << 2)))


cdef void _transform_inputs(const QWinogradJob* job, const TileBlock* block) noexcept nogil:
    cdef const QGemmArgs* conv = &job.args.conv
    cdef index_t point_stride = block.pitch * CHUNK_BYTES, tile, vector, channel, parity
    cdef index_t[6] row_offsets, column_offsets
    cdef vint16[POINTS] transformed_columns
    cdef vint16[6] line
    cdef TilePosition position
    cdef const uint8_t* x
    cdef char* out
    cdef int i, j
    for tile in range(block.count):
        position = _locate_tile(job, block.first + tile)
        # Pixels beyond the input affect only outputs that are not stored, so any pixel can replace them.
        for i in range(6):
            row_offsets[i] = min(position.row + i, conv.height + 1) * conv.image_row_stride
            column_offsets[i] = min(position.column + i, conv.width + 1) * conv.pixel_stride
        for vector in range(count_chunks(job.args.channels)):
            channel = vector * BYTE_LANES
            x = conv.x + position.image * conv.image_stride + channel
            for parity in range(2):
                for j in range(6):
                    for i in range(6):
                        line[i] = <vint16>vload_bytes(x + row_offsets[i] + column_offsets[j])
                        line[i] = <vint16>(<vuint16>line[i] >> 8) if parity else <vint16>(line[i] & 255)
                    _transform_input_line(<char*>&transformed_columns[j], 6 * BYTE_LANES, line)
                out = block.inputs + channel // CHUNK_CHANNELS * POINTS * point_stride + tile * CHUNK_BYTES
                out += parity * CHUNK_CHANNELS + channel % CHUNK_CHANNELS
                for i in range(6):
                    _transform_input_line(out + 6 * i * point_stride, point_stride, &transformed_columns[6 * i])


cdef inline vint16 _transform_taps(const vint16* taps, const int point) noexcept nogil:
    """Evaluate the polynomial of three `taps` at 0, 1, -1, 2, -2 or infinity, by `point`."""
    if point == 0 or point == 5:
        return taps[0] if point == 0 else taps[2]
    if point <= 2:
        return taps[0] + taps[2] + taps[1] if point == 1 else taps[0] + taps[2] - taps[1]
    if point == 3:
        return taps[0] + (taps[2] << 2) + (taps[1] + taps[1])
    return taps[0] + (taps[2] << 2) - (taps[1] + taps[1])


cdef inline void _transform_weight_vector(vint* out, const char* weights, index_t tap_stride, vint16 correction,
                                          const int point_row) noexcept nogil:
    cdef int vectors = get_max_panel_width() // LANES, parity, factor, i, j
    cdef bint is_doubled = point_row in (3, 4)
    cdef vint16[3] column
    cdef vint16[2][3] rows
    for j in range(3):
        for parity in range(2):
            # One byte multiply-add selects, widens and scales a tap. That reduces the points 2 and -2 to 1 and -1.
            for i in range(3):
                factor = 1 << i * is_doubled
                column[i] = <vint16>vdot_bytes(vsplat_int(factor * 0x10001 << 8 * parity),
                                               vload_bytes(weights + (3 * i + j) * tap_stride))
            rows[parity][j] = _transform_taps(column, point_row - 2 * is_doubled) + correction
    for parity in range(2):
        for j in range(6):
            out[(2 * j * CHUNK_K_GROUPS + parity) * vectors] = <vint>_transform_taps(rows[parity], j)


cdef inline void _transform_weight_row(vint* out, const QuantizedPanel* panel, index_t channels, index_t first,
                                       index_t count, const int point_row) noexcept nogil:
    """Transform `count` K groups from `first` of each tap, for the six points of `point_row`."""
    cdef index_t vectors = (panel.columns + LANES - 1) // LANES, row_bytes = vectors * BYTE_LANES, j, _
    cdef index_t tap_stride = (channels >> 2) * row_bytes
    cdef const char* weights = panel.packed + (HEADER_ROWS + first) * row_bytes
    cdef vint16[3] tap_corrections
    cdef vint16[MAX_VECTORS] corrections
    cdef vint loaded
    for j in range(vectors):
        loaded = vload_bytes(panel.packed + CORRECTION_ROW * row_bytes + j * BYTE_LANES)
        tap_corrections[0] = tap_corrections[1] = tap_corrections[2] = <vint16>vblend_int16(loaded, loaded << 16)
        corrections[j] = _transform_taps(tap_corrections, point_row)
    for _ in range(count):
        for j in range(vectors):
            _transform_weight_vector(out + j, weights + j * BYTE_LANES, tap_stride, corrections[j], point_row)
        out, weights = out + 2 * get_max_panel_width() // LANES, weights + row_bytes


cdef void _transform_weights(vint* out, const QuantizedPanel* panel, index_t channels, index_t first, index_t count,
                             index_t point_row) noexcept nogil:
    if point_row == 0:
        _transform_weight_row(out, panel, channels, first, count, 0)
    elif point_row == 1:
        _transform_weight_row(out, panel, channels, first, count, 1)
    elif point_row == 2:
        _transform_weight_row(out, panel, channels, first, count, 2)
    elif point_row == 3:
        _transform_weight_row(out, panel, channels, first, count, 3)
    elif point_row == 4:
        _transform_weight_row(out, panel, channels, first, count, 4)
    else:
        _transform_weight_row(out, panel, channels, first, count, 5)


cdef inline void _accumulate_pairs(vint* accumulators, const char* x, const vint* weights,
                                   const int rows) noexcept nogil:
    cdef int vectors = get_max_panel_width() // LANES, i, j
    cdef vint[MAX_VECTORS] loaded
    cdef vint inputs
    for j in range(vectors):
        loaded[j] = vpin_int(weights[j])
    for i in range(rows):
        inputs = vbroadcast_k_group(<const uint8_t*>x + i * CHUNK_BYTES)
        for j in range(vectors):
            accumulators[i * vectors + j] = vaccumulate(accumulators[i * vectors + j], vdot_int16(inputs, loaded[j]))


cdef inline void _multiply_rows(char* products, const char* x, const vint* weights, index_t count, bint is_first,
                                const int rows) noexcept nogil:
    cdef int vectors = get_max_panel_width() // LANES, i, j
    cdef vint[TILE_ROWS * MAX_VECTORS] accumulators
    cdef const char* end = x + 4 * count
    for i in range(rows):
        for j in range(vectors):
            accumulators[i * vectors + j] = (vsplat_int(0) if is_first
                                             else vload_bytes(products + (i * vectors + j) * BYTE_LANES))
    while True:
        _accumulate_pairs(accumulators, x, weights, rows)
        _accumulate_pairs(accumulators, x + CHUNK_CHANNELS, weights + vectors, rows)
        x, weights = x + 4, weights + 2 * vectors
        if x == end:
            break
    for i in range(rows):
        for j in range(vectors):
            vstore_bytes(products + (i * vectors + j) * BYTE_LANES, accumulators[i * vectors + j])


cdef void _multiply_point(const TileBlock* block, index_t point, const vint* weights, index_t first,
                          index_t count) noexcept nogil:
    """Add to the products of `point` those of `count` K groups from `first`."""
    cdef index_t remaining = block.count, rows
    cdef char* products = block.products + point * block.pitch * 4 * get_max_panel_width()
    cdef const char* x = block.inputs + (first // CHUNK_K_GROUPS * POINTS + point) * block.pitch * CHUNK_BYTES
    while remaining:
        if remaining >= TILE_ROWS and remaining not in (7, 8):
            rows = TILE_ROWS
            _multiply_rows(products, x, weights, count, first == 0, TILE_ROWS)
        elif remaining >= 4:
            rows = 4
            _multiply_rows(products, x, weights, count, first == 0, 4)
        elif remaining == 3:
            rows = 3
            _multiply_rows(products, x, weights, count, first == 0, 3)
        else:
            rows = 1
            _multiply_rows(products, x, weights, count, first == 0, 1)
        products, x = products + rows * 4 * get_max_panel_width(), x + rows * CHUNK_BYTES
        remaining -= rows


cdef void _multiply_panel(const TileBlock* block, const QuantizedPanel* panel, index_t channels) noexcept nogil:
    cdef vint[6 * 2 * CHUNK_K_GROUPS * MAX_VECTORS] weights
    cdef index_t point_vectors = 2 * CHUNK_K_GROUPS * get_max_panel_width() // LANES, point_row, first, count, i, _
    cdef const char* prefetch_address = panel.packed + (4 * HEADER_ROWS + 9 * channels) * get_max_panel_width()
    for i in range(6 * point_vectors if panel.columns <= get_max_panel_width() - LANES else 0):
        weights[i] = vsplat_int(0)
    for point_row in range(6):
        first = 0
        while 4 * first < channels:
            count = min((channels >> 2) - first, <index_t>CHUNK_K_GROUPS)
            _transform_weights(weights, panel, channels, first, count, point_row)
            for i in range(6):
                for _ in range((count * get_max_panel_width() + 63) >> 6):  # In total, the next panel.
                    prefetch(prefetch_address)
                    prefetch_address += 64
                _multiply_point(block, 6 * point_row + i, weights + i * point_vectors, first, count)
            first += count


cdef inline void _transform_output_line(vint* out, const char* products, index_t stride) noexcept nogil:
    """Compute 24, 12, 6 and 6 times the four outputs of one line."""
    cdef vint[6] line
    cdef int i
    for i in range(6):
        line[i] = vload_bytes(products + i * stride)
    cdef vint inner_sum = line[1] + line[2], inner_difference = line[1] - line[2]
    cdef vint outer_sum = line[3] + line[4], outer_difference = line[3] - line[4]
    out[0] = ((line[0] - inner_sum) << 2) + line[0] + line[0] + outer_sum
    out[1] = outer_difference - inner_difference - inner_difference
    out[2] = outer_sum - inner_sum
    out[3] = ((outer_difference + line[5] + (line[5] << 1)) << 1) - inner_difference


cdef inline void _transform_outputs(vint* sums, index_t row_stride, index_t vectors, const char* products,
                                    index_t point_stride) noexcept nogil:
    """Compute one vector of columns for the 16 pixels of a tile."""
    cdef vint[6 * 4] transformed_rows
    cdef vint[4] line
    cdef int i, j
    for i in range(6):
        _transform_output_line(&transformed_rows[4 * i], products + 6 * i * point_stride, point_stride)
    for j in range(4):
        _transform_output_line(line, <const char*>&transformed_rows[j], 4 * BYTE_LANES)
        for i in range(4):
            line[i] = line[i] * vsplat_int(INVERSE_OF_9) << min(i, 2) + min(j, 2)
            sums[i * row_stride + j * vectors] = line[i] >> 32 - SUM_BITS


cdef void _store_outputs(const QWinogradJob* job, const TileBlock* block, QuantizedPanel* panel) noexcept nogil:
    """Transform the products of `block` with `panel`, and store them by runs of tiles in one row."""
    cdef const QGemmArgs* conv = &job.args.conv
    cdef vint[16 * TILE_ROWS * MAX_VECTORS] sums
    cdef int32_t[4 * TILE_ROWS] zero_points
    cdef float[4 * TILE_ROWS] row_scales
    cdef index_t vectors = (panel.columns + LANES - 1) // LANES, row_stride = 4 * TILE_ROWS * vectors
    cdef index_t tile_bytes = 4 * get_max_panel_width(), tile = 0, tile_count, pixel_count, i, j
    cdef index_t item_bytes = 1 if conv.output_kind == OUTPUT_QUANTIZED else 4
    cdef TilePosition position
    init_output(panel, conv, zero_points, row_scales)
    while tile < block.count:
        position = _locate_tile(job, block.first + tile)
        tile_count = min(block.count - tile, job.tile_columns - (position.column >> 2), <index_t>TILE_ROWS)
        for i in range(tile_count):
            for j in range(vectors):
                _transform_outputs(sums + 4 * i * vectors + j, row_stride, vectors,
                                   block.products + (tile + i) * tile_bytes + j * BYTE_LANES, block.pitch * tile_bytes)
        pixel_count = min(4 * tile_count, conv.width - position.column)
        for i in range(min(conv.height - position.row, 4)):
            panel.row = (position.image * conv.height + position.row + i) * conv.width + position.column
            panel.out = conv.out + panel.row * conv.out_stride + panel.column * item_bytes
            if conv.output_kind != OUTPUT_QUANTIZED:
                broadcast_input_parameters(zero_points, row_scales, conv, panel.row, pixel_count)
            store_panel_sums(panel, sums + i * row_stride, pixel_count)
            if conv.output_kind == OUTPUT_FLOAT32:
                apply_fused_elementwise(panel.epilogue, panel.row, pixel_count, panel.column, panel.columns)
        tile += tile_count


cdef inline index_t* _get_transformed_block(const QWinogradArgs* args, index_t thread) noexcept nogil:
    """Return the index of the block whose inputs are in the scratch of `thread`, which its next task may reuse."""
    return <index_t*>(args.scratch + thread * args.scratch_bytes)


cdef void _run_task(const void* raw_job, index_t task, index_t thread) noexcept nogil:
    cdef const QWinogradJob* job = <const QWinogradJob*>raw_job
    cdef const QWinogradArgs* args = job.args
    cdef index_t tile_count = args.image_count * job.tile_rows * job.tile_columns
    cdef index_t item_count = job.block_count * job.column_block_count, item, index, panel_index
    cdef index_t panel_count = (args.conv.columns + args.conv.panel_width - 1) // args.conv.panel_width
    cdef QuantizedPanel panel
    cdef TileBlock block
    cdef index_t* transformed_block = _get_transformed_block(args, thread)
    block.products = <char*>transformed_block + SCRATCH_HEADER_BYTES
    block.inputs = block.products + POINTS * (args.block_tiles | 1) * 4 * get_max_panel_width()
    init_panel(&panel, &args.conv)
    panel.row_sums, panel.has_scaled_row_sums = NULL, False
    for item in range(get_task_start(item_count, task, job.tasks), get_task_start(item_count, task + 1, job.tasks)):
        index = item // job.column_block_count
        block.first = get_task_start(tile_count, index, job.block_count)
        block.count = get_task_start(tile_count, index + 1, job.block_count) - block.first
        block.pitch = block.count | 1
        if transformed_block[0] != index:
            _transform_inputs(job, &block)
            transformed_block[0] = index
        index = item % job.column_block_count
        for panel_index in range(get_task_start(panel_count, index, job.column_block_count),
                                 get_task_start(panel_count, index + 1, job.column_block_count)):
            panel.column = panel_index * args.conv.panel_width
            select_panel(&panel, NULL, &args.conv, args.conv.packed, 0, panel.column)
            _multiply_panel(&block, &panel, args.channels)
            _store_outputs(job, &block, &panel)


cdef api int qconv_winograd(const QWinogradArgs* args, Context* context) noexcept nogil:
    """Compute an 8-bit 3x3 convolution exactly by Winograd's method in int16; chosen on x86 without VNNI."""
    cdef index_t tile_rows = (args.conv.height + 3) >> 2, tile_columns = (args.conv.width + 3) >> 2
    cdef index_t tile_count = args.image_count * tile_rows * tile_columns
    if not tile_count:
        return OK
    cdef index_t panel_count = (args.conv.columns + args.conv.panel_width - 1) // args.conv.panel_width
    cdef index_t block_count = (tile_count + args.block_tiles - 1) // args.block_tiles
    cdef index_t tasks = count_tasks(context, block_count * panel_count,
                                     4 * tile_count * args.channels * args.conv.columns // LANES)
    cdef index_t column_block_count = min((tasks + block_count - 1) // block_count, panel_count), thread
    for thread in range(context.thread_count if tasks > 1 else 1):
        _get_transformed_block(args, thread)[0] = -1
    cdef QWinogradJob job = QWinogradJob(args, tile_rows, tile_columns, block_count, column_block_count, tasks)
    parallel_for(context, _run_task, &job, tasks)
    return OK
