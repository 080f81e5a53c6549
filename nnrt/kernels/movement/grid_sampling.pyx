"""float32 grid sampling. The taps of a block of points are computed with one point per lane, and serve every channel.

A tap that is out of bounds has pixel index 0 and weight 0. A pixel whose weight is 0 is ignored, even if not finite.
"""

from libc.stdint cimport int32_t

from nnrt.kernels.abi cimport Context, RangeTask, index_t
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport (
    LANES, vbits, vfloat, vfloor, vfrom_bits, vint, vlane_indices, vless, vless_equal, vload, vload_part, vmask,
    vmaterialize, vmax, vmin, vnot_equal, vround, vselect, vshuffle, vsplat, vsplat_int, vstore, vstore_part,
    vtruncate_to_int,
)

cdef enum:
    BLOCK_POINT_COUNT = 128
    MAX_TAPS_PER_AXIS = 4
    TABLE_SIZE = 2048  # BLOCK_POINT_COUNT * MAX_TAPS_PER_AXIS ** 2

cdef struct GridSampleArguments:
    const float* source
    const float* grid  # (batch_count, point_count, 2)
    float* target
    index_t batch_count
    index_t point_count
    index_t channel_count
    index_t height
    index_t width
    index_t batch_stride
    index_t stride  # Between the channels of a planar source, or the pixels of an interleaved one.
    index_t taps_per_axis  # 1 is nearest, 2 is linear and 4 is cubic.
    index_t is_clamped
    index_t is_reflected
    index_t align_corners

cdef struct AxisTaps:
    vint indices[MAX_TAPS_PER_AXIS]
    vfloat weights[MAX_TAPS_PER_AXIS]

cdef struct TapTable:  # Each array is (taps, BLOCK_POINT_COUNT).
    int32_t pixels[TABLE_SIZE]
    float weights[TABLE_SIZE]


cdef inline vfloat _compute_magnitude(vfloat x) noexcept nogil:
    return vfrom_bits(vbits(x) & vsplat_int(0x7fffffff))


cdef inline vfloat _pad_coordinates(const GridSampleArguments* a, vfloat coordinates, index_t size) noexcept nogil:
    """Reflect and clamp `coordinates` as the padding mode requires. NaN propagates."""
    cdef vfloat low, span, distance
    if a.is_reflected:
        low = vsplat(0 if a.align_corners else -0.5)
        span = vsplat(max(size - a.align_corners, 1))
        distance = _compute_magnitude(coordinates - low)
        distance = distance - vfloor(distance / (span + span)) * (span + span)
        coordinates = span - _compute_magnitude(distance - span) + low
    return vmin(vsplat(size - 1), vmax(vsplat(0), coordinates)) if a.is_clamped else coordinates


cdef inline vfloat _compute_cubic_weight(vfloat distance, const bint is_near) noexcept nogil:
    """Keys' filter with a coefficient of -0.75. `distance` is in [0, 1] if `is_near`, and else in [1, 2]."""
    if is_near:
        return (vsplat(1.25) * distance - vsplat(2.25)) * distance * distance + vsplat(1)
    return (((distance - vsplat(5)) * distance + vsplat(8)) * distance - vsplat(4)) * vsplat(-0.75)


