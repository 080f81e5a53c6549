"""Saved models keep block-quantized weights quantized."""

import numpy as np
import onnx
import pytest

import nnrt
from nnrt import ops
from nnrt.ir.operations.block_quantization import dequantize_blocks
from tests.export.test_export import run_saved_model
from tests.kernels.quantized.test_weight_only import FORMATS, BlockQuantizedWeights
from tests.support import assert_outputs_close, generate_normal, list_kernels, trace_function


def check_saved_product(weights, output_directory):
    """Check the saved model's results and size, and return its operator types and nnrt's kernels for it."""
    x, path = generate_normal(3, len(weights.dequantized)), output_directory / "model.onnx"

    def multiply(x):
        constants = map(ops.asarray, (weights.quantized, weights.scales, weights.zero_points))
        return x @ dequantize_blocks(*constants, **weights.attributes)

    expected = [(x @ weights.dequantized).astype(np.float32)]
    assert_outputs_close(run_saved_model(trace_function(multiply, x), [x], output_directory), expected)
    runtime = nnrt.Runtime(path, threads=1)
    assert_outputs_close(runtime.execute([x]), expected)
    assert path.stat().st_size < 2 * weights.dequantized.size
    return {node.op_type for node in onnx.load(path).graph.node}, list_kernels(runtime)


@pytest.mark.parametrize("zero_points", ["middle", "integer"])
@pytest.mark.parametrize("storage", FORMATS)
def test_product_is_saved_as_matmul_n_bits(tmp_path, storage, zero_points):
    weights = BlockQuantizedWeights(200, 400, storage=storage, zero_points=zero_points)
    operators, kernels = check_saved_product(weights, tmp_path)
    assert "MatMulNBits" in operators
    assert "gemm_quantized_weights" in kernels


@pytest.mark.parametrize("options", [{"block": 24}, {"zero_points": "float"}])
def test_other_blocks_are_saved_as_integers(tmp_path, options):
    operators, _ = check_saved_product(BlockQuantizedWeights(200, 400, **options), tmp_path)
    assert "MatMulNBits" not in operators
