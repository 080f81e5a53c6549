"""Weight-only quantized GEMM: float32 rows times 4-bit or 8-bit weights, dequantized only in registers or scratch."""

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.gemm.blocked cimport GemmOperands, multiply_parallel
from nnrt.kernels.gemm.epilogue cimport Epilogue, bind_epilogue, apply_fused_elementwise
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.gemm.gemv cimport QUANTIZED_WEIGHTS
from nnrt.kernels.simd.vector cimport LANES, prefetch, vfloat, vload, vsplat
from nnrt.kernels.gemm.microkernel cimport Panel, add_outer_product, apply_panel_epilogue
from nnrt.kernels.quantized.weight_format cimport (
    NIBBLE_GROUP_SIZE, QPANEL_VECTORS, QPANEL_WIDTH, QuantizedWeights, locate_weights,
    load_block_values, load_quantized,
)

cdef enum:
    TILE_ROWS = 4
    # In bytes. Weights then stream at 39 GB/s, against 30 at half this distance and 26 without prefetching.
    PREFETCH_DISTANCE = 4096
    DIRECT_ROWS = 3 * LANES  # Above this, dequantizing each panel once is faster: by 6% for 128 rows, or 25% with SSE.

PANEL_WIDTH = QPANEL_WIDTH
NIBBLES_PER_GROUP = NIBBLE_GROUP_SIZE
MAX_DIRECT_ROWS = DIRECT_ROWS


cdef inline void _accumulate_one(vfloat* accumulators, const float** x, index_t k, const char* quantized,
                                 index_t k_offset, const vfloat* zero_points, const int bits, const bint is_symmetric,
                                 const int rows) noexcept nogil:
    cdef vfloat[QPANEL_VECTORS] loaded
    cdef int j
    for j in range(QPANEL_VECTORS):
        loaded[j] = load_quantized(quantized, k_offset, j, bits)
        if not is_symmetric:
            loaded[j] = loaded[j] - zero_points[j]
    add_outer_product(accumulators, x, k + k_offset, loaded, rows, QPANEL_VECTORS)


cdef inline bint _has_two_accumulator_sets(const int rows) noexcept nogil:
    """Return whether K indices alternate between two sets of accumulators, to hide the multiply-add latency."""
    return rows * QPANEL_VECTORS < 8


cdef inline void _accumulate_two(vfloat* accumulators, const float** x, index_t k, const char* quantized,
                                 index_t k_offset, const vfloat* zero_points, const int bits, const bint is_symmetric,
                                 const int rows) noexcept nogil:
    _accumulate_one(accumulators, x, k, quantized, k_offset, zero_points, bits, is_symmetric, rows)
    _accumulate_one(accumulators + _has_two_accumulator_sets(rows) * rows * QPANEL_VECTORS, x, k, quantized,
                    k_offset + 1, zero_points, bits, is_symmetric, rows)


