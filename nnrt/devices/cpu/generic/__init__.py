"""Kernel selection for every type and shape, and for the float32 kernels that work along axes."""
