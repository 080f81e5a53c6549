from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue


# The operands of A (M, K) @ B (K, N). N is in the epilogue. Strides count elements.
cdef struct GemmOperands:
    const float* a
    index_t row_count
    index_t depth
    index_t a_row_stride
    index_t a_depth_stride
    const void* b
    index_t format          # A `WeightFormat`.
    index_t panel_width     # Columns in each panel of B but the last.
    index_t b_depth_stride  # The strides of B apply only to the STRIDED format.
    index_t b_column_stride


# Cache-blocked GEMM of any size. Unless `b` is packed float32, each thread needs SCRATCH_BYTES of `scratch`.
cdef void multiply_serial(const GemmOperands* operands, const Epilogue* epilogue, float* scratch) noexcept nogil
cdef void multiply_parallel(const GemmOperands* operands, const Epilogue* epilogue, float* scratch,
                            Context* context) noexcept nogil

# Packs a strided (depth, column_count) matrix into a panel whose rows are zero-padded to whole vectors.
cdef void pack_panel(float* panel, const float* b, index_t depth, index_t column_count, index_t depth_stride,
                     index_t column_stride) noexcept nogil


cdef enum:
    BLOCK_DEPTH = 512
    SCRATCH_FLOATS = BLOCK_DEPTH * 64
