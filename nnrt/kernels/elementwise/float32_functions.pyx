"""Vectorized float32 transcendental functions that are too large to inline into every tile of the fused interpreter.

The coefficients are minimax fits. Each result is within a few ULP; a lane outside an approximation's valid range falls
back to libm.
"""

from libc.float cimport FLT_MIN
from libc.math cimport INFINITY, M_LN2, M_LOG2E, M_PI, cosf, powf, sinf, tanf

from nnrt.kernels.elementwise.generic cimport (
    ACOS, ACOSH, ASIN, ASINH, ATAN, ATAN2, ATANH, COS, COSH, LOG, LOG1P, POW, SIN, SINH, TAN,
)
from nnrt.kernels.simd.functions cimport (
    _apply_log_special_cases, _compute_mantissa_log, _compute_reduced_log1p, _evaluate_cubic, _evaluate_linear,
    _extract_exponent, _subtract_ln2_multiple, vabs, vclamp, vlog,
)
from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vequal, vfloat, vfrom_bits, vint, vless, vless_equal, vload, vmask, vmask_bits, vmax, vmin, vround,
    vround_to_int, vscale, vselect, vsplat, vsplat_int, vsqrt, vstore, vto_float,
)


cdef enum:
    POW_BATCH_VECTORS = 8
    MAX_EXPONENT = 8  # The largest |y| for the vectorized pow, since y amplifies the error of log(x).
    MAX_ANGLE = 8192  # Above this, the products in the Cody-Waite reduction by pi are inexact.


cdef inline vfloat _multiply_sign(vfloat magnitude, vfloat sign) noexcept nogil:
    """Negate the lanes of `magnitude` in which `sign` has its sign bit set."""
    return vfrom_bits(vbits(magnitude) ^ (vbits(sign) & (vsplat_int(1) << 31)))


cdef inline vfloat _compute_log(vfloat x) noexcept nogil:
    """`vlog` reads the exponent field, so a subnormal `x` is first scaled into the normal range."""
    cdef vmask needs_scaling = vless(x, vsplat(FLT_MIN))
    if not vmask_bits(needs_scaling):
        return vlog(x)
    cdef vfloat result = vlog(x * vselect(needs_scaling, vsplat(1 << 24), vsplat(1)))
    return result - vselect(needs_scaling, vsplat(24 * M_LN2), vsplat(0))


cdef inline vfloat _compute_log1p(vfloat x) noexcept nogil:
    """Scale 1 and `x` separately, which preserves the bits that 1 + x would round away."""
    cdef vfloat negated_exponent = vto_float(-_extract_exponent(x + vsplat(1)))
    cdef vfloat f = vscale(x, negated_exponent) - (vsplat(1) - vscale(vsplat(1), negated_exponent))
    return _apply_log_special_cases(x + vsplat(1), _compute_reduced_log1p(f) - negated_exponent * vsplat(M_LN2))


cdef inline vfloat _compute_pow(vfloat x, vfloat y, vfloat log_of_mantissa) noexcept nogil:
    """Return x**y. `x` must be finite, positive and normal, or zero with a positive `y`."""
    cdef vint exponent = _extract_exponent(x)
    cdef vfloat fraction = y * vsplat(M_LOG2E) * log_of_mantissa
    # The product with the leading 12 bits of y is exact.
    cdef vfloat y_high = vfrom_bits(vbits(y) & vsplat_int(-4096))
    fraction = (y - y_high) * vto_float(exponent) + fraction
    cdef vfloat scale = vround(y_high * vto_float(exponent) + fraction)
    cdef vfloat r = (y_high * vto_float(exponent) - scale) + fraction
    cdef vfloat series = _evaluate_cubic(r, r * r, 0.0555035956, 0.00961849932, 0.00133909704, 0.000153293091) * (r * r)
    series = (series + _evaluate_linear(r, 0.693147182, 0.240226477)) * r + vsplat(1)
    return vselect(vequal(x, vsplat(0)), vsplat(0), vscale(series, vclamp(scale, vsplat(-200), vsplat(200))))


