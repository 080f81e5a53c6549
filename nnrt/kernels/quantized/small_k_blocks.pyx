"""Blocks in int16 for small K, where the packing and the separate epilogue of int16_blocks.pyx would dominate.

The weights keep the general microkernel's format, so that it can take over for inputs with large norms. Each panel is
converted when it is used. A tile's last block leaves its sums in registers, to be requantized there.

One bound serves all blocks. A row of a block that exceeds it keeps its low nibbles, and its high nibbles become a
residual. No weights can overflow either. Conversely, two blocks are merged, and widened together, if all rows of a tile
satisfy a second bound. Centered inputs multiply weights with an offset, which is cancelled before the wrapping int16
sums are widened, and so does not count towards the bounds.
"""

from libc.stdint cimport int32_t, uint8_t, uint16_t
from libc.string cimport memcpy, memset

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.quantized.int16_blocks cimport BLOCK_DEPTH
from nnrt.kernels.quantized.microkernel cimport (
    BIAS_ROW, MAX_VECTORS, SCALE_ROW, KGroupList, QuantizedPanel, get_k_groups, get_max_panel_width, load_header,
    store_quantized,
)
from nnrt.kernels.simd.functions cimport vabs
from nnrt.kernels.simd.vector cimport LANES, vint, vlane_indices, vless, vmask_bits, vsplat, vsplat_int, vto_float
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_INT16_DOT, ChannelParams, RequantizationParams, can_use_magic_bias, load_channel_params, vabs_bytes,
    vadd_bytes, vadd_int16, vdot_bytes, vdot_via_int16, vint16, vload_bytes, vmax_bytes, vmin_bytes, vpermute,
    vsplat_byte, vstore_bytes,
)

cdef enum:
    ROWS_PER_VECTOR = BYTE_LANES // BLOCK_DEPTH
    VECTORS_PER_BLOCK = PACKED_TILE_ROWS // ROWS_PER_VECTOR
    GATHERED_BLOCKS = 32  # Gathering several before packing them avoids loads that span recent stores.
    MAX_RESIDUALS_PER_BLOCK = 2

TILE_BLOCK_BYTES = sizeof(TileBlock) + MAX_RESIDUALS_PER_BLOCK * sizeof(TileResidual)
# For the residuals that are written before their count is checked, and the end of their list.
SPARE_TILE_BYTES = (PACKED_TILE_ROWS + 1) * sizeof(TileResidual)


cdef void start_packing_tiles(PackedTiles* tiles, const SmallKBlockParams* params, const QuantizedPanel* panel,
                              index_t tile_count, index_t thread) noexcept nogil:
    tiles.params, tiles.k_group_count, tiles.block_count = params[0], panel.k_group_count, panel.k_group_count + 3 >> 2
    tiles.blocks = tiles.end = <TileBlock*>(params.scratch + thread * params.scratch_bytes)
    tiles.residuals, tiles.residual_count = <TileResidual*>(tiles.blocks + tile_count * tiles.block_count), 0


cdef inline void _gather_tile(TileBlock* block, const uint8_t** x, index_t depth, uint8_t center) noexcept nogil:
    """Copy `depth` bytes, a multiple of 4, of each row into the blocks of a tile, and pad them with `center`."""
    cdef index_t offset = 0
    cdef int i
    while offset + BLOCK_DEPTH <= depth:
        for i in range(PACKED_TILE_ROWS):
            memcpy(block.values[i], x[i] + offset, BLOCK_DEPTH)
        block, offset = block + 1, offset + BLOCK_DEPTH
    if offset == depth:
        return
    memset(block.values, center, PACKED_TILE_ROWS * BLOCK_DEPTH)
    for i in range(PACKED_TILE_ROWS):
        if depth & 8:
            memcpy(block.values[i], x[i] + offset, 8)
        if depth & 4:
            memcpy(block.values[i] + (depth & 8), x[i] + depth - 4, 4)


cdef inline vint _sum_k_groups(vint pairs) noexcept nogil:
    """Sum the int16 of the four K groups of each block, with saturation, into each of its lanes."""
    pairs = vadd_int16(pairs, vpermute(pairs, vlane_indices() ^ vsplat_int(1)))
    return vadd_int16(pairs, vpermute(pairs, vlane_indices() ^ vsplat_int(2)))


