"""Selects the attention kernel with an online softmax, for `ranged_attention` and most `attention` operations."""

import math

import numpy as np

from nnrt.backend.buffers import collapse_axes
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.attention.operands import AttentionOperands, get_row_contiguous_view, make_rows_contiguous
from nnrt.devices.cpu.matmul.attention import AttentionAttributes
from nnrt.graph import dims
from nnrt.ir.attributes import RangedAttentionAttributes
from nnrt.kernels import LANES
from nnrt.kernels.attention.rows import LIMITS as ROW_LIMITS
from nnrt.kernels.attention.tiles import LIMITS as TILE_LIMITS
from nnrt.target.thresholds import thresholds


def select_online_attention(context: LoweringContext) -> object:
    operation = context.operation
    attributes = operation.get_attributes(AttentionAttributes)
    if attributes["pre_softmax"] or attributes["post_softmax"]:
        return DECLINED
    queries, keys, values, *mask = operation.inputs
    key_rows = context.get_view(keys).transpose([*range(keys.ndim - 2), keys.ndim - 1, keys.ndim - 2])
    is_short = dims.is_provably_true(keys.shape[-1] < thresholds.min_online_attention_keys)
    is_narrow = queries.shape[-2] == 1 and dims.is_provably_true(queries.shape[-1] < thresholds.min_online_head_size)
    is_slower = is_short or is_narrow or key_rows.strides[-1] != 1
    if is_slower and not (attributes["zeroes_nan_weights"] or attributes["is_grouped"]):
        return DECLINED
    operands = AttentionOperands(
        get_row_contiguous_view(context, queries),
        make_rows_contiguous(context, key_rows),
        get_row_contiguous_view(context, values),
        get_row_contiguous_view(context, mask[0]) if mask else None,
        context.allocate_result(operation.outputs[0]).transpose(np.argsort(attributes["axes"]).tolist()),
    )
    operands = operands.group_heads() if attributes["is_grouped"] else operands
    _emit_call(context, operands, scale=attributes["scale"], zeroes_nan_weights=attributes["zeroes_nan_weights"])
    return None


def select_ranged_attention(context: LoweringContext) -> object:
    operation = context.operation
    if any(x.dtype != np.float32 for x in (operation.inputs[0], *operation.inputs[5:])):
        return DECLINED
    query, key, value, key_ranges, sinks, *bias = (get_row_contiguous_view(context, x) for x in operation.inputs)
    output = context.allocate_result(operation.outputs[0]).transpose([0, 2, 1, 3])
    operands = AttentionOperands(query, key, value, bias[0] if bias else None, output, key_ranges, sinks)
    _emit_call(context, operands.group_heads(), **operation.get_attributes(RangedAttentionAttributes))
    return None


def _emit_call(
    context: LoweringContext,
    operands: AttentionOperands,
    *,
    scale: float,
    softcap: float = 0,
    masked_score: float = math.nan,
    zeroes_nan_weights: bool = False,
) -> None:
    *batch, query_count, value_size = operands.output.shape
    key_count, depth = operands.keys.shape[-2:]
    row_counts = (query_count, key_count, key_count, *[query_count] * 4)
    byte_strides = [
        tuple(
            stride * view.dtype.itemsize for stride in view.broadcast((*batch, row_count, view.shape[-1])).strides[:-1]
        )
        if view
        else (0,) * (len(batch) + 1)
        for view, row_count in zip(operands, row_counts, strict=True)
    ]
    sizes, strides = collapse_axes(tuple(batch), [operand_strides[:-1] for operand_strides in byte_strides])
    axes = list(zip(sizes, *strides, strict=True))[::-1]
    # The innermost batch axis is a group if it leaves the keys and values unchanged.
    group_size, *group_strides = axes.pop(0) if axes and axes[0][2:4] == (0, 0) else (1, *[0] * len(operands))
    head_count, row_count = dims.product(axis[0] for axis in axes), query_count * group_size

    state_floats = ROW_LIMITS["state_header"] + value_size
    segment_count = key_count // ROW_LIMITS["segment_keys"] + 1
    streamed_row_count = dims.minimum(row_count, ROW_LIMITS["streamed_rows"])
    states = context.allocate_temporary(np.float32, (segment_count * head_count * streamed_row_count * state_floats,))
    tile_rows, block_keys = TILE_LIMITS["tile_rows"], TILE_LIMITS["block_keys"]
    vector_floats = sum((size + LANES - 1) // LANES * LANES for size in (depth, value_size))
    block_rows = TILE_LIMITS["block_rows"]
    if isinstance(row_count, int):
        block_rows = min(block_rows, -(-row_count // tile_rows) * tile_rows)
    scratch_floats = block_keys * tile_rows + (block_keys + block_rows) * vector_floats + LANES
    is_streamed = dims.is_provably_true(row_count <= ROW_LIMITS["streamed_rows"])
    context.emit_call(
        "attention_online",
        work=2 * head_count * row_count * key_count * (depth + value_size),
        data=operands,
        strides=[operand_strides[-1] for operand_strides in byte_strides],
        group_strides=group_strides,
        group_size=group_size,
        query_count=query_count,
        depth=depth,
        key_count=key_count,
        value_size=value_size,
        scale=float(scale),
        softcap=float(softcap),
        masked_score=float(masked_score),
        zeroes_nan_weights=zeroes_nan_weights,
        scratch=None if is_streamed else context.allocate_temporary(np.float32, (context.thread_count, scratch_floats)),
        scratch_floats=scratch_floats,
        states=states,
        head_count=head_count,
        rank=len(axes),
        trailing=[value for axis in axes for value in axis],
    )
