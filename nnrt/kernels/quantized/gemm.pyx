"""Quantized GEMM and convolution (uint8 inputs, int8 weights), with exact int32 accumulation that wraps.

Each block of rows is multiplied by every packed weight panel.
"""

from libc.stdint cimport int8_t, int32_t, uint8_t

from nnrt.kernels.abi cimport OK, Context, count_tasks, get_task_start, index_t, parallel_for
from nnrt.kernels.gemm.epilogue cimport apply_fused_elementwise
from nnrt.kernels.quantized.int16_blocks cimport (
    MAX_BLOCK_ROWS, Int16BlockParams, PackedRows, init_packed_rows, multiply_int16_blocks, pack_input_rows,
    prepare_panels,
)
from nnrt.kernels.quantized.small_k cimport MAX_SMALL_K_GROUPS, multiply_k_interleaved, multiply_small_k
from nnrt.kernels.quantized.small_k_blocks cimport (
    PACKED_TILE_ROWS, PackedTiles, multiply_small_k_blocks, pack_tiles, start_packing_tiles,
)
from nnrt.kernels.quantized.microkernel cimport (
    BIAS_ROW, COMPLEMENT_ROW, CORRECTION_ROW, HAS_COMPLEMENT_ROW, HEADER_ROWS, MAX_ROWS, OUTPUT_FLOAT32,
    OUTPUT_QUANTIZED, SCALE_ROW, QuantizedPanel, get_max_panel_width, multiply_quantized_panel, vcomplement_masks,
)
from nnrt.kernels.ranges cimport parallelize_range
from nnrt.kernels.simd.vector cimport LANES, vint, vround_to_int, vsplat, vsplat_int, vstore, vto_float
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_BYTE_DOT, HAS_INT16_DOT, HAS_MATRIX_DOT, RequantizationParams, vadd_pairs, vdot, vdot_via_int16,
    vload_bytes, vload_bytes_between, vload_bytes_part, vpack_quantized, vpermute_for_zip, vsplat_byte, vstore_bytes,
    vstore_bytes_part, vsum_int, vzip,
)

cdef enum:
    ROW_UNIT = 24  # A multiple of every tile height.
    BLOCK_ROWS = MAX_BLOCK_ROWS
    MIN_PANELS_PER_PACKING = 8
    MIN_MATRIX_DOT_K_GROUPS = 8  # Per segment. With fewer, rearranging the accumulators outweighs the saved products.
    # Divided by a block's row count, this prefetches slightly more than one panel.
    PANEL_PREFETCH_BYTES = 28 * BYTE_LANES


cdef struct QGemmJob:
    const QGemmArgs* args
    index_t row_block_count     # Per matrix of the batch.
    index_t column_block_count  # Per row block.
    index_t tasks


cdef void _compute_row_offsets(index_t* offsets, const QGemmArgs* args, index_t first, index_t rows) noexcept nogil:
    cdef index_t image_row = first // args.width, pixel = first - image_row * args.width
    cdef index_t image = image_row // args.height, start, count, i
    image_row -= image * args.height
    while rows > 0:
        start = image * args.image_stride + image_row * args.image_row_stride + pixel * args.pixel_stride
        count = min(rows, args.width - pixel)
        for i in range(count):
            offsets[i] = start + i * args.pixel_stride
        offsets, rows, pixel, image_row = offsets + count, rows - count, 0, image_row + 1
        if image_row == args.height:
            image_row, image = 0, image + 1


cdef inline void _accumulate_rows(vint* partial_sums, const QuantizedPanel* panel, index_t depth, index_t row,
                                  const int rows) noexcept nogil:
    """Compute for each row a vector whose lanes add up to the sum of the row's quantized values."""
    cdef vint ones = vsplat_byte(1)
    cdef index_t full_bytes = depth & -BYTE_LANES, segment, offset
    cdef const index_t* offsets = panel.row_offsets + row
    cdef const uint8_t* x
    cdef int i
    for i in range(rows):
        partial_sums[i] = vsplat_int(0)
    for segment in range(panel.segment_count):
        x, offset = panel.x + panel.segment_offsets[segment], 0
        while offset < full_bytes:
            for i in range(rows):
                partial_sums[i] = vdot_via_int16(partial_sums[i], vload_bytes(x + offset + offsets[i]), ones)
            offset += BYTE_LANES
        if full_bytes < depth:
            for i in range(rows):
                partial_sums[i] = vdot_via_int16(partial_sums[i],
                                                 vload_bytes_part(x + full_bytes + offsets[i], depth - full_bytes),
                                                 ones)


