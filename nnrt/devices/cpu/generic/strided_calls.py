"""Emits calls that iterate over strided views of one shape. The fallback lowerings for all types use these."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View, collapse_axes, compute_dense_strides
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.strided_iterator import StridedAxis, describe_strided_iterator, may_overwrite
from nnrt.graph import dims
from nnrt.kernels.elementwise.generic import Function
from nnrt.kernels.reduce.accumulation import Combination
from nnrt.target.thresholds import thresholds

_TYPES = tuple(map(np.dtype, ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")))
_MAX_MATERIALIZED_SIZE = 64


def get_type_index(dtype: np.dtype[Any]) -> int:
    """Return the index of `dtype` in the kernels' fused type `Number`."""
    return _TYPES.index(np.dtype(np.uint8) if dtype == bool else dtype)


def emit_fill(context: LoweringContext, target: View, value: Any) -> None:
    context.emit_copy(context.add_constant(np.array(value, target.dtype)).broadcast(target.shape), target)


def emit_elementwise(context: LoweringContext, function: Function, target: View, *sources: View) -> None:
    """Emit `target = function(*sources)`. `target` must be dense."""
    dtype = sources[0].dtype
    if function < Function.ABS and dtype.kind == "i":
        dtype = np.dtype(f"u{dtype.itemsize}")
    views = [target, *(_broadcast_source(context, source, target) for source in sources)]
    in_place = [
        (view, target) for view in views[1:] if view.buffer is not target.buffer and may_overwrite(target, view, views)
    ]
    if all(view.is_dense for view in views) and (
        context.thread_count == 1 or dims.is_provably_true(target.size < thresholds.serial_elementwise_size)
    ):
        item_sizes = [view.dtype.itemsize for view in views]
        context.emit_call(
            "elementwise_contiguous",
            in_place=in_place,
            function=function,
            type=get_type_index(dtype),
            count=target.size,
            views={"data": views},
            item_sizes=item_sizes,
        )
    else:
        context.emit_call(
            "elementwise_strided",
            in_place=in_place,
            **_describe_iteration(function, dtype, views, range(len(target.shape))),
        )


def _broadcast_source(context: LoweringContext, source: View, target: View) -> View:
    """Broadcast `source` to the shape of `target`. A constant scalar is materialized if `target` is small."""
    data = source.buffer.data
    is_small = isinstance(target.size, int) and 0 < target.size <= _MAX_MATERIALIZED_SIZE
    if is_small and data is not None and (data.size, data.dtype) == (1, source.dtype):
        return context.add_constant(np.broadcast_to(data.reshape(()), target.shape).copy())  # type: ignore[type-var]
    return source.broadcast(target.shape)


def emit_accumulation(
    context: LoweringContext, function: int, target: View, *sources: View, parallel_axes: Sequence[int] | None = None
) -> None:
    """Accumulate `sources` into `target`, in axis order.

    Threads may partition `parallel_axes`, which defaults to the axes along which `target` is not broadcast.
    """
    if parallel_axes is None:
        parallel_axes = [axis for axis, size in enumerate(target.shape) if size == sources[0].shape[axis]]
    views = [view.broadcast(sources[0].shape) for view in (target, *sources)]
    context.emit_call(
        "accumulate_strided", work=views[0].size, **_describe_iteration(function, target.dtype, views, parallel_axes)
    )


def emit_contraction(
    context: LoweringContext, target: View, a: View, b: View, parallel_axes: Sequence[int] | None = None
) -> None:
    """Emit `target += a * b`. It is fastest when `b` is broadcast along the last axis."""
    emit_accumulation(context, Combination.DOT, target, a, b, parallel_axes=parallel_axes)


def _describe_iteration(
    function: int, dtype: np.dtype[Any], views: Sequence[View], parallel_axes: Sequence[int]
) -> Fields:
    shape, item_sizes = views[0].shape, [view.dtype.itemsize for view in views]
    # An extra view with nonzero strides only on the serial axes marks them, and separates them from parallel axes.
    serial_strides = tuple(
        0 if axis in parallel_axes else stride for axis, stride in enumerate(compute_dense_strides(shape))
    )
    sizes, (serial_markers, *strides) = collapse_axes(shape, [serial_strides, *(view.strides for view in views)])
    axes = [
        StridedAxis(size, tuple(map(operator.mul, steps, item_sizes, strict=True)), serial_stride == 0)
        for size, serial_stride, *steps in zip(sizes, serial_markers, *strides, strict=True)
    ]
    return describe_strided_iterator(views, item_sizes, axes, function, get_type_index(dtype))
