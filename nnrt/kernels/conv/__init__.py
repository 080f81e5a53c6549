"""float32 convolution, pooling and resampling."""

from nnrt.kernels import list_build_directories

__path__ += list_build_directories(__name__)
