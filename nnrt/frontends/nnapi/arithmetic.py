"""Lowers NNAPI's elementwise operations, matrix multiplications, reductions and normalizations."""

import functools
from collections.abc import Callable

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.composites.lookup import sample_multinomial
from nnrt.frontends.composites.normalization import l2_normalize, local_response_norm
from nnrt.frontends.composites.saturation import cast_saturating
from nnrt.frontends.nnapi.node import FUSED_ACTIVATIONS, LOWERINGS, Node, ensure_1d, register_lowering
from nnrt.frontends.nnapi.specification.enumerations import FuseCode
from nnrt.ir.shapes import unify_sizes
from nnrt.ops import Tensor

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": ops.abs,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "HARD_SWISH": ops.hard_swish,
    "LOG": ops.log,
    "LOGICAL_NOT": ops.logical_not,
    "LOGISTIC": ops.sigmoid,
    "NEG": ops.negative,
    "RSQRT": ops.rsqrt,
    "SIN": ops.sin,
    "SQRT": ops.sqrt,
    "TANH": ops.tanh,
    "QUANTIZE": ops.asarray,
    "DEQUANTIZE": ops.asarray,
    **{code.name: FUSED_ACTIVATIONS[code] for code in FuseCode if code},
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ADD": ops.add,
    "SUB": ops.subtract,
    "MUL": ops.multiply,
    "DIV": lambda x, y: x / y if x.dtype.kind == "f" else x // y,
    "POW": ops.pow,
    "PRELU": ops.leaky_relu,
    "EQUAL": ops.equal,
    "NOT_EQUAL": ops.not_equal,
    "GREATER": ops.greater,
    "GREATER_EQUAL": ops.greater_equal,
    "LESS": ops.less,
    "LESS_EQUAL": ops.less_equal,
    "LOGICAL_AND": ops.logical_and,
    "LOGICAL_OR": ops.logical_or,
}


def _lower_reduction(function: Callable[..., Tensor], get_input: Callable[[Node, str], Tensor], node: Node) -> Tensor:
    return ensure_1d(function(get_input(node, "x"), node.get_ints("axes"), node.get_int("keep_dims") > 0))


LOWERINGS.update(dict.fromkeys(_UNARY, lambda node: _UNARY[node.kind](node["x"])))
LOWERINGS.update(dict.fromkeys(_BINARY, lambda node: _BINARY[node.kind](node["x"], node["y"])))
LOWERINGS.update(
    MAXIMUM=lambda node: ops.maximum(*node.requantize_inputs("x", "y")),
    MINIMUM=lambda node: ops.minimum(*node.requantize_inputs("x", "y")),
    SELECT=lambda node: ops.where(node["condition"], *node.requantize_inputs("x", "y")),
    ELU=lambda node: ops.elu(node["x"], node["alpha"]),
    MEAN=functools.partial(_lower_reduction, ops.mean, Node.get_dequantized),
    REDUCE_SUM=functools.partial(_lower_reduction, ops.sum, Node.get_dequantized),
    REDUCE_PROD=functools.partial(_lower_reduction, ops.prod, Node.get_dequantized),
    REDUCE_MAX=functools.partial(_lower_reduction, ops.max, Node.get_raw),
    REDUCE_MIN=functools.partial(_lower_reduction, ops.min, Node.get_raw),
    REDUCE_ALL=functools.partial(_lower_reduction, ops.all, Node.get_raw),
    REDUCE_ANY=functools.partial(_lower_reduction, ops.any, Node.get_raw),
    ARGMAX=lambda node: ensure_1d(ops.argmax(node.get_raw("x"), node.get_int("axis"))),
    ARGMIN=lambda node: ensure_1d(ops.argmin(node.get_raw("x"), node.get_int("axis"))),
    SOFTMAX=lambda node: ops.softmax(node["x"] * node.get_positive("beta"), node.get_int("axis", -1)),
    LOG_SOFTMAX=lambda node: ops.log_softmax(node["x"] * node.get_positive("beta"), node.get_int("axis")),
    L2_NORMALIZATION=lambda node: l2_normalize(node["x"], node.get_int("axis", -1)),
)


@register_lowering("CAST")
def _lower_cast(node: Node) -> Tensor:
    x, dtype = node.get_raw("x"), node.outputs[0].operand.dtype
    if x.dtype.kind == "f" and dtype.kind in "iu":  # As the conversion instructions of Arm processors do.
        return cast_saturating(ops.where(ops.isnan(x), 0, x), dtype)
    return (ops.clip(x, 0, 255) if dtype == np.uint8 and x.dtype != dtype else x).astype(dtype)


@register_lowering("FULLY_CONNECTED")
def _lower_fully_connected(node: Node) -> Tensor:
    filters, quantization = node.get_dequantized("filters", (1, 0)), node.get_quantization("x")
    rows = ops.reshape(node.get_raw("x") if quantization else node["x"], (-1, filters.shape[0]))
    return (ops.dequantize(rows, quantization) if quantization else rows) @ filters + node.get_bias()


@register_lowering("BATCH_MATMUL")
def _lower_batch_matmul(node: Node) -> Tensor:
    def get_operand(name: str) -> Tensor:
        *batch, rows, columns = range(node.get_raw(name).ndim)
        return node.get_dequantized(name, (*batch, columns, rows) if node.get_bool(f"adjoint_{name}") else None)

    x, y = get_operand("x"), get_operand("y")
    if x.ndim != y.ndim:
        raise ModelError(f"{node.describe_input('y')} must have rank {x.ndim}, as the first input does, got {y.ndim}")
    for sizes in zip(x.shape[:-2], y.shape[:-2], strict=True):
        unify_sizes(*sizes, "the inputs' batch sizes")
    return x @ y


@register_lowering("TOPK_V2")
def _lower_top_k(node: Node) -> list[Tensor]:
    """NNAPI breaks ties by descending index, so the axis is reversed first."""
    x = node.get_raw("x")
    values, indices = ops.top_k(ops.flip(x, -1), node.get_positive("count"))
    return [values, x.shape[-1] - 1 - indices]


@register_lowering("LOCAL_RESPONSE_NORMALIZATION")
def _lower_local_response_normalization(node: Node) -> Tensor:
    radius, axis = node.get_int("radius"), node.get_int("axis", -1)
    return local_response_norm(node["x"], radius, radius, node["bias"], node["alpha"], node["beta"], axis)


@register_lowering("RANDOM_MULTINOMIAL")
def _lower_random_multinomial(node: Node) -> Tensor:
    return sample_multinomial(node["x"], node.get_dim("count"), ops.bitcast(node["seeds"], np.int64))
