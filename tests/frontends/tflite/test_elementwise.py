import numpy as np
import pytest

from tests.frontends.tflite.comparison import assert_matches_litert, make_quantized_output
from tests.frontends.tflite.writer import Tensor, apply_operator, make_constant, make_input

SHAPES = [((2, 3, 5), (2, 3, 5)), ((3, 1, 7), (2, 1, 4, 1)), ((), (17,)), ((0, 3), (3,))]


def expand_cases(table):
    return [(kind, dtype) for kinds, dtypes in table.items() for kind in kinds.split() for dtype in dtypes.split()]


@pytest.mark.parametrize(
    "kind, dtype",
    expand_cases(
        {
            "CEIL COS FLOOR ROUND SIN SQUARE": "float32",
            "ABS EXP": "float32 int8 int16",
            "ELU": "float32 int8",
            "HARD_SWISH RELU_0_TO_1 RELU_N1_TO_1": "float32 int8 uint8",
            "RELU RELU6": "float32 int8 uint8 int16",
            "NEG": "float32 int32 int64",
            "SIGN": "float32 float64 int32",
        }
    ),
)
def test_unary_matches_litert(values, kind, dtype):
    x = values.make_input((3, 37), dtype, *((-3, 2) if kind == "EXP" else (-7, 7)))
    assert_matches_litert(
        apply_operator(kind, x, out=make_quantized_output(dtype, 8)),
        integer_tolerance={"int8": 1, "uint8": 1, "int16": 3}.get(dtype, 0),
    )


@pytest.mark.parametrize("kind, dtype", expand_cases({"LOG RSQRT": "float32 int8", "SQRT": "float32"}))
def test_unary_of_positive_values_matches_litert(values, kind, dtype):
    assert_matches_litert(
        apply_operator(kind, values.make_input((41,), dtype, 0.2, 5), out=make_quantized_output(dtype, 3)),
        integer_tolerance=1,
    )


def test_round_rounds_half_to_even():
    assert_matches_litert(apply_operator("ROUND", make_input([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5])))


@pytest.mark.parametrize(
    "kind, out",
    [
        ("LOGISTIC", ("float32",)),
        ("LOGISTIC", ("uint8", (), 1 / 256, 0)),
        ("LOGISTIC", ("int8", (), 1 / 256, -128)),
        ("LOGISTIC", ("int16", (), 1 / 32768, 0)),
        ("TANH", ("float32",)),
        ("TANH", ("uint8", (), 1 / 128, 128)),
        ("TANH", ("int8", (), 1 / 128, 0)),
        ("TANH", ("int16", (), 1 / 32768, 0)),
    ],
)
def test_logistic_and_tanh_match_litert(values, kind, out):
    assert_matches_litert(
        apply_operator(kind, values.make_input((99,), out[0], -6, 6), out=Tensor(*out)),
        integer_tolerance=8 if out[0] == "int16" else 1,
    )


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize(
    "kind, options",
    [("GELU", {"approximate": False}), ("GELU", {"approximate": True}), ("LEAKY_RELU", {"alpha": 0.3})],
)
def test_unary_with_options_matches_litert(values, kind, options, dtype):
    assert_matches_litert(
        apply_operator(kind, values.make_input((2, 29), dtype), out=make_quantized_output(dtype, 2.5), **options),
        integer_tolerance=1,
    )


@pytest.mark.parametrize("activation", range(4))
@pytest.mark.parametrize("kind, dtype", expand_cases({"ADD SUB MUL": "float32 int32 int64 int8 uint8 int16"}))
def test_arithmetic_matches_litert(values, kind, dtype, activation):
    left, right = SHAPES[activation - 1]
    a, b = values.make_input(left, dtype), values.make_input(right, dtype, -5, 5)
    options = {"fused_activation_function": activation} | ({} if kind == "MUL" else {"pot_scale_int16": False})
    assert_matches_litert(
        apply_operator(kind, a, b, out=make_quantized_output(dtype, 9), **options),
        integer_tolerance=int(a.scale is not None),
    )


