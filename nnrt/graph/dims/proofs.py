"""Proves inequalities between dimensions at plan time. The proofs are sound but incomplete: False means unproved."""

from collections.abc import Iterator

from nnrt.graph.dims.polynomials import (
    INT64_MAX,
    INT64_MIN,
    Application,
    Dim,
    Expr,
    Symbol,
    find_symbols,
    get_bounds,
    get_terms,
)

_MAX_TENSOR_BYTES = 1 << 46  # The MULTIPLY_SIZE instruction rejects larger shapes.
_PROOF_DEPTH = 3
_PROOF_STEPS = 16  # Without a limit, a sum of 16 clamped sizes takes 30,000 steps.


def is_provably_true(condition: Dim) -> bool:
    """Whether `condition` has simplified to a true constant."""
    return type(condition) is not Expr and bool(condition)


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` is provable."""
    return _prove_nonnegative(dim, _PROOF_DEPTH, iter(range(_PROOF_STEPS)))


def _prove_nonnegative(dim: Dim, depth: int, steps: Iterator[int]) -> bool:
    """Try to prove `dim >= 0` by case analysis: substitute the worst cases of one atom, and recurse."""
    low, high = get_bounds(dim)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    for monomial, coefficient in get_terms(dim):
        if len(monomial) != 1:
            continue
        (atom,) = monomial
        cases: tuple[Dim, ...] = ()
        needs_all_cases = False
        if isinstance(atom, Symbol) and coefficient < 0 and atom.ceiling is not None:
            cases = (atom.ceiling,)
        elif isinstance(atom, Application) and atom.function in ("select", "minimum", "maximum"):
            # The atom equals one of its cases, so a proof for all suffices. If each case bounds it, one suffices.
            cases, needs_all_cases = atom.arguments[-2:], atom.function != ("minimum" if coefficient < 0 else "maximum")
        if not cases:
            continue
        if next(steps, None) is None:
            return False
        proofs = (_prove_nonnegative(dim + coefficient * (case - atom.dim), depth - 1, steps) for case in cases)
        if (all if needs_all_cases else any)(proofs):
            return True
    return False


def is_ordered(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is provable. Every register value is within int64."""
    return a == b or b == INT64_MAX or a == INT64_MIN or exceeds(b, a, 0)


def exceeds(a: Dim, b: Dim, margin: int) -> bool:
    """Whether `a >= b + margin` is provable, allowing for overflow in computing `a` and `b`."""
    if type(a) is int and type(b) is int:
        return a >= b + margin
    if may_overflow(a) or may_overflow(b):
        return False
    (a_low, a_high), (b_low, b_high) = get_bounds(a), get_bounds(b)
    return a_low >= b_high + margin or (a_high >= b_low + margin and is_nonnegative(a - b - margin))


def fits_bits(dim: Dim, bits: int) -> bool:
    """Whether the bounds of `dim` are within the range of a signed integer of `bits` bits."""
    low, high = get_bounds(dim)
    return -(1 << (bits - 1)) <= low and high < 1 << (bits - 1)


def is_size_polynomial(dim: Dim) -> bool:
    """Whether `dim` depends only on sizes, with coefficients that the size of a tensor could have."""
    has_small_coefficients = all(abs(coefficient) < _MAX_TENSOR_BYTES for _, coefficient in get_terms(dim))
    return has_small_coefficients and all(symbol.is_size for symbol in find_symbols(dim))


def may_overflow(dim: Dim) -> bool:
    """Whether computing `dim` in an int64 register could overflow undetected."""
    # The program checks products of sizes where it first uses them as a shape. A tensor's values are not exempt:
    # they are wrapped explicitly.
    return isinstance(dim, Expr) and (dim.low < INT64_MIN or dim.high > INT64_MAX) and not is_size_polynomial(dim)
