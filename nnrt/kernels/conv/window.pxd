# Parameters and helpers of the sliding-window kernels, which compute a channels-last output one block at a time.
# devices/cpu/convolution/window_params.py packs the parameters. Memory strides are in floats.

from libc.stdint cimport uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue, get_hard_swish
from nnrt.kernels.simd.vector cimport LANES, vfloat, vload, vload_part, vstore
from nnrt.kernels.gemm.microkernel cimport apply_activation, apply_leaky_relu, store_partial_vector


cdef struct WindowAxis:
    index_t input_size
    index_t output_size
    index_t taps
    index_t stride
    index_t dilation
    index_t padding_before
    index_t block_size  # The maximum number of output positions in one block.
    index_t memory_stride   # Between adjacent input positions.


# One input of a concatenation along the channels.
cdef struct InputPart:
    const float* x
    index_t image_stride
    index_t row_stride
    index_t column_stride
    index_t channels


cdef enum:
    MAX_INPUT_PARTS = 4


cdef struct WindowParams:
    index_t algorithm
    index_t position_picoseconds  # The estimated time for one output position.
    const float* x
    index_t image_stride
    index_t channel_stride        # 1, unless the algorithm gathers its input.
    WindowAxis rows
    WindowAxis columns
    index_t channels
    index_t part_count            # If nonzero, the input is the concatenation of `parts`, and `x` is not read.
    InputPart parts[MAX_INPUT_PARTS]
    index_t groups
    const float* weights
    index_t transforms_weights  # Whether `weights` are untransformed, and each WINOGRAD block transforms them.
    index_t panel_width  # Filters per weight panel; kr for SMALL_N; the segment length for DOT and INNER_PRODUCT.
    const void* tables[4]         # Algorithm-specific constants.
    double input_slope  # The negative slope of a leaky ReLU on the input, or 1. Only 1-D Winograd tiles apply it.
    const uint8_t* mask  # A bit for each weight, clear for a structural zero; or NULL. See structural_zeros.pyx.
    const float* direct_weights   # The untransformed weights, packed in panels, that the fallback paths read; or NULL.
    index_t direct_panel_width
    index_t direct_strides[4]     # Nonzero if `direct_weights` is not packed, but (rows, columns, channels, filters).
    Epilogue epilogue


# A rectangle of one output image. Only WINOGRAD and DEPTHWISE accept several rows of less than full width.
cdef struct OutputBlock:
    index_t row
    index_t row_count
    index_t column
    index_t column_count
    index_t first_position  # The index of its first position among all output positions of the batch.
    const float* x          # The input image.
    index_t ring_mask       # Input row y is stored at row `y & ring_mask`.
    const Epilogue* epilogue
    char* scratch
    index_t first_filter    # `_choose_filter_unit` in algorithm_selection.py says which layers accept a range.
    index_t end_filter


cdef enum:
    MAX_POSITIONS = 512      # The maximum number of output positions, or of Winograd tiles, in a block.
    MAX_SERIAL_TERMS = 2048  # Longer sums are split into blocks, since rounding error grows with their length.


cdef inline const float* get_input_row(const WindowParams* params, const OutputBlock* block, index_t y) noexcept nogil:
    return block.x + (y & block.ring_mask) * params.rows.memory_stride


cdef inline InputPart get_input_part(const WindowParams* params, const OutputBlock* block,
                                     index_t index) noexcept nogil:
    """Return `params.parts[index]`, with `x` at the image of `block`."""
    cdef InputPart part = params.parts[index]
    part.x += block.first_position // (params.rows.output_size * params.columns.output_size) * part.image_stride
    return part


cdef inline index_t get_window_start(const WindowAxis* axis, index_t position) noexcept nogil:
    """Return the input coordinate of the first tap for output `position`. It is negative in the padding."""
    return position * axis.stride - axis.padding_before


cdef inline index_t find_first_tap(const WindowAxis* axis, index_t start) noexcept nogil:
    """Return the first tap inside the input, for a window at input coordinate `start`."""
    if start >= 0:
        return 0
    return -start if axis.dilation == 1 else (axis.dilation - 1 - start) // axis.dilation


cdef inline index_t find_end_tap(const WindowAxis* axis, index_t start) noexcept nogil:
    """Return one past the last tap inside the input, for a window at input coordinate `start`."""
    if start + (axis.taps - 1) * axis.dilation < axis.input_size:
        return axis.taps
    if axis.dilation == 1:
        return axis.input_size - start
    return (axis.input_size - start + axis.dilation - 1) // axis.dilation


cdef inline vfloat load_lanes(const float* x, index_t lanes) noexcept nogil:
    return vload(x) if lanes == LANES else vload_part(x, lanes)


cdef inline void store_lanes(float* out, vfloat x, index_t lanes) noexcept nogil:
    if lanes == LANES:
        vstore(out, x)
    else:
        store_partial_vector(out, x, lanes)


cdef inline void store_activated_vectors(const Epilogue* epilogue, vfloat* accumulators, index_t position,
                                         index_t position_stride, index_t column, index_t lanes,
                                         const int count) noexcept nogil:
    """Add the residual to `count` accumulators that include the bias, apply the activation, and store them.

    Their outputs are `position_stride` apart. Pass a local copy as `epilogue`, so that stores cannot alias it.
    """
    cdef float* out = epilogue.out + position * epilogue.column_count + column
    cdef const float* residual
    cdef int i
    if epilogue.residual:
        residual = epilogue.residual + position * epilogue.residual_stride + column
        for i in range(count):
            accumulators[i] = (
                accumulators[i] + load_lanes(residual + i * position_stride * epilogue.residual_stride, lanes)
            )
    if epilogue.negative_slopes:
        for i in range(count):
            accumulators[i] = apply_leaky_relu(accumulators[i], load_lanes(epilogue.negative_slopes + column, lanes))
    apply_activation(accumulators, epilogue.clamp_min, epilogue.clamp_max, get_hard_swish(epilogue), count)
    if lanes == LANES:
        for i in range(count):
            vstore(out + i * position_stride * epilogue.column_count, accumulators[i])
    else:
        for i in range(count):
            store_partial_vector(out + i * position_stride * epilogue.column_count, accumulators[i], lanes)


cdef inline void store_activated_vector(const Epilogue* epilogue, vfloat accumulator, index_t position, index_t column,
                                        index_t lanes) noexcept nogil:
    store_activated_vectors(epilogue, &accumulator, position, 1, column, lanes, 1)
