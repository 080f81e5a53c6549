/* Vectors of 64-bit values, with half as many lanes. A comparison sets or clears all bits of a lane. */
#ifndef NNRT_SIMD_WIDE_H
#define NNRT_SIMD_WIDE_H

#include "simd.h"

typedef double vdouble __attribute__((vector_size(sizeof(vfloat))));
typedef uint64_t vlong __attribute__((vector_size(sizeof(vfloat))));

SIMD vdouble vload_double(const double *p) { vdouble v; memcpy(&v, p, sizeof v); return v; }
SIMD void vstore_double(double *p, vdouble v) { memcpy(p, &v, sizeof v); }
SIMD vdouble vsplat_double(double x) { return x - (vdouble){0}; }
SIMD vlong vdouble_bits(vdouble v) { return (vlong)v; }
SIMD vdouble vdouble_from_bits(vlong v) { return (vdouble)v; }
SIMD vlong vless_double(vdouble a, vdouble b) { return (vlong)(a < b); }
SIMD vlong vequal_double(vdouble a, vdouble b) { return (vlong)(a == b); }
SIMD vdouble vselect_double(vlong m, vdouble a, vdouble b) { return (vdouble)((m & (vlong)a) | (~m & (vlong)b)); }

/* Like vmin and vmax, these return NaN where `b` is NaN. */
#ifdef X86
SIMD vdouble vmin_double(vdouble a, vdouble b) { return X86(min_pd)(a, b); }
SIMD vdouble vmax_double(vdouble a, vdouble b) { return X86(max_pd)(a, b); }
SIMD vdouble vsqrt_double(vdouble v) { return X86(sqrt_pd)(v); }
#else
SIMD vdouble vmin_double(vdouble a, vdouble b) { return vminq_f64(a, b); }
SIMD vdouble vmax_double(vdouble a, vdouble b) { return vmaxq_f64(a, b); }
SIMD vdouble vsqrt_double(vdouble v) { return vsqrtq_f64(v); }
#endif

#if LANES == 16
SIMD int vlong_mask_bits(vlong m) { return _mm512_test_epi64_mask((vintrinsic_int)m, (vintrinsic_int)m); }
#elif defined(X86)
SIMD int vlong_mask_bits(vlong m) { return X86(movemask_pd)((vdouble)m); }
#else
SIMD int vlong_mask_bits(vlong m) { return (m[0] & 1) | (m[1] & 2); }
#endif

/* vmin_long and vmax_long interpret each pair of lanes as one int64. */
#if LANES == 16
SIMD vint vmin_long(vint a, vint b) { return (vint)_mm512_min_epi64((vintrinsic_int)a, (vintrinsic_int)b); }
SIMD vint vmax_long(vint a, vint b) { return (vint)_mm512_max_epi64((vintrinsic_int)a, (vintrinsic_int)b); }
SIMD vdouble vscale_double(vdouble v, vdouble exponent) { return _mm512_scalef_pd(v, exponent); }
#else
SIMD vint vmin_long(vint a, vint b) { return b ^ ((a ^ b) & (vint)((vintrinsic_int)a < (vintrinsic_int)b)); }
SIMD vint vmax_long(vint a, vint b) { return a ^ ((a ^ b) & (vint)((vintrinsic_int)a < (vintrinsic_int)b)); }
/* Scales in two steps, like vscale. Adding 2**52 rounds to an integer, stored in the low mantissa bits. */
SIMD vdouble vscale_double(vdouble v, vdouble exponent) {
    vdouble half = exponent * 0.5 + (0x1p52 + 1023);
    vdouble other_half = (exponent + (0x1p52 + 2046)) - half + 0x1p52;
    return v * (vdouble)((vlong)half << 52) * (vdouble)((vlong)other_half << 52);
}
#endif

#endif
