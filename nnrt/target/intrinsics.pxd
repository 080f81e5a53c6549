# Intrinsics for the executor: atomics, the floating-point control register and the monotonic clock.

from libc.stdint cimport int64_t, uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "intrinsics.h" nogil:
    enum:
        FLUSH_DENORMALS
        ROUNDING_BITS
        SUBNORMAL_FLAGS
    int64_t atomic_read(int64_t*)
    void atomic_write(int64_t*, int64_t)
    int64_t atomic_add(int64_t*, int64_t)
    bint compare_and_swap(int64_t*, int64_t expected, int64_t value)
    bint multiply_overflows(int64_t, int64_t, int64_t* product)
    uint64_t get_float_mode()
    void set_float_mode(uint64_t)
    void spin_pause()


cdef inline uint64_t derive_kernel_float_mode(uint64_t caller_mode, bint flushes_subnormals) noexcept nogil:
    """Return `caller_mode` with rounding to nearest, SUBNORMAL_FLAGS clear, and subnormals flushed or preserved."""
    cdef uint64_t mode = caller_mode & ~<uint64_t>(ROUNDING_BITS | FLUSH_DENORMALS | SUBNORMAL_FLAGS)
    return mode | FLUSH_DENORMALS if flushes_subnormals else mode


cdef inline int64_t read_clock() noexcept nogil:
    """Return the monotonic time in nanoseconds."""
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * <int64_t>1_000_000_000 + now.tv_nsec
