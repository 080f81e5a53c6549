"""Rewrites and kernel selection for sort and top-k along the last axis."""

from typing import Any, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.generic.strided_calls import get_type_index
from nnrt.graph import Operation, dims
from nnrt.ir.attributes import TopKAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import define_operation
from nnrt.kernels.sort.bitonic import TILE_BYTES
from nnrt.kernels.sort.top_k import ENTRY_BYTES, GROUP_ENTRIES, MAX_GROUPED_SIZE
from nnrt.passes.rewriting import UseCounts, rule

_MAX_SHORT_ROW_SIZE = 24  # Up to this size, sorting rows in parallel lanes is faster than one padded tile per row.
_MAX_GROUPED_SIZE_32_BIT = (
    256  # Above this size, rows whose keys and indices pack into int64 sort faster one at a time.
)
_MIN_SELECTION_RATIO = 16  # Selection is faster than sorting when size / count exceeds this.


class SortAttributes(TypedDict):
    largest: bool


# The sort is unstable: values that compare equal, such as the two zeros, may be in either order.
define_operation("sort", lambda x, **_: (x.dtype, x.shape), attributes=SortAttributes)


@rule("replace_top_k_with_sort", kinds=("top_k",))
def replace_top_k_with_sort(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a `top_k` of many values, whose indices are unused, into a `sort` and a slice."""
    (x,), (_, indices), count = operation.inputs, operation.outputs, operation.get_attributes(TopKAttributes)["count"]
    size = x.shape[-1]
    if (
        uses[indices]
        or dims.is_provably_true(size <= _MAX_SHORT_ROW_SIZE)
        or not dims.is_provably_true(size <= _MIN_SELECTION_RATIO * count)
    ):
        return None
    values = emit("sort", x, largest=operation.get_attributes(TopKAttributes)["largest"])
    return ops.window(values, (0,) * x.ndim, indices.shape), ops.empty(indices.shape, np.int64)


def select_sort(context: LoweringContext) -> None:
    (x,), (result,) = context.operation.inputs, context.operation.outputs
    key_bytes = (x.shape[-1] * max(x.dtype.itemsize, 4) // TILE_BYTES + 1) * TILE_BYTES
    context.emit_call(
        "sort_rows",
        work=8 * x.size,
        type=get_type_index(x.dtype),
        largest=context.operation.get_attributes(SortAttributes)["largest"],
        source=context.get_dense_view(x),
        target=context.allocate_result(result),
        row_count=dims.product(x.shape[:-1]),
        size=x.shape[-1],
        keys=context.allocate_scratch(key_bytes * context.thread_count),
        key_bytes=key_bytes,
    )


def select_top_k(context: LoweringContext) -> None:
    (x,), (values, indices), count = (
        context.operation.inputs,
        context.operation.outputs,
        context.operation.get_attributes(TopKAttributes)["count"],
    )
    size = x.shape[-1]
    capacity = dims.minimum(size, 2 * count + 256)
    max_grouped_size = MAX_GROUPED_SIZE if x.dtype.itemsize == 8 else _MAX_GROUPED_SIZE_32_BIT
    is_grouped = dims.all_of(size <= max_grouped_size, size <= _MIN_SELECTION_RATIO * count)
    entries = dims.select(is_grouped, GROUP_ENTRIES * size, 2 * capacity) + TILE_BYTES // ENTRY_BYTES
    context.emit_call(
        "select_top_k",
        type=get_type_index(x.dtype),
        largest=context.operation.get_attributes(TopKAttributes)["largest"],
        source=context.get_dense_view(x),
        indices=context.allocate_result(indices),
        row_count=dims.product(x.shape[:-1]),
        size=size,
        count=count,
        values=context.allocate_result(values),
        scratch=context.allocate_scratch(entries * ENTRY_BYTES * context.thread_count),
        entries=entries,
        capacity=capacity,
        is_grouped=is_grouped,
    )
