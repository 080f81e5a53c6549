"""The loops over weights that run at plan time: packing into panels, and the statistics that select a kernel.

These are Python functions, not kernels. devices/cpu/matmul/packing.py describes the panel layout, and the callers
allocate every argument with the size that the function's docstring states.
"""

import numpy as np

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.plan_tasks cimport run_plan_loop
from nnrt.kernels.simd.functions cimport vabs, vsum
from nnrt.kernels.simd.vector cimport LANES, prefetch, vequal, vfloat, vless, vload, vselect, vsplat, vstore

ctypedef fused Element:
    uint8_t
    uint16_t
    uint32_t

cdef enum:
    CACHE_LINE_BYTES = 64
    STRIP_WIDTH = 8  # The columns of a transposed source that are read at once. They can share one set of the L1 cache.
    MAX_NARROW_WIDTH = 64
    ROW_BLOCK = 32
    MAX_TRANSFORM_TERMS = 9
    TRANSFORM_TILE = 256  # The elements of each term that are gathered at once.
    SQUARES_TILE = 64


cdef void _gather_tile(
    const char** rows, index_t row_count, index_t offset, index_t column_stride, index_t column_count, Element* target,
    index_t pitch,
) noexcept nogil:
    """Copy `column_count` elements from byte `offset` of each of `rows`. A null row gives zeros."""
    cdef index_t row, column, start = 0
    cdef const char* source
    cdef Element strip[STRIP_WIDTH]
    while llabs(column_stride) >= CACHE_LINE_BYTES and start + STRIP_WIDTH <= column_count:
        for row in range(row_count):
            memset(strip, 0, sizeof(strip))
            if rows[row] != NULL:
                source = rows[row] + offset + start * column_stride
                for column in range(<index_t>STRIP_WIDTH):
                    strip[column] = (<const Element*>(source + column * column_stride))[0]
            for column in range(<index_t>STRIP_WIDTH):
                target[row * pitch + start + column] = strip[column]
        start += STRIP_WIDTH
    for row in range(row_count if start < column_count else 0):
        if rows[row] == NULL:
            memset(target + row * pitch, 0, column_count * sizeof(Element))
            continue
        source = rows[row] + offset
        if column_stride == sizeof(Element):
            for column in range(column_count):
                target[row * pitch + column] = (<const Element*>source)[column]
        else:
            for column in range(start, column_count):
                target[row * pitch + column] = (<const Element*>(source + column * column_stride))[0]


cdef struct GatherJob:
    const char** rows
    index_t depth, column_stride, column_count, panel_width, padded_count, element_bytes
    void* packed


cdef void _gather_padded_tile(
    const GatherJob* job, index_t first_row, index_t row_count, index_t start, Element* target, index_t pitch
) noexcept nogil:
    """Copy `pitch` columns from column `start`. Those beyond the source's are zeros."""
    cdef index_t count = min(pitch, job.column_count - start), row
    _gather_tile(job.rows + first_row, row_count, start * job.column_stride, job.column_stride, count, target, pitch)
    for row in range(row_count if count < pitch else 0):
        memset(target + row * pitch + count, 0, (pitch - count) * sizeof(Element))


cdef struct Region:
    index_t first_row, end_row, first_column, end_column


cdef void _gather_panels(const GatherJob* job, Region region, Element* packed) noexcept nogil:
    cdef index_t first_row = region.first_row, row_count, start, pitch
    # Narrow panels of a transposed source are filled one at a time, so that each column is read sequentially.
    cdef bint is_blocked = llabs(job.column_stride) < CACHE_LINE_BYTES or job.panel_width > MAX_NARROW_WIDTH
    while first_row < region.end_row:
        start = region.first_column
        row_count = min(<index_t>ROW_BLOCK if is_blocked else job.depth, region.end_row - first_row)
        while start < region.end_column:
            pitch = min(job.panel_width, region.end_column - start)
            _gather_padded_tile(job, first_row, row_count, start, packed + start * job.depth + first_row * pitch, pitch)
            start += job.panel_width
        first_row += row_count


