"""Attention with an online softmax over blocks of keys, in memory that does not depend on the key count.

Each vector lane is one row, so scores and results are transposed and the softmax needs no horizontal reduction. A tile
of rows skips the keys that all of its rows exclude: those outside their ranges, and masked keys at the ends of them.
A row that this path cannot decide, such as a fully masked one or one that meets a NaN, is recomputed by rows.pyx.
"""

from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, NAN, expf, isnan
from libc.string cimport memcmp, memcpy, memset

from nnrt.kernels.abi cimport OK, Context, count_tasks, index_t
from nnrt.kernels.attention.rows cimport (
    KEY_RANGES, KEYS, MASK, MAX_STREAMED_ROWS, OUT, QUERIES, VALUES, Head, OnlineAttentionParams, Row,
    attend_to_few_rows, attend_to_row, compute_weight, get_vector, locate_head, locate_row, prefetch_vectors,
)
from nnrt.kernels.gemm.grid cimport AxisPartition, Grid, get_even_block_size, parallelize_grid
from nnrt.kernels.gemm.microkernel cimport add_outer_product, init_accumulators, round_up_to_lanes
from nnrt.kernels.reduce.loops cimport load_lanes, store_lanes
from nnrt.kernels.simd.functions cimport vabs, vmax_across, vsum, vtanh
from nnrt.kernels.simd.shuffles cimport transpose_tile
from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vfloat, vfrom_bits, vlane, vless, vless_equal, vload, vmask_bits, vmax, vnot_equal, vselect, vsplat,
    vstore,
)

cdef enum:
    TILE_VECTORS = 3
    TILE_ROWS = TILE_VECTORS * LANES
    MICROKERNEL_ROWS = 4  # The keys, or the columns of the values, of one microkernel call.
    BLOCK_KEYS = 96
    BLOCK_TILES = 12      # The tiles that share one packed block of keys and values.
    MAX_SKIPPED_MASK = -9000  # Exporters mask with -10000 or less.
    UNDERFLOW_MARGIN = 128    # A score this far below the maximum has a weight of zero.

LIMITS = {"block_rows": BLOCK_TILES * TILE_ROWS, "tile_rows": TILE_ROWS, "block_keys": BLOCK_KEYS + LANES}


cdef struct KeyRange:
    index_t start
    index_t end

cdef struct Tile:
    Row rows[TILE_ROWS]  # Those from `row_count` on repeat the last one.
    index_t row_count
    KeyRange any_keys    # The keys that some row includes.
    KeyRange all_keys    # The keys that every row includes.
    bint has_one_mask_row
    float skipped_mask   # The largest mask value of a key that a row skips because of it, or NaN if there is none.
    float* queries       # (depth, TILE_ROWS), scaled.
    float* results       # (value_size, TILE_ROWS), not normalized.
    float max_scores[TILE_ROWS]
    float totals[TILE_ROWS]

cdef struct Block:
    index_t start
    float* keys    # Both have rows of whole vectors.
    float* values
    float* scores  # (BLOCK_KEYS, TILE_ROWS).
    bint prefetches_next


cdef inline index_t _count_vectors(const Tile* tile) noexcept nogil:
    return (tile.row_count + LANES - 1) // LANES


cdef inline void _load_transposed_rows(vfloat* block, const Row* rows, const int operand, index_t offset,
                                       index_t count) noexcept nogil:
    """Load `count` values from `offset` of the queries or masks of LANES rows, with one row in each lane."""
    cdef int i
    for i in range(LANES):
        block[i] = load_lanes((rows[i].mask if operand == MASK else rows[i].query) + offset, count)
    transpose_tile(block)


cdef inline bint _is_masked(const float* mask, vfloat* max_mask) noexcept nogil:
    cdef vfloat x = vload(mask)
    if vmask_bits(vless_equal(x, vsplat(MAX_SKIPPED_MASK))) != (1 << LANES) - 1:
        return False
    max_mask[0] = vmax(max_mask[0], x)
    return True


