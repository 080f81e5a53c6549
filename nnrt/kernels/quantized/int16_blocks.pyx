"""An exact quantized GEMM that widens its int16 sums once per block of four K groups, for x86 without VNNI.

An int16 lane sums eight products: two from each K group of a block. By the Cauchy-Schwarz inequality, that sum is at
most the norm of its inputs times the norm of its weights. `prepare_panels` finds the maximum weight norm of each
block, and packing the inputs checks the bound. An input block that exceeds it is split into parts that do not: one
stays in the row, and the others are residuals, which are multiplied separately.

If there are too many residuals, the blocks are halved: K groups 0 and 2 share an int16, as do 1 and 3. If there are
still too many, each input row becomes two, of its high and its low nibbles, which no weights can overflow. Conversely,
consecutive blocks are merged, and widened together, where their bounds over all rows add up to less than the limit.

The byte multiply-add takes one unsigned and one signed operand. Inputs whose zero point is near 0 are the unsigned one.
Others are centered, so that their norms are small, and the weights are offset by 128 instead.
"""

from libc.math cimport INFINITY, sqrtf
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.quantized.microkernel cimport (
    HEADER_ROWS, MAX_VECTORS, QuantizedPanel, get_max_panel_width, store_panel_sums,
)
from nnrt.kernels.simd.functions cimport vabs
from nnrt.kernels.simd.vector cimport (
    LANES, prefetch, vbits, vfloat, vfrom_bits, vint, vlane_indices, vless, vload, vmask, vmask_bits, vmax, vmax_int,
    vselect, vsplat, vsplat_int, vstore, vto_float,
)
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_INT16_DOT, count_chunks, vabs_bytes, vadd_bytes, vdot_bytes, vdot_int16, vdot_via_int16, vint16,
    vless_bytes, vload_bytes, vones_int16, vpack_to_uint8, vpermute, vsplat_byte, vstore_bytes, vsum_int,
    vzip_high_bytes, vzip_low_bytes,
)

cdef enum:
    TILE_ROWS = 6
    BLOCKS_PER_VECTOR = BYTE_LANES // BLOCK_DEPTH
    MAX_BLOCK_SUM = 32760  # Leaves a margin for rounding the bound to float32.
    # With more residuals, the next method is faster.
    WHOLE_BLOCKS_PER_RESIDUAL = 5
    HALVED_BLOCKS_PER_RESIDUAL = 3
    MIN_MERGED_BLOCKS = 16  # Layers with a smaller K seldom have bounds to spare.
    RETRY_INTERVAL = 4  # Blocks of rows resemble their predecessors, so a method that failed is skipped for this many.


# One vector of bytes as int16. Each 128 bits of `low` hold K groups 0 and 1 of a block, and those of `high` the others.
cdef struct WideBlocks:
    vint low
    vint high


cdef inline WideBlocks _make_blocks(vint low, vint high) noexcept nogil:
    cdef WideBlocks blocks
    blocks.low, blocks.high = low, high  # For a struct literal, Cython emits a conversion of vint to Python.
    return blocks


cdef inline vint _sum_parts(vint sums, const int part_count) noexcept nogil:
    """Convert the sums for the four int16 of a halved block to those of a whole block, if `part_count` is 1."""
    return sums + vpermute(sums, vlane_indices() ^ vsplat_int(2)) if part_count == 1 else sums


cdef inline vint _sum_values(WideBlocks blocks) noexcept nogil:
    return vdot_int16(<vint>(<vint16>blocks.low + <vint16>blocks.high), vones_int16())


cdef inline WideBlocks _widen_blocks(vint values) noexcept nogil:
    return _make_blocks(vzip_low_bytes(values, vsplat_int(0)), vzip_high_bytes(values, vsplat_int(0)))


cdef inline WideBlocks _subtract_blocks(WideBlocks a, WideBlocks b) noexcept nogil:
    return _make_blocks(<vint>(<vint16>a.low - <vint16>b.low), <vint>(<vint16>a.high - <vint16>b.high))


