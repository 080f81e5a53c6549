# The quantized GEMM microkernel, shared with convolutions. Accumulation is exact, and wraps like int32.
#
# A packed panel is a few vectors of columns wide. Its header has three rows of 4-byte values: the biases (initial
# accumulators), the zero-point corrections that multiply the row sums, and the float32 scales. The K groups follow,
# each with four int8 weights per column. Extra K groups, for centered weights that exceed int8, come last.
#
# With HAS_INT16_DOT, every K group uses `vdot_via_int16`. A K group is "safe" if no input can saturate that int16, and
# the planner may sort the safe ones first. The others are complemented: the weights' absolute values multiply x - 128,
# or 127 - x for a negative weight, which never saturates. A fourth header row corrects the sums for this.
#
# With HAS_OFFSET_DOT, the weights multiply x - 128, and the fourth header row corrects for that instead.

from libc.stdint cimport int32_t, uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue, bind_epilogue
from nnrt.kernels.gemm.microkernel cimport Panel, apply_panel_epilogue
from nnrt.kernels.simd.vector cimport (
    LANES, REGISTERS, prefetch, vbits, vfloat, vint, vload, vload_broadcast2, vload_part, vsplat, vsplat_int, vto_float,
)
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, HAS_BYTE_DOT, HAS_INT16_DOT, HAS_OFFSET_DOT, ChannelParams, RequantizationParams, load_channel_params,
    vabs_bytes, vdot, vdot_offset, vdot_via_int16, vless_bytes, vload_bytes, vones_int16, vpermute_after_pack, vpin_int,
    vrequantize, vsplat_byte, vstore_bytes, vstore_bytes_part,
)


cpdef enum OutputKind:
    OUTPUT_QUANTIZED, OUTPUT_INT32, OUTPUT_FLOAT32

cdef enum:
    BIAS_ROW, CORRECTION_ROW, SCALE_ROW, COMPLEMENT_ROW
    HAS_COMPLEMENT_ROW = HAS_INT16_DOT | HAS_OFFSET_DOT
    HEADER_ROWS = COMPLEMENT_ROW + HAS_COMPLEMENT_ROW

cdef enum:
    MAX_ROWS = 8
    MAX_VECTORS = 4


cdef struct KGroupOrder:
    index_t pair_safe_count  # The number of leading K groups whose products fit an int16 even when added in pairs.
    index_t safe_count       # The number of leading safe K groups, including those.
    index_t k_offsets[1]     # The input offset of each K group, including the extra ones.

cdef struct QuantizedPanel:
    const uint8_t* x                            # Quantized values, as uint8.
    const index_t* row_offsets                  # Relative to `x`.
    index_t k_group_count                       # Per segment. A K group is four values.
    index_t segment_count                       # The segments' weights are consecutive.
    const index_t* segment_offsets              # Relative to the start of a row.
    # Extra K groups, for the part of the centered weights that exceeds int8.
    index_t extra_count
    const index_t* extra_offsets
    const char* packed
    index_t columns
    const int32_t* row_sums                     # NULL if the weights need no zero-point correction.
    # All columns share one correction, and `row_sums` is premultiplied by it.
    index_t has_scaled_row_sums
    const int32_t* zero_points                  # Per-row input zero points, which multiply the biases; or NULL.
    index_t has_corrections                     # Whether there are extra K groups, row sums or zero points.
    index_t prefetch_stride                     # Bytes by which the prefetch of the next panel advances per K group.
    index_t output_kind
    char* out
    index_t out_stride                          # In bytes.
    const RequantizationParams* requantization  # For OUTPUT_QUANTIZED.
    const float* row_scales                     # This and the next three fields are for OUTPUT_FLOAT32.
    const Epilogue* epilogue
    index_t row                                 # The panel's position in the epilogue's operands.
    index_t column
    const KGroupOrder* order                    # NULL unless HAS_INT16_DOT and the K groups are sorted.

# K groups that are addressed through a table of input offsets.
cdef struct KGroupList:
    index_t count
    index_t safe_count        # The number of leading safe K groups.
    const index_t* k_offsets  # The offset of each K group in an input row.
    const char* weights
    const char* prefetch_address
    index_t prefetch_stride


cdef void multiply_quantized_panel(const QuantizedPanel* panel, index_t row, index_t rows) noexcept nogil

# Apply the biases, zero-point corrections and epilogue of `panel` to the sums of products of `rows` rows, and store
# them. Each row of `sums` has as many vectors as the panel. They may be overwritten.
cdef void store_panel_sums(const QuantizedPanel* panel, vint* sums, index_t rows) noexcept nogil

