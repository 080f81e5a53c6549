"""Implements ONNX Runtime's `OrtValue` as a wrapper of a NumPy array, or of the list or dict of another ONNX type."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnrt.compat.environment import OrtMemoryInfo, require_cpu
from nnrt.compat.errors import Fail
from nnrt.errors import UnsupportedError
from nnrt.graph import TensorSpec

type ElementType = DTypeLike | int
"""A NumPy type, or a value of `onnx.TensorProto.DataType`."""
_DLPACK_CPU = (1, 0)


class OrtValue:
    """A value in the CPU's memory. It shares the memory of the contiguous array that it was created from."""

    def __init__(self, value: Any, type_name: str | None = None) -> None:
        self._value, self._type_name = value, type_name

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Wrap `numpy_obj`, or a copy of it if it is not contiguous."""
        require_cpu(device_type)
        return cls(np.require(numpy_obj, requirements="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """Wrap `data`, with its bits reinterpreted as a type of the same size, such as bfloat16."""
        dtype = to_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise Fail(f"expected an array with {dtype.itemsize}-byte elements for {dtype}, got {data.dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """Allocate a tensor of zeros."""
        return cls.ortvalue_from_numpy(np.zeros(shape, to_dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Wrap an object that has `__dlpack__`, or a DLPack capsule."""
        if not hasattr(data, "__dlpack__"):
            capsule = data
            data = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: _DLPACK_CPU)
        array = np.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise Fail(f"expected a contiguous tensor, got the shape {array.shape} with the strides {array.strides}")
        return cls(array)

    def numpy(self) -> np.ndarray:
        """Return the tensor without a copy."""
        if not self.is_tensor():
            raise Fail(f"the OrtValue holds {self._type_name if self.has_value() else 'no value'}, not a tensor")
        return self._value

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Overwrite the tensor with `data`, which has the same type and element count."""
        target, source = self.numpy(), np.asarray(data)
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise Fail(f"expected {target.size} elements of {target.dtype}, got {source.size} of {source.dtype}")
        target[...] = source.reshape(target.shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        """Return the type in ONNX's notation, such as `"tensor(float)"`."""
        return self._type_name or TensorSpec(dtype=self.numpy().dtype).type_name

    def element_type(self) -> int:
        """Return the tensor's type as a value of `onnx.TensorProto.DataType`."""
        from onnx import helper

        return helper.np_dtype_to_tensor_dtype(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return (self._type_name or "").startswith("seq(tensor")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class SparseTensor:
    """Exists for annotations and `isinstance`. Creating one raises UnsupportedError."""

    def __init__(self, *arguments: Any) -> None:
        raise UnsupportedError("nnrt does not support sparse tensors as inputs or outputs")

    sparse_coo_from_numpy = sparse_csr_from_numpy = classmethod(lambda cls, *arguments: cls())


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Overwrite each tensor of `dst` with the corresponding one of `src`."""
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def to_dtype(element_type: ElementType) -> np.dtype[Any]:
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    from nnrt.frontends.onnx.tensors import to_numpy_dtype

    return to_numpy_dtype(element_type)


def unwrap_value(value: Any) -> Any:
    return value._value if isinstance(value, OrtValue) else value