cdef inline vint _narrow_blocks(WideBlocks blocks) noexcept nogil:
    return vpack_to_uint8(blocks.low & vsplat_int(0xff00ff), blocks.high & vsplat_int(0xff00ff))


cdef inline void _add_squares(vint* sums, vint weights) noexcept nogil:
    """Add the squares of bytes 0 and 1 of each lane to `sums[0]`, and those of bytes 2 and 3 to `sums[1]`."""
    cdef vint magnitudes = vabs_bytes(weights)
    # The sums are negated, since 2 * 128**2 fits an int16 only then.
    cdef vint negated = vdot_bytes(magnitudes, vadd_bytes(~magnitudes, vsplat_byte(1)))
    sums[0] = sums[0] - (negated << 16 >> 16)
    sums[1] = sums[1] - (negated >> 16)


cdef inline void _measure_block(vint* maxima, const vint* k_groups) noexcept nogil:
    """Accumulate the maximum squared norms of the two int16 of a whole block, then of the four of a halved one."""
    cdef vint[4] squares
    cdef int i
    for i in range(4):
        squares[i] = vsplat_int(0)
    for i in range(4):
        _add_squares(squares + 2 * (i & 1), k_groups[i])
    for i in range(2):
        maxima[i] = vmax_int(maxima[i], squares[i] + squares[2 + i])
    for i in range(4):
        maxima[2 + i] = vmax_int(maxima[2 + i], squares[i])


cdef inline void _prepare_block(vint* maxima, char* weights, index_t k_group_count,
                                int32_t* column_sums) noexcept nogil:
    """Apply `prepare_panels` to one vector of columns of one block, which has `k_group_count` K groups or more."""
    cdef index_t row_bytes = 4 * get_max_panel_width()
    cdef vint[4] k_groups, negative_weights
    cdef vint sums = vload_bytes(column_sums) if column_sums else vsplat_int(0)
    cdef int i
    for i in range(4):
        k_groups[i] = vload_bytes(weights + i * row_bytes) if i < k_group_count else vsplat_int(0)
    if column_sums:
        for i in range(4):
            sums = vdot_via_int16(sums, vsplat_byte(1), k_groups[i])
            if i < k_group_count:
                vstore_bytes(weights + i * row_bytes, k_groups[i] ^ vsplat_byte(128))
        vstore_bytes(column_sums, sums)
    else:  # The inputs are not negative, so only the weights of one sign add up.
        for i in range(4):
            negative_weights[i] = k_groups[i] & vless_bytes(k_groups[i], vsplat_int(0))
            k_groups[i] = k_groups[i] ^ negative_weights[i]
        _measure_block(maxima, negative_weights)
    _measure_block(maxima, k_groups)