cdef void _trim_masked_keys(Tile* tile) noexcept nogil:
    """Remove whole vectors of masked keys from both ends of each row's range."""
    cdef vfloat max_mask = vsplat(-INFINITY)
    cdef Row* row
    cdef Row previous = tile.rows[0]
    cdef bint has_skipped = False
    cdef index_t i
    for i in range(tile.row_count):
        row = &tile.rows[i]
        if i and row.mask == previous.mask and row.start == previous.start and row.end == previous.end:
            row.start, row.end = tile.rows[i - 1].start, tile.rows[i - 1].end
            continue
        previous = row[0]
        while row.end - row.start > LANES and _is_masked(row.mask + row.end - LANES, &max_mask):
            row.end -= LANES
        while row.end - row.start > LANES and _is_masked(row.mask + row.start, &max_mask):
            row.start += LANES
        has_skipped |= row.end - row.start != previous.end - previous.start
    if has_skipped:
        tile.skipped_mask = vlane(vmax_across(max_mask), 0)


cdef void _prepare_tile(const OnlineAttentionParams* params, const Head* head, Tile* tile,
                        index_t first_row) noexcept nogil:
    cdef vfloat[LANES] block
    cdef index_t vector, k, i
    for i in range(tile.row_count):
        locate_row(&tile.rows[i], params, head, first_row + i)
    tile.skipped_mask = NAN
    if params.data[MASK]:
        _trim_masked_keys(tile)
    tile.any_keys, tile.all_keys = KeyRange(params.key_count, 0), KeyRange(0, params.key_count)
    tile.has_one_mask_row = True
    for i in range(TILE_ROWS):
        if i >= tile.row_count:
            tile.rows[i] = tile.rows[i - 1]
        tile.any_keys = KeyRange(min(tile.any_keys.start, tile.rows[i].start), max(tile.any_keys.end, tile.rows[i].end))
        tile.all_keys = KeyRange(max(tile.all_keys.start, tile.rows[i].start), min(tile.all_keys.end, tile.rows[i].end))
        tile.has_one_mask_row &= tile.rows[i].mask == tile.rows[0].mask
        tile.max_scores[i], tile.totals[i] = -FLT_MAX, 0
    for vector in range(_count_vectors(tile)):
        k = 0
        while k < params.depth:
            _load_transposed_rows(block, tile.rows + vector * LANES, QUERIES, k, min(params.depth - k, <index_t>LANES))
            for i in range(LANES):
                vstore(tile.queries + (k + i) * TILE_ROWS + vector * LANES, block[i] * vsplat(<float>params.scale))
            k += LANES
    memset(tile.results, 0, round_up_to_lanes(params.value_size) * TILE_ROWS * sizeof(float))


