/* Intrinsics for the executor: sequentially consistent atomics, and the floating-point control register. */
#ifndef NNRT_INTRINSICS_H
#define NNRT_INTRINSICS_H

#include <stdint.h>

#define atomic_read(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define atomic_write(p, value) __atomic_store_n(p, value, __ATOMIC_SEQ_CST)
#define atomic_add(p, value) __atomic_add_fetch(p, value, __ATOMIC_SEQ_CST)
#define compare_and_swap(p, expected, value) __sync_bool_compare_and_swap(p, expected, value)
#define multiply_overflows(a, b, product) __builtin_mul_overflow(a, b, product)

#if defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040
#define ROUNDING_BITS 0x6000
#define SUBNORMAL_FLAGS 0x12 /* Sticky: an operand was subnormal, or a result underflowed. */
#define get_float_mode() __builtin_ia32_stmxcsr()
#define set_float_mode(mode) __builtin_ia32_ldmxcsr(mode)
#define spin_pause() __builtin_ia32_pause()
#else
#define FLUSH_DENORMALS 0x1000000
#define ROUNDING_BITS 0xc00000
#define SUBNORMAL_FLAGS 0 /* FPCR holds no flags, so a lazy flush never takes effect. */
static inline uint64_t get_float_mode(void) { uint64_t mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#define spin_pause() __asm__ volatile("yield")
#endif

#endif
