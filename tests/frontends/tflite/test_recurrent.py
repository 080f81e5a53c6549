import numpy as np
import pytest

from tests.frontends.tflite.comparison import RandomValues, assert_matches_litert, make_quantized_output
from tests.frontends.tflite.writer import Tensor, apply_operator, make_constant, make_input, make_variable

BATCH, STEPS, FEATURES, UNITS = 2, 5, 7, 8
TANH = 4
FEATURE_SETS = ["", "cifg", "peephole", "projection", "norm", "cifg peephole projection norm"]


def make_sequence(values, time_major, dtype="float32"):
    return values.make_input((STEPS, BATCH, FEATURES) if time_major else (BATCH, STEPS, FEATURES), dtype, -1, 1)


def make_lstm_operands(values, features, dtype="float32", is_integer=False):
    """Return the 17 weights and biases, the four layer-normalization scales, and the output size."""
    output_size = 4 if "projection" in features and not (is_integer and "peephole" in features) else UNITS

    def make_per_gate(make, count=4, is_present=True):
        return [make() if is_present and (gate or "cifg" not in features) else None for gate in range(count)]

    def make_bias(size=UNITS):
        return (
            make_constant(values.make_array(size, "int32", -3000, 3000), 1.0)
            if is_integer
            else values.make_weights((size,))
        )

    norm_dtype = "int16" if is_integer else "float32"
    operands = [
        *make_per_gate(lambda: values.make_weights((UNITS, FEATURES), dtype)),
        *make_per_gate(lambda: values.make_weights((UNITS, output_size), dtype)),
        *make_per_gate(
            lambda: values.make_weights((UNITS,), "int16" if is_integer else dtype), 3, "peephole" in features
        ),
        *make_per_gate(make_bias),
        *(
            [values.make_weights((output_size, UNITS), dtype), make_bias(output_size)]
            if "projection" in features
            else [None, None]
        ),
    ]
    return (
        operands,
        make_per_gate(lambda: values.make_weights((UNITS,), norm_dtype), is_present="norm" in features),
        output_size,
    )


def make_lstm_states(output_size):
    return make_variable((BATCH, output_size)), make_variable((BATCH, UNITS))


def make_lstm_input(values, kind, dtype="float32"):
    """Return the operator name for a `kind` of LSTM, its input and its options."""
    if kind == "cell":
        return "LSTM", values.make_input((BATCH, FEATURES), dtype, -1, 1), {}
    time_major = kind == "time major"
    return "UNIDIRECTIONAL_SEQUENCE_LSTM", make_sequence(values, time_major, dtype), {"time_major": time_major}


parametrize_lstm_kind = pytest.mark.parametrize("kind", ["cell", "time major", "batch major"])


