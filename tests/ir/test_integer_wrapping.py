"""Integer scalars and small vectors, which live in registers, against NumPy's wrapping arithmetic."""

import operator
import random

import numpy as np
import pytest

import nnrt
from nnrt import TensorSpec, ops
from nnrt.passes.induction_variables import find_induction_variables
from tests.frontends.onnx.comparison import compare_with_oracle, create_onnxruntime_oracle, parse_model
from tests.support import assert_outputs_close, list_kernels, parametrize_seeds

INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1
each_dtype = pytest.mark.parametrize("dtype", ["int32", "int64"])


def divide_toward_zero(xp, a, b):
    return ops.truncate_divide(a, b) if xp is ops else (a - np.fmod(a, b)) // b


def apply_operator(function):
    return lambda xp, a, b: function(a, b)


ARITHMETIC = [operator.add, operator.sub, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
FUNCTIONS = [
    *map(apply_operator, [*ARITHMETIC, operator.lt, operator.le, operator.eq, operator.ne]),
    divide_toward_zero,
    lambda xp, a, b: xp.fmod(a, b),
    lambda xp, a, b: xp.minimum(a, b),
    lambda xp, a, b: xp.maximum(a, b),
    lambda xp, a, b: -a,
    lambda xp, a, b: xp.abs(a),
    lambda xp, a, b: xp.abs(a) < 0,
    lambda xp, a, b: xp.sign(a),
    lambda xp, a, b: a + b > a,
    lambda xp, a, b: a * b // b,
    lambda xp, a, b: xp.maximum(xp.maximum(a, 1) - 3, 0),
    lambda xp, a, b: xp.where(a < b, a + 1, b - 1),
    lambda xp, a, b: a.astype("int32"),
    lambda xp, a, b: a.astype("bool"),
    lambda xp, a, b: xp.sum(xp.stack([a, b, a]), dtype=a.dtype),
    lambda xp, a, b: xp.prod(xp.stack([a, b, a]), dtype=a.dtype),
]


def draw_integer(rng, dtype):
    """Return a value at or near zero, a limit of `dtype` or a limit of int32, or any value of `dtype`."""
    limits = np.iinfo(dtype)
    anchors = [0, 0, 0, limits.min, limits.max, INT32_MAX, -INT32_MAX, 1 << 16, rng.randint(limits.min, limits.max)]
    return np.array(min(max(rng.choice(anchors) + rng.randint(-3, 3), limits.min), limits.max), dtype)


def evaluate_random_graph(xp, seed, narrow, wide, vector):
    rng, values = random.Random(seed), [narrow, wide, xp.asarray(vector.shape[0], "int64")]
    for _ in range(24):
        a = rng.choice(values[-rng.choice([3, len(values)]) :])
        dtype = rng.choice([a.dtype, a.dtype, a.dtype, "int32", "int64"])
        b = rng.choice([rng.choice(values), xp.asarray(draw_integer(rng, dtype))])
        a, b = rng.sample([a.astype(dtype), b.astype(dtype)], 2)
        values.append(rng.choice(FUNCTIONS)(xp, a, b).astype(dtype))
    # The conversion shows a register that holds more than 32 bits, which storing it as int32 would hide.
    return [value.astype("int64") for value in values]


@parametrize_seeds
def test_random_expressions_match_numpy(seed):
    rng, specs = random.Random(seed), [TensorSpec(dtype=dtype, shape=()) for dtype in ("int32", "int64")]
    model = nnrt.trace(lambda *inputs: evaluate_random_graph(ops, seed, *inputs), *specs, TensorSpec(shape=(None, 0)))
    runtime = nnrt.Runtime(model, threads=1)
    runtime.prepare()
    for size in (0, 1, 7, 70_000, 3_000_000, INT32_MAX) * 4:
        inputs = [draw_integer(rng, "int32"), draw_integer(rng, "int64"), np.empty((size, 0), np.float32)]
        with np.errstate(all="ignore"):
            expected = evaluate_random_graph(np, seed, *inputs)
        assert_outputs_close(runtime.execute(inputs), expected)
    assert not any("elementwise" in kernel for kernel in list_kernels(runtime))

    assert_outputs_close(nnrt.Runtime(model, threads=1).execute(inputs), expected)  # The plan for exact sizes.
    folded = nnrt.trace(lambda: evaluate_random_graph(ops, seed, *map(ops.asarray, inputs)))
    assert_outputs_close(nnrt.Runtime(folded, threads=1).execute([]), expected)


@parametrize_seeds
def test_random_loop_counters_match_numpy(seed):
    rng = random.Random(seed)
    dtypes = [rng.choice(["int32", "int64"]) for _ in range(2)]
    steps = [rng.choice([1, 1, -1, 2, -3, 1 << 29, np.iinfo(dtype).max]) for dtype in dtypes]
    offset, is_constant, comparison = rng.choice([0, 0, 1, -2]), rng.random() < 0.5, rng.choice(["lt", "le", "gt"])
    is_conditional = rng.random() < 0.5
    constants = [draw_integer(rng, dtype) for dtype in dtypes]

    def run_loop(xp, while_loop, first, second, limit, trip_count):
        def run_iteration(carry):
            index, first, second, flags = carry
            following = [first + steps[0], xp.where(is_conditional and index % 3 == 0, second, second + steps[1])]
            for old, new, start in zip((first, second), following, starts, strict=True):
                for flag in (new > old, old >= start, old <= start, new < 0, old + 1 > old):
                    flags = flags * 3 + flag.astype("int64")
            return index + 1, *following, flags

        def should_continue(carry):
            return getattr(operator, comparison)(carry[1] + offset, limit) & (carry[0] < trip_count)

        starts, zero = [*map(xp.asarray, constants)] if is_constant else [first, second], xp.asarray(0, "int64")
        trip_count = trip_count if seed % 2 else 9
        return [value.astype("int64") for value in while_loop(should_continue, run_iteration, (zero, *starts, zero))]

    def run_python_loop(should_continue, step, carry):
        while should_continue(carry):
            carry = step(carry)
        return carry

    specs = [TensorSpec(dtype=dtype, shape=()) for dtype in (*dtypes, dtypes[0], "int64")]
    runtime = nnrt.Runtime(nnrt.trace(lambda *inputs: run_loop(ops, nnrt.while_loop, *inputs), *specs), threads=1)
    for _ in range(30):
        inputs = [*(draw_integer(rng, dtype) for dtype in (*dtypes, dtypes[0])), np.array(12)]
        with np.errstate(all="ignore"):
            assert_outputs_close(runtime.execute(inputs), run_loop(np, run_python_loop, *inputs))


@each_dtype
@pytest.mark.parametrize(("offset", "limit", "step"), [(0, None, 1), (1, None, 1), (0, 1000, 7), (0, 1000, -2)])
def test_counter_without_its_own_condition_stays_affine(dtype, offset, limit, step):
    """TensorFlow's loops have such counters. Only an affine counter allows `batch_iterations`."""

    def count_iterations(bound):
        start = ops.asarray(0, dtype)
        return nnrt.while_loop(
            lambda carry: carry[0] + offset < (limit or bound),
            lambda carry: (carry[0] + 1, carry[1] + step),
            (start, start),
        )

    model = nnrt.trace(count_iterations, TensorSpec(dtype=dtype, shape=()))
    (loop,) = [operation for operation in model.main.operations if operation.kind == "while"]
    assert [counter.step for counter in find_induction_variables(loop).values()] == [1, step]
    trip_count = (limit or 5) - offset
    assert list(nnrt.Runtime(model, threads=1).execute([np.array(5, dtype)])) == [trip_count, trip_count * step]


def test_int32_hash_of_size_matches_onnxruntime_in_symbolic_plan():
    proto = parse_model("""main (float[n] x) => (int32[1] y) <int32 multiplier = {1000003}, int32 modulus = {97}> {
        size = Shape(x)  narrow = Cast<to = 6>(size)  product = Mul(narrow, multiplier)  y = Mod(product, modulus)
    }""")
    runtime, inputs = nnrt.Runtime(proto.SerializeToString(), threads=1), [np.zeros(70_000, np.float32)]
    runtime.prepare()
    assert_outputs_close(runtime.execute(inputs), create_onnxruntime_oracle(proto)(inputs))


def test_int32_scalar_wraps_before_cast_and_comparison():
    proto = parse_model("""main (int32 x) => (int64 wide, bool is_greater) <int32 step = {1000}> {
        total = Add(x, step)  wide = Cast<to = 7>(total)  is_greater = Greater(total, x)
    }""")
    compare_with_oracle(proto, [np.int32(INT32_MAX)], [np.int32(5)])


def test_int32_shape_arithmetic_cancels_and_is_checked():
    def flatten_input(x):
        batch, length = (ops.asarray(size, "int32") for size in x.shape[:2])
        rows = x.reshape(ops.stack([batch * length, ops.asarray(0, "int32")]))
        assert rows.shape[0] == x.shape[0] * x.shape[1]
        return rows

    runtime = nnrt.Runtime(nnrt.trace(flatten_input, TensorSpec(shape=(None, None, 0))), threads=1)
    runtime.prepare()
    assert runtime.execute([np.empty((3, 5, 0), np.float32)])[0].shape == (15, 0)
    with pytest.raises(nnrt.ExecutionError, match="overflows int32"):
        runtime.execute([np.empty((1 << 16, 1 << 16, 0), np.float32)])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_symbolic_size_does_not_wrap_beside_narrow_tensor(dtype):
    runtime = nnrt.Runtime(nnrt.trace(lambda x: x + x.shape[0], TensorSpec(dtype=dtype, shape=(None,))), threads=1)
    assert_outputs_close(runtime.execute([np.ones(70_000, dtype)]), [np.full(70_000, 70_001)])


def test_symbolic_size_beyond_int32_tensor_range_is_an_error():
    model = nnrt.trace(lambda x: x < x.shape[0] * 1_000_003, TensorSpec(dtype="int32", shape=(None,)))
    runtime = nnrt.Runtime(model, threads=1)
    runtime.prepare()
    assert runtime.execute([np.ones(9, np.int32)])[0].all()
    with pytest.raises(nnrt.ExecutionError, match="out of range for int32"):
        runtime.execute([np.ones(70_000, np.int32)])


@pytest.mark.parametrize(
    ("start", "stop", "step"),
    [
        (0, 5, INT64_MAX),
        (0, INT64_MAX, 1 << 62),
        (-INT64_MAX, INT64_MAX, 1 << 62),
        (INT64_MAX, -INT64_MAX, -(1 << 62)),
        (INT64_MAX, -INT64_MAX, 1),
        (-INT64_MAX, INT64_MAX, -1),
        (3, -9, -4),
        (2, 11, 3),
        (4, 4, 1),
    ],
)
def test_range_with_extreme_bounds_matches_python(start, stop, step):
    scalar, expected = TensorSpec(dtype="int64", shape=()), [np.array(range(start, stop, step), np.int64)]
    for function in (ops.arange, lambda start, stop, _: ops.arange(start, stop, step)):
        model = nnrt.trace(lambda a, b, c, function=function: function(a, b, c), scalar, scalar, scalar)
        assert_outputs_close(nnrt.Runtime(model, threads=1).execute([start, stop, step]), expected)


@each_dtype
def test_range_from_input_keeps_its_static_length(dtype):
    model = nnrt.trace(lambda start: ops.arange(start, start + 4), TensorSpec(dtype=dtype, shape=()))
    runtime = nnrt.Runtime(model, threads=1)
    assert model.outputs[0].shape == (4,)
    assert runtime.execute([np.array(-2, dtype)])[0].tolist() == [-2, -1, 0, 1]
    with pytest.raises(nnrt.ExecutionError, match=f"overflows {dtype}"):
        runtime.execute([np.array(np.iinfo(dtype).max - 1, dtype)])


def test_int64_size_that_overflows_is_an_error():
    def slice_at_cube(x, empty):
        size = ops.asarray(empty.shape[0])
        return ops.window(x, [size * size * size], [1])

    runtime = nnrt.Runtime(nnrt.trace(slice_at_cube, TensorSpec(shape=(9,)), TensorSpec(shape=(None, 0))), threads=1)
    runtime.prepare()
    x = np.arange(9, dtype=np.float32)
    assert runtime.execute([x, np.empty((2, 0), np.float32)])[0].tolist() == [8]
    with pytest.raises(nnrt.ExecutionError, match="overflows int64"):
        runtime.execute([x, np.empty((1 << 21, 0), np.float32)])
