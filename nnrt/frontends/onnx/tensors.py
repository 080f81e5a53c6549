"""Converts ONNX types and stored tensors to NumPy dtypes and arrays, checking their sizes against `nnrt.limits`."""

import functools
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nnrt.errors import ModelError
from nnrt.frontends.onnx.external_data import resolve_external_data
from nnrt.frontends.onnx.specification import NUMPY_TYPES, TensorProto
from nnrt.frontends.onnx.zero_copy_parser import THIS_FILE
from nnrt.graph import TensorSpec
from nnrt.graph.specs import Encoding, ValueKind, get_storage_dtype
from nnrt.io.model_source import ModelSource
from nnrt.limits import limits

if TYPE_CHECKING:
    from onnx import SparseTensorProto, TypeProto

_EXTERNAL = TensorProto.EXTERNAL  # A message class looks an enumeration's values up slowly.
UNSUPPORTED_CONTAINER = np.dtype("V1")
"""The dtype of a spec whose type nests sequences, maps or optionals in a way that has no Encoding."""


def to_numpy_dtype(element_type: int) -> np.dtype[Any]:
    if element_type in NUMPY_TYPES:
        return NUMPY_TYPES[element_type].dtype
    from onnx import helper

    if element_type not in helper.get_all_tensor_dtypes():
        raise ModelError(f"{element_type} is not a tensor type")
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def is_computable(dtype: np.dtype[Any]) -> bool:
    """Whether tensors can have this type. The narrow types of `ml_dtypes` serve only to store constants."""
    return dtype.kind in "biuf" and dtype.isbuiltin == 1


@functools.cache
def _get_bit_width(dtype: np.dtype[Any]) -> int:
    """Return the stored bits per value. For packed types such as `int4`, only the dtype's name has the width."""
    width = re.search(r"\d+", dtype.name)
    return int(width[0]) if width else 8 * dtype.itemsize


def to_tensor_spec(name: str, declared: TypeProto) -> TensorSpec:
    """Convert the type `declared` to a TensorSpec. An unspecified type means a float32 tensor of any shape."""
    optional = declared.HasField("optional_type")
    if optional:
        declared = declared.optional_type.elem_type
    kind: ValueKind = "tensor"
    if declared.HasField("sequence_type"):
        kind, declared = "sequence", declared.sequence_type.elem_type
    key_dtype = ""
    if declared.HasField("map_type"):
        kind, key_dtype = "map" if kind == "tensor" else "map_sequence", to_numpy_dtype(declared.map_type.key_type).name
        declared = declared.map_type.value_type
    if declared.WhichOneof("value") not in ("tensor_type", None):
        return TensorSpec(name, UNSUPPORTED_CONTAINER, optional=optional)
    tensor = declared.tensor_type
    shape = [
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else decode_text(size.dim_param) or None
        for size in tensor.shape.dim
    ]
    dtype = to_numpy_dtype(tensor.elem_type or TensorProto.FLOAT)
    if not is_computable(get_storage_dtype(dtype)):
        return TensorSpec(name, dtype, optional=optional)
    encoding = None if kind == "tensor" and is_computable(dtype) else Encoding(kind, dtype.name, key_dtype)
    has_shape = tensor.HasField("shape") and not key_dtype
    return TensorSpec(name, dtype, shape if has_shape else None, optional=optional, encoding=encoding)


def decode_text(value: str | bytes) -> str:
    """Return `value` as str. Protobuf returns bytes for a string that is not valid UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


class TensorStorage:
    """The files that hold a model's tensors, each mapped once. Large tensors are views of them."""

    def __init__(self, source: ModelSource, external_data_directory: Path | None = None) -> None:
        self._source, self._external_data_directory = source, external_data_directory
        self._files = {THIS_FILE: source.data}

    @property
    def is_external(self) -> bool:
        """Whether any tensor read so far has external data."""
        return len(self._files) > 1

    def read_array(self, tensor: TensorProto) -> np.ndarray:
        dtype = to_numpy_dtype(tensor.data_type)
        shape = _validate_shape(tensor.name, tuple(tensor.dims[:]), dtype)
        try:
            if tensor.data_location != _EXTERNAL:
                return _read_inline_values(tensor, shape)
            data = self._get_external_bytes(tensor, (math.prod(shape) * _get_bit_width(dtype) + 7) // 8)
            if is_computable(dtype):
                return np.frombuffer(data, dtype).reshape(shape)
            return _read_inline_values(TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(data)), shape)
        except (ValueError, TypeError) as error:
            raise ModelError(f"the data of tensor {tensor.name!r} is not {dtype}{list(shape)}: {error}") from error

    def read_dense_array(self, sparse: SparseTensorProto) -> np.ndarray:
        values, indices = self.read_array(sparse.values), self.read_array(sparse.indices)
        dense = np.zeros(_validate_shape(sparse.values.name, tuple(sparse.dims), values.dtype), values.dtype)
        try:
            (dense if indices.ndim == 2 else dense.reshape(-1))[tuple(np.atleast_2d(indices.T))] = values
        except (IndexError, ValueError) as error:
            raise ModelError(f"the indices of sparse tensor {sparse.values.name!r} are invalid: {error}") from error
        return dense

    def _get_external_bytes(self, tensor: TensorProto, default_length: int) -> memoryview:
        entries = {entry.key: decode_text(entry.value) for entry in tensor.external_data[:]}
        if "location" not in entries:
            raise ModelError(f"tensor {tensor.name!r} has external data without a 'location'")
        location, offset = entries["location"], int(entries.get("offset", 0))
        if location not in self._files:
            self._files[location] = self._source.open_external_file(location, self._resolve_location).data
        file = self._files[location]
        length = int(entries.get("length", 0)) or default_length  # As in ONNX Runtime, 0 means unspecified.
        if not 0 <= offset <= offset + length <= len(file):
            raise ModelError(
                f"tensor {tensor.name!r}: {offset=}, {length=} is outside the {len(file)} bytes of {location!r}"
            )
        return file[offset : offset + length]

    def _resolve_location(self, location: str) -> Path:
        return resolve_external_data(location, self._source.path, self._external_data_directory)


def _read_inline_values(tensor: TensorProto, shape: tuple[int, ...]) -> np.ndarray:
    """Return the values that are stored in the message itself."""
    if tensor.data_type not in NUMPY_TYPES or tensor.HasField("segment"):
        from onnx import numpy_helper

        return numpy_helper.to_array(tensor)
    dtype, field, field_dtype = NUMPY_TYPES[tensor.data_type]
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype).reshape(shape)
    values = np.array(getattr(tensor, field), field_dtype).reshape(shape)
    return values.astype(np.uint16).view(dtype) if dtype == np.float16 else values.astype(dtype, copy=False)


def _validate_shape(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    if len(shape) > limits.rank or min(shape, default=0) < 0:
        raise ModelError(f"tensor {name!r} of {shape=} has a negative size or exceeds nnrt.limits.rank={limits.rank}")
    if math.prod(filter(None, shape)) * dtype.itemsize > limits.memory_bytes:
        raise ModelError(f"tensor {name!r} of {shape=} exceeds nnrt.limits.memory_bytes={limits.memory_bytes}")
    return shape
