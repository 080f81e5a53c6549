"""float32 GEMM microkernels for small K, where tile set-up and stores dominate. Results equal `multiply_panel`'s.

They serve a network's first convolution and those with few channels. The common epilogues have specialized
loops. Wide tiles are smaller than usual, because the stores of a full tile would stall the next tile. A one-vector
tile has more rows than there are address registers, so its row stride is a compile-time constant.
"""

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.accumulate cimport vaccumulate_product
from nnrt.kernels.simd.vector cimport LANES, REGISTERS, make_opaque, vfloat, vload, vmaterialize, vsplat, vstore
from nnrt.kernels.gemm.microkernel cimport (
    MAX_ACCUMULATORS, MAX_VECTORS, HardSwishParams, Panel, activate_vector, apply_panel_epilogue, multiply_panel,
)


cdef enum:
    MAX_TILE_ROWS = REGISTERS // 2
    MAX_SMALL_DEPTH = 96  # Half-size tiles gain 18% at K = 8, 9% at 16 and 2% at 64, and lose 4% at 144.

# All but GENERAL require whole vectors of columns.
cdef enum EpilogueKind:
    CLAMP, HARD_SWISH, RESIDUAL_AND_CLAMP, GENERAL

cdef float[MAX_VECTORS * LANES] _ZEROS


cdef void _multiply_remainder(const Panel* panel, index_t row, index_t row_count) noexcept nogil:
    cdef Panel part = panel[0]
    if part.row_offsets:
        part.row_offsets += row
    else:
        part.a += row * part.a_row_stride
    if part.residual:
        part.residual += row * part.residual_stride
    part.out += row * part.out_stride
    multiply_panel(&part, row_count)


cdef inline const float* _accumulate_segment(vfloat* accumulators, const float* x, index_t row_stride, index_t depth,
                                             const float* weights, const int row_count,
                                             const int vector_count) noexcept nogil:
    cdef vfloat[MAX_VECTORS] weight_vectors
    cdef const float* end = x + depth
    cdef int i, j
    while True:
        for j in range(vector_count):
            weight_vectors[j] = vmaterialize(vload(weights + j * LANES))
        for i in range(row_count):
            for j in range(vector_count):
                accumulators[i * vector_count + j] = vaccumulate_product(
                    accumulators[i * vector_count + j], vsplat(x[i * row_stride]), weight_vectors[j]
                )
        x, weights = x + 1, weights + vector_count * LANES
        if x == end:
            return weights


cdef inline void _multiply_tiles(const Panel* panel, index_t row, index_t end, const float* x, index_t row_stride,
                                 const int epilogue_kind, const bint has_segments, const int row_count,
                                 const int vector_count) noexcept nogil:
    """Multiply rows that start at `x`, `row_stride` apart. Each instruction between two tiles stalls the FMA units."""
    cdef vfloat[MAX_ACCUMULATORS] accumulators
    cdef const float* bias = panel.bias if panel.bias else _ZEROS
    cdef float[2] clamp = [panel.clamp_min, panel.clamp_max]
    cdef const float* limits = clamp
    cdef float low, high
    cdef vfloat y
    cdef HardSwishParams hard_swish
    cdef const float* weights
    cdef const float* residual = panel.residual + row * panel.residual_stride
    cdef float* out = panel.out + row * panel.out_stride
    cdef const float* end_out = panel.out + end * panel.out_stride
    cdef index_t segment, first_offset = panel.segment_offsets[0]
    cdef int i, j
    if epilogue_kind == HARD_SWISH:
        hard_swish = panel.hard_swish[0]
    x += first_offset
    while out != end_out:
        if vector_count > 2:  # Otherwise these values are hoisted into registers, and the accumulators are spilled.
            bias, limits = <const float*>make_opaque(<index_t>bias), <const float*>make_opaque(<index_t>limits)
        for i in range(row_count):
            for j in range(vector_count):
                accumulators[i * vector_count + j] = vload(bias + j * LANES)
        weights = _accumulate_segment(accumulators, x, row_stride, panel.depth, panel.weights, row_count, vector_count)
        for segment in range(1, panel.segment_count if has_segments else 1):
            weights = _accumulate_segment(
                accumulators, x + panel.segment_offsets[segment] - first_offset, row_stride, panel.depth, weights,
                row_count, vector_count,
            )
        x = <const float*>make_opaque(<index_t>(x + row_count * row_stride))
        if epilogue_kind == GENERAL:
            apply_panel_epilogue(accumulators, panel, row, row_count, vector_count)
            row, out = make_opaque(row + row_count), out + row_count * panel.out_stride
            continue
        low, high = limits[0], limits[1]
        for i in range(row_count if epilogue_kind == RESIDUAL_AND_CLAMP else 0):
            for j in range(vector_count):
                accumulators[i * vector_count + j] = accumulators[i * vector_count + j] + vload(residual + j * LANES)
            residual = <const float*>make_opaque(<index_t>(residual + panel.residual_stride))
        for i in range(row_count):
            for j in range(vector_count):
                y = activate_vector(
                    accumulators[i * vector_count + j], low, high, &hard_swish if epilogue_kind == HARD_SWISH else NULL
                )
                vstore(out + j * LANES, y)
            out = <float*>make_opaque(<index_t>(out + panel.out_stride))


