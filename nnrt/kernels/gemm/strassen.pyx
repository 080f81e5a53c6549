"""float32 GEMM by one level of Strassen's method: seven half-size products in place of eight.

The quadrants are interleaved, so that the method works within one cache block and on ordinary packed weights:

    A11 A12    even rows    The two halves of a K block are the left and right of A, and the top and bottom of B.
    A21 A22    odd rows     Two adjacent panels are the left and right of B.

The sums of A are packed once per block, and the first tile of each product forms the sum of B and stores it for the
other tiles. The rows of A and the columns of B are scaled by powers of two to an RMS near 1, so that none disturbs the
one that it is added to. A row that fails the guards of strassen_block.pyx uses the direct product.

With `uses_inner_product`, half of the columns of each product use Winograd's inner product (see inner_product.pyx), so
four multiply-adds become three and two additions. Every fourth k is negated in both operands, so that the products
within pairs cancel even if all inputs are positive.

A result depends only on its pair of rows and on the row count, and so not on the thread count.
"""

from nnrt.kernels.abi cimport OK, Context, count_min_tasks, count_tasks, get_task_start, index_t, parallel_for
from nnrt.kernels.gemm.epilogue cimport apply_fused_elementwise, bind_epilogue
from nnrt.kernels.gemm.microkernel cimport (
    MAX_ACCUMULATORS, MAX_VECTORS, Panel, apply_panel_epilogue, configure_depth_block, get_panel_width,
    init_accumulators, init_panel, multiply_panel, round_up_to_lanes,
)
from nnrt.kernels.gemm.packed cimport PackedGemmParams, gemm_packed
from nnrt.kernels.gemm.strassen_block cimport (
    B11, B12, B21, B22, CACHE_LINE_BYTES, CHUNK_DEPTH, M1, M2, M3, M4, M5, M6, M7, MAX_BLOCK_ROWS, MIN_TASK_OUTPUTS,
    PRODUCT_COUNT, PRODUCT_PADDING, SIGN_PERIOD, TILE_PAIRS, TILE_ROWS, PackedBlock, PanelPair, SumStep, count_tiles,
    invert_power_of_two, pack_block, prefetch_rows,
)
from nnrt.kernels.simd.vector cimport LANES, make_opaque, prefetch, vfloat, vload, vmaterialize, vsplat, vstore


cdef struct StrassenGemmParams:
    # For each K block and each column of a whole pair of panels, a power of two near the RMS of its weights, or 0 if
    # they are zero. A negative first value selects the direct product for the pair.
    const float* column_scales
    const float* signal_weights  # For each k, a lower bound on the weight of its squared input in an output.
    const float* error_weights   # For each k, an upper bound on the weight of its squared input in a rounding error.
    index_t block_depth          # A multiple of 2 * CHUNK_DEPTH.
    index_t block_row_count      # A multiple of TILE_ROWS.
    index_t min_row_count        # At least TILE_ROWS. With fewer rows, a single product is direct.
    index_t uses_inner_product
    index_t batch_count          # Of products by the same weights, whose outputs are consecutive.
    index_t batch_stride         # Between their A operands.
    char* scratch
    index_t scratch_bytes        # Per thread.
    PackedGemmParams gemm        # float32 weights, and rows of unit stride. K is a multiple of 2 * SIGN_PERIOD.


LIMITS = {
    "tile_rows": TILE_ROWS,
    "block_rows": MAX_BLOCK_ROWS,
    "depth_multiple": 2 * SIGN_PERIOD,
    "block_depth_multiple": 2 * CHUNK_DEPTH,
}


