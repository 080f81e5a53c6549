"""Binds an operation's operands to the parameters of its signature, and checks their types, shapes and quantization."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from nnrt.errors import ModelError
from nnrt.frontends.nnapi.specification.operands import describe_operand, is_quantized
from nnrt.frontends.nnapi.specification.parameters import (
    PRIMARY_CONSTRAINTS,
    TYPE_CONSTRAINTS,
    Parameter,
    ParameterList,
    Signature,
    Types,
)
from nnrt.frontends.nnapi.specification.signatures import SIGNATURES
from nnrt.graph import Dim, Lifetime, Operand, Operation, Quantization, dims
from nnrt.ir.builder import require

_BIAS_SCALE_TOLERANCE = 1e-5  # Relative. Exporters round the product of two scales in different ways.


class Argument(Struct, frozen=True):
    """An operand bound to a parameter. `index` counts within the operation's inputs or within its outputs."""

    parameter: Parameter
    operand: Operand
    is_output: bool
    index: int

    def __str__(self) -> str:
        name = "" if self.parameter.name == "output" else f" ({self.parameter.name})"
        return f"{'output' if self.is_output else 'input'} {self.index}{name}, {describe_operand(self.operand)},"


def bind_arguments(operation: Operation) -> list[Argument]:
    """Return the input and then the output arguments, under the overload that matches their counts and types."""
    overloads = SIGNATURES[operation.kind]
    for direction, count in (("inputs", len(operation.inputs)), ("outputs", len(operation.outputs))):
        parameter_lists = [getattr(signature, direction) for signature in overloads]
        overloads = [signature for signature in overloads if getattr(signature, direction).expand_to_count(count)]
        if not overloads:
            raise ModelError(f"expected {_describe_counts(parameter_lists)} {direction}, got {count}")

    attempts = [
        (arguments := _make_arguments(operation, signature), _find_type_mismatches(arguments, signature))
        for signature in overloads
    ]
    arguments, mismatches = min(attempts, key=lambda attempt: len(attempt[1]))
    for argument, allowed in mismatches:
        names = " or ".join(kind.name for kind in allowed)
        raise ModelError(f"{argument} has the wrong type: expected {names}, got {argument.operand.declared.type.name}")
    return arguments


def _describe_counts(parameter_lists: Sequence[ParameterList]) -> str:
    counts = sorted({length for parameters in parameter_lists for length in parameters.lengths})
    return " or ".join(map(str, counts)) + " or more" * parameter_lists[0].is_variadic


def _make_arguments(operation: Operation, signature: Signature) -> list[Argument]:
    directions = ((False, signature.inputs, operation.inputs), (True, signature.outputs, operation.outputs))
    return [
        Argument(parameter, operands[index], is_output, index)
        for is_output, parameters, operands in directions
        for index, parameter in enumerate(parameters.expand_to_count(len(operands)) or ())
    ]


def _find_type_mismatches(arguments: list[Argument], signature: Signature) -> list[tuple[Argument, Types]]:
    first = next(argument for argument in arguments if argument.parameter.type in PRIMARY_CONSTRAINTS)
    primary_type = first.operand.declared.type
    if primary_type not in signature.types:
        return [(first, signature.types)] * len(arguments)  # The other types derive from it, so all mismatch.
    expected = (
        (argument, TYPE_CONSTRAINTS[argument.parameter.type].get_allowed_types(primary_type, signature.secondary_types))
        for argument in arguments
    )
    return [(argument, allowed) for argument, allowed in expected if argument.operand.declared.type not in allowed]


