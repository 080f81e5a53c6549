"""Extracts a partition's operations as a standalone model.

The model shares no operand or symbol with the graph, only constant data. An outer symbol that is a size of one of
the step's inputs is read from that input. Any other becomes an additional int64 input.
"""

from collections.abc import Callable, Sequence
from copy import replace
from typing import Any

import numpy as np

from nnrt.graph import Dim, Lifetime, ModelGraph, Operand, Operation, RuntimeCheck, Subgraph, dims
from nnrt.graph.assembly import assemble_model, make_spec, make_unique_names
from nnrt.ir.tensor import Tensor

_INT64 = np.dtype(np.int64)


class StepExtraction:
    """`model` takes `inputs` and then the values of `symbols`, and returns `outputs`. All are the outer graph's."""

    def __init__(
        self, operations: list[Operation], live_operands: set[Operand], is_rematerialized: Callable[[Operand], bool]
    ) -> None:
        """`live_operands` contains the operands that the rest of the graph depends on."""
        self.outputs = _find_step_outputs(operations, live_operands)
        self.symbols: list[dims.Symbol] = []
        self._scalars: list[Operand] = []
        self._operands: dict[Operand, Operand] = {}
        self._bindings: dict[dims.Symbol, Dim] = {}

        reads = dict.fromkeys(operand for operation in operations for operand in operation.get_used_operands())
        original = Subgraph([], self.outputs, [])
        produced = {output for operation in operations for output in operation.outputs}
        external_operands = [operand for operand in reads if operand not in produced and operand.value is None]
        self.inputs = [operand for operand in external_operands if not is_rematerialized(operand)]
        rematerialized = {operand for operand in external_operands if is_rematerialized(operand)}
        for operation in operations:
            for operand in filter(rematerialized.__contains__, operation.get_used_operands() if rematerialized else ()):
                rematerialized.remove(operand)
                original.operations.append(operand.producer)  # type: ignore[arg-type]
            original.operations.append(operation)
        self.model = self._clone_model(original)

    def _clone_model(self, original: Subgraph) -> ModelGraph:
        for operand in self.inputs:
            copy = self._operands[operand] = Tensor(operand.name, operand.dtype, (), Lifetime.SUBGRAPH_INPUT)
            for symbol in map(dims.as_symbol, operand.shape):
                if symbol and symbol not in self._bindings:
                    self._clone_symbol(symbol, copy, is_size=True)
        for operand in self.inputs:
            self._operands[operand].shape = self._map_dims(operand.shape)
        main = self._clone_subgraph(original)
        main.inputs = [*map(self._map_operand, self.inputs), *self._scalars]
        boundary = [*main.inputs, *main.outputs]
        names = make_unique_names(
            x.name or ("input" if index < len(main.inputs) else "output") for index, x in enumerate(boundary)
        )
        specs = list(map(make_spec, boundary, names, strict=True))
        return assemble_model(main, specs[: len(main.inputs)], specs[len(main.inputs) :])

    def _clone_symbol(self, symbol: dims.Symbol, source: Operand, is_size: bool) -> Dim:
        copy = dims.Symbol(low=symbol.low, high=symbol.high, is_size=is_size)
        copy.source = source
        return self._bindings.setdefault(symbol, copy.dim)

    def _map_dims(self, value: Any) -> Any:
        """Translate `value`, a dimension or nested tuples, to the model's symbols. An unknown symbol adds an input."""
        symbols = dims.find_symbols(value)
        for symbol in sorted(symbols, key=lambda outer_symbol: outer_symbol.serial):
            if symbol not in self._bindings:
                scalar = Tensor("size", _INT64, (), Lifetime.SUBGRAPH_INPUT)
                scalar.tracked_values = (self._clone_symbol(symbol, scalar, is_size=False),)
                self.symbols.append(symbol)
                self._scalars.append(scalar)
        return dims.substitute(value, self._bindings) if symbols else value

    def _map_operand(self, operand: Operand) -> Operand:
        if operand not in self._operands:
            self._operands[operand] = Tensor("", operand.dtype, operand.shape, Lifetime.CONSTANT_COPY, operand.value)
        return self._operands[operand]

    def _clone_definitions(self, operands: Sequence[Operand], lifetime: Lifetime) -> list[Operand]:
        copies: list[Operand] = [Tensor(operand.name, operand.dtype, (), lifetime) for operand in operands]
        for operand, copy in zip(operands, copies, strict=True):
            self._operands[operand] = copy
            for symbol in operand.get_defined_symbols():
                self._clone_symbol(symbol, copy, symbol.is_size)
        for operand, copy in zip(operands, copies, strict=True):
            copy.shape = self._map_dims(operand.shape)
            copy.tracked_values = operand.tracked_values and self._map_dims(operand.tracked_values)
        return copies

    def _clone_subgraph(self, graph: Subgraph) -> Subgraph:
        inputs = self._clone_definitions(graph.inputs, Lifetime.SUBGRAPH_INPUT)
        operations = [self._clone_operation(operation) for operation in graph.operations]
        return Subgraph(inputs, list(map(self._map_operand, graph.outputs)), operations, name=graph.name)

    def _clone_operation(self, operation: Operation) -> Operation:
        copy = replace(
            operation,
            inputs=list(map(self._map_operand, operation.inputs)),
            subgraphs=list(map(self._clone_subgraph, operation.subgraphs)),
            outputs=self._clone_definitions(operation.outputs, Lifetime.TEMPORARY_VARIABLE),
            attributes={name: self._map_dims(value) for name, value in operation.attributes.items()},
            checks=tuple(RuntimeCheck(*self._map_dims(tuple(check))) for check in operation.checks),
        )
        return copy.attach_outputs()


def _find_step_outputs(operations: list[Operation], live_operands: set[Operand]) -> list[Operand]:
    """Return the step's outputs: its `live_operands` results, and the results that define their sizes."""
    produced = [output for operation in operations for output in operation.outputs]
    live_outputs = {output for output in produced if output in live_operands} or set(produced[-1:])
    for output in reversed(produced):
        if output in live_outputs:
            live_outputs.update(dims.find_sources(output.get_dims()))
    return [output for output in produced if output in live_outputs]
