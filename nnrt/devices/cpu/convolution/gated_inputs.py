"""Folds the gate of a squeeze-excitation block into the weights of the pointwise convolution that follows it."""

from copy import replace
from typing import Any

from nnrt import ops
from nnrt.devices.cpu.convolution.algorithm_selection import Convolution
from nnrt.devices.cpu.convolution.strassen_conv import is_strassen_candidate
from nnrt.devices.cpu.matmul.epilogue import match_sole_local_producer
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.builder import emit
from nnrt.kernels.conv.dispatch import Algorithm
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule

_MIN_POSITIONS_PER_FILTER = 2  # Scaling and packing the weights replaces one pass over the input.
_MAX_GATE_LIMIT = 16


def _is_gate(x: Operand) -> bool:
    """Whether `x` is a sigmoid or a hard sigmoid, so that its product with a weight cannot overflow."""
    if view := match_producer(x, "reshape", "transpose"):
        return _is_gate(view.inputs[0])
    if (scale := match_producer(x, "multiply", "divide")) and (value := get_uniform_value(scale.inputs[1])):
        return (abs(value) <= 1) == (scale.kind == "multiply") and _is_gate(scale.inputs[0])
    if (upper := match_producer(x, "minimum")) and (lower := match_producer(upper.inputs[0], "maximum")):
        limit = get_uniform_value(upper.inputs[1])
        return get_uniform_value(lower.inputs[1]) == 0 and limit is not None and 0 < limit <= _MAX_GATE_LIMIT
    return match_producer(x, "sigmoid") is not None


@rule("fold_gate_into_weights", kinds=("fused_conv",))
def fold_gate_into_weights(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a pointwise conv(x * gate, w), for one image and a per-channel gate, into conv(x, w * gate)."""
    gated, filters, *other_inputs = operation.inputs
    if not (product := match_sole_local_producer(gated, uses, "multiply")):
        return None
    x, gate = product.inputs[:: 1 if product.inputs[0].shape == gated.shape else -1]
    conv = replace(Convolution.from_operation(operation), x=x)
    if x.shape != gated.shape or gate.shape[-1:] != (conv.channels,) or gate.size != conv.channels:
        return None
    is_large = dims.is_provably_true(conv.geometry.positions >= _MIN_POSITIONS_PER_FILTER * conv.filter_count)
    if not (is_large and conv.geometry.is_pointwise) or conv.groups > 1 or conv.mask_bits or not _is_gate(gate):
        return None
    if conv.choose_algorithm().algorithm != Algorithm.GEMM or is_strassen_candidate(operation):
        return None  # The other algorithms need constant weights.
    return emit("fused_conv", x, filters * ops.reshape(gate, (-1, 1)), *other_inputs, **operation.attributes)
