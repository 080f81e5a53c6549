"""Fully quantized LSTMs, as TFLite and NNAPI define them. Shapes are those of `recurrent`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnrt.errors import ModelError
from nnrt.frontends.composites import fixed_point
from nnrt.frontends.composites.fixed_point import rescale, saturate, shift_right
from nnrt.frontends.composites.recurrent import LstmWeights, make_initial_state, unroll_over_time
from nnrt.graph import Quantization
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.movement import concat, split
from nnrt.ir.operations.reduction import sum as sum_along
from nnrt.ir.scalars import require_static_dim
from nnrt.ir.tensor import Tensor

_GATE_SCALE = np.float32(2.0**-12)  # Sigmoid and tanh take Q3.12 inputs.
_GATE_INDEXES = {"input": 0, "forget": 1, "cell": 2, "output": 3}
_PEEPHOLE_OPERANDS = {"input": 8, "forget": 9, "output": 10}


class QuantizedTensor(NamedTuple):
    """Quantized values with their per-tensor scale and zero point."""

    values: Tensor
    scale: float = 1.0
    zero_point: int = 0


def _compute_integer_matmul(x: Tensor, zero_point: int, weights: Tensor) -> Tensor:
    return ((x.astype(np.int32) - zero_point) @ weights.T.astype(np.int32)).astype(np.int64)


def _get_values(operands: Sequence[QuantizedTensor | None]) -> list[Tensor | None]:
    return [operand and operand.values for operand in operands]


def _get_scales(operands: Sequence[QuantizedTensor | None]) -> np.ndarray:
    return np.array([operand.scale if operand else 1 for operand in operands], np.float32)


@np.errstate(all="ignore")
def build_integer_lstm(
    x: QuantizedTensor,
    operands: Sequence[QuantizedTensor | None],
    norms: Sequence[QuantizedTensor | None],
    hidden: QuantizedTensor,
    cell: QuantizedTensor,
    *,
    gate_scales: Sequence[float],
    unprojected: Quantization,
    cell_clip: float = 0,
    projection_clip: float = 0,
) -> list[Tensor]:
    """Return the int8 output sequence, the final output and the final int16 cell state.

    `operands` and `norms` are as for `LstmWeights.from_operands`. `gate_scales` are the scales of the layer
    normalization inputs, in the same order. `unprojected` is the quantization of the projection's input.
    """
    weights = LstmWeights.from_operands(_get_values(operands), _get_values(norms))
    gates, units = weights.get_gates(), require_static_dim(weights.cell.units, "the number of an LSTM's units")
    scales, norm_scales = _get_scales(operands), _get_scales(norms)
    preactivation_scales = np.array(
        [_GATE_SCALE if n is None else s for n, s in zip(norms, gate_scales, strict=True)], "f4"
    )
    cell_bits = 15 + round(math.log2(cell.scale)) if cell.scale > 0 else -1
    if not 0 <= cell_bits <= 6:
        raise ModelError(f"the cell state's scale must be a power of two from 2**-15 to 2**-9, got {cell.scale}")
    gate_indexes, (unprojected_scale, unprojected_zero) = (
        [_GATE_INDEXES[name] for name in gates],
        unprojected.to_arrays(0),
    )

    def compute_rescale_factors(first_operand: int, scale: float) -> np.ndarray:
        return np.repeat(
            (scales[first_operand : first_operand + 4] * np.float32(scale) / preactivation_scales)[gate_indexes], units
        )

    products = _compute_integer_matmul(x.values, x.zero_point, concat([gate.input_weights for gate in gates.values()]))
    biases = [np.zeros(units, np.int32) if g.bias is None or g.norm is not None else g.bias for g in gates.values()]
    projected = saturate(rescale(products + concat(biases), compute_rescale_factors(0, x.scale))).astype(np.int16)
    recurrent_weights = concat([gate.recurrent_weights for gate in gates.values()])

    def compute_step(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        recurrent_term = rescale(
            _compute_integer_matmul(states[0], hidden.zero_point, recurrent_weights),
            compute_rescale_factors(4, hidden.scale),
        )
        preactivations = dict(zip(gates, split(saturate(recurrent_term + projected), len(gates), -1), strict=True))

        def compute_gate(name: str, state: Tensor) -> Tensor:
            gate, preactivation, gate_index = gates[name], preactivations[name], _GATE_INDEXES[name]
            if gate.peephole is not None:
                factor = 2.0 ** (cell_bits - 15) * scales[_PEEPHOLE_OPERANDS[name]] / preactivation_scales[gate_index]
                preactivation = saturate(preactivation + rescale(state * gate.peephole, factor))
            if gate.norm is not None:
                preactivation = _apply_layer_norm(
                    preactivation, QuantizedTensor(gate.norm, norm_scales[gate_index]), gate.bias
                )
            return fixed_point.tanh(preactivation) if name == "cell" else fixed_point.sigmoid(preactivation)

        state = states[1].astype(np.int64)
        forget_gate = compute_gate("forget", state)
        input_gate = compute_gate("input", state) if "input" in gates else fixed_point.ONE - forget_gate
        cell_update = shift_right(input_gate * compute_gate("cell", state), 15 + cell_bits)
        state = _clip_quantized(saturate(shift_right(forget_gate * state, 15) + cell_update), cell_clip, cell.scale)
        gated = compute_gate("output", state) * fixed_point.tanh(state, cell_bits)
        output = rescale(gated, np.float32(2.0**-30) / unprojected_scale)
        if weights.projection is None:
            return [saturate(output + int(unprojected_zero), 8).astype(np.int8), state.astype(np.int16)]
        # Both formats' kernels store these quantized values with the zero point negated.
        offset = -int(unprojected_zero)
        output = _compute_integer_matmul(saturate(output + offset, 8).astype(np.int8), offset, weights.projection)
        output = output if weights.projection_bias is None else output + weights.projection_bias
        output = saturate(
            rescale(output, scales[15] * unprojected_scale / np.float32(hidden.scale)) + hidden.zero_point, 8
        )
        return [_clip_quantized(output, projection_clip, hidden.scale, 127).astype(np.int8), state.astype(np.int16)]

    states = [
        make_initial_state(hidden.values, x.values, weights.outputs),
        make_initial_state(cell.values, x.values, units),
    ]
    return unroll_over_time(compute_step, projected, states)


def _clip_quantized(values: Tensor, limit: float, scale: float, max_bound: int = 32767) -> Tensor:
    bound = int(np.fmin(np.float32(limit) / np.float32(scale), max_bound)) if limit > 0 else 0
    return ew.clip(values, -bound, bound) if bound > 0 else values


def _apply_layer_norm(x: Tensor, weights: QuantizedTensor, bias: Tensor | None) -> Tensor:
    """Apply integer layer normalization. The mean and the normalized values have 10 fractional bits."""
    count = x.shape[-1]
    mean = ew.truncate_divide(sum_along(x, -1, keepdims=True) * 1024, count)
    variance = (sum_along(x * x, -1, keepdims=True) * ((1 << 20) // count) - mean * mean) >> 20
    variance = ew.where(variance < 1, int(np.clip(10000 * weights.scale, 1, 2**31 - 1)), variance)
    # The division rounds twice, as `rescale` would with 1 / sqrt(variance) as its factor.
    bits = sum_along(variance >= 2 ** np.arange(7, 31, 2), -1, keepdims=True)
    factor = (1 << bits).astype(np.float64) / ew.sqrt(variance.astype(np.float64))
    normalized = shift_right(ew.floor((x * 1024 - mean).astype(np.float64) * factor + 0.5).astype(np.int64), bits)
    scaled = normalized * weights.values if bias is None else normalized * weights.values + bias
    return saturate(rescale(shift_right(scaled, 10), weights.scale / _GATE_SCALE))


def build_basic_integer_lstm(
    x: Tensor, hidden: Tensor, cell: Tensor, weights: QuantizedTensor, bias: QuantizedTensor
) -> tuple[Tensor, Tensor]:
    """Compute one step of the basic uint8 LSTM cell, and return its output and cell state.

    `x` and `hidden` have the scale 1/128 and the zero point 128; `cell` is int16 with 4 integer bits.
    `weights` is (4 * units, features + units), with rows for the input, cell, forget and output gates in turn.
    """
    products = _compute_integer_matmul(
        concat([x, hidden], -1), 128, weights.values.astype(np.int32) - weights.zero_point
    )
    input_gate, cell_gate, forget_gate, output_gate = split(
        saturate(rescale(products + bias.values, bias.scale / _GATE_SCALE)), 4, -1
    )
    cell_update = shift_right(fixed_point.multiply(fixed_point.sigmoid(input_gate), fixed_point.tanh(cell_gate)), 4)
    state = saturate(cell_update + fixed_point.multiply(fixed_point.sigmoid(forget_gate), cell))
    output = fixed_point.multiply(fixed_point.sigmoid(output_gate), fixed_point.tanh(saturate(state * 2)))
    return (saturate(shift_right(output, 8), 8) + 128).astype(np.uint8), state.astype(np.int16)
