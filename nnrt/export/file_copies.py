"""Saves an ONNX model that has external data without lowering it, which keeps its inputs' and outputs' types."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from nnrt.io.atomic_write import open_atomic_write
from nnrt.io.model_source import ModelSource

DATA_ALIGNMENT = 4096  # Lets a reader map each tensor of the data file.


def copy_model_files(source: ModelSource, path: Path) -> None:
    """Write `source` to `path`, and join its external data files in `<path>.data`."""
    proto, location, starts = onnx.ModelProto.FromString(bytes(source.data)), f"{path.name}.data", {}
    with open_atomic_write(path) as file, open_atomic_write(path.with_name(location)) as data:
        for name, external_file in source.external_files.items():
            starts[name] = data.seek(-(-data.tell() // DATA_ALIGNMENT) * DATA_ALIGNMENT)
            data.write(external_file.data)
        for tensor in _walk_external_tensors(proto):
            entries = {entry.key: entry.value for entry in tensor.external_data if entry.key != "checksum"}
            offset = starts.get(entries.get("location", ""), 0) + int(entries.get("offset", 0))
            del tensor.external_data[:]
            for key, value in (entries | {"location": location, "offset": str(offset)}).items():
                tensor.external_data.add(key=key, value=value)
        file.write(proto.SerializeToString())


def _walk_external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto) and message.data_location == onnx.TensorProto.EXTERNAL:
        yield message
        return
    for field, value in message.ListFields():
        for child in () if field.message_type is None else value if field.is_repeated else [value]:
            yield from _walk_external_tensors(child)
