from nnrt.kernels.conv.window cimport OutputBlock, WindowParams


cdef void convolve_depthwise(const WindowParams* params, const OutputBlock* block) noexcept nogil
cdef void compute_pool(const WindowParams* params, const OutputBlock* block, bint is_max) noexcept nogil
