"""Greedy non-maximum suppression. A row is the scores of one class of one image, and rows run in parallel.

Candidates are sorted in batches of growing size, so a low limit sorts few of them. Each is tested against the selected
boxes, which are stored by coordinate in blocks. Many selected boxes are bucketed by position, and a candidate visits
only the buckets whose bounding box it overlaps enough. Neither batches nor buckets affect the result.
"""

from libc.math cimport INFINITY, NAN, nextafterf
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memset

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport (
    LANES, vfloat, vless, vless_equal, vload, vload_part, vmask_bits, vmaterialize, vmax, vmin, vnot_equal, vsplat,
)
from nnrt.kernels.sort.bitonic cimport Worker, must_stop, sort_keys
from nnrt.kernels.sort.stable_sort cimport to_sort_key


cdef extern from * nogil:
    int count_trailing_zeros "__builtin_ctzll"(uint64_t)

cdef enum:
    BLOCK_SIZE = 16
    BUCKET_COUNT = 64  # One bit of a uint64 each.
    SQUARE_GRID_SIZE = 8
    MIN_BUCKETED_COUNT = 128  # Fewer selected boxes are faster to test all.
    MAX_SAMPLE_COUNT = 128  # A multiple of the keys in a tile of `sort_keys`.
    MIN_SAMPLE_STRIDE = 16
    POLL_BLOCK_COUNT = 1 << 16  # About 0.3 ms of tests.

cdef struct Box:
    float[2] low
    float[2] high
    float area

# Unused slots are zero, which is a box that intersects nothing.
cdef struct BoxBlock:
    float[2][BLOCK_SIZE] low
    float[2][BLOCK_SIZE] high
    float[BLOCK_SIZE] area
    BoxBlock* previous
    index_t count
    char[48] padding  # To a multiple of a cache line.

cdef struct SelectedBoxes:
    float[2][BUCKET_COUNT] low  # The bounding box of each bucket.
    float[2][BUCKET_COUNT] high
    BoxBlock* last_blocks[BUCKET_COUNT]
    BoxBlock* free_block
    bint is_bucketed  # Otherwise all boxes are in bucket 0.
    int[2] grid_size  # The buckets form a grid. A box's cell is (low + high - origin) * scale, clamped.
    float[2] origin
    float[2] scale
    index_t tested_block_count  # Since the last poll.

BLOCK_BOX_COUNT = BLOCK_SIZE
BLOCK_BYTES = sizeof(BoxBlock)
MAX_PARTIAL_BLOCK_COUNT = BUCKET_COUNT


cdef struct SuppressionParams:
    const float* boxes
    const float* scores
    const float* iou_threshold
    const float* score_threshold
    index_t is_iou_inclusive
    index_t is_score_inclusive
    index_t row_count
    index_t rows_per_box_set  # The number of consecutive rows that share their boxes.
    index_t box_count
    index_t limit  # At most `box_count`.
    int32_t* indices  # (row_count, limit)
    int64_t* counts  # (row_count,)
    index_t* total_count
    char* scratch
    index_t scratch_bytes  # Per thread: the blocks, and then the sort keys.
    index_t block_bytes

cdef struct SuppressionJob:
    const SuppressionParams* params
    Context* context
    index_t limit
    float iou_threshold  # Exclusive, and not negative.
    float min_score
    float excluded_score  # `min_score` if that is exclusive, or else NaN.


cdef inline bint _load_box(Box* box, const float* corners) noexcept nogil:
    """Return whether the area is positive and finite. Any other box has an IoU of 0 with every box."""
    cdef int axis
    for axis in range(2):
        box.low[axis] = corners[axis] if corners[axis] < corners[axis + 2] else corners[axis + 2]
        box.high[axis] = corners[axis + 2] if corners[axis] < corners[axis + 2] else corners[axis]
    box.area = (box.high[0] - box.low[0]) * (box.high[1] - box.low[1])
    return 0 < box.area < INFINITY


cdef inline void _clear_boxes(SelectedBoxes* selected, BoxBlock* blocks, bint is_bucketed) noexcept nogil:
    cdef int bucket, axis
    selected.free_block, selected.is_bucketed = blocks, is_bucketed
    for bucket in range(BUCKET_COUNT if is_bucketed else 1):
        selected.last_blocks[bucket] = NULL
        for axis in range(2):
            selected.low[axis][bucket], selected.high[axis][bucket] = INFINITY, -INFINITY


