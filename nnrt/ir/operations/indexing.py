"""Gather, scatter and NumPy-style indexing. A negative index counts from the end, and one out of range is an error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt.errors import ExecutionError, ModelError
from nnrt.graph import Dim, Operand, Shape, dims
from nnrt.ir.attributes import AxisAttributes, ScatterAttributes, SizeAttributes
from nnrt.ir.builder import emit, make_dims_tensor, require
from nnrt.ir.operations import reduction as reductions
from nnrt.ir.operations.creation import TensorLike, arange, asarray
from nnrt.ir.operations.movement import (
    broadcast_to,
    expand_dims,
    reshape,
    reshape_along_axis,
    slice_axis,
    squeeze,
    unstack,
    update_slice,
)
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.scalars import are_trackable, map_dims, require_static_dim, to_dim, to_dims
from nnrt.ir.shapes import normalize_axis, replace_axis, unify_dtypes, unify_sizes
from nnrt.ir.tensor import Tensor

_INT64 = np.dtype(np.int64)
REDUCTIONS: dict[str, Any] = {"add": np.add, "multiply": np.multiply, "minimum": np.minimum, "maximum": np.maximum}


def normalize_index(index: Dim, size: Dim) -> Dim:
    """Return `index` as a nonnegative index, and require it to be in range for `size`."""
    require(dims.all_of(index >= -size, index < size), "index {} is out of range for size {}", index, size)
    return dims.select(index < 0, index + size, index)


def _evaluate_positions(indices: np.ndarray, *, size: int) -> np.ndarray:
    indices = indices.astype(np.int64)
    if (out_of_range := indices[(indices < -size) | (indices >= size)]).size:
        raise ExecutionError(f"index {out_of_range.flat[0]} is out of range for size {size}")
    return np.where(indices < 0, indices + size, indices)


def _simplify_positions(indices: Operand, *, size: Dim) -> Operand | None:
    if are_trackable([indices], indices.size):
        return map_dims(lambda index: normalize_index(index, size), [indices], _INT64)
    return None


def _infer_take(x: Operand, indices: Operand, *, axis: int) -> TensorType:
    unify_dtypes(indices, kinds="i")
    return x.dtype, replace_axis(x.shape, axis, *indices.shape)


def _evaluate_take(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    return np.take(x, _evaluate_positions(indices, size=x.shape[axis]), axis)


def _match_progression(indices: Operand, size: Dim) -> tuple[Dim, Dim] | None:
    """Return the start and the nonzero step of `indices` if they form an arithmetic progression, else None."""
    if indices.size == 1:
        return normalize_index(to_dim(indices), size), 1
    if indices.value is None or not indices.value.size or indices.value.min() < 0:
        return None
    flat = indices.value.ravel().astype(np.int64)
    steps = np.diff(flat)
    is_in_range = dims.is_provably_true(int(flat.max()) < size)
    return (int(flat[0]), int(steps[0])) if is_in_range and steps[0] and (steps == steps[0]).all() else None


def _simplify_take(x: Operand, indices: Operand, *, axis: int) -> Operand | None:
    shape = replace_axis(x.shape, axis, *indices.shape)
    if progression := _match_progression(indices, x.shape[axis]):
        return emit("reshape", slice_axis(x, axis, progression[0], indices.size, progression[1]), shape=shape)
    if x.is_tracked and indices.value is not None:
        values = to_dims(x)
        flat_indices = emit("take", reshape(arange(len(values)), x.shape), indices, axis=axis).value
        return None if flat_indices is None else make_dims_tensor(np.array(values, object)[flat_indices], x.dtype)
    return None


def _infer_scatter(x: Operand, indices: Operand, updates: Operand, *, reduction: str | None) -> TensorType:
    unify_dtypes(indices, kinds="i")
    if indices.ndim != 1 or updates.ndim != x.ndim or not x.ndim or reduction not in (None, *REDUCTIONS):
        raise ModelError(f"cannot scatter {updates} into {x} at {indices} with the reduction {reduction!r}")
    for size, expected in zip(updates.shape, (*indices.shape, *x.shape[1:]), strict=True):
        unify_sizes(size, expected, "the sizes of the updates and of the indexed rows")
    return unify_dtypes(x, updates), x.shape


def _evaluate_scatter(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, reduction: str | None) -> np.ndarray:
    result, rows = x.copy(), _evaluate_positions(indices, size=len(x))
    if reduction:
        REDUCTIONS[reduction].at(result, rows, updates)
    else:
        result[rows] = updates
    return result


def _simplify_scatter(x: Operand, indices: Operand, updates: Operand, *, reduction: str | None) -> Operand | None:
    progression = _match_progression(indices, x.shape[0])
    if not progression or progression[1] != 1:
        return None
    if reduction:
        updates = emit(reduction, slice_axis(x, 0, progression[0], indices.size), updates)
    return update_slice(x, updates, replace_axis((0,) * x.ndim, 0, progression[0]))


define_operation(
    "positions",
    lambda indices, *, size: (_INT64, indices.shape),
    _evaluate_positions,
    simplify=_simplify_positions,
    attributes=SizeAttributes,
    description="(indices): int64 `indices`, checked against `size`, with `size` added to negative ones.",
)
define_operation(
    "take",
    _infer_take,
    _evaluate_take,
    simplify=_simplify_take,
    attributes=AxisAttributes,
    description="(x, indices): gathers the slices of `x` at `indices` along `axis`.",
)
define_operation(
    "scatter",
    _infer_scatter,
    _evaluate_scatter,
    simplify=_simplify_scatter,
    attributes=ScatterAttributes,
    description="(x, indices, updates): `x` with `updates` written or reduced into the rows `indices`.",
)


def _convert_indices(indices: TensorLike) -> Tensor:
    """Return `indices` as int32 or int64, the types that the core operations take."""
    indices = asarray(indices)
    unify_dtypes(indices, kinds="iu")
    return asarray(indices, None if indices.dtype == np.int32 else _INT64)


def require_nonnegative_indices(indices: TensorLike) -> Tensor:
    """Return `indices`, checked for a format in which a negative index is an error.

    The check is decided while planning for constants and counters, and is one comparison for a scalar.
    Like any constant index that is out of range, a negative constant is a ModelError.
    """
    indices = asarray(indices)
    if unify_dtypes(indices, kinds="iu").kind == "i":
        lowest = to_dim(reductions.min(indices))
        require(lowest >= 0, "index {} is out of range: it must not be negative", lowest)
    return indices


def take(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    """Return the slices of `x` at `indices` along `axis`."""
    x = asarray(x)
    return emit("take", x, _convert_indices(indices), axis=normalize_axis(axis, x.ndim))


def scatter(x: TensorLike, indices: TensorLike, updates: TensorLike, reduction: str | None = None) -> Tensor:
    """Return `x` with `updates[i]` written to row `indices[i]`, in order of `i`.

    `reduction` is "add", "multiply", "minimum" or "maximum" to combine each update with the row instead.
    """
    x = asarray(x)
    return emit("scatter", x, _convert_indices(indices), asarray(updates, x.dtype), reduction=reduction)


def _ravel_coordinates(coordinates: Sequence[Tensor], sizes: Sequence[Dim]) -> Tensor:
    flat = asarray(0)
    for coordinate, size in zip(coordinates, sizes, strict=True):
        flat = flat * size + emit("positions", _convert_indices(coordinate), size=size)
    return flat


def _make_coordinate_grid(shape: Sequence[Dim], rank: int) -> list[Tensor]:
    """Return the coordinates along each axis of `shape`, broadcastable over the leading axes of a tensor of `rank`."""
    return [reshape_along_axis(arange(size), axis, rank) for axis, size in enumerate(shape)]


def _flatten_indexed_axes(x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """Return `x` with its indexed axes flattened into one, and the indices along that axis that `indices` select."""
    if not 0 <= batch_dims < indices.ndim:
        raise ModelError(f"indices of shape {indices.shape} have no axis of coordinates")
    indexed_axis_count = batch_dims + require_static_dim(indices.shape[-1], "the number of coordinates")
    if indexed_axis_count > x.ndim:
        raise ModelError(f"{indexed_axis_count} coordinates are too many for shape {x.shape}")
    coordinates = [*_make_coordinate_grid(indices.shape[:batch_dims], indices.ndim - 1), *unstack(indices, -1)]
    rows = coordinates[0] if indexed_axis_count == 1 else _ravel_coordinates(coordinates, x.shape[:indexed_axis_count])
    merged = emit("reshape", x, shape=(dims.product(x.shape[:indexed_axis_count]), *x.shape[indexed_axis_count:]))
    return merged, broadcast_to(rows, indices.shape[:-1])


def gather_nd(x: TensorLike, indices: TensorLike, batch_dims: int = 0) -> Tensor:
    """Return the slices of `x` at the coordinates in the last axis of `indices`, after `batch_dims` shared axes."""
    return take(*_flatten_indexed_axes(asarray(x), asarray(indices), batch_dims))


def scatter_nd(x: TensorLike, indices: TensorLike, updates: TensorLike, reduction: str | None = None) -> Tensor:
    """Return `x` with `updates` written or reduced at the coordinates in the last axis of `indices`."""
    x = asarray(x)
    merged, rows = _flatten_indexed_axes(x, asarray(indices), 0)
    return _scatter_flattened(merged, rows, asarray(updates, x.dtype), reduction, x.shape)


def _scatter_flattened(merged: Tensor, rows: Tensor, updates: Tensor, reduction: str | None, shape: Shape) -> Tensor:
    updates = emit("reshape", updates, shape=(rows.size, *merged.shape[1:]))
    return emit("reshape", scatter(merged, reshape(rows, (rows.size,)), updates, reduction), shape=shape)


def _drop_repeated_axes(indices: Tensor, shape: Shape, axis: int) -> Tensor:
    """Return `indices` without the trailing axes along which a broadcast repeats them over a whole row of `shape`.

    This is how PyTorch programs gather and scatter rows: `x.gather(0, indices[:, None].expand(-1, width))`.
    """
    producer = indices.producer
    if producer and producer.kind == "reshape":
        producer = producer.inputs[0].producer
    if not producer or producer.kind != "broadcast":
        return indices
    (source,), (expanded,) = producer.inputs, producer.outputs
    for rank in range(axis + 1, indices.ndim):
        row_size = dims.product(shape[rank:])
        if indices.shape[rank:] != shape[rank:] or not dims.is_provably_true(
            row_size > 0
        ):  # An empty row has no index.
            continue
        for count in range(1, expanded.ndim + 1):
            if dims.product(source.shape[-count:]) == 1 and dims.product(expanded.shape[-count:]) == row_size:
                rows = broadcast_to(source, (*expanded.shape[:-count], *(1,) * count))
                return emit("reshape", rows, shape=indices.shape[:rank])
    return indices


def _flatten_along_axis(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return `x` with its leading axes flattened into one, and the indices along that axis that `indices` select."""
    if indices.ndim != x.ndim:
        raise ModelError(f"indices of shape {indices.shape} do not match the rank of shape {x.shape}")
    axis = normalize_axis(axis, x.ndim)
    indices = _drop_repeated_axes(indices, x.shape, axis)
    indexed_shape, row_shape = x.shape[: indices.ndim], x.shape[indices.ndim :]
    coordinates = _make_coordinate_grid(indices.shape, indices.ndim)
    coordinates[axis] = indices
    rows = indices if indices.ndim == 1 else broadcast_to(_ravel_coordinates(coordinates, indexed_shape), indices.shape)
    return emit("reshape", x, shape=(dims.product(indexed_shape), *row_shape)), rows


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """Return the values at `indices` along `axis`. The other axes of `indices` may be shorter than those of `x`."""
    return take(*_flatten_along_axis(asarray(x), asarray(indices), axis))


