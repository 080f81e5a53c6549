"""Lowers elementwise operators: arithmetic, comparisons, casts and activations."""

import functools
import math
from collections.abc import Callable

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends import composites
from nnrt.frontends.onnx.node import Node, register_direct_lowerings, register_lowering
from nnrt.frontends.onnx.operators.atan2_pattern import match_exported_atan2
from nnrt.frontends.onnx.operators.common import promote_to_float
from nnrt.frontends.onnx.specification import TensorProto
from nnrt.frontends.onnx.values import StringTensor, Value, as_tensor, widen_to_tensor
from nnrt.ir.operations.elementwise import divide_in_type
from nnrt.ir.tensor import Tensor
from nnrt.ops.activations import softsign, thresholded_relu


def _make_variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


def _compute_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Compute in a type that represents both operands, since the power amplifies rounding error in `exponent`."""
    dtype = np.result_type(base.dtype, exponent.dtype)
    if base.dtype.kind != "f":
        if dtype.kind == "f":  # NumPy also promotes a signed type and uint64 to a float.
            dtype = np.dtype(np.float64 if exponent.dtype.kind == "f" else np.int64)
    elif exponent.value is not None:
        with np.errstate(over="ignore"):
            if np.array_equal(exponent.value.astype(base.dtype), exponent.value):
                dtype = base.dtype
    return ops.pow(base.astype(dtype), exponent.astype(dtype)).astype(base.dtype)


register_direct_lowerings(
    {
        "Abs": ops.abs,
        "Acos": ops.acos,
        "Acosh": ops.acosh,
        "Add": ops.add,
        "And": ops.logical_and,
        "Asin": ops.asin,
        "Asinh": ops.asinh,
        "Atan": ops.atan,
        "Atanh": ops.atanh,
        "BitwiseAnd": ops.bitwise_and,
        "BitwiseNot": ops.bitwise_invert,
        "BitwiseOr": ops.bitwise_or,
        "BitwiseXor": ops.bitwise_xor,
        "Ceil": ops.ceil,
        "Cos": ops.cos,
        "Cosh": ops.cosh,
        "Equal": ops.equal,
        "Erf": lambda x: ops.erf(x).astype(x.dtype),
        "Exp": ops.exp,
        "Expm1": ops.expm1,
        "Floor": ops.floor,
        "Greater": ops.greater,
        "GreaterOrEqual": ops.greater_equal,
        "HardSwish": ops.hard_swish,
        "IsNaN": ops.isnan,
        "Less": ops.less,
        "LessOrEqual": ops.less_equal,
        "Log": ops.log,
        "Log1p": ops.log1p,
        "Max": _make_variadic(ops.maximum),
        "Mean": lambda *inputs: _make_variadic(ops.add)(*inputs) / len(inputs),
        "Min": _make_variadic(ops.minimum),
        "Mish": lambda x: ops.tanh(ops.softplus(x)) * x,
        "Mul": ops.multiply,
        "Neg": ops.negative,
        "Not": ops.logical_not,
        "Or": ops.logical_or,
        "PRelu": ops.leaky_relu,
        "Pow": _compute_power,
        "Reciprocal": ops.reciprocal,
        "Relu": ops.relu,
        "Round": ops.round,
        "Sigmoid": ops.sigmoid,
        "Sign": ops.sign,
        "Sin": ops.sin,
        "Sinh": ops.sinh,
        "Softplus": ops.softplus,
        "Softsign": softsign,
        "Sqrt": ops.sqrt,
        "Sub": ops.subtract,
        "Sum": _make_variadic(ops.add),
        "Tan": ops.tan,
        "Tanh": ops.tanh,
        "Xor": ops.logical_xor,
    }
)
register_lowering("Elu")(lambda node, x: ops.elu(x, node["alpha"]))
register_lowering("Selu")(lambda node, x: ops.elu(x, node["alpha"]) * node["gamma"])
register_lowering("LeakyRelu")(lambda node, x: ops.leaky_relu(x, node["alpha"]))
register_lowering("HardSigmoid")(lambda node, x: ops.hard_sigmoid(x, node["alpha"], node["beta"]))
register_lowering("ThresholdedRelu")(lambda node, x: thresholded_relu(x, node.get("alpha", 1.0)))
register_lowering("Swish")(lambda node, x: ops.sigmoid(x * node["alpha"]) * x)
register_lowering("Gelu")(lambda node, x: ops.gelu(x, node.map_attribute("approximate", {"none": False, "tanh": True})))


@register_lowering("Div", "Mod")
def _lower_division(node: Node, dividend: Tensor, divisor: Tensor) -> Tensor:
    if divisor.dtype.kind != "f":
        composites.division.require_nonzero_divisor(divisor)
    if node.operation.kind == "Div":
        return divide_in_type(dividend, divisor)
    return node.map_attribute("fmod", {0: ops.remainder, 1: ops.fmod})(dividend, divisor)


@register_lowering("Shrink")
def _lower_shrink(node: Node, x: Tensor) -> Tensor:
    # The schema's function body rounds the attributes to the type of `x`, which is wrong for integers.
    values, bias, limit = promote_to_float(x), node["bias"], node["lambd"]
    return ops.where(values < -limit, values + bias, ops.where(values > limit, values - bias, 0)).astype(x.dtype)


@register_lowering("Where")
def _lower_where(_: Node, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    phase = match_exported_atan2(condition, a, b)
    return ops.where(condition, a, b) if phase is None else phase


@register_lowering("BitShift")
def _lower_bit_shift(node: Node, x: Tensor, amount: Tensor) -> Tensor:
    return node.map_attribute("direction", {"LEFT": ops.bitwise_left_shift, "RIGHT": ops.bitwise_right_shift})(
        x, amount
    )


@register_lowering("Clip")
def _lower_clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if node.version < 11:
        return ops.clip(x, node["min"], node["max"])
    return ops.clip(x, *(None if end is None else end.reshape(()) for end in (low, high)))


@register_lowering("IsInf")
def _lower_is_inf(node: Node, x: Tensor) -> Tensor:
    if node["detect_negative"] and node["detect_positive"]:
        return ops.isinf(x)
    if node["detect_negative"] or node["detect_positive"]:
        return x == (math.inf if node["detect_positive"] else -math.inf)
    return ops.zeros(x.shape, bool)


@register_lowering(
    "Cast",
    accepts_non_tensors=True,
    limits="between strings and numbers, and to floats and integers narrower than 16 and 8 bits",
)
def _lower_cast(node: Node, x: Value) -> Value:
    if isinstance(x, StringTensor) and node["to"] == TensorProto.STRING:
        return x
    result = widen_to_tensor(x).astype(node.get_dtype("to", object))
    return composites.bfloat16.round_to_bfloat16(result) if node["to"] == TensorProto.BFLOAT16 else result


@register_lowering("CastLike", accepts_non_tensors=True, limits="as Cast")
def _lower_cast_like(_: Node, x: Value, like: Value) -> Tensor:
    return widen_to_tensor(x).astype(as_tensor(like).dtype)


@register_lowering("BitCast", limits="bfloat16")
def _lower_bit_cast(node: Node, x: Tensor) -> Tensor:
    dtype = node.get_dtype("to", object)
    if node["to"] == TensorProto.BFLOAT16:
        raise UnsupportedError("BitCast to bfloat16 is not supported")
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"expected a target type with the {x.dtype.itemsize}-byte width of {x.dtype}, got {dtype}")
    return x.astype(bool) if dtype.kind == "b" else ops.bitcast(x, dtype)
