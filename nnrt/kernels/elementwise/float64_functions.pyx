"""Vectorized float64 transcendental functions.

The polynomials are Taylor series, except for the Chebyshev tables. Each result is within 3 ULP; a lane outside an
approximation's valid range falls back to libm.
"""

from libc cimport math
from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, M_LN2, M_LOG2E, M_PI, NAN

from nnrt.kernels.elementwise.generic cimport (
    ACOS, ACOSH, ASIN, ASINH, ATAN, ATAN2, COS, COSH, ERF, EXP, EXPM1, LOG, LOG1P, POW, SIGMOID, SIN, SINH, TAN, TANH,
)
from nnrt.kernels.simd.vector cimport LANES
from nnrt.kernels.simd.wide cimport (
    vdouble, vdouble_bits, vdouble_from_bits, vequal_double, vless_double, vload_double, vlong, vlong_mask_bits,
    vmax_double, vmin_double, vscale_double, vselect_double, vsplat_double, vsqrt_double, vstore_double,
)


cdef enum:
    POW_BATCH_VECTORS = 8
    # The bound on |y| for the vectorized pow, since y amplifies the error of log(x). Below it, representable powers
    # are exact.
    EXPONENT_LIMIT = 17
    ANGLE_LIMIT = 1 << 20  # Above this, the products in the Cody-Waite reduction by pi are inexact.

# log(2) in two parts. The first has 32 bits, so that its products with exponents are exact.
cdef double LN2_HIGH = 0.6931471803691238, LN2_LOW = 1.9082149292705877e-10
cdef double PI_LOW = 1.2246467991473532e-16  # pi - M_PI.
cdef double ROUNDING_BIAS = 1.5 * 2.0 ** 52  # Adding it rounds to an integer, stored in the low mantissa bits.

# Chebyshev fits of (f(x) - x) / x**3, in powers of x**2, for x up to 1/2.
cdef double[13] ARCSINE_SERIES = [
    0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247, 0.02237217294214989,
    0.017352392720869973, 0.013971212973552933, 0.011479177415184906, 0.01032281435018578, 0.005457506718640358,
    0.01740087944269402, -0.014851887071247204, 0.028757851367421566,
]
cdef double[12] ARCTANGENT_SERIES = [
    -0.33333333333333326, 0.199999999999916, -0.14285714284106285, 0.11111110990139533, -0.09090904370311348,
    0.07692198451257941, -0.06665052856794013, 0.058664967492257074, -0.05157516225552972, 0.04283578705573422,
    -0.02895352123252625, 0.011152908092096216,
]


cdef inline vdouble _multiply_sign(vdouble magnitude, vdouble sign) noexcept nogil:
    """Negate the lanes of `magnitude` in which `sign` has its sign bit set."""
    return vdouble_from_bits(vdouble_bits(magnitude) ^ (vdouble_bits(sign) & 1ULL << 63))


cdef inline vdouble _clamp_range(vdouble x, double low, double high) noexcept nogil:
    return vmin_double(vsplat_double(high), vmax_double(vsplat_double(low), x))


cdef inline vdouble _evaluate_cubic(vdouble t, double d0, double d1, double d2, double d3) noexcept nogil:
    """Evaluate the cubic in `t` whose coefficients are 1 / d0 to 1 / d3."""
    return (t * (1 / d3) + 1 / d2) * (t * t) + (t * (1 / d1) + 1 / d0)


cdef inline vdouble _evaluate_polynomial(vdouble t, const double* coefficients, const int count) noexcept nogil:
    """Accumulate the even and odd powers separately, as two independent dependency chains."""
    cdef vdouble[2] accumulators
    cdef int power
    for power in range(count - 1, -1, -1):
        if power >= count - 2:
            accumulators[power & 1] = vsplat_double(coefficients[power])
        else:
            accumulators[power & 1] = accumulators[power & 1] * (t * t) + coefficients[power]
    return accumulators[1] * t + accumulators[0]


cdef inline vdouble _truncate_mantissa(vdouble x) noexcept nogil:
    """Keep the leading 21 bits of `x`, so that its product with either part of another split number is exact."""
    return vdouble_from_bits(vdouble_bits(x) >> 32 << 32)


# An extended-precision number: the unevaluated sum high + low.
cdef struct DoubleDouble:
    vdouble high
    vdouble low


# x = exponent * log(2) + r, and exp(r) = 1 + even + (r + odd).
cdef struct ExpReduction:
    vdouble exponent
    vdouble r
    vdouble even
    vdouble odd


cdef inline ExpReduction _reduce_exp_argument(vdouble x) noexcept nogil:
    return _reduce_extended_exp_argument(DoubleDouble(x, vsplat_double(-0.0)))


