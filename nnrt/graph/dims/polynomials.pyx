"""Represents a dimension as a canonical polynomial over atoms, so that `==` implies equal run-time values.

Expressions and applications are interned, so they compare and hash by identity. Every stage of the planner computes
with dimensions as it does with integers, so this number type is native. Coefficients and bounds are Python integers.
"""

import functools
import itertools
import operator

import numpy as np

from nnrt.graph.dims.result_cache cimport add_marker, call_cached, forget_results, get_cache

from nnrt.graph import dims  # A cyclic import: the operators of Expr call `dims.functions` at run time.

MAX_SIZE = 2**31 - 1
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

cdef enum:
    MAX_TERMS = 16
    MAX_DEGREE = 8
    MAX_NESTING = 256  # Of sequences. It bounds the C stack.

cdef enum Operator:
    ADD, SUBTRACT, SUBTRACT_FROM, MULTIPLY, DIVIDE, DIVIDE_INTO, MODULO, MODULO_OF
    LESS, LESS_EQUAL, GREATER, GREATER_EQUAL

cdef object serials = itertools.count()
cdef object get_serial = operator.attrgetter("serial")
cdef tuple INTEGER_TYPES = (int, np.integer, np.bool_)
cdef frozenset NO_SYMBOLS = frozenset()


def memoize(function):
    """Decorate a function of two dimensions. Unlike `memoize_in_plan`, it caches no result for two integers."""
    return functools.partial(_call_memoized, function)


def _call_memoized(function, a, b):
    if type(a) is not Expr and type(b) is not Expr:
        return function(a, b)
    # True and NumPy's integers equal an int, but give other results.
    return call_cached((function, a, b, type(a), type(b)), function, (a, b))


cdef class Atom:
    """An indivisible factor of an expression, with the inclusive bounds `low` and `high`."""

    cdef object __weakref__
    cdef object _low, _high
    cdef readonly long long serial
    cdef readonly int depth
    cdef readonly frozenset symbols

    def __init__(self, low, high, depth):
        self.serial = next(serials)
        self._low, self._high, self.depth = max(low, INT64_MIN), min(high, INT64_MAX), depth

    @property
    def low(self):
        return self._low

    @low.setter
    def low(self, value):
        forget_results(find_newest_symbol(self.symbols))
        self._low = value

    @property
    def high(self):
        return self._high

    @high.setter
    def high(self, value):
        forget_results(find_newest_symbol(self.symbols))
        self._high = value

    @property
    def dim(self):
        return intern_expression((((self,), 1),))


cdef class Symbol(Atom):
    """A run-time integer: one of the sizes or values of the operand `source`."""

    cdef public object name, is_size, source
    cdef object _ceiling
    # The expressions and applications whose newest symbol it is. A global table would keep their graphs alive.
    cdef dict interned

    def __init__(self, name="", low=0, high=MAX_SIZE, *, is_size=True):
        Atom.__init__(self, low, high, 0)
        self.name, self.is_size, self.symbols, self.interned = name, is_size, frozenset((self,)), {}
        add_marker(self)

    @property
    def ceiling(self):
        """An upper bound in terms of other symbols, or None."""
        return self._ceiling

    @ceiling.setter
    def ceiling(self, value):
        forget_results(self)
        self._ceiling = value

    def __reduce__(self):
        state = {"source": self.source, "ceiling": self._ceiling, "is_size": self.is_size}
        return Symbol, (self.name, self._low, self._high), (None, state)

    def __repr__(self):
        return self.name or f"{'n' if self.is_size else 'v'}{self.serial}"


cdef class Application(Atom):
    """One of `FUNCTIONS` applied to dimensions."""

    cdef readonly str function
    cdef readonly tuple arguments

    def __init__(self, function, tuple arguments, low, high):
        Atom.__init__(self, low, high, 1 + max([get_depth(argument) for argument in arguments]))
        self.function, self.arguments, self.symbols = function, arguments, find_symbols(arguments)

    def __reduce__(self):
        return _intern_application, (self.function, self.arguments, self._low, self._high)

    def __repr__(self):
        return f"{self.function}({', '.join(map(repr, self.arguments)) if self.depth < 6 else '...'})"


