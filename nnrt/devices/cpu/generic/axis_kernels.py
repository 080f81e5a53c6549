"""Rewrites and kernel selection for float32 reductions and softmax, and for argmin and argmax of any type.

The kernels follow their input's memory order, so a transposed input needs no copy: it gives a transposed result.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from nnrt import ops
from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import DECLINED, LoweringContext
from nnrt.devices.cpu.generic.reductions import split_shape
from nnrt.devices.cpu.generic.strided_calls import get_type_index
from nnrt.graph import Operation, Shape, dims
from nnrt.ir.attributes import ArgReduceAttributes, AxisAttributes, ReduceAttributes, SoftmaxAttributes
from nnrt.ir.builder import emit
from nnrt.ir.registry import DEFINITIONS, define_operation
from nnrt.kernels import LANES
from nnrt.kernels.reduce.float32 import REDUCERS
from nnrt.kernels.reduce.softmax import SHORT_SIZE
from nnrt.passes.rewriting import UseCounts, match_producer, rule

_LAYER_KINDS = ("fused_conv", "dense", "bilinear", "pool")
_SHIFTED_FUNCTIONS = ("deviations", "squares", "exponentials")


class FusedReduceAttributes(TypedDict):
    function: Literal["dot", "additions", "deviations", "squares", "exponentials"]
    axes: tuple[int, ...]
    is_mean: bool


def _infer_fused_reduce(x: Any, other: Any, *, function: str, axes: tuple[int, ...], is_mean: bool) -> Any:
    return DEFINITIONS["reduce"].infer(x, function="sum", axes=axes)


# The sum or mean of `x * other` ("dot"), of `x + other` ("additions"), of `x - other` ("deviations"), of
# `(x - other) ** 2` ("squares"), or of `exp(x - other)` ("exponentials"). For the last three, `other` broadcasts to
# the result's shape.
define_operation("fused_reduce", _infer_fused_reduce, attributes=FusedReduceAttributes)


@rule("fuse_product_into_sum", kinds=("reduce",))
def fuse_product_into_sum(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a float32 sum or mean of `x * y` into one `fused_reduce` dot product."""
    (x,), attributes = operation.inputs, operation.get_attributes(ReduceAttributes)
    function = attributes["function"]
    product = uses.match_sole_producer(x, "multiply")
    if not product or function not in ("sum", "mean") or x.dtype != np.float32:
        return None
    if any(factor.shape != x.shape for factor in product.inputs):
        return None
    return emit("fused_reduce", *product.inputs, function="dot", axes=attributes["axes"], is_mean=function == "mean")


