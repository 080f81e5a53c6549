"""Quantized depthwise convolutions with 8-bit output and exact int32 accumulation.

A tap group is four taps interleaved into each lane, so that one dot product covers them. An output row is divided
into pixel blocks: one pixel, or several if they are also contiguous in the input. A block is divided into chunks of
one byte vector. A chunk's packed weights are sets of four vectors in `vzip` order: the biases, the scales, then each
tap group.
"""

from libc.stdint cimport uint8_t

from nnrt.kernels.abi cimport OK, Context, RangeTask, index_t
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport prefetch, vbits, vfrom_bits, vint, vshuffle
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, ChannelParams, RequantizationParams, can_use_magic_bias, load_channel_params, vdot, vload_bytes,
    vload_bytes_between, vload_bytes_part, vrequantize, vsplat_byte, vstore_bytes, vstore_bytes_part, vzip,
)

cdef enum:
    TAP_GROUP_BYTES = 4 * BYTE_LANES
    BLOCK_ROWS = 32  # Input rows per row block.
    MAX_WINDOW = 5
    MAX_LOADS = 6


cdef struct QDepthwiseParams:
    const uint8_t* x
    index_t image_count
    index_t image_stride
    index_t row_stride
    index_t stride_height  # The vertical stride of the convolution.
    index_t block_stride
    char* out
    index_t height
    index_t row_bytes
    index_t block_bytes
    const char* packed
    index_t tap_group_count
    RequantizationParams requantization


# An arbitrary window, over an input that needs no padding.
cdef struct QDepthwiseArgs:
    QDepthwiseParams params
    index_t sign_flip   # 128 for int8 input, else 0.
    index_t offsets[4]  # Input offsets, four per tap group.


cdef inline vint _convolve_chunk(const QDepthwiseArgs* args, const uint8_t* x, const char* packed,
                                 index_t count) noexcept nogil:
    cdef vint sign_flip = vsplat_byte(args.sign_flip)
    cdef vint[4] accumulators, taps, zipped
    cdef const index_t* offsets = args.offsets
    cdef const char* weights = packed + 2 * TAP_GROUP_BYTES
    cdef index_t _
    cdef int j
    cdef ChannelParams channel_params
    load_channel_params(&channel_params, packed, packed + TAP_GROUP_BYTES, 4, False)
    for j in range(4):
        accumulators[j] = channel_params.biases[j]
    for _ in range(args.params.tap_group_count):
        for j in range(4):
            taps[j] = vload_bytes(x + offsets[j]) if count == BYTE_LANES else vload_bytes_part(x + offsets[j], count)
        vzip(zipped, taps[0] ^ sign_flip, taps[1] ^ sign_flip, taps[2] ^ sign_flip, taps[3] ^ sign_flip)
        for j in range(4):
            accumulators[j] = vdot(accumulators[j], zipped[j], vload_bytes(weights + j * BYTE_LANES))
        offsets, weights = offsets + 4, weights + TAP_GROUP_BYTES
    return vrequantize(accumulators, 4, 4, &channel_params, &args.params.requantization)