cdef void _sum_rows(int32_t* row_sums, const QuantizedPanel* panel, index_t depth, index_t rows,
                    int32_t correction) noexcept nogil:
    """Compute the row sums times `correction`. Batches of LANES rows share the horizontal reduction."""
    cdef vint[LANES] partial_sums
    cdef index_t row = 0
    while row + LANES <= rows:
        _accumulate_rows(partial_sums, panel, depth, row, LANES)
        vadd_pairs(partial_sums, LANES // 2)
        vadd_pairs(partial_sums, LANES // 4)
        vadd_pairs(partial_sums, LANES // 8)
        vadd_pairs(partial_sums, LANES // 16)
        vstore_bytes(row_sums + row, partial_sums[0] * vsplat_int(correction))
        row += LANES
    while row < rows:
        _accumulate_rows(partial_sums, panel, depth, row, 1)
        row_sums[row] = vsum_int(partial_sums[0]) * correction
        row += 1


cdef void _multiply_range(const QGemmArgs* args, index_t batch_index, index_t row, index_t end_row, index_t first,
                          index_t end, index_t thread) noexcept nogil:
    """Compute rows [row, end_row) and columns [first, end) of one matrix of the batch."""
    cdef index_t[BLOCK_ROWS] offsets
    cdef index_t[MAX_SMALL_K_GROUPS] k_offsets
    cdef int32_t[BLOCK_ROWS] row_sums, zero_points
    cdef float[BLOCK_ROWS] row_scales
    cdef index_t outer = batch_index // args.inner.size, inner = batch_index - outer * args.inner.size, rows, column
    cdef index_t done_rows, k, cached_offset_count = 0
    cdef index_t item_bytes = 1 if args.output_kind == OUTPUT_QUANTIZED else 4
    cdef index_t group_column = inner * args.inner.out_stride
    cdef const char* packed = args.packed + outer * args.outer.packed_stride + inner * args.inner.packed_stride
    cdef char* out = args.out + (outer * args.outer.out_stride + group_column) * item_bytes
    cdef const uint8_t* x = args.x + outer * args.outer.x_stride + inner * args.inner.x_stride
    cdef QuantizedPanel panel
    panel.x, panel.row_offsets = x, offsets
    init_panel(&panel, args)
    panel.row_sums = <int32_t*>row_sums if args.needs_row_sums else NULL
    panel.has_scaled_row_sums = args.uniform_correction != 0
    init_output(&panel, args, zero_points, row_scales)
    cdef bint uses_int16_blocks = HAS_INT16_DOT and args.int16_blocks.squared_norms != NULL
    cdef bint has_packed_tiles
    cdef PackedRows packed_rows
    cdef PackedTiles tiles
    if uses_int16_blocks:
        init_packed_rows(&packed_rows, &args.int16_blocks, batch_index, thread)
    cdef bint is_small_k = args.output_kind == OUTPUT_QUANTIZED and not args.needs_row_sums and args.zero_points == NULL
    is_small_k &= 0 < panel.k_group_count * panel.segment_count + args.max_extra_count <= MAX_SMALL_K_GROUPS
    if HAS_MATRIX_DOT and panel.k_group_count >= MIN_MATRIX_DOT_K_GROUPS and not args.is_k_interleaved:
        is_small_k = False
    if is_small_k:
        list_k_offsets(k_offsets, &panel, args)
    while row < end_row:
        rows = end_row - row if end_row - row <= BLOCK_ROWS else BLOCK_ROWS - 2 * ROW_UNIT
        if args.width < args.rows:
            _compute_row_offsets(offsets, args, row, rows)
        else:  # With a single image row, all blocks have the same relative offsets.
            panel.x = x + row * args.pixel_stride
            for k in range(cached_offset_count, rows):
                offsets[k] = k * args.pixel_stride
            cached_offset_count = max(cached_offset_count, rows)
        for k in range(rows, (rows + MAX_ROWS - 1) & -MAX_ROWS if args.is_k_interleaved else 0):
            offsets[k] = offsets[0]
        if args.needs_row_sums:
            _sum_rows(row_sums, &panel, args.depth, rows, args.uniform_correction if args.uniform_correction else 1)
        if args.output_kind != OUTPUT_QUANTIZED:
            broadcast_input_parameters(zero_points, row_scales, args, row, rows)
        has_packed_tiles = False
        if uses_int16_blocks:
            pack_input_rows(&packed_rows, &panel, rows)
        elif HAS_INT16_DOT and args.small_k_blocks.max_half_square_sum and rows >= PACKED_TILE_ROWS:
            start_packing_tiles(&tiles, &args.small_k_blocks, &panel, rows // PACKED_TILE_ROWS, thread)
            has_packed_tiles = pack_tiles(&tiles, panel.x, offsets, 0, rows & -PACKED_TILE_ROWS)
        column, panel.prefetch_stride = first, min(PANEL_PREFETCH_BYTES // rows, <index_t>BYTE_LANES)
        while column < end:
            select_panel(&panel, <index_t*>k_offsets if is_small_k else NULL, args, packed, inner, column)
            panel.out = out + row * args.out_stride + column * item_bytes
            panel.row = row
            panel.column = group_column + column
            if uses_int16_blocks and panel.columns > get_max_panel_width() - LANES:
                multiply_int16_blocks(&panel, &packed_rows, column)
                done_rows = rows
            elif has_packed_tiles and panel.columns == get_max_panel_width():
                done_rows = multiply_small_k_blocks(&panel, &tiles, k_offsets, rows)
            elif args.is_k_interleaved:
                done_rows = multiply_k_interleaved(&panel, k_offsets, rows)
            # Only `multiply_quantized_panel` exploits pair-safe K groups.
            elif is_small_k and not (HAS_INT16_DOT and panel.order and panel.order.pair_safe_count):
                done_rows = multiply_small_k(&panel, k_offsets, rows)
            else:
                done_rows = 0
            if done_rows < rows:
                multiply_quantized_panel(&panel, done_rows, rows)
            if args.output_kind == OUTPUT_FLOAT32:
                apply_fused_elementwise(panel.epilogue, row, rows, panel.column, panel.columns)
            column += args.panel_width
        row += rows


cdef void _run_task(const void* raw_args, index_t task, index_t thread) noexcept nogil:
    cdef const QGemmJob* job = <const QGemmJob*>raw_args
    cdef const QGemmArgs* args = job.args
    cdef index_t items_per_matrix = job.row_block_count * job.column_block_count
    cdef index_t item_count = args.outer.size * args.inner.size * items_per_matrix, item, row_block, column_block
    cdef index_t row_unit_count = (args.rows + ROW_UNIT - 1) // ROW_UNIT
    cdef index_t panel_count = (args.columns + args.panel_width - 1) // args.panel_width
    for item in range(get_task_start(item_count, task, job.tasks), get_task_start(item_count, task + 1, job.tasks)):
        row_block = item % items_per_matrix // job.column_block_count
        column_block = item % job.column_block_count
        _multiply_range(
            args, item // items_per_matrix,
            ROW_UNIT * get_task_start(row_unit_count, row_block, job.row_block_count),
            min(ROW_UNIT * get_task_start(row_unit_count, row_block + 1, job.row_block_count), args.rows),
            args.panel_width * get_task_start(panel_count, column_block, job.column_block_count),
            min(args.panel_width * get_task_start(panel_count, column_block + 1, job.column_block_count), args.columns),
            thread,
        )


cdef api int qgemm(const QGemmArgs* args, Context* context) noexcept nogil:
    """Compute an 8-bit GEMM or convolution with 8-bit, int32 or float32 output; the general quantized kernel."""
    cdef index_t batch_size = args.outer.size * args.inner.size, batch_index, row_unit_count, panel_count
    cdef index_t tasks_per_matrix
    cdef index_t work = (batch_size * max(args.rows, 3) * (args.columns + LANES - 1)
                         * (args.depth * args.segment_count + 12))
    cdef QGemmJob job = QGemmJob(args, 1, 1, count_tasks(context, work, work // (LANES * (28 if HAS_BYTE_DOT else 8))))
    if not args.rows or not args.columns or not batch_size:
        return OK
    if job.tasks == 1:
        for batch_index in range(batch_size):
            _multiply_range(args, batch_index, 0, args.rows, 0, args.columns, 0)
        return OK
    # Partition the larger operand, so that each thread reads a part of it and all of the smaller one.
    row_unit_count = (args.rows + ROW_UNIT - 1) // ROW_UNIT
    panel_count = (args.columns + args.panel_width - 1) // args.panel_width
    tasks_per_matrix = (job.tasks + batch_size - 1) // batch_size
    if args.rows >= args.columns or panel_count < 2 * context.thread_count <= row_unit_count:
        job.row_block_count = min(tasks_per_matrix, row_unit_count)
    elif HAS_INT16_DOT and args.int16_blocks.squared_norms:
        # Each column block packs its rows again, so it is wide unless that would leave threads idle.
        job.column_block_count = max(panel_count // MIN_PANELS_PER_PACKING, context.thread_count // row_unit_count + 1)
        job.column_block_count = min(job.column_block_count, tasks_per_matrix, panel_count)
        job.row_block_count = min(tasks_per_matrix // job.column_block_count, row_unit_count)
    else:
        job.column_block_count = min(tasks_per_matrix, panel_count)
    job.tasks = min(job.tasks, batch_size * job.row_block_count * job.column_block_count)
    parallel_for(context, _run_task, &job, job.tasks)
    return OK


cdef struct QGemmSmallNArgs:
    const uint8_t* x
    index_t sign_flip
    index_t rows
    index_t row_stride
    index_t depth          # At least one.
    const int8_t* weights  # Column-major, with K padded to whole vectors.
    index_t columns
    const int32_t* biases
    const float* scales
    char* out
    RequantizationParams requantization


cdef api int qgemm_small_n(const QGemmSmallNArgs* args, Context* context) noexcept nogil:
    """Compute a requantized GEMM as one dot product per output; chosen for large K when N is at most one vector."""
    cdef index_t full_bytes = (args.depth - 1) & -BYTE_LANES, row, column, offset
    cdef vint sign_flip = vsplat_byte(args.sign_flip), accumulators, other_accumulators, rounded, quantized
    cdef const uint8_t* x
    cdef const int8_t* weights
    for row in range(args.rows):
        x, weights = args.x + row * args.row_stride, args.weights
        for column in range(args.columns):
            other_accumulators, offset = vsplat_int(0), 0
            accumulators = vdot(other_accumulators,
                                vload_bytes_part(x + full_bytes, args.depth - full_bytes) ^ sign_flip,
                                vload_bytes(weights + full_bytes))
            while offset < full_bytes:
                accumulators, other_accumulators = other_accumulators, vdot(
                    accumulators, vload_bytes(x + offset) ^ sign_flip, vload_bytes(weights + offset)
                )
                offset += BYTE_LANES
            accumulators = vsplat_int(vsum_int(accumulators + other_accumulators) + args.biases[column])
            rounded = vround_to_int(vto_float(accumulators) * vsplat(args.scales[column]))
            quantized = vpack_quantized(rounded, rounded, rounded, rounded, &args.requantization)
            vstore_bytes_part(args.out + row * args.columns + column, quantized, 1)
            weights += full_bytes + BYTE_LANES
    return OK


cdef struct QGemmPackArgs:
    const uint8_t* weights
    index_t sign_flip     # 128 for uint8 weights, else 0.
    index_t depth
    index_t columns
    index_t depth_stride  # Either `depth_stride` or `column_stride` is 1.
    index_t column_stride
    const int32_t* zero_point
    index_t x_zero_point  # In the uint8 domain; 1 if it is known only at run time.
    double scale
    char* packed
    index_t matrix_bytes
    index_t inner_size
    index_t inner_stride
    index_t outer_size
    index_t outer_stride
    Int16BlockParams int16_blocks  # Its arrays are outputs.


cdef inline void _pack_k_group(vint* k_group, const QGemmPackArgs* args, const uint8_t* weights, index_t depth,
                               index_t columns) noexcept nogil:
    """Pack up to four rows of a panel as int8, with zeros beyond `depth` and `columns`."""
    cdef vint sign_flip = vsplat_byte(args.sign_flip)
    cdef vint[4] rows
    cdef index_t i, k
    if args.column_stride == 1:
        for i in range(4):
            rows[i] = vload_bytes_between(weights + i * args.depth_stride, 0, columns * (i < depth), sign_flip)
            rows[i] = vpermute_for_zip(rows[i] ^ sign_flip)
        vzip(k_group, rows[0], rows[1], rows[2], rows[3])
        return
    for i in range(4):
        k_group[i] = sign_flip
    if depth >= 4:
        for i in range(columns):
            (<int32_t*>k_group)[i] = (<const int32_t*>(weights + i * args.column_stride))[0]
    else:
        for i in range(columns):
            for k in range(depth):
                (<uint8_t*>k_group)[4 * i + k] = weights[i * args.column_stride + k]
    for i in range(4):
        k_group[i] = k_group[i] ^ sign_flip


cdef inline void _pack_panel(const QGemmPackArgs* args, index_t index) noexcept nogil:
    cdef index_t width = get_max_panel_width(), panel_count = (args.columns + width - 1) // width
    cdef index_t k_group_count = (args.depth + 3) >> 2
    cdef index_t batch_index = index // panel_count, column = index % panel_count * width
    cdef index_t columns = min(args.columns - column, width)
    cdef index_t vectors = (columns + LANES - 1) // LANES, row_bytes = vectors * BYTE_LANES, k, j
    cdef index_t offset = (batch_index // args.inner_size * args.outer_stride
                           + batch_index % args.inner_size * args.inner_stride)
    cdef const uint8_t* weights = args.weights + offset + column * args.column_stride
    cdef char* packed = args.packed + batch_index * args.matrix_bytes + column * 4 * (HEADER_ROWS + k_group_count)
    cdef int32_t zero_point = args.zero_point[0] - args.sign_flip
    cdef vint[4] k_group, column_sums, complement_corrections
    for j in range(4):
        column_sums[j], complement_corrections[j] = vsplat_int(-zero_point * args.depth), vsplat_int(0)
    for k in range(k_group_count):
        _pack_k_group(k_group, args, weights + 4 * k * args.depth_stride, args.depth - 4 * k, columns)
        for j in range(4):
            if j < vectors:
                vstore_bytes(packed + (HEADER_ROWS + k) * row_bytes + j * BYTE_LANES, k_group[j])
                column_sums[j] = vdot_via_int16(column_sums[j], vsplat_byte(1), k_group[j])
                if HAS_COMPLEMENT_ROW:
                    complement_corrections[j] = vdot_via_int16(complement_corrections[j], vcomplement_masks(k_group[j]),
                                                               k_group[j])
    for j in range(vectors):
        vstore_bytes(packed + BIAS_ROW * row_bytes + j * BYTE_LANES, column_sums[j] * vsplat_int(-args.x_zero_point))
        vstore_bytes(packed + CORRECTION_ROW * row_bytes + j * BYTE_LANES, vsplat_int(-zero_point))
        vstore(<float*>(packed + SCALE_ROW * row_bytes) + j * LANES, vsplat(<float>args.scale))
        if HAS_COMPLEMENT_ROW:
            vstore_bytes(packed + COMPLEMENT_ROW * row_bytes + j * BYTE_LANES, complement_corrections[j])


cdef void _pack_panels(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef index_t index
    for index in range(first, end):
        _pack_panel(<const QGemmPackArgs*>raw_args, index)


cdef void _prepare_matrices(const void* raw_args, index_t first, index_t end, index_t thread) noexcept nogil:
    cdef const QGemmPackArgs* args = <const QGemmPackArgs*>raw_args
    cdef const Int16BlockParams* params = &args.int16_blocks
    cdef index_t width = get_max_panel_width(), k_group_count = (args.depth + 3) >> 2, index
    for index in range(first, end):
        prepare_panels(args.packed + index * args.matrix_bytes, (args.columns + LANES - 1) // width,
                       4 * width * (HEADER_ROWS + k_group_count), k_group_count,
                       <float*>params.squared_norms + index * params.batch_stride,
                       <int32_t*>params.column_sums + index * params.batch_stride if params.column_sums else NULL)


cdef api int qgemm_pack_weights(const QGemmPackArgs* args, Context* context) noexcept nogil:
    """Pack 8-bit weights into panels for `qgemm` at run time; chosen when they are not one constant matrix."""
    cdef index_t batch_size = args.outer_size * args.inner_size
    cdef index_t panel_count = (args.columns + get_max_panel_width() - 1) // get_max_panel_width()
    cdef index_t nanoseconds = batch_size * args.columns * args.depth // 10
    parallelize_range(context, _pack_panels, args, batch_size * panel_count, nanoseconds)
    if HAS_INT16_DOT and args.int16_blocks.squared_norms:
        parallelize_range(context, _prepare_matrices, args, batch_size, nanoseconds)
    return OK
