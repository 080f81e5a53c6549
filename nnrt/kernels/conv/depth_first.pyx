"""Depth-first execution of several windowed operations, a few rows at a time, so that intermediates stay in cache.

Only the last stage writes a full tensor. Every other stage writes its latest rows to a per-thread ring buffer, which
devices/cpu/convolution/depth_first_fusion.py sizes. The output does not depend on the thread count.
"""

from libc.string cimport memcpy

from nnrt.kernels.abi cimport OK, Context, count_min_tasks, count_tasks, index_t
from nnrt.kernels.elementwise.fused cimport Instruction
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.conv.window cimport OutputBlock, WindowParams, get_window_start
from nnrt.kernels.conv.dispatch cimport compute_block
from nnrt.kernels.ranges cimport run_range_tasks


cdef enum:
    MAX_STAGES = 12
    MAX_PATCHES = 16


# An epilogue field that holds the address of a stage's output, and is redirected to that stage's ring buffer.
cdef struct AddressPatch:
    index_t field_index  # In 8-byte units from the start of the epilogue.
    index_t stage

cdef struct Stage:
    index_t params_index  # The offset of its WindowParams in the packed arguments, in 8-byte units.
    index_t source_stage  # The stage that produces its input, or -1.
    index_t ring_offset   # The byte offset of its ring buffer in the thread's scratch.
    index_t ring_mask     # The ring buffer's row count, a power of two, minus 1.
    index_t wrap_mask     # The mask of the smallest ring buffer that a block must not wrap around.
    index_t patch_count
    AddressPatch patches[MAX_PATCHES]

cdef struct DepthFirstArguments:
    index_t images
    char* scratch
    index_t scratch_bytes   # Per thread: the stages' shared scratch, then the ring buffers.
    index_t iteration_rows  # The output rows of the last stage per iteration.
    index_t warmup_rows  # How many rows of the last stage earlier the first iteration starts, to fill the ring buffers.
    index_t stage_count
    Stage stages[1]

cdef struct EpilogueCopy:
    Epilogue epilogue
    Instruction more_instructions[MAX_PATCHES]

LIMITS = {
    "stages": MAX_STAGES,
    "patches": MAX_PATCHES,
    "header_length": (sizeof(DepthFirstArguments) - sizeof(Stage)) // sizeof(index_t),
    "stage_length": sizeof(Stage) // sizeof(index_t),
}


cdef inline const WindowParams* _get_stage_params(const DepthFirstArguments* args, index_t stage) noexcept nogil:
    return <const WindowParams*>(<const index_t*>args + args.stages[stage].params_index)


cdef inline void _compute_required_rows(const DepthFirstArguments* args, index_t row, bint is_end,
                                        index_t* rows) noexcept nogil:
    """Set `rows` to the first row (or the end row, if `is_end`) of each stage that `row` of the last stage needs.

    A result may lie in the padding.
    """
    cdef const Stage* stage
    cdef const WindowParams* params
    cdef index_t index, patch, producer, required_row
    for index in range(args.stage_count):
        rows[index] = -(<index_t>1 << 62) if is_end else <index_t>1 << 62
    rows[args.stage_count - 1] = row
    for index in range(args.stage_count - 1, 0, -1):
        stage, params = &args.stages[index], _get_stage_params(args, index)
        for patch in range(-1, stage.patch_count):
            producer, required_row = stage.source_stage if patch < 0 else stage.patches[patch].stage, rows[index]
            if patch < 0:
                required_row = get_window_start(&params.rows, required_row - is_end)
                required_row += (params.rows.taps - 1) * params.rows.dilation + 1 if is_end else 0
            if producer >= 0:
                rows[producer] = max(rows[producer], required_row) if is_end else min(rows[producer], required_row)


