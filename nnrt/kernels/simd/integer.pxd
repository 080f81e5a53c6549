# SIMD operations on 8-bit and 16-bit integers, and the requantization that all quantized kernels share.

from libc.stdint cimport int32_t, int64_t, uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vfloat, vfrom_bits, vint, vlane_indices, vload, vmaterialize, vround_to_int, vshuffle, vsplat,
    vsplat_int, vto_float,
)


cdef extern from "simd_integer.h" nogil:
    enum:
        BYTE_LANES
        HAS_VNNI
        HAS_BYTE_DOT  # One instruction sums four byte products: VNNI, or Arm's dot-product extension.
        HAS_INT16_DOT
        HAS_OFFSET_DOT
        HAS_MATRIX_DOT
        HAS_FUSED_MULTIPLY_ADD
    ctypedef int vint16  # Casts from and to vint keep the bits. Operators wrap.
    ctypedef int vuint16

    vint vload_bytes(const void*)
    void vstore_bytes(void*, vint)
    vint vload_bytes_between(const void*, int64_t first, int64_t end, vint fill)
    void vstore_bytes_part(void*, vint, int64_t count)
    vint vload_quarters(const void*, int64_t stride)
    void vstore_quarter(void*, vint, int quarter)

    vint vzip_low_bytes(vint, vint)
    vint vzip_high_bytes(vint, vint)
    vint vzip_low_int16(vint, vint)
    vint vzip_high_int16(vint, vint)
    vint vzip_low_int32(vint, vint)
    vint vzip_high_int32(vint, vint)
    vint vzip_low_int64(vint, vint)
    vint vzip_high_int64(vint, vint)
    vint vblend_int16(vint low, vint high)
    vint vtranspose_bytes(vint)
    vint vpack_to_int16(vint, vint)  # This and the next two operations saturate.
    vint vadd_int16(vint, vint)
    vint vpack_to_uint8(vint, vint)  # From int16 to uint8.
    vint vadd_bytes(vint, vint)
    vint vabs_bytes(vint)  # From signed to unsigned.
    vint vless_bytes(vint, vint)  # Signed comparison. A true byte is 0xff.
    vint vmin_bytes(vint, vint)  # The minimum and the maximum are unsigned.
    vint vmax_bytes(vint, vint)
    vint vaccumulate(vint accumulators, vint)
    vint vaccumulate_int16(vint accumulators, vint)
    vint vdot_int16(vint, vint)
    vint vadd_dot_int16(vint accumulators, vint, vint)
    vint vdot(vint accumulators, vint unsigned_bytes, vint signed_bytes)
    vint vdot_offset(vint accumulators, vint unsigned_bytes, vint signed_bytes)
    vint vmatrix_dot(vint accumulators, vint unsigned_rows, vint signed_columns)
    vint vdot_bytes(vint unsigned_bytes, vint signed_bytes)
    vfloat vmultiply_add(vfloat, vfloat, vfloat)
    vint vlookup(const uint8_t* table, vint indexes)


cdef enum:
    MODE_MAGIC_BIAS, MODE_ZERO_POINT, MODE_SIGN_FLIP, MODE_CLAMP

# Converts rounded int32 values to 8 bits. The arithmetic is in uint8; int8 output flips the sign bit at the end.
cdef struct RequantizationParams:
    int32_t zero_points  # The output zero point, replicated as two int16.
    int32_t min_values   # This and the next two fields are replicated as four uint8.
    int32_t max_values
    int32_t sign_flips
    index_t mode         # Selects the fields that apply: none, the zero point, also the sign flip, or also the clamp.

# Per-channel initial accumulators and scales, for up to four vectors.
#
# MODE_MAGIC_BIAS requires that every sum is at most 2**23, and that a negative sum quantizes to 0. The accumulators
# then start from the bit pattern of the float 2**23 and need no conversion: reinterpreted as floats they equal 2**23 +
# sum, and one fused multiply-add with `offsets` (-2**23 * scales) gives sum * scale.
cdef struct ChannelParams:
    vint biases[4]
    vfloat scales[4]
    vfloat offsets[4]
    bint uses_magic_bias  # A compile-time constant after inlining.


cdef inline index_t count_chunks(index_t count) noexcept nogil:
    """Return the number of vectors that hold `count` bytes."""
    return (count + BYTE_LANES - 1) // BYTE_LANES


cdef inline vint vload_bytes_part(const void* data, index_t count) noexcept nogil:
    return vload_bytes_between(data, 0, count, vsplat_int(0))


cdef inline vint vsplat_byte(index_t value) noexcept nogil:
    return vsplat_int(<int32_t>((value & 255) * 0x01010101))


cdef inline vint vpin_int(vint x) noexcept nogil:
    return vbits(vmaterialize(vfrom_bits(x)))


cdef inline vint vones_int16() noexcept nogil:
    return vsplat_int(0x10001)


cdef inline vint vadd_widened_pairs(vint accumulators, vint pairs) noexcept nogil:
    return vaccumulate(accumulators, vdot_int16(pairs, vones_int16()))


cdef inline vint vdot_via_int16(vint accumulators, vint unsigned_bytes, vint signed_bytes) noexcept nogil:
    """A faster `vdot`. The sum of each two adjacent products must fit an int16."""
    if HAS_INT16_DOT:
        return vadd_widened_pairs(accumulators, vdot_bytes(unsigned_bytes, signed_bytes))
    return vdot(accumulators, unsigned_bytes, signed_bytes)


cdef inline vint vpermute(vint x, vint indexes) noexcept nogil:
    return vbits(vshuffle(vfrom_bits(x), vfrom_bits(x), indexes & vsplat_int(LANES - 1)))


