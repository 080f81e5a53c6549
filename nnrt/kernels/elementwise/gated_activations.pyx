"""SiLU, GELU and ELU, each evaluated as one function with fewer operations than its interpreted expression.

Each step is applied to a group of vectors before the next, because one vector's dependency chain is longer than the
processor's scheduling window. A gate below the smallest normal float32 is zero.
"""

from nnrt.kernels.elementwise.generic cimport ELU, GELU, SILU, TANH_GELU
from nnrt.kernels.simd.functions cimport _compute_reduced_expm1, _subtract_ln2_multiple, vclamp
from nnrt.kernels.simd.vector cimport (
    LANES, make_opaque, vbits, vfloat, vfrom_bits, vless, vload, vload_part, vmaterialize, vselect, vsplat, vstore,
    vstore_part,
)

cdef enum:
    GROUP_VECTORS = 4
    # 1.5 * 2**23 + 127. Adding it rounds a value to an integer, and leaves the biased exponent in the lowest bits.
    ROUNDING_OFFSET = 12583039


cdef inline void _apply_horner_step(vfloat* sums, const vfloat* x, float coefficient, const int count) noexcept nogil:
    cdef int j
    for j in range(count):
        sums[j] = vmaterialize(sums[j] * x[j] + vsplat(coefficient))


cdef inline void _evaluate_quintics(vfloat* sums, const vfloat* x, float c0, float c1, float c2, float c3, float c4,
                                    float c5, const int count) noexcept nogil:
    cdef int j
    for j in range(count):
        sums[j] = vsplat(c5)
    _apply_horner_step(sums, x, c4, count)
    _apply_horner_step(sums, x, c3, count)
    _apply_horner_step(sums, x, c2, count)
    _apply_horner_step(sums, x, c1, count)
    _apply_horner_step(sums, x, c0, count)


cdef inline void _compute_normal_cdfs(vfloat* x, const int count) noexcept nogil:
    """Replace each `x` with (1 + erf(x / sqrt(2))) / 2. The fit leaves [0, 1] before x reaches 5.9, and is clamped."""
    cdef vfloat[GROUP_VECTORS] squares, sums
    cdef int j
    for j in range(count):
        x[j] = vclamp(x[j], vsplat(-5.94), vsplat(5.94))
        squares[j] = vmaterialize(x[j] * x[j])
    _evaluate_quintics(
        sums, squares, 0.398942271, 0.0342144147, 0.00469358702, 0.000171623015, 6.28810863e-06, 2.19510407e-08, count
    )
    for j in range(count):
        x[j] = vmaterialize(x[j] * sums[j])
    _evaluate_quintics(sums, squares, 1, 0.252429097, 0.028837595, 0.00190091674, 7.40988825e-05, 1.1693825e-06, count)
    for j in range(count):
        x[j] = vclamp(x[j] / sums[j] + vsplat(0.5), vsplat(0), vsplat(1))


cdef inline void _compute_sigmoid_denominators(vfloat* x, const int count) noexcept nogil:
    """Replace each `x` with 1 + exp(-x), which is infinite where the power of two overflows."""
    cdef vfloat[GROUP_VECTORS] exponents, series
    cdef int j
    for j in range(count):
        x[j] = vmaterialize(vclamp(x[j], vsplat(-88.7), vsplat(20)))
    for j in range(count):
        exponents[j] = vmaterialize(x[j] * vsplat(-1.44269504) + vsplat(ROUNDING_OFFSET))
    for j in range(count):
        x[j] = vmaterialize(_subtract_ln2_multiple(x[j], vsplat(ROUNDING_OFFSET) - exponents[j]))
    _evaluate_quintics(series, x, 1, -0.999999707, 0.499991488, -0.16667637, 0.0418980228, -0.00829029779, count)
    for j in range(count):
        x[j] = series[j] * vfrom_bits(vbits(exponents[j]) << 23) + vsplat(1)


