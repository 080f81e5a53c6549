"""Instantiates the float32 GEMM microkernel of microkernel.pxd for every tile size, and dispatches on M and N."""

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.vector cimport LANES, REGISTERS, vfloat

PANEL_VECTORS = get_panel_width() // LANES

cdef enum:
    # A panel with a larger K is accumulated in blocks, which bounds the rounding error.
    MAX_UNBLOCKED_DEPTH = 2048
    SUM_BLOCK_DEPTH = 512


cdef inline void _multiply_tile(const Panel* panel, index_t row, index_t prefetch_stride, const int row_count,
                                const int vector_count) noexcept nogil:
    cdef vfloat[MAX_ACCUMULATORS] accumulators
    cdef const float* a[MAX_ROWS]
    cdef const float* weights = panel.weights
    cdef const char* prefetch_address = (
        panel.prefetch_address + row // row_count * panel.segment_count * panel.depth * prefetch_stride
        if prefetch_stride else <const char*>weights
    )
    cdef index_t segment
    cdef int i
    if panel.row_offsets:
        for i in range(row_count):
            a[i] = panel.a + panel.row_offsets[row + i]
    else:
        for i in range(row_count):
            a[i] = panel.a + (row + i) * panel.a_row_stride
    init_accumulators(accumulators, panel.bias, row_count, vector_count)
    for segment in range(panel.segment_count):
        weights = accumulate_segment(
            accumulators, a, panel.segment_offsets[segment] if panel.segment_offsets else 0, panel.a_depth_stride,
            panel.depth, weights, panel.weight_stride, prefetch_address + segment * panel.depth * prefetch_stride,
            prefetch_stride, row_count, vector_count,
        )
    apply_panel_epilogue(accumulators, panel, row, row_count, vector_count)


cdef inline void _multiply_rows(const Panel* panel, index_t row_count, const int vector_count) noexcept nogil:
    cdef int tile_row_count = get_tile_row_count(vector_count)
    cdef index_t row = 0, prefetch_stride = 0, remaining_rows
    if panel.prefetch_bytes and row_count >= tile_row_count and panel.depth:
        prefetch_stride = min(
            panel.prefetch_bytes // (row_count // tile_row_count * panel.segment_count * panel.depth) + 1, 64
        )
    # A tile of up to three rows is latency-bound, so such a remainder and the last full tiles become smaller tiles.
    cdef index_t full_row_count = row_count - row_count % tile_row_count
    if tile_row_count == 6 and row_count % 6 == 1 and row_count >= 13:
        full_row_count -= 12
    elif 0 < row_count % tile_row_count <= 2 + (tile_row_count == 6):
        full_row_count -= tile_row_count
    while row < full_row_count:
        _multiply_tile(panel, row, prefetch_stride, tile_row_count, vector_count)
        row += tile_row_count
    while row < row_count:
        remaining_rows = row_count - row
        if tile_row_count == 6 and remaining_rows & 3 == 1 and remaining_rows > 1:
            _multiply_tile(panel, row, 0, 5, vector_count)
            row += 5
        elif tile_row_count > 4 and remaining_rows >= 4 and remaining_rows != 5:
            _multiply_tile(panel, row, 0, 4, vector_count)
            row += 4
        elif remaining_rows >= 3:
            _multiply_tile(panel, row, 0, 3, vector_count)
            row += 3
        elif remaining_rows == 2:
            _multiply_tile(panel, row, 0, 2, vector_count)
            row += 2
        else:
            _multiply_tile(panel, row, 0, 1, vector_count)
            row += 1


cdef void _multiply_in_blocks(const Panel* panel, index_t row_count) noexcept nogil:
    """Multiply in K blocks, each a part of one segment or several whole segments, accumulating in the output."""
    cdef index_t block_segment_count = max(SUM_BLOCK_DEPTH // panel.depth, 1), segment = 0, k = 0, start
    cdef index_t prefetch_bytes_per_k = panel.prefetch_bytes // (panel.segment_count * panel.depth)
    cdef Panel block
    while segment < panel.segment_count:
        block, start = panel[0], segment * panel.depth + k
        block.segment_count = min(block_segment_count, panel.segment_count - segment)
        block.depth = min(<index_t>SUM_BLOCK_DEPTH, panel.depth - k)
        block.a, block.weights = panel.a + k * panel.a_depth_stride, panel.weights + start * panel.weight_stride
        block.segment_offsets = panel.segment_offsets + segment if panel.segment_offsets else NULL
        block.prefetch_address = panel.prefetch_address + start * prefetch_bytes_per_k
        block.prefetch_bytes = block.segment_count * block.depth * prefetch_bytes_per_k
        k += block.depth
        if k == panel.depth:
            segment, k = segment + block.segment_count, 0
        configure_depth_block(&block, start == 0, segment == panel.segment_count)
        multiply_panel(&block, row_count)


cdef void multiply_panel(const Panel* panel, index_t row_count) noexcept nogil:
    if panel.segment_count * panel.depth > MAX_UNBLOCKED_DEPTH:
        _multiply_in_blocks(panel, row_count)
    elif REGISTERS >= 32 and panel.column_count > 3 * LANES:
        _multiply_rows(panel, row_count, 4)
    elif panel.column_count > 2 * LANES:
        _multiply_rows(panel, row_count, 3)
    elif panel.column_count > LANES:
        _multiply_rows(panel, row_count, 2)
    else:
        _multiply_rows(panel, row_count, 1)
