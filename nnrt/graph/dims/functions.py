"""Simplifying constructors for functions of dimensions. Each returns an `int` if the result is known at plan time.

A condition is 0 or 1. No function traps: division by zero yields zero.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from nnrt.graph.dims.polynomials import (
    Application,
    Atom,
    Dim,
    Expr,
    Monomial,
    Symbol,
    apply_function,
    as_atom,
    collect_terms,
    find_symbols,
    get_bounds,
    get_terms,
    memoize,
    product,
    sort_applications,
)
from nnrt.graph.dims.proofs import exceeds, fits_bits, is_nonnegative, is_ordered, is_provably_true, may_overflow


def less_equal(a: Dim, b: Dim) -> Dim:
    """Return the condition `a <= b`."""
    return 1 if is_ordered(a, b) else 0 if exceeds(a, b, 1) else apply_function("less_equal", (a, b), 0, 1)


def less(a: Dim, b: Dim) -> Dim:
    """Return the condition `a < b`."""
    return 0 if is_ordered(b, a) else 1 if exceeds(b, a, 1) else apply_function("less", (a, b), 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    """Return the condition that `a` and `b` have equal values at run time."""
    if a == b:
        return 1
    return 0 if type(a) is int and type(b) is int else _compare_expressions(a, b)


@memoize
def _compare_expressions(a: Dim, b: Dim) -> Dim:
    if exceeds(a, b, 1) or exceeds(b, a, 1):
        return 0
    return a if b == 1 and get_bounds(a) == (0, 1) else apply_function("equal", (a, b), 0, 1)


def not_equal(a: Dim, b: Dim) -> Dim:
    """Return the condition that `a` and `b` have different values at run time."""
    return a if b == 0 and get_bounds(a) == (0, 1) else negate(equal(a, b))


def negate(condition: Dim) -> Dim:
    """Return the logical negation of `condition`."""
    atom = as_atom(condition)
    if isinstance(atom, Application) and atom.function in ("less", "less_equal"):
        return (less_equal if atom.function == "less" else less)(*reversed(atom.arguments))
    return 1 - condition


def minimum(a: Dim, b: Dim) -> Dim:
    """Return the smaller of `a` and `b`."""
    return _find_minimum(a, b) if type(a) is Expr or type(b) is Expr else a if a <= b else b


@memoize
def _find_minimum(a: Dim, b: Dim) -> Dim:
    if is_ordered(a, b):
        return a
    if is_ordered(b, a):
        return b
    return _build_min_or_max("minimum", min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """Return the larger of `a` and `b`."""
    return _find_maximum(a, b) if type(a) is Expr or type(b) is Expr else a if a >= b else b


@memoize
def _find_maximum(a: Dim, b: Dim) -> Dim:
    if is_ordered(b, a):
        return a
    if is_ordered(a, b):
        return b
    return _build_min_or_max("maximum", max, a, b)


def _introduces_overflow(original: Dim, rewritten: Dim) -> bool:
    """Whether computing `rewritten` in place of `original` could overflow a register."""
    return not fits_bits(rewritten, 64) if fits_bits(original, 64) else may_overflow(rewritten)


def _build_min_or_max(function: str, integer_function: Callable[[int, int], int], a: Dim, b: Dim) -> Dim:
    """Simplify `max(max(x, 1) - 3, 0)` to `max(x - 3, 0)`, so that a size clamped in every layer does not nest."""
    if isinstance(a, Expr) and isinstance(b, int):
        offset = dict(a.terms).get((), 0)
        inner = as_atom(a - offset)
        if isinstance(inner, Application) and inner.function == function:
            x, limit = inner.arguments
            if isinstance(limit, int) and not may_overflow(x) and not _introduces_overflow(a, x + offset):
                return FUNCTIONS[function](x + offset, integer_function(limit + offset, b))
    return apply_function(function, (a, b), *map(integer_function, get_bounds(a), get_bounds(b), strict=True))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    """Return `dim` limited to the inclusive range from `low` to `high`."""
    return minimum(maximum(dim, low), high)


def all_of(*conditions: Dim) -> Dim:
    """Return the conjunction of `conditions`."""
    result: Dim = 1
    for condition in conditions:
        if type(condition) is Expr:
            result = _find_minimum(result, condition)
        elif not condition:
            return 0
    return result


def any_of(*conditions: Dim) -> Dim:
    """Return the disjunction of `conditions`."""
    result: Dim = 0
    for condition in conditions:
        if type(condition) is Expr:
            result = _find_maximum(result, condition)
        elif condition:
            return 1
    return result


def split_conjunction(condition: Dim) -> list[Dim]:
    """Return the operands of `condition` if it is a conjunction, or else `[condition]`."""
    atom = as_atom(condition)
    if isinstance(atom, Application) and atom.function == "minimum":
        return [part for argument in atom.arguments for part in split_conjunction(argument)]
    return [condition]


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    """Return `if_true` if `condition` holds, else `if_false`."""
    if not isinstance(condition, Expr) or if_true == if_false:
        return if_true if is_provably_true(condition) else if_false
    bounds = (*get_bounds(if_true), *get_bounds(if_false))
    return apply_function("select", (condition, if_true, if_false), min(bounds), max(bounds))


def _divide_exactly(a: Dim, b: Dim) -> Dim | None:
    """Return `a / b` if the polynomial division is exact, else None. `b` must be nonzero."""
    factors, scale = max(get_terms(b), key=lambda term: len(term[0]))
    terms = []
    for monomial, coefficient in get_terms(a):
        if not coefficient % scale and all(monomial.count(atom) >= factors.count(atom) for atom in factors):
            remainder = list(monomial)
            for atom in factors:
                remainder.remove(atom)
            terms.append((tuple(remainder), coefficient // scale))
    candidate = collect_terms(terms)
    return candidate if candidate * b == a else None


def floor_divide(a: Dim, b: Dim) -> Dim:
    """Return `a / b` rounded toward negative infinity."""
    return 0 if b == 0 else _divide_by_nonzero(a, b)


@memoize
def _divide_by_nonzero(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Expr):
        if (exact := _divide_exactly(a, b)) is not None:
            return select(not_equal(b, 0), exact, 0)
        largest = max(map(abs, get_bounds(a)))
        return apply_function("floor_divide", (a, b), 0 if get_bounds(a)[0] >= 0 and b.low >= 0 else -largest, largest)
    if not isinstance(a, Expr):
        return a // b
    quotient = collect_terms((monomial, c // b) for monomial, c in a.terms if not monomial or not c % b)
    remainder = a - quotient * b
    if _introduces_overflow(a, remainder):
        quotient, remainder = 0, a
    return quotient + apply_function(
        "floor_divide", (remainder, b), *sorted(bound // b for bound in get_bounds(remainder))
    )


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """Return `a / b` rounded up, for a positive `b`."""
    return floor_divide(a - 1, b) + 1 if may_overflow(a + b - 1) else floor_divide(a + b - 1, b)


def modulo(a: Dim, b: Dim) -> Dim:
    """Return the remainder with the sign of `b`."""
    if b == 0:
        return 0
    return _build_modulo(a, b) if isinstance(a, Expr) or isinstance(b, Expr) else a % b


@memoize
def _build_modulo(a: Dim, b: Dim) -> Dim:
    if _divide_exactly(a, b) is not None:
        return 0
    if is_ordered(0, a) and exceeds(b, a, 1):
        return a
    low, high = get_bounds(b)
    return apply_function("modulo", (a, b), min(low + 1, 0), max(high - 1, 0))


def truncate_divide(a: Dim, b: Dim) -> Dim:
    """Return `a / b` rounded toward zero."""
    if is_nonnegative(a) and is_nonnegative(b):
        return floor_divide(a, b)
    return floor_divide(a, b) + all_of(not_equal(modulo(a, b), 0), not_equal(less(a, 0), less(b, 0)))


def wrap_to_bits(dim: Dim, bits: int) -> Dim:
    """Return `dim` wrapped to a two's-complement integer of `bits` bits."""
    half = 1 << (bits - 1)
    if not isinstance(dim, Expr):
        return (dim + half) % (2 * half) - half
    if fits_bits(dim, bits):
        return dim
    dim = unwrap(dim, bits)
    if not isinstance(dim, Expr):
        return wrap_to_bits(dim, bits)
    return dim if fits_bits(dim, bits) else apply_function("wrap", (dim, bits), -half, half - 1)


