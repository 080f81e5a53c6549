"""float32 GEMM by Winograd's inner product (1968), for processors whose FADD units are separate from the FMA units.

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two terms are summed once per row and once per column. Two thirds of K are taken in pairs, so three
multiply-adds become two multiply-adds and two additions. Adding an input to a weight loses precision unless their
magnitudes are similar, so winograd_inner_product.py equilibrates the weights, and this kernel scales each row by a
power of two. These cases use the direct product instead:

- A row that has no usable scale, such as one with an infinity.
- A panel whose corrections are NaN.
- A row with so few significant values that a column could have negligible weights for all of them. The rounding error
  of that output would be proportional to inputs that it does not depend on.
"""

from libc.string cimport memset

from nnrt.kernels.abi cimport OK, Context, count_min_tasks, count_tasks
from nnrt.kernels.gemm.epilogue cimport bind_epilogue, apply_fused_elementwise
from nnrt.kernels.gemm.grid cimport AxisPartition, Grid, get_even_block_size, parallelize_grid
from nnrt.kernels.simd.vector cimport (
    LANES, prefetch, vbits, vprefix_mask, vfloat, vfrom_bits, vlane, vless, vload, vload_part, vmask_bits, vnot_equal,
    vmaterialize, vselect, vsplat, vsplat_int, vstore,
)
from nnrt.kernels.gemm.microkernel cimport Panel, configure_depth_block, apply_panel_epilogue, round_up_to_lanes
from nnrt.kernels.simd.functions cimport vabs, vsum

cdef extern from * nogil:
    int count_set_bits "__builtin_popcount"(unsigned int)

cdef enum:
    MAX_THIRD_DEPTH = 176
    TILE_ROWS = 6
    TILE_VECTORS = 3
    CACHE_LINE_BYTES = 64
    MAX_PREFETCH_LINES = 5  # Cache lines prefetched per iteration.

# One K block of a row of A, scaled and packed for the microkernel.
cdef struct PackedRow:
    float thirds[3][MAX_THIRD_DEPTH]
    float correction  # The sum of a0 * a1.
    float scale       # The inverse of the factor that the row was multiplied by.
    int is_direct
    float padding[INNER_PRODUCT_ROW_FLOATS - 3 * MAX_THIRD_DEPTH - 3]

cdef struct GatheredRow:
    float values[3 * MAX_THIRD_DEPTH + 31]
    float sum_of_squares

LIMITS = {
    "third_depth": MAX_THIRD_DEPTH,
    "rows": INNER_PRODUCT_ROWS,
    "row_bytes": sizeof(PackedRow),
    "width": TILE_VECTORS * LANES,
}


cdef inline void _gather_segment(float* values, const float* a, const float* scales, index_t count,
                                 vfloat* squares) noexcept nogil:
    cdef vfloat x
    cdef index_t k = 0
    cdef int j
    while k + 2 * LANES <= count:
        for j in range(2):
            x = vload(a + k + j * LANES) * vload(scales + k + j * LANES)
            squares[j] = squares[j] + x * x
            vstore(values + k + j * LANES, x)
        k += 2 * LANES
    for j in range(2):
        if k < count:
            x = vload_part(a + k, min(count - k, <index_t>LANES)) * vload(scales + k)
            squares[j] = squares[j] + x * x
            vstore(values + k, x)
            k += LANES


cdef inline void _gather_row(GatheredRow* row, const InputRows* inputs, index_t index,
                             const InnerProductWeights* weights, index_t start, index_t segment,
                             index_t segment_offset) noexcept nogil:
    """Gather the K block at `start` of row `index`. The block begins `segment_offset` floats into segment `segment`."""
    cdef index_t depth = min(3 * weights.third_depth, weights.depth - start), position = 0, count
    cdef vfloat[2] squares
    cdef const float* a
    squares[0] = squares[1] = vsplat(0)
    while position < depth:
        a = (
            inputs.indirection[index * inputs.segment_count + segment]
            if inputs.indirection else inputs.a + index * inputs.row_stride
        )
        count = min(inputs.segment_depth - segment_offset, depth - position)
        if a:
            _gather_segment(
                row.values + position, a + segment_offset, weights.depth_scales + start + position, count, squares
            )
        else:
            memset(row.values + position, 0, count * sizeof(float))
        position, segment, segment_offset = position + count, segment + 1, 0
    while position < 3 * weights.third_depth:
        vstore(row.values + position, vsplat(0))
        position += LANES
    row.sum_of_squares = vsum(squares[0] + squares[1])


