/* Dot products of int8 inputs in [-127, 127] with int8 weights. Each lane sums four consecutive bytes. */
#ifndef NNRT_SIMD_BLOCK_DOT_H
#define NNRT_SIMD_BLOCK_DOT_H

#include "simd_integer.h"

/* Each int16 of the result is the exact sum of two products. */
#ifdef X86
SIMD vint vdot_nonnegative_pairs(vint weights, vint inputs) { return vdot_bytes(weights, inputs); }
SIMD vint vdot_signed_pairs(vint weights, vint inputs) {
#if LANES == 16
    __mmask64 is_negative = _mm512_movepi8_mask((vnative)weights);
    vnative signed_inputs = _mm512_mask_sub_epi8((vnative)inputs, is_negative, (vnative){0}, (vnative)inputs);
#else
    vnative signed_inputs = X86(sign_epi8)((vnative)inputs, (vnative)weights);
#endif
    return vdot_bytes(vabs_bytes(weights), (vint)signed_inputs);
}
#else
SIMD vint vdot_signed_pairs(vint weights, vint inputs) {
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)inputs;
    return (vint)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}
#define vdot_nonnegative_pairs vdot_signed_pairs
#endif

/* Reorders each eight bytes: those at even indexes, then those at odd indexes. */
SIMD vint vdeinterleave_bytes(vint v) {
    vint order = (vlane_indices() & 1) * 0x01010101 + (vlane_indices() & 2) * 0x04040404 + 0x06040200;
#ifdef X86
    return (vint)X86(shuffle_epi8)((vnative)v, (vnative)order);
#else
    return (vint)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)order);
#endif
}

#endif
