"""Marshals a kernel's arguments by field name, into the 8-byte values that follow a CALL instruction.

The field names and value types are checked against the struct in the kernel's Cython source.
"""

import operator
from collections.abc import Mapping

import numpy as np

from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int16_t, int32_t, int64_t
from libc.string cimport memcpy

from nnrt.backend.actions import SymbolRegister
from nnrt.backend.buffers import Address, View
from nnrt.graph.dims import Expr
from nnrt.kernels.signatures import get_fields, get_signature

Fields = Mapping

cdef enum FieldType:
    INT16, INT32, FLOAT32, INT64, FLOAT64, POINTER, STRUCT

cdef dict SCALAR_TYPES = {
    "int16": (INT16, 2), "int32": (INT32, 4), "float32": (FLOAT32, 4),
    "int64": (INT64, 8), "float64": (FLOAT64, 8), "pointer": (POINTER, 8),
}
cdef tuple POINTER_TYPES = (View, Address, SymbolRegister, np.ndarray)
cdef tuple INTEGER_TYPES = (int, np.integer, np.bool_)
cdef tuple FLOAT_TYPES = (float, np.floating)
cdef dict layouts = {}


cdef class FieldLayout:
    cdef str name, type_name
    cdef FieldType type
    cdef StructLayout layout  # Of a nested struct.
    cdef Py_ssize_t item_size, alignment, min_length
    cdef bint is_array, is_flexible

    def __init__(self, name, type_name, length):
        self.name, self.type_name = name, type_name
        if type_name in SCALAR_TYPES:
            self.type, self.item_size = SCALAR_TYPES[type_name]
            self.alignment = self.item_size
        else:
            self.type, self.layout = STRUCT, get_layout(type_name)
            self.item_size, self.alignment = self.layout.size, self.layout.alignment
        self.is_array, self.is_flexible = length is not None, length == "flexible"
        self.min_length = 0 if self.is_flexible else length or 1


cdef class StructLayout:
    cdef str key
    cdef list fields
    cdef frozenset names
    cdef Py_ssize_t size, alignment

    def __init__(self, key):
        cdef FieldLayout field
        self.key, self.fields = key, [FieldLayout(*declaration) for declaration in get_fields(key)]
        self.names = frozenset([field.name for field in self.fields])
        for field in self.fields:
            self.size += count_padding(self.size, field.alignment) + field.item_size * field.min_length
            self.alignment = max(self.alignment, field.alignment)
        self.size += count_padding(self.size, self.alignment)


cdef StructLayout get_layout(str key):
    return layouts[key] if key in layouts else layouts.setdefault(key, StructLayout(key))


cdef Py_ssize_t count_padding(Py_ssize_t offset, Py_ssize_t alignment) noexcept:
    return -offset & (alignment - 1)


cdef class Packer:
    cdef list values
    cdef int64_t partial_value  # Holds the fields of under 8 bytes that do not yet fill a value.
    cdef Py_ssize_t partial_bytes

    cdef skip_bytes(self, Py_ssize_t count):
        self.partial_bytes += count
        while self.partial_bytes >= 8:
            self.values.append(self.partial_value)
            self.partial_value, self.partial_bytes = 0, self.partial_bytes - 8

    cdef align_offset(self, Py_ssize_t alignment):
        self.skip_bytes(count_padding(self.partial_bytes, alignment))

    cdef add_struct(self, StructLayout layout, values):
        """Append the fields of a struct, or zeros if `values` is None."""
        cdef FieldLayout field
        if values is None:
            return self.skip_bytes(layout.size)
        if values.keys() != layout.names:
            raise TypeError(f"struct {layout.key}: missing or unknown fields {sorted(values.keys() ^ layout.names)}")
        for field in layout.fields:
            self.align_offset(field.alignment)
            value = values[field.name]
            if not field.is_array:
                self.add_value(layout, field, value)
                continue
            if not field.is_flexible and len(value) > field.min_length:
                raise TypeError(
                    f"{layout.key}.{field.name}: expected at most {field.min_length} items, got {len(value)}"
                )
            for item in value:
                self.add_value(layout, field, item)
            self.skip_bytes(max(field.min_length - len(value), 0) * field.item_size)
        self.align_offset(layout.alignment)

    cdef add_value(self, StructLayout layout, FieldLayout field, value):
        if field.type == STRUCT:
            self.add_struct(field.layout, value)
        elif field.type == INT64 and (type(value) is int or type(value) is Expr):
            self.values.append(value)
        elif field.type == INT64 and isinstance(value, INTEGER_TYPES):
            self.values.append(int(value))
        elif field.type == POINTER and (value is None or isinstance(value, POINTER_TYPES)):
            self.values.append(0 if value is None else value)
        elif field.type == FLOAT64 and isinstance(value, FLOAT_TYPES):
            self.values.append(float(value))
        elif field.item_size == 8:
            raise TypeError(f"{layout.key}.{field.name}: expected {field.type_name}, got {type(value).__name__}")
        else:
            try:
                store_narrow_value(<char*>&self.partial_value + self.partial_bytes, field.type, value)
            except (TypeError, OverflowError) as error:
                raise TypeError(f"{layout.key}.{field.name}: expected {field.type_name}, got {value!r}") from error
            self.skip_bytes(field.item_size)


cdef store_narrow_value(char* target, FieldType field_type, value):
    cdef float real
    cdef int32_t integer
    cdef int16_t short_integer
    if field_type == FLOAT32:
        real = value
        memcpy(target, &real, sizeof(real))
    elif field_type == INT32:
        integer = operator.index(value)
        memcpy(target, &integer, sizeof(integer))
    else:
        short_integer = operator.index(value)
        memcpy(target, &short_integer, sizeof(short_integer))


def pack_arguments(kernel, fields):
    """Pack `fields` as the argument struct of `kernel`."""
    return pack_struct(get_signature(kernel).struct, fields)


def pack_struct(struct_key, fields):
    """Return one dimension, float or pointer per 8 bytes. A fixed array is zero-padded, as in a C initializer.

    A pointer is a View, an Address, a SymbolRegister, a constant array, or None. Raises TypeError if a field is
    missing, unknown or mistyped.
    """
    cdef Packer packer = Packer()
    packer.values = []
    packer.add_struct(get_layout(struct_key), fields)
    packer.align_offset(8)
    return packer.values


def find_unresolved_indexes(list values):
    """Return the index of each of `values` that is not yet an integer in the range of int64. Most are."""
    cdef int overflow = 0
    cdef Py_ssize_t index
    indexes = []
    for index, value in enumerate(values):
        if isinstance(value, int):
            PyLong_AsLongLongAndOverflow(value, &overflow)
            if not overflow:
                continue
        indexes.append(index)
    return indexes
