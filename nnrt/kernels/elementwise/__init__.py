"""Elementwise kernels: fused float32 expressions, single operations of any type, and random numbers."""

from nnrt.kernels import list_build_directories

__path__ += list_build_directories(__name__)
