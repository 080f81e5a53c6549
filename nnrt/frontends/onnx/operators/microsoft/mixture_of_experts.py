"""Lowers ONNX Runtime's MoE and QMoE, as its CPU kernels compute them.

Each token becomes one row per selected expert. The rows are sorted by expert, and each is multiplied by a matrix that
is gathered from a stack: a form for which a backend need read only the selected experts, each once.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.onnx.node import Node, pad_inputs, register_lowering
from nnrt.frontends.onnx.operators.microsoft.block_quantized import INT8_ACCURACY_LEVEL, unpack_fields
from nnrt.frontends.onnx.schemas import MICROSOFT
from nnrt.frontends.onnx.values import Value, as_tensor, widen_to_tensor
from nnrt.graph import Dim, dims
from nnrt.ir.builder import make_constant, require
from nnrt.ir.operations.block_quantization import dequantize_blocks
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": ops.relu,
    "gelu": functools.partial(ops.gelu, approximate=True),
    "silu": ops.silu,
    "identity": lambda x: x,
}
_FP4_BLOCK_SIZES = {"fp4": 32, "nvfp4": 16}
_DOUBLED_FP4_VALUES = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).ravel().astype(np.int8)
# The prepacked layout interleaves 16 / bits columns in tiles of 64 rows. The bits of a row's index in its tile,
# most significant first, are these bits of its stored index.
_PREPACKED_TILE_DEPTH = 64
_PREPACKED_BIT_ORDERS = {4: (0, 4, 5, 1, 2, 3), 2: (3, 4, 5, 0, 1, 2)}


class _Projection(NamedTuple):
    weights: Tensor
    """(experts, inputs, outputs)."""
    bias: Tensor | None

    def multiply_rows(self, rows: Tensor, experts: Tensor) -> Tensor:
        products = (rows[:, None] @ ops.take(self.weights, experts, 0))[:, 0]
        if self.bias is None:
            return products
        return products + ops.take(self.bias.reshape(self.weights.shape[::2]), experts, 0).astype(products.dtype)


def _activate_rows(node: Node, rows: Tensor) -> Tensor:
    activation = node.get_option("activation_type", [*_ACTIVATIONS, "swiglu"], "relu")
    # These four attributes apply only to SwiGLU.
    alpha, beta = node.get("activation_alpha", 1.0), node.get("activation_beta", 0.0)
    limit, fusion = node.get("swiglu_limit", math.inf), node.get("swiglu_fusion", 0)
    if node.get("swiglu_limit_after_activation"):
        raise UnsupportedError("swiglu_limit_after_activation=1 is not supported")
    if activation != "swiglu":
        return _ACTIVATIONS[activation](rows)
    if fusion not in (1, 2):
        raise UnsupportedError(f"SwiGLU with swiglu_fusion={fusion} is not supported: expected 1 or 2")
    gate, linear = (rows[:, ::2], rows[:, 1::2]) if fusion == 1 else ops.split(rows, 2, 1)
    if limit != math.inf:
        gate, linear = ops.minimum(gate, limit), ops.clip(linear, -limit, limit)
    return gate * ops.sigmoid(gate * alpha) * (linear + beta)


def _select_experts(node: Node, x: Tensor, logits: Tensor, is_normalized: bool) -> tuple[Tensor, Tensor]:
    """Return the softmax weights and the indices of each token's experts."""
    count = node.get("k", 1)
    if x.ndim not in (2, 3) or logits.ndim != 2:
        raise ModelError(f"expected an input of rank 2 or 3 and router_probs of rank 2, got {x.shape}, {logits.shape}")
    require(
        dims.all_of(count >= 1, count <= logits.shape[1]), "expected k from 1 to {}, got {}", logits.shape[1], count
    )
    node.get("use_sparse_mixer")  # ONNX Runtime's CPU kernels accept it, and route as without it.
    largest, experts = ops.top_k(logits, count)
    return ops.softmax(largest) if is_normalized else ops.take_along_axis(ops.softmax(logits), experts, 1), experts


