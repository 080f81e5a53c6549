"""Propagates "dequantize" later and "quantize" earlier, so that arithmetic is adjacent to them and can be fused.

Data movement then runs on quantized values, with unchanged results.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnrt.graph import Operand, Operation
from nnrt.ir.builder import emit, evaluate_operation, make_constant
from nnrt.ir.shapes import replace_axis
from nnrt.passes.rewriting import UseCounts, get_uniform_value, match_producer, rule


def _quantize_scalar(value: float, quantize: Operation) -> int | None:
    """Return `value` as `quantize` converts it, or None unless its parameters are constant and per-tensor."""
    scale, zero_point = map(get_uniform_value, quantize.inputs[1:])
    if scale is None or zero_point is None or not scale > 0:
        return None
    arguments = [np.float32(value), np.float32(scale), np.int32(zero_point)]
    return int(evaluate_operation("quantize", arguments, quantize.attributes, [quantize.outputs[0].dtype])[0])


def _match_dequantize(operand: Operand) -> Operation | None:
    """Return the "dequantize" that produces `operand`, unless it broadcasts its input."""
    operation = match_producer(operand, "dequantize")
    return operation if operation and operation.inputs[0].shape == operand.shape else None


def _emit_scalar_parameters(operation: Operation) -> list[Operand] | None:
    parameters = operation.inputs[1:]
    return [emit("reshape", x, shape=()) for x in parameters] if all(x.size == 1 for x in parameters) else None


def _move_parameter(parameter: Operand, movement: Operation) -> Operand | None:
    """Apply `movement` to a scale or zero point, so that it broadcasts against the result. None if that is
    impossible.
    """
    if parameter.size == 1:
        return emit("reshape", parameter, shape=())
    attributes, rank = movement.attributes, movement.inputs[0].ndim
    parameter = emit("reshape", parameter, shape=(1,) * (rank - parameter.ndim) + parameter.shape)
    if movement.kind == "reshape":
        is_last_axis = parameter.size == parameter.shape[-1] and attributes["shape"][-1:] == parameter.shape[-1:]
        return emit("reshape", parameter, shape=parameter.shape[-1:]) if is_last_axis else None
    if movement.kind == "take" and parameter.shape[attributes["axis"]] == 1:
        ones = (1,) * movement.inputs[1].ndim
        return emit("reshape", parameter, shape=replace_axis(parameter.shape, attributes["axis"], *ones))
    if any(
        size not in (1, input_size) for size, input_size in zip(parameter.shape, movement.inputs[0].shape, strict=True)
    ):
        return None
    if movement.kind == "slice":
        attributes = {
            name: tuple(default if size == 1 else x for size, x in zip(parameter.shape, attributes[name], strict=True))
            for name, default in (("starts", 0), ("sizes", 1), ("steps", 1))
        }
    return emit(movement.kind, parameter, *movement.inputs[1:], **attributes)


@rule("move_quantized", kinds=("reshape", "transpose", "slice", "take"))
def move_quantized(operation: Operation, _: UseCounts) -> Any:
    """Move a reshape, transpose, slice or take of a dequantized tensor before the dequantize."""
    if not (source := _match_dequantize(operation.inputs[0])):
        return None
    scale, zero_point = (_move_parameter(parameter, operation) for parameter in source.inputs[1:])
    if scale is None or zero_point is None:
        return None
    quantized = emit(operation.kind, source.inputs[0], *operation.inputs[1:], **operation.attributes)
    return emit("dequantize", quantized, scale, zero_point)


@rule("pool_quantized", kinds=("pool",))
def pool_quantized(operation: Operation, _: UseCounts) -> Any:
    """Move a max pool of a dequantized tensor before the dequantize."""
    source = _match_dequantize(operation.inputs[0])
    if operation.attributes["function"] != "max" or not source or not (get_uniform_value(source.inputs[1]) or 0) > 0:
        return None
    parameters = _emit_scalar_parameters(source)
    return parameters and emit("dequantize", emit("pool", source.inputs[0], **operation.attributes), *parameters)


@rule("pad_quantized", kinds=("pad",))
def pad_quantized(operation: Operation, _: UseCounts) -> Any:
    """Rewrite zero padding of a dequantized tensor into padding with the zero point before the dequantize."""
    source = _match_dequantize(operation.inputs[0])
    if not source or get_uniform_value(operation.inputs[1]) != 0 or not (parameters := _emit_scalar_parameters(source)):
        return None
    quantized, zero_point = source.inputs[0], get_uniform_value(parameters[1])
    if zero_point is None or not np.iinfo(quantized.dtype).min <= zero_point <= np.iinfo(quantized.dtype).max:
        return None
    if parameters[0].value is None or not np.isfinite(parameters[0].value):
        return None  # A NaN or infinite scale would reach the padding.
    return emit(
        "dequantize",
        emit("pad", quantized, make_constant(zero_point, quantized.dtype), **operation.attributes),
        *parameters,
    )


def _get_parameter_values(operation: Operation) -> tuple[Any, ...] | None:
    values = tuple(map(get_uniform_value, operation.inputs[1:]))
    return None if None in values else values


@rule("concat_quantized", kinds=("concat",))
def concat_quantized(operation: Operation, _: UseCounts) -> Any:
    """Move a concat of tensors that are dequantized with equal parameters before one dequantize."""
    sources = [source for part in operation.inputs if (source := _match_dequantize(part))]
    quantizations = {(source.inputs[0].dtype, _get_parameter_values(source)) for source in sources}
    if len(sources) < len(operation.inputs) or len(quantizations) > 1 or not _get_parameter_values(sources[0]):
        return None
    parameters = _emit_scalar_parameters(sources[0])
    quantized: Sequence[Operand] = [source.inputs[0] for source in sources]
    return parameters and emit("dequantize", emit("concat", *quantized, **operation.attributes), *parameters)


@rule("cancel_requantization", kinds=("quantize",))
def cancel_requantization(operation: Operation, _: UseCounts) -> Any:
    """Replace a dequantize and a quantize that have equal parameters with their input."""
    source, values = _match_dequantize(operation.inputs[0]), _get_parameter_values(operation)
    # float32 represents every difference of 16-bit values, with a margin for rounding a product and a quotient.
    is_exact = values is not None and 1e-30 < values[0] < 1e30 and abs(values[1]) < 1 << 17
    if source and is_exact and values == _get_parameter_values(source) and source.inputs[0].dtype.itemsize <= 2:
        return source.inputs[0]
    return None


@rule("drop_implied_clip", kinds=("quantize",))
def drop_implied_clip(operation: Operation, _: UseCounts) -> Any:
    """Remove a minimum or maximum before a quantize whose saturation already implies it."""
    clip = match_producer(operation.inputs[0], "minimum", "maximum")
    if not clip or (bound := get_uniform_value(clip.inputs[1])) is None:
        return None
    limits = np.iinfo(operation.outputs[0].dtype)
    if np.isnan(bound) or _quantize_scalar(bound, operation) != (limits.max if clip.kind == "minimum" else limits.min):
        return None
    return emit("quantize", clip.inputs[0], *operation.inputs[1:], **operation.attributes)


@rule("hoist_quantize", kinds=("quantize",))
def hoist_quantize(operation: Operation, uses: UseCounts) -> Any:
    """Move a per-tensor quantize before the reshape, transpose or concat that produces its input."""
    movement = uses.match_sole_producer(operation.inputs[0], "reshape", "transpose", "concat")
    if not movement or any(x.value is None for x in operation.inputs[1:]):
        return None
    if not (parameters := _emit_scalar_parameters(operation)):
        return None
    parts = [emit("quantize", part, *parameters, **operation.attributes) for part in movement.inputs]
    return emit(movement.kind, *parts, **movement.attributes)


@rule("keep_fitted_zero_point", kinds=("cast",))
def keep_fitted_zero_point(operation: Operation, _: UseCounts) -> Any:
    """Replace a dynamic zero point that is cast to uint8 and back with the original.

    ONNX passes the zero point as a uint8 scalar, which represents it exactly.
    """
    narrowed = match_producer(operation.inputs[0], "cast")
    if narrowed and operation.inputs[0].dtype == np.uint8 and match_producer(narrowed.inputs[0], "fit_quantization"):
        return narrowed.inputs[0]
    return None


def evaluate_constant(operand: Operand) -> np.ndarray | None:
    """Return the value of a constant or of a dequantized constant, else None."""
    source = _match_dequantize(operand)
    if source and all(x.value is not None for x in source.inputs):
        return evaluate_operation("dequantize", [x.value for x in source.inputs], {}, [operand.dtype])[0]
    return operand.value


@rule("dequantize_constant", kinds=("dequantize",))
def dequantize_constant(operation: Operation, _: UseCounts) -> Any:
    """Fold a dequantize of constants into a float constant."""
    value = evaluate_constant(operation.outputs[0])
    return None if value is None else make_constant(value)


QDQ_PROPAGATION_RULES = (
    move_quantized,
    pool_quantized,
    pad_quantized,
    concat_quantized,
    cancel_requantization,
    drop_implied_clip,
    hoist_quantize,
    keep_fitted_zero_point,
)
