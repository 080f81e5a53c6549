# Inline float32 vector math. The coefficients are minimax fits. Each result is within a few ULP, and NaN and
# infinities are handled as in NumPy.

from libc.math cimport INFINITY, NAN

from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vequal, vfloat, vfrom_bits, vint, vlane, vlane_indices, vless, vmask_bits, vmax, vmin, vnot_equal,
    vround, vscale, vselect, vshuffle, vsplat, vsplat_int, vto_float,
)


cdef inline vfloat vabs(vfloat x) noexcept nogil:
    return vfrom_bits(vbits(x) & vsplat_int(0x7fffffff))


cdef inline vfloat vclamp(vfloat x, vfloat low, vfloat high) noexcept nogil:
    return vmin(high, vmax(low, x))


cdef inline vfloat vmaximum(vfloat a, vfloat b) noexcept nogil:
    """Return the lane-wise maximum, propagating NaN from either operand."""
    return vselect(vnot_equal(a, a), a, vmax(a, b))


cdef inline vfloat vminimum(vfloat a, vfloat b) noexcept nogil:
    return vselect(vnot_equal(a, a), a, vmin(a, b))


cdef inline vfloat vswap_lanes(vfloat x, int distance) noexcept nogil:
    return vshuffle(x, x, vlane_indices() ^ vsplat_int(distance))


cdef inline vfloat vsum_across(vfloat x) noexcept nogil:
    """Return the horizontal sum, broadcast to every lane."""
    if LANES > 8:
        x = x + vswap_lanes(x, 8)
    if LANES > 4:
        x = x + vswap_lanes(x, 4)
    x = x + vswap_lanes(x, 2)
    return x + vswap_lanes(x, 1)


cdef inline float vsum(vfloat x) noexcept nogil:
    return vlane(vsum_across(x), 0)


cdef inline vfloat vmax_across(vfloat x) noexcept nogil:
    """Return the horizontal maximum, broadcast to every lane. NaN may not propagate."""
    if LANES > 8:
        x = vmax(x, vswap_lanes(x, 8))
    if LANES > 4:
        x = vmax(x, vswap_lanes(x, 4))
    x = vmax(x, vswap_lanes(x, 2))
    return vmax(x, vswap_lanes(x, 1))


cdef inline vfloat _evaluate_linear(vfloat x, float constant, float slope) noexcept nogil:
    return x * vsplat(slope) + vsplat(constant)


cdef inline vfloat _evaluate_cubic(vfloat x, vfloat square, float c0, float c1, float c2, float c3) noexcept nogil:
    """Use Estrin's scheme: in a loop over tiny tensors, latency matters more than instruction count."""
    return _evaluate_linear(x, c2, c3) * square + _evaluate_linear(x, c0, c1)


cdef inline vfloat _subtract_ln2_multiple(vfloat x, vfloat exponent) noexcept nogil:
    """Return x - exponent * log(2), by Cody-Waite reduction. The first product is exact."""
    return (x - exponent * vsplat(0.693359375)) + exponent * vsplat(2.12194440e-4)


cdef inline vfloat _compute_reduced_expm1(vfloat x, vfloat exponent) noexcept nogil:
    """Return exp(x) / 2**exponent - 1."""
    cdef vfloat r = _subtract_ln2_multiple(x, exponent)
    cdef vfloat square = r * r
    cdef vfloat high = _evaluate_linear(r, 0.0416662966, 0.00836635549) + square * vsplat(0.00139454296)
    return (high * square + _evaluate_linear(r, 0.5, 0.166665454)) * square + r


cdef inline vfloat vexp(vfloat x) noexcept nogil:
    x = vclamp(x, vsplat(-104), vsplat(89))
    cdef vfloat exponent = vround(x * vsplat(1.44269504))
    return vscale(_compute_reduced_expm1(x, exponent) + vsplat(1), exponent)


cdef inline vfloat vexpm1(vfloat x) noexcept nogil:
    x = vclamp(x, vsplat(-20), vsplat(89))
    cdef vfloat exponent = vround(x * vsplat(1.44269504))
    cdef vfloat half = vscale(vsplat(0.5), exponent)  # 2**exponent / 2, which overflows only if the result does.
    cdef vfloat result = (_compute_reduced_expm1(x, exponent) * half + (half - vsplat(0.5))) * vsplat(2)
    return vselect(vequal(x, vsplat(0)), x, result)  # The sums lose the sign of a zero.


