"""KernelWriter: writes one kernel from a sequence of actions, which may have branches and loops.

Every thread computes the symbols in its own registers, so control flow is uniform. They pass between kernels through
the step's state in device memory.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nnrt.backend import actions as act
from nnrt.backend.buffers import Address, Buffer, View
from nnrt.devices.cuda.calls import GeneratedCall
from nnrt.devices.cuda.codegen.barriers import BarrierPlanner, Scope, is_repeated
from nnrt.devices.cuda.codegen.prelude import MAX_ERROR_VALUES
from nnrt.devices.cuda.codegen.source_writer import SourceWriter, get_storage_type
from nnrt.devices.cuda.program import (
    SHARED_ARENA,
    Capacity,
    Conditional,
    Failure,
    FailureKind,
    Location,
    Parameter,
    Region,
)
from nnrt.graph import Dim, dims

_MAX_ELEMENT_COUNT = 1 << 46  # As in the executor.
_MIN_OUTLINED_CALLS = 3
_MAX_INLINED_CALLS = 64


class Assign(act.Action):
    """A parallel assignment: every value is computed before any symbol changes."""

    values: dict[dims.Symbol, Dim]


class StartTimer(act.Action):
    """Sets `deadline` to the GPU's clock plus `nanoseconds`."""

    deadline: dims.Symbol
    nanoseconds: int


class Poll(act.Action):
    """Ends the step if the host has asked for that, or if the clock has passed `deadline`."""

    deadline: Dim
    timeout: Failure


class SetCondition(act.Action):
    node: Conditional
    condition: Dim


@dataclass(eq=False)
class Module:
    """What the kernels of one step share."""

    locations: Mapping[Buffer, Location]
    functions: dict[str, str] = field(default_factory=dict)
    """The name of each distinct definition."""
    symbol_indexes: dict[dims.Symbol, int] = field(default_factory=dict)
    failures: dict[Failure, int] = field(default_factory=dict)
    next_poll: dims.Symbol = field(default_factory=dims.Symbol)
    can_abort: bool = False
    """Whether a kernel so far may return early, which makes the later ones unsafe to run."""

    def add_failure(self, failure: Failure) -> int:
        return self.failures.setdefault(failure, len(self.failures))


