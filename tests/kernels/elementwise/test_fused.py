"""Fused elementwise kernels match NumPy for every function, element type, tile shape and operand layout."""

import functools
import math
import random
from unittest import mock

import numpy as np
import pytest
from nnrt.kernels.elementwise.fused import MAX_NODES

import nnrt
from nnrt import ops
from nnrt.devices.cpu.elementwise import selection
from tests.support import check_function, generate_normal, list_kernels

SPECIAL_VALUES = [0, -0.0, 1, -1, 0.5, -2.5, 1e-30, 88, -87, 88.72, 89, 1e30, -1e30, 3.4e38, np.inf, -np.inf, np.nan]
REFERENCE_FUNCTIONS = {"erf": np.vectorize(math.erf), "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "round": np.rint}


@pytest.mark.parametrize("name", "exp expm1 log log1p tanh sigmoid erf sin cos sqrt floor ceil round trunc abs".split())
def test_unary_functions_are_within_a_few_ulp(name):
    magnitudes = np.geomspace(1e-8, 1e7, 20_000)
    x = np.concatenate([SPECIAL_VALUES, np.linspace(-12, 12, 40_001), magnitudes, -magnitudes]).astype("f4")
    (actual,) = nnrt.Runtime(nnrt.trace(getattr(ops, name), x)).execute(x)
    with np.errstate(all="ignore"):
        expected = (REFERENCE_FUNCTIONS.get(name) or getattr(np, name))(x.astype("f8")).astype("f4")
    np.testing.assert_allclose(actual, expected, rtol=6e-7, atol=1e-9 if name in ("sin", "cos") else 2e-38)


def compute_tanh_gelu(x, tanh):
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))


GATED_ACTIVATIONS = {
    "silu": (lambda x: x * ops.sigmoid(x), lambda x: x * REFERENCE_FUNCTIONS["sigmoid"](x)),
    "gelu": (ops.gelu, lambda x: x * (1 + REFERENCE_FUNCTIONS["erf"](x / math.sqrt(2))) / 2),
    "tanh_gelu": (lambda x: ops.gelu(x, approximate=True), lambda x: compute_tanh_gelu(x, np.tanh)),
    "expanded tanh_gelu": (lambda x: compute_tanh_gelu(x, ops.tanh), lambda x: compute_tanh_gelu(x, np.tanh)),
    "elu": (ops.elu, lambda x: np.where(x < 0, np.expm1(x), x)),
    "quick gelu": (lambda x: x * ops.sigmoid(1.702 * x), lambda x: x * REFERENCE_FUNCTIONS["sigmoid"](1.702 * x)),
}


@pytest.mark.parametrize("name", GATED_ACTIVATIONS)
def test_gated_activations_are_accurate_and_saturate(name):
    function, reference = GATED_ACTIVATIONS[name]
    x = np.concatenate([SPECIAL_VALUES, np.linspace(-12, 12, 20_001), np.linspace(-100, 100, 2001)]).astype("f4")
    (actual,) = nnrt.Runtime(nnrt.trace(function, x)).execute(x)
    with np.errstate(all="ignore"):
        expected = reference(x.astype("f8")).astype("f4")
    np.testing.assert_allclose(actual, expected, rtol=8e-7, atol=1e-34 if name in ("silu", "elu") else 1.5e-6)


@pytest.mark.parametrize("name", GATED_ACTIVATIONS)
def test_gated_activation_compiles_to_one_call(name):
    with mock.patch.object(selection, "describe_instructions", wraps=selection.describe_instructions) as spy:
        nnrt.Runtime(nnrt.trace(GATED_ACTIVATIONS[name][0], generate_normal(200))).plan()
    opcodes = [instruction.opcode.name for instruction in spy.call_args.args[0]]
    assert (opcodes == ["LOAD", "CALL", "STORE", "END"]) == (name != "quick gelu")


@pytest.mark.parametrize("name", ["silu", "gelu", "tanh_gelu", "elu"])
@pytest.mark.parametrize("columns", [3, 16, 45, 83])
def test_gated_activation_is_the_same_alone_and_within_an_expression(name, columns):
    function, x = GATED_ACTIVATIONS[name][0], 3 * generate_normal(11, 90)
    (alone,), (magnitudes,) = (
        check_function(build, x).execute(x)
        for build in (lambda x: function(x[:, :columns]), lambda x: abs(function(x[:, :columns])))
    )
    np.testing.assert_array_equal(abs(alone), magnitudes)


def test_pow_matches_float64_reference():
    rng = np.random.default_rng(0)
    x = np.concatenate([np.repeat(SPECIAL_VALUES, len(SPECIAL_VALUES)), 10 ** rng.uniform(-9, 9, 20_000)]).astype("f4")
    y = np.concatenate([SPECIAL_VALUES * len(SPECIAL_VALUES), rng.uniform(-10, 10, 20_000)]).astype("f4")
    (actual,) = nnrt.Runtime(nnrt.trace(lambda x, y: x**y, x, y)).execute([x, y])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, (x.astype("f8") ** y).astype("f4"), rtol=1e-6, atol=2e-38)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_dequantization_of_strided_rows_is_exact(dtype):
    x = np.random.default_rng(0).integers(-1000, 1000, (3, 400)).astype(dtype)
    (actual,) = nnrt.Runtime(nnrt.trace(lambda x: ops.dequantize(x[:, 5:300], 0.3, 7), x)).execute(x)
    np.testing.assert_array_equal(actual, (x[:, 5:300].astype("f4") - 7) * np.float32(0.3))