cdef class Expr:
    """A sum of integer multiples of products of atoms, with at least one atom."""

    cdef readonly tuple terms
    cdef readonly frozenset symbols
    cdef readonly object low, high
    cdef readonly Atom atom  # Set if the expression is exactly one atom.

    def __init__(self, tuple terms, frozenset symbols):
        self.terms, self.symbols = terms, symbols
        self.low, self.high = compute_bounds(terms)
        monomial, coefficient = terms[0]
        self.atom = monomial[0] if coefficient == 1 and len(terms) == len(monomial) == 1 else None

    def __add__(self, other):
        return apply_operator(ADD, self, other)

    def __radd__(self, other):
        return apply_operator(ADD, self, other)

    def __sub__(self, other):
        return apply_operator(SUBTRACT, self, other)

    def __rsub__(self, other):
        return apply_operator(SUBTRACT_FROM, self, other)

    def __mul__(self, other):
        return apply_operator(MULTIPLY, self, other)

    def __rmul__(self, other):
        return apply_operator(MULTIPLY, self, other)

    def __floordiv__(self, other):
        return apply_operator(DIVIDE, self, other)

    def __rfloordiv__(self, other):
        return apply_operator(DIVIDE_INTO, self, other)

    def __mod__(self, other):
        return apply_operator(MODULO, self, other)

    def __rmod__(self, other):
        return apply_operator(MODULO_OF, self, other)

    def __lt__(self, other):
        return apply_operator(LESS, self, other)

    def __le__(self, other):
        return apply_operator(LESS_EQUAL, self, other)

    def __gt__(self, other):
        return apply_operator(GREATER, self, other)

    def __ge__(self, other):
        return apply_operator(GREATER_EQUAL, self, other)

    def __hash__(self):
        return <Py_ssize_t><void*>self >> 4

    def __neg__(self):
        return multiply(self, -1)

    def __reduce__(self):
        return _normalize_terms, (self.terms,)

    def __bool__(self):
        raise TypeError(f"{self} is known only when the model runs: use nnrt.cond or nnrt.ops.where to decide on it")

    def __repr__(self):
        parts = ["*".join(map(repr, monomial if c == 1 and monomial else (c, *monomial))) for monomial, c in self.terms]
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")


Dim = int | Expr
Shape = tuple[Dim, ...]
Monomial = tuple[Atom, ...]


cdef apply_operator(Operator code, Expr a, b):
    if type(b) is not int and type(b) is not Expr:
        if not isinstance(b, INTEGER_TYPES):
            return NotImplemented
        b = int(b)
    cdef dict cache = get_cache()
    if cache is None:
        return compute_operator(code, a, b)
    key = <int>code, a, b
    result = cache.get(key)
    if result is None:
        result = cache[key] = compute_operator(code, a, b)
    return result


cdef compute_operator(Operator code, Expr a, b):
    if code == ADD or code == SUBTRACT:
        return add(a, b if code == ADD else -b)
    if code == SUBTRACT_FROM:
        return -a + b
    if code == MULTIPLY:
        return multiply(a, b)
    if code == DIVIDE or code == DIVIDE_INTO:
        return dims.floor_divide(a, b) if code == DIVIDE else dims.floor_divide(b, a)
    if code == MODULO or code == MODULO_OF:
        return dims.modulo(a, b) if code == MODULO else dims.modulo(b, a)
    if code == LESS or code == GREATER:
        return dims.less(a, b) if code == LESS else dims.less(b, a)
    return dims.less_equal(a, b) if code == LESS_EQUAL else dims.less_equal(b, a)


