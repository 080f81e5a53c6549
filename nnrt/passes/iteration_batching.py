"""Strip-mines a loop, and computes the work that is independent of its state for a block of iterations at once.

A matrix multiplication with `x[t]` reads all of its weights for one row, and is memory-bound. For a block of rows it
is compute-bound. The outer loop takes one block at a time, so memory use does not grow with the trip count:

    head: the operations that depend only on induction variables, vectorized over the block
    inner loop: the operations that the next iteration depends on
    tail: the operations whose results are only written to scan outputs, vectorized over the block
"""

from nnrt import ops
from nnrt.graph import Dim, Operand, Operation, Subgraph, dims
from nnrt.ir import builder
from nnrt.ir.attributes import SliceAttributes, UpdateSliceAttributes
from nnrt.ir.inlining import GraphCloner
from nnrt.ir.operations.branches import to_boundary_value
from nnrt.ir.operations.loops import build_while
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import replace_axis
from nnrt.ir.tensor import Tensor
from nnrt.passes.dead_code import remove_dead_code
from nnrt.passes.iteration_dependence import VIEW_KINDS, IterationDependence
from nnrt.passes.vectorization import vectorize_operation


def batch_iterations(main: Subgraph) -> bool:
    """Rewrite a loop as two nested loops, vectorizing its state-independent work over blocks of iterations."""
    has_changed = False
    for operation in reversed([loop for loop in main.walk_operations() if loop.kind == "while"]):
        analysis = IterationDependence(operation)
        if block_size := analysis.choose_block_size():
            _IterationBatcher(analysis).rebuild_loop(block_size)
            has_changed = True
    if has_changed:
        remove_dead_code(main)
    return has_changed