cdef inline EpilogueKind _classify_epilogue(const Panel* panel, index_t width) noexcept nogil:
    if panel.negative_slopes or panel.column_count < width:
        return GENERAL
    if panel.residual and panel.residual_column_count > 0:
        return GENERAL if panel.hard_swish or panel.residual_column_count < width else RESIDUAL_AND_CLAMP
    return HARD_SWISH if panel.hard_swish else CLAMP


cdef inline void _multiply_rows(const Panel* panel, index_t total_rows, index_t row_stride, const int row_count,
                                const int vector_count) noexcept nogil:
    cdef Panel local_panel = panel[0]  # A local copy, which no store can alias.
    cdef const index_t* offsets = local_panel.row_offsets
    cdef const float* x
    cdef index_t row = 0, completed_rows = 0, end
    cdef EpilogueKind epilogue_kind = _classify_epilogue(panel, vector_count * LANES)
    # A remainder of one or two rows is latency-bound, so it takes the last tile too.
    cdef index_t tiled_rows = total_rows - (0 < total_rows % row_count <= 2) * row_count
    while row + row_count <= tiled_rows:
        end = row if offsets else tiled_rows - tiled_rows % row_count
        while (
            end + row_count <= tiled_rows
            and offsets[end + row_count - 1] - offsets[row] == (end + row_count - 1 - row) * row_stride
        ):
            end += row_count
        if end == row:
            row += 1  # The tile would cross the end of an image row.
            continue
        if completed_rows < row:
            _multiply_remainder(panel, completed_rows, row - completed_rows)
        x = local_panel.a + (offsets[row] if offsets else 0)
        if epilogue_kind == CLAMP and local_panel.segment_count == 1:
            _multiply_tiles(&local_panel, row, end, x, row_stride, CLAMP, False, row_count, vector_count)
        elif epilogue_kind == CLAMP:
            _multiply_tiles(&local_panel, row, end, x, row_stride, CLAMP, True, row_count, vector_count)
        elif epilogue_kind == HARD_SWISH and vector_count > 1:
            _multiply_tiles(&local_panel, row, end, x, row_stride, HARD_SWISH, True, row_count, vector_count)
        elif epilogue_kind == RESIDUAL_AND_CLAMP and vector_count > 1 and local_panel.segment_count == 1:
            _multiply_tiles(&local_panel, row, end, x, row_stride, RESIDUAL_AND_CLAMP, False, row_count, vector_count)
        else:
            _multiply_tiles(&local_panel, row, end, x, row_stride, GENERAL, True, row_count, vector_count)
        row = completed_rows = end
    if completed_rows < total_rows:
        _multiply_remainder(panel, completed_rows, total_rows - completed_rows)


cdef void _multiply_wide_panel(const Panel* panel, index_t row_count) noexcept nogil:
    if panel.weight_stride == 2 * LANES:
        _multiply_rows(panel, row_count, panel.a_row_stride, 6 if REGISTERS >= 32 else 4, 2)
    elif panel.weight_stride == 3 * LANES:
        _multiply_rows(panel, row_count, panel.a_row_stride, 4, 3)
    elif REGISTERS >= 32:
        _multiply_rows(panel, row_count, panel.a_row_stride, 3, 4)


cdef void multiply_panel_small_k(const Panel* panel, index_t row_count) noexcept nogil:
    cdef index_t row_stride = panel.a_row_stride if panel.weight_stride == LANES else 0
    cdef bint is_small_k = panel.segment_count * panel.depth <= MAX_SMALL_DEPTH and not panel.prefetch_bytes
    if row_stride == 3:
        _multiply_rows(panel, row_count, 3, MAX_TILE_ROWS, 1)
    elif row_stride == 6:
        _multiply_rows(panel, row_count, 6, MAX_TILE_ROWS, 1)
    elif row_stride == 8:
        _multiply_rows(panel, row_count, 8, MAX_TILE_ROWS, 1)
    elif row_stride == 16:
        _multiply_rows(panel, row_count, 16, MAX_TILE_ROWS, 1)
    elif panel.weight_stride > LANES and is_small_k:
        _multiply_wide_panel(panel, row_count)
    else:
        multiply_panel(panel, row_count)
