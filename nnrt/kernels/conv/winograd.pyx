"""Winograd convolution of one output block, for stride 1. devices/cpu/convolution/winograd.py defines the variants.

The input tiles are transformed, each point of the transform is one GEMM over all tiles, and the products are
transformed back. An axis with dilation d is d interleaved undilated axes. Tiles that winograd_guard.pyx marks unsafe
skip the output transform and are computed by direct convolution.

The input is always `params.parts`, of which all but the last have whole vectors of channels.
"""

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.conv.direct cimport multiply_panel_inner_product, multiply_windows
from nnrt.kernels.gemm.epilogue cimport Epilogue, init_epilogue
from nnrt.kernels.conv.window cimport MAX_POSITIONS, InputPart, WindowAxis, OutputBlock, WindowParams, get_input_part
from nnrt.kernels.simd.vector cimport LANES, prefetch
from nnrt.kernels.gemm.microkernel cimport Panel, init_panel, round_up_to_lanes
from nnrt.kernels.conv.winograd_guard cimport convolve_unsafe_tiles, find_unsafe_tiles, get_next_guard
from nnrt.kernels.conv.winograd_tiling cimport WinogradTiling
from nnrt.kernels.conv.winograd_transforms cimport (
    TileBuffers, WinogradVariant, transform_input, transform_output, transform_weights,
)


cdef enum:
    _CACHED_FLOATS = 1 << 17  # A larger output does not fit in L2 together with its input.


cdef inline WinogradTiling _compute_tiling(const WinogradVariant* variant, const WindowAxis* axis,
                                           index_t positions) noexcept nogil:
    cdef index_t span = variant.outputs * axis.dilation
    cdef index_t count = positions // span * axis.dilation + min(positions % span, axis.dilation)
    return WinogradTiling(
        count, count + (variant.chunks - 1) * axis.dilation, axis.dilation, span - axis.dilation + 1, variant.outputs,
        variant.points + (variant.chunks - 1) * variant.outputs,
    )


cdef inline void _prefetch_part(const float* start, index_t floats, index_t part_index,
                                index_t part_count) noexcept nogil:
    cdef index_t cache_line_count = floats // (16 * part_count) + 1, cache_line
    for cache_line in range(part_index * cache_line_count, (part_index + 1) * cache_line_count):
        prefetch(start + 16 * cache_line)


cdef inline void _prefetch_block(const WindowParams* params, const OutputBlock* block, index_t point,
                                 index_t points) noexcept nogil:
    """Prefetch part `point` of `points` of the next block's input, and of this block's residual and output.

    The GEMMs hide the memory latency, which the transforms cannot. This must be inlined: the compiler removes a call
    that only prefetches.
    """
    cdef const Epilogue* epilogue = block.epilogue
    cdef index_t positions = block.row_count * block.column_count, row = block.row
    cdef index_t column = block.column + block.column_count, index
    cdef InputPart part
    cdef index_t output_size = params.rows.output_size * params.columns.output_size * epilogue.column_count
    if params.groups > 1 or output_size < _CACHED_FLOATS:
        return
    if block.column_count == params.columns.output_size:
        row = row + block.row_count + (params.rows.taps - 1) * params.rows.dilation - params.rows.padding_before
        column = 0
    elif params.rows.taps == 1 and block.row_count == 1:
        column += (params.columns.taps - 1) * params.columns.dilation - params.columns.padding_before
    else:
        return
    for index in range(params.part_count):
        part = get_input_part(params, block, index)
        _prefetch_part(
            part.x + row * part.row_stride + column * part.column_stride, positions * part.channels, point, points
        )
    if epilogue.residual:
        _prefetch_part(
            epilogue.residual + block.first_position * epilogue.residual_stride, positions * epilogue.column_count,
            point, points,
        )
    if epilogue.residual != epilogue.out:
        _prefetch_part(
            epilogue.out + block.first_position * epilogue.column_count, positions * epilogue.column_count, point,
            points,
        )


cdef void _multiply_inner_product(const WindowParams* params, const OutputBlock* block, const TileBuffers* tiles,
                                  Panel* panel, index_t filters) noexcept nogil:
    """Run each point's GEMM with Winograd's inner product, for all filters at once: each call preprocesses the rows."""
    cdef index_t points = tiles.height * tiles.width, point
    cdef Epilogue identity
    init_epilogue(&identity, NULL, round_up_to_lanes(filters))
    for point in range(points):
        _prefetch_block(params, block, point, points)
        panel.a, identity.out = tiles.inputs + point * tiles.input_stride, tiles.products + point * tiles.product_stride
        multiply_panel_inner_product(
            params, point, panel, tiles.vertical.tile_count * tiles.horizontal.tile_count, params.channels, &identity,
            0, tiles.products + points * tiles.product_stride,
        )


cdef void _multiply_points(const WindowParams* params, const OutputBlock* block, const TileBuffers* tiles, Panel* panel,
                           index_t column) noexcept nogil:
    """Compute the products of all points for the panel of filters at `column`, and prefetch the weights that follow."""
    cdef const WinogradVariant* variant = <const WinogradVariant*>params.tables[0] + 1
    cdef index_t points = tiles.height * tiles.width, depth = panel.segment_count * panel.depth, point
    cdef index_t point_stride = depth * panel.column_count, prefetch_count = point_stride
    cdef const float* weights = params.weights + column * points * depth
    cdef const float* next_weights = weights + point_stride
    cdef float* transformed = tiles.products + points * tiles.product_stride
    if params.transforms_weights:
        weights = params.weights + column * 9 * depth
        transform_weights(variant, weights, point_stride, transformed)
        next_weights, prefetch_count = weights + 9 * point_stride, 9 * point_stride // points
        weights, point_stride = transformed, point_stride | LANES
    if points * params.channels * block.end_filter > 1 << 16:
        panel.prefetch_bytes = prefetch_count * <index_t>sizeof(float)
    for point in range(points):
        if column == block.first_filter:
            _prefetch_block(params, block, point, points)
        panel.a, panel.out = tiles.inputs + point * tiles.input_stride, tiles.products + point * tiles.product_stride
        panel.weights = weights + point * point_stride
        panel.prefetch_address = <const char*>(next_weights + point * prefetch_count)
        multiply_windows(panel, tiles.vertical.tile_count * tiles.horizontal.tile_count)


