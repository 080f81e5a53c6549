"""Converts Python values and arrays to tensors, promotes dtypes, and creates filled tensors and ranges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, Shape, dims
from nnrt.ir.attributes import EmptyAttributes, SizeAttributes
from nnrt.ir.builder import emit, get_current_scope, make_constant, make_dims_tensor, require
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.scalars import to_dim, to_dims, unwrap_size
from nnrt.ir.tensor import Tensor

type TensorLike = Any
"""A tensor, an array, a Python number, a dimension, or nested lists of numbers and dimensions."""
type ShapeLike = Sequence[Any] | Operand | Dim


def asarray(value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Convert `value` to a tensor. Python floats become float32, and Python integers int64."""
    if isinstance(value, Operand):
        tensor: Tensor = value  # type: ignore[assignment]
    elif not dims.is_static(value):
        tensor = make_dims_tensor(value)
    else:
        array = np.asarray(value)
        if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            dtype = np.float32
        if dtype is not None and array.dtype != dtype:
            with np.errstate(all="ignore"):
                array = array.astype(dtype)
        return make_constant(get_current_scope().build.capture_array(array))
    return tensor if dtype is None or tensor.dtype == dtype else emit("cast", tensor, dtype=np.dtype(dtype))


def as_shape(shape: ShapeLike) -> Shape:
    """Convert an integer tensor, or a sequence of dimensions and integer scalars, to a tuple of dimensions."""
    if isinstance(shape, Operand):
        return tuple(map(unwrap_size, to_dims(shape)))
    sizes = [shape] if isinstance(shape, int | np.integer | dims.Expr) else shape
    return tuple([size if type(size) is int else unwrap_size(to_dim(size)) for size in sizes])


def promote_operands(*values: TensorLike) -> list[Tensor]:
    """Convert `values` to tensors of one dtype. A Python or NumPy value takes the tensors' dtype if it fits."""
    for value in values:
        if not isinstance(value, Operand) or value.dtype != values[0].dtype:
            return _promote_mixed_operands(values)
    return list(values)


def _promote_mixed_operands(values: Sequence[TensorLike]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Operand)]
    dtypes = [x.dtype for x in tensors]
    if len(tensors) == 1 and dtypes[0].kind == "f":  # A float represents every constant.
        return [asarray(value, dtypes[0]) for value in values]
    constants = [asarray(value) for value in values if not isinstance(value, Operand)]
    dtypes += [
        x.dtype for x in constants if not tensors or not _is_representable(x, [tensor.dtype for tensor in tensors])
    ]
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    if floats and tensors and all(x.dtype.kind != "f" for x in tensors):
        floats = [np.dtype(np.float32)]
    dtype = np.result_type(*(floats or dtypes))
    for x in constants if dtype.kind in "iu" else ():
        for value in x.tracked_values or ():
            require(_is_in_range(value, dtype), f"the value {{}} is out of range for {dtype}", value)
    return [asarray(value, dtype) for value in values]


def _is_in_range(value: Dim, dtype: np.dtype[Any]) -> Dim:
    limits = np.iinfo(dtype)
    return dims.all_of(value >= limits.min, value <= min(limits.max, dims.INT64_MAX))


def _is_representable(x: Operand, dtypes: list[np.dtype[Any]]) -> bool:
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" or x.dtype.kind == "b":
        return True
    if dtype.kind == "b" or x.dtype.kind == "f":
        return False
    if x.value is None:
        # Sizes often exceed 16 bits, so those types widen. In the others, the program checks the range.
        return dtype.itemsize >= 4 or all(dims.is_provably_true(_is_in_range(value, dtype)) for value in to_dims(x))
    return bool((x.value.astype(dtype) == x.value).all())


def require_sizes(shape: Shape) -> Shape:
    """Require every size in `shape` to be nonnegative, and return `shape`."""
    for size in shape:
        require(size >= 0, "a tensor cannot have the size {}", size)
    return shape


