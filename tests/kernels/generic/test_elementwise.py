import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.builder import emit
from tests.kernels.generic.data import INTEGERS, NUMBERS, TYPES, generate_sample, get_edge_values
from tests.support import check_function, list_kernels, trace_function

NUMERIC_KINDS = "add subtract multiply remainder fmod pow minimum maximum equal not_equal less less_equal".split()
INTEGER_KINDS = "truncate_divide floor_divide bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
FLOAT_KINDS = """exp expm1 log log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf sigmoid
floor ceil round trunc"""


def assert_within_ulp(epsilons, kind, *arrays):
    limits = np.finfo(arrays[0].dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, kind)(*(x.astype(np.longdouble) for x in arrays)).astype(limits.dtype)
    (actual,) = nnrt.Runtime(trace_function(getattr(ops, kind), *arrays)).execute(arrays)
    np.testing.assert_allclose(actual, expected, rtol=epsilons * limits.eps, atol=2 * limits.tiny)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", NUMBERS)
def test_functions_match_reference_on_edge_values(dtype):
    binary = NUMERIC_KINDS + (INTEGER_KINDS if dtype in INTEGERS else "divide atan2").split()
    unary = ["negative", "abs", "sign", *("bitwise_invert" if dtype in INTEGERS else FLOAT_KINDS).split()]

    def apply_all(a, b):
        return [*(emit(kind, a, b) for kind in binary), *(emit(kind, a) for kind in unary), ops.where(a < b, b, a)]

    check_function(apply_all, get_edge_values(dtype)[:, None], get_edge_values(dtype))


@pytest.mark.parametrize("source", TYPES)
def test_cast_matches_reference_for_every_type_pair(source):
    values = get_edge_values(source) if source in INTEGERS else generate_sample(source, 70)
    if source.startswith("float"):
        values = np.abs(values) * 100
    check_function(lambda x: [x.astype(target) for target in TYPES], np.tile(values, 7))


def test_negative_floats_wrap():
    check_function(lambda x: [x.astype(target) for target in INTEGERS[:-1]], generate_sample("float32", 70) * 100)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        ((), ()),
        ((5,), ()),
        ((1300,), ()),
        ((700, 3), (3,)),
        ((700, 1), (3,)),
        ((3, 1, 1100), (4, 1)),
        ((2, 70000), (70000,)),
    ],
)
def test_broadcasting_matches_reference(shapes, symbolic):
    a, b = (generate_sample("int64", *shape, seed=seed) for seed, shape in enumerate(shapes))
    check_function(
        lambda a, b: [a - b, ops.where(a < b, b, 7), ops.flip(a) * ops.flip(b)], a, b, symbolic=symbolic, threads=2
    )


