"""Top-k selection in each row, for every type. Values are returned sorted, with their indices, and ties are stable."""

from libc.stdint cimport UINT32_MAX, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.sort.bitonic cimport Worker, sort_keys
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES
from nnrt.kernels.sort.stable_sort cimport (
    GROUP, INDEX_BITS, KEY_BITS, Entry, PackedEntry, prune_entries, unpack_index, insert_sorted, to_sort_key,
    network_sort, pack_entry, radix_sort,
)
from nnrt.kernels.element_types cimport TYPE_COUNT, Number

MAX_GROUPED_SIZE = 1 << INDEX_BITS
ENTRY_BYTES = sizeof(Entry)
GROUP_ENTRIES = 1 + GROUP * sizeof(PackedEntry) // sizeof(Entry)


cdef struct TopKParams:
    index_t type
    index_t largest
    const void* source
    int64_t* indices
    index_t row_count
    index_t size
    index_t count
    void* values
    Entry* scratch
    index_t entries     # Per thread: 2 * `capacity`, or GROUP_ENTRIES * `size`, plus a tile of keys.
    index_t capacity    # The number of candidates that are buffered before pruning.
    index_t is_grouped  # Whether rows are sorted whole, a group at a time.

cdef enum:
    MAX_INSERTED = 24
    # Up to these sizes, a pass over the row for each result costs less than the mispredicted branches of insertion.
    MAX_SCANNED_COUNT = 8
    MAX_SCANNED_SIZE = 256
    COLUMN_COUNT = 64
    MAX_COLUMN_LENGTH = 64
    MAX_FILTERED_SIZE = COLUMN_COUNT * MAX_COLUMN_LENGTH
    MIN_FILTERED_COUNT = 6  # For fewer, insertions are too rare to outweigh computing every key.
    MAX_FILTERED_COUNT = 32  # With random values, about 44 keys are then candidates.
    MAX_CANDIDATES = 96


cdef inline bint _is_rejected(Number x, Number threshold, bint largest) noexcept nogil:
    return x <= threshold if largest else x >= threshold


cdef inline index_t _find_next_candidate(const Number* row_values, index_t index, index_t size, Number threshold,
                                         bint largest) noexcept nogil:
    """Return the first index, from `index` on, whose value may rank before `threshold`."""
    cdef index_t scalar_end = index + LANES if index + 5 * LANES <= size else index, i
    cdef int rejected_count
    while index < scalar_end and _is_rejected(row_values[index], threshold, largest):
        index += 1
    while index >= scalar_end and index + 4 * LANES <= size:
        rejected_count = 0
        for i in range(4 * LANES):
            rejected_count += _is_rejected(row_values[index + i], threshold, largest)
        if rejected_count < 4 * LANES:
            break
        index += 4 * LANES
    while index < size and _is_rejected(row_values[index], threshold, largest):
        index += 1
    return index


cdef void _sort_as_int64(Entry* entries, int64_t* keys, index_t count, Worker worker) noexcept nogil:
    """Sort `entries`, updating only their indices. Each key and each index must fit in 32 bits."""
    cdef index_t position
    for position in range(count):
        keys[position] = (entries[position].key << 32 | entries[position].index) ^ 1ULL << 63
    if sort_keys(keys, count, sizeof(int64_t), worker):
        for position in range(count):
            entries[position].index = <uint32_t>keys[position]


cdef void _select_in_row(const TopKParams* params, const Number* source, index_t row, Entry* entries,
                         Worker worker) noexcept nogil:
    """Values that rank before the current k-th are inserted or, for large k, buffered and pruned in batches."""
    cdef const Number* row_values = source + row * params.size
    cdef uint64_t order_mask = -<uint64_t>params.largest
    cdef index_t count = params.count, size = params.size, index = 0, entry_count = 0, kth_index = -1
    cdef Entry entry
    if count <= MAX_INSERTED:
        for index in range(count):
            insert_sorted(entries, index, Entry(to_sort_key(row_values[index]) ^ order_mask, index))
        while True:
            index = _find_next_candidate(
                row_values, index + 1, size, row_values[entries[count - 1].index], params.largest
            )
            if index == size:
                break
            entry = Entry(to_sort_key(row_values[index]) ^ order_mask, index)
            if entry.key < entries[count - 1].key:
                insert_sorted(entries, count - 1, entry)
    else:
        while index < size:
            entries[entry_count] = Entry(to_sort_key(row_values[index]) ^ order_mask, index)
            entry_count, index = entry_count + 1, index + 1
            if kth_index >= 0:
                index = _find_next_candidate(row_values, index, size, row_values[kth_index], params.largest)
            if entry_count > count and (entry_count == params.capacity or index == size):
                kth_index = prune_entries(entries, entry_count, count, <uint64_t*>(entries + params.capacity))
                if kth_index < 0:
                    if not radix_sort(entries, entries + params.capacity, entry_count, sizeof(Number), worker):
                        return
                    kth_index = entries[count - 1].index
                entry_count = count
        if 1 < sizeof(Number) <= 4 and size >> 32 == 0:
            _sort_as_int64(entries, <int64_t*>(entries + params.capacity), count, worker)
        elif not radix_sort(entries, entries + params.capacity, count, sizeof(Number), worker):
            return
    for index in range(count):
        params.indices[row * count + index] = entries[index].index
        (<Number*>params.values)[row * count + index] = row_values[entries[index].index]


