"""Compares the lowerings of ONNX Runtime's contrib operators with ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import nnrt
from tests.frontends.onnx.comparison import (
    GraphInput,
    build_single_node_model,
    check_node,
    compare_with_oracle,
    create_onnxruntime_oracle,
    make_float32,
)
from tests.support import generate_normal

X, V = generate_normal(2, 3, 8), generate_normal(8)
IMAGE = generate_normal(1, 3, 5, 5)
RNG = np.random.default_rng(0)
QUANTIZED = RNG.integers(0, 256, (2, 3, 4, 8)).astype(np.uint8)
WEIGHTS = RNG.integers(-64, 64, (8, 6)).astype(np.int8)
SCALES, ZERO_POINTS = abs(generate_normal(6)) / 50, np.zeros(6, np.int8)
X_PARAMS = np.float32(1 / 32), np.uint8(120)
Y_PARAMS = np.float32(0.0437), np.uint8(101)
COSINES, SINES = (function(generate_normal(12, 8)) for function in (np.cos, np.sin))


def _make_case(kind, *arrays, **options):
    return pytest.param(kind, arrays, options, id=kind)


def _generate_bytes(*shape):
    return RNG.integers(0, 256, shape).astype(np.uint8)


@pytest.mark.parametrize(
    ("kind", "arrays", "options"),
    [
        _make_case("Gelu", X),
        _make_case("BiasGelu", X, V),
        _make_case("FastGelu", X, V),
        _make_case("QuickGelu", X),
        _make_case(
            "FusedConv", IMAGE, generate_normal(3, 3, 1, 1), generate_normal(3), GraphInput(IMAGE), activation="Relu"
        ),
        _make_case("FusedConv", IMAGE, generate_normal(4, 3, 2, 2), activation="Clip", activation_params=[0.0, 1.0]),
        _make_case(
            "FusedConv", IMAGE, generate_normal(4, 3, 2, 2), activation="HardSigmoid", activation_params=[0.3, 0.4]
        ),
        _make_case(
            "FusedGemm",
            X[0],
            generate_normal(6, 8),
            generate_normal(6),
            transB=1,
            activation="LeakyRelu",
            activation_alpha=0.2,
        ),
        _make_case(
            "FusedGemm", X[0], generate_normal(8, 6), activation="Selu", activation_alpha=1.5, activation_gamma=2.0
        ),
        _make_case(
            "FusedGemm", X[0], generate_normal(8, 6), activation="ScaledTanh", activation_alpha=1.5, activation_beta=0.2
        ),
        _make_case(
            "FusedGemm",
            X[0],
            generate_normal(8, 6),
            activation="ParametricSoftplus",
            activation_alpha=2.0,
            activation_beta=0.5,
        ),
        _make_case("FusedConv", IMAGE * 3, generate_normal(4, 3, 2, 2), activation="HardSwish"),
        _make_case(
            "GridSample", IMAGE, generate_normal(1, 2, 4, 2), mode="bicubic", padding_mode="reflection", align_corners=1
        ),
        _make_case("GridSample", IMAGE, generate_normal(1, 2, 4, 2), mode="nearest"),
        _make_case("GridSample", IMAGE, generate_normal(1, 2, 4, 2), mode="bilinear"),
        _make_case("QuantizeLinear", X, make_float32(0.1, 0.02, 0.3), np.int8([1, -2, 3]), axis=1),
        _make_case("DequantizeLinear", QUANTIZED, make_float32(0.1, 0.02, 0.3), np.uint8([1, 2, 3])),
        _make_case("QGemm", QUANTIZED[0, 0], *X_PARAMS, WEIGHTS, SCALES, ZERO_POINTS, None, Y_PARAMS[0]),
        _make_case("QLinearAveragePool", QUANTIZED, *X_PARAMS, *Y_PARAMS, kernel_shape=[2, 3], channels_last=1),
        *(
            _make_case(
                "QLinearAveragePool", QUANTIZED, *X_PARAMS, *Y_PARAMS, kernel_shape=[3, 3], strides=[2, 2], **options
            )
            for options in (
                {"ceil_mode": 1},
                {"ceil_mode": 1, "count_include_pad": 1},
                {"pads": [1, 1, 1, 1], "ceil_mode": 1, "count_include_pad": 1},
                {"auto_pad": "SAME_LOWER"},
            )
        ),
        _make_case(
            "GatherBlockQuantized",
            _generate_bytes(5, 24),
            GraphInput([[1, 5], [-6, -5]]),
            generate_normal(5, 3),
            block_size=16,
        ),
        _make_case(
            "GatherBlockQuantized", _generate_bytes(5, 16), GraphInput(7), generate_normal(5, 1), block_size=16, bits=8
        ),
        *(
            _make_case(
                "MatMulNBits",
                generate_normal(2, 48),
                _generate_bytes(6, 3, 8),
                generate_normal(18),
                zero_points,
                RNG.permutation(48).astype(np.int32) // 16,
                generate_normal(6),
                K=48,
                N=6,
                block_size=16,
                accuracy_level=1,
            )
            for zero_points in (None, generate_normal(18) + 8)
        ),
        _make_case(
            "RotaryEmbedding",
            generate_normal(2, 3, 32),
            GraphInput([4]),
            COSINES,
            SINES,
            num_heads=2,
            rotary_embedding_dim=8,
        ),
        _make_case(
            "RotaryEmbedding",
            generate_normal(1, 14, 16),
            GraphInput([np.arange(14) % 7]),
            COSINES,
            SINES,
            is_packed_batching=1,
            scale=2.0,
        ),
        _make_case("TransposeMatMul", X, generate_normal(2, 3, 5), transA=1),
        _make_case("GridSample", IMAGE, generate_normal(1, 2, 4, 2), padding_mode="border"),
        _make_case("FusedMatMul", X, GraphInput(generate_normal(2, 5, 8)), transB=1, alpha=0.5),
        _make_case("FusedMatMul", X, generate_normal(3, 2, 5), transA=1, transBatchA=1),
        _make_case("SkipLayerNormalization", X, GraphInput(X**2), V, -V, V**2, outputs=["y", "", "", "sum"]),
        _make_case(
            "SkipSimplifiedLayerNormalization", X, GraphInput(X**2), V, -V, epsilon=0.1, outputs=["y", "", "", "sum"]
        ),
        _make_case(
            "EmbedLayerNormalization",
            np.int32([[3, 0, 2]]),
            np.int32([[0, 1, 1]]),
            generate_normal(4, 8),
            generate_normal(5, 8),
            generate_normal(2, 8),
            V,
            -V,
            GraphInput(np.int32([[1, 1, 0]])),
            outputs=2,
        ),
        _make_case("DynamicQuantizeMatMul", X, WEIGHTS, SCALES, ZERO_POINTS + 3, generate_normal(6)),
        _make_case("MatMulIntegerToFloat", QUANTIZED, WEIGHTS, X_PARAMS[0], SCALES, X_PARAMS[1], ZERO_POINTS),
        _make_case(
            "MatMulNBits",
            generate_normal(2, 40),
            _generate_bytes(6, 3, 8),
            generate_normal(18),
            K=40,
            N=6,
            bits=4,
            block_size=16,
        ),
        _make_case(
            "MatMulNBits",
            generate_normal(2, 48),
            _generate_bytes(6, 3, 8),
            generate_normal(18),
            _generate_bytes(12),
            K=48,
            N=6,
            bits=4,
            block_size=16,
        ),
        _make_case(
            "MatMulBnb4",
            generate_normal(2, 7),
            _generate_bytes(18),
            generate_normal(3),
            K=7,
            N=5,
            block_size=16,
            quant_type=0,
        ),
        _make_case(
            "MatMulBnb4",
            generate_normal(2, 32),
            _generate_bytes(96),
            generate_normal(12),
            K=32,
            N=6,
            block_size=16,
            quant_type=1,
        ),
        _make_case(
            "GatherBlockQuantized",
            _generate_bytes(5, 24),
            GraphInput([[4, -2], [0, 4]]),
            generate_normal(5, 3),
            block_size=16,
        ),
        _make_case(
            "GatherBlockQuantized",
            _generate_bytes(5, 24),
            GraphInput([3, 1]),
            generate_normal(5, 3),
            _generate_bytes(5, 2),
            block_size=16,
        ),
        _make_case(
            "GatherBlockQuantized",
            _generate_bytes(5, 20),
            GraphInput(2),
            generate_normal(5, 2),
            _generate_bytes(5, 2),
            block_size=16,
            bits=8,
        ),
        _make_case(
            "QLinearWhere",
            QUANTIZED[0] > 99,
            QUANTIZED,
            *X_PARAMS,
            QUANTIZED[1],
            np.float32(0.01),
            np.uint8(3),
            *Y_PARAMS,
        ),
        _make_case(
            "QAttention",
            QUANTIZED[0],
            RNG.integers(-64, 64, (8, 24)).astype(np.int8),
            generate_normal(24),
            X_PARAMS[0],
            abs(generate_normal(24)) / 200,
            GraphInput(np.int32([4, 2, 3])),
            X_PARAMS[1],
            np.zeros(24, np.int8),
            num_heads=2,
        ),
        _make_case(
            "QEmbedLayerNormalization",
            np.int32([[3, 0, 2]]),
            np.int32([[0, 1, 1]]),
            *(_generate_bytes(*shape) for shape in [(4, 8), (5, 8), (2, 8), (8,), (8,)]),
            GraphInput(np.int32([[1, 1, 0]])),
            *make_float32(0.01, 0.02, 0.03, 0.004, 0.005),
            *np.uint8([128, 100, 90, 3, 120]),
            epsilon=1e-5,
            outputs=2,
        ),
        _make_case(
            "QGemm",
            QUANTIZED[0, 0],
            *X_PARAMS,
            WEIGHTS.T,
            SCALES,
            ZERO_POINTS,
            np.arange(6, dtype=np.int32) * 99,
            transB=1,
        ),
        _make_case("QGemm", QUANTIZED[0, 0], *X_PARAMS, WEIGHTS, SCALES, ZERO_POINTS, None, *Y_PARAMS, alpha=0.5),
        _make_case("QLinearAdd", QUANTIZED, *X_PARAMS, QUANTIZED[0], np.float32(0.01), np.uint8(3), *Y_PARAMS),
        _make_case(
            "QLinearConcat",
            *Y_PARAMS,
            QUANTIZED,
            *X_PARAMS,
            GraphInput(QUANTIZED),
            np.float32(0.01),
            np.uint8(3),
            axis=1,
        ),
        _make_case("QLinearMul", QUANTIZED, *X_PARAMS, QUANTIZED[0], *X_PARAMS, *Y_PARAMS),
        _make_case("QLinearSigmoid", QUANTIZED, *X_PARAMS, *Y_PARAMS),
        _make_case("QLinearLeakyRelu", QUANTIZED, *X_PARAMS, *Y_PARAMS, alpha=0.3),
        _make_case("QLinearGlobalAveragePool", QUANTIZED, *X_PARAMS, *Y_PARAMS, channels_last=1),
        _make_case("QLinearAveragePool", QUANTIZED, *X_PARAMS, *Y_PARAMS, kernel_shape=[2, 3]),
        _make_case("RotaryEmbedding", generate_normal(2, 3, 32), GraphInput([[0, 1, 2], [5, 6, 9]]), COSINES, SINES),
        _make_case(
            "RotaryEmbedding",
            generate_normal(2, 2, 3, 24),
            GraphInput([4]),
            COSINES,
            SINES,
            interleaved=1,
            num_heads=2,
            rotary_embedding_dim=16,
        ),
        _make_case(
            "Attention", X, generate_normal(8, 24), generate_normal(24), GraphInput(np.int32([3, 2])), num_heads=2
        ),
        _make_case(
            "Attention",
            X,
            generate_normal(8, 24),
            generate_normal(24),
            None,
            GraphInput(generate_normal(2, 2, 2, 5, 4)),
            num_heads=2,
            unidirectional=1,
            outputs=2,
        ),
        _make_case(
            "MultiHeadAttention",
            X,
            GraphInput(generate_normal(2, 4, 8)),
            GraphInput(generate_normal(2, 4, 6)),
            generate_normal(22),
            GraphInput(np.int32([[1, 1, 0, 1], [1, 0, 0, 0]])),
            generate_normal(1, 2, 3, 4),
            num_heads=2,
        ),
        _make_case(
            "MultiHeadAttention",
            X,
            GraphInput(-X),
            GraphInput(X**2),
            None,
            None,
            None,
            *[GraphInput(generate_normal(2, 2, 5, 4))] * 2,
            num_heads=2,
            unidirectional=1,
            outputs=3,
        ),
    ],
)
def test_operator_matches_onnx_runtime(kind, arrays, options):
    check_node(f"com.microsoft.{kind}", *arrays, **options)


@pytest.mark.parametrize(("direction", "per_row"), [("forward", False), ("bidirectional", True)])
def test_dynamic_lstm_quantizes_input_and_hidden_states(direction, per_row):
    count, rng = 1 + (direction == "bidirectional"), np.random.default_rng(0)
    w, r = (rng.integers(-64, 64, (count, depth, 20)).astype(np.int8) for depth in (6, 5))
    shape = (count, 20) if per_row else (count,)
    scales, zero_points = rng.uniform(0.005, 0.02, (2, *shape)).astype(np.float32), np.zeros(shape, np.int8)
    arrays = (
        generate_normal(4, 2, 6),
        w,
        r,
        generate_normal(count, 40),
        None,
        GraphInput(generate_normal(count, 2, 5)),
        None,
        None,
    )
    options = {"hidden_size": 5, "direction": direction, "outputs": 3}
    check_node("com.microsoft.DynamicQuantizeLSTM", *arrays, scales[0], zero_points, scales[1], zero_points, **options)


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 2), (1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_gather_from_4_bit_table_matches_onnx_runtime(dtype, gather_axis, quantize_axis):
    shape, rng = [3, 40, 32], np.random.default_rng(0)
    table = rng.integers(0, 16, shape).astype(getattr(ml_dtypes, dtype))
    shape[quantize_axis] = -(-shape[quantize_axis] // 16)
    zero_points = rng.integers(0, 16, shape).astype(table.dtype)
    options = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    proto, _ = build_single_node_model(
        "com.microsoft.GatherBlockQuantized", [[2, -1]], table, generate_normal(*shape), zero_points, **options
    )
    proto.graph.node[0].input[:2] = "x1", "x0"
    compare_with_oracle(proto, [[[2, -1]]], [[[0], [1]]], [[[40], [-41]]])


@pytest.mark.parametrize(
    ("kind", "arrays", "options"),
    [
        _make_case("FusedGemm", X[0], generate_normal(8, 6), activation="Transpose"),
        _make_case("FusedGemm", X[0], generate_normal(8, 6), activation="Unheard"),
        _make_case("QLinearSoftmax", QUANTIZED, *X_PARAMS, *Y_PARAMS, opset=13),
    ],
)
def test_invalid_activation_or_opset_attribute_is_rejected(kind, arrays, options):
    proto, inputs = build_single_node_model(f"com.microsoft.{kind}", *arrays, **options)
    if kind == "QLinearSoftmax":
        proto.graph.node[0].attribute.append(helper.make_attribute("opset", -1))
    with pytest.raises(nnrt.Error, match=r"not an activation|has no Softmax"):
        nnrt.Runtime(proto.SerializeToString()).execute(inputs)


@pytest.mark.parametrize(("softmax_opset", "axis"), [(11, 1), (13, 1), (13, -1)])
def test_quantized_softmax_follows_its_opset_attribute(softmax_opset, axis):
    proto, inputs = build_single_node_model(
        "com.microsoft.QLinearSoftmax", QUANTIZED, *X_PARAMS, np.float32(1 / 256), np.uint8(0), axis=axis
    )
    proto.graph.node[0].attribute.append(helper.make_attribute("opset", softmax_opset))
    (actual,), (expected,) = (
        nnrt.Runtime(proto.SerializeToString()).execute(inputs),
        create_onnxruntime_oracle(proto)(inputs),
    )
    np.testing.assert_allclose(actual.astype(int), expected, atol=1)


def test_matmul_n_bits_applies_packed_zero_points_with_group_indices():
    """ONNX Runtime's CPU kernel ignores packed zero points with `g_idx`, so it is given the same values as floats."""
    zero_points, group_indices = _generate_bytes(6, 2), np.arange(64, dtype=np.int32) % 4
    unpacked = np.float32(np.stack([zero_points & 15, zero_points >> 4], -1))
    arrays, options = (
        (generate_normal(2, 64), _generate_bytes(6, 4, 8), generate_normal(24)),
        {"K": 64, "N": 6, "block_size": 16},
    )
    proto, inputs = build_single_node_model(
        "com.microsoft.MatMulNBits", *arrays, zero_points.ravel(), group_indices, **options
    )
    peer_proto, _ = build_single_node_model(
        "com.microsoft.MatMulNBits", *arrays, unpacked.ravel(), group_indices, **options
    )
    compare_with_oracle(proto, inputs, oracle=lambda _: create_onnxruntime_oracle(peer_proto))