cdef inline vfloat vsigmoid(vfloat x) noexcept nogil:
    """exp(r) = (c + r) / (c - r), where c = r coth(r / 2) has a short series, so the sigmoid needs one division."""
    x = vclamp(x, vsplat(-104), vsplat(20))
    cdef vfloat exponent = vround(x * vsplat(1.44269504))
    cdef vfloat r = _subtract_ln2_multiple(x, exponent)
    cdef vfloat c = _evaluate_linear(r * r, 0.16666618, -0.00276601105) * (r * r) + vsplat(2)
    cdef vfloat numerator = vscale(c + r, exponent)
    return numerator / (numerator + (c - r))


cdef inline vfloat vtanh(vfloat x) noexcept nogil:
    # The approximation exceeds 1 before x = 9.5, so large inputs are clamped to exactly 1.
    x = vclamp(x, vsplat(-9.5), vsplat(9.5))
    cdef vfloat t = x * x
    cdef vfloat t2 = t * t
    cdef vfloat p = (_evaluate_linear(t, 0.00349559008, 2.0609113e-05) + t2 * vsplat(1.33547008e-08)) * t2
    cdef vfloat q = (_evaluate_linear(t, 0.0258769897, 0.000328563795) + t2 * vsplat(7.7765751e-07)) * t2
    return vclamp(
        (p + _evaluate_linear(t, 1, 0.133810273)) * x / (q + _evaluate_linear(t, 1, 0.467143429)), vsplat(-1), vsplat(1)
    )


cdef inline vfloat verf(vfloat x) noexcept nogil:
    x = vclamp(x, vsplat(-4.2), vsplat(4.2))
    cdef vfloat t = x * x
    cdef vfloat t2 = t * t
    cdef vfloat p = _evaluate_cubic(t, t2, 0.0531018754, 0.00388338553, 0.000284567312, 1.98678141e-06) * t2
    cdef vfloat q = _evaluate_cubic(t, t2, 0.11535038, 0.0152073339, 0.00118558212, 3.742024e-05) * t2
    return vclamp(
        (p + _evaluate_linear(t, 1.12837914, 0.193545957)) * x / (q + _evaluate_linear(t, 1, 0.504858194)), vsplat(-1),
        vsplat(1),
    )


cdef inline vint _extract_exponent(vfloat x) noexcept nogil:
    """Return the integer n for which x / 2**n is between sqrt(1/2) and sqrt(2)."""
    return (vbits(x) - vsplat_int(0x3f3504f3)) >> 23


cdef inline vfloat _compute_reduced_log1p(vfloat f) noexcept nogil:
    """Return log(1 + f), for 1 + f between sqrt(1/2) and sqrt(2)."""
    cdef vfloat f2 = f * f
    cdef vfloat f4 = f2 * f2
    cdef vfloat high = (
        _evaluate_cubic(f, f2, -0.166134456, 0.141655569, -0.131938567, 0.12988882) - f4 * vsplat(0.078389166)
    )
    return (high * f4 + _evaluate_cubic(f, f2, -0.499999908, 0.333333089, -0.250014055, 0.200029431)) * f2 + f


cdef inline vfloat _compute_mantissa_log(vfloat x, vint exponent) noexcept nogil:
    return _compute_reduced_log1p(vfrom_bits(vbits(x) - (exponent << 23)) - vsplat(1))


cdef inline vfloat _apply_log_special_cases(vfloat x, vfloat result) noexcept nogil:
    """Return `result` where `x` is positive and finite, and the IEEE 754 value of log(x) elsewhere."""
    if vmask_bits(vless(vsplat(0), x) & vless(x, vsplat(INFINITY))) == (1 << LANES) - 1:
        return result
    result = vselect(vless(x, vsplat(INFINITY)), result, x)
    return vselect(vless(x, vsplat(0)), vsplat(NAN), vselect(vequal(x, vsplat(0)), vsplat(-INFINITY), result))


cdef inline vfloat vlog(vfloat x) noexcept nogil:
    cdef vint exponent = _extract_exponent(x)
    return _apply_log_special_cases(x, vto_float(exponent) * vsplat(0.693147181) + _compute_mantissa_log(x, exponent))