cdef tuple compute_bounds(tuple terms):
    cdef Atom atom
    cdef object total_low = 0, total_high = 0
    for monomial, coefficient in terms:
        low = high = coefficient
        for atom in <tuple>monomial:
            if low >= 0 and atom._low >= 0:
                low, high = low * atom._low, high * atom._high
            else:
                corners = (low * atom._low, low * atom._high, high * atom._low, high * atom._high)
                low, high = min(corners), max(corners)
        total_low += low
        total_high += high
    return total_low, total_high


cdef Symbol find_newest_symbol(frozenset symbols):
    cdef Symbol symbol, newest = None
    for symbol in symbols:
        if newest is None or symbol.serial > newest.serial:
            newest = symbol
    return newest


cdef frozenset unite_symbols(frozenset a, frozenset b):
    """Return the union of `a` and `b`, which is usually one of them."""
    if a is b or not b:
        return a
    return b if not a else a if b <= a else a | b


cdef Expr intern_expression(tuple terms):
    """Return the expression with the canonical `terms`, with bounds that reflect the current ones of its atoms."""
    cdef Atom atom
    symbols = NO_SYMBOLS
    for monomial, _ in terms:
        for atom in <tuple>monomial:
            symbols = unite_symbols(symbols, atom.symbols)
    newest = find_newest_symbol(symbols)
    cdef Expr expression = newest.interned.get(terms)
    if expression is None:
        return newest.interned.setdefault(terms, Expr(terms, symbols))
    low, high = compute_bounds(terms)
    if low > expression.low or high < expression.high:  # Loop analysis narrows a symbol's bounds after it is used.
        expression.low, expression.high = max(low, expression.low), min(high, expression.high)
        forget_results(newest)
    return expression


cpdef tuple get_terms(dim):
    """Return the (monomial, coefficient) pairs of `dim`. The constant term has an empty monomial."""
    return (<Expr>dim).terms if type(dim) is Expr else (((), dim),)


def _list_serials(tuple term):
    return [(<Atom>atom).serial for atom in <tuple>term[0]]


cpdef collect_terms(terms):
    """Return the canonical sum of `terms`, whose monomials must be sorted."""
    cdef dict coefficients = {}
    for monomial, coefficient in terms:
        coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    constant = coefficients.pop((), 0)
    cdef list nonzero_terms = [term for term in coefficients.items() if term[1]]
    if not nonzero_terms:
        return constant
    if len(nonzero_terms) > 1:
        nonzero_terms.sort(key=_list_serials)
    if constant:
        nonzero_terms.append(((), constant))
    result = intern_expression(tuple(nonzero_terms))
    return result if len(nonzero_terms) <= MAX_TERMS else wrap_as_atom(result)


cdef add(Expr a, b):
    """Return the sum of `a` and `b`. Adding an integer changes only the last, constant term."""
    terms = a.terms
    if type(b) is Expr or len(terms) >= MAX_TERMS:
        return collect_terms(terms + get_terms(b)) if b != 0 else a
    last_index = len(terms) - 1
    monomial, coefficient = terms[last_index]
    if not monomial:
        terms, b = terms[:last_index], b + coefficient
    return intern_expression((*terms, ((), b)) if b else terms)


cdef multiply(Expr a, b):
    if type(b) is not Expr:
        return a if b == 1 else intern_expression(tuple([(monomial, c * b) for monomial, c in a.terms])) if b else 0
    if get_degree(a) + get_degree(b) > MAX_DEGREE or len(a.terms) * len((<Expr>b).terms) > MAX_TERMS:
        a_terms, b_terms = get_terms(wrap_as_atom(a)), get_terms(wrap_as_atom(b))
    else:
        a_terms, b_terms = a.terms, (<Expr>b).terms
    return _normalize_terms([(m + n, c * d) for m, c in a_terms for n, d in b_terms])


cdef Py_ssize_t get_degree(Expr dim) except -1:
    return max([len(monomial) for monomial, _ in dim.terms])


def product(factors):
    """Return the product of dimensions, which is 1 if there are none."""
    cdef object constant = 1, expression = None
    for factor in factors:  # The integers are multiplied first, since each intermediate expression is interned.
        if type(factor) is not Expr:
            constant = constant * factor
        else:
            expression = factor if expression is None else expression * factor
    return constant if expression is None else expression if constant == 1 else expression * constant


