"""The operations of decoder layers: attention over key ranges, rotary embeddings and key-value cache updates.

Each query of `ranged_attention` has its own range of keys, as with causal masks, sliding windows and ragged batches.
It is one operation because a product with zero weights would propagate NaN and infinity from outside the range.
"""

import math

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, dims
from nnrt.ir.attributes import RangedAttentionAttributes, RotaryAttributes, UpdateCacheAttributes
from nnrt.ir.builder import emit, require
from nnrt.ir.operations.creation import full
from nnrt.ir.operations.movement import broadcast_to
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.shapes import replace_axis, unify_dtypes, unify_sizes
from nnrt.ir.tensor import Tensor


def _infer_attention(
    query: Operand, key: Operand, value: Operand, key_ranges: Operand, sinks: Operand, *bias: Operand, **_: float
) -> TensorType:
    if any(x.ndim != 4 for x in (query, key, value, key_ranges, sinks, *bias)) or key_ranges.dtype != np.int64:
        raise ModelError("the operands of attention must have rank 4, and its key ranges must be int64")
    batch_size, head_count, query_count, head_size = query.shape
    kv_head_count, key_count = key.shape[1:3]
    require(
        dims.equal(head_count % kv_head_count, 0),
        "{} heads are not a multiple of {} key heads",
        head_count,
        kv_head_count,
    )
    for name, x, expected_shape in (
        ("key", key, (batch_size, kv_head_count, key_count, head_size)),
        ("value", value, (batch_size, kv_head_count, key_count, value.shape[3])),
        ("key ranges", key_ranges, (batch_size, 1, query_count, 2)),
        ("sinks", sinks, (1, head_count, 1, 1)),
        *(("bias", x, (batch_size, head_count, query_count, key_count)) for x in bias),
    ):
        for axis, (size, expected_size) in enumerate(zip(x.shape, expected_shape, strict=True)):
            if not (name == "bias" and axis < 3 and size == 1):
                unify_sizes(size, expected_size, f"the actual and expected sizes of axis {axis} of the {name}")
    return unify_dtypes(query, key, value, sinks, kinds="f"), (batch_size, query_count, head_count, value.shape[3])


def _evaluate_attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    key_ranges: np.ndarray,
    sinks: np.ndarray,
    bias: np.ndarray | float = 0,
    *,
    scale: float,
    softcap: float,
    masked_score: float,
    zeroes_nan_weights: bool,
) -> np.ndarray:
    batch_size, head_count, query_count, _ = query.shape
    bias = np.broadcast_to(bias, (*query.shape[:3], key.shape[2]))
    output = np.zeros((batch_size, query_count, head_count, value.shape[3]), query.dtype)
    for batch_index, head, row in np.ndindex(batch_size, head_count, query_count):
        kv_head, keys = head * key.shape[1] // head_count, slice(*key_ranges[batch_index, 0, row].clip(0))
        scores = key[batch_index, kv_head, keys] @ query[batch_index, head, row].astype(np.float64) * scale
        scores = (np.tanh(scores / softcap) * softcap if softcap else scores) + bias[batch_index, head, row, keys]
        if not (scores <= masked_score).all():
            scores = np.append(scores, sinks[0, head])
            weights = np.exp(scores - scores.max())
            weights = np.nan_to_num(weights / weights.sum(), nan=0 if zeroes_nan_weights else np.nan)
            output[batch_index, row, head] = weights[:-1] @ value[batch_index, kv_head, keys]
    return output


define_operation(
    "ranged_attention",
    _infer_attention,
    _evaluate_attention,
    is_foldable=False,
    attributes=RangedAttentionAttributes,
    description="(query, key, value, key_ranges, sinks[, bias]): attention over a key range per query.",
)


def attend_to_ranges(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_ranges: Tensor,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale: float,
    softcap: float = 0,
    masked_score: float = -math.inf,
    zeroes_nan_weights: bool = False,
) -> Tensor:
    """Return the softmax-weighted sums of `value`, with shape (batch, queries, heads, size).

    `query`, `key` and `value` have shape (batch, heads, length, size), and each head of `key` and `value` serves a
    group of adjacent heads of `query`. `key_ranges` broadcasts to (batch, 1, queries, 2): the first key of each query
    and the one after its last, which are clamped to the length. `sinks` has, for each head, the score of one more key
    whose value is zero. A query with no score above `masked_score` gets zeros. With `zeroes_nan_weights`, a softmax
    that is NaN gives weights of zero.
    """
    batch_size, head_count, query_count, _ = query.shape
    key_ranges = broadcast_to(key_ranges, (batch_size, 1, query_count, 2))
    sinks = full((head_count,), -math.inf, dtype=query.dtype) if sinks is None else sinks
    inputs = [query, key, value, key_ranges, sinks.reshape(1, head_count, 1, 1)]
    if bias is not None:
        bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
        # A symbolic size may be 1 at run time. A static 1 is kept, so that a float16 bias is converted unexpanded.
        sizes = [1 if size == 1 else full_size for size, full_size in zip(bias.shape[:3], query.shape[:3], strict=True)]
        inputs.append(broadcast_to(bias, (*sizes, key.shape[2])))
    return emit(
        "ranged_attention",
        *inputs,
        scale=scale,
        softcap=softcap,
        masked_score=masked_score,
        zeroes_nan_weights=zeroes_nan_weights,
    )