cdef void _scan_row(const TopKParams* params, const Number* source, index_t row) noexcept nogil:
    """Find each result by a branch-free pass for the lowest key, and one for its first index. Keys fit in 32 bits."""
    cdef uint32_t[MAX_SCANNED_SIZE] keys, indices
    cdef uint32_t order_mask = -<uint32_t>params.largest, lowest_key, first_index
    cdef index_t count = params.count, size = params.size, position, i
    cdef const Number* row_values = source + row * size
    for i in range(size):
        keys[i], indices[i] = <uint32_t>to_sort_key(row_values[i]) ^ order_mask, i
    for position in range(row * count, (row + 1) * count):
        lowest_key = first_index = UINT32_MAX
        for i in range(size):
            lowest_key = min(lowest_key, keys[i])
        for i in range(size):
            first_index = min(first_index, indices[i] | -<uint32_t>(keys[i] != lowest_key))
        params.indices[position], (<Number*>params.values)[position] = first_index, row_values[first_index]
        keys[first_index] = indices[first_index] = UINT32_MAX


cdef uint32_t _find_kth_lowest(const uint32_t* keys, uint32_t count) noexcept nogil:
    """Return the `count`-th lowest of COLUMN_COUNT keys."""
    cdef uint32_t result = UINT32_MAX, rank
    cdef index_t i, j
    for i in range(COLUMN_COUNT):
        rank = 0
        for j in range(COLUMN_COUNT):
            rank += keys[j] <= keys[i]
        result = min(result, keys[i] | -<uint32_t>(rank < count))
    return result


