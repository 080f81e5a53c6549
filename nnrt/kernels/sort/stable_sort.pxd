# Stable sorting and selection of (key, index) entries.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.sort.bitonic cimport Worker, must_stop
from nnrt.kernels.element_types cimport Number


cdef struct Entry:
    uint64_t key  # The top-ranked value has the smallest key.
    index_t index

cdef enum:
    MAX_ROUNDS = 64
    GROUP = 8  # The number of rows that one sorting network processes in parallel.
    INDEX_BITS = 11
    KEY_BITS = 50
    MIN_POLLED_COUNT = 1 << 16

# A key and an index in the bits of a positive, normal double: doubles have a vector minimum on every instruction set.
cdef union PackedEntry:
    uint64_t bits
    double value


cdef inline uint64_t to_sort_key(Number x) noexcept nogil:
    """Return an unsigned key with the same order as the values. NaN is largest, and the two zeros are equal."""
    cdef int32_t float_bits
    cdef int64_t bits
    if Number is float:
        x += 0
        memcpy(&float_bits, &x, 4)
        return 0xffffffffU if x != x else <uint32_t>(float_bits ^ (float_bits >> 31 | <int32_t>0x80000000U))
    elif Number is double:
        x += 0
        memcpy(&bits, &x, 8)
        return <uint64_t>-1 if x != x else <uint64_t>(bits ^ (bits >> 63 | <int64_t>(1ULL << 63)))
    else:
        return <uint64_t>x + (<uint64_t>(<Number>-1 < 0) << 8 * sizeof(Number) - 1)


cdef inline void insert_sorted(Entry* entries, index_t position, Entry entry) noexcept nogil:
    while position and entry.key < entries[position - 1].key:
        entries[position] = entries[position - 1]
        position -= 1
    entries[position] = entry


cdef inline bint radix_sort(Entry* entries, Entry* back_buffer, index_t count, index_t key_bytes,
                            Worker worker) noexcept nogil:
    """Sort `entries` by key. Returns False if the execution was stopped between two passes."""
    cdef uint32_t[256] starts
    cdef Entry* source = entries
    cdef uint64_t varying = 0
    cdef uint32_t total
    cdef index_t position, shift, digit
    for position in range(count):
        varying |= entries[position].key ^ entries[0].key
    for shift in range(0, 8 * key_bytes, 8):
        if not varying >> shift & 255:
            continue
        if count >= MIN_POLLED_COUNT and must_stop(worker):
            return False
        memset(starts, 0, sizeof(starts))
        for position in range(count):
            starts[source[position].key >> shift & 255] += 1
        total = 0
        for digit in range(256):
            starts[digit], total = total, total + starts[digit]
        for position in range(count):
            digit = source[position].key >> shift & 255
            back_buffer[starts[digit]] = source[position]
            starts[digit] += 1
        source, back_buffer = back_buffer, source
    if source != entries:
        memcpy(entries, source, count * sizeof(Entry))
    return True


cdef inline index_t prune_entries(Entry* entries, index_t entry_count, index_t count, uint64_t* keys) noexcept nogil:
    """Quickselect: retain the top `count` entries in order. Returns the k-th's index, or -1 after MAX_ROUNDS pivots."""
    cdef index_t remaining_count = entry_count, needed_count = count, less_count = 0, equal_count, position
    cdef index_t selected_count = 0, kth_index = -1, _round
    cdef uint64_t pivot = 0, key
    for position in range(entry_count):
        keys[position] = entries[position].key
    for _round in range(MAX_ROUNDS):
        pivot = max(
            min(keys[0], keys[remaining_count - 1]),
            min(max(keys[0], keys[remaining_count - 1]), keys[remaining_count // 2]),
        )
        less_count = equal_count = selected_count = 0
        for position in range(remaining_count):
            less_count += keys[position] < pivot
            equal_count += keys[position] == pivot
        if less_count < needed_count <= less_count + equal_count:
            break
        for position in range(remaining_count):
            key = keys[position]
            keys[selected_count] = key
            selected_count += key < pivot if needed_count <= less_count else key > pivot
        remaining_count = selected_count
        needed_count = needed_count if needed_count <= less_count else needed_count - less_count - equal_count
    else:
        return -1
    needed_count -= less_count  # The number of entries equal to the pivot that are retained.
    for position in range(entry_count):
        key, entries[selected_count] = entries[position].key, entries[position]
        if key == pivot and needed_count:
            kth_index = entries[selected_count].index
            needed_count = needed_count - 1
            selected_count = selected_count + 1
        else:
            selected_count += key < pivot
    return kth_index


cdef inline PackedEntry pack_entry(uint64_t key, index_t index) noexcept nogil:
    return PackedEntry(bits=1ULL << KEY_BITS + INDEX_BITS | key << INDEX_BITS | index)


cdef inline index_t unpack_index(PackedEntry entry) noexcept nogil:
    return entry.bits & ((1 << INDEX_BITS) - 1)


cdef inline void _compare_exchange(PackedEntry* first, PackedEntry* second) noexcept nogil:
    cdef double[GROUP] low, high
    cdef int row
    for row in range(GROUP):
        low[row], high[row] = min(first[row].value, second[row].value), max(second[row].value, first[row].value)
    memcpy(first, low, sizeof(low))
    memcpy(second, high, sizeof(high))


cdef inline void network_sort(PackedEntry* entries, index_t size) noexcept nogil:
    """Sort each column of `size` by GROUP entries, by Batcher's merge exchange (Knuth's algorithm 5.2.2M)."""
    cdef index_t top = 1, bit, merge_span, bit_value, distance, position
    while 2 * top < size:
        top *= 2
    bit = top
    while bit:
        merge_span, bit_value, distance = top, 0, bit
        while True:
            position = bit_value
            while position + distance < size:
                _compare_exchange(entries + position * GROUP, entries + (position + distance) * GROUP)
                position = ((position | bit) + 1) & ~bit | bit_value
            if merge_span == bit:
                break
            merge_span, bit_value, distance = merge_span // 2, bit, merge_span - bit
        bit //= 2
