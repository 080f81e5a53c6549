from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.conv.window cimport OutputBlock, WindowParams
from nnrt.kernels.gemm.microkernel cimport Panel


cdef void convolve_gemm(const WindowParams* params, const OutputBlock* block) noexcept nogil
cdef void convolve_sparse_input(const WindowParams* params, const OutputBlock* block) noexcept nogil
cdef void convolve_dot(const WindowParams* params, const OutputBlock* block) noexcept nogil
cdef void convolve_small_n(const WindowParams* params, const OutputBlock* block) noexcept nogil
cdef void convolve_inner_product(const WindowParams* params, const OutputBlock* block) noexcept nogil


# Runs the fastest microkernel for `panel`, among those that sum in blocks if K exceeds MAX_SERIAL_TERMS.
cdef void multiply_windows(const Panel* panel, index_t rows) noexcept nogil

# Multiplies the rows of `panel` by weight matrix `matrix_index` with Winograd's inner product. Each segment of `panel`
# is a multiple of `length`. `scratch` holds the prepared rows, then one pointer per `length` values of each row.
cdef void multiply_panel_inner_product(const WindowParams* params, index_t matrix_index, const Panel* panel,
                                       index_t rows, index_t length, const Epilogue* epilogue, index_t first_result,
                                       float* scratch) noexcept nogil
