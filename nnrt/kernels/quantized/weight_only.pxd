from nnrt.kernels.abi cimport Context, index_t
from nnrt.kernels.gemm.epilogue cimport Epilogue
from nnrt.kernels.quantized.weight_format cimport QuantizedWeights


cdef struct WeightOnlyGemmArgs:
    const float* x
    index_t rows
    index_t row_stride
    index_t depth
    QuantizedWeights weights
    float* scratch  # For the blocked GEMM. NULL if `rows` is provably at most DIRECT_ROWS.
    Epilogue epilogue


cdef api int gemm_quantized_weights(const WeightOnlyGemmArgs* args, Context* context) noexcept nogil
