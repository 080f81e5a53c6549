"""A quantized small-K convolution with a ReLU, fused with the 3x3 depthwise convolution that follows it.

The intermediate tensor is a ring buffer of the latest rows of one channel panel, which stays in L1. It holds pixel
groups: each lane has one channel of four adjacent pixels, a layout that costs a GEMM tile nothing extra to store.
The depthwise stage therefore needs no interleaving. A window that starts at the first or second pixel of a group
lies inside that group, and the other two lie in a blend of it and the next. Padding is 0, the ReLU's zero point.

With HAS_INT16_DOT a pixel group is two pixel pairs, as int16, so that it is widened only once. A window row is then two
int16 dot products, of consecutive pairs, and needs no blend. The weights are int16, and so have no residuals.
"""

from libc.stdint cimport uint8_t

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.quantized.gemm cimport QGemmArgs, select_panel, list_k_offsets, init_panel
from nnrt.kernels.quantized.small_k cimport MAX_SMALL_K_GROUPS, compute_tile
from nnrt.kernels.quantized.small_k_blocks cimport (
    BlockPanel, PackedTiles, TileCursor, compute_block_tile, load_block_panel, pack_tiles, start_packing_tiles,
)
from nnrt.kernels.quantized.microkernel cimport (
    MAX_ROWS, MAX_VECTORS, KGroupList, QuantizedPanel, get_k_groups, get_max_panel_width, load_header,
)
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES, REGISTERS, prefetch, vint, vsplat_int
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_FUSED_MULTIPLY_ADD, HAS_BYTE_DOT, HAS_INT16_DOT, ChannelParams, RequantizationParams,
    can_use_magic_bias, load_channel_params, vaccumulate, vblend_int16, vdot, vdot_int16, vload_bytes, vpack_to_int16,
    vpack_to_uint8, vpermute_after_pack, vpin_int, vrequantize, vrescale, vstore_bytes, vstore_bytes_part,
    vstore_quarter, vtranspose_bytes, vuint16,
)

cdef enum:
    PANEL_BYTES = REGISTERS // 8 * BYTE_LANES  # One lane for each column of the widest panel.
    PIXEL_GROUP_BYTES = PANEL_BYTES * (1 + HAS_INT16_DOT)
    # Weight vectors: three window rows, each aligned for the four start pixels, or for two as two pairs.
    TAPS = 12
    TAP_BYTES = (2 + TAPS) * BYTE_LANES
    MAX_RING_ROWS = 16
    # Output bytes per row block. Every panel traverses the block, so it should stay in L2.
    ROW_BLOCK_BYTES = 384 << 10
    # Two rows of the first convolution are recomputed at each block boundary.
    MIN_BLOCK_ROWS = 12
    # Divided by a row block's pixel count, this prefetches slightly more than one panel.
    PANEL_PREFETCH_BYTES = 24 * BYTE_LANES

cdef enum ConvMethod:
    K_GROUPS, UNCENTERED_BLOCKS, CENTERED_BLOCKS


# The part of one channel vector's centered weights that exceeds int8.
cdef struct WeightResidual:
    index_t row_mask  # One bit per window row that has a nonzero residual.
    index_t index     # Into `residual_taps`, in units of TAPS vectors.

cdef struct ConvDepthwiseArgs:
    index_t image_count
    index_t height
    index_t width
    index_t stride                   # 1 or 2, on both spatial axes.
    index_t pad_top
    index_t pad_left
    const char* taps                 # Per channel vector: the biases, the scales and TAPS weight vectors.
    const WeightResidual* residuals  # Per channel vector; or NULL.
    const vint* residual_taps
    char* out
    index_t channels                 # The last vector ends at the last channel, so it may overlap the previous one.
    index_t is_channel_blocked       # The output has one block of pixels per channel vector, instead of channels last.
    RequantizationParams requantization
    char* scratch                    # Per thread: the ring buffer and one row of zeros.
    index_t ring_rows                # A power of two, from 4 to MAX_RING_ROWS.
    index_t groups_per_row
    index_t max_block_rows           # The most output rows whose input fits the scratch of `conv.small_k_blocks`; or 0.
    QGemmArgs conv                   # Its column count is a multiple of LANES.

