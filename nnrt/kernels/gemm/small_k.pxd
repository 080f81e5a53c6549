from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.microkernel cimport Panel


# Equivalent to `multiply_panel`, and faster for small K. It requires `segment_offsets`, a unit depth stride in A,
# dense weights and K > 0.
cdef void multiply_panel_small_k(const Panel* panel, index_t row_count) noexcept nogil
