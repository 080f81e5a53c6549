"""Looks up the schema of a standard ONNX operator in an opset, and validates nodes against it."""

import functools
import itertools
from collections.abc import Mapping, MutableSequence, Sequence
from copy import replace
from typing import Any

from msgspec import Struct

from nnrt.errors import ModelError
from nnrt.frontends.onnx.specification import AttributeProto, load_schemas
from nnrt.frontends.onnx.tensors import decode_text

ONNX = "onnx"
"""The `domain` of standard operations."""
MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
NEWEST_ML_OPSET = 5
OLDEST_OPSET, NEWEST_OPSET = 7, 29
type Opsets = Mapping[str, int]


def normalize_domain(name: str) -> str:
    return ONNX if name in ("", "ai.onnx") else name


class Schema(Struct, frozen=True):
    version: int
    """The opset that last changed the operator."""
    input_counts: Sequence[int]
    """The minimum and the maximum."""
    output_counts: Sequence[int]
    required_inputs: Sequence[str | None]
    """For each input, its name if it is required, otherwise None."""
    attribute_types: dict[str, int]
    required_attributes: Sequence[str]
    defaults: dict[str, Any]
    has_body: bool
    """Whether it defines the operator as a function of simpler ones."""

    def validate_node(self, inputs: Sequence[str], output_count: int, attributes: Sequence[AttributeProto]) -> None:
        _check_count("inputs", len(inputs), *self.input_counts)
        _check_count("outputs", output_count, *self.output_counts)
        for name, input_name in zip(self.required_inputs, inputs, strict=False) if "" in inputs else ():
            if name and not input_name:
                raise ModelError(f"required input {name!r} is missing")
        for attribute in attributes:
            expected_type = self.attribute_types.get(attribute.name)
            if expected_type is None and not decode_text(attribute.name).startswith("__"):
                raise ModelError(f"the schema has no attribute {attribute.name!r} in this opset")
            if expected_type is not None and attribute.type != expected_type:
                get_name = AttributeProto.AttributeType.Name
                raise ModelError(
                    f"attribute {attribute.name!r} has the wrong type: "
                    f"expected {get_name(expected_type)}, got {get_name(attribute.type)}"
                )
        for name in self.required_attributes:
            if all(attribute.name != name for attribute in attributes):
                raise ModelError(f"required attribute {name!r} is missing")


def _check_count(role: str, count: int, min_count: int, max_count: int) -> None:
    if not min_count <= count <= max_count:
        bound = f"at least {min_count}" if count < min_count else f"at most {max_count}"
        raise ModelError(f"expected {bound} {role}, got {count}")


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, kind: str, opset: int) -> Schema | None:
    """Return the schema of a standard operator in `opset`, or None if it has none."""
    for schema in itertools.starmap(Schema, load_schemas(kind) if domain == ONNX else ()):
        if schema.version <= opset:
            return replace(schema, defaults={name: to_python_value(value) for name, value in schema.defaults.items()})
    return None


def to_python_value(value: Any) -> Any:
    """Convert an attribute value: a list to a tuple, and bytes to str."""
    if isinstance(value, MutableSequence):
        return tuple(map(to_python_value, value))
    return decode_text(value) if isinstance(value, bytes) else value
