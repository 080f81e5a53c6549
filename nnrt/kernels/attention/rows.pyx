"""Attention by dot products, for few rows. Each key and value is read from memory once for all the rows of its head.

The keys are split into segments of fixed length, whose softmax states are merged in order, so that threads can share
one head. A key outside a row's range is never read for that row.
"""

from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, expf, isnan
from libc.string cimport memcpy, memset

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.gemm.microkernel cimport init_accumulators
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.reduce.loops cimport load_lanes, store_lanes
from nnrt.kernels.simd.functions cimport vmax_across, vsum, vtanh
from nnrt.kernels.simd.lanes cimport sum_vectors
from nnrt.kernels.simd.vector cimport (
    LANES, make_opaque, prefetch, vfloat, vlane, vload, vmaterialize, vmax, vprefix_mask, vselect, vsplat, vstore,
)

cdef enum:
    # One core reads several sequential streams faster than one, so a segment's quarters advance together.
    STREAM_COUNT = 4
    STEP_KEYS = 4          # The keys of each stream that stay in L1 while every block reads them.
    PREFETCH_DISTANCE = 4  # In keys of each stream.
    MIN_PREFETCHED_KEYS = 128
    BLOCK_ROWS = 3
    MAX_ITEM_ROWS = 32     # The rows of one work item, over all of its heads.
    SCORE_STRIDE = SEGMENT_KEYS + 16

LIMITS = {"streamed_rows": MAX_STREAMED_ROWS, "segment_keys": SEGMENT_KEYS, "state_header": STATE_HEADER}


# Up to BLOCK_ROWS rows that have the same keys in a segment, and share each load of a key or value.
cdef struct RowBlock:
    const Row* rows
    index_t row_count
    const char* keys
    const char* values
    index_t first_key
    index_t key_count
    float* scores  # SCORE_STRIDE apart.
    float* states

# The indices from `start` to `end` in each stream of a block's keys.
cdef struct KeySteps:
    index_t start
    index_t end
    index_t stream_count
    index_t stream_length


cdef void locate_head(Head* head, const OnlineAttentionParams* params, index_t head_index) noexcept nogil:
    cdef const index_t* axis = <const index_t*>(params + 1)
    cdef index_t index, i, _
    memcpy(head.data, params.data, sizeof(params.data))
    for _ in range(params.rank):
        index, head_index = head_index % axis[0], head_index // axis[0]
        for i in range(OPERAND_COUNT):
            head.data[i] += index * axis[1 + i]
        axis += 1 + OPERAND_COUNT


cdef void locate_row(Row* row, const OnlineAttentionParams* params, const Head* head, index_t row_index) noexcept nogil:
    cdef index_t query = row_index // params.group_size, member = row_index % params.group_size, i
    cdef char* data[OPERAND_COUNT]
    for i in range(OPERAND_COUNT):
        data[i] = head.data[i] + query * params.strides[i] + member * params.group_strides[i]
    row.query, row.mask, row.out = <const float*>data[QUERIES], <const float*>data[MASK], <float*>data[OUT]
    row.start, row.end, row.sink = 0, params.key_count, -INFINITY
    if params.data[KEY_RANGES]:
        row.end = min(max((<const index_t*>data[KEY_RANGES])[1], 0), params.key_count)
        row.start = min(max((<const index_t*>data[KEY_RANGES])[0], 0), row.end)
    if params.data[SINKS]:
        row.sink = (<const float*>data[SINKS])[0]


cdef inline bint _needs_prefetch(index_t stride, index_t size) noexcept nogil:
    """Software prefetching gains 15 to 50% for strided keys and values, and loses 10% for contiguous ones."""
    return stride != size * <index_t>sizeof(float)


cdef inline vfloat _load_shared(const float* data, index_t lane_count, const int row_count) noexcept nogil:
    """Load a vector that `row_count` rows use. The compiler would otherwise load it again for each."""
    return vmaterialize(load_lanes(data, lane_count)) if row_count > 1 else load_lanes(data, lane_count)


