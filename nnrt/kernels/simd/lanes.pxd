# Cross-lane operations on several vectors: transposing loads, horizontal sums and dot products.

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.shuffles cimport transpose_tile
from nnrt.kernels.simd.vector cimport (
    LANES, is_constant, vfloat, vint, vlane_indices, vload, vload_small, vload_part, vshuffle, vsplat, vsplat_int,
)


cdef inline void load_transposed(vfloat* block, const float* source, index_t stride, index_t rows,
                                 index_t columns) noexcept nogil:
    """Load each column of a matrix of at most LANES by LANES into one vector of `block`, padded with zeros."""
    cdef int i
    for i in range(LANES):
        block[i] = vload_part(source + i * stride, columns) if i < rows else vsplat(0)
    transpose_tile(block)


cdef inline vfloat add_pairwise(vfloat a, vfloat b, const int group_size, const int span) noexcept nogil:
    """Add adjacent groups of `group_size` lanes. Each `span` of result lanes holds the sums of `a`, then of `b`."""
    cdef vint lanes = vlane_indices()
    cdef vint offset = lanes & vsplat_int(span // 2 - 1)
    cdef vint even = (lanes & vsplat_int(-span)) + offset + (offset & vsplat_int(-group_size))
    even = even + (lanes & vsplat_int(span // 2)) * vsplat_int(2 * LANES // span)
    return vshuffle(a, b, even) + vshuffle(a, b, even + vsplat_int(group_size))


cdef inline void _reduce_pairs(vfloat* accumulators, const int count, const int group_size,
                               const int span) noexcept nogil:
    cdef int i
    for i in range(max(count // 2, 1)):
        accumulators[i] = add_pairwise(accumulators[2 * i], accumulators[2 * i + (count > 1)], group_size, span)


cdef inline vfloat sum_vectors(vfloat* accumulators, const int count) noexcept nogil:
    """Return the horizontal sum of accumulators[i] in lane i.

    `count` is a power of two up to LANES, and does not affect the order of summation.
    """
    _reduce_pairs(accumulators, count, 1, 4)
    _reduce_pairs(accumulators, count // 2, 1, 4)
    if LANES > 4:
        _reduce_pairs(accumulators, count // 4, 4, LANES)
    if LANES > 8:
        _reduce_pairs(accumulators, count // 8, 4, LANES)
    return accumulators[0]


cdef inline vfloat load_tail(const float* data, index_t count) noexcept nogil:
    return vload_small(data, count) if is_constant(count) else vload_part(data, count)


cdef inline vfloat dot_rows(const float* matrix, index_t stride, index_t rows, const float* x, index_t depth,
                            const int count) noexcept nogil:
    """Return the dot product of row i and `x` in lane i, for 1 <= rows <= count."""
    cdef vfloat[LANES] accumulators
    cdef index_t tail_start = (depth - 1) & -LANES if depth else 0, k = 0
    cdef vfloat x_vector = load_tail(x + tail_start, depth - tail_start)
    cdef int i
    for i in range(count):
        accumulators[i] = x_vector * load_tail(matrix + min(i, rows - 1) * stride + tail_start, depth - tail_start)
    while k < tail_start:
        x_vector = vload(x + k)
        for i in range(count):
            accumulators[i] = accumulators[i] + x_vector * vload(matrix + min(i, rows - 1) * stride + k)
        k += LANES
    return sum_vectors(accumulators, count)
