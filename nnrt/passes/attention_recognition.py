"""Recognizes causal attention and rotary embeddings in the decomposed forms that exporters emit."""

import functools
import math
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.graph import Operand, Operation, dims
from nnrt.ir.attributes import AxisAttributes
from nnrt.ir.builder import emit, require, use_node_name
from nnrt.ir.operations.attention import attend_to_ranges
from nnrt.passes.expressions import match_scalar_operation, strip_reshapes
from nnrt.passes.movement import match_axis_slice
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule

_DTYPES = (np.float16, np.float32)
_MAX_MASK_TERMS = 16


def match_nan_guard(weights: Operand, uses: UseCounts) -> Operand | None:
    """Match `weights` as `where(isnan(x), 0, x)`, with which exporters zero a fully masked row, and return `x`."""
    if not (guard := uses.match_sole_producer(weights, "where")):
        return None
    condition, replacement, x = guard.inputs
    is_nan = uses.match_sole_producer(condition, "not_equal")
    is_guard = is_nan and all(y is x for y in is_nan.inputs) and get_uniform_value(replacement) == 0
    return x if is_guard and uses[x] == 3 and x.shape == weights.shape else None


def extract_scale(x: Operand, uses: UseCounts, max_depth: int = 3) -> tuple[Operand, float]:
    """Split `x` into an unscaled operand and a scalar, looking through up to `max_depth` reshapes and transposes."""
    source, factor = match_scalar_operation(x, "multiply", "divide")
    if factor is not None and uses[x] == 1 and source.shape == x.shape and 1e-9 < abs(factor) < 1e9:
        return source, factor
    if max_depth and (producer := uses.match_sole_producer(x, "reshape", "transpose")):
        source, factor = extract_scale(producer.inputs[0], uses, max_depth - 1)
        return (x, 1) if factor == 1 else (emit(producer.kind, source, **producer.attributes), factor)
    return x, 1


def _match_repeated_heads(x: Operand) -> Operand | None:
    """Match `x` as each head of a tensor of shape (batch, heads, length, size) repeated, and return that tensor."""
    reshape = match_producer(x, "reshape") if x.ndim == 4 else None
    broadcast = reshape and match_producer(reshape.inputs[0], "broadcast")
    if not broadcast or (repeated := broadcast.outputs[0]).ndim != 5:
        return None
    (source,), (batch_size, head_count, _, *sizes) = broadcast.inputs, repeated.shape
    if source.shape != (batch_size, head_count, 1, *sizes) or (x.shape[0], *x.shape[2:]) != (batch_size, *sizes):
        return None
    return emit("reshape", source, shape=(batch_size, head_count, *sizes))


def match_grouped_heads(key: Operand, value: Operand) -> tuple[Operand, Operand] | None:
    """Return the keys and values before their heads were repeated for grouped-query attention, or None."""
    key_source, value_source = _match_repeated_heads(key), _match_repeated_heads(value)
    if key_source is None or value_source is None or key_source.shape[1] != value_source.shape[1]:
        return None
    return (key_source, value_source) if dims.is_static((key.shape[1], key_source.shape[1])) else None


class _MaskTerms(Struct, frozen=True):
    """The conditions under which a query attends to a key."""

    starts: list[Operand]
    """Lower bounds of the key index, for each query."""
    ends: list[Operand]
    others: list[Operand]


def _is_key_index(x: Operand, key_count: dims.Dim) -> bool:
    if x.dtype != np.int64 or x.shape[-1:] != (key_count,) or x.size != key_count:
        return False
    if x.value is not None:
        return np.array_equal(x.value.reshape(-1), np.arange(x.value.size))
    return match_producer(strip_reshapes(x), "iota") is not None


def _split_mask(mask: Operand, key_count: dims.Dim) -> _MaskTerms:
    """Split a conjunction into its comparisons with the key index and its other terms."""
    terms, worklist = _MaskTerms([], [], []), [mask]
    for _ in range(_MAX_MASK_TERMS):
        if not worklist:
            break
        x = worklist.pop()
        if producer := match_producer(x, "bitwise_and", "broadcast"):
            worklist += producer.inputs
        elif x.value is None or not x.value.all():
            comparison = match_producer(x, "less", "less_equal")
            a, b = comparison.inputs if comparison else (x, x)
            if comparison and _is_key_index(a, key_count) and b.shape[-1:] in ((), (1,)):
                terms.ends.append(ops.minimum(b, key_count) + (comparison.kind == "less_equal"))
            elif comparison and _is_key_index(b, key_count) and a.shape[-1:] in ((), (1,)):
                terms.starts.append(ops.minimum(a, key_count) + (comparison.kind == "less"))
            else:
                terms.others.append(x)
    terms.others.extend(worklist)
    return terms


