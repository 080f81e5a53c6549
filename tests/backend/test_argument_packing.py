"""Kernel arguments are checked by field name and type, and laid out as a C compiler lays out the struct."""

import ctypes
import itertools
import struct

import numpy as np
import pytest

from nnrt.backend import argument_packing
from nnrt.backend.argument_packing import pack_arguments, pack_struct
from nnrt.backend.lowering_context import create_view
from nnrt.graph import dims
from nnrt.kernels.signatures import Field, list_kernels

C_TYPES = {
    "int16": ctypes.c_int16,
    "int32": ctypes.c_int32,
    "int64": ctypes.c_int64,
    "float32": ctypes.c_float,
    "float64": ctypes.c_double,
}
VALID_FIELDS = {"data": None, "count": 3, "scale": 0.5, "mode": 1, "gain": 2.0, "sizes": [4], "range": {"stop": 5}}


@pytest.fixture
def structs(monkeypatch):
    """The struct table that the packer reads, in place of the kernels' own."""
    table = {
        "test.Range": [Field("stop", "int64", None)],
        "test.Arguments": [
            Field("data", "pointer", None),
            Field("count", "int64", None),
            Field("scale", "float64", None),
            Field("mode", "int16", None),
            Field("gain", "float32", None),
            Field("sizes", "int64", 2),
            Field("range", "test.Range", None),
        ],
    }
    monkeypatch.setattr(argument_packing, "get_fields", table.__getitem__)
    return table


def define_c_struct(fields):
    return type("Layout", (ctypes.Structure,), {"_fields_": fields})


def encode_values(values):
    return b"".join(struct.pack("d" if isinstance(value, float) else "q", value) for value in values)


def test_values_follow_declaration_order(structs):
    view, count = create_view(np.dtype(np.float32), (2,)), dims.Symbol("n").dim
    fields = dict(reversed(VALID_FIELDS.items())) | {"data": view, "count": count, "gain": 0.0}
    assert pack_struct("test.Arguments", fields) == [view, count, 0.5, 1, 4, 0, 5]


@pytest.mark.parametrize("name", VALID_FIELDS)
def test_missing_field_raises(structs, name):
    with pytest.raises(TypeError, match=rf"test\.Arguments: missing or unknown fields \['{name}'\]"):
        pack_struct("test.Arguments", {key: value for key, value in VALID_FIELDS.items() if key != name})


@pytest.mark.parametrize("fields", [{"stride": 1}, {"range": {"stop": 5, "stride": 1}}])
def test_unknown_field_raises(structs, fields):
    with pytest.raises(TypeError, match=r"missing or unknown fields \['stride'\]"):
        pack_struct("test.Arguments", VALID_FIELDS | fields)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("data", 8),
        ("count", 1.0),
        ("count", None),
        ("scale", 1),
        ("mode", 0.5),
        ("mode", 1 << 15),
        ("gain", None),
        ("sizes", [1.5]),
        ("sizes", [1, 2, 3]),
    ],
)
def test_mistyped_field_raises(structs, name, value):
    with pytest.raises(TypeError, match=rf"test\.Arguments\.{name}: expected .*, got"):
        pack_struct("test.Arguments", VALID_FIELDS | {name: value})


def test_every_kernel_rejects_empty_arguments():
    for kernel in list_kernels():
        with pytest.raises(TypeError, match="missing or unknown fields"):
            pack_arguments(kernel, {})


@pytest.mark.parametrize("length", [None, 3])
def test_narrow_field_layout_matches_ctypes(structs, length):
    """Covers every sequence of four scalar types. The second field is an array of `length`, unless that is None."""
    for types in itertools.product(C_TYPES, repeat=4):
        fields = [
            Field(name, dtype, length if name == "b" else None) for name, dtype in zip("abcd", types, strict=True)
        ]
        key = f"test.Layout_{types}_{length}"  # The packer caches a struct's fields by its key.
        structs[key] = fields
        values, c_fields = {}, []
        for index, field in enumerate(fields):
            value = -index - (1.5 if "float" in field.type else 1)
            values[field.name] = (value, 2 * value) if field.length else value
            c_fields.append((field.name, C_TYPES[field.type] * field.length if field.length else C_TYPES[field.type]))
        expected = bytes(define_c_struct(c_fields)(**values))
        assert encode_values(pack_struct(key, values)) == expected + bytes(-len(expected) % 8), types


def test_nested_struct_layout_matches_ctypes(structs):
    for outer, first, second in itertools.product(["int16", "int32", "int64"], repeat=3):
        inner_key, outer_key = f"test.Inner_{first}_{second}", f"test.Outer_{outer}_{first}_{second}"
        structs[inner_key] = [Field("a", first, None), Field("b", second, None)]
        structs[outer_key] = [Field("x", outer, None), Field("inner", inner_key, None), Field("y", outer, None)]
        inner_type = define_c_struct([("a", C_TYPES[first]), ("b", C_TYPES[second])])
        outer_type = define_c_struct([("x", C_TYPES[outer]), ("inner", inner_type), ("y", C_TYPES[outer])])
        expected = bytes(outer_type(1, inner_type(2, 3), 4))
        actual = encode_values(pack_struct(outer_key, {"x": 1, "inner": {"a": 2, "b": 3}, "y": 4}))
        assert actual == expected + bytes(-len(expected) % 8), (outer, first, second)


def test_only_int64_values_are_resolved():
    values = [0, -(2**63), 2**63 - 1, True, 2**63, -(2**63) - 1, 0.0, dims.Symbol("n").dim, None, 7]
    assert argument_packing.find_unresolved_indexes(values) == [4, 5, 6, 7, 8]
