"""Layer and RMS normalization of float32 rows, fused with a preceding residual add and a following scale and bias."""

from libc.math cimport isfinite, sqrtf

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.reduce.loops cimport SQUARES, STORED_ADD, SUM, Terms, reduce_row, load_lanes, store_lanes
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES, vfloat, vlane, vsplat


cdef struct LayerNormParams:
    const float* x
    const float* residual  # This, the scale and the bias may be null.
    const float* scale
    const float* bias
    float* out
    index_t row_count
    index_t size
    index_t x_stride
    index_t residual_stride
    index_t is_centered
    double epsilon


cdef inline void _store_normalized(const LayerNormParams* params, const float* x, float* out, index_t index,
                                   index_t count, vfloat mean, vfloat inverse_deviation) noexcept nogil:
    cdef vfloat result = load_lanes(x + index, count) - mean
    if params.scale:
        result = result * load_lanes(params.scale + index, count)
    store_lanes(
        out + index,
        result * inverse_deviation + (load_lanes(params.bias + index, count) if params.bias else vsplat(-0.0)), count,
    )


cdef float _sum_squared_deviations(const float* x, index_t size, float mean) noexcept nogil:
    return vlane(reduce_row(SQUARES, Terms(x, NULL, NULL), size, vsplat(mean)), 0)


cdef float _center_row(const float* x, float* out, index_t size, float mean) noexcept nogil:
    """Store `x - mean` in `out`, and return its mean, the rounding error of `mean`. `mean` may have overflowed."""
    cdef float pivot = mean if isfinite(mean) else x[0]
    cdef index_t index = 0, count
    while index < size:
        count = min(size - index, <index_t>LANES)
        store_lanes(out + index, load_lanes(x + index, count) - vsplat(pivot), count)
        index += LANES
    return vlane(reduce_row(SUM, Terms(out, NULL, NULL), size, vsplat(0)), 0) / size


cdef inline void _normalize_row(const LayerNormParams* params, index_t row, float inverse_size) noexcept nogil:
    cdef index_t size = params.size, index = 0
    cdef Terms terms = Terms(
        params.x + row * params.x_stride, params.residual + row * params.residual_stride, params.out + row * size
    )
    cdef float total = 0, mean, variance
    if params.residual:
        total = vlane(reduce_row(STORED_ADD, terms, size, vsplat(0)), 0)
        terms.x = terms.out
    elif params.is_centered:
        total = vlane(reduce_row(SUM, terms, size, vsplat(0)), 0)
    mean = total / size if params.is_centered else 0
    # The sum of squares does not depend on the mean. Cancellation matters only if the mean is large for the variance.
    variance = vlane(reduce_row(SQUARES, terms, size, vsplat(0)), 0) * inverse_size - mean * mean
    if not mean * mean <= 2 * variance < <float>1e38:
        if params.is_centered and size:
            mean = _center_row(terms.x, terms.out, size, mean)
            terms.x = terms.out
        variance = _sum_squared_deviations(terms.x, size, mean) * inverse_size
    cdef vfloat inverse_deviation = vsplat(<float>1 / sqrtf(variance + <float>params.epsilon))
    while index + LANES <= size:
        _store_normalized(params, terms.x, terms.out, index, LANES, vsplat(mean), inverse_deviation)
        index += LANES
    if index < size:
        _store_normalized(params, terms.x, terms.out, index, size & (LANES - 1), vsplat(mean), inverse_deviation)


cdef void _normalize_row_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef LayerNormParams params = (<const LayerNormParams*>arguments)[0]  # A local copy cannot alias the stores.
    cdef index_t row
    for row in range(start, end):
        _normalize_row(&params, row, <float>1 / params.size)


cdef api int layer_norm_rows(const LayerNormParams* params, Context* context) noexcept nogil:
    """float32 layer or RMS normalization of each row. Chosen when the normalized axes are the last ones."""
    return parallelize_range(
        context, _normalize_row_range, params, params.row_count if params.size else 0,
        params.row_count * (params.size + 8 * LANES) // LANES,
    )


cdef api int layer_norm_row(const LayerNormParams* params, Context* context) noexcept nogil:
    """float32 layer or RMS normalization, on one thread. Chosen when the input is a single row."""
    _normalize_row(params, 0, <float>1 / params.size)
    return OK
