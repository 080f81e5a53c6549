from copy import replace

import numpy as np
import pytest

import nnrt
from nnrt.nnapi import OperandType, OperationType
from tests.frontends.nnapi.cases import CASES, generate_normal, softmax
from tests.frontends.nnapi.models import OperandValue, build_model, make_case, make_quantized

parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind)


def assert_expected_outputs(case, outputs):
    for actual, expected in zip(outputs, case.outputs, strict=True):
        assert actual.shape == np.shape(expected.data)
        if expected.scale:
            assert actual.dtype == expected.data.dtype
            np.testing.assert_allclose(actual.astype(int), expected.data, rtol=0, atol=max(case.tolerance, 1))
        else:
            np.testing.assert_allclose(actual, expected.data, rtol=case.tolerance, atol=case.tolerance)


def test_cases_cover_every_operation():
    assert (len(OperationType), len(OperandType)) == (106, 16)
    assert {case.kind for case in CASES} | {"IF", "WHILE"} == set(OperationType.__members__)


@parametrize_cases
def test_operation_matches_reference_with_unknown_output_ranks(case):
    assert_expected_outputs(case, case.compute_outputs())


@parametrize_cases
def test_operation_matches_reference_with_constant_weights(case):
    assert_expected_outputs(case, case.compute_outputs(input_indexes=[0], unknown_output_ranks=False))


@parametrize_cases
def test_operation_matches_reference_with_symbolic_sizes(case):
    runtime = nnrt.Runtime(
        case.create_builder(case.get_tensor_indexes(), unknown_output_ranks=True, symbolic_sizes=True).finish()
    )
    arrays = [case.inputs[index].data for index in case.get_tensor_indexes()]
    runtime.prepare(arrays)
    assert_expected_outputs(case, runtime.execute(arrays))


@pytest.mark.parametrize("case", CASES[::3], ids=lambda case: case.kind)
def test_operation_matches_reference_with_all_operands_as_model_inputs(case):
    assert_expected_outputs(case, case.compute_outputs(input_indexes=range(len(case.inputs))))


def test_runtime_respecializes_on_changed_and_omitted_parameters():
    inputs = [("TENSOR_FLOAT32", ()), ("TENSOR_INT32", (0,))]
    model = build_model(inputs, lambda add_operation, *operands: add_operation("TRANSPOSE", operands, inputs[0]))
    assert [spec.optional for spec in model.inputs] == [False, True]
    runtime, x = nnrt.Runtime(model), generate_normal(2, 3, 4)
    for axes in ([1, 0, 2], None, [2, 0, 1], [1, 0, 2]):
        np.testing.assert_array_equal(runtime.execute([x, axes])[0], x.transpose(axes))
    with pytest.raises(nnrt.InputError):
        runtime.execute([None, [0]])


def test_zero_sized_tensors_propagate_through_detection_operations():
    def build_detector(add_operation, scores):
        unknown, indices = ("TENSOR_FLOAT32", ()), ("TENSOR_INT32", ())
        operands = [scores, np.array([[0.0, 0, 1, 1] * 2]), [0], 0.5, -1, 0, 0.5, 1.0, 0.1]
        _, boxes, _, batches = add_operation("BOX_WITH_NMS_LIMIT", operands, unknown, unknown, indices, indices)
        crops = add_operation(
            "ROI_ALIGN", [np.ones((1, 2, 2, 3)), boxes, batches, 2, 2, 1.0, 1.0, 0, 0, False], unknown
        )
        return add_operation("CONV_2D", [crops, np.ones((5, 1, 1, 3)), np.ones(5), 1, 1, 1, 0], unknown)

    runtime = nnrt.Runtime(build_model([("TENSOR_FLOAT32", (1, 2))], build_detector))
    for score, count in ((0.1, 0), (0.9, 1), (0.2, 0)):
        np.testing.assert_allclose(runtime.execute([[[0, score]]])[0], np.full((count, 2, 2, 5), 4.0), rtol=1e-6)


def test_multinomial_samples_follow_the_logits_and_depend_only_on_the_seeds():
    logits = generate_normal(2, 5)
    samples = [
        make_case("RANDOM_MULTINOMIAL", [logits, 4000, seeds], [[0]]).compute_outputs()[0]
        for seeds in ([3, 4], [3, 4], [4, 3])
    ]
    np.testing.assert_array_equal(samples[0], samples[1])
    assert (samples[0] != samples[2]).mean() > 0.3
    np.testing.assert_allclose([np.bincount(row, minlength=5) / 4000 for row in samples[0]], softmax(logits), atol=0.03)


