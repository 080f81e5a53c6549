"""float32 GEMM that skips the zeros of A, such as those of a ReLU's output. The weights must be finite.

The tile is one row by several ordinary panels, so each nonzero input takes one broadcast, and one multiply-add from
memory for each vector. A chunk of K is short enough that its weights stay in L1 for all rows, and a bit mask lists its
nonzero inputs. A block with few zeros uses the dense microkernel, which has the same summation order.
"""

from libc.stdint cimport uint64_t

from nnrt.kernels.abi cimport OK, Context, count_tasks
from nnrt.kernels.gemm.epilogue cimport apply_fused_elementwise, bind_epilogue
from nnrt.kernels.gemm.grid cimport AxisPartition, Grid, get_even_block_size, parallelize_grid
from nnrt.kernels.gemm.microkernel cimport (
    apply_panel_epilogue, configure_depth_block, get_panel_width, init_accumulators, init_panel, multiply_panel,
    round_up_to_lanes,
)
from nnrt.kernels.gemm.packed cimport PackedGemmParams, gemm_packed
from nnrt.kernels.gemm.small_k cimport multiply_panel_small_k
from nnrt.kernels.simd.vector cimport (
    LANES, make_opaque, prefetch, vfloat, vload, vload_part, vmask_bits, vnot_equal, vsplat, vstore,
)

cdef extern from * nogil:
    int count_set_bits "__builtin_popcountll"(uint64_t)
    int count_trailing_zeros "__builtin_ctzll"(uint64_t)

cdef enum:
    CHUNK_DEPTH = 64
    BLOCK_DEPTH = 512        # Longer sums are accumulated in the output, which bounds the rounding error.
    MAX_CHUNKS = 16          # Per block of K.
    MAX_BLOCK_ROWS = 112
    MIN_TILE_VECTORS = 8     # Fewer accumulators are latency-bound.
    MAX_TILE_VECTORS = 14
    MAX_NONZERO_PERCENT = 70  # With more nonzero inputs, the dense microkernel is faster.
    SAMPLE_ROWS = 8           # Once this many rows are clearly too dense, the others are not indexed.
    CLEARLY_DENSE_PERCENT = 76
    MAX_CACHED_WEIGHTS = 1 << 14  # The dense microkernel does not prefetch so few.
    CACHE_LINE_FLOATS = 16


cdef struct Chunk:
    index_t offset  # Of its inputs, from the start of a row.
    index_t k       # Its first weight row, relative to the block.
    index_t depth

# A block of rows and of K.
cdef struct SparseBlock:
    float partial_sums[MAX_BLOCK_ROWS * MAX_TILE_VECTORS * LANES]
    uint64_t masks[MAX_CHUNKS][MAX_BLOCK_ROWS]
    const float* rows[MAX_BLOCK_ROWS]
    Chunk chunks[MAX_CHUNKS]
    index_t chunk_count
    index_t row_count
    index_t panel_size  # In floats, for the whole of K.

LIMITS = {"rows": MAX_BLOCK_ROWS, "scratch_bytes": sizeof(SparseBlock), "columns": MIN_TILE_VECTORS * LANES}


