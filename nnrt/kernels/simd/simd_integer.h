/* SIMD instructions on the 8-bit and 16-bit elements of a vint. Zips and packs stay within each 128-bit block. */
#ifndef NNRT_SIMD_INTEGER_H
#define NNRT_SIMD_INTEGER_H

#include "simd.h"

#define BYTE_LANES (4 * LANES)

typedef int8_t vbytes __attribute__((vector_size(BYTE_LANES)));
typedef int16_t vint16 __attribute__((vector_size(BYTE_LANES)));
typedef uint16_t vuint16 __attribute__((vector_size(BYTE_LANES)));

#ifdef X86
typedef long long vnative __attribute__((vector_size(BYTE_LANES)));
#define BINARY(name, x86, arm, type) SIMD vint name(vint a, vint b) { return (vint)X86(x86)((vnative)a, (vnative)b); }
#else
#define BINARY(name, x86, arm, type) SIMD vint name(vint a, vint b) { return (vint)arm((type)a, (type)b); }
#define PACK_TO_INT16(a, b) vqmovn_high_s32(vqmovn_s32(a), b)
#define PACK_TO_UINT8(a, b) vqmovun_high_s16(vqmovun_s16(a), b)
#define DOT_INT16(a, b) vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
#endif
BINARY(vzip_low_bytes, unpacklo_epi8, vzip1q_s8, int8x16_t)
BINARY(vzip_high_bytes, unpackhi_epi8, vzip2q_s8, int8x16_t)
BINARY(vzip_low_int16, unpacklo_epi16, vzip1q_s16, int16x8_t)
BINARY(vzip_high_int16, unpackhi_epi16, vzip2q_s16, int16x8_t)
BINARY(vzip_low_int32, unpacklo_epi32, vzip1q_s32, int32x4_t)
BINARY(vzip_high_int32, unpackhi_epi32, vzip2q_s32, int32x4_t)
BINARY(vzip_low_int64, unpacklo_epi64, vzip1q_s64, int64x2_t)
BINARY(vzip_high_int64, unpackhi_epi64, vzip2q_s64, int64x2_t)
BINARY(vpack_to_int16, packs_epi32, PACK_TO_INT16, int32x4_t)
BINARY(vpack_to_uint8, packus_epi16, PACK_TO_UINT8, int16x8_t)
BINARY(vadd_bytes, add_epi8, vaddq_s8, int8x16_t)
BINARY(vadd_int16, adds_epi16, vqaddq_s16, int16x8_t)
BINARY(vdot_int16, madd_epi16, DOT_INT16, int16x8_t)
BINARY(vmin_bytes, min_epu8, vminq_u8, uint8x16_t)
BINARY(vmax_bytes, max_epu8, vmaxq_u8, uint8x16_t)

/* In each 32-bit lane, the low int16 of `low` and the high int16 of `high`. */
SIMD vint vblend_int16(vint low, vint high) {
#if LANES == 16
    return (vint)_mm512_mask_blend_epi16(0xaaaaaaaa, (vnative)low, (vnative)high);
#elif defined(X86)
    return (vint)X86(blend_epi16)((vnative)low, (vnative)high, 0xaa);
#else
    return (low & 0xffff) | (high & ~0xffff);
#endif
}

/* Transposes each 16 bytes as a 4x4 matrix. */
SIMD vint vtranspose_bytes(vint v) {
    vint order = (vlane_indices() & 3) * 0x01010101 + 0x0c080400;
#ifdef X86
    return (vint)X86(shuffle_epi8)((vnative)v, (vnative)order);
#else
    return (vint)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)order);
#endif
}

