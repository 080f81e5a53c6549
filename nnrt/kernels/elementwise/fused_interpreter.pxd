# The interpreter of fused elementwise instructions: an accumulator machine.
#
# The accumulator is a tile of vector registers, so one dispatch serves up to MAX_TILE_VECTORS vectors. Booleans and
# narrow integers are represented as float32 between load and store.

from libc.stdint cimport int8_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.elementwise.float32_functions cimport apply_float32
from nnrt.kernels.elementwise.fused cimport (
    ABS, ADD, AFFINE, BROADCAST, CEIL, CLAMP, CONTIGUOUS, DIVIDE, END, EQUAL, ERF, EXP, EXPM1, FLOOR, GREATER,
    GREATER_EQUAL, INTEGERS, LEAKY_RELU, LESS, LESS_EQUAL, LOAD, MAXIMUM, MINIMUM, MULTIPLY, NOT_EQUAL, POW,
    REVERSE_DIVIDE, REVERSE_SUBTRACT, ROUND, SIGMOID, SPILL, SPILLED, SQRT, STORE, SUBTRACT, TANH, TRUNC, WHERE,
    WHERE_NOT, Instruction,
)
from nnrt.kernels.elementwise.fused_conversion cimport load_converted, load_integers, store_converted
from nnrt.kernels.elementwise.gated_activations cimport apply_gated_activation
from nnrt.kernels.elementwise.generic cimport Function
from nnrt.kernels.simd.functions cimport vabs, vclamp, verf, vexp, vexpm1, vmaximum, vminimum, vsigmoid, vtanh
from nnrt.kernels.simd.vector cimport (
    LANES, prefetch, vceil, vequal, vfloat, vfloor, vint, vless, vless_equal, vload, vload_small, vload_part, vmask,
    vnot_equal, vround, vselect, vsplat, vsqrt, vstore_small, vstore_int8, vstore_part, vtrunc, vtruncate_to_int,
)


cdef extern from "simd_narrow.h" nogil:
    void vstore_four_int8(int8_t*, const vint*)

cdef enum:
    MAX_TILE_VECTORS = 8
    # Prefetching costs up to 10% for operands in L2. It gains 20% in L3, and 50% or more in main memory.
    MIN_PREFETCH_OFFSET = 1 << 17
    PREFETCH_DISTANCE = 2048


cdef inline vfloat _load_lanes(const float* data, index_t lane_count, bint has_fixed_count) noexcept nogil:
    if has_fixed_count:
        return vload_small(data, lane_count)
    # With AVX-512 a mask costs less than a branch.
    return vload(data) if LANES < 16 and lane_count == LANES else vload_part(data, lane_count)


cdef inline void _store_lanes(float* data, vfloat x, index_t lane_count, bint has_fixed_count) noexcept nogil:
    if has_fixed_count or LANES < 16:
        vstore_small(data, x, lane_count)
    else:
        vstore_part(data, x, lane_count)


