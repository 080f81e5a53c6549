"""Batcher's bitonic sort on vectors of keys. It has no data-dependent branch, so all inputs take the same time.

Every compare-exchange puts the smaller key first. The input therefore acts as if padded with maximal keys, and any tile
count is sorted by omitting the comparisons past the end. `width`, the lanes per key, is a compile-time constant.
"""

from libc.stdint cimport INT32_MAX, INT64_MAX, int32_t, int64_t

from nnrt.kernels.simd.shuffles cimport zip_pair
from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vfloat, vfrom_bits, vint, vlane_indices, vload, vmax_int, vmin_int, vshuffle, vsplat_int, vstore,
)
from nnrt.kernels.simd.wide cimport vmax_long, vmin_long
from nnrt.kernels.simd.functions cimport vswap_lanes


cdef enum:
    TILE = 8  # Vectors that are sorted in registers.
    MIN_POLLED_VECTORS = 1 << 16

TILE_BYTES = TILE * sizeof(vfloat)


cdef inline void _compare_exchange(vfloat* low, vfloat* high, const int width) noexcept nogil:
    cdef vint a = vbits(low[0]), b = vbits(high[0])
    low[0] = vfrom_bits(vmin_int(a, b) if width == 1 else vmin_long(a, b))
    high[0] = vfrom_bits(vmax_int(a, b) if width == 1 else vmax_long(a, b))


