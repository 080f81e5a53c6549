"""A function and its inputs for each operation that the GPU generates, with sizes that no tile or team divides."""

import itertools

import numpy as np

from nnrt import ops
from nnrt.devices.cuda.codegen.scalar_functions import SCALAR_KINDS
from nnrt.errors import ModelError
from nnrt.ir.builder import emit
from nnrt.ir.operations.attention import attend_to_ranges
from nnrt.ir.operations.grid_sampling import TAPS_PER_AXIS, grid_sample

DTYPES = "float32 float16 float64 int64 int32 int8 uint8 uint64 bool".split()
_UNARY_KINDS = """abs acos acosh asin asinh atan atanh bitwise_invert ceil cos cosh erf exp expm1 floor log log1p
negative round sigmoid sign sin sinh sqrt tan tanh trunc""".split()


def draw_array(dtype, *shape, seed=0):
    random, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    values = random.standard_normal(shape) if dtype.kind == "f" else random.integers(-9, 10, shape)
    return np.asarray(values > 0 if dtype.kind == "b" else values.astype(dtype))


def list_special_values(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 7, np.inf, -np.inf, np.nan], dtype)
    extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype != "bool" else []
    return np.concatenate([np.array([0, 1, -1, 2, -2, 3, -7, 8, 31, 64]).astype(dtype), np.array(extremes, dtype)])


def apply_scalar_functions(a, b):
    """Return every elementwise operation that accepts the type."""
    results = [ops.where(a < b, a, b)]
    for kind in sorted(SCALAR_KINDS - {"cast", "where"}):
        try:
            results.append(emit(kind, *(a, b)[: 1 if kind in _UNARY_KINDS else 2]))
        except ModelError:
            continue
    return results


def apply_reductions(x):
    functions = (ops.sum, ops.min, ops.max, *[ops.mean] * (x.dtype.kind == "f"))
    return [
        *(function(x, axes) for function in functions for axes in (0, 1, 2, (0, 2), None)),
        *(function(x, axis) for function in (ops.argmax, ops.argmin) for axis in (0, 2)),
        ops.prod(x[:3], 0),
    ]


def apply_row_functions(x):
    return [
        *(function(x, axis) for function in (ops.softmax, ops.log_softmax) for axis in (0, 2)),
        *(ops.layer_norm(x, axis=axes, center=center) for axes in (-1, (0, 1)) for center in (False, True)),
    ]


def apply_searches(x):
    return [
        *(result for count in (3, 40) for largest in (False, True) for result in ops.top_k(x, count, largest=largest)),
        ops.flatnonzero(x > 0),
    ]


def apply_indexing(x, indices):
    updates = ops.take(x, indices[::-1]) + 1
    return [
        *(ops.take(x, indices, axis) for axis in (0, 1)),
        *(ops.scatter(x, indices, updates, reduction) for reduction in (None, "add", "minimum", "maximum")),
        ops.pad(x[::-2, 1:], ((1, 2), (0, 3))),
        ops.concat([x.T, x[:, :5].T], 0),
    ]


def apply_products(a, b):
    weights, table = draw_array(a.dtype, 36, 23, seed=1), draw_array(a.dtype, 36, 36)
    return [
        *(a @ b, a @ weights, a[0, :1] @ weights, a[..., 1:] @ b[:1, 1:]),
        ops.moveaxis(b, 1, 2) @ ops.moveaxis(a, 1, 2),
        ops.take(table, ops.argmax(a[0], 1) - 9) @ weights,
    ]