cdef bint _filter_row(const TopKParams* params, const Number* source, index_t row) noexcept nogil:
    """Rank only the keys up to a bound, without a branch on any key. Returns False if they are too many, as with ties.

    The row is viewed as a matrix. At least k keys are as low as the k-th lowest of its columns' minima.
    """
    cdef uint32_t[MAX_FILTERED_SIZE] keys
    cdef uint32_t[COLUMN_COUNT] minima, columns
    cdef int32_t[MAX_CANDIDATES + MAX_COLUMN_LENGTH] indices
    cdef uint32_t[MAX_CANDIDATES] candidate_keys
    cdef uint32_t order_mask = -<uint32_t>params.largest, bound, key, rank
    cdef index_t count = params.count, size = params.size, column_count = 0, candidate_count = 0, i, j, index
    cdef const Number* row_values = source + row * size
    for i in range(size):
        keys[i] = <uint32_t>to_sort_key(row_values[i]) ^ order_mask
    for j in range(COLUMN_COUNT):
        minima[j] = keys[j]
    for i in range(1, size // COLUMN_COUNT):
        for j in range(COLUMN_COUNT):
            minima[j] = min(minima[j], keys[i * COLUMN_COUNT + j])
    for j in range(size % COLUMN_COUNT):
        minima[j] = min(minima[j], keys[size - size % COLUMN_COUNT + j])
    bound = _find_kth_lowest(minima, count)
    for j in range(COLUMN_COUNT):
        columns[column_count] = j
        column_count += minima[j] <= bound
    for j in range(column_count):
        index = columns[j]
        while index < size:
            indices[candidate_count] = index
            candidate_count += keys[index] <= bound
            index += COLUMN_COUNT
        if candidate_count > MAX_CANDIDATES:
            return False
    for i in range(candidate_count):
        candidate_keys[i] = keys[indices[i]]
    for i in range(candidate_count):
        key, rank = candidate_keys[i], 0
        for j in range(candidate_count):
            rank += (candidate_keys[j] < key) | (candidate_keys[j] == key) & (indices[j] < indices[i])
        if rank < count:
            params.indices[row * count + rank] = indices[i]
            (<Number*>params.values)[row * count + rank] = row_values[indices[i]]
    return True


cdef void _select_in_group(const TopKParams* params, const Number* source, index_t first,
                           Entry* entries) noexcept nogil:
    """Sort GROUP rows whole. Keys that are too wide to pack are sorted by their high bits, and then by insertion."""
    cdef PackedEntry* packed = <PackedEntry*>(entries + params.size)
    cdef uint64_t order_mask = -<uint64_t>params.largest >> 64 - 8 * sizeof(Number), low = 0, high = 0
    cdef index_t count = params.count, size = params.size, shift = 0, row, position, index
    cdef int64_t* indices = params.indices + first * count
    cdef Number* values = <Number*>params.values + first * count
    source += first * size
    if sizeof(Number) == 8:
        low = high = to_sort_key(source[0]) ^ order_mask
        for position in range(GROUP * size):
            low = min(low, to_sort_key(source[position]) ^ order_mask)
            high = max(high, to_sort_key(source[position]) ^ order_mask)
        while high - low >> shift >> KEY_BITS:
            shift += 1
    for position in range(size):
        for row in range(GROUP):
            packed[position * GROUP + row] = pack_entry(
                (to_sort_key(source[row * size + position]) ^ order_mask) - low >> shift, position
            )
    network_sort(packed, size)
    for row in range(GROUP):
        for position in range(size if shift else 0):
            index = unpack_index(packed[position * GROUP + row])
            insert_sorted(entries, position, Entry(to_sort_key(source[row * size + index]) ^ order_mask, index))
        for position in range(count):
            index = entries[position].index if shift else unpack_index(packed[position * GROUP + row])
            indices[row * count + position], values[row * count + position] = index, source[row * size + index]


cdef void _select_in_rows(const TopKParams* params, const Number* source, index_t start, index_t end,
                          Worker worker) noexcept nogil:
    cdef Entry* entries = params.scratch + params.entries * worker.thread
    cdef index_t row
    cdef bint is_filtered = (
        sizeof(Number) <= 4
        and MIN_FILTERED_COUNT <= params.count <= MAX_FILTERED_COUNT
        and 2 * COLUMN_COUNT <= params.size <= MAX_FILTERED_SIZE
    )
    while params.is_grouped and not is_filtered and start + GROUP <= end:
        _select_in_group(params, source, start, entries)
        start += GROUP
    for row in range(start, end):
        if sizeof(Number) <= 4 and params.count <= MAX_SCANNED_COUNT and params.size <= MAX_SCANNED_SIZE:
            _scan_row(params, source, row)
        elif not (is_filtered and _filter_row(params, source, row)):
            _select_in_row(params, source, row, entries, worker)


ctypedef void (*TopKLoop)(const TopKParams*, const void*, index_t, index_t, Worker) noexcept nogil
cdef TopKLoop[TYPE_COUNT] TOP_K_LOOPS = [
    <TopKLoop>_select_in_rows[int8_t], <TopKLoop>_select_in_rows[uint8_t], <TopKLoop>_select_in_rows[int16_t],
    <TopKLoop>_select_in_rows[uint16_t], <TopKLoop>_select_in_rows[int32_t], <TopKLoop>_select_in_rows[uint32_t],
    <TopKLoop>_select_in_rows[int64_t], <TopKLoop>_select_in_rows[uint64_t], <TopKLoop>_select_in_rows[float],
    <TopKLoop>_select_in_rows[double],
]


cdef struct TopKTask:
    const TopKParams* arguments
    Context* context


cdef void _select_in_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const TopKTask* task = <const TopKTask*>arguments
    TOP_K_LOOPS[task.arguments.type](task.arguments, task.arguments.source, start, end, Worker(task.context, thread))


cdef api int select_top_k(const TopKParams* params, Context* context) noexcept nogil:
    """The k largest or smallest values of each row, of any type, with indices. Chosen unless `sort_rows` applies."""
    cdef TopKTask task = TopKTask(params, context)
    cdef index_t nanoseconds = params.row_count * (params.size // 4 + 8 * params.count)
    return parallelize_range(context, _select_in_range, &task, params.row_count, nanoseconds) if params.count else OK
