# Lane permutations across several vectors: interleaving and in-register transposition.

from nnrt.kernels.simd.vector cimport LANES, vfloat, vint, vlane_indices, vshuffle, vsplat_int


cdef inline void _swap_index_bit(vfloat* tile, const int distance) noexcept nogil:
    """Swap the bit `distance` of each element's lane index with the same bit of its vector index."""
    cdef vint lanes = vlane_indices()
    cdef vint low = lanes + (lanes & vsplat_int(distance)) * vsplat_int(LANES // distance - 1)
    cdef vfloat a, b
    cdef int pair, row
    for pair in range(LANES // 2):
        row = pair + (pair & -distance)
        a, b = tile[row], tile[row + distance]
        tile[row], tile[row + distance] = vshuffle(a, b, low), vshuffle(a, b, low + vsplat_int(distance))


cdef inline void zip_pair(vfloat* pair, const int item_lanes) noexcept nogil:
    """Interleave the items of two vectors in place. An item is `item_lanes` lanes: 1 or 2."""
    cdef vint lanes = vlane_indices()
    cdef vint low = (lanes >> 1 & vsplat_int(-item_lanes)) + (lanes & vsplat_int(item_lanes - 1))
    low = low + (lanes & vsplat_int(item_lanes)) * vsplat_int(LANES // item_lanes)
    pair[0], pair[1] = vshuffle(pair[0], pair[1], low), vshuffle(pair[0], pair[1], low + vsplat_int(LANES // 2))


cdef inline void transpose_tile(vfloat* tile) noexcept nogil:
    """Transpose LANES vectors. Bits are only moved, so the values may be of any four-byte type."""
    _swap_index_bit(tile, 1)
    _swap_index_bit(tile, 2)
    if LANES > 4:
        _swap_index_bit(tile, 4)
    if LANES > 8:
        _swap_index_bit(tile, 8)
