"""Transposes 8-bit weights at plan time. This is a Python function, not a kernel."""

from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.plan_tasks cimport run_plan_loop
from nnrt.kernels.quantized.byte_tiles cimport transpose_byte_tiles
from nnrt.kernels.simd.integer cimport BYTE_LANES, vload_bytes
from nnrt.kernels.simd.vector cimport vint


cdef inline void _transpose_block(uint8_t* target, index_t target_stride, const uint8_t* source, index_t source_stride,
                                  index_t column_count) noexcept nogil:
    """Transpose `column_count` columns of 16 rows. A whole vector is read from each row."""
    cdef vint[16] vectors
    cdef index_t column
    cdef int i
    for i in range(16):
        vectors[i] = vload_bytes(source + i * source_stride)
    transpose_byte_tiles(vectors)
    for column in range(column_count):
        memcpy(target + column * target_stride, <char*>&vectors[column & 15] + (column & -16), 16)


cdef struct TransposeJob:
    uint8_t* target
    const uint8_t* source
    index_t matrix_count, row_count, column_count, strip_count


cdef void _transpose_strips(const void* arguments, index_t start, index_t end) noexcept nogil:
    """A strip is BYTE_LANES columns of one matrix."""
    cdef const TransposeJob* job = <const TransposeJob*>arguments
    cdef index_t row_count = job.row_count, column_count = job.column_count, size = row_count * column_count
    cdef index_t strip, matrix, column, row, width, i
    cdef const uint8_t* source
    cdef uint8_t* target
    for strip in range(start, end):
        matrix, column = strip // job.strip_count, strip % job.strip_count * BYTE_LANES
        source, target = job.source + matrix * size, job.target + matrix * size
        row, width = 0, min(column_count - column, <index_t>BYTE_LANES)
        while (
            row + 16 <= row_count
            and (row + 15) * column_count + column + BYTE_LANES <= (job.matrix_count - matrix) * size
        ):
            _transpose_block(target + column * row_count + row, row_count, source + row * column_count + column,
                             column_count, width)
            row += 16
        for row in range(row, row_count):
            for i in range(column, column + width):
                target[i * row_count + row] = source[row * column_count + i]


def transpose_byte_matrices(size_t target_address, size_t source_address, index_t matrix_count, index_t row_count,
                            index_t column_count, size_t context_address):
    """Transpose each matrix of the contiguous array at `source_address` into that at `target_address`."""
    cdef index_t strip_count = (column_count + BYTE_LANES - 1) // BYTE_LANES
    cdef TransposeJob job = TransposeJob(
        <uint8_t*>target_address, <const uint8_t*>source_address, matrix_count, row_count, column_count, strip_count
    )
    run_plan_loop(
        context_address, _transpose_strips, &job, matrix_count * strip_count, matrix_count * row_count * column_count
    )
