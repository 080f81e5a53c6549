"""Converts a model's internal int8 tensors to uint8, the input type of the dot product instructions.

The real values do not change, and inputs, outputs and state keep their types.
"""

import collections
from collections.abc import Iterator

import numpy as np

from nnrt.devices.cpu.quantized.requantization import get_constant_value
from nnrt.graph import Operand, Operation, Subgraph
from nnrt.ir.attributes import PoolAttributes
from nnrt.ir.builder import Scope, make_constant

_UINT8 = np.dtype(np.uint8)


def _get_forwarded_inputs(operation: Operation) -> list[Operand]:
    """Return the inputs whose quantized values `operation` forwards unchanged."""
    if operation.kind == "concat":
        return operation.inputs
    is_max_pool = operation.kind == "pool" and operation.get_attributes(PoolAttributes)["function"] == "max"
    is_pad = operation.kind == "pad" and operation.inputs[1].value is not None
    is_data_movement = operation.kind in ("reshape", "transpose", "slice", "take", "broadcast")
    return operation.inputs[:1] if is_data_movement or is_pad or is_max_pool else []


def _find_convertible_components(main: Subgraph) -> Iterator[set[Operand]]:
    """Yield the connected sets of int8 operands that only data movement, "quantize" and "dequantize" use."""
    neighbors: dict[Operand, list[Operand]] = collections.defaultdict(list)
    fixed = {x for graph in main.walk_subgraphs() for x in (*graph.inputs, *graph.outputs)}
    for operation in main.walk_operations():
        if not any(x.dtype == np.int8 for x in (*operation.inputs, *operation.outputs)):
            continue
        convertible = _get_forwarded_inputs(operation)
        for x in convertible:
            neighbors[x].append(operation.outputs[0])
            neighbors[operation.outputs[0]].append(x)
        if operation.kind in ("quantize", "dequantize") and _can_shift(operation.inputs[2]):
            convertible = operation.inputs[:1]
            neighbors.setdefault(operation.outputs[0], [])
        fixed.update(operation.inputs[len(convertible) :], () if convertible else operation.outputs)
    while neighbors:
        component, pending = set(), [next(iter(neighbors))]
        while pending:
            component.add(x := pending.pop())
            pending += neighbors.pop(x, ())
        if all(x.dtype == np.int8 and x.producer and x.tracked_values is None and x not in fixed for x in component):
            yield component


def _can_shift(zero_point: Operand) -> bool:
    return zero_point.value is not None and bool(((zero_point.value >= -128) & (zero_point.value < 128)).all())


def _shift_constant(constant: Operand, dtype: type[np.integer]) -> Operand:
    with Scope():
        return make_constant(get_constant_value(constant).astype(np.int32) + 128, dtype)


def convert_int8_to_uint8(main: Subgraph) -> None:
    """Convert internal int8 tensors to uint8, by adding 128 to their values and zero points."""
    converted = set().union(*_find_convertible_components(main))
    for operation in main.walk_operations() if converted else ():
        if operation.kind == "quantize" and operation.outputs[0] in converted:
            operation.inputs = [*operation.inputs[:2], _shift_constant(operation.inputs[2], np.int32)]
            operation.attributes = operation.attributes | {"dtype": _UINT8}
        elif operation.kind == "dequantize" and operation.inputs[0] in converted:
            operation.inputs = [*operation.inputs[:2], _shift_constant(operation.inputs[2], np.int32)]
        elif operation.kind == "pad" and operation.outputs[0] in converted:
            operation.inputs = [operation.inputs[0], _shift_constant(operation.inputs[1], np.uint8)]
    for x in converted:
        x.dtype = _UINT8