cdef inline void _store_bytes(int8_t* data, index_t stride, const vfloat* x, bint is_vertical,
                              int vector_count) noexcept nogil:
    cdef vint[MAX_TILE_VECTORS] values
    cdef int j
    for j in range(vector_count):
        values[j] = vtruncate_to_int(x[j])
    if is_vertical or vector_count < 4:
        for j in range(vector_count):
            vstore_int8(data + j * (stride if is_vertical else LANES), values[j])
    else:
        for j in range(vector_count // 4):
            vstore_four_int8(data + 4 * j * LANES, values + 4 * j)


cdef inline void _prefetch_operand(const Instruction* instruction, const char* data, int vector_count) noexcept nogil:
    """Prefetch a large operand: instruction dispatch keeps the processor from issuing its loads early."""
    cdef int j
    if data - instruction.data >= MIN_PREFETCH_OFFSET:
        for j in range(vector_count * LANES // 16):
            prefetch(data + PREFETCH_DISTANCE + 64 * j)


cdef inline vfloat _convert_mask(vmask mask) noexcept nogil:
    return vselect(mask, vsplat(1), vsplat(0))


# One tile of an operand. After inlining, its flags and `vector_count` are compile-time constants.
cdef struct TileOperand:
    const char* data
    index_t stride
    index_t lane_count
    bint has_fixed_count  # Whether `lane_count` is a compile-time constant.
    bint is_broadcast


cdef inline vfloat _load_operand(TileOperand y, int j) noexcept nogil:
    cdef const float* data = <const float*>(y.data + j * y.stride)
    return vsplat(data[0]) if y.is_broadcast else _load_lanes(data, y.lane_count, y.has_fixed_count)


cdef inline void _apply_binary(int opcode, vfloat* x, TileOperand y, const vfloat* condition,
                               int vector_count) noexcept nogil:
    cdef vfloat[MAX_TILE_VECTORS] x_copy, y_copy
    cdef int j
    if opcode == LOAD:
        for j in range(vector_count):
            x[j] = _load_operand(y, j)
    elif opcode == ADD:
        for j in range(vector_count):
            x[j] = x[j] + _load_operand(y, j)
    elif opcode == MULTIPLY:
        for j in range(vector_count):
            x[j] = x[j] * _load_operand(y, j)
    elif opcode == SUBTRACT:
        for j in range(vector_count):
            x[j] = x[j] - _load_operand(y, j)
    elif opcode == REVERSE_SUBTRACT:
        for j in range(vector_count):
            x[j] = _load_operand(y, j) - x[j]
    elif opcode == DIVIDE:
        for j in range(vector_count):
            x[j] = x[j] / _load_operand(y, j)
    elif opcode == REVERSE_DIVIDE:
        for j in range(vector_count):
            x[j] = _load_operand(y, j) / x[j]
    elif opcode == MINIMUM:
        for j in range(vector_count):
            x[j] = vminimum(x[j], _load_operand(y, j))
    elif opcode == MAXIMUM:
        for j in range(vector_count):
            x[j] = vmaximum(x[j], _load_operand(y, j))
    elif opcode == EQUAL:
        for j in range(vector_count):
            x[j] = _convert_mask(vequal(x[j], _load_operand(y, j)))
    elif opcode == NOT_EQUAL:
        for j in range(vector_count):
            x[j] = _convert_mask(vnot_equal(x[j], _load_operand(y, j)))
    elif opcode == LESS:
        for j in range(vector_count):
            x[j] = _convert_mask(vless(x[j], _load_operand(y, j)))
    elif opcode == LESS_EQUAL:
        for j in range(vector_count):
            x[j] = _convert_mask(vless_equal(x[j], _load_operand(y, j)))
    elif opcode == GREATER:
        for j in range(vector_count):
            x[j] = _convert_mask(vless(_load_operand(y, j), x[j]))
    elif opcode == GREATER_EQUAL:
        for j in range(vector_count):
            x[j] = _convert_mask(vless_equal(_load_operand(y, j), x[j]))
    elif opcode == WHERE:
        for j in range(vector_count):
            x[j] = vselect(vequal(condition[j], vsplat(0)), _load_operand(y, j), x[j])
    elif opcode == WHERE_NOT:
        for j in range(vector_count):
            x[j] = vselect(vequal(condition[j], vsplat(0)), x[j], _load_operand(y, j))
    else:
        # Pass copies: taking the address of `x` would force it out of registers.
        for j in range(vector_count):
            x_copy[j] = x[j] if opcode == POW else _load_operand(y, j)
            y_copy[j] = _load_operand(y, j) if opcode == POW else x[j]
        apply_float32(Function.POW, vector_count, y.lane_count, x_copy, x_copy, y_copy)
        for j in range(vector_count):
            x[j] = x_copy[j]


cdef inline void run_tile(const Instruction* instruction, vfloat* spill_slots, index_t row, index_t column,
                          index_t lane_count, bint has_fixed_count, bint is_vertical, int vector_count) noexcept nogil:
    """Execute the instructions up to END on `vector_count` vectors of `lane_count` lanes.

    `has_fixed_count` is explicit because the compiler spills the accumulator if it must infer that `lane_count` is
    constant.
    """
    cdef vfloat[MAX_TILE_VECTORS] x, x_copy, converted
    cdef vfloat first_immediate, second_immediate
    cdef const vfloat* condition
    cdef char* data
    cdef index_t stride
    cdef int j, opcode
    # Most expressions start with a contiguous load, so this special case saves one dispatch.
    if instruction.opcode == LOAD and instruction.mode == CONTIGUOUS:
        data = instruction.data + row * instruction.row_stride + column * sizeof(float)
        if vector_count == MAX_TILE_VECTORS and not is_vertical:
            _prefetch_operand(instruction, data, vector_count)
        stride = instruction.row_stride if is_vertical else <index_t>sizeof(vfloat)
        _apply_binary(LOAD, x, TileOperand(data, stride, lane_count, has_fixed_count, False), NULL, vector_count)
    else:
        instruction -= 1
        for j in range(vector_count):
            x[j] = vsplat(0)
    while True:
        instruction += 1
        opcode = instruction.opcode
        if opcode >= LOAD:
            data = instruction.data + row * instruction.row_stride + column * instruction.column_stride
            stride, condition = instruction.row_stride, spill_slots + instruction.condition_slot * vector_count
            if instruction.mode == BROADCAST:
                _apply_binary(
                    opcode, x, TileOperand(data, stride if is_vertical else 0, lane_count, has_fixed_count, True),
                    condition, vector_count,
                )
                continue
            if instruction.mode == SPILLED:
                data, stride = <char*>(spill_slots + instruction.slot * vector_count), sizeof(vfloat)
            elif instruction.mode == INTEGERS and has_fixed_count and lane_count == LANES:
                load_integers(
                    converted, vector_count, instruction.storage_type, data,
                    stride if is_vertical else LANES * instruction.column_stride,
                )
                data, stride = <char*>converted, sizeof(vfloat)
            elif instruction.mode >= INTEGERS:
                for j in range(vector_count):
                    x_copy[j] = x[j]
                load_converted(
                    converted, vector_count, instruction, data,
                    stride if is_vertical else LANES * instruction.column_stride, lane_count,
                )
                for j in range(vector_count):
                    x[j] = x_copy[j]
                data, stride = <char*>converted, sizeof(vfloat)
            elif vector_count == MAX_TILE_VECTORS and not is_vertical:
                _prefetch_operand(instruction, data, vector_count)
            stride = stride if is_vertical else <index_t>sizeof(vfloat)
            _apply_binary(
                opcode, x, TileOperand(data, stride, lane_count, has_fixed_count, False), condition, vector_count
            )
        elif opcode == STORE:
            data = instruction.data + row * instruction.row_stride + column * instruction.column_stride
            stride = instruction.row_stride if is_vertical else <index_t>sizeof(vfloat)
            if instruction.mode == CONTIGUOUS:
                if vector_count == MAX_TILE_VECTORS and not is_vertical:
                    _prefetch_operand(instruction, data, vector_count)
                for j in range(vector_count):
                    _store_lanes(<float*>(data + j * stride), x[j], lane_count, has_fixed_count)
            elif instruction.column_stride == 1 and has_fixed_count and lane_count == LANES:
                _store_bytes(<int8_t*>data, stride, x, is_vertical, vector_count)
            else:
                for j in range(vector_count):
                    x_copy[j] = x[j]
                store_converted(
                    x_copy, vector_count, instruction, data,
                    stride if is_vertical else LANES * instruction.column_stride, lane_count,
                )
                for j in range(vector_count):
                    x[j] = x_copy[j]
            if instruction[1].opcode == END:
                return
        elif opcode == SPILL:
            for j in range(vector_count):
                spill_slots[instruction.slot * vector_count + j] = x[j]
        elif opcode == AFFINE:
            first_immediate = vsplat(instruction.first_immediate)
            second_immediate = vsplat(instruction.second_immediate)
            for j in range(vector_count):
                x[j] = x[j] * first_immediate + second_immediate
        elif opcode == CLAMP:
            first_immediate = vsplat(instruction.first_immediate)
            second_immediate = vsplat(instruction.second_immediate)
            for j in range(vector_count):
                x[j] = vclamp(x[j], first_immediate, second_immediate)
        elif opcode == LEAKY_RELU:
            first_immediate = vsplat(instruction.first_immediate)
            for j in range(vector_count):
                x[j] = vselect(vless(x[j], vsplat(0)), x[j] * first_immediate, x[j])
        elif opcode == ABS:
            for j in range(vector_count):
                x[j] = vabs(x[j])
        elif opcode == SQRT:
            for j in range(vector_count):
                x[j] = vsqrt(x[j])
        elif opcode == FLOOR:
            for j in range(vector_count):
                x[j] = vfloor(x[j])
        elif opcode == CEIL:
            for j in range(vector_count):
                x[j] = vceil(x[j])
        elif opcode == ROUND:
            for j in range(vector_count):
                x[j] = vround(x[j])
        elif opcode == TRUNC:
            for j in range(vector_count):
                x[j] = vtrunc(x[j])
        elif opcode == EXP:
            for j in range(vector_count):
                x[j] = vexp(x[j])
        elif opcode == EXPM1:
            for j in range(vector_count):
                x[j] = vexpm1(x[j])
        elif opcode == TANH:
            for j in range(vector_count):
                x[j] = vtanh(x[j])
        elif opcode == SIGMOID:
            for j in range(vector_count):
                x[j] = vsigmoid(x[j])
        elif opcode == ERF:
            for j in range(vector_count):
                x[j] = verf(x[j])
        elif opcode == END:
            return
        else:
            for j in range(vector_count):
                x_copy[j] = x[j]
            if instruction.slot >= Function.SILU:
                apply_gated_activation(instruction.slot, <float*>x_copy, 0, <float*>x_copy, 0, 1, vector_count * LANES)
            else:
                apply_float32(instruction.slot, vector_count, lane_count, x_copy, x_copy, x_copy)
            for j in range(vector_count):
                x[j] = x_copy[j]
