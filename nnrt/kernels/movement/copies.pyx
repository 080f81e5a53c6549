"""Copy kernels for non-overlapping views. The inner loop is selected at run time, since strides may be symbolic."""

from libc.stdint cimport int8_t, int16_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.element_types cimport Bits
from nnrt.kernels.movement.short_copies cimport copy_bytes
from nnrt.kernels.movement.strided_iterator cimport (
    StridedIterator, ViewPointers, estimate_traffic_nanoseconds, iterate_matrices,
)
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.shuffles cimport transpose_tile, zip_pair
from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vfloat, vfrom_bits, vint, vload, vload_part, vload_uint8, vload_uint16, vstore, vstore_int8,
    vstore_int16, vstore_part,
)

cdef enum:
    PAGE_BYTES = 4096
    TRANSPOSE_BLOCK_SIZE = 64  # The side of a square block that stays in the cache during a transpose.

cdef struct ContiguousCopy:
    char* target
    const char* source
    index_t byte_count


cdef api int copy_short(const ContiguousCopy* a, Context* context) noexcept nogil:
    """Copy contiguous bytes on one thread; chosen when the size is provably too small to parallelize."""
    copy_bytes(a.target, a.source, a.byte_count)
    return OK


cdef void _copy_pages(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const ContiguousCopy* a = <const ContiguousCopy*>arguments
    copy_bytes(
        a.target + start * PAGE_BYTES, a.source + start * PAGE_BYTES,
        min(end * PAGE_BYTES, a.byte_count) - start * PAGE_BYTES,
    )


cdef api int copy_contiguous(const ContiguousCopy* a, Context* context) noexcept nogil:
    """Copy contiguous bytes, in parallel by pages; chosen when the size may be large."""
    cdef index_t page_count = (a.byte_count + PAGE_BYTES - 1) // PAGE_BYTES
    return parallelize_range(context, _copy_pages, a, page_count, estimate_traffic_nanoseconds(2 * a.byte_count))


# Strides are in bytes.
cdef struct MatrixCopy:
    char* target
    const char* source
    index_t rows
    index_t columns
    index_t target_row_stride
    index_t source_row_stride
    index_t target_column_stride
    index_t source_column_stride

cdef struct RowCopy:
    char* target
    const char* source
    index_t rows
    index_t row_bytes
    index_t target_row_stride
    index_t source_row_stride


cdef inline MatrixCopy _create_matrix_copy(const StridedIterator* a, const ViewPointers* views, index_t rows,
                                           index_t columns) noexcept nogil:
    cdef const index_t* row_strides = a.axes[1].strides
    cdef const index_t* column_strides = a.axes[0].strides
    return MatrixCopy(
        views.data[0], views.data[1], rows, columns, row_strides[0], row_strides[1], column_strides[0],
        column_strides[1],
    )


cdef inline void _copy_rows(MatrixCopy p, index_t row_bytes) noexcept nogil:
    cdef index_t row
    for row in range(p.rows):
        copy_bytes(p.target + row * p.target_row_stride, p.source + row * p.source_row_stride, row_bytes)


cdef inline void _copy_items(Bits* _, MatrixCopy p) noexcept nogil:
    cdef index_t _row, column
    for _row in range(p.rows):
        for column in range(p.columns):
            memcpy(p.target + column * p.target_column_stride, p.source + column * p.source_column_stride, sizeof(Bits))
        p.target += p.target_row_stride
        p.source += p.source_row_stride


cdef inline void _fill_rows(Bits* _, MatrixCopy p) noexcept nogil:
    cdef index_t row, column
    cdef Bits item
    for row in range(p.rows):
        memcpy(&item, p.source + row * p.source_row_stride, sizeof(Bits))
        for column in range(p.columns):
            memcpy(p.target + row * p.target_row_stride + column * sizeof(Bits), &item, sizeof(Bits))


cdef inline void _copy_with_step(Bits* _, MatrixCopy p, const index_t step) noexcept nogil:
    """A constant `step` lets the compiler vectorize with shuffles. Interleaved source rows are copied block by block.
    """
    cdef index_t row, column, start = 0, item_size = sizeof(Bits), end
    cdef index_t block_columns = PAGE_BYTES if p.source_row_stride == item_size else p.columns
    while start < p.columns:
        end = min(start + block_columns, p.columns)
        for row in range(p.rows):
            for column in range(start, end):
                memcpy(
                    p.target + row * p.target_row_stride + column * item_size,
                    p.source + row * p.source_row_stride + column * step * item_size,
                    sizeof(Bits),
                )
        start = end


cdef inline void _interleave_columns(Bits* target, MatrixCopy p, const index_t columns) noexcept nogil:
    cdef index_t row, column, item_size = sizeof(Bits)
    for row in range(p.rows):
        for column in range(columns):
            memcpy(
                target + row * columns + column, p.source + row * item_size + column * p.source_column_stride,
                sizeof(Bits),
            )


cdef inline void _zip_columns(MatrixCopy p, const index_t item_size) noexcept nogil:
    """Interleave two columns of at least LANES items, of 1 or 4 bytes. The last vector overlaps the previous one."""
    cdef vfloat[2] pair
    cdef vint pairs
    cdef const char* first
    cdef const char* second
    cdef char* target
    cdef index_t vector, row
    for vector in range((p.rows + LANES - 1) // LANES):
        row = min(vector * LANES, p.rows - LANES)
        first, target = p.source + row * item_size, p.target + 2 * row * item_size
        second = first + p.source_column_stride
        if item_size == 1:
            pairs = vload_uint8(<const uint8_t*>first) | vload_uint8(<const uint8_t*>second) << 8
            vstore_int16(<int16_t*>target, pairs)
        else:
            pair[0], pair[1] = vload(<const float*>first), vload(<const float*>second)
            zip_pair(pair, 1)
            vstore(<float*>target, pair[0])
            vstore(<float*>target + LANES, pair[1])


cdef inline void _copy_transposed_tile(Bits* _, MatrixCopy p, index_t row, index_t column, index_t rows,
                                       index_t columns) noexcept nogil:
    """Transpose one tile in registers. Partial tiles are supported only for 4-byte items."""
    cdef vfloat[LANES] tile
    cdef const char* source = p.source + row * sizeof(Bits) + column * p.source_column_stride
    cdef char* target = p.target + row * p.target_row_stride + column * sizeof(Bits)
    cdef int j
    for j in range(LANES):
        if Bits is uint8_t:
            tile[j] = vfrom_bits(vload_uint8(<const uint8_t*>source))
        elif Bits is uint16_t:
            tile[j] = vfrom_bits(vload_uint16(<const uint16_t*>source))
        else:
            tile[j] = vload(<const float*>source) if rows == LANES else vload_part(<const float*>source, rows)
        source += p.source_column_stride if j + 1 < columns else 0
    transpose_tile(tile)
    for j in range(LANES):
        if Bits is uint8_t:
            vstore_int8(<int8_t*>target, vbits(tile[j]))
        elif Bits is uint16_t:
            vstore_int16(<int16_t*>target, vbits(tile[j]))
        elif j < rows and columns == LANES:
            vstore(<float*>target, tile[j])
        elif j < rows:
            vstore_part(<float*>target, tile[j], columns)
        target += p.target_row_stride


cdef inline void _copy_transposed(Bits* item, MatrixCopy p, index_t tile_rows, index_t tile_columns) noexcept nogil:
    """Transpose a matrix tile by tile. The last tile along each axis overlaps the previous one."""
    cdef index_t row_block, row_tile, column_tile, row, row_tile_count = (p.rows + LANES - 1) // LANES
    for row_block in range((p.rows + TRANSPOSE_BLOCK_SIZE - 1) // TRANSPOSE_BLOCK_SIZE):
        for column_tile in range((p.columns + LANES - 1) // LANES):
            for row_tile in range(
                row_block * (TRANSPOSE_BLOCK_SIZE // LANES),
                min((row_block + 1) * (TRANSPOSE_BLOCK_SIZE // LANES), row_tile_count),
            ):
                row = min(row_tile * LANES, p.rows - tile_rows)
                _copy_transposed_tile(
                    item, p, row, min(column_tile * LANES, p.columns - tile_columns), tile_rows, tile_columns
                )


cdef inline void _copy_column_blocks(Bits* item, MatrixCopy p) noexcept nogil:
    cdef MatrixCopy block = p
    cdef index_t column = 0
    while column < p.columns:
        block.target = p.target + column * p.target_column_stride
        block.source = p.source + column * p.source_column_stride
        block.columns = min(p.columns - column, <index_t>TRANSPOSE_BLOCK_SIZE)
        _copy_items(item, block)
        column += TRANSPOSE_BLOCK_SIZE


cdef void _copy_noncontiguous(Bits* target, const MatrixCopy* matrix) noexcept nogil:
    cdef MatrixCopy p = matrix[0]
    cdef index_t item_size = sizeof(Bits)
    cdef bint is_transposed = p.source_row_stride == item_size and p.target_column_stride == item_size
    cdef bint is_interleaved = is_transposed and p.target_row_stride == p.columns * item_size
    if p.target_column_stride != item_size:
        _copy_items(target, p)
    elif is_interleaved and p.columns == 2:
        _interleave_columns(target, p, 2)
    elif is_interleaved and p.columns == 3:
        _interleave_columns(target, p, 3)
    elif is_interleaved and p.columns == 4:
        _interleave_columns(target, p, 4)
    elif is_interleaved and p.columns == 8 and LANES > 8:
        _interleave_columns(target, p, 8)
    elif p.source_column_stride == 0:
        _fill_rows(target, p)
    elif p.source_column_stride == -item_size:
        _copy_with_step(target, p, -1)
    elif p.source_column_stride == 2 * item_size:
        _copy_with_step(target, p, 2)
    elif p.source_column_stride == 3 * item_size:
        _copy_with_step(target, p, 3)
    elif p.source_column_stride == 4 * item_size:
        _copy_with_step(target, p, 4)
    elif is_transposed and item_size <= 4 and min(p.rows, p.columns) >= LANES:
        _copy_transposed(target, p, LANES, LANES)
    elif is_transposed and item_size == 4 and min(p.rows, <index_t>LANES) * min(p.columns, <index_t>LANES) >= 3 * LANES:
        _copy_transposed(target, p, min(p.rows, <index_t>LANES), min(p.columns, <index_t>LANES))
    else:
        _copy_column_blocks(target, p)


cdef void _copy_matrix(const StridedIterator* a, const ViewPointers* views, index_t rows,
                       index_t columns) noexcept nogil:
    cdef MatrixCopy p = _create_matrix_copy(a, views, rows, columns)
    cdef index_t item_size = a.item_sizes[0]
    cdef bint is_zip = (
        columns == 2 and rows >= LANES and p.target_row_stride == 2 * item_size
        and p.source_row_stride == p.target_column_stride == item_size
    )
    if p.source_column_stride == item_size and p.target_column_stride == item_size:
        if columns * item_size == 16:
            _copy_rows(p, 16)
        elif columns * item_size == 32:
            _copy_rows(p, 32)
        else:
            _copy_rows(p, columns * item_size)
    elif is_zip and item_size == 4:
        _zip_columns(p, 4)
    elif is_zip and item_size == 1 and rows < 16 * LANES:  # The auto-vectorized loop is faster for more rows.
        _zip_columns(p, 1)
    elif item_size == 4:
        _copy_noncontiguous(<uint32_t*>p.target, &p)
    elif item_size == 1:
        _copy_noncontiguous(<uint8_t*>p.target, &p)
    elif item_size == 2:
        _copy_noncontiguous(<uint16_t*>p.target, &p)
    else:
        _copy_noncontiguous(<uint64_t*>p.target, &p)


cdef api int copy_strided(const StridedIterator* a, Context* context) noexcept nogil:
    """Copy between views of any rank and strides, including transposes; chosen when no other copy kernel applies."""
    iterate_matrices(a, context, _copy_matrix)
    return OK


cdef api int copy_short_rows(const RowCopy* a, Context* context) noexcept nogil:
    """Copy the contiguous rows of a matrix on one thread; chosen when the size is too small to parallelize."""
    _copy_rows(MatrixCopy(a.target, a.source, a.rows, 0, a.target_row_stride, a.source_row_stride, 0, 0), a.row_bytes)
    return OK


cdef api int copy_elements(const MatrixCopy* a, Context* context) noexcept nogil:
    """Copy a strided matrix of 4-byte elements with scalar moves; chosen for at most 24 elements."""
    _copy_items(<uint32_t*>NULL, a[0])
    return OK
