"""Fallback lowerings of reductions, scans and softmax, for every type."""

from typing import Any

import numpy as np

from nnrt import ops
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.backend.views import slice_along_axis
from nnrt.devices.cpu.generic.strided_calls import emit_accumulation, emit_fill
from nnrt.graph import Dim, Operation, Shape, dims
from nnrt.ir.attributes import AxisAttributes, CumulateAttributes, ReduceAttributes, SoftmaxAttributes
from nnrt.ir.operations.reduction import get_identity
from nnrt.kernels.reduce.accumulation import Combination
from nnrt.passes.rewriting import UseCounts, rule


def split_shape(shape: Shape, first: int, last: int | None = None) -> tuple[Dim, Dim, Dim]:
    """Return the element counts before, within and after the axes from `first` to `last`."""
    end = (first if last is None else last) + 1
    return dims.product(shape[:first]), dims.product(shape[first:end]), dims.product(shape[end:])


def emit_reduction(context: LoweringContext, function: str, target: View, x: View, window: View | None = None) -> None:
    """Reduce `x` into `target`. If their ranks differ, `window` is a view of `target` with the rank of `x`."""
    emit_fill(context, target, get_identity(function, target.dtype))
    emit_accumulation(context, Combination[function.upper()], window or target, x)


def select_generic_reduce(context: LoweringContext) -> None:
    operation = context.operation
    x, result = context.get_view(operation.inputs[0]), context.allocate_result(operation.outputs[0])
    emit_reduction(context, operation.get_attributes(ReduceAttributes)["function"], result, x)


def select_generic_cumulate(context: LoweringContext) -> None:
    operation = context.operation
    x, result = context.get_view(operation.inputs[0]), context.allocate_result(operation.outputs[0])
    axis, function = (
        operation.get_attributes(AxisAttributes)["axis"],
        Combination[operation.get_attributes(CumulateAttributes)["function"].upper()],
    )
    first = dims.minimum(x.shape[axis], 1)
    remaining_size = x.shape[axis] - first
    context.emit_copy(slice_along_axis(x, axis, 0, first), slice_along_axis(result, axis, 0, first))
    views = (
        slice_along_axis(result, axis, first, remaining_size),
        slice_along_axis(x, axis, first, remaining_size),
        slice_along_axis(result, axis, 0, remaining_size),
    )
    emit_accumulation(
        context,
        Combination.RUNNING + function,
        *views,
        parallel_axes=[other for other in range(len(x.shape)) if other != axis],
    )


@rule("expand_mean", kinds=("reduce",))
def expand_mean(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a mean of any type except float32 into a sum and a division."""
    (x,), axes = operation.inputs, operation.get_attributes(ReduceAttributes)["axes"]
    if operation.get_attributes(ReduceAttributes)["function"] != "mean" or x.dtype == np.float32:
        return None
    return ops.sum(x, axes, keepdims=True) / ops.astype(dims.product(x.shape[axis] for axis in axes), x.dtype)


@rule("expand_softmax", kinds=("softmax",))
def expand_softmax(operation: Operation, _: UseCounts) -> Any:
    """Rewrite a softmax of any type except float32 into max, exp, sum and a division or subtraction."""
    (x,), axis = operation.inputs, operation.get_attributes(AxisAttributes)["axis"]
    if x.dtype == np.float32:
        return None
    shifted = ops.subtract(x, ops.max(x, axis, keepdims=True))
    total = ops.sum(ops.exp(shifted), axis, keepdims=True)
    return shifted - ops.log(total) if operation.get_attributes(SoftmaxAttributes)["log"] else ops.exp(shifted) / total
