"""Kernels on 8-bit and 4-bit quantized values."""

from nnrt.kernels import list_build_directories

__path__ += list_build_directories(__name__)