cdef inline ExpReduction _reduce_extended_exp_argument(DoubleDouble x) noexcept nogil:
    cdef vdouble exponent = (x.high * M_LOG2E + ROUNDING_BIAS) - ROUNDING_BIAS
    cdef vdouble high_part = x.high - exponent * LN2_HIGH, low_part = x.low - exponent * LN2_LOW
    cdef vdouble r = high_part + low_part
    cdef vdouble t = r * r
    cdef vdouble even = _evaluate_cubic(t, 40320, 3628800, 479001600, 87178291200.0) * t + 1.0 / 720
    cdef vdouble odd = _evaluate_cubic(t, 5040, 362880, 39916800, 6227020800.0) * t + 1.0 / 120
    odd = (odd * t + 1.0 / 6) * (t * r) + ((high_part - r) + low_part)  # Includes r's rounding error.
    return ExpReduction(exponent, r, (even * t + 1.0 / 24) * (t * t) + t * 0.5, odd)


cdef inline vdouble _compute_exp(vdouble x) noexcept nogil:
    cdef ExpReduction reduced = _reduce_exp_argument(_clamp_range(x, -746, 710))
    return vscale_double((reduced.even + reduced.odd + reduced.r) + 1, reduced.exponent)


cdef inline vdouble _compute_expm1(vdouble x) noexcept nogil:
    cdef ExpReduction reduced = _reduce_exp_argument(_clamp_range(x, -40, 710))
    cdef vdouble half = vscale_double(vsplat_double(0.5), reduced.exponent)  # Overflows only if the result does.
    cdef vdouble result = ((reduced.even + reduced.odd) * half + (reduced.r * half + (half - 0.5))) * 2
    return vselect_double(vequal_double(x, vsplat_double(0)), x, result)


cdef inline vdouble _compute_sigmoid(vdouble x) noexcept nogil:
    """exp(-x) would overflow where the result is subnormal, so this uses exp(-|x|)."""
    cdef vdouble exponential = _compute_exp(-_multiply_sign(x, x))
    return vselect_double(vless_double(x, vsplat_double(0)), exponential, vsplat_double(1)) / (1 + exponential)


cdef inline vdouble _compute_tanh(vdouble abs_x) noexcept nogil:
    cdef vdouble expm1_2x = _compute_expm1(vmin_double(vsplat_double(40), abs_x + abs_x))
    return expm1_2x / (expm1_2x + 2)


cdef inline vdouble _compute_half_sinh_or_cosh(vdouble abs_x, const bint is_cosine) noexcept nogil:
    """Return sinh(abs_x) / 2 or cosh(abs_x) / 2, by the addition formulas."""
    cdef ExpReduction reduced = _reduce_exp_argument(vmin_double(vsplat_double(710.6), abs_x))
    cdef vdouble growing = vscale_double(vsplat_double(0.25), reduced.exponent)
    cdef vdouble decaying = vscale_double(vsplat_double(0.25), -reduced.exponent)
    cdef vdouble even_scale = growing + decaying if is_cosine else growing - decaying
    cdef vdouble odd_scale = growing - decaying if is_cosine else growing + decaying
    return ((even_scale * reduced.even + odd_scale * reduced.odd) + odd_scale * reduced.r) + even_scale


cdef inline vdouble _extract_negated_exponent(vdouble x) noexcept nogil:
    """Return the integer n for which x * 2**n is between sqrt(1/2) and sqrt(2)."""
    cdef vlong biased = (vdouble_bits(x) + 0x95f619980c433ULL) >> 52  # The constant is bits(1) - bits(sqrt(1/2)).
    return (2.0 ** 52 + 1023) - vdouble_from_bits(biased | 0x433ULL << 52)


cdef inline vdouble _evaluate_log_series(vdouble s) noexcept nogil:
    """Return 2 atanh(s) / s - 2."""
    cdef vdouble t = s * s, t4 = (t * t) * (t * t)
    cdef vdouble series = ((t * (1 / 10.5) + 1 / 9.5) * t4 + _evaluate_cubic(t, 5.5, 6.5, 7.5, 8.5)) * t4
    return (series + _evaluate_cubic(t, 1.5, 2.5, 3.5, 4.5)) * t