cdef inline void _store_rows(uint8_t* values, int32_t* corrections, vint inputs,
                             const SmallKBlockParams* params) noexcept nogil:
    """Store one vector of packed `inputs`, and the correction of each of its rows."""
    cdef vint sums = _sum_k_groups(vdot_bytes(vsplat_byte(1), inputs))
    cdef vint factors = vsplat_int((-params.weight_offset & 0xffff) * 0x10001)
    cdef int32_t[LANES] lanes
    cdef int i
    vstore_bytes(values, inputs)
    vstore_bytes(lanes, <vint>(<vint16>sums * <vint16>factors))
    for i in range(ROWS_PER_VECTOR):
        corrections[i] = lanes[4 * i]


cdef inline vint _flag_excess(vint half_squares, index_t limit) noexcept nogil:
    return <vint>(<vint16>vsplat_int(limit * 0x10001) - <vint16>half_squares) & vsplat_int(<int32_t>0x80008000)


cdef inline vint _pack_rows(TileBlock* block, vint* half_squares, int row, vint inputs, const SmallKBlockParams* params,
                            const bint is_centered) noexcept nogil:
    """Pack one vector of `inputs` from `row` on. Return nonzero in a lane of each row that exceeds the bound."""
    cdef vint magnitudes = inputs, flags = vsplat_int(0), clipped, centered
    if is_centered:
        clipped = vmin_bytes(vmax_bytes(inputs, vsplat_byte(max(params.center - 127, 0))),
                             vsplat_byte(min(params.center + 127, 255)))
        centered = vadd_bytes(clipped, vsplat_byte(-params.center))
        magnitudes = vabs_bytes(centered)
        # The byte multiply-add cannot saturate if both inputs of a pair, and their sum, fit int8.
        flags = <vint>(<vint16>vdot_bytes(vsplat_byte(1), centered) + 128) & vsplat_int(<int32_t>0xff00ff00)
        flags = flags | clipped ^ inputs
        _store_rows(block.values[row], block.corrections + row, centered, params)
    half_squares[0] = _sum_k_groups(vdot_bytes(magnitudes, magnitudes >> 1 & vsplat_byte(127)))
    return flags | _flag_excess(half_squares[0], params.max_half_square_sum)


cdef inline int _find_nonzero_lanes(vint flags) noexcept nogil:
    return vmask_bits(vless(vsplat(0), vabs(vto_float(flags))))


cdef inline void _split_rows(PackedTiles* tiles, TileBlock* block, index_t block_index, int row, vint inputs,
                             int exceeding_lanes, const SmallKBlockParams* params) noexcept nogil:
    """Split each row of `inputs` that has `exceeding_lanes` into its low nibbles and a residual."""
    cdef vint low = vadd_bytes(inputs & vsplat_byte(15), vsplat_byte(-(params.center & 15)))
    cdef vint high = vadd_bytes(inputs >> 4 & vsplat_byte(15), vsplat_byte(-(params.center >> 4)))
    cdef TileBlock low_rows, high_rows
    cdef TileResidual* residual
    cdef int i
    _store_rows(low_rows.values[0], low_rows.corrections, low, params)
    _store_rows(high_rows.values[0], high_rows.corrections, high, params)
    for i in range(ROWS_PER_VECTOR):
        if exceeding_lanes >> 4 * i & 15:
            residual = tiles.residuals + tiles.residual_count
            memcpy(block.values[row + i], low_rows.values[i], BLOCK_DEPTH)
            memcpy(residual.values, high_rows.values[i], BLOCK_DEPTH)
            block.corrections[row + i], residual.correction = low_rows.corrections[i], high_rows.corrections[i]
            residual.tile, residual.row, residual.block = block - block_index, row + i, block_index
            tiles.residual_count += 1


