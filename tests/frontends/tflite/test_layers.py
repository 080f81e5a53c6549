import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

from tests.frontends.tflite.comparison import assert_matches_litert, make_quantized_output
from tests.frontends.tflite.writer import Tensor, apply_operator, make_constant, make_input, make_table

SAME, VALID = 0, 1
# The types of the input, the weights and the bias, and whether the weights have a scale for each channel.
SCHEMES = {
    "float": ("float32", "float32", "float32", False),
    "uint8": ("uint8", "uint8", "int32", False),
    "int8": ("int8", "int8", "int32", True),
    "int16": ("int16", "int8", "int64", True),
    "dynamic range": ("float32", "int8", "float32", True),
}
parametrize_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def make_operands(values, scheme, shape, weights_shape, axis):
    """Return an input, weights, a bias and an output."""
    dtype, weights_dtype, bias_dtype, per_channel = SCHEMES[scheme]
    x, weights = (
        values.make_input(shape, dtype),
        values.make_weights(weights_shape, weights_dtype, axis if per_channel else None),
    )
    bias = values.make_array(weights_shape[axis])
    if x.scale is None:
        return x, weights, make_constant(bias), Tensor()
    scale = np.float32(x.scale) * np.float32(weights.scale)
    return x, weights, make_constant((bias / scale).astype(bias_dtype), scale), make_quantized_output(dtype, 12)


def assert_scheme_matches_litert(result, scheme):
    # LiteRT quantizes the input dynamically for dynamic-range weights. nnrt does too, except in depthwise convolution.
    assert_matches_litert(result, integer_tolerance=1, tolerance=0.1 if scheme == "dynamic range" else 1e-5)


@parametrize_scheme
@pytest.mark.parametrize(
    "shape, keep_num_dims, activation, has_bias",
    [((1, 19), False, 0, True), ((2, 3, 19), True, 1, True), ((19, 2, 2), False, 3, False)],
)
def test_fully_connected_matches_litert(values, scheme, shape, keep_num_dims, activation, has_bias):
    x, weights, bias, out = make_operands(values, scheme, shape, (7, 19), 0)
    options = {"keep_num_dims": keep_num_dims, "fused_activation_function": activation}
    assert_scheme_matches_litert(
        apply_operator("FULLY_CONNECTED", x, weights, bias if has_bias else None, out=out, **options), scheme
    )


def test_fully_connected_with_weights_as_an_input_matches_litert(values):
    assert_matches_litert(
        apply_operator("FULLY_CONNECTED", values.make_input((3, 5)), values.make_input((4, 5)), values.make_input((4,)))
    )


def test_fully_connected_with_int4_weights_matches_litert(values):
    weights = Tensor("INT4", (3, 6), 0.125, data=values.make_array(9, "uint8", 0, 255).tobytes())
    assert_matches_litert(
        apply_operator(
            "FULLY_CONNECTED", values.make_input((2, 6), "int8"), weights, None, out=make_quantized_output("int8", 8)
        ),
        integer_tolerance=1,
    )


def test_float16_weights_match_litert(values):
    weights = apply_operator("DEQUANTIZE", values.make_array((4, 5), "float16"), out="float32")
    assert_matches_litert(apply_operator("FULLY_CONNECTED", values.make_input((3, 5)), weights, None))


