"""The transforms of Winograd convolution, each specialized for the tile sizes that the planner chooses."""

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.conv.window cimport (
    InputPart, WindowAxis, OutputBlock, WindowParams, get_input_part, load_lanes, store_activated_vector,
    store_activated_vectors,
)
from nnrt.kernels.simd.vector cimport LANES, make_opaque, vfloat, vload, vmax, vmaterialize, vsplat, vstore
from nnrt.kernels.gemm.microkernel cimport activate_vector, round_up_to_lanes
from nnrt.kernels.conv.winograd_tiling cimport WinogradTiling, advance_tile


cdef inline vfloat _apply_monic_polynomial(const vfloat* values, const float* coefficients,
                                           const int degree) noexcept nogil:
    """Return the sum of `values[2 * k]`, weighted by the coefficients of a monic polynomial of `degree`."""
    cdef vfloat total = values[2 * degree]
    cdef int k
    for k in range(degree):
        total = total + values[2 * k] * vsplat(coefficients[k])
    return total


cdef inline void _transform_input_vectors(const WinogradVariant* variant, const vfloat* values, vfloat* result,
                                          const int points) noexcept nogil:
    cdef int pairs = points // 2 - 1, i
    cdef vfloat even, odd
    if points == 1:
        result[0] = values[0]
        return
    result[0] = _apply_monic_polynomial(values, variant.vanishing, pairs)
    result[points - 1] = _apply_monic_polynomial(values + 1, variant.vanishing, pairs)
    for i in range(pairs):
        even = _apply_monic_polynomial(values + 2, variant.others[i], pairs - 1)
        odd = _apply_monic_polynomial(values + 1, variant.others[i], pairs - 1) * vsplat(variant.powers[i][1])
        result[1 + 2 * i], result[2 + 2 * i] = even + odd, even - odd