cdef struct ConvDepthwiseJob:
    const ConvDepthwiseArgs* args
    index_t row_block_count  # Per image.
    index_t panel_count

# The state of one work item: one channel panel in one row block of one image.
cdef struct ConvDepthwiseItem:
    const ConvDepthwiseArgs* args
    QuantizedPanel panel
    index_t k_offsets[MAX_SMALL_K_GROUPS]
    index_t column
    ConvMethod method
    BlockPanel block_panel  # Unless `method` is K_GROUPS.
    char* ring
    char* out

# A range of output rows, and the ring buffer rows that they read.
cdef struct OutputRowRange:
    index_t first
    index_t count
    const char* input_rows[MAX_RING_ROWS]

# Output pixels that are stored one iteration late, since waiting for their requantization would fill the scheduler.
cdef struct PendingPixels:
    vint quantized
    index_t count
    char* out

# Compile-time constants after inlining.
cdef struct ConvDepthwiseVariant:
    int stride
    bint is_channel_blocked
    bint has_residuals
    bint uses_magic_bias
    int first_pixel  # The index in a ring buffer row at which the first window starts.


cdef inline char* _get_ring_row(const ConvDepthwiseItem* item, index_t row) noexcept nogil:
    cdef const ConvDepthwiseArgs* args = item.args
    cdef index_t slot = row & (args.ring_rows - 1) if <size_t>row < <size_t>args.conv.height else args.ring_rows
    return item.ring + slot * args.groups_per_row * PIXEL_GROUP_BYTES


cdef inline void _store_pixel_group(char* out, const vint* accumulators, const ChannelParams* channel_params,
                                    index_t shift, const int pixel_count, const int vectors) noexcept nogil:
    cdef vint[4] rounded
    cdef vint quantized
    cdef int i, j
    for j in range(vectors):
        for i in range(4):
            if i < pixel_count:
                rounded[i] = vrescale(accumulators[i * vectors + j], channel_params, j)
            else:
                rounded[i] = vsplat_int(0)
        if HAS_INT16_DOT:  # The even bytes become the first pair, and the odd bytes the second.
            rounded[1], rounded[2] = rounded[2], rounded[1]
        quantized = vpack_to_uint8(vpack_to_int16(rounded[0], rounded[1]), vpack_to_int16(rounded[2], rounded[3]))
        quantized = vtranspose_bytes(quantized)
        if HAS_INT16_DOT:
            vstore_bytes(out + j * BYTE_LANES, quantized & vsplat_int(0xff00ff))
            vstore_bytes(out + PANEL_BYTES + j * BYTE_LANES, <vint>(<vuint16>quantized >> 8))
        else:
            vstore_bytes(out + j * BYTE_LANES, quantized << 8 * shift)


cdef inline void _compute_conv_tile(char* out, const uint8_t* start, index_t pixel_stride, KGroupList* k_groups,
                                    const ChannelParams* channel_params, index_t shift, const int pixel_count,
                                    const int vectors) noexcept nogil:
    cdef vint[4 * MAX_VECTORS] accumulators
    cdef const uint8_t* x[MAX_ROWS]
    cdef int i
    for i in range(pixel_count):
        x[i] = start + i * pixel_stride
    compute_tile(accumulators, x, k_groups, channel_params, pixel_count, vectors, False)
    _store_pixel_group(out, accumulators, channel_params, shift, pixel_count, vectors)
    if pixel_count == 8:
        _store_pixel_group(out + PIXEL_GROUP_BYTES, accumulators + 4 * vectors, channel_params, 0, 4, vectors)


cdef inline char* _get_first_group(const ConvDepthwiseItem* item, index_t row) noexcept nogil:
    """Return the pixel group that holds the first pixel of `row`. With pixel pairs, it starts with that pixel."""
    cdef index_t pad_left = item.args.pad_left
    return _get_ring_row(item, row) + ((pad_left + 1 >> 1) if HAS_INT16_DOT else pad_left >> 2) * PANEL_BYTES


