"""Finds a loop's induction variables: integer registers that change by a constant step in each iteration."""

from msgspec import Struct

from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.scalars import is_scalar_integer


class InductionVariable(Struct, frozen=True):
    carry: Operand
    first: Dim
    step: int


def find_induction_variables(loop: Operation) -> dict[dims.Symbol, InductionVariable]:
    """Return the induction variables of `loop`, keyed by the symbol of each one's value in the body."""
    (body,) = loop.subgraphs
    induction_variables = {}
    for initial, carry, next_value in zip(loop.inputs[1:], body.inputs, body.outputs[1:], strict=True):
        symbol = dims.as_symbol(carry.get_scalar()) if is_scalar_integer(carry) else None
        if symbol and isinstance(step := next_value.get_scalar() - symbol.dim, int):
            induction_variables[symbol] = InductionVariable(carry, initial.get_scalar(), step)
    return induction_variables
