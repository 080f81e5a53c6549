"""Random number kernels: the SplitMix64 generator that nnrt/ir/operations/random.py specifies, and its seeding."""

from libc.stdint cimport int32_t, uint64_t

from nnrt.kernels.abi cimport KERNEL_FAILED, OK, Context, index_t
from nnrt.kernels.simd.vector cimport LANES  # no-cython-lint: forces one build per instruction set.


cdef extern from "<unistd.h>" nogil:
    int getentropy(void* buffer, size_t length)


cdef inline uint64_t _mix_bits(uint64_t bits) noexcept nogil:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)


cdef struct RandomUniformArguments:
    const uint64_t* key
    float* out
    index_t count


cdef api int random_uniform(const RandomUniformArguments* a, Context* context) noexcept nogil:
    """Generate float32 values in [0, 1) from a key with SplitMix64; chosen for every `uniform` operation."""
    cdef uint64_t state = _mix_bits(a.key[0])
    cdef index_t index
    for index in range(a.count):
        state += 0x9E3779B97F4A7C15ULL
        a.out[index] = <float><int32_t>(_mix_bits(state) >> 40) / <float>(1 << 24)
    return OK


cdef struct RandomSeedArguments:
    uint64_t* out


cdef api int random_seed(const RandomSeedArguments* a, Context* context) noexcept nogil:
    """Read a key from the operating system, so that forked processes differ; chosen for every `entropy` operation."""
    return KERNEL_FAILED if getentropy(a.out, 8) else OK
