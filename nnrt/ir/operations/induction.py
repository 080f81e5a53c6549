"""Bounds on a loop's induction variables, derived from the number of iterations that its condition allows.

A bound that excludes overflow lets `i + 1` stay a polynomial. A loop assumes one while it traces its body, and these
functions prove it by induction on the iteration index.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from nnrt.graph import Dim, dims

_MAX_ITERATION_INDEX = 1 << 55  # More than a year at 1 ns for each iteration.
_MAX_CASE_DEPTH = 4


class Induction(NamedTuple):
    """An induction variable: its value in the first iteration, and the bounds of its step."""

    initial: Dim
    step_bounds: tuple[int, int]

    def compute_bound(self, direction: int, last_index: int) -> int:
        """Return the upper bound up to iteration `last_index` if `direction` is 1, or the lower bound if it is -1."""
        largest_step = max(0, *(step * direction for step in self.step_bounds))
        return direction * (dims.get_bounds(self.initial * direction)[1] + largest_step * last_index)


def compute_step_bounds(step: Dim, simplify: Callable[[Dim], Dim], depth: int = _MAX_CASE_DEPTH) -> tuple[int, int]:
    """Return the bounds of `simplify(step)`, by case analysis, so that `select(c, i + 1, i) - i` is from 0 to 1."""
    step = simplify(step)
    low, high = dims.get_bounds(step)
    for monomial, coefficient in dims.get_terms(step) if depth else ():
        atom = monomial[0] if len(monomial) == 1 else None
        if isinstance(atom, dims.Application) and atom.function in ("select", "minimum", "maximum"):
            cases = (step + coefficient * (case - atom.dim) for case in atom.arguments[-2:])
            lows, highs = zip(*(compute_step_bounds(case, simplify, depth - 1) for case in cases), strict=True)
            return max(low, min(lows)), min(high, max(highs))
    return low, high


def compute_last_index(
    condition: Dim,
    inductions: Mapping[dims.Symbol, Induction],
    is_invariant: Callable[[Dim], bool],
    simplify: Callable[[Dim], Dim],
) -> int:
    """Return an upper bound on the zero-based index of the last iteration, from the continuation `condition`.

    `simplify` is applied to the operands of each comparison in `condition`.
    """
    last_index = _MAX_ITERATION_INDEX
    for comparison in map(dims.as_atom, dims.split_conjunction(condition)):
        if not isinstance(comparison, dims.Application) or comparison.function not in ("less", "less_equal"):
            continue
        smaller, larger = map(simplify, comparison.arguments)
        slack = larger - smaller - int(comparison.function == "less")
        for monomial, coefficient in dims.get_terms(slack):
            symbol = monomial[0] if len(monomial) == 1 else None
            if not isinstance(symbol, dims.Symbol) or symbol not in inductions:
                continue
            (initial, step_bounds), remainder = inductions[symbol], slack - coefficient * symbol.dim
            # The next iteration needs `slack >= 0`, and `slack` falls by at least `decrement` in each iteration.
            if is_invariant(remainder) and (decrement := min(-coefficient * step for step in step_bounds)) > 0:
                initial_slack = dims.get_bounds(remainder + coefficient * initial)[1]
                last_index = min(last_index, max(initial_slack // decrement + 1, 0))
    return last_index