cdef inline int _find_bucket(const SelectedBoxes* selected, const Box* box) noexcept nogil:
    cdef int bucket = 0, axis
    cdef float cell
    for axis in range(2):
        cell = (box.low[axis] + box.high[axis] - selected.origin[axis]) * selected.scale[axis]
        cell = cell if cell > 0 else 0
        bucket = bucket * selected.grid_size[axis] + <int>min(cell, <float>(selected.grid_size[axis] - 1))
    return bucket


cdef inline void _insert_box(SelectedBoxes* selected, const Box* box) noexcept nogil:
    cdef int bucket = 0, axis
    if selected.is_bucketed:
        bucket = _find_bucket(selected, box)
        for axis in range(2):
            selected.low[axis][bucket] = min(selected.low[axis][bucket], box.low[axis])
            selected.high[axis][bucket] = max(selected.high[axis][bucket], box.high[axis])
    cdef BoxBlock* block = selected.last_blocks[bucket]
    if block == NULL or block.count == BLOCK_SIZE:
        memset(selected.free_block, 0, sizeof(BoxBlock))
        selected.free_block.previous = block
        block = selected.last_blocks[bucket] = selected.free_block
        selected.free_block += 1
    for axis in range(2):
        block.low[axis][block.count], block.high[axis][block.count] = box.low[axis], box.high[axis]
    block.area[block.count] = box.area
    block.count += 1


cdef float _build_buckets(SelectedBoxes* selected, BoxBlock* blocks, const float* boxes, const int32_t* indices,
                          index_t count, int column_count) noexcept nogil:
    """Insert the boxes at `indices` into a new grid over their centers. Return the total area of its buckets."""
    cdef float[2] first = [INFINITY, INFINITY], last = [-INFINITY, -INFINITY]
    cdef float total_area = 0
    cdef Box box
    cdef index_t position
    cdef int axis, bucket
    for position in range(count):
        if _load_box(&box, boxes + 4 * <index_t>indices[position]):
            for axis in range(2):
                first[axis] = min(first[axis], box.low[axis] + box.high[axis])
                last[axis] = max(last[axis], box.low[axis] + box.high[axis])
    _clear_boxes(selected, blocks, True)
    selected.grid_size[0], selected.grid_size[1] = BUCKET_COUNT // column_count, column_count
    for axis in range(2):
        selected.origin[axis] = first[axis]
        selected.scale[axis] = selected.grid_size[axis] / (last[axis] - first[axis])
    for position in range(count):
        if _load_box(&box, boxes + 4 * <index_t>indices[position]):
            _insert_box(selected, &box)
    for bucket in range(BUCKET_COUNT):
        if selected.last_blocks[bucket]:
            total_area += (
                (selected.high[0][bucket] - selected.low[0][bucket])
                * (selected.high[1][bucket] - selected.low[1][bucket])
            )
    return total_area


cdef void _choose_buckets(SelectedBoxes* selected, BoxBlock* blocks, const float* boxes, const int32_t* indices,
                          index_t count) noexcept nogil:
    """Use a square grid, or one column if that is tighter, as for boxes that are offset diagonally by their class."""
    cdef float column_area = _build_buckets(selected, blocks, boxes, indices, count, 1)
    if 2 * column_area < _build_buckets(selected, blocks, boxes, indices, count, SQUARE_GRID_SIZE):
        _build_buckets(selected, blocks, boxes, indices, count, 1)


