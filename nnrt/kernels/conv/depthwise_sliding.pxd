from nnrt.kernels.abi cimport index_t
from nnrt.kernels.conv.window cimport OutputBlock, WindowAxis, WindowParams


# Computes the channels from `first_channel` on, or returns False if the window is not supported.
cdef bint try_convolve_square(const WindowParams* params, const OutputBlock* block,
                              index_t first_channel) noexcept nogil

# Stores a vector of zeros at each offset of `row` that is read, from input column `x` on.
cdef void clear_padding_row(float* row, const WindowAxis* columns, index_t x, index_t end_column) noexcept nogil