@pytest.mark.parametrize("shapes", SHAPES[:3])
@pytest.mark.parametrize(
    "kind, dtype",
    expand_cases(
        {
            "DIV": "float32 int32 uint8",
            "FLOOR_DIV": "float32 int32",
            "FLOOR_MOD": "float32 int32 int64",
            "SQUARED_DIFFERENCE": "float32 int32 int8",
            "POW": "int32",
        }
    ),
)
def test_binary_with_a_positive_second_input_matches_litert(values, kind, dtype, shapes):
    a, b = values.make_input(shapes[0], dtype, -9, 9), values.make_input(shapes[1], dtype, 1, 4)
    assert_matches_litert(
        apply_operator(kind, a, b, out=make_quantized_output(dtype, 10 if kind == "DIV" else 170)),
        integer_tolerance=int(a.scale is not None),
    )


@pytest.mark.parametrize("kind, dtype", expand_cases({"DIV FLOOR_DIV FLOOR_MOD": "float32 int32"}))
def test_division_by_negative_values_matches_litert(values, kind, dtype):
    assert_matches_litert(
        apply_operator(kind, values.make_input((40,), dtype, -20, 20), values.make_input((40,), dtype, -6, -1))
    )


@pytest.mark.parametrize("exponent", [2.0, 0.5, -1.0, [1.5, -0.3, 3.0]])
def test_pow_matches_litert(values, exponent):
    assert_matches_litert(apply_operator("POW", values.make_input((4, 3), low=0.1), exponent))


def test_atan2_matches_litert(values):
    assert_matches_litert(apply_operator("ATAN2", values.make_input((5, 7)), values.make_input((5, 7))))


@pytest.mark.parametrize("kind, dtype", expand_cases({"MAXIMUM MINIMUM": "float32 int32 int64 int8 uint8 int16"}))
def test_minimum_and_maximum_match_litert(values, kind, dtype):
    assert_matches_litert(apply_operator(kind, *(values.make_input(shape, dtype) for shape in SHAPES[1])))


@pytest.mark.parametrize(
    "kind, dtype",
    expand_cases(
        {
            "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL": "float32 int32 int64 int8",
            "EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR": "bool",
        }
    ),
)
def test_comparison_matches_litert(values, kind, dtype):
    assert_matches_litert(apply_operator(kind, *(values.make_input(shape, dtype) for shape in SHAPES[1]), out="bool"))


def test_comparison_dequantizes_inputs_with_different_scales():
    a, b = make_input(np.uint8([10, 20, 30, 40]), 0.25, 10), make_input(np.uint8([1, 4, 12, 14]), 0.5, 0)
    assert_matches_litert(apply_operator("LESS", a, b, out="bool"))


def test_logical_not_matches_litert(values):
    assert_matches_litert(apply_operator("LOGICAL_NOT", values.make_input((3, 5), "bool")))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
@pytest.mark.parametrize("kind", ["BITWISE_XOR", "RIGHT_SHIFT"])
def test_bitwise_operators_match_litert(values, kind, dtype):
    assert_matches_litert(
        apply_operator(
            kind,
            make_input(values.make_array((4, 9), dtype, -128, 127)),
            make_input(values.make_array((9,), dtype, -3, 40)),
        )
    )


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_prelu_matches_litert(values, dtype):
    slopes = values.make_input((1, 1, 3), dtype, -1, 1)
    assert_matches_litert(
        apply_operator("PRELU", values.make_input((2, 4, 5, 3), dtype), slopes, out=make_quantized_output(dtype, 3.5)),
        integer_tolerance=1,
    )


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_add_n_matches_litert(values, dtype):
    assert_matches_litert(apply_operator("ADD_N", *(values.make_input((3, 5), dtype) for _ in range(4))))


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "int8"])
@pytest.mark.parametrize(
    "kind, shape", [("SELECT", (4, 3, 4)), ("SELECT", (4,)), ("SELECT", ()), ("SELECT_V2", (4,)), ("SELECT_V2", (3, 1))]
)
def test_select_matches_litert(values, kind, shape, dtype):
    a, b = (values.make_input((4, 3, 4), dtype) for _ in range(2))
    assert_matches_litert(
        apply_operator(kind, values.make_input(shape, "bool"), a, b, out=make_quantized_output(dtype, 3))
    )