def unwrap(dim: Dim, bits: int) -> Dim:
    """Return a dimension congruent to `dim` modulo `2**bits`, with each linear `wrap` term replaced by its argument.

    It makes `wrap(i + 1) - i` equal to 1.
    """
    terms: list[tuple[Monomial, int]] = []
    for monomial, coefficient in get_terms(dim):
        atom = monomial[0] if len(monomial) == 1 else None
        if isinstance(atom, Application) and atom.function == "wrap" and atom.arguments[1] == bits:
            terms += get_terms(atom.arguments[0] * coefficient)
        else:
            terms.append((monomial, coefficient))
    return collect_terms(terms)


FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floor_divide": floor_divide,
    "modulo": modulo,
    "minimum": minimum,
    "maximum": maximum,
    "less": less,
    "less_equal": less_equal,
    "equal": equal,
    "select": select,
    "wrap": wrap_to_bits,
}


def substitute(value: Any, bindings: Mapping[Symbol, Dim], cache: MutableMapping[Atom, Dim] | None = None) -> Any:
    """Replace the symbols in `bindings` throughout `value`, which is a dimension or nested tuples of any values.

    Calls with the same `bindings` may share `cache`, so that common subexpressions are substituted once.
    """
    replaced = {} if cache is None else cache

    def substitute_atom(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return bindings.get(atom, atom.dim)
        assert isinstance(atom, Application)
        for application in sort_applications(atom, replaced.__contains__):
            replaced[application] = FUNCTIONS[application.function](*map(substitute_item, application.arguments))
        return replaced[atom]

    def substitute_item(item: Any) -> Any:
        if isinstance(item, Expr):
            return sum(coefficient * product(map(substitute_atom, monomial)) for monomial, coefficient in item.terms)
        return tuple(map(substitute_item, item)) if type(item) is tuple else item

    return substitute_item(value)


_estimate_caches: defaultdict[int, MutableMapping[Atom, Dim]] = defaultdict(weakref.WeakKeyDictionary)


def estimate_value(dim: Dim, typical: int) -> int:
    """Evaluate `dim` with each symbol at `typical`, clamped to its bounds. Use it only for cost heuristics."""
    return dim if type(dim) is int else _estimate_expression(dim, typical)


@memoize
def _estimate_expression(dim: Dim, typical: Any) -> int:
    bindings = {symbol: min(max(typical, symbol.low), symbol.high) for symbol in find_symbols(dim)}
    value: int = substitute(dim, bindings, _estimate_caches[typical])
    return value