def test_saturating_functions_reach_their_limits():
    x = np.array([-50, 50], "f4")
    tanh, erf = nnrt.Runtime(nnrt.trace(lambda x: (ops.tanh(x), ops.erf(x)), x)).execute(x)
    assert tanh.tolist() == erf.tolist() == [-1, 1]


def test_selections_and_comparisons_handle_nan():
    a, b = np.array([np.nan, 1, np.nan, 2], "f4"), np.array([1, np.nan, np.nan, 3], "f4")
    check_function(
        lambda a, b: (ops.maximum(a, b), ops.minimum(a, b), ops.clip(a, 0, 1), ops.leaky_relu(a), a != b, a <= b), a, b
    )


SUBEXPRESSIONS = [
    lambda a, b, c: a + b,
    lambda a, b, c: a - b,
    lambda a, b, c: ops.tanh(a * b),
    lambda a, b, c: a / (ops.abs(b) + 1),
    lambda a, b, c: 2 / (a * a + 1),
    lambda a, b, c: 0.5 - a * 0.75,
    lambda a, b, c: (a + 1) * -0.5 + 0.25,
    lambda a, b, c: ops.clip(a, -0.5, 0.7),
    lambda a, b, c: ops.maximum(ops.minimum(a, 0.2), 0.4) + b,
    lambda a, b, c: ops.minimum(a, b),
    lambda a, b, c: ops.leaky_relu(a, 0.3),
    lambda a, b, c: ops.where(c, a, b),
    lambda a, b, c: ops.where(~c, 1.5, a),
    lambda a, b, c: a * c.astype("float32"),
    lambda a, b, c: ops.pow(ops.sigmoid(a) + 0.5, ops.cos(b)),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions_support_broadcast_and_strided_operands(seed):
    sizes = random.Random(seed).choices([1, 2, 3, 5, 8, 13, 16, 37, 64, 150], k=seed % 3 + 1)

    def build_expression(x, y, z, mask):
        rng = random.Random(seed)
        values, masks = [x, y[..., ::-2], z.T], [mask, mask & (x > 0), (x < 0.3) ^ (x <= z.T)]
        for _ in range(rng.choice([2, 8, 70])):
            values.append(rng.choice(SUBEXPRESSIONS)(rng.choice(values[-3:]), rng.choice(values), rng.choice(masks)))
        return [values[-1], *rng.sample(values, 2), masks[-1]]

    shapes = [
        [size if random.Random(seed + k + axis).random() < 0.7 else 1 for axis, size in enumerate(sizes)]
        for k in (0, 9, 19)
    ]
    inputs = (
        generate_normal(*sizes),
        generate_normal(*shapes[0][:-1], 2 * shapes[0][-1]),
        generate_normal(*shapes[1][::-1], seed=1),
        generate_normal(*shapes[2]) > 0,
    )
    check_function(build_expression, *inputs, tolerance=2e-4, threads=1 + seed % 2)


@pytest.mark.parametrize("size", [5, 300])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_dequantize_multiply_quantize_fuses_into_one_kernel(dtype, size):
    quantized = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size).astype(dtype)
    runtime = check_function(
        lambda q, x: ops.quantize(ops.dequantize(q, 0.5, 3) * x, 0.25, 7, dtype=dtype), quantized, generate_normal(size)
    )
    assert len(list_kernels(runtime)) == 1


def test_float16_is_rounded_only_at_explicit_casts():
    x = np.full(40, 2048, "f2")
    widened, rounded = nnrt.Runtime(
        nnrt.trace(lambda x: (x + 1 - x, (x.astype("f4") + 1).astype("f2") - x), x)
    ).execute(x)
    assert (widened.dtype, widened[0], rounded[0]) == ("f2", 1, 0)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("columns", [1, 2, 3, 4])
def test_narrow_column_slices_match_reference(columns, symbolic):
    check_function(
        lambda x: x[:, :columns] * ops.exp(x[:, 4 : 4 + columns]) + 1, generate_normal(301, 8), symbolic=symbolic
    )


@pytest.mark.parametrize("columns", [8, 16, 24, 27, 48, 136, 152])
def test_vertical_tiles_match_reference(columns):
    check_function(lambda x, scale: ops.tanh(x * scale) + x, generate_normal(29, columns), generate_normal(columns))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "float16"])
@pytest.mark.parametrize("shape", [(16,), (1000,), (29, 48), (29, 37)])
def test_converting_loads_and_bool_stores_match_reference(dtype, shape):
    x = (generate_normal(*shape) * 50).astype("i4").astype(dtype)
    check_function(lambda x, y: [x.astype("f4") + y, x.astype("f4") < y], x, generate_normal(shape[-1]))


@pytest.mark.parametrize("threads", [1, 2])
def test_batched_kernel_broadcasts_over_several_outer_axes(threads):
    check_function(
        lambda x, y: x * y + 1, generate_normal(3, 1, 5, 1, 4500), generate_normal(1, 2, 1, 11, 1), threads=threads
    )


def test_largest_expressions_fit_instruction_and_spill_limits():
    def return_all_intermediates(x, y):
        values = [x * y, x + y]
        while len(values) < 3 * MAX_NODES:
            values.append(ops.maximum(values[len(values) // 2], values[-2]) if len(values) % 2 else values[-2] - y)
        return [*values, functools.reduce(ops.add, values)]

    check_function(return_all_intermediates, generate_normal(3, 1, 150), generate_normal(9, 1), tolerance=1e-4)
