"""Emits the Program of a schedule: its instructions, relocations, tensor bindings and debug records."""

import functools
from collections.abc import Callable, Sequence
from copy import replace
from typing import Any, ClassVar, NoReturn

import numpy as np

from nnrt._core import FloatMode, Opcode
from nnrt.backend import actions as act
from nnrt.backend.argument_packing import Fields, find_unresolved_indexes, pack_arguments
from nnrt.backend.buffers import Address, Buffer, BufferKind, View
from nnrt.backend.call_labels import CallLabel, label_operation
from nnrt.errors import Error, ExecutionError, UnsupportedError
from nnrt.executor.memory import ConstantWriter
from nnrt.executor.program import Callback, DebugInfo, Program, TensorBinding
from nnrt.graph import Dim, dims
from nnrt.ir.attributes import CallbackAttributes
from nnrt.limits import limits
from nnrt.planner.codegen.assembler import ARENA, Assembler, InlineRegister, Register, Token
from nnrt.planner.memory.offsets import OffsetMap

CopyKernelSelector = Callable[[View, View], tuple[str, Fields]]
"""Returns the name and arguments of the kernel that copies one view to another."""

_NO_LABEL = CallLabel()


class Emitter:
    def __init__(self, offsets: OffsetMap, select_copy_kernel: CopyKernelSelector) -> None:
        self._offsets, self._select_copy_kernel = offsets, select_copy_kernel
        self._assembler = Assembler(offsets.slot_count)
        self._bases: dict[Buffer, Register] = {}
        self._constants: list[np.ndarray] = []
        self._kernels: dict[str, int] = {}
        self._calls: list[tuple[Register, int]] = []
        self._debug_records: list[tuple[DebugInfo, list[Register]]] = []
        self._callback_factories: list[Callable[[], Callback]] = []
        self._timed_loop_depth = 0

    def emit_program(
        self,
        schedule: act.Schedule,
        constants: ConstantWriter,
        is_input_omitted: Sequence[bool],
        specialized_values: Sequence[bytes | None],
        updated_variables: Sequence[int],
    ) -> Program:
        """Emit the program. `is_input_omitted` is per model input, and `specialized_values` per schedule input."""
        for view in (*schedule.inputs, *schedule.outputs):
            if view.buffer.kind is not BufferKind.TEMPORARY:
                self._bases[view.buffer] = self._assembler.create_register()
        for symbol in dims.find_symbols([view.shape for view in schedule.inputs]):
            self._assembler.define_symbol(symbol)
        self._emit_actions(schedule.actions)
        inputs, outputs = (
            [self._emit_binding(view) for view in views] for views in (schedule.inputs, schedule.outputs)
        )
        self._assembler.emit(Opcode.RETURN)
        encoded, entry, registers = self._assembler.assemble()
        input_bindings = (
            replace(create_binding(), value=value)
            for create_binding, value in zip(inputs, specialized_values, strict=True)
        )
        return Program(
            bytecode=np.array(encoded, np.int64),
            entry=entry,
            dynamic_buffer_count=self._offsets.slot_count,
            arena_bytes=self._offsets.arena_bytes,
            arena_relocations=np.array([register.index for register in registers if register.base == ARENA], np.int64),
            register_relocations=np.array([register.index for register in registers if register.points_to], np.int64),
            constant_relocations=_to_pair_array(
                [(register.index, register.base) for register in registers if isinstance(register.base, int)]
            ),
            calls=_to_pair_array([(label.index, kernel) for label, kernel in self._calls]),
            kernels=tuple(self._kernels),
            constants=tuple(constants.finish(self._constants)),
            debug_info=tuple(
                replace(debug_info, registers=_get_indexes(values)) if values else debug_info
                for debug_info, values in self._debug_records
            ),
            callbacks=tuple(create_callback() for create_callback in self._callback_factories),
            inputs=tuple(None if is_omitted else next(input_bindings) for is_omitted in is_input_omitted),
            outputs=tuple(create_binding() for create_binding in outputs),
            updated_variables=tuple(updated_variables),
            owners=schedule.owners,
        )

    def _emit_binding(self, view: View, output_dependent_axes: tuple[int, ...] = ()) -> Callable[[], TensorBinding]:
        """Emit the address and shape of `view`. Return a factory for its binding, to call after assembly."""
        address, shape = (
            self._emit_address(view.buffer, view.offset),
            [self._assembler.emit_dim(size) for size in view.shape],
        )
        return self._make_binding_factory(view, address, shape, output_dependent_axes)

    def _make_binding_factory(
        self, view: View, address: Register, shape: list[Register], output_dependent_axes: tuple[int, ...]
    ) -> Callable[[], TensorBinding]:
        placement = self._offsets.placements.get(view.buffer)
        slot = -1 if placement is None or placement.slot is None else 3 * placement.slot
        sizes = tuple(size if isinstance(size, int) else None for size in view.shape)
        return lambda: TensorBinding(
            view.dtype, address.index, _get_indexes(shape), sizes, slot, None, output_dependent_axes
        )

    def _add_debug_info(
        self, name: str, text: str = "", values: Sequence[Dim] = (), traffic: Dim = 0, label: CallLabel = _NO_LABEL
    ) -> int:
        registers = [self._assembler.emit_dim(value) for value in values]
        self._debug_records.append(
            (DebugInfo(name, text, (), traffic if isinstance(traffic, int) else 0, *label), registers)
        )
        return len(self._debug_records) - 1

    def _emit_address(self, buffer: Buffer, offset: Dim) -> Register:
        assembler = self._assembler
        if buffer.kind is BufferKind.CONSTANT and buffer not in self._bases:
            assert buffer.data is not None
            self._bases[buffer] = assembler.get_constant(0, len(self._constants))
            self._constants.append(buffer.data)
            buffer.data = None  # The program now holds the only reference.
        if buffer in self._bases:
            return assembler.emit_dim(offset, self._bases[buffer])
        placement = self._offsets.placements[buffer]
        offset += placement.offset
        if placement.slot is not None:
            return assembler.emit_local(
                Opcode.ADD, assembler.get_slot_register(placement.slot), assembler.emit_dim(offset)
            )
        return assembler.emit_dim(
            offset, self._bases[placement.output] if placement.output else assembler.get_constant(0, ARENA)
        )

    def _get_slot_register(self, buffer: Buffer) -> Register:
        slot = self._offsets.placements[buffer].slot
        assert slot is not None
        return self._assembler.get_slot_register(slot)

    def _emit_actions(self, actions: list[act.Action]) -> None:
        for action in actions:
            if not isinstance(action, act.CallbackAction) and not (isinstance(action, act.Copy) and action.is_swap):
                self._emit_reservations(action)
            if type(action) is not act.Action:
                self._action_emitters[type(action)](self, action)

    def _emit_reservations(self, action: act.Action) -> None:
        for buffer in action.defines:
            placement = self._offsets.placements[buffer]
            if placement.slot is None:
                continue
            size = action.sizes.get(buffer, buffer.size)
            if isinstance(action, act.Copy) and action.is_elided and action.source.nbytes == size:
                continue
            required_bytes = self._assembler.emit_dim(size + placement.offset)
            self._assembler.emit(
                Opcode.RESERVE,
                self._get_slot_register(buffer),
                required_bytes,
                placement.shares_slot,
                self._add_debug_info(action.name),
            )

    def _emit_call_action(self, action: act.Call) -> None:
        self._emit_call(action, action.kernel, action.arguments, action.work, action.traffic, action.float_mode)

    def _emit_call(
        self,
        action: act.Call | act.Copy,
        kernel: str,
        arguments: list[Any],
        work: Dim,
        traffic: Dim,
        float_mode: FloatMode = FloatMode.ANY,
    ) -> None:
        if dims.is_provably_true(work > limits.step_work):
            raise UnsupportedError(
                DebugInfo(action.name).format_error(
                    f"the arithmetic operation count would exceed nnrt.limits.step_work={limits.step_work}"
                )
            )
        tokens: list[Any] = [work, 0, float_mode, *arguments]
        for index in find_unresolved_indexes(tokens):
            tokens[index] = self._encode_argument(tokens[index])
        label = Register()
        self._calls.append((label, self._kernels.setdefault(kernel, len(self._kernels))))
        self._assembler.bind_label(label)
        debug_info = self._add_debug_info(action.name, kernel, traffic=traffic, label=action.label)
        self._assembler.emit(Opcode.CALL, 3 + len(tokens), debug_info, *tokens)

    def _encode_argument(self, value: Any) -> Token:
        if isinstance(value, int):
            return dims.wrap_to_bits(value, 64)  # type: ignore[return-value]
        if isinstance(value, act.SymbolRegister):
            return InlineRegister(Register(points_to=self._assembler.define_symbol(value.symbol)))
        if isinstance(value, Address):
            return self._assembler.encode_argument(self._emit_address(value.buffer, value.offset))
        return self._assembler.encode_argument(value if isinstance(value, float) else self._assembler.emit_dim(value))

    def _emit_copy(self, action: act.Copy) -> None:
        if action.is_swap:
            self._assembler.emit(
                Opcode.SWAP,
                self._get_slot_register(action.source.buffer),
                self._get_slot_register(action.target.buffer),
            )
        elif not action.is_elided and action.source.size != 0:
            kernel, fields = self._select_copy_kernel(action.source, action.target)
            arguments = pack_arguments(kernel, fields)
            self._emit_call(action, kernel, arguments, action.source.nbytes, 2 * action.source.nbytes)

    def _emit_element_addresses(self, view: View, count: int) -> list[Register]:
        return [self._emit_address(view.buffer, view.offset + index * view.dtype.itemsize) for index in range(count)]

    def _emit_load(self, action: act.Load) -> None:
        for symbol, address in zip(
            action.symbols, self._emit_element_addresses(action.source, len(action.symbols)), strict=True
        ):
            self._assembler.emit(
                Opcode.LOAD, self._assembler.define_symbol(symbol), address, action.source.dtype.itemsize
            )

    def _emit_store(self, action: act.Store) -> None:
        for value, address in zip(
            action.values, self._emit_element_addresses(action.target, len(action.values)), strict=True
        ):
            self._assembler.emit(Opcode.STORE, self._assembler.emit_dim(value), address, action.target.dtype.itemsize)

    def _emit_check(self, action: act.CheckAction) -> None:
        condition, message, values = action.check
        debug_info = self._add_debug_info(action.name, message, values)
        for part in dims.split_conjunction(condition):
            self._assembler.emit(Opcode.CHECK, self._assembler.emit_dim(part), debug_info)

    def _emit_size_check(self, action: act.SizeCheckAction) -> None:
        partial_product = self._assembler.emit_dim(
            dims.product(size or 1 for size in action.shape if isinstance(size, int))
        )
        for size in action.shape:
            if isinstance(size, dims.Expr):
                product = self._assembler.create_register()
                self._assembler.emit(
                    Opcode.MULTIPLY_SIZE,
                    product,
                    partial_product,
                    self._assembler.emit_dim(size),
                    self._add_debug_info(action.name),
                )
                partial_product = product

    def _emit_callback(self, action: act.CallbackAction) -> None:
        operation, assembler = action.operation, self._assembler
        inputs = [self._emit_binding(view) for view in action.inputs]
        dynamic_axes = [
            {
                index: assembler.define_symbol(symbol)
                for symbol, index in output.get_defined_symbols().items()
                if index < output.ndim
            }
            for output in operation.outputs
        ]
        shapes = [[assembler.emit_dim(size) for size in view.shape] for view in action.outputs]
        attributes = operation.get_attributes(CallbackAttributes)
        device = attributes.get("device")
        assembler.emit(
            Opcode.CALLBACK,
            len(self._callback_factories),
            self._add_debug_info(action.name, device or "python", label=label_operation(operation)),
        )
        self._emit_reservations(action)
        outputs = [
            self._make_binding_factory(view, self._emit_address(view.buffer, view.offset), shape, tuple(axes))
            for view, shape, axes in zip(action.outputs, shapes, dynamic_axes, strict=True)
        ]
        assembler.emit(Opcode.COPY_RESULTS, len(self._callback_factories), 0)
        debug_info = DebugInfo(f"device {device!r}, step {action.name!r}" if device else action.name)
        recover = attributes.get("recover") or functools.partial(_raise_callback_error, debug_info)
        function = attributes["function"]
        self._callback_factories.append(
            lambda: Callback(
                debug_info,
                function,
                recover,
                tuple(create_binding() for create_binding in inputs),
                tuple(create_binding() for create_binding in outputs),
                attributes.get("create_runner"),
            )
        )

    def _emit_branch(self, action: act.Branch) -> None:
        assembler, else_label, end_label = self._assembler, Register(), Register()
        condition = assembler.emit_dim(action.condition)
        phis = {assembler.define_symbol(symbol): values for symbol, values in action.phis.items()}
        branch_tokens = []
        for branch_index, actions in enumerate(action.get_blocks()):
            with assembler.open_block() as tokens:
                self._emit_actions(actions)
                assembler.emit_parallel_move(
                    [(register, assembler.emit_dim(values[branch_index])) for register, values in phis.items()]
                )
            branch_tokens.append(tokens)
        assembler.emit(Opcode.JUMP_UNLESS, condition, else_label, *branch_tokens[0], Opcode.JUMP, end_label)
        assembler.bind_label(else_label)
        assembler.emit(*branch_tokens[1])
        assembler.bind_label(end_label)

    def _emit_loop(self, action: act.Loop) -> None:
        assembler, header_label, end_label = self._assembler, Register(), Register()
        entry_condition, initial = (
            assembler.emit_dim(action.entry_condition),
            [assembler.emit_dim(carry.initial) for carry in action.carried_registers],
        )
        registers = [
            assembler.define_symbol(carry.body_symbol, assembler.depth + 1) for carry in action.carried_registers
        ]
        self._timed_loop_depth += action.has_timeout
        with assembler.open_block() as body:
            self._emit_actions(action.body)
            continue_condition = assembler.emit_dim(action.continue_condition)
            continue_condition = (
                assembler.emit_local(Opcode.MOVE, continue_condition)
                if continue_condition in registers
                else continue_condition
            )
            assembler.emit_parallel_move(
                [
                    (register, assembler.emit_dim(carry.next))
                    for register, carry in zip(registers, action.carried_registers, strict=True)
                ]
            )
        self._timed_loop_depth -= action.has_timeout
        assembler.emit_parallel_move(list(zip(registers, initial, strict=True)))
        # Only the outermost loop with a timeout is timed, since it has always run the longest.
        if is_timed := action.has_timeout and not self._timed_loop_depth:
            assembler.emit(Opcode.START_TIMER, self._add_debug_info(action.name))
        assembler.emit(Opcode.JUMP_UNLESS, entry_condition, end_label)
        assembler.bind_label(header_label)
        assembler.emit(*body, Opcode.REPEAT_IF, continue_condition, header_label)
        assembler.bind_label(end_label)
        if is_timed:
            assembler.emit(Opcode.STOP_TIMER)
        for register, carry in zip(registers, action.carried_registers, strict=True):
            register.depth = assembler.depth
            if carry.result_symbol:
                assembler.symbols[carry.result_symbol] = register

    _action_emitters: ClassVar[dict[type, Callable[[Emitter, Any], None]]] = {
        act.Call: _emit_call_action,
        act.Copy: _emit_copy,
        act.Load: _emit_load,
        act.Store: _emit_store,
        act.CheckAction: _emit_check,
        act.SizeCheckAction: _emit_size_check,
        act.CallbackAction: _emit_callback,
        act.Branch: _emit_branch,
        act.Loop: _emit_loop,
    }


def _raise_callback_error(debug_info: DebugInfo, error: Exception, _: list[np.ndarray]) -> NoReturn:
    if isinstance(error, Error):
        raise error
    raise ExecutionError(debug_info.format_error(f"{type(error).__name__}: {error}")) from error


def _get_indexes(registers: list[Register]) -> tuple[int, ...]:
    return tuple(register.index for register in registers)


def _to_pair_array(rows: list[Any]) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, 2)