def put_along_axis(
    x: TensorLike, indices: TensorLike, updates: TensorLike, axis: int = -1, reduction: str | None = None
) -> Tensor:
    """Return `x` with `updates` written or reduced at the elements that `take_along_axis` would read."""
    x, indices = asarray(x), asarray(indices)
    updates = broadcast_to(asarray(updates, x.dtype), indices.shape)
    return _scatter_flattened(*_flatten_along_axis(x, indices, axis), updates, reduction, x.shape)


def resolve_slice(size: Dim, start: Dim | None, stop: Dim | None, step: Dim = 1) -> tuple[Dim, Dim]:
    """Return the first index and the number of values that Python's `start:stop:step` selects from `size`."""
    require(dims.not_equal(step, 0), "the step of a slice cannot be zero")
    if step == 1 and dims.is_static((start, stop)):
        return _resolve_constant_slice(size, start or 0, dims.INT64_MAX if stop is None else stop)
    is_forward = step > 0
    low, high = dims.select(is_forward, 0, -1), dims.select(is_forward, size, size - 1)

    def resolve_bound(index: Dim | None, default: Dim) -> Dim:
        if index is None:
            return default
        return dims.select(
            index < 0, dims.maximum(dims.maximum(index, -size - 1) + size, low), dims.minimum(index, high)
        )

    first, last = (
        resolve_bound(start, dims.select(is_forward, low, high)),
        resolve_bound(stop, dims.select(is_forward, high, low)),
    )
    span = dims.select(is_forward, last - first, first - last)
    return first, dims.maximum(dims.floor_divide(span - 1, dims.maximum(step, -step)) + 1, 0)