def _normalize_terms(terms):
    return collect_terms([(tuple(sorted(monomial, key=get_serial)), c) for monomial, c in terms])


cpdef apply_function(function, tuple arguments, low, high):
    """Return the interned application of `function` with the bounds `low` and `high`, or `low` if they are equal."""
    return low if low == high else _intern_application(function, arguments, low, high).dim


cpdef Application _intern_application(function, tuple arguments, low, high):
    newest, key = find_newest_symbol(find_symbols(arguments)), (function, arguments)
    cdef Application application = newest.interned.get(key)
    if application is None:
        return newest.interned.setdefault(key, Application(function, arguments, low, high))
    if low > application._low or high < application._high:
        application.low, application.high = max(low, application._low), min(high, application._high)
    return application


cdef wrap_as_atom(Expr dim):
    """Return `dim` as a single atom, which bounds the size of expressions that contain it."""
    low, high = get_bounds(dim) if dim.low >= INT64_MIN and dim.high <= INT64_MAX else (INT64_MIN, INT64_MAX)
    return apply_function("wrap", (dim, 64), low, high)


cpdef tuple get_bounds(dim):
    """Return the inclusive lower and upper bounds of `dim`."""
    return ((<Expr>dim).low, (<Expr>dim).high) if type(dim) is Expr else (dim, dim)


cpdef int get_depth(dim) except -1:
    """Return the nesting depth of the applications in `dim`."""
    if type(dim) is not Expr:
        return 0
    return max([(<Atom>atom).depth for monomial, _ in (<Expr>dim).terms for atom in <tuple>monomial])


def sort_applications(Application atom, is_known):
    """Return the applications that `atom` needs, in topological order, skipping those for which `is_known` is true.

    The traversal is iterative, because the nesting depth can grow with the number of layers.
    """
    visited, pending = set(), [atom]
    while pending:
        atom = pending.pop()
        if atom not in visited and not is_known(atom):
            visited.add(atom)
            for argument in atom.arguments:
                for monomial, _ in get_terms(argument):
                    pending += [factor for factor in monomial if type(factor) is Application]
    return sorted(visited, key=get_serial)


def as_atom(dim):
    """Return the atom if `dim` is exactly one atom, else None."""
    return (<Expr>dim).atom if type(dim) is Expr else None


cpdef Symbol as_symbol(dim):
    """Return the symbol if `dim` is exactly one symbol, else None."""
    return (<Expr>dim).atom if type(dim) is Expr and type((<Expr>dim).atom) is Symbol else None


cpdef frozenset find_symbols(value):
    """Return the symbols of a dimension, or of all the dimensions in nested tuples and lists."""
    return collect_symbols(value, MAX_NESTING)


cdef frozenset collect_symbols(value, int max_depth):
    if type(value) is Expr:
        return (<Expr>value).symbols
    symbols = NO_SYMBOLS
    if isinstance(value, (tuple, list)):
        if not max_depth:
            raise RecursionError(f"sequences nest deeper than {<int>MAX_NESTING} levels")
        for item in value:
            if type(item) is not int:
                symbols = unite_symbols(symbols, collect_symbols(item, max_depth - 1))
    return symbols


def find_sources(value):
    """Return the source operands of the symbols in `value`, in the symbols' order of creation."""
    cdef Symbol symbol
    return [symbol.source for symbol in sorted(find_symbols(value), key=get_serial) if symbol.source is not None]


def find_defined_symbols(source, values):
    """Return those of the dimensions `values` that are symbols of the operand `source`, each with its index."""
    symbols = {}
    for index, dim in enumerate(values):
        symbol = as_symbol(dim)
        if symbol is not None and symbol.source is source:
            symbols[symbol] = index
    return symbols


def is_static(value):
    """Whether `value`, a dimension or nested tuples and lists, contains no symbol."""
    return not find_symbols(value)
