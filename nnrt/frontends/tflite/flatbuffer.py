"""Decodes the tables of a TFLite flatbuffer with the layouts in `schema`, in time linear in the file size."""

import functools
import struct
from collections.abc import Sized
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers, number_types

from nnrt.errors import ModelError
from nnrt.frontends.tflite.schema import TABLES, UNIONS

MALFORMED_FILE_ERRORS = (struct.error, LookupError, OverflowError, TypeError, ValueError)
"""The exceptions that the flatbuffers package raises for an invalid offset, length or type code."""

_SCALAR_FLAGS = {
    name: getattr(number_types, f"{name.capitalize()}Flags")
    for name in "bool int8 uint8 uint16 int32 uint32 int64 uint64 float32".split()
}
_VTABLE_HEADER_BYTES = 4


class Field(NamedTuple):
    slot: int
    """The index of its entry in the vtable."""
    type: str
    """For a vector, the type of its elements."""
    is_vector: bool
    default: Any


@functools.cache
def parse_fields(table_name: str) -> dict[str, Field]:
    """Return the fields of a table of the schema, by name."""
    fields = {}
    for slot, declaration in enumerate(TABLES.get(table_name, "").split()):
        name, type_name, *literal = declaration.replace("=", ":").split(":")
        default: Any = None
        if flags := _SCALAR_FLAGS.get(type_name):
            default = flags.py_type(int(*literal))
        elif type_name == "string":
            default = ""
        elif type_name.startswith("["):
            default = ()
        fields[name] = Field(slot, type_name.strip("[]"), type_name.startswith("["), default)
    return fields


class Decoder:
    """Decodes one file within a work budget that is proportional to its size.

    Tables can share vectors, so a small file could otherwise list billions of entries.
    """

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._remaining_budget = 2 * len(data) + 4096

    def charge_budget(self, entry_count: int) -> None:
        self._remaining_budget -= entry_count
        if self._remaining_budget < 0:
            raise ModelError(f"the total length of its vectors exceeds the limit for a file of {len(self.data)} bytes")

    def read_root(self) -> Table:
        return Table(self, "Model", flatbuffers.Table(self.data, 0).Indirect(0))

    def view_bytes(self, offset: int, size: int) -> np.ndarray:
        """Return a view of `size` bytes at file offset `offset`. Files over 2 GB store data after the flatbuffer."""
        return np.frombuffer(self.data, np.uint8, size, offset)

    def read_custom_options(self, operator: Table) -> dict[str, Any]:
        """Decode a custom operator's options as a FlexBuffers map, or else return `{"options": raw bytes}`."""
        offset, size = operator["large_custom_options_offset"], operator["large_custom_options_size"]
        vector = self.view_bytes(offset, size) if offset > 1 else operator.view_vector("custom_options")
        self.charge_budget(len(vector))
        raw = vector.tobytes()
        try:
            root = flexbuffers.GetRoot(raw)
            if root.IsMap:
                return self._decode_flexbuffer(root)
        except (*MALFORMED_FILE_ERRORS, AssertionError, RecursionError):
            pass  # The format has no marker: bytes that do not parse have an operator-specific layout.
        return {"options": raw} if raw else {}

    def _decode_flexbuffer(self, reference: Any) -> Any:
        """Return `reference.Value`, charging the work budget, since FlexBuffers can share vectors too."""
        if not reference.IsVector:
            value = reference.Value
            self.charge_budget(len(value) if isinstance(value, Sized) else 0)
            return value
        vector = reference.AsVector
        self.charge_budget(len(vector))
        values = [self._decode_flexbuffer(vector[index]) for index in range(len(vector))]
        if not reference.IsMap:
            return values
        return {self._decode_flexbuffer(key): value for key, value in zip(reference.AsMap.Keys, values, strict=False)}


class Table:
    """A table of the file. `table[name]` decodes a field: a scalar, a string, a Table, or a tuple for a vector."""

    def __init__(self, decoder: Decoder, name: str, position: int) -> None:
        self.fields = parse_fields(name)
        self._decoder = decoder
        self._table = table = flatbuffers.Table(decoder.data, position)
        self._vtable = position - table.Get(number_types.SOffsetTFlags, position)
        self._slot_count = (table.Get(number_types.VOffsetTFlags, self._vtable) - _VTABLE_HEADER_BYTES) // 2
        self._offsets = self._read_offsets(min(self._slot_count, len(self.fields)))

    def _read_offsets(self, count: int) -> tuple[int, ...]:
        """Return the first `count` vtable entries. Each is a field's offset in the table, or 0 if it is absent."""
        return struct.unpack_from(f"<{count}H", self._decoder.data, self._vtable + _VTABLE_HEADER_BYTES)

    def _get_offset(self, field: Field) -> int:
        return self._offsets[field.slot] if field.slot < len(self._offsets) else 0

    def __getitem__(self, name: str) -> Any:
        field, table, decoder = self.fields[name], self._table, self._decoder
        if not (offset := self._get_offset(field)) or field.type == "deprecated":
            return field.default
        if field.type in _SCALAR_FLAGS:
            if not field.is_vector:
                return table.Get(_SCALAR_FLAGS[field.type], table.Pos + offset)
            vector = self.view_vector(name)
            decoder.charge_budget(len(vector))
            return tuple(vector.tolist())
        if field.is_vector:
            start, count = table.Vector(offset), table.VectorLen(offset)
            decoder.charge_budget(8 * count)
            return tuple(Table(decoder, field.type, table.Indirect(start + 4 * index)) for index in range(count))
        if field.type == "string":
            raw = table.String(table.Pos + offset)
            decoder.charge_budget(len(raw) // 8)
            return raw.decode(errors="replace")
        # A union member that is newer than the schema has the name "", and so only unknown fields.
        table_name = UNIONS[field.type].get(self[f"{name}_type"], "") if field.type in UNIONS else field.type
        return None if table_name == "NONE" else Table(decoder, table_name, table.Indirect(table.Pos + offset))

    def get_length(self, name: str) -> int:
        """Return the length of a vector without decoding it."""
        offset = self._get_offset(self.fields[name])
        return self._table.VectorLen(offset) if offset else 0

    def view_vector(self, name: str) -> np.ndarray:
        """Return a zero-copy view of a vector of scalars, empty if it is absent."""
        field = self.fields[name]
        offset = self._get_offset(field)
        return self._table.GetVectorAsNumpy(_SCALAR_FLAGS[field.type], offset) if offset else np.empty(0, field.type)

    def find_unknown_slots(self) -> list[int]:
        """Return the slots of the fields that are newer than the schema. Writers omit fields that have defaults."""
        if self._slot_count <= len(self.fields):
            return []
        self._decoder.charge_budget(self._slot_count)
        offsets = self._read_offsets(self._slot_count)
        return [slot for slot in range(len(self.fields), len(offsets)) if offsets[slot]]


def get_entry(items: list[Any], index: int, item_kind: str) -> Any:
    """Return `items[index]`, or raise a ModelError that names `item_kind` if `index` is out of range."""
    if not 0 <= index < len(items):
        raise ModelError(f"{item_kind} index {index} is out of range: expected 0 <= index < {len(items)}")
    return items[index]
