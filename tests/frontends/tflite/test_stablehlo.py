import numpy as np
import pytest

import nnrt
from tests.frontends.tflite.comparison import assert_matches_litert
from tests.frontends.tflite.writer import Graph, Tensor, apply_operator, make_input, write_model


def build_computation(kind, dtype="float32"):
    """Return the subgraph that combines two values with `kind`, or returns the second if `kind` is None."""
    a, b = Tensor(dtype), Tensor(dtype)
    return Graph([apply_operator(f"STABLEHLO_{kind}", a, b) if kind else b], [a, b])


@pytest.mark.parametrize("kind", ["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", "AND", "SHIFT_LEFT"])
def test_elementwise_matches_litert(values, kind):
    assert_matches_litert(
        apply_operator(
            f"STABLEHLO_{kind}", values.make_input((3, 4), "int32", -9, 9), values.make_input((3, 4), "int32", 0, 6)
        )
    )


def test_dilate_matches_litert(values):
    assert_matches_litert(apply_operator("DILATE", values.make_input((3, 2, 4)), [2, 1, 3], values.make_input(())))


@pytest.mark.parametrize("low, high, interior", [([1, 0], [2, 3], [0, 0]), ([-1, 2], [0, -2], [1, 2])])
def test_pad_matches_litert(values, low, high, interior):
    options = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": interior}
    assert_matches_litert(apply_operator("STABLEHLO_PAD", values.make_input((3, 4)), values.make_input(()), **options))


@pytest.mark.parametrize("kind, initial", [("ADD", 0.0), ("MAXIMUM", -9.0), ("MULTIPLY", 1.0)])
@pytest.mark.parametrize(
    "geometry",
    [
        ([2, 3], [1, 2], [1, 1], [1, 1], [0, 0, 0, 0]),
        ([1, 7], [1, 1], [1, 1], [1, 1], [0, 0, 6, 0]),
        ([3, 2], [2, 1], [2, 1], [1, 3], [1, 2, -1, 1]),
    ],
)
def test_reduce_window_matches_litert(values, kind, initial, geometry):
    names = "window_dimensions", "window_strides", "base_dilations", "window_dilations", "padding"
    options = dict(zip(names, geometry, strict=True), body_subgraph_index=build_computation(kind))
    assert_matches_litert(apply_operator("STABLEHLO_REDUCE_WINDOW", values.make_input((4, 7)), initial, **options))


def test_builtin_reduce_window_matches_litert(values):
    geometry = (np.int64(sizes) for sizes in ([2, 3], [1, 2], [2, 1]))
    assert_matches_litert(apply_operator("REDUCE_WINDOW", values.make_input((5, 8)), 0.5, *geometry, reduce_function=4))


@pytest.mark.parametrize(
    "indices, offset_dims, collapsed, index_map, vector_axis, sizes",
    [
        ([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 9]]], [2, 3], [0], [1, 0], 2, [1, 2, 2]),
        ([[3], [0], [1]], [0, 2], [1], [1], 1, [3, 1, 2]),
        ([[2, 0, 1], [1, 1, 0]], [1], [0, 2], [0, 2], 0, [1, 4, 1]),
    ],
)
def test_gather_matches_litert(values, indices, offset_dims, collapsed, index_map, vector_axis, sizes):
    options = {"offset_dims": offset_dims, "collapsed_slice_dims": collapsed, "start_index_map": index_map}
    x, indices = values.make_input((3, 4, 2)), make_input(indices)
    rank = len(offset_dims) + len(indices.shape) - (vector_axis < len(indices.shape))
    options["out"] = Tensor(shape=(1,) * rank)
    assert_matches_litert(
        apply_operator("STABLEHLO_GATHER", x, indices, index_vector_dim=vector_axis, slice_sizes=sizes, **options)
    )


def test_gather_with_implicit_index_vector_axis_matches_numpy(values):
    """The reference is NumPy, since LiteRT writes out of bounds here."""
    x, indices = values.make_input((3, 4, 2)), make_input([3, 0, 1])
    options = {"offset_dims": [0, 2], "collapsed_slice_dims": [1], "start_index_map": [1], "slice_sizes": [3, 1, 2]}
    graph = Graph(
        [apply_operator("STABLEHLO_GATHER", x, indices, index_vector_dim=1, out=Tensor(shape=(3, 3, 2)), **options)]
    )
    (actual,) = nnrt.Runtime(write_model(graph)).execute(graph.get_examples())
    np.testing.assert_array_equal(actual, x.example[:, [3, 0, 1]])


@pytest.mark.parametrize("kind", ["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM", None])
def test_scatter_matches_litert(values, kind):
    indices = make_input([[[0, 2], [1, 0], [2, 1]], [[0, 1], [1, 0], [0, 9]]])
    options = {
        "update_window_dims": [2, 3],
        "inserted_window_dims": [0],
        "scatter_dims_to_operand_dims": [1, 0],
        "index_vector_dim": 2,
        "update_computation_subgraph_index": build_computation(kind),
    }
    assert_matches_litert(
        apply_operator(
            "STABLEHLO_SCATTER", values.make_input((3, 4, 2)), indices, values.make_input((2, 3, 2, 2)), **options
        )
    )


def test_composite_matches_litert(values):
    a, b = Tensor(shape=(2, 3)), Tensor(shape=(2, 3))
    decomposition = Graph([apply_operator("TANH", apply_operator("MUL", a, b))], [a, b])
    options = {"name": "odml.example", "decomposition_subgraph_index": decomposition, "composite_attributes": [0]}
    assert_matches_litert(
        apply_operator("STABLEHLO_COMPOSITE", values.make_input((2, 3)), values.make_input((2, 3)), **options)
    )
