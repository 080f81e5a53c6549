"""Maps contiguous 8-bit values through a 256-entry lookup table, or through one table per column."""

from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.quantized.byte_tiles cimport transpose_byte_tiles
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES, vint, vsplat_int
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, count_chunks, vload_bytes, vload_bytes_part, vload_quarters, vlookup, vstore_bytes, vstore_bytes_part,
)

cdef enum:
    BLOCK = 64  # Rows and columns: a cache line of each row, and 16 KB of tables.
    MAX_SCALAR_ROWS = 8


cdef struct TableLookupArgs:
    const uint8_t* x
    index_t count
    const uint8_t* table
    uint8_t* out


cdef void _look_up_chunks(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef TableLookupArgs args = (<const TableLookupArgs*>raw_args)[0]
    cdef index_t offset = first * BYTE_LANES, stop = min(end * BYTE_LANES, args.count)
    cdef uint8_t[256] table  # A local copy, which the compiler can keep in registers.
    if offset + BYTE_LANES <= stop:
        memcpy(table, args.table, 256)
    while offset + BYTE_LANES <= stop:
        vstore_bytes(args.out + offset, vlookup(table, vload_bytes(args.x + offset)))
        offset += BYTE_LANES
    if stop - offset > 8:
        vstore_bytes_part(args.out + offset, vlookup(args.table, vload_bytes_part(args.x + offset, stop - offset)),
                          stop - offset)
        return
    for offset in range(offset, stop):
        args.out[offset] = args.table[args.x[offset]]


cdef api int table_lookup(const TableLookupArgs* args, Context* context) noexcept nogil:
    """Map each 8-bit value through one table; chosen for an elementwise function of a single quantized tensor."""
    return parallelize_range(context, _look_up_chunks, args, count_chunks(args.count), args.count // LANES)


cdef struct ColumnLookupArgs:
    const uint8_t* x
    index_t rows
    index_t columns
    const uint8_t* tables
    uint8_t* out


cdef inline void _look_up_block(const uint8_t* x, uint8_t* out, index_t stride, const uint8_t* tables, index_t rows,
                                index_t columns) noexcept nogil:
    """Look up a transposed block, in which each vector holds one column. The loads transpose the grid of tiles."""
    cdef vint[16] vectors
    cdef vint[4][16] tiles, results
    cdef index_t tile_row, column
    cdef int i
    for tile_row in range(4):
        for i in range(16):
            vectors[i] = vsplat_int(0)
            if 16 * tile_row + i < rows:
                vectors[i] = vload_bytes_part(x + (16 * tile_row + i) * stride, columns)
        transpose_byte_tiles(vectors)
        for i in range(16):
            tiles[tile_row][i] = vectors[i]
    for column in range(columns):
        vectors[0] = vload_quarters(<char*>&tiles[0][column & 15] + (column & -16), sizeof(vectors))
        results[column >> 4][column & 15] = vlookup(tables + 256 * column, vectors[0])
    for tile_row in range(4):
        for i in range(16):
            vectors[i] = vload_quarters(<char*>&results[0][i] + 16 * tile_row, sizeof(vectors))
        transpose_byte_tiles(vectors)
        for i in range(16):
            if 16 * tile_row + i < rows:
                vstore_bytes_part(out + (16 * tile_row + i) * stride, vectors[i], columns)


cdef void _look_up_blocks(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef ColumnLookupArgs args = (<const ColumnLookupArgs*>raw_args)[0]
    cdef index_t column_block_count = (args.columns + BLOCK - 1) // BLOCK, block, row, rows, column, columns, offset, k
    cdef index_t _
    cdef const uint8_t* tables
    for block in range(first, end):
        row, column = block // column_block_count * BLOCK, block % column_block_count * BLOCK
        rows, columns = min(args.rows - row, <index_t>BLOCK), min(args.columns - column, <index_t>BLOCK)
        offset, tables = row * args.columns + column, args.tables + 256 * column
        if BYTE_LANES == BLOCK and rows > MAX_SCALAR_ROWS:
            _look_up_block(args.x + offset, args.out + offset, args.columns, tables, rows, columns)
            continue
        for _ in range(rows):
            for k in range(columns):
                args.out[offset + k] = tables[256 * k + args.x[offset + k]]
            offset += args.columns


cdef api int table_lookup_per_column(const ColumnLookupArgs* args, Context* context) noexcept nogil:
    """Map each 8-bit value through its column's table; chosen when the function also has per-column constants."""
    cdef index_t block_count = (args.rows + BLOCK - 1) // BLOCK * ((args.columns + BLOCK - 1) // BLOCK)
    return parallelize_range(context, _look_up_blocks, args, block_count, args.rows * args.columns // LANES)
