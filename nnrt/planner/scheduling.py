"""Converts a graph to a schedule of actions, calling the backend's kernel selector for each operation.

Every loop carry, branch result and graph output is copied to a buffer of its own, which is correct regardless of
aliasing. Coalescing then elides each copy that it can.
"""

import math
from collections.abc import Iterable

from nnrt.backend.actions import (
    Action,
    Branch,
    CallbackAction,
    CarriedRegister,
    CheckAction,
    Load,
    Loop,
    Schedule,
    SizeCheckAction,
)
from nnrt.backend.buffers import Buffer, BufferKind, View
from nnrt.backend.lowering_context import ActionBlock, KernelSelector, LoweringContext, create_view, make_copy_action
from nnrt.executor.memory import ConstantWriter
from nnrt.graph import Dim, Operand, Operation, RuntimeCheck, Subgraph, dims
from nnrt.ir.attributes import NativeAttributes, UpdateSliceAttributes, WhileAttributes
from nnrt.ir.scalars import is_scalar_integer
from nnrt.limits import limits
from nnrt.planner.growing_variables import GrowingVariable, find_growing_variables
from nnrt.planner.weight_release import WeightReleaser

_MAX_UNCHECKED_FACTOR = 1 << 15  # One unknown size times this factor cannot overflow int64.


def schedule_graph(
    graph: Subgraph, select_kernels: KernelSelector, thread_count: int, constants: ConstantWriter | None = None
) -> Schedule:
    """Return the schedule of `graph`, whose operations lose their large constants as they are scheduled."""
    block = ActionBlock(constants=constants)
    growing = find_growing_variables(graph)
    views = {x: View.from_buffer(Buffer(x.nbytes, x.name, BufferKind.INPUT), x.dtype, x.shape) for x in graph.inputs}
    for variable in growing.values():
        past = variable.operation.inputs[0]
        views[past] = variable.create_view(past.shape)
        block.actions.append(Action(defines=[variable.buffer]))
    inputs = list(views.values())
    block.views.update(views)
    releaser = WeightReleaser(graph, constants)
    _Scheduler(select_kernels, thread_count, releaser, growing.values()).add_operations(graph, block)
    context = LoweringContext(block, Operation("outputs", [], []), thread_count, select_kernels)
    outputs = [
        block.views[x] if index in growing else _copy_output(context, x) for index, x in enumerate(graph.outputs)
    ]
    block.actions.append(Action(reads=[output.buffer for output in outputs]))
    owners = tuple(
        operation.get_attributes(NativeAttributes)["owner"]
        for operation in graph.walk_operations()
        if operation.kind == "native"
    )
    return Schedule(block.actions, inputs, outputs, owners)


def _copy_output(context: LoweringContext, operand: Operand) -> View:
    output = context.allocate_temporary(operand.dtype, operand.shape, operand.name)
    if dims.is_static(operand.shape):
        output.buffer.kind = BufferKind.OUTPUT
    context.emit_copy(context.get_view(operand), output)
    return output