def test_matmul_bnb4_without_transposition():
    """ONNX Runtime's CPU kernel transposes even for transB=0, so it only dequantizes the weights here."""
    weights, options = (_generate_bytes(18), generate_normal(3)), {"K": 7, "N": 5, "block_size": 16, "quant_type": 1}
    peer_proto, identity = build_single_node_model(
        "com.microsoft.MatMulBnb4", np.eye(7, dtype=np.float32), *weights, **options
    )
    (transposed,) = create_onnxruntime_oracle(peer_proto)(identity)
    proto, inputs = build_single_node_model(
        "com.microsoft.MatMulBnb4", generate_normal(2, 5), *weights, transB=0, training_mode=1, **options
    )
    compare_with_oracle(proto, inputs, oracle=lambda _: lambda arrays: [arrays[0] @ transposed.T])


def test_quantized_concat_rejects_missing_zero_point():
    proto, inputs = build_single_node_model(
        "com.microsoft.QLinearConcat", *Y_PARAMS, QUANTIZED, *X_PARAMS, QUANTIZED, Y_PARAMS[0], axis=0
    )
    with pytest.raises(nnrt.ModelError, match="needs a scale and a zero point"):
        nnrt.Runtime(proto.SerializeToString()).execute(inputs)


def test_simplified_layer_normalization_matches_onnx_runtime():
    check_node("SimplifiedLayerNormalization", X, V, epsilon=0.1)