cdef void prepare_panels(char* packed, index_t panel_count, index_t panel_stride, index_t k_group_count,
                         float* squared_norms, int32_t* column_sums) noexcept nogil:
    cdef index_t width = get_max_panel_width(), norm_count = count_chunks(4 * k_group_count) * LANES, block, panel
    cdef vint[6] maxima
    cdef int32_t[6][LANES] lanes
    cdef int i, j
    if not HAS_INT16_DOT:
        return
    if column_sums:
        memset(column_sums, 0, 4 * panel_count * width)
    for block in range(norm_count >> 2):
        for i in range(6):
            maxima[i] = vsplat_int(0)
        for panel in range(panel_count if 4 * block < k_group_count else 0):
            for j in range(width // LANES):
                _prepare_block(maxima, packed + panel * panel_stride + (HEADER_ROWS + 4 * block) * 4 * width
                               + j * BYTE_LANES, k_group_count - 4 * block,
                               column_sums + panel * width + j * LANES if column_sums else NULL)
        for i in range(6):
            vstore_bytes(lanes[i], maxima[i])
            for j in range(1, LANES):
                lanes[i][0] = max(lanes[i][0], lanes[i][j])
        for i in range(4):
            squared_norms[4 * block + i] = lanes[i & 1][0]
            squared_norms[norm_count + 4 * block + i] = lanes[2 + i][0]


def prepare_constant_panels(size_t packed_address, index_t panel_count, index_t panel_stride, index_t k_group_count,
                            size_t norms_address, size_t sums_address):
    """Call `prepare_panels` on the arrays at these addresses. Typed memoryviews would double the compile time."""
    with nogil:
        prepare_panels(<char*>packed_address, panel_count, panel_stride, k_group_count, <float*>norms_address,
                       <int32_t*>sums_address)


cdef inline vint _flag_saturating_pairs(vint pairs) noexcept nogil:
    """Return nonzero where a centered input, or the sum of a pair, exceeds int8. Other pairs cannot saturate."""
    cdef vint sums = vdot_int16(pairs, vones_int16()) + vsplat_int(128)
    return (<vint>(<vint16>pairs + 128) | sums) & vsplat_int(<int32_t>0xff00ff00)


cdef inline vfloat _bound_products(WideBlocks blocks, vfloat squared_norms, const int part_count) noexcept nogil:
    """Return the square of the Cauchy-Schwarz bound, for weights without an offset."""
    cdef vint squares = vdot_int16(blocks.low, blocks.low) + vdot_int16(blocks.high, blocks.high)
    return vto_float(_sum_parts(squares, part_count)) * squared_norms


cdef inline vfloat _sum_offset_products(WideBlocks blocks, const int part_count) noexcept nogil:
    return vsplat(128) * vabs(vto_float(_sum_parts(_sum_values(blocks), part_count)))


cdef inline void _update_bounds(float* squared_bounds, WideBlocks blocks, vfloat squared_norms,
                                const bint is_centered) noexcept nogil:
    """Raise `squared_bounds` to at least the squares of the int16 sums of whole `blocks`."""
    cdef vfloat squares = _bound_products(blocks, squared_norms, 1), offsets = _sum_offset_products(blocks, 1)
    if is_centered:  # (a + b)**2 <= 2 * (a**2 + b**2) avoids a square root.
        squares = vsplat(2) * (squares + offsets * offsets)
    vstore(squared_bounds, vmax(vload(squared_bounds), squares))


cdef bint _merge_blocks(uint8_t* is_merged, const float* squared_bounds, index_t block_count) noexcept nogil:
    """Set `is_merged` from the four `squared_bounds` of each block. Return whether a quarter are merged."""
    cdef float bound, total = MAX_BLOCK_SUM
    cdef index_t block, merged_count = 0
    for block in range(block_count):
        bound = sqrtf(max(squared_bounds[4 * block], squared_bounds[4 * block + 1])) + 1  # 1 covers the rounding.
        is_merged[block] = total + bound <= MAX_BLOCK_SUM
        total, merged_count = total + bound if is_merged[block] else bound, merged_count + is_merged[block]
    is_merged[block_count] = False
    return 4 * merged_count >= block_count


cdef inline vfloat _compute_excess(WideBlocks blocks, vfloat squared_norms, const bint is_centered,
                                   const int part_count) noexcept nogil:
    """Return a positive value in each lane whose int16 sum could overflow for some column."""
    cdef vfloat squared_bound = _bound_products(blocks, squared_norms, part_count)
    cdef vfloat limit = vsplat(MAX_BLOCK_SUM)
    if not is_centered:
        return squared_bound - limit * limit
    limit = limit - _sum_offset_products(blocks, part_count)
    cdef vint is_saturating = _flag_saturating_pairs(blocks.low) | _flag_saturating_pairs(blocks.high)
    return vmax(squared_bound - limit * vabs(limit), vabs(vto_float(is_saturating)))


cdef inline vmask _select_exceeding_blocks(vfloat excess) noexcept nogil:
    """Return the mask of all lanes of the blocks that have a positive `excess` in any lane."""
    excess = vmax(excess, vfrom_bits(vpermute(vbits(excess), vlane_indices() ^ vsplat_int(1))))
    return vless(vsplat(0), vmax(excess, vfrom_bits(vpermute(vbits(excess), vlane_indices() ^ vsplat_int(2)))))


cdef inline vint _halve_selected(vint values, vmask mask) noexcept nogil:
    return vbits(vselect(mask, vfrom_bits(<vint>(<vint16>values >> 1)), vfrom_bits(values)))


cdef inline bint _split_blocks(PackedRows* packed_rows, WideBlocks remainder, vfloat squared_norms, index_t row,
                               index_t offset, const bint is_centered, const int part_count) noexcept nogil:
    """Store one vector of blocks as parts that satisfy the bound. Return False if there are too many residuals."""
    cdef uint8_t[BYTE_LANES] narrowed
    cdef WideBlocks part
    cdef Residual* residual
    cdef vmask mask
    cdef int pending_bits = 0, halved_bits, i
    while packed_rows.residual_count <= packed_rows.max_residual_count:
        part, halved_bits = remainder, 0
        while True:
            mask = _select_exceeding_blocks(_compute_excess(part, squared_norms, is_centered, part_count))
            if not vmask_bits(mask):
                break
            halved_bits |= vmask_bits(mask)
            part = _make_blocks(_halve_selected(part.low, mask), _halve_selected(part.high, mask))
        if not pending_bits:
            vstore_bytes(packed_rows.values + row * packed_rows.row_bytes + offset, _narrow_blocks(part))
        else:
            vstore_bytes(narrowed, _narrow_blocks(part))
            for i in range(BLOCKS_PER_VECTOR):
                residual = packed_rows.residuals + packed_rows.residual_count
                memcpy(residual.values, narrowed + i * BLOCK_DEPTH, BLOCK_DEPTH)
                residual.row, residual.block = row, offset // BLOCK_DEPTH + i
                packed_rows.residual_count += pending_bits >> 4 * i & 1
        if not halved_bits:
            return True
        remainder, pending_bits = _subtract_blocks(remainder, part), halved_bits
    return False


cdef inline void _gather_row(uint8_t* values, index_t row_bytes, const QuantizedPanel* panel, index_t row,
                             int32_t center) noexcept nogil:
    """Concatenate the segments of a row, and pad it with `center`."""
    cdef index_t length = 4 * panel.k_group_count, segment, i
    cdef const uint8_t* start = panel.x + panel.row_offsets[row]
    cdef const index_t* segment_offsets = panel.segment_offsets
    cdef const uint8_t* x
    vstore_bytes(values + row_bytes - BYTE_LANES, vsplat_byte(center))
    for segment in range(panel.segment_count):
        x = start + segment_offsets[segment]
        if length >= 16:
            for i in range((length - 1) >> 4):
                memcpy(values + 16 * i, x + 16 * i, 16)
            memcpy(values + length - 16, x + length - 16, 16)
        elif length >= 8:
            memcpy(values, x, 8)
            memcpy(values + length - 8, x + length - 8, 8)
        else:
            memcpy(values, x, 4)
        values += length


cdef inline bint _try_packing(PackedRows* packed_rows, const QuantizedPanel* panel, const bint is_centered,
                              const int part_count) noexcept nogil:
    """Pack the rows, and return False if they need too many residuals."""
    cdef index_t rows = packed_rows.row_count, row_bytes = packed_rows.row_bytes, gathered_count = 0, row, offset
    cdef const float* squared_norms = packed_rows.params.squared_norms + (part_count - 1) * (row_bytes >> 2)
    cdef bint is_gathered = 4 * panel.k_group_count != row_bytes
    cdef index_t row_budget = row_bytes // BLOCK_DEPTH * 256 // (
        WHOLE_BLOCKS_PER_RESIDUAL if part_count == 1 else HALVED_BLOCKS_PER_RESIDUAL
    )
    cdef const uint8_t* x
    cdef uint8_t* values
    cdef WideBlocks blocks
    cdef vfloat norms, excess
    cdef float* bounds
    cdef vint centers, sums
    cdef float[4 * MAX_MERGED_BLOCKS] squared_bounds
    cdef index_t block_count = (panel.k_group_count * panel.segment_count + 3) >> 2
    cdef bint may_merge = part_count == 1 and rows >= TILE_ROWS
    may_merge &= MIN_MERGED_BLOCKS <= block_count <= MAX_MERGED_BLOCKS
    if may_merge:
        memset(squared_bounds, 0, row_bytes)
    packed_rows.residual_count = 0
    for row in range(rows):
        # Gathering two rows ahead avoids loads that span recent stores.
        while is_gathered and gathered_count < min(row + 3, rows):
            _gather_row(packed_rows.values + gathered_count * row_bytes, row_bytes, panel, gathered_count,
                        packed_rows.centers[gathered_count])
            gathered_count += 1
        # The limit grows from a quarter of the budget, so that an attempt that will fail does so early.
        packed_rows.max_residual_count = row_budget * (rows + 3 * (row + 1)) >> 10
        values = packed_rows.values + row * row_bytes
        x = values if is_gathered else panel.x + panel.row_offsets[row] + panel.segment_offsets[0]
        centers = vsplat_int(packed_rows.centers[row] * 0x10001)
        sums, offset = vsplat_int(0), 0
        while offset < row_bytes:
            blocks = _widen_blocks(vload_bytes(x + offset))
            if is_centered:
                blocks = _subtract_blocks(blocks, _make_blocks(centers, centers))
                sums = sums + _sum_values(blocks)
            norms = vload(squared_norms + (offset >> 2))
            excess = _compute_excess(blocks, norms, is_centered, part_count)
            if may_merge:
                _update_bounds(&squared_bounds[offset >> 2], blocks, norms, is_centered)
            if not vmask_bits(vless(vsplat(0), excess)):
                vstore_bytes(values + offset, _narrow_blocks(blocks) if is_centered else vload_bytes(x + offset))
            elif not _split_blocks(packed_rows, blocks, norms, row, offset, is_centered, part_count):
                return False
            elif may_merge:  # A block that was split is not merged.
                bounds = &squared_bounds[offset >> 2]
                vstore(bounds, vselect(_select_exceeding_blocks(excess), vsplat(INFINITY), vload(bounds)))
            offset += BYTE_LANES
        if is_centered:
            packed_rows.row_corrections[row] = -128 * vsum_int(sums)
        if may_merge and row == 2 * TILE_ROWS:  # The bounds only grow, so stop early if they are too large.
            may_merge = _merge_blocks(packed_rows.is_merged, squared_bounds, block_count)
    packed_rows.has_merged_blocks = may_merge and _merge_blocks(packed_rows.is_merged, squared_bounds, block_count)
    return True


