"""The description of a build without CUDA."""

from nnrt.compat import __version__

package_name = "onnxruntime"
