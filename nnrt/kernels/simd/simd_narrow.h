/* Narrows four vectors at once. Before AVX-512, x86 has no fast instruction that narrows one. */
#ifndef NNRT_SIMD_NARROW_H
#define NNRT_SIMD_NARROW_H

#include "simd.h"

/* Stores the low byte of each lane of v[0] to v[3], consecutively. */
SIMD void vstore_four_int8(int8_t *p, const vint *v) {
#if defined(X86) && LANES < 16
    vintrinsic_int first = X86(packs_epi32)((vintrinsic_int)(v[0] & 255), (vintrinsic_int)(v[1] & 255));
    vintrinsic_int second = X86(packs_epi32)((vintrinsic_int)(v[2] & 255), (vintrinsic_int)(v[3] & 255));
    vintrinsic_int packed = X86(packus_epi16)(first, second);
#if LANES == 8
    packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#endif
    memcpy(p, &packed, sizeof packed);
#else
    for (int i = 0; i < 4; i++) vstore_int8(p + i * LANES, v[i]);
#endif
}

#endif
