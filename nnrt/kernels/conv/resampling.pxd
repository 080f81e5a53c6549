from nnrt.kernels.conv.window cimport OutputBlock, WindowParams


cdef void resample_bilinear(const WindowParams* params, const OutputBlock* block) noexcept nogil
