"""The registry of operation definitions: attribute types, shape rules, reference implementations and traits."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.graph import Shape

TensorType = tuple[np.dtype[Any], Shape]


class OperationDefinition(Struct, eq=False, kw_only=True):
    """Defines one kind of operation. Each function takes the inputs by position and the attributes by keyword."""

    kind: str
    infer: Callable[..., TensorType | list[TensorType]]
    """The shape rule. It calls `require` for every precondition of in-bounds access."""
    evaluate: Callable[..., Any] | None = None
    """The NumPy reference implementation, used for constant folding and to test kernels."""
    simplify: Callable[..., Any] | None = None
    """Returns an equivalent tensor that avoids the operation, or None."""
    attributes: type
    """The TypedDict of its attributes, which the graph verifier enforces."""
    description: str = ""
    """One line on its inputs and meaning, for the manual. Core operations have one, and backend operations do not."""
    is_elementwise: bool = False
    is_data_movement: bool = False
    """It only rearranges values, so `evaluate` also works on object arrays of dimensions."""
    is_foldable: bool = True
    estimate_folding_work: Callable[..., int] | None = None
    """Estimates the number of values that `evaluate` processes, if that can far exceed the operands' sizes."""
    is_pure: bool = True
    """It has no side effects, so CSE, code motion and dead-code elimination may apply."""


class _DefinitionTable(dict[str, OperationDefinition]):
    def __missing__(self, kind: str) -> OperationDefinition:
        """An unpickled graph can have core operations whose module nothing has imported."""
        load_core_operations()
        if kind not in self:
            raise KeyError(kind)
        return self[kind]


DEFINITIONS = _DefinitionTable()


def load_core_operations() -> None:
    """Import the modules of `nnrt.ir.operations`, so that DEFINITIONS has every core operation."""
    import pkgutil

    package = importlib.import_module("nnrt.ir.operations")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def define_operation(
    kind: str, infer: Callable[..., Any], evaluate: Callable[..., Any] | None = None, **fields: Any
) -> None:
    """Register the operation `kind`. `fields` are those of OperationDefinition, such as `attributes`."""
    assert kind not in DEFINITIONS, kind
    DEFINITIONS[kind] = OperationDefinition(kind=kind, infer=infer, evaluate=evaluate, **fields)


def document_function[Function: Callable[..., Any]](function: Function, name: str, docstring: str | None) -> Function:
    """Set the name and docstring of a factory-made array function, and return it."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = docstring
    return function
