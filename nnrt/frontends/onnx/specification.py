"""Loads ONNX's message classes, tensor types and operator schemas, which the build extracts from the onnx package.

Importing that package and its schemas takes 25 MiB and longer than planning most models. So it is imported only for
what needs its code: function bodies, unknown operators, and the types that NumPy lacks.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from google.protobuf import descriptor_pool, message_factory


class TensorType(NamedTuple):
    dtype: np.dtype[Any]
    field: str
    """The field that stores the values of a TensorProto without `raw_data`."""
    field_dtype: np.dtype[Any]


class _Specification(msgspec.Struct):
    descriptor: bytes
    types: list[tuple[int, str, str, str]]
    operators: dict[str, msgspec.Raw]


_contents = msgspec.json.decode(Path(__file__).with_suffix(".json").read_bytes(), type=_Specification)
NUMPY_TYPES = {
    code: TensorType(np.dtype(dtype), field, np.dtype(field_dtype))
    for code, dtype, field, field_dtype in _contents.types
}


def load_schemas(kind: str) -> list[list[Any]]:
    """Return the fields of each schema of the standard operator `kind`, newest first. An unknown one has none."""
    return msgspec.json.decode(_contents.operators[kind]) if kind in _contents.operators else []


if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, TensorProto
else:
    _messages = descriptor_pool.DescriptorPool().AddSerializedFile(_contents.descriptor)
    AttributeProto, ModelProto, TensorProto = (
        message_factory.GetMessageClass(_messages.message_types_by_name[name])
        for name in ("AttributeProto", "ModelProto", "TensorProto")
    )

__all__ = ["NUMPY_TYPES", "AttributeProto", "ModelProto", "TensorProto", "load_schemas"]
