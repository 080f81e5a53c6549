"""Lowers ONNX Runtime's GroupQueryAttention, with growing, preallocated, sliding and quantized key-value caches."""

import math

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.composites.attention import compute_range_mask, compute_scores, compute_weights
from nnrt.frontends.onnx.node import Node, pad_inputs, register_lowering
from nnrt.frontends.onnx.operators.common import promote_to_float
from nnrt.frontends.onnx.operators.microsoft.attention import (
    FLOAT32_MIN,
    flatten_heads,
    gather_cache_rows,
    get_score_scale,
    reject_inputs,
    rotate_heads,
    split_heads,
)
from nnrt.frontends.onnx.operators.microsoft.block_quantized import unpack_fields
from nnrt.frontends.onnx.schemas import MICROSOFT
from nnrt.graph import Dim, dims
from nnrt.ir.builder import emit, require
from nnrt.ir.operations.attention import attend_to_ranges
from nnrt.ir.operations.indexing import require_nonnegative_indices
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor

_INT4_OFFSET = 8


class _CacheFormat(Struct, frozen=True):
    """How a cache stores its rows: as floats if `scale` is None, and otherwise as symmetric integers of `bit_width`."""

    scale: Tensor | None
    bit_width: int

    def encode_rows(self, rows: Tensor) -> Tensor:
        if self.scale is None:
            return rows
        limit = 2 ** (self.bit_width - 1)
        quantized_values = ops.clip(
            ops.round(promote_to_float(rows) * (1 / ops.where(self.scale == 0, 1, self.scale))), -limit, limit - 1
        )
        if self.bit_width == 8:
            return quantized_values.astype(np.int8)
        quantized_values = quantized_values + _INT4_OFFSET
        return (quantized_values[..., ::2] + quantized_values[..., 1::2] * 16).astype(np.uint8)

    def decode_rows(self, rows: Tensor) -> Tensor:
        if self.scale is None:
            return rows
        if self.bit_width == 8:
            return rows.astype(np.float32) * self.scale
        return (unpack_fields(rows, 4).astype(np.float32) - _INT4_OFFSET) * self.scale


def _read_cache_format(node: Node, prefix: str, scale: Tensor | None) -> _CacheFormat:
    """`prefix` is "k" or "v"."""
    quantization = node.get(f"{prefix}_quant_type", "NONE").upper()
    if quantization not in ("NONE", "PER_TENSOR", "PER_CHANNEL"):
        raise UnsupportedError(f"{prefix}_quant_type={quantization!r}: expected NONE, PER_TENSOR or PER_CHANNEL")
    if quantization == "NONE":
        return _CacheFormat(None, node.map_attribute("kv_cache_bit_width", {0: 0}, 0))
    if scale is None:
        raise ModelError(f"{prefix}_quant_type={quantization!r} requires the input '{prefix}_scale'")
    shape = () if quantization == "PER_TENSOR" else (node["kv_num_heads"], 1, -1)
    return _CacheFormat(scale.reshape(shape), node.map_attribute("kv_cache_bit_width", {4: 4, 8: 8}))


class _CacheUpdate(Struct, frozen=True):
    """The caches to attend to and to return, and the range of each batch item's new rows in `attended`."""

    attended: list[Tensor]
    presents: list[Tensor]
    starts: Tensor
    ends: Tensor


def _update_caches(pasts: list[Tensor], new_rows: list[Tensor], starts: Tensor, length: Dim) -> list[Tensor]:
    return [
        emit("update_cache", past, rows, starts, axis=2, length=length, min_start=to_dim(ops.min(starts)))
        for past, rows in zip(pasts, new_rows, strict=True)
    ]


def _append_to_cache(
    pasts: list[Tensor], new_rows: list[Tensor], starts: Tensor, ends: Tensor, total_length: Dim
) -> _CacheUpdate:
    """Write the new rows at `starts`, in caches that grow to `total_length` if they are shorter."""
    past_capacity = 0 if pasts[0] is None else pasts[0].shape[2]
    past_length, length = to_dim(ops.max(starts)), to_dim(ops.max(ends))
    # Without new rows, another layer has already appended them.
    past_length = dims.select(dims.equal(new_rows[0].shape[2], 0), length, past_length)
    require(
        past_length <= past_capacity, "'seqlens_k' needs {} past rows, but there are {}", past_length, past_capacity
    )
    presents = new_rows
    if pasts[0] is not None:
        presents = _update_caches(pasts, new_rows, starts, dims.maximum(total_length, past_capacity))
    capacity = presents[0].shape[2]
    require(length <= capacity, "'seqlens_k' value {} is out of range for a cache of {} rows", length - 1, capacity)
    return _CacheUpdate(presents, presents, starts, ends)


