"""Folds each window of a signal about its center, for filters that are symmetric or antisymmetric."""

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES, vfloat, vlane_indices, vload, vshuffle, vsplat_int, vstore


cdef struct FoldWindowsArgs:
    const float* x
    index_t signal_count
    index_t signal_length
    index_t window_count  # Per signal.
    index_t stride
    index_t taps
    index_t mirror        # Tap k is paired with tap `mirror` - k. It is `taps` - 1, or `taps`, which leaves 0 unpaired.
    float* out            # The sums of all windows, then their differences: `mirror` // 2 + 1 values for each.


cdef inline void _fold_window(float* sums, float* differences, const float* x, index_t taps,
                              index_t mirror) noexcept nogil:
    cdef index_t k = mirror - taps + 1, end = (mirror + 1) >> 1
    cdef vfloat forward, backward
    sums[0] = differences[0] = x[0]  # A tap without a partner is copied.
    sums[mirror >> 1] = differences[mirror >> 1] = x[mirror >> 1]
    while k < end and end > LANES:
        k = min(k, end - LANES)
        forward, backward = vload(x + k), vload(x + mirror - k - LANES + 1)
        backward = vshuffle(backward, backward, vsplat_int(LANES - 1) - vlane_indices())
        vstore(sums + k, forward + backward)
        vstore(differences + k, forward - backward)
        k += LANES
    for k in range(k, end):
        sums[k], differences[k] = x[k] + x[mirror - k], x[k] - x[mirror - k]


cdef void _fold_range(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const FoldWindowsArgs* args = <const FoldWindowsArgs*>raw_args
    cdef index_t depth = (args.mirror >> 1) + 1, total_count = args.signal_count * args.window_count, index
    for index in range(first, end):
        _fold_window(
            args.out + index * depth, args.out + (total_count + index) * depth,
            args.x + index // args.window_count * args.signal_length + index % args.window_count * args.stride,
            args.taps, args.mirror,
        )


cdef api int fold_windows(const FoldWindowsArgs* args, Context* context) noexcept nogil:
    """Add and subtract the mirrored taps of each window of a signal; chosen for a bank of symmetric filters."""
    cdef index_t total_count = args.signal_count * args.window_count
    return parallelize_range(context, _fold_range, args, total_count, total_count * args.taps // LANES)
