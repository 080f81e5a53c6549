"""Resource limits on models and executions. Assign to a field of `nnrt.limits` to change it for the process."""

from dataclasses import dataclass


@dataclass(slots=True)
class Limits:
    """The process-wide resource limits. `nnrt.limits` is the only instance."""

    rank: int = 16
    """The maximum rank of a tensor."""
    nesting: int = 48
    """The maximum nesting depth of control flow and function calls."""
    operations: int = 1_000_000
    """The maximum number of operations in a model, both as read and as lowered."""
    memory_bytes: int = 16 << 30
    """The maximum size in bytes of one tensor, of the temporaries of one execution, and of its outputs."""
    step_work: int = 1 << 43
    """The maximum number of arithmetic operations in one kernel call."""


limits = Limits()
