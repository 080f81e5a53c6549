"""Rewrites and kernel selection that run quantized operations directly on 8-bit and 4-bit values."""