cdef inline void _compute_axis_taps(const GridSampleArguments* a, AxisTaps* taps, vfloat grid, index_t size,
                                    const int taps_per_axis) noexcept nogil:
    # The product is rounded before the subtraction, since a fused multiply-add could select another nearest pixel.
    cdef vfloat positions = vmaterialize((grid + vsplat(1)) * vsplat(size - a.align_corners))
    cdef vfloat first, fraction, coordinates, weights
    cdef vmask in_bounds
    cdef int tap
    positions = (positions - vsplat(1 - a.align_corners)) * vsplat(0.5)
    if taps_per_axis < 4:
        positions = _pad_coordinates(a, positions, size)
    first = vround(positions) if taps_per_axis == 1 else vfloor(positions)
    fraction = positions - first
    for tap in range(taps_per_axis):
        if taps_per_axis == 4:
            coordinates = _pad_coordinates(a, first + vsplat(tap - 1), size)
            weights = _compute_cubic_weight(_compute_magnitude(fraction - vsplat(tap - 1)), tap == 1 or tap == 2)
            weights = vselect(vless(fraction, vsplat(2)), weights, vsplat(0))  # An infinite position has no weights.
        else:
            coordinates = first + vsplat(tap)
            weights = vsplat(1) if taps_per_axis == 1 else fraction if tap else vsplat(1) - fraction
        in_bounds = vless_equal(vsplat(0), coordinates) & vless(coordinates, vsplat(size))
        taps.indices[tap] = vtruncate_to_int(vselect(in_bounds, coordinates, vsplat(0)))
        taps.weights[tap] = vselect(in_bounds, weights, vsplat(0))


cdef inline void _fill_table(const GridSampleArguments* a, TapTable* table, const float* grid, index_t point_count,
                             const int taps_per_axis) noexcept nogil:
    """Fill whole vectors. The lanes beyond `point_count` have valid pixel indices too."""
    cdef vint even_lanes = vlane_indices() + vlane_indices()
    cdef AxisTaps rows, columns
    cdef vfloat low, high
    cdef index_t point = 0, remaining_count, entry
    cdef int row, column
    while point < point_count:
        remaining_count = 2 * (point_count - point)
        low = vload_part(grid + 2 * point, min(remaining_count, <index_t>LANES))
        high = vload_part(grid + 2 * point + LANES, max(min(remaining_count - LANES, <index_t>LANES), 0))
        _compute_axis_taps(a, &columns, vshuffle(low, high, even_lanes), a.width, taps_per_axis)
        _compute_axis_taps(a, &rows, vshuffle(low, high, even_lanes + vsplat_int(1)), a.height, taps_per_axis)
        for row in range(taps_per_axis):
            for column in range(taps_per_axis):
                entry = (row * taps_per_axis + column) * BLOCK_POINT_COUNT + point
                vstore(table.weights + entry, rows.weights[row] * columns.weights[column])
                vstore(<float*>table.pixels + entry,
                       vfrom_bits(rows.indices[row] * vsplat_int(a.width) + columns.indices[column]))
        point += LANES


cdef inline vfloat _add_tap(vfloat total, vfloat values, vfloat weights, const int tap_count) noexcept nogil:
    """A single tap is copied, which preserves subnormals and the sign of zero."""
    values = vselect(vnot_equal(weights, vsplat(0)), values, vsplat(0))
    return values if tap_count == 1 else total + values * weights


cdef inline void _store_within(float* target, vfloat values, const float* end) noexcept nogil:
    if end - target >= LANES:
        vstore(target, values)
    else:
        vstore_part(target, values, end - target)


cdef inline void _sample_plane(const TapTable* table, const float* plane, float* target, index_t point_count,
                               const int tap_count) noexcept nogil:
    cdef float[LANES] values
    cdef vfloat total
    cdef index_t point = 0, entry
    cdef int tap, lane
    while point < point_count:
        total = vsplat(0)
        for tap in range(tap_count):
            entry = tap * BLOCK_POINT_COUNT + point
            for lane in range(LANES):
                values[lane] = plane[table.pixels[entry + lane]]
            total = _add_tap(total, vload(values), vload(table.weights + entry), tap_count)
        _store_within(target + point, total, target + point_count)
        point += LANES


cdef inline vfloat _sample_channels(const float** pixels, const vfloat* weights, index_t channel, index_t lane_count,
                                    const int tap_count) noexcept nogil:
    cdef vfloat total = vsplat(0), values
    cdef int tap
    for tap in range(tap_count):
        values = vload(pixels[tap] + channel) if lane_count == LANES else vload_part(pixels[tap] + channel, lane_count)
        total = _add_tap(total, values, weights[tap], tap_count)
    return total


