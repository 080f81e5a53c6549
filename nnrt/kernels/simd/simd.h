/* Vector types and intrinsic wrappers that Cython cannot express. No function requires aligned memory. */
#ifndef NNRT_SIMD_H
#define NNRT_SIMD_H

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#define X86(name) _mm256_##name
#elif defined(__SSE4_1__)
#define LANES 4
#define REGISTERS 16
#define X86(name) _mm_##name
#else
#define LANES 4
#define REGISTERS 32
#endif

#ifdef X86
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#define SIMD static inline __attribute__((always_inline))
#define VECTOR_OF(type) type __attribute__((vector_size(LANES * sizeof(type))))

typedef VECTOR_OF(float) vfloat;
typedef VECTOR_OF(int32_t) vint;
typedef long long vintrinsic_int __attribute__((vector_size(sizeof(vfloat)))); /* The operand of x86 integer intrinsics. */

SIMD vfloat vload(const float *p) { vfloat v; memcpy(&v, p, sizeof v); return v; }
SIMD void vstore(float *p, vfloat v) { memcpy(p, &v, sizeof v); }
SIMD vint vload_int(const int32_t *p) { vint v; memcpy(&v, p, sizeof v); return v; }
SIMD vfloat vsplat(float x) { return x - (vfloat){0}; }
SIMD vint vsplat_int(int32_t x) { return x + (vint){0}; }
SIMD vfloat vload_broadcast2(const float *p) {
    int64_t bits; memcpy(&bits, p, sizeof bits);
    return (vfloat)(bits + (int64_t __attribute__((vector_size(sizeof(vfloat))))){0});
}
#if LANES == 16
SIMD vfloat vload_broadcast4(const float *p) { return _mm512_broadcast_f32x4(_mm_loadu_ps(p)); }
#elif LANES == 8
SIMD vfloat vload_broadcast4(const float *p) { return _mm256_broadcast_ps((const __m128 *)p); }
#else
#define vload_broadcast4 vload
#endif
#define is_constant(x) __builtin_constant_p(x)
SIMD float vlane(vfloat v, int lane) { return v[lane]; }
SIMD vint vbits(vfloat v) { return (vint)v; }
SIMD vfloat vfrom_bits(vint v) { return (vfloat)v; }
SIMD vfloat vto_float(vint v) { return __builtin_convertvector(v, vfloat); }
SIMD vint vtruncate_to_int(vfloat v) { return __builtin_convertvector(v, vint); }
/* A literal, which the compiler folds into the shuffles that are computed from it. */
#if LANES == 16
SIMD vint vlane_indices(void) { return (vint){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}; }
#elif LANES == 8
SIMD vint vlane_indices(void) { return (vint){0, 1, 2, 3, 4, 5, 6, 7}; }
#else
SIMD vint vlane_indices(void) { return (vint){0, 1, 2, 3}; }
#endif
SIMD void prefetch(const void *p) { __builtin_prefetch(p); }
/* An optimization barrier that evaluates `v` here: the compiler would otherwise sink the computation to its use. */
#ifdef X86
SIMD vfloat vmaterialize(vfloat v) { __asm__ volatile("" : "+v"(v)); return v; }
#else
SIMD vfloat vmaterialize(vfloat v) { __asm__ volatile("" : "+w"(v)); return v; }
#endif
/* Hides `index` from strength reduction, which would otherwise keep one pointer per address derived from it. */
SIMD int64_t make_opaque(int64_t index) { __asm__("" : "+r"(index)); return index; }

/* Lane i of the result is lane indexes[i] of a followed by b. Constant indexes compile to one or two shuffles. */
#if defined(__clang__)
SIMD vfloat vshuffle(vfloat a, vfloat b, vint indexes) {
    vfloat v;
    for (int i = 0; i < LANES; i++) v[i] = indexes[i] < LANES ? a[indexes[i]] : b[indexes[i] - LANES];
    return v;
}
#else
SIMD vfloat vshuffle(vfloat a, vfloat b, vint indexes) { return __builtin_shuffle(a, b, indexes); }
#endif

/* Widening loads, and narrowing stores that keep the low bits. */
#ifdef X86
#define WIDEN(name, type, instruction) \
    SIMD vint vload_##name(const type *p) { \
        WIDEN_FROM(type) narrow = {0}; memcpy(&narrow, p, LANES * sizeof(type)); \
        return (vint)X86(instruction)(narrow); }
#define WIDEN_FROM(type) __typeof__(__builtin_choose_expr(LANES * sizeof(type) > 16, (__m256i){0}, (__m128i){0}))
#else
#define WIDEN(name, type, instruction) \
    SIMD vint vload_##name(const type *p) { \
        VECTOR_OF(type) narrow; memcpy(&narrow, p, sizeof narrow); return __builtin_convertvector(narrow, vint); }
