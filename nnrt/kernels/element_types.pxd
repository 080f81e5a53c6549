# The element types of the type-generic kernels.
#
# A type code is an index into `Number`. Every table of a function's specializations follows that order, and so does
# the planner.

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

ctypedef fused Number:
    int8_t
    uint8_t
    int16_t
    uint16_t
    int32_t
    uint32_t
    int64_t
    uint64_t
    float
    double

ctypedef fused Integer:
    int8_t
    uint8_t
    int16_t
    uint16_t
    int32_t
    uint32_t
    int64_t
    uint64_t

ctypedef fused Float:
    float
    double

# One type per element size, for operations that do not depend on signedness or only move bits.
ctypedef fused Bits:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    FLOAT32_TYPE = 8
    FLOAT64_TYPE = 9
    TYPE_COUNT = 10


cdef inline bint is_nan(Number x) noexcept nogil:
    if Number is float or Number is double:
        return x != x
    else:
        return False
