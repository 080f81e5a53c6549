"""float32 GEMM, GEMV and fused attention kernels."""

from nnrt.kernels import list_build_directories

__path__ += list_build_directories(__name__)
