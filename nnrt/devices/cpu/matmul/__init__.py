"""Graph rewrites, weight packing and kernel selection for float32 GEMM and attention on the CPU."""
