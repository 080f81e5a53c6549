"""Inlines a call to a Model into the function that is being traced."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnrt import ops
from nnrt.errors import InputError, ModelError, UnsupportedError
from nnrt.frontends import dispatch
from nnrt.graph import ModelGraph, Operand, TensorSpec, dims
from nnrt.graph.specs import STRING, find_spec_index, get_storage_spec
from nnrt.ir.builder import emit, get_current_scope, require
from nnrt.ir.operations.creation import TensorLike
from nnrt.ir.scalars import to_dim
from nnrt.ir.tensor import Tensor
from nnrt.outputs import get_outputs_class


def call_model(model: ModelGraph, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """Apply `model` to tensors, passed by position or as one mapping, and return its Outputs."""
    try:
        get_current_scope()
    except ModelError:
        raise ModelError("a Model can be called only inside nnrt.trace: to run it, use nnrt.Runtime(model)") from None
    inputs = [
        _conform_input(spec, value)
        for spec, value in zip(model.inputs, _order_arguments(model, arguments), strict=True)
    ]
    outputs_class = get_outputs_class([spec.name for spec in model.outputs], [spec.aliases for spec in model.outputs])
    return outputs_class(map(_decode_output, model.outputs, dispatch.lower_model(model, inputs), strict=True))


def _require_numeric_tensor(spec: TensorSpec) -> None:
    if spec.kind != "tensor" or spec.dtype == STRING:
        raise UnsupportedError(f"{spec.name!r} is {spec.type_name}: a traced function has only numeric tensors")


def _decode_output(spec: TensorSpec, x: Tensor) -> Tensor:
    """A bfloat16 output is float32, and ZipMap's is its matrix of scores. An optional output must hold a value."""
    if spec.kind == "map_sequence":
        return x
    _require_numeric_tensor(spec)
    if not (spec.optional and spec.encoding):
        return x
    require(x.shape[0], "the optional is empty")
    return x[0]


def _order_arguments(model: ModelGraph, arguments: Sequence[Any]) -> list[Any]:
    names = [spec.name for spec in model.inputs]
    if len(arguments) != 1 or not isinstance(arguments[0], Mapping):
        if len(arguments) > len(names):
            raise InputError(f"the model takes {len(names)} inputs, {names}, got {len(arguments)}")
        return [*arguments, *[None] * (len(names) - len(arguments))]
    values = [None] * len(names)
    for name, value in arguments[0].items():
        values[find_spec_index(name, model.inputs, "input")] = value
    return values


def _conform_input(spec: TensorSpec, value: TensorLike) -> Tensor | None:
    """Convert `value` to the dtype and static sizes of `spec`, by the rules of `Runtime.execute`."""
    if value is None:
        if spec.optional:
            return None
        raise InputError(f"input {spec.name!r} is missing")
    _require_numeric_tensor(spec)
    x = _convert_dtype(get_storage_spec(spec), value)
    if spec.shape is None:
        return x
    shape = tuple(
        expected if isinstance(expected, int) else size for expected, size in zip(spec.shape, x.shape, strict=False)
    )
    is_shape_valid = dims.all_of(x.ndim == len(spec.shape), *map(dims.equal, shape, x.shape, strict=False))
    if is_shape_valid == 0:
        raise InputError(f"input {spec.name!r} must have shape {spec.shape}, but has {x.shape}")
    require(
        is_shape_valid,
        f"input {spec.name!r} must have shape {spec.shape}, but has ({', '.join(['{}'] * x.ndim)})",
        *x.shape,
    )
    return emit("reshape", x, shape=shape)


def _convert_dtype(spec: TensorSpec, value: TensorLike) -> Tensor:
    x = ops.asarray(value)
    if x.dtype == spec.dtype:
        return x
    kinds, is_python = {x.dtype.kind, spec.dtype.kind}, not isinstance(value, Operand | np.ndarray | np.generic)
    if kinds == {"f"} or (is_python and spec.dtype.kind == "f"):
        return ops.asarray(value, spec.dtype)
    if not kinds <= {"i", "u"} or (spec.quantization and not is_python):
        conversion = "nnrt.ops.quantize" if spec.quantization else f".astype('{spec.dtype}')"
        raise InputError(f"input {spec.name!r} must be {spec.dtype}, but is {x.dtype}: convert it with {conversion}")
    if not np.can_cast(x.dtype, spec.dtype):
        source_limits, target_limits = np.iinfo(x.dtype), np.iinfo(spec.dtype)
        low, high = (
            ops.asarray(bound, x.dtype)
            for bound in (max(source_limits.min, target_limits.min), min(source_limits.max, target_limits.max))
        )
        require(to_dim(ops.all((x >= low) & (x <= high))), f"input {spec.name!r} has values beyond {spec.dtype}")
    return x.astype(spec.dtype)