cdef void _run_rows(const DepthFirstArguments* args, index_t index, index_t image, index_t row, index_t end,
                    char* scratch) noexcept nogil:
    cdef const Stage* stage = &args.stages[index]
    cdef const Stage* producer
    cdef const WindowParams* params = _get_stage_params(args, index)
    cdef EpilogueCopy copy
    cdef index_t width = params.columns.output_size, patch, shift
    cdef OutputBlock block = OutputBlock(
        row, 0, 0, 0, 0, params.x + image * params.image_stride, -1, &copy.epilogue, scratch, 0,
        params.epilogue.column_count,
    )
    memcpy(&copy, &params.epilogue, sizeof(Epilogue) + (params.epilogue.instruction_count - 1) * sizeof(Instruction))
    if stage.source_stage >= 0:
        block.x = <const float*>(scratch + args.stages[stage.source_stage].ring_offset)
        block.ring_mask = args.stages[stage.source_stage].ring_mask
    while block.row < end:
        block.row_count = min(params.rows.block_size, end - block.row, (block.row | stage.wrap_mask) + 1 - block.row)
        # Offset each address so that the block's position in a full tensor maps to its position in the ring buffer.
        for patch in range(stage.patch_count):
            producer = &args.stages[stage.patches[patch].stage]
            shift = (block.row & producer.ring_mask) - block.row - image * params.rows.output_size
            shift *= width * _get_stage_params(args, stage.patches[patch].stage).epilogue.column_count
            shift *= <index_t>sizeof(float)
            (<index_t*>&copy)[stage.patches[patch].field_index] = <index_t>scratch + producer.ring_offset + shift
        block.column = 0
        while block.column < width:
            block.column_count = min(params.columns.block_size, width - block.column)
            block.first_position = (image * params.rows.output_size + block.row) * width + block.column
            compute_block(params, &block)
            block.column += block.column_count
        block.row += block.row_count


cdef void _run_image_rows(const DepthFirstArguments* args, index_t image, index_t start, index_t end,
                          char* scratch) noexcept nogil:
    cdef index_t[MAX_STAGES] computed_end, required_end
    cdef index_t row = start - args.warmup_rows, index
    _compute_required_rows(args, start, False, computed_end)
    while row < end:
        row = min(row + args.iteration_rows, end)
        _compute_required_rows(args, row, True, required_end)
        for index in range(args.stage_count):
            computed_end[index], required_end[index] = (
                max(computed_end[index], 0), min(required_end[index], _get_stage_params(args, index).rows.output_size)
            )
            if computed_end[index] < required_end[index]:
                _run_rows(args, index, image, computed_end[index], required_end[index], scratch)
                computed_end[index] = required_end[index]


cdef void _run_row_range(const void* arguments, index_t start, index_t end, index_t thread) noexcept nogil:
    cdef const DepthFirstArguments* args = <const DepthFirstArguments*>arguments
    cdef index_t rows = _get_stage_params(args, args.stage_count - 1).rows.output_size, image
    while start < end:
        image = start // rows
        _run_image_rows(
            args, image, start - image * rows, min(end - image * rows, rows),
            args.scratch + thread * args.scratch_bytes,
        )
        start = (image + 1) * rows


cdef api int conv_depth_first(const DepthFirstArguments* args, Context* context) noexcept nogil:
    """Fused convolutions, pools and elementwise stages over ring buffers; chosen for intermediates too large for L2."""
    cdef const WindowParams* params = _get_stage_params(args, args.stage_count - 1)
    cdef index_t rows = args.images * params.rows.output_size, nanoseconds = 0, index
    if rows == 0 or params.columns.output_size == 0:
        return OK
    for index in range(args.stage_count):
        params = _get_stage_params(args, index)
        nanoseconds += (
            args.images * params.rows.output_size * params.columns.output_size * params.position_picoseconds // 1000
        )
    # The halo rows at each task boundary within an image are computed twice.
    cdef index_t threads = context.thread_count
    cdef index_t task_total = count_tasks(
        context, min(rows, max(rows // (16 * args.warmup_rows + 16), threads)), nanoseconds,
    )
    if task_total > threads:
        task_total -= task_total % threads
    if 1 < threads == task_total and count_min_tasks(nanoseconds) <= threads:  # Too few tasks for dynamic balancing.
        context.run_balanced_ranges(context, _run_row_range, args, rows)
    else:
        run_range_tasks(context, _run_row_range, args, rows, task_total)
    return OK