cdef inline vdouble _compute_log(vdouble x, const bint adds_one) noexcept nogil:
    """With 1 + f as the mantissa, log(1 + f) is 2 atanh(f / (2 + f))."""
    cdef vdouble argument = x + 1 if adds_one else x
    cdef vdouble negated_exponent = _extract_negated_exponent(argument)
    cdef vlong needs_scaling = vless_double(argument, vsplat_double(DBL_MIN))
    if not adds_one and vlong_mask_bits(needs_scaling):  # Extracting the exponent requires a normal number.
        negated_exponent = vselect_double(
            needs_scaling, _extract_negated_exponent(argument * 2.0 ** 54) + 54, negated_exponent
        )
    cdef vdouble f = vscale_double(argument, negated_exponent) - 1
    cdef vdouble s = f / (f + 2), half_square = f * f * 0.5, low = negated_exponent * -LN2_LOW
    if adds_one:  # Compensate for the rounding error of x + 1.
        low = low + (x - (argument - 1)) / argument
    cdef vdouble result = (
        (f - (half_square - (s * (half_square + _evaluate_log_series(s)) + low))) - negated_exponent * LN2_HIGH
    )
    result = vselect_double(vless_double(x, vsplat_double(INFINITY)), result, x)
    if adds_one:
        result = vselect_double(vequal_double(argument, vsplat_double(1)), x, result)
    result = vselect_double(vequal_double(argument, vsplat_double(0)), vsplat_double(-INFINITY), result)
    return vselect_double(vless_double(argument, vsplat_double(0)), vsplat_double(NAN), result)


cdef inline DoubleDouble _compute_extended_log(vdouble x) noexcept nogil:
    """Return log(x) to about 2**-60, for finite, positive, normal `x`. The high part has 21 bits."""
    cdef vdouble negated_exponent = _extract_negated_exponent(x)
    cdef vdouble f = vscale_double(x, negated_exponent) - 1
    cdef vdouble reciprocal = 1 / (f + 2)
    cdef vdouble s = _truncate_mantissa(f * reciprocal)
    cdef vdouble s_low = (((f - 2 * s) - s * _truncate_mantissa(f)) - s * (f - _truncate_mantissa(f))) * reciprocal
    cdef vdouble low_part = (s + s_low) * _evaluate_log_series(s + s_low) + (2 * s_low - negated_exponent * LN2_LOW)
    cdef vdouble high = _truncate_mantissa((2 * s - negated_exponent * LN2_HIGH) + low_part)
    return DoubleDouble(high, ((negated_exponent * -LN2_HIGH - high) + 2 * s) + low_part)


cdef inline vdouble _compute_pow(DoubleDouble log, vdouble y) noexcept nogil:
    cdef vdouble high = _clamp_range(_truncate_mantissa(y) * log.high, -746, 710)
    cdef ExpReduction reduced = _reduce_extended_exp_argument(
        DoubleDouble(high, (y - _truncate_mantissa(y)) * log.high + y * log.low)
    )
    cdef vdouble high_part = 1 + reduced.r
    return vscale_double(high_part + (((1 - high_part) + reduced.r) + (reduced.even + reduced.odd)), reduced.exponent)


cdef inline vdouble _compute_trigonometric(const int function, vdouble abs_x) noexcept nogil:
    """Return sin, cos or tan of `abs_x`, from the sine and cosine of its remainder modulo pi / 2."""
    cdef vdouble rounded = abs_x * (2 / M_PI) + ROUNDING_BIAS
    cdef vdouble quadrant_count = rounded - ROUNDING_BIAS
    cdef DoubleDouble angle = DoubleDouble(
        abs_x - quadrant_count * 1.5707963267341256, quadrant_count * -8.4784276603689e-32
    )
    angle = _subtract_extended(
        _subtract_extended(angle, quadrant_count * 6.077100506303966e-11), quadrant_count * 2.0222662487111665e-21
    )
    cdef vdouble r = angle.high, t = r * r, t4 = (t * t) * (t * t)
    cdef vdouble odd = _evaluate_cubic(t, -39916800, 6227020800.0, -1307674368000.0, 355687428096000.0) * t4
    cdef vdouble even = _evaluate_cubic(t, -3628800, 479001600, -87178291200.0, 20922789888000.0) * t4
    cdef vdouble sine = ((odd + _evaluate_cubic(t, -6, 120, -5040, 362880)) * (t * r) + angle.low * (1 - t * 0.5)) + r
    cdef vdouble cosine = ((even + _evaluate_cubic(t, -2, 24, -720, 40320)) * t - angle.low * r) + 1
    cdef vlong quadrant = vdouble_bits(rounded) + (function == COS)
    cdef vlong is_odd = -(quadrant & 1)
    if function == TAN:
        return vselect_double(is_odd, -cosine, sine) / vselect_double(is_odd, sine, cosine)
    return _multiply_sign(vselect_double(is_odd, cosine, sine), vdouble_from_bits(quadrant << 62))


