"""Checks attribute values against the TypedDict that an operation declares. Only the graph verifier runs it."""

import functools
import typing
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAliasType, Union

type _Predicate = Callable[[Any], bool]


def find_attribute_error(attributes: Mapping[str, Any], declaration: Any) -> str | None:
    """Return how `attributes` violate the TypedDict `declaration`, or None if they conform to it."""
    fields = _compile_fields(declaration)
    if not declaration.__required_keys__ <= attributes.keys() <= fields.keys():
        return f"expected the attributes {sorted(fields)} of {declaration.__name__}, got {sorted(attributes)}"
    for name, value in attributes.items():
        annotation, is_valid = fields[name]
        if not is_valid(value):
            return f"attribute {name!r}: expected {getattr(annotation, '__name__', annotation)}, got {value!r}"
    return None


@functools.cache
def _compile_fields(declaration: Any) -> dict[str, tuple[Any, _Predicate]]:
    annotations = typing.get_type_hints(declaration, format=Format.FORWARDREF)
    return {name: (annotation, _compile_predicate(annotation)) for name, annotation in annotations.items()}


def _compile_predicate(annotation: Any) -> _Predicate:
    """Return a type test for `annotation`. Of the generic types, only tuples and lists have their items tested."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if isinstance(origin, TypeAliasType):
        return _compile_predicate(origin.__value__)
    if origin is Literal:
        return lambda value: value in arguments
    if origin is Union:
        alternatives = list(map(_compile_predicate, arguments))
        return lambda value: any(is_valid(value) for is_valid in alternatives)
    if (origin is list and arguments) or (origin is tuple and arguments[-1:] == (...,)):
        is_valid_item = _compile_predicate(arguments[0])
        return lambda value: isinstance(value, origin) and all(map(is_valid_item, value))
    if origin is tuple and arguments:
        predicates = list(map(_compile_predicate, arguments))
        return lambda value: (
            isinstance(value, tuple)
            and len(value) == len(predicates)
            and all(is_valid(item) for is_valid, item in zip(predicates, value, strict=True))
        )
    if typing.is_typeddict(origin):
        return lambda value: isinstance(value, dict) and find_attribute_error(value, origin) is None
    if origin is Any or not isinstance(origin, type) or typing.is_protocol(origin):
        return lambda _: True  # This includes a name that is imported only under TYPE_CHECKING.
    classes = (int, float) if origin is float else origin
    return lambda value: isinstance(value, classes)
