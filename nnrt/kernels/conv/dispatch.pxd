from nnrt.kernels.conv.window cimport OutputBlock, WindowParams


cdef void compute_block(const WindowParams* params, const OutputBlock* block) noexcept nogil
