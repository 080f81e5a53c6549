"""Parses the notation of operation signatures, and defines the type constraints that it names."""

import re
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from nnrt.frontends.nnapi.specification.enumerations import OperandType
from nnrt.frontends.nnapi.specification.operands import is_quantized
from nnrt.graph import Operand, Quantization
from nnrt.limits import limits

_PARAMETER = re.compile(r"(?:(\w+):)?(\w+)(?:\[([\w,]+)\]|\{(\d*)-(\d*)\})?([=?*]*)")
Types = tuple[OperandType, ...]


class TypeConstraint(Struct, frozen=True):
    get_allowed_types: Callable[[OperandType, Types], Types]
    """Returns the allowed operand types, from the operation's primary type and its `Signature.secondary_types`."""
    quantization: Callable[[Operand], Quantization] | None = None
    """Returns the quantization parameters that a quantized operand must have."""
    channel_dim: int | None = None
    """The axis along which the operand may be quantized per channel."""


def _allow_only(kind: OperandType) -> Callable[[OperandType, Types], Types]:
    return lambda primary_type, secondary_types: (kind,)


def _allow_primary(primary_type: OperandType, secondary_types: Types) -> Types:
    return (primary_type,)


def _allow_if_quantized(kind: OperandType) -> Callable[[OperandType, Types], Types]:
    return lambda primary_type, secondary_types: (kind if is_quantized(primary_type) else primary_type,)


def _allow_primary_or_per_channel(primary_type: OperandType, secondary_types: Types) -> Types:
    return (primary_type, OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL) if is_quantized(primary_type) else (primary_type,)


def _allow_float_scalar(primary_type: OperandType, secondary_types: Types) -> Types:
    return (OperandType.FLOAT16 if primary_type is OperandType.TENSOR_FLOAT16 else OperandType.FLOAT32,)


def _allow_element_scalar(primary_type: OperandType, secondary_types: Types) -> Types:
    return _allow_float_scalar(primary_type, secondary_types) if "FLOAT" in primary_type.name else (OperandType.INT32,)


PRIMARY_CONSTRAINTS = ("T", "S", "unit")
"""The first parameter with one of these constraints determines the operation's primary type."""
TYPE_CONSTRAINTS = {
    "T": TypeConstraint(_allow_primary),
    "S": TypeConstraint(_allow_primary),  # All of an operation's S operands have the same quantization.
    "U": TypeConstraint(lambda primary_type, secondary_types: secondary_types),
    "int": TypeConstraint(_allow_only(OperandType.INT32)),
    "bool": TypeConstraint(_allow_only(OperandType.BOOL)),
    "real": TypeConstraint(_allow_float_scalar),
    "element": TypeConstraint(_allow_element_scalar),
    "ints": TypeConstraint(_allow_only(OperandType.TENSOR_INT32)),
    "bools": TypeConstraint(_allow_only(OperandType.TENSOR_BOOL8)),
    "probability": TypeConstraint(_allow_primary, lambda x: Quantization(1 / 256, np.iinfo(x.dtype).min)),
    "unit": TypeConstraint(_allow_primary, lambda x: Quantization(1 / 128, np.iinfo(x.dtype).min + 128)),
    "filters": TypeConstraint(_allow_primary_or_per_channel, channel_dim=0),
    "depthwise": TypeConstraint(_allow_primary_or_per_channel, channel_dim=3),
    "bias": TypeConstraint(_allow_if_quantized(OperandType.TENSOR_INT32)),
    "boxes": TypeConstraint(_allow_if_quantized(OperandType.TENSOR_QUANT16_ASYMM), lambda x: Quantization(1 / 8)),
    "anchors": TypeConstraint(_allow_if_quantized(OperandType.TENSOR_QUANT16_SYMM), lambda x: Quantization(1 / 8)),
    "symmetric16": TypeConstraint(_allow_only(OperandType.TENSOR_QUANT16_SYMM)),
    "cell16": TypeConstraint(_allow_only(OperandType.TENSOR_QUANT16_SYMM), lambda x: Quantization(2**-11)),
}


class Parameter(Struct, frozen=True):
    name: str
    type: str
    sizes: tuple[str, ...] | None
    min_rank: int
    max_rank: int | None
    is_image: bool
    shares_shape: bool
    is_optional: bool
    is_variadic: bool

    @staticmethod
    def from_notation(text: str) -> Parameter:
        match = _PARAMETER.fullmatch(text)
        assert match and match[2] in TYPE_CONSTRAINTS, text
        name, kind, shape, min_rank, max_rank, modifiers = match.groups()
        sizes = ("_",) * 4 if shape == "image" else tuple(shape.split(",")) if shape else None
        ranks = (len(sizes), len(sizes)) if sizes else (int(min_rank or 0), int(max_rank) if max_rank else None)
        return Parameter(
            name or "output",
            kind,
            sizes,
            *ranks,
            shape == "image",
            "=" in modifiers,
            "?" in modifiers,
            "*" in modifiers,
        )

    def accepts_rank(self, rank: int) -> bool:
        return self.min_rank <= rank <= (self.max_rank or limits.rank)

    def describe_ranks(self) -> str:
        if self.max_rank is None:
            return f"at least {self.min_rank}"
        if self.min_rank == self.max_rank:
            return str(self.min_rank)
        return f"{self.min_rank} to {self.max_rank}" if self.min_rank else f"at most {self.max_rank}"


class ParameterList(Struct, frozen=True):
    parameters: tuple[Parameter, ...]
    lengths: tuple[int, ...]
    """The valid operand counts."""

    @staticmethod
    def from_notation(text: str) -> ParameterList:
        parameters: list[Parameter] = []
        lengths = []
        for group in text.split("|"):
            parameters += map(Parameter.from_notation, group.split())
            lengths.append(len(parameters))
        return ParameterList(tuple(parameters), tuple(lengths))

    @property
    def is_variadic(self) -> bool:
        return any(parameter.is_variadic for parameter in self.parameters)

    def expand_to_count(self, count: int) -> list[Parameter] | None:
        """Return the parameter of each of `count` operands, or None if `count` is not valid."""
        repeats = count - len(self.parameters) + 1
        if self.is_variadic and repeats > 0:
            return [parameter for parameter in self.parameters for _ in range(repeats if parameter.is_variadic else 1)]
        return list(self.parameters[:count]) if count in self.lengths else None


class Signature(Struct, frozen=True):
    types: Types
    """The allowed primary types."""
    secondary_types: Types
    """The allowed types of parameters with the constraint U."""
    inputs: ParameterList
    outputs: ParameterList

    @staticmethod
    def from_notation(types: Types, secondary_types: Types, inputs: str, outputs: str) -> Signature:
        return Signature(
            types, secondary_types, ParameterList.from_notation(inputs), ParameterList.from_notation(outputs)
        )