cdef inline vfloat _subtract_pi_multiple(vfloat x, vfloat multiple) noexcept nogil:
    cdef vfloat r = (x - multiple * vsplat(3.140625)) - multiple * vsplat(0.0009675025939941406)
    return (r - multiple * vsplat(1.5099067240953445e-07)) - multiple * vsplat(5.126565838509123e-12)


cdef inline vfloat _compute_sin_or_cos(vfloat x, const bint is_cosine) noexcept nogil:
    cdef vfloat shift = vsplat(0.5 if is_cosine else 0)
    cdef vfloat pi_multiple = vround(x * vsplat(1 / M_PI) + shift)
    cdef vfloat r = _subtract_pi_multiple(x, pi_multiple - shift)
    cdef vfloat t = r * r
    cdef vfloat series = _evaluate_cubic(t, t * t, 0.00833333274, -0.000198410797, 2.75359925e-06, -2.40700757e-08)
    series = vfrom_bits(vbits((series * t - vsplat(0.166666667)) * t * r + r) ^ (vround_to_int(pi_multiple) << 31))
    return series if is_cosine else vselect(vequal(x, vsplat(0)), x, series)  # The sum loses the sign of a zero.


cdef inline vfloat _compute_tan(vfloat x) noexcept nogil:
    cdef vfloat pi_multiple = vround(x * vsplat(2 / M_PI)) * vsplat(0.5) + vsplat(0)  # Never -0, so tan(-0) is -0.
    cdef vfloat r = _subtract_pi_multiple(x, pi_multiple)
    cdef vfloat t = r * r
    cdef vfloat series = _evaluate_cubic(t, t * t, 0.0533649847, 0.0245860014, 0.00288201822, 0.00952032022) * (t * t)
    series = (series + _evaluate_linear(t, 0.333331317, 0.133393988)) * (t * r) + r
    return vselect(vequal(vround(pi_multiple), pi_multiple), series, vsplat(-1) / series)


cdef inline vfloat _compute_asin_or_acos(vfloat x, const bint is_cosine) noexcept nogil:
    """For |x| > 1/2, use acos(x) = 2 asin(sqrt((1 - x) / 2))."""
    cdef vmask exceeds_half = vless(vsplat(0.5), vabs(x))
    cdef vfloat t = vmin(x * x, _evaluate_linear(vabs(x), 0.5, -0.5))
    cdef vfloat sine = vselect(exceeds_half, vsqrt(t), vabs(x))
    cdef vfloat series = _evaluate_cubic(t, t * t, 0.0749525204, 0.0454760417, 0.0241520926, 0.0422117971)
    cdef vfloat angle = (series * t + vsplat(0.166667536)) * (t * sine) + sine
    if not is_cosine:
        return _multiply_sign(vselect(exceeds_half, _evaluate_linear(angle, M_PI / 2, -2), angle), x)
    angle = _multiply_sign(angle, x)
    cdef vfloat offset = vselect(vless(x, vsplat(0)), vsplat(M_PI), vsplat(0))
    return vselect(exceeds_half, angle * vsplat(2) + offset, vsplat(M_PI / 2) - angle)


cdef inline vfloat _compute_reduced_atan(vfloat ratio, vmask is_reciprocal) noexcept nogil:
    """Return atan(ratio), or atan(1 / ratio) where `is_reciprocal`, for `ratio` in [0, 1]."""
    cdef vfloat t = ratio * ratio
    cdef vfloat t2 = t * t
    cdef vfloat series = _evaluate_cubic(t, t2, -0.0755221056, 0.0432118147, -0.0163678984, 0.00292068453) * (t2 * t2)
    series = (
        (series + _evaluate_cubic(t, t2, -0.333331527, 0.199937728, -0.142110549, 0.10666003)) * (t * ratio) + ratio
    )
    return vselect(is_reciprocal, vsplat(M_PI / 2) - series, series)


