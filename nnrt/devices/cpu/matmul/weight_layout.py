"""Chooses how `dense` weights are packed. Operations that share weights get one layout, and so one packed copy."""

import collections
from collections.abc import Hashable, Iterable

import numpy as np
from msgspec import Struct

from nnrt.devices.cpu.matmul.packing import get_weights_key
from nnrt.devices.cpu.matmul.sparse_input import IS_TUNED_FOR_TARGET, is_rectified
from nnrt.devices.cpu.matmul.winograd_inner_product import is_inner_product_profitable
from nnrt.graph import Dim, Operation, Subgraph, dims
from nnrt.passes.expressions import strip_reshapes
from nnrt.target.thresholds import thresholds

_MIN_COMPUTE_BOUND_ROWS = 32  # From this M, a GEMM is compute-bound, and 16-bit weights gain nothing.
_MIN_UNROLLED_USES = 5  # Weights that this many operations share are probably those of an unrolled loop.
_MIN_ZERO_SKIPPING_COLUMNS = 128  # Indexing a nonzero input costs about as much as reading 16 weights.


class WeightLayout(Struct, frozen=True):
    """The attribute `weight_layout` of a "dense" operation."""

    may_use_half_precision: bool = False
    may_use_inner_product: bool = False
    skips_zeros: bool = False
    is_uncached: bool = False
    is_streamed: bool = False
    """Whether few rows use the kernel for weights that come from memory. It is 5 to 20% slower on cached ones."""
    is_prefetched: bool = False
    """Whether one row prefetches the weights. That gains about 5% from L3, and loses as much from L2."""


def choose_weight_layouts(main: Subgraph) -> None:
    """Set the `weight_layout` attribute of every `dense` operation, from its M and the model's total weight size."""
    consumers: dict[Hashable, list[Operation]] = collections.defaultdict(list)
    for operation in main.walk_operations():
        if operation.kind == "dense":
            consumers[get_weights_key(np.asarray(operation.inputs[1].value))].append(operation)
    total_weight_bytes, cached_operations = _count_weight_bytes(main.walk_operations()), _find_cached_operations(main)
    is_uncached = total_weight_bytes > thresholds.uncached_model_bytes
    is_prefetched = IS_TUNED_FOR_TARGET and total_weight_bytes > thresholds.l2_weight_bytes
    for operations in consumers.values():
        weights = np.asarray(operations[0].inputs[1].value)
        row_counts = [dims.product(operation.inputs[0].shape[:-1]) for operation in operations]
        may_use_half_precision = weights.nbytes > thresholds.l1_weight_bytes and not all(
            map(_has_many_rows, row_counts)
        )
        may_use_inner_product = any(
            is_inner_product_profitable(_estimate_row_count(row_count), *weights.shape) for row_count in row_counts
        )
        skips_zeros = not may_use_inner_product and _is_zero_skipping_profitable(operations, weights)
        may_use_inner_product |= (
            total_weight_bytes > thresholds.large_model_bytes
            and not skips_zeros
            and is_inner_product_profitable(_MIN_COMPUTE_BOUND_ROWS, *weights.shape)
        )
        is_reused = len(operations) >= _MIN_UNROLLED_USES or not cached_operations.isdisjoint(operations)
        is_streamed = is_uncached and not is_reused and not skips_zeros
        layout = WeightLayout(
            may_use_half_precision, may_use_inner_product, skips_zeros, is_uncached, is_streamed, is_prefetched
        )
        for operation in operations:
            operation.attributes = operation.attributes | {"weight_layout": layout}


def _has_many_rows(row_count: Dim) -> bool:
    """Evaluate a symbolic count for sizes of 1. It is not positive if convolutions need a much longer input."""
    return not 0 < dims.estimate_value(row_count, 1) < _MIN_COMPUTE_BOUND_ROWS


def _count_weight_bytes(operations: Iterable[Operation]) -> int:
    matrices = (np.asarray(operation.inputs[1].value) for operation in operations if operation.kind == "dense")
    return sum({get_weights_key(matrix): matrix.nbytes for matrix in matrices}.values())


def _find_cached_operations(main: Subgraph) -> set[Operation]:
    """Return the operations of the loops whose weights stay in the caches from one iteration to the next."""
    cached: set[Operation] = set()
    for loop in main.walk_operations():
        if loop.kind == "while":
            operations = [operation for graph in loop.subgraphs for operation in graph.walk_operations()]
            if _count_weight_bytes(operations) <= thresholds.uncached_model_bytes // 2:
                cached.update(operations)
    return cached


def _estimate_row_count(row_count: Dim) -> Dim:
    """A single symbolic size is often a batch of 1, for which Winograd's inner product takes up to 5 times as long."""
    return row_count if len(dims.find_symbols(row_count)) > 1 else dims.estimate_value(row_count, 1)


def _is_zero_skipping_profitable(operations: list[Operation], weights: np.ndarray) -> bool:
    """After a ReLU about half of the inputs are zero, so the GEMV can skip their rows of `weights`."""
    depth, column_count = weights.shape
    if (
        weights.nbytes <= 2 * thresholds.l1_weight_bytes
        or column_count < _MIN_ZERO_SKIPPING_COLUMNS
        or depth > np.iinfo(np.int32).max
    ):
        return False
    inputs = [strip_reshapes(operation.inputs[0]) for operation in operations]
    return all(x.size == depth and is_rectified(x) for x in inputs) and bool(np.isfinite(weights).all())