@parametrize_lstm_kind
@pytest.mark.parametrize("features", FEATURE_SETS)
def test_lstm_matches_litert(values, kind, features):
    operator, x, options = make_lstm_input(values, kind)
    operands, norms, output_size = make_lstm_operands(values, features)
    options |= {"fused_activation_function": 3 if features == "cifg" else TANH, "cell_clip": 0.9, "proj_clip": 0.8}
    assert_matches_litert(
        apply_operator(operator, x, *operands, *make_lstm_states(output_size), *norms, **options),
        calls=3,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("features", ["", "peephole projection"])
def test_lstm_with_dynamic_range_weights_matches_litert(values, features):
    operator, x, options = make_lstm_input(values, "batch major")
    operands, _, output_size = make_lstm_operands(values, features, "int8")
    result = apply_operator(
        operator, x, *operands, *make_lstm_states(output_size), fused_activation_function=TANH, **options
    )
    assert_matches_litert(result, tolerance=0.03)


def test_lstm_with_diagonal_recurrent_weights_matches_litert(values):
    operator, x, options = make_lstm_input(values, "time major")
    operands, _, output_size = make_lstm_operands(values, "")
    operands[4:8] = [values.make_weights((UNITS,)) for _ in range(4)]
    options |= {"fused_activation_function": TANH, "diagonal_recurrent_tensors": True}
    assert_matches_litert(apply_operator(operator, x, *operands, *make_lstm_states(output_size), **options))


@parametrize_lstm_kind
@pytest.mark.parametrize("features", FEATURE_SETS)
def test_integer_lstm_is_exact(kind, features):
    values = RandomValues(len(features))
    operator, x, options = make_lstm_input(values, kind, "int8")
    operands, norms, output_size = make_lstm_operands(values, features, "int8", is_integer=True)
    out = make_quantized_output("int8", 1.5 if "projection" in features else 1)
    hidden = make_variable((BATCH, output_size), "int8", out.scale, out.zero_point)
    cell = make_variable((BATCH, UNITS), "int16", 2.0 ** (-15 + len(features) % 7))
    intermediates = [
        *(Tensor("int16", (), 0.0003 + gate * 1e-4) for gate in range(4)),
        make_quantized_output("int8", 1),
    ]
    options |= {"fused_activation_function": TANH, "cell_clip": 1.7, "proj_clip": 0.8, "intermediates": intermediates}
    assert_matches_litert(apply_operator(operator, x, *operands, hidden, cell, *norms, out=out, **options), calls=4)


def test_basic_lstm_matches_litert(values):
    x, hidden, cell = (
        values.make_input((BATCH, FEATURES)),
        values.make_input((BATCH, UNITS)),
        values.make_input((BATCH, UNITS)),
    )
    weights, bias = values.make_weights((4 * UNITS, FEATURES + UNITS)), values.make_weights((4 * UNITS,))
    options = {"kernel_type": 1, "fused_activation_function": TANH}
    assert_matches_litert(apply_operator("LSTM", x, hidden, weights, bias, cell, out=["float32"] * 4, **options)[:2])


def test_basic_integer_lstm_is_exact(values):
    x, hidden = (make_input(values.make_array((40, size), "uint8", 0, 255), 1 / 128, 128) for size in (FEATURES, UNITS))
    cell = make_input(values.make_array((40, UNITS), "int16", -12000, 12000), 2.0**-11)
    # At this scale the products need no shift, which LiteRT rounds differently from one processor to the next.
    weights = values.make_weights((4 * UNITS, FEATURES + UNITS), "uint8", max_abs=2.3)
    bias = make_constant(values.make_array(4 * UNITS, "int32", -9000, 9000), weights.scale / 128)
    out = [Tensor(dtype, (), *rest) for dtype, *rest in [("uint8", 1 / 128, 128), ("int16", 2.0**-11)] * 2]
    results = apply_operator(
        "LSTM", x, hidden, weights, bias, cell, out=out, kernel_type=1, fused_activation_function=TANH
    )
    assert_matches_litert(results[:2])


# In batch-major layout, LiteRT's LSTM misindexes its states if it merges outputs, and its RNN ignores a backward input.
parametrize_bidirectional = pytest.mark.parametrize(
    "time_major, merge, auxiliary", [(False, False, "weighted"), (True, True, None), (True, False, "backward input")]
)


def make_auxiliary_inputs(values, auxiliary, time_major, count):
    x = make_sequence(values, time_major) if auxiliary else None
    return [x, *(values.make_weights((UNITS, FEATURES)) if auxiliary == "weighted" else None for _ in range(count))]


@parametrize_bidirectional
@pytest.mark.parametrize("features", ["", "peephole projection"])
def test_bidirectional_lstm_matches_litert(values, features, time_major, merge, auxiliary):
    (forward, _, output_size), (backward, _, _) = (make_lstm_operands(values, features) for _ in range(2))
    inputs = [
        make_sequence(values, time_major),
        *forward,
        *backward,
        *make_lstm_states(output_size),
        *make_lstm_states(output_size),
    ]
    inputs += make_auxiliary_inputs(values, auxiliary, time_major, 8)
    options = {"fused_activation_function": TANH, "time_major": time_major, "merge_outputs": merge}
    assert_matches_litert(
        apply_operator("BIDIRECTIONAL_SEQUENCE_LSTM", *inputs, out=["float32"] * (2 - merge), **options), calls=2
    )


def make_rnn_operands(values, dtype="float32"):
    weights = [values.make_weights((UNITS, size), dtype, max_abs=0.5) for size in (FEATURES, UNITS)]
    return [*weights, values.make_weights((UNITS,)), make_variable((BATCH, UNITS))]


@pytest.mark.parametrize("activation", [0, 1, TANH])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("int8", 0.05)])
def test_rnn_matches_litert(values, activation, dtype, tolerance):
    x = values.make_input((BATCH, FEATURES))
    cell = apply_operator("RNN", x, *make_rnn_operands(values, dtype), fused_activation_function=activation)
    assert_matches_litert(cell, calls=3, tolerance=tolerance)


@pytest.mark.parametrize("time_major", [False, True])
def test_sequence_rnn_matches_litert(values, time_major):
    inputs = make_sequence(values, time_major), *make_rnn_operands(values)
    assert_matches_litert(
        apply_operator("UNIDIRECTIONAL_SEQUENCE_RNN", *inputs, time_major=time_major, fused_activation_function=1),
        calls=2,
    )


@parametrize_bidirectional
def test_bidirectional_rnn_matches_litert(values, time_major, merge, auxiliary):
    inputs = [make_sequence(values, time_major), *make_rnn_operands(values), *make_rnn_operands(values)]
    inputs += make_auxiliary_inputs(values, auxiliary, time_major, 2)
    options = {"fused_activation_function": TANH, "time_major": time_major, "merge_outputs": merge}
    assert_matches_litert(
        apply_operator("BIDIRECTIONAL_SEQUENCE_RNN", *inputs, out=["float32"] * (2 - merge), **options), calls=2
    )


@pytest.mark.parametrize("rank, memory, has_bias", [(1, 4, True), (2, 3, False), (3, 1, True)])
def test_svdf_matches_litert(values, rank, memory, has_bias):
    filters = 4 * rank
    weights = values.make_weights((filters, FEATURES)), values.make_weights((filters, memory))
    inputs = values.make_input((BATCH, FEATURES)), *weights, values.make_weights((4,)) if has_bias else None
    result = apply_operator(
        "SVDF", *inputs, make_variable((BATCH, filters * memory)), rank=rank, fused_activation_function=1
    )
    assert_matches_litert(result, inputs=[[values.make_array((BATCH, FEATURES))] for _ in range(5)])


def test_integer_svdf_matches_litert(values):
    weights = values.make_weights((8, FEATURES), "int8"), values.make_weights((8, 3), "int16", max_abs=2)
    state = make_variable((BATCH, 24), "int16", 0.002)
    bias = make_constant(values.make_array(4, "int32", -(10**7), 10**7), state.scale * weights[1].scale)
    inputs = values.make_input((BATCH, FEATURES), "int8"), *weights, bias, state
    result = apply_operator("SVDF", *inputs, out=make_quantized_output("int8", 20), rank=2, fused_activation_function=1)
    assert_matches_litert(
        result,
        inputs=[[values.make_array((BATCH, FEATURES), np.int8, -128, 127)] for _ in range(4)],
        integer_tolerance=1,
    )
