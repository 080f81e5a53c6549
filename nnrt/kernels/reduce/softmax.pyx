"""float32 softmax and log-softmax. A NaN input propagates through the denominator to its whole axis slice."""

from libc.float cimport FLT_MIN
from libc.math cimport logf

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.reduce.loops cimport (
    EXP, FAST_MAX, STORED_EXP, COLUMN_BLOCK, AxisSlices, ColumnBlock, Terms, reduce_column_block, reduce_row,
    load_lanes, store_lanes, get_column_block, count_column_blocks,
)
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport (
    LANES, vprefix_mask, vfloat, vlane, vless, vload, vload_part, vmask_bits, vselect, vsplat, vstore, vstore_part,
)
from nnrt.kernels.simd.functions cimport vexp, vlog, vsum_across

cdef enum:
    SHORT_VECTORS = 4

SHORT_SIZE = SHORT_VECTORS * LANES

cdef struct SoftmaxParams:
    AxisSlices slices
    index_t is_log


cdef inline vfloat _normalize_vector(const bint is_log, vfloat x, vfloat max_value, vfloat total) noexcept nogil:
    """If `is_log`, `x` is the input and `total` log(sum); otherwise `x` is its exponential and `total` 1 / sum."""
    return (x - max_value) - total if is_log else x * total


cdef inline void _compute_row(const bint is_log, Terms terms, index_t size) noexcept nogil:
    cdef vfloat max_value = reduce_row(FAST_MAX, terms, size, vsplat(0))
    cdef vfloat total = reduce_row(EXP if is_log else STORED_EXP, terms, size, max_value)
    cdef const float* x = terms.x if is_log else terms.out
    cdef index_t index = 0
    total = vsplat(logf(vlane(total, 0))) if is_log else vsplat(1 / vlane(total, 0))
    while index + LANES <= size:
        vstore(terms.out + index, _normalize_vector(is_log, vload(x + index), max_value, total))
        index += LANES
    if index < size:
        size -= index
        vstore_part(terms.out + index, _normalize_vector(is_log, vload_part(x + index, size), max_value, total), size)


cdef void _compute_stable_row(const float* x, float* out, index_t size) noexcept nogil:
    _compute_row(False, Terms(x, NULL, out), size)


cdef inline bint _has_underflow(const vfloat* terms, const int vector_count, index_t last_count) noexcept nogil:
    """Whether a term is below FLT_MIN. Dividing by a total below 1 would magnify its rounding error."""
    cdef int lanes = vmask_bits(vless(terms[vector_count - 1], vsplat(FLT_MIN)) & vprefix_mask(last_count)), j
    for j in range(vector_count - 1):
        lanes |= vmask_bits(vless(terms[j], vsplat(FLT_MIN)))
    return lanes != 0


cdef inline void _compute_row_in_registers(const int vector_count, const float* x, float* out,
                                           index_t size) noexcept nogil:
    """Skips subtracting the maximum, and falls back to doing so if the exponentials leave float32's range."""
    cdef vfloat[SHORT_VECTORS] terms
    cdef index_t last = (vector_count - 1) * LANES
    cdef vfloat total = vselect(vprefix_mask(size - last), vexp(vload_part(x + last, size - last)), vsplat(0))
    cdef int j
    terms[vector_count - 1] = total
    for j in range(vector_count - 1):
        terms[j] = vexp(vload(x + j * LANES))
        total = total + terms[j]
    total = vsum_across(total)
    cdef bint is_inexact = _has_underflow(terms, vector_count, size - last) and vlane(total, 0) < 1
    if is_inexact or not <float>1e-3 < vlane(total, 0) < <float>1e36:
        _compute_stable_row(x, out, size)
        return
    for j in range(vector_count - 1):
        vstore(out + j * LANES, terms[j] / total)
    vstore_part(out + last, terms[vector_count - 1] / total, size - last)


cdef inline void _dispatch_row_size(const float* x, float* out, index_t size) noexcept nogil:
    if size <= LANES:
        _compute_row_in_registers(1, x, out, size)
    elif size <= 2 * LANES:
        _compute_row_in_registers(2, x, out, size)
    elif size <= 3 * LANES:
        _compute_row_in_registers(3, x, out, size)
    elif size <= 4 * LANES:
        _compute_row_in_registers(4, x, out, size)
    else:
        _compute_stable_row(x, out, size)


cdef void _compute_row_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const SoftmaxParams* params = <const SoftmaxParams*>arguments
    cdef Terms terms = params.slices.terms
    cdef index_t row, size = params.slices.size, stride = params.slices.batch_stride
    if params.is_log:
        for row in range(start, end):
            _compute_row(True, Terms(terms.x + row * stride, NULL, terms.out + row * size), size)
    else:
        for row in range(start, end):
            _dispatch_row_size(terms.x + row * stride, terms.out + row * size, size)


cdef inline void _compute_column_block(const bint is_log, Terms terms, index_t size, index_t stride,
                                       index_t column_count) noexcept nogil:
    cdef float[COLUMN_BLOCK] max_values, totals
    cdef const float* x = terms.x if is_log else terms.out
    cdef vfloat result
    cdef index_t row, column = 0, count
    reduce_column_block(FAST_MAX, terms, size, stride, column_count, NULL, max_values)
    reduce_column_block(EXP if is_log else STORED_EXP, terms, size, stride, column_count, max_values, totals)
    while column < column_count:
        result = load_lanes(totals + column, min(column_count - column, <index_t>LANES))
        vstore(totals + column, vlog(result) if is_log else vsplat(1) / result)
        column += LANES
    for row in range(size):
        column = 0
        while column < column_count:
            count = min(column_count - column, <index_t>LANES)
            result = load_lanes(x + row * stride + column, count)
            result = _normalize_vector(is_log, result, vload(max_values + column), vload(totals + column))
            store_lanes(terms.out + row * stride + column, result, count)
            column += LANES


cdef void _compute_column_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const SoftmaxParams* params = <const SoftmaxParams*>arguments
    cdef ColumnBlock block
    cdef index_t work_item
    for work_item in range(start, end):
        block = get_column_block(&params.slices, work_item)
        if params.is_log:
            _compute_column_block(True, block.terms, params.slices.size, params.slices.stride, block.column_count)
        else:
            _compute_column_block(False, block.terms, params.slices.size, params.slices.stride, block.column_count)


cdef inline index_t _estimate_nanoseconds(const AxisSlices* slices) noexcept nogil:
    return slices.batch_count * (slices.size * slices.column_count + LANES) * 2 // LANES


cdef api int softmax_row(const SoftmaxParams* params, Context* context) noexcept nogil:
    """float32 softmax, on one thread. Chosen when the input is a single row."""
    _dispatch_row_size(params.slices.terms.x, params.slices.terms.out, params.slices.size)
    return OK


cdef api int softmax_rows(const SoftmaxParams* params, Context* context) noexcept nogil:
    """float32 softmax or log-softmax of each row. Chosen when the axis is innermost in memory."""
    return parallelize_range(
        context, _compute_row_range, params, params.slices.batch_count if params.slices.size else 0,
        _estimate_nanoseconds(&params.slices),
    )


cdef api int softmax_columns(const SoftmaxParams* params, Context* context) noexcept nogil:
    """float32 softmax or log-softmax of each dense column. Chosen when the axis is not innermost in memory."""
    cdef index_t block_count = (
        params.slices.batch_count * count_column_blocks(&params.slices) if params.slices.size else 0
    )
    return parallelize_range(context, _compute_column_range, params, block_count, _estimate_nanoseconds(&params.slices))