@rule("fuse_addition_into_sum", kinds=("reduce",))
def fuse_addition_into_sum(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite a float32 sum or mean of `x + y`, for two results of layers, into one `fused_reduce`."""
    (x,), attributes = operation.inputs, operation.get_attributes(ReduceAttributes)
    addition, function = uses.match_sole_producer(x, "add"), attributes["function"]
    if not addition or function not in ("sum", "mean") or x.dtype != np.float32:
        return None
    # Any other term may be a strided view, or join the addition in one elementwise expression.
    if not all(term.shape == x.shape and match_producer(term, *_LAYER_KINDS) for term in addition.inputs):
        return None
    is_mean = function == "mean"
    return emit("fused_reduce", *addition.inputs, function="additions", axes=attributes["axes"], is_mean=is_mean)


@rule("drop_softmax_before_argmax", kinds=("arg_reduce",))
def drop_softmax_before_argmax(operation: Operation, _: UseCounts) -> Any:
    """Rewrite `argmax(softmax(x))` into `argmax(x)`.

    A greedy decoder's next step then does not depend on the softmax. Argmin is not rewritten, because all sufficiently
    small probabilities underflow to zero. If a row contains NaN or +inf, its softmax is all NaN and has no maximum: the
    result is then the index of that value, where the original graph gives 0.
    """
    source = match_producer(operation.inputs[0], "softmax")
    if not source or operation.attributes != {"function": "max", "axis": source.get_attributes(AxisAttributes)["axis"]}:
        return None
    return emit("arg_reduce", *source.inputs, **operation.attributes)


@rule("simplify_max_of_softmax", kinds=("reduce",), requires=("softmax",))
def simplify_max_of_softmax(operation: Operation, uses: UseCounts) -> Any:
    """Rewrite `max(softmax(x))` into `1 / sum(exp(x - max(x)))`, or its logarithm for log-softmax."""
    source, attributes = (
        uses.match_sole_producer(operation.inputs[0], "softmax"),
        operation.get_attributes(ReduceAttributes),
    )
    axes = attributes["axes"]
    if not source or attributes["function"] != "max" or axes != (source.get_attributes(AxisAttributes)["axis"],):
        return None
    (x,) = source.inputs
    if not dims.is_provably_true(x.shape[axes[0]] > 0):
        return None
    total = emit("fused_reduce", x, ops.max(x, axes, keepdims=True), function="exponentials", axes=axes, is_mean=False)
    # Negation would give -0.0 for a row with one unmasked value, where log-softmax gives 0.0.
    return (
        ops.subtract(0.0, ops.log(total)) if source.get_attributes(SoftmaxAttributes)["log"] else ops.reciprocal(total)
    )


def _get_memory_order(view: View) -> list[int]:
    """Return the axis order in which `view` is dense, or else the identity. Axes of size 1 are not moved."""
    if view.is_dense:
        return list(range(len(view.shape)))
    non_unit_axes = [axis for axis, size in enumerate(view.shape) if size != 1]
    dense_axes: list[int] = []
    for _ in non_unit_axes:
        stride = dims.product(view.shape[axis] for axis in dense_axes)
        dense_axes += [
            axis for axis in reversed(non_unit_axes) if axis not in dense_axes and view.strides[axis] == stride
        ][:1]
    permutation = (
        dict(zip(non_unit_axes, reversed(dense_axes), strict=True)) if len(dense_axes) == len(non_unit_axes) else {}
    )
    return [permutation.get(axis, axis) for axis in range(len(view.shape))]


def _choose_axis_order(view: View, axis: int, max_short_size: int) -> list[int]:
    """Return the memory order, unless it leaves most lanes idle, which makes a transposing copy profitable."""
    order = _get_memory_order(view)
    batch_count, size, column_count = split_shape(view.transpose(order).shape, order.index(axis))
    other_axes = [other for other in order if other != axis]
    if dims.is_provably_true(size * column_count <= max_short_size) and not dims.is_provably_true(
        batch_count < 2 * LANES
    ):
        return [axis, *other_axes]
    if (
        column_count != 1
        and dims.is_provably_true(column_count <= LANES // 4)
        and not dims.is_provably_true(size < LANES)
    ):
        return [*other_axes, axis]
    return order


def _make_dense(context: LoweringContext, view: View) -> View:
    if view.is_dense:
        return view
    copy = context.allocate_temporary(view.dtype, view.shape)
    context.emit_copy(view, copy)
    return copy


def _describe_slices(context: LoweringContext, sources: Sequence[View], out: View, sizes: Shape) -> tuple[bool, Fields]:
    """Return whether the reduced axis is innermost, and the fields of the `AxisSlices` struct."""
    by_rows = sizes[2] == 1
    slices: Any = [source.try_reshape(sizes) for source in sources]
    inner = 1 if by_rows else 2
    if not all(slices) or slices[0].strides != slices[-1].strides or 1 not in (slices[0].strides[inner], sizes[inner]):
        copies = {source: _make_dense(context, source) for source in dict.fromkeys(sources)}
        slices = [copies[source].try_reshape(sizes) for source in sources]
    return by_rows, {
        "terms": {"x": slices[0], "y": slices[-1], "out": out},
        "batch_count": sizes[0],
        "size": sizes[1],
        "column_count": sizes[2],
        "batch_stride": slices[0].strides[0],
        "stride": slices[0].strides[1],
    }


def _group_adjacent_axes(shape: Shape, axes: Sequence[int]) -> list[tuple[int, int]]:
    """Return the first and last axis of each group of adjacent `axes`, largest group first."""
    non_unit_axes = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [
        list(group) for is_reduced, group in itertools.groupby(non_unit_axes, axes.__contains__) if is_reduced
    ] or [[axes[0]]]
    groups.sort(key=lambda group: -dims.get_bounds(dims.product(shape[axis] for axis in group))[1])
    return [(group[0], group[-1]) for group in groups]


def _bind_result(context: LoweringContext, result: View, order: list[int]) -> None:
    context.bind_view(context.operation.outputs[0], result.transpose([order.index(axis) for axis in range(len(order))]))


def _allocate_result(context: LoweringContext, shape: Shape) -> View:
    output = context.operation.outputs[0]
    return context.allocate_temporary(output.dtype, shape, output.name)


def _get_reduced_shape(shape: Shape, first: int, last: int) -> Shape:
    return tuple(1 if first <= axis <= last else size for axis, size in enumerate(shape))


def select_reduce(context: LoweringContext) -> object:
    operation = context.operation
    if operation.inputs[0].dtype != np.float32:
        return DECLINED
    x, function, axes = (
        context.get_view(operation.inputs[0]),
        operation.attributes["function"],
        operation.attributes["axes"],
    )
    order = _choose_axis_order(x, axes[0], LANES // 4) if len(axes) == 1 else _get_memory_order(x)
    sources = [context.get_view(source).transpose(order) for source in operation.inputs]
    axes = [order.index(axis) for axis in axes]
    is_mean = operation.attributes.get("is_mean", function == "mean")
    divisor = dims.product(sources[0].shape[axis] for axis in axes) if is_mean else 1
    function = "sum" if function == "mean" else function
    groups = _group_adjacent_axes(sources[0].shape, axes)
    for first, last in groups:
        result, sizes = (
            _allocate_result(context, _get_reduced_shape(sources[0].shape, first, last)),
            split_shape(sources[0].shape, first, last),
        )
        shifts = _make_dense(context, sources.pop().broadcast(result.shape)) if function in _SHIFTED_FUNCTIONS else None
        by_rows, slices = _describe_slices(context, sources, result, sizes)
        is_single_row = by_rows and sizes[0] == 1 and function in ("sum", "dot", "max")
        kernel = f"reduce_row_{function}" if is_single_row else "reduce_rows" if by_rows else "reduce_columns"
        context.emit_call(
            kernel,
            work=sources[0].size,
            slices=slices,
            reducer=REDUCERS[function],
            shifts=shifts,
            divisor=divisor if first == groups[-1][0] else 1,
        )
        sources, function = [result], "sum" if function in ("dot", "additions", *_SHIFTED_FUNCTIONS) else function
    _bind_result(context, sources[0], order)
    return None


def _get_ordered_input(context: LoweringContext) -> tuple[View, list[int], int]:
    """Return the input transposed to the kernel's axis order, that order, and the index of the axis in it."""
    x, axis = context.get_view(context.operation.inputs[0]), context.operation.get_attributes(AxisAttributes)["axis"]
    order = _choose_axis_order(x, axis, LANES // 2)
    return x.transpose(order), order, order.index(axis)


def select_arg_reduce(context: LoweringContext) -> None:
    (x, order, axis), function = (
        _get_ordered_input(context),
        context.operation.get_attributes(ArgReduceAttributes)["function"],
    )
    result, sizes = _allocate_result(context, _get_reduced_shape(x.shape, axis, axis)), split_shape(x.shape, axis)
    if x.dtype == np.float32:
        by_rows, slices = _describe_slices(context, [x], result, sizes)
        kernel = "columns" if not by_rows else "row_max" if (sizes[0], function) == (1, "max") else "rows"
        context.emit_call(f"arg_reduce_{kernel}", slices=slices, reducer=REDUCERS[function])
    else:
        context.emit_call(
            "arg_reduce_generic",
            type=get_type_index(x.dtype),
            largest=function == "max",
            source=_make_dense(context, x),
            indices=result,
            batch_count=sizes[0],
            size=sizes[1],
            column_count=sizes[2],
        )
    _bind_result(context, result, order)


def select_softmax(context: LoweringContext) -> None:
    (x, order, axis), is_log = _get_ordered_input(context), context.operation.get_attributes(SoftmaxAttributes)["log"]
    result, sizes = _allocate_result(context, x.shape), split_shape(x.shape, axis)
    by_rows, slices = _describe_slices(context, [x if sizes[2] == 1 else _make_dense(context, x)], result, sizes)
    kernel = "columns" if not by_rows else "row" if sizes[0] == 1 and not is_log else "rows"
    # A short row's masked store would stall the load of the next row.
    source = slices["terms"]["x"]
    in_place = [(source, result)] if source.is_dense and not dims.is_provably_true(sizes[1] <= SHORT_SIZE) else []
    context.emit_call(f"softmax_{kernel}", work=20 * x.size, in_place=in_place, slices=slices, is_log=is_log)
    _bind_result(context, result, order)
