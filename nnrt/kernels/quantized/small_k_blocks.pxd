# The tiles of a small-K quantized GEMM that accumulates blocks of K in int16. They are used only with HAS_INT16_DOT.

from libc.stdint cimport int32_t, int64_t, uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.quantized.int16_blocks cimport BLOCK_DEPTH, accumulate_int16_k_group, widen_int16_sums
from nnrt.kernels.quantized.microkernel cimport MAX_VECTORS, QuantizedPanel, get_max_panel_width
from nnrt.kernels.simd.vector cimport LANES, prefetch, vint, vsplat_int
from nnrt.kernels.simd.integer cimport vaccumulate_int16, vdot_int16, vones_int16


cpdef enum:
    PACKED_TILE_ROWS = 4
    MAX_TILE_BLOCKS = 16


cdef struct SmallKBlockParams:
    index_t max_half_square_sum  # The limit on the sum of |x| * (|x| >> 1) over the inputs of one int16. 0 if unused.
    index_t max_merged_sum       # The same limit for two merged blocks, of which the first has an even index.
    index_t center               # The input zero point as uint8, or 0 if the inputs are not centered.
    index_t weight_offset        # Converts the weights to uint8 if the inputs are centered, else 0.
    char* scratch                # For each thread: TILE_BLOCK_BYTES per block of each tile, and SPARE_TILE_BYTES.
    index_t scratch_bytes

# One block of K of the rows of a tile.
cdef struct TileBlock:
    uint8_t values[PACKED_TILE_ROWS][BLOCK_DEPTH]
    int32_t corrections[PACKED_TILE_ROWS]  # Two int16 for each row, which cancel `weight_offset`.
    int64_t is_merged                      # The next block adds to the same int16 sums. `corrections` cover both.

# The high nibbles of one row of a block that exceeds the bound.
cdef struct TileResidual:
    uint8_t values[BLOCK_DEPTH]
    const TileBlock* tile  # The first block of its tile. NULL ends the list.
    int32_t correction
    uint8_t row
    uint8_t block

cdef struct PackedTiles:
    SmallKBlockParams params
    index_t k_group_count
    index_t block_count  # Per tile.
    TileBlock* blocks
    TileBlock* end       # Of the blocks that are packed so far.
    TileResidual* residuals
    index_t residual_count

# The state of a traversal of the packed tiles.
cdef struct TileCursor:
    const TileBlock* block
    const TileResidual* residual
    const char* prefetch_address  # In the next panel.

# The converted weights of one full panel.
cdef struct BlockPanel:
    vint weights[4 * MAX_TILE_BLOCKS * MAX_VECTORS]
    vint biases[PACKED_TILE_ROWS * MAX_VECTORS]
    vint sums[PACKED_TILE_ROWS * MAX_VECTORS]
    const vint* last_block_weights
    const vint* halved_block_weights  # The same if the last two K groups of that block are zero, else NULL.
    index_t prefetch_stride
    TileCursor cursor


# Prepare to pack `tile_count` tiles for the weights of `panel`, which has one segment.
cdef void start_packing_tiles(PackedTiles* tiles, const SmallKBlockParams* params, const QuantizedPanel* panel,
                              index_t tile_count, index_t thread) noexcept nogil

# Append the tiles of `row_count` rows, which are at `row_offsets` from `x`, or `row_stride` apart if that is NULL.
# Return False if they need so many residuals that the general microkernel is faster.
cdef bint pack_tiles(PackedTiles* tiles, const uint8_t* x, const index_t* row_offsets, index_t row_stride,
                     index_t row_count) noexcept nogil

# Convert a full panel, and start at the first tile. The arguments are as for `get_k_groups` and `load_header`.
cdef void load_block_panel(BlockPanel* block_panel, const PackedTiles* tiles, const QuantizedPanel* panel,
                           const index_t* k_offsets, bint uses_magic_bias) noexcept nogil


