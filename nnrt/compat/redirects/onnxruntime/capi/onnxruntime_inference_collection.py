"""The classes that ONNX Runtime implements in Python."""

from nnrt.compat import InferenceSession, IOBinding, OrtDevice, OrtValue, SparseTensor, copy_tensors

Session = InferenceSession
