"""Grouped GEMM: each row is multiplied by one of several matrices, which are packed side by side as a single one.

Consecutive rows with the same index are one call of the ordinary kernel. The epilogue must be the identity.
"""

from libc.stdint cimport int64_t

from nnrt.kernels.abi cimport OK, Context, index_t
from nnrt.kernels.gemm.gemv cimport PACKED_FLOAT32
from nnrt.kernels.gemm.packed cimport PackedGemmParams, gemm_packed
from nnrt.kernels.quantized.block_gemm cimport BlockGemmArgs, gemm_integer_blocks
from nnrt.kernels.quantized.weight_format cimport BlockValues
from nnrt.kernels.quantized.weight_only cimport WeightOnlyGemmArgs, gemm_quantized_weights


cdef struct RowGroups:
    const int64_t* indices  # Each selects a matrix, and is in range.
    index_t index_count
    index_t rows_per_index
    index_t weight_stride   # In bytes, from one matrix to the next.
    index_t block_stride    # In elements, from one matrix's scales or zero points to the next's.


cdef struct Group:
    index_t end  # Of its indices.
    index_t matrix
    index_t row
    index_t row_count


cdef inline bint _find_next_group(Group* group, const RowGroups* groups, Context* context) noexcept nogil:
    """Advance `group`, whose `end` starts at 0. Return False after the last one, or if the execution is stopping."""
    cdef index_t start = group.end
    if start == groups.index_count or context.must_stop(context, 0):
        return False
    group.matrix = groups.indices[start]
    while group.end < groups.index_count and groups.indices[group.end] == group.matrix:
        group.end += 1
    group.row, group.row_count = start * groups.rows_per_index, (group.end - start) * groups.rows_per_index
    return True


cdef inline void _advance_block_values(BlockValues* block_values, index_t count) noexcept nogil:
    cdef index_t element_bytes = 4 if block_values.format == PACKED_FLOAT32 else 2
    if block_values.values:
        block_values.values = <const char*>block_values.values + count * element_bytes


cdef struct GroupedPackedArgs:
    RowGroups groups
    PackedGemmParams gemm


cdef api int gemm_packed_grouped(const GroupedPackedArgs* args, Context* context) noexcept nogil:
    """Run `gemm_packed` on each group of rows; chosen for a product with matrices that are gathered from a stack."""
    cdef Group group = Group(0, 0, 0, 0)
    cdef PackedGemmParams gemm
    while _find_next_group(&group, &args.groups, context):
        gemm = args.gemm
        gemm.operands.a += group.row * gemm.operands.a_row_stride
        gemm.operands.row_count = group.row_count
        gemm.operands.b = <const char*>gemm.operands.b + group.matrix * args.groups.weight_stride
        gemm.epilogue.out += group.row * gemm.epilogue.column_count
        gemm_packed(&gemm, context)
    return OK


cdef struct GroupedWeightOnlyArgs:
    RowGroups groups
    WeightOnlyGemmArgs gemm


cdef api int gemm_quantized_weights_grouped(const GroupedWeightOnlyArgs* args, Context* context) noexcept nogil:
    """Run `gemm_quantized_weights` on each group of rows; chosen for a block-quantized stack of matrices."""
    cdef Group group = Group(0, 0, 0, 0)
    cdef WeightOnlyGemmArgs gemm
    while _find_next_group(&group, &args.groups, context):
        gemm = args.gemm
        gemm.x += group.row * gemm.row_stride
        gemm.rows = group.row_count
        gemm.weights.quantized += group.matrix * args.groups.weight_stride
        _advance_block_values(&gemm.weights.scales, group.matrix * args.groups.block_stride)
        _advance_block_values(&gemm.weights.zero_points, group.matrix * args.groups.block_stride)
        gemm.epilogue.out += group.row * gemm.epilogue.column_count
        gemm_quantized_weights(&gemm, context)
    return OK


cdef struct GroupedBlockArgs:
    RowGroups groups
    BlockGemmArgs gemm


cdef api int gemm_integer_blocks_grouped(const GroupedBlockArgs* args, Context* context) noexcept nogil:
    """Run `gemm_integer_blocks` on each group of rows; chosen for such a stack if the model allows int8 inputs."""
    cdef Group group = Group(0, 0, 0, 0)
    cdef BlockGemmArgs gemm
    while _find_next_group(&group, &args.groups, context):
        gemm = args.gemm
        gemm.x += group.row * gemm.row_stride
        gemm.rows = group.row_count
        gemm.quantized += group.matrix * args.groups.weight_stride
        _advance_block_values(&gemm.scales, group.matrix * args.groups.block_stride)
        _advance_block_values(&gemm.zero_points, group.matrix * args.groups.block_stride)
        gemm.epilogue.out += group.row * gemm.epilogue.column_count
        gemm_integer_blocks(&gemm, context)
    return OK
