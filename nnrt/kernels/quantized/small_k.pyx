"""Quantized GEMM microkernels for small K, where requantizing a tile costs as much as several K groups.

The tiles are short enough for one tile's requantization to overlap the next tile's multiplications, and each loop is
specialized for one requantization mode.
"""

from libc.stdint cimport uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.quantized.microkernel cimport (
    MAX_ROWS, MAX_VECTORS, KGroupList, QuantizedPanel, get_k_groups, load_header, store_quantized,
)
from nnrt.kernels.simd.vector cimport LANES, REGISTERS, vint
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_BYTE_DOT, MODE_CLAMP, MODE_MAGIC_BIAS, MODE_ZERO_POINT, ChannelParams, RequantizationParams,
    can_use_magic_bias, vadd_pairs, vpack_quantized, vpermute_after_pack, vpin_int, vrescale, vstore_bytes_part,
)


cdef inline index_t _multiply_tiles(const QuantizedPanel* panel, const index_t* k_offsets, index_t rows, index_t stride,
                                    index_t columns, const int vectors, const int mode) noexcept nogil:
    cdef int height = 8 if vectors <= 1 + HAS_BYTE_DOT else 4, i
    cdef KGroupList k_groups = get_k_groups(panel, k_offsets, vectors)
    # Leave nine rows, for three tiles of three, rather than a single row.
    cdef index_t count = max(rows - 9 if rows % height == 1 else rows // height * height, 0)
    cdef const index_t* offsets = panel.row_offsets
    cdef const index_t* end = offsets + count
    cdef const uint8_t* start = panel.x
    cdef const uint8_t* x[MAX_ROWS]
    cdef char* out = panel.out
    cdef vint[4 * MAX_VECTORS] accumulators
    cdef ChannelParams channel_params
    cdef RequantizationParams requantization = panel.requantization[0]
    requantization.mode = mode
    load_header(&channel_params, panel.packed, vectors, mode == MODE_MAGIC_BIAS)
    while offsets < end:
        for i in range(height):
            x[i] = start + offsets[i]
        compute_tile(accumulators, x, &k_groups, &channel_params, height, vectors, False)
        store_quantized(accumulators, &channel_params, &requantization, out, stride, columns, height, vectors)
        offsets, out = offsets + height, out + height * stride
    return count


cdef inline index_t _dispatch_width(const QuantizedPanel* panel, const index_t* k_offsets, index_t rows,
                                    const int vectors, const int mode) noexcept nogil:
    cdef index_t full_width = vectors * LANES
    if panel.columns != full_width:
        return _multiply_tiles(panel, k_offsets, rows, panel.out_stride, panel.columns, vectors, mode)
    if vectors <= 2 and panel.out_stride == full_width:
        return _multiply_tiles(panel, k_offsets, rows, full_width, full_width, vectors, mode)
    return _multiply_tiles(panel, k_offsets, rows, panel.out_stride, full_width, vectors, mode)


cdef inline index_t _dispatch_mode(const QuantizedPanel* panel, const index_t* k_offsets, index_t rows,
                                   const int vectors) noexcept nogil:
    if can_use_magic_bias(panel.requantization):
        return _dispatch_width(panel, k_offsets, rows, vectors, MODE_MAGIC_BIAS)
    if panel.requantization.mode <= MODE_ZERO_POINT:
        return _dispatch_width(panel, k_offsets, rows, vectors, MODE_ZERO_POINT)
    return _dispatch_width(panel, k_offsets, rows, vectors, MODE_CLAMP)


cdef index_t multiply_small_k(const QuantizedPanel* panel, const index_t* k_offsets, index_t rows) noexcept nogil:
    if REGISTERS >= 32 and panel.columns > 3 * LANES:
        return _dispatch_mode(panel, k_offsets, rows, 4)
    if REGISTERS >= 32 and panel.columns > 2 * LANES:
        return _dispatch_mode(panel, k_offsets, rows, 3)
    if panel.columns > LANES:
        return _dispatch_mode(panel, k_offsets, rows, 2)
    return _dispatch_mode(panel, k_offsets, rows, 1)


cdef inline void _store_interleaved(char* out, index_t count, vint* accumulators, const ChannelParams* channel_params,
                                    const RequantizationParams* requantization, const int chunk,
                                    const int vectors) noexcept nogil:
    """Reduce, requantize and store vector number `chunk` of a tile's `count` output values."""
    cdef int j
    if chunk >= vectors:
        return
    accumulators += 8 * chunk
    vadd_pairs(accumulators, 4)
    for j in range(4):
        accumulators[j] = vrescale(accumulators[j], channel_params, (4 * chunk + j) % vectors)
    cdef vint quantized = vpermute_after_pack(vpack_quantized(accumulators[0], accumulators[1], accumulators[2],
                                                              accumulators[3], requantization), 0)
    if count >= (chunk + 1) * BYTE_LANES:
        vstore_bytes_part(out + chunk * BYTE_LANES, quantized, BYTE_LANES)
    elif count > chunk * BYTE_LANES:
        vstore_bytes_part(out + chunk * BYTE_LANES, quantized, count - chunk * BYTE_LANES)


cdef inline void _multiply_interleaved_tiles(const QuantizedPanel* panel, const index_t* k_offsets, index_t rows,
                                             const int vectors) noexcept nogil:
    cdef KGroupList k_groups = get_k_groups(panel, k_offsets, vectors)
    cdef const uint8_t* x[MAX_ROWS]
    cdef vint[3 * MAX_ROWS] accumulators
    cdef ChannelParams channel_params
    cdef RequantizationParams requantization
    cdef index_t row = 0, count
    cdef char* out
    cdef int i, j
    while row < rows:
        for i in range(MAX_ROWS):
            x[i] = panel.x + panel.row_offsets[row + i]
        load_header(&channel_params, panel.packed, vectors, False)
        compute_tile(accumulators, x, &k_groups, &channel_params, MAX_ROWS, vectors, True)
        for i in range(MAX_ROWS):  # Otherwise GCC copies the accumulators in each iteration.
            for j in range(vectors):
                accumulators[i * vectors + j] = vpin_int(accumulators[i * vectors + j])
        requantization = panel.requantization[0]
        out = panel.out + row * panel.columns
        count = (rows - row) * panel.columns
        _store_interleaved(out, count, accumulators, &channel_params, &requantization, 0, vectors)
        _store_interleaved(out, count, accumulators, &channel_params, &requantization, 1, vectors)
        _store_interleaved(out, count, accumulators, &channel_params, &requantization, 2, vectors)
        row += MAX_ROWS


cdef index_t multiply_k_interleaved(const QuantizedPanel* panel, const index_t* k_offsets, index_t rows) noexcept nogil:
    if REGISTERS >= 32 and panel.columns > LANES:
        _multiply_interleaved_tiles(panel, k_offsets, rows, 3)
    elif REGISTERS >= 32 and panel.columns == LANES:
        _multiply_interleaved_tiles(panel, k_offsets, rows, 2)
    elif REGISTERS >= 32:
        _multiply_interleaved_tiles(panel, k_offsets, rows, 1)
    return rows
