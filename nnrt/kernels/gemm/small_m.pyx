"""GEMM of a few rows with packed weights that come from memory, each of which is read once and widened in registers.

One core reads four sequential streams 1.5 times as fast as one. So the panels are divided into four ranges, and a
group of one panel from each advances together, a K block at a time. A result's summation order depends only on K.
"""

from libc.stdint cimport int32_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport apply_fused_elementwise, bind_epilogue
from nnrt.kernels.gemm.gemv cimport PACKED_BFLOAT16, PACKED_FLOAT16, PACKED_FLOAT32, accumulate_gemv, load_weights
from nnrt.kernels.gemm.microkernel cimport (
    MAX_ACCUMULATORS, Panel, apply_panel_epilogue, init_accumulators, round_up_to_lanes,
)
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport (
    FAST_HALF, LANES, REGISTERS, prefetch, vfloat, vfrom_bits, vint, vlane_indices, vload, vload_int, vmaterialize,
    vshuffle, vsplat, vsplat_int,
)

cdef enum:
    STREAM_COUNT = 4
    PANEL_VECTORS = 2 + REGISTERS // 32 * 2
    PANEL_WIDTH = PANEL_VECTORS * LANES
    ROW_VECTORS = STREAM_COUNT * PANEL_VECTORS
    MAX_TILE_ROWS = 6
    BLOCK_DEPTH = 32  # A longer run in one stream reads more slowly.
    PREFETCH_DISTANCE = 768  # In bytes, in each stream.

MIN_STREAMED_COLUMNS = 2 * STREAM_COUNT * PANEL_WIDTH


cdef struct StreamedGemm:
    const GemmOperands* operands
    const Epilogue* epilogue
    index_t panel_count  # Of whole panels.
    index_t group_count  # Stream s starts at panel `s * group_count`.


cdef inline index_t _get_element_bytes(const int format) noexcept nogil:
    return 4 if format == PACKED_FLOAT32 else 2