cdef inline int32_t vsum_int(vint x) noexcept nogil:
    cdef int32_t[LANES] lanes
    if LANES > 8:
        x = x + vpermute(x, vlane_indices() ^ vsplat_int(8))
    if LANES > 4:
        x = x + vpermute(x, vlane_indices() ^ vsplat_int(4))
    x = x + vpermute(x, vlane_indices() ^ vsplat_int(2))
    vstore_bytes(lanes, x + vpermute(x, vlane_indices() ^ vsplat_int(1)))
    return lanes[0]


cdef inline void vzip(vint* zipped, vint a, vint b, vint c, vint d) noexcept nogil:
    """Interleave four vectors, so that each lane holds one byte of each. `vpack_quantized` restores the order."""
    cdef vint low = vzip_low_bytes(a, b), other_low = vzip_low_bytes(c, d)
    cdef vint high = vzip_high_bytes(a, b), other_high = vzip_high_bytes(c, d)
    zipped[0], zipped[1] = vzip_low_int16(low, other_low), vzip_high_int16(low, other_low)
    zipped[2], zipped[3] = vzip_low_int16(high, other_high), vzip_high_int16(high, other_high)


cdef inline void vwiden(vint* values, vint unsigned_bytes) noexcept nogil:
    """Zero-extend bytes to four int32 vectors, in the order of `vzip`."""
    vzip(values, unsigned_bytes, vsplat_int(0), vsplat_int(0), vsplat_int(0))


cdef inline vint vpermute_for_zip(vint x) noexcept nogil:
    """Permute the bytes of `x` so that `vzip` returns four vectors in sequential order."""
    cdef vint lanes = vlane_indices()
    return vpermute(x, (lanes & vsplat_int(3)) * vsplat_int(LANES // 4) + (lanes >> 2))


cdef inline vint vpermute_after_pack(vint quantized, int first) noexcept nogil:
    """Restore sequential order after `vpack_quantized`, starting at its input vector number `first`."""
    cdef vint lanes = vlane_indices() + vsplat_int(first * (LANES // 4))
    cdef int shift = LANES // 8  # The logarithm of LANES / 4.
    return vpermute(quantized, ((lanes & vsplat_int(LANES // 4 - 1)) << 2) + (lanes >> shift))


cdef inline bint can_use_magic_bias(const RequantizationParams* requantization) noexcept nogil:
    return HAS_FUSED_MULTIPLY_ADD and requantization.mode == MODE_MAGIC_BIAS


cdef inline void load_channel_params(ChannelParams* channel_params, const char* biases, const char* scales,
                                     const int vectors, const bint uses_magic_bias) noexcept nogil:
    cdef vfloat magic_bias = vsplat(1 << 23)
    cdef int j
    channel_params.uses_magic_bias = uses_magic_bias
    for j in range(vectors):
        channel_params.biases[j] = vload_bytes(biases + j * BYTE_LANES)
        channel_params.scales[j] = vload(<const float*>scales + j * LANES)
        if uses_magic_bias:
            channel_params.biases[j] = channel_params.biases[j] + vbits(magic_bias)
            channel_params.offsets[j] = channel_params.scales[j] * -magic_bias


cdef inline vint vrescale(vint accumulators, const ChannelParams* channel_params, int j) noexcept nogil:
    """Scale and round accumulator vector `j`. The planner guarantees that the result fits an int32."""
    if channel_params.uses_magic_bias:
        return vround_to_int(vmultiply_add(vfrom_bits(accumulators), channel_params.scales[j],
                                           channel_params.offsets[j]))
    return vround_to_int(vto_float(accumulators) * channel_params.scales[j])


cdef inline vint vpack_quantized(vint a, vint b, vint c, vint d,
                                 const RequantizationParams* requantization) noexcept nogil:
    """Add the zero point, saturate and clamp. Each 16 bytes of the result hold four values of each input."""
    cdef vint zero_points = vsplat_int(requantization.zero_points)
    cdef vint first = vadd_int16(vpack_to_int16(a, b), zero_points)
    cdef vint second = vadd_int16(vpack_to_int16(c, d), zero_points)
    cdef vint quantized = vpack_to_uint8(first, second)
    if requantization.mode <= MODE_ZERO_POINT:
        return quantized
    if requantization.mode == MODE_CLAMP:
        quantized = vmin_bytes(vmax_bytes(quantized, vsplat_int(requantization.min_values)),
                               vsplat_int(requantization.max_values))
    return quantized ^ vsplat_int(requantization.sign_flips)


cdef inline vint vrequantize(const vint* accumulators, const int count, const int vectors,
                             const ChannelParams* channel_params,
                             const RequantizationParams* requantization) noexcept nogil:
    """Requantize `count` <= 4 accumulators of a tile that is `vectors` wide. The last one fills unused lanes."""
    cdef vint[4] rounded
    cdef int j
    for j in range(4):
        rounded[j] = vrescale(accumulators[j], channel_params, j % vectors) if j < count else rounded[count - 1]
    if channel_params.uses_magic_bias:
        return vpack_to_uint8(vpack_to_int16(rounded[0], rounded[1]), vpack_to_int16(rounded[2], rounded[3]))
    return vpack_quantized(rounded[0], rounded[1], rounded[2], rounded[3], requantization)


cdef inline void vadd_pairs(vint* totals, const int count) noexcept nogil:
    """Add adjacent lanes, reducing `2 * count` vectors to `count` vectors in place."""
    cdef vint evens = vlane_indices() << 1, odds = evens + vsplat_int(1)
    cdef vfloat first, second
    cdef int i
    for i in range(count):
        first, second = vfrom_bits(totals[2 * i]), vfrom_bits(totals[2 * i + 1])
        totals[i] = vbits(vshuffle(first, second, evens)) + vbits(vshuffle(first, second, odds))