cdef void _pack_nibbles(PackedRows* packed_rows, const QuantizedPanel* panel) noexcept nogil:
    """Pack each row as a row of its high nibbles and then one of its low nibbles."""
    cdef index_t row_bytes = packed_rows.row_bytes, row, vector
    cdef vint[2] sums
    cdef vint loaded, nibbles
    cdef uint8_t* values
    cdef int i
    for row in range(packed_rows.row_count):
        _gather_row(packed_rows.values + 2 * row * row_bytes, row_bytes, panel, row, 0)
    for row in range(packed_rows.row_count):
        sums[0] = sums[1] = vsplat_int(0)
        for vector in range(row_bytes // BYTE_LANES):
            values = packed_rows.values + 2 * row * row_bytes + vector * BYTE_LANES
            loaded = vload_bytes(values)
            for i in range(2):
                nibbles = loaded >> 4 * (1 - i) & vsplat_byte(15)
                vstore_bytes(values + i * row_bytes, nibbles)
                sums[i] = vdot_via_int16(sums[i], nibbles, vsplat_byte(-128))
        for i in range(2):
            packed_rows.centers[2 * row + i], packed_rows.row_corrections[2 * row + i] = 0, vsum_int(sums[i])
    packed_rows.row_count, packed_rows.residual_count = 2 * packed_rows.row_count, 0


cdef void pack_input_rows(PackedRows* packed_rows, const QuantizedPanel* panel, index_t rows) noexcept nogil:
    cdef const Int16BlockParams* params = &packed_rows.params
    cdef bint is_centered = params.column_sums != NULL
    cdef index_t row
    if not HAS_INT16_DOT:
        return
    packed_rows.row_count, packed_rows.has_merged_blocks = rows, False
    packed_rows.row_bytes = (4 * panel.k_group_count * panel.segment_count + BYTE_LANES - 1) & -BYTE_LANES
    packed_rows.residuals = <Residual*>(packed_rows.values + rows * packed_rows.row_bytes)
    for row in range(rows):
        packed_rows.centers[row] = panel.zero_points[row] & 255 if panel.zero_points else params.zero_point
        packed_rows.centers[row] *= is_centered
    if packed_rows.call_count % RETRY_INTERVAL == 0:
        packed_rows.method = WHOLE_BLOCKS
    packed_rows.call_count += 1
    if packed_rows.method == WHOLE_BLOCKS:
        if _try_packing(packed_rows, panel, True, 1) if is_centered else _try_packing(packed_rows, panel, False, 1):
            return
        # The halved blocks of a single row would be bound by the latency of their sums.
        packed_rows.method = HALVED_BLOCKS if rows > 1 else NIBBLE_ROWS
    if packed_rows.method == HALVED_BLOCKS:
        if _try_packing(packed_rows, panel, True, 2) if is_centered else _try_packing(packed_rows, panel, False, 2):
            return
        packed_rows.method = NIBBLE_ROWS
    _pack_nibbles(packed_rows, panel)


cdef inline void _multiply_block(vint* sums, const vint* addends, const uint8_t* x, index_t row_bytes,
                                 const char* weights, const int rows, const bint is_centered,
                                 const int part_count) noexcept nogil:
    """Set `sums` to `addends` plus the product of one block."""
    cdef vint[TILE_ROWS * MAX_VECTORS] int16_sums
    accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 0, True, rows, is_centered)
    accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 2, False, rows, is_centered)
    if part_count == 2:
        widen_int16_sums(sums, addends, int16_sums, rows)
        addends = sums
    accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 1, part_count == 2, rows, is_centered)
    accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 3, False, rows, is_centered)
    widen_int16_sums(sums, addends, int16_sums, rows)


