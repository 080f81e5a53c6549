# Inline float32 reduction loops along a row or down columns. `reducer` must be a compile-time constant.
#
# Long sums are taken in blocks, whose sums are added in float64.

from libc.math cimport INFINITY, NAN

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.shuffles cimport zip_pair
from nnrt.kernels.simd.vector cimport (
    LANES, is_constant, vprefix_mask, vfloat, vlane, vload, vload_small, vload_part, vmask_bits, vmax, vmin, vnot_equal,
    vselect, vsplat, vstore, vstore_part,
)
from nnrt.kernels.simd.functions cimport vexp, vmaximum, vminimum, vswap_lanes

cdef enum Reducer:
    SUM, PROD, MIN, MAX
    DOT         # The sum of x * y.
    ADD         # The sum of x + y.
    DEVIATIONS  # The sum of x - shift.
    SQUARES     # The sum of (x - shift) ** 2.
    FAST_MAX    # A maximum that may ignore NaN.
    EXP         # The sum of exp(x - shift).
    STORED_EXP  # The same, with each term stored in `out`.
    STORED_ADD  # The same as ADD, with each term stored in `out`.

cdef enum:
    ROW_BLOCK = 256 * LANES
    COLUMN_BLOCK = 1024  # The maximum column count of one work item.

cdef struct Terms:
    const float* x
    const float* y
    float* out


cdef inline vfloat load_lanes(const float* data, index_t count) noexcept nogil:
    """Load `count` lanes. Fastest when `count` is the constant LANES."""
    return (
        vload_small(data, count) if is_constant(count) else vload(data) if count == LANES else vload_part(data, count)
    )


cdef inline void store_lanes(float* data, vfloat x, index_t count) noexcept nogil:
    if count == LANES:
        vstore(data, x)
    else:
        vstore_part(data, x, count)


cdef inline float get_identity(const int reducer) noexcept nogil:
    return 1 if reducer == PROD else INFINITY if reducer == MIN else -INFINITY if reducer in (MAX, FAST_MAX) else 0


cdef inline bint uses_shift(const int reducer) noexcept nogil:
    return reducer == DEVIATIONS or reducer == SQUARES or reducer == EXP or reducer == STORED_EXP


cdef inline vfloat _load_term(const int reducer, Terms terms, index_t index, index_t count,
                              vfloat shift) noexcept nogil:
    cdef vfloat x = load_lanes(terms.x + index, count)
    if reducer == DOT:
        x = x * load_lanes(terms.y + index, count)
    elif reducer == ADD or reducer == STORED_ADD:
        x = x + load_lanes(terms.y + index, count)
    elif reducer == DEVIATIONS:
        x = x - shift
    elif reducer == SQUARES:
        x = (x - shift) * (x - shift)
    elif reducer == EXP or reducer == STORED_EXP:
        x = vexp(x - shift)
    if reducer == STORED_EXP or reducer == STORED_ADD:
        store_lanes(terms.out + index, x, count)
    return x


cdef inline vfloat _combine_fast(const int reducer, vfloat a, vfloat b) noexcept nogil:
    return (
        a * b if reducer == PROD else vmin(a, b) if reducer == MIN else vmax(a, b) if reducer in (MAX, FAST_MAX)
        else a + b
    )


cdef inline vfloat _combine_exact(const int reducer, vfloat a, vfloat b) noexcept nogil:
    return vminimum(a, b) if reducer == MIN else vmaximum(a, b) if reducer == MAX else _combine_fast(reducer, a, b)


cdef inline double _combine_float64(const int reducer, double a, double b) noexcept nogil:
    if reducer == MIN:
        return b if (b < a) | (b != b) else a
    if reducer == MAX or reducer == FAST_MAX:
        return b if (b > a) | (b != b) else a
    return a * b if reducer == PROD else a + b


cdef inline vfloat _reduce_lanes(const int reducer, vfloat x, index_t count) noexcept nogil:
    """Reduce horizontally into the first `count` lanes. The others must be the identity, and may be skipped."""
    if LANES > 8 and count > 8:
        x = _combine_fast(reducer, x, vswap_lanes(x, 8))
    if LANES > 4 and count > 4:
        x = _combine_fast(reducer, x, vswap_lanes(x, 4))
    x = _combine_fast(reducer, x, vswap_lanes(x, 2))
    return _combine_fast(reducer, x, vswap_lanes(x, 1))