/* a * b + c, with a single rounding if HAS_FUSED_MULTIPLY_ADD. */
#ifndef X86
#define HAS_FUSED_MULTIPLY_ADD 1
SIMD vfloat vmultiply_add(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
#elif defined(__FMA__)
#define HAS_FUSED_MULTIPLY_ADD 1
SIMD vfloat vmultiply_add(vfloat a, vfloat b, vfloat c) { return X86(fmadd_ps)(a, b, c); }
#else
#define HAS_FUSED_MULTIPLY_ADD 0
SIMD vfloat vmultiply_add(vfloat a, vfloat b, vfloat c) { return a * b + c; }
#endif

/* Adds to each lane of `accumulators` the dot product of the four uint8 of `a` and the four int8 of `b`. */
#ifdef __AVX512VNNI__
#define HAS_VNNI 1
#define HAS_BYTE_DOT 1
/* With the intrinsic, GCC 12 copies every accumulator in each iteration. */
SIMD vint vdot(vint accumulators, vint a, vint b) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(accumulators) : "v"(a), "vm"(b));
    return accumulators;
}
SIMD vint vadd_dot_int16(vint accumulators, vint a, vint b) {
    return (vint)_mm512_dpwssd_epi32((vnative)accumulators, (vnative)a, (vnative)b);
}
#else
#define HAS_VNNI 0
SIMD vint vadd_dot_int16(vint accumulators, vint a, vint b) { return accumulators + vdot_int16(a, b); }
#if defined(__ARM_FEATURE_MATMUL_INT8)
#define HAS_BYTE_DOT 1
SIMD vint vdot(vint accumulators, vint a, vint b) { return vusdotq_s32(accumulators, (uint8x16_t)a, (int8x16_t)b); }
#elif defined(__ARM_FEATURE_DOTPROD)
#define HAS_BYTE_DOT 1
/* Both operands must have one signedness, so this computes (a - 128) * b - (-128 * b). */
SIMD vint vdot(vint accumulators, vint a, vint b) {
    int8x16_t offset = vdupq_n_s8(-128);
    return vdotq_s32(accumulators - vdotq_s32((vint){0}, offset, (int8x16_t)b), (int8x16_t)a ^ offset, (int8x16_t)b);
}
#else
#define HAS_BYTE_DOT 0
/* The byte multiply-add saturates, so even and odd bytes are widened. */
SIMD vint vdot(vint accumulators, vint a, vint b) {
    vint even = vdot_int16((vint)((vint16)a & 255), (vint)((vint16)b << 8 >> 8));
    return accumulators + even + vdot_int16((vint)((vuint16)a >> 8), (vint)((vint16)b >> 8));
}
#endif
#endif

/* vdot of a - 128 and b. HAS_OFFSET_DOT is set where this is faster than vdot. */
#if defined(__ARM_FEATURE_DOTPROD) && !defined(__ARM_FEATURE_MATMUL_INT8)
#define HAS_OFFSET_DOT 1
SIMD vint vdot_offset(vint accumulators, vint a, vint b) {
    return vdotq_s32(accumulators, (int8x16_t)a ^ -128, (int8x16_t)b);
}
#else
#define HAS_OFFSET_DOT 0
SIMD vint vdot_offset(vint accumulators, vint a, vint b) {
    return vdot(accumulators, a, b) - vdot((vint){0}, vsplat_int(0x80808080), b);
}
#endif

/* In each 128 bits, adds to a row-major 2x2 matrix the products of two rows of eight uint8 in `a` and two columns of
   eight int8 in `b`. Requires HAS_MATRIX_DOT. */
#ifdef __ARM_FEATURE_MATMUL_INT8
#define HAS_MATRIX_DOT 1
SIMD vint vmatrix_dot(vint accumulators, vint a, vint b) {
    return vusmmlaq_s32(accumulators, (uint8x16_t)a, (int8x16_t)b);
}
#else
#define HAS_MATRIX_DOT 0
SIMD vint vmatrix_dot(vint accumulators, vint a, vint b) { __builtin_trap(); }
#endif

/* vdot_bytes is the first half of vdot: each int16 is the saturated sum of two products.
   HAS_INT16_DOT is set where that is the fastest way to a dot product. */
