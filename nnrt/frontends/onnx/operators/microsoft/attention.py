"""Lowers ONNX Runtime's Attention, MultiHeadAttention and RotaryEmbedding. GroupQueryAttention shares the helpers."""

import math

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.composites.attention import compute_range_mask, compute_scores
from nnrt.frontends.onnx.node import Node, pad_inputs, register_lowering
from nnrt.frontends.onnx.operators.common import add_optional, promote_to_float
from nnrt.frontends.onnx.schemas import MICROSOFT
from nnrt.graph import Dim, dims
from nnrt.ir.builder import emit, require
from nnrt.ir.operations.attention import attend_to_ranges
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.scalars import require_static_dim, to_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

_DEFAULT_MASK_FILTER_VALUE = -10000.0
FLOAT32_MIN = float(np.finfo(np.float32).min)


def reject_inputs(node: Node, *later_inputs: Tensor | None, **named_inputs: Tensor | None) -> None:
    """Raise if any input is given. `later_inputs` are those after the last one that the operator is known to have."""
    first_index = len(node.operation.inputs) - len(later_inputs)
    for name, x in (*named_inputs.items(), *enumerate(later_inputs, first_index)):
        if x is not None:
            raise UnsupportedError(f"{node.operation.kind} with input {name!r} is not supported")


