"""The names of ONNX Runtime's extension module."""

from typing import Any

from nnrt.compat import *
from nnrt.compat.errors import *
from nnrt.errors import UnsupportedError
from nnrt.io.onnxruntime_library import import_onnxruntime

_MODEL_TOOL_PREFIXES = ("quantize_", "pack_", "get_all_op", "get_shape_inference_function")


def __getattr__(name: str) -> Any:
    """Return the real package's functions that its model conversion tools call. They run no model."""
    if not name.startswith(_MODEL_TOOL_PREFIXES):
        raise AttributeError(f"nnrt's module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_onnxruntime().capi.onnxruntime_pybind11_state, name)
    except UnsupportedError as error:
        raise AttributeError(f"{name!r} is a function of the real package. {error}") from error
