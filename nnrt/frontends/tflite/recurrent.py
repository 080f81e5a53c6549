"""Lowerings of RNN, LSTM and SVDF operators. Their states are inputs that are variable tensors."""

from collections.abc import Iterable

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.composites.integer_lstm import QuantizedTensor, build_basic_integer_lstm, build_integer_lstm
from nnrt.frontends.composites.recurrent import Gate, LstmWeights, build_lstm, build_rnn, build_svdf
from nnrt.frontends.tflite.lowering import Node, register_lowering
from nnrt.ir.builder import make_constant
from nnrt.ir.scalars import require_static_value
from nnrt.ops import Tensor

_NONE, _RELU, _TANH = 0, 1, 4
"""Values of `fused_activation_function`."""
_LSTM_OPERAND_COUNT = 17
_LAYER_NORM_INDICES = range(20, 24)


def _require_activation(node: Node, implemented: int) -> None:
    """Reject a fused activation other than NONE or `implemented`, the one that the kernel hard-codes."""
    node.get_enum_option("fused_activation_function", dict.fromkeys((_NONE, implemented)))


def _get_weights(node: Node, index: int) -> Tensor:
    """Return input `index` dequantized. Constants are folded, so that the gates' weights concatenate to a constant."""
    weights = node.dequantize_weights(index, range(node[index].ndim))
    return weights if node[index].value is None else make_constant(require_static_value(weights, "the weights"))


def _get_optional_weights(node: Node, indices: Iterable[int]) -> list[Tensor | None]:
    return [_get_weights(node, index) if node.has_input(index) else None for index in indices]


def _convert_time_major(node: Node, x: Tensor) -> Tensor:
    """Convert `x` between the operation's layout and the time-major layout (time, batch, features)."""
    return x if node.get_option("time_major") else ops.permute_dims(x, (1, 0, 2))


def _get_sequence(node: Node, index: int = 0) -> Tensor:
    return _convert_time_major(node, node.get_ranked_input(index, 3))


def _get_single_step_sequence(node: Node) -> Tensor:
    return ops.expand_dims(node.get_ranked_input(0, 2), 0)


def _get_bidirectional_inputs(node: Node, auxiliary: int, has_auxiliary_weights: bool) -> tuple[Tensor, Tensor]:
    """Return the forward and backward inputs. An auxiliary input without weights is the backward input."""
    x = _get_sequence(node)
    if not node.has_input(auxiliary):
        return x, x
    if not has_auxiliary_weights:
        return x, _get_sequence(node, auxiliary)
    concatenated = ops.concat([x, _get_sequence(node, auxiliary)], -1)
    return concatenated, concatenated


def _build_bidirectional_outputs(node: Node, forward: Tensor, backward: Tensor) -> list[Tensor]:
    outputs = [ops.concat([forward, backward], -1)] if node.get_option("merge_outputs") else [forward, backward]
    return [_convert_time_major(node, output) for output in outputs]


def _emit_rnn(
    node: Node, x: Tensor, first_index: int = 1, auxiliary: int | None = None, reverse: bool = False
) -> Tensor:
    """The inputs from index `first_index` are the weights, the recurrent weights, the bias and the state."""
    weights = _get_weights(node, first_index)
    if auxiliary is not None and node.has_input(auxiliary):
        weights = ops.concat([weights, _get_weights(node, auxiliary)], -1)
    gate = Gate(weights, _get_weights(node, first_index + 1), node[first_index + 2])
    outputs, state = build_rnn(x, gate, node[first_index + 3], activation=node.activation, reverse=reverse)
    node.assign_state(first_index + 3, state)
    return outputs


@register_lowering("RNN")
def _lower_rnn_cell(node: Node) -> Tensor:
    return _emit_rnn(node, _get_single_step_sequence(node))[0]


@register_lowering("UNIDIRECTIONAL_SEQUENCE_RNN")
def _lower_rnn_sequence(node: Node) -> Tensor:
    return _convert_time_major(node, _emit_rnn(node, _get_sequence(node)))


@register_lowering("BIDIRECTIONAL_SEQUENCE_RNN")
def _lower_rnn_bidirectional(node: Node) -> list[Tensor]:
    forward, backward = _get_bidirectional_inputs(node, 9, node.has_input(10))
    return _build_bidirectional_outputs(
        node, _emit_rnn(node, forward, 1, 10), _emit_rnn(node, backward, 5, 11, reverse=True)
    )


def _emit_float_lstm(node: Node, x: Tensor, weights: LstmWeights, first_state: int, reverse: bool = False) -> Tensor:
    outputs, hidden, cell = build_lstm(
        x,
        weights,
        node[first_state],
        node[first_state + 1],
        activations=(ops.sigmoid, node.activation, node.activation),
        cell_clip=node.get_option("cell_clip"),
        projection_clip=node.get_option("proj_clip"),
        reverse=reverse,
    )
    node.assign_state(first_state, hidden)
    node.assign_state(first_state + 1, cell)
    return outputs


def _get_quantized_input(node: Node, index: int, values: Tensor | None = None) -> QuantizedTensor:
    values, quantization = node[index] if values is None else values, node.operation.inputs[index].quantization
    if values.dtype.kind not in "iu" or (quantization and quantization.axis is not None):
        raise UnsupportedError(
            f"input {index} of an integer LSTM must be an integer tensor with per-tensor quantization"
        )
    if not quantization:
        return QuantizedTensor(values)
    return QuantizedTensor(values, quantization.scale, quantization.zero_point)  # type: ignore[arg-type]


