from nnrt.kernels.conv.window cimport OutputBlock, WindowParams


cdef void convolve_winograd(const WindowParams* params, const OutputBlock* block) noexcept nogil
