# The arguments of the quantized GEMM, and the selection of its packed weight panels.

from libc.stdint cimport int32_t, uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.quantized.int16_blocks cimport Int16BlockParams
from nnrt.kernels.quantized.microkernel cimport HEADER_ROWS, QuantizedPanel, KGroupOrder
from nnrt.kernels.quantized.small_k_blocks cimport SmallKBlockParams
from nnrt.kernels.simd.integer cimport HAS_INT16_DOT, RequantizationParams


# An axis of independent GEMMs: the groups of a convolution, or a batch axis.
cdef struct QGemmBatchAxis:
    index_t size
    index_t x_stride
    index_t packed_stride
    index_t out_stride  # In elements. Groups are adjacent in a row, so for them this is also a column offset.

cdef struct QGemmArgs:
    const uint8_t* x            # Quantized values, as uint8.
    index_t rows                # M of each GEMM: images * height * width output pixels.
    index_t width
    index_t height
    index_t pixel_stride
    index_t image_row_stride
    index_t image_stride
    index_t depth               # K of each contiguous segment. Up to three more bytes are read.
    index_t segment_count
    index_t is_k_interleaved    # See `multiply_k_interleaved` in small_k.pxd.
    index_t max_extra_count     # The number of extra K groups that each packed panel reserves.
    # Panel i's extra offsets are segment_offsets[extra_starts[i]:extra_starts[i + 1]]; or NULL.
    const index_t* extra_starts
    const index_t* orders       # One KGroupOrder per panel, with an offset for each packed K group; or NULL.
    Int16BlockParams int16_blocks
    SmallKBlockParams small_k_blocks
    const char* packed
    index_t columns
    index_t panel_width
    index_t needs_row_sums
    index_t uniform_correction  # The zero-point correction if all columns share it, else 0.
    const int32_t* zero_points  # Input zero points; NULL if they are folded into the biases.
    index_t zero_point_shift    # The constant that was added to convert the input to uint8.
    const float* scales         # Input scales, or NULL.
    index_t parameter_rows      # The number of rows per input zero point and scale.
    QGemmBatchAxis inner
    QGemmBatchAxis outer
    index_t output_kind
    char* out
    index_t out_stride
    RequantizationParams requantization
    index_t epilogue_index      # The Epilogue struct starts at this index of `segment_offsets`.
    index_t segment_offsets[1]


cdef inline void init_panel(QuantizedPanel* panel, const QGemmArgs* args) noexcept nogil:
    panel.k_group_count = (args.depth + 3) >> (2 + args.is_k_interleaved)
    panel.segment_count = args.segment_count if args.depth else 0
    panel.segment_offsets = args.segment_offsets
    panel.extra_count = 0


cdef inline void init_output(QuantizedPanel* panel, const QGemmArgs* args, const int32_t* zero_points,
                             const float* row_scales) noexcept nogil:
    """Describe the output in `panel`. `broadcast_input_parameters` fills `zero_points` and `row_scales`."""
    panel.zero_points = zero_points if args.zero_points else NULL
    panel.output_kind = args.output_kind
    panel.out_stride = args.out_stride
    panel.requantization = &args.requantization
    panel.row_scales = row_scales
    panel.epilogue = <const Epilogue*>&args.segment_offsets[args.epilogue_index]


cdef inline void broadcast_input_parameters(int32_t* zero_points, float* scales, const QGemmArgs* args,
                                            index_t first, index_t rows) noexcept nogil:
    cdef index_t index = first // args.parameter_rows, remaining = (index + 1) * args.parameter_rows - first, i
    for i in range(rows):
        if not remaining:
            index, remaining = index + 1, args.parameter_rows
        zero_points[i] = args.zero_points[index] + args.zero_point_shift if args.zero_points else 0
        scales[i] = args.scales[index] if args.scales else 1
        remaining -= 1


cdef inline void list_k_offsets(index_t* k_offsets, const QuantizedPanel* panel, const QGemmArgs* args) noexcept nogil:
    """Write the byte offset within an input row of each K group to `k_offsets`."""
    cdef index_t segment, k
    for segment in range(panel.segment_count):
        for k in range(panel.k_group_count):
            k_offsets[segment * panel.k_group_count + k] = (panel.segment_offsets[segment]
                                                            + (k << 2 + args.is_k_interleaved))


cdef inline index_t _get_panel_index(const QGemmArgs* args, index_t group, index_t column) noexcept nogil:
    return group * ((args.columns - 1) // args.panel_width + 1) + column // args.panel_width


cdef inline void select_panel(QuantizedPanel* panel, index_t* k_offsets, const QGemmArgs* args, const char* packed,
                              index_t group, index_t column) noexcept nogil:
    """Point `panel` at the weights for `column`. Append its extra offsets to `k_offsets`, unless that is NULL."""
    cdef index_t k_group_count = panel.k_group_count * panel.segment_count, k
    cdef const index_t* extra_starts
    panel.packed = packed + column * 4 * (HEADER_ROWS + k_group_count + args.max_extra_count)
    panel.columns = min(args.columns - column, args.panel_width)
    panel.order = NULL
    if HAS_INT16_DOT and args.orders:
        panel.order = <const KGroupOrder*>(
            args.orders + _get_panel_index(args, group, column) * (2 + k_group_count + args.max_extra_count)
        )
    if args.extra_starts:
        extra_starts = args.extra_starts + _get_panel_index(args, group, column)
        panel.extra_offsets = args.segment_offsets + extra_starts[0]
        panel.extra_count = extra_starts[1] - extra_starts[0]
        for k in range(panel.extra_count if k_offsets else 0):
            k_offsets[k_group_count + k] = panel.extra_offsets[k]
    panel.has_corrections = panel.extra_count != 0 or args.needs_row_sums != 0 or args.zero_points != NULL
