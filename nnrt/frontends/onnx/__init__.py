"""The ONNX front end: reads ONNX files and lowers their operators to core operations."""

from nnrt.frontends.onnx.lowering import can_delegate_to_onnxruntime, list_unsupported_operators, lower_model
from nnrt.frontends.onnx.reader import read_model

__all__ = ["can_delegate_to_onnxruntime", "list_unsupported_operators", "lower_model", "read_model"]