#ifdef X86
#define HAS_INT16_DOT (!HAS_VNNI)
SIMD vint vdot_bytes(vint a, vint b) { return (vint)X86(maddubs_epi16)((vnative)a, (vnative)b); }
SIMD vint vabs_bytes(vint v) { return (vint)X86(abs_epi8)((vnative)v); }
#else
#define HAS_INT16_DOT 0
SIMD vint vdot_bytes(vint a, vint b) {
    vint16 even = ((vint16)a & 255) * ((vint16)b << 8 >> 8), odd = (vint16)((vuint16)a >> 8) * ((vint16)b >> 8);
    return vadd_int16((vint)even, (vint)odd);
}
SIMD vint vabs_bytes(vint v) { return (vint)vabsq_s8((int8x16_t)v); }
#endif
/* accumulators + x, in place. Otherwise GCC copies every accumulator in each iteration, and spills some. */
#if defined(__AVX2__)
SIMD vint vaccumulate(vint accumulators, vint x) {
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(accumulators) : "v"(x));
    return accumulators;
}
#else
SIMD vint vaccumulate(vint accumulators, vint x) { return (vint)vmaterialize((vfloat)(accumulators + x)); }
#endif
/* The wrapping int16 form of vaccumulate. */
#ifdef __AVX2__
SIMD vint vaccumulate_int16(vint accumulators, vint x) {
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(accumulators) : "v"(x));
    return accumulators;
}
#else
SIMD vint vaccumulate_int16(vint accumulators, vint x) {
    return (vint)vmaterialize((vfloat)((vuint16)accumulators + (vuint16)x));
}
#endif
SIMD vint vless_bytes(vint a, vint b) { return (vint)((vbytes)a < (vbytes)b); }

SIMD vint vload_bytes(const void *p) { vint v; memcpy(&v, p, sizeof v); return v; }
SIMD void vstore_bytes(void *p, vint v) { memcpy(p, &v, sizeof v); }
SIMD vint vload_quarters(const void *p, int64_t stride) {
#if LANES == 16
    __m512i all = _mm512_castsi128_si512(_mm_loadu_si128(p));
    all = _mm512_inserti32x4(all, _mm_loadu_si128(p + stride), 1);
    all = _mm512_inserti32x4(all, _mm_loadu_si128(p + 2 * stride), 2);
    return (vint)_mm512_inserti32x4(all, _mm_loadu_si128(p + 3 * stride), 3);
#else
    vint v;
    for (int i = 0; i < 4; i++) memcpy((char *)&v + i * LANES, p + i * stride, LANES);
    return v;
#endif
}
SIMD void vstore_quarter(void *p, vint v, int quarter) {
#if LANES == 16
    __m512i all = (__m512i)v;
    _mm_storeu_si128(p, quarter == 0 ? _mm512_castsi512_si128(all) : quarter == 1 ? _mm512_extracti32x4_epi32(all, 1)
                      : quarter == 2 ? _mm512_extracti32x4_epi32(all, 2) : _mm512_extracti32x4_epi32(all, 3));
#else
    memcpy(p, (char *)&v + quarter * LANES, LANES);
#endif
}