cdef inline void _compare_exchange_lanes(vfloat* tile, const int partner, const int bit,
                                         const int width) noexcept nogil:
    """Compare-exchange keys whose indices in a vector differ in the bits `partner`. `bit` marks the maximum."""
    cdef vint lanes = vlane_indices()
    cdef vint shuffle_indices = lanes + (lanes & vsplat_int(bit * width)) * vsplat_int(LANES // width // bit)
    cdef vfloat other
    cdef int j
    for j in range(TILE):
        other = vswap_lanes(tile[j], partner * width)
        _compare_exchange(tile + j, &other, width)
        tile[j] = vshuffle(tile[j], other, shuffle_indices)


cdef inline void _merge_lanes(vfloat* tile, const int run, const int width) noexcept nogil:
    """Merge pairs of sorted runs, where a vector holds two."""
    if run * width < LANES:
        _compare_exchange_lanes(tile, 2 * run - 1, run, width)
        if run > 4:
            _compare_exchange_lanes(tile, 4, 4, width)
        if run > 2:
            _compare_exchange_lanes(tile, 2, 2, width)
        if run > 1:
            _compare_exchange_lanes(tile, 1, 1, width)


cdef inline void _compare_exchange_vectors(vfloat* tile, const int distance, const bint is_reversed,
                                           const int width) noexcept nogil:
    """`is_reversed` reverses the later vectors' lanes permanently: a reversed bitonic run is still bitonic."""
    cdef int pair, low, high
    for pair in range(TILE // 2):
        low = pair + (pair & -distance)
        high = low ^ (2 * distance - 1 if is_reversed else distance)
        if is_reversed:
            tile[high] = vswap_lanes(tile[high], LANES - width)
        _compare_exchange(tile + low, tile + high, width)


cdef inline void _zip_pairs(vfloat* tile, const int width) noexcept nogil:
    cdef int pair
    for pair in range(TILE // 2):
        zip_pair(tile + 2 * pair, width)


cdef inline void _split_runs(vfloat* tile, const int span, const int width) noexcept nogil:
    """Split bitonic runs of `span` vectors into runs of one."""
    if span > 4:
        _compare_exchange_vectors(tile, 4, False, width)
    if span > 2:
        _compare_exchange_vectors(tile, 2, False, width)
    if span > 1:
        _compare_exchange_vectors(tile, 1, False, width)


cdef inline void _sort_bitonic_runs(vfloat* tile, const int span, const int width) noexcept nogil:
    """Sort bitonic runs of `span` vectors. Each zip brings the next keys to compare into the same lanes of a pair."""
    cdef int keys = LANES // width
    _split_runs(tile, span, width)
    _zip_pairs(tile, width)
    while keys > 1:
        _compare_exchange_vectors(tile, 1, False, width)
        _zip_pairs(tile, width)
        keys //= 2


cdef inline void _sort_tile(vfloat* tile, const int width) noexcept nogil:
    _merge_lanes(tile, 1, width)
    _merge_lanes(tile, 2, width)
    _merge_lanes(tile, 4, width)
    _merge_lanes(tile, 8, width)
    _compare_exchange_vectors(tile, 1, True, width)
    _sort_bitonic_runs(tile, 1, width)
    _compare_exchange_vectors(tile, 2, True, width)
    _sort_bitonic_runs(tile, 2, width)
    _compare_exchange_vectors(tile, 4, True, width)
    _sort_bitonic_runs(tile, 4, width)


cdef enum TileStage:
    SORT, MERGE, SPLIT


cdef inline void _process_tile(const int stage, float* keys, index_t stride, const int width) noexcept nogil:
    cdef vfloat[TILE] tile
    cdef int j
    for j in range(TILE):
        tile[j] = vload(keys + j * stride * LANES)
    if stage == SORT:
        _sort_tile(tile, width)
    elif stage == MERGE:
        _sort_bitonic_runs(tile, TILE, width)
    else:
        _split_runs(tile, TILE, width)
    for j in range(TILE):
        vstore(keys + j * stride * LANES, tile[j])


cdef inline index_t _get_split_point(index_t vector_count) noexcept nogil:
    """Return the length of the first part: the largest power of two below `vector_count`, and at least TILE."""
    cdef index_t half = TILE
    while 2 * half < vector_count:
        half *= 2
    return half


cdef inline void _compare_exchange_halves(float* keys, index_t half, index_t vector_count, const bint is_reversed,
                                          const int width) noexcept nogil:
    cdef vfloat low, high
    cdef float* partner
    cdef index_t j
    for j in range(vector_count - half):
        partner = keys + (half - 1 - j if is_reversed else j) * LANES
        low, high = vload(partner), vload(keys + (half + j) * LANES)
        if is_reversed:
            high = vswap_lanes(high, LANES - width)
        _compare_exchange(&low, &high, width)
        vstore(partner, low)
        vstore(keys + (half + j) * LANES, high)


# The type of `keys` gives each width its own specialization of the recursive functions.
ctypedef fused Key:
    int32_t
    int64_t


cdef void _merge_run(Key* keys, index_t vector_count) noexcept nogil:
    """Sort a bitonic run."""
    cdef index_t part = vector_count // TILE, per_vector = sizeof(vfloat) // sizeof(Key), j
    cdef int width = sizeof(Key) // sizeof(float)
    if vector_count == TILE:
        _process_tile(MERGE, <float*>keys, 1, width)
    elif part >= TILE and not vector_count & (vector_count - 1):
        for j in range(part):
            _process_tile(SPLIT, <float*>keys + j * LANES, part, width)
        for j in range(TILE):
            _merge_run(keys + j * part * per_vector, part)
    else:
        part = _get_split_point(vector_count)
        _compare_exchange_halves(<float*>keys, part, vector_count, False, width)
        _merge_run(keys, part)
        _merge_run(keys + part * per_vector, vector_count - part)


cdef bint _sort_vectors(Key* keys, index_t vector_count, const Worker* worker) noexcept nogil:
    cdef index_t half = _get_split_point(vector_count)
    cdef Key* second_half = keys + half * (sizeof(vfloat) // sizeof(Key))
    cdef int width = sizeof(Key) // sizeof(float)
    if vector_count == TILE:
        _process_tile(SORT, <float*>keys, 1, width)
        return True
    if not (_sort_vectors(keys, half, worker) and _sort_vectors(second_half, vector_count - half, worker)):
        return False
    _compare_exchange_halves(<float*>keys, half, vector_count, True, width)
    _merge_run(keys, half)
    _merge_run(second_half, vector_count - half)
    return vector_count < MIN_POLLED_VECTORS or not must_stop(worker[0])


cdef inline bint _pad_and_sort(Key* keys, index_t count, const Worker* worker) noexcept nogil:
    cdef index_t per_tile = TILE * sizeof(vfloat) // sizeof(Key), tile_count = (count + per_tile - 1) // per_tile, index
    for index in range(count, tile_count * per_tile):
        keys[index] = INT32_MAX if Key is int32_t else INT64_MAX
    return not tile_count or _sort_vectors(keys, tile_count * TILE, worker)


cdef bint sort_keys(void* keys, index_t count, index_t key_bytes, Worker worker) noexcept nogil:
    if key_bytes == 4:
        return _pad_and_sort(<int32_t*>keys, count, &worker)
    return _pad_and_sort(<int64_t*>keys, count, &worker)
