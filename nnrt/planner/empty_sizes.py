"""Finds, during lowering, the input sizes for which supporting 0 would slow the plan down for every other size."""

import itertools
from typing import NoReturn

from nnrt.graph import Dim, Operation, Shape, Subgraph, dims
from nnrt.graph.specialization import NonzeroSizesRequired
from nnrt.ir import builder
from nnrt.passes.hoisting import has_data_dependent_indexes
from nnrt.planner.options import SymbolicSize


class InputScope(builder.Scope):
    """The outermost scope. It raises NonzeroSizesRequired at the first operation that gains from a nonzero size.

    One is a reshape, where 0 copies a size or changes the inferred one: its shape would hide static sizes from every
    later operation. The other is a loop with rewrites that apply only if it runs at least once.
    """

    def __init__(self, empty_sizes: set[SymbolicSize]) -> None:
        super().__init__()
        self._empty_sizes = empty_sizes
        """The sizes that are 0 in the current call. They become static instead of nonzero."""
        self.symbols: dict[SymbolicSize, dims.Symbol] = {}
        self._checked_shapes: set[Shape] = set()
        self._checked_atoms: set[dims.Atom] = set()
        self._nonzero_sizes: dict[dims.Symbol, Dim] = {}
        self._substitution_cache: dict[dims.Atom, Dim] = {}

    def append(self, operation: Operation) -> None:
        if self.symbols:
            self._check_operation(operation)
            for graph in operation.subgraphs:
                for inner in graph.walk_operations():
                    self._check_operation(inner)
        super().append(operation)

    def _require_nonzero(self, symbols: set[dims.Symbol]) -> NoReturn:
        sizes = {size for size, symbol in self.symbols.items() if symbol in symbols}
        if not sizes.isdisjoint(self._empty_sizes):
            raise NonzeroSizesRequired(symbols)
        for size in sizes:
            size.minimum = self.symbols[size].low = 1
        for cache in (self._checked_shapes, self._checked_atoms, self.inferences):
            cache.clear()
        raise NonzeroSizesRequired(symbols, is_resumable=self._is_simplified())

    def _is_simplified(self) -> bool:
        """Whether no dimension in the graph simplifies under the current bounds, which this applies to each."""
        operations = list(self.graph.walk_operations())
        operands = itertools.chain(self.graph.inputs, *(operation.outputs for operation in operations))
        values = {x.get_dims() for x in operands} | {check.condition for x in operations for check in x.checks}
        symbolic_values = (*values, *(tuple(x.attributes.values()) for x in operations))
        symbolic_values = tuple(filter(dims.find_symbols, symbolic_values))
        return dims.substitute(symbolic_values, {}) == symbolic_values

    def _check_operation(self, operation: Operation) -> None:
        for output in operation.outputs:
            if output.shape not in self._checked_shapes:
                self._checked_shapes.add(output.shape)
                for size in output.shape:
                    self._check_size(size)
        if operation.kind == "while":
            self._check_loop(operation)

    def _check_size(self, size: Dim) -> None:
        for atom in _list_atoms(size):
            if isinstance(atom, dims.Application) and atom not in self._checked_atoms:
                for application in dims.sort_applications(atom, self._checked_atoms.__contains__):
                    self._checked_atoms.add(application)
                    if application.function == "select":
                        self._check_selection(application.arguments[0])

    def _check_selection(self, condition: Dim) -> None:
        symbols = self._find_possibly_empty(condition)
        if symbols and (
            any(map(_is_zero_test, _list_atoms(condition))) or self._is_static_if_nonzero(condition, symbols)
        ):
            self._require_nonzero(symbols)

    def _check_loop(self, loop: Operation) -> None:
        condition = loop.inputs[0].get_scalar()
        symbols = self._find_possibly_empty(condition)
        if (
            symbols
            and self._is_static_if_nonzero(condition, symbols)
            and _needs_first_iteration(loop.subgraphs[0], symbols)
        ):
            self._require_nonzero(symbols)

    def _is_static_if_nonzero(self, condition: Dim, symbols: set[dims.Symbol]) -> bool:
        """The calls share a cache, since each condition in a chain of broadcasts contains all earlier ones."""
        for symbol in symbols.difference(self._nonzero_sizes):
            self._nonzero_sizes[symbol] = dims.Symbol(low=1).dim
        return dims.is_static(dims.substitute(condition, self._nonzero_sizes, self._substitution_cache))

    def _find_possibly_empty(self, dim: Dim) -> set[dims.Symbol]:
        return {symbol for symbol in dims.find_symbols(dim) if symbol.low == 0} & set(self.symbols.values())


def _list_atoms(dim: Dim) -> list[dims.Atom]:
    return [atom for monomial, _ in dims.get_terms(dim) for atom in monomial]


def _is_zero_test(atom: dims.Atom) -> bool:
    return isinstance(atom, dims.Application) and atom.function == "equal" and 0 in atom.arguments


def _needs_first_iteration(body: Subgraph, symbols: set[dims.Symbol]) -> bool:
    """Return whether `body` has an invariant that can fail, or a `where` that may select one of `symbols` rows."""
    varying = set(body.inputs)
    for operation in body.operations:
        if operation.kind == "where" and symbols & dims.find_symbols(operation.inputs[0].shape):
            return True
        if not varying.isdisjoint(operation.get_dependencies()):
            varying.update(operation.outputs)
        elif operation.outputs and (operation.checks or has_data_dependent_indexes(operation)):
            return True
    return False