# Store the complete accumulators of `rows` rows, from `row` on, as int32 or through the float32 epilogue.
cdef void store_32_bit(const vint* accumulators, const QuantizedPanel* panel, index_t row, index_t rows,
                       index_t vectors) noexcept nogil


cdef inline index_t get_max_panel_width() noexcept nogil:
    return (4 if REGISTERS >= 32 else 2) * LANES


cdef inline vint vcomplement_masks(vint weights) noexcept nogil:
    """Return 128, or 127 for a negative weight: both the XOR mask for an input and the bias that it introduces."""
    if HAS_OFFSET_DOT:
        return vsplat_byte(128)
    # Either mask is correct for a zero weight, so compare with the ones, which are already in a register.
    return vless_bytes(weights, vones_int16()) ^ vsplat_byte(128)


cdef inline void add_complement_corrections(vint* accumulators, const char* packed, const int rows,
                                            const int vectors) noexcept nogil:
    cdef int i, j
    for i in range(rows if HAS_COMPLEMENT_ROW else 0):
        for j in range(vectors):
            accumulators[i * vectors + j] = (accumulators[i * vectors + j]
                                             + vload_bytes(packed + (COMPLEMENT_ROW * vectors + j) * BYTE_LANES))


cdef inline void load_header(ChannelParams* channel_params, const char* packed, const int vectors,
                             const bint uses_magic_bias) noexcept nogil:
    cdef index_t row_bytes = vectors * BYTE_LANES
    load_channel_params(channel_params, packed + BIAS_ROW * row_bytes, packed + SCALE_ROW * row_bytes, vectors,
                        uses_magic_bias)
    add_complement_corrections(channel_params.biases, packed, 1, vectors)


cdef inline vint vbroadcast_k_group(const uint8_t* x) noexcept nogil:
    return vsplat_int((<const int32_t*>x)[0])


cdef inline void accumulate_k_group(vint* accumulators, const uint8_t** x, index_t offset, const char* weights,
                                    const int rows, const int vectors, const bint is_k_interleaved,
                                    const bint is_safe) noexcept nogil:
    cdef vint[MAX_VECTORS] loaded, complement_masks
    cdef vint quantized
    cdef int i, j
    for j in range(vectors):
        loaded[j] = vload_bytes(weights + j * BYTE_LANES)
        if HAS_INT16_DOT and not is_safe:
            complement_masks[j], loaded[j] = vpin_int(vcomplement_masks(loaded[j])), vabs_bytes(loaded[j])
        elif (HAS_BYTE_DOT or is_safe) and rows > 1:  # Otherwise GCC reloads the weights for each row.
            loaded[j] = vpin_int(loaded[j])
    for i in range(rows):
        if is_k_interleaved:
            quantized = vbits(vload_broadcast2(<const float*>(x[i] + offset)))
        else:
            quantized = vbroadcast_k_group(x[i] + offset)
        for j in range(vectors):
            if is_safe:
                accumulators[i * vectors + j] = vdot_via_int16(accumulators[i * vectors + j], quantized, loaded[j])
            elif HAS_INT16_DOT:
                accumulators[i * vectors + j] = vdot_via_int16(accumulators[i * vectors + j], loaded[j],
                                                               quantized ^ complement_masks[j])
            elif HAS_OFFSET_DOT:
                accumulators[i * vectors + j] = vdot_offset(accumulators[i * vectors + j], quantized, loaded[j])
            else:
                accumulators[i * vectors + j] = vdot(accumulators[i * vectors + j], quantized, loaded[j])


cdef inline KGroupList get_k_groups(const QuantizedPanel* panel, const index_t* k_offsets,
                                    const int vectors) noexcept nogil:
    """Return the K groups of `panel`, including the extra ones. A sorted panel ignores `k_offsets`."""
    cdef index_t count = panel.k_group_count * panel.segment_count + panel.extra_count, safe_count = 0
    cdef const char* weights = panel.packed + HEADER_ROWS * vectors * BYTE_LANES
    if HAS_INT16_DOT and panel.order:
        safe_count, k_offsets = panel.order.safe_count, panel.order.k_offsets
    return KGroupList(count, safe_count, k_offsets, weights, weights + count * vectors * BYTE_LANES,
                      panel.prefetch_stride)


