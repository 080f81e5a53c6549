"""nnrt's copy of the schema, compared with the code that LiteRT generates from the original."""

import inspect
import subprocess
import sys

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated

from nnrt.frontends.tflite import schema
from nnrt.frontends.tflite.flatbuffer import Decoder, Table, parse_fields
from tests.frontends.tflite.writer import Graph, apply_operator, make_input, write_model

TABLE_NAMES = [name for name, member in vars(generated).items() if inspect.isclass(member) and hasattr(member, "Init")]


class RecordingBuilder:
    """Returns the name and arguments of the flatbuffers.Builder method that generated code calls."""

    def __getattr__(self, method_name):
        return lambda *arguments: setattr(self, "call", (method_name, *arguments))

    def record_call(self, function_name, *arguments):
        getattr(generated, function_name)(self, *arguments)
        return self.call


def convert_to_pascal_case(name):
    return "".join(word[0].upper() + word[1:] for word in name.split("_"))


@pytest.mark.parametrize(
    "name, members",
    [("TensorType", schema.TYPE_NAMES), ("BuiltinOperator", schema.OPERATOR_NAMES), *schema.UNIONS.items()],
)
def test_enumeration_matches_litert(name, members):
    assert members == {code: key for key, code in vars(getattr(generated, name)).items() if not key.startswith("_")}


def test_table_layouts_match_litert():
    assert set(schema.TABLES) <= set(TABLE_NAMES)
    builder = RecordingBuilder()
    for table_name in TABLE_NAMES:
        fields = parse_fields(table_name)
        assert builder.record_call(f"{table_name}Start") == ("StartObject", len(fields)), table_name
        for name, field in fields.items():
            function_name = f"{table_name}Add{convert_to_pascal_case(name)}"
            if field.type == "deprecated":
                assert not hasattr(generated, function_name)
                continue
            is_scalar = isinstance(field.default, int | float)
            method_name = f"Prepend{field.type.capitalize() if is_scalar else 'UOffsetTRelative'}Slot"
            expected = (method_name, field.slot, 0, field.default or 0)
            assert builder.record_call(function_name, 0) == expected, function_name


def test_vectors_of_scalars_decode_as_litert_encodes_them():
    for table_name in TABLE_NAMES:
        for name, field in parse_fields(table_name).items():
            accessor = convert_to_pascal_case(name)
            has_view = hasattr(getattr(generated, table_name), f"{accessor}AsNumpy")
            assert has_view == (field.is_vector and field.type not in TABLE_NAMES), (table_name, name)
            if has_view:
                table, builder = getattr(generated, f"{table_name}T")(), flatbuffers.Builder()
                setattr(table, accessor[0].lower() + accessor[1:], [1, 0, 1])
                builder.Finish(table.Pack(builder))
                data = builder.Output()
                expected = getattr(generated, table_name).GetRootAs(data)
                actual = Table(Decoder(memoryview(data)), table_name, expected._tab.Pos).view_vector(name)
                np.testing.assert_array_equal(actual, getattr(expected, f"{accessor}AsNumpy")(), strict=True)


def test_reading_imports_no_tflite_package():
    script = """
import sys, nnrt
nnrt.load(sys.stdin.buffer.read())
assert not {"tflite", "ai_edge_litert"} & set(sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script], input=write_model(Graph([apply_operator("NEG", make_input([1.0]))])), check=True
    )
