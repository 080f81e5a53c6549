"""LSTM, GRU, RNN and SVDF layers, built as loops over core operations.

Sequences are (time, batch, features) and states are (batch, units). Weights are (units, features), as every
format stores them. One matmul before the loop projects all inputs, and each step does one matmul with the
concatenated recurrent weights of all gates.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from nnrt.errors import ModelError
from nnrt.graph import Dim
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import zeros
from nnrt.ir.operations.dynamic_quantization import fake_quantize
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.operations.movement import concat, flip, reshape, slice_axis, split
from nnrt.ir.operations.quantization import dequantize
from nnrt.ir.operations.reduction import layer_norm
from nnrt.ir.operations.reduction import sum as sum_along
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

type Activation = Callable[[Tensor], Tensor]
type Step = Callable[[Tensor, list[Tensor]], list[Tensor]]
_LAYER_NORM_EPSILON = 1e-8


class RowQuantization(NamedTuple):
    """A scale and a zero point for each row of a quantized matrix."""

    scales: Tensor
    zero_points: Tensor


class Gate(Struct, frozen=True):
    """The weights of one gate of a recurrent cell."""

    input_weights: Tensor
    recurrent_weights: Tensor
    """(units, outputs), or (units,) for the diagonal of such a matrix."""
    bias: Tensor | None = None
    peephole: Tensor | None = None
    norm: Tensor | None = None
    """The layer normalization scale. Normalization is applied before the bias."""
    input_quantization: RowQuantization | None = None
    recurrent_quantization: RowQuantization | None = None
    """If the weights are quantized, the activations that they multiply are quantized dynamically."""

    def __post_init__(self) -> None:
        if self.input_weights.ndim != 2 or self.recurrent_weights.ndim not in (1, 2):
            actual = f"{self.input_weights} and {self.recurrent_weights}"
            raise ModelError(f"expected 2-D input weights and 1-D or 2-D recurrent weights, got {actual}")
        unify_sizes(self.units, self.recurrent_weights.shape[0], "the units of a gate's input and recurrent weights")

    @property
    def units(self) -> Dim:
        return self.input_weights.shape[0]


class LstmWeights(Struct, frozen=True):
    """One of `input` and `forget` may be None: that gate is then one minus the other."""

    input: Gate | None
    forget: Gate | None
    cell: Gate
    output: Gate
    projection: Tensor | None = None
    projection_bias: Tensor | None = None

    @staticmethod
    def from_operands(
        operands: Sequence[Tensor | None],
        norms: Sequence[Tensor | None] = (None,) * 4,
        auxiliary: Sequence[Tensor | None] = (None,) * 4,
    ) -> LstmWeights:
        """Create the weights from the 17 LSTM operands of TFLite and NNAPI.

        They are 4 input weights, 4 recurrent weights, 3 peepholes, 4 biases, the projection and its bias.
        `auxiliary` weights apply to additional features, which the caller concatenates after the input.
        """
        peepholes = (operands[8], operands[9], None, operands[10])
        gates: list[Gate | None] = []
        for gate_index in range(4):
            weights, recurrent, auxiliary_weights = (
                operands[gate_index],
                operands[4 + gate_index],
                auxiliary[gate_index],
            )
            if weights is None or recurrent is None:
                gates.append(None)
            else:
                weights = weights if auxiliary_weights is None else concat([weights, auxiliary_weights], -1)
                gates.append(
                    Gate(weights, recurrent, operands[11 + gate_index], peepholes[gate_index], norms[gate_index])
                )
        input_gate, forget, cell, output = gates
        if forget is None or cell is None or output is None:
            raise ModelError("an LSTM requires weights for its forget, cell and output gates")
        return LstmWeights(input_gate, forget, cell, output, operands[15], operands[16])

    def get_gates(self) -> dict[str, Gate]:
        """Return the gates that are present. Sigmoid gates are adjacent, so that one kernel call can activate them."""
        gates_by_name = {"input": self.input, "forget": self.forget, "output": self.output, "cell": self.cell}
        return {name: gate for name, gate in gates_by_name.items() if gate is not None}

    @property
    def outputs(self) -> Dim:
        if self.projection is not None and self.projection.ndim != 2:
            raise ModelError(f"expected 2-D projection weights, got shape {self.projection.shape}")
        return self.cell.units if self.projection is None else self.projection.shape[0]


def unroll_over_time(
    compute_step: Step, x: Tensor, states: Sequence[Tensor], lengths: Tensor | None = None, reverse: bool = False
) -> list[Tensor]:
    """Apply `compute_step` along the time axis of `x`. Return the sequence of `states[0]`, then the final states.

    Beyond a sequence's entry in `lengths`, its states are unchanged and its outputs are zero.
    """
    count = x.shape[0]

    def run_iteration(iteration: Dim, previous_states: list[Tensor]) -> list[Tensor]:
        time = count - 1 - iteration if reverse else iteration
        next_states = compute_step(slice_axis(x, 0, time, 1).reshape(x.shape[1:]), previous_states)
        if lengths is None:
            return [*next_states, next_states[0]]
        is_active = ew.less(time, reshape(lengths, (x.shape[1], 1)))
        masked_states = [ew.where(is_active, new, old) for new, old in zip(next_states, previous_states, strict=True)]
        return [*masked_states, ew.where(is_active, next_states[0], 0)]

    *final_states, outputs = build_counted_loop(count, run_iteration, states, key=compute_step)
    return [flip(outputs, 0) if reverse else outputs, *final_states]


def make_initial_state(state: Tensor | None, x: Tensor, units: Dim) -> Tensor:
    """Return `state`, or zeros, with the same symbolic sizes as a step's result, so the carry's shape is invariant."""
    if x.ndim != 3:
        raise ModelError(f"expected a sequence of shape (time, batch, features), got {x.shape}")
    return zeros((x.shape[1], units), x.dtype) if state is None else reshape(state, (x.shape[1], units))


def _make_matmul_function(matrices: Sequence[Tensor], quantizations: Sequence[RowQuantization | None]) -> Activation:
    """Return a function that multiplies a tensor by each of `matrices`, concatenated along the last axis."""
    weights = concat(matrices).T
    if all(quantizations):
        dequantized = dequantize(weights, *map(concat, zip(*filter(None, quantizations), strict=True)))
        return lambda x: fake_quantize(x) @ dequantized
    return lambda x: x @ weights if weights.ndim == 2 else concat([x] * len(matrices), -1) * weights


def _project_inputs(x: Tensor, gates: Sequence[Gate]) -> Tensor:
    """Return the state-independent term of each gate's pre-activation: the input matmul plus the bias."""
    product = _make_matmul_function(
        [gate.input_weights for gate in gates], [gate.input_quantization for gate in gates]
    )(x)
    biases = [gate.bias if gate.norm is None else None for gate in gates]
    if all(bias is None for bias in biases):
        return product
    pairs = zip(gates, biases, strict=True)
    return product + concat([zeros((g.units,), x.dtype) if b is None else b.reshape(g.units) for g, b in pairs])


