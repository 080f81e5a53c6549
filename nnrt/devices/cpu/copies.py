"""Selects the kernel and the loop order for a copy between two views."""

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import Address, View, collapse_axes
from nnrt.devices.cpu.strided_iterator import StridedAxis, describe_strided_iterator
from nnrt.graph import dims
from nnrt.target.thresholds import thresholds

_MAX_SCALAR_COPY_SIZE = 24  # Setting up a vector loop costs as much as this many scalar copies.


def select_copy_kernel(source: View, target: View) -> tuple[str, Fields]:
    """Return the kernel's name and arguments. `source` and `target` must have equal shapes and must not overlap."""
    pointers = {"target": Address(target.buffer, target.offset), "source": Address(source.buffer, source.offset)}
    sizes, strides = collapse_axes(target.shape, [target.strides, source.strides])
    item_size, is_small = source.dtype.itemsize, dims.is_provably_true(source.nbytes <= thresholds.serial_copy_bytes)
    axes = [
        StridedAxis(size, (target_stride * item_size, source_stride * item_size))
        for size, target_stride, source_stride in zip(sizes, *strides, strict=True)
    ]
    has_contiguous_rows = not axes or axes[-1].strides == (item_size, item_size)
    if has_contiguous_rows and len(axes) <= 1:
        return "copy_short" if is_small else "copy_contiguous", pointers | {"byte_count": source.nbytes}
    if has_contiguous_rows and (row_bytes := axes[-1].size * item_size) in (2, 4, 8):
        axes, item_size, has_contiguous_rows = axes[:-1], int(row_bytes), False
    axes = _order_axes(axes, item_size, has_contiguous_rows)
    rows, columns = [StridedAxis(1, (0, 0)), *axes][-2:]
    matrix = pointers | {"rows": rows.size, "target_row_stride": rows.strides[0], "source_row_stride": rows.strides[1]}
    if len(axes) <= 2 and has_contiguous_rows and is_small:
        return "copy_short_rows", matrix | {"row_bytes": columns.size * item_size}
    if len(axes) <= 2 and item_size == 4 and dims.is_provably_true(rows.size * columns.size <= _MAX_SCALAR_COPY_SIZE):
        column_strides = {"target_column_stride": columns.strides[0], "source_column_stride": columns.strides[1]}
        return "copy_elements", matrix | {"columns": columns.size} | column_strides
    return "copy_strided", describe_strided_iterator(list(pointers.values()), [item_size, item_size], axes)


def _order_axes(axes: list[StridedAxis], item_size: int, has_contiguous_rows: bool) -> list[StridedAxis]:
    """Move the views' contiguous axes into the kernel's two inner loops, or a larger axis if that matrix is tiny."""
    *outer, last = axes
    if not outer:
        return axes
    indices = range(len(outer))
    row_axis = next(
        (index for index in indices if not has_contiguous_rows and outer[index].strides[1] == item_size), indices[-1]
    )
    if dims.is_provably_true(outer[row_axis].size * last.size <= _MAX_SCALAR_COPY_SIZE):
        row_axis = max(indices, key=lambda index: dims.get_bounds(outer[index].size)[1])
        if (
            not has_contiguous_rows
            and outer[row_axis].strides[1] != item_size
            and dims.is_provably_true(outer[row_axis].size > last.size)
        ):
            outer[row_axis], last = last, outer[row_axis]
    return [*outer[:row_axis], *outer[row_axis + 1 :], outer[row_axis], last]
