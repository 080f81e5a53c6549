"""Elementwise accumulation of one strided view into another, for every type.

A target with stride 0 along an axis gives a reduction, or with a second source a contraction. A target that is one
element ahead of the second source gives a prefix scan.
"""

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from nnrt.kernels.abi cimport OK, Context
from nnrt.kernels.simd.vector cimport LANES
from nnrt.kernels.element_types cimport TYPE_COUNT, Number, is_nan
from nnrt.kernels.movement.strided_iterator cimport (
    SHORT_ROWS_PER_BLOCK, StridedAxis, ViewPointers, StridedIterator, advance_pointers, iterate_matrices,
)


cdef enum:
    SHORT_ROW = 6


cdef inline Number _combine_values(const int function, Number total, Number x, Number y) noexcept nogil:
    if function == SUM:
        return total + x
    if function == PROD:
        return total * x
    if function == DOT:
        return total + x * y
    if function == MIN:
        return x if (x < total) | is_nan(x) else total
    return x if (x > total) | is_nan(x) else total


cdef inline Number _reduce_contiguous(const int function, Number total, const Number* x, index_t count) noexcept nogil:
    """Uses several accumulators for float64, because the compiler may not reassociate floats to vectorize the loop."""
    cdef Number[2 * LANES] accumulators
    cdef index_t start = 0, i
    if Number is double and count >= 4 * LANES:
        for i in range(2 * LANES):
            accumulators[i] = x[i]
        start = 2 * LANES
        while start + 2 * LANES <= count:
            for i in range(2 * LANES):
                accumulators[i] = _combine_values(function, accumulators[i], x[start + i], 0)
            start += 2 * LANES
        for i in range(2 * LANES):
            total = _combine_values(function, total, accumulators[i], 0)
    for i in range(start, count):
        total = _combine_values(function, total, x[i], 0)
    return total


cdef inline void _combine_strided(const int function, bint is_running, Number* target, const Number* x, const Number* y,
                                  index_t count, const index_t* strides) noexcept nogil:
    cdef index_t i, item_size = sizeof(Number)
    cdef index_t target_stride = strides[0] // item_size, x_stride = strides[1] // item_size
    cdef index_t y_stride = strides[2] // item_size
    cdef Number total
    if function != DOT and is_running:
        if target_stride == 1 and x_stride == 1 and y_stride == 1 and y + 1 != target:
            for i in range(count):
                target[i] = _combine_values(function, y[i], x[i], 0)
        elif y + y_stride == target and y_stride == target_stride:
            total = y[0]
            for i in range(count):
                total = target[i * target_stride] = _combine_values(function, total, x[i * x_stride], 0)
        else:
            for i in range(count):
                target[i * target_stride] = _combine_values(function, y[i * y_stride], x[i * x_stride], 0)
    elif target_stride == 0:
        total = target[0]
        if x_stride == 1 and function != DOT:
            total = _reduce_contiguous(function, total, x, count)
        else:
            for i in range(count):
                total = _combine_values(function, total, x[i * x_stride], y[i * y_stride] if function == DOT else 0)
        target[0] = total
    elif target_stride == 1 and x_stride == 1 and y_stride == 0:
        total = y[0] if function == DOT else 0
        for i in range(count):
            target[i] = _combine_values(function, target[i], x[i], total)
    else:
        for i in range(count):
            total = y[i * y_stride] if function == DOT else 0
            target[i * target_stride] = _combine_values(function, target[i * target_stride], x[i * x_stride], total)


cdef void _dispatch_combination(index_t function, Number* target, const Number* x, const Number* y, index_t count,
                                const index_t* strides) noexcept nogil:
    cdef bint is_running = function >= RUNNING
    function -= RUNNING * is_running
    if function == SUM:
        _combine_strided(SUM, is_running, target, x, y, count, strides)
    elif function == PROD:
        _combine_strided(PROD, is_running, target, x, y, count, strides)
    elif function == MIN:
        _combine_strided(MIN, is_running, target, x, y, count, strides)
    elif function == MAX:
        _combine_strided(MAX, is_running, target, x, y, count, strides)
    else:
        _combine_strided(DOT, False, target, x, y, count, strides)


ctypedef void (*CombineLoop)(index_t, void*, const void*, const void*, index_t, const index_t*) noexcept nogil
cdef CombineLoop[TYPE_COUNT] LOOPS = [
    <CombineLoop>_dispatch_combination[int8_t], <CombineLoop>_dispatch_combination[uint8_t],
    <CombineLoop>_dispatch_combination[int16_t], <CombineLoop>_dispatch_combination[uint16_t],
    <CombineLoop>_dispatch_combination[int32_t], <CombineLoop>_dispatch_combination[uint32_t],
    <CombineLoop>_dispatch_combination[int64_t], <CombineLoop>_dispatch_combination[uint64_t],
    <CombineLoop>_dispatch_combination[float], <CombineLoop>_dispatch_combination[double],
]
cdef index_t[TYPE_COUNT] ITEM_SIZES = [1, 1, 2, 2, 4, 4, 8, 8, 4, 8]


cdef void combine_row(index_t function, index_t type, void* target, const void* source, index_t count) noexcept nogil:
    cdef index_t[3] strides = [ITEM_SIZES[type], ITEM_SIZES[type], 0]
    LOOPS[type](function, target, source, NULL, count, strides)


cdef inline void _combine_slices(const StridedIterator* iterator, ViewPointers views, const StridedAxis* outer_axis,
                                 index_t slice_count, const StridedAxis* inner_axis, index_t size) noexcept nogil:
    for _ in range(slice_count):
        LOOPS[iterator.type](iterator.function, views.data[0], views.data[1], views.data[2], size, inner_axis.strides)
        advance_pointers(&views, outer_axis, 1)


cdef void _combine_matrix(const StridedIterator* iterator, const ViewPointers* start, index_t row_count,
                          index_t column_count) noexcept nogil:
    """Traverses short rows column by column. The choice uses the full axis sizes, so threading cannot change it."""
    cdef const StridedAxis* axes = iterator.axes
    cdef ViewPointers views = start[0]
    if axes[0].size > SHORT_ROW or axes[1].size <= 2 * SHORT_ROW:
        _combine_slices(iterator, views, axes + 1, row_count, axes, column_count)
        return
    while row_count > 0:
        _combine_slices(iterator, views, axes, column_count, axes + 1, min(row_count, <index_t>SHORT_ROWS_PER_BLOCK))
        advance_pointers(&views, axes + 1, SHORT_ROWS_PER_BLOCK)
        row_count -= SHORT_ROWS_PER_BLOCK


cdef api int accumulate_strided(const StridedIterator* iterator, Context* context) noexcept nogil:
    """Strided reduction, scan or contraction of any type. Chosen when no specialized kernel applies."""
    iterate_matrices(iterator, context, _combine_matrix)
    return OK
