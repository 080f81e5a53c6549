"""Elementwise, reduction and data-movement kernels against NumPy: in cache, out of cache, and on short rows.

The whole sweep takes minutes. `-k "sort and float32"` selects a subset.
"""

import numpy as np
import pytest

import nnrt
from nnrt.cli.comparison import find_mismatch

SHAPES = [(48, 100), (1000, 1000), (50_000, 4)]
FLOATS = ["float32", "float64"]
INTEGERS = ["uint8", "int16", "int32", "int64"]


def _create_cases(names, call):
    return {name: lambda xp, x, y, name=name: call(getattr(xp, name), x, y) for name in names.split()}


def _create_reduction_cases(names):
    return {
        f"{name}_{extent}": kernel
        for extent, axis in (("all", None), ("rows", 1), ("columns", 0))
        for name, kernel in _create_cases(names, lambda f, x, y, axis=axis: f(x, axis=axis)).items()
    }


def _select_top_three(xp, x, y):
    return np.sort(np.partition(x, 2)[:, :3]) if xp is np else xp.top_k(x, 3, largest=False)[0]


_FUNCTIONS = "floor round sqrt exp expm1 log log1p sin cos tan tanh asin acos atan sinh cosh asinh atanh"
FLOAT_KERNELS = {
    **_create_cases(_FUNCTIONS, lambda f, x, y: f(x)),
    **_create_cases("divide pow atan2", lambda f, x, y: f(x, y)),
    "acosh": lambda xp, x, y: xp.acosh(x + 1),
    "pow_scalar": lambda xp, x, y: x**1.7,
    "to_int32": lambda xp, x, y: x.astype("int32"),
    "fused_expression": lambda xp, x, y: xp.tanh(x * y + 1) * x - y,
    **_create_reduction_cases("mean var"),
}
INTEGER_KERNELS = {
    **_create_cases("floor_divide bitwise_and", lambda f, x, y: f(x, y)),
    "divide_by_scalar": lambda xp, x, y: x // 7,
    "remainder_by_scalar": lambda xp, x, y: x % 7,
    "shift": lambda xp, x, y: x >> 2,
    "to_float32": lambda xp, x, y: x.astype("float32"),
}
NUMERIC_KERNELS = {
    **_create_cases("abs negative sign", lambda f, x, y: f(x)),
    **_create_cases("add multiply maximum remainder less", lambda f, x, y: f(x, y)),
    "where": lambda xp, x, y: xp.where(x > y, x, y),
    "clip": lambda xp, x, y: xp.clip(x, 1, 50),
    "to_int8": lambda xp, x, y: x.astype("int8"),
    "select_rows": lambda xp, x, y: xp.where(y[:, :1] > y[0, 0], x, y),
    "any_rows": lambda xp, x, y: xp.any(x > y, axis=1),
    "count_nonzero": lambda xp, x, y: xp.count_nonzero(x > y, axis=0),
    "nonzero": lambda xp, x, y: xp.flatnonzero(x > y),
    "to_bool": lambda xp, x, y: x.astype("bool"),
    "add_scalar": lambda xp, x, y: x + 3,
    "add_row": lambda xp, x, y: x + y[0],
    "add_column": lambda xp, x, y: x + y[:, :1],
    **_create_reduction_cases("sum max argmax"),
    "cumulative_sum_rows": lambda xp, x, y: xp.cumulative_sum(x, axis=1),
    "cumulative_sum_columns": lambda xp, x, y: xp.cumulative_sum(x, axis=0),
    "sort_all": lambda xp, x, y: xp.sort(x.reshape(-1)),
    "sort_rows": lambda xp, x, y: xp.sort(x, axis=1),
    "argsort_rows": lambda xp, x, y: np.argsort(x, kind="stable") if xp is np else xp.argsort(x),
    "top_three": _select_top_three,
    "transpose": lambda xp, x, y: x.T,
    "interleave": lambda xp, x, y: xp.stack([x, y], axis=-1),
    "channels_first": lambda xp, x, y: xp.permute_dims(x.reshape((-1, 25, 4)), (2, 0, 1)),
    "concat": lambda xp, x, y: xp.concat([x, y], axis=1),
    "strided_slice": lambda xp, x, y: x[::2, 1::2],
    "flip": lambda xp, x, y: xp.flip(x, axis=1),
    "tile": lambda xp, x, y: xp.tile(x, (1, 2)),
    "pad": lambda xp, x, y: xp.pad(x, ((1, 1), (2, 2))),
    "reflect": lambda xp, x, y: xp.pad(x, ((1, 1), (2, 2)), mode="reflect"),
    "roll": lambda xp, x, y: xp.roll(x, 1, axis=1),
    "repeat": lambda xp, x, y: xp.repeat(x, 2, axis=1),
    "triangle": lambda xp, x, y: xp.tril(x),
    "swap_outer_axes": lambda xp, x, y: xp.permute_dims(x.reshape((-1, 25, 8)), (1, 0, 2)),
    "gather_along": lambda xp, x, y: xp.take_along_axis(x, (x > y).astype("int64"), axis=1),
    "gather_rows": lambda xp, x, y: xp.take(x, _SHUFFLED[x.shape[0]], axis=0),
    "gather_columns": lambda xp, x, y: xp.take(x, _SHUFFLED[x.shape[1]], axis=1),
}
_SHUFFLED = {size: np.random.default_rng(0).permutation(size) for shape in SHAPES for size in shape}
KERNELS = FLOAT_KERNELS | INTEGER_KERNELS | NUMERIC_KERNELS
CASES = [
    (name, dtype)
    for kernels, types in ((FLOAT_KERNELS, FLOATS), (INTEGER_KERNELS, INTEGERS), (NUMERIC_KERNELS, FLOATS + INTEGERS))
    for name in kernels
    for dtype in types
]


def generate_operands(dtype, shape):
    random = np.random.default_rng(0)
    low, high = (0.05, 0.95) if dtype in FLOATS else (1, min(np.iinfo(dtype).max, 1 << 30))
    return [random.uniform(low, high, shape).astype(dtype) for _ in range(2)]


@pytest.mark.parametrize("label", ["nnrt", "numpy"])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize(("name", "dtype"), CASES)
@pytest.mark.benchmark(max_time=0.03)
def test_kernel(measure, pytestconfig, name, dtype, shape, label):
    kernel, arrays = KERNELS[name], generate_operands(dtype, shape)

    def run_numpy(arrays):
        return [np.asarray(kernel(np, *arrays), order="C")]  # Materialize views, as nnrt does.

    run = run_numpy
    if label == "nnrt":
        model = nnrt.trace(lambda x, y: kernel(nnrt.ops, x, y), *arrays)
        run = nnrt.Runtime(model, threads=pytestconfig.option.threads).execute
    assert not find_mismatch(measure(f"{name} {dtype} {shape}", label, run, arrays), [run_numpy(arrays)])
