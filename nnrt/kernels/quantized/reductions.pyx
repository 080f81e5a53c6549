"""Softmax, sum and max pooling of contiguous 8-bit tensors. Sums and maxima are exact."""

from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memset

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.conv.window cimport WindowAxis, find_end_tap, find_first_tap, get_window_start
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport (
    LANES, vfloat, vfrom_bits, vint, vlane_indices, vround_to_int, vsplat, vsplat_int, vto_float,
)
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, RequantizationParams, count_chunks, vadd_bytes, vdot, vload_bytes, vload_bytes_between,
    vload_bytes_part, vmax_bytes, vpack_quantized, vpermute, vpermute_for_zip, vsplat_byte, vstore_bytes,
    vstore_bytes_part, vwiden, vzip,
)
from nnrt.kernels.simd.functions cimport vsum_across

cpdef enum:
    SOFTMAX_ROWS = 8

cdef enum:
    DIGIT_BITS = 2 + LANES // 8  # log2(LANES).
    DIGITS = (8 + DIGIT_BITS - 1) // DIGIT_BITS


# exp(-scale * distance) is a product of table entries, one per base-LANES digit of the distance between a value and the
# maximum of its row.
cdef struct QSoftmaxArgs:
    const uint8_t* x
    index_t sign_flip        # 128 for int8 input, else 0.
    index_t rows
    index_t columns
    const float* exp_tables  # A table of LANES exponentials per digit.
    double inverse_output_scale
    uint8_t* out
    vfloat* scratch          # Per thread: SOFTMAX_ROWS rows, padded to whole chunks.
    RequantizationParams requantization


cdef inline vint _reduce_max_byte(vint x) noexcept nogil:
    """Return the maximum byte of `x`, broadcast to all bytes."""
    cdef int k
    for k in range(DIGIT_BITS):
        x = vmax_bytes(x, vpermute(x, vlane_indices() ^ vsplat_int(1 << k)))
    x = vmax_bytes(x, x >> 16)
    return (vmax_bytes(x, x >> 8) & vsplat_int(255)) * vsplat_byte(1)


cdef inline void _exponentiate(vfloat* values, vint distances, const vint* exp_tables) noexcept nogil:
    cdef vint[4] widened
    cdef int j, k
    vwiden(widened, distances)
    for j in range(4):
        values[j] = vfrom_bits(vpermute(exp_tables[0], widened[j]))
        for k in range(1, DIGITS):
            values[j] = values[j] * vfrom_bits(vpermute(exp_tables[k], widened[j] >> (k * DIGIT_BITS)))


cdef inline vint _quantize_probabilities(const vfloat* values, vfloat multiplier,
                                         const RequantizationParams* requantization) noexcept nogil:
    return vpack_quantized(vround_to_int(values[0] * multiplier), vround_to_int(values[1] * multiplier),
                           vround_to_int(values[2] * multiplier), vround_to_int(values[3] * multiplier), requantization)


