# The interface of the quantized GEMM microkernels for small K.

from libc.stdint cimport uint8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.quantized.microkernel cimport QuantizedPanel, KGroupList, accumulate_k_groups
from nnrt.kernels.simd.vector cimport vint
from nnrt.kernels.simd.integer cimport ChannelParams


cpdef enum:
    MAX_SMALL_K_GROUPS = 256


# Compute the requantized output of a panel that has no row sums and no per-row zero points. Return the number of
# leading rows computed; the caller computes the rest.
cdef index_t multiply_small_k(const QuantizedPanel* panel, const index_t* k_offsets, index_t rows) noexcept nogil

# Likewise, for all rows of a contiguous output that is one, two or three half vectors wide. A K group is eight values
# here, and each column has two lanes, which are added at the end. The scales cover two rows. `row_offsets` must be
# padded to a multiple of MAX_ROWS.
cdef index_t multiply_k_interleaved(const QuantizedPanel* panel, const index_t* k_offsets, index_t rows) noexcept nogil


cdef inline void compute_tile(vint* accumulators, const uint8_t** x, KGroupList* k_groups,
                              const ChannelParams* channel_params, const int rows, const int vectors,
                              const bint is_k_interleaved) noexcept nogil:
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            accumulators[i * vectors + j] = channel_params.biases[j]
    accumulate_k_groups(accumulators, x, k_groups, 0, rows, vectors, is_k_interleaved)