def _infer_iota(*, size: Dim) -> TensorType:
    return np.dtype(np.int64), require_sizes((size,))


define_operation(
    "iota",
    _infer_iota,
    lambda *, size: np.arange(size),
    attributes=SizeAttributes,
    description="No inputs. The int64 values from 0 to `size - 1`.",
)
define_operation(
    "empty",
    lambda *, shape, dtype: (dtype, require_sizes(shape)),
    lambda *, shape, dtype: np.zeros(shape, dtype),
    is_foldable=False,
    attributes=EmptyAttributes,
    description="No inputs. An uninitialized tensor of `shape` and `dtype`.",
)


def full(shape: ShapeLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor of `shape` filled with `fill_value`."""
    return emit("broadcast", asarray(fill_value, dtype), shape=as_shape(shape))


def zeros(shape: ShapeLike, dtype: DTypeLike = np.float32) -> Tensor:
    """Return a tensor of `shape` filled with zeros."""
    return full(shape, 0, dtype)


def ones(shape: ShapeLike, dtype: DTypeLike = np.float32) -> Tensor:
    """Return a tensor of `shape` filled with ones."""
    return full(shape, 1, dtype)


def full_like(x: Operand, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor filled with `fill_value`, with the shape and by default the dtype of `x`."""
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Return zeros with the shape and by default the dtype of `x`."""
    return full_like(x, 0, dtype)


def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Return ones with the shape and by default the dtype of `x`."""
    return full_like(x, 1, dtype)


def _count_steps(start: Dim, stop: Dim, step: Dim, bits: int) -> Dim:
    """Return `ceil((stop - start) / step)` for integers of `bits` bits. A negative result means an empty range."""
    span, unwrapped = stop - start, dims.unwrap(stop - start, bits)
    if unwrapped != span and dims.is_size_polynomial(unwrapped):
        # `arange(i, i + n)` keeps the length `n`, and the program checks that `i + n` did not wrap.
        span = unwrapped
        is_exact = dims.equal(stop - start, span) if bits < 64 else dims.equal(stop >= start, span >= 0)
        require(is_exact, f"the range from {{}} to {{}} overflows int{bits}", start, stop)
    if start == 0 and step == 1:
        return stop
    if not any(map(dims.may_overflow, (span, -span, -step))):
        return dims.select(step > 0, dims.ceil_divide(span, step), dims.ceil_divide(-span, -step))
    # Dividing each bound separately avoids the span.
    is_empty = dims.select(step > 0, stop <= start, start <= stop)
    start_remainder, stop_remainder = dims.modulo(start, step), dims.modulo(stop, step)
    has_partial_step = dims.select(step > 0, start_remainder < stop_remainder, stop_remainder < start_remainder)
    count = dims.wrap_to_bits(dims.floor_divide(stop, step) - dims.floor_divide(start, step) + has_partial_step, 64)
    require(dims.any_of(is_empty, count >= 0), "the range from {} to {} has too many values", start, stop)
    return dims.select(is_empty, 0, count)


def arange(start: TensorLike, stop: TensorLike = None, step: TensorLike = 1, dtype: DTypeLike | None = None) -> Tensor:
    """Return the values from `start` up to but excluding `stop`, `step` apart. A single argument is `stop`."""
    if stop is None:
        start, stop = 0, start
    first, last, stride = (emit("reshape", x, shape=()) for x in promote_operands(start, stop, step))
    if stride.value is not None and not stride.value:
        raise ModelError("the step of a range cannot be zero")
    if first.dtype.kind == "f":
        count = to_dim(emit("ceil", (last - first).astype(np.float64) / stride).astype(np.int64))
    else:
        count = _count_steps(to_dim(first), to_dim(last), to_dim(stride), 8 * first.dtype.itemsize)
    steps = emit("iota", size=dims.maximum(count, 0)).astype(first.dtype)
    return asarray(steps * stride + first, dtype)
