# The portable SIMD layer. vfloat is declared to Cython as a float and vint as an int, so ordinary operators compile
# to vector instructions. Create constants with vsplat, because a bare literal is a double.

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t


cdef extern from "simd.h" nogil:
    enum:
        LANES
        REGISTERS
        FAST_HALF
    ctypedef float vfloat
    ctypedef int vint
    ctypedef int vmask

    vfloat vload(const float*)
    void vstore(float*, vfloat)
    vfloat vload_part(const float*, int64_t count)  # Loads 0 to LANES values, and zeroes the other lanes.
    void vstore_part(float*, vfloat, int64_t count)
    vfloat vload_small(const float*, int64_t count)
    void vstore_small(float*, vfloat, int64_t count)
    vfloat vload_broadcast2(const float*)  # Broadcasts 2 consecutive values.
    vfloat vload_broadcast4(const float*)  # Broadcasts 4 consecutive values.
    vint vload_int(const int32_t*)
    vint vload_int8(const int8_t*)
    vint vload_uint8(const uint8_t*)
    vint vload_int16(const int16_t*)
    vint vload_uint16(const uint16_t*)
    vfloat vload_half(const uint16_t*)
    void vstore_int8(int8_t*, vint)
    void vstore_int16(int16_t*, vint)
    void vstore_half(uint16_t*, vfloat)
    void prefetch(const void*)
    bint is_constant(int64_t)  # Whether the argument is a compile-time constant after inlining.
    vfloat vmaterialize(vfloat)
    int64_t make_opaque(int64_t)

    vfloat vsplat(float)
    vint vsplat_int(int32_t)
    vint vlane_indices()
    float vlane(vfloat, int lane)
    vfloat vshuffle(vfloat a, vfloat b, vint indexes)

    vint vbits(vfloat)
    vfloat vfrom_bits(vint)
    vfloat vto_float(vint)
    vint vtruncate_to_int(vfloat)
    vint vround_to_int(vfloat)

    vmask vequal(vfloat, vfloat)
    vmask vnot_equal(vfloat, vfloat)
    vmask vless(vfloat, vfloat)
    vmask vless_equal(vfloat, vfloat)
    vmask vprefix_mask(int64_t count)  # Sets the first `count` lanes.
    int vmask_bits(vmask)
    vfloat vselect(vmask, vfloat if_set, vfloat if_clear)

    vfloat vmin(vfloat, vfloat keeps_nan)
    vfloat vmax(vfloat, vfloat keeps_nan)
    vint vmin_int(vint, vint)
    vint vmax_int(vint, vint)
    vfloat vsqrt(vfloat)
    vfloat vround(vfloat)
    vfloat vfloor(vfloat)
    vfloat vceil(vfloat)
    vfloat vtrunc(vfloat)
    vfloat vscale(vfloat, vfloat exponent)