def _make_recurrence(gates: Sequence[Gate]) -> Activation:
    """Return a function that computes the recurrent term of each gate's pre-activation from the hidden state."""
    return _make_matmul_function(
        [gate.recurrent_weights for gate in gates], [gate.recurrent_quantization for gate in gates]
    )


def _clip_symmetric(x: Tensor, limit: float) -> Tensor:
    return ew.clip(x, -limit, limit) if limit > 0 else x


def build_lstm(
    x: Tensor,
    weights: LstmWeights,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    *,
    activations: Sequence[Activation] = (ew.sigmoid, ew.tanh, ew.tanh),
    gate_clip: float = 0,
    cell_clip: float = 0,
    projection_clip: float = 0,
    lengths: Tensor | None = None,
    reverse: bool = False,
) -> list[Tensor]:
    """Return an LSTM's output sequence, final output and final cell state.

    `activations` apply to the gates, the cell input and the cell output. `gate_clip` bounds the inputs of the
    first two. A clip of 0 disables clipping.
    """
    gates = weights.get_gates()
    states = [make_initial_state(hidden, x, weights.outputs), make_initial_state(cell, x, weights.cell.units)]
    recurrence = _make_recurrence(list(gates.values()))
    projection = None if weights.projection is None else weights.projection.T

    def compute_step(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        hidden, cell = states
        preactivations = dict(zip(gates, split(recurrence(hidden) + projected, len(gates), -1), strict=True))

        def compute_gate(name: str, cell: Tensor) -> Tensor:
            gate, preactivation = gates[name], preactivations[name]
            if gate.peephole is not None:
                preactivation = preactivation + cell * gate.peephole
            if gate.norm is not None:
                preactivation = layer_norm(preactivation, gate.norm, gate.bias, epsilon=_LAYER_NORM_EPSILON)
            return activations[name == "cell"](_clip_symmetric(preactivation, gate_clip))

        forget_gate = compute_gate("forget", cell) if "forget" in gates else 1 - compute_gate("input", cell)
        input_gate = compute_gate("input", cell) if "input" in gates else 1 - forget_gate
        cell = _clip_symmetric(forget_gate * cell + input_gate * compute_gate("cell", cell), cell_clip)
        hidden = compute_gate("output", cell) * activations[2](cell)
        if projection is not None:
            hidden = hidden @ projection
            hidden = hidden if weights.projection_bias is None else hidden + weights.projection_bias
            hidden = _clip_symmetric(hidden, projection_clip)
        return [hidden, cell]

    return unroll_over_time(compute_step, _project_inputs(x, list(gates.values())), states, lengths, reverse)


def build_gru(
    x: Tensor,
    update: Gate,
    reset: Gate,
    candidate: Gate,
    hidden: Tensor | None = None,
    *,
    recurrent_bias: Tensor | None = None,
    reset_after_product: bool = False,
    activations: Sequence[Activation] = (ew.sigmoid, ew.tanh),
    gate_clip: float = 0,
    lengths: Tensor | None = None,
    reverse: bool = False,
) -> list[Tensor]:
    """Return a GRU's output sequence and final state. `recurrent_bias` is added to the candidate's recurrent term."""
    units, state = candidate.units, make_initial_state(hidden, x, candidate.units)
    recurrence = _make_recurrence([update, reset, candidate] if reset_after_product else [update, reset])
    candidate_recurrence = _make_recurrence([candidate])

    def add_recurrent_bias(product: Tensor) -> Tensor:
        return product if recurrent_bias is None else product + recurrent_bias

    def compute_step(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (hidden,) = states
        product = recurrence(hidden)
        preactivations = slice_axis(product, 1, 0, 2 * units) + slice_axis(projected, 1, 0, 2 * units)
        update_gate, reset_gate = split(activations[0](_clip_symmetric(preactivations, gate_clip)), 2, 1)
        if reset_after_product:
            recurrent_term = reset_gate * add_recurrent_bias(slice_axis(product, 1, 2 * units, units))
        else:
            recurrent_term = add_recurrent_bias(candidate_recurrence(reset_gate * hidden))
        candidate_state = activations[1](
            _clip_symmetric(slice_axis(projected, 1, 2 * units, units) + recurrent_term, gate_clip)
        )
        return [candidate_state + update_gate * (hidden - candidate_state)]

    return unroll_over_time(compute_step, _project_inputs(x, [update, reset, candidate]), [state], lengths, reverse)


def build_rnn(
    x: Tensor,
    gate: Gate,
    hidden: Tensor | None = None,
    *,
    activation: Activation = ew.tanh,
    gate_clip: float = 0,
    lengths: Tensor | None = None,
    reverse: bool = False,
) -> list[Tensor]:
    """Return a simple RNN's output sequence and final state."""
    state, recurrence = make_initial_state(hidden, x, gate.units), _make_recurrence([gate])

    def compute_step(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [activation(_clip_symmetric(recurrence(states[0]) + projected, gate_clip))]

    return unroll_over_time(compute_step, _project_inputs(x, [gate]), [state], lengths, reverse)


def build_svdf(
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None,
    state: Tensor,
    rank: int,
    round_to_state: Activation = lambda features: features,
) -> tuple[Tensor, Tensor]:
    """Compute one step of a low-rank filter over time. Return the output before any activation, and the next state.

    `x` is (batch, features). `state` is (batch, filters * memory), each filter's newest value last.
    `round_to_state` rounds new values to the precision of the state.
    """
    if x.ndim != 2 or time_weights.ndim != 2 or rank < 1:
        raise ModelError(f"expected 2-D SVDF input and time weights and rank >= 1, got {x}, {time_weights} and {rank}")
    batch, (filters, memory) = x.shape[0], time_weights.shape
    previous_history = slice_axis(reshape(state, (batch, filters, memory)), 2, 1, memory - 1)
    history = concat([previous_history, reshape(round_to_state(x @ feature_weights.T), (batch, filters, 1))], 2)
    output = sum_along(reshape(history * time_weights, (batch, filters // rank, rank * memory)), 2)
    return output if bias is None else output + bias, reshape(history, (batch, filters * memory))
