# The float32 GEMM microkernel, which matrix multiplication and convolution share.
#
# A tile is `row_count` by `vector_count` accumulators, row-major in an array of `MAX_ACCUMULATORS` vectors. Both counts
# are compile-time constants wherever these functions are inlined, so the array is allocated to registers.
# `multiply_panel` instantiates every tile size.

from libc.math cimport INFINITY

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.simd.vector cimport (
    LANES, REGISTERS, make_opaque, prefetch, vfloat, vless, vload, vload_part, vmaterialize, vselect, vsplat, vstore,
    vstore_part, vstore_small,
)
from nnrt.kernels.simd.functions cimport vclamp


cdef enum:
    MAX_ROWS = 8
    MAX_VECTORS = 4
    MAX_ACCUMULATORS = 24
    ALL_COLUMNS = 1 << 30


# Replaces the clamp with `y * clamp(y * slope + offset) + shift`: a hard-swish with any scale and shift.
cdef struct HardSwishParams:
    float slope
    float offset
    float shift


# The arguments of `out = clamp(a @ weights + bias + residual)` for one panel of weights. Strides count floats.
cdef struct Panel:
    const float* a
    index_t a_row_stride
    const index_t* row_offsets         # Each row's offset from `a`, which overrides `a_row_stride`; or NULL.
    index_t a_depth_stride
    index_t depth                      # K of each segment.
    index_t segment_count              # Contiguous spans of K. Their weights are consecutive.
    const index_t* segment_offsets     # From the start of a row; or NULL for one segment.
    const float* weights               # Whole vectors are read.
    index_t weight_stride              # The leading dimension of `weights`.
    index_t column_count               # Up to 4 vectors, or 3 with 16 registers.
    const float* bias                  # Whole vectors are read; or NULL.
    const float* residual              # May alias `out`; or NULL.
    index_t residual_stride
    index_t residual_column_count      # Later columns of the residual are treated as zero.
    float* out
    index_t out_stride
    const float* negative_slopes       # Of a leaky ReLU before the clamp, per column, read in whole vectors; or NULL.
    float clamp_min
    float clamp_max
    const HardSwishParams* hard_swish  # Or NULL.
    const char* prefetch_address       # Prefetched during the multiplication: usually the next panel's weights.
    index_t prefetch_bytes


cdef void multiply_panel(const Panel* panel, index_t row_count) noexcept nogil


cdef inline void init_panel(Panel* panel) noexcept nogil:
    """Set the optional fields of `panel` to their defaults."""
    panel.row_offsets, panel.a_depth_stride, panel.segment_count, panel.segment_offsets = NULL, 1, 1, NULL
    panel.bias = NULL
    panel.residual = NULL
    panel.residual_stride = 0
    panel.clamp_min = -INFINITY
    panel.clamp_max = INFINITY
    panel.negative_slopes = NULL
    panel.hard_swish = NULL
    panel.prefetch_address = NULL
    panel.prefetch_bytes = 0
    panel.residual_column_count = ALL_COLUMNS


cdef inline void configure_depth_block(Panel* panel, bint is_first, bint is_last) noexcept nogil:
    """Adjust `panel`, after `bind_epilogue`, for one of several K blocks. Partial sums accumulate in the output."""
    if not is_first:
        panel.bias = NULL
        panel.residual = panel.out
        panel.residual_stride = panel.out_stride
        panel.residual_column_count = ALL_COLUMNS
    if not is_last:
        panel.negative_slopes, panel.clamp_min, panel.clamp_max, panel.hard_swish = NULL, -INFINITY, INFINITY, NULL


cdef inline index_t get_panel_width() noexcept nogil:
    """Return the panel width that needs the fewest loads per multiply-add."""
    return (4 if REGISTERS >= 32 else 2) * LANES


cdef inline index_t round_up_to_lanes(index_t column_count) noexcept nogil:
    return (column_count + LANES - 1) & -LANES


cdef inline int get_tile_row_count(int vector_count) noexcept nogil:
    """Return the row count (MR) of a full tile that is `vector_count` vectors wide."""
    if REGISTERS >= 32:
        return 6 if vector_count == 4 else 8
    return 4 if vector_count == 3 else 6 if vector_count == 2 else 8


cdef inline void init_accumulators(vfloat* accumulators, const float* bias, const int row_count,
                                   const int vector_count) noexcept nogil:
    cdef int i, j
    for j in range(vector_count):
        accumulators[j] = vload(bias + j * LANES) if bias else vsplat(0)
        for i in range(1, row_count):
            accumulators[i * vector_count + j] = accumulators[j]


cdef inline void add_outer_product(vfloat* accumulators, const float** a, index_t offset, const vfloat* weights,
                                   const int row_count, const int vector_count) noexcept nogil:
    cdef vfloat x
    cdef int i, j
    for i in range(row_count):
        x = vsplat(a[i][offset])
        for j in range(vector_count):
            accumulators[i * vector_count + j] = accumulators[i * vector_count + j] + x * weights[j]