cdef inline void _load_panel_row(vfloat* loaded, const char* weights, const int format) noexcept nogil:
    """Each two vectors of bfloat16 become their even and their odd columns, which needs no shuffle."""
    cdef vint pairs
    cdef int j
    for j in range(PANEL_VECTORS):
        if format == PACKED_BFLOAT16:
            pairs = vload_int(<const int32_t*>weights + j // 2 * LANES)
            loaded[j] = vfrom_bits(pairs & vsplat_int(-65536)) if j % 2 else vfrom_bits(pairs << 16)
        else:
            loaded[j] = load_weights(weights, j * LANES, format)
        loaded[j] = vmaterialize(loaded[j])


cdef inline void _multiply_tile(vfloat* totals, const float* a, index_t row_stride, const char** weights,
                                index_t start, index_t end, const int format, const int row_count,
                                const int stream_count) noexcept nogil:
    """Add the products for K in [start, end) to `totals`, whose rows are ROW_VECTORS apart."""
    cdef vfloat[MAX_ACCUMULATORS] accumulators
    cdef vfloat[PANEL_VECTORS] loaded
    cdef index_t row_bytes = PANEL_WIDTH * _get_element_bytes(format), k
    cdef int vector_count = stream_count * PANEL_VECTORS, stream, index, i, j
    for i in range(row_count):
        for j in range(vector_count):
            accumulators[i * vector_count + j] = vsplat(0)
    for k in range(start, end):
        for stream in range(stream_count):
            for j in range((row_bytes + 63) // 64):
                prefetch(weights[stream] + k * row_bytes + 64 * j + PREFETCH_DISTANCE)
            _load_panel_row(loaded, weights[stream] + k * row_bytes, format)
            for i in range(row_count):
                for j in range(PANEL_VECTORS):
                    index = i * vector_count + stream * PANEL_VECTORS + j
                    accumulators[index] = accumulators[index] + vsplat(a[i * row_stride + k]) * loaded[j]
    for i in range(row_count):
        for j in range(vector_count):
            totals[i * ROW_VECTORS + j] = totals[i * ROW_VECTORS + j] + accumulators[i * vector_count + j]


cdef inline void _multiply_block(vfloat* totals, const GemmOperands* operands, const char** weights, index_t start,
                                 index_t end, index_t tile_rows, const int format) noexcept nogil:
    cdef index_t stride = operands.a_row_stride, row, row_count, stream
    cdef const float* a = operands.a
    cdef vfloat* tile
    if operands.row_count == 1:
        _multiply_tile(totals, a, stride, weights, start, end, format, 1, STREAM_COUNT)
        return
    if operands.row_count == 2:
        for stream in range(0, STREAM_COUNT, 2):
            _multiply_tile(totals + stream * PANEL_VECTORS, a, stride, weights + stream, start, end, format, 2, 2)
        return
    for stream in range(STREAM_COUNT):
        row = 0
        while row < operands.row_count:
            a, tile = operands.a + row * stride, totals + row * ROW_VECTORS + stream * PANEL_VECTORS
            row_count = min(tile_rows, operands.row_count - row)
            if row_count == 3:
                _multiply_tile(tile, a, stride, weights + stream, start, end, format, 3, 1)
            elif row_count == 4:
                _multiply_tile(tile, a, stride, weights + stream, start, end, format, 4, 1)
            elif row_count == 5:
                _multiply_tile(tile, a, stride, weights + stream, start, end, format, 5, 1)
            else:
                _multiply_tile(tile, a, stride, weights + stream, start, end, format, MAX_TILE_ROWS, 1)
            row += row_count


cdef void _multiply_group(vfloat* totals, const GemmOperands* operands, const char** weights) noexcept nogil:
    cdef index_t tile_count = (operands.row_count + MAX_TILE_ROWS - 1) // MAX_TILE_ROWS, start = 0, end, index
    # Equal tiles. Up to MAX_STREAMED_ROWS, this leaves at least 3 rows for the last.
    cdef index_t tile_rows = (operands.row_count + tile_count - 1) // tile_count
    for index in range(operands.row_count * ROW_VECTORS):
        totals[index] = vsplat(0)
    while start < operands.depth:
        end = min(start + BLOCK_DEPTH, operands.depth)
        if operands.format == PACKED_FLOAT32:
            _multiply_block(totals, operands, weights, start, end, tile_rows, PACKED_FLOAT32)
        elif operands.format == PACKED_BFLOAT16:
            _multiply_block(totals, operands, weights, start, end, tile_rows, PACKED_BFLOAT16)
        elif FAST_HALF:
            _multiply_block(totals, operands, weights, start, end, tile_rows, PACKED_FLOAT16)
        start = end


cdef void _store_panel(const vfloat* totals, const StreamedGemm* gemm, index_t column) noexcept nogil:
    cdef vint lanes = vlane_indices(), order = (lanes >> 1) + (lanes & vsplat_int(1)) * vsplat_int(LANES)
    cdef vfloat[PANEL_VECTORS] values
    cdef Panel panel
    cdef index_t row
    cdef int j
    panel.column_count = PANEL_WIDTH
    bind_epilogue(&panel, gemm.epilogue, 0, column)
    for row in range(gemm.operands.row_count):
        for j in range(PANEL_VECTORS):
            values[j] = totals[j]
            if gemm.operands.format == PACKED_BFLOAT16:
                values[j] = vshuffle(totals[j & -2], totals[j | 1], order + vsplat_int(j % 2 * LANES // 2))
            values[j] = values[j] + vload(panel.bias + j * LANES)
        apply_panel_epilogue(values, &panel, row, 1, PANEL_VECTORS)
        totals += ROW_VECTORS


cdef void _multiply_groups(const void* arguments, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const StreamedGemm* gemm = <const StreamedGemm*>arguments
    cdef const GemmOperands* operands = gemm.operands
    cdef vfloat[MAX_STREAMED_ROWS * ROW_VECTORS] totals
    cdef const char* weights[STREAM_COUNT]
    cdef index_t panel_bytes = operands.depth * PANEL_WIDTH * _get_element_bytes(operands.format)
    cdef index_t group, stream, panel, count
    for group in range(first, end):
        for stream in range(STREAM_COUNT):  # A stream that has ended repeats the last panel.
            panel = min(stream * gemm.group_count + group, gemm.panel_count - 1)
            weights[stream] = <const char*>operands.b + panel * panel_bytes
        _multiply_group(totals, operands, weights)
        for stream in range(STREAM_COUNT):
            panel = stream * gemm.group_count + group
            if panel < gemm.panel_count:
                _store_panel(totals + stream * PANEL_VECTORS, gemm, panel * PANEL_WIDTH)
    for stream in range(STREAM_COUNT):
        panel = stream * gemm.group_count + first
        count = min(end - first, gemm.panel_count - panel)
        if count > 0:
            apply_fused_elementwise(gemm.epilogue, 0, operands.row_count, panel * PANEL_WIDTH, count * PANEL_WIDTH)


cdef void _multiply_partial_panel(const GemmOperands* operands, const Epilogue* epilogue, index_t start) noexcept nogil:
    cdef index_t column_count = epilogue.column_count - start, width = round_up_to_lanes(column_count), row, j
    cdef vfloat[8] accumulators
    cdef Panel panel
    for j in range(width // LANES):
        panel.column_count = min(column_count - j * LANES, <index_t>LANES)
        bind_epilogue(&panel, epilogue, 0, start + j * LANES)
        for row in range(operands.row_count):
            init_accumulators(accumulators, panel.bias, 1, 1)
            accumulate_gemv(
                accumulators, operands.a + row * operands.a_row_stride, 1, operands.depth, NULL, operands.b,
                start * operands.depth + j * LANES, width, LANES, operands.format, 1,
            )
            apply_panel_epilogue(accumulators, &panel, row, 1, 1)
    apply_fused_elementwise(epilogue, 0, operands.row_count, start, column_count)


cdef void multiply_streamed(const GemmOperands* operands, const Epilogue* epilogue, Context* context) noexcept nogil:
    cdef index_t panel_count = epilogue.column_count // PANEL_WIDTH
    cdef StreamedGemm gemm = StreamedGemm(
        operands, epilogue, panel_count, (panel_count + STREAM_COUNT - 1) // STREAM_COUNT
    )
    parallelize_range(
        context, _multiply_groups, &gemm, gemm.group_count,
        (operands.row_count + 3) * operands.depth * epilogue.column_count // (6 * LANES),
    )
    if epilogue.column_count % PANEL_WIDTH:
        _multiply_partial_panel(operands, epilogue, panel_count * PANEL_WIDTH)
