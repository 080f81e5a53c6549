"""Reductions, sorts, indexing, transforms and elementwise functions of all types.

Blocks pass on float32 tensors of rank 3 that hold small integers, so discontinuous functions of them are exact.
"""

import ctypes

import numpy as np

import nnrt
from nnrt import ops
from nnrt.extensions import NativeFunction
from nnrt.ir.operations.grid_sampling import grid_sample
from nnrt.ir.operations.suppression import non_max_suppression
from tests.differential.generator import GraphFamily
from tests.trees import apply_trees, generate_trees

_FLOATS = ("float32", "float32", "float64", "float16")
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
_LIMITS = (-9, 9)


def create_integers(graph, *shape, dtype="float32"):
    return graph.create_strided_input(*shape, dtype=dtype, limits=_LIMITS)


def create_tensor(graph):
    sizes = [graph.draw_size(1, 4), graph.draw_size(1, 12), graph.draw_size(1, graph.choose(4, 20, 70))]
    return create_integers(graph, *graph.random.sample(sizes, 3))


FAMILY = GraphFamily("general", create_tensor, view_axes=(0, 1, 2))


def convert_type(graph, x, dtypes=_FLOATS * 2 + _INTEGERS):
    dtype = graph.choose(*dtypes)
    # Converting a negative float to uint64 is unspecified.
    return (x.astype("int64") if dtype == "uint64" else x).astype(dtype)


def draw_axes(graph):
    return tuple(sorted(graph.random.sample(range(3), graph.choose(1, 1, 2, 3))))


@FAMILY.register("float", "integer", "product", "cumulative", "mean", "search", "softmax", "search of softmax")
def add_reduction(graph, x, variant):
    axes, axis = draw_axes(graph), graph.draw_integer(0, 2)
    functions = {
        "float": lambda: graph.choose(ops.sum, ops.mean, ops.max, ops.min, ops.var)(x, axes),
        "integer": lambda: graph.choose(ops.sum, ops.prod, ops.max, ops.min)(convert_type(graph, x, _INTEGERS), axes),
        "product": lambda: ops.prod(x * 0.001 + 1, axis),
        "cumulative": lambda: ops.cumulative_sum(convert_type(graph, x, ("float32", "float64", "int32")), axis=axis),
        "mean": lambda: ops.mean(convert_type(graph, x, ("float64", "float16")) / 16, axes),
        "search": lambda: graph.choose(ops.argmax, ops.argmin)(convert_type(graph, x), axis),
        "softmax": lambda: graph.choose(ops.softmax, ops.log_softmax)(convert_type(graph, x, _FLOATS), axis),
        "search of softmax": lambda: ops.argmax(ops.softmax(x, axis), axis),
    }
    graph.add_outputs(functions[variant]())


@FAMILY.register("vector", "rows", "columns")
def add_line_reductions(graph, variant):
    size = graph.draw_size(17, 300)
    shape, axis = {"vector": ((size,), 0), "rows": ((5, size), 1), "columns": ((size, 19), 0)}[variant]
    x, y = graph.create_input(*shape), graph.create_input(*shape)
    functions = ops.sum, ops.max, ops.argmax, ops.softmax
    graph.add_outputs(
        *(function(x, axis) for function in functions), ops.sum(x * y, axis), ops.layer_norm(x, axis=axis)
    )
    graph.add_outputs(ops.argmax(x.astype("float64"), axis), ops.softmax(y.astype("float64"), axis))


@FAMILY.register("distances", "matrix by vector")
def add_broadcast_sum(graph, variant):
    if variant == "distances":
        points, centers = (
            create_integers(graph, graph.draw_size(33, 50), 1, 3),
            create_integers(graph, graph.choose(5, 9), 3),
        )
        graph.add_outputs(ops.sum(ops.square(points - centers), -1))
    else:
        matrix, axis = create_integers(graph, graph.draw_size(30, 40), 36), graph.choose(0, 1)
        graph.add_outputs(ops.sum(matrix * ops.expand_dims(create_integers(graph, matrix.shape[axis]), 1 - axis), axis))


# Rows, depth, columns, and whether each operand is transposed.
_PRODUCTS = {
    "dot": (1, 40, 1, False, False),
    "column": (9, 40, 1, False, False),
    "short column": (20, 3, 1, False, False),
    "transposed by column": (21, 9, 1, True, False),
    "row": (1, 9, 37, False, False),
    "narrow": (11, 9, 3, False, False),
    "by transposed": (2, 35, 21, False, True),
    "blocked": (19, 23, 37, False, False),
}


