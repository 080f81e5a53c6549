"""Tests old opsets, and the attribute combinations that the onnx package's conformance cases omit."""

import numpy as np
import pytest
from onnx import TensorProto

import nnrt
from tests.frontends.onnx.comparison import (
    GraphInput,
    build_single_node_model,
    check_node,
    choose_random,
    compare_with_oracle,
    create_onnxruntime_oracle,
    create_reference_oracle,
    generate_ints,
    make_float32,
    parametrize_rngs,
    parse_model,
)
from tests.support import assert_outputs_close, generate_normal

X = generate_normal(2, 3, 4, 5)
INT64_MAX = 2**63 - 1


@pytest.mark.parametrize(
    ("kind", "opset", "constants", "attributes"),
    [
        ("Softmax", 11, [], {}),
        ("LogSoftmax", 9, [], {"axis": 2}),
        ("Hardmax", 11, [], {"axis": -2}),
        ("Clip", 7, [], {"min": -0.5}),
        ("Clip", 11, [None, np.float32(0.5)], {}),
        ("Slice", 9, [], {"starts": [1, -3], "ends": [1000, -1], "axes": [1, 3]}),
        ("Pad", 10, [], {"pads": [0, 0, 1, -1, 0, 1, 0, 2], "value": 1.5}),
        ("Pad", 7, [], {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "mode": "reflect"}),
        ("Unsqueeze", 11, [], {"axes": [-1, 0]}),
        ("Split", 11, [], {"axis": 3, "split": [2, 3], "outputs": 2}),
        ("Split", 13, [], {"axis": 2, "outputs": 2}),
        ("Split", 18, [], {"axis": 3, "num_outputs": 3, "outputs": 3}),
        ("TopK", 9, [], {"k": 2, "axis": 1, "outputs": 2}),
        ("ReduceSum", 11, [], {"axes": [0, -1], "keepdims": 0}),
        ("ReduceLogSumExp", 13, [], {"axes": [1]}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
        ("Upsample", 9, [make_float32(1, 1, 2, 3)], {"mode": "linear"}),
        ("Resize", 10, [make_float32(1, 1, 0.6, 1.7)], {}),
        ("Resize", 10, [make_float32(1, 1, 0.5, 2)], {"mode": "linear"}),
        (
            "Resize",
            11,
            [make_float32(), make_float32(), [2, 3, 7, 3]],
            {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
        ),
        ("Dropout", 7, [], {"ratio": 0.3}),
        ("BatchNormalization", 7, [abs(generate_normal(3, 4, 5, seed=seed)) for seed in range(4)], {"spatial": 0}),
        ("Flatten", 9, [], {"axis": 4}),
        ("MeanVarianceNormalization", 9, [], {}),
        ("Shrink", 9, [], {"bias": 0.25}),
        ("Celu", 12, [], {"alpha": 0.5}),
        ("LayerNormalization", 14, [generate_normal(5), generate_normal(5, seed=1)], {}),
        ("LRN", 13, [], {"size": 3, "alpha": 0.5}),
        ("MaxRoiPool", 7, [make_float32([0, 0, 0, 3, 2], [1, 1, 1, 9, 3])], {"pooled_shape": [2, 2]}),
        ("RoiAlign", 10, [make_float32([0, 0, 3, 2], [1, 1, 4, 3]), [1, 0]], {"output_height": 2, "output_width": 3}),
    ],
)
def test_operator_follows_the_semantics_of_its_opset(kind, opset, constants, attributes):
    check_node(kind, X, *constants, opset=opset, **attributes)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_integer_shrink_does_not_round_attributes(dtype):
    check_node("Shrink", np.arange(-6, 7, dtype=dtype), bias=1.5, lambd=2.5)


@pytest.mark.parametrize(("kind", "gate_count", "state_count"), [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)])
def test_empty_sequence_has_zero_final_state(kind, gate_count, state_count):
    weights, initial = (
        (generate_normal(1, 2 * gate_count, 3), generate_normal(1, 2 * gate_count, 2), None),
        [generate_normal(1, 2, 2)] * state_count,
    )
    check_node(
        kind,
        generate_normal(4, 2, 3),
        *weights,
        GraphInput(np.int32([0, 3])),
        *initial,
        hidden_size=2,
        outputs=1 + state_count,
    )


def test_pad_with_empty_axes_is_identity():
    check_node("Pad", X, np.int64([]), None, np.int64([]))


@pytest.mark.parametrize("opset", [7, 12])
@pytest.mark.parametrize("used_output_count", [1, 5])
def test_batch_normalization_with_five_outputs_runs_in_training_mode(opset, used_output_count):
    parameters = [abs(generate_normal(3, seed=seed)) + 0.5 for seed in range(4)]
    proto, inputs = build_single_node_model("BatchNormalization", X, *parameters, opset=opset, outputs=5, momentum=0.8)
    del proto.graph.output[used_output_count:]
    compare_with_oracle(proto, inputs)


@pytest.mark.parametrize(
    ("kind", "constants", "attributes"),
    [
        ("Affine", [], {"alpha": 2.0, "beta": 1.0}),
        ("Affine", [], {"beta": 1.0}),
        ("Crop", [], {"border": [1, 0, 2, 1]}),
        ("Crop", [], {"border": [2, 1, 0, 0], "scale": [2, 3]}),
        ("DynamicSlice", [GraphInput([1, -3]), GraphInput([1000, -1]), [1, 3]], {}),
        ("ImageScaler", [], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("MeanVarianceNormalization", [], {}),
        ("MeanVarianceNormalization", [], {"across_channels": 1, "normalize_variance": 0}),
        ("ParametricSoftplus", [], {"alpha": 2.0, "beta": 0.5}),
        ("Scale", [], {"scale": 3.0}),
        ("ScaledTanh", [], {"alpha": 2.0, "beta": 0.5}),
        ("ThresholdedRelu", [], {}),
        ("ThresholdedRelu", [], {"alpha": 0.25}),
    ],
)
def test_experimental_operator_matches_onnx_runtime(kind, constants, attributes):
    check_node(kind, X, *constants, opset=7, **attributes)


@pytest.mark.parametrize("attributes", [{"border": [3, 0, 3, 0]}, {"border": [0, 2, 0, 0], "scale": [3, 1]}])
def test_crop_outside_the_image_is_an_error(attributes):
    proto, inputs = build_single_node_model("Crop", X, opset=7, **attributes)
    with pytest.raises(nnrt.InputError):
        nnrt.Runtime(proto.SerializeToString()).execute(inputs)


@pytest.mark.parametrize(
    ("base", "exponent"),
    [
        (np.float16([1000]), make_float32(1.3337)),
        (make_float32(-1), np.int64([2**24 + 1])),
        (make_float32(-1), np.int32([2**24 + 1])),
        (make_float32(1e30), np.float64([1.2345678912])),
        (np.int32([0, -1]), np.int64([2**32, 2**32 + 1])),
        (make_float32(1.5, -2), np.int64([2])),
    ],
)
@pytest.mark.parametrize("wrap", [np.asarray, GraphInput])
def test_pow_keeps_exponent_precision(base, exponent, wrap):
    expected = np.power(base.astype(np.float64), exponent).astype(base.dtype)
    check_node("Pow", base, wrap(exponent), oracle=lambda _: lambda _: [expected], tolerance=0)


@pytest.mark.parametrize("kind", ["LayerNormalization", "RMSNormalization"])
def test_float64_stash_type_prevents_overflow(kind):
    x = make_float32([3e30, -3e30])
    proto, inputs = build_single_node_model(kind, x, make_float32(1, 2), opset=23, stash_type=TensorProto.DOUBLE)
    assert_outputs_close(nnrt.Runtime(proto.SerializeToString()).execute(inputs), [make_float32([1, -2])])


def test_reshape_copies_size_for_data_dependent_zero():
    proto = parse_model("""g (float[1, 6, 4] x, bool[6] mask) => (float[?, ?] y) <int64[1] rest = {-1}> {
        rows = Compress<axis = 1>(x, mask)  count = Shape<start = 1, end = 2>(rows)
        shape = Concat<axis = 0>(count, rest)  y = Reshape(rows, shape) }""")
    compare_with_oracle(proto, *((generate_normal(1, 6, 4), np.arange(6) < count) for count in (2, 0, 5)))


@pytest.mark.parametrize(
    ("kind", "arrays", "invalid_values", "attributes"),
    [
        (
            "MaxUnpool",
            [generate_normal(1, 1, 2), GraphInput([[[0, 3]]])],
            [-1, 4],
            {"kernel_shape": [2], "strides": [2]},
        ),
        ("ReverseSequence", [generate_normal(4, 2), GraphInput([1, 4])], [-1, 5], {}),
        (
            "RNN",
            [
                generate_normal(4, 1, 3),
                generate_normal(1, 2, 3),
                generate_normal(1, 2, 2),
                None,
                GraphInput(np.int32([3])),
            ],
            [-1, 5],
            {"hidden_size": 2},
        ),
        (
            "RotaryEmbedding",
            [generate_normal(1, 2, 2, 4), generate_normal(6, 2), generate_normal(6, 2), GraphInput([[0, 5]])],
            [-1, 6],
            {},
        ),
        ("TensorScatter", [generate_normal(2, 4, 3), generate_normal(2, 1, 3), GraphInput([0, 3])], [-1, 4], {}),
        (
            "TensorScatter",
            [generate_normal(2, 4, 3), generate_normal(2, 1, 3), GraphInput([0, 7])],
            [-1],
            {"mode": "circular"},
        ),
    ],
)
def test_index_that_onnx_runtime_rejects_is_an_error(kind, arrays, invalid_values, attributes):
    proto, inputs = build_single_node_model(kind, *arrays, opset=24, **attributes)
    runtime = compare_with_oracle(proto, inputs)
    for value in invalid_values:
        invalid_indices = inputs[-1].copy()
        invalid_indices.flat[-1] = value
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            create_onnxruntime_oracle(proto)([*inputs[:-1], invalid_indices])
        with pytest.raises(nnrt.ExecutionError):
            runtime.execute([*inputs[:-1], invalid_indices])


def test_hardmax_accepts_empty_axis():
    check_node("Hardmax", np.zeros((0, 3), np.float32), axis=0)


@parametrize_rngs(40)
def test_resize_matches_onnx_runtime(rng):
    mode, x = (
        choose_random(rng, "nearest", "nearest", "linear", "cubic"),
        generate_normal(1, 2, *generate_ints(rng, 2, 9, 2)),
    )
    coordinates = choose_random(
        rng, "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"
    )
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        options["nearest_mode"] = choose_random(rng, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    elif mode == "cubic":
        options |= {"exclude_outside": choose_random(rng, 0, 1), "cubic_coeff_a": choose_random(rng, -0.5, -0.75)}
    wrap_input = choose_random(rng, np.asarray, GraphInput)
    if rng.random() < 0.5:
        check_node("Resize", x, None, wrap_input(make_float32(1, 1, *rng.choice([0.5, 0.7, 1.3, 2, 3], 2))), **options)
    else:
        check_node("Resize", x, None, None, wrap_input([1, 2, *generate_ints(rng, 1, 14, 2)]), **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_integer_resize_matches_onnx_runtime(mode):
    image = np.random.default_rng(0).integers(0, 16, (1, 2, 3, 4)).astype(np.uint8) * 16
    check_node("Resize", image, None, make_float32(1, 1, 2, 2), mode=mode)


def test_slice_with_dynamic_bounds_reuses_one_plan():
    proto, _ = build_single_node_model("Slice", X, GraphInput([0]), GraphInput([0]), [-1], GraphInput([1]))
    bounds = [-INT64_MAX, -7, -5, -2, 0, 3, 5, 9]
    calls = [(X, [start], [end], [step]) for start in bounds for end in bounds for step in (-2, -1, 1, 3)]
    runtime = compare_with_oracle(proto, *calls)
    runtime.prepare(calls[0], freeze=True)
    assert runtime.execute([X, [1], [INT64_MAX], [2]])[0].shape == (2, 3, 4, 2)


def test_reshape_copies_input_size_for_zero():
    proto, _ = build_single_node_model("Reshape", X, GraphInput([0, 0, 0]))
    compare_with_oracle(proto, (X, [0, -1, 5]), (X, [4, 0, -1]), (X[:1], [-1, 0, 0]))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...j", [(2, 1, 3, 4), (5, 4)]),
        ("iij,jkk->", [(3, 3, 2), (2, 4, 4)]),
        ("iii->i", [(3, 3, 3)]),
        ("Ba, c", [(2, 3), (4,)]),
        ("ab,ab,b->a", [(2, 3), (2, 1), (3,)]),
        ("a...,->...", [(2, 3), ()]),
    ],
)
def test_einsum_matches_numpy(equation, shapes):
    def make_numpy_oracle(_):
        return lambda inputs: [np.einsum(equation, *inputs)]

    check_node(
        "Einsum",
        *(GraphInput(generate_normal(*shape, seed=1)) for shape in shapes),
        equation=equation,
        oracle=make_numpy_oracle,
    )


@parametrize_rngs(12)
def test_recurrent_layers_match_onnx_runtime(rng):
    kind, gate_count, state_count = choose_random(rng, ("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2))
    direction = choose_random(rng, "forward", "reverse", "bidirectional")
    count, hidden_size = 1 + (direction == "bidirectional"), 5
    options = {"direction": direction, "hidden_size": hidden_size, "outputs": 1 + state_count}
    if kind != "RNN":
        options["linear_before_reset" if kind == "GRU" else "input_forget"] = choose_random(rng, 0, 1)
    if rng.random() < 0.5:
        names = ["HardSigmoid", "Softsign", "Tanh"][: {"RNN": 1, "GRU": 2, "LSTM": 3}[kind]] * count
        options |= {"activations": names, "activation_alpha": [0.3] * count, "activation_beta": [0.4] * count}
        options["clip"] = 1.5
    optional = [generate_normal(count, 2 * gate_count * hidden_size), GraphInput(np.array([4, 1, 3], np.int32))]
    optional += [GraphInput(generate_normal(count, 3, hidden_size, seed=seed)) for seed in range(state_count)] + [
        generate_normal(count, 3 * hidden_size)
    ] * (state_count - 1)
    weights = (
        generate_normal(count, gate_count * hidden_size, 2),
        generate_normal(count, gate_count * hidden_size, hidden_size) / 2,
    )
    check_node(
        kind,
        generate_normal(4, 3, 2),
        *weights,
        *(choose_random(rng, array, array, None) for array in optional),
        **options,
    )


@pytest.mark.parametrize("sort", [0, 1])
def test_unique_along_axis_matches_onnx_runtime(sort):
    rows = np.random.default_rng(0).integers(0, 2, (3, 20))
    check_node("Unique", rows, axis=1, sorted=sort, outputs=4)


def test_det_handles_zero_pivots():
    matrices = np.stack([generate_normal(4, 4), np.eye(4)[[1, 0, 2, 3]], np.zeros((4, 4))]).astype(np.float32)
    check_node("Det", matrices, oracle=create_reference_oracle)


def _build_phase_model(size):
    return parse_model(f"""g (float[1, n] signal) => (float[1, frames, bins] phase)
        <int64 first = {{0}}, int64 second = {{1}}, int64 size = {{{size}}},
         float zero = {{0}}, float pi = {{3.14159265}}> {{
        parts = STFT(signal, size, "", size)  x = Gather<axis = 3>(parts, first)  y = Gather<axis = 3>(parts, second)
        slope = Div(y, x)  angle = Atan(slope)  above = Add(angle, pi)  below = Sub(angle, pi)
        is_above = Greater(y, zero)  turned = Where(is_above, above, below)
        is_left = Less(x, zero)  phase = Where(is_left, turned, angle) }}""")


def test_exported_atan2_is_correct_for_zero_and_real_bins():
    frames = np.stack([generate_normal(15) - 2, np.zeros(15, np.float32)])
    (phase,) = nnrt.Runtime(_build_phase_model(15).SerializeToString()).execute([frames.reshape(1, -1)])
    np.testing.assert_allclose(phase[0], np.angle(np.fft.rfft(frames)), atol=1e-5)


def test_exported_atan2_is_not_rewritten_for_power_of_two_length():
    compare_with_oracle(_build_phase_model(2), [make_float32([-1, -2, 3, 1, 0, 0])])
