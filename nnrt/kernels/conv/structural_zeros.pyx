"""Removes the NaN that a structural zero, which a rewrite added to the weights, gives with a non-finite input.

The product of such a zero and a finite input is exactly 0, and every activation of the epilogue propagates NaN. So only
NaN outputs can be wrong. They are recomputed from the weights whose bits are set in `params.mask`.
"""

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.conv.window cimport (
    find_end_tap, store_activated_vector, find_first_tap, get_input_row, get_window_start,
)
from nnrt.kernels.simd.vector cimport LANES, vfloat, vload, vload_part, vmask_bits, vnot_equal, vsplat
from nnrt.kernels.gemm.microkernel cimport round_up_to_lanes


cdef inline bint _may_have_nan(const float* values, index_t count) noexcept nogil:
    """Return whether `values` contains a NaN. Infinities of both signs give a false positive."""
    cdef vfloat[4] accumulators
    cdef index_t index = 0
    cdef int i
    for i in range(4):
        accumulators[i] = vsplat(0)
    while index + 4 * LANES <= count:
        for i in range(4):
            accumulators[i] = accumulators[i] + vload(values + index + i * LANES)
        index += 4 * LANES
    while index < count:
        accumulators[0] = accumulators[0] + vload_part(values + index, min(count - index, <index_t>LANES))
        index += LANES
    accumulators[0] = (accumulators[0] + accumulators[1]) + (accumulators[2] + accumulators[3])
    return vmask_bits(vnot_equal(accumulators[0], accumulators[0])) != 0


cdef float _compute_masked_sum(const WindowParams* params, const OutputBlock* block, index_t row, index_t column,
                               index_t filter_index, bint is_depthwise) noexcept nogil:
    cdef index_t filters = block.epilogue.column_count, group_filters = filters // params.groups
    cdef index_t group = filter_index // group_filters, group_filter = filter_index % group_filters
    cdef index_t channels = 1 if is_depthwise else params.channels // params.groups
    cdef index_t depth = params.rows.taps * params.columns.taps * channels
    cdef index_t lane = group_filter % params.direct_panel_width
    cdef index_t panel_start = group_filter - lane
    cdef index_t weight_stride = min(params.direct_panel_width, round_up_to_lanes(group_filters - panel_start))
    cdef index_t top = get_window_start(&params.rows, row), left = get_window_start(&params.columns, column), i, j
    cdef index_t channel, index, bit
    cdef const float* weights = (
        params.direct_weights + (group * round_up_to_lanes(group_filters) + panel_start) * depth + lane
    )
    cdef const float* x
    cdef float slope = <float>params.input_slope, value
    cdef double total = block.epilogue.bias[filter_index]  # As accurate as a blocked float32 sum, for any window.
    for i in range(find_first_tap(&params.rows, top), find_end_tap(&params.rows, top)):
        for j in range(find_first_tap(&params.columns, left), find_end_tap(&params.columns, left)):
            x = get_input_row(params, block, top + i * params.rows.dilation)
            x += (left + j * params.columns.dilation) * params.columns.memory_stride
            x += (filter_index if is_depthwise else group * channels) * params.channel_stride
            for channel in range(channels):
                index = (i * params.columns.taps + j) * channels + channel
                bit = index * filters + filter_index
                if params.mask[bit >> 3] >> (bit & 7) & 1:
                    value = x[channel * params.channel_stride]
                    total += (value * slope if value < 0 else value) * weights[index * weight_stride]
                    if total != total:
                        return total
    return total


cdef void _recompute_row(const WindowParams* params, const OutputBlock* block, index_t row,
                         bint is_depthwise) noexcept nogil:
    cdef Epilogue epilogue = block.epilogue[0]
    cdef index_t column, position, filter_index
    cdef float value
    for column in range(block.column_count):
        position = block.first_position + row * params.columns.output_size + column
        for filter_index in range(epilogue.column_count):
            value = epilogue.out[position * epilogue.column_count + filter_index]
            if value != value:
                value = _compute_masked_sum(
                    params, block, block.row + row, block.column + column, filter_index, is_depthwise
                )
                epilogue.residual = block.epilogue.residual if filter_index < epilogue.residual_column_count else NULL
                store_activated_vector(&epilogue, vsplat(value), position, filter_index, 1)


cdef void recompute_nan_outputs(const WindowParams* params, const OutputBlock* block, bint is_depthwise) noexcept nogil:
    cdef index_t filters = block.epilogue.column_count, row
    cdef const float* out = block.epilogue.out + block.first_position * filters
    cdef bint is_contiguous = block.column_count == params.columns.output_size
    if is_contiguous and not _may_have_nan(out, block.row_count * block.column_count * filters):
        return
    for row in range(block.row_count):
        if _may_have_nan(out + row * params.columns.output_size * filters, block.column_count * filters):
            _recompute_row(params, block, row, is_depthwise)
