"""Appends to a variable in place, such as a stream's key-value cache.

The variable is stored with its growing axis first, in a dynamic buffer that the executor lends to the program. A call
never writes the bytes that the variable had on entry, so a call that fails leaves it unchanged.
"""

from copy import replace

from msgspec import Struct

from nnrt.backend.actions import Action
from nnrt.backend.buffers import Buffer, View
from nnrt.backend.lowering_context import LoweringContext
from nnrt.graph import Dim, Lifetime, Operand, Operation, Shape, Subgraph, dims
from nnrt.ir.shapes import replace_axis


class GrowingVariable(Struct, frozen=True):
    """A variable whose new value `operation` computes by adding rows along `axis`."""

    operation: Operation
    axis: int
    buffer: Buffer

    def create_view(self, shape: Shape, offset: Dim = 0) -> View:
        axis, dtype = self.axis, self.operation.outputs[0].dtype
        stored = View.from_buffer(self.buffer, dtype, (shape[axis], *shape[:axis], *shape[axis + 1 :]))
        view = stored.transpose([*range(1, axis + 1), 0, *range(axis + 1, len(shape))])
        return replace(view, offset=offset)

    def lower_append(self, context: LoweringContext) -> None:
        """Emit `operation`, with its result in the variable's buffer."""
        operation, axis = self.operation, self.axis
        (past, *others), (result,) = operation.inputs, operation.outputs
        length = past.shape[axis]
        # An update that may overwrite earlier rows works on a copy after them, which the executor moves back.
        may_overwrite = operation.attributes.get("min_start", 0) < length if operation.kind == "update_cache" else 0
        copied_length = dims.select(may_overwrite, length, 0)
        copied = self.create_view(replace_axis(past.shape, axis, copied_length))
        view = self.create_view(result.shape, copied.nbytes)
        buffers = [self.buffer]
        context.append_action(Action(reads=buffers, defines=buffers, sizes={self.buffer: view.offset + view.nbytes}))
        context.bind_view(result, view)
        if operation.kind == "update_cache":
            context.emit_copy(copied, self.create_view(copied.shape, view.offset))
            context.select_kernels()
            return
        for part in others:
            starts = replace_axis((0,) * past.ndim, axis, length)
            context.emit_copy(context.get_view(part), view.slice_window(starts, part.shape))
            length += part.shape[axis]


def find_growing_variables(graph: Subgraph) -> dict[int, GrowingVariable]:
    """Return the variables of `graph` that can grow in place, by the index of their new value among its outputs."""
    variables, results = [x for x in graph.inputs if x.lifetime is Lifetime.VARIABLE], {}
    for index, variable in enumerate(variables, len(graph.outputs) - len(variables)):
        operation = graph.outputs[index].producer
        if operation and operation.kind in ("concat", "update_cache") and _appends_rows(operation, variable):
            buffer = Buffer(variable.nbytes, variable.name, is_variable=True)
            results[index] = GrowingVariable(operation, operation.attributes["axis"], buffer)
    return results


def _appends_rows(operation: Operation, variable: Operand) -> bool:
    """Whether only the length of `variable` changes, and storing that axis first would keep its rows contiguous."""
    axis, shape = operation.attributes["axis"], operation.outputs[0].shape
    return (
        operation.inputs[0] is variable
        and not dims.is_static(variable.shape[axis])
        and shape != variable.shape
        and shape == replace_axis(variable.shape, axis, shape[axis])
        and (axis < variable.ndim - 1 or dims.product(shape[:axis]) == 1)
    )
