# Integer division and exponentiation. Overflow wraps, division by zero returns zero, and no operation traps.

from libc.math cimport copysign, floor
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from nnrt.kernels.abi cimport index_t
from nnrt.kernels.element_types cimport Float, Integer

cdef enum:
    DIVISION_BLOCK_SIZE = 512


cdef inline bint _is_signed(Integer _) noexcept nogil:
    return <Integer>-1 < 0


cdef inline Integer _divide_truncating(Integer a, Integer b) noexcept nogil:
    """Return a / b rounded toward zero. The cases that would trap, b == 0 and b == -1, avoid the division."""
    return 0 if b == 0 else -a if _is_signed(b) and b == <Integer>-1 else a // b


cdef inline void _multiply_by_reciprocal(const bint is_floored, bint returns_remainder, index_t count, Integer* out,
                                         const Integer* a, Integer divisor, Float reciprocal) noexcept nogil:
    """Divide by multiplying. A bias of 0.5 / |divisor| exceeds the rounding error, so the quotient is exact."""
    cdef Float offset = copysign(0.5, reciprocal) * reciprocal, estimate
    cdef Integer quotient
    cdef index_t i
    for i in range(count):
        estimate = <Float>a[i] * reciprocal
        if is_floored or not _is_signed(divisor):
            estimate = estimate + offset
        else:
            estimate = estimate + <Float>copysign(offset, estimate)
        quotient = <Integer>(<Float>floor(estimate) if is_floored and _is_signed(divisor) else estimate)
        out[i] = <Integer>(a[i] - quotient * divisor) if returns_remainder else quotient


cdef inline void _divide_bytes(const bint is_floored, bint returns_remainder, index_t count, Integer* out,
                               const Integer* a, Integer divisor) noexcept nogil:
    """Divide by a 16-bit multiply-high. A negative dividend is complemented to floor, or negated to truncate."""
    cdef uint16_t reciprocal = 0xffff // divisor + 1
    cdef uint8_t sign, bias, quotient
    cdef index_t i
    for i in range(count):
        sign = -(a[i] < 0)
        bias = 0 if is_floored else sign
        quotient = (<uint8_t>(<uint32_t><uint8_t>((a[i] ^ sign) - bias) * reciprocal >> 16) ^ sign) - bias
        out[i] = <Integer>(a[i] - quotient * divisor) if returns_remainder else <Integer>quotient


cdef inline void _divide_by_scalar(const bint is_floored, bint returns_remainder, index_t count, Integer* out,
                                   const Integer* a, Integer divisor) noexcept nogil:
    if sizeof(Integer) == 1 and divisor > 1:
        _divide_bytes(is_floored, returns_remainder, count, out, a, divisor)
    elif sizeof(Integer) <= 2:
        _multiply_by_reciprocal(is_floored, returns_remainder, count, out, a, divisor, <float>(1.0 / divisor))
    else:
        _multiply_by_reciprocal(is_floored, returns_remainder, count, out, a, divisor, <double>(1.0 / divisor))


cdef inline void _divide_block(bint is_floored, bint returns_remainder, index_t count, Integer* out, const Integer* a,
                               const Integer* b) noexcept nogil:
    """Integers below 2**50 divide exactly in float64, which has vector division instructions."""
    cdef Integer[DIVISION_BLOCK_SIZE] quotients
    cdef uint64_t bits = 0
    cdef Integer remainder, quotient, divisor, borrow
    cdef index_t i
    if Integer is int64_t or Integer is uint64_t:
        for i in range(count):
            bits |= (-a[i] if a[i] < 0 else a[i]) | (-b[i] if b[i] < 0 else b[i])
    if bits >> 50:
        for i in range(count):
            quotients[i] = _divide_truncating(a[i], b[i])
    else:
        for i in range(count):
            quotients[i] = <Integer><int64_t>(<double>a[i] / <double>(b[i] | (b[i] == 0)))
    for i in range(count):
        divisor = b[i]
        remainder = a[i] - quotients[i] * divisor
        borrow = -<Integer>(is_floored & (remainder != 0) & ((remainder ^ divisor) < 0))
        quotient, remainder = quotients[i] + borrow, remainder + (divisor & borrow)
        out[i] = (remainder if returns_remainder else quotient) & -<Integer>(divisor != 0)


cdef inline bint _can_divide_by_scalar(index_t count, const Integer* a, const Integer* b) noexcept nogil:
    """Return whether all divisors are equal, and the quotients neither overflow nor exceed float64 precision."""
    cdef Integer violations = 0
    cdef index_t i
    if b[0] != b[count - 1] or b[0] == 0 or b[0] == <Integer>-1:
        return False
    for i in range(count):
        violations |= b[i] ^ b[0]
        if Integer is int64_t or Integer is uint64_t:
            violations |= (a[i] + (<Integer>_is_signed(violations) << 49)) >> 50
    return not violations


cdef inline void divide_integers(bint is_floored, bint returns_remainder, index_t count, Integer* out, const Integer* a,
                                 const Integer* b) noexcept nogil:
    cdef index_t start = 0
    if count and _can_divide_by_scalar(count, a, b):
        if is_floored:
            _divide_by_scalar(True, returns_remainder, count, out, a, b[0])
        else:
            _divide_by_scalar(False, returns_remainder, count, out, a, b[0])
        return
    while start < count:
        _divide_block(
            is_floored, returns_remainder, min(count - start, <index_t>DIVISION_BLOCK_SIZE), out + start, a + start,
            b + start,
        )
        start += DIVISION_BLOCK_SIZE


cdef inline Integer compute_integer_power(Integer base, Integer exponent) noexcept nogil:
    cdef uint64_t result = 1, factor = <uint64_t>base
    if exponent < 0:
        return (base if exponent & 1 else 1) if base == 1 or base == <Integer>-1 else 0
    while exponent:
        result *= factor if exponent & 1 else 1
        factor *= factor
        exponent >>= 1
    return <Integer>result