cdef void _pack_vectors(float* packed, const char* matrix, index_t stride, index_t start, index_t count,
                        index_t size) noexcept nogil:
    """Copy rows, whose byte `stride` could map them all to a few cache sets."""
    cdef const float* source
    cdef index_t row, k
    for row in range(start, start + count):
        source = <const float*>(matrix + row * stride)
        for k in range(size // LANES):
            vstore(packed + k * LANES, vload(source + k * LANES))
        if size % LANES:
            vstore(packed + (size & -LANES), load_lanes(source + (size & -LANES), size % LANES))
        packed += round_up_to_lanes(size)


cdef inline void _multiply_tile(vfloat* accumulators, const float* a, index_t row_stride, index_t depth_stride,
                                const float* b, index_t depth, const int vector_count) noexcept nogil:
    cdef vfloat[TILE_VECTORS] columns
    cdef const float* a_rows[MICROKERNEL_ROWS]
    cdef const float* b_end = b + depth * TILE_ROWS
    cdef index_t offset = 0
    cdef int i
    for i in range(MICROKERNEL_ROWS):
        a_rows[i] = a + i * row_stride
    init_accumulators(accumulators, NULL, MICROKERNEL_ROWS, vector_count)
    while b != b_end:
        for i in range(vector_count):
            columns[i] = vload(b + i * LANES)
        add_outer_product(accumulators, a_rows, offset, columns, MICROKERNEL_ROWS, vector_count)
        b, offset = b + TILE_ROWS, offset + depth_stride


cdef bint _has_nonzero_mask(const Tile* tile, index_t start, index_t count) noexcept nogil:
    """Whether the mask changes a score of `count` keys from `start`. A padding or causal mask mostly does not."""
    cdef index_t row, key
    cdef vfloat merged, x
    for row in range(1 if tile.has_one_mask_row else tile.row_count):
        merged, key = vsplat(0), 0
        while key < count:
            x = load_lanes(tile.rows[row].mask + start + key, min(count - key, <index_t>LANES))
            merged, key = vfrom_bits(vbits(merged) | vbits(x)), key + LANES
        if vmask_bits(vnot_equal(merged, vsplat(0))):
            return True
    return False


cdef void _adjust_scores(const OnlineAttentionParams* params, const Tile* tile, float* scores, index_t start,
                         index_t count, bint has_mask) noexcept nogil:
    """Apply the soft cap, the mask and the rows' ranges to the scores of `count` keys from `start`."""
    cdef vfloat[LANES] block
    cdef float[LANES] starts, ends
    cdef vfloat cap = vsplat(<float>params.softcap), inverse_cap = vsplat(<float>(1 / params.softcap)), index
    cdef const Row* rows
    cdef float* x
    cdef index_t vector, key, i
    for vector in range(_count_vectors(tile)):
        rows, x = tile.rows + vector * LANES, scores + vector * LANES
        for key in range(count if params.softcap else 0):
            vstore(x + key * TILE_ROWS, vtanh(vload(x + key * TILE_ROWS) * inverse_cap) * cap)
        if has_mask and tile.has_one_mask_row:
            for key in range(count):
                vstore(x + key * TILE_ROWS, vload(x + key * TILE_ROWS) + vsplat(rows.mask[start + key]))
        elif has_mask:
            key = 0
            while key < count:
                _load_transposed_rows(block, rows, MASK, start + key, min(count - key, <index_t>LANES))
                for i in range(LANES):
                    vstore(x + (key + i) * TILE_ROWS, vload(x + (key + i) * TILE_ROWS) + block[i])
                key += LANES
        if start < tile.all_keys.start or start + count > tile.all_keys.end:
            for i in range(LANES):
                starts[i], ends[i] = rows[i].start - start, rows[i].end - start
            index = vsplat(0)
            for key in range(count):
                vstore(
                    x + key * TILE_ROWS,
                    vselect(
                        vless_equal(vload(starts), index) & vless(index, vload(ends)), vload(x + key * TILE_ROWS),
                        vsplat(-INFINITY),
                    ),
                )
                index = index + vsplat(1)


cdef inline void _exponentiate_scores(Tile* tile, float* scores, index_t count, vfloat* factors,
                                      const int vector_count) noexcept nogil:
    """Turn the scores into weights, and store in `factors` what the new maximum scales the earlier ones by."""
    cdef vfloat[TILE_VECTORS] max_scores
    cdef vfloat total, weights
    cdef index_t key
    cdef int j
    for j in range(vector_count):
        max_scores[j] = vload(tile.max_scores + j * LANES)
    for key in range(count):
        for j in range(vector_count):
            max_scores[j] = vmax(vload(scores + key * TILE_ROWS + j * LANES), max_scores[j])
    for j in range(vector_count):
        factors[j], total = compute_weight(vload(tile.max_scores + j * LANES) - max_scores[j]), vsplat(0)
        for key in range(count):
            weights = compute_weight(vload(scores + key * TILE_ROWS + j * LANES) - max_scores[j])
            vstore(scores + key * TILE_ROWS + j * LANES, weights)
            total = total + weights
        vstore(tile.max_scores + j * LANES, max_scores[j])
        vstore(tile.totals + j * LANES, vload(tile.totals + j * LANES) * factors[j] + total)


cdef inline void _prefetch_keys(const OnlineAttentionParams* params, const Head* head, const int operand, index_t key,
                                index_t count) noexcept nogil:
    prefetch_vectors(
        <const char*>get_vector(params, head, operand, key), params.strides[operand],
        min(count, params.key_count - key), params.depth if operand == KEYS else params.value_size,
    )


cdef inline void _attend_to_block(const OnlineAttentionParams* params, const Head* head, Tile* tile, const Block* block,
                                  index_t start, index_t count, const int vector_count) noexcept nogil:
    cdef vfloat[MICROKERNEL_ROWS * TILE_VECTORS] accumulators
    cdef vfloat[TILE_VECTORS] factors
    cdef index_t key_stride = round_up_to_lanes(params.depth), value_stride = round_up_to_lanes(params.value_size)
    cdef index_t offset = start - block.start, index = 0, next_key = block.start + BLOCK_KEYS
    cdef index_t prefetch_count = BLOCK_KEYS * MICROKERNEL_ROWS // max(params.value_size, 1) + 1
    cdef float* out
    cdef int i, j
    while index < count:
        if block.prefetches_next:
            _prefetch_keys(params, head, KEYS, next_key + index, MICROKERNEL_ROWS)
        _multiply_tile(
            accumulators, block.keys + (offset + index) * key_stride, key_stride, 1, tile.queries, params.depth,
            vector_count,
        )
        for i in range(MICROKERNEL_ROWS):
            for j in range(vector_count):
                vstore(block.scores + (index + i) * TILE_ROWS + j * LANES, accumulators[i * vector_count + j])
        index += MICROKERNEL_ROWS
    cdef bint has_mask = params.data[MASK] and _has_nonzero_mask(tile, start, count)
    if has_mask or params.softcap or start < tile.all_keys.start or start + count > tile.all_keys.end:
        _adjust_scores(params, tile, block.scores, start, count, has_mask)
    _exponentiate_scores(tile, block.scores, count, factors, vector_count)
    index = 0
    while index < params.value_size:
        if block.prefetches_next:
            _prefetch_keys(params, head, VALUES, next_key, prefetch_count)
            next_key += prefetch_count
        _multiply_tile(
            accumulators, block.values + offset * value_stride + index, 1, value_stride, block.scores, count,
            vector_count,
        )
        for i in range(MICROKERNEL_ROWS):
            for j in range(vector_count):
                out = tile.results + (index + i) * TILE_ROWS + j * LANES
                vstore(out, vload(out) * factors[j] + accumulators[i * vector_count + j])
        index += MICROKERNEL_ROWS


cdef void _attend_to_tile(const OnlineAttentionParams* params, const Head* head, Tile* tile,
                          Block* block) noexcept nogil:
    cdef index_t start = max(block.start, tile.any_keys.start)
    cdef index_t count = min(block.start + BLOCK_KEYS, tile.any_keys.end) - start
    if count <= 0:
        return
    if tile.row_count > 2 * LANES:
        _attend_to_block(params, head, tile, block, start, count, 3)
    elif tile.row_count > LANES:
        _attend_to_block(params, head, tile, block, start, count, 2)
    else:
        _attend_to_block(params, head, tile, block, start, count, 1)
    block.prefetches_next = False


cdef float _bound_keys(const OnlineAttentionParams* params, const Head* head, index_t start, index_t end,
                       float initial) noexcept nogil:
    """Return the largest magnitude of `initial` and a range of keys, or NaN if it or a value is not finite."""
    cdef vfloat bound = vsplat(initial), zeros = bound * vsplat(0), key_zeros, x
    cdef index_t key, k
    for key in range(start, end):
        key_zeros, k = vsplat(0), 0
        while k < params.depth:
            x = load_lanes(get_vector(params, head, KEYS, key) + k, min(params.depth - k, <index_t>LANES))
            bound, key_zeros, k = vmax(bound, vabs(x)), key_zeros + x * vsplat(0), k + LANES
        k = 0
        while k < params.value_size:
            x = load_lanes(get_vector(params, head, VALUES, key) + k, min(params.value_size - k, <index_t>LANES))
            key_zeros, k = key_zeros + x * vsplat(0), k + LANES
        zeros = zeros + key_zeros
    return vlane(vmax_across(bound), 0) + vsum(zeros)


cdef int _find_wrongly_skipped_rows(const OnlineAttentionParams* params, const Tile* tile, index_t vector,
                                    float key_bound) noexcept nogil:
    """Return a bit for each row of `vector` in which a key that was skipped for its mask could have a weight."""
    cdef vfloat norm = vsplat(0)
    cdef index_t k
    for k in range(params.depth):
        norm = norm + vabs(vload(tile.queries + k * TILE_ROWS + vector * LANES))
    cdef vfloat bound = norm * vsplat(2 * key_bound) + vsplat(tile.skipped_mask) + vsplat(UNDERFLOW_MARGIN)
    return ~vmask_bits(vless(bound, vload(tile.max_scores + vector * LANES)))


cdef void _store_tile(const OnlineAttentionParams* params, const Head* head, Tile* tile, index_t first_row,
                      float key_bound, float* scratch) noexcept nogil:
    cdef vfloat[LANES] block
    cdef vfloat factor, zeros
    cdef float masked_score = <float>params.masked_score if params.masked_score > -FLT_MAX else -FLT_MAX
    cdef index_t vector, row, row_count, k, i
    cdef int undecided_rows
    for i in range(tile.row_count):
        if tile.rows[i].sink != -INFINITY:
            tile.totals[i] += expf(tile.rows[i].sink - tile.max_scores[i])
    for vector in range(_count_vectors(tile)):
        row = vector * LANES
        row_count, factor, k = min(tile.row_count - row, <index_t>LANES), vsplat(1) / vload(tile.totals + row), 0
        zeros = factor * vsplat(0)
        while k < params.value_size:
            for i in range(LANES):
                block[i] = vload(tile.results + (k + i) * TILE_ROWS + row) * factor
                zeros = zeros + block[i] * vsplat(0)
            transpose_tile(block)
            for i in range(LANES):
                if i < row_count:
                    store_lanes(tile.rows[row + i].out + k, block[i], min(params.value_size - k, <index_t>LANES))
            k += LANES
        undecided_rows = ~vmask_bits(vless(vsplat(masked_score), vload(tile.max_scores + row) + zeros))
        if not isnan(tile.skipped_mask):
            undecided_rows |= _find_wrongly_skipped_rows(params, tile, vector, key_bound)
        for i in range(row_count):
            if undecided_rows >> i & 1:
                attend_to_row(params, head, first_row + row + i, scratch)


cdef void _attend_to_rows(const OnlineAttentionParams* params, const Head* head, index_t first_row, index_t row_count,
                          float* scratch) noexcept nogil:
    """Compute up to BLOCK_TILES tiles. A row's result does not depend on the other tiles."""
    cdef index_t key_stride = round_up_to_lanes(params.depth), value_stride = round_up_to_lanes(params.value_size)
    cdef index_t tile_count = (row_count + TILE_ROWS - 1) // TILE_ROWS, i, count
    cdef KeyRange keys = KeyRange(params.key_count, 0)
    cdef Tile[BLOCK_TILES] tiles
    cdef Block block
    block.scores = scratch
    block.keys = block.scores + (BLOCK_KEYS + LANES) * TILE_ROWS
    block.values = block.keys + (BLOCK_KEYS + LANES) * key_stride
    scratch = block.values + (BLOCK_KEYS + LANES) * value_stride
    for i in range(tile_count):
        tiles[i].row_count = min(row_count - i * TILE_ROWS, <index_t>TILE_ROWS)
        tiles[i].queries = scratch + i * TILE_ROWS * (key_stride + value_stride)
        tiles[i].results = tiles[i].queries + TILE_ROWS * key_stride
        _prepare_tile(params, head, &tiles[i], first_row + i * TILE_ROWS)
        keys = KeyRange(min(keys.start, tiles[i].any_keys.start), max(keys.end, tiles[i].any_keys.end))
    block.start = keys.start // BLOCK_KEYS * BLOCK_KEYS
    while block.start < keys.end:
        count, block.prefetches_next = min(keys.end - block.start, <index_t>BLOCK_KEYS), True
        _pack_vectors(block.keys, head.data[KEYS], params.strides[KEYS], block.start, count, params.depth)
        _pack_vectors(block.values, head.data[VALUES], params.strides[VALUES], block.start, count, params.value_size)
        for i in reversed(range(tile_count)):
            _attend_to_tile(params, head, &tiles[i], &block)
        block.start += BLOCK_KEYS
    # Each tile's bound covers exactly the keys outside its `all_keys`. Under a causal mask, it extends the next one's.
    cdef float key_bound = 0
    keys = KeyRange(0, params.key_count)
    for i in reversed(range(tile_count)):
        if not isnan(tiles[i].skipped_mask):
            if tiles[i].all_keys.start < keys.start or tiles[i].all_keys.end > keys.end:
                keys, key_bound = KeyRange(0, params.key_count), 0
            key_bound = _bound_keys(params, head, keys.start, tiles[i].all_keys.start, key_bound)
            key_bound = _bound_keys(params, head, tiles[i].all_keys.end, keys.end, key_bound)
            keys = tiles[i].all_keys
        _store_tile(params, head, &tiles[i], first_row + i * TILE_ROWS, key_bound, block.keys)


cdef index_t _count_distinct_rows(const OnlineAttentionParams* params, const Head* head) noexcept nogil:
    """Return the row count without the last rows that repeat the one before, as compacted padding tokens do."""
    cdef index_t count = params.query_count
    if params.group_size > 1 or not params.data[MASK]:
        return count * params.group_size
    while count > 1 and (
        _repeats_previous_row(params, head, QUERIES, count - 1, params.depth * sizeof(float))
        and _repeats_previous_row(params, head, MASK, count - 1, params.key_count * sizeof(float))
        and _repeats_previous_row(params, head, KEY_RANGES, count - 1, 2 * sizeof(index_t))
    ):
        count -= 1
    return count


cdef inline bint _repeats_previous_row(const OnlineAttentionParams* params, const Head* head, const int operand,
                                       index_t row, size_t byte_count) noexcept nogil:
    return not params.strides[operand] or not memcmp(
        get_vector(params, head, operand, row), get_vector(params, head, operand, row - 1), byte_count
    )


cdef void _run_tiles(const void* arguments, index_t start, index_t end, index_t first_head, index_t end_head,
                     index_t thread) noexcept nogil:
    cdef const OnlineAttentionParams* params = <const OnlineAttentionParams*>arguments
    cdef index_t head_index, row, distinct_count, block_rows = get_even_block_size(
        end - start, BLOCK_TILES * TILE_ROWS, TILE_ROWS
    )
    cdef Head head
    for head_index in range(first_head, end_head):
        locate_head(&head, params, head_index)
        row, distinct_count = start, _count_distinct_rows(params, &head)
        while row < min(end, distinct_count):
            _attend_to_rows(
                params, &head, row, min(min(end, distinct_count) - row, block_rows),
                params.scratch + thread * params.scratch_floats,
            )
            row += block_rows
        for row in range(distinct_count, params.query_count if start < distinct_count <= end else 0):
            memcpy(
                <float*>get_vector(params, &head, OUT, row), get_vector(params, &head, OUT, distinct_count - 1),
                params.value_size * sizeof(float),
            )


cdef api int attention_online(const OnlineAttentionParams* params, Context* context) noexcept nogil:
    """Computes attention with an online softmax, skipping masked keys; chosen unless it has fused expressions."""
    cdef index_t row_count = params.query_count * params.group_size
    cdef Grid grid = Grid(
        _run_tiles, params, AxisPartition(row_count, TILE_ROWS, 1), AxisPartition(params.head_count, 1, 1)
    )
    cdef index_t estimated_ns = (
        params.head_count * row_count * (params.key_count + 8) * (params.depth + params.value_size + 16) // (6 * LANES)
    )
    if not row_count or not params.head_count:
        return OK
    if row_count <= MAX_STREAMED_ROWS:
        attend_to_few_rows(params, context)
    else:
        parallelize_grid(context, &grid, count_tasks(context, params.head_count * row_count, estimated_ns), False)
    return OK
