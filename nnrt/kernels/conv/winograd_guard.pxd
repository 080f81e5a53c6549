from nnrt.kernels.abi cimport index_t
from nnrt.kernels.conv.window cimport OutputBlock, WindowParams
from nnrt.kernels.conv.winograd_tiling cimport WinogradTiling


# Returns the address after `guard`, which has `channels` scales.
cdef const void* get_next_guard(const void* guard, index_t channels) noexcept nogil

# Sets `is_unsafe` for each tile of the block, in row-major order, and returns the number of unsafe tiles.
cdef index_t find_unsafe_tiles(const WindowParams* params, const OutputBlock* block, const WinogradTiling* vertical,
                               const WinogradTiling* horizontal, char* is_unsafe) noexcept nogil

# Computes the unsafe tiles by direct convolution, and applies the epilogue except for its fused expression.
cdef void convolve_unsafe_tiles(const WindowParams* params, const OutputBlock* block, const WinogradTiling* vertical,
                                const WinogradTiling* horizontal, const char* is_unsafe) noexcept nogil
