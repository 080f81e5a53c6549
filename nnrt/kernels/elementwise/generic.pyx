"""Single elementwise operations and casts, for every element type.

Each function is one unit-stride loop, which the compiler vectorizes. Operands with other strides are first gathered
into contiguous blocks.
"""

from libc cimport math
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from nnrt.kernels.abi cimport OK, Context, count_min_tasks, index_t
from nnrt.kernels.element_types cimport TYPE_COUNT, Bits, Float, Number, is_nan
from nnrt.kernels.elementwise.float32_functions cimport apply_float32
from nnrt.kernels.elementwise.float64_functions cimport apply_float64
from nnrt.kernels.elementwise.integer_math cimport compute_integer_power, divide_integers
from nnrt.kernels.movement.strided_iterator cimport MAX_VIEWS, ViewPointers, StridedIterator, iterate_matrices
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport vfloat, vload_part, vstore_part

cdef enum:
    BLOCK_VECTORS = 128


cdef inline Float _floor_remainder(Float remainder, Float b) noexcept nogil:
    """Convert a truncated `remainder`, which has the dividend's sign, to one with the sign of the divisor `b`."""
    return math.copysign(0, b) if remainder == 0 else remainder + b if (remainder < 0) != (b < 0) else remainder


cdef inline void _compute_remainders(bint is_floored, index_t count, Float* out, const Float* a,
                                     const Float* b) noexcept nogil:
    """Compute a - trunc(a / b) * b, which is exact if a Float represents the quotient; otherwise call fmod.

    If the division rounded up to an integer, the remainder is corrected by one divisor.
    """
    cdef Float remainder, quotient, limit = 1 << 23 if Float is float else 1LL << 52
    cdef int has_small_quotients = True
    cdef index_t i
    for i in range(count):
        has_small_quotients &= (math.fabs(a[i]) < math.fabs(b[i]) * limit) & (math.fabs(b[i]) < math.INFINITY)
    for i in range(count if has_small_quotients else 0):
        quotient = math.trunc(a[i] / b[i])
        remainder = a[i] - <double>quotient * b[i] if Float is float else math.fma(-quotient, b[i], a[i])
        if remainder != 0 and (remainder < 0) != (a[i] < 0):
            remainder += <Float>math.copysign(b[i], a[i])
        out[i] = _floor_remainder(remainder, b[i]) if is_floored else math.copysign(remainder, a[i])
    for i in range(0 if has_small_quotients else count):
        remainder = math.fmod(a[i], b[i])
        out[i] = _floor_remainder(remainder, b[i]) if is_floored else remainder


cdef inline void _cast_wrapping(const Number* a, Bits* out, index_t count) noexcept nogil:
    cdef index_t i
    for i in range(count):
        out[i] = <Bits><int64_t>a[i]


cdef inline void _apply_sign_independent(index_t function, index_t count, Number* out, const Number* a, const Number* b,
                                         const uint8_t* condition) noexcept nogil:
    cdef uint8_t* bool_out = <uint8_t*>out
    cdef Number x, y
    cdef index_t i
    if function == ADD:
        for i in range(count):
            out[i] = a[i] + b[i]
    elif function == SUBTRACT:
        for i in range(count):
            out[i] = a[i] - b[i]
    elif function == MULTIPLY:
        for i in range(count):
            out[i] = a[i] * b[i]
    elif function == NEGATIVE:
        for i in range(count):
            out[i] = -a[i]
    elif function == EQUAL or function == NOT_EQUAL:
        for i in range(count):
            bool_out[i] = (a[i] == b[i]) ^ <uint8_t>(function == NOT_EQUAL)
    elif function == WHERE:
        for i in range(count):
            x, y = a[i], b[i]
            out[i] = x if condition[i] else y
    elif function == TO_BOOL:
        for i in range(count):
            bool_out[i] = a[i] != 0
    elif Number in Bits:
        if function == BITWISE_INVERT:
            for i in range(count):
                out[i] = ~a[i]
        elif function == BITWISE_AND:
            for i in range(count):
                out[i] = a[i] & b[i]
        elif function == BITWISE_OR:
            for i in range(count):
                out[i] = a[i] | b[i]
        elif function == BITWISE_XOR:
            for i in range(count):
                out[i] = a[i] ^ b[i]
        else:
            for i in range(count):
                x = a[i] << (b[i] & (8 * sizeof(Number) - 1))
                out[i] = x if b[i] < 8 * sizeof(Number) else 0


