# The functions of the generic elementwise kernels. Dispatch compares ranges of values, so the order matters.

cpdef enum Function:
    # Independent of signedness, so among the integers only the unsigned types implement these.
    ADD, SUBTRACT, MULTIPLY, NEGATIVE, EQUAL, NOT_EQUAL, WHERE, TO_BOOL
    BITWISE_INVERT, BITWISE_AND, BITWISE_OR, BITWISE_XOR, BITWISE_LEFT_SHIFT
    # For every type.
    ABS, SIGN, MINIMUM, MAXIMUM, CLIP, LESS, LESS_EQUAL
    TO_8_BITS, TO_16_BITS, TO_32_BITS, TO_INT64, TO_UINT64, TO_FLOAT32, TO_FLOAT64
    POW, REMAINDER, FMOD
    # For integers.
    TRUNCATE_DIVIDE, FLOOR_DIVIDE, BITWISE_RIGHT_SHIFT
    # For floats.
    DIVIDE, SQRT, FLOOR, CEIL, ROUND, TRUNC
    # In float32_functions.pyx and float64_functions.pyx. For float32, only fused expressions implement the first line.
    EXP, EXPM1, TANH, SIGMOID, ERF
    LOG, LOG1P, SIN, COS, TAN, ASIN, ACOS, ATAN, SINH, COSH, ASINH, ACOSH, ATANH, ATAN2
    # In gated_activations.pyx, for fused expressions only.
    SILU, GELU, TANH_GELU, ELU
