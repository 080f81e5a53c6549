from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.microkernel cimport Panel


# `multiply_panel` for small N, with `kr` values of k interleaved in each vector: 2 for N <= 3 * LANES / 2, or 4 for
# N <= LANES / 4. The weights have shape (segments, K groups, N padded to a multiple of LANES / kr, kr). With kr = 2,
# a segment of odd depth ends with a zero; with kr = 4, the depth must be a multiple of 4. The negative slopes must
# repeat for one vector beyond N.
cdef void multiply_panel_small_n(const Panel* panel, index_t row_count, index_t kr) noexcept nogil