cdef inline void _load_butterflies(const float* products, index_t stride, vfloat* butterflies,
                                   const int points) noexcept nogil:
    """Load `points` products into `butterflies`, replacing those at p and -p with their sum and difference."""
    cdef vfloat plus, minus
    cdef int i
    butterflies[0] = vload(products)
    for i in range(1, points // 2):
        plus = vmaterialize(vload(products + (2 * i - 1) * stride))
        minus = vmaterialize(vload(products + 2 * i * stride))
        butterflies[2 * i - 1], butterflies[2 * i] = plus + minus, plus - minus
    butterflies[points - 1] = vload(products + (points - 1) * stride)


cdef inline vfloat _compute_output(const WinogradVariant* variant, const vfloat* butterflies, vfloat start,
                                   const int output, const int outputs, const int points) noexcept nogil:
    cdef int i
    if output == 0:
        start = start + butterflies[0]
    elif output == outputs - 1:
        start = start + butterflies[points - 1]
    for i in range(points // 2 - 1):
        if output == 0:
            start = start + butterflies[1 + 2 * i]
        else:
            start = start + butterflies[1 + 2 * i + (output & 1)] * vsplat(variant.powers[i][output])
    return start


cdef inline void _transform_tile(const WinogradVariant* variant, const WindowAxis* columns, const float** input_rows,
                                 index_t left, index_t channel, index_t lanes, float slope, float* target,
                                 index_t point_stride, const bint has_padding_rows, const int height,
                                 const int width) noexcept nogil:
    """Transform one input tile for one vector of channels. `input_rows` is NULL for a padding row."""
    cdef vfloat[MAX_TILE] intermediate
    cdef vfloat[MAX_POINTS] values, result
    cdef index_t offset = left * columns.memory_stride + channel
    cdef int i, j
    for j in range(width):
        for i in range(height):
            result[i] = vsplat(0)
        if <size_t>left < <size_t>columns.input_size:
            for i in range(height):
                values[i] = vsplat(0)
                if input_rows[i] or not has_padding_rows:
                    values[i] = load_lanes(input_rows[i] + offset, lanes)
            _transform_input_vectors(variant, values, result, height)
        for i in range(height):
            intermediate[i * width + j] = result[i]
        left, offset = left + columns.dilation, offset + columns.dilation * columns.memory_stride
    if height == 1 and slope != 1:
        for j in range(width):
            intermediate[j] = vmax(intermediate[j] * vsplat(slope), intermediate[j])
    for i in range(height):
        _transform_input_vectors(variant, intermediate + i * width, result, width)
        for j in range(width):
            vstore(target, result[j])
            target = <float*>make_opaque(<index_t>(target + point_stride))


cdef inline void _transform_input_tiles(const WindowParams* params, const OutputBlock* block, const TileBuffers* tiles,
                                        const InputPart* part, float* target, const int height,
                                        const int width) noexcept nogil:
    cdef WinogradVariant variant = (<const WinogradVariant*>params.tables[0])[1]
    cdef WindowAxis columns = params.columns
    cdef WinogradTiling vertical = tiles.vertical, horizontal = tiles.horizontal
    cdef const float* input_rows[MAX_POINTS]
    cdef index_t top = block.row - params.rows.padding_before, row_phase = 0, left, phase, channel, y, _row, _column
    cdef index_t channels = part.channels, pitch = round_up_to_lanes(params.channels), point_stride = tiles.input_stride
    cdef float slope = <float>params.input_slope
    cdef bint has_padding_rows
    cdef int i
    columns.memory_stride = part.column_stride
    for _row in range(vertical.input_tile_count):
        for i in range(height):
            y = top + i * vertical.dilation
            input_rows[i] = part.x + y * part.row_stride if 0 <= y < params.rows.input_size else NULL
        has_padding_rows = not (input_rows[0] and input_rows[height - 1])
        left, phase = block.column - columns.padding_before, 0
        for _column in range(horizontal.input_tile_count):
            channel = 0
            while channel + LANES <= channels and not has_padding_rows:
                _transform_tile(
                    &variant, &columns, input_rows, left, channel, LANES, slope, target + channel, point_stride, False,
                    height, width,
                )
                channel = make_opaque(channel + LANES)
            while channel + LANES <= channels and height > 1:
                _transform_tile(
                    &variant, &columns, input_rows, left, channel, LANES, slope, target + channel, point_stride, True,
                    height, width,
                )
                channel = make_opaque(channel + LANES)
            while channel < channels:
                _transform_tile(
                    &variant, &columns, input_rows, left, channel, min(channels - channel, <index_t>LANES), slope,
                    target + channel, point_stride, True, height, width,
                )
                channel = make_opaque(channel + LANES)
            target += pitch
            advance_tile(&horizontal, &left, &phase)
        advance_tile(&vertical, &top, &row_phase)


cdef void transform_input(const WindowParams* params, const OutputBlock* block,
                          const TileBuffers* tiles) noexcept nogil:
    cdef float* target = tiles.inputs
    cdef InputPart part
    cdef index_t index
    for index in range(params.part_count):
        part = get_input_part(params, block, index)
        if tiles.height == 6:
            _transform_input_tiles(params, block, tiles, &part, target, 6, 6)
        elif tiles.height == 4:
            _transform_input_tiles(params, block, tiles, &part, target, 4, 4)
        elif tiles.width == 10:
            _transform_input_tiles(params, block, tiles, &part, target, 1, 10)
        elif tiles.width == 8:
            _transform_input_tiles(params, block, tiles, &part, target, 1, 8)
        else:
            _transform_input_tiles(params, block, tiles, &part, target, 1, 6)
        target += part.channels


cdef void _store_partial_tile(const Epilogue* epilogue, const vfloat* accumulators, index_t position,
                              index_t position_stride, index_t remaining, index_t column, index_t lanes) noexcept nogil:
    """Store the outputs of a partial tile, which starts `remaining` positions before the end of the block."""
    while remaining > 0:
        store_activated_vector(epilogue, accumulators[0], position, column, lanes)
        accumulators, position, remaining = accumulators + 1, position + position_stride, remaining - position_stride


cdef inline void _transform_output_row(const WinogradVariant* variant, const Epilogue* epilogue,
                                       const OutputBlock* block, const float* products, index_t stride,
                                       index_t position, index_t position_stride, index_t remaining, index_t column,
                                       index_t lanes, const int width, const int output_width) noexcept nogil:
    cdef vfloat[MAX_POINTS] butterflies, accumulators, spilled
    cdef int j
    _load_butterflies(products, stride, butterflies, width)
    for j in range(output_width):
        accumulators[j] = _compute_output(variant, butterflies, vload(epilogue.bias + column), j, output_width, width)
    if (output_width - 1) * position_stride < remaining:
        store_activated_vectors(epilogue, accumulators, position, position_stride, column, lanes, output_width)
    else:
        for j in range(output_width):
            spilled[j] = accumulators[j]  # Only this copy has its address taken, so the accumulators stay in registers.
        _store_partial_tile(block.epilogue, spilled, position, position_stride, remaining, column, lanes)


cdef inline void _transform_output_columns(const WinogradVariant* variant, const float* products, index_t point_stride,
                                           vfloat* intermediate, index_t width, const int points) noexcept nogil:
    """Apply the output transform to the columns of a square tile, which implies a 3x3 window.

    `width` equals `points` but is not a constant, because the unrolled loop would spill registers.
    """
    cdef vfloat[MAX_POINTS] butterflies
    cdef index_t j
    cdef int i
    for j in range(width):
        _load_butterflies(products + j * point_stride, points * point_stride, butterflies, points)
        for i in range(points - 2):
            intermediate[i * points + j] = _compute_output(variant, butterflies, vsplat(-0.0), i, points - 2, points)


cdef inline void _transform_whole_square(const WinogradVariant* variant, const Epilogue* epilogue,
                                         const vfloat* intermediate, index_t position, index_t row_stride,
                                         index_t position_stride, index_t column, index_t row_count,
                                         const bint has_residual, const int points) noexcept nogil:
    """Finish a square tile that is inside the block, for a whole vector of filters whose activation is a clamp."""
    cdef vfloat[MAX_POINTS] butterflies, outputs
    cdef vfloat bias = vload(epilogue.bias + column)
    cdef float* out = epilogue.out + position * epilogue.column_count + column
    cdef const float* residual = epilogue.residual + position * epilogue.residual_stride + column
    cdef index_t _row
    cdef int j
    for _row in range(row_count):
        _load_butterflies(<const float*>intermediate, LANES, butterflies, points)
        for j in range(points - 2):
            outputs[j] = _compute_output(variant, butterflies, bias, j, points - 2, points)
            if has_residual:
                outputs[j] = outputs[j] + vload(residual + j * position_stride * epilogue.residual_stride)
        for j in range(points - 2):
            vstore(
                out + j * position_stride * epilogue.column_count,
                activate_vector(outputs[j], epilogue.clamp_min, epilogue.clamp_max, NULL),
            )
        out = <float*>make_opaque(<index_t>(out + row_stride * epilogue.column_count))
        residual = <const float*>make_opaque(<index_t>(residual + row_stride * epilogue.residual_stride))
        intermediate += points


cdef inline void _transform_output_tiles(const WindowParams* params, const OutputBlock* block, const TileBuffers* tiles,
                                         index_t start, index_t end, const int height, const int width,
                                         const int output_width) noexcept nogil:
    cdef WinogradVariant variant = (<const WinogradVariant*>params.tables[0])[1]
    cdef Epilogue epilogue = block.epilogue[0]
    cdef WinogradTiling vertical = tiles.vertical, horizontal = tiles.horizontal
    cdef vfloat[MAX_TILE] intermediate
    cdef const float* products = tiles.products
    cdef const char* is_unsafe = tiles.is_unsafe
    cdef index_t top = 0, row_phase = 0, point_stride = tiles.product_stride, left, phase, column, row, _row, _column
    cdef index_t row_stride = vertical.dilation * params.columns.output_size, position
    cdef bint is_clamped_square = height > 1 and not (epilogue.negative_slopes or epilogue.has_hard_swish), is_whole
    cdef int i
    for _row in range(vertical.tile_count):
        left, phase = 0, 0
        for _column in range(horizontal.tile_count):
            column = start
            if is_unsafe[0]:  # The output may alias the residual, which the direct convolution reads later.
                column, products = end, products + round_up_to_lanes(end - start)
            is_unsafe += 1
            position = block.first_position + top * params.columns.output_size + left
            is_whole = (
                is_clamped_square and top + (height - 3) * vertical.dilation < block.row_count
                and left + (width - 3) * horizontal.dilation < block.column_count
            )
            while is_whole and column + LANES <= end:
                _transform_output_columns(&variant, products, point_stride, intermediate, tiles.width, height)
                if epilogue.residual:
                    _transform_whole_square(
                        &variant, &epilogue, intermediate, position, row_stride, horizontal.dilation, column,
                        vertical.outputs, True, height,
                    )
                else:
                    _transform_whole_square(
                        &variant, &epilogue, intermediate, position, row_stride, horizontal.dilation, column,
                        vertical.outputs, False, height,
                    )
                column, products = column + LANES, products + LANES
            while column < end:
                if height > 1:
                    _transform_output_columns(&variant, products, point_stride, intermediate, tiles.width, height)
                for i in range(max(height - 2, 1)):
                    row = top + i * vertical.dilation
                    if row < block.row_count:
                        _transform_output_row(
                            &variant, &epilogue, block, <float*>(intermediate + i * width) if height > 1 else products,
                            LANES if height > 1 else point_stride,
                            block.first_position + row * params.columns.output_size + left, horizontal.dilation,
                            block.column_count - left, column, min(end - column, <index_t>LANES), width, output_width,
                        )
                column, products = column + LANES, products + LANES
            advance_tile(&horizontal, &left, &phase)
        advance_tile(&vertical, &top, &row_phase)


cdef void transform_output(const WindowParams* params, const OutputBlock* block, const TileBuffers* tiles,
                           index_t start, index_t end) noexcept nogil:
    cdef int output_width = (<const WinogradVariant*>params.tables[0])[1].outputs
    if tiles.height == 6:
        _transform_output_tiles(params, block, tiles, start, end, 6, 6, 4)
    elif tiles.height == 4:
        _transform_output_tiles(params, block, tiles, start, end, 4, 4, 2)
    elif tiles.width == 6:
        _transform_output_tiles(params, block, tiles, start, end, 1, 6, 4)
    elif tiles.width == 8:
        _transform_output_tiles(params, block, tiles, start, end, 1, 8, 4)
    elif output_width == 4:
        _transform_output_tiles(params, block, tiles, start, end, 1, 10, 4)
    elif output_width == 5:
        _transform_output_tiles(params, block, tiles, start, end, 1, 10, 5)
    elif output_width == 6:
        _transform_output_tiles(params, block, tiles, start, end, 1, 10, 6)
    elif output_width == 8:
        _transform_output_tiles(params, block, tiles, start, end, 1, 10, 8)
    else:
        _transform_output_tiles(params, block, tiles, start, end, 1, 10, 9)


cdef inline void _transform_taps(const vfloat* factors, const vfloat* taps, vfloat* result,
                                 const int points) noexcept nogil:
    """Apply the weight transform, whose (points, 3) matrix is `factors`, to three `taps`."""
    cdef vfloat even
    cdef int i
    result[0], result[points - 1] = taps[0] * factors[0], taps[2]
    for i in range(1, points // 2):
        even = taps[0] * factors[6 * i] + taps[2] * factors[6 * i + 2]
        result[2 * i - 1], result[2 * i] = even - taps[1] * factors[6 * i + 1], even + taps[1] * factors[6 * i + 1]


cdef inline void _transform_weights(const WinogradVariant* variant, const float* weights, index_t count, float* target,
                                    const int points) noexcept nogil:
    cdef vfloat[3 * MAX_POINTS] factors
    cdef vfloat[MAX_POINTS][3] intermediate
    cdef vfloat[MAX_POINTS] taps, result
    cdef index_t offset = 0, point_offset
    cdef int i, j
    for i in range(points):
        for j in range(3):
            factors[3 * i + j] = vsplat(variant.weight_factors[i][j])
    while offset < count:
        for j in range(3):
            for i in range(3):
                taps[i] = vload(weights + (3 * i + j) * count + offset)
            _transform_taps(factors, taps, result, points)
            for i in range(points):
                intermediate[i][j] = result[i]
        point_offset = offset
        for i in range(points):
            _transform_taps(factors, intermediate[i], result, points)
            for j in range(points):
                vstore(target + point_offset, result[j])
                point_offset = make_opaque(point_offset + (count | LANES))
        offset += LANES


cdef void transform_weights(const WinogradVariant* variant, const float* weights, index_t count,
                            float* target) noexcept nogil:
    if variant.points == 6:
        _transform_weights(variant, weights, count, target, 6)
    else:
        _transform_weights(variant, weights, count, target, 4)