def apply_windows(x):
    def draw_filters(*shape):
        return draw_array(x.dtype, *shape) / 4

    geometry = {"strides": (2, 1), "dilations": (1, 2), "pads": ((1, 2), (0, 3))}
    return [
        *(function(x, draw_filters(3, 2, 8 // groups, 6), groups=groups, **geometry)
          for function in (ops.conv, ops.conv_transpose) for groups in (1, 2)),
        ops.conv(x[..., :3], draw_filters(3, 3, 3, 5), pads="same"),
        ops.conv(x, draw_filters(3, 3, 8, 5), pads=((2, 0), (0, 1))),
        ops.conv(x, draw_filters(1, 1, 8, 5)),
        ops.conv(x[:, 0], draw_filters(3, 1, 8), groups=8),
        *(function(x, (3, 2), **geometry) for function in (ops.max_pool, ops.average_pool)),
        emit("resample", x, ops.asarray(np.array([[0, 1], [-1, 3], [2, 2]])), ops.asarray(draw_filters(3, 2)), axis=2),
    ]  # fmt: skip


def apply_attention(query, key, value):
    """The heads have static sizes, which the GPU's attention requires."""
    query, key, value = (x.reshape(*x.shape[:3], size) for x, size in ((query, 20), (key, 20), (value, 44)))
    bias, rows = draw_array(query.dtype, 9, 37), ops.arange(query.shape[2])
    ranges, sinks = ops.stack([rows * 3 - 4, rows * 6 - 4], 1), ops.asarray(draw_array(query.dtype, 6))
    scores = query[:, :2] @ ops.moveaxis(key, 2, 3) / 4
    return [
        attend_to_ranges(query, key, value, ranges, sinks, ops.asarray(bias), scale=0.3, softcap=2.0),
        attend_to_ranges(query[..., 1:], key[..., 1:], value, ranges, scale=0.3),
        ops.softmax(ops.where(bias > 0, scores, -np.inf)) @ value,
        ops.softmax(query[:, 2:4, :1] @ ops.moveaxis(key, 2, 3) + bias[0]) @ value,
    ]


def apply_rotations(x, table):
    x, table = x.reshape(*x.shape[:3], 11), table.reshape(1, 1, x.shape[2], 8)
    tables = [(table[..., :size], table[:, :, ::-1, -size:]) for size in (4, 4, 8)]
    return [
        emit("rotary", x, cosines, sines, pair_count=4, is_interleaved=index == 0)
        for index, (cosines, sines) in enumerate(tables)
    ]


def apply_samplers(x, grid):
    options = itertools.product(TAPS_PER_AXIS, ("zeros", "border", "reflection"), (False, True))
    return [grid_sample(x, grid, *values) for values in options]


def _list_cases():
    for dtype in DTYPES:
        values = list_special_values(dtype)
        yield f"elementwise-{dtype}", apply_scalar_functions, [values[:, None], values]
        yield f"casts-{dtype}", lambda x: [x.astype(target) for target in DTYPES], [abs(draw_array(dtype, 50))]
    for dtype in ("float32", "float16", "float64", "int32"):
        x = draw_array(dtype, 5, 37, 70)
        yield f"reductions-{dtype}", apply_reductions, [x]
        yield f"scans-{dtype}", lambda x: [ops.cumulative_sum(x, axis=axis) for axis in (0, 1, 2)], [x]
        yield f"searches-{dtype}", apply_searches, [x]
        yield f"indexing-{dtype}", apply_indexing, [x[0], draw_array("int64", 45)]
        yield f"products-{dtype}", apply_products, [draw_array(dtype, 3, 19, 36), draw_array(dtype, 3, 36, 29)]
        if dtype != "int32":
            yield f"rows-{dtype}", apply_row_functions, [x]
            yield f"windows-{dtype}", apply_windows, [draw_array(dtype, 2, 9, 11, 8)]
    for dtype in ("float32", "float16"):
        shapes = (3, 6, 9, 20), (3, 2, 37, 20), (3, 2, 37, 44)
        yield f"attention-{dtype}", apply_attention, [draw_array(dtype, *shape) for shape in shapes]
        yield f"rotations-{dtype}", apply_rotations, [draw_array(dtype, 3, 2, 5, 11), draw_array(dtype, 1, 1, 5, 8)]
    grid = draw_array("float32", 2, 40, 2)
    grid[0, :3, 0] = np.nan, np.inf, -1
    yield "samplers", apply_samplers, [draw_array("float32", 2, 5, 7, 3), grid]
    yield "searches-nan", apply_searches, [np.tile(list_special_values("float32"), (2, 4))]
    yield "random", lambda key: ops.random_uniform((5, 300), key), [np.array(7)]


CASES = {name: (function, arrays) for name, function, arrays in _list_cases()}
