"""Builds the `if` operation.

Its only input is the condition. Its two subgraphs have no inputs and capture outer operands. The condition and
every integer scalar that a branch returns have symbolic values, so they stay in registers.
"""

from collections.abc import Callable, Sequence

import numpy as np

from nnrt.errors import ModelError, UnsupportedError
from nnrt.graph import Dim, Operand, Operation, dims
from nnrt.ir.attributes import NoAttributes, WhileAttributes
from nnrt.ir.builder import (
    Scope,
    create_symbolic_size,
    create_tensor,
    get_current_scope,
    get_symbolic_values,
    make_dims_tensor,
    require,
)
from nnrt.ir.operations.creation import TensorLike, asarray
from nnrt.ir.registry import define_operation
from nnrt.ir.scalars import define_value_symbols, is_scalar_integer, require_static_dim, to_dim, track_values
from nnrt.ir.tensor import Tensor
from nnrt.ir.variables import assign_variable, read_variable

Branch = Callable[[], Sequence[TensorLike]]


def _reject_emit(*_: object, **__: object) -> None:
    raise UnsupportedError("control flow must be built with `build_if` or `build_while`, not `emit`")


define_operation(
    "if",
    _reject_emit,
    attributes=NoAttributes,
    description="(condition): the outputs of the first subgraph if `condition` is true, else of the second.",
)
define_operation(
    "while",
    _reject_emit,
    attributes=WhileAttributes,
    description="(condition, *carries): repeats a subgraph that maps carries to (condition, *carries).",
)


def to_condition(condition: TensorLike) -> Dim:
    """Convert a single-element tensor, a dimension or a Python value to a dimension that is 0 or 1."""
    return to_dim(asarray(condition, bool))


def to_boundary_value(x: Tensor) -> Tensor:
    """Return `x` prepared to enter or leave a subgraph: an integer scalar must have a symbolic value."""
    return track_values(x) if is_scalar_integer(x) and x.value is None and not x.is_tracked else x


def uses_inner_symbol(value: object, defined: set[Operand]) -> bool:
    """Whether dimensions in `value` use a symbol whose source is in `defined`."""
    return any(symbol.source in defined for symbol in dims.find_symbols(value))


def build_if(condition: TensorLike, if_true: Branch, if_false: Branch, *, defer_errors: bool = False) -> list[Tensor]:
    """Emit a conditional that evaluates `if_true` or `if_false`, and return its results.

    With `defer_errors`, a branch that is invalid for these shapes fails only in an execution that takes it.
    """
    predicate = to_condition(condition)
    if not isinstance(predicate, dims.Expr):
        return [asarray(result) for result in (if_true if predicate else if_false)()]
    outer = get_current_scope()
    scopes, results, errors = [Scope(outer), Scope(outer)], [], dict[int, ModelError]()
    for branch_index, function in enumerate((if_true, if_false)):
        try:
            with scopes[branch_index]:
                results.append([asarray(result) for result in function()])
        except ModelError as error:
            if not defer_errors or errors:
                raise
            errors[branch_index] = error
    for branch_index, failure in errors.items():
        require(predicate if branch_index else dims.negate(predicate), str(failure))
        _splice_scope(scopes[1 - branch_index], outer)
        return results[0]
    if len(results[0]) != len(results[1]):
        raise ModelError(f"the branches must have equal result counts, got {len(results[0])} and {len(results[1])}")

    result_count, variables = len(results[0]), list(scopes[0].assigned | scopes[1].assigned)
    for scope, values in zip(scopes, results, strict=True):
        with scope:
            values += map(read_variable, variables)
    merged = _merge_results(predicate, scopes, results)
    for variable, value in zip(variables, merged[result_count:], strict=True):
        assign_variable(variable, value)
    return merged[:result_count]


def _splice_scope(inner: Scope, outer: Scope) -> None:
    outer.graph.operations += inner.graph.operations
    outer.assigned |= inner.assigned


def _merge_results(predicate: Dim, scopes: list[Scope], results: list[list[Tensor]]) -> list[Tensor]:
    defined = scopes[0].graph.get_defined_operands() | scopes[1].graph.get_defined_operands()
    merged: list[Tensor] = []
    outputs: list[Operand] = []
    for index, (a, b) in enumerate(zip(*results, strict=True)):
        if a.ndim != b.ndim and a.dtype == b.dtype:
            require_static_dim(predicate, f"the condition of branches whose results have ranks {a.ndim} and {b.ndim}")
        if a.dtype != b.dtype:
            raise ModelError(
                f"result {index} is {a.dtype} in one branch and {b.dtype} in the other: convert one with astype"
            )
        if a is b and (a.value is not None or a not in defined):
            merged.append(a)
        elif (selected := _select_symbolic_value(predicate, a, b, defined)) is not None:
            merged.append(selected)
        else:
            sizes = zip(a.shape, b.shape, strict=True)
            output = create_tensor(
                a.dtype,
                tuple(m if m == n and not uses_inner_symbol(m, defined) else create_symbolic_size() for m, n in sizes),
            )
            if is_scalar_integer(output):
                define_value_symbols(output)
            for scope, result in zip(scopes, (a, b), strict=True):
                with scope:
                    scope.graph.outputs.append(to_boundary_value(result))
            merged.append(output)
            outputs.append(output)
    operation = Operation(
        "if", [make_dims_tensor(predicate, bool)], outputs, subgraphs=[scope.graph for scope in scopes]
    )
    get_current_scope().append(operation)
    return merged


def _select_symbolic_value(predicate: Dim, a: Tensor, b: Tensor, defined: set[Operand]) -> Tensor | None:
    """Return a symbolic select if both results are known outside the branches, as in `p and q` on counters."""
    if a.shape != b.shape or (not a.is_tracked and not b.is_tracked and not is_scalar_integer(a)):
        return None
    symbolic_values = [get_symbolic_values(a), get_symbolic_values(b)]
    if any(values is None or uses_inner_symbol(list(values.flat), defined) for values in symbolic_values):
        return None

    def select_value(if_true: Dim, if_false: Dim) -> Dim:
        if a.dtype == bool and if_false in (0, predicate):
            return dims.all_of(predicate, if_true)
        return dims.select(predicate, if_true, if_false)

    return make_dims_tensor(np.frompyfunc(select_value, 2, 1)(*symbolic_values), a.dtype)