cdef inline void _apply_cast(index_t function, index_t count, void* out, const Number* a) noexcept nogil:
    cdef index_t i
    if function == TO_8_BITS:
        _cast_wrapping(a, <uint8_t*>out, count)
    elif function == TO_16_BITS:
        _cast_wrapping(a, <uint16_t*>out, count)
    elif function == TO_32_BITS:
        _cast_wrapping(a, <uint32_t*>out, count)
    elif function == TO_FLOAT32:
        for i in range(count):
            (<float*>out)[i] = <float>a[i]
    elif function == TO_FLOAT64:
        for i in range(count):
            (<double*>out)[i] = <double>a[i]
    elif Number in Float and function == TO_UINT64:
        for i in range(count):
            (<uint64_t*>out)[i] = <uint64_t><int64_t>a[i] if a[i] < 0 else <uint64_t>a[i]
    else:
        _cast_wrapping(a, <uint64_t*>out, count)


cdef inline void _apply_transcendental(index_t function, index_t count, Float* out, const Float* a,
                                       const Float* b) noexcept nogil:
    """Apply a vectorized function to the full vectors, then to the tail through one zero-padded vector."""
    cdef index_t lanes = sizeof(vfloat) // sizeof(Float), tail_start = count & -lanes
    cdef index_t tail_float_count = (count - tail_start) * sizeof(Float) // sizeof(float)
    cdef vfloat x, y
    if tail_start:
        (apply_float32 if Float is float else apply_float64)(function, tail_start // lanes, lanes, out, a, b)
    if tail_float_count:
        x = vload_part(<const float*>(a + tail_start), tail_float_count)
        y = vload_part(<const float*>(b + tail_start), tail_float_count)
        (apply_float32 if Float is float else apply_float64)(function, 1, count - tail_start, &x, &x, &y)
        vstore_part(<float*>(out + tail_start), x, tail_float_count)


cdef inline void _apply_float_function(index_t function, index_t count, Float* out, const Float* a,
                                       const Float* b) noexcept nogil:
    cdef index_t i
    if function == DIVIDE:
        for i in range(count):
            out[i] = a[i] / b[i]
    elif function == REMAINDER or function == FMOD:
        _compute_remainders(function == REMAINDER, count, out, a, b)
    elif function == SQRT:
        for i in range(count):
            out[i] = math.sqrt(a[i])
    elif function == FLOOR:
        for i in range(count):
            out[i] = math.floor(a[i])
    elif function == CEIL:
        for i in range(count):
            out[i] = math.ceil(a[i])
    elif function == ROUND:
        for i in range(count):
            out[i] = math.rint(a[i])
    elif function == TRUNC:
        for i in range(count):
            out[i] = math.trunc(a[i])
    else:
        _apply_transcendental(function, count, out, a, b if function == POW or function == ATAN2 else a)


cdef void _apply_function(index_t function, index_t count, Number* out, const Number* a, const Number* b,
                          const void* c) noexcept nogil:
    cdef uint8_t* bool_out = <uint8_t*>out
    cdef Number x, y, z
    cdef index_t i
    if function < ABS:
        if Number in Bits or Number in Float:
            _apply_sign_independent(function, count, out, a, b, <const uint8_t*>c)
    elif function == ABS:
        for i in range(count):
            out[i] = (0 - a[i]) if a[i] <= 0 else a[i]
    elif function == SIGN:
        for i in range(count):
            out[i] = <Number>1 if a[i] > 0 else <Number>-1 if a[i] < 0 else a[i]
    elif function == MINIMUM:
        for i in range(count):
            x, y = a[i], b[i]
            out[i] = x if (x < y) | is_nan(x) else y
    elif function == MAXIMUM:
        for i in range(count):
            x, y = a[i], b[i]
            out[i] = x if (x > y) | is_nan(x) else y
    elif function == CLIP:
        for i in range(count):
            x, y, z = a[i], b[i], (<const Number*>c)[i]
            x = y if y > x else x
            x = z if z < x else x
            out[i] = y + z if is_nan(y) | is_nan(z) else x
    elif function == LESS:
        for i in range(count):
            bool_out[i] = a[i] < b[i]
    elif function == LESS_EQUAL:
        for i in range(count):
            bool_out[i] = a[i] <= b[i]
    elif function <= TO_FLOAT64:
        _apply_cast(function, count, out, a)
    elif Number is float or Number is double:
        _apply_float_function(function, count, out, a, b)
    elif function == POW:
        for i in range(count):
            out[i] = compute_integer_power(a[i], b[i])
    elif function <= FLOOR_DIVIDE:
        divide_integers(function == REMAINDER or function == FLOOR_DIVIDE, function <= FMOD, count, out, a, b)
    else:
        for i in range(count):
            x, y = a[i] >> (b[i] & (8 * sizeof(Number) - 1)), -(a[i] < 0)
            out[i] = x if <uint64_t>b[i] < 8 * sizeof(Number) else y


ctypedef void (*ElementwiseLoop)(index_t, index_t, void*, const void*, const void*, const void*) noexcept nogil
cdef ElementwiseLoop[TYPE_COUNT] LOOPS = [
    <ElementwiseLoop>_apply_function[int8_t], <ElementwiseLoop>_apply_function[uint8_t],
    <ElementwiseLoop>_apply_function[int16_t], <ElementwiseLoop>_apply_function[uint16_t],
    <ElementwiseLoop>_apply_function[int32_t], <ElementwiseLoop>_apply_function[uint32_t],
    <ElementwiseLoop>_apply_function[int64_t], <ElementwiseLoop>_apply_function[uint64_t],
    <ElementwiseLoop>_apply_function[float], <ElementwiseLoop>_apply_function[double],
]


cdef inline void _gather_items(Bits* block, const char* data, index_t rows, index_t row_stride, index_t columns,
                               index_t stride) noexcept nogil:
    cdef index_t row, column
    cdef Bits item
    for row in range(rows):
        if stride == 0:
            item = (<const Bits*>(data + row * row_stride))[0]
            for column in range(columns):
                block[row * columns + column] = item
        else:
            for column in range(columns):
                block[row * columns + column] = (<const Bits*>(data + row * row_stride + column * stride))[0]


cdef void _gather_block(void* block, const char* data, index_t item_size, index_t rows, index_t row_stride,
                        index_t columns, index_t stride) noexcept nogil:
    if item_size == 1:
        _gather_items(<uint8_t*>block, data, rows, row_stride, columns, stride)
    elif item_size == 2:
        _gather_items(<uint16_t*>block, data, rows, row_stride, columns, stride)
    elif item_size == 4:
        _gather_items(<uint32_t*>block, data, rows, row_stride, columns, stride)
    else:
        _gather_items(<uint64_t*>block, data, rows, row_stride, columns, stride)


cdef void _apply_to_matrix(const StridedIterator* a, const ViewPointers* views, index_t rows,
                           index_t columns) noexcept nogil:
    """The target's rows must be contiguous. Short rows that are adjacent in the target are processed as one block."""
    cdef vfloat[MAX_VIEWS][BLOCK_VECTORS] blocks
    cdef (char*)[MAX_VIEWS] data, gathered_from
    cdef const index_t* strides = a.axes[0].strides
    cdef const index_t* row_strides = a.axes[1].strides
    cdef index_t max_block_rows = 1, row = 0, column, block_rows, block_columns, view
    # No view has larger elements than the first two.
    cdef index_t block_capacity = BLOCK_VECTORS * sizeof(vfloat) // max(a.item_sizes[0], a.item_sizes[1])
    if rows > 1 and columns < 64 and row_strides[0] == columns * a.item_sizes[0]:
        max_block_rows = block_capacity // columns
    for view in range(MAX_VIEWS):
        gathered_from[view] = NULL
    while row < rows:
        block_rows, column = min(max_block_rows, rows - row), 0
        while column < columns:
            block_columns = min(columns - column, block_capacity)
            for view in range(MAX_VIEWS):
                data[view] = views.data[view] + row * row_strides[view] + column * strides[view]
                if (
                    strides[view] != a.item_sizes[view]
                    or (block_rows > 1 and row_strides[view] != columns * strides[view])
                ):
                    # Reuse the previous gather if it has the same start address: it is at least as large.
                    if data[view] != gathered_from[view] or (strides[view] and columns > block_capacity):
                        _gather_block(
                            blocks[view], data[view], a.item_sizes[view], block_rows, row_strides[view], block_columns,
                            strides[view],
                        )
                    gathered_from[view], data[view] = data[view], <char*>blocks[view]
            LOOPS[a.type](a.function, block_rows * block_columns, data[0], data[1], data[2], data[3])
            column += block_columns
        row += block_rows


cdef api int elementwise_strided(const StridedIterator* a, Context* context) noexcept nogil:
    """Apply one elementwise function or cast of any type; chosen for strided or broadcast operands, or in parallel."""
    iterate_matrices(a, context, _apply_to_matrix)
    return OK


cdef struct ContiguousArguments:
    index_t function
    index_t type
    index_t count
    ViewPointers views
    index_t item_sizes[MAX_VIEWS]


cdef void _apply_to_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const ContiguousArguments* a = <const ContiguousArguments*>arguments
    cdef (char*)[MAX_VIEWS] data
    cdef int view
    for view in range(MAX_VIEWS):
        data[view] = a.views.data[view] + start * a.item_sizes[view]
    LOOPS[a.type](a.function, end - start, data[0], data[1], data[2], data[3])


cdef api int elementwise_contiguous(const ContiguousArguments* a, Context* context) noexcept nogil:
    """Apply one elementwise function or cast of any type; chosen for dense operands that need no parallelism."""
    if count_min_tasks(a.count) > 1:  # Assumes 1 ns per element.
        return parallelize_range(context, _apply_to_range, a, a.count, a.count)
    LOOPS[a.type](a.function, a.count, a.views.data[0], a.views.data[1], a.views.data[2], a.views.data[3])
    return OK
