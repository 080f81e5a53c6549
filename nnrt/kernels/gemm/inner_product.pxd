from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue


# The fields of `InnerProductWeights` in devices/cpu/matmul/winograd_inner_product.py, followed by `is_uncached`.
cdef struct InnerProductWeights:
    const float* panels
    const float* depth_scales
    const float* column_scales
    const float* corrections
    index_t depth
    index_t third_depth           # One third of the depth of a K block.
    index_t max_negligible_count  # The maximum number of negligible weights in one K block of a column.
    index_t is_uncached  # Whether the weights exceed the caches, so that even a small M prefetches a whole panel.


# The A operand. Each row consists of `segment_count` segments of `segment_depth` floats.
cdef struct InputRows:
    const float* a             # If `indirection` is NULL, row i is one segment at `a + i * row_stride`.
    index_t row_stride
    const float** indirection  # Entry `i * segment_count + s` is segment s of row i, or NULL for zeros.
    index_t segment_count
    index_t segment_depth


cdef enum:
    INNER_PRODUCT_ROWS = 168        # The maximum number of rows that are packed at once.
    INNER_PRODUCT_ROW_FLOATS = 560  # Scratch per row. An odd number of cache lines avoids set conflicts.
    INNER_PRODUCT_WIDTH = 48        # A column range must start at a multiple of it.


# Multiplies `row_count` rows by the columns [column, end_column). The outputs start at row `output_row`.
cdef void multiply_inner_product(const InputRows* inputs, index_t row_count, const InnerProductWeights* weights,
                                 index_t column, index_t end_column, const Epilogue* epilogue, index_t output_row,
                                 float* scratch) noexcept nogil