cdef inline index_t _get_panel_pair_bytes() noexcept nogil:
    return (<index_t>sizeof(PanelPair) + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES


def compute_scratch_bytes(index_t block_row_count, index_t block_depth):
    """Return the size of one thread's scratch."""
    cdef index_t pair_count = block_row_count // 2, half_depth = block_depth // 2, width = get_panel_width()
    return _get_panel_pair_bytes() + sizeof(float) * (
        half_depth * width + PRODUCT_COUNT * (pair_count * (width + half_depth) + PRODUCT_PADDING)
    )


cdef inline void _set_terms(PanelPair* panels, index_t half_depth, int first, int second, float sign) noexcept nogil:
    """Make the current sum of B quadrant `first` plus `sign` times quadrant `second`."""
    cdef index_t width = get_panel_width()
    cdef vfloat factors
    cdef int term, quadrant, j, k
    for term in range(2):
        quadrant = second if term else first
        panels.terms[term] = panels.weights + quadrant // 2 * half_depth * width + quadrant % 2 * panels.panel_stride
        for j in range(width // LANES):
            factors = invert_power_of_two(vload(panels.column_scales + quadrant % 2 * width + j * LANES))
            factors = factors * vsplat(sign) if term else factors
            for k in range(SIGN_PERIOD):
                vstore(
                    panels.steps[k // 2].factors[term] + k % 2 * width + j * LANES,
                    -factors if k == SIGN_PERIOD - 1 else factors,
                )
            vstore(panels.steps[term].corrections + j * LANES, vsplat(0))


cdef inline void _sum_weights(vfloat* b, const float** terms, index_t offset, SumStep* step, const int term_count,
                              const bint uses_inner_product, const int vector_count) noexcept nogil:
    """Set `b` to two rows of the current sum of B, and accumulate their correction."""
    cdef int j
    for j in range(2 * vector_count):
        b[j] = vmaterialize(vload(terms[0] + offset + j * LANES) * vload(step.factors[0] + j * LANES))
        if term_count == 2:
            b[j] = vmaterialize(b[j] + vload(terms[1] + offset + j * LANES) * vload(step.factors[1] + j * LANES))
    for j in range(1, vector_count if uses_inner_product else 0, 2):
        vstore(step.corrections + j * LANES, vload(step.corrections + j * LANES) + b[j] * b[vector_count + j])


cdef inline void _accumulate_step(vfloat* accumulators, const float* a, const vfloat* b, const bint uses_inner_product,
                                  const int vector_count) noexcept nogil:
    """Accumulate two values of k. Without the barriers, the compiler reorders the operations and spills registers."""
    cdef vfloat a0, a1
    cdef vfloat* row
    cdef int i, j
    for i in range(TILE_PAIRS):
        a0, a1, row = vsplat(a[i * CHUNK_DEPTH]), vsplat(a[i * CHUNK_DEPTH + 1]), accumulators + i * vector_count
        for j in range(vector_count):
            if not (uses_inner_product and j % 2):
                row[j] = vmaterialize(row[j] + a0 * b[j])
                if i == TILE_PAIRS - 1:  # Otherwise the sum takes this register, and has to be copied back.
                    vmaterialize(b[j])
        for j in range(vector_count):
            if uses_inner_product and j % 2:
                row[j] = vmaterialize(row[j] + vmaterialize(a0 + b[vector_count + j]) * vmaterialize(a1 + b[j]))
            else:
                row[j] = vmaterialize(row[j] + a1 * b[vector_count + j])


cdef inline void _store_product(vfloat* accumulators, const PackedBlock* block, const PanelPair* panels,
                                index_t product, index_t tile, const bint uses_inner_product,
                                const int vector_count) noexcept nogil:
    cdef index_t width = vector_count * LANES
    cdef float* target = block.products + (tile * TILE_PAIRS * PRODUCT_COUNT + product) * width
    cdef const float* row_corrections = &block.corrections[product][tile * TILE_PAIRS]
    cdef vfloat correction, x
    cdef int i, j
    for j in range(vector_count):
        correction = vload(panels.steps[0].corrections + j * LANES) + vload(panels.steps[1].corrections + j * LANES)
        for i in range(TILE_PAIRS):
            x = accumulators[i * vector_count + j]
            if uses_inner_product and j % 2:
                x = x - (correction + vsplat(row_corrections[i]))
            vstore(target + i * PRODUCT_COUNT * width + j * LANES, x)


cdef inline void _multiply_tile(const PackedBlock* block, PanelPair* panels, index_t product, index_t tile,
                                const int term_count, const bint uses_inner_product,
                                const int vector_count) noexcept nogil:
    """Store a tile of a product. With a `term_count`, form and store the sum of B; with 0, read the stored sum."""
    cdef index_t width = vector_count * LANES, prefetch_stride = panels.prefetch_stride, offset = 0
    cdef const float* a = block.input_sums + product * block.product_stride + tile * block.tile_stride
    cdef float* weights = block.weight_sums
    cdef const float* end = weights + block.half_depth * width
    cdef const float* chunk_end
    cdef const float* terms[2]
    cdef const char* prefetch_address = panels.prefetch_addresses[0]
    cdef SumStep* step = &panels.steps[0]
    cdef SumStep* next_step = &panels.steps[1]
    cdef vfloat[MAX_ACCUMULATORS] accumulators
    cdef vfloat[2 * MAX_VECTORS] b
    cdef int j
    terms[0], terms[1] = panels.terms[0], panels.terms[1]
    init_accumulators(accumulators, NULL, TILE_PAIRS, vector_count)
    while True:
        prefetch(prefetch_address)
        prefetch_address += prefetch_stride
        chunk_end = min(weights + CHUNK_DEPTH * width, end)
        while True:
            if term_count:
                _sum_weights(b, terms, offset, step, term_count, uses_inner_product, vector_count)
                step, next_step, offset = next_step, step, offset + 2 * width
            for j in range(2 * vector_count):
                if term_count:
                    vstore(weights + j * LANES, b[j])
                else:
                    b[j] = vmaterialize(vload(weights + j * LANES))
            _accumulate_step(accumulators, a, b, uses_inner_product, vector_count)
            a, weights = a + 2, weights + 2 * width
            if weights == chunk_end:
                break
        a = <const float*>make_opaque(<index_t>a) + (TILE_PAIRS - 1) * CHUNK_DEPTH
        if weights == end:
            break
    panels.prefetch_addresses[0], panels.prefetch_addresses[1] = panels.prefetch_addresses[1], prefetch_address
    _store_product(accumulators, block, panels, product, tile, uses_inner_product, vector_count)


cdef inline void _store_row(vfloat* results, float row_scale, const float* column_scales, const Panel* epilogue,
                            index_t row, const int vector_count) noexcept nogil:
    cdef int j
    for j in range(vector_count):
        results[j] = results[j] * vsplat(row_scale) * vload(column_scales + j * LANES)
    if epilogue.bias:
        for j in range(vector_count):
            results[j] = results[j] + vload(epilogue.bias + j * LANES)
    apply_panel_epilogue(results, epilogue, row, 1, vector_count)


cdef inline void _complete_pair(const PackedBlock* block, const float* column_scales, const Panel* epilogue,
                                index_t pair, const int vector_count) noexcept nogil:
    """Combine the seven products of a pair of rows, undo the scaling, and apply the epilogue."""
    cdef index_t width = vector_count * LANES, row = block.pair_rows[pair]
    cdef const float* products = block.products + pair * PRODUCT_COUNT * width
    cdef vfloat[2][2 * MAX_VECTORS] results
    cdef vfloat[PRODUCT_COUNT] m
    cdef int j, product
    for j in range(vector_count):
        for product in range(PRODUCT_COUNT):
            m[product] = vload(products + product * width + j * LANES)
        results[0][j], results[0][vector_count + j] = (m[M1] + m[M4]) + (m[M7] - m[M5]), m[M3] + m[M5]
        results[1][j], results[1][vector_count + j] = m[M2] + m[M4], (m[M1] - m[M2]) + (m[M3] + m[M6])
    if block.row_scales[row]:
        _store_row(results[0], block.row_scales[row], column_scales, epilogue, row, 2 * vector_count)
    if block.row_scales[row + 1]:
        _store_row(results[1], block.row_scales[row + 1], column_scales, epilogue, row + 1, 2 * vector_count)


cdef void _complete_tile(const PackedBlock* block, const PanelPair* panels, index_t tile) noexcept nogil:
    cdef Panel epilogue = panels.epilogue  # A local copy with constant column counts removes most branches.
    cdef index_t pair
    epilogue.column_count = epilogue.residual_column_count = 2 * get_panel_width()
    for pair in range(tile * TILE_PAIRS, min((tile + 1) * TILE_PAIRS, block.pair_count)):
        _complete_pair(block, panels.column_scales, &epilogue, pair, get_panel_width() // LANES)


cdef inline void _prefetch_completion(const PackedBlock* block, const Panel* epilogue, index_t tile) noexcept nogil:
    """Prefetch what `_complete_tile` reads and writes."""
    cdef index_t row = block.pair_rows[tile * TILE_PAIRS], width = get_panel_width(), stride = PRODUCT_COUNT * width
    prefetch_rows(block.products + tile * TILE_PAIRS * stride, stride, TILE_PAIRS, stride)
    prefetch_rows(epilogue.out + row * epilogue.out_stride, epilogue.out_stride, TILE_ROWS, 2 * width)
    if epilogue.residual and epilogue.residual != epilogue.out:
        prefetch_rows(
            epilogue.residual + row * epilogue.residual_stride, epilogue.residual_stride, TILE_ROWS, 2 * width
        )


cdef inline void _multiply_tiles(const PackedBlock* block, PanelPair* panels, index_t product, bint is_sum,
                                 const bint uses_inner_product) noexcept nogil:
    cdef int vector_count = get_panel_width() // LANES
    cdef index_t tile
    for tile in range((block.pair_count + TILE_PAIRS - 1) // TILE_PAIRS):
        if product == PRODUCT_COUNT - 1:
            _prefetch_completion(block, &panels.epilogue, tile)
        if tile:
            _multiply_tile(block, panels, product, tile, 0, uses_inner_product, vector_count)
        elif is_sum:
            _multiply_tile(block, panels, product, 0, 2, uses_inner_product, vector_count)
        else:
            _multiply_tile(block, panels, product, 0, 1, uses_inner_product, vector_count)
        if product == PRODUCT_COUNT - 1:
            _complete_tile(block, panels, tile)


cdef void _multiply_product(const StrassenGemmParams* params, const PackedBlock* block, PanelPair* panels,
                            index_t product, int first, int second, int sign) noexcept nogil:
    _set_terms(panels, block.half_depth, first, second, sign)
    if params.uses_inner_product:
        _multiply_tiles(block, panels, product, sign != 0, True)
    else:
        _multiply_tiles(block, panels, product, sign != 0, False)


cdef inline void _bind_block_epilogue(Panel* panel, const StrassenGemmParams* params, const PackedBlock* block,
                                      index_t row, index_t column, index_t column_count) noexcept nogil:
    panel.column_count = min(column_count, params.gemm.epilogue.column_count - column)
    bind_epilogue(panel, &params.gemm.epilogue, block.row + row, column)
    configure_depth_block(panel, block.k == 0, block.k + 2 * block.half_depth == params.gemm.operands.depth)


cdef inline const float* _get_weights(const StrassenGemmParams* params, index_t k, index_t column) noexcept nogil:
    cdef index_t width = min(get_panel_width(), round_up_to_lanes(params.gemm.epilogue.column_count - column))
    return <const float*>params.gemm.operands.b + column * params.gemm.operands.depth + k * width


cdef void _multiply_panel_pair(const StrassenGemmParams* params, const PackedBlock* block, index_t column,
                               const float* column_scales, const float* next_weights) noexcept nogil:
    cdef index_t width = get_panel_width(), tile_count = (block.pair_count + TILE_PAIRS - 1) // TILE_PAIRS
    cdef PanelPair* panels = block.panels
    panels.weights, panels.panel_stride = _get_weights(params, block.k, column), width * params.gemm.operands.depth
    panels.column_scales, panels.prefetch_addresses[0] = column_scales, <const char*>next_weights
    panels.prefetch_addresses[1] = <const char*>(next_weights + panels.panel_stride)
    panels.prefetch_stride = min(
        4 * width * CHUNK_DEPTH * <index_t>sizeof(float) // (PRODUCT_COUNT * tile_count) + 1, 2 * CACHE_LINE_BYTES
    )
    _bind_block_epilogue(&panels.epilogue, params, block, 0, column, 2 * width)
    _multiply_product(params, block, panels, M2, B11, B11, 0)
    _multiply_product(params, block, panels, M4, B21, B11, -1)
    _multiply_product(params, block, panels, M6, B11, B12, 1)
    _multiply_product(params, block, panels, M3, B12, B22, -1)
    _multiply_product(params, block, panels, M5, B22, B22, 0)
    _multiply_product(params, block, panels, M1, B11, B22, 1)
    _multiply_product(params, block, panels, M7, B21, B22, 1)


cdef void _multiply_directly(const StrassenGemmParams* params, const PackedBlock* block, index_t row, index_t end_row,
                             index_t column, index_t end_column) noexcept nogil:
    cdef Panel panel
    init_panel(&panel)
    panel.a_row_stride, panel.depth = params.gemm.operands.a_row_stride, 2 * block.half_depth
    panel.a = block.a + (block.row + row) * panel.a_row_stride + block.k
    while column < end_column:
        _bind_block_epilogue(&panel, params, block, row, column, get_panel_width())
        panel.weights = _get_weights(params, block.k, column)
        panel.weight_stride = round_up_to_lanes(panel.column_count)
        panel.prefetch_address = <const char*>(panel.weights + get_panel_width() * params.gemm.operands.depth)
        panel.prefetch_bytes = panel.depth * panel.weight_stride * <index_t>sizeof(float)
        multiply_panel(&panel, end_row - row)
        column += get_panel_width()


cdef void _multiply_direct_rows(const StrassenGemmParams* params, const PackedBlock* block, index_t column,
                                index_t end_column) noexcept nogil:
    cdef index_t start = 0, row
    for row in range(block.row_count + 1):
        if row == block.row_count or block.row_scales[row]:
            if start < row:
                _multiply_directly(params, block, start, row, column, end_column)
            start = row + 1


cdef void _multiply_block(const StrassenGemmParams* params, const PackedBlock* block, index_t start_column,
                          index_t end_column) noexcept nogil:
    cdef index_t pair_width = 2 * get_panel_width(), column = start_column, next_k = block.k + 2 * block.half_depth
    cdef index_t paired_column_count = params.gemm.epilogue.column_count // pair_width * pair_width, next_column
    cdef const float* column_scales = params.column_scales + block.k // params.block_depth * paired_column_count
    cdef index_t suitable_column_count = params.gemm.epilogue.residual_column_count  # At most `column_count`.
    while column < end_column:
        next_column = min(column + pair_width, end_column)
        if block.pair_count and column + pair_width <= suitable_column_count and column_scales[column] >= 0:
            _multiply_panel_pair(
                params, block, column, column_scales + column,
                _get_weights(params, block.k, next_column) if next_column < end_column
                else _get_weights(params, next_k % params.gemm.operands.depth, start_column),
            )
            if block.has_direct_rows:
                _multiply_direct_rows(params, block, column, next_column)
        else:
            _multiply_directly(params, block, 0, block.row_count, column, next_column)
        if next_k == params.gemm.operands.depth:
            apply_fused_elementwise(&params.gemm.epilogue, block.row, block.row_count, column, next_column - column)
        column = next_column


cdef void _multiply_range(const StrassenGemmParams* params, index_t batch, index_t row, index_t end_row,
                          index_t column, index_t end_column, index_t thread) noexcept nogil:
    cdef index_t first_row = batch * params.gemm.operands.row_count
    cdef index_t tile_count = count_tiles(end_row - row), max_tile_count = params.block_row_count // TILE_ROWS
    cdef index_t block_count = max((tile_count + max_tile_count - 1) // max_tile_count, 1)
    cdef PackedBlock block
    block.panels = <PanelPair*>(params.scratch + thread * params.scratch_bytes)
    block.weight_sums = <float*>(<char*>block.panels + _get_panel_pair_bytes())
    block.products = block.weight_sums + params.block_depth // 2 * get_panel_width()
    block.input_sums = block.products + params.block_row_count // 2 * PRODUCT_COUNT * get_panel_width()
    block.a_row_stride, block.uses_inner_product = params.gemm.operands.a_row_stride, params.uses_inner_product
    block.signal_weights, block.error_weights = params.signal_weights, params.error_weights
    block.a = params.gemm.operands.a + batch * params.batch_stride - first_row * block.a_row_stride
    block.row, end_row = first_row + row, first_row + end_row
    while block_count:  # The last block also takes the rows after the last tile.
        block.row_count, block.k = end_row - block.row, 0
        if block_count > 1:
            block.row_count = (count_tiles(block.row_count) + block_count - 1) // block_count * TILE_ROWS
        while block.k < params.gemm.operands.depth:
            block.half_depth = min(params.block_depth, params.gemm.operands.depth - block.k) // 2
            pack_block(&block)
            _multiply_block(params, &block, column, end_column)
            block.k += params.block_depth
        block.row, block_count = block.row + block.row_count, block_count - 1


cdef struct Partition:
    const StrassenGemmParams* params
    index_t tile_count  # The last row part also has the rows after them.
    index_t panel_pair_count
    index_t row_part_count
    index_t column_part_count
    index_t batch


cdef void _run_task(const void* arguments, index_t task, index_t thread) noexcept nogil:
    cdef const Partition* partition = <const Partition*>arguments
    cdef const StrassenGemmParams* params = partition.params
    cdef index_t row_part = task // partition.column_part_count, column_part = task % partition.column_part_count
    cdef index_t[2] rows, columns
    cdef int i
    for i in range(2):
        rows[i] = TILE_ROWS * get_task_start(partition.tile_count, row_part + i, partition.row_part_count)
        columns[i] = (
            2 * get_panel_width()
            * get_task_start(partition.panel_pair_count, column_part + i, partition.column_part_count)
        )
    if row_part + 1 == partition.row_part_count:
        rows[1] = params.gemm.operands.row_count
    columns[1] = min(columns[1], params.gemm.epilogue.column_count)
    _multiply_range(params, partition.batch, rows[0], rows[1], columns[0], columns[1], thread)


cdef inline void _choose_part_counts(Partition* partition, index_t max_tasks) noexcept nogil:
    """Minimize the longest task. Each column part packs the rows again, and each row part reads the weights again."""
    cdef index_t row_parts, column_parts, cost, min_cost = 0
    for row_parts in range(1, min(max_tasks, partition.tile_count) + 1):
        column_parts = min(max_tasks // row_parts, partition.panel_pair_count)
        # Reading the weights takes about as long as half a tile, and packing the rows as one pair of panels.
        cost = (
            (2 * ((partition.tile_count + row_parts - 1) // row_parts) + 1)
            * ((partition.panel_pair_count + column_parts - 1) // column_parts + 1)
        )
        if row_parts == 1 or cost < min_cost:
            min_cost, partition.row_part_count, partition.column_part_count = cost, row_parts, column_parts


cdef api int gemm_strassen(StrassenGemmParams* params, Context* context) noexcept nogil:
    """GEMM by one level of Strassen's method; chosen for many rows and large, dense constant weights."""
    cdef index_t row_count = params.gemm.operands.row_count, column_count = params.gemm.epilogue.column_count
    if row_count < params.min_row_count and params.batch_count == 1:
        return gemm_packed(&params.gemm, context)
    cdef index_t estimated_ns = row_count * params.gemm.operands.depth * column_count // (8 * LANES)
    cdef index_t tasks_per_thread = max(row_count * column_count // (context.thread_count * MIN_TASK_OUTPUTS), 1)
    cdef index_t max_tasks = max(context.thread_count * tasks_per_thread, count_min_tasks(estimated_ns))
    cdef index_t pair_width = 2 * get_panel_width()
    cdef Partition partition = Partition(
        params, count_tiles(row_count), (column_count + pair_width - 1) // pair_width, 1, 1, 0
    )
    _choose_part_counts(&partition, count_tasks(context, max_tasks, estimated_ns))
    while partition.batch < params.batch_count:
        parallel_for(context, _run_task, &partition, partition.row_part_count * partition.column_part_count)
        partition.batch += 1
    return OK
