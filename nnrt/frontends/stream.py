"""Lowers a stream, whose carried, fixed and context inputs are variables. `frontend_data` is its StreamBindings.

The model for many frames is a loop around the one for a single frame, so the planner's loop optimizations apply.
"""

from collections.abc import Sequence

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends import dispatch
from nnrt.frontends.stream_bindings import StreamBindings
from nnrt.graph import Dim, ModelGraph
from nnrt.ir.builder import get_current_scope
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor
from nnrt.ir.variables import assign_variable, read_variable


def lower_model(model: ModelGraph[StreamBindings], inputs: Sequence[Tensor | None]) -> list[Tensor]:
    bindings = model.frontend_data
    fixed = {input_index: read_variable(variable) for input_index, variable in bindings.fixed.items()}
    if model is bindings.one_frame:
        return _lower_frame(bindings, fixed, inputs)

    present_inputs = [x for x in inputs if x is not None]
    if not present_inputs or not all(x.ndim for x in present_inputs):
        raise ModelError("execute_many needs an input with an axis of frames")
    frame_count = present_inputs[0].shape[0]
    for x in present_inputs[1:]:
        unify_sizes(frame_count, x.shape[0], "the inputs' numbers of frames")

    def build_iteration(index: Dim, _: list[Tensor]) -> list[Tensor]:
        frame = [None if x is None else ops.slice_axis(x, 0, index, 1).reshape(x.shape[1:]) for x in inputs]
        return _lower_frame(bindings, fixed, frame)

    operations = get_current_scope().graph.operations
    outputs = build_counted_loop(frame_count, build_iteration, [], key=model)
    if frame_count != 1:  # Otherwise `build_counted_loop` emits no loop.
        # The recording's length bounds this loop, so `loop_timeout` applies only to the loops inside each frame.
        next(operation for operation in reversed(operations) if operation.kind == "while").attributes[
            "is_user_loop"
        ] = False
    return outputs


def _lower_frame(bindings: StreamBindings, fixed: dict[int, Tensor], frame: Sequence[Tensor | None]) -> list[Tensor]:
    inputs = dict(zip(bindings.free_inputs, frame, strict=True)) | fixed
    inputs |= {input_index: read_variable(variable) for input_index, variable in bindings.carried.items()}
    for input_index, variable in bindings.context.items():
        x, previous = inputs[input_index], read_variable(variable)
        if x is None or x.ndim != previous.ndim:
            raise ModelError(
                f"input {variable.name!r} must have its context's rank: "
                f"expected {previous.ndim}, got {None if x is None else x.ndim}"
            )
        length = previous.shape[-1]
        concatenated = inputs[input_index] = ops.concat([ops.broadcast_to(previous, (*x.shape[:-1], length)), x], -1)
        assign_variable(variable, ops.slice_axis(concatenated, -1, concatenated.shape[-1] - length, length))
    outputs = dispatch.lower_model(bindings.model, [inputs[input_index] for input_index in range(len(inputs))])
    for source, input_index in bindings.carry_pairs:
        assign_variable(bindings.carried[input_index], outputs[source])
    return [outputs[index] for index in bindings.free_outputs]