cdef inline void _compute_block_group(char* out, BlockPanel* block_panel, TileCursor* cursor,
                                      const ChannelParams* channel_params, const int pixel_count,
                                      const bint is_centered) noexcept nogil:
    cdef vint[4 * MAX_VECTORS] accumulators
    compute_block_tile(accumulators, block_panel, cursor, pixel_count, is_centered)
    _store_pixel_group(out, accumulators, channel_params, 0, pixel_count, get_max_panel_width() // LANES)


cdef inline void _compute_block_rows(ConvDepthwiseItem* item, index_t row, index_t end,
                                     const bint is_centered) noexcept nogil:
    """Like `_compute_conv_rows`, from the next packed tiles."""
    cdef TileCursor cursor = item.block_panel.cursor
    cdef ChannelParams channel_params
    cdef index_t remaining
    cdef char* out
    load_header(&channel_params, item.panel.packed, get_max_panel_width() // LANES, HAS_FUSED_MULTIPLY_ADD)
    for row in range(row, end):
        out, remaining = _get_first_group(item, row), item.args.conv.width
        while remaining >= 4:
            _compute_block_group(out, &item.block_panel, &cursor, &channel_params, 4, is_centered)
            out, remaining = out + PIXEL_GROUP_BYTES, remaining - 4
        if remaining == 3:
            _compute_block_group(out, &item.block_panel, &cursor, &channel_params, 3, is_centered)
        elif remaining == 2:
            _compute_block_group(out, &item.block_panel, &cursor, &channel_params, 2, is_centered)
        elif remaining == 1:
            _compute_block_group(out, &item.block_panel, &cursor, &channel_params, 1, is_centered)
    item.block_panel.cursor = cursor


cdef void _dispatch_block_rows(ConvDepthwiseItem* item, index_t row, index_t end) noexcept nogil:
    if HAS_INT16_DOT and item.method == CENTERED_BLOCKS:
        _compute_block_rows(item, row, end, True)
    elif HAS_INT16_DOT:
        _compute_block_rows(item, row, end, False)


cdef inline void _compute_conv_rows(const ConvDepthwiseItem* item, index_t row, index_t end,
                                    const int vectors) noexcept nogil:
    """Compute rows [row, end) of the first convolution into the ring buffer."""
    cdef index_t pixel_stride = item.args.conv.pixel_stride, remaining, shift, pixel_count
    cdef KGroupList k_groups = get_k_groups(&item.panel, item.k_offsets, vectors)
    cdef ChannelParams channel_params
    cdef const uint8_t* x
    cdef char* out
    load_header(&channel_params, item.panel.packed, vectors, HAS_FUSED_MULTIPLY_ADD)
    k_groups.prefetch_address += ((row - item.panel.row) * ((item.args.conv.width + 3) >> 2)
                                  * k_groups.count * k_groups.prefetch_stride)
    for row in range(row, end):
        x = item.panel.x + row * item.args.conv.image_row_stride
        out = _get_first_group(item, row)
        remaining, shift = item.args.conv.width, 0 if HAS_INT16_DOT else item.args.pad_left & 3
        while remaining:
            if not shift:
                while vectors <= 1 + HAS_BYTE_DOT and remaining >= 8:
                    _compute_conv_tile(out, x, pixel_stride, &k_groups, &channel_params, 0, 8, vectors)
                    x, out, remaining = x + 8 * pixel_stride, out + 2 * PIXEL_GROUP_BYTES, remaining - 8
                while remaining >= 4:
                    _compute_conv_tile(out, x, pixel_stride, &k_groups, &channel_params, 0, 4, vectors)
                    x, out, remaining = x + 4 * pixel_stride, out + PIXEL_GROUP_BYTES, remaining - 4
            pixel_count = min(remaining, 4 - shift)
            if pixel_count == 3:
                _compute_conv_tile(out, x, pixel_stride, &k_groups, &channel_params, shift, 3, vectors)
            elif pixel_count == 2:
                _compute_conv_tile(out, x, pixel_stride, &k_groups, &channel_params, shift, 2, vectors)
            elif pixel_count == 1:
                _compute_conv_tile(out, x, pixel_stride, &k_groups, &channel_params, shift, 1, vectors)
            x = x + pixel_count * pixel_stride
            out = out + PIXEL_GROUP_BYTES
            remaining = remaining - pixel_count
            shift = 0


cdef void _dispatch_conv_rows(const ConvDepthwiseItem* item, index_t row, index_t end) noexcept nogil:
    if REGISTERS >= 32 and item.panel.columns > 3 * LANES:
        _compute_conv_rows(item, row, end, 4)
    elif REGISTERS >= 32 and item.panel.columns > 2 * LANES:
        _compute_conv_rows(item, row, end, 3)
    elif item.panel.columns > LANES:
        _compute_conv_rows(item, row, end, 2)
    else:
        _compute_conv_rows(item, row, end, 1)


cdef inline void _accumulate_window_row(vint* accumulators, const char* row, const vint* weights,
                                        const int stride) noexcept nogil:
    """Accumulate one window row for four output pixels."""
    cdef vint pixel_group
    cdef int i
    for i in range(4):
        pixel_group = vload_bytes(row + i * stride // 4 * PIXEL_GROUP_BYTES)
        if i * stride & 2:
            pixel_group = vblend_int16(vload_bytes(row + (i * stride // 4 + 1) * PIXEL_GROUP_BYTES), pixel_group)
        accumulators[i] = vdot(accumulators[i], pixel_group, weights[i * stride & 3])


cdef inline void _accumulate_pair_row(vint* accumulators, const char* row, const vint* weights, const bint is_first,
                                      const int pixel_count, const ConvDepthwiseVariant variant) noexcept nogil:
    """Accumulate one window row of pixel pairs. If `is_first`, every accumulator starts from the first one."""
    cdef vint[5] pairs
    cdef vint[4] loaded
    cdef vint[2] products
    cdef vint initial = accumulators[0]
    cdef int i, j, k, start
    for i in range((variant.first_pixel + (pixel_count - 1) * variant.stride) // 2 + 2):
        pairs[i] = vpin_int(vload_bytes(row + i * PANEL_BYTES))
    for i in range(4):
        loaded[i] = weights[i]
    for j in range(2):
        for i in range(0, pixel_count, 2):  # Two multiplications, then two additions, balance the ports best.
            for k in range(2):
                start = variant.first_pixel + (i + k) * variant.stride
                products[k] = vpin_int(vdot_int16(pairs[start // 2 + j], loaded[2 * (start & 1) + j]))
            for k in range(2):
                accumulators[i + k] = vaccumulate(products[k], initial if is_first and not j else accumulators[i + k])


cdef inline void _accumulate_windows(vint* accumulators, const char** x, index_t offset, const vint* weights,
                                     const vint* residuals, index_t residual_row_mask,
                                     const ChannelParams* channel_params, const int pixel_count,
                                     const ConvDepthwiseVariant variant) noexcept nogil:
    """Compute the sums of `pixel_count` output pixels: four, or two with pixel pairs. `x` has the three rows."""
    cdef int i
    for i in range(4):
        accumulators[i] = channel_params.biases[0]
    for i in range(3):
        if HAS_INT16_DOT:
            _accumulate_pair_row(accumulators, x[i] + offset, weights + 4 * i, i == 0, pixel_count, variant)
        else:
            _accumulate_window_row(accumulators, x[i] + offset, weights + 4 * i, variant.stride)
        if variant.has_residuals and residual_row_mask >> i & 1:
            _accumulate_window_row(accumulators, x[i] + offset, residuals + 4 * i, variant.stride)


cdef inline void _store_pixels(char* out, vint quantized, index_t count, index_t pixel_stride,
                               const bint is_channel_blocked) noexcept nogil:
    cdef int i
    quantized = vpermute_after_pack(quantized, 0)
    if is_channel_blocked and (LANES == 16 or count == 4):
        vstore_bytes_part(out, quantized, count * LANES)
    else:
        for i in range(4):
            if i < count:
                vstore_quarter(out + i * pixel_stride, quantized, i)


cdef inline void _store_pending(PendingPixels* pending, index_t pixel_stride,
                                const bint is_channel_blocked) noexcept nogil:
    cdef vint quantized = vpin_int(pending.quantized)
    if pending.count == 4:
        _store_pixels(pending.out, quantized, 4, pixel_stride, is_channel_blocked)
    else:
        _store_pixels(pending.out, quantized, pending.count, pixel_stride, is_channel_blocked)
    pending.out += pending.count * pixel_stride


cdef inline void _compute_depthwise_rows(const ConvDepthwiseItem* item, index_t vector, WeightResidual residual,
                                         const OutputRowRange* row_range,
                                         const ConvDepthwiseVariant variant) noexcept nogil:
    """Compute the depthwise output rows of `row_range`, for one channel vector of the panel."""
    cdef const ConvDepthwiseArgs* args = item.args
    cdef index_t column = item.column + vector * LANES, width = args.width, row, remaining, offset
    cdef index_t pixel_stride = LANES if variant.is_channel_blocked else args.channels
    cdef const char* packed = args.taps + column // LANES * TAP_BYTES
    cdef const char* prefetch_address = packed + item.panel.columns // LANES * TAP_BYTES
    cdef char* out = item.out + row_range.first * width * pixel_stride
    cdef const vint* residuals = args.residual_taps + residual.index * TAPS
    cdef RequantizationParams requantization = args.requantization
    cdef ChannelParams channel_params
    cdef const char* x[3]
    cdef vint[TAPS] weights
    cdef vint[4] accumulators
    cdef PendingPixels pending
    cdef int i
    out += column * args.height * width if variant.is_channel_blocked else min(column, args.channels - LANES)
    pending.quantized, pending.count, pending.out = vsplat_int(0), 0, out
    load_channel_params(&channel_params, packed, packed + BYTE_LANES, 1, variant.uses_magic_bias)
    for i in range(TAPS):
        weights[i] = vload_bytes(packed + (2 + i) * BYTE_LANES)
    for row in range(row_range.count):
        for i in range(3):
            x[i] = row_range.input_rows[row * variant.stride + i]
        prefetch(prefetch_address + 128 * (row & 7))
        prefetch(prefetch_address + 128 * (row & 7) + 64)
        remaining, offset = width, vector * BYTE_LANES
        while remaining > 2 * HAS_INT16_DOT:
            _accumulate_windows(accumulators, x, offset, weights, residuals, residual.row_mask, &channel_params, 4,
                                variant)
            _store_pending(&pending, pixel_stride, variant.is_channel_blocked)
            pending.quantized = vrequantize(accumulators, 4, 1, &channel_params, &requantization)
            pending.count = min(remaining, 4)
            remaining, offset = remaining - 4, offset + variant.stride * PIXEL_GROUP_BYTES
        if HAS_INT16_DOT and remaining > 0:
            _accumulate_windows(accumulators, x, offset, weights, residuals, 0, &channel_params, 2, variant)
            _store_pending(&pending, pixel_stride, variant.is_channel_blocked)
            pending.quantized = vrequantize(accumulators, 2, 1, &channel_params, &requantization)
            pending.count = remaining
    _store_pending(&pending, pixel_stride, variant.is_channel_blocked)


cdef inline void _compute_depthwise_panel(const ConvDepthwiseItem* item, const OutputRowRange* row_range,
                                          const int stride, const bint is_channel_blocked) noexcept nogil:
    cdef bint uses_magic_bias = can_use_magic_bias(&item.args.requantization)
    cdef index_t vector
    cdef WeightResidual residual
    for vector in range(item.panel.columns // LANES):
        residual = item.args.residuals[item.column // LANES + vector] if item.args.residuals else WeightResidual(0, 0)
        if HAS_INT16_DOT:
            residual.row_mask = 0
        if HAS_INT16_DOT and item.args.pad_left & 1 and uses_magic_bias:
            _compute_depthwise_rows(item, vector, residual, row_range,
                                    ConvDepthwiseVariant(stride, is_channel_blocked, False, True, 1))
        elif HAS_INT16_DOT and item.args.pad_left & 1:
            _compute_depthwise_rows(item, vector, residual, row_range,
                                    ConvDepthwiseVariant(stride, is_channel_blocked, False, False, 1))
        elif residual.row_mask and uses_magic_bias:
            _compute_depthwise_rows(item, vector, residual, row_range,
                                    ConvDepthwiseVariant(stride, is_channel_blocked, True, True, 0))
        elif residual.row_mask:
            _compute_depthwise_rows(item, vector, residual, row_range,
                                    ConvDepthwiseVariant(stride, is_channel_blocked, True, False, 0))
        elif uses_magic_bias:
            _compute_depthwise_rows(item, vector, residual, row_range,
                                    ConvDepthwiseVariant(stride, is_channel_blocked, False, True, 0))
        else:
            _compute_depthwise_rows(item, vector, residual, row_range,
                                    ConvDepthwiseVariant(stride, is_channel_blocked, False, False, 0))


cdef void _dispatch_depthwise_rows(const ConvDepthwiseItem* item, const OutputRowRange* row_range) noexcept nogil:
    if item.args.stride == 1 and item.args.is_channel_blocked:
        _compute_depthwise_panel(item, row_range, 1, True)
    elif item.args.stride == 1:
        _compute_depthwise_panel(item, row_range, 1, False)
    elif item.args.is_channel_blocked:
        _compute_depthwise_panel(item, row_range, 2, True)
    else:
        _compute_depthwise_panel(item, row_range, 2, False)


cdef inline ConvMethod _pack_row_block(PackedTiles* tiles, const ConvDepthwiseItem* item, index_t row, index_t end,
                                       index_t thread) noexcept nogil:
    """Try to pack the input of output rows [row, end), and return the method for their full panels."""
    cdef const ConvDepthwiseArgs* args = item.args
    cdef const QGemmArgs* conv = &args.conv
    row = max(row * args.stride - args.pad_top, 0)
    end = min((end - 1) * args.stride - args.pad_top + 3, conv.height)
    if not HAS_INT16_DOT or not conv.small_k_blocks.max_half_square_sum or row >= end or not conv.width:
        return K_GROUPS
    start_packing_tiles(tiles, &conv.small_k_blocks, &item.panel, (end - row) * (conv.width + 3 >> 2), thread)
    for row in range(row, end):
        if not pack_tiles(tiles, item.panel.x + row * conv.image_row_stride, NULL, conv.pixel_stride, conv.width):
            return K_GROUPS
    return CENTERED_BLOCKS if conv.small_k_blocks.center else UNCENTERED_BLOCKS


cdef inline void _run_item(ConvDepthwiseItem* item, index_t row, index_t end) noexcept nogil:
    cdef const ConvDepthwiseArgs* args = item.args
    cdef index_t max_rows = (args.ring_rows - 3 >> args.stride - 1) + 1
    cdef index_t next_conv_row = max(row * args.stride - args.pad_top, 0), top, count, k
    cdef OutputRowRange row_range
    item.panel.row = next_conv_row
    item.panel.prefetch_stride = min(PANEL_PREFETCH_BYTES // max((end - row) * args.stride * args.conv.width, 1),
                                     <index_t>BYTE_LANES)
    while row < end:
        row_range.first, row_range.count = row, min(max_rows, end - row)
        top, count = row * args.stride - args.pad_top, (row_range.count - 1) * args.stride + 3
        for k in range(count):
            row_range.input_rows[k] = _get_ring_row(item, top + k)
        if item.method == K_GROUPS:
            _dispatch_conv_rows(item, next_conv_row, min(top + count, args.conv.height))
        else:
            _dispatch_block_rows(item, next_conv_row, min(top + count, args.conv.height))
        _dispatch_depthwise_rows(item, &row_range)
        row, next_conv_row = row + row_range.count, max(next_conv_row, top + count)


cdef inline void _clear_pixel_groups(char* row, index_t first, index_t end) noexcept nogil:
    cdef index_t pixel_group
    cdef int j
    for pixel_group in range(first, end):
        for j in range(PIXEL_GROUP_BYTES // BYTE_LANES):
            vstore_bytes(row + pixel_group * PIXEL_GROUP_BYTES + j * BYTE_LANES, vsplat_int(0))


cdef inline void _clear_padding(char* ring, const ConvDepthwiseArgs* args) noexcept nogil:
    cdef index_t end_group = (args.pad_left + args.conv.width) >> 2, _
    for _ in range(args.ring_rows):
        _clear_pixel_groups(ring, 0, (args.pad_left + 3) >> 2)
        _clear_pixel_groups(ring, end_group, args.groups_per_row)
        ring += args.groups_per_row * PIXEL_GROUP_BYTES
    _clear_pixel_groups(ring, 0, args.groups_per_row)


cdef void _run_items(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const ConvDepthwiseJob* job = <const ConvDepthwiseJob*>raw_args
    cdef const ConvDepthwiseArgs* args = job.args
    cdef index_t item_index, image, row_block, row, end_row
    cdef ConvMethod method = K_GROUPS
    cdef PackedTiles tiles
    cdef ConvDepthwiseItem item
    item.args = args
    item.ring = args.scratch + thread * (args.ring_rows + 1) * args.groups_per_row * PIXEL_GROUP_BYTES
    _clear_padding(item.ring, args)
    init_panel(&item.panel, &args.conv)
    list_k_offsets(item.k_offsets, &item.panel, &args.conv)
    for item_index in range(first, end):
        image = item_index // job.panel_count // job.row_block_count
        row_block = item_index // job.panel_count % job.row_block_count
        item.panel.x = args.conv.x + image * args.conv.image_stride
        item.out = args.out + image * args.height * args.width * args.channels
        item.column = item_index % job.panel_count * args.conv.panel_width
        select_panel(&item.panel, item.k_offsets, &args.conv, args.conv.packed, 0, item.column)
        row = args.height * row_block // job.row_block_count
        end_row = args.height * (row_block + 1) // job.row_block_count
        if item_index == first or not item.column:
            method = _pack_row_block(&tiles, &item, row, end_row, thread)
        item.method = method if item.panel.columns == get_max_panel_width() else K_GROUPS
        if item.method != K_GROUPS:
            load_block_panel(&item.block_panel, &tiles, &item.panel, item.k_offsets, HAS_FUSED_MULTIPLY_ADD)
        _run_item(&item, row, end_row)


cdef api int qconv_fused_depthwise(const ConvDepthwiseArgs* args, Context* context) noexcept nogil:
    """Compute an 8-bit convolution and a 3x3 depthwise one together; chosen if the first has small K and a ReLU."""
    cdef index_t pixel_count = args.height * args.width
    cdef index_t panel_count = (args.conv.columns - 1) // args.conv.panel_width + 1
    cdef index_t work = (args.conv.rows * (args.conv.depth * args.conv.segment_count + 8)
                         + args.image_count * pixel_count * 20)
    cdef index_t nanoseconds = work * args.conv.columns // (LANES * (28 if HAS_BYTE_DOT else 8))
    cdef index_t min_block_count = (args.height - 1) // args.max_block_rows + 1 if args.max_block_rows else 1
    cdef index_t row_block_count = max(pixel_count * args.channels // ROW_BLOCK_BYTES + 1, min_block_count)
    if args.image_count < context.thread_count and nanoseconds >= context.min_parallel_nanoseconds:
        row_block_count = (row_block_count + context.thread_count - 1) // context.thread_count * context.thread_count
    row_block_count = max(min(row_block_count, args.height // MIN_BLOCK_ROWS), min_block_count, 1)
    cdef ConvDepthwiseJob job = ConvDepthwiseJob(args, row_block_count, panel_count)
    return parallelize_range(
        context, _run_items, &job,
        args.image_count * job.row_block_count * panel_count if pixel_count else 0, nanoseconds,
    )