cdef inline DoubleDouble _subtract_extended(DoubleDouble x, vdouble subtrahend) noexcept nogil:
    cdef vdouble high = x.high - subtrahend
    return DoubleDouble(high, ((x.high - high) - subtrahend) + x.low)


cdef inline vdouble _add_pi_multiple(vdouble pi_multiple, vdouble x, vdouble series) noexcept nogil:
    """Return pi * pi_multiple + x * (1 + series). M_PI ends in 3 zero bits, so its products with quarters are exact."""
    return pi_multiple * M_PI + (x + (x * series + pi_multiple * PI_LOW))


cdef inline vdouble _compute_asin_or_acos(vdouble x, const bint is_cosine) noexcept nogil:
    """For |x| > 1/2, use acos(x) = 2 asin(sqrt((1 - x) / 2))."""
    cdef vdouble abs_x = _multiply_sign(x, x), zero = vsplat_double(0), half = vsplat_double(0.5)
    cdef vlong exceeds_half = vless_double(half, abs_x)
    cdef vdouble t = vmin_double(x * x, 0.5 - 0.5 * abs_x), pi_multiple
    cdef vdouble root = vsqrt_double(4 * t), series = _evaluate_polynomial(t, ARCSINE_SERIES, 13) * t
    if is_cosine:
        pi_multiple = vselect_double(exceeds_half, 0.5 - _multiply_sign(half, x), half)
        return _add_pi_multiple(pi_multiple, vselect_double(exceeds_half, _multiply_sign(root, x), -x), series)
    pi_multiple = vselect_double(exceeds_half, half, zero)
    return _multiply_sign(_add_pi_multiple(pi_multiple, vselect_double(exceeds_half, -root, abs_x), series), x)


cdef inline vdouble _compute_atan2(vdouble y, vdouble x) noexcept nogil:
    """Measure the angle from the nearer axis, or from the diagonal if the tangent from that axis exceeds 1/2."""
    cdef vdouble abs_y = _multiply_sign(y, y), abs_x = _multiply_sign(x, x), zero = vsplat_double(0)
    cdef vdouble one = vsplat_double(1)
    cdef vdouble smaller = vmin_double(abs_x, abs_y), larger = vmax_double(abs_y, abs_x)
    cdef vlong is_equal = vequal_double(abs_y, abs_x)  # Includes zeros and infinities.
    cdef vlong is_diagonal = vless_double(larger, 2 * smaller) | (is_equal & vless_double(zero, abs_x))
    # Scaling keeps the sum from overflowing and the difference from underflowing.
    cdef vdouble scale = vselect_double(vless_double(one, larger), vsplat_double(0.5), vsplat_double(2.0 ** 60))
    cdef vdouble ratio = vselect_double(is_diagonal, smaller * scale - larger * scale, smaller)
    ratio = ratio / vselect_double(is_diagonal, smaller * scale + larger * scale, larger)
    ratio = vselect_double(is_equal, zero, ratio)
    cdef vdouble pi_multiple = vselect_double(is_diagonal, vsplat_double(0.25), zero), t = ratio * ratio
    cdef vlong is_reciprocal = vless_double(abs_x, abs_y), has_negative_x = -(vdouble_bits(x) >> 63)
    pi_multiple = vselect_double(is_reciprocal, 0.5 - pi_multiple, pi_multiple)
    pi_multiple = vselect_double(has_negative_x, 1 - pi_multiple, pi_multiple)
    ratio = _multiply_sign(ratio, vdouble_from_bits(is_reciprocal ^ has_negative_x))
    return _multiply_sign(_add_pi_multiple(pi_multiple, ratio, _evaluate_polynomial(t, ARCTANGENT_SERIES, 12) * t), y)


cdef inline vdouble _compute_inverse_hyperbolic(vdouble x, vdouble log1p_argument) noexcept nogil:
    """Return log1p(log1p_argument), or the asymptote log(2 x) where 1 is negligible relative to x**2."""
    cdef vlong is_large = vless_double(vsplat_double(2.0 ** 28), x)
    cdef vdouble result = _compute_log(vselect_double(is_large, x - 1, log1p_argument), True)
    return vselect_double(is_large, result + M_LN2, result)


