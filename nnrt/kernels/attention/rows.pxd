# The arguments of `attention_online`, and its row-wise path.
#
# A head is one matrix of keys and one of values. Its rows are the queries of all the query heads that share them:
# row `query * group_size + member`.

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.simd.vector cimport prefetch, vbits, vfloat, vfrom_bits, vmax, vsplat

cdef enum:
    QUERIES = 0
    KEYS = 1
    VALUES = 2
    MASK = 3
    OUT = 4
    KEY_RANGES = 5
    SINKS = 6
    OPERAND_COUNT = 7
    MAX_STREAMED_ROWS = 9  # More rows fill the vectors of the tiled path.
    SEGMENT_KEYS = 256     # The keys of one work item of the row-wise path.
    STATE_HEADER = 2       # A softmax state is its maximum score, its sum of weights, then its weighted sum of values.
    CACHE_LINE_FLOATS = 16


# Strides count bytes. Every operand is contiguous along its last axis, and the keys are (key_count, depth).
cdef struct OnlineAttentionParams:
    char* data[OPERAND_COUNT]  # The mask, the key ranges and the sinks may be NULL.
    index_t strides[OPERAND_COUNT]
    index_t group_strides[OPERAND_COUNT]
    index_t group_size
    index_t query_count
    index_t depth
    index_t key_count
    index_t value_size
    double scale
    double softcap             # Or 0. It applies before the mask.
    double masked_score        # A row with no score above this gets zeros. NaN for no such row.
    index_t zeroes_nan_weights
    float* scratch
    index_t scratch_floats     # For each thread.
    float* states              # For up to MAX_STREAMED_ROWS rows: one state for each segment, head and row.
    index_t head_count
    index_t rank
    # Followed, for each batch axis from the innermost, by its size and the stride of each operand.

cdef struct Head:
    char* data[OPERAND_COUNT]

cdef struct Row:
    const float* query
    const float* mask
    float* out
    index_t start  # The range of its keys.
    index_t end
    float sink


cdef void locate_head(Head* head, const OnlineAttentionParams* params, index_t head_index) noexcept nogil
cdef void locate_row(Row* row, const OnlineAttentionParams* params, const Head* head, index_t row_index) noexcept nogil
cdef void attend_to_row(const OnlineAttentionParams* params, const Head* head, index_t row_index,
                        float* scratch) noexcept nogil
cdef void attend_to_few_rows(const OnlineAttentionParams* params, Context* context) noexcept nogil


cdef inline const float* get_vector(const OnlineAttentionParams* params, const Head* head, const int operand,
                                    index_t key) noexcept nogil:
    return <const float*>(head.data[operand] + key * params.strides[operand])


cdef inline void prefetch_vectors(const char* vectors, index_t stride, index_t count, index_t size) noexcept nogil:
    """Prefetch `count` keys or values of `size` floats, which are `stride` bytes apart."""
    cdef index_t index, line
    for index in range(count):
        for line in range((size + CACHE_LINE_FLOATS - 1) // CACHE_LINE_FLOATS):
            prefetch(<const float*>(vectors + index * stride) + line * CACHE_LINE_FLOATS)


cdef inline vfloat compute_weight(vfloat x) noexcept nogil:
    """Return exp(x) for x <= 0, within 2e-7 of the largest weight. It is 0 below -87.7, and NaN for NaN."""
    # Adding this constant rounds to an integer, and leaves its biased exponent in the low bits.
    cdef vfloat rounder = vsplat(12583039), log2_e = vsplat(1.44269504)
    x = vmax(vsplat(-88), x)
    cdef vfloat biased = x * log2_e + rounder
    cdef vfloat f = x * log2_e - (biased - rounder)
    cdef vfloat p = (vsplat(0.00132647273) * f + vsplat(0.00967151299)) * f + vsplat(0.0555073358)
    p = ((p * f + vsplat(0.240222424)) * f + vsplat(0.693147004)) * f + vsplat(1)
    return p * vfrom_bits(vbits(biased) << 23)