def split_heads(x: Tensor, head_count: Dim) -> Tensor:
    """Rearrange `x` from (batch, length, heads * size) to (batch, heads, length, size)."""
    return ops.moveaxis(x.reshape(*x.shape[:2], head_count, x.shape[2] // head_count), 2, 1)


def flatten_heads(x: Tensor) -> Tensor:
    """Reshape `x` from (batch, length, heads, size) to (batch, length, heads * size)."""
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def get_score_scale(node: Node, query: Tensor) -> float:
    return node.get("scale") or 1 / math.sqrt(require_static_dim(query.shape[3], "the head size"))


def gather_cache_rows(cache: Tensor, batch_indices: Tensor, row_indices: Tensor) -> Tensor:
    """Gather from each head of `cache`. The indices broadcast to (batch, rows)."""
    return cache[batch_indices[:, None], ops.arange(cache.shape[1])[:, None], row_indices[:, None]]


def rotate_heads(x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    """Rotate the leading pairs of each head by the angles at `positions`, which has shape (batch, length)."""
    tables = (ops.expand_dims(ops.take(table, positions), 2) for table in (cosines, sines))
    y = emit("rotary", ops.moveaxis(x, 1, 2), *tables, pair_count=cosines.shape[1], is_interleaved=interleaved)
    return ops.moveaxis(y, 2, 1)


@register_lowering("RotaryEmbedding", domain=MICROSOFT)
def _lower_rotary_embedding(node: Node, x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    head_count = node.get("num_heads")
    heads = x if x.ndim == 4 else split_heads(x, head_count or x.shape[2] // (2 * cosines.shape[1]))
    if not node.get("is_packed_batching"):  # Only a packed sequence repeats positions.
        length, max_length = heads.shape[2], cosines.shape[0]
        require(length <= max_length, "the sequence length {} exceeds the {} rows of 'cos_cache'", length, max_length)
    positions = require_nonnegative_indices(positions)
    if positions.ndim < 2:
        positions = (ops.arange(heads.shape[2]) + positions.reshape(()))[None]
    unify_sizes(positions.shape[1], heads.shape[2], "the sequence lengths of 'position_ids' and 'input'")
    if pair_count := node.get("rotary_embedding_dim", 0) // 2:
        # ONNX Runtime reads rows of `pair_count` values from the flattened tables, even if their rows are wider.
        cosines, sines = (
            ops.slice_axis(table.reshape(table.size), 0, 0, table.shape[0] * pair_count).reshape(-1, pair_count)
            for table in (cosines, sines)
        )
    y = rotate_heads(heads, positions, cosines, sines, node.get("interleaved") == 1)
    return y if x.ndim == 4 else flatten_heads(ops.moveaxis(y, 1, 2))


def _expand_padding_mask(node: Node, mask: Tensor, batch_size: Dim, key_count: Dim) -> Tensor:
    """Return whether each key is unmasked, with rank 4.

    A mask of rank 1 starts with each item's end index. If its length is twice the batch size, the start indices follow.
    """
    if mask.ndim in (2, 3):
        unify_sizes(mask.shape[-1], key_count, "the mask's length and the number of keys")
        return (mask > 0)[:, None] if mask.ndim == 3 else (mask > 0)[:, None, None]
    if mask.ndim != 1:
        raise UnsupportedError(f"{node.operation.kind} with a mask of shape {mask.shape} is not supported")
    (length,), key_indices = mask.shape, ops.arange(key_count)
    has_starts = dims.equal(length, 2 * batch_size)
    is_valid = dims.any_of(dims.equal(length, batch_size), has_starts, dims.equal(length, 3 * batch_size + 2))
    require(is_valid, "a mask of length {} does not match the batch size {}", length, batch_size)
    is_unmasked = key_indices < ops.slice_axis(mask, 0, 0, batch_size)[:, None]
    if has_starts != 0:
        starts = ops.where(has_starts, ops.slice_axis(mask, 0, length - batch_size, batch_size), 0)
        is_unmasked = is_unmasked & (key_indices >= starts[:, None])
    return is_unmasked[:, None, None]


def _compute_masked_attention(
    node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, bias: Tensor | None, past_length: Dim
) -> tuple[Tensor, Tensor | None]:
    """Return the output, and the masked scores if the node has the output `qk`."""
    dtype, (batch_size, _, query_count, _), key_count = query.dtype, query.shape, key.shape[2]
    scale, filter_value = get_score_scale(node, query), node.get("mask_filter_value", _DEFAULT_MASK_FILTER_VALUE)
    if mask is not None:
        if filter_value < float(np.finfo(dtype).min):  # It would be infinite in float16.
            query, key, value = promote_to_float(query), promote_to_float(key), promote_to_float(value)
        is_unmasked = _expand_padding_mask(node, mask, batch_size, key_count)
        bias = add_optional(ops.where(is_unmasked, 0, filter_value).astype(query.dtype), bias)
    if node.get("unidirectional") != 1:
        scores = compute_scores(query, key, bias, scale)
        y = ops.moveaxis(ops.softmax(scores) @ value, 1, 2)
        return flatten_heads(y).astype(dtype), scores.astype(dtype) if node.has_output(3) else None
    # ONNX Runtime does not mask the last query, which matters if there are more new keys than queries.
    query_indices = ops.arange(query_count)
    ends = ops.where(query_indices == query_count - 1, key_count, query_indices + past_length + 1)
    key_ranges = ops.stack([ops.zeros_like(ends), ends], -1)
    y = flatten_heads(attend_to_ranges(query, key, value, key_ranges, bias=bias, scale=scale)).astype(dtype)
    if not node.has_output(3):
        return y, None
    scores = promote_to_float(compute_scores(query, key, bias, scale))
    return y, ops.where(compute_range_mask(key_ranges, key_count), scores, FLOAT32_MIN).astype(dtype)


def _reorder_beams(caches: list[Tensor], indirection: Tensor, past_length: Dim, is_enabled: Dim) -> list[Tensor]:
    """Gather each past row from the beam that `indirection`, of shape (batch, beams, capacity), names."""
    (batch_size, _, key_count, _), beam_count = caches[0].shape, indirection.shape[1]
    batch_indices, row_indices = ops.arange(batch_size)[:, None], ops.arange(key_count)[None]
    beams = ops.slice_axis(indirection.reshape(batch_size, indirection.shape[2]), 1, 0, key_count)
    beams = ops.where(row_indices < past_length * is_enabled, beams, batch_indices % beam_count)
    is_valid = to_dim(ops.all((beams >= 0) & (beams < beam_count)))
    require(is_valid, "'cache_indirection' has an index that is out of range for {} beams", beam_count)
    return [gather_cache_rows(cache, batch_indices // beam_count * beam_count + beams, row_indices) for cache in caches]


@register_lowering("MultiHeadAttention", domain=MICROSOFT, limits="packed inputs")
def _lower_multi_head_attention(node: Node, query: Tensor, *inputs: Tensor | None) -> list[Tensor | None]:
    key, value, bias, mask, score_bias, past_key, past_value, cached_length, indirection = pad_inputs(9, inputs)
    reject_inputs(node, *inputs[9:])
    if key is None or value is None:
        raise UnsupportedError("MultiHeadAttention with packed inputs, without 'key' or 'value', is not supported")
    if (past_key is None) != (past_value is None):
        raise ModelError("'past_key' and 'past_value' must both be given or both be omitted")
    head_count, width = node["num_heads"], query.shape[2]
    biases = [None] * 3 if bias is None else ops.split(bias, [width, width, bias.shape[0] - 2 * width])
    query, key, value = (
        x if x.ndim == 4 else split_heads(add_optional(x, projection_bias), head_count)
        for x, projection_bias in zip((query, key, value), biases, strict=True)
    )
    past_length: Dim
    if past_key is None:  # `cached_length` and `indirection` describe the cache, so they have no effect here.
        past_length, presents = 0, [key, value]
    elif cached_length is None:  # ONNX Runtime applies `indirection` only to a preallocated cache.
        past_length = past_key.shape[2]
        key, value = presents = [ops.concat([past_key, key], 2), ops.concat([past_value, value], 2)]
    else:
        past_length, new_length = to_dim(cached_length), key.shape[2]
        presents = [ops.update_slice(*pair, (0, 0, past_length, 0)) for pair in ((past_key, key), (past_value, value))]
        key, value = (ops.slice_axis(cache, 2, 0, past_length + new_length) for cache in presents)
        # ONNX Runtime reorders beams only when it decodes one token, with no mask or one of rank 2.
        if indirection is not None and (mask is None or mask.ndim == 2):
            key, value = _reorder_beams([key, value], indirection, past_length, dims.equal(query.shape[2], 1))
    y, scores = _compute_masked_attention(node, query, key, value, mask, score_bias, past_length)
    return [y, *presents, scores]


@register_lowering("Attention", domain=MICROSOFT, limits="`do_rotary`, a preallocated `past`, masks of rank 4")
def _lower_attention(node: Node, x: Tensor, weights: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    bias, mask, past, score_bias, cached_length = pad_inputs(5, inputs)
    reject_inputs(node, *inputs[5:], past_sequence_length=cached_length)
    return compute_self_attention(node, add_optional(x @ weights, bias), mask, past, score_bias)


def compute_self_attention(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, score_bias: Tensor | None = None
) -> list[Tensor]:
    """`projected` is the concatenation of the queries, keys and values along its last axis."""
    for name, has_effect in (("do_rotary", True), ("past_present_share_buffer", past is not None)):
        if node.get(name) and has_effect:
            raise UnsupportedError(f"{node.operation.kind} with {name}={node[name]!r} is not supported")
    parts = ops.split(projected, node.get("qkv_hidden_sizes") or 3, -1)
    query, key, value = (split_heads(part, node["num_heads"]) for part in parts)
    if past is not None:
        key, value = ops.concat([past[0], key], 2), ops.concat([past[1], value], 2)
    if mask is not None and mask.ndim == 1:
        require_nonnegative_indices(mask[: query.shape[0]])
    elif mask is not None and mask.ndim == 2:
        # A mask with one column applies to all keys alike, and ONNX Runtime drops it.
        mask = ops.where(dims.equal(mask.shape[1], 1), 1, mask)
        mask = ops.broadcast_to(mask, (mask.shape[0], key.shape[2]))
    y, _ = _compute_masked_attention(node, query, key, value, mask, score_bias, key.shape[2] - query.shape[2])
    return [y, ops.stack([key, value])] if node.has_output(1) else [y]
