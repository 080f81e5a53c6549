"""Lowers an extension that is a native function to a kernel call, with dense inputs and outputs."""

from nnrt.backend.lowering_context import LoweringContext
from nnrt.ir.attributes import NativeAttributes

_TENSOR_BYTES = 24  # The size of the tensor descriptor that a native function receives.


def select_extension_call(context: LoweringContext) -> None:
    operation = context.operation
    views = [*map(context.get_dense_view, operation.inputs), *map(context.allocate_result, operation.outputs)]
    context.emit_call(
        "call_extension",
        work=1 << 20,  # The cost is unknown. This estimate makes the executor poll its deadline every few calls.
        function=operation.get_attributes(NativeAttributes)["address"],
        input_count=len(operation.inputs),
        output_count=len(operation.outputs),
        table=context.allocate_scratch(_TENSOR_BYTES * len(views)),
        operands=[],
        trailing=[value for view in views for value in (view, len(view.shape), *view.shape)],
    )