cdef inline void _compute_negative_expm1s(vfloat* x, const int count) noexcept nogil:
    """Replace each negative `x` with exp(x) - 1."""
    cdef vfloat[GROUP_VECTORS] exponents
    cdef vfloat power
    cdef int j
    for j in range(count):
        x[j] = vmaterialize(vclamp(x[j], vsplat(-20), vsplat(0)))
        exponents[j] = vmaterialize(x[j] * vsplat(1.44269504) + vsplat(ROUNDING_OFFSET))
    for j in range(count):
        x[j] = vmaterialize(_compute_reduced_expm1(x[j], exponents[j] - vsplat(ROUNDING_OFFSET)))
    for j in range(count):
        power = vfrom_bits(vbits(exponents[j]) << 23)
        x[j] = x[j] * power + (power - vsplat(1))


cdef inline void _apply_to_group(const int function, float* out, index_t out_stride, const float* x, index_t x_stride,
                                 index_t lane_count, const bint is_full, const int count) noexcept nogil:
    cdef vfloat[GROUP_VECTORS] gates
    cdef vfloat value
    cdef int j
    for j in range(count):
        gates[j] = vload(x + j * x_stride) if is_full else vload_part(x + j * x_stride, lane_count)
        if function == TANH_GELU:  # (1 + tanh(u)) / 2 is sigmoid(2 * u).
            gates[j] = (gates[j] * gates[j] * vsplat(0.0713548163) + vsplat(1.59576912)) * gates[j]
    if function == GELU:
        _compute_normal_cdfs(gates, count)
    elif function == ELU:
        _compute_negative_expm1s(gates, count)
    else:
        _compute_sigmoid_denominators(gates, count)
    x = <const float*>make_opaque(<index_t>x)  # Loading the inputs again is faster than spilling them.
    for j in range(count):
        value = vload(x + j * x_stride) if is_full else vload_part(x + j * x_stride, lane_count)
        if function == ELU:
            value = vselect(vless(value, vsplat(0)), gates[j], value)
        else:
            value = value * gates[j] if function == GELU else value / gates[j]
        if is_full:
            vstore(out + j * out_stride, value)
        else:
            vstore_part(out + j * out_stride, value, lane_count)


cdef inline void _apply_to_matrix(const int function, float* out, index_t out_stride, const float* x, index_t x_stride,
                                  index_t row_count, index_t column_count) noexcept nogil:
    """Group consecutive vectors of a row, and then the remaining vectors of consecutive rows."""
    cdef index_t grouped_count = column_count & -GROUP_VECTORS * LANES, row, column, lane_count
    for row in range(row_count if grouped_count else 0):
        column = 0
        while column < grouped_count:
            _apply_to_group(
                function, out + row * out_stride + column, LANES, x + row * x_stride + column, LANES, LANES, True,
                GROUP_VECTORS,
            )
            column += GROUP_VECTORS * LANES
    column = grouped_count
    while column < column_count:
        row, lane_count = 0, min(column_count - column, <index_t>LANES)
        while lane_count == LANES and row + GROUP_VECTORS <= row_count:
            _apply_to_group(
                function, out + row * out_stride + column, out_stride, x + row * x_stride + column, x_stride, LANES,
                True, GROUP_VECTORS,
            )
            row += GROUP_VECTORS
        while row < row_count:
            if lane_count == LANES:
                _apply_to_group(
                    function, out + row * out_stride + column, 0, x + row * x_stride + column, 0, LANES, True, 1
                )
            else:
                _apply_to_group(
                    function, out + row * out_stride + column, 0, x + row * x_stride + column, 0, lane_count, False, 1
                )
            row += 1
        column += LANES


cdef void apply_gated_activation(index_t function, float* out, index_t out_stride, const float* x, index_t x_stride,
                                 index_t row_count, index_t column_count) noexcept nogil:
    if function == SILU:
        _apply_to_matrix(SILU, out, out_stride, x, x_stride, row_count, column_count)
    elif function == GELU:
        _apply_to_matrix(GELU, out, out_stride, x, x_stride, row_count, column_count)
    elif function == ELU:
        _apply_to_matrix(ELU, out, out_stride, x, x_stride, row_count, column_count)
    else:
        _apply_to_matrix(TANH_GELU, out, out_stride, x, x_stride, row_count, column_count)
