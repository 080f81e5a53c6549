"""Upper bounds on the magnitudes of a graph's values, which prove that a mask gives a key a weight of exactly zero.

A finite bound also proves that a tensor holds no NaN. The bounds ignore rounding, for which users leave a margin.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from nnrt.executor.memory import release_mapped_pages
from nnrt.executor.plan_threads import get_plan_threads
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.attributes import DequantizeBlocksAttributes, NormalizeAttributes, ReduceAttributes
from nnrt.kernels.gemm.weight_packing import sum_squares
from nnrt.passes.dead_rows.head_norms import bound_head_norm
from nnrt.passes.dead_rows.masked_attention import MaskedAttention
from nnrt.passes.dead_rows.spans import get_axis_span

ASSUMED_BOUND = 1e6
"""The bound of each tensor whose producer has no rule here. The caller must check it at run time."""
_MAX_BOUND = 1e30  # Adding a larger score to float32's minimum may overflow.
_MAX_NORMALIZED_BOUND = 1e15  # The sum of the squares of larger values may overflow float32.
_MAGNITUDE_PRESERVING_KINDS = (
    *("reshape", "transpose", "broadcast", "slice", "concat", "cast"),
    *("negative", "abs", "maximum", "minimum", "where"),
)
_UNIT_RANGE_KINDS = ("tanh", "erf", "sigmoid", "sin", "cos")


class MagnitudeBounds:
    """The bounds of `targets`, which `operations` compute. They hold if those of `assumed_operands` do.

    With `uses_head_norms`, the products of queries and keys get tighter bounds, which take longer to compute.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        targets: Iterable[Operand],
        attentions: Mapping[Operation, MaskedAttention],
        uses_head_norms: bool,
    ) -> None:
        self._attentions = attentions
        self._product_bounds = {
            attention.operations[-1]: _bound_query_key_product(attention) if uses_head_norms else math.inf
            for attention in attentions.values()
        }
        self._bounds: dict[Operand, float] = {}
        required, derived = dict.fromkeys(targets), []
        for operation in reversed(operations):
            if len(operation.outputs) == 1 and operation.outputs[0] in required and self._has_rule(operation):
                derived.append(operation)
                del required[operation.outputs[0]]
                required |= dict.fromkeys(self._get_sources(operation))
        self.assumed_operands = [x for x in required if x.value is None]
        self._bounds |= dict.fromkeys(self.assumed_operands, ASSUMED_BOUND)
        for operation in reversed(derived):
            bound = self._apply_rule(operation)
            self._bounds[operation.outputs[0]] = bound if bound <= _MAX_BOUND else math.inf

    def get_bound(self, x: Operand) -> float:
        """Return the bound of `x`, which is infinite if none is proved."""
        if x not in self._bounds:
            assert x.value is not None
            bound = max(float(x.value.max(initial=0)), -float(x.value.min(initial=0)))
            self._bounds[x] = bound if math.isfinite(bound) else math.inf
        return self._bounds[x]

    def get_score_bound(self, attention: MaskedAttention) -> float:
        """Return the bound of the scores before the mask."""
        if attention.scores is not None:
            return self.get_bound(attention.scores)
        depth = dims.get_bounds(attention.query.shape[-1])[1]
        bound = depth * self.get_bound(attention.query) * self.get_bound(attention.key)
        return abs(attention.get_scale()) * min(bound, self._product_bounds[attention.masking])

    def _has_rule(self, operation: Operation) -> bool:
        kind, inputs = operation.kind, operation.inputs
        if operation in self._attentions:
            return True
        if kind in ("dequantize", "dequantize_blocks"):
            return all(x.value is not None for x in inputs[1:])
        if kind == "divide":
            return inputs[1].value is not None
        if kind == "reduce":
            return operation.get_attributes(ReduceAttributes)["function"] in ("mean", "min", "max") and all(
                dims.is_provably_true(size > 0) for size in inputs[0].shape
            )
        if any(x.dtype.kind != "f" for x in (*self._get_sources(operation), *operation.outputs)):
            return False
        return kind in (*_MAGNITUDE_PRESERVING_KINDS, *_UNIT_RANGE_KINDS, *_ARITHMETIC_RULES, "matmul", "normalize")

    def _get_sources(self, operation: Operation) -> list[Operand]:
        """Return the operands whose bounds the rule for `operation` reads."""
        if attention := self._attentions.get(operation):
            return get_bounded_operands(attention)
        if operation.kind in ("dequantize", "dequantize_blocks"):
            return []
        if operation.kind == "matmul" and operation.inputs[1].value is not None:
            return operation.inputs[:1]
        return operation.inputs[operation.kind == "where" :]

    def _apply_rule(self, operation: Operation) -> float:
        kind, inputs = operation.kind, operation.inputs
        bounds = list(map(self.get_bound, self._get_sources(operation)))
        if math.inf in bounds:
            return math.inf
        if attention := self._attentions.get(operation):  # The weights of each query sum to at most 1.
            return self.get_bound(attention.value) if self.get_score_bound(attention) <= _MAX_BOUND else math.inf
        if kind in _ARITHMETIC_RULES:
            return _ARITHMETIC_RULES[kind](bounds)
        if kind in _UNIT_RANGE_KINDS:
            return 1
        if kind == "divide":
            smallest = float(np.abs(np.asarray(inputs[1].value)).min(initial=math.inf))
            return bounds[0] / smallest if smallest else math.inf
        if kind == "matmul":
            depth = dims.get_bounds(inputs[0].shape[-1])[1]
            if (weights := inputs[1].value) is None:
                return min(depth * math.prod(bounds), self._product_bounds.get(operation, math.inf))
            # By the Cauchy-Schwarz inequality, which needs one pass over the weights.
            return bounds[0] * math.sqrt(depth * _compute_max_squared_norm(weights))
        if kind == "normalize":
            attributes = operation.get_attributes(NormalizeAttributes)
            size = dims.get_bounds(dims.product(inputs[0].shape[axis] for axis in attributes["axes"]))[1]
            is_finite = attributes["epsilon"] >= np.finfo(np.float32).tiny and bounds[0] <= _MAX_NORMALIZED_BOUND
            return math.sqrt(size) if is_finite else math.inf
        if kind in ("dequantize", "dequantize_blocks"):
            is_packed = kind == "dequantize_blocks"
            bits = (
                operation.get_attributes(DequantizeBlocksAttributes)["bits"]
                if is_packed
                else 8 * inputs[0].dtype.itemsize
            )
            return (2.0**bits + self.get_bound(inputs[2])) * self.get_bound(inputs[1])
        bound = max(bounds)
        return bound if bound <= float(np.finfo(operation.outputs[0].dtype).max) else math.inf


_ARITHMETIC_RULES: dict[str, Callable[[list[float]], float]] = {
    "add": sum,
    "subtract": sum,
    "multiply": math.prod,
    "rotary": lambda bounds: bounds[0] * (bounds[1] + bounds[2]),
}


def _compute_max_squared_norm(weights: np.ndarray) -> float:
    """Return the largest sum of the squares of a column of the (..., K, N) `weights`."""
    matrices = weights.astype(np.float32, copy=False).reshape(math.prod(weights.shape[:-2]), *weights.shape[-2:])
    _, column_sums = sum_squares(matrices, get_plan_threads().address)
    release_mapped_pages(weights)
    return float(column_sums.max(initial=0))


def _bound_query_key_product(attention: MaskedAttention) -> float:
    query, key, key_axis = attention.query, attention.key, -1 if attention.scores is None else -2
    return bound_head_norm(query, get_axis_span(query.shape, -1)) * bound_head_norm(
        key, get_axis_span(key.shape, key_axis)
    )


def get_bounded_operands(attention: MaskedAttention) -> list[Operand]:
    """Return the operands whose bounds give those of the scores and the result of `attention`."""
    return [attention.value, *([attention.query, attention.key] if attention.scores is None else [attention.scores])]
