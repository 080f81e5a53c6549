from nnrt.kernels.abi cimport index_t


# Applies SILU, GELU, TANH_GELU or ELU to a matrix. Strides count floats, and `out` may equal `x`.
cdef void apply_gated_activation(index_t function, float* out, index_t out_stride, const float* x, index_t x_stride,
                                 index_t row_count, index_t column_count) noexcept nogil