@FAMILY.register(*_PRODUCTS, "any")
def add_product(graph, variant):
    if variant == "any":
        dtype, depth, batch = (
            graph.choose(*_FLOATS[:3], "int32", "int64"),
            graph.draw_size(1, 40),
            graph.choose((), (3,), (2, 1)),
        )
        a = create_integers(graph, *batch, graph.draw_size(1, 20), depth, dtype=dtype)
        graph.add_outputs(
            a @ create_integers(graph, *graph.choose((), (3,)), depth, graph.draw_size(1, 40), dtype=dtype)
        )
        return
    *sizes, is_a_transposed, is_b_transposed = _PRODUCTS[variant]
    rows, depth, columns = (size + (size > 3) * graph.draw_integer(0, 9) for size in sizes)
    a = graph.create_input(depth, rows).T if is_a_transposed else graph.create_input(rows, depth)
    graph.add_outputs(
        a @ (graph.create_input(columns, depth).T if is_b_transposed else graph.create_input(depth, columns))
    )


@FAMILY.register("sort", "long sort", "argsort", "top k", "long top k", "nonzero")
def add_sort(graph, x, variant):
    axis, is_descending = graph.draw_integer(0, 2), graph.draw_boolean()
    if variant == "sort":
        return ops.sort(x, axis=axis, descending=is_descending)
    if variant == "long sort":
        graph.add_outputs(
            ops.sort(
                convert_type(graph, create_integers(graph, 2, graph.choose(25, 70, 300))), descending=is_descending
            )
        )
    elif variant == "argsort":
        graph.add_outputs(ops.argsort(convert_type(graph, x), axis=axis, descending=is_descending))
    elif variant == "long top k":
        rows = convert_type(graph, graph.create_input(3, graph.choose(150, 700), limits=(0, 127)))
        graph.add_outputs(*ops.top_k(rows, graph.draw_integer(4, 32), largest=is_descending))
    elif variant == "top k":
        count = graph.draw_integer(1, graph.get_range(x.shape[axis])[0])
        graph.add_outputs(*ops.top_k(convert_type(graph, x), count, axis, is_descending))
    else:
        graph.add_outputs(*ops.nonzero(x > 4), convert_type(graph, x)[x < 0])
    return None


@FAMILY.register("shared boxes", "boxes per class", "first row")
def add_suppression(g, variant):
    box_count = g.draw_size(1, 40)
    boxes = create_integers(g, 2, 1 if variant == "shared boxes" else 3, box_count, 4)
    scores, is_inclusive = create_integers(g, 2, 3, box_count), g.draw_boolean()
    options = {"is_iou_inclusive": is_inclusive, "is_score_inclusive": is_inclusive}
    selected = non_max_suppression(boxes, scores, g.choose(2, 99), 0.25, -3, **options)
    g.add_outputs(selected[:1] if variant == "first row" else selected)


@FAMILY.register("planar", "interleaved")
def add_grid_sample(graph, variant):
    if variant == "planar":
        images = ops.moveaxis(graph.create_input(2, graph.choose(1, 3), 6, 7), 1, 3)
    else:
        images = create_integers(graph, 2, graph.draw_size(1, 6), 7, graph.draw_size(1, 20))
    grid = create_integers(graph, 2, graph.choose(5, 150), 2) / 8
    options = graph.choose("nearest", "linear", "cubic"), graph.choose("zeros", "border", "reflection")
    graph.add_outputs(grid_sample(images, grid, *options, graph.draw_boolean()))


@FAMILY.register("scalar leaves", "vector leaves")
def add_trees(graph, variant):
    dtype, rng = graph.choose("float32", "float64"), np.random.default_rng(graph.draw_integer(0, 999))
    trees = generate_trees(rng, dtype, target_count=graph.choose(2, 9), has_vector_leaves=variant == "vector leaves")
    graph.add_outputs(apply_trees(create_integers(graph, graph.draw_size(1, 40), 5, dtype=dtype), trees))


