# The epilogue of a GEMM or convolution: bias, residual and activation in registers, then a fused elementwise
# expression on each stored block. The output is a dense matrix with one column per output channel.
# `plan_epilogue` in devices/cpu/matmul/epilogue.py supplies the fields.

from libc.math cimport INFINITY

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.elementwise.fused cimport Instruction, run_block
from nnrt.kernels.gemm.microkernel cimport HardSwishParams, Panel


# It ends in a flexible array, so it must be the last field of a kernel's argument struct.
cdef struct Epilogue:
    const float* bias              # Padded to whole vectors.
    const float* residual          # May alias `out`; or NULL.
    index_t residual_stride
    index_t residual_column_count  # Only kernels that use a `Panel` support fewer than `column_count`.
    float* out
    index_t column_count
    const float* negative_slopes   # Of a leaky ReLU, padded to whole vectors; or NULL.
    float clamp_min
    float clamp_max
    HardSwishParams hard_swish
    int has_hard_swish
    index_t is_flat                # Whether the expression may treat consecutive rows as one row, to fill its vectors.
    index_t instruction_count
    Instruction instructions[1]


cdef inline void init_epilogue(Epilogue* epilogue, float* out, index_t column_count) noexcept nogil:
    """Initialize an identity epilogue, which only stores the accumulators to `out`."""
    epilogue.bias = NULL
    epilogue.residual = NULL
    epilogue.residual_stride = 0
    epilogue.out = out
    epilogue.column_count = column_count
    epilogue.negative_slopes = NULL
    epilogue.clamp_min = -INFINITY
    epilogue.clamp_max = INFINITY
    epilogue.has_hard_swish = False
    epilogue.instruction_count = 0
    epilogue.residual_column_count = column_count


cdef inline const HardSwishParams* get_hard_swish(const Epilogue* epilogue) noexcept nogil:
    return &epilogue.hard_swish if epilogue.has_hard_swish else NULL


cdef inline void bind_epilogue(Panel* panel, const Epilogue* epilogue, index_t row, index_t column) noexcept nogil:
    """Copy the epilogue into `panel`, whose first output element is at (`row`, `column`)."""
    panel.bias = epilogue.bias + column if epilogue.bias else NULL
    panel.clamp_min = epilogue.clamp_min
    panel.clamp_max = epilogue.clamp_max
    panel.hard_swish = get_hard_swish(epilogue)
    panel.residual = epilogue.residual + row * epilogue.residual_stride + column if epilogue.residual else NULL
    panel.negative_slopes = epilogue.negative_slopes + column if epilogue.negative_slopes else NULL
    panel.residual_column_count = epilogue.residual_column_count - column
    panel.residual_stride = epilogue.residual_stride
    panel.out = epilogue.out + row * epilogue.column_count + column
    panel.out_stride = epilogue.column_count


cdef inline void apply_fused_elementwise(const Epilogue* epilogue, index_t row, index_t row_count, index_t column,
                                         index_t column_count) noexcept nogil:
    """Evaluate the fused elementwise expression in place on a stored output block. Call it once per block."""
    if epilogue.instruction_count and epilogue.is_flat and column_count == epilogue.column_count:
        run_block(epilogue.instructions, 0, 1, row * column_count, row_count * column_count)
    elif epilogue.instruction_count:
        run_block(epilogue.instructions, row, row_count, column, column_count)