#endif
WIDEN(int8, int8_t, cvtepi8_epi32)
WIDEN(uint8, uint8_t, cvtepu8_epi32)
WIDEN(int16, int16_t, cvtepi16_epi32)
WIDEN(uint16, uint16_t, cvtepu16_epi32)
#define NARROW(name, type) \
    SIMD void vstore_##name(type *p, vint v) { \
        VECTOR_OF(type) narrow = __builtin_convertvector(v, VECTOR_OF(type)); memcpy(p, &narrow, sizeof narrow); }
NARROW(int8, int8_t)
NARROW(int16, int16_t)

#if LANES == 16
typedef __mmask16 vmask;
#define COMPARE(name, symbol, predicate) \
    SIMD vmask name(vfloat a, vfloat b) { return _mm512_cmp_ps_mask(a, b, predicate); }
SIMD vfloat vselect(vmask m, vfloat a, vfloat b) { return _mm512_mask_blend_ps(m, b, a); }
SIMD int vmask_bits(vmask m) { return m; }
SIMD vmask vprefix_mask(int64_t count) { return (1u << count) - 1; }
SIMD vfloat vload_part(const float *p, int64_t count) { return _mm512_maskz_loadu_ps(vprefix_mask(count), p); }
SIMD void vstore_part(float *p, vfloat v, int64_t count) { _mm512_mask_storeu_ps(p, vprefix_mask(count), v); }
SIMD vfloat vscale(vfloat v, vfloat exponent) { return _mm512_scalef_ps(v, exponent); }
#define ROUND(v, mode) _mm512_roundscale_ps(v, mode | _MM_FROUND_NO_EXC)
#else
typedef vint vmask;
#define COMPARE(name, symbol, predicate) SIMD vmask name(vfloat a, vfloat b) { return a symbol b; }
SIMD vmask vprefix_mask(int64_t count) { return vlane_indices() < (int32_t)count; }
#ifdef X86
SIMD vfloat vselect(vmask m, vfloat a, vfloat b) { return X86(blendv_ps)(b, a, (vfloat)m); }
SIMD int vmask_bits(vmask m) { return X86(movemask_ps)((vfloat)m); }
#define ROUND(v, mode) X86(round_ps)(v, mode | _MM_FROUND_NO_EXC)
#else
SIMD vfloat vselect(vmask m, vfloat a, vfloat b) { return vbslq_f32((uint32x4_t)m, a, b); }
SIMD int vmask_bits(vmask m) { return vaddvq_s32(m & (vint){1, 2, 4, 8}); }
#endif
#if LANES == 8
SIMD vfloat vload_part(const float *p, int64_t count) { return _mm256_maskload_ps(p, (__m256i)vprefix_mask(count)); }
SIMD void vstore_part(float *p, vfloat v, int64_t count) { _mm256_maskstore_ps(p, (__m256i)vprefix_mask(count), v); }
#else
SIMD vfloat vload_part(const float *p, int64_t count) {
    return count == 4 ? vload(p) : (vfloat){count > 0 ? p[0] : 0, count > 1 ? p[1] : 0, count > 2 ? p[2] : 0, 0};
}
SIMD void vstore_part(float *p, vfloat v, int64_t count) {
    if (count == 4) return vstore(p, v);
    if (count > 0) p[0] = v[0];
    if (count > 1) p[1] = v[1];
    if (count > 2) p[2] = v[2];
}
#endif
/* Scales in two steps, so that exponents outside float32's range still overflow and underflow correctly. */
SIMD vfloat vscale(vfloat v, vfloat exponent) {
    vint total = vtruncate_to_int(exponent), half = total >> 1;
    return v * (vfloat)((half + 127) << 23) * (vfloat)((total - half + 127) << 23);
}
#endif

/* Variants of vload_part and vstore_part for tiny tensors. For 1, 2, 4, 8 or 16 values they use unmasked moves, which
   forward to a later load 2 ns sooner than a masked store. They branch if `count` is not a constant. */
