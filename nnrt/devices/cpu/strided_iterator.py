"""Builds the arguments of kernels that iterate over strided views with kernels/movement/strided_iterator.pxd."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.graph import Dim, dims

_SUFFICIENT_PARALLEL_SIZE = 16  # The outermost axis of at least this size is partitioned; failing that, the largest.


class StridedAxis(Struct, frozen=True):
    size: Dim
    strides: tuple[Dim, ...]
    """One stride per view, in bytes."""
    is_parallel: bool = True
    """Whether the axis may be partitioned among threads."""


def may_overwrite(target: View, source: View, sources: Sequence[View]) -> bool:
    """Return whether `target` may alias `source`: an elementwise kernel reads each element only to overwrite it."""
    is_only_view = all(other == source for other in sources if other.buffer is source.buffer)
    return is_only_view and source.is_dense and source.dtype.itemsize == target.dtype.itemsize


def describe_strided_iterator(
    views: Sequence[Any], item_sizes: Sequence[int], axes: Sequence[StridedAxis], function: int = 0, type_code: int = 0
) -> Fields:
    """Return the iterator struct's fields. `views` starts with the target, and `axes` with the outermost axis."""
    axes = [*[StridedAxis(1, tuple(item_sizes), False)] * (2 - len(axes)), *axes]
    parallel_indices = [index for index, axis in enumerate(axes) if axis.is_parallel]
    parallel_index = max(
        parallel_indices,
        key=lambda index: min(dims.get_bounds(axes[index].size)[1], _SUFFICIENT_PARALLEL_SIZE),
        default=len(axes),
    )
    return {
        "function": function,
        "type": type_code,
        "item_sizes": item_sizes,
        "views": {"data": views},
        "parallel_axis": len(axes) - 1 - parallel_index,
        "traffic_bytes": dims.product(axis.size for axis in axes) * sum(item_sizes),
        "rank": len(axes),
        "axes": [{"size": axis.size, "strides": axis.strides} for axis in reversed(axes)],
    }
