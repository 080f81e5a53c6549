"""Lowerings of random operators with the Philox 4x32-10 generator. Seeded operators reproduce LiteRT's values."""

import math

import numpy as np

from nnrt import ops
from nnrt.frontends.tflite.lowering import Node, register_lowering
from nnrt.graph import Dim, dims
from nnrt.ir.builder import emit, require
from nnrt.ir.operations.creation import require_sizes
from nnrt.ir.variables import assign_variable, read_variable
from nnrt.ops import Tensor

_UINT32_MASK = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85
_ROUND_COUNT = 10


def _generate_bits(node: Node, count: Dim, counter_increment: Dim | None = None) -> Tensor:
    """Return the next `count` 32-bit values, which are generated in blocks of four.

    The counter is incremented by `counter_increment`, or by default by the number of blocks.
    """
    block_count = dims.ceil_divide(count, 4)
    if variable := node.state.generators.get(node.operation):
        counter = read_variable(variable)
        assign_variable(variable, counter + (block_count if counter_increment is None else counter_increment))
    else:
        counter = emit("entropy")
    counters = (ops.arange(block_count) + counter).astype(np.uint64)
    seed, stream = (
        np.array([node.get_option("seed"), node.get_option("seed2")]).astype(np.int32).tolist()
    )  # As LiteRT does.
    a, b = counters & _UINT32_MASK, counters >> 32
    c, d = (ops.asarray(stream >> shift & _UINT32_MASK, np.uint64) for shift in (0, 32))
    for round_index in range(_ROUND_COUNT):
        keys = [
            (seed >> shift) + round_index * increment & _UINT32_MASK
            for shift, increment in zip((0, 32), _KEY_INCREMENTS, strict=True)
        ]
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ keys[0], second & _UINT32_MASK, first >> 32 ^ d ^ keys[1], first & _UINT32_MASK
    return ops.slice_axis(ops.stack([a, b, c, d], 1).reshape(4 * block_count), 0, 0, count)


def _generate_uniform(node: Node, count: Dim) -> Tensor:
    return (_generate_bits(node, count) & 0x7FFFFF).astype(np.float32) * 2.0**-23


@register_lowering("RANDOM_UNIFORM")
def _lower_random_uniform(node: Node) -> Tensor:
    shape = require_sizes(tuple(node.get_dims(0)))
    return _generate_uniform(node, dims.product(shape)).reshape(shape)


@register_lowering("RANDOM_STANDARD_NORMAL")
def _lower_random_normal(node: Node) -> Tensor:
    shape = require_sizes(tuple(node.get_dims(0)))
    pair_count = dims.ceil_divide(dims.product(shape), 2)
    first, second = ops.unstack(_generate_uniform(node, 2 * pair_count).reshape(pair_count, 2), 1)
    radius, angle = ops.sqrt(ops.log(ops.maximum(first, 1e-7)) * -2), second * math.tau
    values = ops.stack([ops.sin(angle) * radius, ops.cos(angle) * radius], 1).reshape(2 * pair_count)
    return ops.slice_axis(values, 0, 0, dims.product(shape)).reshape(shape)


@register_lowering("MULTINOMIAL")
def _lower_multinomial(node: Node) -> Tensor:
    logits, count = node.get_ranked_input(0, 2).astype(np.float64), node.get_dim(1)
    batch, classes = logits.shape
    require(
        dims.all_of(count >= 0, classes > 0),
        "expected num_samples >= 0 and at least 1 class, got num_samples={} and {} classes",
        count,
        classes,
    )
    bits = _generate_bits(node, 2 * batch * count, counter_increment=batch * dims.ceil_divide(count, 4) * 2048)
    high, low = ops.unstack(bits.reshape(batch, count, 1, 2), -1)
    fractions = ((high & 0xFFFFF) << 32 | low).astype(np.float64) * 2.0**-52
    probabilities = ops.softmax(ops.where(ops.isfinite(logits), logits, -math.inf))
    cumulative_probabilities = ops.expand_dims(ops.cumulative_sum(probabilities, 1), 1)
    return ops.minimum(ops.sum(cumulative_probabilities <= fractions, -1), classes - 1)
