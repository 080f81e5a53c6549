from nnrt.kernels.abi cimport Context
from nnrt.kernels.gemm.blocked cimport GemmOperands
from nnrt.kernels.gemm.epilogue cimport Epilogue


cdef enum:
    MAX_STREAMED_ROWS = 24


# Requires 1 to MAX_STREAMED_ROWS contiguous rows, and packed weights with at least one panel of the default width.
cdef void multiply_streamed(const GemmOperands* operands, const Epilogue* epilogue, Context* context) noexcept nogil