def make_sparse_tensor(dense, block, index_type):
    """Return the matrix `dense` as a tensor in block compressed sparse row format."""
    rows, columns = (size // step for size, step in zip(dense.shape, block, strict=True))
    blocks = dense.reshape(rows, block[0], columns, block[1]).swapaxes(1, 2)
    is_stored = blocks.any((2, 3))
    blocked = [axis for axis in (0, 1) if block[axis] > 1]
    code = ["Int32", "Uint16", "Uint8"].index(index_type) + 1
    compressed = make_table(
        "DimensionMetadata",
        format=1,
        array_segments_type=code,
        array_segments=make_table(f"{index_type}Vector", values=[0, *is_stored.sum(1).cumsum().tolist()]),
        array_indices_type=code,
        array_indices=make_table(f"{index_type}Vector", values=is_stored.nonzero()[1].tolist()),
    )
    levels = [make_table("DimensionMetadata", dense_size=size) for size in (rows, *(block[axis] for axis in blocked))]
    levels.insert(1, compressed)
    sparsity = make_table(
        "SparsityParameters", traversal_order=range(len(levels)), block_map=blocked, dim_metadata=levels
    )
    return Tensor(dense.dtype, dense.shape, data=blocks[is_stored].tobytes(), sparsity=sparsity)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("block, index_type", [((1, 1), "Int32"), ((1, 4), "Uint16"), ((2, 2), "Uint8")])
def test_sparse_weights_match_litert(values, block, index_type, dtype):
    dense = values.make_array((6, 8), dtype) * (values.rng.random((6, 8)) < 0.2)
    weights = apply_operator("DENSIFY", make_sparse_tensor(dense, block, index_type))
    weights = weights if dtype == "float32" else apply_operator("DEQUANTIZE", weights, out="float32")
    assert_matches_litert(apply_operator("FULLY_CONNECTED", values.make_input((3, 8)), weights, None))


def test_sparse_weights_without_densify_match_litert(values):
    dense = values.make_array((6, 8)) * (values.rng.random((6, 8)) < 0.3)
    assert_matches_litert(
        apply_operator(
            "FULLY_CONNECTED",
            values.make_input((3, 8)),
            make_sparse_tensor(dense, (1, 1), "Int32"),
            values.make_array(6),
        )
    )


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
@pytest.mark.parametrize("adj_x", [False, True])
@pytest.mark.parametrize("adj_y", [False, True])
def test_batch_matmul_matches_litert(values, dtype, adj_x, adj_y):
    a = values.make_input((2, 1, *((5, 3) if adj_x else (3, 5))), dtype)
    b = values.make_input((3, *((4, 5) if adj_y else (5, 4))), dtype)
    assert_matches_litert(
        apply_operator("BATCH_MATMUL", a, b, out=make_quantized_output(dtype, 20), adj_x=adj_x, adj_y=adj_y),
        integer_tolerance=1,
    )


def test_batch_matmul_with_dynamic_range_weights_matches_litert(values):
    product = apply_operator(
        "BATCH_MATMUL", values.make_input((2, 3, 8)), values.make_weights((8, 4), "int8"), adj_y=False
    )
    assert_scheme_matches_litert(product, "dynamic range")


def test_batch_matmul_to_int32_matches_litert(values):
    a, b = (make_input(values.make_array(shape, "int8", -127, 127), 1.0) for shape in ((2, 3, 5), (4, 5)))
    assert_matches_litert(apply_operator("BATCH_MATMUL", a, b, out="int32", adj_y=True))


def make_window_options(padding, strides, dilations=None, activation=0):
    options = {"padding": padding, "fused_activation_function": activation}
    for index, axis in enumerate("dhw"[-len(strides) :]):
        options[f"stride_{axis}"] = strides[index]
        if dilations:
            options[f"dilation_{axis}_factor"] = dilations[index]
    return options


GEOMETRIES = [
    ((3, 3), make_window_options(SAME, (1, 1), (1, 1), 3)),
    ((1, 1), make_window_options(VALID, (2, 2), (1, 1))),
    ((2, 3), make_window_options(SAME, (2, 3), (1, 1), 1)),
    ((3, 2), make_window_options(VALID, (1, 1), (2, 3), 2)),
]


@parametrize_scheme
@pytest.mark.parametrize("window, options", GEOMETRIES)
def test_conv_2d_matches_litert(values, scheme, window, options):
    *inputs, out = make_operands(values, scheme, (2, 8, 7, 3), (5, *window, 3), 0)
    assert_scheme_matches_litert(apply_operator("CONV_2D", *inputs, out=out, **options), scheme)


@pytest.mark.parametrize("scheme", ["float", "int8"])
def test_grouped_conv_2d_matches_litert(values, scheme):
    *inputs, out = make_operands(values, scheme, (1, 5, 4, 6), (4, 3, 3, 3), 0)
    assert_scheme_matches_litert(apply_operator("CONV_2D", *inputs, out=out, **GEOMETRIES[0][1]), scheme)


@parametrize_scheme
@pytest.mark.parametrize("multiplier", [1, 2])
@pytest.mark.parametrize("window, options", GEOMETRIES[::2] + GEOMETRIES[3:])
def test_depthwise_conv_2d_matches_litert(values, scheme, window, options, multiplier):
    *inputs, out = make_operands(values, scheme, (2, 8, 7, 5), (1, *window, 5 * multiplier), 3)
    assert_scheme_matches_litert(
        apply_operator("DEPTHWISE_CONV_2D", *inputs, out=out, depth_multiplier=multiplier, **options), scheme
    )


@pytest.mark.parametrize("scheme", ["float", "uint8", "int8", "int16"])
@pytest.mark.parametrize(
    "window, sizes, options",
    [
        ((3, 3), (6, 8), make_window_options(SAME, (2, 2))),
        ((4, 2), (5, 10), make_window_options(SAME, (2, 3), activation=1)),
        ((3, 2), (8, 5), make_window_options(VALID, (2, 1))),
    ],
)
def test_transpose_conv_matches_litert(values, scheme, window, sizes, options):
    x, weights, bias, out = make_operands(values, scheme, (2, 3, 4, 3), (5, *window, 3), 0)
    shape = (make_input if sizes[0] == 5 else make_constant)([2, *sizes, 5])
    assert_scheme_matches_litert(apply_operator("TRANSPOSE_CONV", shape, weights, x, bias, out=out, **options), scheme)


@pytest.mark.parametrize("padding, window, sizes", [(1, 2, (8, 12)), (1, 4, (8, 12)), (2, 3, (9, 13))])
def test_mediapipe_transpose_conv_matches_litert(values, padding, window, sizes):
    x, weights, bias, _ = make_operands(values, "float", (1, 4, 6, 3), (2, window, window, 3), 0)
    out, options = Tensor(shape=(1, *sizes, 2)), struct.pack("<3i", padding, 2, 2)
    assert_matches_litert(
        apply_operator("Convolution2DTransposeBias", x, weights, bias, out=out, custom=options),
        resolver=OpResolverType.AUTO,
    )


@pytest.mark.parametrize(
    "options", [make_window_options(SAME, (2, 1, 2), (1, 1, 1), 1), make_window_options(VALID, (1, 1, 1), (2, 1, 2))]
)
def test_conv_3d_matches_litert(values, options):
    *inputs, _ = make_operands(values, "float", (2, 5, 4, 6, 3), (2, 3, 2, 3, 4), 4)
    assert_matches_litert(apply_operator("CONV_3D", *inputs, **options))


@pytest.mark.parametrize(
    "sizes, options",
    [
        ((4, 3, 7), make_window_options(SAME, (2, 1, 2), (1, 1, 1), 1)),
        ((4, 5, 5), make_window_options(VALID, (1, 1, 1), (2, 1, 1))),
    ],
)
def test_conv_3d_transpose_matches_litert(values, sizes, options):
    x, weights, bias, out = make_operands(values, "float", (2, 2, 3, 4, 3), (2, 3, 2, 4, 3), 3)
    assert_matches_litert(apply_operator("CONV_3D_TRANSPOSE", [2, *sizes, 4], weights, x, bias, out=out, **options))


@pytest.mark.parametrize(
    "window, options",
    [
        ((2, 2), make_window_options(VALID, (2, 2))),
        ((3, 4), make_window_options(SAME, (2, 1), None, 2)),
        ((7, 6), make_window_options(VALID, (1, 1))),
    ],
)
@pytest.mark.parametrize(
    "kind, dtype",
    [("L2", "float32")] + [(k, dtype) for k in ("AVERAGE", "MAX") for dtype in ("float32", "uint8", "int8", "int16")],
)
def test_pooling_matches_litert(values, kind, dtype, window, options):
    x = values.make_input((2, 7, 6, 5), dtype)
    pooled = apply_operator(f"{kind}_POOL_2D", x, filter_height=window[0], filter_width=window[1], **options)
    assert_matches_litert(pooled, integer_tolerance=int(kind == "AVERAGE"))


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
@pytest.mark.parametrize("align_corners, half_pixel_centers", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("sizes", [make_constant([10, 12]), make_constant([3, 1]), make_input([7, 13])])
@pytest.mark.parametrize("kind", ["BILINEAR", "NEAREST_NEIGHBOR"])
def test_resize_matches_litert(values, kind, sizes, align_corners, half_pixel_centers, dtype):
    options = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    assert_matches_litert(
        apply_operator(f"RESIZE_{kind}", values.make_input((2, 5, 6, 3), dtype), sizes, **options),
        integer_tolerance=int(kind == "BILINEAR"),
    )


def test_int8_batch_matmul_to_int32_returns_accumulators(values):
    left, right = (make_input(values.make_array((2, 3, 3), "int8", -128, 127), scale) for scale in (0.5, 0.25))
    assert_matches_litert(apply_operator("BATCH_MATMUL", left, right, out=Tensor("int32", (), 1.0), adj_y=True))


@pytest.mark.parametrize("size", [(1, 3), (4, 5), (9, 2)])
def test_resize_nearest_neighbor_combines_align_corners_and_half_pixel_centers(values, size):
    image = values.make_input((1, 4, 5, 2))
    assert_matches_litert(
        apply_operator("RESIZE_NEAREST_NEIGHBOR", image, size, align_corners=True, half_pixel_centers=True)
    )