cdef inline void _accumulate_range(vint* accumulators, const uint8_t** x, KGroupList* k_groups, index_t k, index_t end,
                                   const int rows, const int vectors, const bint is_k_interleaved,
                                   const bint is_safe) noexcept nogil:
    cdef const char* weights = k_groups.weights + k * vectors * BYTE_LANES
    while True:
        if rows <= 4:  # Taller tiles have no free register for the prefetch address.
            prefetch(k_groups.prefetch_address)
            k_groups.prefetch_address += k_groups.prefetch_stride
        accumulate_k_group(accumulators, x, k_groups.k_offsets[k], weights, rows, vectors, is_k_interleaved, is_safe)
        weights, k = weights + vectors * BYTE_LANES, k + 1
        if k == end:
            break


cdef inline void accumulate_k_groups(vint* accumulators, const uint8_t** x, KGroupList* k_groups, index_t first,
                                     const int rows, const int vectors, const bint is_k_interleaved) noexcept nogil:
    """Accumulate the K groups from index `first`. Requires at least one K group, and `first <= safe_count`."""
    if HAS_INT16_DOT and first < k_groups.safe_count:
        _accumulate_range(accumulators, x, k_groups, first, k_groups.safe_count, rows, vectors, is_k_interleaved, True)
    if not HAS_INT16_DOT or k_groups.safe_count < k_groups.count:
        _accumulate_range(accumulators, x, k_groups, k_groups.safe_count, k_groups.count, rows, vectors,
                          is_k_interleaved, False)


cdef inline void _store_rows(const vint* accumulators, const ChannelParams* channel_params,
                             const RequantizationParams* requantization, char* out, index_t stride, index_t columns,
                             const int first, const int rows, const int vectors) noexcept nogil:
    """If row `first` starts a vector of output bytes, requantize and store all the rows in that vector."""
    cdef int rows_per_vector = 4 // vectors, i
    if first >= rows or first % rows_per_vector:
        return
    cdef int height = rows_per_vector if rows_per_vector < rows - first else rows - first, count = height * vectors
    cdef vint quantized = vrequantize(accumulators + first * vectors, count, vectors, channel_params, requantization)
    out += first * stride
    if height > 1 and count == 4 and stride == columns == vectors * LANES:
        vstore_bytes(out, vpermute_after_pack(quantized, 0))
    elif columns == vectors * LANES:  # Unlike a masked store, this store is forwarded to the next layer's loads.
        for i in range(height):
            vstore_bytes_part(out + i * stride, vpermute_after_pack(quantized, i * vectors), vectors * LANES)
    else:
        for i in range(height):
            vstore_bytes_part(out + i * stride, vpermute_after_pack(quantized, i * vectors), columns)


cdef inline void store_quantized(const vint* accumulators, const ChannelParams* channel_params,
                                 const RequantizationParams* requantization, char* out, index_t stride, index_t columns,
                                 const int rows, const int vectors) noexcept nogil:
    # Unrolled by hand: GCC would unroll the loop too late to keep the accumulators in registers.
    _store_rows(accumulators, channel_params, requantization, out, stride, columns, 0, rows, vectors)
    _store_rows(accumulators, channel_params, requantization, out, stride, columns, 1, rows, vectors)
    _store_rows(accumulators, channel_params, requantization, out, stride, columns, 2, rows, vectors)
    _store_rows(accumulators, channel_params, requantization, out, stride, columns, 3, rows, vectors)
    _store_rows(accumulators, channel_params, requantization, out, stride, columns, 4, rows, vectors)
    _store_rows(accumulators, channel_params, requantization, out, stride, columns, 5, rows, vectors)
    _store_rows(accumulators, channel_params, requantization, out, stride, columns, 6, rows, vectors)
    _store_rows(accumulators, channel_params, requantization, out, stride, columns, 7, rows, vectors)


cdef inline void store_float32(const vint* accumulators, const QuantizedPanel* panel, index_t row, index_t rows,
                               const int vectors) noexcept nogil:
    cdef const float* row_scales = panel.row_scales + row
    cdef vfloat[MAX_VECTORS] scales, bias, values
    cdef Panel float_panel
    cdef index_t i
    cdef int j
    float_panel.column_count = panel.columns
    bind_epilogue(&float_panel, panel.epilogue, panel.row + row, panel.column)
    for j in range(vectors):
        scales[j] = vload(<const float*>panel.packed + (SCALE_ROW * vectors + j) * LANES)
        if panel.columns == vectors * LANES:
            bias[j] = vload(float_panel.bias + j * LANES)
        else:
            bias[j] = vload_part(float_panel.bias + j * LANES, min(panel.columns - j * LANES, <index_t>LANES))
    for i in range(rows):
        for j in range(vectors):
            values[j] = vto_float(accumulators[i * vectors + j]) * (scales[j] * vsplat(row_scales[i])) + bias[j]
        apply_panel_epilogue(values, &float_panel, i, 1, vectors)