class _IterationBatcher:
    def __init__(self, analysis: IterationDependence) -> None:
        self._analysis, self._body = analysis, analysis.body

    def rebuild_loop(self, block_size: int) -> None:
        analysis, old_body = self._analysis, Subgraph(self._body.inputs, self._body.outputs, self._body.operations)
        carried = [carry for carry in old_body.inputs if carry not in analysis.scan_writes]
        tail_results = {x for operation in analysis.tail for x in operation.outputs}
        tail_inputs = [x for member in analysis.tail for x in member.inputs] + [
            member.inputs[1] for member in analysis.scan_writes.values()
        ]
        self._body.operations = []
        with builder.Scope(graph=self._body) as scope:
            scope.build.name = analysis.loop.name
            trip_count = self._emit_block_trip_count(block_size)
            batches = self._emit_head(trip_count)
            collected = [
                x
                for x in dict.fromkeys(tail_inputs)
                if x in analysis.inner and x not in tail_results and x not in batches
            ]
            results = [old_body.outputs[0], *(analysis.next_values[carry] for carry in carried), *collected]

            def build_iteration(values: list[Tensor]) -> list[Tensor]:
                cloner = self._clone_iteration(
                    old_body, dict(zip(carried, values[2:], strict=True)), batches, to_dim(values[0])
                )
                return [values[0] + 1, *map(cloner.map_value, results)]

            count, condition, *values = build_while(
                lambda values: (values[0] < trip_count) & (analysis.is_counted or values[1]),
                build_iteration,
                [0, True, *carried],
                key=analysis.loop,
                trip_count=trip_count if analysis.is_counted else None,
            )
            inner_loop = next(loop for loop in reversed(self._body.operations) if loop.kind == "while")
            inner_loop.attributes |= analysis.loop.attributes  # It is exempt from `loop_timeout` if the outer loop is.
            final_values = dict(zip(carried, values, strict=False))
            batches |= zip(collected, values[len(carried) :], strict=True)
            completed_count = trip_count if analysis.is_counted else to_dim(count)
            final_values |= self._emit_tail({x: batches[x] for x in tail_inputs if x in batches}, completed_count)
            self._body.outputs = [
                to_boundary_value(condition),
                *(to_boundary_value(final_values[carry]) for carry in old_body.inputs),
            ]

    def _emit_block_trip_count(self, block_size: int) -> Dim:
        """Return the block's trip count: at least 1, and otherwise limited so that no slice is out of range."""
        analysis = self._analysis
        trip_count: Dim = block_size
        for limit in analysis.limits:
            trip_count = dims.minimum(trip_count, limit)
        for item in () if analysis.is_counted else analysis.head:
            if isinstance(item, Operation) and item.kind == "slice" and analysis.is_seed(item):
                axis, start, stride = analysis.match_sliding_window(item)  # type: ignore[misc]
                remaining_size = (
                    item.inputs[0].shape[axis] - item.outputs[0].shape[axis] - start if stride > 0 else start
                )
                trip_count = dims.minimum(trip_count, remaining_size // abs(stride) + 1)
        # A fresh symbol keeps the sizes in the block simple.
        copy = builder.emit("read", builder.make_dims_tensor(dims.maximum(trip_count, 1)))
        if copy.value is not None:
            return int(copy.value)
        symbol = dims.Symbol(low=1, high=block_size)
        symbol.source, copy.tracked_values = copy, (symbol.dim,)
        return symbol.dim

    def _emit_head(self, trip_count: Dim) -> dict[Operand, Tensor]:
        batches: dict[Operand, Tensor] = {}
        for item in self._analysis.head:
            if isinstance(item, Operand) and item.is_tracked:
                batches[item] = self._vectorize_counter(item, trip_count)
                continue
            if isinstance(item, Operand):
                shifted = ops.slice_axis(batches[self._analysis.next_values[item]], 0, 0, trip_count - 1)
                batches[item] = ops.concat([ops.expand_dims(item, 0), shifted])
                continue
            with builder.use_node_name(item.name):
                is_seed = self._analysis.is_seed(item)
                results = (
                    [self._vectorize_seed(item, trip_count)]
                    if is_seed
                    else vectorize_operation(item, batches.get, trip_count)
                )
            batches.update(zip(item.outputs, results, strict=True))
        return batches

    def _vectorize_counter(self, counter: Operand, trip_count: Dim) -> Tensor:
        value = to_dim(counter)
        values = ops.arange(trip_count) * self._analysis.get_stride(value) + value
        return values.astype(counter.dtype).reshape(trip_count, *counter.shape)

    def _vectorize_seed(self, operation: Operation, trip_count: Dim) -> Tensor:
        if operation.kind == "from_dims":
            return self._vectorize_counter(operation.outputs[0], trip_count)
        axis, _, stride = self._analysis.match_sliding_window(operation)  # type: ignore[misc]
        window = operation.get_attributes(SliceAttributes)
        starts, sizes, steps = window["starts"], window["sizes"], window["steps"]
        size = sizes[axis]
        rows = ops.window(
            operation.inputs[0],
            starts,
            replace_axis(sizes, axis, trip_count * size),
            replace_axis(steps, axis, stride if size == 1 else 1),
        )
        return ops.moveaxis(rows.reshape(replace_axis(sizes, axis, trip_count, size)), axis, 0)

    def _clone_iteration(
        self, old_body: Subgraph, carries: dict[Operand, Tensor], batches: dict[Operand, Tensor], iteration: Dim
    ) -> GraphCloner:
        cloner, skipped = GraphCloner(), {*self._analysis.tail, *self._analysis.scan_writes.values()}
        for carry, value in carries.items():
            cloner.bind(carry, value)
        for operation in old_body.operations:
            if operation.outputs and operation.outputs[0] in batches and operation.kind not in VIEW_KINDS:
                for output in operation.outputs:
                    cloner.bind(output, ops.slice_axis(batches[output], 0, iteration, 1).reshape(output.shape))
            elif operation not in skipped:
                cloner.clone_operation(operation)
        return cloner

    def _emit_tail(self, batches: dict[Operand, Tensor], trip_count: Dim) -> dict[Operand, Tensor]:
        batches = {x: ops.slice_axis(batch, 0, 0, trip_count) for x, batch in batches.items()}
        for operation in self._analysis.tail:
            with builder.use_node_name(operation.name):
                batches.update(
                    zip(operation.outputs, vectorize_operation(operation, batches.get, trip_count), strict=True)
                )
        final_values = {}
        for carry, write in self._analysis.scan_writes.items():
            axis, start, stride = self._analysis.match_sliding_window(write)  # type: ignore[misc]
            rows, starts = batches[write.inputs[1]], write.get_attributes(UpdateSliceAttributes)["starts"]
            if stride < 0:
                rows, starts = ops.flip(rows, 0), replace_axis(starts, axis, start - trip_count + 1)
            rows = ops.moveaxis(rows, 0, axis).reshape(
                replace_axis(write.inputs[1].shape, axis, trip_count * abs(stride))
            )
            final_values[carry] = ops.update_slice(carry, rows, starts)
        return final_values
