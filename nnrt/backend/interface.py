"""Backend: the planner's interface to a device for which it schedules kernels and plans memory."""

import abc
from collections.abc import Sequence

from msgspec import Struct

from nnrt.backend.argument_packing import Fields
from nnrt.backend.buffers import View
from nnrt.backend.lowering_context import KernelSelector
from nnrt.graph import Subgraph
from nnrt.passes import Pipeline


class MemorySpace(Struct, frozen=True):
    """The memory that holds a backend's temporaries."""

    alignment: int
    """The alignment of every arena offset, in bytes."""


class Backend(abc.ABC):
    name: str
    """The device name that plans show."""
    memory_space: MemorySpace
    passes: Pipeline
    """The passes that run after partitioning. They leave only operations that the kernel selector accepts."""
    optional_algorithms: Sequence[str] = ()
    """The names, besides those of passes and rules, that NNRT_SKIP accepts."""

    @abc.abstractmethod
    def create_kernel_selector(self, graph: Subgraph) -> KernelSelector:
        """Return the function that appends the actions for each operation of `graph`, or raises UnsupportedError."""


class HostBackend(Backend):
    """A backend whose kernels run inside the native program."""

    @abc.abstractmethod
    def select_copy_kernel(self, source: View, target: View) -> tuple[str, Fields]:
        """Return a kernel name and its arguments. The views have one shape and do not overlap."""
