"""Removes quantized channels that cannot affect a result, as pruning or weight decay leaves them.

Quantization makes their weights exactly zero, or their outputs constant, so the results are unchanged.
"""

from copy import replace
from typing import Any

import numpy as np

from nnrt.devices.cpu.matmul.epilogue import match_sole_local_producer
from nnrt.devices.cpu.quantized.operand_matching import get_conv_attributes, is_depthwise, is_prepackable
from nnrt.devices.cpu.quantized.requantization import broadcast_per_column, get_constant_value, get_requantization
from nnrt.devices.cpu.quantized.weight_packing import QGemmOperands, WeightColumns
from nnrt.executor.memory import round_up
from nnrt.graph import Operand, Operation
from nnrt.ir.builder import emit, make_constant, use_node_name
from nnrt.passes.rewriting import UseCounts, get_uniform_value, rule

_CHANNEL_MULTIPLE = 8
_MIN_CHANNELS = 16  # Fewer channels are no faster.
_SAMPLE_SIZE = 64
_VARYING = 1 << 10  # A sentinel outside the 8-bit range.


def _is_ungrouped_gemm(operation: Operation) -> bool:
    if operation.kind != "quantized_gemm":
        return False
    operands, conv = QGemmOperands.from_operation(operation), get_conv_attributes(operation)
    return is_prepackable(operands.weights, operands.weight_zero_point, conv) and (not conv or conv["groups"] == 1)


def _find_producers(x: Operand, uses: UseCounts) -> list[Operation] | None:
    """Return the GEMM that produces the channels of `x`, followed by the channelwise operations that lead to `x`."""
    producers: list[Operation] = []
    while source := match_sole_local_producer(x, uses, "quantized_gemm", "table_lookup"):
        producers.insert(0, source)
        if _is_ungrouped_gemm(source):
            return producers
        x, is_table = source.inputs[0], source.kind == "table_lookup"
        if not is_table and not is_depthwise(source.inputs[1], get_conv_attributes(source)):
            break
        if x.shape[-1:] != source.outputs[0].shape[-1:]:
            break
    return None


def _center_constant_inputs(operation: Operation, constants: np.ndarray) -> np.ndarray:
    """Return each channel's constant input minus the zero point, or `_VARYING`. Padding counts as an input."""
    conv, centered = get_conv_attributes(operation), constants - get_uniform_value(operation.inputs[2])
    is_padded = conv is not None and set(conv["pads"]) != {(0, 0)}
    return np.where((constants == _VARYING) | ((centered != 0) & is_padded), _VARYING, centered)


def _compute_constant_outputs(operation: Operation, inputs: np.ndarray | None) -> np.ndarray:
    """Return each channel's constant output, or `_VARYING`. `inputs` is this result for the preceding operation."""
    if operation.kind == "table_lookup":
        assert inputs is not None
        return np.where(inputs == _VARYING, _VARYING, get_constant_value(operation.inputs[1]).astype(int)[inputs & 255])
    columns = WeightColumns.from_operands(operands := QGemmOperands.from_operation(operation))
    sums = columns.compute_accumulator_bounds()
    if inputs is not None:
        centered_inputs = _center_constant_inputs(operation, inputs)
        sums = np.where(centered_inputs == _VARYING, sums, operands.offsets + centered_inputs * columns.centered.sum(0))
    low, high = columns.requantize(sums, get_requantization(operation))
    return np.where(low == high, low, _VARYING)


def _are_nearly_all_channels_needed(producer: Operation, consumer: Operation) -> bool:
    """Whether samples of the two layers' weights prove that too few channels are dead. Most layers end here."""
    source, target = map(QGemmOperands.from_operation, (producer, consumer))
    source_weights, target_weights = (get_constant_value(x.weights) for x in (source, target))
    first_tap = (0,) * (source_weights.ndim - 2)
    sample = make_constant(source_weights[first_tap][:_SAMPLE_SIZE])
    # With every other input at its zero point, the sampled weights alone reach these bounds.
    columns = WeightColumns.from_operands(replace(source, weights=sample))
    low, high = columns.requantize(columns.compute_accumulator_bounds(), get_requantization(producer))
    zero_points = broadcast_per_column(target.weight_zero_point, target.weights)[:_SAMPLE_SIZE]
    is_read = (target_weights[(0,) * (target_weights.ndim - 2)][:, :_SAMPLE_SIZE] != zero_points).any(1)
    return round_up(int((is_read & (low != high)).sum()), _CHANNEL_MULTIPLE) >= len(is_read)


def _emit_pruned(operation: Operation, x: Operand, selected: np.ndarray) -> Operand:
    """Emit `operation` on `x` for the `selected` channels only."""
    if operation.kind == "table_lookup":
        return emit("table_lookup", x, operation.inputs[1])
    (_, weights, x_zero_point, *parameters), attributes = operation.inputs, operation.attributes
    if not _is_ungrouped_gemm(operation):
        attributes = attributes | {"groups": len(selected)}
    parameters = [make_constant(broadcast_per_column(parameter, weights)[selected]) for parameter in parameters]
    return emit(
        "quantized_gemm",
        x,
        make_constant(get_constant_value(weights)[..., selected]),
        x_zero_point,
        *parameters,
        **attributes,
    )


@rule("prune_dead_channels", kinds=("quantized_gemm",))
def prune_dead_channels(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite consecutive quantized layers into narrower ones without their constant or unused channels."""
    if not _is_ungrouped_gemm(operation) or not (producers := _find_producers(operation.inputs[0], uses)):
        return None
    if len(producers) == 1 and _are_nearly_all_channels_needed(producers[0], operation):
        return None
    operands, constants = QGemmOperands.from_operation(operation), None
    for source in producers:
        constants = _compute_constant_outputs(source, constants)
    assert constants is not None
    centered_inputs, weights = _center_constant_inputs(operation, constants), get_constant_value(operands.weights)
    zero_points = broadcast_per_column(operands.weight_zero_point, operands.weights)
    taps = weights.reshape(-1, *weights.shape[-2:])
    is_needed = (centered_inputs == _VARYING) & (taps != zero_points.astype(weights.dtype)).any(2).any(0)
    channel_count = max(round_up(int(is_needed.sum()), _CHANNEL_MULTIPLE), _MIN_CHANNELS)
    if channel_count >= len(constants):
        return None
    selected, dropped = map(np.sort, np.split(np.argsort(~is_needed, kind="stable"), [channel_count]))
    offsets = operands.offsets + centered_inputs[dropped] @ (taps[:, dropped] - zero_points).sum(0)
    x = producers[0].inputs[0]
    for source in producers:
        with use_node_name(source.name):
            x = _emit_pruned(source, x, selected)
    parameters = (
        operands.x_zero_point,
        operands.weight_zero_point,
        make_constant(offsets, np.int32),
        operation.inputs[5],
    )
    return emit("quantized_gemm", x, make_constant(weights[..., selected, :]), *parameters, **operation.attributes)
