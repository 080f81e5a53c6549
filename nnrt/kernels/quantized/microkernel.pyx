"""Instantiates the quantized GEMM microkernel for every tile size and output type."""

from libc.stdint cimport int32_t, uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.vector cimport (
    LANES, REGISTERS, prefetch, vbits, vfrom_bits, vint, vload_broadcast2, vsplat_int, vstore_part,
)
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_BYTE_DOT, HAS_INT16_DOT, HAS_MATRIX_DOT, HAS_OFFSET_DOT, ChannelParams, RequantizationParams,
    load_channel_params, vaccumulate, vaccumulate_int16, vdot_bytes, vdot_int16, vload_bytes, vmatrix_dot, vones_int16,
    vpin_int, vzip_high_int32, vzip_high_int64, vzip_low_int32, vzip_low_int64,
)

MAX_PANEL_WIDTH = get_max_panel_width()
HEADER_ROW_COUNT = HEADER_ROWS
USES_INT16_DOT = bool(HAS_INT16_DOT)
USES_OFFSET_DOT = bool(HAS_OFFSET_DOT)

cdef enum:
    MAX_ACCUMULATORS = 24


cdef inline void _accumulate_pair_safe(vint* accumulators, const uint8_t** x, KGroupList* k_groups, index_t count,
                                       const int rows, const int vectors) noexcept nogil:
    """Accumulate the first `count` K groups in pairs, with one widening per pair."""
    cdef const char* weights = k_groups.weights
    cdef vint[2 * MAX_VECTORS] loaded
    cdef vint[MAX_VECTORS] int16_sums
    cdef vint first, second
    cdef index_t k = 0
    cdef int i, j
    while k < count:
        prefetch(k_groups.prefetch_address)
        k_groups.prefetch_address += 2 * k_groups.prefetch_stride
        for j in range(2 * vectors):
            loaded[j] = vload_bytes(weights + j * BYTE_LANES)
        for i in range(rows):
            first = vbroadcast_k_group(x[i] + k_groups.k_offsets[k])
            second = vbroadcast_k_group(x[i] + k_groups.k_offsets[k + 1])
            for j in range(vectors):
                int16_sums[j] = vpin_int(vdot_bytes(first, loaded[j]))
            for j in range(vectors):
                int16_sums[j] = vaccumulate_int16(int16_sums[j], vdot_bytes(second, loaded[vectors + j]))
            for j in range(vectors):
                int16_sums[j] = vpin_int(vdot_int16(int16_sums[j], vones_int16()))
            for j in range(vectors):
                accumulators[i * vectors + j] = vaccumulate(accumulators[i * vectors + j], int16_sums[j])
        weights, k = weights + 2 * vectors * BYTE_LANES, k + 2


