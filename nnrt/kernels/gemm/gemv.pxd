# GEMV microkernels: one row of A times a panel of weights. They are bound by memory bandwidth.

from libc.stdint cimport int32_t, uint16_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.vector cimport (
    LANES, vfloat, vfrom_bits, vload, vload_half, vload_part, vload_uint16, vsplat, vstore, vstore_part,
)


cdef enum WeightFormat:
    PACKED_FLOAT32 = 0
    PACKED_FLOAT16 = 1
    PACKED_BFLOAT16 = 2
    STRIDED = 3            # Unpacked float32, without padding.
    QUANTIZED_WEIGHTS = 4  # The quantized weights struct of quantized/weight_format.pxd.


cdef enum:
    GEMV_BLOCK_DEPTH = 1024  # A larger K is summed in blocks, which bounds the growth of the rounding error.


cdef inline vfloat load_weights(const void* weights, index_t offset, const int format) noexcept nogil:
    if format == PACKED_FLOAT16:
        return vload_half(<const uint16_t*>weights + offset)
    if format == PACKED_BFLOAT16:
        return vfrom_bits(vload_uint16(<const uint16_t*>weights + offset) << 16)
    return vload(<const float*>weights + offset)


cdef inline void _accumulate_term(vfloat* accumulators, float x, const void* weights, index_t offset,
                                  index_t tail_lane_count, const int format, const int vector_count) noexcept nogil:
    cdef int j
    for j in range(vector_count):
        if format == STRIDED and j == vector_count - 1:
            accumulators[j] = (
                accumulators[j] + vsplat(x) * vload_part(<const float*>weights + offset + j * LANES, tail_lane_count)
            )
        else:
            accumulators[j] = accumulators[j] + vsplat(x) * load_weights(weights, offset + j * LANES, format)


cdef inline void accumulate_gemv_block(vfloat* accumulators, const float* x, index_t x_stride, index_t depth,
                                       const int32_t* indices, const void* weights, index_t offset,
                                       index_t weight_stride, index_t tail_lane_count, const int format,
                                       const int vector_count) noexcept nogil:
    """Consecutive values of k use independent accumulator sets, which hides the multiply-add latency."""
    cdef int set_count = 2 if vector_count > 2 else 4, set_index, j
    cdef index_t k
    for j in range(vector_count, set_count * vector_count):
        accumulators[j] = vsplat(0)
    while depth >= set_count:
        for set_index in range(set_count):
            k = indices[set_index] if indices else set_index
            _accumulate_term(
                accumulators + set_index * vector_count, x[k * x_stride], weights, offset + k * weight_stride,
                tail_lane_count, format, vector_count,
            )
        if indices:
            indices += set_count
        else:
            x, offset = x + set_count * x_stride, offset + set_count * weight_stride
        depth -= set_count
    # Unrolled by hand: GCC would unroll the loop too late to keep the accumulators in registers.
    if depth > 0:
        k = indices[0] if indices else 0
        _accumulate_term(
            accumulators, x[k * x_stride], weights, offset + k * weight_stride, tail_lane_count, format, vector_count
        )
    if set_count == 4 and depth > 1:
        k = indices[1] if indices else 1
        _accumulate_term(
            accumulators + vector_count, x[k * x_stride], weights, offset + k * weight_stride, tail_lane_count, format,
            vector_count,
        )
    if set_count == 4 and depth > 2:
        k = indices[2] if indices else 2
        _accumulate_term(
            accumulators + 2 * vector_count, x[k * x_stride], weights, offset + k * weight_stride, tail_lane_count,
            format, vector_count,
        )
    for j in range(vector_count):
        accumulators[j] = accumulators[j] + accumulators[vector_count + j]
        if set_count == 4:
            accumulators[j] = (
                accumulators[j] + (accumulators[2 * vector_count + j] + accumulators[3 * vector_count + j])
            )


cdef inline void accumulate_gemv(vfloat* accumulators, const float* x, index_t x_stride, index_t depth,
                                 const int32_t* indices, const void* weights, index_t offset, index_t weight_stride,
                                 index_t tail_lane_count, const int format, const int vector_count) noexcept nogil:
    """Add `x @ weights[offset:]` to `accumulators`, an array of 8 vectors. Optional `indices` select values of k."""
    cdef vfloat[8] block_accumulators
    cdef index_t block_depth
    cdef int j
    if depth <= GEMV_BLOCK_DEPTH:
        accumulate_gemv_block(
            accumulators, x, x_stride, depth, indices, weights, offset, weight_stride, tail_lane_count, format,
            vector_count,
        )
        return
    while depth > 0:
        block_depth = min(depth, <index_t>GEMV_BLOCK_DEPTH)
        for j in range(vector_count):
            block_accumulators[j] = vsplat(0)
        accumulate_gemv_block(
            block_accumulators, x, x_stride, block_depth, indices, weights, offset, weight_stride, tail_lane_count,
            format, vector_count,
        )
        for j in range(vector_count):
            accumulators[j] = accumulators[j] + block_accumulators[j]
        if indices:
            indices += block_depth
        else:
            x, offset = x + block_depth * x_stride, offset + block_depth * weight_stride
        depth -= block_depth


cdef inline void _multiply_column_block(float* out, const float* x, index_t x_stride, const float* matrix,
                                        index_t row_stride, index_t depth, index_t tail_lane_count, float scale,
                                        const int vector_count) noexcept nogil:
    cdef vfloat[8] accumulators
    cdef int j
    for j in range(vector_count):
        accumulators[j] = vsplat(0)
    accumulate_gemv(
        accumulators, x, x_stride, depth, NULL, matrix, 0, row_stride, tail_lane_count, STRIDED, vector_count
    )
    for j in range(vector_count - 1):
        vstore(out + j * LANES, accumulators[j] * vsplat(scale))
    if tail_lane_count == LANES:
        vstore(out + (vector_count - 1) * LANES, accumulators[vector_count - 1] * vsplat(scale))
    else:
        vstore_part(out + (vector_count - 1) * LANES, accumulators[vector_count - 1] * vsplat(scale), tail_lane_count)


cdef inline void multiply_vector_matrix(float* out, const float* x, index_t x_stride, const float* matrix,
                                        index_t row_stride, index_t depth, index_t column_count,
                                        float scale) noexcept nogil:
    """Compute `out = (x @ matrix) * scale`, where `matrix` has contiguous rows."""
    while column_count >= 4 * LANES:
        _multiply_column_block(out, x, x_stride, matrix, row_stride, depth, LANES, scale, 4)
        out, matrix, column_count = out + 4 * LANES, matrix + 4 * LANES, column_count - 4 * LANES
    if column_count >= 2 * LANES:
        _multiply_column_block(out, x, x_stride, matrix, row_stride, depth, LANES, scale, 2)
        out, matrix, column_count = out + 2 * LANES, matrix + 2 * LANES, column_count - 2 * LANES
    while column_count > 0:
        _multiply_column_block(out, x, x_stride, matrix, row_stride, depth, min(column_count, <index_t>LANES), scale, 1)
        out, matrix, column_count = out + LANES, matrix + LANES, column_count - LANES
