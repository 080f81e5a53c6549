"""Measures the column and row magnitudes of packed weights at plan time, for the guards of strassen.pyx."""

import numpy as np

from nnrt.kernels.abi cimport get_task_start, index_t
from nnrt.kernels.gemm.microkernel cimport MAX_VECTORS, get_panel_width
from nnrt.kernels.plan_tasks cimport run_plan_loop
from nnrt.kernels.simd.functions cimport vabs, vmax_across, vsum
from nnrt.kernels.simd.vector cimport (
    LANES, prefetch, vbits, vequal, vfloat, vfrom_bits, vlane, vless, vless_equal, vload, vmask, vmask_bits, vmax,
    vmin, vselect, vsplat, vsplat_int, vsqrt, vstore,
)

# Columns up to this scale are dead filters. Their rounding errors are too small to matter, so no guard applies to them.
cdef float DEAD_SCALE = 2.0**-100
cdef float MIN_RMS = 2.0**-80
cdef float MAX_RMS = 2.0**36
cdef float RANGE_FACTOR = 2.0**20  # Keeps the squares of the weights between those limits in the normal range.

cdef enum:
    MAX_BLOCK_DEPTH = 512
    MIN_ITEM_COUNT = 6

DEAD_COLUMN_SCALE = DEAD_SCALE


# The weights of one K block and one pair of panels.
cdef struct WeightBlock:
    const float* weights
    index_t panel_stride
    index_t depth


