"""Tests the quantized operators against exact results and ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import nnrt
from tests.frontends.onnx.comparison import (
    build_single_node_model,
    check_node,
    compare_with_oracle,
    create_reference_oracle,
    make_float32,
    parametrize_rngs,
    parse_model,
)
from tests.support import generate_normal, list_kernels


@pytest.mark.parametrize(
    ("scale", "precision"),
    [
        (np.float32(1), TensorProto.FLOAT16),
        (np.float32(0.3), TensorProto.FLOAT16),
        (np.float16(0.3), 0),
        (np.float16(0.3), TensorProto.FLOAT),
        (np.float32(0.3), TensorProto.DOUBLE),
    ],
)
def test_quantize_linear_divides_in_precision_type(scale, precision):
    ties = (np.arange(-120, 120) + 0.5) * np.float64(scale)
    x = np.stack([ties, ties * 1.0002]).astype(scale.dtype)
    check_node(
        "QuantizeLinear",
        x,
        scale,
        np.int8(3),
        opset=23,
        precision=precision,
        oracle=create_reference_oracle,
        tolerance=0,
    )


@parametrize_rngs(4)
def test_quantized_operators_are_exact(rng):
    def generate_quantized(dtype, *shape):
        # With 7-bit weights and power-of-two scales, ONNX Runtime's kernels neither saturate nor round.
        return (rng.integers(0, 256, shape) if dtype == np.uint8 else rng.integers(-64, 64, shape)).astype(dtype)

    x, w, scale, zero = (
        generate_quantized(np.uint8, 1, 4, 6, 5),
        generate_quantized(np.int8, 6, 2, 3, 3),
        np.float32(1 / 32),
        np.uint8(121),
    )
    scales, options = make_float32(*2.0 ** -rng.integers(5, 8, 6)), {"group": 2, "pads": [1, 0, 1, 2]}
    bias = rng.integers(-999, 999, 6).astype(np.int32)
    check_node("QLinearConv", x, scale, zero, w, scales, np.zeros(6, np.int8), scale * 8, zero, bias, **options)
    check_node("ConvInteger", x, w.view(np.uint8), zero, np.uint8(7), **options)
    check_node("MatMulInteger", x, generate_quantized(np.int8, 5, 6), zero, generate_quantized(np.int8, 6))
    check_node(
        "QLinearMatMul",
        x,
        scale,
        zero,
        generate_quantized(np.int8, 5, 6),
        scales,
        np.zeros(6, np.int8),
        scale * 8,
        zero,
    )
    check_node("DynamicQuantizeLinear", generate_normal(7, 9) + make_float32(rng.normal() * 3), outputs=3)


@pytest.mark.parametrize("dtype, zero_point", [(np.int8, 0), (np.uint8, 100), (np.uint8, np.arange(200))])
def test_integer_product_with_constant_weights_keeps_them_8_bit(dtype, zero_point):
    rng, zero_point = np.random.default_rng(0), np.asarray(zero_point, dtype)
    x, weights = rng.integers(0, 256, (9, 40), np.uint8), rng.integers(0, 256, (40, 200)).astype(dtype)
    model, _ = build_single_node_model("MatMulInteger", x, weights, None, zero_point)
    runtime = nnrt.Runtime(model.SerializeToString())
    np.testing.assert_array_equal(runtime.execute(x)[0], x.astype(int) @ (weights.astype(int) - zero_point))
    assert list_kernels(runtime) == ["qgemm"]


@pytest.mark.parametrize("columns", [8, 7])
def test_int4_block_dequantization_matches_onnx_runtime(columns):
    proto = parse_model(f"""g (float[2, {columns}] x) => (float[2, {columns}] y) <float[2, 2] s = {{1, 2, 3, 4}}> {{
        real = DequantizeLinear<axis = 1, block_size = 4>(w, s, z)  y = Mul(x, real) }}""")
    proto.graph.initializer.append(helper.make_tensor("w", TensorProto.INT4, [2, columns], range(-8, 2 * columns - 8)))
    proto.graph.initializer.append(helper.make_tensor("z", TensorProto.INT4, [2, 2], [0, -1, 2, 3]))
    compare_with_oracle(proto, [generate_normal(2, columns)])
