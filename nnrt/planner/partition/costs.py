"""The partitioner's cost model. The unit is one small operation on the host device; a large one counts as several."""

import math
import numbers
from collections.abc import Iterable, Sequence

from nnrt.backend.device import Device
from nnrt.errors import ExecutionError
from nnrt.graph import Operand, Operation, dims

REGISTER_KINDS = frozenset(("check", "from_dims", "read"))
"""The kinds that the executor evaluates in registers, whichever devices are listed."""
PRODUCT_KINDS = ("matmul", "conv", "conv_transpose")

# Each unit is about 2 us on the host device.
_ELEMENTS_PER_UNIT = 1 << 14
_MULTIPLY_ADDS_PER_UNIT = 1 << 17
_COPY_COST = 0.25  # The cost of copying a unit of elements, relative to computing it.
_ASSUMED_DIM_SIZE = 32


def _estimate_element_count(sizes: Iterable[dims.Dim]) -> int:
    return math.prod(size if isinstance(size, int) else _ASSUMED_DIM_SIZE for size in sizes)


def count_multiply_adds(operation: Operation) -> dims.Dim:
    """Return the work of a convolution or a matrix product."""
    weights, is_conv = operation.inputs[1], operation.kind in ("conv", "conv_transpose")
    return operation.outputs[0].size * (dims.product(weights.shape[:-1]) if is_conv else weights.shape[-2])


def estimate_host_cost(operation: Operation) -> float:
    """Estimate the cost of `operation` on the host device, excluding its subgraphs."""
    if operation.kind in REGISTER_KINDS:
        return 0.0
    if operation.subgraphs or operation.kind == "reshape":
        return 1.0
    if operation.kind in PRODUCT_KINDS:
        multiply_add_count = dims.estimate_value(count_multiply_adds(operation), _ASSUMED_DIM_SIZE)
        return max(1.0, multiply_add_count / _MULTIPLY_ADDS_PER_UNIT)
    element_count = sum(_estimate_element_count(output.shape) for output in operation.outputs)
    if operation.kind not in ("slice", "take"):
        element_count = max([element_count, *(_estimate_element_count(x.shape) for x in operation.inputs)])
    return max(1.0, element_count / _ELEMENTS_PER_UNIT)


def estimate_transfer_overhead(device: Device, outputs: Iterable[Operand]) -> float:
    """Estimate a step's transfer overhead. Its inputs are passed as views, but its `outputs` are copied."""
    return (
        device.crossing_cost
        + _COPY_COST * sum(_estimate_element_count(output.shape) for output in outputs) / _ELEMENTS_PER_UNIT
    )


def query_device_cost(device: Device, operation: Operation, preference: str) -> float:
    """Return the cost of `operation` on `device`, excluding its subgraphs, or infinity if it is unsupported."""
    try:
        relative_cost = device.cost(operation, preference)
    except Exception as error:
        raise ExecutionError(f"device {device.name!r}: cost({operation}) raised {error!r}") from error
    if relative_cost is not None and not (isinstance(relative_cost, numbers.Real) and relative_cost >= 0):
        raise ExecutionError(f"device {device.name!r}: expected a cost >= 0 or None, got {relative_cost!r}")
    return (
        math.inf
        if relative_cost is None or relative_cost == math.inf
        else relative_cost * estimate_host_cost(operation)
    )


def combine_subgraph_costs(operation: Operation, costs: Sequence[float]) -> float:
    """Return the mean of the branch costs for an "if", and the body's cost, condition included, for a "while"."""
    return sum(costs) / len(costs) if operation.kind == "if" else sum(costs)