cdef inline vfloat reduce_short_row(const int reducer, Terms terms, index_t size, vfloat shift) noexcept nogil:
    """Reduce a row of `size` <= LANES values."""
    cdef vfloat x = _load_term(reducer, terms, 0, size, shift)
    if reducer != SUM and reducer != DOT and reducer != ADD and reducer != STORED_ADD:
        x = vselect(vprefix_mask(size), x, vsplat(get_identity(reducer)))
    if (reducer == MIN or reducer == MAX) and vmask_bits(vnot_equal(x, x)):
        return vsplat(NAN)
    return _reduce_lanes(reducer, x, size)


cdef inline vfloat reduce_block(const int reducer, Terms terms, index_t start, index_t end,
                                vfloat shift) noexcept nogil:
    """Reduce the terms from `start` to `end`, and return the result in every lane."""
    cdef vfloat[4] totals, x
    cdef vfloat nan_check = vsplat(0)  # Addition propagates NaN, which vmin and vmax may not.
    cdef index_t index = start
    cdef int j
    for j in range(4):
        totals[j] = vsplat(get_identity(reducer))
    while index + 4 * LANES <= end:
        for j in range(4):
            x[j] = _load_term(reducer, terms, index + j * LANES, LANES, shift)
            totals[j] = _combine_fast(reducer, totals[j], x[j])
        if reducer == MIN or reducer == MAX:
            nan_check = nan_check + (x[0] * x[1] + x[2]) + x[3]
        index += 4 * LANES
    while index + LANES <= end:
        x[0] = _load_term(reducer, terms, index, LANES, shift)
        totals[0], nan_check = _combine_fast(reducer, totals[0], x[0]), nan_check + x[0]
        index += LANES
    if index < end:
        x[0] = _load_term(reducer, terms, index, (end - index) & (LANES - 1), shift)
        totals[1] = vselect(vprefix_mask(end - index), _combine_fast(reducer, totals[1], x[0]), totals[1])
        nan_check = nan_check + x[0]
    if (
        (reducer == MIN or reducer == MAX) and vmask_bits(vnot_equal(nan_check, nan_check))
        and _has_nan(terms.x + start, end - start)
    ):
        return vsplat(NAN)
    totals[0], totals[1] = _combine_fast(reducer, totals[0], totals[2]), _combine_fast(reducer, totals[1], totals[3])
    return _reduce_lanes(reducer, _combine_fast(reducer, totals[0], totals[1]), LANES)


cdef inline bint _has_nan(const float* x, index_t size) noexcept nogil:
    cdef int has_nan = 0
    cdef index_t index
    for index in range(size):
        has_nan |= x[index] != x[index]
    return has_nan


cdef inline vfloat reduce_row(const int reducer, Terms terms, index_t size, vfloat shift) noexcept nogil:
    """The result is in the first `size` lanes, at least, and in lane 0."""
    cdef double total = get_identity(reducer)
    cdef index_t start = 0
    if size <= LANES:
        return reduce_short_row(reducer, terms, size, shift)
    if size <= ROW_BLOCK:
        return reduce_block(reducer, terms, 0, size, shift)
    while start < size:
        total = _combine_float64(
            reducer, total, vlane(reduce_block(reducer, terms, start, min(start + ROW_BLOCK, size), shift), 0)
        )
        start += ROW_BLOCK
    return vsplat(<float>total)


cdef inline vfloat _combine_pair(const int reducer, vfloat* pair, const int width) noexcept nogil:
    zip_pair(pair, width)
    return _combine_exact(reducer, pair[0], pair[1])


cdef inline vfloat reduce_four_rows(const int reducer, const Terms* rows, index_t size,
                                    const vfloat* shifts) noexcept nogil:
    """Reduce four short rows into lanes 0 to 3. Interleaving hides latency and shares the horizontal reduction."""
    cdef vfloat[4] totals
    cdef index_t last = (size - 1) & -LANES, index = 0
    cdef int j
    for j in range(4):
        totals[j] = _load_term(reducer, rows[j], last, size - last, shifts[j])
        totals[j] = vselect(vprefix_mask(size - last), totals[j], vsplat(get_identity(reducer)))
    while index < last:
        for j in range(4):
            totals[j] = _combine_exact(reducer, totals[j], _load_term(reducer, rows[j], index, LANES, shifts[j]))
        index += LANES
    totals[0] = _combine_pair(reducer, totals, 1)
    totals[1] = _combine_pair(reducer, totals + 2, 1)
    cdef vfloat total = _combine_pair(reducer, totals, 2)
    if LANES > 8:
        total = _combine_exact(reducer, total, vswap_lanes(total, 8))
    return _combine_exact(reducer, total, vswap_lanes(total, 4)) if LANES > 4 else total