cdef inline vdouble _evaluate_function(const int function, vdouble x, vdouble y) noexcept nogil:
    cdef vdouble abs_x = _multiply_sign(x, x), x_minus_1 = x - 1
    if function == EXP:
        return _compute_exp(x)
    if function == EXPM1:
        return _compute_expm1(x)
    if function == TANH:
        return _multiply_sign(_compute_tanh(abs_x), x)
    if function == SIGMOID:
        return _compute_sigmoid(x)
    if function == LOG:
        return _compute_log(x, False)
    if function == LOG1P:
        return _compute_log(x, True)
    if function == SIN or function == TAN:
        return _multiply_sign(_compute_trigonometric(function, abs_x), x)
    if function == COS:
        return _compute_trigonometric(COS, abs_x)
    if function == ASIN or function == ACOS:
        return _compute_asin_or_acos(x, function == ACOS)
    if function == ATAN or function == ATAN2:
        return _compute_atan2(x, y if function == ATAN2 else vsplat_double(1))
    if function == SINH:
        return _multiply_sign(_compute_half_sinh_or_cosh(abs_x, False) * 2, x)
    if function == COSH:
        return _compute_half_sinh_or_cosh(abs_x, True) * 2
    if function == ASINH:
        return _multiply_sign(_compute_inverse_hyperbolic(abs_x, abs_x + x * x / (1 + vsqrt_double(1 + x * x))), x)
    if function == ACOSH:  # The square root is NaN for every x below 1.
        return _compute_inverse_hyperbolic(x, x_minus_1 + vsqrt_double(x_minus_1 * (abs_x + 1)))
    return _multiply_sign(_compute_log((abs_x + abs_x) / (1 - abs_x), True) * 0.5, x)


cdef inline double _compute_with_libm(int function, double x, double y) noexcept nogil:
    if function == SIN or function == COS:
        return math.sin(x) if function == SIN else math.cos(x)
    return math.pow(x, y) if function == POW else math.erf(x) if function == ERF else math.tan(x)


cdef inline void _store_results(int function, index_t start, vdouble results, int fallback_mask, double* out,
                                const double* a, const double* b) noexcept nogil:
    """Store `results`, after recomputing with libm the lanes set in `fallback_mask`. `out` may alias `a` or `b`."""
    cdef double[LANES] values
    cdef index_t lane
    if fallback_mask:
        vstore_double(values, results)
        for lane in range(LANES // 2):
            if fallback_mask >> lane & 1:
                values[lane] = _compute_with_libm(function, a[start + lane], b[start + lane])
        results = vload_double(values)
    vstore_double(out + start, results)


cdef inline void _apply_function(const int function, index_t vector_count, int lane_mask, double* out, const double* a,
                                 const double* b) noexcept nogil:
    cdef vdouble x, y
    cdef int fallback_mask = lane_mask if function == ERF else 0
    cdef index_t j, start
    for j in range(vector_count):
        start = j * (LANES // 2)
        x, y = vload_double(a + start), vload_double(b + start)
        if function in (SIN, COS, TAN):
            fallback_mask = lane_mask & vlong_mask_bits(vless_double(vsplat_double(ANGLE_LIMIT), _multiply_sign(x, x)))
        _store_results(
            function, start, x if function == ERF else _evaluate_function(function, x, y), fallback_mask, out, a, b
        )


cdef inline void _apply_pow(index_t vector_count, int lane_mask, double* out, const double* a,
                            const double* b) noexcept nogil:
    """Compute logarithms and exponentials in separate passes: one long dependency chain would limit pipelining."""
    cdef DoubleDouble[POW_BATCH_VECTORS] logarithms
    cdef vdouble x, y
    cdef vlong is_in_range
    cdef index_t first = 0, j, start
    while first < vector_count:
        for j in range(first, min(first + POW_BATCH_VECTORS, vector_count)):
            logarithms[j - first] = _compute_extended_log(vload_double(a + j * (LANES // 2)))
        for j in range(first, min(first + POW_BATCH_VECTORS, vector_count)):
            start = j * (LANES // 2)
            x, y = vload_double(a + start), vload_double(b + start)
            is_in_range = vless_double(vsplat_double(DBL_MIN), x) & vless_double(x, vsplat_double(INFINITY))
            is_in_range &= vless_double(_multiply_sign(y, y), vsplat_double(EXPONENT_LIMIT))
            _store_results(
                POW, start, _compute_pow(logarithms[j - first], y), lane_mask & ~vlong_mask_bits(is_in_range), out, a, b
            )
        first += POW_BATCH_VECTORS


cdef void apply_float64(index_t function, index_t vector_count, index_t lane_count, void* out, const void* a,
                        const void* b) noexcept nogil:
    if function == POW:
        _apply_pow(vector_count, (1 << lane_count) - 1, <double*>out, <const double*>a, <const double*>b)
    else:
        _apply_function(function, vector_count, (1 << lane_count) - 1, <double*>out, <const double*>a, <const double*>b)
