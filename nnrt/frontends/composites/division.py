"""Checks integer divisors, for the formats in which division by zero is an error. The core operations return 0."""

from nnrt import ops
from nnrt.graph import Operand, dims
from nnrt.ir.builder import require
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor

_MESSAGE = "integer division by zero: input 1 contains a zero"
_MOVEMENT_KINDS = frozenset(("broadcast", "reshape", "slice", "take", "transpose"))


def require_nonzero_divisor(divisor: Tensor) -> None:
    """Make execution fail if `divisor` contains a zero. A zero that is known while planning is a ModelError.

    Constants and provably nonzero values need no check, and shape arithmetic is checked in registers.
    """
    if divisor.tracked_values is not None:
        for value in divisor.tracked_values:
            require(dims.negate(dims.equal(value, 0)), _MESSAGE)
    elif not _is_provably_nonzero(divisor):
        require(to_dim(ops.all(divisor != 0)), _MESSAGE)


def _is_provably_nonzero(x: Operand) -> bool:
    while x.value is None and x.producer and x.producer.kind in _MOVEMENT_KINDS:
        x = x.producer.inputs[0]
    return _is_provably_positive(x) if x.value is None else bool(x.value.all())


def _is_provably_positive(x: Operand, max_depth: int = 4) -> bool:
    """Recognize a clamp to a positive lower bound, such as `Max(count, 1)` or `Clip(count, 1, limit)`."""
    if x.value is not None:
        return bool((x.value > 0).all())
    if not max_depth or x.producer is None or x.producer.kind not in ("maximum", "minimum"):
        return False
    combine = any if x.producer.kind == "maximum" else all
    return combine(_is_provably_positive(operand, max_depth - 1) for operand in x.producer.inputs)
