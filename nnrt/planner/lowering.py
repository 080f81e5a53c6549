"""Lowers a model to core operations for one variant of its inputs, specializing only where lowering requires it."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends import dispatch
from nnrt.graph import Dim, Lifetime, ModelGraph, Operand, Subgraph, dims
from nnrt.graph.specialization import NonzeroSizesRequired, SpecializationRequired
from nnrt.ir import builder
from nnrt.ir.variables import read_variable
from nnrt.planner.empty_sizes import InputScope
from nnrt.planner.options import MAX_SPECIALIZED_BYTES, InputVariant, SymbolicSize


class LoweredModel(Struct, frozen=True):
    graph: Subgraph
    is_input_omitted: list[bool]
    specialized_values: list[bytes | None]
    """For each graph input, the value that the plan is specialized to, or None."""
    updated_variables: list[int]


def lower_variant(model: ModelGraph, variants: Sequence[InputVariant | None]) -> LoweredModel:
    """Lower `model`, retrying with the constant values, nonzero sizes or static sizes that lowering requires.

    `variants` lists the model's inputs and then its variables. An omitted input is None.
    """
    constant_inputs = {index for index, variant in enumerate(variants) if variant and variant.is_constant}
    current_sizes = {size: x.shape[axis] for x in variants if x for axis, size in x.symbolic.items()}
    static_sizes: set[SymbolicSize] = set()
    names = [spec.name for spec in model.inputs] + [variable.name for variable in model.variables]
    while True:
        scope = InputScope({size for size, value in current_sizes.items() if value == 0})
        with scope:
            inputs = {
                index: scope.add_input(
                    variant.dtype,
                    _build_input_shape(variant, index in constant_inputs, static_sizes, scope.symbols),
                    names[index],
                )
                for index, variant in enumerate(variants)
                if variant is not None
            }
            possibly_empty = {size for size, symbol in scope.symbols.items() if symbol.low == 0}
            try:
                return _lower_model(model, variants, inputs, constant_inputs)
            except NonzeroSizesRequired as request:
                nonzero_sizes = {size for size in possibly_empty if scope.symbols[size] in request.symbols}
            except SpecializationRequired as request:
                required_inputs = {index for index, x in inputs.items() if x in request.inputs}
                required_sizes = {size for size, symbol in scope.symbols.items() if symbol in request.sizes}
                if not (nonzero_sizes := required_sizes & possibly_empty):
                    if (
                        not (required_inputs or required_sizes)
                        or None in current_sizes.values()
                        or not all(_can_specialize(variants[index]) for index in required_inputs)
                    ):
                        raise
                    constant_inputs |= required_inputs
                    static_sizes |= required_sizes
            except ModelError, UnsupportedError:
                if not (nonzero_sizes := possibly_empty):
                    raise
        for operation in scope.graph.walk_operations():
            operation.detach_outputs()
        for size in nonzero_sizes:
            size.minimum = 1
        static_sizes |= {size for size in nonzero_sizes if current_sizes[size] == 0}


def _can_specialize(variant: InputVariant | None) -> bool:
    return variant is not None and variant.value is not None and variant.value.nbytes <= MAX_SPECIALIZED_BYTES


def _build_input_shape(
    variant: InputVariant, is_constant: bool, static_sizes: set[SymbolicSize], symbols: dict[SymbolicSize, dims.Symbol]
) -> list[Dim]:
    shape: list[Any] = list(variant.shape)
    for axis, size in variant.symbolic.items():
        if not is_constant and size not in static_sizes:
            shape[axis] = symbols.setdefault(size, dims.Symbol(size.name, low=size.minimum)).dim
    return shape


def _lower_model(
    model: ModelGraph, variants: Sequence[Any], inputs: Mapping[int, Operand], constant_inputs: set[int]
) -> LoweredModel:
    scope, input_count = builder.get_current_scope(), len(model.inputs)
    arguments: list[Any] = [
        builder.make_constant(variant.value.copy()) if index in constant_inputs else inputs.get(index)
        for index, variant in enumerate(variants)
    ]
    scope.build.variables.update(zip(model.variables, arguments[input_count:], strict=True))
    outputs = dispatch.lower_model(model, arguments[:input_count])
    updated_indexes = [
        index
        for index, variable in enumerate(model.variables)
        if read_variable(variable) is not arguments[input_count + index]
    ]
    scope.graph.outputs = [*outputs, *(read_variable(model.variables[index]) for index in updated_indexes)]
    for index in updated_indexes:  # They correspond to the last outputs, in order.
        inputs[input_count + index].lifetime = Lifetime.VARIABLE
    values = [variants[index].value.tobytes() if index in constant_inputs else None for index in inputs]
    return LoweredModel(scope.graph, [variant is None for variant in variants], values, updated_indexes)