#if LANES > 4
#if LANES == 16
#define FROM_XMM _mm512_zextps128_ps512
#define TO_XMM _mm512_castps512_ps128
#else
#define FROM_XMM _mm256_zextps128_ps256
#define TO_XMM _mm256_castps256_ps128
#endif
SIMD vfloat vload_small(const float *p, int64_t count) {
#if LANES == 16
    if (count == 8) return _mm512_zextps256_ps512(_mm256_loadu_ps(p));
#endif
    if (count == LANES) return vload(p);
    if (count == 4) return FROM_XMM(_mm_loadu_ps(p));
    if (count == 2) return FROM_XMM(_mm_castsi128_ps(_mm_loadu_si64(p)));
    return count == 1 ? (vfloat)FROM_XMM(_mm_load_ss(p)) : vload_part(p, count);
}
SIMD void vstore_small(float *p, vfloat v, int64_t count) {
#if LANES == 16
    if (count == 8) return _mm256_storeu_ps(p, _mm512_castps512_ps256(v));
#endif
    if (count == LANES) return vstore(p, v);
    if (count == 4) return _mm_storeu_ps(p, TO_XMM(v));
    if (count == 2) return _mm_storeu_si64(p, _mm_castps_si128(TO_XMM(v)));
    return count == 1 ? _mm_store_ss(p, TO_XMM(v)) : vstore_part(p, v, count);
}
#else
#define vload_small vload_part
#define vstore_small vstore_part
#endif

COMPARE(vequal, ==, _CMP_EQ_OQ)
COMPARE(vnot_equal, !=, _CMP_NEQ_UQ)
COMPARE(vless, <, _CMP_LT_OQ)
COMPARE(vless_equal, <=, _CMP_LE_OQ)

/* vmin and vmax return NaN where `b` is NaN. Where only `a` is NaN, the result depends on the instruction set. */
#ifdef X86
SIMD vfloat vmin(vfloat a, vfloat b) { return X86(min_ps)(a, b); }
SIMD vfloat vmax(vfloat a, vfloat b) { return X86(max_ps)(a, b); }
SIMD vint vmin_int(vint a, vint b) { return (vint)X86(min_epi32)((vintrinsic_int)a, (vintrinsic_int)b); }
SIMD vint vmax_int(vint a, vint b) { return (vint)X86(max_epi32)((vintrinsic_int)a, (vintrinsic_int)b); }
SIMD vfloat vsqrt(vfloat v) { return X86(sqrt_ps)(v); }
SIMD vfloat vround(vfloat v) { return ROUND(v, _MM_FROUND_TO_NEAREST_INT); }
SIMD vfloat vfloor(vfloat v) { return ROUND(v, _MM_FROUND_TO_NEG_INF); }
SIMD vfloat vceil(vfloat v) { return ROUND(v, _MM_FROUND_TO_POS_INF); }
SIMD vfloat vtrunc(vfloat v) { return ROUND(v, _MM_FROUND_TO_ZERO); }
SIMD vint vround_to_int(vfloat v) { return (vint)X86(cvtps_epi32)(v); }
#else
SIMD vfloat vmin(vfloat a, vfloat b) { return vminq_f32(a, b); }
SIMD vfloat vmax(vfloat a, vfloat b) { return vmaxq_f32(a, b); }
SIMD vint vmin_int(vint a, vint b) { return vminq_s32(a, b); }
SIMD vint vmax_int(vint a, vint b) { return vmaxq_s32(a, b); }
SIMD vfloat vsqrt(vfloat v) { return vsqrtq_f32(v); }
SIMD vfloat vround(vfloat v) { return vrndnq_f32(v); }
SIMD vfloat vfloor(vfloat v) { return vrndmq_f32(v); }
SIMD vfloat vceil(vfloat v) { return vrndpq_f32(v); }
SIMD vfloat vtrunc(vfloat v) { return vrndq_f32(v); }
SIMD vint vround_to_int(vfloat v) { return vcvtnq_s32_f32(v); }
#endif

/* float16 values are passed as uint16 bits. FAST_HALF is 1 if one instruction converts them. */
#if LANES > 4
#define FAST_HALF 1
SIMD vfloat vload_half(const uint16_t *p) {
    WIDEN_FROM(uint16_t) half; memcpy(&half, p, sizeof half); return X86(cvtph_ps)(half);
}
SIMD void vstore_half(uint16_t *p, vfloat v) {
    WIDEN_FROM(uint16_t) half = X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT); memcpy(p, &half, sizeof half);
}
#else
#ifdef X86
#define FAST_HALF 0
#else
#define FAST_HALF 1
#endif
SIMD vfloat vload_half(const uint16_t *p) {
    VECTOR_OF(_Float16) half; memcpy(&half, p, sizeof half); return __builtin_convertvector(half, vfloat);
}
SIMD void vstore_half(uint16_t *p, vfloat v) {
    VECTOR_OF(_Float16) half = __builtin_convertvector(v, VECTOR_OF(_Float16)); memcpy(p, &half, sizeof half);
}
#endif

#endif
