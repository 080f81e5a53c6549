"""Data movement operations: reshape, transpose, broadcast, slice, concatenate and pad."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from nnrt.errors import ModelError
from nnrt.graph import Dim, Operand, Shape, dims
from nnrt.ir.attributes import (
    AxisAttributes,
    PadAttributes,
    ShapeAttributes,
    SliceAttributes,
    TransposeAttributes,
    UpdateSliceAttributes,
)
from nnrt.ir.builder import emit, require
from nnrt.ir.operations.creation import ShapeLike, TensorLike, as_shape, asarray, promote_operands, require_sizes
from nnrt.ir.registry import TensorType, define_operation
from nnrt.ir.scalars import are_trackable, require_static_dim, track_values
from nnrt.ir.shapes import normalize_axes, normalize_axis, replace_axis, unify_dtypes, unify_sizes
from nnrt.ir.tensor import Tensor

_MAX_TRACKED_CONCAT_SIZE = 16  # Longer than any shape or list of pads.


def _infer_reshape(x: Operand, *, shape: Shape) -> TensorType:
    size = dims.product(require_sizes(shape))
    require(dims.equal(x.size, size), "cannot reshape {} values into a shape that holds {}", x.size, size)
    return x.dtype, shape


def _simplify_reshape(x: Operand, *, shape: Shape) -> Operand | None:
    if x.shape == shape:
        return x
    return emit("reshape", x.producer.inputs[0], shape=shape) if x.producer and x.producer.kind == "reshape" else None


def _infer_transpose(x: Operand, *, axes: tuple[int, ...]) -> TensorType:
    if sorted(axes) != list(range(x.ndim)):
        raise ModelError(f"{axes} is not a permutation of {x.ndim} axes")
    return x.dtype, tuple(x.shape[axis] for axis in axes)


def _simplify_transpose(x: Operand, *, axes: tuple[int, ...]) -> Operand | None:
    if x.producer and x.producer.kind == "transpose":
        inner_axes = x.producer.get_attributes(TransposeAttributes)["axes"]
        return emit("transpose", x.producer.inputs[0], axes=tuple([inner_axes[axis] for axis in axes]))
    return x if list(axes) == sorted(axes) else None


def _infer_broadcast(x: Operand, *, shape: Shape) -> TensorType:
    if x.ndim > len(shape):
        raise ModelError(f"cannot broadcast shape {x.shape} to {shape}")
    for size, target in zip(reversed(x.shape), reversed(require_sizes(shape)), strict=False):
        require(
            dims.any_of(dims.equal(size, target), dims.equal(size, 1)), "size {} does not broadcast to {}", size, target
        )
    return x.dtype, shape


def _simplify_broadcast(x: Operand, *, shape: Shape) -> Operand | None:
    return emit("reshape", x, shape=shape) if (1,) * (len(shape) - x.ndim) + x.shape == shape else None


def _require_window(shape: Shape, starts: Shape, sizes: Shape, steps: Shape) -> None:
    if not len(shape) == len(starts) == len(sizes) == len(steps):
        raise ModelError(f"a window of rank {len(sizes)} does not fit shape {shape}")
    for extent, start, size, step in zip(shape, starts, require_sizes(sizes), steps, strict=True):
        if (start, size, step) == (0, extent, 1):
            continue
        # Unlike computing the last index, counting the steps available after `start` cannot overflow.
        max_step_count = dims.select(step > 0, (extent - 1 - start) // step, start // -step)
        is_in_range = dims.all_of(start >= 0, start < extent, size - 1 <= max_step_count)
        if size == 1:
            require(dims.all_of(start >= 0, start < extent), "index {} is out of range for size {}", start, extent)
        else:
            require(
                dims.any_of(dims.equal(size, 0), is_in_range),
                "a window of {} from index {} is out of range for size {}",
                size,
                start,
                extent,
            )


def _infer_slice(x: Operand, *, starts: Shape, sizes: Shape, steps: Shape) -> TensorType:
    _require_window(x.shape, starts, sizes, steps)
    return x.dtype, sizes


def _evaluate_slice(x: np.ndarray, *, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
        x = x.swapaxes(0, axis)[start :: step or 1][:size].swapaxes(0, axis)
    return x


def _simplify_slice(x: Operand, *, starts: Shape, sizes: Shape, steps: Shape) -> Operand | None:
    return x if sizes == x.shape and all(step == 1 for step in steps) else None


def _infer_update_slice(x: Operand, update: Operand, *, starts: Shape) -> TensorType:
    _require_window(x.shape, starts, update.shape, (1,) * x.ndim)
    return unify_dtypes(x, update), x.shape


def _evaluate_update_slice(x: np.ndarray, update: np.ndarray, *, starts: Sequence[int]) -> np.ndarray:
    result = x.copy()
    _evaluate_slice(result, starts=starts, sizes=update.shape, steps=(1,) * x.ndim)[...] = update
    return result


def _simplify_update_slice(x: Operand, update: Operand, *, starts: Shape) -> Operand | None:
    return update if update.shape == x.shape else x if 0 in update.shape else None


def _infer_concat(*parts: Operand, axis: int) -> TensorType:
    shape = parts[0].shape
    for part in parts[1:]:
        if part.ndim != len(shape):
            raise ModelError(f"cannot concatenate shapes {parts[0].shape} and {part.shape}")
        shape = tuple(
            a + b if index == axis else unify_sizes(a, b, f"the sizes of axis {index}")
            for index, (a, b) in enumerate(zip(shape, part.shape, strict=True))
        )
    return unify_dtypes(*parts), shape


def _simplify_concat(*parts: Operand, axis: int) -> Operand | None:
    nonempty_parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(nonempty_parts) < len(parts) or len(parts) == 1:
        return nonempty_parts[0] if len(nonempty_parts) == 1 else emit("concat", *nonempty_parts, axis=axis)
    size = sum(part.size for part in parts)
    has_untracked_part = any(part.value is None and not part.is_tracked for part in parts)
    if has_untracked_part and dims.is_provably_true(size <= _MAX_TRACKED_CONCAT_SIZE) and are_trackable(parts, size):
        return emit("concat", *map(track_values, parts), axis=axis)
    return None


def _infer_pad(x: Operand, fill: Operand, *, pads: tuple[tuple[Dim, Dim], ...]) -> TensorType:
    if len(pads) != x.ndim or fill.ndim:
        raise ModelError(f"expected a scalar fill value and {x.ndim} pairs of pads, got {fill} and {len(pads)}")
    shape = tuple(size + sum(require_sizes(pair)) for size, pair in zip(x.shape, pads, strict=True))
    return unify_dtypes(x, fill), shape


define_operation(
    "reshape",
    _infer_reshape,
    lambda x, *, shape: x.reshape(shape),
    simplify=_simplify_reshape,
    is_data_movement=True,
    attributes=ShapeAttributes,
    description="(x): the values of `x` in row-major order, with `shape`.",
)
define_operation(
    "transpose",
    _infer_transpose,
    lambda x, *, axes: x.transpose(axes),
    simplify=_simplify_transpose,
    is_data_movement=True,
    attributes=TransposeAttributes,
    description="(x): output axis `i` is axis `axes[i]` of `x`.",
)
define_operation(
    "broadcast",
    _infer_broadcast,
    lambda x, *, shape: np.broadcast_to(x, shape),
    simplify=_simplify_broadcast,
    is_data_movement=True,
    attributes=ShapeAttributes,
    description="(x): `x` broadcast to `shape`.",
)
define_operation(
    "slice",
    _infer_slice,
    _evaluate_slice,
    simplify=_simplify_slice,
    is_data_movement=True,
    attributes=SliceAttributes,
    description="(x): along each axis, `sizes` values from `starts`, `steps` apart.",
)
define_operation(
    "update_slice",
    _infer_update_slice,
    _evaluate_update_slice,
    simplify=_simplify_update_slice,
    is_data_movement=True,
    attributes=UpdateSliceAttributes,
    description="(x, update): `x` with `update` written at `starts`.",
)
define_operation(
    "concat",
    _infer_concat,
    lambda *parts, axis: np.concatenate(parts, axis),
    simplify=_simplify_concat,
    is_data_movement=True,
    attributes=AxisAttributes,
    description="(*parts): the inputs concatenated along `axis`.",
)
define_operation(
    "pad",
    _infer_pad,
    lambda x, fill, *, pads: np.pad(x, pads, constant_values=fill) if pads else x,
    simplify=lambda x, fill, *, pads: x if all(pair == (0, 0) for pair in pads) else None,
    attributes=PadAttributes,
    description="(x, fill): `x` with the scalar `fill` before and after each axis, as `pads` specifies.",
)


def _is_size_product(size: Dim, shape: Shape) -> bool:
    """Whether `size` is a product of adjacent sizes in `shape`, and so nonnegative even if its bounds are not.

    The output length of an unpadded convolution has such bounds, since only a run-time check excludes short inputs.
    """
    return not isinstance(size, int) and any(
        size == dims.product(shape[start:end]) for start, end in itertools.combinations(range(len(shape) + 1), 2)
    )


def reshape(x: TensorLike, shape: ShapeLike) -> Tensor:
    """Return `x` with `shape`. One size may be -1, even if that is known only at run time."""
    x, sizes = asarray(x), as_shape(shape)
    if sizes == x.shape:
        return x
    if sizes.count(-1) > 1:
        raise ModelError(f"more than one size in {sizes} is -1")
    may_be_negative = [dims.get_bounds(size)[0] < 0 and not _is_size_product(size, x.shape) for size in sizes]
    if not any(may_be_negative):
        return emit("reshape", x, shape=sizes)
    inferred = [
        dims.equal(size, -1) if flag and -1 not in sizes else int(size == -1)
        for flag, size in zip(may_be_negative, sizes, strict=True)
    ]
    pairs = list(zip(inferred, sizes, strict=True))
    inferred_size = dims.floor_divide(x.size, dims.product(dims.select(flag, 1, size) for flag, size in pairs))
    return emit("reshape", x, shape=tuple(dims.select(flag, inferred_size, size) for flag, size in pairs))


def expand_dims(x: TensorLike, axis: int | Sequence[int] = 0) -> Tensor:
    """Return `x` with a new axis of size 1 at each position in `axis`."""
    x = asarray(x)
    count = len(axis) if isinstance(axis, Sequence) else 1
    axes, shape = normalize_axes(axis, x.ndim + count), list(x.shape)
    if len(axes) != count:
        raise ModelError(f"the axes {axis} repeat")
    for index in axes:
        shape.insert(index, 1)
    return emit("reshape", x, shape=tuple(shape))


def reshape_along_axis(x: Tensor, axis: int, rank: int) -> Tensor:
    """Return the values of `x` along `axis` of a tensor of `rank` whose other sizes are 1."""
    return reshape(x, replace_axis((1,) * rank, normalize_axis(axis, rank), x.size))


def squeeze(x: TensorLike, axis: int | Sequence[int] | None = None) -> Tensor:
    """Return `x` without the size-1 axes in `axis`, or without all size-1 axes by default."""
    x = asarray(x)
    if axis is None:
        axis = [
            i for i, size in enumerate(x.shape) if require_static_dim(dims.equal(size, 1), "which axes have size 1")
        ]
    axes = normalize_axes(axis, x.ndim)
    for index in axes:
        require(dims.equal(x.shape[index], 1), f"cannot squeeze axis {index}, of size {{}}", x.shape[index])
    return emit("reshape", x, shape=tuple(size for index, size in enumerate(x.shape) if index not in axes))


def permute_dims(x: TensorLike, axes: Iterable[int]) -> Tensor:
    """Return `x` transposed so that output axis `i` is input axis `axes[i]`."""
    x = asarray(x)
    rank = x.ndim
    return emit("transpose", x, axes=tuple([normalize_axis(axis, rank) for axis in axes]))


def moveaxis(x: TensorLike, source: int, destination: int) -> Tensor:
    """Return `x` with axis `source` moved to `destination`."""
    x = asarray(x)
    axes = list(range(x.ndim))
    axes.insert(normalize_axis(destination, x.ndim), axes.pop(normalize_axis(source, x.ndim)))
    return emit("transpose", x, axes=tuple(axes))


def matrix_transpose(x: TensorLike) -> Tensor:
    """Return `x` with its last two axes swapped."""
    return moveaxis(x, -1, -2)


def broadcast_to(x: TensorLike, shape: ShapeLike) -> Tensor:
    """Return `x` broadcast to `shape`."""
    return emit("broadcast", asarray(x), shape=as_shape(shape))


def window(x: TensorLike, starts: ShapeLike, sizes: ShapeLike, steps: ShapeLike | None = None) -> Tensor:
    """Return `sizes` values from `starts`, `steps` apart, along each axis. A window outside `x` is an error."""
    x = asarray(x)
    steps = (1,) * x.ndim if steps is None else as_shape(steps)
    return emit("slice", x, starts=as_shape(starts), sizes=as_shape(sizes), steps=steps)


def slice_axis(x: TensorLike, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
    """Return `size` values from `start`, `step` apart, along `axis`. A range outside `x` is an error."""
    x = asarray(x)
    axis = normalize_axis(axis, x.ndim)
    starts, steps = replace_axis((0,) * x.ndim, axis, start), replace_axis((1,) * x.ndim, axis, step)
    return window(x, starts, replace_axis(x.shape, axis, size), steps)


def update_slice(x: TensorLike, update: TensorLike, starts: ShapeLike) -> Tensor:
    """Return `x` with `update` written at the offsets `starts`."""
    return emit("update_slice", *promote_operands(x, update), starts=as_shape(starts))


def flip(x: TensorLike, axis: int | Sequence[int] | None = None) -> Tensor:
    """Return `x` reversed along `axis`, or along all axes by default."""
    x = asarray(x)
    for index in normalize_axes(axis, x.ndim):
        x = slice_axis(x, index, x.shape[index] - 1, x.shape[index], -1)
    return x


def concat(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Return `parts` concatenated along `axis`."""
    if not parts:
        raise ModelError("expected at least one tensor to concatenate, got none")
    tensors = promote_operands(*parts)
    return emit("concat", *tensors, axis=normalize_axis(axis, tensors[0].ndim))


