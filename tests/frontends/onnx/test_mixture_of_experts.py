"""Compares MoE and QMoE with ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import nnrt
from tests.frontends.onnx.comparison import (
    GraphInput,
    build_single_node_model,
    compare_with_oracle,
    create_onnxruntime_oracle,
)
from tests.support import assert_outputs_close, generate_normal, list_kernels, skip_passes

EXPERTS, HIDDEN = 5, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED_SWIGLU = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.8}
SHARED_LAYOUT = SWIGLU | {"weights_prepacked": 1}


def get_shapes(inner_size, attributes):
    gate_count = 2 if attributes.get("activation_type") == "swiglu" else 1
    return (EXPERTS, gate_count * inner_size, HIDDEN), (EXPERTS, HIDDEN, inner_size)


def build_model(kind, *inputs, dtype="f4", **attributes):
    """Return a model whose token count is symbolic, and the inputs of three calls."""
    x, logits = generate_normal(1, HIDDEN, dtype=dtype), generate_normal(1, EXPERTS, dtype=dtype)
    proto, arrays = build_single_node_model(f"com.microsoft.{kind}", x, GraphInput(logits), *inputs, **attributes)
    for value in proto.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "tokens"
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = HIDDEN
    return proto, [
        [generate_normal(count, array.shape[1], seed=index, dtype=dtype) for index, array in enumerate(arrays)]
        for count in (1, 70, 3)
    ]


def build_moe(inner_size=72, has_bias=True, is_legacy=False, **attributes):
    inputs = []
    for shape in get_shapes(inner_size, attributes):
        weights = generate_normal(*shape) / 8
        inputs.append(weights.reshape(weights.mT.shape) if is_legacy else weights)
        inputs.append(generate_normal(*shape[:2]) if has_bias else None)
    return build_model("MoE", *inputs, **{"k": 2} | attributes)


def build_quantized_moe(
    bits=4, inner_size=128, has_zero_points=False, has_router_weights=False, dtype="f4", scale_type=None, **attributes
):
    rng, inputs, zero_points, global_scales = np.random.default_rng(bits), [], [], []
    block = attributes.get("block_size")
    for _, output_count, depth in get_shapes(inner_size, attributes):
        scale_shape = (EXPERTS, output_count, depth // block) if block else (EXPERTS, output_count)
        inputs += [
            rng.integers(0, 256, (EXPERTS, output_count, depth * bits // 8), "u1"),
            (rng.uniform(0.1, 0.4, scale_shape) / 2**bits).astype(scale_type or dtype),
            generate_normal(EXPERTS, output_count, dtype=dtype),
        ]
        zero_shape = (*scale_shape[:-1], -(-scale_shape[-1] * bits // 8))
        zero_points.append(rng.integers(0, 256, zero_shape, "u1") if has_zero_points else None)
        global_scales.append(rng.uniform(0.5, 2, EXPERTS).astype("f4") if scale_type else None)
    router_weights = GraphInput(generate_normal(1, EXPERTS)) if has_router_weights else None
    inputs += [None, None, None, *zero_points, None, router_weights, *global_scales]
    return build_model("QMoE", *inputs, dtype=dtype, **{"k": 2, "expert_weight_bits": bits} | attributes)


def check_model(model, kernel, tolerance=2e-5):
    proto, calls = model
    assert list_kernels(compare_with_oracle(proto, *calls, tolerance=tolerance)).count(kernel) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"has_bias": False, "k": 1},
        {"activation_type": "gelu", "normalize_routing_weights": 1, "inner_size": 512},
        {"activation_type": "silu", "use_sparse_mixer": 1, "is_legacy": True},
        {"activation_type": "identity", "k": EXPERTS},
        SWIGLU,
        CLAMPED_SWIGLU,
    ],
    ids=str,
)
def test_moe_matches_onnx_runtime(options):
    check_model(build_moe(**options), "gemm_packed_grouped")


@pytest.mark.parametrize(
    "options",
    [
        {"inner_size": 72, "k": 1},
        {"bits": 8, "has_zero_points": True, "activation_type": "gelu"},
        {"bits": 2, "has_zero_points": True, **SWIGLU},
        {"bits": 2, "block_size": 16, "has_zero_points": True, **SWIGLU},
        {"block_size": 32, "inner_size": 96, "has_zero_points": True, **CLAMPED_SWIGLU},
        {"block_size": 64, "dtype": "f2", **SWIGLU},
        {"has_router_weights": True},
        {"has_router_weights": True, "normalize_routing_weights": 1},
        {"block_size": 32, **SHARED_LAYOUT},
        {"bits": 2, "block_size": 64, "normalize_routing_weights": 1, **SHARED_LAYOUT},
        {"block_size": 32, "has_router_weights": True, **SHARED_LAYOUT},
        {"block_size": 32, "has_router_weights": True, "normalize_routing_weights": 1, **SHARED_LAYOUT},
        {"bits": 3, "block_size": 32, "dtype": "f2", "weights_prepacked": 0, **SWIGLU},
        {"quant_type": "fp4", "block_size": 32, "scale_type": ml_dtypes.float8_e8m0fnu, **SHARED_LAYOUT},
        {"quant_type": "nvfp4", "block_size": 16, "scale_type": ml_dtypes.float8_e4m3fn, **SHARED_LAYOUT},
    ],
    ids=str,
)
def test_quantized_moe_matches_onnx_runtime(options):
    tolerance = 2e-3 if "quant_type" in options else 2e-5  # ONNX Runtime rounds FP4's combined scales to 16 bits.
    check_model(build_quantized_moe(**options), "gemm_quantized_weights_grouped", tolerance)


@pytest.mark.parametrize("bits", [4, 8])
def test_accuracy_level_4_uses_integer_products(bits):
    # A rounding difference in the first product can move an input of the second by one int8 step.
    model = build_quantized_moe(bits, block_size=32, has_zero_points=True, accuracy_level=4, **SWIGLU)
    check_model(model, "gemm_integer_blocks_grouped", tolerance=2e-3)


@pytest.mark.parametrize("build", [build_moe, build_quantized_moe])
def test_unfused_experts_match_onnx_runtime(build):
    proto, calls = build(**SWIGLU)
    with skip_passes("all"):
        compare_with_oracle(proto, calls[2])


@pytest.mark.parametrize("build", [build_moe, build_quantized_moe])
def test_symbolic_hidden_size_and_batched_input_match_onnx_runtime(build):
    proto, calls = build(**SWIGLU)
    proto.graph.input[0].CopyFrom(helper.make_tensor_value_info("x0", TensorProto.FLOAT, ["batch", "length", "hidden"]))
    arrays, runtime = [calls[1][0].reshape(7, 10, HIDDEN), calls[1][1]], nnrt.Runtime(proto.SerializeToString())
    runtime.prepare(freeze=True)
    assert_outputs_close(runtime.execute(arrays), create_onnxruntime_oracle(proto)(arrays))
    with pytest.raises(nnrt.Error):
        runtime.execute([arrays[0][..., :60], arrays[1]])


def test_concatenated_swiglu_matches_interleaved():
    first, second = (generate_normal(*shape) / 8 for shape in get_shapes(40, SWIGLU))
    interleaved, calls = build_model("MoE", first, None, second, k=2, **SWIGLU)
    first = np.concatenate([first[:, ::2], first[:, 1::2]], 1)
    concatenated, _ = build_model("MoE", first, None, second, k=2, **SWIGLU | {"swiglu_fusion": 2})
    results = nnrt.Runtime(concatenated.SerializeToString()).execute(calls[2])
    assert_outputs_close(results, create_onnxruntime_oracle(interleaved)(calls[2]))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"k": 0}, "expected k from 1 to 5"),
        ({"k": 6}, "expected k from 1 to 5"),
        ({"activation_type": "swiglu"}, "swiglu_fusion=0"),
        ({"quant_type": "fp8"}, "quant_type='fp8'"),
        ({"expert_weight_bits": 5}, "expert_weight_bits"),
        ({"expert_weight_bits": 8}, "reshape"),
    ],
)
def test_invalid_or_unsupported_attributes_are_refused(options, message):
    proto, calls = build_quantized_moe(**options)
    with pytest.raises(nnrt.Error, match=message):
        nnrt.Runtime(proto.SerializeToString()).execute(calls[0])
