"""The quantized product of one row, or a few, which is bound by reading the weights.

Each row is first gathered into scratch as uint8. With HAS_INT16_DOT it is stored as two rows, of its high and its low
nibbles: an int16 then holds the products of eight K groups for any weights, so these need no widening or complement.
"""

from libc.stdint cimport int32_t, uint8_t

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.gemm.epilogue cimport apply_fused_elementwise
from nnrt.kernels.quantized.gemm cimport QGemmArgs, broadcast_input_parameters, init_output
from nnrt.kernels.quantized.microkernel cimport (
    HEADER_ROWS, MAX_ROWS, MAX_VECTORS, OUTPUT_FLOAT32, OUTPUT_QUANTIZED, QuantizedPanel, load_header,
    store_32_bit, store_float32, store_quantized, vbroadcast_k_group,
)
from nnrt.kernels.simd.vector cimport LANES, REGISTERS, prefetch, vint, vsplat_int
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_INT16_DOT, ChannelParams, vaccumulate_int16, vdot, vdot_bytes, vdot_int16, vload_bytes,
    vload_bytes_part, vones_int16, vpin_int, vsplat_byte, vstore_bytes,
)

cdef enum:
    NIBBLE_BLOCK_K_GROUPS = 8  # 8 * 2 * 15 * 128 fits an int16.
    PREFETCH_DISTANCE = 2048

PANEL_WIDTH = MAX_VECTORS * LANES


cdef struct QGemvArgs:
    index_t sign_flip  # 128 for int8 input, else 0.
    uint8_t* scratch   # Two planes for each row.
    index_t plane_bytes  # The K groups of all segments, and BYTE_LANES more.
    # Has one image row of at most MAX_ROWS pixels, and panels of PANEL_WIDTH without complements or row sums.
    QGemmArgs gemm


cdef inline void _store_planes(uint8_t* planes, index_t plane_bytes, vint values) noexcept nogil:
    if HAS_INT16_DOT:
        vstore_bytes(planes, values >> 4 & vsplat_byte(15))
        vstore_bytes(planes + plane_bytes, values & vsplat_byte(15))
    else:
        vstore_bytes(planes, values)


cdef inline void _gather_row(uint8_t* planes, const QGemvArgs* args, const uint8_t* x) noexcept nogil:
    """Concatenate the segments of the row at `x`, each padded to whole K groups."""
    cdef index_t depth = args.gemm.depth, plane_bytes = args.plane_bytes, segment, offset
    cdef vint sign_flip = vsplat_byte(args.sign_flip)
    cdef const uint8_t* start
    for segment in range(args.gemm.segment_count):
        start, offset = x + args.gemm.segment_offsets[segment], 0
        while offset + BYTE_LANES <= depth:
            _store_planes(planes + offset, plane_bytes, vload_bytes(start + offset) ^ sign_flip)
            offset += BYTE_LANES
        if offset < depth:
            _store_planes(planes + offset, plane_bytes, vload_bytes_part(start + offset, depth - offset) ^ sign_flip)
        planes += (depth + 3) & -4


cdef inline void _accumulate_nibbles(vint* int16_sums, const uint8_t* planes, index_t plane_bytes, const char* weights,
                                     index_t k, const bint is_first, const int vectors) noexcept nogil:
    """Accumulate K group `k`. Each vector of columns has a sum for the high nibbles, then one for the low ones."""
    cdef vint[2] nibbles
    cdef vint loaded, products
    cdef int i, j
    for i in range(2):
        nibbles[i] = vbroadcast_k_group(planes + i * plane_bytes + 4 * k)
    for j in range(vectors):
        if j * BYTE_LANES % 64 == 0:
            prefetch(weights + (k * vectors + j) * BYTE_LANES + PREFETCH_DISTANCE)
        loaded = vpin_int(vload_bytes(weights + (k * vectors + j) * BYTE_LANES))
        for i in range(2):
            products = vdot_bytes(nibbles[i], loaded)
            int16_sums[2 * j + i] = products if is_first else vaccumulate_int16(int16_sums[2 * j + i], products)


cdef inline void _accumulate_nibble_block(vint* sums, const uint8_t* planes, index_t plane_bytes, const char* weights,
                                          index_t k_group_count, const int vectors) noexcept nogil:
    cdef vint[2 * MAX_VECTORS] int16_sums
    cdef index_t k
    cdef int j
    _accumulate_nibbles(int16_sums, planes, plane_bytes, weights, 0, True, vectors)
    for k in range(1, k_group_count):
        _accumulate_nibbles(int16_sums, planes, plane_bytes, weights, k, False, vectors)
    for j in range(vectors):
        sums[j] = sums[j] + (vdot_int16(int16_sums[2 * j], vsplat_int(0x100010))
                             + vdot_int16(int16_sums[2 * j + 1], vones_int16()))


cdef inline void _accumulate_nibble_row(vint* sums, const uint8_t* planes, index_t plane_bytes, const char* weights,
                                        index_t k_group_count, const int vectors) noexcept nogil:
    while k_group_count >= NIBBLE_BLOCK_K_GROUPS:
        _accumulate_nibble_block(sums, planes, plane_bytes, weights, NIBBLE_BLOCK_K_GROUPS, vectors)
        planes, weights = planes + 4 * NIBBLE_BLOCK_K_GROUPS, weights + NIBBLE_BLOCK_K_GROUPS * vectors * BYTE_LANES
        k_group_count -= NIBBLE_BLOCK_K_GROUPS
    if k_group_count:
        _accumulate_nibble_block(sums, planes, plane_bytes, weights, k_group_count, vectors)


