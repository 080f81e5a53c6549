"""Sequence lengths and direction in the recurrent composites, compared with a NumPy reference."""

import numpy as np
import pytest

import nnrt
from nnrt import ops
from nnrt.frontends.composites import recurrent
from tests.support import assert_outputs_close, generate_normal

FEATURES, UNITS = 3, 5
WEIGHTS = [
    (generate_normal(UNITS, FEATURES, seed=i), generate_normal(UNITS, UNITS, seed=i), generate_normal(UNITS, seed=i))
    for i in range(4)
]
RECURRENT_BIAS = generate_normal(UNITS, seed=9)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def compute_preactivation(gate, x, hidden):
    weights, recurrent_weights, bias = WEIGHTS[gate]
    return weights @ x + recurrent_weights @ hidden + bias


def compute_rnn_step(x, hidden):
    return [np.tanh(compute_preactivation(0, x, hidden))]


def compute_gru_step(x, hidden, reset_after_product):
    update, reset = sigmoid(compute_preactivation(0, x, hidden)), sigmoid(compute_preactivation(1, x, hidden))
    if reset_after_product:
        candidate = compute_preactivation(2, x, 0 * hidden) + reset * (WEIGHTS[2][1] @ hidden + RECURRENT_BIAS)
    else:
        candidate = compute_preactivation(2, x, reset * hidden) + RECURRENT_BIAS
    return [update * hidden + (1 - update) * np.tanh(candidate)]


def compute_coupled_lstm_step(x, hidden, cell):
    input_gate = sigmoid(compute_preactivation(0, x, hidden))
    cell = (1 - input_gate) * cell + input_gate * np.tanh(compute_preactivation(1, x, hidden))
    return [sigmoid(compute_preactivation(2, x, hidden)) * np.tanh(cell), cell]


def make_gru_case(reset_after_product):
    def build_layer(x, gates, **options):
        bias = ops.asarray(RECURRENT_BIAS)
        return recurrent.build_gru(
            x, *gates[:3], recurrent_bias=bias, reset_after_product=reset_after_product, **options
        )

    return build_layer, lambda x, hidden: compute_gru_step(x, hidden, reset_after_product), 1


def build_coupled_lstm(x, gates, **options):
    return recurrent.build_lstm(x, recurrent.LstmWeights(gates[0], None, gates[1], gates[2]), **options)


LAYERS = {
    "rnn": (lambda x, gates, **options: recurrent.build_rnn(x, gates[0], **options), compute_rnn_step, 1),
    "gru, reset before": make_gru_case(False),
    "gru, reset after": make_gru_case(True),
    "lstm without a forget gate": (build_coupled_lstm, compute_coupled_lstm_step, 2),
}


def compute_reference(step, state_count, x, lengths, reverse):
    outputs, final_states = np.zeros((*x.shape[:2], UNITS), "f4"), np.zeros((state_count, x.shape[1], UNITS), "f4")
    for row, length in enumerate(lengths):
        for time in range(length)[:: -1 if reverse else 1]:
            final_states[:, row] = step(x[time, row], *final_states[:, row])
            outputs[time, row] = final_states[0, row]
    return [outputs, *final_states]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layer_respects_sequence_lengths(name, reverse):
    build_layer, step, state_count = LAYERS[name]

    def build_model(x, lengths):
        gates = [recurrent.Gate(*map(ops.asarray, weights)) for weights in WEIGHTS]
        return build_layer(x, gates, lengths=lengths, reverse=reverse)

    x, lengths = generate_normal(6, 4, FEATURES), np.int32([6, 2, 0, 5])
    model = nnrt.trace(build_model, nnrt.TensorSpec(shape=("t", "n", FEATURES)), nnrt.TensorSpec("", "int32", ("n",)))
    runtime = nnrt.Runtime(model)
    for steps, batch in ((6, 4), (1, 2), (0, 3)):
        inputs = x[:steps, :batch], np.minimum(lengths[:batch], steps)
        assert_outputs_close(runtime.execute(inputs), compute_reference(step, state_count, *inputs, reverse))
