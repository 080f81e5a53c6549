"""Rewrites reductions over broadcast arithmetic, such as hand-written matrix products and pairwise distances."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.graph import Operand, Operation, Subgraph, dims
from nnrt.ir.attributes import ReduceAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import DEFINITIONS
from nnrt.kernels import LANES
from nnrt.passes import layout
from nnrt.passes.rewriting import Rule, UseCounts, apply_rules, rule
from nnrt.target.thresholds import thresholds

_MIN_LONG_AXIS_SIZE = 2 * LANES
_MIN_SIZE_RATIO = 4  # The result-to-operand size ratio above which transposing the operand is negligible.
_MIN_ROWS = 8  # Amortizes the matmul's higher set-up cost.


@rule("replace_sum_with_matmul", kinds=("reduce",))
def replace_sum_with_matmul(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `sum(x * v, axis)`, with `v` broadcast over the rows or columns of `x`, into matmul."""
    (terms,), (result,), axes = operation.inputs, operation.outputs, operation.get_attributes(ReduceAttributes)["axes"]
    product = uses.match_sole_producer(terms, "multiply")
    if (
        not product
        or operation.get_attributes(ReduceAttributes)["function"] != "sum"
        or len(axes) != 1
        or terms.dtype != np.float32
    ):
        return None
    if dims.is_provably_true(terms.size < thresholds.min_broadcast_product_size):
        return None
    for x, vector in (product.inputs, product.inputs[::-1]):
        if x.shape == terms.shape and (total := _try_emit_matmul(x, vector, axes[0])) is not None:
            return ops.reshape(total, result.shape)
    return None


def _try_emit_matmul(x: Operand, vectors: Operand, axis: int) -> Operand | None:
    """Return the matmul if `vectors` has some leading axes of `x` and, of the others, only `axis`; else None."""
    shape, depth = (1,) * (x.ndim - vectors.ndim) + vectors.shape, x.shape[axis]
    first = next((index for index in range(axis) if shape[index] != x.shape[index]), axis)
    batch, rows, columns = map(dims.product, (x.shape[:first], x.shape[first:axis], x.shape[axis + 1 :]))
    if shape[axis] != depth or vectors.size != batch * depth:
        return None
    batch_shape = () if batch == 1 else (batch,)
    if columns == 1 and dims.is_provably_true(depth >= LANES) and not dims.is_provably_true(rows < _MIN_ROWS):
        return ops.reshape(x, (*batch_shape, rows, depth)) @ ops.reshape(vectors, (*batch_shape, depth, 1))
    if rows == 1 and dims.is_provably_true(columns >= LANES) and not dims.is_provably_true(depth < _MIN_ROWS):
        return ops.reshape(vectors, (*batch_shape, 1, depth)) @ ops.reshape(x, (*batch_shape, depth, columns))
    return None


@rule("fuse_exponential_sum", kinds=("reduce",), requires=("exp",))
def fuse_exponential_sum(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `sum(exp(x - shift))`, the core of a log-sum-exp, into one `fused_reduce`."""
    (result,), axes = operation.outputs, operation.get_attributes(ReduceAttributes)["axes"]
    exponential = uses.match_sole_producer(operation.inputs[0], "exp")
    difference = uses.match_sole_producer(exponential.inputs[0], "subtract") if exponential else None
    if not difference or operation.get_attributes(ReduceAttributes)["function"] != "sum" or result.dtype != np.float32:
        return None
    x, shift = difference.inputs
    if x.shape != operation.inputs[0].shape or (1,) * (x.ndim - shift.ndim) + shift.shape != result.shape:
        return None
    return emit("fused_reduce", x, shift, function="exponentials", axes=axes, is_mean=False)


def put_long_axis_last(main: Subgraph) -> None:
    """Transpose broadcasts that feed a reduction, so that their longest axis is innermost.

    A short last axis, such as point coordinates, leaves most vector lanes idle. The inverse transpose then sinks
    through the reduction.
    """
    orders = {
        source: order
        for graph in main.walk_subgraphs()
        for source, order in _find_short_axis_broadcasts(graph, graph is main)
    }

    def transpose_broadcast(operation: Operation, _: UseCounts) -> Any:
        return layout.apply_before_transpose(operation, orders[operation]) if operation in orders else None

    if orders:  # A second sweep would sink the operands' transposes, and undo the first.
        apply_rules(main, [Rule("transpose_broadcast", ("elementwise",), transpose_broadcast), *layout.RULES], sweeps=1)


def _find_short_axis_broadcasts(graph: Subgraph, is_main: bool) -> list[tuple[Operation, tuple[int, ...]]]:
    """Return each short-axis broadcast that feeds a reduction, with the permutation from its preferred axis order."""
    matches, reduced, local_operands = [], set[Operand](), graph.get_defined_operands()
    for operation in reversed(graph.operations):
        if operation.kind == "reduce":
            reduced.add(operation.inputs[0])
        elif not reduced.isdisjoint(operation.outputs) and DEFINITIONS[operation.kind].is_elementwise:
            (result,) = operation.outputs
            full_size_inputs = [x for x in operation.inputs if x.shape == result.shape]
            reduced.update(full_size_inputs)
            # The transpose of a loop-invariant operand is hoisted out of the loop.
            is_cheap = all(
                (x not in local_operands and not is_main)
                or dims.is_provably_true(_MIN_SIZE_RATIO * x.size <= result.size)
                for x in operation.inputs
            )
            is_broadcast = any(x.size not in (1, result.size) for x in operation.inputs)
            if is_cheap and is_broadcast and (axes := _get_restoring_permutation(result)):
                matches.append((operation, axes))
    return matches


def _get_restoring_permutation(x: Operand) -> tuple[int, ...] | None:
    if x.ndim < 2 or not dims.is_provably_true(dims.all_of(x.shape[-1] > 1, x.shape[-1] < LANES)):
        return None
    lengths = [dims.estimate_value(size, _MIN_LONG_AXIS_SIZE) for size in x.shape]
    longest = max(reversed(range(x.ndim)), key=lengths.__getitem__)
    order = [x.ndim - 1, *(axis for axis in range(x.ndim - 1) if axis != longest), longest]
    return tuple(map(order.index, range(x.ndim))) if lengths[longest] >= _MIN_LONG_AXIS_SIZE else None