cdef inline vfloat _compute_atan(vfloat x) noexcept nogil:
    return _multiply_sign(_compute_reduced_atan(vmin(vsplat(1) / vabs(x), vabs(x)), vless(vsplat(1), vabs(x))), x)


cdef inline vfloat _compute_atan2(vfloat y, vfloat x) noexcept nogil:
    cdef vfloat abs_y = vabs(y), abs_x = vabs(x)
    cdef vfloat ratio = vmin(abs_x, abs_y) / vmax(abs_y, abs_x)
    # Avoid NaN for 0 / 0 and infinity / infinity.
    ratio = vselect(vequal(abs_y, abs_x), vselect(vequal(abs_x, vsplat(0)), abs_x, vsplat(1)), ratio)
    cdef vfloat angle = _compute_reduced_atan(ratio, vless(abs_x, abs_y))
    return _multiply_sign(vselect(vless(_multiply_sign(vsplat(1), x), vsplat(0)), vsplat(M_PI) - angle, angle), y)


cdef inline vfloat _compute_sinh_or_cosh(vfloat x, const bint is_cosine) noexcept nogil:
    """Apply the addition formulas to |x| = r + exponent * log(2). Computing half the result avoids early overflow."""
    cdef vfloat abs_x = vmin(vsplat(89.5), vabs(x))
    cdef vfloat exponent = vround(abs_x * vsplat(M_LOG2E))
    cdef vfloat r = _subtract_ln2_multiple(abs_x, exponent)
    cdef vfloat growing = vscale(vsplat(0.25), exponent), decaying = vscale(vsplat(0.25), -exponent), t = r * r
    cdef vfloat even = (_evaluate_linear(t, 0.0416664593, 0.00139354263) * t + vsplat(0.5)) * t
    cdef vfloat odd = _evaluate_linear(t, 0.166665435, 0.00836654287) * (t * r) + r
    cdef vfloat even_scale = growing + decaying if is_cosine else growing - decaying
    cdef vfloat odd_scale = growing - decaying if is_cosine else growing + decaying
    cdef vfloat half = (even_scale * even + odd_scale * odd) + even_scale
    return half + half if is_cosine else _multiply_sign(half + half, x)


cdef inline vfloat _compute_inverse_hyperbolic(vfloat x, vfloat log1p_argument) noexcept nogil:
    """Return log1p(log1p_argument), or the asymptote log(2 x) where 1 is negligible relative to x**2."""
    cdef vmask is_large = vless(vsplat(4096), x)
    if not vmask_bits(is_large):
        return _compute_log1p(log1p_argument)
    return vselect(is_large, vlog(x) + vsplat(M_LN2), _compute_log1p(log1p_argument))


cdef inline vfloat _evaluate_function(const int function, vfloat x, vfloat y) noexcept nogil:
    cdef vfloat one = vsplat(1), abs_x = vabs(x)
    if function == LOG:
        return _compute_log(x)
    if function == LOG1P:
        return _compute_log1p(x)
    if function == SIN or function == COS:
        return _compute_sin_or_cos(x, function == COS)
    if function == TAN:
        return _compute_tan(x)
    if function == ASIN or function == ACOS:
        return _compute_asin_or_acos(x, function == ACOS)
    if function == ATAN:
        return _compute_atan(x)
    if function == ATAN2:
        return _compute_atan2(x, y)
    if function == SINH or function == COSH:
        return _compute_sinh_or_cosh(x, function == COSH)
    if function == ASINH:
        return _multiply_sign(_compute_inverse_hyperbolic(abs_x, abs_x + x * x / (one + vsqrt(one + x * x))), x)
    if function == ACOSH:  # The square root is NaN for every x below 1.
        return _compute_inverse_hyperbolic(x, (x - one) + vsqrt((x - one) * (abs_x + one)))
    return _multiply_sign(_compute_log1p((abs_x + abs_x) / (one - abs_x)) * vsplat(0.5), x)