def _slide_cache(
    pasts: list[Tensor], new_rows: list[Tensor], starts: Tensor, ends: Tensor, window_size: int
) -> _CacheUpdate:
    """Append to caches of fixed capacity that hold only the latest positions, from row 0."""
    if pasts[0] is None or window_size <= 0:
        raise ModelError("sliding_window_cache=1 requires 'past_key', 'past_value' and a positive local_window_size")
    (batch_size, _, capacity, _), new_length = pasts[0].shape, new_rows[0].shape[2]
    require(capacity >= window_size, "a cache of {} rows is smaller than local_window_size", capacity)
    eviction_size = capacity - window_size + 1

    def count_evicted_rows(lengths: Tensor) -> Tensor:
        return (ops.maximum(lengths - capacity, 0) + eviction_size - 1) // eviction_size * eviction_size

    origins = count_evicted_rows(starts)
    staged = _update_caches(pasts, new_rows, starts - origins, capacity + new_length)
    retained_rows = (count_evicted_rows(ends) - origins)[:, None] + ops.arange(capacity)
    retained_rows = ops.minimum(retained_rows, capacity + new_length - 1)
    presents = [gather_cache_rows(cache, ops.arange(batch_size)[:, None], retained_rows) for cache in staged]
    return _CacheUpdate(staged, presents, starts - origins, ends - origins)


def _compute_positions(position_ids: Tensor | None, starts: Tensor, query_count: Dim, is_first_prompt: Dim) -> Tensor:
    """Return the rotary position of each query, with shape (batch, queries)."""
    offsets = ops.arange(query_count)
    if position_ids is None:
        return starts[:, None] + offsets
    # ONNX Runtime reads the ids in flat order, and only the first of them for a first prompt.
    flat_ids, shape = position_ids.reshape(position_ids.size), (starts.shape[0], query_count)
    flat_ids = ops.slice_axis(flat_ids, 0, 0, dims.product(shape))
    return require_nonnegative_indices(ops.where(is_first_prompt, flat_ids[:1] + offsets, flat_ids.reshape(shape)))


def _compute_key_ranges(node: Node, update: _CacheUpdate, query_count: Dim) -> Tensor:
    """Return the range of cache rows that each query attends to, with shape (batch, 1, queries, 2)."""
    ends, window_size = update.ends[:, None], node.get("local_window_size", -1)
    if node.map_attribute("causal", {0: False, 1: True}, 1):
        ends = ops.minimum(update.starts[:, None] + ops.arange(query_count) + 1, ends)
    elif window_size != -1:
        raise ModelError(f"causal=0 requires local_window_size=-1, not {window_size}")
    return ops.stack([ends - window_size if window_size >= 0 else ops.zeros_like(ends), ends], -1)[:, None]