def check_shapes(argument_shapes: Iterable[tuple[Argument, Sequence[Dim | None]]]) -> None:
    """Check declared or inferred shapes against the signature's ranks and sizes. None is an unknown size."""
    bound_sizes: dict[str, tuple[Dim, str]] = {}

    def unify_size(name: str, size: Dim | None, description: str) -> None:
        if size is not None and name != "_":
            expected, source = (
                (int(name), "") if name.isdigit() else bound_sizes.setdefault(name, (size, f" to match {description}"))
            )
            message = f"{description} is {{}}, expected {{}}{source.rstrip(',')}"
            require(dims.equal(size, expected), message, size, expected)

    for argument, shape in argument_shapes:
        parameter = argument.parameter
        if not parameter.accepts_rank(len(shape)):
            raise ModelError(f"{argument} must have rank {parameter.describe_ranks()}, got {len(shape)}")
        if parameter.name == "x":
            unify_size("rank", len(shape), f"the rank of {argument}")
        if parameter.shares_shape:
            unify_size("=", len(shape), f"the rank of {argument}")
        for axis, size in enumerate(shape):
            if parameter.sizes:
                unify_size(parameter.sizes[axis], size, f"axis {axis} of {argument}")
            if parameter.shares_shape:
                unify_size(f"={axis}", size, f"axis {axis} of {argument}")


def validate_operation(operation: Operation) -> list[Argument]:
    """Bind the operands, and check their lifetimes, declared shapes and quantization."""
    arguments = bind_arguments(operation)
    present = []
    for argument in arguments:
        lifetime = argument.operand.lifetime
        if lifetime is Lifetime.NO_VALUE and not argument.parameter.is_optional:
            raise ModelError(f"{argument} has no value, but is required")
        # A call may omit an optional model input, in which case its declaration does not apply.
        if not argument.parameter.is_optional or lifetime not in (Lifetime.NO_VALUE, Lifetime.SUBGRAPH_INPUT):
            present.append(argument)
    shapes = ((argument, argument.operand.declared.shape) for argument in present)
    check_shapes((argument, shape) for argument, shape in shapes if shape is not None)
    if any(is_quantized(argument.operand.declared.type) for argument in present):
        _check_quantization(operation.kind, present)
    return arguments


def _check_quantization(kind: str, arguments: list[Argument]) -> None:
    quantizations = {argument: argument.operand.quantization for argument in arguments}
    by_name = {argument.parameter.name: argument.operand.quantization for argument in arguments}
    shared = next((argument for argument in arguments if argument.parameter.type == "S"), None)
    for argument, quantization in quantizations.items():
        constraint = TYPE_CONSTRAINTS[argument.parameter.type]
        if argument.parameter.type == "bias":
            _check_bias(argument, by_name["x"], by_name["filters"])
        elif quantization is None or not is_quantized(argument.operand.declared.type):
            continue
        elif constraint.quantization and quantization != (expected := constraint.quantization(argument.operand)):
            raise ModelError(
                f"{argument} must have {_describe_quantization(expected)}, got {_describe_quantization(quantization)}"
            )
        elif shared and argument.parameter.type == "S" and quantization != quantizations[shared]:
            actual, required = map(_describe_quantization, (quantization, quantizations[shared]))
            raise ModelError(f"{argument} has {actual}, but {shared} has {required}")
        elif constraint.channel_dim is not None and quantization.axis not in (None, constraint.channel_dim):
            raise ModelError(f"{argument} must have channel_dim {constraint.channel_dim}, got {quantization.axis}")
    if kind == "MUL" and _get_scale(by_name["output"]) <= (
        min_scale := _get_scale(by_name["x"]) * _get_scale(by_name["y"])
    ):
        raise ModelError(
            f"{arguments[-1]} must have a scale above the product of the input scales, {min_scale},"
            f" got {_get_scale(by_name['output'])}"
        )


def _check_bias(bias: Argument, x: Quantization | None, filters: Quantization | None) -> None:
    expected, scale = _get_scale(x) * _get_scale(filters), _get_scale(bias.operand.quantization)
    if not math.isclose(scale, expected, rel_tol=_BIAS_SCALE_TOLERANCE):
        reason = "the product of the input's and the filters' scales" if expected else "for per-channel filters"
        raise ModelError(f"{bias} must have scale {expected:.7g}, {reason}, got {scale:.7g}")


def _get_scale(quantization: Quantization | None) -> float:
    """Return the `scale` field of NNAPI's operand type: the per-tensor scale, or 0 if there is none."""
    return quantization.scale if quantization and isinstance(quantization.scale, float) else 0.0


def _describe_quantization(quantization: Quantization | None) -> str:
    return f"scale {_get_scale(quantization):.7g} and zero_point {quantization.zero_point if quantization else 0}"
