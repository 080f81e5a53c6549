"""Compares matrix multiplications by block-quantized weights with ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnrt
from tests.frontends.onnx.comparison import (
    GraphInput,
    build_single_node_model,
    compare_with_oracle,
    create_onnxruntime_oracle,
)
from tests.support import assert_outputs_close, generate_normal, list_kernels

KERNEL = "gemm_quantized_weights"
DEPTH, COLUMNS = 300, 70


def build_matmul_n_bits(bits=4, block=32, zeros=None, dtype="f4", wrap=np.asarray, **overrides):
    rng, blocks = np.random.default_rng(block), -(-DEPTH // block)
    quantized_weights = rng.integers(0, 256, (COLUMNS, blocks, block * bits // 8), "u1")
    zero_points = {
        "packed": rng.integers(0, 256, (COLUMNS, -(-blocks * bits // 8)), "u1"),
        "real": rng.uniform(0, 2**bits, (COLUMNS, blocks)).astype(dtype),
    }.get(zeros)
    operands = (
        wrap(quantized_weights),
        generate_normal(COLUMNS, blocks, dtype=dtype) / 2**bits,
        zero_points,
        None,
        generate_normal(COLUMNS, dtype=dtype),
    )
    attributes = {"K": DEPTH, "N": COLUMNS, "bits": bits, "block_size": block} | overrides
    return build_single_node_model(
        "com.microsoft.MatMulNBits", generate_normal(2, 3, DEPTH, dtype=dtype), *operands, **attributes
    )


def generate_input_sets(dtype="f4"):
    return [[generate_normal(*rows, DEPTH, dtype=dtype)] for rows in ((2, 40), (1, 1), (1, 7))]


@pytest.mark.parametrize("block", [16, 32, 128, 256])
@pytest.mark.parametrize(
    "bits, zeros", [(2, None), (4, None), (4, "packed"), (4, "real"), (8, None), (8, "packed")], ids=str
)
def test_matmul_n_bits_uses_block_kernel(bits, zeros, block):
    assert list_kernels(compare_with_oracle(build_matmul_n_bits(bits, block, zeros)[0], *generate_input_sets())) == [
        KERNEL
    ]


@pytest.mark.parametrize("block", [16, 32, 128])
@pytest.mark.parametrize("bits, zeros", [(4, None), (4, "packed"), (8, "packed")], ids=str)
def test_accuracy_level_4_rounds_inputs_like_onnx_runtime(bits, zeros, block):
    proto = build_matmul_n_bits(bits, block, zeros, accuracy_level=4)[0]
    assert list_kernels(compare_with_oracle(proto, *generate_input_sets())) == ["gemm_integer_blocks"]


def test_float16_matmul_n_bits_uses_block_kernel():
    assert KERNEL in list_kernels(
        compare_with_oracle(build_matmul_n_bits(zeros="packed", dtype="f2")[0], *generate_input_sets("f2"))
    )


def test_matmul_n_bits_accepts_nonconstant_weights():
    compare_with_oracle(*build_matmul_n_bits(zeros="packed", wrap=GraphInput))


@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_saved_matmul_n_bits_matches_original(tmp_path, accuracy_level):
    proto, inputs = build_matmul_n_bits(zeros="packed", accuracy_level=accuracy_level)
    model = nnrt.load(proto.SerializeToString())
    nnrt.trace(model, nnrt.TensorSpec("x", "f4", inputs[0].shape)).save(tmp_path / "saved.onnx")
    assert_outputs_close(
        create_onnxruntime_oracle(onnx.load(tmp_path / "saved.onnx"))(inputs), create_onnxruntime_oracle(proto)(inputs)
    )


@pytest.mark.parametrize(
    "overrides",
    [{"K": 299}, {"K": 400}, {"K": -1}, {"N": 35}, {"block_size": 0}, {"block_size": -32}, {"block_size": 31}],
)
def test_matmul_n_bits_rejects_inconsistent_attributes(overrides):
    proto, inputs = build_matmul_n_bits(**overrides)
    with pytest.raises(nnrt.Error, match="node"):
        nnrt.Runtime(proto.SerializeToString()).execute(inputs)


@pytest.mark.parametrize("axis, block, has_zeros", [(0, 32, False), (0, 20, True), (1, 64, True), (-1, 16, False)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
def test_block_dequantize_linear_fuses_into_matmul(dtype, axis, block, has_zeros):
    def generate_quantized(*shape):
        return rng.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, shape).astype(dtype)

    rng, blocks = np.random.default_rng(0), -(-DEPTH // block)
    arrays = [
        generate_quantized(DEPTH, COLUMNS),
        generate_normal(blocks, COLUMNS),
        generate_quantized(blocks, COLUMNS),
    ][: 2 + has_zeros]
    constants = [numpy_helper.from_array(x.T if axis else x, f"w{index}") for index, x in enumerate(arrays)]
    nodes = [
        helper.make_node("DequantizeLinear", [x.name for x in constants], ["real"], axis=axis, block_size=block),
        helper.make_node("Transpose" if axis else "Identity", ["real"], ["weights"]),
        helper.make_node("MatMul", ["x", "weights"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", "rows", DEPTH])
    graph = helper.make_graph(nodes, "graph", [x], [helper.make_empty_tensor_value_info("y")], constants)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    assert list_kernels(compare_with_oracle(proto, *generate_input_sets())) == [KERNEL]
