"""Selects the integer kernel for a "weight_only_gemm" whose rows may be rounded to int8, and packs its weights."""

import math
from typing import Any, NamedTuple

import numpy as np

from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.matmul.packing import copy_contiguous, pack_cached
from nnrt.devices.cpu.quantized.requantization import get_constant_value, get_int8_shift
from nnrt.devices.cpu.quantized.weight_only import (
    WeightOnlyGemmAttributes,
    describe_block_parameters,
    emit_weight_only_call,
    pack_nibbles,
)
from nnrt.executor.memory import allocate_constant, round_up
from nnrt.graph import dims
from nnrt.kernels import LANES
from nnrt.kernels.quantized.block_gemm import LIMITS, pack_streams

_MIN_CHUNK_SIZE = 16


class _PackedStreams(NamedTuple):
    streams: np.ndarray
    bits: int
    offset: int
    """The value that the kernel treats as zero."""


def _pack_weight_streams(quantized: np.ndarray, bits: int, padded_depth: int) -> _PackedStreams:
    """Pack weights in the format of kernels/quantized/block_gemm.pyx."""
    if bits == 8:
        columns, byte_count = copy_contiguous(quantized.T).view(np.uint8), padded_depth
    else:
        columns, byte_count = copy_contiguous(pack_nibbles(quantized, bits).T).view(np.uint8), padded_depth // 2
    if columns.shape[1] != byte_count:
        columns = np.pad(columns[:, :byte_count], [(0, 0), (0, max(byte_count - columns.shape[1], 0))])
    panel_count = -(-len(columns) // LIMITS["panel_width"])
    streams = allocate_constant((LIMITS["stream_count"], panel_count, byte_count * LANES), np.dtype(np.uint8))
    streams[:, -1] = 0
    pack_streams(columns, streams)
    if bits < 8:
        return _PackedStreams(streams, 4, 8)
    if shift := get_int8_shift(quantized.dtype):
        streams ^= shift
    if streams.view(np.int8).min() < -64 or streams.view(np.int8).max() >= 64:
        return _PackedStreams(streams, 8, shift)
    streams += 64
    return _PackedStreams(streams, 7, shift)


def build_block_gemm_fields(context: LoweringContext) -> dict[str, Any] | None:
    """Return the weight and scratch fields of `BlockGemmArgs`, or None if the kernel does not apply."""
    x, attributes = context.operation.inputs[0], context.operation.get_attributes(WeightOnlyGemmAttributes)
    scales, _, quantized, zero_points = map(get_constant_value, context.operation.inputs[1:5])
    rows, depth, bits, block = dims.product(x.shape[:-1]), x.shape[-1], attributes["bits"], attributes["block"]
    assert isinstance(depth, int)
    block = round_up(block, LIMITS["max_chunk_size"]) if len(scales) == 1 else block
    chunk_size = math.gcd(block, LIMITS["max_chunk_size"])
    if not attributes["allows_int8_input"] or chunk_size < _MIN_CHUNK_SIZE:
        return None
    padded_depth, width = round_up(depth, chunk_size), LIMITS["panel_width"]
    streams, bits, offset = pack_cached(context, _pack_weight_streams, quantized, bits, padded_depth)
    group_bytes = LIMITS["group_rows"] * padded_depth // chunk_size * LIMITS["chunk_bytes"]
    may_unpack = bits == 4 and not dims.is_provably_true(rows < LIMITS["min_unpacked_rows"])
    return {
        "quantized": streams,
        "stream_bytes": streams[0].nbytes,
        "bits": bits,
        "chunk_size": chunk_size,
        "chunk_count": padded_depth // chunk_size,
        "chunks_per_block": block // chunk_size,
        **describe_block_parameters(context, scales, zero_points, offset, width),
        "quantized_rows": context.allocate_scratch(dims.ceil_divide(rows, LIMITS["group_rows"]) * group_bytes),
        "unpacked_weights": context.allocate_scratch(context.thread_count * width * padded_depth)
        if may_unpack
        else None,
    }


def select_integer_block_gemm(context: LoweringContext) -> object:
    if not (fields := build_block_gemm_fields(context)):
        return DECLINED
    emit_weight_only_call(context, "gemm_integer_blocks", fields)
    return None
