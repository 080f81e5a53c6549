"""Reads a model's inputs from command-line arguments, and generates the missing ones deterministically from a seed."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnrt.errors import InputError
from nnrt.execution.arguments import check_shape, convert_input
from nnrt.graph import TensorSpec
from nnrt.graph.specs import STRING, find_spec_index, is_bfloat16
from nnrt.limits import limits

_NUMBERED_KEY = re.compile(r"(?:arr|in|input)_(\d+)")


def read_inputs(arguments: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    """Parse `arguments`: FILE.npz, FILE.npy for the next unassigned input, NAME=FILE or NAME=JSON."""
    pairs = [pair for argument in arguments for pair in _parse_argument(argument, specs)]
    arrays: dict[str, np.ndarray] = {}
    for name, value in sorted(pairs, key=lambda pair: pair[0] is None):
        unassigned = [spec for spec in specs if spec.name not in arrays]
        if name is None and not unassigned:
            raise InputError(
                f"too many arrays: expected inputs {[spec.name for spec in specs]}, got {len(pairs)} arrays"
            )
        spec = unassigned[0] if name is None else specs[find_spec_index(name, specs, "input")]
        if spec.name in arrays:
            raise InputError(f"input {spec.name!r} is specified twice")
        if spec.kind != "tensor":
            arrays[spec.name] = _convert_container(value, spec)
        elif (array := convert_input(value, spec)) is not None:
            check_shape(array.shape, spec)
            arrays[spec.name] = array
    return arrays


def _convert_container(value: Any, spec: TensorSpec) -> Any:
    """Return a sequence as a list of the arrays along the first axis of `value`, or a JSON object as a map."""
    if spec.kind == "sequence" and (isinstance(value, list) or np.ndim(value)):
        return [convert_input(item, TensorSpec(spec.name, spec.dtype)) for item in value]
    if isinstance(value, dict) and spec.encoding and spec.encoding.key_dtype != STRING.name:
        try:
            return {int(key): item for key, item in value.items()}
        except ValueError as error:
            raise InputError(f"input {spec.name!r} must have integer keys: {error}") from error
    return value


def _parse_argument(argument: str, specs: Sequence[TensorSpec]) -> Iterator[tuple[str | None, Any]]:
    if os.path.exists(argument) or "=" not in argument:
        contents = _load_arrays(argument)
        if isinstance(contents, dict):
            yield from ((_resolve_input_name(key, specs), array) for key, array in contents.items())
        else:
            yield None, contents
        return
    name, _, text = argument.partition("=")
    try:
        value = json.loads(text)
    except ValueError:
        value = _load_arrays(text)
    if isinstance(value, dict) and not any(spec.name == name and spec.kind == "map" for spec in specs):
        if name not in value and len(value) != 1:
            raise InputError(
                f"input {name!r} is ambiguous: expected one array or the key {name!r} in {text!r}, got {list(value)}"
            )
        value = value[name] if name in value else next(iter(value.values()))
    yield name, value


def _resolve_input_name(key: str, specs: Sequence[TensorSpec]) -> str:
    """Map a positional key of `numpy.savez`, such as "arr_0", to the name of the input at that index."""
    match = _NUMBERED_KEY.fullmatch(key)
    is_name = any(key == spec.name or key in spec.aliases for spec in specs)
    return specs[int(match[1])].name if match and not is_name and int(match[1]) < len(specs) else key


def _load_arrays(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with Path(path).expanduser().open("rb") as file:
            contents = np.load(file)
            return contents if isinstance(contents, np.ndarray) else dict(contents)
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror or error}") from error
    except Exception as error:  # NumPy propagates any exception from its header parser, zipfile and zlib.
        raise InputError(f"{path!r} is not a valid .npy or .npz file of numeric arrays") from error


def generate_inputs(
    specs: Sequence[TensorSpec],
    provided: Mapping[str, np.ndarray] | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """Return `provided` and generated values for the other required inputs, in the model's order.

    `shapes` is keyed by input name and `sizes` by dimension name. An unconstrained dimension has size 1.
    """
    arrays, rng = dict(provided or {}), np.random.default_rng(seed)
    input_shapes = {specs[find_spec_index(name, specs, "input")].name: shape for name, shape in (shapes or {}).items()}
    names = sorted({size for spec in specs for size in spec.shape or () if isinstance(size, str)})
    if unknown := set(sizes or ()) - set(names):
        raise InputError(f"unknown input dimension {min(unknown)!r}: expected one of {names}")
    if conflicts := input_shapes.keys() & arrays.keys():
        raise InputError(f"input {min(conflicts)!r} has both a value and a --shape")
    input_shapes |= {name: array.shape for name, array in arrays.items() if isinstance(array, np.ndarray)}
    dimension_sizes: dict[Any, int] = {}
    for spec in specs:
        if spec.name in input_shapes:
            check_shape(input_shapes[spec.name], spec)
            pairs = zip(spec.shape or (), input_shapes[spec.name], strict=False)
            dimension_sizes |= {name: size for name, size in pairs if isinstance(name, str)}
    dimension_sizes |= sizes or {}
    for spec in specs:
        if spec.name not in arrays and (spec.name in input_shapes or not spec.optional):
            arrays[spec.name] = _generate_value(spec, input_shapes.get(spec.name), dimension_sizes, rng)
    return {spec.name: arrays[spec.name] for spec in specs if spec.name in arrays}


def _generate_value(
    spec: TensorSpec, shape: tuple[int, ...] | None, dimension_sizes: Mapping[Any, int], rng: np.random.Generator
) -> Any:
    """A map is empty, and a sequence has one array."""
    if spec.kind == "map":
        return {}
    array = _generate_array(spec, _resolve_shape(spec, dimension_sizes) if shape is None else shape, rng)
    return [array] if spec.kind == "sequence" else array


def _resolve_shape(spec: TensorSpec, dimension_sizes: Mapping[Any, int]) -> tuple[int, ...]:
    if spec.shape is None:
        raise InputError(f"input {spec.name!r} has no declared shape: specify it with --shape or --input")
    return tuple(size if isinstance(size, int) else dimension_sizes.get(size, 1) for size in spec.shape)


def _generate_array(spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if math.prod(size or 1 for size in shape) * spec.dtype.itemsize > limits.memory_bytes or len(shape) > limits.rank:
        raise InputError(f"input {spec.name!r} of shape {shape} exceeds nnrt.limits.memory_bytes or nnrt.limits.rank")
    if spec.dtype == STRING:
        return np.full(shape, "", STRING)
    if spec.dtype.kind == "f" or is_bfloat16(spec.dtype):
        return rng.random(shape, np.float32).astype(spec.dtype, copy=False)
    if spec.dtype.kind in "iu" and (spec.quantization or spec.dtype.itemsize == 1):
        type_info = np.iinfo(spec.dtype)
        return rng.integers(type_info.min, type_info.max, shape, spec.dtype, endpoint=True)
    return np.ones(shape, spec.dtype)  # Wide integers are indexes, masks and counts, and 1 is valid for each.
