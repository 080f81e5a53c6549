"""The kernel that calls an extension's native function. A nonzero return value fails the execution."""

from nnrt.kernels.abi cimport KERNEL_FAILED, OK, Context, index_t


cdef struct Tensor:
    void* data
    index_t rank
    const index_t* shape

ctypedef int (*Function)(const Tensor* inputs, index_t input_count, const Tensor* outputs,
                         index_t output_count) noexcept nogil

cdef struct Call:
    Function function
    index_t input_count
    index_t output_count
    Tensor* table
    index_t operands[1]  # For each input and output: its address, its rank and its sizes.


cdef api int call_extension(const Call* a, Context* context) noexcept nogil:
    """Call an extension's native function."""
    cdef const index_t* operand = a.operands
    cdef index_t index
    for index in range(a.input_count + a.output_count):
        a.table[index] = Tensor(<void*>operand[0], operand[1], operand + 2)
        operand += 2 + operand[1]
    context.fault[0] = a.function(a.table, a.input_count, a.table + a.input_count, a.output_count)
    return KERNEL_FAILED if context.fault[0] else OK