def stack(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Return `parts` stacked along a new `axis`."""
    return concat([expand_dims(part, axis) for part in promote_operands(*parts)], axis)


def split(x: TensorLike, sizes: int | Sequence[Dim], axis: int = 0) -> list[Tensor]:
    """Split `x` along `axis` into parts of `sizes`, or into that many equal parts if `sizes` is an integer."""
    x = asarray(x)
    extent = x.shape[normalize_axis(axis, x.ndim)]
    if isinstance(sizes, int):
        sizes = [dims.floor_divide(extent, sizes)] * sizes
    unify_sizes(sum(sizes), extent, "the sum of the split sizes and the size of the axis")
    starts = itertools.accumulate(sizes, initial=0)
    return [slice_axis(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def unstack(x: TensorLike, axis: int = 0) -> list[Tensor]:
    """Return the slices of `x` along `axis`, whose size must be static."""
    x = asarray(x)
    count = require_static_dim(x.shape[normalize_axis(axis, x.ndim)], "the number of tensors to unstack")
    return [squeeze(slice_axis(x, axis, index, 1), axis) for index in range(count)]


def tile(x: TensorLike, repetitions: ShapeLike) -> Tensor:
    """Return `x` repeated `repetitions[i]` times along each axis `i`."""
    x, counts = asarray(x), as_shape(repetitions)
    x, counts = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape), (1,) * (x.ndim - len(counts)) + counts
    expanded_shape: list[Dim] = []
    broadcast_shape: list[Dim] = []
    for count, size in zip(counts, x.shape, strict=True):
        expanded_shape += [size] if count == 1 else [1, size]
        broadcast_shape += [size] if count == 1 else [count, size]
    shape = tuple(count * size for count, size in zip(counts, x.shape, strict=True))
    return emit("reshape", broadcast_to(emit("reshape", x, shape=tuple(expanded_shape)), broadcast_shape), shape=shape)
