"""Lowers NNAPI's RNN, LSTM and SVDF operations. A single-step operation is lowered as a sequence of length 1."""

from collections.abc import Callable, Sequence

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.composites import recurrent
from nnrt.frontends.composites.integer_lstm import QuantizedTensor, build_basic_integer_lstm, build_integer_lstm
from nnrt.frontends.nnapi.node import FUSED_ACTIVATIONS, Node, register_lowering
from nnrt.frontends.nnapi.specification.signatures import GATES
from nnrt.graph import Quantization
from nnrt.ir.shapes import unify_sizes
from nnrt.ops import Tensor

_ACTIVATIONS = {**FUSED_ACTIVATIONS, 4: ops.tanh, 6: ops.sigmoid}
_PEEPHOLES = [f"peephole_{gate}" for gate in GATES if gate != "cell"]


def _list_gate_names(name: str) -> list[str]:
    return [f"{name}_{gate}" for gate in GATES]


_LSTM_OPERANDS = [
    *_list_gate_names("weights"),
    *_list_gate_names("recurrent"),
    *_PEEPHOLES,
    *_list_gate_names("bias"),
    "projection",
    "projection_bias",
]


def _require_all_or_none(node: Node, names: Sequence[str]) -> None:
    present, omitted = [name for name in names if name in node], [name for name in names if name not in node]
    if present and omitted:
        raise ModelError(f"{node.describe_input(present[0])} has a value, so {omitted[0]} cannot be omitted")


def _check_lstm(node: Node, prefix: str) -> None:
    """Check that optional operands are consistent. With CIFG (no input gate), no input-gate operand is required."""
    _require_all_or_none(node, [prefix + name for name in ("weights_input", "recurrent_input", "bias_input")])
    first = 0 if f"{prefix}weights_input" in node else 1
    for names in (_PEEPHOLES, _list_gate_names("norm"), _list_gate_names("auxiliary")):
        _require_all_or_none(node, [prefix + name for name in names[first:]])
    if f"{prefix}projection" not in node:
        _require_all_or_none(node, [f"{prefix}projection_bias", f"{prefix}projection"])
        outputs, units = (node.get_raw(prefix + name).shape[1] for name in ("hidden", "cell"))
        unify_sizes(outputs, units, "without a projection, the sizes of the output and of the cell")


def _build_lstm_layer(node: Node, x: Tensor, prefix: str = "") -> list[Tensor]:
    _check_lstm(node, prefix)
    groups = (_LSTM_OPERANDS, _list_gate_names("norm"), _list_gate_names("auxiliary"))
    weights = recurrent.LstmWeights.from_operands(
        *([node.get_optional(prefix + name) for name in names] for names in groups)
    )
    activation = node.get_choice("activation", _ACTIVATIONS)
    return recurrent.build_lstm(
        x,
        weights,
        node[f"{prefix}hidden"],
        node[f"{prefix}cell"],
        activations=(ops.sigmoid, activation, activation),
        cell_clip=node.get_float("cell_clip"),
        projection_clip=node.get_float("projection_clip"),
        reverse=prefix == "bw_",
    )


def _build_rnn_layer(node: Node, x: Tensor, prefix: str = "") -> list[Tensor]:
    weights = ops.concat([node[prefix + name] for name in ("weights", "auxiliary") if prefix + name in node], 1)
    gate = recurrent.Gate(weights, node[f"{prefix}recurrent"], node[f"{prefix}bias"])
    activation = node.get_choice("activation", _ACTIVATIONS)
    return recurrent.build_rnn(x, gate, node[f"{prefix}hidden"], activation=activation, reverse=prefix == "bw_")


def _get_layer_builder(node: Node) -> Callable[..., list[Tensor]]:
    return _build_lstm_layer if node.kind.endswith("LSTM") else _build_rnn_layer


def _transpose_if_batch_major(node: Node, x: Tensor) -> Tensor:
    return ops.permute_dims(x, node.get_choice("time_major", {0: (1, 0, 2), 1: (0, 1, 2)}))


@register_lowering("RNN")
def _lower_rnn_step(node: Node) -> list[Tensor]:
    return [_build_rnn_layer(node, node["x"][None])[1]] * 2


@register_lowering("LSTM")
def _lower_lstm_step(node: Node) -> list[Tensor]:
    _, hidden, cell = _build_lstm_layer(node, node["x"][None])
    scratch = ops.zeros((cell.shape[0], cell.shape[1] * (3 + ("weights_input" in node))))
    return [scratch, hidden, cell, hidden]


