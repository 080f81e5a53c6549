"""Shrinks the matrix multiplications in loops, where the time of each is dominated by reading its weights."""

import enum
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.ir.attributes import AxisAttributes, SliceAttributes
from nnrt.ir.builder import make_constant
from nnrt.passes.induction_variables import find_induction_variables
from nnrt.passes.rewriting import Rule, UseCounts, apply_rules, describe_rules, match_producer
from nnrt.target.thresholds import thresholds

_MAX_TABLE_BYTES = 4 << 20


class _Dependence(enum.IntEnum):
    """What a value in a loop depends on: no carry, only induction variables, or the state."""

    INVARIANT = enum.auto()
    INDUCTION = enum.auto()
    STATE = enum.auto()


def shrink_loop_products(main: Subgraph) -> None:
    """Split or precompute the parts of a loop's matrix multiplications that do not depend on its state."""
    if loops := [operation for operation in main.walk_operations() if operation.kind == "while"]:
        apply_rules(main, _create_rules(_CarryDependence(main, loops).get_dependence))


def _create_rules(get_dependence: Callable[[Operand], _Dependence]) -> list[Rule]:

    def split_matmul_over_concat(operation: Operation, _: UseCounts) -> Any:
        """Rewrite `concat(a, b) @ W` in a loop as `a @ Wa + b @ Wb`, to hoist the state-independent term."""
        x, weights = operation.inputs
        concat = match_producer(x, "concat")
        if (
            not concat
            or weights.value is None
            or weights.ndim != 2
            or concat.get_attributes(AxisAttributes)["axis"] != x.ndim - 1
        ):
            return None
        if get_dependence(x) is not _Dependence.STATE or not dims.is_static([part.shape[-1] for part in concat.inputs]):
            return None
        ends = list(itertools.accumulate(part.shape[-1] for part in concat.inputs))
        groups: dict[object, list[tuple[Operand, np.ndarray]]] = {}
        for part, rows in zip(concat.inputs, np.split(weights.value, ends[:-1]), strict=True):  # type: ignore[arg-type]
            group_key = part if _match_table_lookup(part, rows) else get_dependence(part)
            groups.setdefault(
                group_key if rows.nbytes >= thresholds.min_split_weight_bytes else _Dependence.STATE, []
            ).append((part, rows))
        if len(groups) == 1:
            return None
        terms = [
            ops.concat([part for part, _ in group], -1) @ make_constant(np.concatenate([rows for _, rows in group]))
            for _, group in sorted(groups.items(), key=lambda item: item[0] is _Dependence.STATE)
        ]
        return terms[-1] + sum(terms[1:-1], terms[0])

    def fold_matmul_into_table(operation: Operation, _: UseCounts) -> Any:
        """Rewrite `E[i] @ W` in a loop, with constant `E` and `W`, as the table lookup `(E @ W)[i]`."""
        x, weights = operation.inputs
        lookup = _match_table_lookup(x, weights.value) if get_dependence(x) is _Dependence.STATE else None
        if lookup is None:
            return None
        table, (result,) = make_constant(np.matmul(lookup.inputs[0].value, weights.value)), operation.outputs  # type: ignore[arg-type]
        if lookup.kind == "take":
            return ops.take(table, lookup.inputs[1]).reshape(result.shape)
        return ops.slice_axis(table, 0, lookup.get_attributes(SliceAttributes)["starts"][0], 1).reshape(result.shape)

    return [
        Rule("split_matmul_over_concat", ("matmul",), split_matmul_over_concat),
        Rule("fold_matmul_into_table", ("matmul",), fold_matmul_into_table),
    ]


LOOP_MATMUL_RULE_DESCRIPTIONS = describe_rules(_create_rules(lambda _: _Dependence.INVARIANT))


def _match_table_lookup(x: Operand, weights: np.ndarray | None) -> Operation | None:
    """Return the row lookup in a constant table that produces `x`, if `table @ weights` is small enough to store."""
    reshape = match_producer(x, "reshape")
    lookup = match_producer(reshape.inputs[0] if reshape else x, "slice", "take")
    table = lookup.inputs[0].value if lookup else None
    if lookup is None or table is None or weights is None or table.ndim != 2 or weights.ndim != 2:
        return None
    if lookup.kind == "take":
        is_whole_row = lookup.get_attributes(AxisAttributes)["axis"] == 0
    else:
        window = lookup.get_attributes(SliceAttributes)
        is_whole_row = window["sizes"] == (1, table.shape[1]) and window["steps"][1] == 1
    is_small = len(table) * weights.shape[1] * table.itemsize <= _MAX_TABLE_BYTES
    return lookup if is_whole_row and is_small and x.shape[-1] == table.shape[1] and table.dtype == np.float32 else None


class _CarryDependence:
    """Determines which kind of loop carry each operand depends on."""

    def __init__(self, main: Subgraph, loops: list[Operation]) -> None:
        self._cache = {carry: _Dependence.STATE for loop in loops for carry in loop.subgraphs[0].inputs}
        self._cache |= {
            counter.carry: _Dependence.INDUCTION
            for loop in loops
            for counter in find_induction_variables(loop).values()
        }
        for graph in main.walk_subgraphs():  # Program order keeps the recursion shallow.
            for operation in graph.operations:
                for output in operation.outputs:
                    self.get_dependence(output)

    def get_dependence(self, operand: Operand) -> _Dependence:
        if (operation := operand.producer) is None:
            return self._cache.get(operand, _Dependence.INVARIANT)
        if operand not in self._cache:
            # An input usually decides, and the other dependencies of a branch or a loop are costly to list.
            dependence = max(map(self.get_dependence, operation.inputs), default=_Dependence.INVARIANT)
            if dependence is not _Dependence.STATE:
                dependence = max([dependence, *map(self.get_dependence, operation.get_dependencies())])
            self._cache |= dict.fromkeys((operand, *operation.outputs), dependence)
        return self._cache[operand]
