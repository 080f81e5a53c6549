"""Casts, requantization and sub-byte types, compared with LiteRT."""

import numpy as np
import pytest

from tests.frontends.tflite.comparison import assert_matches_litert, make_quantized_output
from tests.frontends.tflite.writer import Tensor, apply_operator, make_input

EXTREMES = [-np.inf, -1e30, -3e9, -40000, -129, -1.9, -0.5, 0.9, 127.9, 255.5, 256, 32768, 2**31, 2**63, np.inf, np.nan]


@pytest.mark.parametrize("output_type", ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("input_type", ["float16", "float32", "float64"])
def test_cast_from_float_saturates(input_type, output_type):
    with np.errstate(over="ignore"):
        x = np.array(EXTREMES, input_type)
    assert_matches_litert(
        [apply_operator("CAST", make_input(x), out=output_type), apply_operator("CAST", x, out=output_type)]
    )


def test_cast_between_integers_wraps():
    assert_matches_litert(apply_operator("CAST", make_input([-1, 256, 300]), out="uint8"))


@pytest.mark.parametrize("output_type, zero_point", [("int8", -9), ("int16", 0)])
def test_quantize_from_int32_applies_the_input_scale(output_type, zero_point):
    x = make_input([-(2**30), -800, 8, 80, 1000, 2**30], 0.125, 16)
    assert_matches_litert(apply_operator("QUANTIZE", x, out=Tensor(output_type, (), 1.0, zero_point)))


def test_quantize_to_int32_is_within_one_unit():
    x = make_input(np.linspace(-32768, 32767, 640).astype(np.int16), 4.94e-4)
    assert_matches_litert(apply_operator("QUANTIZE", x, out=Tensor("int32", (), 1.49e-7)), integer_tolerance=1)


@pytest.mark.parametrize("type_name", ["INT4", "UINT4"])
def test_quantize_clamps_to_a_sub_byte_type(type_name):
    x = apply_operator("QUANTIZE", make_input([-100.0, -3, 3, 9, 100]), out=Tensor(type_name, (), 1.0, 2))
    assert_matches_litert(apply_operator("DEQUANTIZE", x, out="float32"))


@pytest.mark.parametrize("type_name", ["INT2", "INT4", "UINT4"])
def test_cast_clamps_to_a_sub_byte_type(type_name):
    assert_matches_litert(
        apply_operator(
            "CAST", apply_operator("CAST", make_input([-300.0, -3, -1.5, 1.5, 9, 300]), out=type_name), out="float32"
        )
    )


@pytest.mark.parametrize("type_name, byte_count", [("INT2", 4), ("INT4", 8), ("UINT4", 8)])
def test_sub_byte_constant_is_unpacked(values, type_name, byte_count):
    packed = Tensor(type_name, (3, 5), 0.5, data=values.make_array(byte_count, "uint8", 0, 255).tobytes())
    assert_matches_litert(
        apply_operator("ADD", values.make_input((3, 5)), apply_operator("DEQUANTIZE", packed, out="float32"))
    )


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_fully_connected_with_int2_weights_matches_litert(values, dtype):
    weights = Tensor("INT2", (8, 32), 0.125, data=values.make_array(64, "uint8", 0, 255).tobytes())
    product = apply_operator(
        "FULLY_CONNECTED", values.make_input((2, 32), dtype), weights, None, out=make_quantized_output(dtype, 8)
    )
    assert_matches_litert(product, integer_tolerance=1, tolerance=0.05)


def test_embedding_lookup_with_an_int2_table_matches_litert(values):
    table = Tensor("INT2", (3, 8), [0.5, 1.0, 2.0], data=values.make_array(6, "uint8", 0, 255).tobytes())
    assert_matches_litert(apply_operator("EMBEDDING_LOOKUP", make_input([2, 0, 1]), table, out="float32"))
