"""The loops of devices/cpu/matmul/screening.py: quantizing a matrix, and recomputing selected elements of a product."""

from libc.math cimport sqrt
from libc.stdint cimport int8_t, int32_t, uint8_t, uint64_t
from libc.string cimport memcpy

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.gemm.gemv cimport PACKED_BFLOAT16, PACKED_FLOAT16, PACKED_FLOAT32, load_weights
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.functions cimport vabs, vmax_across, vsum
from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vfloat, vfrom_bits, vlane, vload, vmax, vround, vsplat, vsplat_int, vstore, vtruncate_to_int,
)

cdef enum:
    BLOCK_SIZE = 32
    BLOCK_VECTORS = BLOCK_SIZE // LANES
    MAX_LEVEL = 63  # Without VNNI, 7-bit weights multiply 1.5 times as fast as 8-bit ones.
    COLUMN_GROUP_SIZE = 64  # The columns whose weights stay in the cache from one row to the next.

QUANTIZATION_BLOCK_SIZE = BLOCK_SIZE


cdef inline float _quantize_block(int8_t* quantized, const float* weights, const float* center, vfloat* error_squares,
                                  vfloat* squares) noexcept nogil:
    """Quantize one block of `weights - center`, add to both sums of squares, and return the scale."""
    cdef vfloat[BLOCK_VECTORS] values
    cdef float[BLOCK_SIZE] levels
    cdef vfloat largest = vsplat(1e-30), scale, factor, level, error
    cdef int j
    for j in range(BLOCK_VECTORS):
        values[j] = vload(weights + j * LANES) - vload(center + j * LANES)
        largest = vmax(largest, vabs(values[j]))
    # Rounding up to a bfloat16 value halves the scales' size, and keeps each level within MAX_LEVEL.
    scale = vmax_across(largest) * vsplat(1.0 / <int>MAX_LEVEL)
    scale = vfrom_bits((vbits(scale) + vsplat_int(0xFFFF)) & vsplat_int(-65536))
    factor = vsplat(1) / scale
    for j in range(BLOCK_VECTORS):
        level = vround(values[j] * factor)
        error = values[j] - level * scale
        error_squares[0], squares[0] = error_squares[0] + error * error, squares[0] + values[j] * values[j]
        vstore(levels + j * LANES, vfrom_bits(vtruncate_to_int(level)))
    for j in range(BLOCK_SIZE):
        quantized[j] = <int8_t>(<const int32_t*>levels)[j]
    return vlane(scale, 0)


def quantize_columns(
    const float[:, ::1] columns, const float[::1] center, int8_t[:, ::1] quantized, float[:, ::1] scales,
    float[:, ::1] norms,
):
    """Quantize each row of `columns`, less `center`, in whole blocks.

    `norms[0]` receives the norm of each row's quantization error, and `norms[1]` that of the row less `center`.
    """
    cdef vfloat error_squares, squares
    cdef index_t column, block, start
    with nogil:
        for column in range(columns.shape[0]):
            error_squares = squares = vsplat(0)
            for block in range(scales.shape[1]):
                start = block * BLOCK_SIZE
                scales[column, block] = _quantize_block(
                    &quantized[column, start], &columns[column, start], &center[start], &error_squares, &squares
                )
            norms[0, column], norms[1, column] = sqrt(vsum(error_squares)), sqrt(vsum(squares))


cdef struct SelectedProductArgs:
    const float* x            # Dense rows.
    index_t row_count
    index_t depth             # A multiple of BLOCK_SIZE.
    const void* columns       # The transposed weights, dense.
    index_t format
    index_t column_count
    const uint8_t* is_excluded
    const float* defaults     # May alias `out`.
    float* out


cdef inline float _compute_dot(const float* x, const void* weights, index_t offset, index_t depth,
                               const int format) noexcept nogil:
    cdef vfloat[BLOCK_VECTORS] sums
    cdef index_t block, k
    cdef int j
    for j in range(BLOCK_VECTORS):
        sums[j] = vsplat(0)
    for block in range(depth // BLOCK_SIZE):
        for j in range(BLOCK_VECTORS):
            k = block * BLOCK_SIZE + j * LANES
            sums[j] = sums[j] + vload(x + k) * load_weights(weights, offset + k, format)
    for j in range(1, BLOCK_VECTORS):
        sums[0] = sums[0] + sums[j]
    return vsum(sums[0])


cdef float _compute_element(const SelectedProductArgs* args, index_t row, index_t column) noexcept nogil:
    cdef const float* x = args.x + row * args.depth
    if args.format == PACKED_FLOAT32:
        return _compute_dot(x, args.columns, column * args.depth, args.depth, PACKED_FLOAT32)
    if args.format == PACKED_BFLOAT16:
        return _compute_dot(x, args.columns, column * args.depth, args.depth, PACKED_BFLOAT16)
    return _compute_dot(x, args.columns, column * args.depth, args.depth, PACKED_FLOAT16)


cdef inline bint _is_group_excluded(const uint8_t* is_excluded) noexcept nogil:
    cdef uint64_t ones = 0x0101010101010101, bits = ones
    cdef int i
    for i in range(COLUMN_GROUP_SIZE // 8):
        bits &= (<const uint64_t*>is_excluded)[i]
    return bits == ones


cdef void _compute_groups(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const SelectedProductArgs* args = <const SelectedProductArgs*>raw_args
    cdef index_t group, row, start, count, offset, i
    for group in range(first, end):
        start = group * COLUMN_GROUP_SIZE
        count = min(args.column_count - start, <index_t>COLUMN_GROUP_SIZE)
        for row in range(args.row_count):
            offset = row * args.column_count + start
            if args.out != args.defaults:
                memcpy(args.out + offset, args.defaults + offset, count * sizeof(float))
            if count == COLUMN_GROUP_SIZE and _is_group_excluded(args.is_excluded + offset):
                continue
            for i in range(count):
                if not args.is_excluded[offset + i]:
                    args.out[offset + i] = _compute_element(args, row, start + i)


cdef api int gemm_selected_elements(const SelectedProductArgs* args, Context* context) noexcept nogil:
    """Compute only the elements of a product that a mask selects; chosen for the candidates of an argmax or top-k."""
    return parallelize_range(
        context, _compute_groups, args, (args.column_count + COLUMN_GROUP_SIZE - 1) // COLUMN_GROUP_SIZE,
        args.row_count * args.column_count * args.depth // 32,
    )