cdef inline void _start_block(vint* int16_sums, const uint8_t* x, const int32_t* corrections, const vint* weights,
                              const int rows, const bint is_centered) noexcept nogil:
    """Set `int16_sums` to the `corrections` plus the products of the first half of a block."""
    cdef int vectors = get_max_panel_width() // LANES, i, j
    accumulate_int16_k_group(int16_sums, x, BLOCK_DEPTH, <const char*>weights, 0, True, rows, is_centered)
    for i in range(rows if is_centered else 0):
        for j in range(vectors):
            int16_sums[i * vectors + j] = vaccumulate_int16(int16_sums[i * vectors + j], vsplat_int(corrections[i]))
    accumulate_int16_k_group(int16_sums, x, BLOCK_DEPTH, <const char*>weights, 1, False, rows, is_centered)


cdef inline void _accumulate_half(vint* int16_sums, const uint8_t* x, const vint* weights, const int half,
                                  const int rows, const bint is_centered) noexcept nogil:
    accumulate_int16_k_group(int16_sums, x, BLOCK_DEPTH, <const char*>weights, 2 * half, False, rows, is_centered)
    accumulate_int16_k_group(int16_sums, x, BLOCK_DEPTH, <const char*>weights, 2 * half + 1, False, rows, is_centered)


cdef inline const vint* _add_residuals(BlockPanel* panel, TileCursor* cursor, const bint is_centered) noexcept nogil:
    """Return the initial sums of the next tile: the biases plus the products of its residuals."""
    cdef int vectors = get_max_panel_width() // LANES, i
    cdef const TileResidual* residual = cursor.residual
    cdef vint[MAX_VECTORS] int16_sums
    cdef const vint* weights
    cdef vint* sums
    if residual.tile != cursor.block:
        return panel.biases
    for i in range(PACKED_TILE_ROWS * vectors):
        panel.sums[i] = panel.biases[i % vectors]
    while residual.tile == cursor.block:
        sums, weights = panel.sums + residual.row * vectors, panel.weights + residual.block * 4 * vectors
        _start_block(int16_sums, residual.values, &residual.correction, weights, 1, is_centered)
        _accumulate_half(int16_sums, residual.values, weights, 1, 1, is_centered)
        for i in range(vectors):
            sums[i] = sums[i] + vdot_int16(int16_sums[i], vones_int16() << 4)
        residual += 1
    cursor.residual = residual
    return panel.sums


cdef inline void compute_block_tile(vint* accumulators, BlockPanel* panel, TileCursor* cursor, const int rows,
                                    const bint is_centered) noexcept nogil:
    """Compute the first `rows` rows of the tile at `cursor`, including the biases, and advance `cursor`."""
    cdef index_t block_vectors = 4 * get_max_panel_width() // LANES
    cdef const vint* addends = _add_residuals(panel, cursor, is_centered)
    cdef const vint* weights = panel.weights
    cdef const TileBlock* block = cursor.block
    cdef vint[PACKED_TILE_ROWS * MAX_VECTORS] int16_sums
    while True:
        prefetch(cursor.prefetch_address)
        cursor.prefetch_address += panel.prefetch_stride
        _start_block(int16_sums, block.values[0], block.corrections, weights, rows, is_centered)
        if block.is_merged:
            _accumulate_half(int16_sums, block.values[0], weights, 1, rows, is_centered)
            block, weights = block + 1, weights + block_vectors
            _accumulate_half(int16_sums, block.values[0], weights, 0, rows, is_centered)
        if weights == panel.halved_block_weights:
            break
        _accumulate_half(int16_sums, block.values[0], weights, 1, rows, is_centered)
        if weights == panel.last_block_weights:
            break
        widen_int16_sums(panel.sums, addends, int16_sums, rows)
        addends, block, weights = panel.sums, block + 1, weights + block_vectors
    widen_int16_sums(accumulators, addends, int16_sums, rows)
    cursor.block = block + 1


# Compute the requantized output of a full panel for the whole tiles in `rows` rows, and return their row count.
cdef index_t multiply_small_k_blocks(const QuantizedPanel* panel, const PackedTiles* tiles, const index_t* k_offsets,
                                     index_t rows) noexcept nogil
