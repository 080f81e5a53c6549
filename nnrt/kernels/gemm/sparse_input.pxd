from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.gemm.microkernel cimport Panel


# Multiplies `row_count` rows by the columns [column, end_column), and applies the epilogue without its expression.
# `inputs` has the fields of A, whose depth stride is 1, and all the packed weights. The outputs start at `output_row`.
cdef void multiply_sparse_rows(const Panel* inputs, index_t row_count, const Epilogue* epilogue, index_t output_row,
                               index_t column, index_t end_column, float* scratch) noexcept nogil
