from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.gemm.microkernel cimport Panel


# Multiply the two rows of `panel` by the leading pairs of packed panels among `column_count` columns, whose first
# output is at (`row`, `column`). Return the number of columns computed: 0 unless `panel_width` is two vectors. K is
# summed as one block.
cdef index_t multiply_panel_pairs(const Panel* panel, const Epilogue* epilogue, index_t row, index_t column,
                                  index_t column_count, index_t panel_width) noexcept nogil
