"""Elementwise operations. Inputs broadcast as in NumPy. Integers wrap, and integer division by zero yields zero."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, dims
from nnrt.ir.attributes import DtypeAttributes, NoAttributes
from nnrt.ir.builder import TRACKED_DTYPES, emit
from nnrt.ir.operations.creation import TensorLike, asarray, promote_operands
from nnrt.ir.registry import TensorType, define_operation, document_function
from nnrt.ir.scalars import are_trackable, map_dims
from nnrt.ir.shapes import broadcast_shapes, unify_dtypes
from nnrt.ir.tensor import Tensor

_BOOL = np.dtype(bool)
_NUMBERS, _INTEGERS, _BITS, _ANY = "iuf", "iu", "biu", "biuf"


def _compute_symbolically(
    function: Callable[..., Dim] | None, inputs: tuple[Operand, ...], dtype: np.dtype[Any]
) -> Tensor | None:
    if function is None or dtype not in TRACKED_DTYPES or not are_trackable(inputs, 0):
        return None
    size = dims.product(broadcast_shapes(*(x.shape for x in inputs)))
    return map_dims(function, inputs, dtype) if are_trackable(inputs, size) else None


def _is_scalar_equal(constant: np.ndarray, value: int, other: Operand) -> bool:
    """Whether `constant` is the single `value`, and adds no axis when it is broadcast with `other`."""
    return constant.size == 1 and constant.ndim <= other.ndim and constant.item() == value


def _define_elementwise(
    kind: str,
    description: str,
    evaluate: Callable[..., Any],
    dtype_kinds: str = "f",
    symbolic_function: Callable[..., Dim] | None = None,
    *,
    result_dtype: np.dtype[Any] | None = None,
    right_identity: int | None = None,
    is_commutative: bool = False,
) -> Callable[..., Tensor]:
    """Define the operation `kind` for NumPy's `dtype_kinds`, and return a function that promotes inputs and emits it.

    `symbolic_function` computes it on dimensions. A second input equal to `right_identity` leaves the first unchanged.
    """

    def infer_type(*inputs: Operand) -> TensorType:
        dtype = unify_dtypes(*inputs, kinds=dtype_kinds)
        return result_dtype or dtype, broadcast_shapes(*(x.shape for x in inputs))

    def simplify_operation(*inputs: Operand) -> Operand | None:
        if right_identity is not None:
            a, b = inputs
            if b.value is not None and _is_scalar_equal(b.value, right_identity, a):
                return a
            if a.value is not None and is_commutative and _is_scalar_equal(a.value, right_identity, b):
                return b
        dtype = inputs[0].dtype
        if dtype not in TRACKED_DTYPES or (dtype_kinds == _BITS and dtype != _BOOL):
            return None
        return _compute_symbolically(symbolic_function, inputs, result_dtype or dtype)

    def emit_operation(*values: TensorLike) -> Tensor:
        inputs = promote_operands(*values)
        if dtype_kinds == "f" and inputs[0].dtype.kind != "f":
            inputs = [astype(x, np.float32) for x in inputs]
        if is_commutative and inputs[0].value is not None:
            inputs.reverse()  # Rewrite rules expect a constant as the second input.
        return emit(kind, *inputs)

    define_operation(
        kind,
        infer_type,
        evaluate,
        simplify=simplify_operation,
        is_elementwise=True,
        attributes=NoAttributes,
        description=description,
    )
    return emit_operation


def _define_unary(kind: str, meaning: str, *arguments: Any, **options: Any) -> Callable[[TensorLike], Tensor]:
    """Define a unary elementwise operation, and return its array function."""
    emit_operation = _define_elementwise(kind, f"(x): {meaning}.", *arguments, **options)

    def apply_unary(x: TensorLike) -> Tensor:
        return emit_operation(x)

    return document_function(apply_unary, kind, f"Return {meaning}, elementwise.")


def _define_binary(
    kind: str, meaning: str, *arguments: Any, **options: Any
) -> Callable[[TensorLike, TensorLike], Tensor]:
    """Define a binary elementwise operation, and return its array function."""
    emit_operation = _define_elementwise(kind, f"(a, b): {meaning}.", *arguments, **options)

    def apply_binary(a: TensorLike, b: TensorLike) -> Tensor:
        return emit_operation(a, b)

    return document_function(apply_binary, kind, f"Return {meaning}, elementwise.")


def _evaluate_erf(x: np.ndarray) -> np.ndarray:
    from nnrt.executor.plan_threads import get_plan_threads  # Building a graph does not load the kernels otherwise.
    from nnrt.kernels.gemm.weight_scans import apply_erf

    result = np.array(x, np.float64, order="C")
    apply_erf(result.reshape(-1), get_plan_threads().address)
    return result


def _evaluate_truncate_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


def _evaluate_pow(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind != "i":
        return np.power(a, b)
    exponents = np.where(b >= 0, b, b & 1)  # A negative power is 0, unless the base is 1 or -1.
    powers = np.power(a, exponents)
    return np.where((b >= 0) | (np.abs(a) == 1), powers, 0)


def _compute_symbolic_fmod(a: Dim, b: Dim) -> Dim:
    if dims.is_provably_true(dims.all_of(a >= 0, b >= 0)):
        return dims.modulo(a, b)
    return dims.select(dims.equal(b, 0), 0, a - dims.truncate_divide(a, b) * b)


negative = _define_unary("negative", "`-x`", np.negative, _NUMBERS, operator.neg)
abs = _define_unary(
    "abs", "the absolute value of `x`", np.abs, _NUMBERS, lambda x: dims.maximum(x, dims.wrap_to_bits(-x, 64))
)
sign = _define_unary("sign", "-1, 0 or 1, by the sign of `x`", np.sign, _NUMBERS, lambda x: dims.clamp(x, -1, 1))
bitwise_invert = _define_unary("bitwise_invert", "`~x`", np.invert, _BITS, dims.negate)
exp = _define_unary("exp", "`e ** x`", np.exp)
expm1 = _define_unary("expm1", "`exp(x) - 1`, accurate near zero", np.expm1)
log = _define_unary("log", "the natural logarithm of `x`", np.log)
log1p = _define_unary("log1p", "`log(1 + x)`, accurate near zero", np.log1p)
sqrt = _define_unary("sqrt", "the square root of `x`", np.sqrt)
sin = _define_unary("sin", "the sine of `x`", np.sin)
cos = _define_unary("cos", "the cosine of `x`", np.cos)
tan = _define_unary("tan", "the tangent of `x`", np.tan)
asin = _define_unary("asin", "the inverse sine of `x`", np.arcsin)
acos = _define_unary("acos", "the inverse cosine of `x`", np.arccos)
atan = _define_unary("atan", "the inverse tangent of `x`", np.arctan)
sinh = _define_unary("sinh", "the hyperbolic sine of `x`", np.sinh)
cosh = _define_unary("cosh", "the hyperbolic cosine of `x`", np.cosh)
tanh = _define_unary("tanh", "the hyperbolic tangent of `x`", np.tanh)
asinh = _define_unary("asinh", "the inverse hyperbolic sine of `x`", np.arcsinh)
acosh = _define_unary("acosh", "the inverse hyperbolic cosine of `x`", np.arccosh)
atanh = _define_unary("atanh", "the inverse hyperbolic tangent of `x`", np.arctanh)
erf = _define_unary("erf", "the Gauss error function of `x`", _evaluate_erf)
sigmoid = _define_unary("sigmoid", "`1 / (1 + exp(-x))`", lambda x: 1 / (1 + np.exp(-x.astype(np.float64))))
_floor = _define_unary("floor", "`x` rounded toward negative infinity", np.floor)
_ceil = _define_unary("ceil", "`x` rounded toward positive infinity", np.ceil)
_round = _define_unary("round", "`x` rounded to the nearest integer, ties to even", np.rint)
_trunc = _define_unary("trunc", "`x` rounded toward zero", np.trunc)

add = _define_binary("add", "`a + b`", np.add, _NUMBERS, operator.add, right_identity=0, is_commutative=True)
subtract = _define_binary("subtract", "`a - b`", np.subtract, _NUMBERS, operator.sub, right_identity=0)
multiply = _define_binary(
    "multiply", "`a * b`", np.multiply, _NUMBERS, operator.mul, right_identity=1, is_commutative=True
)
divide = _define_binary("divide", "`a / b` in floating point", np.divide, right_identity=1)
truncate_divide = _define_binary(
    "truncate_divide",
    "the integer quotient `a / b`, rounded toward zero",
    _evaluate_truncate_divide,
    _INTEGERS,
    dims.truncate_divide,
    right_identity=1,
)
_floor_divide = _define_binary(
    "floor_divide",
    "the integer quotient `a / b`, rounded down",
    np.floor_divide,
    _INTEGERS,
    dims.floor_divide,
    right_identity=1,
)
remainder = _define_binary(
    "remainder", "the remainder of `a / b`, with the sign of `b`", np.remainder, _NUMBERS, dims.modulo
)
fmod = _define_binary(
    "fmod", "the remainder of `a / b`, with the sign of `a`", np.fmod, _NUMBERS, _compute_symbolic_fmod
)
_pow = _define_binary("pow", "`a ** b`", _evaluate_pow, _NUMBERS, right_identity=1)
atan2 = _define_binary("atan2", "the angle in radians of the point with y = `a` and x = `b`", np.arctan2)
minimum = _define_binary("minimum", "the smaller of `a` and `b`", np.minimum, _ANY, dims.minimum, is_commutative=True)
maximum = _define_binary("maximum", "the larger of `a` and `b`", np.maximum, _ANY, dims.maximum, is_commutative=True)
equal = _define_binary("equal", "`a == b`", np.equal, _ANY, dims.equal, result_dtype=_BOOL, is_commutative=True)
not_equal = _define_binary(
    "not_equal", "`a != b`", np.not_equal, _ANY, dims.not_equal, result_dtype=_BOOL, is_commutative=True
)
less = _define_binary("less", "`a < b`", np.less, _ANY, dims.less, result_dtype=_BOOL)
less_equal = _define_binary("less_equal", "`a <= b`", np.less_equal, _ANY, dims.less_equal, result_dtype=_BOOL)
bitwise_and = _define_binary("bitwise_and", "`a & b`", np.bitwise_and, _BITS, dims.all_of, is_commutative=True)
bitwise_or = _define_binary(
    "bitwise_or",
    "the bitwise OR of `a` and `b`",
    np.bitwise_or,
    _BITS,
    dims.any_of,
    right_identity=0,
    is_commutative=True,
)
bitwise_xor = _define_binary(
    "bitwise_xor", "`a ^ b`", np.bitwise_xor, _BITS, dims.not_equal, right_identity=0, is_commutative=True
)
bitwise_left_shift = _define_binary("bitwise_left_shift", "`a << b`", np.left_shift, _INTEGERS, right_identity=0)
bitwise_right_shift = _define_binary("bitwise_right_shift", "`a >> b`", np.right_shift, _INTEGERS, right_identity=0)


def _infer_where(condition: Operand, a: Operand, b: Operand) -> TensorType:
    unify_dtypes(condition, kinds="b")
    return unify_dtypes(a, b), broadcast_shapes(condition.shape, a.shape, b.shape)


def _simplify_where(condition: Operand, a: Operand, b: Operand) -> Operand | None:
    if condition.value is not None and (condition.value.all() or not condition.value.any()):
        shape = broadcast_shapes(condition.shape, a.shape, b.shape)
        return emit("broadcast", a if condition.value.all() else b, shape=shape)
    return _compute_symbolically(dims.select, (condition, a, b), a.dtype)


def _evaluate_cast(x: np.ndarray, *, dtype: np.dtype[Any]) -> np.ndarray:
    """Floats truncate toward zero, then wrap. The result is unspecified for NaN and outside the int64 range."""
    wraps = x.dtype.kind == "f" and dtype.kind in _INTEGERS and dtype != np.uint64
    return (x.astype(np.int64) if wraps else x).astype(dtype)


def _simplify_cast(x: Operand, *, dtype: np.dtype[Any]) -> Operand | None:
    return x if x.dtype == dtype else _compute_symbolically(lambda value: value, (x,), dtype)


def _infer_bitcast(x: Operand, *, dtype: np.dtype[Any]) -> TensorType:
    if x.dtype.itemsize == dtype.itemsize:
        return dtype, x.shape
    if dtype.itemsize < x.dtype.itemsize:
        return dtype, (*x.shape, x.dtype.itemsize // dtype.itemsize)
    if x.shape[-1:] != (dtype.itemsize // x.dtype.itemsize,):
        raise ModelError(f"cannot bitcast {x} to {dtype}: the last axis must span {dtype.itemsize} bytes")
    return dtype, x.shape[:-1]


def _evaluate_bitcast(x: np.ndarray, *, dtype: np.dtype[Any]) -> np.ndarray:
    return x.ravel().view(dtype).reshape(_infer_bitcast(x, dtype=dtype)[1])  # type: ignore[arg-type]


define_operation(
    "where",
    _infer_where,
    np.where,
    simplify=_simplify_where,
    is_elementwise=True,
    attributes=NoAttributes,
    description="(condition, a, b): `a` where `condition` is true, else `b`.",
)
define_operation(
    "cast",
    lambda x, *, dtype: (dtype, x.shape),
    _evaluate_cast,
    simplify=_simplify_cast,
    is_elementwise=True,
    attributes=DtypeAttributes,
    description="(x): `x` converted to `dtype`. Floats truncate toward zero, and integers wrap.",
)
define_operation(
    "bitcast",
    _infer_bitcast,
    _evaluate_bitcast,
    attributes=DtypeAttributes,
    description="(x): the bytes of `x`, reinterpreted as `dtype`.",
)


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """Return `a` where `condition` is true and `b` elsewhere."""
    return emit("where", asarray(condition, bool), *promote_operands(a, b))


def astype(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """Return `x` converted to `dtype`. Floats truncate toward zero, and integers wrap."""
    return asarray(x, dtype)


def bitcast(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """Reinterpret the bytes of `x` as `dtype`. A narrower dtype adds a last axis, and a wider one consumes it."""
    return emit("bitcast", asarray(x), dtype=np.dtype(dtype))


def _extend_to_integers(function: Callable[[Tensor], Tensor]) -> Callable[[TensorLike], Tensor]:
    """Return the rounding `function`, extended to be the identity on integers and booleans."""

    @functools.wraps(function)
    def round_if_float(x: TensorLike) -> Tensor:
        return function(x) if asarray(x).dtype.kind == "f" else asarray(x)

    return round_if_float


floor, ceil, round, trunc = map(_extend_to_integers, (_floor, _ceil, _round, _trunc))


def floor_divide(a: TensorLike, b: TensorLike) -> Tensor:
    """Return `a / b` rounded toward negative infinity, elementwise."""
    a, b = promote_operands(a, b)
    return floor(divide(a, b)) if a.dtype.kind == "f" else _floor_divide(a, b)


def divide_in_type(a: Tensor, b: Tensor) -> Tensor:
    """Divide as in C: the quotient of integers is an integer, rounded toward zero."""
    return divide(a, b) if a.dtype.kind == "f" else truncate_divide(a, b)


def pow(a: TensorLike, b: TensorLike) -> Tensor:
    """Return `a ** b`, elementwise."""
    a, b = promote_operands(a, b)
    exponent = b.value.item() if b.value is not None and b.size == 1 and b.ndim <= a.ndim else None
    if exponent in (2, 3, 4):
        return square(a) if exponent == 2 else multiply(square(a), a if exponent == 3 else square(a))
    if a.dtype.kind == "f" and exponent in (0.5, -0.5, -1):
        return sqrt(a) if exponent == 0.5 else rsqrt(a) if exponent == -0.5 else reciprocal(a)
    return _pow(a, b)


def square(x: TensorLike) -> Tensor:
    """Return `x * x`, elementwise."""
    return multiply(x, x)


def reciprocal(x: TensorLike) -> Tensor:
    """Return `1 / x`, elementwise."""
    return divide(1, x)


def rsqrt(x: TensorLike) -> Tensor:
    """Return `1 / sqrt(x)`, elementwise."""
    return reciprocal(sqrt(x))


def greater(a: TensorLike, b: TensorLike) -> Tensor:
    """Return `a > b`, elementwise."""
    return less(b, a)


def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """Return `a >= b`, elementwise."""
    return less_equal(b, a)


def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Return `x` limited to the range from `min` to `max`. None omits a bound."""
    x = asarray(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def isnan(x: TensorLike) -> Tensor:
    """Return whether each value of `x` is NaN."""
    return not_equal(x, x)


def isinf(x: TensorLike) -> Tensor:
    """Return whether each value of `x` is infinite."""
    return equal(abs(x), math.inf)


def isfinite(x: TensorLike) -> Tensor:
    """Return whether each value of `x` is neither infinite nor NaN."""
    return less(abs(x), math.inf)


def logical_not(x: TensorLike) -> Tensor:
    """Return the logical NOT of `x`, elementwise."""
    return bitwise_invert(asarray(x, bool))


def logical_and(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the logical AND of `a` and `b`, elementwise."""
    return bitwise_and(asarray(a, bool), asarray(b, bool))


def logical_or(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the logical OR of `a` and `b`, elementwise."""
    return bitwise_or(asarray(a, bool), asarray(b, bool))


def logical_xor(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the logical XOR of `a` and `b`, elementwise."""
    return bitwise_xor(asarray(a, bool), asarray(b, bool))
