"""Integer GEMM with block-quantized weights. Each block of a float32 row is rounded to int8 with a scale of its own.

A lane holds one column. Its int32 has four weights of 7 or 8 bits, or eight of 4 bits, consecutive along K and
lowest first. Vector j of every panel is stored in stream j, because one core reads four sequential streams from memory
1.5 times as fast as one. K is processed in chunks, whose sums of 4-bit products fit int16 accumulators.
"""

from libc.math cimport NAN
from libc.stdint cimport int8_t, int32_t, uint8_t

from nnrt.kernels.abi cimport OK, Context, count_tasks, index_t
from nnrt.kernels.gemm.blocked cimport pack_panel
from nnrt.kernels.gemm.epilogue cimport apply_fused_elementwise, bind_epilogue
from nnrt.kernels.gemm.gemv cimport load_weights
from nnrt.kernels.gemm.grid cimport AxisPartition, Grid, get_even_block_size, parallelize_grid
from nnrt.kernels.gemm.microkernel cimport Panel, apply_panel_epilogue
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_VNNI, vadd_widened_pairs, vdot, vdot_int16, vload_bytes, vones_int16, vpack_to_int16,
    vpack_to_uint8, vpermute, vpermute_after_pack, vpin_int, vsplat_byte, vstore_bytes, vstore_bytes_part, vsum_int,
)
from nnrt.kernels.simd.vector cimport (
    LANES, REGISTERS, prefetch, vbits, vfloat, vfrom_bits, vint, vlane, vlane_indices, vload, vload_part, vmaterialize,
    vmax_int, vround_to_int, vsplat, vsplat_int, vto_float,
)


cdef extern from "simd_block_dot.h" nogil:
    vint vdot_nonnegative_pairs(vint weights, vint inputs)
    vint vdot_signed_pairs(vint weights, vint inputs)
    vint vaccumulate_int16(vint accumulators, vint)
    vint vdeinterleave_bytes(vint)


cdef enum:
    STREAM_COUNT = 4
    PANEL_WIDTH = STREAM_COUNT * LANES
    GROUP_ROWS = 4
    GROUP_VECTORS = 2 + REGISTERS // 32 * 2  # The width of a tile of more than two rows.
    MAX_CHUNK_SIZE = 32
    CHUNK_VECTORS = MAX_CHUNK_SIZE // LANES
    PREFETCH_DISTANCE = 512  # In bytes, in each stream.
    MIN_UNPACKED_ROWS = 16  # From this many rows, unpacking each panel's nibbles once is faster.
    ROW_BLOCK_BYTES = 192 * 1024  # The L2 budget for quantized rows.
    MIN_BLOCK_ROWS = 64


cdef enum Encoding:
    NIBBLES, UNPACKED_NIBBLES, SEVEN_BIT_BYTES, SIGNED_BYTES


# One chunk of a quantized row. The rows of a group alternate, chunk by chunk.
cdef struct Chunk:
    int8_t values[MAX_CHUNK_SIZE]  # For 4-bit weights, in the order of `vdeinterleave_bytes`.
    int32_t initial_sum            # Cancels the offset of unsigned weights.
    float scale
    float sum                      # Of `values`.


LIMITS = {
    "stream_count": STREAM_COUNT,
    "panel_width": PANEL_WIDTH,
    "group_rows": GROUP_ROWS,
    "max_chunk_size": MAX_CHUNK_SIZE,
    "chunk_bytes": sizeof(Chunk),
    "min_unpacked_rows": MIN_UNPACKED_ROWS,
}


