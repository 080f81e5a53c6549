"""Replaces an elementwise function of one 8-bit tensor with a lookup table, evaluated at plan time for all 256
values.
"""

from typing import Any

import numpy as np

from nnrt.backend.lowering_context import LoweringContext
from nnrt.graph import Operand, Operation, dims
from nnrt.graph.specs import QUANTIZED_DTYPES
from nnrt.ir.attributes import NoAttributes
from nnrt.ir.builder import emit, evaluate_operation, make_constant
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.passes.rewriting import UseCounts, get_uniform_value, rule
from nnrt.target.thresholds import thresholds

_MAX_OPERATIONS = 48
_MIN_COLUMNS = 16
_MAX_COLUMNS = 4096
_BLOCK_COLUMNS = 64  # Larger temporaries would spend most of their time in page faults.

define_operation(
    "table_lookup",
    lambda x, table: (table.dtype, x.shape),
    lambda x, table: table[x.view(np.uint8)],
    attributes=NoAttributes,
)
define_operation("table_lookup_per_column", lambda x, tables: (tables.dtype, x.shape), attributes=NoAttributes)


class _TableEvaluator:
    """Evaluates elementwise operations for all 256 values of `source`, which must be their only non-constant input.

    Of a constant that varies along the last axis, the values at `columns` are used. Each gives one table.
    """

    def __init__(self, uses: UseCounts, columns: slice = slice(1)) -> None:
        self.source: Operand | None = None
        self.is_per_column = False
        self._uses, self._columns, self._remaining_operations = uses, columns, _MAX_OPERATIONS
        self._values: dict[Operand, np.ndarray | None] = {}

    def evaluate(self, operation: Operation) -> np.ndarray | None:
        self._remaining_operations -= 1
        is_lookup, values = operation.kind == "table_lookup", []
        if self._remaining_operations < 0 or not (is_lookup or DEFINITIONS[operation.kind].is_elementwise):
            return None
        for x in operation.inputs:
            if x not in self._values:
                self._values[x] = x.value if is_lookup and x.value is not None else self._evaluate_operand(x)
            if (value := self._values[x]) is None:
                return None
            values.append(value)
        return evaluate_operation(operation.kind, values, operation.attributes, [operation.outputs[0].dtype])[0]

    def _evaluate_operand(self, x: Operand) -> np.ndarray | None:
        if x.value is not None:
            if (value := get_uniform_value(x)) is not None:
                return np.asarray(value, x.dtype)
            self.is_per_column = True
            return x.value.reshape(-1, 1)[self._columns] if x.shape[-1:] == (x.size,) and x.size else None
        if x.dtype in QUANTIZED_DTYPES and not self._uses.match_sole_producer(x, "table_lookup"):
            self.source = x if self.source is None else self.source
            return np.arange(256, dtype=np.uint8).view(x.dtype) if self.source is x else None
        return self.evaluate(x.producer) if x.producer and x.producer.kind in DEFINITIONS else None


@rule("build_lookup_table", kinds=("quantize",))
def build_lookup_table(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a quantized elementwise function of one 8-bit tensor into a 256-entry table lookup."""
    evaluator = _TableEvaluator(uses)
    if operation.outputs[0].dtype not in QUANTIZED_DTYPES or (values := evaluator.evaluate(operation)) is None:
        return None
    if (x := evaluator.source) is None or evaluator.is_per_column:
        return None
    is_identity = values.dtype == x.dtype and (values.view(np.uint8) == np.arange(256)).all()
    return x if is_identity else emit("table_lookup", x, make_constant(values))


@rule("build_column_lookup_tables", kinds=("quantize",))
def build_column_lookup_tables(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a quantized elementwise function of one 8-bit tensor and per-column constants into per-column tables."""
    evaluator, (result,) = _TableEvaluator(uses), operation.outputs
    if result.dtype not in QUANTIZED_DTYPES or not result.ndim or not isinstance(columns := result.shape[-1], int):
        return None
    if not _MIN_COLUMNS <= columns <= _MAX_COLUMNS or dims.is_provably_true(
        result.size < thresholds.min_column_table_rows * columns
    ):
        return None
    if (
        evaluator.evaluate(operation) is None
        or not evaluator.is_per_column
        or (x := evaluator.source) is None
        or x.shape != result.shape
    ):
        return None
    tables = np.empty((columns, 256), result.dtype)
    for start in range(0, columns, _BLOCK_COLUMNS):
        block = slice(start, start + _BLOCK_COLUMNS)
        tables[block] = _TableEvaluator(uses, block).evaluate(operation)
    return emit("table_lookup_per_column", x, make_constant(tables))


def select_table_lookup(context: LoweringContext) -> None:
    (x, table) = map(context.get_dense_view, context.operation.inputs)
    out = context.allocate_result(context.operation.outputs[0])
    context.emit_call("table_lookup", in_place=[(x, out)], x=x, count=x.size, table=table, out=out)


def select_column_table_lookup(context: LoweringContext) -> None:
    (x, tables) = map(context.get_dense_view, context.operation.inputs)
    out = context.allocate_result(context.operation.outputs[0])
    rows, columns = dims.product(x.shape[:-1]), x.shape[-1]
    context.emit_call(
        "table_lookup_per_column", in_place=[(x, out)], x=x, rows=rows, columns=columns, tables=tables, out=out
    )
