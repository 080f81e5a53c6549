"""Lowerings of elementwise operators. Arithmetic is defined on dequantized values."""

import functools
from collections.abc import Callable

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.composites.division import require_nonzero_divisor
from nnrt.frontends.tflite.lowering import ACTIVATIONS, LOWERINGS, Lowering, Node, register_lowering
from nnrt.frontends.tflite.spectral import pack_complex, unpack_complex
from nnrt.ir.builder import require
from nnrt.ir.operations.elementwise import divide_in_type
from nnrt.ir.scalars import to_dim
from nnrt.ops import Tensor


def _shift_right(a: Tensor, count: Tensor) -> Tensor:
    return a >> ops.clip(count, 0, 8 * a.dtype.itemsize - 1)


def _raise_to_power(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.dtype.kind == "i":
        min_exponent = to_dim(ops.min(exponent))
        require(min_exponent >= 0, "an integer exponent must not be negative, got {}", min_exponent)
    return ops.pow(base, exponent)


_DIVISIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "DIV": divide_in_type,
    "FLOOR_DIV": ops.floor_divide,
    "FLOOR_MOD": ops.remainder,
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": ops.abs,
    "CEIL": ops.ceil,
    "COS": ops.cos,
    "ELU": ops.elu,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "HARD_SWISH": ops.hard_swish,
    "LOG": ops.log,
    "LOGICAL_NOT": ops.logical_not,
    "LOGISTIC": ops.sigmoid,
    "NEG": ops.negative,
    "RELU": ops.relu,
    "RELU6": ACTIVATIONS[3],
    "RELU_0_TO_1": lambda x: ops.clip(x, 0, 1),
    "RELU_N1_TO_1": ACTIVATIONS[2],
    "ROUND": ops.round,
    "RSQRT": ops.rsqrt,
    "SIGN": ops.sign,
    "SIN": ops.sin,
    "SQRT": ops.sqrt,
    "SQUARE": ops.square,
    "TANH": ops.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ADD": ops.add,
    "ATAN2": ops.atan2,
    "BITWISE_XOR": ops.bitwise_xor,
    "EQUAL": ops.equal,
    "GREATER": ops.greater,
    "GREATER_EQUAL": ops.greater_equal,
    "LESS": ops.less,
    "LESS_EQUAL": ops.less_equal,
    "LOGICAL_AND": ops.logical_and,
    "LOGICAL_OR": ops.logical_or,
    "NOT_EQUAL": ops.not_equal,
    "POW": _raise_to_power,
    "PRELU": ops.leaky_relu,
    "RIGHT_SHIFT": _shift_right,
    "SQUARED_DIFFERENCE": lambda a, b: ops.square(a - b),
    "STABLEHLO_ADD": lambda a, b: a | b if a.dtype == bool else a + b,
    "STABLEHLO_AND": ops.bitwise_and,
    "STABLEHLO_MULTIPLY": lambda a, b: a & b if a.dtype == bool else a * b,
    "STABLEHLO_SHIFT_LEFT": ops.bitwise_left_shift,
    "SUB": ops.subtract,
}


def _make_dequantizing_lowering(function: Callable[..., Tensor], input_count: int) -> Lowering:
    return lambda node: node.activation(function(*map(node.dequantize_input, range(input_count))))


LOWERINGS.update({kind: _make_dequantizing_lowering(function, 1) for kind, function in _UNARY.items()})
LOWERINGS.update({kind: _make_dequantizing_lowering(function, 2) for kind, function in _BINARY.items()})


@register_lowering(*_DIVISIONS)
def _lower_divide(node: Node) -> Tensor:
    divisor = node.dequantize_input(1)
    if node[1].dtype.kind != "f":
        require_nonzero_divisor(divisor)
    return node.activation(_DIVISIONS[node.operation.kind](node.dequantize_input(0), divisor))


@register_lowering("MAXIMUM", "STABLEHLO_MAXIMUM")
def _lower_maximum(node: Node) -> Tensor:
    return ops.maximum(node.requantize_input(0), node.requantize_input(1))


@register_lowering("MINIMUM", "STABLEHLO_MINIMUM")
def _lower_minimum(node: Node) -> Tensor:
    return ops.minimum(node.requantize_input(0), node.requantize_input(1))


@register_lowering("ADD_N")
def _lower_add_n(node: Node) -> Tensor:
    return functools.reduce(ops.add, map(node.dequantize_input, range(1, len(node))), node.dequantize_input(0))


@register_lowering("LEAKY_RELU")
def _lower_leaky_relu(node: Node) -> Tensor:
    return ops.leaky_relu(node.dequantize_input(0), node.get_option("alpha"))


@register_lowering("GELU")
def _lower_gelu(node: Node) -> Tensor:
    return ops.gelu(node.dequantize_input(0), node.get_option("approximate"))


@register_lowering("SELECT_V2")
def _lower_select_v2(node: Node) -> Tensor:
    return ops.where(node[0], node[1], node[2])


@register_lowering("SELECT")
def _lower_select(node: Node) -> Tensor:
    """A condition of rank 1 selects along axis 0, instead of broadcasting along the last axis."""
    condition = node[0]
    if condition.ndim == 1:
        condition = condition.reshape(*condition.shape, *[1] * (node[1].ndim - 1))
    return ops.where(condition, node[1], node[2])


@register_lowering("BUCKETIZE")
def _lower_bucketize(node: Node) -> Tensor:
    boundaries = np.array(node.get_option("boundaries", ()), np.float32)
    x = node[0] if node[0].dtype.kind == "f" else node[0].astype(np.float32)
    return len(boundaries) - ops.sum(ops.expand_dims(x, -1) < boundaries, -1)


@register_lowering("FAKE_QUANT")
def _lower_fake_quant(node: Node) -> Tensor:
    low, high, bits = (
        np.float32(node.get_option("min")),
        np.float32(node.get_option("max")),
        node.get_option("num_bits"),
    )
    if not (2 <= bits <= 16 and -np.inf < low < high < np.inf):
        raise ModelError(
            f"expected finite min < max and 2 <= num_bits <= 16, got min={low}, max={high}, num_bits={bits}"
        )
    quant_min, quant_max = np.float32(node.get_option("narrow_range")), np.float32(2**bits - 1)
    scale = (high - low) / (quant_max - quant_min)
    # Nudge the range so that zero is exactly representable.
    zero_point = np.floor(np.clip(quant_min - low / scale, quant_min, quant_max) + np.float32(0.5))
    low, high = (quant_min - zero_point) * scale, (quant_max - zero_point) * scale
    return ops.floor((ops.clip(node.dequantize_input(0), low, high) - low) * (1 / scale) + 0.5) * scale + low


@register_lowering("MUL")
def _lower_mul(node: Node) -> Tensor:
    if not node.is_complex(0):
        return node.activation(node.dequantize_input(0) * node.dequantize_input(1))
    (a, b), (c, d) = unpack_complex(node, 0), unpack_complex(node, 1)
    return pack_complex(a * c - b * d, a * d + b * c)