def pack_streams(const uint8_t[:, ::1] columns, uint8_t[:, :, ::1] streams):
    """Fill `streams`, indexed by stream and panel, from `columns`: one row of whole int32 values per column."""
    cdef index_t word_count = columns.shape[1] // 4, vector, count
    with nogil:
        for vector in range((columns.shape[0] + LANES - 1) // LANES):
            count = min(columns.shape[0] - vector * LANES, <index_t>LANES)
            pack_panel(
                <float*>&streams[vector % STREAM_COUNT, vector // STREAM_COUNT, 0],
                <const float*>&columns[vector * LANES, 0], word_count, count, 1, word_count,
            )


cdef inline Chunk* _locate_row(const BlockGemmArgs* args, index_t row) noexcept nogil:
    return <Chunk*>args.quantized_rows + (row & -GROUP_ROWS) * args.chunk_count + (row & (GROUP_ROWS - 1))


cdef inline void _load_chunk(vfloat* values, const BlockGemmArgs* args, const float* x, index_t index) noexcept nogil:
    cdef index_t start = index * args.chunk_size, count = min(args.chunk_size, args.depth - start)
    cdef int j
    if count == MAX_CHUNK_SIZE:
        for j in range(CHUNK_VECTORS):
            values[j] = vload(x + start + j * LANES)
    else:
        for j in range(CHUNK_VECTORS):
            values[j] = vload_part(x + start + j * LANES, min(max(count - j * LANES, 0), <index_t>LANES))


cdef inline float _find_max_magnitude(const BlockGemmArgs* args, const float* x, index_t first,
                                      index_t end) noexcept nogil:
    """Compare the chunks' values by their bits, which makes NaN the largest."""
    cdef vfloat[CHUNK_VECTORS] values
    cdef vint largest = vsplat_int(0)
    cdef index_t index
    cdef int j
    for index in range(first, end):
        _load_chunk(values, args, x, index)
        for j in range(CHUNK_VECTORS):
            largest = vmax_int(largest, vbits(values[j]) & vsplat_int(0x7FFFFFFF))
    for j in range(4):
        if 1 << j < LANES:
            largest = vmax_int(largest, vpermute(largest, vlane_indices() ^ vsplat_int(1 << j)))
    return vlane(vfrom_bits(largest), 0)


cdef inline void _quantize_chunk(Chunk* chunk, const vfloat* values, float factor, index_t bits) noexcept nogil:
    cdef vint[CHUNK_VECTORS] unsigned_values
    cdef vint total = vsplat_int(0), packed
    cdef int32_t value_sum
    cdef int j
    for j in range(CHUNK_VECTORS):
        packed = vround_to_int(values[j] * vsplat(factor))
        total, unsigned_values[j] = total + packed, packed + vsplat_int(128)
    for j in range(0, CHUNK_VECTORS, 4):
        packed = vpack_to_uint8(
            vpack_to_int16(unsigned_values[j], unsigned_values[j + 1]),
            vpack_to_int16(unsigned_values[(j + 2) % CHUNK_VECTORS], unsigned_values[(j + 3) % CHUNK_VECTORS]),
        )
        packed = vpermute_after_pack(packed, 0) ^ vsplat_byte(128)
        if bits == 4:
            packed = vdeinterleave_bytes(packed)
        vstore_bytes_part(chunk.values + j * LANES, packed, min(<index_t>BYTE_LANES, <index_t>MAX_CHUNK_SIZE))
    value_sum = vsum_int(total)
    chunk.sum = value_sum
    chunk.initial_sum = -(1 << (bits - 1)) * value_sum if HAS_VNNI or bits < 8 else 0
    if bits == 4 and not HAS_VNNI:  # The low int16 wraps on the way, but ends within 32 * 8 * 127.
        chunk.initial_sum &= 0xFFFF


cdef void _quantize_rows(const void* raw_args, index_t first_row, index_t end_row, index_t thread) noexcept nogil:
    cdef const BlockGemmArgs* args = <const BlockGemmArgs*>raw_args
    cdef vfloat[CHUNK_VECTORS] values
    cdef const float* x
    cdef Chunk* chunks
    cdef float magnitude, factor, scale
    cdef index_t row, first, end, index
    for row in range(first_row, end_row):
        x, chunks, first = args.x + row * args.row_stride, _locate_row(args, row), 0
        while first < args.chunk_count:
            end = min(first + args.chunks_per_block, args.chunk_count)
            magnitude = _find_max_magnitude(args, x, first, end)
            # A block whose scale would be subnormal becomes zeros. One that is not finite makes the row's results NaN.
            factor = <float>127 / magnitude if magnitude > <float>1.5e-36 else 0
            scale = magnitude * <float>(1.0 / 127) if magnitude <= <float>3.4028234e38 else NAN
            for index in range(first, end):
                _load_chunk(values, args, x, index)
                _quantize_chunk(chunks + index * GROUP_ROWS, values, factor, args.bits)
                chunks[index * GROUP_ROWS].scale = scale
            first = end


cdef struct Tile:
    const Chunk* chunks
    const char* weights
    index_t stream_bytes
    index_t parameter_offset      # Of its first column and block, in the scales and the zero points.
    const char* prefetch_address  # In the first stream.
    index_t prefetch_step         # Per half chunk and vector.


cdef inline vint _extract_nibbles(vint packed, const int half) noexcept nogil:
    return (packed >> 4 * half) & vsplat_byte(15)


cdef inline vint _broadcast_word(const void* address) noexcept nogil:
    """Broadcast four bytes as a float, which needs only a load unit."""
    return vbits(vmaterialize(vsplat((<const float*>address)[0])))


cdef inline vint _multiply_add(vint sums, vint weights, vint inputs, const int encoding) noexcept nogil:
    if HAS_VNNI:
        return vdot(sums, weights, inputs)
    if encoding == SIGNED_BYTES:
        return vadd_widened_pairs(sums, vdot_signed_pairs(weights, inputs))
    if encoding == SEVEN_BIT_BYTES:
        return vadd_widened_pairs(sums, vdot_nonnegative_pairs(weights, inputs))
    return vaccumulate_int16(sums, vdot_nonnegative_pairs(weights, inputs))


cdef inline void _accumulate_word(vint* sums, const Chunk* chunks, const char* weights, index_t stream_bytes,
                                  const int word, const int encoding, const int rows,
                                  const int vectors) noexcept nogil:
    """Add the products of the four input bytes at index `word` of each row's chunk."""
    cdef vint[STREAM_COUNT] loaded
    cdef vint inputs
    cdef int i, j
    for j in range(vectors):
        if encoding == NIBBLES:
            loaded[j] = _extract_nibbles(vload_bytes(weights + j * stream_bytes + word // 2 * BYTE_LANES), word % 2)
        else:
            loaded[j] = vload_bytes(weights + j * stream_bytes + word * BYTE_LANES)
        if HAS_VNNI and encoding == SIGNED_BYTES:
            loaded[j] = loaded[j] ^ vsplat_byte(128)
        loaded[j] = vpin_int(loaded[j])
    for i in range(rows):
        inputs = _broadcast_word(chunks[i].values + 4 * word)
        for j in range(vectors):
            sums[i * vectors + j] = _multiply_add(sums[i * vectors + j], loaded[j], inputs, encoding)


cdef inline void _accumulate_half_chunk(vint* sums, const Chunk* chunks, const char* weights, index_t stream_bytes,
                                        const int half, const int encoding, const int rows,
                                        const int vectors) noexcept nogil:
    # Unrolled by hand: the compiler would not unroll this loop.
    _accumulate_word(sums, chunks, weights, stream_bytes, 4 * half, encoding, rows, vectors)
    _accumulate_word(sums, chunks, weights, stream_bytes, 4 * half + 1, encoding, rows, vectors)
    _accumulate_word(sums, chunks, weights, stream_bytes, 4 * half + 2, encoding, rows, vectors)
    _accumulate_word(sums, chunks, weights, stream_bytes, 4 * half + 3, encoding, rows, vectors)


cdef inline const char* _prefetch_streams(const char* address, index_t stream_bytes, index_t step, const int encoding,
                                          const int vectors) noexcept nogil:
    """Prefetch from every stream, in all as many bytes as a half chunk of the tile reads. Return the next address."""
    cdef int byte_count = BYTE_LANES * (2 if encoding == NIBBLES else 4) * vectors // STREAM_COUNT, line, j
    if encoding != UNPACKED_NIBBLES:
        for j in range(STREAM_COUNT):
            for line in range((byte_count + 63) // 64):
                prefetch(address + j * stream_bytes + 64 * line)
    return address + step * vectors


cdef inline void _add_scaled_sums(vfloat* totals, const vint* sums, const Chunk* chunks, const BlockValues* scales,
                                  const BlockValues* zero_points, index_t offset, const int encoding, const int rows,
                                  const int vectors) noexcept nogil:
    cdef vfloat scale, zero_point, value
    cdef vint wide_sum
    cdef int i, j
    for j in range(vectors):
        scale = load_weights(scales.values, offset + j * LANES, scales.format)
        if zero_points:
            zero_point = load_weights(zero_points.values, offset + j * LANES, zero_points.format)
        for i in range(rows):
            wide_sum = sums[i * vectors + j]
            if not HAS_VNNI and encoding in (NIBBLES, UNPACKED_NIBBLES):
                wide_sum = vdot_int16(wide_sum, vones_int16())
            value = vto_float(wide_sum)
            if zero_points:
                value = value - zero_point * vsplat(chunks[i].sum)
            totals[i * STREAM_COUNT + j] = totals[i * STREAM_COUNT + j] + value * (scale * vsplat(chunks[i].scale))


cdef inline void _multiply_tile(vfloat* totals, const BlockGemmArgs* args, Tile* tile, const int encoding,
                                const int rows, const int vectors) noexcept nogil:
    """Add the tile's products to `totals`, whose rows are STREAM_COUNT vectors apart."""
    cdef vint[GROUP_ROWS * STREAM_COUNT] sums
    cdef const Chunk* chunks = tile.chunks
    cdef const Chunk* end = chunks + args.chunk_count * GROUP_ROWS
    cdef const char* weights = tile.weights
    cdef BlockValues scales = args.scales, zero_points = args.zero_points
    cdef index_t stream_bytes = tile.stream_bytes, offset = tile.parameter_offset, chunk_size = args.chunk_size
    cdef const char* prefetch_address = tile.prefetch_address
    cdef index_t remaining_count = args.chunks_per_block, step = tile.prefetch_step
    cdef int i, j
    while chunks < end:
        for i in range(rows):
            sums[i * vectors] = _broadcast_word(&chunks[i].initial_sum)
            for j in range(1, vectors):
                sums[i * vectors + j] = sums[i * vectors]
        prefetch_address = _prefetch_streams(prefetch_address, stream_bytes, step, encoding, vectors)
        _accumulate_half_chunk(sums, chunks, weights, stream_bytes, 0, encoding, rows, vectors)
        if chunk_size == MAX_CHUNK_SIZE:
            prefetch_address = _prefetch_streams(prefetch_address, stream_bytes, step, encoding, vectors)
            _accumulate_half_chunk(sums, chunks, weights, stream_bytes, 1, encoding, rows, vectors)
        if zero_points.values:
            _add_scaled_sums(totals, sums, chunks, &scales, &zero_points, offset, encoding, rows, vectors)
        else:
            _add_scaled_sums(totals, sums, chunks, &scales, NULL, offset, encoding, rows, vectors)
        chunks += GROUP_ROWS
        weights += chunk_size * (LANES // 2 if encoding == NIBBLES else LANES)
        remaining_count -= 1
        if not remaining_count:
            remaining_count, offset = args.chunks_per_block, offset + PANEL_WIDTH
    tile.prefetch_address = prefetch_address


cdef inline void _multiply_tiles(vfloat* totals, const BlockGemmArgs* args, Tile* panel, const int encoding,
                                 const int rows) noexcept nogil:
    cdef int vectors = STREAM_COUNT if rows <= 2 else GROUP_VECTORS
    cdef Tile tile = panel[0]
    cdef vfloat* end = totals + STREAM_COUNT
    while totals < end:
        _multiply_tile(totals, args, &tile, encoding, rows, vectors)
        totals += vectors
        tile.weights += vectors * tile.stream_bytes
        tile.parameter_offset += vectors * LANES
    panel.prefetch_address = tile.prefetch_address


cdef inline void _multiply_group(vfloat* totals, const BlockGemmArgs* args, Tile* panel, const int encoding,
                                 index_t rows) noexcept nogil:
    if rows == 1:
        _multiply_tiles(totals, args, panel, encoding, 1)
    elif rows == 2:
        _multiply_tiles(totals, args, panel, encoding, 2)
    elif rows == 3:
        _multiply_tiles(totals, args, panel, encoding, 3)
    else:
        _multiply_tiles(totals, args, panel, encoding, GROUP_ROWS)


cdef void _multiply_nibbles(vfloat* totals, const BlockGemmArgs* args, Tile* panel, index_t rows) noexcept nogil:
    _multiply_group(totals, args, panel, NIBBLES, rows)


cdef void _multiply_bytes(vfloat* totals, const BlockGemmArgs* args, Tile* panel, index_t rows) noexcept nogil:
    if args.bits == 7:
        _multiply_group(totals, args, panel, SEVEN_BIT_BYTES, rows)
    else:
        _multiply_group(totals, args, panel, SIGNED_BYTES, rows)


cdef void _multiply_unpacked(vfloat* totals, const BlockGemmArgs* args, Tile* panel) noexcept nogil:
    _multiply_tiles(totals, args, panel, UNPACKED_NIBBLES, GROUP_ROWS)


cdef void _unpack_panel(char* unpacked, const Tile* panel, index_t vector_bytes) noexcept nogil:
    cdef vint packed
    cdef index_t index
    cdef int half, j
    for index in range(vector_bytes // BYTE_LANES):
        for j in range(STREAM_COUNT):
            packed = vload_bytes(panel.weights + j * panel.stream_bytes + index * BYTE_LANES)
            for half in range(2):
                vstore_bytes(
                    unpacked + 2 * j * vector_bytes + (2 * index + half) * BYTE_LANES, _extract_nibbles(packed, half)
                )


cdef inline void _prefetch_ahead(Tile* panel, index_t byte_count) noexcept nogil:
    cdef index_t line
    cdef int j
    for line in range(byte_count // 64 + 1):
        for j in range(STREAM_COUNT):
            prefetch(panel.prefetch_address + j * panel.stream_bytes + 64 * line)
    panel.prefetch_address += byte_count


cdef inline void _store_group(vfloat* totals, const Epilogue* epilogue, index_t row, index_t rows,
                              index_t column) noexcept nogil:
    cdef Panel panel
    cdef index_t i, j
    panel.column_count = PANEL_WIDTH
    if column + PANEL_WIDTH <= epilogue.column_count:
        bind_epilogue(&panel, epilogue, row, column)
        for i in range(rows):
            apply_panel_epilogue(totals + i * STREAM_COUNT, &panel, i, 1, STREAM_COUNT)
        return
    for j in range((epilogue.column_count - column + LANES - 1) // LANES):
        panel.column_count = min(epilogue.column_count - column - j * LANES, <index_t>LANES)
        bind_epilogue(&panel, epilogue, row, column + j * LANES)
        for i in range(rows):
            apply_panel_epilogue(totals + i * STREAM_COUNT + j, &panel, i, 1, 1)


cdef void _multiply_panel(const BlockGemmArgs* args, index_t row, index_t end_row, index_t column,
                          index_t thread) noexcept nogil:
    cdef const Epilogue* epilogue = &args.epilogue
    cdef vfloat[GROUP_ROWS * STREAM_COUNT] totals
    cdef index_t vector_bytes = args.chunk_count * args.chunk_size * (LANES // 2 if args.bits == 4 else LANES), rows, i
    cdef index_t block_count = (args.chunk_count + args.chunks_per_block - 1) // args.chunks_per_block
    cdef index_t group_count = (end_row - row + GROUP_ROWS - 1) // GROUP_ROWS
    cdef const char* weights = args.quantized + column // PANEL_WIDTH * vector_bytes
    # A panel that takes several tiles prefetches the next one, evenly over all of them.
    cdef Tile panel = Tile(
        NULL, weights, args.stream_bytes, column * block_count,
        weights + (PREFETCH_DISTANCE if end_row - row <= 2 else vector_bytes),
        (2 if args.bits == 4 else 4) * LANES // group_count,
    )
    cdef Tile unpacked = Tile(NULL, NULL, 2 * vector_bytes, panel.parameter_offset, NULL, 0)
    cdef int j
    if args.unpacked_weights and end_row - row >= MIN_UNPACKED_ROWS:
        unpacked.weights = args.unpacked_weights + thread * STREAM_COUNT * unpacked.stream_bytes
        _unpack_panel(<char*>unpacked.weights, &panel, vector_bytes)
    while row < end_row:
        rows = min(end_row - row, <index_t>GROUP_ROWS)
        panel.chunks = unpacked.chunks = _locate_row(args, row)
        for j in range(STREAM_COUNT):
            totals[j] = vload(epilogue.bias + column + j * LANES * (column + j * LANES < epilogue.column_count))
            for i in range(1, GROUP_ROWS):
                totals[i * STREAM_COUNT + j] = totals[j]
        if args.bits > 4:
            _multiply_bytes(totals, args, &panel, rows)
        elif unpacked.weights and rows == GROUP_ROWS:
            _prefetch_ahead(&panel, vector_bytes // group_count)
            _multiply_unpacked(totals, args, &unpacked)
        else:
            _multiply_nibbles(totals, args, &panel, rows)
        _store_group(totals, epilogue, row, rows, column)
        row += rows


cdef void _multiply_block(const void* raw_args, index_t row, index_t end_row, index_t start_column, index_t end_column,
                          index_t thread) noexcept nogil:
    cdef const BlockGemmArgs* args = <const BlockGemmArgs*>raw_args
    cdef index_t max_rows = max(ROW_BLOCK_BYTES // (args.chunk_count * <index_t>sizeof(Chunk)), <index_t>MIN_BLOCK_ROWS)
    cdef index_t rows = get_even_block_size(end_row - row, max_rows, GROUP_ROWS), column
    while row < end_row:
        rows, column = min(rows, end_row - row), start_column
        while column < end_column:
            _multiply_panel(args, row, row + rows, column, thread)
            column += PANEL_WIDTH
        apply_fused_elementwise(&args.epilogue, row, rows, start_column, end_column - start_column)
        row += rows


cdef api int gemm_integer_blocks(const BlockGemmArgs* args, Context* context) noexcept nogil:
    """Multiply rows, rounded to int8 in blocks, by 4-bit or 8-bit weights; chosen where the model allows it."""
    cdef index_t column_count = args.epilogue.column_count
    cdef Grid grid = Grid(
        _multiply_block, args, AxisPartition(args.rows, GROUP_ROWS, 1), AxisPartition(column_count, PANEL_WIDTH, 1)
    )
    cdef index_t nanoseconds = (args.rows + 2) * args.depth * column_count * args.bits // (64 * LANES)
    if args.rows:
        parallelize_range(context, _quantize_rows, args, args.rows, args.rows * args.depth // 4)
        parallelize_grid(
            context, &grid, count_tasks(context, args.rows * column_count, nanoseconds),
            args.rows >= 2 * MIN_BLOCK_ROWS * context.thread_count,
        )
    return OK