class _Scheduler:
    def __init__(
        self,
        select_kernels: KernelSelector,
        thread_count: int,
        releaser: WeightReleaser,
        growing: Iterable[GrowingVariable],
    ) -> None:
        self._appends: dict[Operation, KernelSelector] = {
            variable.operation: variable.lower_append for variable in growing
        }
        self._select_kernels, self._thread_count, self._releaser = select_kernels, thread_count, releaser

    def add_operations(self, graph: Subgraph, block: ActionBlock) -> None:
        # As an attribute, these bound methods would form a cycle that keeps the packed weights alive.
        builtin_lowerings = {
            "if": self._lower_if,
            "while": self._lower_while,
            "read": self._lower_read,
            "callback": self._lower_callback,
            "store_slice": self._lower_store,
        }
        for operation in graph.operations:
            context = LoweringContext(block, operation, self._thread_count, self._select_kernels)
            for check in operation.checks:
                if self._register_check(block, check.condition):
                    context.append_action(CheckAction(check))
            defined_symbols = {symbol for output in operation.outputs for symbol in output.get_defined_symbols()}
            for output in operation.outputs:
                if _needs_size_check(output, defined_symbols) and self._register_check(
                    block, _get_size_factors(output)
                ):
                    context.append_action(SizeCheckAction(output.shape))
                    context.append_action(CheckAction(_make_memory_limit_check(output)))
            if operation.kind not in ("check", "from_dims"):
                lower = builtin_lowerings.get(operation.kind, self._select_kernels)
                self._appends.get(operation, lower)(context)
                self._releaser.release_weights(operation)

    @staticmethod
    def _register_check(block: ActionBlock, key: object) -> bool:
        """Record `key` as checked in `block`. Return False if `block` or an ancestor has checked it already."""
        is_new = not any(key in outer.checked_conditions for outer in block.walk_ancestors())
        block.checked_conditions.add(key)
        return is_new

    def _lower_read(self, context: LoweringContext) -> None:
        self._emit_load(context, context.operation.outputs[0], context.get_dense_view(context.operation.inputs[0]))

    @staticmethod
    def _emit_load(context: LoweringContext, operand: Operand, view: View) -> None:
        symbols = [symbol for symbol, index in operand.get_defined_symbols().items() if index >= operand.ndim]
        if symbols:
            context.append_action(Load(symbols, view, reads=[view.buffer]))

    @staticmethod
    def _lower_store(context: LoweringContext) -> None:
        buffer, update = map(context.get_view, context.operation.inputs)
        starts = context.operation.get_attributes(UpdateSliceAttributes)["starts"]
        context.emit_copy(update, buffer.slice_window(starts, update.shape))
        context.bind_view(context.operation.outputs[0], buffer)

    def _lower_callback(self, context: LoweringContext) -> None:
        inputs = [context.get_dense_view(operand) for operand in context.operation.inputs]
        outputs = [context.allocate_result(operand) for operand in context.operation.outputs]
        written = context.mark_defined([view.buffer for view in outputs])
        reads = [view.buffer for view in inputs]
        context.append_action(
            CallbackAction(context.operation, inputs, outputs, reads=reads, writes=written, defines=written)
        )
        for operand, view in zip(context.operation.outputs, outputs, strict=True):
            self._emit_load(context, operand, view)

    def _lower_if(self, context: LoweringContext) -> None:
        operation = context.operation
        results = {
            index: create_view(x.dtype, x.shape, x.name)
            for index, x in enumerate(operation.outputs)
            if not x.is_tracked
        }
        blocks = [ActionBlock(context.block), ActionBlock(context.block)]
        for graph, block in zip(operation.subgraphs, blocks, strict=True):
            self.add_operations(graph, block)
            inner_context = context.derive_context(operation, block)
            for index, result in results.items():
                self._emit_assignment(inner_context, inner_context.get_view(graph.outputs[index]), result.buffer)
        if_true, if_false = (graph.outputs for graph in operation.subgraphs)
        phis = {
            symbol: (a.get_dim(index), b.get_dim(index))
            for output, a, b in zip(operation.outputs, if_true, if_false, strict=True)
            for symbol, index in output.get_defined_symbols().items()
        }
        context.append_action(Branch(operation.inputs[0].get_scalar(), blocks[0].actions, blocks[1].actions, phis))
        for index, result in results.items():
            context.bind_view(operation.outputs[index], result)

    def _lower_while(self, context: LoweringContext) -> None:
        operation, (body,) = context.operation, context.operation.subgraphs
        block = ActionBlock(context.block, is_loop=True)
        carries = list(zip(operation.inputs[1:], body.inputs, body.outputs[1:], operation.outputs, strict=True))
        memory_carries = [carry for carry in carries if not is_scalar_integer(carry[1])]
        for _, body_input, _, result in memory_carries:
            block.views[body_input] = create_view(body_input.dtype, body_input.shape, body_input.name or result.name)
        self.add_operations(body, block)

        # The back edge is a parallel assignment: every next value is copied to a temporary before any carry is written.
        inner_context = context.derive_context(operation, block)
        temporaries = [
            inner_context.allocate_temporary(next_value.dtype, next_value.shape, next_value.name)
            for _, _, next_value, _ in memory_carries
        ]
        for (_, _, next_value, _), temporary in zip(memory_carries, temporaries, strict=True):
            inner_context.emit_copy(inner_context.get_view(next_value), temporary)
        for (initial, body_input, _, result), temporary in zip(memory_carries, temporaries, strict=True):
            buffer = block.views[body_input].buffer
            self._emit_assignment(inner_context, temporary, buffer)
            self._emit_assignment(context, context.get_view(initial), buffer)
            context.bind_view(result, View.from_buffer(buffer, result.dtype, result.shape))
        carried_registers = [
            CarriedRegister(
                symbol, dims.as_symbol(result.get_dims()[index]), initial.get_dim(index), next_value.get_dim(index)
            )
            for initial, body_input, next_value, result in carries
            for symbol, index in body_input.get_defined_symbols().items()
        ]
        has_timeout = operation.get_attributes(WhileAttributes).get("is_user_loop", True)
        context.append_action(
            Loop(
                operation.inputs[0].get_scalar(),
                body.outputs[0].get_scalar(),
                block.actions,
                carried_registers,
                has_timeout,
            )
        )

    @staticmethod
    def _emit_assignment(context: LoweringContext, source: View, buffer: Buffer) -> None:
        """Copy `source` to `buffer`, whose own size is in symbols that are assigned only after this action."""
        target = View.from_buffer(buffer, source.dtype, source.shape)
        action = make_copy_action(source, target, context.operation.name, defines=True)
        action.sizes[buffer] = source.nbytes
        context.append_action(action)


def _get_size_factors(operand: Operand) -> frozenset[tuple[Dim, int]]:
    return frozenset((size, operand.shape.count(size)) for size in operand.shape if size != 1)


def _make_memory_limit_check(operand: Operand) -> RuntimeCheck:
    message = f"a tensor of {{}} bytes would exceed nnrt.limits.memory_bytes={limits.memory_bytes}"
    return RuntimeCheck(operand.nbytes <= limits.memory_bytes, message, (operand.nbytes,))


def _needs_size_check(operand: Operand, defined_symbols: set[dims.Symbol]) -> bool:
    """Whether the size of `operand` could overflow, or it is a broadcast view that could far exceed its buffer."""
    symbolic_sizes = [size for size in operand.shape if isinstance(size, dims.Expr)]
    if not symbolic_sizes or not defined_symbols.isdisjoint(dims.find_symbols(symbolic_sizes)):
        return False
    upper_bounds = [dims.get_bounds(size)[1] for size in symbolic_sizes]
    return (
        len(symbolic_sizes) > 1
        or (operand.producer is not None and operand.producer.kind == "broadcast")
        or math.prod(size for size in operand.shape if isinstance(size, int)) > _MAX_UNCHECKED_FACTOR
        or (upper_bounds[0] > dims.MAX_SIZE and not all(symbol.is_size for symbol in dims.find_symbols(symbolic_sizes)))
    )