@FAMILY.register("take", "gather", "scatter", "frames", "scatter window", "rows along axis")
def add_indexing(graph, x, variant):
    if variant == "rows along axis":
        size = graph.get_range(x.shape[1])[0]
        rows = graph.create_input(graph.draw_size(1, 9), 1, dtype="int64", limits=(-size, size - 1))
        indices = ops.broadcast_to(rows, (x.shape[0], rows.shape[0], x.shape[2]))
        return ops.put_along_axis(x, indices, ops.take_along_axis(x, indices, 1) - 1, 1, "add") % 10
    if variant == "frames":
        return ops.take(create_integers(graph, 2, 40), np.arange(5)[:, None] * graph.choose(3, 8) + np.arange(8), 1)
    if variant == "scatter window":
        indices = (
            np.arange(12)
            .reshape(3, 4)[graph.choose(slice(2), slice(1, 3)), graph.choose(slice(2), slice(1, 3))]
            .ravel()
        )
        return ops.scatter(create_integers(graph, 12, 2, 5), indices, create_integers(graph, 4, 2, 5))
    axis = graph.draw_integer(0, 2) if variant == "take" else 0
    size = min(graph.get_range(extent)[0] for extent in (x.shape[:2] if variant == "gather" else [x.shape[axis]]))
    shape = (graph.draw_size(1, 9), 2) if variant == "gather" else (graph.draw_size(1, 9),)
    indices = graph.create_input(*shape, dtype=graph.choose("int32", "int64"), limits=(-size, size - 1))
    if variant == "take":
        return ops.take(x, indices, axis)
    if variant == "gather":
        return ops.gather_nd(x, indices)[None]
    updates = ops.broadcast_to(x[-1:] - 1, (shape[0], *x.shape[1:]))
    return ops.scatter(x, indices, updates, graph.choose("add", "minimum", "maximum", None)) % 10


