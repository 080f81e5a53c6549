"""Converts the Python values of inputs and outputs to and from the tensors that `Encoding` describes."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnrt.errors import InputError
from nnrt.execution.arguments import convert_input
from nnrt.executor.encodings import decode_maps, decode_strings, encode_strings
from nnrt.graph import TensorSpec
from nnrt.graph.specs import STRING, Encoding, get_storage_dtype

type UnknownStrings = dict[str, int]
"""The index of each string in one call's inputs that the model does not contain."""
type Converter = Callable[[Any, UnknownStrings], Any]


def create_encoder(spec: TensorSpec) -> Converter | None:
    """Return the function that converts a value of input `spec` to its tensor, or None if it needs none."""
    if spec.encoding is None:
        return None
    if spec.kind == "sequence":
        return functools.partial(_encode_sequence, TensorSpec(spec.name, spec.dtype))
    if spec.kind == "tensor" and spec.dtype != STRING:
        return lambda value, _: _encode_numbers(value, spec)
    indices = {string: index for index, string in enumerate(spec.encoding.strings)}
    if spec.kind == "map":
        return functools.partial(_encode_map, spec, spec.encoding, indices)
    return lambda value, unknown: encode_strings(indices, convert_input(value, spec), unknown)  # type: ignore[arg-type]


def create_decoder(spec: TensorSpec) -> Converter | None:
    """Return the function that converts the tensor of output `spec` to its value, or None if it needs none."""
    if spec.encoding is None:
        return None
    if spec.kind == "map_sequence":
        columns = {key: column for column, key in enumerate(spec.encoding.keys)}
        return functools.partial(decode_maps, dict(sorted(columns.items())))  # ONNX Runtime's maps are sorted.
    if spec.kind == "sequence":
        return lambda array, _: _decode_sequence(array, spec)
    decode: Converter = lambda array, _: array.astype(spec.dtype, copy=False)  # noqa: E731
    if spec.dtype == STRING:
        decode = functools.partial(decode_strings, spec.encoding.strings)
    if spec.optional:
        return lambda array, unknown: decode(array[0, ...], unknown) if len(array) else None
    return decode


def _encode_numbers(value: Any, spec: TensorSpec) -> np.ndarray:
    return np.asarray(convert_input(value, spec), get_storage_dtype(spec.dtype))


def _encode_sequence(item_spec: TensorSpec, value: Any, _: UnknownStrings) -> np.ndarray:
    if not isinstance(value, list | tuple):
        raise InputError(f"input {item_spec.name!r} must be a list of arrays, got {type(value).__name__}")
    items = [_encode_numbers(item, item_spec) for item in value]
    if not items:
        return np.zeros((0, 0), np.int64)
    if len(ranks := {item.ndim for item in items}) > 1:
        raise InputError(f"the arrays of input {item_spec.name!r} must have one rank, got {sorted(ranks)}")
    offsets = np.cumsum([0, *(item.size for item in items)])
    table = [size for offset, item in zip(offsets, items, strict=False) for size in (offset, *item.shape)]
    header, width = np.array([len(items), offsets[-1], *table], np.int64), 1 + items[0].ndim
    padding = np.zeros(-(header.nbytes + offsets[-1] * items[0].itemsize) % (header.itemsize * width), np.uint8)
    parts = [part.reshape(-1).view(np.uint8) for part in (header, *items, padding)]
    return np.concatenate(parts).view(np.int64).reshape(-1, width)


def _decode_sequence(array: np.ndarray, spec: TensorSpec) -> list[Any] | None:
    if array.ndim > 1:
        return [_decode_sequence(frame, spec) for frame in array]
    is_present, count, max_rank = np.frombuffer(array, np.int64, 3).tolist()
    header = np.frombuffer(array, np.int64, 3 + count * max_rank)
    values, items = array[header.nbytes :].view(get_storage_dtype(spec.dtype)), []
    for sizes in header[3:].reshape(count, max_rank).tolist():
        shape = [size for size in sizes if size >= 0]
        items.append(values[: math.prod(shape)].reshape(shape).astype(spec.dtype, copy=False))
        values = values[math.prod(shape) :]
    return items if is_present else None


def _encode_map(
    spec: TensorSpec, encoding: Encoding, indices: dict[str, int], value: Any, unknown: UnknownStrings
) -> np.ndarray:
    if not isinstance(value, Mapping):
        raise InputError(f"input {spec.name!r} must be a dict, got {type(value).__name__}")
    rows = []
    for items, dtype in ((value.keys(), encoding.key_dtype), (value.values(), spec.dtype)):
        array = convert_input(list(items), TensorSpec(spec.name, dtype))
        if array is None or array.ndim != 1:
            raise InputError(f"the keys and values of input {spec.name!r} must be scalars")
        if array.dtype == STRING:
            array = encode_strings(indices, array, unknown)
        rows.append(array.astype(np.float64).view(np.int64) if array.dtype.kind == "f" else array.astype(np.int64))
    return np.stack(rows).take(np.argsort(rows[0]), 1)