X, IMAGE = generate_normal(2, 3), generate_normal(1, 4, 4, 2)
INVALID_VALUES = [
    ("GATHER", [X, 0, [-1]], "index -1"),
    ("EMBEDDING_LOOKUP", [[2], X], "index 2"),
    ("ADD", [X, X, 4], "fuse"),
    ("ADD", [X, X.T, 0], "broadcast"),
    ("RESHAPE", [X, [4, -1]], "reshape"),
    ("PAD", [X, [[0, -1], [0, 0]]], "negative"),
    ("MIRROR_PAD", [X, [[2, 0], [0, 0]], 0], "mirror"),
    ("SLICE", [X, [1, 0], [2, 1]], "out of range"),
    ("STRIDED_SLICE", [X, [0, 0], [2, 3], [1, 1], 0, 0, 1], "squeeze"),
    ("SPLIT", [X, 0, 2], "split count"),
    ("SOFTMAX", [X, 0.0], "positive"),
    ("CHANNEL_SHUFFLE", [X, 2, 1], "groups"),
    ("MAX_POOL_2D", [IMAGE, 3, 1, 1, 2, 2, 0], "padding"),
    ("MAX_POOL_2D", [IMAGE, 2, 0, 0, 0, 1, 1, 2, 2, 0], "less than window size"),
    ("CONV_2D", [IMAGE, IMAGE, generate_normal(1), 1, 0, 1, 0], "positive"),
    ("DEPTHWISE_CONV_2D", [IMAGE, IMAGE, generate_normal(2), 1, 1, 1, 2, 0], "multiplier"),
    ("TRANSPOSE_CONV_2D", [IMAGE, IMAGE, generate_normal(1), [1, 9, 9, 1], 1, 2, 2, 0, False], "size 9"),
    ("RESIZE_BILINEAR", [IMAGE, 2, 2, False, True, True], "both"),
    ("RESIZE_BILINEAR", [IMAGE, 0, 2], "resize"),
    ("ROI_POOLING", [IMAGE, np.array([[0.0, 0, 5, 1]]), [0], 1, 1, 1.0, 1.0, False], "inside"),
    ("ROI_POOLING", [IMAGE, np.array([[2.0, 0, 1, 1]]), [0], 1, 1, 1.0, 1.0, False], "ordered"),
    ("ROI_POOLING", [IMAGE, np.array([[0.0, 0, 1, 1]]), [1], 1, 1, 1.0, 1.0, False], "index 1"),
]


@pytest.mark.parametrize(
    ("kind", "inputs", "cause"), INVALID_VALUES, ids=[f"{kind}-{cause}" for kind, _, cause in INVALID_VALUES]
)
def test_invalid_parameter_values_raise(kind, inputs, cause):
    case = make_case(kind, inputs, X)
    with pytest.raises((nnrt.ModelError, nnrt.ExecutionError), match=rf"operation 0 \({kind}\).*{cause}"):
        case.compute_outputs()


def test_integer_types_reject_invalid_pad_values_and_activations():
    x = make_quantized(X, 0.1)
    with pytest.raises(nnrt.ModelError, match="256 is out of range for uint8"):
        make_case("PAD_V2", [x, [[1, 1], [1, 1]], 256], x).compute_outputs()
    with pytest.raises(nnrt.ModelError, match="must be NONE"):
        make_case("ADD", [[1], [2], 1], [3]).compute_outputs()


def test_lstm_rejects_a_partially_omitted_input_gate():
    case = next(case for case in CASES if case.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM")
    with pytest.raises(nnrt.ModelError, match="recurrent_input cannot be omitted"):
        replace(
            case, inputs=[*case.inputs[:5], OperandValue("TENSOR_FLOAT32", None), *case.inputs[6:]]
        ).compute_outputs()


def test_declared_shape_must_match_inferred_shape():
    with pytest.raises(nnrt.ModelError, match=r"operand 2 is declared with shape \(2, 3\), but has \(3, 2\)"):
        make_case("TRANSPOSE", [X, [1, 0]], X).compute_outputs(input_indexes=[0], unknown_output_ranks=False)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cast_from_float_saturates(dtype):
    x = np.array([-np.inf, -1.5, 300.5, np.inf, np.nan], dtype)
    assert make_case("CAST", [x], [0] * 5).compute_outputs()[0].tolist() == [-(2**31), -1, 300, 2**31 - 1, 0]
    assert make_case("CAST", [x], make_quantized(np.zeros(5), 1.0)).compute_outputs()[0].tolist() == [0, 0, 255, 255, 0]