def test_simplified_layer_normalization_returns_inverse_deviation():
    check_node("SimplifiedLayerNormalization", X, V, epsilon=0.1, outputs=2)
    check_node("SimplifiedLayerNormalization", X, X[0], axis=1, stash_type=1, outputs=2)


@pytest.mark.parametrize("kind", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_normalization_returns_statistics(kind):
    check_node(f"com.microsoft.{kind}", X, GraphInput(X[:1] ** 2), V, outputs=4)


@pytest.mark.parametrize("input_index", [0, 1, 8], ids=["input_ids", "segment_ids", "position_ids"])
def test_embed_layer_normalization_rejects_negative_index(input_index):
    token_ids, segment_ids, position_ids = (GraphInput(np.int32([[1, 0, 1]])) for _ in range(3))
    arrays = [
        token_ids,
        segment_ids,
        generate_normal(4, 8),
        generate_normal(5, 8),
        generate_normal(2, 8),
        V,
        -V,
        None,
        position_ids,
    ]
    check_node("com.microsoft.EmbedLayerNormalization", *arrays, outputs=3, mask_index_type=1)
    arrays[input_index] = GraphInput(np.int32([[1, 0, -1]]))
    assert_both_reject("com.microsoft.EmbedLayerNormalization", *arrays, outputs=3)


@pytest.mark.parametrize("position_ids", [[[0, 1, -1]], [-1], [10], [[0]]])
def test_rotary_embedding_rejects_invalid_positions(position_ids):
    assert_both_reject(
        "com.microsoft.RotaryEmbedding", generate_normal(1, 3, 32), GraphInput(position_ids), COSINES, SINES
    )


def assert_both_reject(kind, *arrays, **options):
    proto, inputs = build_single_node_model(kind, *arrays, **options)
    with pytest.raises(InvalidArgument):
        create_onnxruntime_oracle(proto)(inputs)
    with pytest.raises((nnrt.ExecutionError, nnrt.InputError, nnrt.ModelError)):
        nnrt.Runtime(proto.SerializeToString()).execute(inputs)
