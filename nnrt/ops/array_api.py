"""Adds the array API standard's extra arguments and dtype queries to the functions that the front ends use."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnrt.graph import Operand
from nnrt.ir.operations import creation, indexing, movement, reduction, searching
from nnrt.ir.operations.creation import TensorLike
from nnrt.ir.operations.reduction import Axes
from nnrt.ir.registry import document_function
from nnrt.ir.shapes import broadcast_shapes, normalize_axis, replace_axis
from nnrt.ir.tensor import Tensor, is_complex
from nnrt.ops import padding
from nnrt.ops.complex_tensor import ComplexTensor, imag, real

_WIDENING_NOTE = "Integers accumulate in 64 bits unless `dtype` is set."


def _contains_tensor(value: object) -> bool:
    return isinstance(value, Operand) or (isinstance(value, list | tuple) and any(map(_contains_tensor, value)))


def asarray(value: TensorLike, dtype: DTypeLike | None = None) -> Any:
    """Convert `value` to a tensor, stacking nested lists. Python floats become float32, and integers int64."""
    if is_complex(value):
        return ComplexTensor(real(value), imag(value))
    if isinstance(value, list | tuple) and _contains_tensor(value):
        value = movement.stack([asarray(item) if isinstance(item, list | tuple) else item for item in value])
    return creation.asarray(value, dtype)


def empty(shape: creation.ShapeLike, dtype: DTypeLike = np.float32) -> Tensor:
    """Return a tensor of `shape` with unspecified values."""
    return creation.zeros(shape, dtype)


def empty_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Return unspecified values with the shape and by default the dtype of `x`."""
    return creation.zeros_like(x, dtype)


def concat(parts: Sequence[TensorLike], axis: int | None = 0) -> Tensor:
    """Return `parts` concatenated along `axis`, or flattened and concatenated if `axis` is None."""
    if axis is None:
        return movement.concat([movement.reshape(part, -1) for part in parts])
    return movement.concat(parts, axis)


def _convert_to_accumulator(x: TensorLike, dtype: DTypeLike | None) -> Tensor:
    """Widen integers to 64 bits as NumPy does, unless `dtype` is set. The operators of model files wrap instead."""
    x = creation.asarray(x, dtype)
    return x.astype(f"{x.dtype.kind}8") if dtype is None and x.dtype.kind in "iu" else x


def _add_dtype_argument(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: TensorLike, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
        return function(_convert_to_accumulator(x, dtype), axis, keepdims)

    return document_function(reduce, function.__name__, f"{function.__doc__} {_WIDENING_NOTE}")


def _add_cumulative_arguments(function: Callable[..., Tensor], initial: int) -> Callable[..., Tensor]:
    def cumulate(
        x: TensorLike, axis: int | None = None, *, dtype: DTypeLike | None = None, include_initial: bool = False
    ) -> Tensor:
        result = function(_convert_to_accumulator(x, dtype), axis)
        scan_axis = normalize_axis(axis or 0, result.ndim)
        return pad(
            result, [(int(include_initial and index == scan_axis), 0) for index in range(result.ndim)], value=initial
        )

    return document_function(cumulate, function.__name__, f"{function.__doc__} {_WIDENING_NOTE}")


def _add_stable_argument(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def sort_stably(x: TensorLike, axis: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
        return function(x, axis, descending)

    return document_function(sort_stably, function.__name__, function.__doc__)


sum, prod = _add_dtype_argument(reduction.sum), _add_dtype_argument(reduction.prod)
cumulative_sum, cumulative_prod = (
    _add_cumulative_arguments(reduction.cumulative_sum, 0),
    _add_cumulative_arguments(reduction.cumulative_prod, 1),
)
sort, argsort = _add_stable_argument(searching.sort), _add_stable_argument(searching.argsort)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """Return the values at `indices` along `axis`. The other axes broadcast."""
    x, indices = creation.asarray(x), creation.asarray(indices)
    if x.ndim == indices.ndim:
        axis = normalize_axis(axis, x.ndim)
        common_shape = broadcast_shapes(replace_axis(x.shape, axis, 1), replace_axis(indices.shape, axis, 1))
        x, indices = (
            movement.broadcast_to(tensor, replace_axis(common_shape, axis, tensor.shape[axis]))
            for tensor in (x, indices)
        )
    return indexing.take_along_axis(x, indices, axis)


def pad(x: TensorLike, pads: Any, mode: str = "constant", value: TensorLike = 0) -> Tensor:
    """Pad each axis by a (before, after) pair. As in NumPy, a single pair or amount applies to all axes.

    `mode` is "constant", which fills with `value`, or "edge", "reflect", "symmetric" or "wrap".
    """
    x, pads = creation.asarray(x), pads.tolist() if isinstance(pads, np.ndarray) else pads
    pads = pads if isinstance(pads, Sequence) else (pads, pads)
    is_one_pair = len(pads) == 2 and not any(isinstance(item, Sequence) or getattr(item, "ndim", 0) for item in pads)
    return padding.pad(x, [pads] * x.ndim if is_one_pair else pads, mode, value)


def _get_dtype(x: Any) -> np.dtype[Any]:
    return x.dtype if isinstance(x, Operand | np.ndarray) else np.dtype(x)


def result_type(*values: Any) -> np.dtype[Any]:
    """Return the dtype to which the tensors, dtypes and Python numbers in `values` are promoted."""
    placeholders = [x if type(x) in (bool, int, float) else Tensor("", _get_dtype(x), ()) for x in values]
    return creation.promote_operands(*placeholders)[0].dtype


def can_cast(source: Any, target: DTypeLike) -> bool:
    """Return whether the dtype or tensor `source` converts safely to `target`, by NumPy's rules."""
    return np.can_cast(_get_dtype(source), target)


def finfo(x: Any) -> np.finfo[Any]:
    """Return the limits of a floating-point dtype, or of a tensor's dtype."""
    return np.finfo(_get_dtype(x))


def iinfo(x: Any) -> np.iinfo[Any]:
    """Return the limits of an integer dtype, or of a tensor's dtype."""
    return np.iinfo(_get_dtype(x))