cdef void _copy_whole_panels(const GatherJob* job, Region region) noexcept nogil:
    """Like `_gather_panels`, for contiguous rows of four-byte elements and panels of whole vectors."""
    cdef index_t depth = job.depth, width = job.panel_width, first_row = region.first_row, start, row, vector
    cdef const float* source
    cdef float* target
    while first_row < region.end_row:
        start = region.first_column
        while start < region.end_column:
            for row in range(first_row, min(first_row + STRIP_WIDTH, region.end_row)):
                source, target = <const float*>job.rows[row] + start, <float*>job.packed + start * depth + row * width
                prefetch(<const float*>job.rows[min(row + STRIP_WIDTH, depth - 1)] + start)
                for vector in range(width // LANES):
                    vstore(target + vector * LANES, vload(source + vector * LANES) if job.rows[row] else vsplat(0))
            start += width
        first_row += STRIP_WIDTH


cdef inline index_t _count_panels(const GatherJob* job) noexcept nogil:
    return (job.padded_count + job.panel_width - 1) // job.panel_width


cdef inline bint _splits_rows(const GatherJob* job) noexcept nogil:
    """Whether tasks take ranges of rows instead of panels, so that each reads its part of the source sequentially."""
    return job.column_stride == job.element_bytes or _count_panels(job) == 1


cdef void _gather_range(const void* arguments, index_t start, index_t end) noexcept nogil:
    cdef const GatherJob* job = <const GatherJob*>arguments
    cdef index_t width = job.panel_width
    cdef Region region = Region(0, job.depth, 0, job.padded_count), whole_panels
    if _splits_rows(job):
        region.first_row, region.end_row = start, end
    else:
        region.first_column, region.end_column = start * width, min(end * width, job.padded_count)
    if job.element_bytes == 4 and job.column_stride == 4 and width % LANES == 0:
        whole_panels = region
        whole_panels.end_column = region.first_column = job.column_count // width * width
        _copy_whole_panels(job, whole_panels)
    if job.element_bytes == 1:
        _gather_panels(job, region, <uint8_t*>job.packed)
    elif job.element_bytes == 2:
        _gather_panels(job, region, <uint16_t*>job.packed)
    else:
        _gather_panels(job, region, <uint32_t*>job.packed)


cdef extern from "Python.h":
    int PyObject_GetBuffer(object exporter, Py_buffer* view, int flags) except -1
    void PyBuffer_Release(Py_buffer* view)
    enum:
        PyBUF_STRIDES


cdef bytearray _initialize_gather(
    GatherJob* job, weights, const int64_t[::1] row_indices, index_t panel_width, void* packed
):
    """Set the fields of `job` other than `padded_count`, and return the owner of `job.rows`."""
    cdef Py_buffer view
    cdef index_t row, index
    cdef bytearray pointers = bytearray(row_indices.shape[0] * sizeof(char*))
    cdef const char** rows = <const char**><char*>pointers
    PyObject_GetBuffer(weights, &view, PyBUF_STRIDES)
    job.rows, job.packed, job.depth, job.panel_width = rows, packed, row_indices.shape[0], panel_width
    job.column_stride, job.column_count, job.element_bytes = view.strides[2], view.shape[2], view.itemsize
    for row in range(job.depth):
        index = row_indices[row]
        if 0 <= index < view.shape[0] * view.shape[1]:
            rows[row] = <const char*>view.buf + index // view.shape[1] * view.strides[0]
            rows[row] += index % view.shape[1] * view.strides[1]
    PyBuffer_Release(&view)
    return pointers


def gather_panels(
    weights, const int64_t[::1] row_indices, index_t panel_width, uint8_t[::1] packed, size_t context_address
):
    """Fill `packed` with panels of the rows `row_indices` of `weights`, whose first two of three axes index rows.

    A row index that is out of range gives zeros. So do the columns that `packed` has beyond those of `weights`, which
    must be within its last panel.
    """
    cdef GatherJob job
    if not packed.shape[0]:
        return
    _rows = _initialize_gather(&job, weights, row_indices, panel_width, &packed[0])
    job.padded_count = packed.shape[0] // (job.depth * job.element_bytes)
    cdef index_t item_count = job.depth if _splits_rows(&job) else _count_panels(&job)
    run_plan_loop(context_address, _gather_range, &job, item_count, job.depth * job.padded_count)


cdef struct TransformJob:
    GatherJob source
    const double* matrix
    index_t point_count, term_count


cdef void _transform_tile(const TransformJob* job, const float* values, index_t count, float* target,
                          index_t point_stride) noexcept nogil:
    """Multiply the matrix by `values`, which has `count` of every TRANSFORM_TILE elements for each term."""
    cdef double terms[MAX_TRANSFORM_TERMS + 1][TRANSFORM_TILE]
    cdef double factors[MAX_TRANSFORM_TERMS]
    cdef const double* sources[MAX_TRANSFORM_TERMS]
    cdef index_t point, term, index
    cdef double total
    for term in range(job.term_count):
        for index in range(count):
            terms[term][index] = values[term * TRANSFORM_TILE + index]
    memset(terms[job.term_count], 0, count * sizeof(double))
    for point in range(job.point_count):
        # A zero factor multiplies zeros, in case its term is infinite. With a constant term count, the sum is unrolled.
        for term in range(<index_t>MAX_TRANSFORM_TERMS):
            factors[term] = job.matrix[point * job.term_count + term] if term < job.term_count else 0
            sources[term] = terms[term if factors[term] else job.term_count]
        for index in range(count):
            total = 0
            for term in range(<index_t>MAX_TRANSFORM_TERMS):
                total += factors[term] * sources[term][index]
            target[point * point_stride + index] = <float>total


cdef void _transform_rows(const void* arguments, index_t item, index_t end) noexcept nogil:
    cdef const TransformJob* job = <const TransformJob*>arguments
    cdef const GatherJob* source = &job.source
    cdef index_t depth = source.depth // job.term_count, start, row, pitch, row_count, column, width, term
    cdef float* target
    cdef float values[MAX_TRANSFORM_TERMS][TRANSFORM_TILE]
    while item < end:  # An item is one row of one panel.
        start, row = item // depth * source.panel_width, item % depth
        pitch = min(source.panel_width, source.padded_count - start)
        row_count = min(max(TRANSFORM_TILE // pitch, 1), depth - row, end - item)
        target, column = <float*>source.packed + start * job.point_count * depth + row * pitch, 0
        while column < pitch:  # Only a single row takes several tiles.
            width = min(<index_t>TRANSFORM_TILE, pitch - column)
            for term in range(job.term_count):
                _gather_padded_tile(
                    source, term * depth + row, row_count, start + column, <uint32_t*>values[term], width
                )
            _transform_tile(job, values[0], row_count * width, target + column, depth * pitch)
            column += width
        item += row_count


def transform_panels(
    weights, const int64_t[::1] row_indices, const double[:, ::1] matrix, index_t panel_width,
    float[::1] packed, size_t context_address,
):
    """Like `gather_panels`, for float32, but store the product of `matrix` and each panel, summed in float64.

    `row_indices` has an equal range for each column of `matrix`, and a packed panel one for each of its rows.
    """
    assert matrix.shape[1] <= MAX_TRANSFORM_TERMS, matrix.shape[1]
    cdef TransformJob job
    cdef index_t depth = row_indices.shape[0] // matrix.shape[1]
    if not packed.shape[0]:
        return
    _rows = _initialize_gather(&job.source, weights, row_indices, panel_width, &packed[0])
    job.matrix, job.point_count, job.term_count = &matrix[0, 0], matrix.shape[0], matrix.shape[1]
    job.source.padded_count = packed.shape[0] // (job.point_count * depth)
    run_plan_loop(context_address, _transform_rows, &job, _count_panels(&job.source) * depth, packed.shape[0])


cdef struct SquaresJob:
    GatherJob source
    index_t matrix_count
    float* row_sums
    float* column_sums


cdef void _sum_tile_squares(const SquaresJob* job, index_t matrix, index_t row_block,
                            index_t column_block) noexcept nogil:
    cdef const GatherJob* source = &job.source
    cdef index_t depth = source.depth // job.matrix_count, first_row = row_block * SQUARES_TILE, row, vector
    cdef index_t row_count = min(<index_t>SQUARES_TILE, depth - first_row), start = column_block * SQUARES_TILE
    cdef float tile[SQUARES_TILE][SQUARES_TILE]
    cdef vfloat[SQUARES_TILE] column_totals
    cdef vfloat row_total, x
    cdef const float* values
    cdef bint is_contiguous = source.column_stride == sizeof(float) and start + SQUARES_TILE <= source.column_count
    if not is_contiguous:
        _gather_padded_tile(source, matrix * depth + first_row, row_count, start, <uint32_t*>tile[0], SQUARES_TILE)
    for vector in range(<index_t>(SQUARES_TILE // LANES)):
        column_totals[vector] = vsplat(0)
    for row in range(row_count):
        values, row_total = tile[row], vsplat(0)
        if is_contiguous:
            values = <const float*>source.rows[matrix * depth + first_row + row] + start
        for vector in range(<index_t>(SQUARES_TILE // LANES)):
            prefetch(values + SQUARES_TILE + vector * LANES)
            x = vload(values + vector * LANES)
            column_totals[vector], row_total = column_totals[vector] + x * x, row_total + x * x
        job.row_sums[column_block * depth + first_row + row] += vsum(row_total)
    start += (row_block * job.matrix_count + matrix) * source.padded_count
    for vector in range(<index_t>(SQUARES_TILE // LANES)):
        vstore(job.column_sums + start + vector * LANES, column_totals[vector])


cdef void _sum_squares_of_tiles(const void* arguments, index_t start, index_t end) noexcept nogil:
    cdef const SquaresJob* job = <const SquaresJob*>arguments
    cdef index_t panel_count = _count_panels(&job.source), tile, matrix
    for tile in range(start, end):
        for matrix in range(job.matrix_count):
            _sum_tile_squares(job, matrix, tile // panel_count, tile % panel_count)


def sum_squares(weights, size_t context_address):
    """Return the sums of the squares of the float32 (M, K, N) `weights` over M and N, and over K."""
    cdef index_t matrix_count = weights.shape[0], depth = weights.shape[1], column_count = weights.shape[2]
    cdef index_t row_block_count = (depth + SQUARES_TILE - 1) // SQUARES_TILE
    cdef index_t panel_count = (column_count + SQUARES_TILE - 1) // SQUARES_TILE
    cdef SquaresJob job
    # Each tile has its own partial sums, so that the results do not depend on the number of tasks.
    row_sums = np.zeros((panel_count, depth), np.float32)
    column_sums = np.empty((row_block_count, matrix_count, panel_count * SQUARES_TILE), np.float32)
    if matrix_count and depth and column_count:
        _rows = _initialize_gather(&job.source, weights, np.arange(matrix_count * depth), SQUARES_TILE, NULL)
        job.matrix_count, job.source.padded_count = matrix_count, panel_count * SQUARES_TILE
        job.row_sums, job.column_sums = <float*><size_t>row_sums.ctypes.data, <float*><size_t>column_sums.ctypes.data
        run_plan_loop(context_address, _sum_squares_of_tiles, &job, row_block_count * panel_count, weights.size)
    return row_sums.sum(0), column_sums.sum(0)[:, :column_count]


def sum_column_magnitudes(
    const float[:, ::1] blocks, index_t panel_width, const float[:, ::1] row_factors, float[::1] sums
):
    """Add each column's magnitudes, weighted by `row_factors`, to `sums`. Each of `blocks` is a packed matrix."""
    cdef index_t depth = row_factors.shape[1], padded_count = sums.shape[0], block, vector, start, pitch, row
    cdef const float* column
    cdef vfloat even, odd
    with nogil:
        for block in range(blocks.shape[0]):
            for vector in range(padded_count // LANES):
                start = vector * LANES // panel_width * panel_width
                pitch = min(panel_width, padded_count - start)
                column = &blocks[block, start * depth + vector * LANES - start]
                even, odd = vload(&sums[vector * LANES]), vsplat(0)
                for row in range(depth):
                    even, odd = odd, even + vabs(vload(column + row * pitch)) * vsplat(row_factors[block, row])
                vstore(&sums[vector * LANES], even + odd)


def sum_row_magnitudes(
    const float[:, ::1] blocks, index_t panel_width, const float[::1] column_factors, float[:, ::1] sums
):
    """Add each row's magnitudes, weighted by `column_factors`, to `sums`, which has a row for each of `blocks`."""
    cdef index_t depth = sums.shape[1], padded_count = column_factors.shape[0], block, start, pitch, row, vector
    cdef const float* values
    cdef vfloat total
    with nogil:
        for block in range(blocks.shape[0]):
            start = 0
            while start < padded_count:
                pitch = min(panel_width, padded_count - start)
                for row in range(depth):
                    values, total = &blocks[block, start * depth + row * pitch], vsplat(0)
                    for vector in range(pitch // LANES):
                        total = total + vabs(vload(values + vector * LANES)) * vload(
                            &column_factors[start + vector * LANES]
                        )
                    sums[block, row] += vsum(total)
                start += panel_width


def scale_panels(
    float[:, ::1] blocks, index_t panel_width, const float[:, ::1] row_factors, const float[::1] column_factors
):
    """Multiply each element by its row's factor and then its column's. A column factor of 0 gives positive zeros."""
    cdef index_t depth = row_factors.shape[1], padded_count = column_factors.shape[0], block, vector, start, pitch, row
    cdef float* column
    cdef vfloat factors, scaled
    with nogil:
        for block in range(blocks.shape[0]):
            for vector in range(padded_count // LANES):
                start = vector * LANES // panel_width * panel_width
                pitch = min(panel_width, padded_count - start)
                column = &blocks[block, start * depth + vector * LANES - start]
                factors = vload(&column_factors[vector * LANES])
                for row in range(depth):
                    scaled = vload(column + row * pitch) * vsplat(row_factors[block, row]) * factors
                    vstore(column + row * pitch, vselect(vequal(factors, vsplat(0)), vsplat(0), scaled))


def summarize_pairs(
    const float[:, ::1] blocks, index_t panel_width, const float[:, ::1] row_weights, float first_limit,
    float second_limit, float[:, :, ::1] counts, double[:, ::1] products,
):
    """Compute the statistics of each block and column, for blocks whose rows come in triples.

    `counts[0]` and `counts[1]` receive the sums of `row_weights` over the magnitudes below `first_limit` and
    `second_limit`. `products` receives the sum of the products of the first two elements of each triple.
    """
    cdef index_t depth = row_weights.shape[1], padded_count = products.shape[1], block, vector, start, pitch, row, lane
    cdef const float* column
    cdef vfloat first_count, second_count, magnitudes, weight
    cdef double totals[LANES]
    with nogil:
        for block in range(blocks.shape[0]):
            for vector in range(padded_count // LANES):
                start = vector * LANES // panel_width * panel_width
                pitch = min(panel_width, padded_count - start)
                column = &blocks[block, start * depth + vector * LANES - start]
                first_count = second_count = vsplat(0)
                for row in range(depth):
                    magnitudes, weight = vabs(vload(column + row * pitch)), vsplat(row_weights[block, row])
                    first_count = first_count + vselect(vless(magnitudes, vsplat(first_limit)), weight, vsplat(0))
                    second_count = second_count + vselect(vless(magnitudes, vsplat(second_limit)), weight, vsplat(0))
                vstore(&counts[0, block, vector * LANES], first_count)
                vstore(&counts[1, block, vector * LANES], second_count)
                memset(totals, 0, sizeof(totals))
                for row in range(depth // 3):
                    for lane in range(<index_t>LANES):
                        totals[lane] += <double>column[3 * row * pitch + lane] * column[(3 * row + 1) * pitch + lane]
                memcpy(&products[block, vector * LANES], totals, sizeof(totals))


cdef struct ColumnSumJob:
    const int8_t* columns
    const int16_t* corrections
    const int64_t* starts
    int32_t* sums
    index_t column_count, depth


cdef void _sum_column_range(const void* arguments, index_t start, index_t end) noexcept nogil:
    cdef const ColumnSumJob* job = <const ColumnSumJob*>arguments
    cdef index_t column, index
    cdef const int8_t* values
    cdef int16_t value, correction
    cdef int32_t total, positive_total
    for column in range(start, end):
        values, correction, total, positive_total = job.columns + column * job.depth, job.corrections[column], 0, 0
        for index in range(job.starts[column], job.depth):
            value = values[index] + correction
            total += value
            positive_total += <int16_t>(value if value > 0 else 0)
        job.sums[column], job.sums[job.column_count + column] = total, positive_total


def sum_int8_columns(
    const int8_t[:, ::1] columns, const int16_t[::1] corrections, const int64_t[::1] starts, int32_t[:, ::1] sums,
    size_t context_address,
):
    """Sum each row of `columns` from its index in `starts`, with its correction added to every element.

    `sums[0]` receives the sums of all terms, and `sums[1]` those of the positive terms.
    """
    cdef ColumnSumJob job = ColumnSumJob(
        &columns[0, 0], &corrections[0], &starts[0], &sums[0, 0], columns.shape[0], columns.shape[1]
    )
    run_plan_loop(context_address, _sum_column_range, &job, job.column_count, job.column_count * job.depth // 4)


cdef inline int16_t _max_int16(int16_t a, int16_t b) noexcept nogil:
    return a if a > b else b


def find_max_pair_sums(
    const int16_t[:, ::1] pairs, int16_t[:, ::1] scratch, int16_t[::1] singles, int16_t[::1] doubles
):
    """Accumulate, over the rows of `pairs`, the maximum magnitude of a sum of int8 weights that have one sign.

    Each element of `pairs` holds two weights. `singles[i]` covers element i, and `doubles[i]` elements i and i + 2.
    `scratch` has two rows, each two elements longer than those of `pairs`, and starts as zeros.
    """
    cdef index_t column, index, count = pairs.shape[1]
    cdef const int16_t* values
    cdef int16_t* positive = &scratch[0, 0]
    cdef int16_t* negative = &scratch[1, 0]
    cdef int16_t* single = &singles[0]
    cdef int16_t* double_ = &doubles[0]
    cdef int16_t low, high
    with nogil:
        for column in range(pairs.shape[0]):
            values = &pairs[column, 0]
            for index in range(count):
                low, high = <int16_t>(<uint16_t>values[index] << 8) >> 8, values[index] >> 8
                positive[index] = _max_int16(low, 0) + _max_int16(high, 0)
                negative[index] = _max_int16(-low, 0) + _max_int16(-high, 0)
            for index in range(count):
                single[index] = _max_int16(single[index], _max_int16(positive[index], negative[index]))
            for index in range(count):
                double_[index] = _max_int16(
                    double_[index],
                    _max_int16(positive[index] + positive[index + 2], negative[index] + negative[index + 2]),
                )