def _attend_to_cache(
    node: Node, query: Tensor, key: Tensor, value: Tensor, key_ranges: Tensor, sinks: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """Return the output, and the scores or weights that `qk_output` selects, if the node has the output for them."""
    dtype, scale, softcap = query.dtype, get_score_scale(node, query), max(node.get("softcap", 0.0), 0.0)
    if node.get("smooth_softmax") == 1 and sinks is None:
        sinks = ops.zeros(query.shape[1:2], dtype=dtype)
    query, sinks = query.astype(key.dtype), None if sinks is None else sinks.astype(key.dtype)
    qk_output = node.map_attribute("qk_output", {0: None, 1: "scores", 2: "weights"}, 0)
    if bool(qk_output) != node.has_output(3):
        raise ModelError("the attribute 'qk_output' and the output 'output_qk' require each other")
    # ONNX Runtime's tiled kernel returns zeros if all scores are the lowest float32. Its other kernel takes the mean.
    masked_score = FLOAT32_MIN if node.get("causal", 1) and not (softcap or qk_output) else -math.inf
    y = attend_to_ranges(
        query, key, value, key_ranges, sinks, bias, scale=scale, softcap=softcap, masked_score=masked_score
    )
    outputs = [flatten_heads(y)]
    if qk_output:
        scores, in_range = (
            compute_scores(query, key, bias, scale, softcap),
            compute_range_mask(key_ranges, key.shape[2]),
        )
        outputs.append(
            ops.where(in_range, scores, 0) if qk_output == "scores" else compute_weights(scores, in_range, sinks)
        )
    return [output.astype(dtype) for output in outputs]


@register_lowering("GroupQueryAttention", domain=MICROSOFT, limits="`q_norm_weight`, `k_norm_weight`")
def _lower_group_query_attention(node: Node, query: Tensor, *inputs: Tensor) -> list[Tensor]:
    key, value, past_key, past_value, last_indices, total, cosines, sines, position_ids = pad_inputs(9, inputs)
    bias, sinks, key_scale, value_scale, q_norm_weight, k_norm_weight, query_lengths = pad_inputs(7, inputs[9:])
    reject_inputs(node, *inputs[16:], q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if (past_key is None) != (past_value is None):
        raise ModelError("'past_key' and 'past_value' must both be given or both be omitted")
    head_count, kv_head_count, (batch_size, query_count, _) = node["num_heads"], node["kv_num_heads"], query.shape
    if key is None:
        heads = split_heads(query, head_count + 2 * kv_head_count)
        query, key, value = ops.split(heads, [head_count, kv_head_count, kv_head_count], 1)
    else:
        query, key, value = split_heads(query, head_count), *(split_heads(x, kv_head_count) for x in (key, value))
    new_length, total_length = key.shape[2], to_dim(total)
    is_valid = dims.any_of(dims.equal(new_length, query_count), dims.equal(new_length, 0))
    require(is_valid, "'key' has length {}, but must be empty or have the query's length {}", new_length, query_count)

    ends = require_nonnegative_indices(last_indices.reshape(batch_size)).astype(np.int64) + 1
    is_first_prompt = dims.equal(total_length, query_count) if query_lengths is None else 0
    if query_lengths is not None:
        starts = ends - require_nonnegative_indices(query_lengths)
        is_valid = to_dim(ops.all((starts >= 0) & (query_lengths <= query_count)))
        require(is_valid, "'query_seqlens' exceeds the query's length or 'seqlens_k' + 1")
    else:
        # In a right-padded first prompt, `query_count` exceeds `ends`.
        starts = ops.maximum(ends - query_count, 0)
        min_length = to_dim(ops.min(ends))
        is_valid = dims.any_of(is_first_prompt, min_length >= query_count)
        require(is_valid, "'seqlens_k' value {} is too small for {} queries", min_length - 1, query_count)

    interleaved = node.get("rotary_interleaved") == 1
    if node.get("do_rotary") == 1:
        positions = _compute_positions(position_ids, starts, query_count, is_first_prompt)
        if query_lengths is not None:  # The positions of padding may lie outside the tables.
            positions = ops.where(ops.arange(query_count) < query_lengths[:, None], positions, 0)
        query = rotate_heads(query, positions, cosines, sines, interleaved)
        key = rotate_heads(key, ops.slice_axis(positions, 1, 0, new_length), cosines, sines, interleaved)

    formats = _read_cache_format(node, "k", key_scale), _read_cache_format(node, "v", value_scale)
    pasts, new_rows = [past_key, past_value], [formats[0].encode_rows(key), formats[1].encode_rows(value)]
    is_sliding = node.get("sliding_window_cache") == 1
    if is_sliding:
        if node.has_output(3):
            raise ModelError("sliding_window_cache=1 does not allow the output 'output_qk'")
        update = _slide_cache(pasts, new_rows, starts, ends, node.get("local_window_size", -1))
    else:
        update = _append_to_cache(pasts, new_rows, starts, ends, total_length)
    key_count = dims.clamp(to_dim(ops.max(update.ends)), 0, update.attended[0].shape[2])
    key, value = (
        cache_format.decode_rows(ops.slice_axis(cache, 2, 0, key_count))
        for cache_format, cache in zip(formats, update.attended, strict=True)
    )
    if bias is not None:
        max_length = to_dim(ops.max(ends))
        require(max_length <= bias.shape[3], "'attention_bias' has {} columns for {} keys", bias.shape[3], max_length)
        if is_sliding:  # Its columns are absolute positions.
            columns = ops.minimum((ends - update.ends)[:, None] + ops.arange(key_count), bias.shape[3] - 1)
            bias = ops.take_along_axis(bias, columns[:, None, None], axis=3)
        bias = ops.slice_axis(bias, 3, 0, key_count)
    y, *scores = _attend_to_cache(node, query, key, value, _compute_key_ranges(node, update, query_count), sinks, bias)
    return [y, *update.presents, *(ops.pad(x, [(0, 0)] * 3 + [(0, total_length - key_count)]) for x in scores)]
