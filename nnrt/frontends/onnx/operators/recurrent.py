"""Lowers RNN, GRU and LSTM to one recurrent layer per direction."""

from collections.abc import Callable, Sequence
from copy import replace
from typing import Any

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.composites import recurrent
from nnrt.frontends.composites.recurrent import Gate, LstmWeights, RowQuantization
from nnrt.frontends.onnx.node import Node, pad_inputs, register_lowering
from nnrt.frontends.onnx.operators.activations import resolve_activations
from nnrt.frontends.onnx.operators.common import require_sequence_lengths
from nnrt.graph import Dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _lower_directions(
    node: Node,
    build_layer: Callable[..., list[Tensor]],
    defaults: Sequence[str],
    x: Tensor,
    lengths: Tensor | None,
    parameters: Sequence[Tensor | None],
    states: Sequence[Tensor | None],
) -> list[Tensor]:
    """Call `build_layer(x, *parameters, *states, **options)` once per direction, and stack the results."""
    directions, batch_first = (
        node.map_attribute("direction", _DIRECTIONS, "forward"),
        node.map_attribute("layout", {0: 0, 1: 1}, 0),
    )
    names = node.get("activations") or [*defaults] * len(directions)
    if len(names) < len(defaults) * len(directions):
        raise ModelError(f"expected {len(defaults) * len(directions)} activations, got {len(names)}")
    activations = resolve_activations(names, node.get("activation_alpha", ()), node.get("activation_beta", ()))
    if "hidden_size" in node.attributes and parameters[1] is not None:
        unify_sizes(node["hidden_size"], parameters[1].shape[-1], "hidden_size and the width of the recurrence weights")
    if lengths is not None:
        require_sequence_lengths(lengths, x.shape[batch_first])
    direction_results = []
    for index, reverse in enumerate(directions):
        direction_parameters = [None if item is None else item[index] for item in parameters]
        initial = [None if item is None else item[:, index] if batch_first else item[index] for item in states]
        options = {"gate_clip": node.get("clip", 0), "lengths": lengths, "reverse": reverse}
        direction_activations = activations[index * len(defaults) : (index + 1) * len(defaults)]
        direction_results.append(
            build_layer(
                ops.moveaxis(x, batch_first, 0),
                *direction_parameters,
                *initial,
                activations=direction_activations,
                **options,
            )
        )
    outputs, *final_states = zip(*direction_results, strict=True)
    if lengths is not None:  # As in ONNX Runtime, the final state of an empty sequence is zero.
        final_states = [
            tuple(ops.where(lengths.reshape(-1, 1) > 0, state, 0) for state in item) for item in final_states
        ]
    sequence = ops.stack(outputs, 1)
    return [
        ops.moveaxis(sequence, 2, 0) if batch_first else sequence,
        *(ops.stack(item, batch_first) for item in final_states),
    ]


def _split_biases(b: Tensor | None, gate_count: int) -> tuple[Sequence[Any], Sequence[Any]]:
    """Split `b` into the input biases and the recurrent biases, one of each per gate."""
    parts = [None] * 2 * gate_count if b is None else ops.split(b, 2 * gate_count)
    return parts[:gate_count], parts[gate_count:]


def _split_gates(
    w: Tensor, r: Tensor, b: Tensor | None, gate_count: int, peepholes: Sequence[Tensor | None] = ()
) -> list[Gate]:
    biases = [None if a is None else a + b for a, b in zip(*_split_biases(b, gate_count), strict=True)]
    padded = [*peepholes, *[None] * (gate_count - len(peepholes))]
    return list(map(Gate, ops.split(w, gate_count), ops.split(r, gate_count), biases, padded, strict=True))


@register_lowering("RNN")
def _lower_rnn(node: Node, x: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    w, r, b, lengths, hidden = pad_inputs(5, inputs)

    def build_layer(
        x: Tensor, w: Tensor, r: Tensor, b: Tensor, hidden: Tensor, activations: Any, **options: Any
    ) -> list[Tensor]:
        return recurrent.build_rnn(x, _split_gates(w, r, b, 1)[0], hidden, activation=activations[0], **options)

    return _lower_directions(node, build_layer, ["Tanh"], x, lengths, [w, r, b], [hidden])


@register_lowering("GRU")
def _lower_gru(node: Node, x: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    w, r, b, lengths, hidden = pad_inputs(5, inputs)

    def build_layer(x: Tensor, w: Tensor, r: Tensor, b: Tensor, hidden: Tensor, **options: Any) -> list[Tensor]:
        update, reset, candidate = _split_gates(w, r, b, 3)
        if node["linear_before_reset"]:
            (*_, bias), (*_, recurrent_bias) = _split_biases(b, 3)
            candidate = Gate(candidate.input_weights, candidate.recurrent_weights, bias)
            options |= {"recurrent_bias": recurrent_bias, "reset_after_product": True}
        return recurrent.build_gru(x, update, reset, candidate, hidden, **options)

    return _lower_directions(node, build_layer, ["Sigmoid", "Tanh"], x, lengths, [w, r, b], [hidden])


def _split_quantizations(row_count: Dim, scale: Tensor, zero_point: Tensor) -> list[RowQuantization]:
    """Split `scale` and `zero_point`, which are per tensor or per row, among the four LSTM gates."""
    scales, zero_points = (ops.split(ops.broadcast_to(parameter, (row_count,)), 4) for parameter in (scale, zero_point))
    return list(map(RowQuantization, scales, zero_points, strict=True))


@register_lowering("LSTM")
def lower_lstm(node: Node, x: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    """If W and R are quantized, the scale and zero point of each follow the standard `inputs`."""
    w, r, b, lengths, hidden, cell, peepholes = pad_inputs(7, inputs)

    def build_layer(
        x: Tensor, w: Tensor, r: Tensor, b: Tensor, p: Tensor | None, *rest: Tensor, **options: Any
    ) -> list[Tensor]:
        *parameters, hidden, cell = rest
        gates = _split_gates(w, r, b, 4, () if p is None else ops.split(p, 3))
        if parameters:
            w_quantizations, r_quantizations = (
                _split_quantizations(w.shape[0], *parameters[:2]),
                _split_quantizations(r.shape[0], *parameters[2:]),
            )
            gates = [
                replace(gate, input_quantization=w_quantizations[index], recurrent_quantization=r_quantizations[index])
                for index, gate in enumerate(gates)
            ]
        input_gate, output, forget, candidate = gates
        weights = LstmWeights(input_gate, None if node.get("input_forget") else forget, candidate, output)
        return recurrent.build_lstm(x, weights, hidden, cell, **options)

    parameters = [w, r, b, peepholes, *inputs[7:]]
    return _lower_directions(node, build_layer, ["Sigmoid", "Tanh", "Tanh"], x, lengths, parameters, [hidden, cell])
