"""The portable SIMD layer: C headers that wrap intrinsics, and inline Cython functions built on them."""
