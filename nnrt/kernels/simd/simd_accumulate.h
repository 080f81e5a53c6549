/* A multiply-add for tiles that use nearly all registers. */
#ifndef NNRT_SIMD_ACCUMULATE_H
#define NNRT_SIMD_ACCUMULATE_H

#include "simd.h"

/* Returns total + a * b in the register of `total`, in program order. GCC would otherwise copy and spill it. */
SIMD vfloat vaccumulate_product(vfloat total, vfloat a, vfloat b) {
#if LANES == 8
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(a), "x"(b));
    return total;
#else
    return total + a * b;
#endif
}

#endif
