# The interface of the quantized GEMM that accumulates blocks of K in int16. It is used only with HAS_INT16_DOT.

from libc.stdint cimport int32_t, uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.quantized.microkernel cimport MAX_VECTORS, QuantizedPanel, get_max_panel_width, vbroadcast_k_group
from nnrt.kernels.simd.integer cimport (
    BYTE_LANES, vaccumulate_int16, vdot_bytes, vdot_int16, vload_bytes, vones_int16, vpin_int,
)
from nnrt.kernels.simd.vector cimport LANES, vint


cpdef enum:
    BLOCK_DEPTH = 16  # Four K groups.
    MAX_BLOCK_ROWS = 144  # A multiple of every tile height.
    SPARE_SCRATCH_BYTES = 256  # For the residuals that are written before their count is checked.

cdef enum:
    MAX_MERGED_BLOCKS = 512  # A longer row widens its sums after every block.

cdef enum BlockMethod:
    WHOLE_BLOCKS, HALVED_BLOCKS, NIBBLE_ROWS


cdef struct Int16BlockParams:
    # The maxima over all columns: four values for each whole block, then four for each halved one. NULL if unused.
    const float* squared_norms
    # If not NULL, inputs are centered on their zero point and the weights of full panels are offset by 128.
    const int32_t* column_sums
    index_t batch_stride  # Of both arrays, in elements, between the matrices of a batch.
    index_t zero_point  # As uint8. Per-row zero points take precedence.
    char* scratch       # For each thread: room for two packed rows per input row, and SPARE_SCRATCH_BYTES.
    index_t scratch_bytes

# A part of an input block that exceeds the bound.
cdef struct Residual:
    uint8_t values[BLOCK_DEPTH]
    int32_t row
    int32_t block

cdef struct PackedRows:
    Int16BlockParams params  # For the current matrix.
    uint8_t* values
    index_t call_count  # Of `pack_input_rows`.
    BlockMethod method
    index_t row_count  # With NIBBLE_ROWS, twice the number of input rows.
    index_t row_bytes
    Residual* residuals
    index_t residual_count
    index_t max_residual_count
    bint has_merged_blocks
    uint8_t is_merged[MAX_MERGED_BLOCKS + 1]     # Whether a block adds to the int16 sums of the previous one.
    int32_t centers[2 * MAX_BLOCK_ROWS]          # The value that was subtracted from each row.
    int32_t row_corrections[2 * MAX_BLOCK_ROWS]  # For the offset of the weights.


cdef inline void init_packed_rows(PackedRows* packed_rows, const Int16BlockParams* params, index_t batch_index,
                                  index_t thread) noexcept nogil:
    packed_rows.params, packed_rows.call_count = params[0], 0
    packed_rows.params.squared_norms += batch_index * params.batch_stride
    if params.column_sums:
        packed_rows.params.column_sums += batch_index * params.batch_stride
    packed_rows.values = <uint8_t*>params.scratch + thread * params.scratch_bytes


cdef inline void accumulate_int16_k_group(vint* int16_sums, const uint8_t* x, index_t row_bytes, const char* weights,
                                          const int k_group, const bint is_first, const int rows,
                                          const bint is_centered) noexcept nogil:
    """Add the products of K group `k_group` of a block to `int16_sums`, or set them to those if `is_first`."""
    cdef int vectors = get_max_panel_width() // LANES, i, j
    cdef vint[MAX_VECTORS] loaded, products
    cdef vint inputs
    for j in range(vectors):
        loaded[j] = vpin_int(vload_bytes(weights + (k_group * vectors + j) * BYTE_LANES))
    for i in range(rows):
        inputs = vbroadcast_k_group(x + i * row_bytes + 4 * k_group)
        for j in range(vectors):
            products[j] = vpin_int(vdot_bytes(loaded[j], inputs) if is_centered else vdot_bytes(inputs, loaded[j]))
        for j in range(vectors):
            int16_sums[i * vectors + j] = (products[j] if is_first
                                           else vaccumulate_int16(int16_sums[i * vectors + j], products[j]))


cdef inline void widen_int16_sums(vint* sums, const vint* addends, const vint* int16_sums,
                                  const int rows) noexcept nogil:
    cdef int vectors = get_max_panel_width() // LANES, i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] = addends[i * vectors + j] + vdot_int16(int16_sums[i * vectors + j], vones_int16())


# Compute `squared_norms` for the full panels of a packed matrix of int8 weights. Unless `column_sums` is NULL, also
# compute those, and offset the weights of these panels by 128.
cdef void prepare_panels(char* packed, index_t panel_count, index_t panel_stride, index_t k_group_count,
                         float* squared_norms, int32_t* column_sums) noexcept nogil

cdef void pack_input_rows(PackedRows* packed_rows, const QuantizedPanel* panel, index_t rows) noexcept nogil

# Compute the output of a full panel, which starts at `column` of its matrix.
cdef void multiply_int16_blocks(const QuantizedPanel* panel, const PackedRows* packed_rows,
                                index_t column) noexcept nogil
