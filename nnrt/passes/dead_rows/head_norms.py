"""Bounds the Euclidean norms of attention heads by the spectral norms of their projections.

This is slower than magnitude_bounds.py's elementwise rules, but tight enough to prove that -10000 masks a key.
"""

import math

import numpy as np

from nnrt.graph import Operand, Operation
from nnrt.ir.attributes import NormalizeAttributes
from nnrt.passes.dead_rows.spans import Span, map_span
from nnrt.passes.expressions import match_scalar_operation
from nnrt.passes.use_def import match_producer


def _match_constant_operation(x: Operand, kind: str) -> tuple[Operand, np.ndarray] | None:
    """Match `x` as `source <kind> constant`, with a scalar or a vector that does not broadcast `source`."""
    if (producer := match_producer(x, kind)) and producer.inputs[0].shape == x.shape:
        source, constant = producer.inputs
        if constant.value is not None and constant.shape[-1:] in ((), (constant.size,)):
            return source, constant.value.reshape(-1)
    return None


def bound_head_norm(x: Operand, span: Span) -> float:
    """Return a bound on the norms of the vectors along `span` of `x`, provided that they are finite, or infinity."""
    head_size, scale, offset = span.extent, 1.0, 0.0
    while (producer := x.producer) and isinstance(head_size, int):
        source, factor = match_scalar_operation(x, "multiply", "divide")
        if factor is not None:
            x, scale = source, scale * abs(factor)
        elif bias := _match_constant_operation(x, "add"):
            x, offset = bias[0], offset + scale * math.sqrt(head_size) * float(np.abs(bias[1]).max())
        elif producer.kind in ("reshape", "transpose", "slice") and (spans := map_span(producer, span)) and spans[0]:
            x, span = producer.inputs[0], spans[0]
        elif producer.kind == "matmul" and span.stride == 1:
            return scale * _bound_projection_norm(producer.inputs[0], producer.inputs[1], head_size) + offset
        else:
            break
    return math.inf


def _keeps_rows_intact(operation: Operation) -> bool:
    """Whether each row of the result of a reshape, slice or gather is a row of its input."""
    x = operation.inputs[0]
    is_reordered = operation.attributes.get("axis") == x.ndim - 1 or operation.attributes.get("steps", (1,))[-1] != 1
    return x.shape[-1:] == operation.outputs[0].shape[-1:] and not is_reordered


def _bound_projection_norm(x: Operand, matrix: Operand, head_size: int) -> float:
    """Bound each group of `head_size` columns of `x @ matrix`, where `x` is a scaled and shifted normalization."""
    weights = matrix.value
    if weights is None or weights.ndim != 2 or weights.shape[1] % head_size:
        return math.inf
    depth = len(weights)
    while (selection := match_producer(x, "reshape", "slice", "take")) and _keeps_rows_intact(selection):
        x = selection.inputs[0]
    x, shift = _match_constant_operation(x, "add") or (x, np.zeros(1, np.float32))
    x, gain = _match_constant_operation(x, "multiply") or (x, np.ones(1, np.float32))
    normalize = match_producer(x, "normalize")
    if not normalize or normalize.get_attributes(NormalizeAttributes)["axes"] != (x.ndim - 1,):
        return math.inf
    heads = (gain[:, None] * weights).reshape(depth, -1, head_size).swapaxes(0, 1)
    gram_matrices = heads.mT @ heads
    if not np.isfinite(gram_matrices).all():
        return math.inf
    shift_norms = np.linalg.norm((np.broadcast_to(shift, depth) @ weights).reshape(-1, head_size), axis=1)
    # A normalized row has a norm of at most sqrt(depth).
    return float((np.sqrt(depth * np.abs(np.linalg.eigvalsh(gram_matrices)).max(1)) + shift_norms).max())