cdef inline void _accumulate_byte_row(vint* sums, const uint8_t* x, const char* weights, index_t k_group_count,
                                      const int vectors) noexcept nogil:
    """Independent accumulator chains hide the latency of `vdot`. `sums` has room for 2 * MAX_VECTORS vectors."""
    cdef int chain_count = 2 if vectors > 2 or REGISTERS < 32 else 4, chain, j
    cdef const uint8_t* end = x + 4 * k_group_count
    for j in range(vectors, chain_count * vectors):
        sums[j] = vsplat_int(0)
    while x + 4 * chain_count <= end:
        for chain in range(chain_count):
            for j in range(vectors):
                sums[chain * vectors + j] = vdot(sums[chain * vectors + j], vbroadcast_k_group(x), vload_bytes(weights))
                weights += BYTE_LANES
            x += 4
    for chain in range(1, chain_count):
        for j in range(vectors):
            sums[j] = sums[j] + sums[chain * vectors + j]
    while x < end:
        for j in range(vectors):
            sums[j] = vdot(sums[j], vbroadcast_k_group(x), vload_bytes(weights))
            weights += BYTE_LANES
        x += 4


cdef inline void _multiply_panel(const QGemvArgs* args, const QuantizedPanel* panel, const int vectors) noexcept nogil:
    cdef const char* weights = panel.packed + HEADER_ROWS * vectors * BYTE_LANES
    cdef const uint8_t* planes = args.scratch
    cdef vint[2 * MAX_VECTORS] sums
    cdef vint[MAX_VECTORS] sums_copy
    cdef ChannelParams channel_params
    cdef index_t row
    cdef int j
    for row in range(args.gemm.rows):
        for j in range(vectors):
            sums[j] = vload_bytes(panel.packed + j * BYTE_LANES)
        for j in range(vectors if panel.zero_points else 0):
            sums[j] = sums[j] * vsplat_int(panel.zero_points[row])
        if HAS_INT16_DOT:
            _accumulate_nibble_row(sums, planes, args.plane_bytes, weights, panel.k_group_count, vectors)
        else:
            _accumulate_byte_row(sums, planes, weights, panel.k_group_count, vectors)
        planes += 2 * args.plane_bytes
        if panel.output_kind == OUTPUT_QUANTIZED:
            load_header(&channel_params, panel.packed, vectors, False)
            store_quantized(sums, &channel_params, panel.requantization, panel.out + row * panel.out_stride, 0,
                            panel.columns, 1, vectors)
        elif panel.output_kind == OUTPUT_FLOAT32:
            store_float32(sums, panel, row, 1, vectors)
        else:
            for j in range(vectors):  # Only this copy has its address taken, so that `sums` stays in registers.
                sums_copy[j] = sums[j]
            store_32_bit(sums_copy, panel, row, 1, vectors)


cdef api int qgemv(const QGemvArgs* args, Context* context) noexcept nogil:
    """Multiply 8-bit rows by packed symmetric weights one at a time; chosen for M = 1, or up to 3 without VNNI."""
    cdef const QGemmArgs* gemm = &args.gemm
    cdef index_t item_bytes = 1 if gemm.output_kind == OUTPUT_QUANTIZED else 4, group, row, end_column
    cdef int32_t[MAX_ROWS] zero_points
    cdef float[MAX_ROWS] row_scales
    cdef QuantizedPanel panel
    init_output(&panel, gemm, zero_points, row_scales)
    if gemm.output_kind != OUTPUT_QUANTIZED:
        broadcast_input_parameters(zero_points, row_scales, gemm, 0, gemm.rows)
    panel.k_group_count = ((gemm.depth + 3) >> 2) * gemm.segment_count
    panel.packed, panel.row, panel.column = gemm.packed, 0, 0
    for group in range(gemm.inner.size):
        for row in range(gemm.rows):
            _gather_row(args.scratch + 2 * row * args.plane_bytes, args,
                        gemm.x + group * gemm.inner.x_stride + row * gemm.pixel_stride)
        end_column = panel.column + gemm.columns
        while panel.column < end_column:
            panel.columns = min(end_column - panel.column, <index_t>MAX_VECTORS * LANES)
            panel.out = gemm.out + panel.column * item_bytes
            if panel.columns > 3 * LANES:
                _multiply_panel(args, &panel, 4)
            elif panel.columns > 2 * LANES:
                _multiply_panel(args, &panel, 3)
            elif panel.columns > LANES:
                _multiply_panel(args, &panel, 2)
            else:
                _multiply_panel(args, &panel, 1)
            panel.packed += 4 * (HEADER_ROWS + panel.k_group_count) * ((panel.columns + LANES - 1) & -LANES)
            panel.column += panel.columns
    if gemm.output_kind == OUTPUT_FLOAT32:
        apply_fused_elementwise(panel.epilogue, 0, gemm.rows, 0, panel.column)
    return OK
