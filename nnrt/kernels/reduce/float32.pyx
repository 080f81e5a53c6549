"""float32 reductions, argmin and argmax along one axis. Results do not depend on the thread count."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint64_t

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.reduce.loops cimport (
    ADD, DEVIATIONS, DOT, EXP, MAX, MIN, PROD, SQUARES, COLUMN_BLOCK, SUM, AxisSlices, ColumnBlock, Terms,
    reduce_block, reduce_column_block, reduce_four_rows, reduce_row, reduce_short_row, load_lanes,
    get_column_block, count_column_blocks, uses_shift,
)
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport (
    LANES, vequal, vfloat, vfrom_bits, vlane, vless, vload, vload_part, vmask, vmask_bits, vmax, vnot_equal, vselect,
    vsplat, vsplat_int, vstore, vstore_small,
)


cdef extern from * nogil:
    int first_set_bit "__builtin_ctzll" (uint64_t)

REDUCERS = {
    "sum": SUM, "prod": PROD, "min": MIN, "max": MAX, "dot": DOT, "deviations": DEVIATIONS, "squares": SQUARES,
    "exponentials": EXP, "additions": ADD,
}

cdef enum:
    SEARCH_BLOCK = 64 * LANES
    SHORT_ROW = 8 * LANES

cdef struct ReduceParams:
    AxisSlices slices    # Results go to `terms.out`.
    index_t reducer
    const float* shifts  # One for each result.
    index_t divisor


cdef inline void _reduce_short_rows(const int reducer, const ReduceParams* params, index_t start,
                                    index_t end) noexcept nogil:
    """Reduces four rows at a time. The last row is repeated as padding, so that no result depends on `end`."""
    cdef AxisSlices slices = params.slices
    cdef Terms[4] rows
    cdef vfloat[4] shifts
    cdef index_t row
    cdef int j
    while start < end:
        for j in range(4):
            row = min(start + j, end - 1)
            rows[j] = Terms(
                slices.terms.x + row * slices.batch_stride, slices.terms.y + row * slices.batch_stride, NULL
            )
            shifts[j] = vsplat(params.shifts[row] if uses_shift(reducer) else 0)
        vstore_small(
            slices.terms.out + start, reduce_four_rows(reducer, rows, slices.size, shifts), min(end - start, 4)
        )
        start += 4


cdef inline void _reduce_long_rows(const int reducer, const ReduceParams* params, index_t start,
                                   index_t end) noexcept nogil:
    cdef Terms terms = params.slices.terms
    cdef index_t row, size = params.slices.size, stride = params.slices.batch_stride
    cdef vfloat total, shift = vsplat(0)
    for row in range(start, end):
        if uses_shift(reducer):
            shift = vsplat(params.shifts[row])
        total = reduce_row(reducer, Terms(terms.x + row * stride, terms.y + row * stride, NULL), size, shift)
        terms.out[row] = vlane(total, 0)


cdef inline void _reduce_column_blocks(const int reducer, const ReduceParams* params, index_t start,
                                       index_t end) noexcept nogil:
    cdef ColumnBlock block
    cdef index_t work_item
    cdef float* results
    for work_item in range(start, end):
        block = get_column_block(&params.slices, work_item)
        results = params.slices.terms.out + block.result_index
        reduce_column_block(
            reducer, block.terms, params.slices.size, params.slices.stride, block.column_count,
            params.shifts + block.result_index, results,
        )
        _divide_results(results, block.column_count, params.divisor)


cdef inline void _divide_results(float* results, index_t count, index_t divisor) noexcept nogil:
    cdef index_t index
    if divisor != 1:
        for index in range(count):
            results[index] /= <float>divisor


cdef inline void _dispatch_layout(const int reducer, const bint by_rows, const ReduceParams* params, index_t start,
                                  index_t end) noexcept nogil:
    if by_rows and 0 < params.slices.size <= SHORT_ROW and params.slices.batch_count > 2:
        _reduce_short_rows(reducer, params, start, end)
    elif by_rows:
        _reduce_long_rows(reducer, params, start, end)
    else:
        _reduce_column_blocks(reducer, params, start, end)


cdef inline void _dispatch_reducer(const bint by_rows, const ReduceParams* params, index_t start,
                                   index_t end) noexcept nogil:
    if params.reducer == SUM:
        _dispatch_layout(SUM, by_rows, params, start, end)
    elif params.reducer == DOT:
        _dispatch_layout(DOT, by_rows, params, start, end)
    elif params.reducer == ADD:
        _dispatch_layout(ADD, by_rows, params, start, end)
    elif params.reducer == MAX:
        _dispatch_layout(MAX, by_rows, params, start, end)
    elif params.reducer == MIN:
        _dispatch_layout(MIN, by_rows, params, start, end)
    elif params.reducer == DEVIATIONS:
        _dispatch_layout(DEVIATIONS, by_rows, params, start, end)
    elif params.reducer == SQUARES:
        _dispatch_layout(SQUARES, by_rows, params, start, end)
    elif params.reducer == EXP:
        _dispatch_layout(EXP, by_rows, params, start, end)
    else:
        _dispatch_layout(PROD, by_rows, params, start, end)


cdef void _reduce_row_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const ReduceParams* params = <const ReduceParams*>arguments
    _dispatch_reducer(True, params, start, end)
    _divide_results(params.slices.terms.out + start, end - start, params.divisor)


cdef void _reduce_column_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    _dispatch_reducer(False, <const ReduceParams*>arguments, start, end)


cdef inline index_t _estimate_nanoseconds(const AxisSlices* slices) noexcept nogil:
    return slices.batch_count * (slices.size * slices.column_count + 4 * LANES) // (2 * LANES)


cdef api int reduce_rows(const ReduceParams* params, Context* context) noexcept nogil:
    """float32 reduction of each row. Chosen when the reduced axis is innermost in memory."""
    return parallelize_range(
        context, _reduce_row_range, params, params.slices.batch_count, _estimate_nanoseconds(&params.slices)
    )


cdef api int reduce_columns(const ReduceParams* params, Context* context) noexcept nogil:
    """float32 reduction of each column. Chosen when the reduced axis is not innermost in memory."""
    return parallelize_range(
        context, _reduce_column_range, params, params.slices.batch_count * count_column_blocks(&params.slices),
        _estimate_nanoseconds(&params.slices),
    )


cdef inline int _reduce_single_row(const int reducer, const ReduceParams* params) noexcept nogil:
    cdef vfloat totals
    if params.slices.size == 4:  # Store forwarding is faster to an exact-size load than to a masked one.
        totals = reduce_row(reducer, params.slices.terms, 4, vsplat(0))
    elif params.slices.size == 8:
        totals = reduce_row(reducer, params.slices.terms, 8, vsplat(0))
    else:
        totals = reduce_row(reducer, params.slices.terms, params.slices.size, vsplat(0))
    cdef float total = vlane(totals, 0)
    params.slices.terms.out[0] = total if params.divisor == 1 else total / <float>params.divisor
    return OK


cdef api int reduce_row_sum(const ReduceParams* params, Context* context) noexcept nogil:
    """float32 sum or mean, on one thread. Chosen when the input is a single row."""
    return _reduce_single_row(SUM, params)


cdef api int reduce_row_dot(const ReduceParams* params, Context* context) noexcept nogil:
    """float32 dot product, on one thread. Chosen when each input is a single row."""
    return _reduce_single_row(DOT, params)


cdef api int reduce_row_max(const ReduceParams* params, Context* context) noexcept nogil:
    """float32 maximum, on one thread. Chosen when the input is a single row."""
    return _reduce_single_row(MAX, params)


cdef inline uint64_t _compute_match_mask(vfloat x, vfloat target) noexcept nogil:
    return <unsigned int>vmask_bits(vequal(x, target))


cdef inline index_t _find_value(const float* x, index_t index, index_t size, vfloat target) noexcept nogil:
    """Return the first index, from `index` on, at which `x` equals `target`. `target` must occur, and may be NaN."""
    cdef uint64_t match_mask
    cdef index_t count
    cdef int j
    if vlane(target, 0) != vlane(target, 0):
        while index + 1 < size and x[index] == x[index]:
            index += 1
        return index
    while index + 4 * LANES <= size:
        match_mask = 0
        for j in range(4):
            match_mask |= _compute_match_mask(vload(x + index + j * LANES), target) << j * LANES
        if match_mask:
            return index + first_set_bit(match_mask)
        index += 4 * LANES
    match_mask = 0
    for j in range((size - index + LANES - 1) // LANES):
        count = min(size - index - j * LANES, <index_t>LANES)
        match_mask |= _compute_match_mask(vload_part(x + index + j * LANES, count), target) << j * LANES
    return index + first_set_bit(match_mask) if match_mask else size - 1


cdef inline index_t _find_first_extreme(const int reducer, const float* x, index_t size) noexcept nogil:
    """Only the block that holds the extreme is read twice."""
    cdef Terms terms = Terms(x, NULL, NULL)
    cdef index_t start = 0, best = 0
    cdef float value, extreme = 0
    if size <= LANES:
        return _find_value(x, 0, size, reduce_short_row(reducer, terms, size, vsplat(0)))
    if size <= SEARCH_BLOCK:
        return _find_value(x, 0, size, reduce_block(reducer, terms, 0, size, vsplat(0)))
    while start < size and extreme == extreme:
        value = vlane(reduce_block(reducer, terms, start, min(start + SEARCH_BLOCK, size), vsplat(0)), 0)
        if start == 0 or not (value <= extreme if reducer == MAX else value >= extreme):
            best, extreme = start, value
        start += SEARCH_BLOCK
    return _find_value(x, best, size, vsplat(extreme))


cdef void _search_rows(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const ReduceParams* params = <const ReduceParams*>arguments
    cdef const float* x = params.slices.terms.x
    cdef int64_t* out = <int64_t*>params.slices.terms.out
    cdef index_t row, size = params.slices.size, stride = params.slices.batch_stride
    if params.reducer == MAX:
        for row in range(start, end):
            out[row] = _find_first_extreme(MAX, x + row * stride, size)
    else:
        for row in range(start, end):
            out[row] = _find_first_extreme(MIN, x + row * stride, size)


cdef struct ArgReduceParams:
    AxisSlices slices
    index_t reducer

cdef struct RunningExtremes:
    vfloat values  # Negated for argmin.
    vfloat rows    # As int32.


cdef inline bint _search_row_block(RunningExtremes* best_so_far, const float* x, index_t stride, index_t row,
                                   index_t end, index_t count, vfloat sign, const bint handles_nan) noexcept nogil:
    """Update `best_so_far`. `handles_nan` has five times the latency; without it, a possible NaN returns False."""
    cdef RunningExtremes best = best_so_far[0]
    cdef vfloat value, nan_check = vsplat(0)
    cdef vmask is_better
    for row in range(row, end):
        value = load_lanes(x + row * stride, count) * sign
        is_better, nan_check = vless(best.values, value), nan_check + value
        if handles_nan:
            is_better |= vnot_equal(value, value) & vequal(best.values, best.values)
        best.values = vselect(is_better, value, best.values) if handles_nan else vmax(value, best.values)
        best.rows = vselect(is_better, vfrom_bits(vsplat_int(<int32_t>row)), best.rows)
    if not handles_nan and vmask_bits(vnot_equal(nan_check, nan_check)):
        return False
    best_so_far[0] = best
    return True


cdef void _search_column_blocks(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const ArgReduceParams* params = <const ArgReduceParams*>arguments
    cdef float[COLUMN_BLOCK] extremes
    cdef int32_t[COLUMN_BLOCK] indices
    cdef vfloat sign = vsplat(1 if params.reducer == MAX else -1)
    cdef RunningExtremes best_so_far
    cdef ColumnBlock block
    cdef index_t work_item, row, last, column, count, size = params.slices.size, stride = params.slices.stride
    cdef index_t block_rows = 128 if stride <= 4 * LANES else 16
    for work_item in range(start, end):
        block, row = get_column_block(&params.slices, work_item), 0
        while row < size:
            column, last = 0, min(row + block_rows, size)
            while column < block.column_count:
                count = min(block.column_count - column, <index_t>LANES)
                best_so_far = RunningExtremes(vsplat(-INFINITY), vsplat(0))
                if row:
                    best_so_far = RunningExtremes(vload(extremes + column), vload(<float*>indices + column))
                if not _search_row_block(&best_so_far, block.terms.x + column, stride, row, last, count, sign, False):
                    _search_row_block(&best_so_far, block.terms.x + column, stride, row, last, count, sign, True)
                vstore(extremes + column, best_so_far.values)
                vstore(<float*>indices + column, best_so_far.rows)
                column += LANES
            row = last
        for column in range(block.column_count):
            (<int64_t*>params.slices.terms.out)[block.result_index + column] = indices[column]


cdef api int arg_reduce_rows(const ArgReduceParams* params, Context* context) noexcept nogil:
    """float32 argmin or argmax of each row. Chosen when the axis is innermost in memory."""
    return parallelize_range(context, _search_rows, params, params.slices.batch_count,
                             _estimate_nanoseconds(&params.slices))


cdef api int arg_reduce_columns(const ArgReduceParams* params, Context* context) noexcept nogil:
    """float32 argmin or argmax of each column. Chosen when the axis is not innermost in memory."""
    return parallelize_range(
        context, _search_column_blocks, params, params.slices.batch_count * count_column_blocks(&params.slices),
        2 * _estimate_nanoseconds(&params.slices),
    )


cdef api int arg_reduce_row_max(const ArgReduceParams* params, Context* context) noexcept nogil:
    """float32 argmax, on one thread. Chosen when the input is a single row."""
    (<int64_t*>params.slices.terms.out)[0] = _find_first_extreme(MAX, params.slices.terms.x, params.slices.size)
    return OK
