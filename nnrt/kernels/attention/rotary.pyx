"""Rotary position embedding in one pass."""

from libc.string cimport memcpy

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.reduce.loops cimport load_lanes, store_lanes
from nnrt.kernels.simd.vector cimport LANES, vfloat

cdef struct RotaryOperand:
    const float* data
    index_t strides[3]  # In floats.

cdef struct RotaryParams:
    float* out  # Dense.
    RotaryOperand x
    RotaryOperand cosines
    RotaryOperand sines
    index_t sizes[3]
    index_t head_size
    index_t pair_count
    index_t second_angle_offset  # From the angle of a pair's first value to that of its second.
    index_t is_interleaved


cdef inline const float* _get_row(const RotaryOperand* operand, index_t item, index_t position,
                                  index_t head) noexcept nogil:
    return operand.data + item * operand.strides[0] + position * operand.strides[1] + head * operand.strides[2]


cdef inline void _rotate_row(const RotaryParams* params, float* out, const float* x, const float* cosines,
                             const float* sines) noexcept nogil:
    cdef index_t half = params.pair_count, i = 0, second, count
    cdef vfloat a, b
    if params.is_interleaved:
        for i in range(half):
            out[2 * i] = x[2 * i] * cosines[i] - x[2 * i + 1] * sines[i]
            out[2 * i + 1] = x[2 * i + 1] * cosines[i] + x[2 * i] * sines[i]
    else:
        while i < half:
            count, second = min(half - i, <index_t>LANES), i + params.second_angle_offset
            a, b = load_lanes(x + i, count), load_lanes(x + half + i, count)
            store_lanes(out + i, a * load_lanes(cosines + i, count) - b * load_lanes(sines + i, count), count)
            store_lanes(
                out + half + i, b * load_lanes(cosines + second, count) + a * load_lanes(sines + second, count), count
            )
            i += LANES
    if params.head_size > 2 * half:
        memcpy(out + 2 * half, x + 2 * half, (params.head_size - 2 * half) * sizeof(float))


cdef void _rotate_tokens(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const RotaryParams* params = <const RotaryParams*>arguments
    cdef index_t token, item, position, head
    for token in range(start, end):
        item, position = token // params.sizes[1], token % params.sizes[1]
        for head in range(params.sizes[2]):
            _rotate_row(
                params, params.out + (token * params.sizes[2] + head) * params.head_size,
                _get_row(&params.x, item, position, head), _get_row(&params.cosines, item, position, head),
                _get_row(&params.sines, item, position, head),
            )


cdef api int rotate_pairs(const RotaryParams* params, Context* context) noexcept nogil:
    """Rotates pairs of values in each head by tabulated angles; chosen for float32 `rotary`."""
    cdef index_t token_count = params.sizes[0] * params.sizes[1]
    return parallelize_range(
        context, _rotate_tokens, params, token_count, token_count * params.sizes[2] * params.head_size // LANES
    )
