# The instruction set of fused elementwise expressions, and the entry point that GEMM epilogues call.

from nnrt.kernels.abi cimport index_t


cpdef enum Opcode:
    END, STORE, SPILL
    # These read the accumulator and the immediates. CALL applies a function of float32_functions.pyx.
    AFFINE, CLAMP, LEAKY_RELU, ABS, SQRT, FLOOR, CEIL, ROUND, TRUNC, EXP, EXPM1, TANH, SIGMOID, ERF, CALL
    # These read the accumulator and one operand. WHERE and WHERE_NOT also test `condition_slot`.
    LOAD, ADD, SUBTRACT, REVERSE_SUBTRACT, MULTIPLY, DIVIDE, REVERSE_DIVIDE, MINIMUM, MAXIMUM, POW, REVERSE_POW
    EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, WHERE, WHERE_NOT

cpdef enum OperandMode:
    CONTIGUOUS  # float32, with unit stride along a row.
    BROADCAST   # float32, one value per row.
    SPILLED
    INTEGERS    # A type that `load_integers` accepts, with unit stride along a row.
    CONVERTED   # Any storage type and stride.

cpdef enum:
    MAX_NODES = 40  # Per expression. Each node spills at most one value.
    MAX_INSTRUCTIONS = 4 * MAX_NODES + 1  # A load, an operation, a store and a spill per node, plus END.

# The granularity at which a matrix is partitioned into tasks.
cdef enum:
    BLOCK_ROWS = 8
    BLOCK_COLUMNS = 4096


# One instruction of a fused elementwise expression. It combines the accumulator with at most one matrix operand.
cdef struct Instruction:
    int opcode
    int mode
    int storage_type        # The StorageType of a memory operand.
    short slot              # The spill slot of the operand, or the Function that CALL applies.
    short condition_slot    # The spill slot that WHERE and WHERE_NOT test.
    float first_immediate   # The scale of AFFINE, the lower bound of CLAMP, or the negative slope of LEAKY_RELU.
    float second_immediate  # The offset of AFFINE, or the upper bound of CLAMP.
    char* data
    index_t row_stride      # In bytes.
    index_t column_stride


# Executes `instructions` up to END on one block of their operands. Other kernels call it from their epilogues.
cdef void run_block(const Instruction* instructions, index_t row, index_t row_count, index_t column,
                    index_t column_count) noexcept nogil
