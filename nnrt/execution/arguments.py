"""The slow path for a call's arguments: it orders and converts them, or raises an InputError that names the tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnrt.errors import InputError
from nnrt.graph import TensorSpec
from nnrt.graph.specs import STRING, find_spec_index, is_bfloat16
from nnrt.limits import limits

# NumPy's kind of an array, and then of the input that it may be converted to. "O" stands for strings.
_CONVERTIBLE_KINDS = frozenset("ff bb ii iu ui uu OO SO TO UO".split())


def order_arguments(argument: Any, specs: Sequence[TensorSpec], role: str) -> tuple[Any, ...]:
    """Return one value for each of `specs`, None where omitted. `role` is "input" or "output", for error messages."""
    names = [spec.name for spec in specs]
    if isinstance(argument, Mapping):
        values: dict[int, Any] = {}
        for name, value in argument.items():
            index = find_spec_index(name, specs, role)
            if index in values:
                raise InputError(f"{role} {names[index]!r} is given twice, the second time as {name!r}")
            values[index] = value
        return tuple(map(values.get, range(len(specs))))
    required_count = max((index + 1 for index, spec in enumerate(specs) if not spec.optional), default=0)
    if isinstance(argument, list | tuple) and required_count <= len(argument) <= len(specs):
        return (*argument, *[None] * (len(specs) - len(argument)))
    is_array_sequence = isinstance(argument, list | tuple) and all(hasattr(item, "shape") for item in argument)
    if specs and required_count <= 1 and not is_array_sequence:
        return (argument, *[None] * (len(specs) - 1))
    actual = f"{len(argument)}" if isinstance(argument, list | tuple) else f"one {type(argument).__name__}"
    raise InputError(f"expected {len(specs)} {role}s, {names}, got {actual}")


def convert_input(value: Any, spec: TensorSpec) -> np.ndarray | None:
    """Return `value` as a dense array of `spec.dtype`. Only floats may be rounded, and an array keeps its kind."""
    if value is None:
        if not spec.optional:
            raise InputError(f"input {spec.name!r} is missing")
        return None
    is_array = hasattr(value, "dtype") or hasattr(value, "__dlpack__")
    try:
        array = _convert_to_array(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"input {spec.name!r} is not an array: {error}") from error
    message = f"input {spec.name!r} must be {'strings' if spec.dtype == STRING else spec.dtype}, got {array.dtype}"
    if spec.quantization and is_array and array.dtype.newbyteorder("=") != spec.dtype:
        raise InputError(
            f"input {spec.name!r} is quantized: expected {spec.dtype}, got {array.dtype}. "
            "Convert real values with TensorSpec.quantize()"
        )
    kinds = "".join("f" if is_bfloat16(dtype) else dtype.kind for dtype in (array.dtype, spec.dtype))
    # A Python list has no type of its own: [1, 2] serves for floats, and [] for anything.
    if not (kinds in _CONVERTIBLE_KINDS or (not is_array and (kinds == "if" or not array.size))):
        raise InputError(message)
    if array.size * spec.dtype.itemsize > limits.memory_bytes:  # A broadcast view may claim any size.
        raise InputError(f"input {spec.name!r}, of shape {array.shape}, exceeds nnrt.limits.memory_bytes")
    if spec.dtype.kind in "iu" and array.size:
        low, high, dtype_info = int(array.min()), int(array.max()), np.iinfo(spec.dtype)
        if low < dtype_info.min or high > dtype_info.max:
            raise InputError(f"{message} with the value {low if low < dtype_info.min else high}, which does not fit")
    try:
        with np.errstate(over="ignore"):
            return np.require(array, spec.dtype, ["C", "A", "E"])
    except MemoryError:
        raise InputError(f"cannot allocate a dense copy of input {spec.name!r}, of shape {array.shape}") from None


def _convert_to_array(value: Any) -> np.ndarray:
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            return np.from_dlpack(value)
        except Exception:  # Libraries raise their own errors for a layout, dtype or device that DLPack cannot export.
            if not any(hasattr(value, name) for name in ("__array__", "__array_interface__", "__buffer__")):
                raise
    return np.asarray(value)


def check_shape(shape: tuple[int, ...], spec: TensorSpec) -> None:
    declared = spec.shape
    if declared is not None and (
        len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape, strict=True))
    ):
        raise InputError(f"input {spec.name!r} must have shape {declared}, got {shape}")


def copy_output(result: np.ndarray, target: Any, spec: TensorSpec) -> np.ndarray:
    """Copy `result` to the caller's `target`, and return the part that holds it."""
    if not isinstance(target, np.ndarray) or not target.flags.writeable or target.dtype != result.dtype:
        actual = (
            f"{'a' if target.flags.writeable else 'a read-only'} {target.dtype} array"
            if isinstance(target, np.ndarray)
            else type(target).__name__
        )
        raise InputError(f"out for {spec.name!r} must be a writable {result.dtype} array, got {actual}")
    if target.shape != result.shape:
        if target.size < result.size or not target.flags.c_contiguous:
            raise InputError(
                f"out for {spec.name!r} has shape {target.shape}, but the output needs shape {result.shape}"
            )
        target = target.reshape(-1)[: result.size].reshape(result.shape)
    target[...] = result
    return target
