"""Attention with an online softmax, rotary embeddings and key-value cache updates."""

from nnrt.kernels import list_build_directories

__path__ += list_build_directories(__name__)