cdef inline void _multiply_merged_blocks(vint* sums, const vint* addends, const uint8_t* x, index_t row_bytes,
                                         const char* weights, const char* end, const uint8_t* is_merged,
                                         index_t prefetch_offset, const bint is_centered) noexcept nogil:
    """Set the `sums` of a full tile to `addends` plus the products of the blocks from `weights` to `end`."""
    cdef vint[TILE_ROWS * MAX_VECTORS] int16_sums
    while weights < end:
        accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 0, True, TILE_ROWS, is_centered)
        while True:
            prefetch(weights + prefetch_offset)
            accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 1, False, TILE_ROWS, is_centered)
            accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 2, False, TILE_ROWS, is_centered)
            accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 3, False, TILE_ROWS, is_centered)
            weights, x, is_merged = weights + BLOCK_DEPTH * get_max_panel_width(), x + BLOCK_DEPTH, is_merged + 1
            if not is_merged[0]:
                break
            accumulate_int16_k_group(int16_sums, x, row_bytes, weights, 0, False, TILE_ROWS, is_centered)
        widen_int16_sums(sums, addends, int16_sums, TILE_ROWS)
        addends = sums


cdef inline index_t _multiply_tiles(vint* sums, const QuantizedPanel* panel, const PackedRows* packed_rows,
                                    const int32_t* column_sums, index_t row, const int rows, const bint is_centered,
                                    const int part_count) noexcept nogil:
    """Compute as many tiles of `rows` rows as fit from `row` on, and return the first remaining row."""
    cdef int vectors = get_max_panel_width() // LANES, i, j
    cdef index_t block_bytes = 4 * vectors * BYTE_LANES, row_bytes = packed_rows.row_bytes
    cdef const char* start = panel.packed + HEADER_ROWS * vectors * BYTE_LANES
    cdef const char* end = start + ((panel.k_group_count * panel.segment_count + 3) >> 2) * block_bytes
    cdef const char* prefetch_address = end
    cdef index_t prefetch_stride = min(block_bytes * TILE_ROWS // packed_rows.row_count + 8, <index_t>64)
    cdef vint[TILE_ROWS * MAX_VECTORS] initial_sums
    cdef const vint* addends
    cdef const char* weights
    cdef const uint8_t* x
    for i in range(rows * vectors):
        initial_sums[i] = vsplat_int(0)
    while row + rows <= packed_rows.row_count:
        for i in range(rows if is_centered else 0):
            for j in range(vectors):
                initial_sums[i * vectors + j] = (
                    vload_bytes(column_sums + j * LANES) * vsplat_int(packed_rows.centers[row + i])
                    + vsplat_int(packed_rows.row_corrections[row + i])
                )
        addends, weights, x = initial_sums, start, packed_rows.values + row * row_bytes
        if rows == TILE_ROWS and part_count == 1 and packed_rows.has_merged_blocks:
            # Successive tiles prefetch different cache lines of each block of the next panel.
            _multiply_merged_blocks(sums + row * vectors, addends, x, row_bytes, start, end, packed_rows.is_merged,
                                    end - start + row // rows * 64 % block_bytes, is_centered)
            weights = end
        while weights < end:
            if rows == TILE_ROWS:
                prefetch(prefetch_address)
                prefetch_address += prefetch_stride
            _multiply_block(sums + row * vectors, addends, x, row_bytes, weights, rows, is_centered, part_count)
            addends, weights, x = sums + row * vectors, weights + block_bytes, x + BLOCK_DEPTH
        row += rows
    return row


cdef inline void _multiply_rows(vint* sums, const QuantizedPanel* panel, const PackedRows* packed_rows,
                                const int32_t* column_sums, const bint is_centered,
                                const int part_count) noexcept nogil:
    cdef int vectors = get_max_panel_width() // LANES
    cdef const char* weights = panel.packed + HEADER_ROWS * vectors * BYTE_LANES
    cdef const Residual* residual = packed_rows.residuals
    cdef const Residual* end = residual + packed_rows.residual_count
    cdef vint* row_sums
    cdef index_t row = _multiply_tiles(sums, panel, packed_rows, column_sums, 0, TILE_ROWS, is_centered, part_count)
    row = _multiply_tiles(sums, panel, packed_rows, column_sums, row, 2, is_centered, part_count)
    _multiply_tiles(sums, panel, packed_rows, column_sums, row, 1, is_centered, part_count)
    while residual < end:
        row_sums = sums + <index_t>residual.row * vectors
        _multiply_block(row_sums, row_sums, residual.values, 0,
                        weights + <index_t>residual.block * 4 * vectors * BYTE_LANES, 1, is_centered, part_count)
        residual += 1


cdef void multiply_int16_blocks(const QuantizedPanel* panel, const PackedRows* packed_rows,
                                index_t column) noexcept nogil:
    cdef vint[2 * MAX_BLOCK_ROWS * MAX_VECTORS] sums
    cdef const int32_t* column_sums = packed_rows.params.column_sums
    cdef index_t rows = packed_rows.row_count, row
    cdef int vectors = get_max_panel_width() // LANES, j
    if not HAS_INT16_DOT:
        return
    if column_sums and packed_rows.method == HALVED_BLOCKS:
        _multiply_rows(sums, panel, packed_rows, column_sums + column, True, 2)
    elif column_sums:
        _multiply_rows(sums, panel, packed_rows, column_sums + column, True, 1)
    elif packed_rows.method == HALVED_BLOCKS:
        _multiply_rows(sums, panel, packed_rows, NULL, False, 2)
    else:
        _multiply_rows(sums, panel, packed_rows, NULL, False, 1)
    if packed_rows.method == NIBBLE_ROWS:
        rows >>= 1
        for row in range(rows):
            for j in range(vectors):
                sums[row * vectors + j] = (sums[2 * row * vectors + j] << 4) + sums[(2 * row + 1) * vectors + j]
    store_panel_sums(panel, sums, rows)