def _emit_integer_lstm(node: Node, x: Tensor) -> Tensor:
    _require_activation(node, _TANH)
    intermediates = node.get_option("intermediates", ())
    if len(intermediates) != 5 or x.dtype != np.int8:
        raise UnsupportedError(
            f"integer LSTM: expected an int8 input and 5 intermediate tensors, got {x.dtype} and {len(intermediates)}"
        )
    if intermediates[4] is None or any(
        quantization and quantization.axis is not None for quantization in intermediates
    ):
        raise ModelError("the intermediate tensors of an integer LSTM must have per-tensor quantization")
    operands, norms = (
        [_get_quantized_input(node, index) if node.has_input(index) else None for index in indices]
        for indices in (range(1, 1 + _LSTM_OPERAND_COUNT), _LAYER_NORM_INDICES)
    )
    outputs, hidden, cell = build_integer_lstm(
        _get_quantized_input(node, 0, x),
        operands,
        norms,
        _get_quantized_input(node, 18),
        _get_quantized_input(node, 19),
        gate_scales=[quantization.scale if quantization else 1.0 for quantization in intermediates[:4]],
        unprojected=intermediates[4],
        cell_clip=node.get_option("cell_clip"),
        projection_clip=node.get_option("proj_clip"),
    )
    node.assign_state(18, hidden)
    node.assign_state(19, cell)
    return outputs


def _emit_lstm(node: Node, x: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        return _emit_integer_lstm(node, x)
    weights = LstmWeights.from_operands(
        _get_optional_weights(node, range(1, 1 + _LSTM_OPERAND_COUNT)), _get_optional_weights(node, _LAYER_NORM_INDICES)
    )
    return _emit_float_lstm(node, x, weights, 18)


def _emit_basic_lstm(node: Node) -> list[Tensor]:
    """Return the output, the cell state, and the kernel's two scratch tensors."""
    _require_activation(node, _TANH)
    x, hidden, cell = node[0], node[1], node[4]
    concatenated = ops.concat([x, hidden], -1)
    if x.dtype.kind == "f":
        preactivations = concatenated @ node.dequantize_weights(2, (1, 0)) + node[3]
        input_gate, cell_gate, forget_gate, output_gate = ops.split(preactivations, 4, -1)
        cell = ops.sigmoid(input_gate) * ops.tanh(cell_gate) + ops.sigmoid(forget_gate) * cell
        hidden = ops.sigmoid(output_gate) * ops.tanh(cell)
    else:
        preactivations = ops.zeros((*x.shape[:-1], node[3].size), np.int16)
        hidden, cell = build_basic_integer_lstm(
            x, hidden, cell, _get_quantized_input(node, 2), _get_quantized_input(node, 3)
        )
    node.assign_state(1, hidden)
    node.assign_state(4, cell)
    return [hidden, cell, concatenated, preactivations]


@register_lowering("LSTM")
def _lower_lstm_cell(node: Node) -> Tensor | list[Tensor]:
    is_basic = node.get_enum_option("kernel_type", {0: False, 1: True})
    return _emit_basic_lstm(node) if is_basic else _emit_lstm(node, _get_single_step_sequence(node))[0]


@register_lowering("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lower_lstm_sequence(node: Node) -> Tensor:
    return _convert_time_major(node, _emit_lstm(node, _get_sequence(node)))


@register_lowering("BIDIRECTIONAL_SEQUENCE_LSTM")
def _lower_lstm_bidirectional(node: Node) -> list[Tensor]:
    def emit_direction(x: Tensor, first_index: int, first_state: int, first_auxiliary: int, reverse: bool) -> Tensor:
        operands = _get_optional_weights(node, range(first_index, first_index + _LSTM_OPERAND_COUNT))
        auxiliary = _get_optional_weights(node, range(first_auxiliary, first_auxiliary + 4))
        return _emit_float_lstm(node, x, LstmWeights.from_operands(operands, auxiliary=auxiliary), first_state, reverse)

    forward, backward = _get_bidirectional_inputs(node, 39, node.has_input(41))
    return _build_bidirectional_outputs(
        node, emit_direction(forward, 1, 35, 40, False), emit_direction(backward, 18, 37, 44, True)
    )


@register_lowering("SVDF")
def _lower_svdf(node: Node) -> Tensor:
    state, state_quantization, weight_quantization = node[4], node.get_quantization(4), node.get_quantization(2)
    bias = node[3] if node.has_input(3) else None
    if bias is not None and state_quantization and weight_quantization:
        bias = ops.dequantize(bias, np.multiply(state_quantization.scale, weight_quantization.scale))

    def round_to_state_type(features: Tensor) -> Tensor:
        return (
            node.dequantize_input(4, ops.quantize(features, state_quantization, dtype=state.dtype))
            if state_quantization
            else features
        )

    weights = _get_weights(node, 1), _get_weights(node, 2)
    output, history = build_svdf(
        node.dequantize_input(0), *weights, bias, node.dequantize_input(4), node.get_option("rank"), round_to_state_type
    )
    node.assign_state(4, history)
    if not state_quantization:
        return node.activation(output)
    _require_activation(node, _RELU)
    return output  # LiteRT's integer kernel implements RELU by saturation alone.