class KernelWriter(SourceWriter):
    def __init__(self, module: Module, is_cooperative: bool) -> None:
        super().__init__()
        self._module, self._scope = module, Scope.GRID if is_cooperative else Scope.BLOCK
        self._barriers: dict[act.Action, Scope] = {}
        self._symbol_names: dict[dims.Symbol, str] = {}
        self._assigned_symbols: dict[dims.Symbol, None] = {}
        self._has_control_flow = False
        self._call_counts: collections.Counter[str] = collections.Counter()
        self.parameters: dict[Parameter, str] = {}

    def write_definition(self, actions: list[act.Action]) -> str:
        """Return the kernel's parameter list and body."""
        planner, follows_abort = BarrierPlanner(self._module.locations, self._scope), self._module.can_abort
        planner.plan_barriers(actions)
        self._barriers, self._has_control_flow = planner.barriers, any(action.get_blocks() for action in actions)
        self._call_counts.update(
            call.function.definition
            for call, _ in act.walk_actions(actions)
            if isinstance(call, GeneratedCall) and call.function.block_count > 1
        )
        self._write_actions(actions)
        indexes = self._module.symbol_indexes
        slots = {symbol: f"state->symbols[{indexes.setdefault(symbol, len(indexes))}]" for symbol in self._symbol_names}
        if self._assigned_symbols:
            self._write_barrier(self._scope)  # Every thread has read the previous values.
            for symbol in self._assigned_symbols:
                self.emit(f"if (is_leader) {slots[symbol]} = {self._symbol_names[symbol]};")
        types = {Location: "char*", Capacity: "i64", Conditional: "u64", int: "i64"}
        parameters = "".join(f", {types[type(parameter)]} {name}" for parameter, name in self.parameters.items())
        handles = [name for parameter, name in self.parameters.items() if isinstance(parameter, Conditional)]
        prologue = [
            "const bool is_leader = blockIdx.x == 0 && threadIdx.x == 0;",
            *(f"i64 {name} = {slots[symbol]};" for symbol, name in self._symbol_names.items()),
            # An early return must leave a WHILE node's condition false.
            *(f"if (is_leader) cudaGraphSetConditional({handle}, 0);" for handle in handles),
            *["if (__syncthreads_or(threadIdx.x == 0 && has_failed(state))) return;"] * follows_abort,
        ]
        return "\n".join([f"(State* state{parameters}) {{", *(f"  {line}" for line in prologue), *self.lines, "}"])

    @property
    def _is_large(self) -> bool:
        """Whether inlining would take the compiler minutes."""
        return self._call_counts.total() > _MAX_INLINED_CALLS

    def get_symbol_name(self, symbol: dims.Symbol) -> str:
        return self._symbol_names.setdefault(symbol, f"s{len(self._symbol_names)}")

    def _get_parameter(self, parameter: Parameter) -> str:
        # A Location and a Capacity have different lengths, so they never compare equal.
        return self.parameters.setdefault(parameter, f"a{len(self.parameters)}")

    def _format_failure(self, failure: Failure) -> str:
        """As a parameter, the index lets the kernels of repeated layers share a definition."""
        index = self._module.add_failure(failure)
        return str(index) if self._has_control_flow else self._get_parameter(index)

    def _format_address(self, address: Address) -> str:
        region, offset = self._module.locations[address.buffer]
        if region is SHARED_ARENA:
            return f"(shared_arena + {self.format_dim(offset + address.offset)})"
        if isinstance(address.offset, int):  # Kernels that differ only in their addresses then have one definition.
            return self._get_parameter(Location(region, offset + address.offset))
        return f"({self._get_parameter(Location(region, offset))} + {self.format_dim(address.offset)})"

    def _format_elements(self, view: View) -> str:
        return f"(({get_storage_type(view.dtype)}*){self._format_address(Address(view.buffer, view.offset))})"

    def _assign_symbol(self, symbol: dims.Symbol, value: str) -> None:
        self._assigned_symbols[symbol] = None
        self.emit(f"{self.get_symbol_name(symbol)} = {value};")

    def _write_barrier(self, scope: Scope) -> None:
        if scope:
            callee = "call_outlined<synchronize_grid>" if self._is_large else "synchronize_grid"
            self.emit(f"if ({callee}(state)) return;" if scope is Scope.GRID else "__syncthreads();")

    def _write_requirement(self, condition: str, failure: Failure, values: Sequence[Dim] = ()) -> None:
        if self.find_cached(("required", condition)):
            return
        self.cache_value(("required", condition), True)
        self._module.can_abort = True
        with self.open_block(f"if (!({condition}))"):
            arguments = "".join(f", (i64){self.format_dim(value)}" for value in values[:MAX_ERROR_VALUES])
            self.emit(f"if (threadIdx.x == 0) fail(state, {self._format_failure(failure)}{arguments});")
            self.emit("return;")

    def _write_actions(self, actions: Sequence[act.Action]) -> None:
        for action in actions:
            self._write_barrier(self._barriers.get(action, Scope.NONE))
            for region, size in list_reservations(action, self._module.locations):
                if isinstance(size, dims.Expr):
                    condition = f"(u64){self.format_dim(size)} <= (u64){self._get_parameter(Capacity(region))}"
                    failure = Failure(FailureKind.REGION_TOO_SMALL, action.name, region=region, size=size)
                    self._write_requirement(condition, failure, [size])
            self._write_action(action)

    @functools.singledispatchmethod
    def _write_action(self, action: act.Action) -> None:
        assert type(action) is act.Action, action

    @_write_action.register
    def _write_call(self, action: GeneratedCall) -> None:
        function, functions = action.function, self._module.functions
        name = functions.setdefault(function.definition, f"{action.kernel}_{len(functions)}")
        is_aligned = all(
            (self._module.locations[address.buffer].offset + address.offset) % alignment == 0
            for address, alignment in function.vector_alignments
        )
        failure = Failure(FailureKind.INVALID_VALUE, action.name, "index {} is out of range for size {}")
        arguments = [
            f"state, {self._format_failure(failure) if function.checks_indices else 0}",
            "blockIdx.x, gridDim.x" if function.block_count > 1 else "0, 1",
            *(f"Pointer{{{self._format_address(address)}}}" for address in function.addresses),
            *map(self.get_symbol_name, function.symbols),
        ]
        callee = f"{name}<{int(is_aligned)}>"
        if self._call_counts[function.definition] >= _MIN_OUTLINED_CALLS or self._is_large:
            callee = f"call_outlined<{callee}>"
        is_first_block_only = function.block_count == 1 and not is_repeated(action, self._module.locations)
        guard = "if (blockIdx.x == 0) " * (self._scope is Scope.GRID and is_first_block_only)
        self.emit(f"{guard}{callee}({', '.join(arguments)});")

    @_write_action.register
    def _write_load(self, action: act.Load) -> None:
        elements = self._format_elements(action.source)
        for index, symbol in enumerate(action.symbols):
            self._assign_symbol(symbol, f"{elements}[{index}]")

    @_write_action.register
    def _write_store(self, action: act.Store) -> None:
        condition = "threadIdx.x == 0" if is_repeated(action, self._module.locations) else "is_leader"
        for index, value in enumerate(action.values):
            self.emit(f"if ({condition}) {self._format_elements(action.target)}[{index}] = {self.format_dim(value)};")

    @_write_action.register
    def _write_check(self, action: act.CheckAction) -> None:
        condition, message, values = action.check
        self._write_requirement(
            self.format_dim(condition), Failure(FailureKind.INVALID_VALUE, action.name, message), values
        )

    @_write_action.register
    def _write_size_check(self, action: act.SizeCheckAction) -> None:
        sizes = [self.format_dim(size) for size in action.shape]
        product = " * ".join(f"fmax((double){size}, 1.0)" for size in sizes)
        condition = " && ".join(
            [*(f"(u64){size} <= {dims.MAX_SIZE}" for size in sizes), f"{product} < {_MAX_ELEMENT_COUNT}"]
        )
        message = f"a tensor of shape ({', '.join(['{}'] * len(sizes))}) is too large: see nnrt.limits.memory_bytes"
        self._write_requirement(condition, Failure(FailureKind.INVALID_VALUE, action.name, message), action.shape)

    @_write_action.register
    def _write_assignment(self, action: Assign) -> None:
        values = {symbol: self.declare_variable("const i64", self.format_dim(x)) for symbol, x in action.values.items()}
        for symbol, value in values.items():
            self._assign_symbol(symbol, value)
        self.clear_cache()

    @_write_action.register
    def _write_timer_start(self, action: StartTimer) -> None:
        self._assign_symbol(action.deadline, f"read_clock() + {action.nanoseconds}")

    @_write_action.register
    def _write_poll(self, action: Poll) -> None:
        module = self._module
        module.can_abort, self._assigned_symbols[module.next_poll] = True, None
        failures = ", ".join(str(module.add_failure(x)) for x in (Failure(FailureKind.STOPPED), action.timeout))
        arguments = f"{self.get_symbol_name(module.next_poll)}, {self.format_dim(action.deadline)}, {failures}"
        self.emit(f"if (__syncthreads_or(is_leader && poll_interrupts(state, {arguments}))) return;")

    @_write_action.register
    def _write_condition(self, action: SetCondition) -> None:
        handle, condition = self._get_parameter(action.node), self.format_dim(action.condition)
        self.emit(f"if (is_leader && {condition}) cudaGraphSetConditional({handle}, 1);")

    @_write_action.register
    def _write_branch(self, action: act.Branch) -> None:
        for header, actions in zip(
            (f"if ({self.format_dim(action.condition)})", "else"), action.get_blocks(), strict=True
        ):
            with self.open_block(header):
                self._write_actions(actions)

    @_write_action.register
    def _write_loop(self, action: act.Loop) -> None:
        with self.open_block(f"while ({self.format_dim(action.continue_condition)})"):
            self._write_actions(action.body)
            # The other blocks learn of a failure only at a grid barrier.
            if self._scope is Scope.GRID and Scope.GRID not in map(self._barriers.get, action.body):
                self._write_barrier(Scope.GRID)


def list_reservations(action: act.Action, locations: Mapping[Buffer, Location]) -> list[tuple[Region, Dim]]:
    """Return the region of each buffer that `action` defines, with the capacity that this needs."""
    return [
        (locations[buffer].region, locations[buffer].offset + action.sizes.get(buffer, buffer.size))
        for buffer in action.defines
    ]
