"""Kernel selection for gather, scatter, index generation and random number generation."""

from nnrt.backend.actions import SymbolRegister
from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.devices.cpu.generic.reductions import split_shape
from nnrt.devices.cpu.generic.strided_calls import get_type_index
from nnrt.graph import Dim, Operand, dims
from nnrt.ir.attributes import AxisAttributes, ScatterAttributes, SizeAttributes
from nnrt.kernels.reduce.accumulation import Combination

_COMBINATIONS = {
    None: -1,
    "add": Combination.SUM,
    "multiply": Combination.PROD,
    "minimum": Combination.MIN,
    "maximum": Combination.MAX,
}


def _describe_indices(context: LoweringContext, indices: Operand, size: Dim) -> Fields:
    return {
        "data": context.get_dense_view(indices),
        "item_size": indices.dtype.itemsize,
        "count": indices.size,
        "axis_size": size,
    }


def emit_gather(context: LoweringContext, target: View, x: Operand, indices: Operand, axis: int) -> None:
    batch_count, size, column_count = split_shape(x.shape, axis)
    source, item_size = (
        context.get_reshaped_view(x, (batch_count, size, column_count), unit_stride=True),
        x.dtype.itemsize,
    )
    context.emit_call(
        "gather_rows",
        work=target.size,
        indices=_describe_indices(context, indices, size),
        source=source,
        target=target,
        batch_count=batch_count,
        batch_stride=source.strides[0] * item_size,
        row_stride=source.strides[1] * item_size,
        row_bytes=column_count * item_size,
    )


def select_take(context: LoweringContext) -> None:
    (x, indices), (result,) = context.operation.inputs, context.operation.outputs
    emit_gather(
        context, context.allocate_result(result), x, indices, context.operation.get_attributes(AxisAttributes)["axis"]
    )


def select_scatter(context: LoweringContext) -> None:
    x, indices, updates = context.operation.inputs
    index_fields, rows = _describe_indices(context, indices, x.shape[0]), context.get_dense_view(updates)
    result = context.allocate_result(context.operation.outputs[0])
    context.emit_copy(context.get_view(x), result)
    context.emit_call(
        "scatter_rows",
        work=updates.size,
        indices=index_fields,
        updates=rows,
        target=result,
        columns=dims.product(x.shape[1:]),
        item_size=x.dtype.itemsize,
        type=get_type_index(x.dtype),
        combination=_COMBINATIONS[context.operation.get_attributes(ScatterAttributes)["reduction"]],
    )


def select_positions(context: LoweringContext) -> None:
    indices = _describe_indices(
        context, context.operation.inputs[0], context.operation.get_attributes(SizeAttributes)["size"]
    )
    context.emit_call("normalize_indices", indices=indices, out=context.allocate_result(context.operation.outputs[0]))


def select_iota(context: LoweringContext) -> None:
    result = context.allocate_result(context.operation.outputs[0])
    context.emit_call("fill_iota", out=result, count=result.size)


def select_nonzero(context: LoweringContext) -> None:
    mask, (result,) = context.get_dense_view(context.operation.inputs[0]), context.operation.outputs
    (count,) = result.get_defined_symbols()
    context.emit_call("count_nonzero", work=mask.size, mask=mask, size=mask.size, count=0, out=SymbolRegister(count))
    context.emit_call(
        "find_nonzero", work=mask.size, mask=mask, size=mask.size, count=count.dim, out=context.allocate_result(result)
    )


def select_uniform(context: LoweringContext) -> None:
    key, result = context.get_view(context.operation.inputs[0]), context.allocate_result(context.operation.outputs[0])
    context.emit_call("random_uniform", key=key, out=result, count=result.size)


def select_entropy(context: LoweringContext) -> None:
    context.emit_call("random_seed", work=1 << 12, out=context.allocate_result(context.operation.outputs[0]))
