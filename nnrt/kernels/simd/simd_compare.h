/* SIMD selection by a comparison of int32 lanes. */
#ifndef NNRT_SIMD_COMPARE_H
#define NNRT_SIMD_COMPARE_H

#include "simd.h"

/* -1 in each lane where a > b, and 0 in the others. */
SIMD vint vgreater_int(vint a, vint b) { return a > b; }

#if LANES == 16
SIMD vint vselect_greater(vint a, vint b, vint if_greater, vint otherwise) {
    vmask mask = _mm512_cmpgt_epi32_mask((vintrinsic_int)a, (vintrinsic_int)b);
    return (vint)vselect(mask, (vfloat)if_greater, (vfloat)otherwise);
}
#else
SIMD vint vselect_greater(vint a, vint b, vint if_greater, vint otherwise) {
    return (vint)vselect(a > b, (vfloat)if_greater, (vfloat)otherwise);
}
#endif

#endif
