"""float32 GEMM microkernels for small N, which interleave `kr` (2 or 4) values of k in each vector.

Each column takes `kr` lanes, so a group of LANES / kr columns fills a vector and each load of A feeds more
multiply-adds. If N is a whole number of groups, a tile's outputs are contiguous and are stored as whole vectors.
"""

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.lanes cimport add_pairwise
from nnrt.kernels.simd.vector cimport (
    LANES, make_opaque, vfloat, vint, vlane_indices, vless, vload, vload_broadcast2, vload_broadcast4, vselect,
    vshuffle, vsplat, vsplat_int, vto_float,
)
from nnrt.kernels.gemm.microkernel cimport (
    MAX_ROWS, MAX_ACCUMULATORS, Panel, apply_panel_epilogue, apply_tile_epilogue, apply_leaky_relu, get_tile_row_count,
)


cdef enum:
    MAX_COLUMN_GROUPS = 3


cdef inline vfloat _add_neighbours(vfloat a, vfloat b) noexcept nogil:
    return add_pairwise(a, b, 1, LANES)


cdef inline vfloat _load_bias(const float* bias, const int group, const int kr) noexcept nogil:
    """Return the bias of column group `group`, with each value in the first of its column's `kr` lanes."""
    cdef vfloat bias_vector = vload(bias + group // kr * LANES)
    cdef vint lane_columns = (vlane_indices() + vsplat_int(group % kr * LANES)) >> kr // 2
    cdef vfloat k_index = vto_float(vlane_indices() & vsplat_int(kr - 1))
    return vselect(vless(vsplat(0), k_index), vsplat(0), vshuffle(bias_vector, bias_vector, lane_columns))


cdef inline void _accumulate_k_group(vfloat* accumulators, const float** a, index_t offset, const float* weights,
                                     const int k_count, const int row_count, const int group_count) noexcept nogil:
    cdef vfloat[MAX_COLUMN_GROUPS] weight_vectors
    cdef vfloat x
    cdef int i, j
    for j in range(group_count):
        weight_vectors[j] = vload(weights + j * LANES)
    for i in range(row_count):
        x = (
            vload_broadcast4(a[i] + offset) if k_count == 4 else vload_broadcast2(a[i] + offset) if k_count == 2
            else vsplat(a[i][offset])
        )
        for j in range(group_count):
            accumulators[i * group_count + j] = accumulators[i * group_count + j] + x * weight_vectors[j]


cdef inline void _store_contiguous_tile(vfloat* accumulators, const Panel* panel, index_t row, const int row_count,
                                        const int group_count, const int kr) noexcept nogil:
    cdef int count = row_count * group_count, i
    for i in range(count // 2):
        accumulators[i] = _add_neighbours(accumulators[2 * i], accumulators[2 * i + 1])
    for i in range(count // 4 * (kr == 4)):
        accumulators[i] = _add_neighbours(accumulators[2 * i], accumulators[2 * i + 1])
    if panel.residual:
        for i in range(count // kr):
            accumulators[i] = accumulators[i] + vload(panel.residual + row * panel.column_count + i * LANES)
    if panel.negative_slopes:
        for i in range(count // kr):
            accumulators[i] = apply_leaky_relu(
                accumulators[i], vload(panel.negative_slopes + i * LANES % (group_count * LANES // kr))
            )
    apply_tile_epilogue(
        accumulators, NULL, 0, panel.clamp_min, panel.clamp_max, panel.hard_swish, panel.out + row * panel.column_count,
        LANES, LANES, count // kr, 1,
    )


cdef inline void _store_strided_tile(vfloat* accumulators, const Panel* panel, index_t row, const int row_count,
                                     const int group_count, const int kr) noexcept nogil:
    cdef vfloat[MAX_ACCUMULATORS] totals
    cdef int vector_count = (group_count + 1) // 2, i, j, second_group
    for j in range(vector_count):
        second_group = min(2 * j + 1, group_count - 1)
        for i in range(row_count):
            totals[i * vector_count + j] = _add_neighbours(
                accumulators[i * group_count + 2 * j], accumulators[i * group_count + second_group]
            )
            if kr == 4:
                totals[i] = _add_neighbours(totals[i], totals[i])
    apply_panel_epilogue(totals, panel, row, row_count, vector_count)


cdef inline index_t _multiply_tiles(const Panel* panel, index_t row, index_t end_row, const bint is_contiguous,
                                    const int row_count, const int group_count, const int kr) noexcept nogil:
    """Multiply whole tiles of `row_count` rows, starting at `row`. Return the first remaining row."""
    cdef vfloat[MAX_ACCUMULATORS] accumulators
    cdef vfloat[MAX_COLUMN_GROUPS] bias
    cdef const float* a[MAX_ROWS]
    cdef const float* weights
    cdef index_t segment, offset, end
    cdef int i, j
    for j in range(group_count):
        bias[j] = _load_bias(panel.bias, j, kr)
    while row + row_count <= end_row:
        if panel.row_offsets:
            for i in range(row_count):
                a[i] = panel.a + panel.row_offsets[row + i]
        else:
            a[0] = panel.a + row * panel.a_row_stride
            for i in range(1, row_count):
                a[i] = <const float*>make_opaque(<index_t>(a[i - 1] + panel.a_row_stride))
        for i in range(row_count):
            for j in range(group_count):
                accumulators[i * group_count + j] = bias[j]
        weights = panel.weights
        for segment in range(panel.segment_count):
            offset, end = panel.segment_offsets[segment], panel.segment_offsets[segment] + panel.depth - 1
            while offset < end:
                _accumulate_k_group(accumulators, a, offset, weights, kr, row_count, group_count)
                offset, weights = make_opaque(offset + kr), weights + group_count * LANES
            if kr == 2 and offset == end:
                _accumulate_k_group(accumulators, a, offset, weights, 1, row_count, group_count)
                weights += group_count * LANES
        if is_contiguous:
            _store_contiguous_tile(accumulators, panel, row, row_count, group_count, kr)
        else:
            _store_strided_tile(accumulators, panel, row, row_count, group_count, kr)
        row = make_opaque(row + row_count)
    return row


cdef inline void _multiply_rows(const Panel* panel, index_t row_count, const int group_count,
                                const int kr) noexcept nogil:
    cdef Panel local_panel = panel[0]  # A local copy, which no store can alias.
    cdef index_t row = 0
    cdef int tile_row_count = 4 if group_count == 3 else get_tile_row_count(group_count)
    cdef bint is_residual_contiguous = (
        not local_panel.residual
        or local_panel.residual_stride == local_panel.residual_column_count == local_panel.column_count
    )
    if (
        local_panel.column_count * kr == group_count * LANES and local_panel.out_stride == local_panel.column_count
        and is_residual_contiguous
    ):
        row = _multiply_tiles(&local_panel, row, row_count, True, tile_row_count, group_count, kr)
    else:
        row = _multiply_tiles(&local_panel, row, row_count, False, tile_row_count, group_count, kr)
    row = _multiply_tiles(&local_panel, row, row_count, False, 3, group_count, kr)
    _multiply_tiles(&local_panel, row, row_count, False, 1, group_count, kr)


cdef void multiply_panel_small_n(const Panel* panel, index_t row_count, index_t kr) noexcept nogil:
    if kr == 4:
        _multiply_rows(panel, row_count, 1, 4)
    elif panel.column_count > LANES:
        _multiply_rows(panel, row_count, 3, 2)
    elif 2 * panel.column_count > LANES:
        _multiply_rows(panel, row_count, 2, 2)
    else:
        _multiply_rows(panel, row_count, 1, 2)
