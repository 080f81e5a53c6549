from nnrt.kernels.conv.window cimport OutputBlock, WindowParams


# Computes the whole vectors of channels, or returns False if the window is not supported.
cdef bint try_convolve_tiles(const WindowParams* params, const OutputBlock* block) noexcept nogil
