"""CudaProgram: the contract between the CUDA planner and its runtime. It holds no address and no handle."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnrt.backend.buffers import Buffer
from nnrt.devices.cuda.calls import LibraryCall
from nnrt.graph import Dim, dims
from nnrt.planner.plan import KernelCall


@dataclass(eq=False)
class Region:
    """One allocation. A region of symbolic size has a fixed capacity in each launch, and grows between launches."""

    is_host: bool = False
    """Whether it is page-locked host memory, which kernels read or write over the bus."""
    sizes: list[Dim] = field(default_factory=list)
    """The bytes that each of its users needs."""
    data: np.ndarray | None = None
    """The value of a constant."""


SHARED_ARENA = Region()
"""The shared memory of a block, which the kernel declares."""


class Location(NamedTuple):
    region: Region
    offset: int


class Capacity(NamedTuple):
    """A kernel parameter: the size of `region` in bytes."""

    region: Region


@dataclass(eq=False)
class Conditional:
    """An IF or WHILE node. As a kernel parameter, it is the handle through which that kernel sets its condition."""

    is_loop: bool
    blocks: list[list[Node]] = field(default_factory=list)


type Parameter = Location | Capacity | Conditional | int


class KernelLaunch(NamedTuple):
    name: str
    parameters: list[Parameter]
    """They follow the address of the state."""
    block_count: int
    is_cooperative: bool
    """Whether it has grid barriers, so that all of its blocks must be resident at once."""


class LibraryLaunch(NamedTuple):
    call: LibraryCall
    preconditions: tuple[Dim, ...]
    """The host-known checks that precede it. A library kernel runs even after one fails, so it is then left out."""


type Node = KernelLaunch | LibraryLaunch | Conditional


class FailureKind(enum.Enum):
    INVALID_VALUE = enum.auto()
    LOOP_TIMEOUT = enum.auto()
    STOPPED = enum.auto()
    REGION_TOO_SMALL = enum.auto()
    """Its value is the size that is needed."""


class Failure(NamedTuple):
    """A reason for which kernels end a step. They report its index, and the values for `message`."""

    kind: FailureKind
    node_name: str = ""
    message: str = ""
    region: Region | None = None
    size: Dim = 0


class Transfer(NamedTuple):
    """An input or an output of the step, in host memory. An input that the step modifies is in device memory."""

    region: Region
    size_index: int
    """The index of its first size in the header."""


@dataclass(eq=False)
class CudaProgram:
    source: str
    nodes: list[Node]
    locations: dict[Buffer, Location]
    header: Region
    """A `Header`, and then the sizes of the inputs and of the outputs, as int64."""
    inputs: list[Transfer]
    outputs: list[Transfer]
    input_symbols: dict[dims.Symbol, int]
    """The index in the header of each symbolic input size."""
    has_sized_library_calls: bool
    """Whether its library calls depend on `input_symbols`, so that each set of sizes needs its own graph."""
    symbol_count: int
    failures: list[Failure]
    calls: list[KernelCall]
    """The steps of its kernels, for plans."""