cdef inline bint _pack_block(PackedTiles* tiles, TileBlock* block, index_t index, vint* half_squares,
                             const SmallKBlockParams* params, const bint is_centered) noexcept nogil:
    """Pack block `index` of a tile in place, and compute its `half_squares`. Return whether it has no residuals."""
    cdef vint[VECTORS_PER_BLOCK] inputs, flags
    cdef vint any_flags = vsplat_int(0)
    cdef int i
    block.is_merged = False
    for i in range(VECTORS_PER_BLOCK):
        inputs[i] = vload_bytes(block.values[i * ROWS_PER_VECTOR])
        flags[i] = _pack_rows(block, half_squares + i, i * ROWS_PER_VECTOR, inputs[i], params, is_centered)
        any_flags = any_flags | flags[i]
    if not _find_nonzero_lanes(any_flags):
        return True
    for i in range(VECTORS_PER_BLOCK):
        _split_rows(tiles, block, index, i * ROWS_PER_VECTOR, inputs[i], _find_nonzero_lanes(flags[i]), params)
    return False


cdef inline void _try_merging(TileBlock* block, const vint* first_squares, const vint* second_squares, index_t limit,
                              const bint is_centered) noexcept nogil:
    """Merge `block` with the next one if the sums of their half squares are within `limit`."""
    cdef vint flags = vsplat_int(0)
    cdef int i
    for i in range(VECTORS_PER_BLOCK):
        flags = flags | _flag_excess(vadd_int16(first_squares[i], second_squares[i]), limit)
    block.is_merged = not _find_nonzero_lanes(flags)
    cdef uint16_t mask = -block.is_merged  # A branch would be unpredictable.
    for i in range(2 * PACKED_TILE_ROWS if is_centered else 0):
        (<uint16_t*>block.corrections)[i] += (<uint16_t*>block[1].corrections)[i] & mask


cdef inline bint _pack_blocks(PackedTiles* tiles, TileBlock* block, const bint is_centered) noexcept nogil:
    """Pack the gathered tiles from `block` on. Return False if there are too many residuals."""
    cdef SmallKBlockParams params = tiles.params  # A local copy, which byte stores cannot alias.
    cdef index_t spare_count = (<TileBlock*>tiles.residuals - tiles.blocks) // 8, index = 0
    cdef vint[VECTORS_PER_BLOCK] half_squares, previous_squares
    cdef bint is_whole, is_previous_whole = False
    cdef int i
    while block < tiles.end:
        is_whole = _pack_block(tiles, block, index, half_squares, &params, is_centered)
        # The limit grows to 9/8 residuals per block, so that an attempt that will fail does so early.
        if not is_whole and tiles.residual_count > spare_count + (block + 1 - tiles.blocks):
            return False
        if index & 1 and is_whole and is_previous_whole:
            _try_merging(block - 1, previous_squares, half_squares, params.max_merged_sum, is_centered)
        for i in range(VECTORS_PER_BLOCK):
            previous_squares[i] = half_squares[i]
        block, index, is_previous_whole = block + 1, index + 1 if index + 1 < tiles.block_count else 0, is_whole
    tiles.residuals[tiles.residual_count].tile = NULL
    return True