cdef inline uint64_t _find_overlapping_buckets(const SelectedBoxes* selected, const Box* box,
                                               float iou_threshold) noexcept nogil:
    """An IoU is at most the fraction of `box` that is overlapped along either axis. The margin covers rounding."""
    cdef float min_fraction = iou_threshold * <float>0.999 if box.area * iou_threshold > <float>1e-30 else 0
    cdef vfloat[2] excess
    cdef uint64_t buckets = 0
    cdef int group, axis
    for group in range(BUCKET_COUNT // LANES):
        for axis in range(2):
            excess[axis] = vmin(
                vload(&selected.high[axis][group * LANES]) - vsplat(box.low[axis]),
                vsplat(box.high[axis]) - vload(&selected.low[axis][group * LANES]),
            ) - vsplat(min_fraction * (box.high[axis] - box.low[axis]))
        buckets |= <uint64_t>vmask_bits(vless_equal(vsplat(0), vmin(excess[0], excess[1]))) << group * LANES
    return buckets


cdef inline vfloat _compute_overlap(const BoxBlock* block, int offset, const Box* box, int axis) noexcept nogil:
    return (
        vmin(vload(&block.high[axis][offset]), vsplat(box.high[axis]))
        - vmax(vload(&block.low[axis][offset]), vsplat(box.low[axis]))
    )


cdef inline bint _is_suppressed_by_bucket(SelectedBoxes* selected, int bucket, const Box* box,
                                          float iou_threshold) noexcept nogil:
    """`vmaterialize` prevents fused multiply-adds, so that an IoU at the threshold rounds as in other runtimes."""
    cdef vfloat area = vmaterialize(vsplat(box.area)), intersection
    cdef const BoxBlock* block = selected.last_blocks[bucket]
    cdef int group, offset, suppressing_lanes = 0
    while block and not suppressing_lanes:
        for group in range(BLOCK_SIZE // LANES):
            offset = group * LANES
            # If only the second overlap is negative, so is the IoU.
            intersection = vmaterialize(
                vmax(_compute_overlap(block, offset, box, 0), vsplat(0)) * _compute_overlap(block, offset, box, 1)
            )
            suppressing_lanes |= vmask_bits(
                vless(vsplat(iou_threshold), intersection / (vload(&block.area[offset]) + area - intersection))
            )
        selected.tested_block_count += 1
        block = block.previous
    return suppressing_lanes != 0


cdef inline bint _is_suppressed(SelectedBoxes* selected, const Box* box, float iou_threshold) noexcept nogil:
    """Test the bucket of `box` first, because it is the most likely to suppress it."""
    cdef int bucket = _find_bucket(selected, box) if selected.is_bucketed else 0
    if _is_suppressed_by_bucket(selected, bucket, box, iou_threshold):
        return True
    if not selected.is_bucketed:
        return False
    cdef uint64_t buckets = _find_overlapping_buckets(selected, box, iou_threshold) & ~(1ULL << bucket)
    while buckets:
        if _is_suppressed_by_bucket(selected, count_trailing_zeros(buckets), box, iou_threshold):
            return True
        buckets &= buckets - 1
    return False


cdef inline int64_t _pack_key(float score, index_t index) noexcept nogil:
    """Return a signed key that orders by descending score, and then by ascending index."""
    return (to_sort_key(score) ^ 0x7fffffffU) << 32 | index


cdef inline uint64_t _match_scores(vfloat scores, float low, float excluded, float high) noexcept nogil:
    """Return a bit for each score in [`low`, `high`) other than `excluded`. A `high` of NaN is no bound."""
    return vmask_bits(
        vless_equal(vsplat(low), scores) & vnot_equal(scores, vsplat(excluded)) & ~vless_equal(vsplat(high), scores)
    )


cdef index_t _collect_keys(int64_t* keys, const float* scores, index_t box_count, float low, float excluded,
                           float high) noexcept nogil:
    """Write the keys of the scores that `_match_scores` accepts, and return their number."""
    cdef index_t count = 0, start = 0, lane_count, index
    cdef uint64_t matches
    cdef int group, offset
    while start < box_count:
        matches = 0
        if start + 64 <= box_count:
            for group in range(64 // LANES):
                matches |= _match_scores(vload(scores + start + group * LANES), low, excluded, high) << group * LANES
        else:
            for group in range((box_count - start + LANES - 1) // LANES):
                offset = group * LANES
                lane_count = min(box_count - start - offset, <index_t>LANES)
                matches |= _match_scores(vload_part(scores + start + offset, lane_count), low, excluded, high) << offset
            matches &= (1ULL << box_count - start) - 1
        while matches:
            index = start + count_trailing_zeros(matches)
            keys[count] = _pack_key(scores[index], index)
            count, matches = count + 1, matches & matches - 1
        start += 64
    return count


cdef index_t _sort_samples(int64_t* keys, const float* scores, index_t box_count, index_t stride, float min_score,
                           Worker worker) noexcept nogil:
    """Sort the keys of every `stride`-th score that exceeds `min_score`, and return their number."""
    cdef index_t count = 0, index = 0
    while index < box_count:
        keys[count] = _pack_key(scores[index], index)
        count, index = count + (scores[index] > min_score), index + stride
    sort_keys(keys, count, sizeof(int64_t), worker)
    return count


cdef index_t _suppress_row(const SuppressionJob* job, index_t row, Worker worker) noexcept nogil:
    """Write the selected indices of `row`, and return their number."""
    cdef const SuppressionParams* params = job.params
    cdef index_t box_count = params.box_count, batch_size = 2 * job.limit + 32
    cdef const float* scores = params.scores + row * box_count
    cdef const float* boxes = params.boxes + row // params.rows_per_box_set * box_count * 4
    cdef int32_t* indices = params.indices + row * params.limit
    cdef BoxBlock* blocks = <BoxBlock*>(params.scratch + worker.thread * params.scratch_bytes)
    cdef int64_t* keys = <int64_t*>(<char*>blocks + params.block_bytes)
    cdef int64_t[MAX_SAMPLE_COUNT] samples
    cdef index_t stride = max(box_count // MAX_SAMPLE_COUNT + 1, <index_t>MIN_SAMPLE_STRIDE) | 1, sample_count = 0
    cdef index_t count = 0, rebuild_count = MIN_BUCKETED_COUNT, key_count, position, index
    cdef float low, high = NAN
    cdef bint is_last_batch = False
    cdef SelectedBoxes selected
    cdef Box box
    if box_count > 2 * batch_size:
        sample_count = _sort_samples(samples, scores, box_count, stride, job.min_score, worker)
    _clear_boxes(&selected, blocks, False)
    selected.tested_block_count = 0
    while not is_last_batch:
        is_last_batch = batch_size // stride + 1 >= sample_count
        low = job.min_score if is_last_batch else scores[<uint32_t>samples[batch_size // stride + 1]]
        key_count = _collect_keys(keys, scores, box_count, low, job.excluded_score, high)
        if not sort_keys(keys, key_count, sizeof(int64_t), worker):
            return count
        for position in range(key_count):
            index = <uint32_t>keys[position]
            if _load_box(&box, boxes + 4 * index):
                if selected.tested_block_count >= POLL_BLOCK_COUNT:
                    selected.tested_block_count = 0
                    if must_stop(worker):
                        return count
                if _is_suppressed(&selected, &box, job.iou_threshold):
                    continue
                _insert_box(&selected, &box)
            indices[count] = index
            count += 1
            if count == job.limit:
                return count
            if count == rebuild_count and job.limit > 2 * count:  # The best boxes may cover only part of the image.
                _choose_buckets(&selected, blocks, boxes, indices, count)
                rebuild_count *= 8
        batch_size, high = 4 * batch_size, low
    return count


cdef void _suppress_rows(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const SuppressionJob* job = <const SuppressionJob*>arguments
    cdef index_t row
    for row in range(start, end):
        job.params.counts[row] = _suppress_row(job, row, Worker(job.context, thread))
        if job.context.stop_status != OK:
            return


cdef api int suppress_boxes(const SuppressionParams* params, Context* context) noexcept nogil:
    """Greedy non-maximum suppression per class; the first call of a `non_max_suppression`, which sizes the result."""
    cdef float iou_threshold = params.iou_threshold[0], min_score = params.score_threshold[0]
    cdef SuppressionJob job = SuppressionJob(
        params, context, params.limit, iou_threshold, min_score, NAN if params.is_score_inclusive else min_score
    )
    cdef index_t row, total_count = 0, sorted_count = min(params.box_count, 2 * params.limit)
    if iou_threshold < 0 or (iou_threshold == 0 and params.is_iou_inclusive):
        job.limit = min(job.limit, 1)  # The best box suppresses even those that it does not intersect.
    elif params.is_iou_inclusive:
        job.iou_threshold = nextafterf(iou_threshold, 0)
    memset(params.counts, 0, params.row_count * sizeof(int64_t))
    if job.limit:
        parallelize_range(
            context, _suppress_rows, &job, params.row_count,
            params.row_count * (100 + params.box_count // 4 + sorted_count * (20 + min(params.limit, 1024) // 8)),
        )
    for row in range(params.row_count):
        total_count += params.counts[row]
    params.total_count[0] = total_count
    return OK


cdef struct SelectionParams:
    const int32_t* indices  # (batch_count, class_count, limit)
    const int64_t* counts
    index_t batch_count
    index_t class_count
    index_t limit
    int64_t* result


cdef api int list_selected_boxes(const SelectionParams* params, Context* context) noexcept nogil:
    """Write the image, class and index of each selected box; the second call of a `non_max_suppression`."""
    cdef int64_t* result = params.result
    cdef index_t batch, class_index, position, row = 0
    for batch in range(params.batch_count):
        for class_index in range(params.class_count):
            for position in range(params.counts[row]):
                result[0], result[1], result[2] = batch, class_index, params.indices[row * params.limit + position]
                result += 3
            row += 1
    return OK