cdef inline void _convolve_block(const QDepthwiseArgs* args, const uint8_t* x, char* out, index_t count) noexcept nogil:
    cdef const char* packed = args.params.packed
    while count >= BYTE_LANES:
        vstore_bytes(out, _convolve_chunk(args, x, packed, BYTE_LANES))
        x, out, count = x + BYTE_LANES, out + BYTE_LANES, count - BYTE_LANES
        packed += (2 + args.params.tap_group_count) * TAP_GROUP_BYTES
    if count == BYTE_LANES // 2:  # An unmasked store, unlike a masked one, is forwarded to the next layer's loads.
        vstore_bytes_part(out, _convolve_chunk(args, x, packed, BYTE_LANES // 2), BYTE_LANES // 2)
    elif count:
        vstore_bytes_part(out, _convolve_chunk(args, x, packed, count), count)


cdef void _convolve_rows(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const QDepthwiseParams* args = <const QDepthwiseParams*>raw_args
    cdef const uint8_t* x
    cdef index_t row, out_offset
    for row in range(first, end):
        x = args.x + row // args.height * args.image_stride + row % args.height * args.stride_height * args.row_stride
        out_offset = 0
        while out_offset < args.row_bytes:
            _convolve_block(<const QDepthwiseArgs*>args, x, args.out + row * args.row_bytes + out_offset,
                            min(args.block_bytes, args.row_bytes - out_offset))
            x, out_offset = x + args.block_stride, out_offset + args.block_bytes


# A 3x3 or 5x5 window that slides vertically, so that each input row is interleaved once. A window row is one tap group,
# or two for 5x5. An optional last tap group holds the zero-point correction of weights that exceed int8 when centered,
# and applies to every row.
cdef struct QDepthwiseSlidingArgs:
    QDepthwiseParams params
    index_t window
    index_t input_height
    index_t input_row_bytes
    index_t tap_stride
    index_t pad_top
    index_t pad_bytes
    index_t padding_value
    # For 3x3 with stride 2 and few channels: the lanes of two vectors that form a pixel block.
    const vint* gather_lanes
    const uint8_t* corrected_chunks  # Per chunk, whether it needs the correction tap group.

# Compile-time constants after inlining.
cdef struct SlidingVariant:
    int window
    int stride
    bint has_correction
    int loads_per_tap  # Input vectors per tap: 2 with `gather_lanes`, else 1.
    bint uses_magic_bias
    bint is_interior   # No load crosses the left or right edge of the input.

cdef struct SlidingColumn:
    const uint8_t* x                # The start of the image.
    index_t offsets[MAX_LOADS]      # Relative to the start of a row.
    index_t first_bytes[MAX_LOADS]  # Bytes [first, end) of each load are inside the row.
    index_t end_bytes[MAX_LOADS]
    const char* packed
    ChannelParams channel_params


cdef inline vint _load_tap(const SlidingColumn* column, const uint8_t* x, const int k, vint padding_value,
                           const SlidingVariant variant) noexcept nogil:
    if variant.is_interior:
        return vload_bytes(x + column.offsets[k])
    return vload_bytes_between(x + column.offsets[k], column.first_bytes[k], column.end_bytes[k], padding_value)


cdef inline void _interleave_row(vint* zipped, const QDepthwiseSlidingArgs* args, const SlidingColumn* column,
                                 index_t row, const SlidingVariant variant) noexcept nogil:
    cdef const uint8_t* x = column.x + row * args.params.row_stride
    cdef vint[MAX_WINDOW] taps
    cdef vint padding_value = vsplat_byte(args.padding_value), second_vector
    cdef int j
    if <size_t>row >= <size_t>args.input_height:
        for j in range(8):
            zipped[j] = padding_value
        return
    for j in range(variant.window):
        taps[j] = _load_tap(column, x, j * variant.loads_per_tap, padding_value, variant)
        if variant.loads_per_tap == 2:
            second_vector = _load_tap(column, x, 2 * j + 1, padding_value, variant)
            taps[j] = vbits(vshuffle(vfrom_bits(taps[j]), vfrom_bits(second_vector), args.gather_lanes[0]))
    if variant.window == 3:
        vzip(zipped, taps[0], taps[1], taps[2], taps[2])
    else:
        vzip(zipped, taps[0], taps[1], taps[2], taps[3])
        vzip(zipped + 4, taps[4], taps[4], taps[4], taps[4])


cdef inline void _advance_window(vint* accumulators, const vint* zipped, const vint* cached_weights,
                                 const SlidingColumn* column, const int done, const int position,
                                 const SlidingVariant variant) noexcept nogil:
    """Add an input row to the window that has accumulated `done` rows, if such a window exists.

    `position` is the row's index within the oldest unfinished window.
    """
    cdef const vint* packed = <const vint*>column.packed
    cdef vint accumulator
    cdef int j
    if done > position or (position - done) % variant.stride:
        return
    for j in range(4):
        accumulator = accumulators[4 * (done - 1) + j] if done else column.channel_params.biases[j]
        if variant.window == 3:
            accumulator = vdot(accumulator, zipped[j], cached_weights[4 * done + j])
        else:
            accumulator = vdot(vdot(accumulator, zipped[j], packed[8 + 8 * done + j]), zipped[4 + j],
                               packed[12 + 8 * done + j])
        if variant.has_correction:
            accumulator = vdot(accumulator, zipped[j], packed[20 + j])
        accumulators[4 * done + j] = accumulator


cdef inline void _accumulate_row(vint* accumulators, const vint* cached_weights, const QDepthwiseSlidingArgs* args,
                                 const SlidingColumn* column, index_t row, const int position,
                                 const SlidingVariant variant) noexcept nogil:
    """Add an input row to all windows that cover it. `accumulators` has four vectors per unfinished window."""
    cdef vint[8] zipped
    _interleave_row(zipped, args, column, row + position, variant)
    _advance_window(accumulators, zipped, cached_weights, column, 4, position, variant)
    _advance_window(accumulators, zipped, cached_weights, column, 3, position, variant)
    _advance_window(accumulators, zipped, cached_weights, column, 2, position, variant)
    _advance_window(accumulators, zipped, cached_weights, column, 1, position, variant)
    _advance_window(accumulators, zipped, cached_weights, column, 0, position, variant)


cdef inline void _slide_window(const QDepthwiseSlidingArgs* args, const SlidingColumn* column, char* out, index_t count,
                               index_t row, index_t row_count, const SlidingVariant variant) noexcept nogil:
    cdef vint[12] cached_weights
    cdef vint[4 * MAX_WINDOW] accumulators
    cdef int j, prologue_rows = variant.window - variant.stride
    for j in range(12):
        cached_weights[j] = vload_bytes(column.packed + 2 * TAP_GROUP_BYTES + j * BYTE_LANES)
    _accumulate_row(accumulators, cached_weights, args, column, row, 0, variant)
    if prologue_rows > 1:
        _accumulate_row(accumulators, cached_weights, args, column, row, 1, variant)
    if prologue_rows > 2:
        _accumulate_row(accumulators, cached_weights, args, column, row, 2, variant)
    if prologue_rows > 3:
        _accumulate_row(accumulators, cached_weights, args, column, row, 3, variant)
    while row_count > 0:
        if variant.stride == 2:
            _accumulate_row(accumulators, cached_weights, args, column, row, variant.window - 2, variant)
        _accumulate_row(accumulators, cached_weights, args, column, row, variant.window - 1, variant)
        vstore_bytes_part(out,
                          vrequantize(accumulators + 4 * (variant.window - 1), 4, 4, &column.channel_params,
                                      &args.params.requantization), count)
        out, row, row_count = out + args.params.row_bytes, row + variant.stride, row_count - 1


cdef inline void _slide_chunk(const QDepthwiseSlidingArgs* args, const uint8_t* x, const char* packed, char* out,
                              index_t chunk, index_t row, index_t row_count,
                              const SlidingVariant variant) noexcept nogil:
    """Compute one chunk of every pixel block in a row block."""
    cdef index_t extent = (variant.window - 1) * args.tap_stride + variant.loads_per_tap * BYTE_LANES
    cdef index_t out_offset = chunk, offset = chunk - args.pad_bytes, count, start, k
    cdef SlidingVariant interior = SlidingVariant(variant.window, variant.stride, variant.has_correction,
                                                  variant.loads_per_tap, variant.uses_magic_bias, True)
    cdef SlidingColumn column
    column.x, column.packed = x, packed
    load_channel_params(&column.channel_params, packed, packed + TAP_GROUP_BYTES, 4, variant.uses_magic_bias)
    while out_offset < args.params.row_bytes:
        count = min(args.params.block_bytes - chunk, args.params.row_bytes - out_offset, <index_t>BYTE_LANES)
        for k in range(variant.window * variant.loads_per_tap):
            column.offsets[k] = (offset + k // variant.loads_per_tap * args.tap_stride
                                 + k % variant.loads_per_tap * BYTE_LANES)
        if offset >= 0 and offset + extent <= args.input_row_bytes:
            _slide_window(args, &column, out + out_offset, count, row, row_count, interior)
        else:
            for k in range(variant.window * variant.loads_per_tap):
                start = column.offsets[k]
                column.first_bytes[k] = min(max(-start, 0), <index_t>BYTE_LANES)
                column.end_bytes[k] = min(max(args.input_row_bytes - start, column.first_bytes[k]), <index_t>BYTE_LANES)
                # Even a fully masked load takes 125 ns on an unmapped page.
                if column.first_bytes[k] == column.end_bytes[k]:
                    column.offsets[k] = 0
            _slide_window(args, &column, out + out_offset, count, row, row_count, variant)
        out_offset, offset = out_offset + args.params.block_bytes, offset + args.params.block_stride


cdef inline void _slide_row_block(const QDepthwiseSlidingArgs* raw_args, index_t image, index_t first,
                                  index_t row_count, const SlidingVariant variant) noexcept nogil:
    cdef QDepthwiseSlidingArgs args = raw_args[0]  # A local copy, which byte stores cannot alias.
    cdef const uint8_t* x = args.params.x + image * args.params.image_stride
    cdef const char* packed = args.params.packed
    cdef char* out = args.params.out + (image * args.params.height + first) * args.params.row_bytes
    cdef index_t row = first * variant.stride - args.pad_top
    cdef index_t packed_bytes = (2 + args.params.tap_group_count) * TAP_GROUP_BYTES, chunk = 0, k
    cdef SlidingVariant uncorrected = SlidingVariant(variant.window, variant.stride, False, variant.loads_per_tap,
                                                     variant.uses_magic_bias, False)
    while chunk < args.params.block_bytes:
        for k in range(packed_bytes // 64):
            prefetch(packed + packed_bytes + 64 * k)
        if variant.has_correction and args.corrected_chunks[chunk // BYTE_LANES]:
            _slide_chunk(&args, x, packed, out, chunk, row, row_count, variant)
        else:
            _slide_chunk(&args, x, packed, out, chunk, row, row_count, uncorrected)
        chunk, packed = chunk + BYTE_LANES, packed + packed_bytes


cdef inline void _slide_rows(const void* raw_args, index_t row, index_t end,
                             const SlidingVariant variant) noexcept nogil:
    cdef const QDepthwiseSlidingArgs* args = <const QDepthwiseSlidingArgs*>raw_args
    cdef index_t block_rows = BLOCK_ROWS // variant.stride, first, count
    cdef SlidingVariant magic_bias_variant = SlidingVariant(variant.window, variant.stride, variant.has_correction,
                                                            variant.loads_per_tap, True, False)
    while row < end:
        first = row % args.params.height
        count = min(end - row, args.params.height - first)
        count = count if count <= 2 * block_rows else block_rows
        if variant.window == 3 and can_use_magic_bias(&args.params.requantization):
            _slide_row_block(args, row // args.params.height, first, count, magic_bias_variant)
        else:
            _slide_row_block(args, row // args.params.height, first, count, variant)
        row += count


cdef void _slide_3x3(const void* args, index_t row, index_t end, index_t thread) noexcept nogil:
    _slide_rows(args, row, end, SlidingVariant(3, 1, False, 1, False, False))


cdef void _slide_3x3_stride2(const void* args, index_t row, index_t end, index_t thread) noexcept nogil:
    _slide_rows(args, row, end, SlidingVariant(3, 2, False, 1, False, False))


cdef void _slide_3x3_stride2_gathered(const void* args, index_t row, index_t end, index_t thread) noexcept nogil:
    _slide_rows(args, row, end, SlidingVariant(3, 2, False, 2, False, False))


cdef void _slide_3x3_corrected(const void* args, index_t row, index_t end, index_t thread) noexcept nogil:
    _slide_rows(args, row, end, SlidingVariant(3, 1, True, 1, False, False))


cdef void _slide_3x3_stride2_corrected(const void* args, index_t row, index_t end, index_t thread) noexcept nogil:
    _slide_rows(args, row, end, SlidingVariant(3, 2, True, 1, False, False))


cdef void _slide_5x5(const void* args, index_t row, index_t end, index_t thread) noexcept nogil:
    _slide_rows(args, row, end, SlidingVariant(5, 1, False, 1, False, False))


cdef void _slide_5x5_stride2(const void* args, index_t row, index_t end, index_t thread) noexcept nogil:
    _slide_rows(args, row, end, SlidingVariant(5, 2, False, 1, False, False))


cdef api int qconv_depthwise_pixel(const QDepthwiseArgs* args, Context* context) noexcept nogil:
    """Compute an 8-bit depthwise convolution on one thread; chosen when the output is a single pixel."""
    _convolve_block(args, args.params.x, args.params.out, args.params.row_bytes)
    return OK


cdef inline int _parallelize_rows(Context* context, RangeTask task, const QDepthwiseParams* args) noexcept nogil:
    cdef index_t row_count = args.image_count * args.height
    return parallelize_range(context, task, args, row_count,
                             row_count * args.row_bytes * args.tap_group_count // BYTE_LANES)


cdef api int qconv_depthwise(const QDepthwiseArgs* args, Context* context) noexcept nogil:
    """Compute an 8-bit depthwise convolution with any window; chosen when the sliding kernel does not apply."""
    return _parallelize_rows(context, _convolve_rows, &args.params)


cdef api int qconv_depthwise_sliding(const QDepthwiseSlidingArgs* args, Context* context) noexcept nogil:
    """Compute an 8-bit depthwise convolution by sliding; chosen for 3x3 and 5x5 with vertical stride 1 or 2."""
    cdef RangeTask task
    if args.window == 5:
        task = &_slide_5x5 if args.params.stride_height == 1 else &_slide_5x5_stride2
    elif args.params.tap_group_count == 4:
        task = &_slide_3x3_corrected if args.params.stride_height == 1 else &_slide_3x3_stride2_corrected
    elif args.params.stride_height == 1:
        task = &_slide_3x3
    else:
        task = &_slide_3x3_stride2_gathered if args.gather_lanes else &_slide_3x3_stride2
    return _parallelize_rows(context, task, &args.params)
