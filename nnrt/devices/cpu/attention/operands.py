"""The views that the attention kernels read."""

from copy import replace
from typing import NamedTuple

from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.graph import Dim, Operand


class AttentionOperands(NamedTuple):
    """Views whose leading axes broadcast to those of `output`, in the order of the kernels' structs."""

    queries: View
    keys: View
    values: View
    mask: View | None
    output: View
    key_ranges: View | None = None
    sinks: View | None = None

    def group_heads(self) -> AttentionOperands:
        """Split axis -3 of each view into the heads of `keys` and the query heads that share each of those."""
        return AttentionOperands(*(view and _split_head_axis(view, self.keys.shape[-3]) for view in self))  # type: ignore[arg-type]


def _split_head_axis(view: View, group_count: Dim) -> View:
    if len(view.shape) < 3:
        return view
    head_count, stride = view.shape[-3], view.strides[-3]
    group_count = 1 if head_count == 1 else group_count
    group_size = 1 if head_count == group_count else head_count // group_count
    return replace(
        view,
        shape=(*view.shape[:-3], group_count, group_size, *view.shape[-2:]),
        strides=(*view.strides[:-3], stride * group_size, stride, *view.strides[-2:]),
    )


def _has_contiguous_rows(view: View) -> bool:
    return view.strides[-1] == 1 or view.shape[-1] == 1


def get_row_contiguous_view(context: LoweringContext, operand: Operand) -> View:
    view = context.get_view(operand)
    return view if _has_contiguous_rows(view) else context.get_dense_view(operand)


def make_rows_contiguous(context: LoweringContext, view: View) -> View:
    """Return `view`, or a dense copy if its last axis is not contiguous."""
    if _has_contiguous_rows(view):
        return view
    copy = context.allocate_temporary(view.dtype, view.shape)
    context.emit_copy(view, copy)
    return copy