cdef inline vfloat _load_weights(const WeightBlock* block, index_t k, int vector) noexcept nogil:
    cdef index_t width = get_panel_width()
    return vload(block.weights + vector * LANES // width * block.panel_stride + k * width + vector * LANES % width)


cdef bint _measure_columns(const WeightBlock* block, float* scales) noexcept nogil:
    """Set `scales` to powers of two near the RMS of each column, or to 0 for a column of zeros.

    Return False if a column that is not dead has an RMS out of range, or is dominated by a few weights.
    """
    cdef int vector_count = 2 * get_panel_width() // LANES, valid_lanes = (1 << LANES) - 1, j
    cdef vfloat[2 * MAX_VECTORS] magnitudes, squares
    cdef vfloat depth = vsplat(block.depth), x, rms, scale
    cdef vfloat min_sum_ratio = vmax(depth * vsplat(0.125), vsqrt(depth) * vsplat(2))  # Of the magnitudes to the RMS.
    cdef vmask is_dead
    cdef index_t k
    for j in range(vector_count):
        magnitudes[j] = squares[j] = vsplat(0)
    for k in range(block.depth):
        for j in range(vector_count):
            x = vabs(_load_weights(block, k, j))
            magnitudes[j], x = magnitudes[j] + x, x * vsplat(RANGE_FACTOR)
            squares[j] = squares[j] + x * x
    for j in range(vector_count):
        rms = vsqrt(squares[j] / depth) / vsplat(RANGE_FACTOR)
        scale = vfrom_bits(vbits(rms * vsplat(1.4142)) & vsplat_int(255 << 23))
        is_dead = vless(magnitudes[j], depth * vsplat(DEAD_SCALE))
        valid_lanes &= vmask_bits(
            is_dead
            | vless(vsplat(MIN_RMS), rms) & vless(rms, vsplat(MAX_RMS)) & vless(rms * min_sum_ratio, magnitudes[j])
        )
        scale = vselect(is_dead, vsplat(DEAD_SCALE), scale)
        vstore(scales + j * LANES, vselect(vequal(magnitudes[j], vsplat(0)), vsplat(0), scale))
    return valid_lanes == (1 << LANES) - 1


cdef void _measure_rows(const WeightBlock* block, const float* scales, vfloat* square_sums,
                        vfloat* min_squares) noexcept nogil:
    """Accumulate a vector of each row's squared, scaled weights. Those of a dead column count as 1."""
    cdef int vector_count = 2 * get_panel_width() // LANES, j
    cdef vfloat[2 * MAX_VECTORS] factors, offsets
    cdef vfloat x, total, minimum
    cdef index_t k
    for j in range(vector_count):
        x = vload(scales + j * LANES)
        offsets[j] = vselect(vless_equal(x, vsplat(DEAD_SCALE)), vsplat(1), vsplat(0))
        factors[j] = (vsplat(1) - offsets[j]) / vmax(x, vsplat(DEAD_SCALE))
    for k in range(block.depth):
        for j in range(2):  # The next pair of panels.
            prefetch(block.weights + (2 + j) * block.panel_stride + k * get_panel_width())
        total, minimum = square_sums[k], min_squares[k]
        for j in range(vector_count):
            x = _load_weights(block, k, j) * factors[j] + offsets[j]
            total, minimum = total + x * x, vmin(minimum, x * x)
        square_sums[k], min_squares[k] = total, minimum


cdef float* _get_data(array):
    return <float*><size_t>array.ctypes.data


# An item is one K block of one group of pairs. Each group has its own sums, so that they do not depend on the tasks.
cdef struct MeasureJob:
    const float* packed
    index_t depth, block_depth, block_count, pair_count, group_count
    float* column_scales
    float* square_sums
    float* min_squares


cdef void _measure_item(const MeasureJob* job, index_t group, index_t block_index) noexcept nogil:
    cdef index_t width = get_panel_width(), first_row = block_index * job.block_depth, pair, column, k
    cdef index_t first_pair = get_task_start(job.pair_count, group, job.group_count)
    cdef WeightBlock block = WeightBlock(NULL, job.depth * width, min(job.block_depth, job.depth - first_row))
    cdef vfloat[MAX_BLOCK_DEPTH] sums, minima
    cdef float* scales
    for k in range(block.depth):
        sums[k], minima[k] = vsplat(0), vsplat(1)
    for pair in range(first_pair, get_task_start(job.pair_count, group + 1, job.group_count)):
        scales = job.column_scales + (block_index * job.pair_count + pair) * 2 * width
        block.weights = job.packed + (2 * pair * job.depth + first_row) * width
        if _measure_columns(&block, scales):
            _measure_rows(&block, scales, sums, minima)
        else:
            for column in range(2 * width):
                scales[column] = -1
    first_row += group * job.depth
    for k in range(block.depth):
        job.square_sums[first_row + k] = vsum(sums[k])
        job.min_squares[first_row + k] = -vlane(vmax_across(-minima[k]), 0)


cdef void _measure_items(const void* arguments, index_t start, index_t end) noexcept nogil:
    cdef const MeasureJob* job = <const MeasureJob*>arguments
    cdef index_t item
    for item in range(start, end):
        _measure_item(job, item % job.group_count, item // job.group_count)


def measure_weights(
    size_t packed_address, index_t depth, index_t column_count, index_t block_depth, size_t context_address
):
    """Return `column_scales`, and the sum and the minimum of each row's scaled, squared weights.

    `packed_address` is that of the float32 result of `pack_weights`. A block of a pair of panels that does not suit
    Strassen's method has scales of -1, and is left out of the sums and minima.
    """
    assert block_depth <= MAX_BLOCK_DEPTH, block_depth
    cdef MeasureJob job
    job.packed, job.depth, job.block_depth = <const float*>packed_address, depth, block_depth
    job.block_count, job.pair_count = (depth + block_depth - 1) // block_depth, column_count // (2 * get_panel_width())
    job.group_count = (MIN_ITEM_COUNT + job.block_count - 1) // job.block_count
    column_scales = np.empty((job.block_count, 2 * job.pair_count * get_panel_width()), np.float32)
    square_sums, min_squares = np.empty((2, job.group_count, depth), np.float32)
    job.column_scales = _get_data(column_scales)
    job.square_sums, job.min_squares = _get_data(square_sums), _get_data(min_squares)
    run_plan_loop(context_address, _measure_items, &job, job.group_count * job.block_count, depth * column_count // 2)
    return column_scales, square_sums.sum(0), min_squares.min(0)
