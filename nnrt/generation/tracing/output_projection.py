"""Separates the product that computes a decoder's logits, so that each branch of the loop has its own copy.

A step inside the prompt then skips it, and in greedy search its only user is the argmax, which a backend can fuse.
"""

import numpy as np

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.builder import get_current_scope
from nnrt.ir.inlining import GraphCloner
from nnrt.ir.registry import DEFINITIONS
from nnrt.ir.tensor import Tensor

_ROW_WISE_KINDS = frozenset({"matmul", "reshape", "broadcast", "from_dims", "fit_quantization"})
_HIDDEN_STATE_KINDS = frozenset({"add", "multiply", "normalize", "slice"})


class OutputProjection:
    """The operations of the current scope from the last hidden state to `logits`, of shape (rows, tokens, ids)."""

    def __init__(self, logits: Tensor) -> None:
        scope = get_current_scope()
        self._logits = logits
        self._hidden, self._operations = _find_projection(scope.graph.operations, logits) or (logits, [])
        # Otherwise a copy would be eliminated as a common subexpression. The originals are dead code.
        originals = {output for operation in self._operations for output in operation.outputs}
        scope.cse_table = {key: results for key, results in scope.cse_table.items() if originals.isdisjoint(results)}

    @property
    def token_count(self) -> Dim:
        return self._logits.shape[1]

    def compute_logits(self, count: Dim) -> Tensor:
        """Emit the projection of the last `count` tokens in the current scope, and return their float32 logits."""
        cloner = GraphCloner()
        cloner.values[self._hidden] = ops.slice_axis(self._hidden, 1, self.token_count - count, count)
        if symbol := dims.as_symbol(self.token_count):
            cloner.symbols[symbol] = count
        for operation in self._operations:
            cloner.clone_operation(operation)
        return cloner.map_value(self._logits).astype(np.float32)


def _is_weight(x: Operand) -> bool:
    if x.value is not None:
        return True
    return dims.is_static(x.shape) and bool(
        x.producer and x.producer.inputs and all(map(_is_weight, x.producer.inputs))
    )


def _find_projection(operations: list[Operation], logits: Tensor) -> tuple[Tensor, list[Operation]] | None:
    """Return the hidden state and the operations after it, or None unless they are row-wise and include a product."""
    if logits.shape[1] != 1 and not dims.as_symbol(logits.shape[1]):
        return None
    frontier: set[Operand] = {logits}
    selected: list[Operation] = []
    for operation in reversed(operations):
        if frontier.isdisjoint(operation.outputs):
            continue
        if operation.kind in _HIDDEN_STATE_KINDS and len(frontier) == 1 and any(x.kind == "matmul" for x in selected):
            (hidden,) = frontier
            if isinstance(hidden, Tensor) and hidden.ndim == 3 and hidden.shape[:2] == logits.shape[:2]:
                return hidden, selected[::-1]
        is_row_wise = operation.kind in _ROW_WISE_KINDS or DEFINITIONS[operation.kind].is_elementwise
        if not is_row_wise or (operation.kind == "matmul" and not _is_weight(operation.inputs[1])):
            return None
        selected.append(operation)
        frontier = frontier.difference(operation.outputs).union(x for x in operation.inputs if not _is_weight(x))
    return None
