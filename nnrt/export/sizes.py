"""Writes symbolic dimensions as ONNX integer arithmetic. Each is an int64 tensor of shape (1,)."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from nnrt.errors import format_message
from nnrt.export.writer import BOOL, INT64, ExportContext, NodeWriter, OnnxValue
from nnrt.graph import Dim, Operand, RuntimeCheck, dims

_OPERATORS = {"minimum": "Min", "maximum": "Max", "less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}


class SizeWriter(NodeWriter):
    """Computes each dimension once, in the outermost graph in which all its symbols are defined."""

    def __init__(self, context: ExportContext, parent: SizeWriter | None = None) -> None:
        super().__init__(context)
        self._parent = parent
        self._sources: dict[dims.Symbol, tuple[Operand, OnnxValue, int]] = {}
        self._sizes: dict[dims.Expr, OnnxValue] = {}
        self._checked: set[Dim] = set()

    def define_symbols(self, operand: Operand, value: OnnxValue) -> None:
        for symbol, index in operand.get_defined_symbols().items():
            self._sources[symbol] = operand, value, index

    def emit_size(self, dim: Dim) -> OnnxValue:
        if not isinstance(dim, dims.Expr):
            return self.add_int64_constant([dims.wrap_to_bits(dim, 64)])
        if self._parent and not self._defines_dim(dim):
            return self._parent.emit_size(dim)
        if isinstance(atom := dims.as_atom(dim), dims.Application):
            for application in dims.sort_applications(
                atom, lambda application: application.dim in self._sizes or not self._defines_dim(application.dim)
            ):
                self._sizes[application.dim] = self._emit_application(application)
        elif dim not in self._sizes:
            self._sizes[dim] = self._emit_symbol(atom) if isinstance(atom, dims.Symbol) else self._emit_polynomial(dim)
        return self._sizes[dim]

    def _defines_dim(self, dim: dims.Expr) -> bool:
        return self._parent is None or any(symbol in self._sources for symbol in dim.symbols)

    def emit_shape(self, shape: Iterable[Dim]) -> OnnxValue:
        """Return `shape` as an int64 vector."""
        parts: list[OnnxValue] = []
        for is_static, group in itertools.groupby(shape, dims.is_static):
            sizes = list(group)
            parts += (
                [self.add_int64_constant([dims.wrap_to_bits(size, 64) for size in sizes])]
                if is_static
                else map(self.emit_size, sizes)
            )
        return (
            self.emit_operator("Concat", *parts, axis=0)
            if len(parts) > 1
            else parts[0]
            if parts
            else self.add_int64_constant([])
        )

    def emit_check(self, check: RuntimeCheck) -> None:
        """Write `check` as a Gather that is out of range on failure, named with the message. ONNX has no assertion."""
        if dims.is_provably_true(check.condition) or check.condition in self._checked:
            return
        self._checked.add(check.condition)
        self.emit_operator(
            "Gather", self.add_int64_constant([0]), extra_inputs=[self.emit_size(dims.negate(check.condition))]
        )
        self.nodes[-1].name += f": {format_message(check.message, check.values)}"

    def _emit_polynomial(self, dim: dims.Expr) -> OnnxValue:
        terms = []
        for monomial, coefficient in dim.terms:
            factors = [atom.dim for atom in monomial] + [coefficient] * (coefficient != 1 or not monomial)
            terms.append(functools.reduce(functools.partial(self.emit_operator, "Mul"), map(self.emit_size, factors)))
        return functools.reduce(functools.partial(self.emit_operator, "Add"), terms)

    def _emit_application(self, atom: dims.Application) -> OnnxValue:
        if atom.function == "wrap":
            dim, bits = atom.arguments
            return self.emit_cast(self.emit_cast(self.emit_size(dim), np.dtype(f"int{bits}")), INT64)
        values = [self.emit_size(argument) for argument in atom.arguments]
        if atom.function == "select":
            return self.emit_where(self.emit_cast(values[0], BOOL), *values[1:])
        if atom.function in _OPERATORS:
            return self.emit_cast(self.emit_operator(_OPERATORS[atom.function], *values), INT64)
        (min_dividend, _), (min_divisor, _) = map(dims.get_bounds, atom.arguments)
        division = "remainder" if atom.function == "modulo" else "floor_divide"
        if division == "floor_divide" and min_dividend >= 0 and min_divisor >= 0:
            division = "truncate_divide"
        return self.emit_division(division, values[0], values[1], np.array(1) if min_divisor > 0 else None)

    def _emit_symbol(self, symbol: dims.Symbol) -> OnnxValue:
        source, value, index = self._sources[symbol]
        if index < source.ndim:
            return self.add_node("Shape", [value], [INT64], start=index, end=index + 1)[0]
        flat = self.emit_cast(value if source.ndim == 1 else self.emit_reshape(value, [-1]), INT64)
        return (
            flat
            if source.size == 1
            else self.emit_operator("Gather", flat, extra_inputs=[self.add_int64_constant([index - source.ndim])])
        )
