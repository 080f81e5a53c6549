"""Decomposes `ranged_attention`, `rotary` and `update_cache` into other core operations."""

import math

from nnrt import ops
from nnrt.graph import Dim, dims
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import replace_axis
from nnrt.ir.tensor import Tensor


def compute_scores(query: Tensor, key: Tensor, bias: Tensor | None, scale: float, softcap: float = 0) -> Tensor:
    """Return the scores of all keys, with shape (batch, heads, queries, keys)."""
    scores = _multiply_groups(query, key.mT) * scale
    if softcap:
        scores = ops.tanh(scores / softcap) * softcap
    return scores if bias is None else scores + bias


def compute_range_mask(key_ranges: Tensor, key_count: dims.Dim) -> Tensor:
    """Return whether each key is in each query's range."""
    key_indices = ops.arange(key_count)
    return (key_indices >= key_ranges[..., :1]) & (key_indices < key_ranges[..., 1:])


def compute_weights(scores: Tensor, in_range: Tensor, sinks: Tensor | None, masked_score: float = -math.inf) -> Tensor:
    """Return the softmax of the `scores` that are `in_range`, with zeros elsewhere."""
    key_count, scores = scores.shape[3], ops.where(in_range, scores, -math.inf)
    is_fully_masked = ops.all(scores <= masked_score, -1, keepdims=True)
    if sinks is not None:
        scores = ops.concat([scores, ops.broadcast_to(sinks.reshape(-1, 1, 1), (*scores.shape[:3], 1))], 3)
    return ops.where(is_fully_masked, 0, ops.slice_axis(ops.softmax(scores), 3, 0, key_count))


def _multiply_groups(a: Tensor, b: Tensor) -> Tensor:
    """Multiply each head of `a` by the head of `b` that serves its group."""
    batch_size, head_count, row_count, depth = a.shape
    grouped = a.reshape(batch_size, b.shape[1], head_count // b.shape[1] * row_count, depth)
    return (grouped @ b).reshape(batch_size, head_count, row_count, b.shape[3])


def expand_ranged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_ranges: Tensor,
    sinks: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    softcap: float,
    masked_score: float,
    zeroes_nan_weights: bool = False,
) -> Tensor:
    """Decompose into matrix products. A non-finite `value` in any query's range affects all queries."""
    in_range = compute_range_mask(key_ranges, key.shape[2])
    weights = compute_weights(compute_scores(query, key, bias, scale, softcap), in_range, sinks, masked_score)
    if zeroes_nan_weights:
        weights = ops.where(ops.isnan(weights), 0, weights)
    value = ops.where(ops.any(in_range, 2)[..., None], value, 0)
    return ops.moveaxis(_multiply_groups(weights.astype(value.dtype), value), 1, 2)


def expand_rotary(x: Tensor, cosines: Tensor, sines: Tensor, *, pair_count: Dim, is_interleaved: bool) -> Tensor:
    axis, leading = -1 if is_interleaved else -2, x.shape[:-1]
    pairs = ops.slice_axis(x, 3, 0, 2 * pair_count)
    a, b = ops.unstack(pairs.reshape(*leading, *((pair_count, 2) if is_interleaved else (2, pair_count))), axis)
    (first_cos, second_cos), (first_sin, second_sin) = (
        [ops.slice_axis(table, 3, start, pair_count) for start in (0, table.shape[3] - pair_count)]
        for table in (cosines, sines)
    )
    rotated = ops.stack([a * first_cos - b * first_sin, b * second_cos + a * second_sin], axis)
    return ops.concat([rotated.reshape(pairs.shape), x[..., 2 * pair_count :]], -1)


def update_batch_slices(cache: Tensor, update: Tensor, starts: Tensor, axis: int, batch_axis: int = 0) -> Tensor:
    """Return `cache` with batch item `i` of `update` written at offset `starts[i]` along `axis`."""

    def write_item(batch: Dim, carries: list[Tensor]) -> list[Tensor]:
        offsets = replace_axis(replace_axis((0,) * cache.ndim, batch_axis, batch), axis, to_dim(starts[batch]))
        return [ops.update_slice(carries[0], ops.slice_axis(update, batch_axis, batch, 1), offsets)]

    return build_counted_loop(cache.shape[batch_axis], write_item, [cache], key=write_item)[0]


def expand_update_cache(cache: Tensor, rows: Tensor, starts: Tensor, *, axis: int, length: Dim, **_: Dim) -> Tensor:
    pads = [(0, length - size if index == axis else 0) for index, size in enumerate(cache.shape)]
    return update_batch_slices(ops.pad(cache, pads), rows, starts, axis, batch_axis=int(axis == 0))