cdef inline const float* accumulate_segment(vfloat* accumulators, const float** a, index_t offset, index_t depth_stride,
                                            index_t depth, const float* weights, index_t weight_stride,
                                            const char* prefetch_address, index_t prefetch_stride, const int row_count,
                                            const int vector_count) noexcept nogil:
    """Accumulate the segment that starts at `a[i][offset]` in row i, and return the end of its weights.

    A full tile of at most 6 rows also prefetches `prefetch_address`, which advances by `prefetch_stride` bytes per k.
    """
    cdef vfloat[MAX_VECTORS] weight_vectors
    cdef int j
    while depth > 0:
        for j in range(vector_count):
            weight_vectors[j] = vload(weights + j * LANES)
            if 1 < row_count < 4:  # Otherwise the compiler reloads the vector for each row.
                weight_vectors[j] = vmaterialize(weight_vectors[j])
        if row_count == get_tile_row_count(vector_count) and row_count <= 6:
            prefetch(prefetch_address)
            prefetch_address += prefetch_stride
        add_outer_product(accumulators, a, offset, weight_vectors, row_count, vector_count)
        weights += weight_stride
        offset = make_opaque(offset + depth_stride)  # Otherwise each row's pointer is advanced.
        depth -= 1
    return weights


cdef inline void store_partial_vector(float* out, vfloat x, index_t lane_count) noexcept nogil:
    if LANES == 8:  # AVX2's masked store takes 12 cycles on AMD's processors.
        vstore_small(out, x, lane_count)
    else:
        vstore_part(out, x, lane_count)


cdef inline vfloat apply_leaky_relu(vfloat y, vfloat negative_slopes) noexcept nogil:
    return vselect(vless(y, vsplat(0)), y * negative_slopes, y)


cdef inline vfloat activate_vector(vfloat y, float clamp_min, float clamp_max,
                                   const HardSwishParams* hard_swish) noexcept nogil:
    if not hard_swish:
        return vclamp(y, vsplat(clamp_min), vsplat(clamp_max))
    cdef vfloat gate = y * vsplat(hard_swish.slope) + vsplat(hard_swish.offset)
    return y * vclamp(gate, vsplat(clamp_min), vsplat(clamp_max)) + vsplat(hard_swish.shift)


cdef inline void apply_activation(vfloat* accumulators, float clamp_min, float clamp_max,
                                  const HardSwishParams* hard_swish, const int count) noexcept nogil:
    cdef int i
    if hard_swish:
        for i in range(count):
            accumulators[i] = activate_vector(accumulators[i], clamp_min, clamp_max, hard_swish)
    elif clamp_min != -INFINITY or clamp_max != INFINITY:
        for i in range(count):
            accumulators[i] = activate_vector(accumulators[i], clamp_min, clamp_max, NULL)


cdef inline void _add_residual(vfloat* accumulators, const float* residual, index_t stride, index_t column_count,
                               const int row_count, const int vector_count) noexcept nogil:
    cdef index_t lane_count
    cdef int i, j
    for j in range(vector_count):
        lane_count = min(max(column_count - j * LANES, 0), <index_t>LANES)
        if LANES < 16 and lane_count == LANES:  # With AVX-512 a mask costs less than a branch.
            for i in range(row_count):
                accumulators[i * vector_count + j] = (
                    accumulators[i * vector_count + j] + vload(residual + i * stride + j * LANES)
                )
        elif lane_count:
            for i in range(row_count):
                accumulators[i * vector_count + j] = (
                    accumulators[i * vector_count + j] + vload_part(residual + i * stride + j * LANES, lane_count)
                )


cdef inline void apply_tile_epilogue(vfloat* accumulators, const float* residual, index_t residual_stride,
                                     float clamp_min, float clamp_max, const HardSwishParams* hard_swish, float* out,
                                     index_t out_stride, index_t tail_lane_count, const int row_count,
                                     const int vector_count) noexcept nogil:
    """Add the residual, apply the activation and store. Each row's last vector has `tail_lane_count` lanes."""
    cdef int i, j, last_vector = vector_count - 1
    if residual:
        _add_residual(
            accumulators, residual, residual_stride, last_vector * LANES + tail_lane_count, row_count, vector_count
        )
    # Two calls, because the compiler does not unroll loops of more than 16 iterations.
    apply_activation(accumulators, clamp_min, clamp_max, hard_swish, row_count // 2 * vector_count)
    apply_activation(
        accumulators + row_count // 2 * vector_count, clamp_min, clamp_max, hard_swish,
        (row_count - row_count // 2) * vector_count,
    )
    for i in range(row_count):
        for j in range(last_vector):
            vstore(out + j * LANES, accumulators[i * vector_count + j])
        if tail_lane_count == LANES:
            vstore(out + last_vector * LANES, accumulators[i * vector_count + last_vector])
        else:
            store_partial_vector(
                out + last_vector * LANES, accumulators[i * vector_count + last_vector], tail_lane_count
            )
        out += out_stride


cdef inline void apply_panel_epilogue(vfloat* accumulators, const Panel* panel, index_t row, const int row_count,
                                      const int vector_count) noexcept nogil:
    """Apply the epilogue of `panel`, including its leaky ReLU, to the tile at `row`, and store the tile."""
    cdef index_t tail_lane_count = panel.column_count - (vector_count - 1) * LANES
    cdef index_t residual_column_count = min(panel.column_count, panel.residual_column_count)
    cdef int i, j
    if panel.residual:
        _add_residual(
            accumulators, panel.residual + row * panel.residual_stride, panel.residual_stride, residual_column_count,
            row_count, vector_count,
        )
    if panel.negative_slopes:
        for j in range(vector_count):
            for i in range(row_count):
                accumulators[i * vector_count + j] = apply_leaky_relu(
                    accumulators[i * vector_count + j], vload(panel.negative_slopes + j * LANES)
                )
    apply_tile_epilogue(
        accumulators, NULL, 0, panel.clamp_min, panel.clamp_max, panel.hard_swish, panel.out + row * panel.out_stride,
        panel.out_stride, tail_lane_count, row_count, vector_count,
    )