cdef inline void _accumulate_block(vfloat* accumulators, const float** x, index_t k, index_t end, const char* quantized,
                                   const vfloat* zero_points, const int bits, const bint is_symmetric,
                                   const int rows) noexcept nogil:
    """Compute the unscaled sums of one quantization block."""
    cdef int unroll = NIBBLE_GROUP_SIZE if bits == 4 else 2, byte_count = unroll * QPANEL_WIDTH * bits // 8, i
    cdef index_t k_offset
    for i in range(TILE_ROWS * QPANEL_VECTORS):
        accumulators[i] = vsplat(0)
    while k + unroll <= end:
        for i in range((byte_count + 63) // 64):
            prefetch(quantized + PREFETCH_DISTANCE + 64 * i)
        _accumulate_two(accumulators, x, k, quantized, 0, zero_points, bits, is_symmetric, rows)
        if bits == 4:  # Unrolled by hand: the compiler would not unroll this loop, and the shifts must be constants.
            _accumulate_two(accumulators, x, k, quantized, 2, zero_points, bits, is_symmetric, rows)
            _accumulate_two(accumulators, x, k, quantized, 4, zero_points, bits, is_symmetric, rows)
            _accumulate_two(accumulators, x, k, quantized, 6, zero_points, bits, is_symmetric, rows)
        k, quantized = k + unroll, quantized + byte_count
    for k_offset in range(end - k):
        _accumulate_one(accumulators, x, k, quantized, k_offset, zero_points, bits, is_symmetric, rows)
    if _has_two_accumulator_sets(rows):
        for i in range(rows * QPANEL_VECTORS):
            accumulators[i] = accumulators[i] + accumulators[rows * QPANEL_VECTORS + i]


cdef inline void _multiply_tile(const WeightOnlyGemmArgs* args, index_t row, index_t panel, const int bits,
                                const bint is_symmetric, const int rows) noexcept nogil:
    cdef const QuantizedWeights* weights = &args.weights
    cdef const float* x[TILE_ROWS]
    cdef vfloat[TILE_ROWS * QPANEL_VECTORS] accumulators, totals
    cdef vfloat[QPANEL_VECTORS] scales, zero_points
    cdef index_t block, k, end
    cdef int i, j
    for i in range(rows):
        x[i] = args.x + (row + i) * args.row_stride
        for j in range(QPANEL_VECTORS):
            totals[i * QPANEL_VECTORS + j] = vsplat(0)
    for block in range(weights.block_count):
        k, end = block * weights.block_size, min((block + 1) * weights.block_size, args.depth)
        if not is_symmetric:
            load_block_values(zero_points, &weights.zero_points, panel * weights.block_count + block)
        _accumulate_block(accumulators, x, k, end, locate_weights(weights, panel, k, bits), zero_points, bits,
                          is_symmetric, rows)
        load_block_values(scales, &weights.scales, panel * weights.block_count + block)
        for i in range(rows):
            for j in range(QPANEL_VECTORS):
                totals[i * QPANEL_VECTORS + j] = (totals[i * QPANEL_VECTORS + j]
                                                  + accumulators[i * QPANEL_VECTORS + j] * scales[j])
    _apply_tile_epilogue(&args.epilogue, totals, row, rows, panel * QPANEL_WIDTH)


cdef void _apply_tile_epilogue(const Epilogue* epilogue, const vfloat* totals, index_t row, index_t rows,
                               index_t column) noexcept nogil:
    cdef vfloat value
    cdef Panel float_panel
    cdef index_t i, j
    for j in range(QPANEL_VECTORS):
        float_panel.column_count = min(epilogue.column_count - column - j * LANES, <index_t>LANES)
        if float_panel.column_count > 0:
            bind_epilogue(&float_panel, epilogue, row, column + j * LANES)
            for i in range(rows):
                value = totals[i * QPANEL_VECTORS + j] + vload(float_panel.bias)
                apply_panel_epilogue(&value, &float_panel, i, 1, 1)


cdef inline void _multiply_panel(const WeightOnlyGemmArgs* args, index_t panel, const int bits,
                                 const bint is_symmetric) noexcept nogil:
    cdef index_t row = 0
    while row + TILE_ROWS <= args.rows:
        _multiply_tile(args, row, panel, bits, is_symmetric, TILE_ROWS)
        row += TILE_ROWS
    if args.rows & 2:
        _multiply_tile(args, row, panel, bits, is_symmetric, 2)
    if args.rows & 1:
        _multiply_tile(args, args.rows - 1, panel, bits, is_symmetric, 1)


cdef void _multiply_panels(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const WeightOnlyGemmArgs* args = <const WeightOnlyGemmArgs*>raw_args
    cdef index_t panel, column
    for panel in range(first, end):
        if args.weights.bits == 4 and args.weights.zero_points.values:
            _multiply_panel(args, panel, 4, False)
        elif args.weights.bits == 4:
            _multiply_panel(args, panel, 4, True)
        elif args.weights.zero_points.values:
            _multiply_panel(args, panel, 8, False)
        else:
            _multiply_panel(args, panel, 8, True)
        column = panel * QPANEL_WIDTH
        apply_fused_elementwise(
            &args.epilogue, 0, args.rows, column, min(args.epilogue.column_count - column, <index_t>QPANEL_WIDTH)
        )


cdef api int gemm_quantized_weights(const WeightOnlyGemmArgs* args, Context* context) noexcept nogil:
    """Multiply float32 rows by 4-bit or 8-bit weights; chosen for block quantization, or for small M."""
    cdef index_t panel_count = (args.epilogue.column_count + QPANEL_WIDTH - 1) // QPANEL_WIDTH
    cdef GemmOperands operands
    if args.rows <= DIRECT_ROWS:
        return parallelize_range(
            context, _multiply_panels, args, panel_count,
            panel_count * (args.rows + 1) * args.depth // 2,
        )
    operands = GemmOperands(
        args.x, args.rows, args.depth, args.row_stride, 1, &args.weights, QUANTIZED_WEIGHTS, QPANEL_WIDTH, 0, 0
    )
    multiply_parallel(&operands, &args.epilogue, args.scratch, context)
    return OK
