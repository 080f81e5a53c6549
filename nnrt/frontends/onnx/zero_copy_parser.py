"""Parses an ONNX file without copying its weights.

Protobuf copies every byte that it parses. So large `raw_data` fields are stripped from the wire format first, and
each is replaced with an external data reference to its offset in the model file.
"""

from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from nnrt.frontends.onnx.large_fields import list_large_fields
from nnrt.frontends.onnx.specification import ModelProto, TensorProto

THIS_FILE = ""
"""The `location` of bytes that were left in the model's own file."""
_MIN_STRIPPED_BYTES = 4096
_MAX_DEPTH = 100  # Protobuf's own limit.
_RAW_DATA = TensorProto.DESCRIPTOR.fields_by_name["raw_data"]


def parse_model(data: memoryview) -> ModelProto:
    """Parse `data`. Raise DecodeError if it is not a valid protobuf message."""
    try:
        stripped = _strip_weights(data, 0, len(data), ModelProto.DESCRIPTOR, 0)
    except ValueError as error:
        raise DecodeError(str(error)) from None
    return ModelProto.FromString(stripped)


def _strip_weights(data: memoryview, start: int, end: int, message: Descriptor, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise DecodeError(f"message nesting exceeds {_MAX_DEPTH} levels")
    chunks: list[bytes | memoryview] = []
    reference = b""  # It goes last, to override any `data_location` that the tensor states.
    copy_start = start
    for tag, field_start, payload, field_end in list_large_fields(data, start, end, _MIN_STRIPPED_BYTES):
        field = message.fields_by_number.get(tag >> 3)
        if field is _RAW_DATA:
            chunks.append(data[copy_start:field_start])
            copy_start, reference = field_end, _encode_reference(payload, field_end - payload)
        elif field is not None and field.message_type is not None:
            inner = _strip_weights(data, payload, field_end, field.message_type, depth + 1)
            chunks += data[copy_start:field_start], _encode_varint(tag), _encode_varint(len(inner)), inner
            copy_start = field_end
    return b"".join([*chunks, data[copy_start:end], reference])


def _encode_reference(offset: int, length: int) -> bytes:
    fields = {"location": THIS_FILE, "offset": str(offset), "length": str(length)}
    entries: Any = [{"key": key, "value": value} for key, value in fields.items()]
    return TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries).SerializeToString()


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
