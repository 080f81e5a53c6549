"""The fast Fourier transform, for lengths with small prime factors.

A float32 signal is read as a matrix of up to LANES columns. Transforms down the columns, a twiddle, and transforms
along the rows make the whole transform, and each of the three works on vectors. A float64 signal is a single column.
Working values are complex: a real part, then an imaginary one.
"""

from libc.string cimport memset

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.reduce.loops cimport load_lanes
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.shuffles cimport transpose_tile
from nnrt.kernels.simd.vector cimport LANES, vfloat, vload, vsplat, vstore_part

ctypedef fused FftValue:
    vfloat
    double

cpdef enum:
    MAX_RADIX = 31


cdef inline FftValue _load_root(const FftValue* _, const void* roots, index_t index) noexcept nogil:
    if FftValue is double:
        return (<const double*>roots)[index]
    else:
        return vsplat((<const float*>roots)[index])


cdef inline void _store_twiddled(FftValue* y, FftValue real, FftValue imaginary, const void* roots,
                                 index_t power) noexcept nogil:
    cdef FftValue cosine = _load_root(y, roots, 2 * power), sine = _load_root(y, roots, 2 * power + 1)
    y[0], y[1] = real * cosine - imaginary * sine, real * sine + imaginary * cosine


cdef inline void _apply_radix4_butterfly(const FftValue* x, index_t input_stride, FftValue* y, index_t output_stride,
                                         const void* roots, index_t power) noexcept nogil:
    cdef FftValue even_real = x[0] + x[2 * input_stride], even_imaginary = x[1] + x[2 * input_stride + 1]
    cdef FftValue odd_real = x[input_stride] + x[3 * input_stride]
    cdef FftValue odd_imaginary = x[input_stride + 1] + x[3 * input_stride + 1]
    cdef FftValue real = x[0] - x[2 * input_stride], imaginary = x[1] - x[2 * input_stride + 1]
    cdef FftValue rotated_real = x[input_stride + 1] - x[3 * input_stride + 1]
    cdef FftValue rotated_imaginary = x[3 * input_stride] - x[input_stride]
    y[0], y[1] = even_real + odd_real, even_imaginary + odd_imaginary
    _store_twiddled(y + output_stride, real + rotated_real, imaginary + rotated_imaginary, roots, power)
    _store_twiddled(y + 2 * output_stride, even_real - odd_real, even_imaginary - odd_imaginary, roots, 2 * power)
    _store_twiddled(y + 3 * output_stride, real - rotated_real, imaginary - rotated_imaginary, roots, 3 * power)


