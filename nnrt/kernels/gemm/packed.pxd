from libc.stdint cimport int32_t

from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.gemm.blocked cimport GemmOperands
from nnrt.kernels.gemm.epilogue cimport Epilogue


cdef struct PackedGemmParams:
    GemmOperands operands
    float* scratch
    int32_t* nonzero_indices  # Scratch for the count and the indices of the nonzero inputs; NULL reads every input.
    index_t is_reversed       # The panel order. The kernel toggles it on each call.
    index_t is_streamed       # Whether few rows use small_m.pyx.
    index_t is_prefetched     # Whether one row prefetches its weights, which pays if they come from L3.
    Epilogue epilogue


cdef api int gemm_packed(PackedGemmParams* params, Context* context) noexcept nogil
