# The packed format of signed 4-bit or 8-bit weights, with a scale and a zero point per block of each column.
#
# All arrays are padded to whole panels. 8-bit weights have the element order of a float panel. 4-bit weights are packed
# eight to an int32, which holds eight consecutive K indices of one column, lowest nibble first. Unpacking therefore
# needs no cross-lane shuffle.

from libc.stdint cimport int8_t, int32_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.gemm.gemv cimport load_weights
from nnrt.kernels.simd.vector cimport LANES, REGISTERS, vfloat, vint, vload_int, vload_int8, vsplat, vstore, vto_float


cdef extern from "simd_nibbles.h" nogil:
    vfloat vnibble(vint, int index)


cdef enum:
    QPANEL_VECTORS = 2 + REGISTERS // 32 * 2
    QPANEL_WIDTH = QPANEL_VECTORS * LANES
    NIBBLE_GROUP_SIZE = 8  # Along K. With 4-bit weights, each block starts at a multiple of this.


cdef struct BlockValues:
    const void* values
    index_t format  # The element format of `values`, as `load_weights` takes it.


cdef struct QuantizedWeights:
    const char* quantized
    index_t bits
    index_t panel_bytes
    index_t block_size       # Along K. The last block may be shorter.
    index_t block_count
    BlockValues scales
    BlockValues zero_points  # `values` is NULL if all zero points are 0.


cdef inline const char* locate_weights(
    const QuantizedWeights* weights, index_t panel, index_t k, const int bits
) noexcept nogil:
    """Return the address of row `k` of a panel or, for 4-bit weights, of the nibble group that contains it."""
    cdef index_t bytes_per_column = k if bits == 8 else (k & -NIBBLE_GROUP_SIZE) // 2
    return weights.quantized + panel * weights.panel_bytes + bytes_per_column * QPANEL_WIDTH


cdef inline vfloat load_quantized(const char* quantized, index_t k_offset, int vector, const int bits) noexcept nogil:
    """Load one vector of row `k_offset` after `quantized` as float32. Requires `k_offset < NIBBLE_GROUP_SIZE`."""
    if bits == 8:
        return vto_float(vload_int8(<const int8_t*>quantized + k_offset * QPANEL_WIDTH + vector * LANES))
    return vnibble(vload_int(<const int32_t*>quantized + vector * LANES), <int>k_offset)


cdef inline void load_block_values(vfloat* loaded, const BlockValues* block_values, index_t index) noexcept nogil:
    """Load the scales or zero points of one block. `index` counts the blocks of all panels."""
    cdef int j
    for j in range(QPANEL_VECTORS):
        if block_values.values:
            loaded[j] = load_weights(block_values.values, index * QPANEL_WIDTH + j * LANES, block_values.format)
        else:
            loaded[j] = vsplat(0)


cdef inline void _dequantize_rows(float* out, const QuantizedWeights* weights, index_t panel, index_t k, index_t end,
                                  const int bits) noexcept nogil:
    cdef vfloat[QPANEL_VECTORS] scales, zero_points
    cdef index_t block = k // weights.block_size, stop, k_offset
    cdef const char* quantized
    cdef int j
    while k < end:
        load_block_values(scales, &weights.scales, panel * weights.block_count + block)
        load_block_values(zero_points, &weights.zero_points, panel * weights.block_count + block)
        block += 1
        stop = min(block * weights.block_size, end)
        while k < stop:
            quantized = locate_weights(weights, panel, k, bits)
            k_offset = k & (NIBBLE_GROUP_SIZE - 1) if bits == 4 else 0
            for j in range(QPANEL_VECTORS):
                vstore(out, (load_quantized(quantized, k_offset, j, bits) - zero_points[j]) * scales[j])
                out += LANES
            k += 1


cdef inline void dequantize_panel(
    float* out, const QuantizedWeights* weights, index_t panel, index_t k, index_t depth
) noexcept nogil:
    """Dequantize rows [k, k + depth) of a panel to `out`."""
    if weights.bits == 8:
        _dequantize_rows(out, weights, panel, k, k + depth, 8)
    else:
        _dequantize_rows(out, weights, panel, k, k + depth, 4)