def _infer_rotary(x: Operand, cosines: Operand, sines: Operand, *, pair_count: Dim, is_interleaved: bool) -> TensorType:
    if any(operand.ndim != 4 for operand in (x, cosines, sines)):
        raise ModelError("the operands of a rotary embedding must have rank 4")
    require(2 * pair_count <= x.shape[3], "{} rotated pairs exceed the head size {}", pair_count, x.shape[3])
    has_two_angles = not is_interleaved and cosines.shape[3] == 2 * pair_count
    for table in (cosines, sines):
        unify_sizes(table.shape[3], pair_count * (1 + has_two_angles), "the actual and expected numbers of angles")
        for axis, (size, full_size) in enumerate(zip(table.shape[:3], x.shape, strict=False)):
            is_valid = dims.any_of(dims.equal(size, 1), dims.equal(size, full_size))
            require(is_valid, f"axis {axis} of the angles has size {{}}, expected 1 or {{}}", size, full_size)
    return unify_dtypes(x, cosines, sines, kinds="f"), x.shape


def _evaluate_rotary(
    x: np.ndarray, cosines: np.ndarray, sines: np.ndarray, *, pair_count: int, is_interleaved: bool
) -> np.ndarray:
    first = np.arange(pair_count) * (2 if is_interleaved else 1)
    second, result = first + (1 if is_interleaved else pair_count), x.astype(np.float64)
    a, b, offset = result[..., first], result[..., second], cosines.shape[3] - pair_count
    result[..., first] = a * cosines[..., :pair_count] - b * sines[..., :pair_count]
    result[..., second] = b * cosines[..., offset:] + a * sines[..., offset:]
    return result


define_operation(
    "rotary",
    _infer_rotary,
    _evaluate_rotary,
    attributes=RotaryAttributes,
    description="(x, cosines, sines): `x` with `pair_count` pairs along axis 3 rotated, by an angle per pair or value.",
)


def _infer_update_cache(
    cache: Operand, rows: Operand, starts: Operand, *, axis: int, length: Dim, **_: Dim
) -> TensorType:
    if (cache.ndim, rows.ndim, starts.ndim) != (4, 4, 1) or starts.dtype != np.int64 or axis not in (0, 2):
        raise ModelError("a cache and its new rows must have rank 4, and their offsets must be an int64 vector")
    shape = tuple(
        size if index == axis else unify_sizes(new_size, size, f"the sizes of axis {index} of a cache and its new rows")
        for index, (size, new_size) in enumerate(zip(cache.shape, rows.shape, strict=True))
    )
    unify_sizes(starts.shape[0], shape[axis == 0], "the number of offsets and the batch size")
    require(cache.shape[axis] <= length, "a cache of {} rows cannot shrink to {}", cache.shape[axis], length)
    return unify_dtypes(cache, rows), replace_axis(cache.shape, axis, length)


def _evaluate_update_cache(
    cache: np.ndarray, rows: np.ndarray, starts: np.ndarray, *, axis: int, length: int, **_: int
) -> np.ndarray:
    result = np.pad(cache, [(0, length - size if index == axis else 0) for index, size in enumerate(cache.shape)])
    for start, item, new_rows in zip(starts, np.moveaxis(result, axis, 2), np.moveaxis(rows, axis, 2), strict=True):
        if not 0 <= start <= length - rows.shape[axis]:
            raise ModelError(f"offset {start} is out of range for {rows.shape[axis]} new rows of {length}")
        item[:, start : start + rows.shape[axis]] = new_rows
    return result


define_operation(
    "update_cache",
    _infer_update_cache,
    _evaluate_update_cache,
    is_foldable=False,
    attributes=UpdateCacheAttributes,
    description="(cache, rows, starts): `cache` zero-padded to `length` along `axis`, with item i's rows at starts[i].",
)
