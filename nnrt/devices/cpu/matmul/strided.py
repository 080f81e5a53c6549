"""Selects the float32 GEMM kernel for a matmul of two non-constant operands, which are passed as strided views."""

from copy import replace
from typing import Any

import numpy as np

from nnrt.backend.buffers import View, collapse_axes
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.graph import Dim, Shape, dims
from nnrt.kernels.gemm.blocked import SCRATCH_BYTES
from nnrt.kernels.gemm.strided import choose_kernel_name
from nnrt.target.thresholds import thresholds

_SYMBOLIC_PLACEHOLDER = 1 << 40  # Replaces a symbolic size or stride: the kernel chosen for it supports any value.


def select_strided_gemm_kernel(context: LoweringContext) -> object:
    (result,) = context.operation.outputs
    if result.dtype != np.float32:
        return DECLINED
    *batch, row_count, column_count = result.shape
    a, b = (broadcast_matrices(context.get_view(x), tuple(batch)) for x in context.operation.inputs)
    depth = a.shape[-1]
    sizes, (a_batch_strides, b_batch_strides) = collapse_axes(tuple(batch), [a.strides, b.strides])
    strides = [*a.strides[-2:], *b.strides[-2:]]
    if sizes and b_batch_strides[-1] == 0 and (row_count == 1 or a_batch_strides[-1] == row_count * strides[0]):
        # Batch matrices that share B are merged along M.
        strides[0] = a_batch_strides[-1] if row_count == 1 else strides[0]
        row_count, a_batch_strides, b_batch_strides = (
            row_count * sizes.pop(),
            a_batch_strides[:-1],
            b_batch_strides[:-1],
        )

    work = 2 * result.size * depth
    kernel = choose_kernel_name(*(_replace_symbolic(value) for value in (row_count, depth, column_count, *strides)))
    scratch = context.allocate_scratch(context.thread_count * SCRATCH_BYTES) if kernel == "gemm_blocked" else None
    operands: dict[str, Any] = {
        "a": a,
        "b": b,
        "out": context.allocate_result(result),
        "row_count": row_count,
        "depth": depth,
        "column_count": column_count,
        "a_row_stride": strides[0],
        "a_depth_stride": strides[1],
        "b_depth_stride": strides[2],
        "b_column_stride": strides[3],
        "scratch": scratch,
    }
    needs_no_partitioning = (
        context.thread_count == 1
        or kernel == "gemm_blocked"
        or dims.is_provably_true(work <= thresholds.serial_product_work)
    )
    if not sizes and needs_no_partitioning and dims.is_static((row_count, column_count)):
        context.emit_call(kernel, work=work, **operands)
    else:
        batch_axes = list(zip(sizes, a_batch_strides, b_batch_strides, strict=True))[::-1] or [(1, 0, 0)]
        axes = [{"size": size, "a_stride": a_stride, "b_stride": b_stride} for size, a_stride, b_stride in batch_axes]
        context.emit_call(
            "gemm_batched", work=work, gemm=operands, batch_size=dims.product(sizes), rank=len(axes), axes=axes
        )
    return None


def broadcast_matrices(view: View, batch: Shape) -> View:
    """Broadcast the matrices of `view` to `batch`. A matrix axis of size 1 gets stride 1, so it is contiguous."""
    view = view.broadcast((*batch, *view.shape[-2:]))
    matrix_strides = (
        1 if size == 1 else stride for size, stride in zip(view.shape[-2:], view.strides[-2:], strict=True)
    )
    return replace(view, strides=(*view.strides[:-2], *matrix_strides))


def _replace_symbolic(value: Dim) -> int:
    return value if isinstance(value, int) else _SYMBOLIC_PLACEHOLDER