cdef bint pack_tiles(PackedTiles* tiles, const uint8_t* x, const index_t* row_offsets, index_t row_stride,
                     index_t row_count) noexcept nogil:
    cdef TileBlock* first_block = tiles.end
    cdef const uint8_t* rows[PACKED_TILE_ROWS]
    cdef index_t tile, row
    cdef int i
    if not HAS_INT16_DOT:
        return False
    for tile in range((row_count + PACKED_TILE_ROWS - 1) // PACKED_TILE_ROWS):
        for i in range(PACKED_TILE_ROWS):
            row = min(tile * PACKED_TILE_ROWS + i, row_count - 1)
            rows[i] = x + (row_offsets[row] if row_offsets else row * row_stride)
        _gather_tile(tiles.end, rows, 4 * tiles.k_group_count, tiles.params.center)
        tiles.end += tiles.block_count
        if (tile + 1) * PACKED_TILE_ROWS < row_count and tiles.end - first_block < GATHERED_BLOCKS:
            continue
        if not (_pack_blocks(tiles, first_block, True) if tiles.params.center
                else _pack_blocks(tiles, first_block, False)):
            return False
        first_block = tiles.end
    return True


cdef void load_block_panel(BlockPanel* block_panel, const PackedTiles* tiles, const QuantizedPanel* panel,
                           const index_t* k_offsets, bint uses_magic_bias) noexcept nogil:
    cdef int vectors = get_max_panel_width() // LANES, i, j
    cdef KGroupList k_groups = get_k_groups(panel, k_offsets, vectors)
    cdef vint offsets = vsplat_byte(tiles.params.weight_offset), weights
    cdef vint[MAX_VECTORS] column_sums
    cdef ChannelParams channel_params
    cdef vint* converted
    cdef index_t k
    if not HAS_INT16_DOT:
        return
    for k in range(4 * tiles.block_count * vectors):
        block_panel.weights[k] = offsets
    for j in range(vectors):
        column_sums[j] = vsplat_int(0)
    for k in range(k_groups.count):  # This restores the order of K, and adds each extra K group to its regular one.
        converted = block_panel.weights + (k_groups.k_offsets[k] >> 2) * vectors
        for j in range(vectors):
            weights = vload_bytes(k_groups.weights + (k * vectors + j) * BYTE_LANES)
            converted[j] = vadd_bytes(converted[j], weights)
            column_sums[j] = vdot_via_int16(column_sums[j], vsplat_byte(1), weights)
    load_channel_params(&channel_params, panel.packed + BIAS_ROW * vectors * BYTE_LANES,
                        panel.packed + SCALE_ROW * vectors * BYTE_LANES, vectors, uses_magic_bias)
    for i in range(PACKED_TILE_ROWS):
        for j in range(vectors):
            block_panel.biases[i * vectors + j] = (channel_params.biases[j]
                                                   + column_sums[j] * vsplat_int(tiles.params.center))
    block_panel.last_block_weights = block_panel.weights + 4 * (tiles.block_count - 1) * vectors
    block_panel.halved_block_weights = block_panel.last_block_weights if tiles.k_group_count % 4 in (1, 2) else NULL
    block_panel.cursor = TileCursor(tiles.blocks, tiles.residuals, k_groups.prefetch_address)
    # Merged blocks share one prefetch.
    block_panel.prefetch_stride = min(2 * (k_groups.prefetch_address - panel.packed) // (tiles.end - tiles.blocks), 64)


cdef inline void _multiply_tiles(const QuantizedPanel* panel, BlockPanel* block_panel, index_t tile_count,
                                 const bint uses_magic_bias, const bint is_centered) noexcept nogil:
    cdef int vectors = get_max_panel_width() // LANES
    cdef vint[PACKED_TILE_ROWS * MAX_VECTORS] accumulators
    cdef RequantizationParams requantization = panel.requantization[0]
    cdef index_t stride = panel.out_stride, tile
    cdef char* out = panel.out
    cdef TileCursor cursor = block_panel.cursor
    cdef ChannelParams channel_params
    load_header(&channel_params, panel.packed, vectors, uses_magic_bias)
    for tile in range(tile_count):
        compute_block_tile(accumulators, block_panel, &cursor, PACKED_TILE_ROWS, is_centered)
        store_quantized(accumulators, &channel_params, &requantization, out + tile * PACKED_TILE_ROWS * stride, stride,
                        vectors * LANES, PACKED_TILE_ROWS, vectors)


cdef index_t multiply_small_k_blocks(const QuantizedPanel* panel, const PackedTiles* tiles, const index_t* k_offsets,
                                     index_t rows) noexcept nogil:
    cdef bint uses_magic_bias = can_use_magic_bias(panel.requantization)
    cdef index_t tile_count = rows // PACKED_TILE_ROWS
    cdef BlockPanel block_panel
    if not HAS_INT16_DOT:
        return 0
    load_block_panel(&block_panel, tiles, panel, k_offsets, uses_magic_bias)
    if uses_magic_bias and tiles.params.center:
        _multiply_tiles(panel, &block_panel, tile_count, True, True)
    elif uses_magic_bias:
        _multiply_tiles(panel, &block_panel, tile_count, True, False)
    elif tiles.params.center:
        _multiply_tiles(panel, &block_panel, tile_count, False, True)
    else:
        _multiply_tiles(panel, &block_panel, tile_count, False, False)
    return tile_count * PACKED_TILE_ROWS
