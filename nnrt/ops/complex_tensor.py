"""Complex arithmetic on pairs of real tensors. No operand of a graph has a complex dtype."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nnrt.graph import Shape
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations import linear
from nnrt.ir.operations.creation import TensorLike, asarray, promote_operands, zeros_like
from nnrt.ir.operations.movement import broadcast_to
from nnrt.ir.shapes import broadcast_shapes
from nnrt.ir.tensor import Tensor, is_complex


def _make_complex(real: TensorLike, imag: TensorLike) -> ComplexTensor:
    parts = promote_operands(real, imag)
    shape = broadcast_shapes(*(part.shape for part in parts))
    return ComplexTensor(*(broadcast_to(part, shape) for part in parts))


def _get_parts(z: Any) -> tuple[TensorLike, TensorLike]:
    """Return the real and imaginary parts. A Python number's stay numbers, and take the other operand's dtype."""
    return (z.real, z.imag) if is_complex(z) else (z, 0)


def _apply_to_parts(function: Callable[..., Tensor], a: Any, b: Any) -> ComplexTensor:
    return _make_complex(*map(function, _get_parts(a), _get_parts(b), strict=True))


def _multiply_complex(multiply_real: Callable[..., Tensor], a: Any, b: Any) -> ComplexTensor:
    if not is_complex(b):
        return _make_complex(multiply_real(a.real, b), multiply_real(a.imag, b))
    if not is_complex(a):
        return _make_complex(multiply_real(a, b.real), multiply_real(a, b.imag))
    return _make_complex(
        multiply_real(a.real, b.real) - multiply_real(a.imag, b.imag),
        multiply_real(a.real, b.imag) + multiply_real(a.imag, b.real),
    )


def _divide_complex(a: Any, b: Any) -> ComplexTensor:
    if not is_complex(b):
        return _multiply_complex(ew.divide, a, b)
    if not isinstance(b, ComplexTensor):
        return _multiply_complex(ew.multiply, a, 1 / b)
    magnitude = abs(b)
    return _multiply_complex(ew.multiply, a, b.conj() / magnitude) / magnitude


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda z: Tensor.namespace.hypot(z.real, z.imag),
    "add": functools.partial(_apply_to_parts, ew.add),
    "divide": _divide_complex,
    "exp": lambda z: _make_complex(ew.cos(z.imag), ew.sin(z.imag)) * ew.exp(z.real),
    "matmul": functools.partial(_multiply_complex, linear.matmul),
    "multiply": functools.partial(_multiply_complex, ew.multiply),
    "negative": lambda z: _make_complex(-z.real, -z.imag),
    "subtract": functools.partial(_apply_to_parts, ew.subtract),
}


def _extend_to_complex(name: str, function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Return `function`, extended to complex values by `_OPERATIONS[name]`."""
    complex_function = _OPERATIONS[name]

    @functools.wraps(function)
    def dispatch_by_dtype(*values: Any) -> Any:
        for value in values:
            if type(value) is not Tensor and is_complex(value):
                return complex_function(*values)
        return function(*values)

    return dispatch_by_dtype


abs = _extend_to_complex("abs", ew.abs)
add = _extend_to_complex("add", ew.add)
divide = _extend_to_complex("divide", ew.divide)
exp = _extend_to_complex("exp", ew.exp)
matmul = _extend_to_complex("matmul", linear.matmul)
multiply = _extend_to_complex("multiply", ew.multiply)
negative = _extend_to_complex("negative", ew.negative)
subtract = _extend_to_complex("subtract", ew.subtract)


def _make_operator(name: str, order: int = 1) -> Any:
    return lambda *values: _OPERATIONS[name](*values[::order])


class _Parts(NamedTuple):
    real: Tensor
    imag: Tensor


class ComplexTensor(_Parts):
    """A (real, imag) pair of tensors with complex arithmetic. As a tuple, it can be a loop carry or a result."""

    __slots__ = ()
    __array_ufunc__ = None
    __abs__, __neg__ = _make_operator("abs"), _make_operator("negative")
    __add__, __radd__ = _make_operator("add"), _make_operator("add", -1)
    __sub__, __rsub__ = _make_operator("subtract"), _make_operator("subtract", -1)
    __mul__, __rmul__ = _make_operator("multiply"), _make_operator("multiply", -1)
    __truediv__, __rtruediv__ = _make_operator("divide"), _make_operator("divide", -1)
    __matmul__, __rmatmul__ = _make_operator("matmul"), _make_operator("matmul", -1)

    def map(self, function: Callable[[Tensor], Tensor]) -> ComplexTensor:
        """Apply a linear function, such as a sum or a transpose, to both parts."""
        return ComplexTensor(function(self.real), function(self.imag))

    def __getitem__(self, key: Any) -> Any:
        return self.map(lambda part: part[key])

    def reshape(self, *shape: Any) -> ComplexTensor:
        """Return the tensor with `shape`."""
        return self.map(lambda part: part.reshape(*shape))

    def conj(self) -> ComplexTensor:
        """Return the complex conjugate."""
        return ComplexTensor(self.real, -self.imag)

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.real.dtype, np.complex64)


def real(z: Any) -> Tensor:
    """Return the real part of `z`."""
    return asarray(z.real if is_complex(z) else z)


def imag(z: Any) -> Tensor:
    """Return the imaginary part of `z`, which is zero for a real tensor."""
    return asarray(z.imag) if is_complex(z) else zeros_like(asarray(z))


def conj(z: Any) -> Any:
    """Return the complex conjugate of `z`."""
    return ComplexTensor(real(z), -imag(z)) if is_complex(z) else asarray(z)


def angle(z: Any) -> Tensor:
    """Return the argument of `z` in radians."""
    return ew.atan2(imag(z), real(z))