@register_lowering("UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _lower_unidirectional(node: Node) -> list[Tensor]:
    outputs, *states = _get_layer_builder(node)(node, _transpose_if_batch_major(node, node["x"]))
    return [_transpose_if_batch_major(node, outputs), *states]


@register_lowering("BIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN")
def _lower_bidirectional(node: Node) -> list[Tensor]:
    """An auxiliary input with weights is concatenated to both directions' input; without, it is the backward input."""
    suffix = "_forget" if node.kind.endswith("LSTM") else ""
    inputs = [node["x"], node["auxiliary" if "auxiliary" in node else "x"]]
    if f"fw_auxiliary{suffix}" in node or f"bw_auxiliary{suffix}" in node:
        _require_all_or_none(node, ["auxiliary", f"fw_auxiliary{suffix}", f"bw_auxiliary{suffix}"])
        inputs = [ops.concat(inputs, 2)] * 2
    (forward, *forward_states), (backward, *backward_states) = (
        _get_layer_builder(node)(node, _transpose_if_batch_major(node, x), prefix)
        for x, prefix in zip(inputs, ("fw_", "bw_"), strict=True)
    )
    outputs = [ops.concat([forward, backward], 2)] if node.get_bool("merge_outputs") else [forward, backward]
    if len(node.outputs) % 2 != len(outputs) % 2:
        raise ModelError(
            f"{node.describe_input('merge_outputs')} is inconsistent with output count {len(node.outputs)}"
        )
    return [*(_transpose_if_batch_major(node, output) for output in outputs), *forward_states, *backward_states]


@register_lowering("SVDF")
def _lower_svdf(node: Node) -> list[Tensor]:
    """NNAPI shifts the state after a step and leaves a gap for the next value; `build_svdf` shifts it before."""
    shape = (node["x"].shape[0], *node["times"].shape)

    def shift_state(state: Tensor, offset: int) -> Tensor:
        return ops.pad(ops.reshape(state, shape), [(0, 0), (0, 0), (offset, -offset)]).reshape(state.shape)

    weights = node["features"], node["times"], node.get_optional("bias")
    output, state = recurrent.build_svdf(node["x"], *weights, shift_state(node["state"], 1), node.get_int("rank"))
    return [shift_state(state, -1), node.get_choice("activation", _ACTIVATIONS)(output)]


def _get_quantized_input(node: Node, name: str, values: Tensor | None = None) -> QuantizedTensor:
    """Return input `name`, or `values` if not None, with that input's scale and zero point."""
    quantization = node.get_quantization(name) or Quantization(1.0)
    assert isinstance(quantization.scale, float)
    return QuantizedTensor(
        node.get_raw(name) if values is None else values, quantization.scale, node.get_zero_point(name)
    )


@register_lowering("QUANTIZED_LSTM")
def _lower_quantized_lstm(node: Node) -> list[Tensor]:
    _check_lstm(node, "")
    operands, norms = (
        [_get_quantized_input(node, name) if name in node else None for name in names]
        for names in (_LSTM_OPERANDS, _list_gate_names("norm"))
    )
    _, hidden, cell = build_integer_lstm(
        _get_quantized_input(node, "x", node.get_raw("x")[None]),
        operands,
        norms,
        _get_quantized_input(node, "hidden"),
        _get_quantized_input(node, "cell"),
        gate_scales=[node.get_float(name) for name in _list_gate_names("scale")],
        unprojected=Quantization(node.get_float("hidden_scale"), node.get_int("hidden_zero_point")),
        cell_clip=node.get_float("cell_clip"),
        projection_clip=node.get_float("projection_clip"),
    )
    return [hidden, cell, hidden]


@register_lowering("QUANTIZED_16BIT_LSTM")
def _lower_quantized_16bit_lstm(node: Node) -> list[Tensor]:
    """Android multiplies (x, hidden) by (recurrent weights, input weights), in that order, and models rely on it."""
    gates = ("input", "cell", "forget", "output")
    rows = [ops.concat([node.get_raw(f"recurrent_{gate}"), node.get_raw(f"weights_{gate}")], 1) for gate in gates]
    weights = _get_quantized_input(node, "weights_input", ops.concat(rows))
    bias = QuantizedTensor(
        ops.concat([node[f"bias_{gate}"] for gate in gates]), weights.scale * _get_quantized_input(node, "x").scale
    )
    hidden, cell = build_basic_integer_lstm(
        node.get_raw("x"), node.get_raw("hidden"), node.get_raw("cell"), weights, bias
    )
    return [cell, hidden]