def _match_boolean_mask(bias: Operand) -> Operand | None:
    """Match `bias` as `where(mask, 0, -inf)`, and return `mask`."""
    while broadcast := match_producer(bias, "broadcast"):
        bias = broadcast.inputs[0]
    selection = match_producer(bias, "where")
    is_mask = selection and [get_uniform_value(x) for x in selection.inputs[1:]] == [0, -math.inf]
    return selection.inputs[0] if selection and is_mask else None


@rule("recognise_causal_attention", kinds=("matmul",))
def recognise_causal_attention(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite attention whose boolean mask compares key indices with `ranged_attention`, which needs no such mask."""
    (guarded, value), (result,) = operation.inputs, operation.outputs
    weights = match_nan_guard(guarded, uses) if result.ndim == 4 and result.dtype in _DTYPES else None
    softmax = None if weights is None else match_producer(weights, "softmax")
    if not softmax or softmax.attributes != {"axis": 3, "log": False}:
        return None
    masking = uses.match_sole_producer(softmax.inputs[0], "add")
    for scores, bias in (masking.inputs, masking.inputs[::-1]) if masking else ():
        unscaled, scale = extract_scale(scores, uses, 0)
        product, mask = uses.match_sole_producer(unscaled, "matmul"), _match_boolean_mask(bias)
        if not masking or not product or mask is None or scores.shape != softmax.outputs[0].shape:
            continue
        if any(x.ndim != 4 or x.shape[:2] != result.shape[:2] for x in (*product.inputs, value)):
            continue
        terms = _split_mask(mask, value.shape[2])
        bounds = [*terms.starts, *terms.ends]
        if not bounds or any(x.shape[-3:-2] not in ((), (1,)) for x in bounds):
            continue
        for check in (*product.checks, *masking.checks):
            require(check.condition, check.message, *check.values)
        (query, query_scale), (key, key_scale) = (extract_scale(x, uses) for x in product.inputs)
        key, value = match_grouped_heads(ops.matrix_transpose(key), value) or (ops.matrix_transpose(key), value)
        return _emit_ranged_attention(query, key, value, terms, scale * query_scale * key_scale)
    return None


def _emit_ranged_attention(query: Any, key: Any, value: Any, terms: _MaskTerms, scale: float) -> Operand:
    start = functools.reduce(ops.maximum, terms.starts) if terms.starts else 0
    end = functools.reduce(ops.minimum, terms.ends) if terms.ends else value.shape[2]
    shape = (query.shape[0], 1, query.shape[2], 1)
    key_ranges = ops.concat([ops.broadcast_to(bound, shape) for bound in (start, end)], 3)
    bias = None
    if terms.others:
        zero, infinity = (query.dtype.type(x) for x in (0, -math.inf))
        bias = ops.where(functools.reduce(ops.logical_and, terms.others), zero, infinity)
    output = attend_to_ranges(query, key, value, key_ranges, bias=bias, scale=scale, zeroes_nan_weights=True)
    return ops.moveaxis(output, 1, 2)


def _match_rotated_halves(rotated: Operand, uses: UseCounts) -> Operand | None:
    """Match `rotated` as `concat(-x[..., half:], x[..., :half])`, and return `x`."""
    concat = uses.match_sole_producer(rotated, "concat")
    if not concat or concat.get_attributes(AxisAttributes)["axis"] != 3 or len(concat.inputs) != 2:
        return None
    negation, half = match_producer(concat.inputs[0], "negative"), concat.inputs[0].shape[3]
    high, low = negation and match_axis_slice(negation.inputs[0], 3), match_axis_slice(concat.inputs[1], 3)
    if not high or not low or high[0] is not low[0] or not isinstance(half, int):
        return None
    return low[0] if (high[1], low[1], low[0].shape[3], rotated.shape[3]) == (half, 0, 2 * half, 2 * half) else None


@rule("recognise_rotary", kinds=("add",))
def recognise_rotary(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `x * cos + rotate_half(x) * sin` as `rotary`."""
    (result,) = operation.outputs
    products = [uses.match_sole_producer(x, "multiply") for x in operation.inputs]
    if result.ndim != 4 or result.dtype not in _DTYPES or not products[0] or not products[1]:
        return None
    for first, second in ((products[0], products[1]), (products[1], products[0])):
        for rotated, sines in (second.inputs, second.inputs[::-1]):
            x = _match_rotated_halves(rotated, uses)
            others = [y for y in first.inputs if y is not x]
            if x is None or x.shape != result.shape or len(others) != 1:
                continue
            tables = [ops.reshape(y, (1,) * (4 - y.ndim) + y.shape) for y in (others[0], sines)]
            if all(y.shape[3] == x.shape[3] for y in tables):
                with use_node_name(first.name):
                    return emit("rotary", x, *tables, pair_count=x.shape[3] // 2, is_interleaved=False)
    return None
