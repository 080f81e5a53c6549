from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.quantized.weight_format cimport BlockValues


cdef struct BlockGemmArgs:
    const float* x
    index_t rows
    index_t row_stride
    index_t depth
    const char* quantized
    index_t stream_bytes
    index_t bits              # 4 or 7 for unsigned weights, or 8 for signed ones. 7 bits take a byte.
    index_t chunk_size        # 16 or 32.
    index_t chunk_count       # Of a row.
    index_t chunks_per_block
    BlockValues scales        # Panels with one row per block.
    BlockValues zero_points   # Relative to the middle of the weights' range. `values` is NULL if all are 0.
    void* quantized_rows      # Scratch for the chunks of whole row groups.
    char* unpacked_weights    # Scratch for one panel of bytes per thread, or NULL to unpack nibbles in registers.
    Epilogue epilogue


cdef api int gemm_integer_blocks(const BlockGemmArgs* args, Context* context) noexcept nogil
