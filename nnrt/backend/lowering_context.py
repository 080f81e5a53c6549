"""LoweringContext: the interface through which a kernel selector gets views, allocates buffers and emits calls.

It derives each action's read, write and define sets, which liveness analysis relies on.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct, field

from nnrt.backend.actions import Action, Call, Copy, Store
from nnrt.backend.argument_packing import find_unresolved_indexes, pack_arguments
from nnrt.backend.buffers import Address, Buffer, BufferKind, View, compute_dense_strides
from nnrt.backend.call_labels import label_operation
from nnrt.executor.memory import MIN_LARGE_CONSTANT_BYTES, ConstantWriter
from nnrt.graph import Dim, Operand, Operation, Shape, dims


class ActionBlock(Struct, eq=False, weakref=True):
    """The actions emitted for one subgraph, and the views of its operands."""

    parent: ActionBlock | None = None
    is_loop: bool = False
    actions: list[Action] = field(default_factory=list)
    views: dict[Operand, View] = field(default_factory=dict)
    dense_views: dict[Operand, View] = field(default_factory=dict)
    checked_conditions: set[object] = field(default_factory=set)
    """The conditions and shapes that have a run-time check in this block."""
    constants: ConstantWriter | None = None
    """Set in the outermost block."""

    def walk_ancestors(self) -> Iterator[ActionBlock]:
        block: ActionBlock | None = self
        while block:
            yield block
            block = block.parent


class LoweringContext:
    """The state of lowering one operation. Views may have any strides unless a dense view is requested."""

    def __init__(self, block: ActionBlock, operation: Operation, threads: int, select_kernels: KernelSelector) -> None:
        self._select_kernels = select_kernels
        self.operation, self.thread_count = operation, threads
        self.block = block
        self._writable_buffers: set[Buffer] = set()
        self._unwritten_buffers: set[Buffer] = set()

    def derive_context(self, operation: Operation, block: ActionBlock | None = None) -> LoweringContext:
        """Return a new context for `operation` in `block`, which defaults to this context's block."""
        return LoweringContext(block or self.block, operation, self.thread_count, self._select_kernels)

    def select_kernels(self) -> None:
        """Have the backend append the actions for this context's operation."""
        self._select_kernels(self)

    def get_view(self, operand: Operand) -> View:
        """Return the view of `operand`. A constant or a symbolic value is materialized on first use."""
        if operand in self.block.views:
            return self.block.views[operand]
        for block in self.block.walk_ancestors():
            if operand in block.views:
                return block.views[operand]
        if operand.value is not None:
            block.views[operand] = self.add_constant(operand.value)
            return block.views[operand]
        assert operand.tracked_values is not None, operand
        # Integers in registers are stored to memory only if a kernel reads them.
        view = self.block.views[operand] = create_view(operand.dtype, operand.shape, operand.name)
        self.append_action(Store(list(operand.tracked_values), view, writes=[view.buffer], defines=[view.buffer]))
        return view

    def get_dense_view(self, operand: Operand) -> View:
        """Return a dense view of `operand`, emitting a copy only if its view is strided."""
        view = self.get_view(operand)
        if view.is_dense:
            return View(view.buffer, view.offset, view.dtype, view.shape, compute_dense_strides(view.shape))
        for block in self.block.walk_ancestors():
            if operand in block.dense_views:
                return block.dense_views[operand]
        # The copy of a loop-invariant operand is hoisted out of the loop.
        hoist_block = next(
            block for block in self.block.walk_ancestors() if operand in block.views or not block.is_loop
        )
        copy = hoist_block.dense_views[operand] = create_view(view.dtype, view.shape, operand.name)
        hoist_block.actions.append(make_copy_action(view, copy, self.operation.name, defines=True))
        return copy

    def get_reshaped_view(self, operand: Operand, shape: Shape, *, unit_stride: bool = False) -> View:
        """Return `operand` in `shape`, copying if necessary. With `unit_stride`, the last axis is contiguous."""
        view = self.get_view(operand).try_reshape(shape)
        if view is None or (unit_stride and shape[-1] != 1 and view.strides[-1] != 1):
            view = self.get_dense_view(operand).try_reshape(shape)
        assert view is not None
        return view

    def allocate_result(self, operand: Operand) -> View:
        """Allocate a dense buffer for the output `operand`, and bind it."""
        view = self.block.views[operand] = self.allocate_temporary(operand.dtype, operand.shape, operand.name)
        return view

    def bind_view(self, operand: Operand, view: View) -> None:
        """Make `view` the storage of `operand`, without a copy."""
        self.block.views[operand] = view

    def allocate_temporary(self, dtype: Any, shape: Shape, name: str = "") -> View:
        """Allocate a dense buffer that this operation's calls may write."""
        view = create_view(np.dtype(dtype), shape, name or self.operation.name)
        self._writable_buffers.add(view.buffer)
        self._unwritten_buffers.add(view.buffer)
        return view

    def allocate_scratch(self, nbytes: Dim) -> View:
        return self.allocate_temporary(np.uint8, (nbytes,), f"{self.operation.name} scratch".lstrip())

    def store_constant(self, array: np.ndarray) -> np.ndarray:
        """Return an array that equals `array`, and that the program uses without another copy if it is large."""
        if array.nbytes < MIN_LARGE_CONSTANT_BYTES:
            return array
        *_, outermost = self.block.walk_ancestors()
        return outermost.constants.add(array) if outermost.constants else array

    def add_constant(self, array: np.ndarray) -> View:
        """Return a dense, aligned view of `array`. The plans of one runtime share equal constants."""
        buffer = Buffer(array.nbytes, kind=BufferKind.CONSTANT, data=self.store_constant(array))
        return View.from_buffer(buffer, array.dtype, array.shape)

    def emit_copy(self, source: View, target: View) -> None:
        """Copy between views of one shape. Coalescing elides the copy if the views can share an address."""
        self.append_action(
            make_copy_action(source, target, self.operation.name, defines=bool(self.mark_defined([target.buffer])))
        )

    def emit_call(
        self,
        kernel: str,
        *,
        work: Dim | None = None,
        in_place: Sequence[tuple[View, View]] = (),
        trailing: Sequence[Any] = (),
        **fields: Any,
    ) -> None:
        """Call `kernel` with the `fields` of its argument struct. `trailing` has the 8-byte values that follow it.

        The kernel may write this operation's results and temporaries, and reads the rest. `in_place` pairs an input
        with an output that may have the same address.
        """
        arguments = [*pack_arguments(kernel, fields), *trailing]
        for index in find_unresolved_indexes(arguments):
            arguments[index] = self._resolve_pointer(arguments[index])
        self.append_call(Call, kernel, arguments, work, in_place)

    def append_call(
        self,
        create_call: Callable[..., Call],
        kernel: str,
        arguments: list[Any],
        work: Dim | None,
        in_place: Sequence[tuple[View, View]] = (),
    ) -> None:
        """Append a call, which `create_call` makes from a Call's fields. It accesses each Address in `arguments`."""
        unresolved = map(arguments.__getitem__, find_unresolved_indexes(arguments))
        buffers = list({argument.buffer: None for argument in unresolved if type(argument) is Address})
        defined = self.mark_defined(buffers)
        operands = (*self.operation.inputs, *self.operation.outputs)
        call = create_call(
            kernel,
            arguments,
            max((x.size for x in operands), key=lambda size: dims.get_bounds(size)[1], default=0)
            if work is None
            else work,
            sum([x.nbytes for x in operands if dims.is_static(x.shape)]),
            {(source.buffer, target.buffer): source.offset - target.offset for source, target in in_place},
            reads=[buffer for buffer in buffers if buffer not in defined],
            writes=[buffer for buffer in buffers if buffer in self._writable_buffers],
            defines=defined,
            label=label_operation(self.operation),
        )
        self.append_action(call)

    def append_action(self, action: Action) -> None:
        action.name = self.operation.name
        self.block.actions.append(action)

    def mark_defined(self, buffers: list[Buffer]) -> list[Buffer]:
        """Mark `buffers` as written, and return those for which this is the first write."""
        newly_defined = [buffer for buffer in buffers if buffer in self._unwritten_buffers]
        self._unwritten_buffers.difference_update(newly_defined)
        return newly_defined

    def _resolve_pointer(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = self.add_constant(value)
        return Address(value.buffer, value.offset) if isinstance(value, View) else value


def create_view(dtype: np.dtype[Any], shape: Shape, name: str = "") -> View:
    return View.from_buffer(Buffer(dims.product((dtype.itemsize, *shape)), name), dtype, shape)


def make_copy_action(source: View, target: View, name: str, *, defines: bool) -> Copy:
    written = [target.buffer]
    return Copy(source, target, name=name, reads=[source.buffer], writes=written, defines=written * defines)


type KernelSelector = Callable[[LoweringContext], object]
"""Appends the actions that compute the context's operation, or returns DECLINED."""

DECLINED = object()
"""A selector that returns this has requested no buffer, and leaves the operation to the next selector."""