cdef void _convolve_safe_tiles(const WindowParams* params, const OutputBlock* block, WinogradTiling vertical,
                               WinogradTiling horizontal, const char* is_unsafe) noexcept nogil:
    """The weights are (panels, points, chunks, channels, panel width), or NULL for Winograd's inner product."""
    cdef const WinogradVariant* variants = <const WinogradVariant*>params.tables[0]
    cdef index_t[MAX_POSITIONS] offsets
    cdef index_t pitch = round_up_to_lanes(params.channels), count = vertical.tile_count * horizontal.tile_count
    cdef index_t filters = block.end_filter, column = block.first_filter
    cdef index_t points = variants[0].points * variants[1].points, i, j
    cdef index_t* segment_offsets = <index_t*>block.scratch
    cdef TileBuffers tiles = TileBuffers(
        vertical, horizontal, variants[0].points, variants[1].points, NULL, 0, NULL, 0, is_unsafe,
    )
    cdef Panel panel
    # A stride of an odd number of vectors distributes a tile's points over the cache sets.
    tiles.input_stride = vertical.input_tile_count * horizontal.input_tile_count * pitch | LANES
    tiles.product_stride = count * params.panel_width | LANES
    tiles.inputs = <float*>block.scratch + round_up_to_lanes(2 * variants[0].chunks * variants[1].chunks)
    tiles.products = tiles.inputs + points * tiles.input_stride
    transform_input(params, block, &tiles)

    init_panel(&panel)
    panel.a_row_stride, panel.depth = pitch, params.channels
    panel.segment_count, panel.segment_offsets = variants[0].chunks * variants[1].chunks, segment_offsets
    for i in range(variants[0].chunks):
        for j in range(variants[1].chunks):
            segment_offsets[i * variants[1].chunks + j] = (
                (i * vertical.dilation * horizontal.input_tile_count + j * horizontal.dilation) * pitch
            )
    if horizontal.dilation == 1 and pitch == params.channels:
        panel.depth, panel.segment_count = pitch * variants[1].chunks, variants[0].chunks
        for i in range(panel.segment_count):
            segment_offsets[i] = segment_offsets[i * variants[1].chunks]
    if vertical.tile_count > 1 and horizontal.input_tile_count != horizontal.tile_count:
        panel.row_offsets = offsets
        for i in range(vertical.tile_count):
            for j in range(horizontal.tile_count):
                offsets[i * horizontal.tile_count + j] = (i * horizontal.input_tile_count + j) * pitch
    if not params.weights:
        _multiply_inner_product(params, block, &tiles, &panel, filters)
        transform_output(params, block, &tiles, 0, filters)
        return
    while column < filters:
        panel.column_count = panel.weight_stride = panel.out_stride = round_up_to_lanes(
            min(filters - column, params.panel_width)
        )
        _multiply_points(params, block, &tiles, &panel, column)
        transform_output(params, block, &tiles, column, min(column + panel.column_count, filters))
        column += params.panel_width


cdef void _convolve_group(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    cdef const WinogradVariant* variants = <const WinogradVariant*>params.tables[0]
    cdef WinogradTiling vertical = _compute_tiling(variants, &params.rows, block.row_count)
    cdef WinogradTiling horizontal = _compute_tiling(variants + 1, &params.columns, block.column_count)
    cdef char[MAX_POSITIONS] is_unsafe
    cdef index_t unsafe_count = find_unsafe_tiles(params, block, &vertical, &horizontal, is_unsafe)
    if unsafe_count < vertical.tile_count * horizontal.tile_count:
        _convolve_safe_tiles(params, block, vertical, horizontal, is_unsafe)
    if unsafe_count:
        convolve_unsafe_tiles(params, block, &vertical, &horizontal, is_unsafe)


cdef void convolve_winograd(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    """Each group has its own weights and guard, one after the other. Its input is a slice of the only part."""
    if params.groups == 1:
        _convolve_group(params, block)
        return
    cdef const WinogradVariant* variants = <const WinogradVariant*>params.tables[0]
    cdef WindowParams group_params = params[0]
    cdef OutputBlock group_block = block[0]
    cdef Epilogue epilogue = block.epilogue[0]
    cdef index_t channels = params.channels // params.groups, filters = epilogue.column_count // params.groups, _group
    cdef index_t tap_size = channels * round_up_to_lanes(filters), taps = params.rows.taps * params.columns.taps
    cdef index_t transformed_taps = variants[0].points * variants[0].chunks * variants[1].points * variants[1].chunks
    group_params.channels = group_params.parts[0].channels = channels
    group_block.epilogue, group_block.end_filter = &epilogue, filters
    for _group in range(params.groups):
        _convolve_group(&group_params, &group_block)
        group_params.parts[0].x += channels
        group_params.weights += tap_size * (taps if params.transforms_weights else transformed_taps)
        group_params.direct_weights += tap_size * taps
        group_params.tables[3] = get_next_guard(group_params.tables[3], channels)
        epilogue.bias += filters
        epilogue.out += filters
        epilogue.residual += filters if epilogue.residual else 0
        epilogue.negative_slopes += filters if epilogue.negative_slopes else 0