def _resolve_constant_slice(size: Dim, start: Any, stop: Any) -> tuple[Dim, Dim]:
    """Resolve constant bounds. The count is a single clamp of `size`, so that repeated slicing does not grow it."""
    unbounded = dims.INT64_MAX // 2  # Exceeds every size, and adding a size to it cannot overflow.
    start, stop = dims.clamp(start, -unbounded, unbounded), dims.clamp(stop, -unbounded, unbounded)
    remaining = size if start == 0 else dims.maximum(size - start, 0) if start > 0 else dims.minimum(size, -start)
    first = size - remaining
    if stop == unbounded:
        return first, remaining
    if stop < 0:
        return first, dims.maximum(remaining + stop, 0)
    return first, dims.minimum(remaining, max(stop - start, 0)) if start >= 0 else dims.clamp(
        stop - first, 0, remaining
    )


def is_mask(item: Any) -> bool:
    """Whether the index `item` is a boolean tensor of rank 1 or more."""
    return isinstance(item, Operand) and item.dtype == bool and item.ndim > 0


def _convert_index_item(item: Any) -> Any:
    if isinstance(item, list):
        return asarray(item, None if item else np.int64)
    return asarray(item) if isinstance(item, np.ndarray) else item


def expand_index_key(x: Tensor, key: Any) -> list[Any]:
    """Return the items of `key`, with arrays as tensors, and with full slices for an ellipsis or omitted axes."""
    items = list(map(_convert_index_item, key if isinstance(key, tuple) else [key]))
    consumed_axis_count = sum(item.ndim if is_mask(item) else item is not None and item is not ... for item in items)
    ellipses = [position for position, item in enumerate(items) if item is ...] or [len(items)]
    if consumed_axis_count > x.ndim or len(ellipses) > 1:
        raise ModelError(f"too many indices for shape {x.shape}")
    items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (x.ndim - consumed_axis_count)
    return items