def _mix_experts(
    node: Node, x: Tensor, routing: tuple[Tensor, Tensor], first: _Projection, second: _Projection
) -> Tensor:
    (weights, experts), dtype = routing, first.weights.dtype
    token_count, count = experts.shape
    hidden_size = unify_sizes(first.weights.shape[1], x.shape[-1], "the hidden sizes")
    order = ops.argsort(experts.reshape(experts.size))
    sorted_experts = ops.take(experts.reshape(experts.size), order)
    rows = ops.take(x.reshape(token_count, hidden_size).astype(dtype), order // count, 0)
    rows = second.multiply_rows(_activate_rows(node, first.multiply_rows(rows, sorted_experts)), sorted_experts)
    results = ops.take(rows, ops.argsort(order).reshape(experts.shape), 0)
    return ops.sum(results * weights.astype(dtype)[..., None], 1).reshape(x.shape).astype(x.dtype)


def _infer_shapes(
    node: Node, logits: Tensor, second: Tensor, bits: int, hidden_size: Dim
) -> list[tuple[Dim, Dim, Dim]]:
    """Return (experts, outputs, inputs) of both projections, from the second one's weights of `bits` bits each.

    That is their order in memory, even in older files that declare the last two axes the other way round.
    """
    if second.ndim != 3 or second.size == 0 or hidden_size == 0:
        raise ModelError(f"expected nonempty fc2_experts_weights of rank 3, got shape {second.shape}")
    expert_count = unify_sizes(second.shape[0], logits.shape[1], "the numbers of experts")
    inner_size = dims.product(second.shape[1:]) * 8 * second.dtype.itemsize // (bits * hidden_size)
    gate_count = 2 if node.get("activation_type") == "swiglu" else 1
    return [(expert_count, gate_count * inner_size, hidden_size), (expert_count, hidden_size, inner_size)]


def _reject_third_projection(*inputs: Value) -> None:
    if any(x is not None for x in inputs):
        raise UnsupportedError("the inputs of a third projection, `fc3_...`, are not supported")


def _widen_float16(x: Tensor) -> Tensor:
    """Convert a constant with NumPy, because constant folding rejects growth in size."""
    dtype = np.promote_types(x.dtype, np.float32)
    return x.astype(dtype) if x.value is None else make_constant(x.value.astype(dtype, copy=False))


@register_lowering("MoE", domain=MICROSOFT, limits="`fc3` inputs")
def _lower_moe(node: Node, x: Tensor, logits: Tensor, *inputs: Tensor | None) -> Tensor:
    first, first_bias, second, second_bias, *third = pad_inputs(6, inputs)
    _reject_third_projection(*third)
    routing = _select_experts(node, x, logits, node.get("normalize_routing_weights") == 1)
    weights = [_widen_float16(as_tensor(stack)) for stack in (first, second)]
    shapes = _infer_shapes(node, logits, weights[1], 8 * weights[1].dtype.itemsize, x.shape[-1])
    first, second = (stack.reshape(shape).mT for stack, shape in zip(weights, shapes, strict=True))
    return _mix_experts(node, x, routing, _Projection(first, first_bias), _Projection(second, second_bias))


class _WeightFormat(NamedTuple):
    quant_type: str
    bits: int
    block_size: int
    """0 for one scale per output."""
    is_prepacked: bool
    allows_int8_input: bool

    @property
    def is_plain(self) -> bool:
        """Whether `dequantize_blocks` reads the stored bytes."""
        return self.quant_type == "int" and self.bits != 3 and not self.is_prepacked


def _read_weight_format(node: Node, projection: str) -> _WeightFormat:
    quant_type, bits = node.get("quant_type", "int"), node.get("expert_weight_bits", 4)
    bits, block_size = node.get(f"{projection}_expert_weight_bits", bits), max(node.get("block_size", 0), 0)
    is_prepacked = node.get("weights_prepacked") == 1 and bits != 8
    if bits not in (2, 3, 4, 8):
        raise ModelError(f"expected expert_weight_bits of 2, 3, 4 or 8, got {bits}")
    if quant_type != "int":
        if quant_type not in _FP4_BLOCK_SIZES or not is_prepacked or bits != 4:
            raise UnsupportedError(
                f"quant_type={quant_type!r} is not supported: expected 'int', or 4-bit 'fp4' or 'nvfp4' with "
                "weights_prepacked=1"
            )
        block_size = _FP4_BLOCK_SIZES[quant_type]
    elif is_prepacked and bits == 3:
        raise ModelError("expected weights_prepacked=0 for 3-bit weights, got 1")
    allows_int8_input = node.get("accuracy_level") == INT8_ACCURACY_LEVEL and block_size > 0 and bits >= 4
    return _WeightFormat(quant_type, bits, block_size, is_prepacked, allows_int8_input)


def _unpack_to_bytes(packed: Tensor, weight_format: _WeightFormat, depth: int) -> Tensor:
    """Return a row of `depth` integers per output, for a format that is not plain. FP4 values are doubled."""
    bits = weight_format.bits
    if packed.value is None:
        raise UnsupportedError("prepacked, 3-bit and FP4 expert weights must be constants")
    if depth % (multiple := _PREPACKED_TILE_DEPTH if weight_format.quant_type == "int" and bits != 3 else 8):
        raise ModelError(f"expected a multiple of {multiple} inputs for each expert's packed weights, got {depth}")
    if bits == 3:  # Eight values fill three bytes.
        words = np.asarray(packed.reshape(-1, 3).value) @ np.array([1, 1 << 8, 1 << 16], np.uint32)
        return make_constant(np.stack([(words >> shift & 7).astype(np.uint8) for shift in range(0, 24, 3)], 1))
    fields = unpack_fields(packed, bits)
    if weight_format.quant_type != "int":
        return make_constant(_DOUBLED_FP4_VALUES[fields.value])
    tiles = fields.reshape(-1, depth // _PREPACKED_TILE_DEPTH, 16 // bits, *[2] * 6)
    return make_constant(np.asarray(tiles.value).transpose(0, 2, 1, *np.add(_PREPACKED_BIT_ORDERS[bits], 3)).ravel())


def _dequantize_experts(
    weight_format: _WeightFormat, shape: tuple[Dim, Dim, Dim], inputs: tuple[Value, Value, Value, Value]
) -> Tensor:
    """Return the (experts, inputs, outputs) stack from its weights, scales, zero points and global scales."""
    (expert_count, output_count, depth), (packed, scale_input, zero_points, global_scales) = shape, inputs
    if not isinstance(depth, int):
        raise UnsupportedError(f"expected a hidden size that is known at plan time, got {depth}")
    bits, block, column_count = weight_format.bits, weight_format.block_size or depth, expert_count * output_count
    block_count = dims.ceil_divide(depth, block)
    scales = _widen_float16(widen_to_tensor(scale_input)).reshape(expert_count, output_count, block_count)
    zero_values = ops.asarray(2 ** (bits - 1))
    if weight_format.quant_type != "int":
        factors = 0.5 if global_scales is None else 0.5 * as_tensor(global_scales).reshape(expert_count, 1, 1)
        scales, zero_values = scales * factors, ops.asarray(0)
    elif global_scales is not None:
        raise ModelError("expected no global scales with quant_type='int'")
    elif zero_points is not None and bits != 3:  # 3-bit zero points must all be the default.
        row_count, count = (column_count, block_count) if weight_format.block_size else (expert_count, output_count)
        zero_values = unpack_fields(as_tensor(zero_points).reshape(row_count, -1), bits)[:, :count]
        zero_values = zero_values.reshape(column_count, block_count).T
    quantized = as_tensor(packed)
    if not weight_format.is_plain:
        quantized, bits = _unpack_to_bytes(quantized, weight_format, depth), 8
    weights = dequantize_blocks(
        quantized.reshape(column_count, depth * bits // 8).T,
        scales.reshape(column_count, block_count).T,
        zero_values,
        bits=bits,
        block=block,
        depth=depth,
        allows_int8_input=weight_format.allows_int8_input and weight_format.is_plain,
    )
    return weights.reshape(depth, expert_count, output_count).transpose(1, 0, 2)


@register_lowering(
    "QMoE", domain=MICROSOFT, accepts_non_tensors=True, limits="`fc3` inputs; FP8 weights or activations"
)
def _lower_quantized_moe(node: Node, x_input: Value, logit_input: Value, *inputs: Value) -> Tensor:
    x, logits, padded = as_tensor(x_input), as_tensor(logit_input), (*inputs, *[None] * 19)
    projections, zero_points, router_weights, global_scales = padded[:9], padded[9:12], padded[12], padded[13:15]
    _reject_third_projection(*projections[6:], zero_points[2])
    if any(scales is not None for scales in padded[15:]):
        raise UnsupportedError("activation scales are not supported")
    node.get("fc3_expert_weight_bits")  # It applies only to a third projection.
    formats = [_read_weight_format(node, name) for name in ("fc1", "fc2")]
    # ONNX Runtime's kernel for plain weights always normalizes the softmax. Only that kernel normalizes
    # `router_weights`, and skips the experts whose weight is negative.
    is_normalized, is_plain = node.get("normalize_routing_weights") == 1, formats[0].is_plain
    weights, experts = _select_experts(node, x, logits, is_normalized or is_plain)
    if router_weights is not None:
        weights = ops.take_along_axis(as_tensor(router_weights).reshape(logits.shape), experts, 1)
        if is_normalized and is_plain:
            totals = ops.sum(weights, 1, keepdims=True)
            weights = ops.where(totals == 0, 0, weights / totals)
        weights = ops.maximum(weights, 0) if is_plain else weights
    # The scales give the hidden size even if the input's is symbolic.
    hidden_size = dims.product(widen_to_tensor(projections[4]).shape[1:2])
    shapes = _infer_shapes(node, logits, as_tensor(projections[3]), formats[1].bits, hidden_size)

    def read_projection(index: int) -> _Projection:
        packed, scales, bias = projections[3 * index : 3 * index + 3]
        stack = _dequantize_experts(
            formats[index], shapes[index], (packed, scales, zero_points[index], global_scales[index])
        )
        return _Projection(stack, None if bias is None else as_tensor(bias))

    return _mix_experts(node, x, (weights, experts), read_projection(0), read_projection(1))
