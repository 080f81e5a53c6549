"""SourceWriter: builds C++ statements, with common subexpression elimination and dimensions as integer expressions.

Only numbers and generated identifiers are written. No text from a model reaches the source.
"""

import abc
import contextlib
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from nnrt.graph import Dim, dims

_INT32_LIMIT = 1 << 31
_COMPARISON_FORMATS = {"less": "{} < {}", "less_equal": "{} <= {}", "equal": "{} == {}", "select": "{} ? {} : {}"}


def get_storage_type(dtype: np.dtype[Any]) -> str:
    names = {"b1": "bool", "f4": "float", "f8": "double"}
    return names.get(f"{dtype.kind}{dtype.itemsize}", f"{dtype.kind}{8 * dtype.itemsize}")


def get_value_type(dtype: np.dtype[Any]) -> str:
    """Return the type in which values of `dtype` are computed."""
    return "float" if dtype == np.float16 else get_storage_type(dtype)


def get_index_type(dim: Dim | dims.Atom) -> str:
    low, high = (dim.low, dim.high) if isinstance(dim, dims.Atom) else dims.get_bounds(dim)
    return "int" if low > -_INT32_LIMIT and high < _INT32_LIMIT else "i64"


def format_literal(value: Any, dtype: np.dtype[Any]) -> str:
    if dtype == np.float64:
        return f"__longlong_as_double({np.float64(value).view(np.uint64):#x}ull)"
    if dtype.kind == "f":
        return f"__uint_as_float({np.float32(np.array(value, dtype)).view(np.uint32):#x}u)"
    return f"({get_value_type(dtype)}){int(value) % (1 << 64):#x}ull"


class SourceWriter(abc.ABC):
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._variable_count = 0

    @abc.abstractmethod
    def get_symbol_name(self, symbol: dims.Symbol) -> str:
        """Return the variable that holds `symbol`."""

    def emit(self, statement: str) -> None:
        self.lines.append("  " * len(self._scopes) + statement)

    @contextlib.contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        self.emit(f"{header} {{")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.emit("}")

    def find_cached(self, key: Hashable) -> Any:
        """Return the value that `cache_value` stored for `key` in an open block, or None."""
        return next((scope[key] for scope in self._scopes if key in scope), None)

    def cache_value[Value](self, key: Hashable, value: Value) -> Value:
        self._scopes[-1][key] = value
        return value

    def clear_cache(self) -> None:
        """Call this after assigning a variable that a cached expression may read."""
        for scope in self._scopes:
            scope.clear()

    def create_name(self) -> str:
        self._variable_count += 1
        return f"v{self._variable_count}"

    def declare_variable(self, type_name: str, initial: str) -> str:
        name = self.create_name()
        self.emit(f"{type_name} {name} = {initial};")
        return name

    def declare_value(self, type_name: str, expression: str) -> str:
        """Return a constant that holds `expression`, which must have one value throughout the current block."""
        key = type_name, expression
        return self.find_cached(key) or self.cache_value(key, self.declare_variable(f"const {type_name}", expression))

    def format_dim(self, dim: Dim) -> str:
        """Return a primary expression for `dim`. It has 32 bits where the bounds allow, and wraps at 64."""
        if not isinstance(dim, dims.Expr):
            value = int(dims.wrap_to_bits(dim, 64))  # type: ignore[arg-type]
            return str(value) if 0 <= value < _INT32_LIMIT else f"((i64){value % (1 << 64):#x}ull)"
        if atom := dims.as_atom(dim):
            return self._format_atom(atom)
        magnitude = sum(
            abs(coefficient) * math.prod(max(-atom.low, atom.high, 1) for atom in monomial)
            for monomial, coefficient in dim.terms
        )
        is_narrow = magnitude < _INT32_LIMIT
        terms = []
        for monomial, coefficient in dim.terms:
            atoms = [f"{'(int)' * is_narrow}{self._format_atom(atom)}" for atom in monomial]
            terms.append(" * ".join([str(coefficient) if is_narrow else f"{coefficient % (1 << 64)}ull", *atoms]))
        return self.declare_value("int" if is_narrow else "i64", " + ".join(terms))

    def _format_atom(self, atom: dims.Atom) -> str:
        if isinstance(atom, dims.Symbol):
            return self.get_symbol_name(atom)
        assert isinstance(atom, dims.Application)
        for application in dims.sort_applications(atom, lambda application: bool(self.find_cached(application))):
            name = self.declare_value(get_index_type(application), self._format_application(application))
            self.cache_value(application, name)
        return self.find_cached(atom)

    def _format_application(self, application: dims.Application) -> str:
        function, arguments = application.function, application.arguments
        texts = list(map(self.format_dim, arguments))
        if function in _COMPARISON_FORMATS:
            return _COMPARISON_FORMATS[function].format(*texts)
        if function == "wrap":
            return f"(i{arguments[1]}){texts[0]}"
        type_name = "i64" if "i64" in map(get_index_type, arguments) else "i32"
        if function in ("floor_divide", "modulo") and min(dims.get_bounds(x)[0] for x in arguments) >= 0:
            type_name = type_name.replace("i", "u")  # Unsigned division needs no correction for signs.
        return f"{function}<{type_name}>({', '.join(texts)})"