cdef void _softmax_rows(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    """Run each of the three passes on several rows, so that one row's horizontal sum overlaps the next row's work."""
    cdef QSoftmaxArgs args = (<const QSoftmaxArgs*>raw_args)[0]  # A local copy, which byte stores cannot alias.
    cdef index_t full_chunks = count_chunks(args.columns) - 1, tail_bytes = args.columns - full_chunks * BYTE_LANES
    cdef index_t rows, row, chunk
    cdef vfloat* scratch = args.scratch + thread * SOFTMAX_ROWS * 4 * (full_chunks + 1)
    cdef vint sign_flip = vsplat_byte(args.sign_flip), ones = vsplat_byte(1), row_max, last
    cdef vint[SOFTMAX_ROWS] row_maxima
    cdef vfloat[SOFTMAX_ROWS] multipliers
    cdef vint[4] is_inside, exp_tables
    cdef vfloat total
    cdef vfloat* values
    cdef const uint8_t* x
    cdef uint8_t* out
    cdef int j
    vwiden(is_inside, vload_bytes_part(&ones, tail_bytes))
    for j in range(DIGITS):
        exp_tables[j] = vload_bytes(args.exp_tables + j * LANES)
    while first < end and args.columns:
        rows = min(end - first, <index_t>SOFTMAX_ROWS)
        for row in range(rows):
            x = args.x + (first + row) * args.columns
            row_max = vload_bytes_between(x + full_chunks * BYTE_LANES, 0, tail_bytes, sign_flip) ^ sign_flip
            for chunk in range(full_chunks):
                row_max = vmax_bytes(row_max, vload_bytes(x + chunk * BYTE_LANES) ^ sign_flip)
            # maximum + 1 + ~value is the distance from the maximum.
            row_maxima[row] = vadd_bytes(_reduce_max_byte(row_max), ones)
        for row in range(rows):
            x, values, total = args.x + (first + row) * args.columns, scratch + row * 4 * (full_chunks + 1), vsplat(0)
            for chunk in range(full_chunks):
                _exponentiate(values, vadd_bytes(row_maxima[row], vload_bytes(x + chunk * BYTE_LANES) ^ ~sign_flip),
                              exp_tables)
                total, values = total + ((values[0] + values[1]) + (values[2] + values[3])), values + 4
            last = vload_bytes_part(x + full_chunks * BYTE_LANES, tail_bytes)
            _exponentiate(values, vadd_bytes(row_maxima[row], last ^ ~sign_flip), exp_tables)
            for j in range(4):
                total = total + values[j] * vto_float(is_inside[j])
            multipliers[row] = vsplat(<float>args.inverse_output_scale) / vsum_across(total)
        for row in range(rows):
            out, values = args.out + (first + row) * args.columns, scratch + row * 4 * (full_chunks + 1)
            for chunk in range(full_chunks):
                vstore_bytes(out + chunk * BYTE_LANES,
                             _quantize_probabilities(values + 4 * chunk, multipliers[row], &args.requantization))
            last = _quantize_probabilities(values + 4 * full_chunks, multipliers[row], &args.requantization)
            vstore_bytes_part(out + full_chunks * BYTE_LANES, last, tail_bytes)
        first += rows


cdef api int qsoftmax(const QSoftmaxArgs* args, Context* context) noexcept nogil:
    """Compute the softmax of 8-bit rows with 8-bit output; chosen for the last axis, except for many short rows."""
    return parallelize_range(context, _softmax_rows, args, args.rows, args.rows * (10 + args.columns // LANES))


cdef struct QReduceSumArgs:
    const uint8_t* x
    index_t sign_flip   # 128 for int8 input, else 0.
    index_t batch_size
    index_t rows
    index_t columns
    index_t zero_point  # In the uint8 domain.
    int32_t* out


cdef inline void _sum_chunk(const QReduceSumArgs* args, const uint8_t* x, int32_t* out, index_t count) noexcept nogil:
    cdef vint sign_flip = vsplat_byte(args.sign_flip)
    cdef vint[4] accumulators, rows, zipped
    cdef index_t row = 0
    cdef int j
    for j in range(4):
        accumulators[j] = vsplat_int(-args.zero_point * args.rows)
    while row < args.rows:
        for j in range(4):
            rows[j] = sign_flip
            if row + j < args.rows:
                rows[j] = vpermute_for_zip(vload_bytes_part(x + (row + j) * args.columns, count))
        vzip(zipped, rows[0] ^ sign_flip, rows[1] ^ sign_flip, rows[2] ^ sign_flip, rows[3] ^ sign_flip)
        for j in range(4):
            accumulators[j] = vdot(accumulators[j], zipped[j], vsplat_byte(1))
        row += 4
    for j in range(4):
        if count > j * LANES:
            vstore_bytes_part(out + j * LANES, accumulators[j], 4 * min(count - j * LANES, <index_t>LANES))


cdef void _sum_chunks(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const QReduceSumArgs* args = <const QReduceSumArgs*>raw_args
    cdef index_t chunks_per_batch = count_chunks(args.columns), chunk, batch_index, column
    cdef const uint8_t* x
    for chunk in range(first, end):
        batch_index, column = chunk // chunks_per_batch, chunk % chunks_per_batch * BYTE_LANES
        x = args.x + batch_index * args.rows * args.columns + column
        if column + BYTE_LANES <= args.columns:
            _sum_chunk(args, x, args.out + batch_index * args.columns + column, BYTE_LANES)
        else:
            _sum_chunk(args, x, args.out + batch_index * args.columns + column, args.columns - column)


cdef api int qreduce_sum(const QReduceSumArgs* args, Context* context) noexcept nogil:
    """Sum 8-bit values minus their zero point down each column; chosen for sums, means and global average pools."""
    cdef index_t chunk_count = args.batch_size * count_chunks(args.columns)
    return parallelize_range(context, _sum_chunks, args, chunk_count, chunk_count * args.rows // 2)


cdef struct QMaxPoolArgs:
    const uint8_t* x
    index_t sign_flip  # 128 for int8 input, else 0.
    index_t image_count
    WindowAxis rows
    WindowAxis columns
    index_t channels
    uint8_t* out
    uint8_t* scratch   # Per thread: one padded row, plus one vector.
    index_t scratch_bytes


cdef inline vint _compute_maximum(const uint8_t* x, index_t taps, index_t stride, index_t count,
                                  vint sign_flip) noexcept nogil:
    """Return the elementwise maximum of `taps` vectors, in the uint8 domain."""
    cdef vint maximum = vsplat_int(0)
    cdef index_t _
    for _ in range(taps):
        maximum = vmax_bytes(maximum,
                             (vload_bytes(x) if count == BYTE_LANES else vload_bytes_part(x, count)) ^ sign_flip)
        x += stride
    return maximum


cdef void _pool_rows(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    """Pool separably: vertically into a padded row, then horizontally along that row."""
    cdef QMaxPoolArgs args = (<const QMaxPoolArgs*>raw_args)[0]
    cdef uint8_t* padded = args.scratch + thread * args.scratch_bytes
    cdef uint8_t* interior = padded + args.columns.padding_before * args.channels
    cdef index_t row_bytes = args.columns.input_size * args.channels, vertical_stride = args.rows.dilation * row_bytes
    cdef index_t row
    cdef index_t top, taps, offset, block
    cdef index_t block_count = 1 if args.columns.stride == 1 else args.columns.output_size
    cdef index_t horizontal_stride = args.columns.dilation * args.channels
    cdef index_t block_bytes = args.channels * (args.columns.output_size if args.columns.stride == 1 else 1)
    cdef vint sign_flip = vsplat_byte(args.sign_flip), maximum
    cdef const uint8_t* x
    cdef uint8_t* out = args.out + first * block_count * block_bytes
    memset(padded, 0, args.scratch_bytes)
    for row in range(first, end):
        top = get_window_start(&args.rows, row % args.rows.output_size)
        taps = find_end_tap(&args.rows, top) - find_first_tap(&args.rows, top)
        x = (args.x + (row // args.rows.output_size * args.rows.input_size + top) * row_bytes
             + find_first_tap(&args.rows, top) * vertical_stride)
        offset = 0
        while offset + BYTE_LANES <= row_bytes:
            vstore_bytes(interior + offset, _compute_maximum(x + offset, taps, vertical_stride, BYTE_LANES, sign_flip))
            offset += BYTE_LANES
        vstore_bytes_part(interior + offset,
                          _compute_maximum(x + offset, taps, vertical_stride, row_bytes - offset, sign_flip),
                          row_bytes - offset)
        for block in range(block_count):
            x, offset = padded + block * args.columns.stride * args.channels, 0
            while offset < block_bytes:
                maximum = _compute_maximum(x + offset, args.columns.taps, horizontal_stride, BYTE_LANES, vsplat_int(0))
                vstore_bytes_part(out + offset, maximum ^ sign_flip, min(block_bytes - offset, <index_t>BYTE_LANES))
                offset += BYTE_LANES
            out += block_bytes


cdef api int qpool_max(const QMaxPoolArgs* args, Context* context) noexcept nogil:
    """Compute a max pool of 8-bit images; chosen for one or two spatial axes with bounded window width and padding."""
    cdef index_t row_count = args.image_count * args.rows.output_size
    cdef index_t loads_per_chunk = args.rows.taps + args.columns.taps
    cdef index_t load_count = row_count * args.columns.output_size * count_chunks(args.channels) * loads_per_chunk
    return parallelize_range(context, _pool_rows, args, row_count, load_count // 3)
