# The SIMD layer for 64-bit lanes. vdouble is declared to Cython as a double and vlong as a uint64, so literals need
# no splat.

from libc.stdint cimport uint64_t

from nnrt.kernels.simd.vector cimport vint


cdef extern from "simd_wide.h" nogil:
    ctypedef double vdouble
    ctypedef uint64_t vlong

    vdouble vload_double(const double*)
    void vstore_double(double*, vdouble)
    vdouble vsplat_double(double)
    vlong vdouble_bits(vdouble)
    vdouble vdouble_from_bits(vlong)

    vlong vless_double(vdouble, vdouble)
    vlong vequal_double(vdouble, vdouble)
    vdouble vselect_double(vlong mask, vdouble if_set, vdouble if_clear)
    int vlong_mask_bits(vlong mask)

    vdouble vmin_double(vdouble, vdouble keeps_nan)
    vdouble vmax_double(vdouble, vdouble keeps_nan)
    vdouble vsqrt_double(vdouble)
    vdouble vscale_double(vdouble, vdouble exponent)
    vint vmin_long(vint, vint)
    vint vmax_long(vint, vint)
