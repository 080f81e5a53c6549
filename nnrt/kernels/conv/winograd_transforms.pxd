# The input, output and weight transforms of winograd.pyx.

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.conv.window cimport OutputBlock, WindowParams
from nnrt.kernels.conv.winograd_tiling cimport WinogradTiling


cdef enum:
    MAX_POINTS = 10
    MAX_PAIRS = 4
    MAX_TILE = 36


# F(m, r) along one axis. The interpolation points are 0, pairs p and -p, and infinity. One point means no transform.
cdef struct WinogradVariant:
    int points
    int outputs                          # Output positions per tile.
    int chunks                           # The window is split into this many sub-windows, `outputs` taps apart.
    float[MAX_PAIRS][MAX_POINTS] powers  # p**k for each p.
    float[MAX_PAIRS] vanishing           # The monic polynomial in x**2 with a root at every p, constant term first.
    float[MAX_PAIRS][MAX_PAIRS] others   # The same polynomial without the root at each p in turn.
    float[MAX_POINTS][3] weight_factors  # The first three columns of the weight transform.


cdef struct TileBuffers:
    WinogradTiling vertical
    WinogradTiling horizontal
    int height             # In points.
    int width
    float* inputs          # (points, tiles, channels)
    index_t input_stride
    float* products        # (points, tiles, a panel's columns)
    index_t product_stride
    const char* is_unsafe  # For each tile.


cdef void transform_input(const WindowParams* params, const OutputBlock* block, const TileBuffers* tiles) noexcept nogil

# Apply the output transform and the epilogue for filters [`start`, `end`).
cdef void transform_output(const WindowParams* params, const OutputBlock* block, const TileBuffers* tiles,
                           index_t start, index_t end) noexcept nogil

# Transform `weights` of shape (3, 3, `count`). The points are `count | LANES` floats apart in `target`.
cdef void transform_weights(const WinogradVariant* variant, const float* weights, index_t count,
                            float* target) noexcept nogil