cdef inline void _apply_odd_butterfly(const index_t radix, const FftValue* x, index_t input_stride, FftValue* y,
                                      index_t output_stride, const void* roots, index_t power) noexcept nogil:
    """Butterfly for an odd `radix`. Inputs j and radix - j share their products, as do the matching outputs."""
    cdef FftValue real, imaginary, rotated_real, rotated_imaginary, cosine, sine
    cdef const FftValue* low
    cdef const FftValue* high
    cdef index_t j, k, root_index
    for k in range(radix // 2 + 1):
        real, imaginary, root_index = x[0], x[1], 0
        rotated_real = rotated_imaginary = _load_root(y, roots, 1)  # Zero.
        for j in range(1, radix // 2 + 1):
            root_index += k if root_index + k < radix else k - radix
            cosine = _load_root(y, roots, root_index * input_stride)
            sine = _load_root(y, roots, root_index * input_stride + 1)
            low, high = x + j * input_stride, x + (radix - j) * input_stride
            real, imaginary = real + (low[0] + high[0]) * cosine, imaginary + (low[1] + high[1]) * cosine
            rotated_real = rotated_real - (low[1] - high[1]) * sine
            rotated_imaginary = rotated_imaginary + (low[0] - high[0]) * sine
        if k:
            _store_twiddled(y + k * output_stride, real + rotated_real, imaginary + rotated_imaginary, roots, k * power)
            root_index = radix - k
            _store_twiddled(
                y + root_index * output_stride, real - rotated_real, imaginary - rotated_imaginary, roots,
                root_index * power,
            )
        else:
            y[0], y[1] = real, imaginary


cdef inline index_t _run_stage(const index_t radix, const FftValue* x, FftValue* y, index_t size, index_t span,
                               const void* roots) noexcept nogil:
    """`span` is the product of the earlier radices. Returns that product for the next stage."""
    cdef index_t part = size // radix, power = 0, index
    cdef const FftValue* source
    cdef FftValue* target
    while power < part:
        for index in range(span):
            source, target = x + 2 * (power + index), y + 2 * (radix * power + index)
            if radix == 4:
                _apply_radix4_butterfly(source, 2 * part, target, 2 * span, roots, power)
            elif radix == 2:
                target[0], target[1] = source[0] + source[size], source[1] + source[size + 1]
                _store_twiddled(target + 2 * span, source[0] - source[size], source[1] - source[size + 1], roots, power)
            else:
                _apply_odd_butterfly(radix, source, 2 * part, target, 2 * span, roots, power)
        power += span
    return span * radix


cdef FftValue* _run_stockham(FftValue* x, FftValue* back_buffer, index_t size, const void* roots) noexcept nogil:
    """Stockham's algorithm, with the powers of the `size`th root of unity. Returns the buffer that has the result."""
    cdef index_t span = 1, radix = 7
    while span < size:
        if not size & (4 * span - 1) and not span & (span - 1):
            span = _run_stage(4, x, back_buffer, size, span, roots)
        elif size // span % 2 == 0:
            span = _run_stage(2, x, back_buffer, size, span, roots)
        elif size // span % 3 == 0:
            span = _run_stage(3, x, back_buffer, size, span, roots)
        elif size // span % 5 == 0:
            span = _run_stage(5, x, back_buffer, size, span, roots)
        else:
            while size // span % radix:
                radix += 2
            span = _run_stage(radix, x, back_buffer, size, span, roots)
        x, back_buffer = back_buffer, x
    return x


cdef struct ComplexPart:
    char* data      # Null for zeros.
    index_t stride  # Between signals, in bytes.

cdef struct FftParams:
    index_t signal_count
    index_t rows
    index_t columns
    ComplexPart sources[2]
    ComplexPart targets[2]
    const void* roots       # Of order `rows`.
    const float* row_roots  # Of order `columns`.
    const float* twiddles   # For each row, a vector of real parts and one of imaginary parts.
    char* scratch           # For each thread, two buffers of `rows` complex values.


cdef inline void _transform_rows(const FftParams* params, const vfloat* x, index_t row, index_t count,
                                 index_t signal) noexcept nogil:
    cdef vfloat[LANES] reals, imaginaries
    cdef vfloat[2 * LANES] first, second
    cdef vfloat cosine, sine
    cdef float* real = <float*>(params.targets[0].data + signal * params.targets[0].stride) + row
    cdef float* imaginary = <float*>(params.targets[1].data + signal * params.targets[1].stride) + row
    cdef index_t j, index, rows = params.rows
    for j in range(LANES):
        index = 2 * (row + (j if j < count else 0))
        cosine, sine = vload(params.twiddles + index * LANES), vload(params.twiddles + (index + 1) * LANES)
        reals[j], imaginaries[j] = x[index] * cosine - x[index + 1] * sine, x[index] * sine + x[index + 1] * cosine
    transpose_tile(reals)
    transpose_tile(imaginaries)
    for j in range(LANES):
        first[2 * j], first[2 * j + 1] = reals[j], imaginaries[j]
    if params.columns == LANES:
        _run_stage(
            LANES // 4, second, first, LANES, _run_stage(4, first, second, LANES, 1, params.row_roots), params.row_roots
        )
        x = first
    else:
        x = _run_stockham(<vfloat*>first, <vfloat*>second, params.columns, params.row_roots)
    for j in range(params.columns):
        vstore_part(real + j * rows, x[2 * j], count)
        vstore_part(imaginary + j * rows, x[2 * j + 1], count)


cdef void _transform_float32_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const FftParams* params = <const FftParams*>arguments
    cdef index_t signal, part, row, rows = params.rows
    cdef vfloat* x = <vfloat*>params.scratch + 4 * rows * thread
    cdef const vfloat* columns
    cdef const float* source
    for signal in range(start, end):
        for part in range(2):
            source = <const float*>(params.sources[part].data + signal * params.sources[part].stride)
            for row in range(rows):
                x[2 * row + part] = load_lanes(source + row * params.columns, params.columns) if source else vsplat(0)
        columns, row = _run_stockham(x, x + 2 * rows, rows, params.roots), 0
        while row < rows:
            _transform_rows(params, columns, row, min(rows - row, <index_t>LANES), signal)
            row += LANES


cdef void _transform_float64_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const FftParams* params = <const FftParams*>arguments
    cdef index_t signal, part, row, rows = params.rows
    cdef double* x = <double*>params.scratch + 4 * rows * thread
    cdef const double* values
    for signal in range(start, end):
        memset(x, 0, 2 * rows * sizeof(double))
        for part in range(2 if params.sources[1].data else 1):
            values = <const double*>(params.sources[part].data + signal * params.sources[part].stride)
            for row in range(rows):
                x[2 * row + part] = values[row]
        values = _run_stockham(x, x + 2 * rows, rows, params.roots)
        for part in range(2):
            for row in range(rows):
                (<double*>(params.targets[part].data + signal * params.targets[part].stride))[row] = (
                    values[2 * row + part]
                )


cdef api int fft_float32(const FftParams* params, Context* context) noexcept nogil:
    """Batched float32 FFT. Chosen for prime factors up to MAX_RADIX, and inside Bluestein's algorithm."""
    return parallelize_range(
        context, _transform_float32_range, params, params.signal_count, params.signal_count * params.rows * 10
    )


cdef api int fft_float64(const FftParams* params, Context* context) noexcept nogil:
    """Batched float64 FFT. Chosen for prime factors up to MAX_RADIX, and inside Bluestein's algorithm."""
    return parallelize_range(
        context, _transform_float64_range, params, params.signal_count, params.signal_count * params.rows * 5
    )
