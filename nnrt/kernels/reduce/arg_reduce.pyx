"""Argmin and argmax along an axis, for every type. Returns the first extreme's index; NaN counts as the extreme.

Each column tracks its extreme and that value's row index, in an integer as wide as the value, so that both fill whole
vectors. A long row is searched as the columns of a matrix.
"""

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.sort.stable_sort cimport to_sort_key
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES
from nnrt.kernels.element_types cimport TYPE_COUNT, Bits, Number, is_nan


cdef struct GenericArgReduceParams:
    index_t type
    index_t largest
    const void* source
    int64_t* indices
    index_t batch_count
    index_t size
    index_t column_count

cdef enum:
    COLUMN_BLOCK = 256
    BLOCK_ROWS = 255  # A row index within a block fits in uint8.


cdef inline bint _is_new_extreme(Number x, Number extreme, const bint largest) noexcept nogil:
    return not ((x <= extreme if largest else x >= extreme) | is_nan(extreme))


cdef inline void _update_extremes(Number* extremes, Bits* rows, const Number* values, Bits row, index_t column_count,
                                  const bint largest) noexcept nogil:
    cdef Number x, extreme
    cdef Bits extreme_row
    cdef index_t column
    for column in range(column_count):
        x, extreme, extreme_row = values[column], extremes[column], rows[column]
        extremes[column] = x if _is_new_extreme(x, extreme, largest) else extreme
        rows[column] = row if _is_new_extreme(x, extreme, largest) else extreme_row


cdef inline void _search_columns(const Number* matrix, Bits* _, index_t size, index_t stride, index_t column_count,
                                 int64_t* indices, const bint largest) noexcept nogil:
    cdef Number[COLUMN_BLOCK] extremes
    cdef Bits[COLUMN_BLOCK] rows  # 1-based within the block; 0 if the block has no new extreme.
    cdef index_t start = 0, row, column
    for column in range(column_count):
        extremes[column], indices[column] = matrix[column], 0
    while start + 1 < size:
        for column in range(column_count):
            rows[column] = 0
        for row in range(1, min(size - start, <index_t>BLOCK_ROWS + 1)):
            _update_extremes(extremes, rows, matrix + (start + row) * stride, <Bits>row, column_count, largest)
        for column in range(column_count):
            indices[column] = start + <index_t>rows[column] if rows[column] else indices[column]
        start += BLOCK_ROWS


cdef inline index_t _get_matrix_width(const Number* _) noexcept nogil:
    """Return the width for viewing a row as a matrix. The compiler would unroll a shorter loop, not vectorize it."""
    return max(<index_t>(8 * LANES // sizeof(Number)), 32)


cdef inline index_t _search_block(const Number* values, Bits* _, index_t size, const bint largest) noexcept nogil:
    """`size` spans 1 to BLOCK_ROWS matrix rows. The last row overlaps the previous one."""
    cdef index_t column_count = _get_matrix_width(values), last = (size - 1) // column_count, row, column
    cdef Number[COLUMN_BLOCK] extremes
    cdef Bits[COLUMN_BLOCK] rows, keys
    cdef Bits best = <Bits>-1
    cdef uint16_t index, first = 0xffff
    for column in range(column_count):
        extremes[column], rows[column] = values[column], 0
    for row in range(1, last + 1):
        _update_extremes(
            extremes, rows, values + min(row * column_count, size - column_count), <Bits>row, column_count, largest
        )
    for column in range(column_count):
        keys[column] = 0 if is_nan(extremes[column]) else <Bits>(to_sort_key(extremes[column]) ^ -<uint64_t>largest)
        best = min(best, keys[column])
    for column in range(column_count):
        index = min(<uint16_t>(rows[column] * column_count), <uint16_t>(size - column_count)) + <uint16_t>column
        first = min(first, <uint16_t>(index | -(keys[column] != best)))
    return first


cdef inline index_t _search_row(const Number* values, Bits* bits, index_t size, const bint largest) noexcept nogil:
    cdef index_t column_count = _get_matrix_width(values), start = 0, best = 0, index
    cdef Number extreme = values[0]
    if size < column_count:
        for index in range(1, size):
            best = index if _is_new_extreme(values[index], extreme, largest) else best
            extreme = values[index] if _is_new_extreme(values[index], extreme, largest) else extreme
        return best
    while start < size:
        start = min(start, size - column_count)
        index = start + _search_block(values + start, bits, min(size - start, BLOCK_ROWS * column_count), largest)
        best = index if _is_new_extreme(values[index], values[best], largest) else best
        start += BLOCK_ROWS * column_count
    return best


cdef inline void _search_batches(const GenericArgReduceParams* params, const Number* source, Bits* bits, index_t start,
                                 index_t end, const bint largest) noexcept nogil:
    cdef index_t batch, column, size = params.size, column_count = params.column_count
    for batch in range(start, end):
        column = 0
        if column_count == 1:
            params.indices[batch], column = _search_row(source + batch * size, bits, size, largest), 1
        while column < column_count:
            _search_columns(
                source + batch * size * column_count + column, bits, size, column_count,
                min(column_count - column, <index_t>COLUMN_BLOCK), params.indices + batch * column_count + column,
                largest,
            )
            column += COLUMN_BLOCK


cdef void _dispatch_search(const GenericArgReduceParams* params, const Number* source, Bits* bits, index_t start,
                           index_t end) noexcept nogil:
    """`bits` only selects the unsigned type that is as wide as Number."""
    if sizeof(Bits) == sizeof(Number) and params.largest:
        _search_batches(params, source, bits, start, end, True)
    elif sizeof(Bits) == sizeof(Number):
        _search_batches(params, source, bits, start, end, False)


ctypedef void (*ArgReduceLoop)(const GenericArgReduceParams*, const void*, void*, index_t, index_t) noexcept nogil
cdef ArgReduceLoop[TYPE_COUNT] ARG_REDUCE_LOOPS = [
    <ArgReduceLoop>_dispatch_search[int8_t, uint8_t], <ArgReduceLoop>_dispatch_search[uint8_t, uint8_t],
    <ArgReduceLoop>_dispatch_search[int16_t, uint16_t], <ArgReduceLoop>_dispatch_search[uint16_t, uint16_t],
    <ArgReduceLoop>_dispatch_search[int32_t, uint32_t], <ArgReduceLoop>_dispatch_search[uint32_t, uint32_t],
    <ArgReduceLoop>_dispatch_search[int64_t, uint64_t], <ArgReduceLoop>_dispatch_search[uint64_t, uint64_t],
    <ArgReduceLoop>_dispatch_search[float, uint32_t], <ArgReduceLoop>_dispatch_search[double, uint64_t],
]


cdef void _search_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const GenericArgReduceParams* params = <const GenericArgReduceParams*>arguments
    ARG_REDUCE_LOOPS[params.type](params, params.source, NULL, start, end)


cdef api int arg_reduce_generic(const GenericArgReduceParams* params, Context* context) noexcept nogil:
    """Argmin or argmax along one axis. Chosen for every type except float32."""
    return parallelize_range(
        context, _search_range, params, params.batch_count if params.column_count else 0,
        params.batch_count * params.size * params.column_count // LANES,
    )
