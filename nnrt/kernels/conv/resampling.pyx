"""float32 resampling by tables of input positions and weights: along one axis, or bilinearly in one pass."""

from nnrt.kernels.abi cimport OK, Context, count_tasks, get_task_start, index_t, parallel_for, report_index_error
from nnrt.kernels.conv.window cimport OutputBlock, WindowParams, get_input_row, load_lanes, store_lanes
from nnrt.kernels.simd.vector cimport LANES, vfloat, vlane, vsplat


cdef inline void _blend_floats(float* out, const float* a, const float* b, const float* weights,
                               index_t count) noexcept nogil:
    cdef vfloat first = vsplat(weights[0]), second = vsplat(weights[1])
    while count >= LANES:
        store_lanes(out, load_lanes(a, LANES) * first + load_lanes(b, LANES) * second, LANES)
        out, a, b, count = out + LANES, a + LANES, b + LANES, count - LANES
    if count:
        store_lanes(out, load_lanes(a, count) * first + load_lanes(b, count) * second, count)


cdef inline void _blend_columns(const WindowParams* params, const OutputBlock* block, float* out,
                                const float* blended_row, index_t channels) noexcept nogil:
    cdef const index_t* columns = <const index_t*>params.tables[2]
    cdef const float* weights = <const float*>params.tables[3]
    cdef index_t column
    for column in range(block.column, block.column + block.column_count):
        _blend_floats(
            out, blended_row + columns[2 * column] * channels, blended_row + columns[2 * column + 1] * channels,
            weights + 2 * column, channels,
        )
        out += channels


cdef void resample_bilinear(const WindowParams* params, const OutputBlock* block) noexcept nogil:
    """Compute a block from a dense input. `params.tables` holds row indices, row weights, column indices and weights.

    Each table has two entries per output. The planner guarantees that the indices are in range.
    """
    cdef const index_t* rows = <const index_t*>params.tables[0]
    cdef const float* row_weights = <const float*>params.tables[1]
    cdef index_t channels = params.channels, row
    cdef float* blended_row = <float*>block.scratch
    cdef float* out = block.epilogue.out + block.first_position * channels
    for row in range(block.row, block.row + block.row_count):
        _blend_floats(
            blended_row, get_input_row(params, block, rows[2 * row]), get_input_row(params, block, rows[2 * row + 1]),
            row_weights + 2 * row, params.columns.input_size * channels,
        )
        if channels == 16:  # Common in a decoder's last layers, where the channel loop's overhead would dominate.
            _blend_columns(params, block, out, blended_row, 16)
        else:
            _blend_columns(params, block, out, blended_row, channels)
        out += block.column_count * channels


cdef struct ResampleArguments:
    const float* x  # (outer, input_size, inner)
    const index_t* positions  # (output_size, taps), like `weights`.
    const float* weights
    float* out
    index_t outer
    index_t input_size
    index_t inner
    index_t output_size
    index_t taps

cdef struct ResamplePartition:
    const ResampleArguments* arguments
    index_t tasks


cdef inline void _resample_vectors(const ResampleArguments* args, const float* x, index_t output_index, float* out,
                                   const int vector_count, index_t lanes) noexcept nogil:
    cdef vfloat[4] accumulators
    cdef const float* source
    cdef index_t tap
    cdef int i
    for i in range(vector_count):
        accumulators[i] = vsplat(0)
    for tap in range(output_index * args.taps, (output_index + 1) * args.taps):
        source = x + (args.positions[tap] + (args.input_size if args.positions[tap] < 0 else 0)) * args.inner
        if args.weights[tap] != 0:  # Antialiasing pads its taps with zeros, which must not turn an infinity into NaN.
            for i in range(vector_count):
                accumulators[i] = accumulators[i] + load_lanes(source + i * LANES, lanes) * vsplat(args.weights[tap])
    if lanes < 4:  # A masked store is slower than three scalar ones.
        for i in range(3):
            if i < lanes:
                out[i] = vlane(accumulators[0], i)
        return
    for i in range(vector_count):
        store_lanes(out + i * LANES, accumulators[i], lanes)


cdef void _run_task(const void* arguments, index_t task, index_t thread) noexcept nogil:
    cdef const ResamplePartition* partition = <const ResamplePartition*>arguments
    cdef ResampleArguments args = partition.arguments[0]
    cdef index_t start = get_task_start(args.outer * args.output_size, task, partition.tasks)
    cdef index_t output_index = start % args.output_size
    cdef index_t slice_index, offset
    cdef float* out
    cdef const float* x = args.x + start // args.output_size * args.input_size * args.inner
    for slice_index in range(start, get_task_start(args.outer * args.output_size, task + 1, partition.tasks)):
        offset = 0
        out = args.out + slice_index * args.inner
        while offset + 4 * LANES <= args.inner:
            _resample_vectors(&args, x + offset, output_index, out + offset, 4, LANES)
            offset += 4 * LANES
        while offset + LANES <= args.inner:
            _resample_vectors(&args, x + offset, output_index, out + offset, 1, LANES)
            offset += LANES
        if offset < args.inner:
            _resample_vectors(&args, x + offset, output_index, out + offset, 1, args.inner - offset)
        output_index += 1
        if output_index == args.output_size:
            output_index, x = 0, x + args.input_size * args.inner


cdef api int resample_axis(const ResampleArguments* args, Context* context) noexcept nogil:
    """float32 weighted sum of gathered positions along one axis; chosen for any resampling not fused as bilinear."""
    cdef index_t slice_count = args.outer * args.output_size, tap
    for tap in range(args.output_size * args.taps):
        if not -args.input_size <= args.positions[tap] < args.input_size:
            return report_index_error(context, args.positions[tap], args.input_size)
    cdef ResamplePartition partition = ResamplePartition(
        args, count_tasks(context, slice_count, slice_count * args.taps * (1 + args.inner // LANES) // 2),
    )
    if slice_count and args.inner:
        parallel_for(context, _run_task, &partition, partition.tasks)
    return OK
