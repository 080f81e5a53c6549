"""Tensor: an operand with NumPy's operators and methods."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from nnrt.errors import ModelError
from nnrt.graph import Operand
from nnrt.ir.registry import document_function


def is_complex(value: Any) -> bool:
    """Whether `value` is a complex number, array or ComplexTensor."""
    if isinstance(value, Operand):
        return False
    return isinstance(value, complex) or getattr(value, "dtype", np.dtype(bool)).kind == "c"


def _make_method(name: str) -> Callable[..., Tensor]:
    def call_function(*arguments: Any, **keywords: Any) -> Tensor:
        return getattr(Tensor.namespace, name)(*arguments, **keywords)

    return document_function(call_function, name, f"Return `nnrt.ops.{name}` of this tensor and the arguments.")


def _make_reflected_method(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: getattr(Tensor.namespace, name)(other, self)


def _make_unsupported_method(message: str) -> Callable[..., NoReturn]:
    def raise_error(*_: object, **__: object) -> NoReturn:
        raise ModelError(message)

    return raise_error


def _unpack_sequence_argument(values: tuple[Any, ...]) -> Any:
    """Return the arguments of a NumPy method that accepts either separate values or one sequence."""
    is_sequence = len(values) == 1 and (isinstance(values[0], tuple | list) or getattr(values[0], "ndim", 0) > 0)
    return values[0] if is_sequence else values


class Tensor(Operand):
    """A symbolic tensor with NumPy's operators and methods. `==` is elementwise, so test identity with `is`."""

    __slots__ = ("is_in_folding_budget",)  # Set on a constant once it has been added to the folding budget.
    is_in_folding_budget: bool
    namespace: ClassVar[Any]
    """The array API module that implements the operators and methods. `nnrt.ops` installs itself here."""
    __array_ufunc__ = None  # Makes NumPy's arrays defer to the reflected operators.
    __hash__ = Operand.__hash__

    __neg__, __pos__ = _make_method("negative"), _make_method("positive")
    __abs__, __invert__ = _make_method("abs"), _make_method("bitwise_invert")
    __add__, __radd__ = _make_method("add"), _make_reflected_method("add")
    __sub__, __rsub__ = _make_method("subtract"), _make_reflected_method("subtract")
    __mul__, __rmul__ = _make_method("multiply"), _make_reflected_method("multiply")
    __truediv__, __rtruediv__ = _make_method("divide"), _make_reflected_method("divide")
    __floordiv__, __rfloordiv__ = _make_method("floor_divide"), _make_reflected_method("floor_divide")
    __mod__, __rmod__ = _make_method("remainder"), _make_reflected_method("remainder")
    __pow__, __rpow__ = _make_method("pow"), _make_reflected_method("pow")
    __matmul__, __rmatmul__ = _make_method("matmul"), _make_reflected_method("matmul")
    __and__, __rand__ = _make_method("bitwise_and"), _make_reflected_method("bitwise_and")
    __or__, __ror__ = _make_method("bitwise_or"), _make_reflected_method("bitwise_or")
    __xor__, __rxor__ = _make_method("bitwise_xor"), _make_reflected_method("bitwise_xor")
    __lshift__, __rlshift__ = _make_method("bitwise_left_shift"), _make_reflected_method("bitwise_left_shift")
    __rshift__, __rrshift__ = _make_method("bitwise_right_shift"), _make_reflected_method("bitwise_right_shift")
    __lt__, __le__ = _make_method("less"), _make_method("less_equal")
    __gt__, __ge__ = _make_method("greater"), _make_method("greater_equal")
    __eq__, __ne__ = _make_method("equal"), _make_method("not_equal")  # type: ignore[assignment]

    all, any, sum, prod = _make_method("all"), _make_method("any"), _make_method("sum"), _make_method("prod")
    min, max, argmin, argmax = _make_method("min"), _make_method("max"), _make_method("argmin"), _make_method("argmax")
    mean, std, var = _make_method("mean"), _make_method("std"), _make_method("var")
    cumsum, cumprod = _make_method("cumulative_sum"), _make_method("cumulative_prod")
    clip, round, conj = _make_method("clip"), _make_method("round"), _make_method("conj")
    argsort, nonzero, take = _make_method("argsort"), _make_method("nonzero"), _make_method("take")
    repeat, squeeze, swapaxes = _make_method("repeat"), _make_method("squeeze"), _make_method("swapaxes")
    real, imag = property(_make_method("real")), property(_make_method("imag"))

    __bool__ = _make_unsupported_method(
        "a traced tensor has no truth value until the model runs: write nnrt.cond or nnrt.ops.where for `if`, "
        "nnrt.while_loop for `while`, and &, | and ~ for `and`, `or` and `not`"
    )
    __int__ = __float__ = __index__ = item = tolist = _make_unsupported_method(
        "a traced tensor is not a Python number until the model runs: write nnrt.fori_loop for `range`, "
        "astype for `int` and `float`, and nnrt.ops.asarray(table)[i] to index by it"
    )
    __array__ = __array_function__ = _make_unsupported_method(
        "NumPy cannot compute with a traced tensor: use the function of the same name in nnrt.ops, "
        "and nnrt.ops.asarray to make a tensor of an array or of a list of tensors"
    )
    __setitem__ = _make_unsupported_method("a traced tensor cannot be changed: write `x = x.at[key].set(value)`")

    def __getitem__(self, key: Any) -> Tensor:
        return self.at[key].get()

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.namespace.unstack(self))

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise _UnknownLengthError(
                f"a tensor of shape {self.shape} has no fixed len(): use shape[0], or nnrt.scan to loop"
            )
        return self.shape[0]

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return self.namespace

    @property
    def at(self) -> Any:
        """The functional update interface, as in JAX: `x.at[key].set(value)` returns a new tensor."""
        return self.namespace.updates.IndexUpdater(self)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return self.namespace.matrix_transpose(self)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """Return the tensor converted to `dtype`."""
        return self.namespace.astype(self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        """Return the tensor with `shape`, in which one size may be -1."""
        return self.namespace.reshape(self, _unpack_sequence_argument(shape))

    def transpose(self, *axes: Any) -> Tensor:
        """Return the tensor with its axes permuted by `axes`, or reversed by default."""
        return self.namespace.permute_dims(self, _unpack_sequence_argument(axes) or range(self.ndim)[::-1])

    def flatten(self) -> Tensor:
        """Return the values as a one-dimensional tensor, in row-major order."""
        return self.reshape(self.size)

    ravel = flatten


class _UnknownLengthError(ModelError, TypeError):
    """Also a TypeError, which Python treats as an unknown length, for example when it unpacks a tensor."""
