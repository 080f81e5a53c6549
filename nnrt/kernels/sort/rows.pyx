"""Sorts the values of each row, for every type, by mapping them to order-preserving signed keys and back."""

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.sort.bitonic cimport Worker, sort_keys
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES
from nnrt.kernels.element_types cimport TYPE_COUNT, Number

ctypedef fused Key:
    int32_t
    int64_t

cdef struct SortParams:
    index_t type
    index_t largest
    const void* source
    void* target
    index_t row_count
    index_t size
    char* keys
    index_t key_bytes  # For each thread.

cdef struct SortTask:
    const SortParams* arguments
    Context* context


cdef inline Key _convert_sign_magnitude(Key bits) noexcept nogil:
    """Convert between a float's sign-magnitude bits and two's complement. The mapping is its own inverse."""
    cdef int sign_bit = 8 * sizeof(Key) - 1
    return bits ^ (bits >> sign_bit & ~(<Key>1 << sign_bit))


cdef inline void _sort_row(const Number* source, Number* target, Key* keys, index_t size, Key order_mask,
                           Worker worker) noexcept nogil:
    """Subtracting the count of negative NaN encodings wraps them from below -inf to the largest keys."""
    cdef Key bits, offset = 0
    cdef index_t index
    if Number is float or Number is double:
        offset = <Key>((1LL << (23 if Number is float else 52)) - 1)
    elif Number is uint32_t or Number is uint64_t:
        offset = <Key>1 << 8 * sizeof(Key) - 1
    for index in range(size):
        if Number is float or Number is double:
            memcpy(&bits, source + index, sizeof(Key))
            keys[index] = (_convert_sign_magnitude(bits) - offset) ^ order_mask
        else:
            keys[index] = (<Key>source[index] - offset) ^ order_mask
    sort_keys(keys, size, sizeof(Key), worker)
    for index in range(size):
        bits = (keys[index] ^ order_mask) + offset
        if Number is float or Number is double:
            bits = _convert_sign_magnitude(bits)
            memcpy(target + index, &bits, sizeof(Key))
        else:
            target[index] = <Number>bits


cdef void _sort_rows(const SortParams* params, const Number* source, index_t start, index_t end,
                     Worker worker) noexcept nogil:
    cdef char* keys = params.keys + worker.thread * params.key_bytes
    cdef Number* target = <Number*>params.target
    cdef index_t row, size = params.size
    for row in range(start, end):
        if sizeof(Number) == 8:
            _sort_row(source + row * size, target + row * size, <int64_t*>keys, size, <int64_t>-params.largest, worker)
        else:
            _sort_row(source + row * size, target + row * size, <int32_t*>keys, size, <int32_t>-params.largest, worker)


ctypedef void (*Sorter)(const SortParams*, const void*, index_t, index_t, Worker) noexcept nogil
cdef Sorter[TYPE_COUNT] SORTERS = [
    <Sorter>_sort_rows[int8_t], <Sorter>_sort_rows[uint8_t], <Sorter>_sort_rows[int16_t], <Sorter>_sort_rows[uint16_t],
    <Sorter>_sort_rows[int32_t], <Sorter>_sort_rows[uint32_t], <Sorter>_sort_rows[int64_t],
    <Sorter>_sort_rows[uint64_t], <Sorter>_sort_rows[float], <Sorter>_sort_rows[double],
]


cdef void _sort_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const SortTask* task = <const SortTask*>arguments
    SORTERS[task.arguments.type](task.arguments, task.arguments.source, start, end, Worker(task.context, thread))


cdef api int sort_rows(const SortParams* params, Context* context) noexcept nogil:
    """Bitonic sort of each row, of any type. Chosen for a top-k of many values whose indices are unused."""
    cdef SortTask task = SortTask(params, context)
    cdef index_t nanoseconds = params.row_count * params.size * 16 // LANES
    return parallelize_range(context, _sort_range, &task, params.row_count, nanoseconds) if params.size else OK