cdef inline void _accumulate_products(vfloat* accumulators, const float** keys, const Row* rows, index_t k,
                                      index_t lane_count, const int row_count) noexcept nogil:
    cdef vfloat[BLOCK_ROWS] queries
    cdef vfloat key
    cdef int i, stream
    for i in range(row_count):
        queries[i] = vmaterialize(load_lanes(rows[i].query + k, lane_count))
    for stream in range(STREAM_COUNT):
        key = _load_shared(keys[stream] + k, lane_count, row_count)
        for i in range(row_count):
            accumulators[i * STREAM_COUNT + stream] = accumulators[i * STREAM_COUNT + stream] + queries[i] * key


cdef inline void _score_rows(const OnlineAttentionParams* params, const RowBlock* block, index_t start, index_t end,
                             const int row_count) noexcept nogil:
    cdef vfloat[BLOCK_ROWS * STREAM_COUNT] accumulators
    cdef const float* keys[STREAM_COUNT]
    cdef index_t stride = params.strides[KEYS], depth = params.depth, last_key = block.key_count - 1, index, k
    cdef index_t stream_length = (last_key + STREAM_COUNT) // STREAM_COUNT
    cdef const Row* rows = block.rows
    cdef float* scores = block.scores
    cdef vfloat sums
    cdef int i, stream
    for index in range(start, min(end, stream_length)):
        for stream in range(STREAM_COUNT):
            keys[stream] = <const float*>(block.keys + min(stream * stream_length + index, last_key) * stride)
        init_accumulators(accumulators, NULL, row_count, STREAM_COUNT)
        k = 0
        while k + CACHE_LINE_FLOATS <= depth:
            for stream in range(STREAM_COUNT if _needs_prefetch(stride, depth) else 0):
                prefetch(<const char*>(keys[stream] + k) + PREFETCH_DISTANCE * stride)
            for i in range(CACHE_LINE_FLOATS // LANES):
                _accumulate_products(accumulators, keys, rows, k + i * LANES, LANES, row_count)
            k += CACHE_LINE_FLOATS
        while k < depth:
            _accumulate_products(accumulators, keys, rows, k, min(depth - k, <index_t>LANES), row_count)
            k += LANES
        for i in range(row_count):
            sums = sum_vectors(accumulators + i * STREAM_COUNT, STREAM_COUNT)
            for stream in range(STREAM_COUNT):
                scores[i * SCORE_STRIDE + stream * stream_length + index] = vlane(sums, stream)


cdef void _score_keys(const OnlineAttentionParams* params, const RowBlock* block, index_t start,
                      index_t end) noexcept nogil:
    """Store the dot products with the keys from index `start` to `end` of each stream."""
    if block.row_count == 3:
        _score_rows(params, block, start, end, 3)
    elif block.row_count == 2:
        _score_rows(params, block, start, end, 2)
    else:
        _score_rows(params, block, start, end, 1)


cdef void _exponentiate_scores(const OnlineAttentionParams* params, const float* mask, float* state, float* scores,
                               index_t count) noexcept nogil:
    """Turn a row's dot products into weights, and store their maximum score and their sum in `state`."""
    cdef vfloat scale = vsplat(<float>params.scale), cap = vsplat(<float>params.softcap), x
    cdef vfloat max_score = vsplat(-FLT_MAX), total = vsplat(0)
    cdef bint has_cap = params.softcap != 0
    cdef index_t key = 0
    while key < count:
        x = vload(scores + key) * scale
        if has_cap:
            x = vtanh(x / cap) * cap
        if mask:
            x = x + load_lanes(mask + key, min(count - key, <index_t>LANES))
        if count - key < LANES:
            x = vselect(vprefix_mask(count - key), x, vsplat(-INFINITY))
        vstore(scores + key, x)
        max_score, key = vmax(x, max_score), key + LANES
    max_score = vmax_across(max_score)
    for key in range((count + LANES - 1) // LANES):
        x = compute_weight(vload(scores + key * LANES) - max_score)
        vstore(scores + key * LANES, x)
        total = total + x
    state[0], state[1] = vlane(max_score, 0), vsum(total)


cdef inline void _accumulate_columns(float* out, index_t out_stride, const float* weights, const char* values,
                                     index_t stride, KeySteps steps, index_t lane_count, const int row_count,
                                     const int vector_count) noexcept nogil:
    cdef vfloat[BLOCK_ROWS * 4] accumulators
    cdef vfloat[BLOCK_ROWS] row_weights
    cdef vfloat x
    cdef const float* value
    cdef index_t index, stream, key
    cdef int i, j
    init_accumulators(accumulators, NULL, row_count, vector_count)
    for index in range(steps.start, steps.end):
        for stream in range(make_opaque(steps.stream_count)):  # Unrolling this loop would spill accumulators.
            key = stream * steps.stream_length + index
            value = <const float*>(values + key * stride)
            for i in range(row_count):
                row_weights[i] = vsplat(weights[i * SCORE_STRIDE + key])
            for j in range(vector_count):
                if j * LANES % CACHE_LINE_FLOATS == 0 and _needs_prefetch(stride, out_stride - STATE_HEADER):
                    prefetch(<const char*>(value + j * LANES) + PREFETCH_DISTANCE * stride)
                x = _load_shared(value + j * LANES, lane_count, row_count)
                for i in range(row_count):
                    accumulators[i * vector_count + j] = accumulators[i * vector_count + j] + row_weights[i] * x
    for i in range(row_count):
        for j in range(vector_count):
            x = load_lanes(out + i * out_stride + j * LANES, lane_count) + accumulators[i * vector_count + j]
            store_lanes(out + i * out_stride + j * LANES, x, lane_count)


cdef inline void _accumulate_rows(const OnlineAttentionParams* params, const char* values, const float* weights,
                                  float* out, KeySteps steps, const int row_count) noexcept nogil:
    cdef index_t stride = params.strides[VALUES], remaining = params.value_size, out_stride = STATE_HEADER + remaining
    cdef index_t count
    while remaining > 0:
        if row_count == 1 and remaining >= 8 * LANES:
            count = 8 * LANES
            _accumulate_columns(out, out_stride, weights, values, stride, steps, LANES, 1, 8)
        elif remaining >= 4 * LANES:
            count = 4 * LANES
            _accumulate_columns(out, out_stride, weights, values, stride, steps, LANES, row_count, 4)
        else:
            count = min(remaining, <index_t>LANES)
            _accumulate_columns(out, out_stride, weights, values, stride, steps, count, row_count, 1)
        out, values, remaining = out + count, values + count * sizeof(float), remaining - count


cdef void _accumulate_values(const OnlineAttentionParams* params, const char* values, const float* weights, float* out,
                             KeySteps steps, index_t row_count) noexcept nogil:
    """Add the weighted values of `steps` to rows of `out` that are one softmax state apart."""
    if row_count == 3:
        _accumulate_rows(params, values, weights, out, steps, 3)
    elif row_count == 2:
        _accumulate_rows(params, values, weights, out, steps, 2)
    else:
        _accumulate_rows(params, values, weights, out, steps, 1)


cdef inline void _prefetch_streams(const char* vectors, index_t stride, index_t count, index_t size) noexcept nogil:
    cdef index_t stream
    for stream in range(STREAM_COUNT if count >= MIN_PREFETCHED_KEYS else 0):
        prefetch_vectors(vectors + stream * (count // STREAM_COUNT) * stride, stride, PREFETCH_DISTANCE, size)


cdef void _attend_to_blocks(const OnlineAttentionParams* params, const RowBlock* blocks,
                            index_t block_count) noexcept nogil:
    """Store the softmax states of `blocks`, which advance together because their keys are the same or adjacent."""
    cdef index_t state_size = STATE_HEADER + params.value_size, max_count = 0, index = 0, length, row, i
    cdef const RowBlock* block
    cdef KeySteps steps
    for i in range(block_count):
        max_count = max(max_count, blocks[i].key_count)
    _prefetch_streams(blocks.keys, params.strides[KEYS], blocks.key_count, params.depth)
    while index * STREAM_COUNT < max_count:
        for i in range(block_count):
            _score_keys(params, &blocks[i], index, index + STEP_KEYS)
        index += STEP_KEYS
    _prefetch_streams(blocks.values, params.strides[VALUES], blocks.key_count, params.value_size)
    for i in range(block_count):
        block = &blocks[i]
        memset(block.states, 0, block.row_count * state_size * sizeof(float))
        for row in range(block.row_count):
            _exponentiate_scores(
                params, block.rows[row].mask + block.first_key if params.data[MASK] else NULL,
                block.states + row * state_size, block.scores + row * SCORE_STRIDE, block.key_count,
            )
    index = 0
    while index * STREAM_COUNT < max_count:
        for i in range(block_count):
            block, length = &blocks[i], blocks[i].key_count // STREAM_COUNT
            if index < length:
                steps = KeySteps(index, min(index + STEP_KEYS, length), STREAM_COUNT, length)
                _accumulate_values(
                    params, block.values, block.scores, block.states + STATE_HEADER, steps, block.row_count
                )
        index += STEP_KEYS
    for i in range(block_count):
        block = &blocks[i]
        steps = KeySteps(block.key_count & -STREAM_COUNT, block.key_count, 1, 0)
        if steps.start < steps.end:
            _accumulate_values(params, block.values, block.scores, block.states + STATE_HEADER, steps, block.row_count)


cdef index_t _split_into_blocks(const OnlineAttentionParams* params, const Head* head, RowBlock* blocks,
                                const Row* rows, index_t row_count, index_t first_key, float* scores,
                                float* states) noexcept nogil:
    """Describe `rows` over the segment from `first_key` in `blocks`, and return the number of those."""
    cdef index_t block_count = 0, start, count, i
    cdef RowBlock* block = NULL
    for i in range(row_count):
        start = max(rows[i].start, first_key)
        count = max(min(rows[i].end, first_key + SEGMENT_KEYS) - start, 0)
        if i and block.row_count < BLOCK_ROWS and block.first_key == start and block.key_count == count:
            block.row_count += 1
            continue
        block, block_count = &blocks[block_count], block_count + 1
        block[0] = RowBlock(
            rows + i, 1, <const char*>get_vector(params, head, KEYS, start),
            <const char*>get_vector(params, head, VALUES, start), start, count, scores + i * SCORE_STRIDE,
            states + i * (STATE_HEADER + params.value_size),
        )
    return block_count


cdef void _merge_state(float* state, const float* other, index_t value_size) noexcept nogil:
    cdef float max_score = max(state[0], other[0])
    cdef float weight = vlane(compute_weight(vsplat(state[0] - max_score)), 0)
    cdef float other_weight = vlane(compute_weight(vsplat(other[0] - max_score)), 0)
    cdef index_t i
    state[0] = max_score
    for i in range(1, STATE_HEADER + value_size):
        state[i] = state[i] * weight + other[i] * other_weight


cdef void _store_result(const OnlineAttentionParams* params, const Head* head, const Row* row,
                        const float* state) noexcept nogil:
    cdef float total = state[1] if row.start < row.end else 0, max_score = state[0] if total else -INFINITY
    cdef float factor, zero = 0
    cdef const char* values
    cdef index_t i
    if row.start == row.end or (max_score <= params.masked_score and not isnan(total)):
        memset(row.out, 0, params.value_size * sizeof(float))
    elif params.zeroes_nan_weights and not total > 0:
        memset(row.out, 0, params.value_size * sizeof(float))
        for i in range(row.start, row.end):  # A value that is not finite still reaches the result.
            values = <const char*>get_vector(params, head, VALUES, i)
            _accumulate_values(params, values, &zero, row.out, KeySteps(0, 1, 1, 0), 1)
    else:
        factor = <float>1 / (total if row.sink == -INFINITY else total + expf(row.sink - max_score))
        for i in range(params.value_size):
            row.out[i] = state[STATE_HEADER + i] * factor


cdef void attend_to_row(const OnlineAttentionParams* params, const Head* head, index_t row_index,
                        float* scratch) noexcept nogil:
    """Compute one row. `scratch` holds two states."""
    cdef float[SCORE_STRIDE] scores
    cdef float* state = scratch
    cdef RowBlock block
    cdef Row row
    locate_row(&row, params, head, row_index)
    cdef index_t key = row.start
    while key < row.end:
        _attend_to_blocks(params, &block, _split_into_blocks(params, head, &block, &row, 1, key, scores, state))
        if state != scratch:
            _merge_state(scratch, state, params.value_size)
        key, state = key + SEGMENT_KEYS, scratch + STATE_HEADER + params.value_size
    _store_result(params, head, &row, scratch)


cdef inline index_t _count_segments(const OnlineAttentionParams* params) noexcept nogil:
    return max((params.key_count + SEGMENT_KEYS - 1) // SEGMENT_KEYS, 1)


cdef inline index_t _count_interleaved_heads(const OnlineAttentionParams* params) noexcept nogil:
    """Return the number of heads to read together, because each key of one is next to that of the next."""
    cdef const index_t* axis = <const index_t*>(params + 1)
    if not params.rank or not 0 < axis[1 + KEYS] < params.strides[KEYS]:
        return 1
    return min(axis[0], MAX_ITEM_ROWS // (params.query_count * params.group_size))


cdef void _run_segments(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const OnlineAttentionParams* params = <const OnlineAttentionParams*>arguments
    cdef index_t row_count = params.query_count * params.group_size, state_size = STATE_HEADER + params.value_size
    cdef index_t max_head_count = _count_interleaved_heads(params), item = start, head_count, block_count, index, i
    cdef float[MAX_ITEM_ROWS * SCORE_STRIDE] scores
    cdef RowBlock[MAX_ITEM_ROWS] blocks
    cdef Row[MAX_ITEM_ROWS] rows
    cdef Head[MAX_ITEM_ROWS] heads
    cdef float* states
    while item < end:
        head_count, block_count = min(max_head_count, end - item), 0
        states = params.states + item * row_count * state_size
        for index in range(head_count):
            locate_head(&heads[index], params, (item + index) % params.head_count)
            for i in range(row_count):
                locate_row(&rows[index * row_count + i], params, &heads[index], i)
            block_count += _split_into_blocks(
                params, &heads[index], blocks + block_count, rows + index * row_count, row_count,
                (item + index) // params.head_count * SEGMENT_KEYS, scores + index * row_count * SCORE_STRIDE,
                states + index * row_count * state_size,
            )
        _attend_to_blocks(params, blocks, block_count)
        for i in range(head_count * row_count if params.key_count <= SEGMENT_KEYS else 0):
            _store_result(params, &heads[i // row_count], &rows[i], states + i * state_size)
        item += head_count


cdef void attend_to_few_rows(const OnlineAttentionParams* params, Context* context) noexcept nogil:
    """Compute every head, if each has at most MAX_STREAMED_ROWS rows."""
    cdef index_t row_count = params.query_count * params.group_size, state_size = STATE_HEADER + params.value_size
    cdef index_t segment_count = _count_segments(params), segment_stride = params.head_count * row_count * state_size
    cdef index_t head_index, segment, i
    cdef float* state
    cdef Head head
    cdef Row row
    cdef index_t head_ns = (row_count + 2) * (params.key_count + 16) * (params.depth + params.value_size) // (4 * LANES)
    parallelize_range(context, _run_segments, params, segment_count * params.head_count, params.head_count * head_ns)
    for head_index in range(params.head_count if segment_count > 1 and not context.stop_status else 0):
        locate_head(&head, params, head_index)
        for i in range(row_count):
            state = params.states + (head_index * row_count + i) * state_size
            for segment in range(1, segment_count):
                _merge_state(state, state + segment * segment_stride, params.value_size)
            locate_row(&row, params, &head, i)
            _store_result(params, &head, &row, state)
