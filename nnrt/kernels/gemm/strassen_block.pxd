# The layout of a block of Strassen's method, which strassen_block.pyx packs and strassen.pyx multiplies.

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.microkernel cimport MAX_VECTORS, Panel
from nnrt.kernels.simd.vector cimport LANES, make_opaque, prefetch, vbits, vfloat, vfrom_bits, vsplat_int

cdef enum:
    TILE_PAIRS = 5  # The inner product then needs exactly 16 registers with AVX2.
    TILE_ROWS = 2 * TILE_PAIRS
    MAX_BLOCK_PAIRS = 40 * TILE_PAIRS
    MAX_BLOCK_ROWS = 2 * MAX_BLOCK_PAIRS
    MIN_TASK_OUTPUTS = 96 * 768  # A thread gets several tasks only if each has this many outputs.
    CACHE_LINE_BYTES = 64
    CHUNK_DEPTH = 16  # The packed sums of a row are stored in whole cache lines.
    SIGN_PERIOD = 4
    PRODUCT_PADDING = 9 * CHUNK_DEPTH  # Keeps the seven sums of a value in different cache sets.

# The products, in the order of evaluation.
cdef enum:
    M2  # (A21 + A22) B11
    M4  # A22 (B21 - B11)            C21 = M2 + M4
    M6  # (A21 - A11) (B11 + B12)    C22 = M1 - M2 + M3 + M6
    M3  # A11 (B12 - B22)
    M5  # (A11 + A12) B22            C12 = M3 + M5
    M1  # (A11 + A22) (B11 + B22)
    M7  # (A12 - A22) (B21 + B22)    C11 = M1 + M4 - M5 + M7
    PRODUCT_COUNT

cdef enum:
    B11
    B12
    B21
    B22


# What the even or the odd steps over a sum of B use, each for two values of k. The registers are all taken.
cdef struct SumStep:
    float factors[2][2 * MAX_VECTORS * LANES]  # For each term, k and column.
    float corrections[MAX_VECTORS * LANES]     # For each column, the sum of b0 * b1 of the inner product.


# The state of the seven products of a block and one pair of panels.
cdef struct PanelPair:
    SumStep steps[2]            # First, so that its vectors are aligned.
    const float* weights        # B11
    index_t panel_stride        # From B11 to B12.
    const float* column_scales
    const float* terms[2]       # The quadrants of the current sum of B.
    const char* prefetch_addresses[2]  # In each of the next two panels. Successive tiles alternate between them.
    index_t prefetch_stride
    Panel epilogue


# A block of rows and of K, packed in one thread's scratch.
cdef struct PackedBlock:
    const float* a                           # Row 0 of the output would have its inputs here.
    index_t a_row_stride
    const float* signal_weights              # These three are as in StrassenGemmParams.
    const float* error_weights
    bint uses_inner_product
    index_t row
    index_t row_count
    index_t k
    index_t half_depth
    index_t pair_count                       # Of the pairs in which a row passed the guard.
    bint has_direct_rows
    index_t tile_stride                      # Between the tiles in `input_sums`.
    index_t product_stride                   # Between its products.
    PanelPair* panels
    float* input_sums                        # (product, tile, chunk, TILE_PAIRS, CHUNK_DEPTH)
    float* weight_sums                       # (half_depth, panel width)
    float* products                          # (pair, PRODUCT_COUNT, panel width)
    int pair_rows[MAX_BLOCK_PAIRS]           # The even row of each pair, relative to `row`.
    float row_scales[MAX_BLOCK_ROWS + TILE_ROWS]  # 0 for a row that uses the direct product.
    float corrections[PRODUCT_COUNT][MAX_BLOCK_PAIRS]  # For each pair, the sum of a0 * a1 of the inner product.


cdef inline index_t count_tiles(index_t row_count) noexcept nogil:
    """A partial tile takes as long as a whole one, so up to half a tile of remaining rows uses the direct product."""
    return (row_count + TILE_PAIRS - 1) // TILE_ROWS


cdef inline vfloat invert_power_of_two(vfloat x) noexcept nogil:
    """The result for 0 is finite."""
    return vfrom_bits(vsplat_int(254 << 23) - vbits(x))


cdef inline void prefetch_rows(const float* start, index_t stride, index_t row_count, index_t width) noexcept nogil:
    cdef index_t _row, line
    for _row in range(row_count):
        for line in range(width // CHUNK_DEPTH):
            prefetch(start + line * CHUNK_DEPTH)
        start = <const float*>make_opaque(<index_t>(start + stride))


cdef void pack_block(PackedBlock* block) noexcept nogil
