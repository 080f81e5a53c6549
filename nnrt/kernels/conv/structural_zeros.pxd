from nnrt.kernels.conv.window cimport OutputBlock, WindowParams


# Requires `params.mask`, and a residual that does not alias the output. Runs before the fused elementwise expression.
cdef void recompute_nan_outputs(const WindowParams* params, const OutputBlock* block, bint is_depthwise) noexcept nogil
