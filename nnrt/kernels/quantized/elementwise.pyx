"""Elementwise kernels on contiguous 8-bit tensors: quantize, add, multiply and pad. Results saturate."""

from libc.math cimport NAN, rintf
from libc.stdint cimport int32_t, uint8_t

from nnrt.kernels.abi cimport OK, Context, RangeTask, index_t
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport (
    LANES, vfloat, vint, vlane, vless, vload, vload_part, vmask_bits, vmax, vmin, vnot_equal, vround_to_int, vselect,
    vsplat, vsplat_int, vto_float,
)
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, MODE_ZERO_POINT, RequantizationParams, count_chunks, vadd_dot_int16, vload_bytes, vload_bytes_between,
    vload_bytes_part, vpack_quantized, vpermute_after_pack, vsplat_byte, vstore_bytes, vstore_bytes_part, vwiden,
    vzip_high_bytes, vzip_low_bytes,
)
from nnrt.kernels.simd.functions cimport vmax_across


cdef struct FitQuantizationArgs:
    const float* x
    index_t rows
    index_t columns
    float* scales
    int32_t* zero_points


cdef void _fit_rows(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const FitQuantizationArgs* args = <const FitQuantizationArgs*>raw_args
    cdef vfloat[4] minima, maxima, squares
    cdef vfloat value
    cdef const float* x
    cdef float low, high, scale
    cdef index_t row, remaining
    cdef int j
    for row in range(first, end):
        x, remaining = args.x + row * args.columns, args.columns
        for j in range(4):
            minima[j] = maxima[j] = squares[j] = vsplat(0)
        while remaining >= 4 * LANES:
            for j in range(4):
                value = vload(x + j * LANES)
                minima[j], maxima[j] = vmin(minima[j], value), vmax(maxima[j], value)
                squares[j] = value * value + squares[j]
            x, remaining = x + 4 * LANES, remaining - 4 * LANES
        while remaining > 0:
            value = vload_part(x, min(remaining, <index_t>LANES))
            minima[0], maxima[0] = vmin(minima[0], value), vmax(maxima[0], value)
            squares[0] = value * value + squares[0]
            x, remaining = x + LANES, remaining - LANES
        low = -vlane(vmax_across(-vmin(vmin(minima[0], minima[1]), vmin(minima[2], minima[3]))), 0)
        high = vlane(vmax_across(vmax(vmax(maxima[0], maxima[1]), vmax(maxima[2], maxima[3]))), 0)
        scale = <float>1 if high == low else (high - low) / <float>255
        # The sum of squares is NaN only if an input is NaN.
        value = (squares[0] + squares[1]) + (squares[2] + squares[3])
        if vmask_bits(vnot_equal(value, value)):
            scale = NAN
        low = rintf(-low / scale)
        args.scales[row], args.zero_points[row] = scale, 255 if low > 255 else <int32_t>low if low > 0 else 0


cdef api int fit_quantization(const FitQuantizationArgs* args, Context* context) noexcept nogil:
    """Compute a uint8 scale and zero point from the range of each float32 row; chosen for dynamic quantization."""
    return parallelize_range(context, _fit_rows, args, args.rows, args.rows * args.columns // (2 * LANES))


cdef struct QuantizeRowsArgs:
    const float* x
    index_t rows
    index_t columns
    const float* scales  # One per row.
    const int32_t* zero_points
    index_t sign_flip    # 128 for int8, else 0.
    uint8_t* out


cdef inline void _quantize_chunk(const float* x, uint8_t* out, index_t count, vfloat scale, vint zero_point,
                                 vint sign_flip) noexcept nogil:
    cdef RequantizationParams requantization = RequantizationParams(0, 0, 0, 0, MODE_ZERO_POINT)
    cdef vint[4] rounded
    cdef vfloat value, limit = vsplat(1 << 30)
    cdef int j
    for j in range(4):
        if count == BYTE_LANES:
            value = vload(x + j * LANES) / scale
        else:
            value = vload_part(x + j * LANES, min(max(count - j * LANES, 0), <index_t>LANES)) / scale
        value = vselect(vless(-limit, value), vmin(value, limit), -limit)  # NaN quantizes to the minimum.
        rounded[j] = vround_to_int(value) + zero_point
    cdef vint quantized = vpack_quantized(rounded[0], rounded[1], rounded[2], rounded[3], &requantization)
    vstore_bytes_part(out, vpermute_after_pack(quantized, 0) ^ sign_flip, count)


cdef void _quantize_chunks(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const QuantizeRowsArgs* args = <const QuantizeRowsArgs*>raw_args
    cdef index_t chunks_per_row = count_chunks(args.columns), row = first // chunks_per_row if first else 0, offset
    cdef index_t stop
    cdef vint sign_flip = vsplat_byte(args.sign_flip), zero_point
    cdef vfloat scale
    cdef const float* x = args.x
    cdef uint8_t* out = args.out
    while first < end:
        scale, zero_point = vsplat(args.scales[row]), vsplat_int(args.zero_points[row] + args.sign_flip)
        offset = row * args.columns + (first - row * chunks_per_row) * BYTE_LANES
        stop = row * args.columns + min((end - row * chunks_per_row) * BYTE_LANES, args.columns)
        while offset + BYTE_LANES <= stop:
            _quantize_chunk(x + offset, out + offset, BYTE_LANES, scale, zero_point, sign_flip)
            offset += BYTE_LANES
        if offset < stop:
            _quantize_chunk(x + offset, out + offset, stop - offset, scale, zero_point, sign_flip)
        row += 1
        first = row * chunks_per_row


cdef api int quantize_rows(const QuantizeRowsArgs* args, Context* context) noexcept nogil:
    """Quantize float32 to 8 bits with one scale and zero point per row; chosen when the quantize cannot be fused."""
    return parallelize_range(
        context, _quantize_chunks, args, args.rows * count_chunks(args.columns),
        args.rows * args.columns // LANES,
    )


# The operands of a binary operation. `other` has the shape of `x`, or is one broadcast row per batch index, repeated so
# that a full vector can be loaded at any phase.
cdef struct QBinaryOperands:
    const uint8_t* x
    index_t batch_size
    index_t count          # Elements per batch index.
    const uint8_t* other
    index_t other_stride   # Between batch indices.
    index_t period         # `other` repeats after this many elements.
    index_t phase_step     # The vector length modulo `period`.
    index_t sign_flips[2]  # 128 for int8, else 0.
    uint8_t* out
    RequantizationParams requantization

# Fixed-point addition, with `shift` fractional bits.
cdef struct QAddArgs:
    QBinaryOperands operands
    index_t multiplier_low_bits   # The low seven bits of the two multipliers, as two int16.
    index_t multiplier_high_bits  # The remaining bits of the multipliers.
    index_t offset                # Includes the rounding constant of one half.
    index_t shift
    index_t rounds_to_even        # Round ties to even, instead of up.

cdef struct QMultiplyArgs:
    QBinaryOperands operands
    index_t zero_points[2]  # In the uint8 domain.
    double scale

ctypedef fused QBinaryArgs:
    QAddArgs
    QMultiplyArgs


cdef inline void _add_vectors(vint* rounded, const QAddArgs* args, vint first, vint second) noexcept nogil:
    cdef vint low = vzip_low_bytes(first, second), high = vzip_high_bytes(first, second)
    cdef vint total, shift = vsplat_int(args.shift)
    cdef vint[4] pairs
    cdef int j
    pairs[0], pairs[1] = vzip_low_bytes(low, vsplat_int(0)), vzip_high_bytes(low, vsplat_int(0))
    pairs[2], pairs[3] = vzip_low_bytes(high, vsplat_int(0)), vzip_high_bytes(high, vsplat_int(0))
    for j in range(4):
        total = vadd_dot_int16(vsplat_int(args.offset), pairs[j], vsplat_int(args.multiplier_low_bits))
        total = vadd_dot_int16(total, pairs[j] << 7, vsplat_int(args.multiplier_high_bits))
        if args.rounds_to_even:
            total = total - ((total >> shift) & vsplat_int(1))  # Undo a tie that rounded up to an odd value.
        rounded[j] = total >> shift


cdef inline void _multiply_vectors(vint* rounded, const QMultiplyArgs* args, vint first, vint second) noexcept nogil:
    cdef vint[4] first_widened, second_widened
    cdef vint product
    cdef int j
    vwiden(first_widened, first)
    vwiden(second_widened, second)
    for j in range(4):
        product = ((first_widened[j] - vsplat_int(args.zero_points[0]))
                   * (second_widened[j] - vsplat_int(args.zero_points[1])))
        rounded[j] = vround_to_int(vto_float(product) * vsplat(<float>args.scale))


cdef inline void _combine_chunk(const QBinaryArgs* args, index_t offset, index_t other_offset,
                                index_t count) noexcept nogil:
    cdef const QBinaryOperands* operands = &args.operands
    cdef vint first = vload_bytes_part(operands.x + offset, count) ^ vsplat_byte(operands.sign_flips[0])
    cdef vint second = vload_bytes_part(operands.other + other_offset, count) ^ vsplat_byte(operands.sign_flips[1])
    cdef vint[4] rounded
    if QBinaryArgs is QAddArgs:
        _add_vectors(rounded, args, first, second)
    else:
        _multiply_vectors(rounded, args, first, second)
    vstore_bytes_part(operands.out + offset,
                      vpack_quantized(rounded[0], rounded[1], rounded[2], rounded[3], &operands.requantization), count)


cdef inline void _combine_chunks(const QBinaryArgs* args, index_t first, index_t end) noexcept nogil:
    cdef const QBinaryOperands* operands = &args.operands
    cdef index_t chunks_per_batch = count_chunks(operands.count)
    cdef index_t batch_index = first // chunks_per_batch if first else 0, offset, stop, phase
    while first < end:
        offset = (first - batch_index * chunks_per_batch) * BYTE_LANES
        stop, phase = min((end - batch_index * chunks_per_batch) * BYTE_LANES,
                          operands.count), offset % operands.period if offset else 0
        while offset + BYTE_LANES <= stop:
            _combine_chunk(args, batch_index * operands.count + offset, batch_index * operands.other_stride + phase,
                           BYTE_LANES)
            offset, phase = offset + BYTE_LANES, phase + operands.phase_step
            phase -= operands.period if phase >= operands.period else 0
        if offset < stop:
            _combine_chunk(args, batch_index * operands.count + offset, batch_index * operands.other_stride + phase,
                           stop - offset)
        batch_index += 1
        first = batch_index * chunks_per_batch


cdef void _add_chunks(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef QAddArgs args = (<const QAddArgs*>raw_args)[0]  # A local copy, which byte stores cannot alias.
    cdef QBinaryOperands* operands = &args.operands
    if (operands.sign_flips[0] or operands.sign_flips[1] or args.rounds_to_even
            or operands.requantization.mode > MODE_ZERO_POINT):
        _combine_chunks(&args, first, end)
    else:
        # Assign the known values, so that GCC propagates them as constants.
        operands.sign_flips[0] = 0
        operands.sign_flips[1] = 0
        args.rounds_to_even = False
        operands.requantization.mode = MODE_ZERO_POINT
        _combine_chunks(&args, first, end)


cdef void _multiply_chunks(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef QMultiplyArgs args = (<const QMultiplyArgs*>raw_args)[0]
    _combine_chunks(&args, first, end)


cdef inline int _parallelize_chunks(Context* context, RangeTask task, const QBinaryOperands* operands) noexcept nogil:
    return parallelize_range(
        context, task, operands, operands.batch_size * count_chunks(operands.count),
        operands.batch_size * operands.count // (2 * LANES),
    )


cdef api int qadd(const QAddArgs* args, Context* context) noexcept nogil:
    """Add or subtract two 8-bit tensors in fixed point; chosen for per-tensor parameters and equal shapes or a row."""
    return _parallelize_chunks(context, _add_chunks, &args.operands)


cdef api int qmultiply(const QMultiplyArgs* args, Context* context) noexcept nogil:
    """Multiply two 8-bit tensors and requantize; chosen for per-tensor parameters and equal shapes or a row."""
    return _parallelize_chunks(context, _multiply_chunks, &args.operands)


cdef struct QPadArgs:
    const uint8_t* x
    index_t sign_flip       # 128 for int8 input, else 0. The output is uint8.
    index_t image_count
    index_t height
    index_t row_bytes
    index_t pad_top
    index_t pad_left_bytes
    index_t out_height
    index_t out_row_bytes
    const int32_t* padding_values
    index_t padding_stride  # Between images.
    uint8_t* out            # Followed by one vector of writable slack.


cdef inline void _fill_bytes(uint8_t* out, vint padding, index_t count) noexcept nogil:
    while count > 0:
        vstore_bytes(out, padding)
        out, count = out + BYTE_LANES, count - BYTE_LANES


cdef api int qpad(const QPadArgs* raw_args, Context* context) noexcept nogil:
    """Copy 8-bit images as uint8, padded with the zero point; chosen when a kernel cannot read its input in place."""
    # All stores are whole vectors, and each store overwrites the excess of the previous one.
    cdef QPadArgs args = raw_args[0]
    cdef index_t full_bytes = args.row_bytes & -BYTE_LANES, image, offset, _
    cdef index_t size = args.out_height * args.out_row_bytes
    cdef index_t leading_bytes = args.pad_top * args.out_row_bytes + args.pad_left_bytes
    cdef uint8_t* out
    cdef vint sign_flip = vsplat_byte(args.sign_flip), padding
    for image in range(args.image_count):
        padding = vsplat_byte(args.padding_values[image * args.padding_stride]) ^ sign_flip
        out = args.out + leading_bytes
        _fill_bytes(args.out, padding, min(leading_bytes, size))
        for _ in range(args.height):
            offset = 0
            while offset < full_bytes:
                vstore_bytes(out + offset, vload_bytes(args.x + offset) ^ sign_flip)
                offset += BYTE_LANES
            vstore_bytes(out + full_bytes,
                         vload_bytes_between(args.x + full_bytes, 0, args.row_bytes - full_bytes,
                                             padding ^ sign_flip) ^ sign_flip)
            _fill_bytes(out + full_bytes + BYTE_LANES, padding,
                        min(args.out_row_bytes, args.out + size - out) - full_bytes - BYTE_LANES)
            args.x, out = args.x + args.row_bytes, out + args.out_row_bytes
        args.out += size
        _fill_bytes(out, padding, args.out - out)
    return OK