cdef bint _is_zero(const float* values, index_t count) noexcept nogil:
    cdef index_t i
    for i in range(round_up_to_lanes(count) // LANES):
        if vmask_bits(vnot_equal(vload_part(values + i * LANES, min(count - i * LANES, <index_t>LANES)), vsplat(0))):
            return False
    return True


cdef inline bint _has_significant_values(const float* values, index_t count, vfloat row_scale,
                                         index_t max_negligible_count) noexcept nogil:
    """Whether more than `max_negligible_count` of the values exceed 1/8 of `row_scale`, which is near their RMS."""
    cdef vfloat threshold = row_scale * vsplat(0.125)
    cdef index_t index = 0, significant_count = 0
    cdef int bits
    while index < count and significant_count <= max_negligible_count:
        bits = vmask_bits(vless(threshold, vabs(vload_part(values + index, min(count - index, <index_t>LANES)))))
        significant_count += count_set_bits(bits)
        index += LANES
    return significant_count > max_negligible_count


cdef inline void _scale_and_pack_row(PackedRow* row, const GatheredRow* gathered, index_t third_depth,
                                     float inverse_depth, index_t max_negligible_count) noexcept nogil:
    """Scale a gathered row to a root mean square near 1."""
    cdef float mean_square = gathered.sum_of_squares * inverse_depth
    cdef vfloat factor = vsplat(1), correction = vsplat(0), scale
    cdef vfloat[3] x
    cdef index_t k = 0
    cdef int j
    if <float>1e-30 < mean_square < <float>1e30:
        # Halving the biased exponent takes the square root.
        scale = vfrom_bits(((vbits(vsplat(mean_square)) >> 24) + vsplat_int(64)) << 23)
        factor, row.scale = vfrom_bits(vsplat_int(254 << 23) - vbits(scale)), vlane(scale, 0)
        row.is_direct = not _has_significant_values(gathered.values, 3 * third_depth, scale, max_negligible_count)
    else:
        row.scale = row.is_direct = not _is_zero(gathered.values, 3 * third_depth)
    while k < third_depth:
        for j in range(3):
            x[j] = vload(gathered.values + j * third_depth + k) * factor
            vstore(&row.thirds[j][k], x[j])
        correction = vselect(vprefix_mask(min(third_depth - k, <index_t>LANES)), correction + x[0] * x[1], correction)
        k += LANES
    row.correction = vsum(correction)


cdef bint _pack_rows(PackedRow* packed_rows, const InputRows* inputs, index_t first_row, index_t row_count,
                     const InnerProductWeights* weights, index_t start) noexcept nogil:
    """Pack the K block at `start` of `row_count` rows. Return whether any row needs the direct product."""
    cdef index_t segment = start // inputs.segment_depth, index
    cdef float inverse_depth = <float>1 / min(3 * weights.third_depth, weights.depth - start)
    cdef bint has_direct_rows = False
    cdef GatheredRow[4] gathered
    for index in range(row_count + 2):  # Scaling lags by two rows, to hide the latency of the sum of squares.
        if index < row_count:
            _gather_row(
                &gathered[index & 3], inputs, first_row + index, weights, start, segment,
                start - segment * inputs.segment_depth,
            )
        if index >= 2:
            _scale_and_pack_row(
                packed_rows + index - 2, &gathered[(index - 2) & 3], weights.third_depth, inverse_depth,
                weights.max_negligible_count,
            )
            has_direct_rows |= packed_rows[index - 2].is_direct
    return has_direct_rows


cdef struct InnerProductTileParams:
    Panel panel              # Only its weight, epilogue and prefetch fields are used.
    const PackedRow* rows
    const float* corrections
    const float* column_scales
    index_t third_depth
    index_t prefetch_stride  # Bytes of the next panel to prefetch, per row and iteration.


cdef inline void _accumulate_unpaired(vfloat* accumulators, const float* a, const vfloat* b, const int i,
                                      const int vector_count) noexcept nogil:
    cdef int j
    for j in range(vector_count):
        accumulators[i * vector_count + j] = vmaterialize(
            accumulators[i * vector_count + j] + vsplat(a[i * INNER_PRODUCT_ROW_FLOATS]) * b[2 * vector_count + j]
        )


cdef inline void _accumulate_triples(vfloat* accumulators, const float* a, const vfloat* b, const int start,
                                     const int end, const bint is_direct, const int row_count,
                                     const int vector_count) noexcept nogil:
    cdef vfloat a0, a1
    cdef int i, j, index
    for i in range(start, end):
        a0, a1 = vsplat(a[i * INNER_PRODUCT_ROW_FLOATS]), vsplat(a[i * INNER_PRODUCT_ROW_FLOATS + MAX_THIRD_DEPTH])
        for j in range(vector_count):
            index = i * vector_count + j
            if is_direct:
                accumulators[index] = vmaterialize(accumulators[index] + a0 * b[j] + a1 * b[vector_count + j])
            else:
                accumulators[index] = accumulators[index] + (a0 + b[vector_count + j]) * (a1 + b[j])
        # The unpaired products are interleaved with the pairs, to keep both the FMA and the FADD units busy.
        if i:
            _accumulate_unpaired(accumulators, a + 2 * MAX_THIRD_DEPTH, b, i - 1, vector_count)
    if end == row_count:
        _accumulate_unpaired(accumulators, a + 2 * MAX_THIRD_DEPTH, b, row_count - 1, vector_count)


cdef inline void _multiply_tile(const InnerProductTileParams* tile_params, index_t row, const bint is_direct,
                                const int row_count, const int vector_count) noexcept nogil:
    cdef const Panel* panel = &tile_params.panel
    cdef const PackedRow* a = tile_params.rows + row
    cdef const float* a_values = a.thirds[0]
    cdef const float* end = a_values + tile_params.third_depth
    cdef const float* weights = panel.weights
    cdef const char* prefetch_address = (
        panel.prefetch_address + row * tile_params.third_depth * tile_params.prefetch_stride
    )
    cdef index_t prefetch_stride = row_count * tile_params.prefetch_stride
    cdef vfloat[TILE_VECTORS * TILE_ROWS] accumulators
    cdef vfloat[3 * TILE_VECTORS] b
    cdef int i, j
    for i in range(row_count):
        for j in range(vector_count):
            b[j] = vload(tile_params.corrections + j * LANES)
            accumulators[i * vector_count + j] = vsplat(0) if is_direct else b[j] - vsplat(a[i].correction)
    while a_values < end:
        for j in range(3 * vector_count):
            b[j] = vload(weights + j * LANES)
        prefetch(prefetch_address)
        if prefetch_stride > CACHE_LINE_BYTES:
            for j in range(1, MAX_PREFETCH_LINES):
                prefetch(prefetch_address + j * CACHE_LINE_BYTES)
        prefetch_address += prefetch_stride
        # Two calls, each with a loop that is short enough for the compiler to unroll.
        _accumulate_triples(accumulators, a_values, b, 0, row_count // 2, is_direct, row_count, vector_count)
        _accumulate_triples(accumulators, a_values, b, row_count // 2, row_count, is_direct, row_count, vector_count)
        a_values, weights = a_values + 1, weights + 3 * vector_count * LANES
    for j in range(vector_count):
        b[0] = vload(tile_params.column_scales + j * LANES)
        b[1] = vload(panel.bias + j * LANES) if panel.bias else vsplat(0)
        for i in range(row_count):
            accumulators[i * vector_count + j] = accumulators[i * vector_count + j] * vsplat(a[i].scale) * b[0] + b[1]
    apply_panel_epilogue(accumulators, panel, row, row_count, vector_count)


cdef inline void _multiply_row_range(const InnerProductTileParams* tile_params, index_t row, index_t end,
                                     bint is_direct, const int vector_count) noexcept nogil:
    if is_direct:
        while end - row >= TILE_ROWS:
            _multiply_tile(tile_params, row, True, TILE_ROWS, vector_count)
            row += TILE_ROWS
        while row < end:
            _multiply_tile(tile_params, row, True, 1, vector_count)
            row += 1
        return
    # A tile of one or two rows is latency-bound, so the remaining rows are split evenly.
    while end - row >= TILE_ROWS + 3 or end - row == TILE_ROWS:
        _multiply_tile(tile_params, row, False, TILE_ROWS, vector_count)
        row += TILE_ROWS
    while end - row >= 4 and end - row != 5:
        _multiply_tile(tile_params, row, False, 4, vector_count)
        row += 4
    if end - row >= 3:
        _multiply_tile(tile_params, row, False, 3, vector_count)
        row += 3
    if end - row >= 2:
        _multiply_tile(tile_params, row, False, 2, vector_count)
        row += 2
    if row < end:
        _multiply_tile(tile_params, row, False, 1, vector_count)


cdef inline void _multiply_panel(const InnerProductTileParams* tile_params, index_t row_count, bint has_direct_rows,
                                 const int vector_count) noexcept nogil:
    """Multiply one panel. A tile contains only direct rows or only inner-product rows."""
    cdef index_t row = 0, end
    cdef bint is_direct_panel = tile_params.corrections[0] != tile_params.corrections[0]
    while row < row_count:
        end = row + 1 if has_direct_rows and not is_direct_panel else row_count
        while end < row_count and tile_params.rows[end].is_direct == tile_params.rows[row].is_direct:
            end += 1
        _multiply_row_range(tile_params, row, end, is_direct_panel or tile_params.rows[row].is_direct, vector_count)
        row = end


cdef void _multiply_rows(const InputRows* inputs, index_t first_row, index_t row_count,
                         const InnerProductWeights* weights, index_t start_column, index_t end_column,
                         const Epilogue* epilogue, index_t output_row, PackedRow* packed_rows) noexcept nogil:
    cdef index_t block = 0, depth = 3 * weights.third_depth, width = round_up_to_lanes(epilogue.column_count), column
    cdef InnerProductTileParams tile_params
    cdef Panel* panel = &tile_params.panel
    cdef bint has_direct_rows, is_last
    tile_params.rows, tile_params.third_depth = packed_rows, weights.third_depth
    tile_params.prefetch_stride = 3 * TILE_VECTORS * LANES * <index_t>sizeof(float) // row_count + 1
    tile_params.prefetch_stride = min(
        tile_params.prefetch_stride,
        MAX_PREFETCH_LINES * CACHE_LINE_BYTES // min(row_count, 4) if weights.is_uncached
        else CACHE_LINE_BYTES // TILE_ROWS,
    )
    while block * depth < weights.depth:
        has_direct_rows = _pack_rows(packed_rows, inputs, first_row, row_count, weights, block * depth)
        is_last = (block + 1) * depth >= weights.depth
        column = start_column
        while column < end_column:
            panel.column_count = min(TILE_VECTORS * LANES, end_column - column)
            panel.weights = weights.panels + (block * width + column) * depth
            panel.prefetch_address = <const char*>(panel.weights + TILE_VECTORS * LANES * depth)
            tile_params.corrections = weights.corrections + block * width + column
            tile_params.column_scales = weights.column_scales + column
            bind_epilogue(panel, epilogue, output_row, column)
            configure_depth_block(panel, block == 0, is_last)
            if panel.column_count > 2 * LANES:
                _multiply_panel(&tile_params, row_count, has_direct_rows, 3)
            elif panel.column_count > LANES:
                _multiply_panel(&tile_params, row_count, has_direct_rows, 2)
            else:
                _multiply_panel(&tile_params, row_count, has_direct_rows, 1)
            if is_last:
                apply_fused_elementwise(epilogue, output_row, row_count, column, panel.column_count)
            column += TILE_VECTORS * LANES
        block += 1


cdef void multiply_inner_product(const InputRows* inputs, index_t row_count, const InnerProductWeights* weights,
                                 index_t column, index_t end_column, const Epilogue* epilogue, index_t output_row,
                                 float* scratch) noexcept nogil:
    cdef index_t row = 0, block_row_count = get_even_block_size(row_count, INNER_PRODUCT_ROWS, TILE_ROWS)
    while row < row_count:
        _multiply_rows(
            inputs, row, min(block_row_count, row_count - row), weights, column, end_column, epilogue, output_row + row,
            <PackedRow*>scratch,
        )
        row += block_row_count


cdef struct InnerProductGemmParams:
    const float* a
    index_t row_count
    index_t row_stride
    InnerProductWeights weights
    float* scratch
    index_t scratch_row_count  # Per thread.
    Epilogue epilogue


cdef void _run_block(const void* arguments, index_t row, index_t end_row, index_t column, index_t end_column,
                     index_t thread) noexcept nogil:
    cdef const InnerProductGemmParams* params = <const InnerProductGemmParams*>arguments
    cdef InputRows inputs = InputRows(
        params.a + row * params.row_stride, params.row_stride, NULL, 1, params.weights.depth
    )
    cdef float* scratch = params.scratch + thread * params.scratch_row_count * INNER_PRODUCT_ROW_FLOATS
    multiply_inner_product(&inputs, end_row - row, &params.weights, column, end_column, &params.epilogue, row, scratch)


cdef api int gemm_inner_product(const InnerProductGemmParams* params, Context* context) noexcept nogil:
    """GEMM by Winograd's inner product; chosen for large, dense constant weights on CPUs with separate FADD units."""
    cdef index_t column_count = params.epilogue.column_count, row_count = params.row_count
    cdef Grid grid = Grid(
        _run_block, params, AxisPartition(row_count, TILE_ROWS, 1), AxisPartition(column_count, INNER_PRODUCT_WIDTH, 1)
    )
    cdef index_t estimated_ns = (row_count + 2) * params.weights.depth * column_count // (11 * LANES)
    # Partitioning N packs the rows repeatedly; partitioning M reads the weights repeatedly.
    cdef bint is_row_axis_first = row_count >= 32 * context.thread_count
    cdef index_t max_tasks = max(
        context.thread_count * max(row_count // (128 * context.thread_count), 1), count_min_tasks(estimated_ns)
    )
    parallelize_grid(
        context, &grid, count_tasks(context, min(row_count * column_count, max_tasks), estimated_ns), is_row_axis_first
    )
    return OK
