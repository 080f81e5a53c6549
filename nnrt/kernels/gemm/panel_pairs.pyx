"""The float32 product of two rows with two panels at a time. Results equal `multiply_panel`'s.

Two rows by one panel of two vectors have too few accumulators to hide the latency of a multiply-add.
"""

from nnrt.kernels.gemm.epilogue cimport bind_epilogue
from nnrt.kernels.gemm.microkernel cimport add_outer_product, apply_panel_epilogue, init_accumulators
from nnrt.kernels.simd.vector cimport LANES, prefetch, vfloat, vload, vmaterialize

cdef enum:
    PANEL_WIDTH = 2 * LANES
    PREFETCH_DISTANCE = 256  # In floats.


cdef inline void _multiply_pair(const Panel* panel, const float* weights, index_t panel_size) noexcept nogil:
    cdef vfloat[8] accumulators
    cdef vfloat[4] loaded
    cdef const float* a[2]
    cdef index_t segment, offset, _
    cdef int i, j
    for i in range(2):
        a[i] = panel.a + (panel.row_offsets[i] if panel.row_offsets else i * panel.a_row_stride)
    init_accumulators(accumulators, panel.bias, 2, 4)
    for segment in range(panel.segment_count):
        offset = panel.segment_offsets[segment] if panel.segment_offsets else 0
        for _ in range(panel.depth):
            for i in range(2):
                prefetch(weights + i * panel_size + PREFETCH_DISTANCE)
                for j in range(2):
                    loaded[2 * i + j] = vmaterialize(vload(weights + i * panel_size + j * LANES))
            add_outer_product(accumulators, a, offset, loaded, 2, 4)
            weights, offset = weights + PANEL_WIDTH, offset + panel.a_depth_stride
    apply_panel_epilogue(accumulators, panel, 0, 2, 4)


cdef index_t multiply_panel_pairs(const Panel* panel, const Epilogue* epilogue, index_t row, index_t column,
                                  index_t column_count, index_t panel_width) noexcept nogil:
    cdef index_t depth = panel.segment_count * panel.depth, done_count = 0
    cdef Panel pair = panel[0]
    pair.column_count = 2 * PANEL_WIDTH
    while panel_width == PANEL_WIDTH and done_count + 2 * PANEL_WIDTH <= column_count:
        bind_epilogue(&pair, epilogue, row, column + done_count)
        _multiply_pair(&pair, panel.weights + done_count * depth, depth * PANEL_WIDTH)
        done_count += 2 * PANEL_WIDTH
    return done_count