@FAMILY.register("slices", "concat", "pad", "stack", "reshape", "update", "roll")
def add_movement(graph, x, variant):
    axis, y = graph.draw_integer(0, 2), convert_type(graph, x, ("float32", "float32", "int8", "int16", "float64"))
    if variant == "slices":
        y = graph.apply_view(ops.flip(graph.apply_view(y, (0, 1, 2)), axis), (0, 1, 2))
    elif variant == "concat":
        graph.add_outputs(ops.slice_axis(ops.concat([-y, y + 1], axis), axis, 0, y.shape[axis]))
        y = ops.concat([ops.concat([y, ops.abs(y)], axis), ops.flip(y, axis)], axis)
    elif variant == "pad":
        pads = [(graph.draw_integer(0, 2), graph.draw_integer(0, 1)) for _ in range(3)]
        y = ops.pad(y, pads, graph.choose("constant", "edge", "wrap"), 3)
    elif variant == "stack":
        y = ops.stack([y, -y, y // 2][: graph.choose(2, 3)], -1).reshape(y.shape[0], y.shape[1], -1)
    elif variant == "reshape":
        y = ops.maximum((y - 1).reshape(y.shape[1], y.shape[0], y.shape[2]), -4)
    elif variant == "update":
        y = ops.update_slice(y, -y[-1:, :, :1], (0, 0, y.shape[2] - 1))
    else:
        y = ops.roll(y, graph.draw_integer(-3, 3), axis)
    graph.add_outputs(y)
    return y.astype("float32")


@FAMILY.register("contiguous", "rows", "elements")
def add_copy(graph, variant):
    x = graph.create_input(*{"contiguous": (40, 500), "rows": (4, 12), "elements": (3, 5)}[variant])
    graph.add_outputs({"contiguous": x, "rows": x[:, 1:8], "elements": x.T}[variant])


_REAL_FUNCTIONS = "exp expm1 sin cos tan asin acos atan sinh cosh tanh asinh atanh erf sigmoid log1p softplus".split()
_EXACT_FUNCTIONS = "add subtract multiply minimum maximum less equal greater_equal remainder floor_divide fmod".split()
_BITWISE_FUNCTIONS = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift truncate_divide".split()


@FAMILY.register("real", "rounding", "exact", "bitwise", "clip", "masks", "identities", "bitcast")
def add_elementwise(graph, x, variant):
    other = ops.abs(graph.choose(ops.flip(x, 1), x[:, :1], x[..., :1], ops.broadcast_to(x[:1], x.shape))) % 5 + 1
    if variant == "real":
        y = convert_type(graph, ops.clip(x, -9, 9), _FLOATS) / 12
        graph.add_outputs(*(getattr(ops, name)(y) for name in graph.random.sample(_REAL_FUNCTIONS, 3)))
        graph.add_outputs(
            graph.choose(ops.log, ops.sqrt, ops.acosh)(y + 2), graph.choose(ops.pow, ops.atan2)(other, x / 16)
        )
    elif variant == "rounding":
        return graph.choose(ops.floor, ops.ceil, ops.round, ops.trunc, ops.sign)(x / graph.choose(2, 4))
    elif variant in ("exact", "bitwise"):
        dtype = graph.choose(*_INTEGERS, *_FLOATS * 2 * (variant == "exact"))
        names = graph.random.sample(_EXACT_FUNCTIONS if variant == "exact" else _BITWISE_FUNCTIONS, 3)
        graph.add_outputs(*(getattr(ops, name)(convert_type(graph, x, [dtype]), other.astype(dtype)) for name in names))
    elif variant == "clip":
        return ops.clip(x.astype("int16").astype("int32").astype(graph.choose("int64", "float64")), -3, 5).astype(
            "float32"
        )
    elif variant == "masks":
        a, b = (graph.create_input(5, 60, dtype="bool", limits=(0, 1)) for _ in range(2))
        graph.add_outputs(graph.choose(ops.logical_and, ops.logical_xor)(a, ops.flip(b, 0)), ~a)
    elif variant == "identities":
        return ops.where(x > other, x + -other, x * np.ones((1, 1, 1), "float32") + ops.zeros(x.shape) - other)
    else:
        graph.add_outputs(ops.bitcast(x.astype("int32"), graph.choose("uint32", "uint8", "int16")))
    return None


@FAMILY.register(1, 2, 3, 4, 8, 16)
def add_short_vector(graph, size):
    graph.add_outputs(ops.tanh(graph.create_input(size)) * create_integers(graph, size) + np.zeros(size, "float32"))


@FAMILY.register("float32", "float64")
def add_fourier_transform(graph, dtype):
    x = create_integers(graph, graph.choose(1, 3), graph.choose(graph.draw_size(1, 40), 64, 60, 37), dtype=dtype)
    graph.add_outputs(*ops.dft(x, graph.choose(0, ops.flip(x, 1)), inverse=graph.draw_boolean()))


@NativeFunction
def negate_vector(inputs, _input_count, outputs, _output_count):
    source, target = (ctypes.cast(tensors[0].data, ctypes.POINTER(ctypes.c_float)) for tensors in (inputs, outputs))
    for index in range(inputs[0].shape[0]):
        target[index] = -source[index]
    return 0


@FAMILY.register("keyed", "unkeyed", "extension")
def add_side_effect(graph, variant):
    x = create_integers(graph, graph.draw_size(1, 30))
    if variant == "keyed":
        graph.add_outputs(x + ops.random_uniform(x.shape, graph.create_input(dtype="int64", limits=(0, 99))))
    elif variant == "unkeyed":
        graph.add_outputs(x + (ops.random_uniform(x.shape) < 1).astype("float32"))
    else:
        negate = nnrt.register_extension("differential.Negate", lambda x: x, negate_vector)
        graph.add_outputs(negate(x) + 1)
        nnrt.unregister_extension("differential.Negate")


@FAMILY.register("after layer", "after input")
def add_axis_operations(graph, x, variant):
    """Transposes and reshapes around operations along axes, which the layout rules move."""
    y = x @ graph.draw_weights(x.shape[2], 6) if variant == "after layer" and isinstance(x.shape[2], int) else x
    for _ in range(graph.draw_integer(2, 6)):
        axis = graph.draw_integer(0, 2)
        y = graph.choose(
            lambda y, axis: y.transpose(graph.random.sample(range(3), 3)),
            lambda y, axis: y.transpose(graph.random.sample(range(3), 3)),
            lambda y, axis: y.reshape(graph.random.sample(y.shape, 3)),
            lambda y, axis: y.reshape(y.shape[0] * y.shape[1], 1, y.shape[2]),
            lambda y, axis: graph.apply_view(y, (0, 1, 2)),
            lambda y, axis: graph.apply_expression(y),
            lambda y, axis: ops.concat([y, ops.tanh(y)], axis),
            lambda y, axis: ops.pad(y, [(int(index == axis), 1) for index in range(3)]),
            lambda y, axis: y - graph.choose(ops.mean, ops.max)(y, draw_axes(graph), keepdims=True),
            lambda y, axis: ops.cumulative_sum(y, axis=axis) / 8,
            lambda y, axis: ops.softmax(y, axis),
            lambda y, axis: ops.take(y, np.array([0, -1, 0]), axis),
        )(y, axis)
    graph.add_outputs(y)
