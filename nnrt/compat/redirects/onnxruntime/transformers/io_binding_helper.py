"""The type conversions that libraries import for inference.

This directory has no `__init__.py`, so the real `onnxruntime.transformers` takes precedence if it is installed.
"""

from typing import Any

import numpy as np
import onnx

from nnrt.compat import InferenceSession


class TypeHelper:
    """Converts type names such as `"tensor(float)"`."""

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(").removesuffix(")").upper())

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return onnx.helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        import torch

        return getattr(torch, np.dtype(numpy_type).name)

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return {value.name: value.type for value in ort_session.get_inputs()}[name]

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return {value.name: value.type for value in ort_session.get_outputs()}[name]
