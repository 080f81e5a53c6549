"""Matches attention whose scores are masked by a tensor that is computed from the model's inputs."""

import math

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.graph import Operand, Operation
from nnrt.ir.attributes import RangedAttentionAttributes
from nnrt.ir.registry import DEFINITIONS
from nnrt.passes.attention_recognition import match_nan_guard
from nnrt.passes.rewriting import get_uniform_value
from nnrt.passes.use_def import UseCounts, match_producer

_MAX_SCORE_OPERATIONS = 6


class MaskedAttention(Struct, frozen=True):
    """Attention whose intermediate results have no other users. Axis 0 of its operands and its result is the batch."""

    operations: list[Operation]
    """From the last, which produces the result, to the product of `query` and `key`."""
    query: Operand
    key: Operand
    value: Operand
    """The keys are along axis -2, as the queries are in `query`."""
    masking: Operation
    """The `add`, `where` or `ranged_attention` operation that applies the mask."""
    scores: Operand | None
    """The input of `masking` that holds the scores. None for `ranged_attention`."""

    @property
    def result(self) -> Operand:
        return self.operations[0].outputs[0]

    def get_token_axes(self) -> tuple[int, int]:
        """Return the axis of the keys in `key`, and the axis of the queries in the result."""
        return (2, 1) if self.scores is None else (-1, -2)

    def get_mask_inputs(self) -> list[Operand]:
        inputs = self.masking.inputs
        return [inputs[3], *inputs[5:]] if self.scores is None else [x for x in inputs if x is not self.scores]

    def get_scale(self) -> float:
        """Return the factor that `ranged_attention` applies to the scores. Its soft cap only shrinks them."""
        return self.masking.get_attributes(RangedAttentionAttributes)["scale"]

    def emit_additive_mask(self) -> Operand:
        """Emit what is added to each score. A value that replaces a score counts as added to a score of zero."""
        first, *others = self.get_mask_inputs()
        if self.scores is None:
            key_indices = ops.arange(self.value.shape[-2])
            starts, ends = ops.split(first, 2, -1)
            bias = others[0] if others else np.float32(0)
            return ops.where((key_indices >= starts) & (key_indices < ends), bias, np.float32(-math.inf))
        if self.masking.kind == "add":
            return first
        return ops.where(first, *(np.float32(0) if x is self.scores else x for x in self.masking.inputs[1:]))


def match_masked_attention(operation: Operation, uses: UseCounts, hoistable: set[Operand]) -> MaskedAttention | None:
    """Match `operation` as the last one of a float32 attention whose mask is in `hoistable` or constant."""
    if operation.kind not in ("matmul", "ranged_attention") or operation.outputs[0].dtype != np.float32:
        return None
    if operation.kind == "matmul":
        attention = _match_decomposed_attention(operation, uses, hoistable)
    else:
        query, key, value, _, sinks, *bias = operation.inputs
        is_supported = all(x.dtype == np.float32 for x in bias) and get_uniform_value(sinks) == -math.inf
        attention = MaskedAttention([operation], query, key, value, operation, None) if is_supported else None
    if attention and all(x in hoistable or x.value is not None for x in attention.get_mask_inputs()):
        return attention
    return None


def _match_softmax(weights: Operand, uses: UseCounts, hoistable: set[Operand]) -> list[Operation] | None:
    """Match a softmax along the last axis, whose NaN values or fully masked rows may be replaced by zero."""
    operations: list[Operation] = []
    if uses[weights] != 1:
        return None
    if guard := match_producer(weights, "where"):
        condition, replacement, weights = guard.inputs
        if get_uniform_value(replacement) != 0 or guard.outputs[0].shape != weights.shape:
            return None
        if condition.producer and match_nan_guard(guard.outputs[0], uses) is not None:
            operations = [guard, condition.producer]
        elif condition in hoistable and uses[weights] == 1:
            operations = [guard]
        else:
            return None
    softmax = match_producer(weights, "softmax")
    return (
        [*operations, softmax] if softmax and softmax.attributes == {"axis": weights.ndim - 1, "log": False} else None
    )


def _match_decomposed_attention(product: Operation, uses: UseCounts, hoistable: set[Operand]) -> MaskedAttention | None:
    (weights, value), (result,) = product.inputs, product.outputs
    if not (softmax_operations := _match_softmax(weights, uses, hoistable)):
        return None
    operations, x = [product, *softmax_operations], softmax_operations[-1].inputs[0]
    chain: list[tuple[Operation, Operand]] = []  # Each elementwise operation on the scores, and its input scores.
    while x.producer and x.producer.kind != "matmul":
        producer = x.producer
        sources = [source for source in producer.inputs if source not in hoistable and source.value is None]
        is_elementwise = producer.kind in DEFINITIONS and DEFINITIONS[producer.kind].is_elementwise
        if not is_elementwise or uses[x] != 1 or len(sources) != 1 or len(chain) == _MAX_SCORE_OPERATIONS:
            return None
        x = sources[0]
        chain.append((producer, x))
    if not chain or not x.producer or uses[x] != 1 or x.shape != weights.shape:
        return None
    (masking, scores), (query, key) = chain[0], x.producer.inputs
    if masking.kind not in ("add", "where") or scores.dtype != np.float32 or result.ndim < 3:
        return None
    if any((y.ndim, y.shape[0]) != (result.ndim, result.shape[0]) for y in (query, key, value)):
        return None
    if key.shape[-1] != value.shape[-2] or query.shape[-2] != result.shape[-2]:
        return None
    operations += [*(operation for operation, _ in chain), x.producer]
    return MaskedAttention(operations, query, key, value, masking, scores)