cdef inline uint64_t _find_nonzeros(const float* a, index_t depth) noexcept nogil:
    cdef uint64_t mask = 0
    cdef vfloat x
    cdef int j
    for j in range(CHUNK_DEPTH // LANES):
        if depth >= (j + 1) * LANES:
            x = vload(a + j * LANES)
        elif depth > j * LANES:
            x = vload_part(a + j * LANES, depth - j * LANES)
        else:
            break
        mask |= <uint64_t>vmask_bits(vnot_equal(x, vsplat(0))) << j * LANES
    return mask


cdef bint _index_block(SparseBlock* block, const Panel* inputs) noexcept nogil:
    """Set the rows, chunks and masks of `block`. Return whether it has enough zeros."""
    cdef index_t depth = get_even_block_size(inputs.depth, CHUNK_DEPTH, LANES), nonzero_count = 0
    cdef index_t row_depth = inputs.segment_count * inputs.depth, segment, k, row, index
    cdef uint64_t mask
    block.chunk_count = 0
    for segment in range(inputs.segment_count):
        k = 0
        while k < inputs.depth:
            block.chunks[block.chunk_count] = Chunk(
                (inputs.segment_offsets[segment] if inputs.segment_offsets else 0) + k, segment * inputs.depth + k,
                min(depth, inputs.depth - k),
            )
            block.chunk_count, k = block.chunk_count + 1, k + depth
    for row in range(block.row_count):
        block.rows[row] = inputs.a + (inputs.row_offsets[row] if inputs.row_offsets else row * inputs.a_row_stride)
        for index in range(block.chunk_count):
            if block.chunks[index].depth == CHUNK_DEPTH:
                mask = _find_nonzeros(block.rows[row] + block.chunks[index].offset, CHUNK_DEPTH)
            else:
                mask = _find_nonzeros(block.rows[row] + block.chunks[index].offset, block.chunks[index].depth)
            block.masks[index][row] = mask
            nonzero_count += count_set_bits(mask)
        if row + 1 >= SAMPLE_ROWS and 100 * nonzero_count > CLEARLY_DENSE_PERCENT * (row + 1) * row_depth:
            return False
    return 100 * nonzero_count <= MAX_NONZERO_PERCENT * block.row_count * row_depth


cdef inline void _multiply_chunk(SparseBlock* block, const Panel* tile, index_t index, const float* next_weights,
                                 const int panel_count) noexcept nogil:
    """Accumulate chunk `index` for all rows, and prefetch the chunk at `next_weights`."""
    cdef int panel_vectors = get_panel_width() // LANES, vector_count = panel_count * panel_vectors, i, j
    cdef vfloat[MAX_TILE_VECTORS] accumulators
    cdef const float* weights[MAX_TILE_VECTORS]
    cdef const float* a
    cdef float* partial_sums = block.partial_sums
    cdef index_t offset = block.chunks[index].offset, row, k, _line
    cdef index_t line_count = (CHUNK_DEPTH * get_panel_width() // CACHE_LINE_FLOATS - 1) // block.row_count + 1
    cdef const float* prefetch_end = next_weights + CHUNK_DEPTH * get_panel_width()
    cdef uint64_t mask
    cdef vfloat x
    for i in range(panel_count):
        weights[i] = <const float*>make_opaque(
            <index_t>(tile.weights + i * block.panel_size + block.chunks[index].k * get_panel_width())
        )
    for row in range(block.row_count):
        if index:
            init_accumulators(accumulators, partial_sums, 1, vector_count)
        else:
            init_accumulators(accumulators, tile.bias, 1, vector_count)
        for _line in range(line_count if next_weights < prefetch_end else 0):
            for i in range(panel_count):
                prefetch(next_weights + i * block.panel_size)
            next_weights += CACHE_LINE_FLOATS
        if index + 1 == block.chunk_count:
            for j in range(vector_count * LANES // CACHE_LINE_FLOATS):
                prefetch(tile.out + (row + 2) * tile.out_stride + j * CACHE_LINE_FLOATS)
                if tile.residual:
                    prefetch(tile.residual + (row + 2) * tile.residual_stride + j * CACHE_LINE_FLOATS)
        a, mask = block.rows[row] + offset, block.masks[index][row]
        while mask:
            k = count_trailing_zeros(mask)
            mask &= mask - 1
            x, k = vsplat(a[k]), make_opaque(k * get_panel_width())
            for j in range(vector_count):
                accumulators[j] = (
                    accumulators[j] + x * vload(weights[j // panel_vectors] + k + j % panel_vectors * LANES)
                )
        if index + 1 == block.chunk_count:
            apply_panel_epilogue(accumulators, tile, row, 1, vector_count)
        else:
            for j in range(vector_count):
                vstore(partial_sums + j * LANES, accumulators[j])
        partial_sums += vector_count * LANES


cdef inline void _multiply_chunks(SparseBlock* block, const Panel* tile, const int panel_count) noexcept nogil:
    cdef index_t index
    for index in range(block.chunk_count):
        _multiply_chunk(
            block, tile, index,
            tile.weights + block.chunks[index + 1].k * get_panel_width() if index + 1 < block.chunk_count
            else <const float*>tile.prefetch_address,
            panel_count,
        )


cdef void _multiply_tile(SparseBlock* block, const Panel* tile) noexcept nogil:
    cdef index_t vector_count = tile.column_count // LANES
    cdef int panel_vectors = get_panel_width() // LANES
    if vector_count == 8:
        _multiply_chunks(block, tile, 8 // panel_vectors)
    elif vector_count == 12 or panel_vectors > 2:
        _multiply_chunks(block, tile, 12 // panel_vectors)
    elif vector_count == 10:
        _multiply_chunks(block, tile, 10 // panel_vectors)
    else:
        _multiply_chunks(block, tile, 14 // panel_vectors)


cdef void _multiply_block(SparseBlock* block, Panel* panel, const Epilogue* epilogue, index_t output_row,
                          index_t column, index_t end_column, index_t k, index_t total_depth) noexcept nogil:
    """Multiply the block of K that starts at `k`. `panel` has its inputs, and all the weights."""
    cdef const float* weights = panel.weights
    cdef index_t width = get_panel_width(), depth = panel.segment_count * panel.depth, start_column = column
    cdef index_t tile_count = (end_column - column) // (MIN_TILE_VECTORS * LANES) if _index_block(block, panel) else 0
    while column < end_column:
        panel.column_count = (
            (end_column - column) // width // tile_count * width if tile_count else min(width, end_column - column)
        )
        panel.weight_stride = min(width, round_up_to_lanes(panel.column_count))
        panel.weights = weights + column * total_depth + k * panel.weight_stride
        bind_epilogue(panel, epilogue, output_row, column)
        configure_depth_block(panel, k == 0, k + depth == total_depth)
        column += panel.column_count
        panel.prefetch_bytes = depth * width * <index_t>sizeof(float)
        panel.prefetch_address = <const char*>(
            weights + column * total_depth + k * width if column < end_column
            else weights + start_column * total_depth + (k + depth) % total_depth * width
        )
        if tile_count:
            _multiply_tile(block, panel)
            tile_count -= 1
        elif panel.segment_offsets and total_depth * (end_column - start_column) <= MAX_CACHED_WEIGHTS:
            panel.prefetch_bytes = 0
            multiply_panel_small_k(panel, block.row_count)
        else:
            multiply_panel(panel, block.row_count)


cdef void multiply_sparse_rows(const Panel* inputs, index_t row_count, const Epilogue* epilogue, index_t output_row,
                               index_t column, index_t end_column, float* scratch) noexcept nogil:
    cdef SparseBlock* block = <SparseBlock*>scratch
    cdef index_t total_depth = inputs.segment_count * inputs.depth, row = 0, segment, k
    cdef index_t block_row_count = get_even_block_size(row_count, MAX_BLOCK_ROWS, 1)
    cdef Panel panel
    block.panel_size = total_depth * get_panel_width()
    while row < row_count:
        block.row_count, segment, k = min(block_row_count, row_count - row), 0, 0
        while segment < inputs.segment_count:
            panel = inputs[0]
            panel.segment_count = min(
                max(min(BLOCK_DEPTH // inputs.depth, MAX_CHUNKS // 2), 1), inputs.segment_count - segment
            )
            panel.depth = min(get_even_block_size(inputs.depth, BLOCK_DEPTH, CHUNK_DEPTH), inputs.depth - k)
            if inputs.segment_offsets:
                panel.segment_offsets += segment
            if inputs.row_offsets:
                panel.a, panel.row_offsets = panel.a + k, panel.row_offsets + row
            else:
                panel.a += k + row * inputs.a_row_stride
            _multiply_block(
                block, &panel, epilogue, output_row + row, column, end_column, segment * inputs.depth + k, total_depth
            )
            k += panel.depth
            if k == inputs.depth:
                segment, k = segment + panel.segment_count, 0
        row += block.row_count


cdef struct SparseInputGemmParams:
    index_t min_row_count  # With fewer rows, the product is dense.
    char* scratch
    index_t scratch_bytes  # Per thread.
    PackedGemmParams gemm  # float32 weights in panels of `get_panel_width()`, and rows of unit stride.


cdef void _run_block(const void* arguments, index_t row, index_t end_row, index_t column, index_t end_column,
                     index_t thread) noexcept nogil:
    cdef const SparseInputGemmParams* params = <const SparseInputGemmParams*>arguments
    cdef index_t row_count = get_even_block_size(end_row - row, MAX_BLOCK_ROWS, 1)
    cdef Panel inputs
    init_panel(&inputs)
    inputs.a_row_stride, inputs.depth = params.gemm.operands.a_row_stride, params.gemm.operands.depth
    inputs.weights = <const float*>params.gemm.operands.b
    while row < end_row:
        inputs.a, row_count = params.gemm.operands.a + row * inputs.a_row_stride, min(row_count, end_row - row)
        multiply_sparse_rows(
            &inputs, row_count, &params.gemm.epilogue, row, column, end_column,
            <float*>(params.scratch + thread * params.scratch_bytes),
        )
        apply_fused_elementwise(&params.gemm.epilogue, row, row_count, column, end_column - column)
        row += row_count


cdef api int gemm_sparse_input(SparseInputGemmParams* params, Context* context) noexcept nogil:
    """GEMM that skips zero inputs; chosen for many rectified rows and wide, finite constant weights."""
    cdef index_t row_count = params.gemm.operands.row_count, column_count = params.gemm.epilogue.column_count
    if row_count < params.min_row_count:
        return gemm_packed(&params.gemm, context)
    cdef index_t estimated_ns = row_count * params.gemm.operands.depth * column_count // (10 * LANES)
    cdef Grid grid = Grid(
        _run_block, params, AxisPartition(row_count, MAX_BLOCK_ROWS // 2, 1),
        AxisPartition(column_count, MIN_TILE_VECTORS * LANES, 1),
    )
    parallelize_grid(
        context, &grid, count_tasks(context, row_count * column_count, estimated_ns), row_count >= column_count
    )
    return OK
