"""Blockwise quantization and bfloat16 against LiteRT."""

import ml_dtypes
import numpy as np
import pytest

import nnrt
from tests.frontends.tflite.comparison import assert_matches_litert, make_quantized_output
from tests.frontends.tflite.writer import Graph, Tensor, apply_operator, make_constant, make_input, write_model
from tests.support import list_kernels

BITS = {"INT2": 2, "INT4": 4, "UINT4": 4, "INT8": 8, "UINT8": 8, "INT16": 16}


def make_blockwise(values, type_name, shape, block_shape, has_zero_points=False):
    """An integer `block_shape` is the older `block_size`, whose scales are float16. Real values are about 1."""
    is_older = isinstance(block_shape, int)
    grid = -(-np.array(shape) // ((1, block_shape) if is_older else block_shape))
    scales = values.make_array(grid, "float16" if is_older else "float32", 0.5, 1) / 2 ** (BITS[type_name] - 1)
    blocks = {"block_size" if is_older else "block_shape": block_shape, "scales": make_constant(scales)}
    if has_zero_points:
        blocks["zero_points"] = make_constant(values.make_array((1, *grid[1:]), "int32", -1, 1))
    data = values.make_array(-(-np.prod(shape) * BITS[type_name] // 8), "uint8", 0, 255).tobytes()
    return Tensor(type_name, shape, data=data, blocks=blocks)


@pytest.mark.parametrize("type_name", BITS)
def test_lookup_and_dequantize_apply_each_block(values, type_name):
    table = make_blockwise(values, type_name, (5, 3, 10), (2, 1, 4), has_zero_points=True)
    rows = apply_operator("EMBEDDING_LOOKUP", make_input([4, 0, 3]), table, out="float32")
    assert_matches_litert(apply_operator("ADD", rows, make_constant(np.float32(0))))
    assert_matches_litert(apply_operator("MUL", apply_operator("DEQUANTIZE", table, out="float32"), make_input([2.0])))


def test_lookup_with_block_size(values):
    table = make_blockwise(values, "INT4", (5, 64), 32)
    assert_matches_litert(apply_operator("EMBEDDING_LOOKUP", make_input([4, 0]), table, out="float32"))


@pytest.mark.parametrize(
    ("type_name", "block_shape", "has_zero_points"),
    [("INT4", 32, False), ("INT4", (3, 32), True), *((name, (1, 64), False) for name in BITS)],
)
def test_fully_connected_matches_within_input_rounding(values, type_name, block_shape, has_zero_points):
    weights = make_blockwise(values, type_name, (80, 192), block_shape, has_zero_points)
    x = values.make_input((3, 192), low=-0.1, high=0.1)
    y = apply_operator("FULLY_CONNECTED", x, weights, values.make_array(80), out="float32")
    assert_matches_litert(y, tolerance=0.025)
    kernels = list_kernels(nnrt.Runtime(write_model(Graph([y]))))
    assert type_name == "INT16" or any("weight_only" in kernel or "block" in kernel for kernel in kernels)


def test_quantized_fully_connected_uses_the_scale_of_its_bias(values):
    weights, bias = make_blockwise(values, "INT4", (4, 16), (1, 8)), make_constant([100, -50, 7, 0], 0.03)
    x, out = values.make_input((2, 16), "int8"), make_quantized_output("int8", 12)
    assert_matches_litert(apply_operator("FULLY_CONNECTED", x, weights, bias, out=out), integer_tolerance=1)


@pytest.mark.parametrize(("shape", "block_shape", "adj_y"), [((15, 6), (4, 1), False), ((2, 6, 15), (1, 2, 5), True)])
def test_batch_matmul(values, shape, block_shape, adj_y):
    weights = make_blockwise(values, "INT8", shape, block_shape)
    x, out = values.make_input((2, 3, 15), "int8"), make_quantized_output("int8", 12)
    assert_matches_litert(apply_operator("BATCH_MATMUL", x, weights, out=out, adj_y=adj_y), integer_tolerance=1)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("GATHER", {}, "blockwise quantization in input 1 of GATHER"),
        ("EMBEDDING_LOOKUP", {"block_shape": (1, 0)}, "positive block size"),
        ("EMBEDDING_LOOKUP", {"block_shape": (1, 2)}, r"expected scales of shape \(4, 4\), got \(4, 2\)"),
        ("EMBEDDING_LOOKUP", {"scales": 99}, "tensor index 99"),
    ],
)
def test_invalid_blocks_are_errors(values, kind, change, message):
    table = make_blockwise(values, "INT8", (4, 8), (1, 4))
    table.blocks |= change
    with pytest.raises(nnrt.Error, match=message):
        nnrt.Runtime(write_model(Graph([apply_operator(kind, make_input([0]), table, out="float32")])))


def test_bfloat16_constants_and_casts(values):
    table = Tensor("BFLOAT16", (4, 3), data=values.make_array((4, 3)).astype(ml_dtypes.bfloat16).tobytes())
    rows = apply_operator("GATHER", table, make_input([3, 0]), axis=0)
    rounded = apply_operator("CAST", values.make_input((50,)), out="BFLOAT16")
    assert_matches_litert([apply_operator("CAST", x, out="float32") for x in (rows, rounded)], tolerance=0)


def test_bfloat16_inputs_and_outputs(values):
    x = values.make_array(5).astype(ml_dtypes.bfloat16)
    tensor = Tensor("BFLOAT16", (5,), example=x)
    (y,) = nnrt.Runtime(write_model(Graph([apply_operator("MUL", tensor, tensor)]))).execute(x)
    np.testing.assert_array_equal(y, x * x, strict=True)
