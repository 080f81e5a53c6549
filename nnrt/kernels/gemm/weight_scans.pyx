"""Conversions and checks of constants, which run at plan time."""

from libc.math cimport erf
from libc.stdint cimport uint8_t, uint16_t, uint32_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.plan_tasks cimport run_plan_loop
from nnrt.kernels.simd.vector cimport LANES, vload, vload_half, vmask_bits, vnot_equal, vstore, vstore_half


cdef struct ScanJob:
    const void* source
    float* target
    const float* scales
    index_t channel_count, inner_count
    bint divides
    bint has_non_finite  # Tasks only ever set it.


cdef void _widen_vectors(const void* arguments, index_t start, index_t end) noexcept nogil:
    cdef const ScanJob* job = <const ScanJob*>arguments
    cdef const uint16_t* source = <const uint16_t*>job.source
    cdef float* target = job.target
    cdef index_t vector
    for vector in range(start, end):
        vstore(target + vector * LANES, vload_half(source + vector * LANES))


def widen_halves(const uint8_t[::1] halves, float[::1] result, size_t context_address):
    """Convert the float16 values whose bytes are `halves` to `result`, whose length is a multiple of LANES."""
    cdef ScanJob job
    job.source, job.target = &halves[0], &result[0]
    run_plan_loop(context_address, _widen_vectors, &job, result.shape[0] // LANES, result.shape[0] // 2)


def narrow_to_halves(const float[::1] values, uint16_t[::1] halves):
    """Convert `values`, whose length is a multiple of LANES, to float16. Return False at the first that changes."""
    cdef index_t index
    for index in range(values.shape[0] // LANES):
        vstore_half(&halves[index * LANES], vload(&values[index * LANES]))
        if vmask_bits(vnot_equal(vload_half(&halves[index * LANES]), vload(&values[index * LANES]))):
            return False
    return True


cdef inline void _check_finite(ScanJob* job, const float* values, index_t count) noexcept nogil:
    cdef const int* bits = <const int*>values
    cdef int exponents = 0
    cdef index_t index
    for index in range(count):
        exponents = max(exponents, bits[index] & 0x7F800000)
    if exponents == 0x7F800000:
        job.has_non_finite = True


cdef void _check_elements(const void* arguments, index_t start, index_t end) noexcept nogil:
    cdef ScanJob* job = <ScanJob*>arguments
    _check_finite(job, <const float*>job.source + start, end - start)


def are_all_finite(const float[::1] values, size_t context_address):
    cdef ScanJob job
    job.source, job.has_non_finite = &values[0], False
    run_plan_loop(context_address, _check_elements, &job, values.shape[0], values.shape[0] // 4)
    return not job.has_non_finite


cdef void _scale_rows(const void* arguments, index_t start, index_t end) noexcept nogil:
    """A row has all channels if they are the innermost axis, and else the inner elements of one channel."""
    cdef ScanJob* job = <ScanJob*>arguments
    cdef index_t count = job.channel_count if job.inner_count == 1 else job.inner_count, row, column
    cdef const float* scales = job.scales
    cdef const float* source
    cdef float* target
    cdef float scale
    for row in range(start, end):
        source, target = <const float*>job.source + row * count, job.target + row * count
        if job.inner_count == 1:
            for column in range(count):
                target[column] = source[column] / scales[column] if job.divides else source[column] * scales[column]
        else:
            scale = scales[row % job.channel_count]
            for column in range(count):
                target[column] = source[column] / scale if job.divides else source[column] * scale
        _check_finite(job, target, count)


def scale_middle_axis(
    const float[:, :, ::1] values, const float[::1] scales, bint divides, float[:, :, ::1] result,
    size_t context_address,
):
    """Set `result` to `values` multiplied or divided by `scales[:, None]`, and return whether all of it is finite."""
    cdef ScanJob job
    job.source, job.target, job.scales, job.divides = &values[0, 0, 0], &result[0, 0, 0], &scales[0], divides
    job.channel_count, job.inner_count, job.has_non_finite = values.shape[1], values.shape[2], False
    cdef index_t row_count = values.shape[0] * (1 if job.inner_count == 1 else job.channel_count)
    run_plan_loop(context_address, _scale_rows, &job, row_count, values.size // 2)
    return not job.has_non_finite


cdef void _apply_erf_to_range(const void* arguments, index_t start, index_t end) noexcept nogil:
    cdef double* values = <double*>arguments
    cdef index_t index
    for index in range(start, end):
        values[index] = erf(values[index])


def apply_erf(double[::1] values, size_t context_address):
    """Replace `values` with their error function. NumPy has none."""
    run_plan_loop(context_address, _apply_erf_to_range, &values[0], values.shape[0], 15 * values.shape[0])


def find_columns_without_bits(const uint32_t[:, :] matrix, uint32_t mask):
    """Return the indices of the columns in which no element has a bit of `mask`. Each is read up to its first bit."""
    cdef index_t row, column
    indices = []
    for column in range(matrix.shape[1]):
        for row in range(matrix.shape[0]):
            if matrix[row, column] & mask:
                break
        else:
            indices.append(column)
    return indices