cdef inline void _transpose_row_pairs(vint* accumulators, const int rows, const int vectors) noexcept nogil:
    """Convert each two rows of four columns to two 2x2 matrices, or back."""
    cdef vint upper, lower
    cdef int i, j
    for i in range(rows // 2):
        for j in range(vectors):
            upper, lower = accumulators[2 * i * vectors + j], accumulators[(2 * i + 1) * vectors + j]
            accumulators[2 * i * vectors + j] = vzip_low_int64(upper, lower)
            accumulators[(2 * i + 1) * vectors + j] = vzip_high_int64(upper, lower)


cdef inline void _accumulate_matrices(vint* accumulators, const uint8_t** x, index_t offset, const char* weights,
                                      const int rows, const int vectors, const bint is_single) noexcept nogil:
    """Accumulate two K groups into 2x2 matrices, or one if `is_single`."""
    cdef vint[MAX_ROWS] inputs
    cdef vint first, second, left, right
    cdef int i, j
    for i in range(rows // 2):
        if is_single:
            first, second = vbroadcast_k_group(x[2 * i] + offset), vbroadcast_k_group(x[2 * i + 1] + offset)
        else:
            first = vbits(vload_broadcast2(<const float*>(x[2 * i] + offset)))
            second = vbits(vload_broadcast2(<const float*>(x[2 * i + 1] + offset)))
        inputs[i] = vzip_low_int64(first, second)
    for j in range(vectors):
        first = vload_bytes(weights + j * BYTE_LANES)
        second = vsplat_int(0) if is_single else vload_bytes(weights + (vectors + j) * BYTE_LANES)
        left, right = vzip_low_int32(first, second), vzip_high_int32(first, second)
        for i in range(rows // 2):
            accumulators[2 * i * vectors + j] = vmatrix_dot(accumulators[2 * i * vectors + j], inputs[i], left)
            accumulators[(2 * i + 1) * vectors + j] = vmatrix_dot(accumulators[(2 * i + 1) * vectors + j], inputs[i],
                                                                  right)


cdef inline void _accumulate_matrix_tile(vint* accumulators, const uint8_t** x, const QuantizedPanel* panel,
                                         const char* weights, const int rows, const int vectors) noexcept nogil:
    """Accumulate all segments with `vmatrix_dot`. `rows` must be even."""
    cdef index_t segment, offset, end
    _transpose_row_pairs(accumulators, rows, vectors)
    for segment in range(panel.segment_count):
        offset = panel.segment_offsets[segment]
        end = offset + 4 * panel.k_group_count
        while offset + 8 <= end:
            _accumulate_matrices(accumulators, x, offset, weights, rows, vectors, False)
            weights, offset = weights + 2 * vectors * BYTE_LANES, offset + 8
        if offset < end:
            _accumulate_matrices(accumulators, x, offset, weights, rows, vectors, True)
            weights += vectors * BYTE_LANES
    _transpose_row_pairs(accumulators, rows, vectors)


cdef inline void _accumulate_tile(vint* accumulators, const QuantizedPanel* panel, index_t row, const int rows,
                                  const int vectors, const bint uses_pairs) noexcept nogil:
    cdef const char* weights = panel.packed + HEADER_ROWS * vectors * BYTE_LANES
    cdef index_t k_group_count = panel.k_group_count * panel.segment_count, prefetch_stride = panel.prefetch_stride
    cdef index_t segment, offset, end
    cdef const char* prefetch_address = weights + k_group_count * (vectors * BYTE_LANES + row // rows * prefetch_stride)
    cdef const uint8_t* x[MAX_ROWS]
    cdef KGroupList k_groups
    cdef int i
    for i in range(rows):
        x[i] = panel.x + panel.row_offsets[row + i]
    if HAS_MATRIX_DOT and rows % 2 == 0:
        _accumulate_matrix_tile(accumulators, x, panel, weights, rows, vectors)
        return
    if HAS_INT16_DOT and (uses_pairs or panel.order):
        k_groups = get_k_groups(panel, NULL, vectors)
        # `_apply_corrections` handles the extra K groups.
        k_groups.count, k_groups.prefetch_address = k_group_count, prefetch_address
        if uses_pairs:
            _accumulate_pair_safe(accumulators, x, &k_groups, panel.order.pair_safe_count, rows, vectors)
        accumulate_k_groups(accumulators, x, &k_groups, panel.order.pair_safe_count if uses_pairs else 0, rows, vectors,
                            False)
        return
    for segment in range(panel.segment_count):
        offset = panel.segment_offsets[segment]
        end = offset + 4 * panel.k_group_count
        while True:
            if rows * vectors == MAX_ACCUMULATORS:
                prefetch(prefetch_address)
                prefetch_address += prefetch_stride
            accumulate_k_group(accumulators, x, offset, weights, rows, vectors, False, False)
            weights, offset = weights + vectors * BYTE_LANES, offset + 4
            if offset == end:
                break


cdef inline void _accumulate_extra(vint* accumulators, const QuantizedPanel* panel, index_t row, const int rows,
                                   const int vectors) noexcept nogil:
    """Accumulate the extra K groups. Separate from `_accumulate_tile`, whose loop has no free registers."""
    cdef index_t k_group_count = panel.k_group_count * panel.segment_count
    cdef const char* weights = panel.packed + (HEADER_ROWS + k_group_count) * vectors * BYTE_LANES
    cdef const uint8_t* x[MAX_ROWS]
    cdef index_t index
    cdef int i
    for index in range(panel.extra_count):
        for i in range(rows):
            x[i] = panel.x + panel.extra_offsets[index] + panel.row_offsets[row + i]
        accumulate_k_group(accumulators, x, 0, weights, rows, vectors, False, False)
        weights += vectors * BYTE_LANES


cdef inline void _apply_corrections(vint* accumulators, const QuantizedPanel* panel, index_t row, const int rows,
                                    const int vectors) noexcept nogil:
    """Apply the zero-point corrections that could not be folded into the biases."""
    cdef vint[MAX_VECTORS] corrections
    cdef vint row_value
    cdef int i, j
    if panel.zero_points:
        for i in range(rows):
            row_value = vsplat_int(panel.zero_points[row + i])
            for j in range(vectors):
                accumulators[i * vectors + j] = accumulators[i * vectors + j] * row_value
    if panel.has_scaled_row_sums:
        for i in range(rows):
            row_value = vsplat_int(panel.row_sums[row + i])
            for j in range(vectors):
                accumulators[i * vectors + j] = accumulators[i * vectors + j] + row_value
    elif panel.row_sums:
        for j in range(vectors):
            corrections[j] = vload_bytes(panel.packed + (CORRECTION_ROW * vectors + j) * BYTE_LANES)
        for i in range(rows):
            row_value = vsplat_int(panel.row_sums[row + i])
            for j in range(vectors):
                accumulators[i * vectors + j] = accumulators[i * vectors + j] + corrections[j] * row_value
    if panel.extra_count:
        _accumulate_extra(accumulators, panel, row, rows, vectors)


cdef void store_32_bit(const vint* accumulators, const QuantizedPanel* panel, index_t row, index_t rows,
                       index_t vectors) noexcept nogil:
    cdef index_t i, j
    if panel.output_kind == OUTPUT_INT32:
        for i in range(rows):
            for j in range(vectors):
                vstore_part(<float*>(panel.out + (row + i) * panel.out_stride) + j * LANES,
                            vfrom_bits(accumulators[i * vectors + j]), min(panel.columns - j * LANES, <index_t>LANES))
    elif vectors == 4:
        store_float32(accumulators, panel, row, rows, 4)
    elif vectors == 3:
        store_float32(accumulators, panel, row, rows, 3)
    elif vectors == 2:
        store_float32(accumulators, panel, row, rows, 2)
    else:
        store_float32(accumulators, panel, row, rows, 1)


cdef inline void _multiply_tile(const QuantizedPanel* panel, index_t row, const int rows, const int vectors,
                                const bint uses_pairs) noexcept nogil:
    cdef vint[MAX_ACCUMULATORS] accumulators, accumulator_copy
    cdef ChannelParams channel_params
    cdef RequantizationParams requantization
    cdef int i, j
    for j in range(vectors):
        for i in range(rows):
            accumulators[i * vectors + j] = vload_bytes(panel.packed + (BIAS_ROW * vectors + j) * BYTE_LANES)
    if panel.has_corrections:
        _apply_corrections(accumulators, panel, row, rows, vectors)
    add_complement_corrections(accumulators, panel.packed, rows, vectors)
    _accumulate_tile(accumulators, panel, row, rows, vectors, uses_pairs)
    if panel.output_kind == OUTPUT_QUANTIZED:
        load_header(&channel_params, panel.packed, vectors, False)
        requantization = panel.requantization[0]
        store_quantized(accumulators, &channel_params, &requantization, panel.out + row * panel.out_stride,
                        panel.out_stride, panel.columns, rows, vectors)
        return
    # Only this copy has its address taken, so that the accumulators stay in registers.
    for i in range(rows):
        for j in range(vectors):
            accumulator_copy[i * vectors + j] = accumulators[i * vectors + j]
    store_32_bit(accumulator_copy, panel, row, rows, vectors)


cdef inline void _multiply_tiles(const QuantizedPanel* panel, index_t row, index_t rows,
                                 const int vectors) noexcept nogil:
    """Cover the rows with tiles. Avoids a tile of one row, which is bound by accumulator latency."""
    cdef int max_height = (6 if vectors == 4 else 8) if HAS_BYTE_DOT else 4
    cdef index_t remaining
    while row < rows:
        remaining = rows - row
        if max_height > 4 and remaining >= max_height and remaining != max_height + 1:
            _multiply_tile(panel, row, max_height, vectors, False)
            row += max_height
        elif remaining >= 4 and remaining not in (5, 6, 9):
            _multiply_tile(panel, row, 4, vectors, False)
            row += 4
        elif remaining >= 3:
            _multiply_tile(panel, row, 3, vectors, False)
            row += 3
        elif remaining == 2:
            _multiply_tile(panel, row, 2, vectors, False)
            row += 2
        else:
            _multiply_tile(panel, row, 1, vectors, False)
            row += 1


cdef void _multiply_1_vector(const QuantizedPanel* panel, index_t row, index_t rows) noexcept nogil:
    _multiply_tiles(panel, row, rows, 1)


cdef void _multiply_2_vectors(const QuantizedPanel* panel, index_t row, index_t rows) noexcept nogil:
    _multiply_tiles(panel, row, rows, 2)


cdef void _multiply_3_vectors(const QuantizedPanel* panel, index_t row, index_t rows) noexcept nogil:
    if REGISTERS >= 32:
        _multiply_tiles(panel, row, rows, 3)


cdef void _multiply_4_vectors(const QuantizedPanel* panel, index_t row, index_t rows) noexcept nogil:
    if REGISTERS >= 32:
        _multiply_tiles(panel, row, rows, 4)


cdef index_t _multiply_sorted_tiles(const QuantizedPanel* panel, index_t row, index_t rows) noexcept nogil:
    """Compute the full tiles of a sorted panel, and return the first remaining row.

    This is a separate function because GCC otherwise spills an accumulator.
    """
    while row + 4 <= rows:
        _multiply_tile(panel, row, 4, get_max_panel_width() // LANES, True)
        row += 4
    return row


cdef void multiply_quantized_panel(const QuantizedPanel* panel, index_t row, index_t rows) noexcept nogil:
    if HAS_INT16_DOT and panel.order and panel.columns > get_max_panel_width() - LANES:
        row = _multiply_sorted_tiles(panel, row, rows)
    if panel.columns > 3 * LANES:
        _multiply_4_vectors(panel, row, rows)
    elif panel.columns > 2 * LANES:
        _multiply_3_vectors(panel, row, rows)
    elif panel.columns > LANES:
        _multiply_2_vectors(panel, row, rows)
    else:
        _multiply_1_vector(panel, row, rows)


cdef inline void _store_sums(const QuantizedPanel* panel, vint* sums, index_t rows, const int vectors) noexcept nogil:
    cdef vint[4 * MAX_VECTORS] accumulators
    cdef ChannelParams channel_params
    cdef RequantizationParams requantization = panel.requantization[0]
    cdef index_t stride = panel.out_stride, columns = panel.columns, row
    cdef const int32_t* row_sums = panel.row_sums
    cdef char* out = panel.out
    cdef int i, j
    load_channel_params(&channel_params, panel.packed + BIAS_ROW * vectors * BYTE_LANES,
                        panel.packed + SCALE_ROW * vectors * BYTE_LANES, vectors, False)
    if panel.has_scaled_row_sums and not panel.zero_points and panel.output_kind == OUTPUT_QUANTIZED:
        for row in range(rows):
            for j in range(vectors):
                sums[row * vectors + j] = sums[row * vectors + j] + vsplat_int(row_sums[row])
    elif panel.has_corrections or panel.output_kind != OUTPUT_QUANTIZED:
        for row in range(rows):
            for j in range(vectors):
                accumulators[j] = channel_params.biases[j]
            _apply_corrections(accumulators, panel, row, 1, vectors)
            for j in range(vectors):
                sums[row * vectors + j] = sums[row * vectors + j] + accumulators[j]
        for j in range(vectors):
            channel_params.biases[j] = vsplat_int(0)
    if panel.output_kind != OUTPUT_QUANTIZED:
        store_32_bit(sums, panel, 0, rows, vectors)
        return
    while rows >= 4 and columns == vectors * LANES:
        for i in range(4):
            for j in range(vectors):
                accumulators[i * vectors + j] = sums[i * vectors + j] + channel_params.biases[j]
        store_quantized(accumulators, &channel_params, &requantization, out, stride, vectors * LANES, 4, vectors)
        sums, out, rows = sums + 4 * vectors, out + 4 * stride, rows - 4
    for row in range(rows):
        for j in range(vectors):
            accumulators[j] = sums[row * vectors + j] + channel_params.biases[j]
        store_quantized(accumulators, &channel_params, &requantization, out + row * stride, stride, columns, 1, vectors)


cdef void store_panel_sums(const QuantizedPanel* panel, vint* sums, index_t rows) noexcept nogil:
    if REGISTERS >= 32 and panel.columns > 3 * LANES:
        _store_sums(panel, sums, rows, 4)
    elif REGISTERS >= 32 and panel.columns > 2 * LANES:
        _store_sums(panel, sums, rows, 3)
    elif panel.columns > LANES:
        _store_sums(panel, sums, rows, 2)
    else:
        _store_sums(panel, sums, rows, 1)