def test_wide_quantization_matches_reference():
    x = np.array([0.5, 1.5, -3e9, 3e9, 1e20, np.nan, 12345.6], "float32")
    check_function(lambda x: [ops.quantize(x, 0.5, 3, dtype=dtype) for dtype in ("int32", "uint32")], x)
    check_function(
        lambda *quantized_values: [ops.dequantize(x, 0.25, 3) for x in quantized_values],
        get_edge_values("uint32"),
        generate_sample("int64", 9),
    )


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_int64_division_is_exact_around_float64_precision_limit(dtype):
    for bits in (20, 50, 54):
        a = np.random.default_rng(bits).integers(-(2**bits) * (dtype == "int64"), 2**bits, 3000).astype(dtype)
        check_function(
            lambda a, b: [a // b, a % b, emit("fmod", a, b)], a, a[::-1] >> (np.arange(3000) % 60).astype(dtype)
        )


@pytest.mark.parametrize("dtype", INTEGERS)
def test_scalar_division_is_exact(dtype):
    runtime, limits = check_function(ops.floor_divide, np.ones(6, dtype), np.ones((), dtype)), np.iinfo(dtype)
    for b in [*get_edge_values(dtype), *np.array([49, 103, 107], dtype)]:
        multiple = min(limits.max, 2**50 - 2) // (int(b) or 1) * int(b)
        values = [multiple, multiple - 1, -multiple, 1 - multiple, 1 - 2**50, 0]
        a = np.array([min(max(value, limits.min), limits.max) for value in values], dtype)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(runtime.execute([a, b])[0], a // b)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_scalar_division_is_exact_for_all_8_and_16_bit_values(dtype):
    limits = np.iinfo(dtype)
    a, divisors = np.arange(limits.min, limits.max + 1).astype(dtype), np.random.default_rng(0).integers(65536, size=60)
    runtime = check_function(lambda a, b: [a // b, a % b, emit("fmod", a, b)], a, a[-1])
    for b in a[a != 0] if a.size == 256 else np.setdiff1d([*a[divisors], *get_edge_values(dtype)], 0).astype(dtype):
        with np.errstate(all="ignore"):
            assert all(map(np.array_equal, runtime.execute([a, b]), [a // b, a % b, np.fmod(a, b)], strict=True))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("bits", [31, 49])
def test_scalar_division_is_exact_near_multiples(dtype, bits):
    random, limit = np.random.default_rng(bits), min(np.iinfo(dtype).max, 2**bits) - 1
    runtime = check_function(
        lambda a, b: [a // b, a % b, emit("fmod", a, b)], np.ones((3, 99), dtype), np.ones((), dtype)
    )
    for b in np.geomspace(1, limit, 80).astype("int64") * (random.choice([-1, 1], 80) if dtype[0] == "i" else 1):
        multiples = random.integers(-(limit // abs(b)) * (dtype[0] == "i"), limit // abs(b), 99, endpoint=True) * b
        a, b = np.add.outer([-1, 0, 1], multiples).clip(-limit * (dtype[0] == "i")).astype(dtype), b.astype(dtype)
        assert all(map(np.array_equal, runtime.execute([a, b]), [a // b, a % b, np.fmod(a, b)], strict=True))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1, 1e5, 1e12, 1e20])
def test_remainders_of_floats_are_exact(dtype, scale):
    a, b = generate_sample(dtype, 999) * scale, np.resize(np.array([0.7, -1, 3.3, -2.5], dtype), 999)
    a[:300] = b[:300] * np.arange(-150, 150)
    a[:200:3] = np.nextafter(a[:200:3], 0)
    results = check_function(lambda a, b: [a % b, emit("fmod", a, b)], a, b).execute([a, b])
    assert [result.tobytes() for result in results] == [(a % b).tobytes(), np.fmod(a, b).tobytes()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", "exp expm1 log log1p sin cos tan asin acos atan sinh cosh asinh acosh atanh".split())
def test_transcendental_functions_are_within_3_ulp(kind, dtype):
    limits = np.finfo(dtype)
    overflow = np.log(limits.max) + np.linspace(-1, 1, 200)
    ranges = [np.geomspace(1e-30, limits.max / 1.001, 4000), np.linspace(0, 2, 2001), np.linspace(2, 80, 2000)]
    sizes = np.concatenate([*ranges, overflow, [np.inf, np.nan]])
    assert_within_ulp(3, kind, np.concatenate([sizes, -sizes]).astype(dtype))


@pytest.mark.parametrize("kind", ["sin", "cos", "tan"])
def test_float64_trigonometry_is_accurate_near_multiples_of_half_pi(kind):
    assert_within_ulp(3, kind, (np.arange(0, 800_000, 7) * np.arccos(np.longdouble(0))).astype("float64"))


@pytest.mark.parametrize("kind", ["pow", "atan2"])
def test_float64_binary_functions_are_within_2_ulp(kind):
    random, limits = np.random.default_rng(0), np.finfo("float64")
    ends = [0, 1, 2, 3, np.inf, np.nan, *np.outer([limits.tiny, limits.max / 2], [1, 1.5, 2]).flat]
    sizes = np.concatenate([ends, random.uniform(0, 2, 60), random.uniform(2, 20, 40), np.geomspace(1e-300, 1e300, 40)])
    assert_within_ulp(2, kind, *np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))


def test_representable_float64_powers_are_exact():
    cases = [(x, y, x**y) for x in range(1, 3000) for y in range(40) if x**y < 2**53]
    cases += [(x * x, y / 2, power) for x, y, power in cases]
    x, y, expected = np.array(cases, "float64").T.copy()
    np.testing.assert_array_equal(nnrt.Runtime(trace_function(ops.pow, x, y)).execute([x, y])[0], expected)


@pytest.mark.parametrize("kind", ["asin", "acos", "atan"])
def test_float64_inverse_trigonometry_rounds_special_values_correctly(kind):
    assert_within_ulp(0, kind, np.array([-np.inf, -1, -0.0, 0, 1, np.inf]))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float64"])
def test_clip_uses_one_kernel(dtype):
    values = get_edge_values(dtype)
    arrays = np.broadcast_to(values[:, None, None], (len(values),) * 3).copy(), values[:, None], values
    assert list_kernels(check_function(ops.clip, *arrays)) == ["elementwise_strided"]


def test_large_masks_are_combined_as_bytes():
    runtime = check_function(
        lambda a, b: [~(a & b) | b, a ^ b], generate_sample("bool", 40, 50), generate_sample("bool", 50)
    )
    assert {kernel.split("_")[0] for kernel in list_kernels(runtime)} <= {"elementwise", "copy"}
