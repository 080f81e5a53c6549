"""Rewrite rules for the product of each query with its own rows of a table, as in relative position embeddings."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.devices.cpu.matmul.epilogue import match_local_producer, match_sole_local_producer
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.attributes import AxisAttributes, TransposeAttributes
from nnrt.kernels import LANES
from nnrt.passes.dead_rows.row_cloning import estimate_size
from nnrt.passes.rewriting import UseCounts, rule

# Costs are in multiply-adds, per element.
_ROW_GATHER_COST = 16  # Copying a row of the table, and then packing it for a product.
_SCALAR_GATHER_COST = 64
_MAX_COLUMN_FRACTION = 0.75


def _get_constant_indices(indices: Operand, size: int) -> np.ndarray | None:
    """Return the value of `indices` as int64 if it is constant, not empty and in [0, `size`). Otherwise None."""
    value = indices.value
    return (
        value.astype(np.int64) if value is not None and value.size and 0 <= value.min() <= value.max() < size else None
    )


@rule("hoist_product_above_take", kinds=("matmul",))
def hoist_product_above_take(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `x @ take(table, indices).mT`, for 2-D indices, into a gather from `x @ table.T`."""
    (x, matrices), (result,) = operation.inputs, operation.outputs
    transpose = match_local_producer(matrices, "transpose")
    if not transpose or transpose.get_attributes(TransposeAttributes)["axes"] != (0, 2, 1) or result.ndim != 3:
        return None
    take = match_local_producer(transpose.inputs[0], "take")
    if not take or take.get_attributes(AxisAttributes)["axis"] != 0 or x.shape[:-1] != result.shape[:-1]:
        return None
    table, indices = take.inputs
    if table.value is None or table.dtype != np.float32 or table.ndim != 2 or indices.shape[0] != x.shape[0]:
        return None
    rows, constant_indices = table.value, _get_constant_indices(indices, len(table.value))
    if constant_indices is not None:
        start = constant_indices.min()
        rows, indices = rows[start : constant_indices.max() + 1], ops.asarray(constant_indices - start)
    query_count, key_count = map(estimate_size, result.shape[1:])
    hoisted_cost = query_count * (rows.size + key_count * _SCALAR_GATHER_COST)
    if hoisted_cost >= key_count * rows.shape[1] * (query_count + _ROW_GATHER_COST):
        return None
    return ops.take_along_axis(ops.matmul(x, rows.T), ops.expand_dims(indices, 1))


@rule("drop_ungathered_columns", kinds=("take",))
def drop_ungathered_columns(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a gather of elements of `x @ weights`, at constant indices, to compute only the columns that it reads."""
    flattened, indices = operation.inputs
    reshape = match_sole_local_producer(flattened, uses, "reshape") if flattened.ndim == 1 else None
    product = reshape and match_sole_local_producer(reshape.inputs[0], uses, "matmul")
    if not product or not isinstance(flattened.size, int):
        return None
    x, weights = product.inputs
    constant_indices = _get_constant_indices(indices, flattened.size)
    if weights.value is None or constant_indices is None:
        return None
    column_count = weights.value.shape[-1]
    rows, columns = np.divmod(constant_indices, column_count)
    kept_count = dims.ceil_divide(int(np.ptp(columns)) + 1, LANES) * LANES
    assert isinstance(kept_count, int)
    if kept_count > _MAX_COLUMN_FRACTION * column_count:
        return None
    start = min(int(columns.min()), column_count - kept_count)
    kept_weights, columns = weights.value[..., start : start + kept_count], columns - start
    if columns.size > 1 and columns.flat[1] < columns.flat[0]:  # Reversing the columns makes the gather contiguous.
        kept_weights, columns = kept_weights[..., ::-1], kept_count - 1 - columns
    narrowed = ops.matmul(x, np.ascontiguousarray(kept_weights))
    return ops.take(narrowed.reshape(-1), rows * kept_count + columns)
