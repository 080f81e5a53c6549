"""Program: the contract between the planner and the executor. It is immutable and position-independent."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from nnrt.errors import escape_unprintable, format_message


class StepTensor(NamedTuple):
    """An input or an output of a callback that has a runner."""

    callback: int
    position: int


class TensorBinding(Struct, frozen=True):
    """A dense tensor that passes between a program and Python. A register is an index into the bytecode."""

    dtype: np.dtype[Any]
    address_register: int
    """The register that holds its address."""
    size_registers: tuple[int, ...]
    """The register of each size. Input sizes that share a register must be equal."""
    sizes: tuple[int | None, ...]
    """None where a size is symbolic."""
    dynamic_buffer: int = -1
    """The first register of the dynamic buffer that holds it, or -1."""
    value: bytes | None = None
    """The bytes that an input must equal, if the plan is specialized on its value."""
    callback_sized_axes: tuple[int, ...] = ()
    """The axes whose size a callback determines."""
    empty_axes: tuple[int, ...] = ()
    """The axes of an input whose symbolic size may be 0. Any other is at least 1."""
    step_tensors: tuple[StepTensor, ...] = ()
    """The tensors of native steps that a program's input or output is, if nothing else accesses its bytes."""


class DebugInfo(Struct, frozen=True):
    """The origin of an instruction, for errors and profiles."""

    name: str
    """The user's node."""
    text: str = ""
    """A call's kernel, or a check's message."""
    registers: tuple[int, ...] = ()
    """The registers whose values fill that message."""
    traffic: int = 0
    """The bytes that a call reads and writes, or 0 if they are not static."""
    operator: str = ""
    """A call's operator, and the element type and shape of its output, as in `KernelCall`."""
    dtype: str = ""
    shape: str = ""

    def format_error(self, message: str, values: Sequence[object] = ()) -> str:
        message = format_message(message, values)
        return escape_unprintable(f"{self.name}: {message}" if self.name else message)


class Callback(Struct, frozen=True):
    """A call from the program to a device or a Python extension."""

    debug_info: DebugInfo
    function: Callable[[list[np.ndarray]], Sequence[np.ndarray]]
    recover: Callable[[Exception, list[np.ndarray]], Sequence[np.ndarray]]
    """Returns the outputs after `function` has failed, or raises."""
    inputs: tuple[TensorBinding, ...]
    outputs: tuple[TensorBinding, ...]
    create_runner: Callable[..., Any] | None = None
    """Maps `inputs` and `outputs` to a StepRunner, which each frame then uses instead of `function`."""


class Program(Struct, frozen=True):
    """Bytecode, with the relocations that a frame applies to its own copy."""

    bytecode: np.ndarray
    """An int64 array: dynamic buffers (three registers each), other registers, then instructions from `entry`."""
    entry: int
    dynamic_buffer_count: int
    arena_bytes: int
    arena_relocations: np.ndarray
    """The positions in the bytecode that hold an offset into the arena."""
    register_relocations: np.ndarray
    """The positions that hold the offset of a register."""
    constant_relocations: np.ndarray
    """Rows of a position and the index of the constant into which it holds an offset."""
    calls: np.ndarray
    """Rows of a CALL's position and its index in `kernels`."""
    kernels: tuple[str, ...]
    constants: tuple[np.ndarray, ...]
    debug_info: tuple[DebugInfo, ...]
    callbacks: tuple[Callback, ...]
    inputs: tuple[TensorBinding | None, ...]
    """The model's inputs, None where omitted, then its variables."""
    outputs: tuple[TensorBinding, ...]
    """The model's outputs, then the new values of `updated_variables`."""
    updated_variables: tuple[int, ...]
    owners: tuple[object, ...] = ()
    """References that keep extensions' native functions alive. Their addresses are the only absolute ones."""