@pytest.mark.parametrize("source", ["float32", "float16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("target", ["float32", "float64", "int32", "int16", "bool"])
def test_cast_matches_litert(values, source, target):
    assert_matches_litert(apply_operator("CAST", make_input(values.make_array((19,), source)), out=target))


@pytest.mark.parametrize(
    "source, shape, target", [("int32", (3,), "uint32"), ("float32", (2, 3), "int8"), ("uint16", (3, 2), "int32")]
)
def test_bitcast_matches_litert(values, source, shape, target):
    assert_matches_litert(
        apply_operator("BITCAST", make_input(values.make_array(shape, source, -900, 900)), out=target)
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_bucketize_matches_litert(values, dtype):
    assert_matches_litert(
        apply_operator("BUCKETIZE", values.make_input((4, 9), dtype), out="int32", boundaries=[-2.0, 0.0, 0.5, 2.0])
    )


@pytest.mark.parametrize("low, high, bits", [(-1.0, 2.0, 8), (-0.1, 0.9, 4), (0.5, 2.0, 16)])
def test_fake_quant_matches_litert(values, low, high, bits):
    assert_matches_litert(apply_operator("FAKE_QUANT", values.make_input((50,)), min=low, max=high, num_bits=bits))


@pytest.mark.parametrize(
    "source, target",
    [("float32", t) for t in ("int8", "uint8", "int16")]
    + [("int8", t) for t in ("int8", "uint8", "int16")]
    + [("uint8", "int8"), ("uint8", "uint8"), ("int16", "int8"), ("int16", "int16")],
)
def test_quantize_matches_litert(values, source, target):
    assert_matches_litert(
        apply_operator("QUANTIZE", values.make_input((3, 21), source), out=make_quantized_output(target, 2.3)),
        integer_tolerance=1,
    )


def test_quantize_along_an_axis_matches_litert(values):
    out = Tensor("int8", (4, 3, 2), [0.02, 0.05, 0.1], [0, -3, 7], 1)
    assert_matches_litert(apply_operator("QUANTIZE", values.make_input((4, 3, 2)), out=out))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "float16"])
def test_dequantize_matches_litert(values, dtype):
    assert_matches_litert(apply_operator("DEQUANTIZE", values.make_input((3, 21), dtype), out="float32"))


def test_dequantize_along_an_axis_matches_litert(values):
    weights = make_constant(values.make_array((2, 3, 4), "int8", -128, 127), [0.5, 0.25, 2.0], [1, 0, -4], 1)
    assert_matches_litert(
        apply_operator("ADD", values.make_input((4,)), apply_operator("DEQUANTIZE", weights, out="float32"))
    )


@pytest.mark.parametrize("shape, lengths", [((1, 16), [1, 16]), ((3, 1, 20), [1, 32]), ((2, 5, 9), [4, 8])])
@pytest.mark.parametrize("kind", ["REAL", "IMAG", "COMPLEX_ABS", "CAST"])
def test_rfft2d_matches_litert(values, shape, lengths, kind):
    spectrum = apply_operator(
        "RESHAPE", apply_operator("RFFT2D", values.make_input(shape), lengths, out="complex64"), [-1]
    )
    assert_matches_litert(apply_operator(kind, spectrum, out="float32"))


def test_complex_product_matches_litert(values):
    spectrum = apply_operator("RFFT2D", values.make_input((2, 8)), [2, 8], out="complex64")
    gains = make_constant((values.make_array(5) + 1j * values.make_array(5)).astype(np.complex64))
    product = apply_operator(
        "MUL",
        apply_operator("MUL", spectrum, gains),
        apply_operator("CAST", values.make_input((2, 1)), out="complex64"),
    )
    assert_matches_litert([apply_operator(kind, product, out="float32") for kind in ("REAL", "IMAG")])


@pytest.mark.parametrize("shape", [[3, 5], [8], [1]])
@pytest.mark.parametrize("kind", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"])
def test_seeded_random_values_match_litert(values, kind, shape):
    noise = apply_operator(kind, shape, out="float32", seed=-(2**40) + 7, seed2=2**35 + 11)
    assert_matches_litert(apply_operator("ADD", noise, values.make_input(())), calls=3)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_seeded_multinomial_matches_litert(values, dtype):
    logits = values.make_input((3, 6))
    logits.example[1, ::2] = -np.inf
    assert_matches_litert(apply_operator("MULTINOMIAL", logits, 7, out=dtype, seed=5, seed2=9), calls=2)
