"""Plan: the public description of a program, as a flat list of steps and the memory layout of its temporaries.

A plan holds only strings and integers, so the plan cache can store it. The executor never reads it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


class KernelCall(NamedTuple):
    """One call of a kernel, or one operation of a step that runs on another device."""

    kernel: str
    node: str
    """The name of the model's node. For fused nodes, the name of one of them, or their names joined by " + "."""
    operator: str = ""
    """The node's operator type and those fused with it, such as "Conv+Relu"."""
    dtype: str = ""
    """The element type of the first output."""
    shape: str = ""
    """The shape of that output in the kernel's layout, such as "[batch,7,7,64]". "?" is an unnamed run-time size."""


@dataclass
class Step:
    """A sequence of kernel calls on one device, or a control-flow instruction."""

    kind: str
    """"execution", "if", "while" or "goto"."""
    device: str | None = None
    """The device that runs an execution step."""
    calls: list[KernelCall] = field(default_factory=list)
    target: int | None = None
    """The index of the step that a GOTO jumps to, or that an IF or a WHILE jumps to if its condition is false."""
    name: str = ""

    def __str__(self) -> str:
        from nnrt.planner.plan_text import format_step  # A cached start does not need it.

        return format_step(self)


class Extent(NamedTuple):
    """A range of bytes in the arena."""

    offset: int
    size: int


@dataclass
class Plan:
    """The steps and the memory layout for one variant of a model's inputs. `str(plan)` fits the terminal's width."""

    steps: list[Step]
    offsets: dict[str, Extent]
    """The arena range of each statically sized temporary, by name."""
    lifetimes: dict[str, tuple[int, int]]
    """The live interval of each of those temporaries: the indexes of its first and last action."""
    arena_bytes: int
    peak_live_bytes: int
    """The maximum number of arena bytes that are live at the same time."""
    growing: dict[str, int]
    """The dynamic buffer index of each temporary that is sized at run time, or that a loop swaps."""
    reasons: dict[str, str]
    """For each node that was not assigned to a preferred device, the reason."""

    def __str__(self) -> str:
        from nnrt.planner.plan_text import format_plan  # A cached start does not need it.

        return format_plan(self)