def index(x: TensorLike, key: Any) -> Tensor:
    """Return `x[key]`, as in NumPy, with integers, slices, None, an ellipsis and adjacent integer arrays."""
    x = asarray(x)
    items = expand_index_key(x, key)
    arrays: dict[int, Tensor] = {}
    axis = 0
    for item in items:
        if item is None:
            x = expand_dims(x, axis)
        elif isinstance(item, slice):
            start, stop, step = (None if end is None else to_dim(end) for end in (item.start, item.stop, item.step))
            step = 1 if step is None else step
            x = slice_axis(x, axis, *resolve_slice(x.shape[axis], start, stop, step), step)
        elif (indices := _convert_indices(item)).ndim:
            arrays[axis] = indices
        else:
            x = squeeze(slice_axis(x, axis, normalize_index(to_dim(indices), x.shape[axis]), 1), axis)
            continue
        axis += 1
    if not arrays:
        return x
    advanced_positions = [
        position for position, item in enumerate(items) if item is not None and not isinstance(item, slice)
    ]
    if advanced_positions[-1] - advanced_positions[0] >= len(advanced_positions):
        raise ModelError("integer indices beside an index array must be adjacent to it: index in two steps")
    first, last = min(arrays), max(arrays) + 1
    if len(arrays) == 1:
        return take(x, arrays[first], first)
    merged = reshape(x, (*x.shape[:first], dims.product(x.shape[first:last]), *x.shape[last:]))
    return take(merged, _ravel_coordinates(list(arrays.values()), x.shape[first:last]), first)