/* Accesses only bytes [first, end), where 0 <= first <= end <= BYTE_LANES. The other bytes come from `fill`. */
#if LANES == 16
SIMD __mmask64 vfirst_bytes(int64_t count) { return ((uint64_t)(count < 64) << (count & 63)) - 1; }
SIMD vint vload_bytes_between(const void *p, int64_t first, int64_t end, vint fill) {
    return (vint)_mm512_mask_loadu_epi8((vnative)fill, vfirst_bytes(end) & ~vfirst_bytes(first), p);
}
SIMD void vstore_bytes_part(void *p, vint v, int64_t count) {
    if (__builtin_constant_p(count) && count == 64) vstore_bytes(p, v);
    else if (__builtin_constant_p(count) && count == 32) _mm256_storeu_si256(p, _mm512_castsi512_si256((vnative)v));
    else if (__builtin_constant_p(count) && count == 16) _mm_storeu_si128(p, _mm512_castsi512_si128((vnative)v));
    else _mm512_mask_storeu_epi8(p, vfirst_bytes(count), (vnative)v);
}
#else
/* Two overlapping moves, since a call to memcpy would spill every vector register. */
#define COPY_ENDS(size) (memcpy(to, from, size), memcpy(to + count - size, from + count - size, size))
SIMD void copy_partial_vector(char *to, const char *from, int64_t count) {
    if (LANES > 4 && count >= 16) COPY_ENDS(16);
    else if (count >= 8) COPY_ENDS(8);
    else if (count >= 4) COPY_ENDS(4);
    else if (count & 3) COPY_ENDS(1), to[count / 2] = from[count / 2];
}
SIMD vint vload_bytes_between(const void *p, int64_t first, int64_t end, vint fill) {
    if (end - first == BYTE_LANES) return vload_bytes(p);
    copy_partial_vector((char *)&fill + first, (const char *)p + first, end - first);
    return fill;
}
SIMD void vstore_bytes_part(void *p, vint v, int64_t count) {
    if (count == BYTE_LANES) vstore_bytes(p, v);
    else copy_partial_vector(p, (const char *)&v, count);
}
#endif

/* Each byte of `indexes` selects one of the 256 bytes of `table`. The first VNNI processors lack VBMI. */
#if LANES == 16
SIMD __m512i vlookup_int16(const uint8_t *table, __m512i indexes) {
    __m512i pairs = _mm512_srli_epi16(indexes, 1);
    __m512i low = _mm512_permutex2var_epi16(_mm512_loadu_si512(table), pairs, _mm512_loadu_si512(table + 64));
    __m512i high = _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 128), pairs, _mm512_loadu_si512(table + 192));
    __m512i both = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indexes, _mm512_set1_epi16(128)), low, high);
    return _mm512_mask_srli_epi16(both, _mm512_test_epi16_mask(indexes, _mm512_set1_epi16(1)), both, 8);
}
SIMD __m512i vlookup_half(const uint8_t *table, __m512i indexes) {
    __asm__ volatile("vpermi2b %2, %1, %0" : "+v"(indexes) : "v"(vload_bytes(table)), "vm"(vload_bytes(table + 64)));
    return indexes;
}
SIMD int can_permute_bytes(void) { return HAS_VNNI && __builtin_cpu_supports("avx512vbmi"); }
SIMD vint vlookup(const uint8_t *table, vint indexes) {
    if (can_permute_bytes()) {
        __m512i low = vlookup_half(table, (vnative)indexes), high = vlookup_half(table + 128, (vnative)indexes);
        return (vint)_mm512_mask_blend_epi8(_mm512_movepi8_mask((vnative)indexes), low, high);
    }
    __m512i odd = _mm512_slli_epi16(vlookup_int16(table, _mm512_srli_epi16((vnative)indexes, 8)), 8);
    return (vint)_mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, vlookup_int16(table, (vnative)indexes), odd);
}
#elif defined(X86)
#if LANES == 8
#define REPEAT_HALF _mm256_broadcastsi128_si256
#else
#define REPEAT_HALF
#endif
/* Looks up 16 entries per iteration. Other indexes get their top bit set, for which the shuffle returns zero. */
SIMD vint vlookup(const uint8_t *table, vint indexes) {
    vint result = {0};
    for (int first = 0; first < 256; first += 16) {
        vnative entries = REPEAT_HALF(_mm_loadu_si128((const __m128i *)(table + first)));
        result |= (vint)X86(shuffle_epi8)(entries, X86(adds_epu8)((vnative)indexes, X86(set1_epi8)(0x70)));
        indexes = vadd_bytes(indexes, (vint)X86(set1_epi8)(-16));
    }
    return result;
}
#else
SIMD vint vlookup(const uint8_t *table, vint indexes) {
    uint8x16_t result = {0}, offsets = (uint8x16_t)indexes;
    for (int first = 0; first < 256; first += 64, offsets -= 64)
        result = vqtbx4q_u8(result, vld1q_u8_x4(table + first), offsets);
    return (vint)result;
}
#endif

#endif
