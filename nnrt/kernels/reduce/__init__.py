"""Reductions, softmax and normalization."""

from nnrt.kernels import list_build_directories

__path__ += list_build_directories(__name__)