cdef inline void _sample_pixels(const GridSampleArguments* a, const TapTable* table, const float* image, float* target,
                                index_t point_count, const int tap_count) noexcept nogil:
    """A point's last vector may extend into the following points, which overwrite it: masked stores are slow."""
    cdef const float* pixels[MAX_TAPS_PER_AXIS * MAX_TAPS_PER_AXIS]
    cdef vfloat weights[MAX_TAPS_PER_AXIS * MAX_TAPS_PER_AXIS]
    cdef index_t channel_count = a.channel_count, point, channel
    cdef const float* end = target + point_count * channel_count
    cdef int tap
    for point in range(point_count):
        for tap in range(tap_count):
            pixels[tap] = image + table.pixels[tap * BLOCK_POINT_COUNT + point] * a.stride
            weights[tap] = vsplat(table.weights[tap * BLOCK_POINT_COUNT + point])
        channel = 0
        while channel + LANES <= channel_count:
            vstore(target + channel, _sample_channels(pixels, weights, channel, LANES, tap_count))
            channel += LANES
        if channel < channel_count:
            _store_within(
                target + channel, _sample_channels(pixels, weights, channel, channel_count - channel, tap_count), end
            )
        target += channel_count


cdef inline index_t _count_image_blocks(const GridSampleArguments* a) noexcept nogil:
    return (a.point_count + BLOCK_POINT_COUNT - 1) // BLOCK_POINT_COUNT


cdef inline void _sample_block(const GridSampleArguments* a, index_t block, const bint is_planar,
                               const int taps_per_axis) noexcept nogil:
    cdef index_t batch = block // _count_image_blocks(a), start = block % _count_image_blocks(a) * BLOCK_POINT_COUNT
    cdef index_t point_count = min(a.point_count - start, <index_t>BLOCK_POINT_COUNT), channel
    cdef const float* image = a.source + batch * a.batch_stride
    cdef float* target = a.target + batch * a.point_count * a.channel_count
    cdef int tap_count = taps_per_axis * taps_per_axis
    cdef TapTable table
    _fill_table(a, &table, a.grid + 2 * (batch * a.point_count + start), point_count, taps_per_axis)
    if is_planar:
        for channel in range(a.channel_count):
            _sample_plane(
                &table, image + channel * a.stride, target + channel * a.point_count + start, point_count, tap_count
            )
    else:
        _sample_pixels(a, &table, image, target + start * a.channel_count, point_count, tap_count)


cdef inline void _sample_blocks(const void* arguments, index_t start, index_t end, const bint is_planar) noexcept nogil:
    cdef GridSampleArguments a = (<const GridSampleArguments*>arguments)[0]  # A local copy, which no store can alias.
    cdef index_t block
    for block in range(start, end):
        if a.taps_per_axis == 1:
            _sample_block(&a, block, is_planar, 1)
        elif a.taps_per_axis == 2:
            _sample_block(&a, block, is_planar, 2)
        else:
            _sample_block(&a, block, is_planar, 4)


cdef void _run_planar_task(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    _sample_blocks(arguments, start, end, True)


cdef void _run_interleaved_task(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    _sample_blocks(arguments, start, end, False)


cdef inline int _run_tasks(const GridSampleArguments* a, Context* context, RangeTask function,
                           index_t loads_per_tap) noexcept nogil:
    cdef index_t tap_count = a.batch_count * a.point_count * a.taps_per_axis * a.taps_per_axis
    return parallelize_range(
        context, function, a, a.batch_count * _count_image_blocks(a), tap_count * (1 + loads_per_tap) // 2
    )


cdef api int sample_planar_grid(const GridSampleArguments* a, Context* context) noexcept nogil:
    """Grid sampling with one point per lane; chosen for channels-first images with few channels or a sparse grid."""
    return _run_tasks(a, context, _run_planar_task, a.channel_count)


cdef api int sample_interleaved_grid(const GridSampleArguments* a, Context* context) noexcept nogil:
    """Grid sampling with one channel per lane; chosen for every other `grid_sample` operation."""
    return _run_tasks(a, context, _run_interleaved_task, (a.channel_count + LANES - 1) // LANES)
