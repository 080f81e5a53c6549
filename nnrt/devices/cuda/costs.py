"""Estimates a step's duration on the GPU and on the CPU, to decide whether it is worth its launch and transfers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nnrt.devices.cuda.sizes import estimate_size
from nnrt.graph import Operand, Operation
from nnrt.ir.registry import DEFINITIONS
from nnrt.planner.partition.costs import PRODUCT_KINDS, REGISTER_KINDS, count_multiply_adds
from nnrt.target.cpu_target import CPU_TARGET
from nnrt.target.thresholds import thresholds

_ASSUMED_ITERATION_COUNT = 32
_VIEW_KINDS = ("broadcast", "reshape", "slice", "transpose", "bitcast", "empty")
_LAUNCH_SECONDS = 13e-6
_TRANSFER_BYTES_PER_SECOND = 8e9
_MIN_PARALLEL_SECONDS = 15e-6  # The CPU's threads gain nothing on less work than this each.


class _Processor(NamedTuple):
    multiply_adds_per_second: float
    bytes_per_second: float


_CPU_CORE = _Processor(5e9 * CPU_TARGET.lane_count, 60e9)
_GPU = _Processor(8e12, 2000e9)


def _estimate_durations(operations: Iterable[Operation], thread_count: int) -> tuple[float, float]:
    """Return the seconds on the CPU and on the GPU."""
    cpu_total = gpu_total = 0.0
    for operation in operations:
        if operation.subgraphs:
            weight = _ASSUMED_ITERATION_COUNT if operation.kind == "while" else 1 / len(operation.subgraphs)
            for graph in operation.subgraphs:
                cpu_seconds, gpu_seconds = _estimate_durations(graph.operations, thread_count)
                cpu_total, gpu_total = cpu_total + weight * cpu_seconds, gpu_total + weight * gpu_seconds
        elif operation.kind not in REGISTER_KINDS and operation.kind not in _VIEW_KINDS:
            cpu_seconds, gpu_seconds = _estimate_operation(operation, thread_count)
            cpu_total, gpu_total = cpu_total + cpu_seconds, gpu_total + gpu_seconds
    return cpu_total, gpu_total


def _estimate_operation(operation: Operation, thread_count: int) -> tuple[float, float]:
    is_elementwise, result = DEFINITIONS[operation.kind].is_elementwise, operation.outputs[0]
    # Both devices fuse elementwise operations, and update or gather only the selected rows.
    operands = operation.inputs[1:] if operation.kind in ("scatter", "update_slice") else [*operation.inputs, result]
    operands = [result] if is_elementwise or operation.kind == "take" else operands
    byte_count, work = sum(estimate_size(x.nbytes) for x in operands), 0
    if operation.kind in PRODUCT_KINDS:
        work = estimate_size(count_multiply_adds(operation))
    elif operation.kind == "ranged_attention":
        work = estimate_size(2 * result.size * operation.inputs[1].shape[2])
    cpu_seconds, gpu_seconds = (
        max(work / processor.multiply_adds_per_second, byte_count / processor.bytes_per_second)
        for processor in (_CPU_CORE, _GPU)
    )
    cpu_seconds /= min(max(cpu_seconds / _MIN_PARALLEL_SECONDS, 1), thread_count**0.8)
    is_small = max(work, byte_count) <= thresholds.max_single_block_work
    return cpu_seconds + 20e-9, gpu_seconds + (0.1e-6 if is_elementwise else 0.6e-6 if is_small else 2e-6)


def _splits_cpu_kernel(operations: Sequence[Operation], x: Operand) -> bool:
    """Whether `x` is a quantized operand of a product, or a cache. The CPU reads those in place, in fewer bytes."""
    while x.producer and x.producer.kind in _VIEW_KINDS and x.producer.inputs:
        x = x.producer.inputs[0]
    if x.dtype in (np.int8, np.uint8):
        return any(other.kind in PRODUCT_KINDS and other.outputs[0].dtype.kind == "i" for other in operations)
    return x.producer is not None and x.producer.kind in ("dequantize_blocks", "store_cache", "store_slice")


def is_faster_than_cpu(operations: Sequence[Operation], transferred: Sequence[Operand], thread_count: int) -> bool:
    if any(_splits_cpu_kernel(operations, x) for x in transferred):
        return False
    cpu_seconds, gpu_seconds = _estimate_durations(operations, thread_count)
    transfer_seconds = sum(estimate_size(x.nbytes) for x in transferred) / _TRANSFER_BYTES_PER_SECOND
    return _LAUNCH_SECONDS + transfer_seconds + gpu_seconds < cpu_seconds
