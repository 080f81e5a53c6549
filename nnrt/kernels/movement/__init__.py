"""Data movement kernels: copies, transposes, gathers and scatters."""

from nnrt.kernels import list_build_directories

__path__ += list_build_directories(__name__)
