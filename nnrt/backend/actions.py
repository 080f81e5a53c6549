"""The schedule IR: actions in program order, with structured control flow and buffers that have no offsets yet."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field

from nnrt._core import FloatMode
from nnrt.backend.buffers import Buffer, View
from nnrt.backend.call_labels import CallLabel, label_tensor
from nnrt.graph import Dim, Operation, RuntimeCheck, Shape
from nnrt.graph.dims import Symbol


class Action(Struct, eq=False, kw_only=True):
    """A unit of the schedule. The base class emits no instruction, and only defines buffers or keeps them live."""

    name: str = ""
    """The name of the source node, for errors and profiles."""
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    defines: list[Buffer] = field(default_factory=list)
    """The buffers whose previous contents are dead. Their live ranges start here."""
    sizes: dict[Buffer, Dim] = field(default_factory=dict)
    """The byte size of a defined buffer, if its `size` depends on symbols that are assigned later."""

    def get_blocks(self) -> list[list[Action]]:
        return []


class SymbolRegister(Struct, frozen=True):
    """A kernel argument: the address of the register to which the kernel writes the value of `symbol`."""

    symbol: Symbol


class Call(Action):
    """A kernel call."""

    kernel: str
    arguments: list[Any]
    """The packed 8-byte values: dimensions, floats, addresses and registers."""
    work: Dim
    """The estimated arithmetic operation count. It paces the executor's interrupt polls, and profiles report it."""
    traffic: Dim = 0
    """Bytes read and written."""
    in_place: dict[tuple[Buffer, Buffer], Dim] = field(default_factory=dict)
    """Each (read, written) pair that may alias, with the byte offset of the written buffer in the read buffer."""
    float_mode: FloatMode = FloatMode.ANY
    """Whether subnormals must be preserved or flushed to zero."""
    label: CallLabel = field(default_factory=CallLabel)


class Copy(Action):
    """A copy between two views of one shape."""

    source: View
    target: View
    is_elided: bool = False
    """Whether `source` and `target` have the same address, so that no instruction is emitted."""
    is_swap: bool = False
    """Whether the two dynamic buffers swap their allocations instead of copying."""

    @property
    def label(self) -> CallLabel:
        return label_tensor(self.name, "copy", self.target)


class Load(Action):
    """Loads the elements of `source` into the registers of `symbols`."""

    symbols: list[Symbol]
    source: View


class Store(Action):
    """Stores `values` from registers to the elements of `target`."""

    values: list[Dim]
    target: View


class CheckAction(Action):
    """Fails the execution if the condition of `check` is false."""

    check: RuntimeCheck


class SizeCheckAction(Action):
    """Fails if the element count of `shape` is too large. Afterwards no product of its sizes can overflow."""

    shape: Shape


class CallbackAction(Action):
    """A call to a Python function or to a delegate device."""

    operation: Operation
    inputs: list[View]
    outputs: list[View]


class Branch(Action):
    """Runs one of two blocks."""

    condition: Dim
    if_true: list[Action]
    if_false: list[Action]
    phis: dict[Symbol, tuple[Dim, Dim]]
    """The phi nodes: each symbol that the branch defines, with its (if_true, if_false) values."""

    def get_blocks(self) -> list[list[Action]]:
        return [self.if_true, self.if_false]


class CarriedRegister(Struct, frozen=True):
    """A loop-carried register: its symbols in the body and after the loop, and its initial and back-edge values."""

    body_symbol: Symbol
    result_symbol: Symbol | None
    initial: Dim
    next: Dim


class Loop(Action):
    """Runs `body` if `entry_condition` holds, and again while `continue_condition` holds."""

    entry_condition: Dim
    continue_condition: Dim
    body: list[Action]
    carried_registers: list[CarriedRegister]
    has_timeout: bool
    """Whether `loop_timeout` applies, as it does to the model's own loops and not to those that nnrt generates."""

    def get_blocks(self) -> list[list[Action]]:
        return [self.body]


class Schedule(Struct, eq=False):
    """A graph's actions, and the views of its inputs and outputs."""

    actions: list[Action]
    inputs: list[View]
    outputs: list[View]
    owners: tuple[object, ...]


def walk_actions(actions: list[Action], loop_depth: int = 0) -> Iterator[tuple[Action, int]]:
    """Yield every action in program order, with its loop nesting depth."""
    for action in actions:
        yield action, loop_depth
        for block in action.get_blocks():
            yield from walk_actions(block, loop_depth + isinstance(action, Loop))