cdef vfloat _compute_with_libm(int function, int fallback_mask, vfloat results, const float* a,
                               const float* b) noexcept nogil:
    cdef float[LANES] values
    cdef int lane
    vstore(values, results)
    for lane in range(LANES):
        if fallback_mask >> lane & 1 and function == POW:
            values[lane] = powf(a[lane], b[lane])
        elif fallback_mask >> lane & 1:
            values[lane] = sinf(a[lane]) if function == SIN else cosf(a[lane]) if function == COS else tanf(a[lane])
    return vload(values)


cdef struct FunctionOperands:
    float* out
    const float* a
    const float* b
    index_t vector_count
    int lane_mask  # One bit per valid lane.


cdef inline void _store_results(const int function, FunctionOperands operands, index_t j, vfloat results,
                                int fallback_mask) noexcept nogil:
    """Store vector `j`, after recomputing with libm the lanes whose bits are set in `fallback_mask`."""
    fallback_mask &= operands.lane_mask
    if fallback_mask:
        results = _compute_with_libm(function, fallback_mask, results, operands.a + j * LANES, operands.b + j * LANES)
    vstore(operands.out + j * LANES, results)


cdef inline void _apply_function(const int function, FunctionOperands operands) noexcept nogil:
    cdef vfloat x
    cdef int fallback_mask
    cdef index_t j
    for j in range(operands.vector_count):
        x = vload(operands.a + j * LANES)
        fallback_mask = vmask_bits(vless(vsplat(MAX_ANGLE), vabs(x))) if function in (SIN, COS, TAN) else 0
        _store_results(
            function, operands, j, _evaluate_function(function, x, vload(operands.b + j * LANES)), fallback_mask
        )


cdef inline void _apply_pow(FunctionOperands operands) noexcept nogil:
    """Compute logarithms and exponentials in separate passes: one long dependency chain would limit pipelining."""
    cdef vfloat[POW_BATCH_VECTORS] logarithms
    cdef vfloat x, y
    cdef vmask is_in_range
    cdef index_t start = 0, j
    while start < operands.vector_count:
        for j in range(start, min(start + POW_BATCH_VECTORS, operands.vector_count)):
            x = vload(operands.a + j * LANES)
            logarithms[j - start] = _compute_mantissa_log(x, _extract_exponent(x))
        for j in range(start, min(start + POW_BATCH_VECTORS, operands.vector_count)):
            x, y = vload(operands.a + j * LANES), vload(operands.b + j * LANES)
            is_in_range = vless_equal(vsplat(FLT_MIN), vselect(vequal(x, vsplat(0)), y, x)) & vless(x, vsplat(INFINITY))
            is_in_range &= vless_equal(vabs(y), vsplat(MAX_EXPONENT))
            _store_results(POW, operands, j, _compute_pow(x, y, logarithms[j - start]), ~vmask_bits(is_in_range))
        start += POW_BATCH_VECTORS


cdef void apply_float32(index_t function, index_t vector_count, index_t lane_count, void* out, const void* a,
                        const void* b) noexcept nogil:
    cdef FunctionOperands operands = FunctionOperands(
        <float*>out, <const float*>a, <const float*>b, vector_count, (1 << lane_count) - 1
    )
    if function == LOG:
        _apply_function(LOG, operands)
    elif function == LOG1P:
        _apply_function(LOG1P, operands)
    elif function == POW:
        _apply_pow(operands)
    elif function == SIN:
        _apply_function(SIN, operands)
    elif function == COS:
        _apply_function(COS, operands)
    elif function == TAN:
        _apply_function(TAN, operands)
    elif function == ASIN:
        _apply_function(ASIN, operands)
    elif function == ACOS:
        _apply_function(ACOS, operands)
    elif function == ATAN:
        _apply_function(ATAN, operands)
    elif function == ATAN2:
        _apply_function(ATAN2, operands)
    elif function == SINH:
        _apply_function(SINH, operands)
    elif function == COSH:
        _apply_function(COSH, operands)
    elif function == ASINH:
        _apply_function(ASINH, operands)
    elif function == ACOSH:
        _apply_function(ACOSH, operands)
    else:
        _apply_function(ATANH, operands)