cdef inline vfloat _reduce_column_vector(const int reducer, Terms terms, index_t index, index_t rows, index_t stride,
                                         index_t count, vfloat shift) noexcept nogil:
    cdef vfloat[4] totals
    cdef int j
    for j in range(4):
        totals[j] = vsplat(get_identity(reducer))
    for _ in range(rows >> 2):
        for j in range(4):
            totals[j] = _combine_exact(reducer, totals[j], _load_term(reducer, terms, index + j * stride, count, shift))
        index += 4 * stride
    totals[0] = _combine_exact(
        reducer, _combine_exact(reducer, totals[0], totals[1]), _combine_exact(reducer, totals[2], totals[3])
    )
    for j in range(rows & 3):
        totals[0] = _combine_exact(reducer, totals[0], _load_term(reducer, terms, index + j * stride, count, shift))
    return totals[0]


cdef inline void reduce_column_block(const int reducer, Terms terms, index_t rows, index_t stride, index_t column_count,
                                     const float* shifts, float* results) noexcept nogil:
    """Reduce up to COLUMN_BLOCK columns, in blocks of few enough rows for the hardware prefetcher to track each."""
    cdef double[COLUMN_BLOCK] totals
    cdef index_t block_rows = 128 if stride <= 4 * LANES else 16, row = 0, column, height, count
    cdef vfloat shift = vsplat(0)
    while True:
        height, column = min(block_rows, rows - row), 0
        while column < column_count:
            count = min(column_count - column, <index_t>LANES)
            if uses_shift(reducer):
                shift = load_lanes(shifts + column, count)
            if count == LANES:
                vstore(
                    results + column,
                    _reduce_column_vector(reducer, terms, row * stride + column, height, stride, LANES, shift),
                )
            else:
                shift = _reduce_column_vector(
                    reducer, terms, row * stride + column, height, stride, count & (LANES - 1), shift
                )
                vstore_part(results + column, shift, count)
            column += LANES
        if rows <= block_rows:
            return
        for column in range(column_count):
            totals[column] = _combine_float64(reducer, totals[column], results[column]) if row else results[column]
        row += block_rows
        if row >= rows:
            break
    for column in range(column_count):
        results[column] = <float>totals[column]


# A float32 tensor of shape (batch_count, size, column_count), reduced along `size`. Strides are in elements.
cdef struct AxisSlices:
    Terms terms
    index_t batch_count
    index_t size
    index_t column_count
    index_t batch_stride  # Of both sources.
    index_t stride

cdef struct ColumnBlock:
    Terms terms
    index_t column_count
    index_t result_index  # The index of its first column's result.


cdef inline index_t get_column_block_width(const AxisSlices* slices) noexcept nogil:
    """Blocks of tall matrices are narrower, so that a block is still cached for a second pass."""
    return COLUMN_BLOCK if slices.size <= 64 else COLUMN_BLOCK // 4


cdef inline index_t count_column_blocks(const AxisSlices* slices) noexcept nogil:
    return (
        (slices.column_count + COLUMN_BLOCK - 1) // COLUMN_BLOCK if slices.size <= 64
        else (slices.column_count + COLUMN_BLOCK // 4 - 1) // (COLUMN_BLOCK // 4)
    )


cdef inline ColumnBlock get_column_block(const AxisSlices* slices, index_t work_item) noexcept nogil:
    """`work_item` is below batch_count * count_column_blocks(). `out` has the source's shape."""
    cdef index_t block_count = count_column_blocks(slices)
    cdef index_t batch = work_item if block_count == 1 else work_item // block_count
    cdef index_t column = (work_item - batch * block_count) * get_column_block_width(slices)
    cdef index_t index = batch * slices.batch_stride + column
    cdef Terms terms = Terms(
        slices.terms.x + index, slices.terms.y + index,
        slices.terms.out + batch * slices.size * slices.column_count + column,
    )
    return ColumnBlock(
        terms, min(slices.column_count - column, get_column_block_width(slices)), batch * slices.column_count + column
    )
