"""Represents ONNX sequences, optionals, strings and maps as tensors, which are the only values in the core IR."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt import ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.onnx.tensors import is_computable
from nnrt.graph import Dim, dims
from nnrt.graph.specs import is_bfloat16
from nnrt.ir.builder import make_constant, make_dims_tensor
from nnrt.ir.scalars import to_dim, to_dims
from nnrt.ir.tensor import Tensor

type PartialShape = tuple[Dim | None, ...]
"""The shape that some tensors share, with None where their sizes may differ."""


class StaticSequence(Struct, frozen=True, eq=False):
    """A sequence whose length is known while planning."""

    items: tuple[Tensor, ...] = ()

    @property
    def count(self) -> int:
        return len(self.items)


class PackedSequence(Struct, frozen=True, eq=False):
    """A sequence of any length: its tensors, flattened and concatenated."""

    values: Tensor
    count: Dim
    pattern: PartialShape
    table: Tensor | None = None
    """If the shapes may differ, one row per tensor: its offset in `values`, then its shape."""

    @property
    def shape(self) -> tuple[Dim, ...]:
        """The shape of the tensors of a sequence that has no table."""
        return tuple(size for size in self.pattern if size is not None)

    def get_offset(self, index: Dim) -> Dim:
        """Return the offset of tensor `index` in `values`. For `index == count`, return the total size."""
        if index == self.count:
            return self.values.size
        if self.table is None:
            return index * dims.product(self.shape)
        return to_dim(ops.concat([self.table[:, 0], make_dims_tensor([self.values.size])])[index])

    def get_item(self, index: Dim) -> Tensor:
        start, *sizes = (self.get_offset(index), *self.shape) if self.table is None else to_dims(self.table[index])
        shape = [
            dims.maximum(size, 0) if static_size is None else static_size
            for static_size, size in zip(self.pattern, sizes, strict=True)
        ]
        return ops.reshape(ops.slice_axis(self.values, 0, start, dims.product(shape)), shape)

    def replace_range(self, first: Dim, last: Dim, items: Iterable[Tensor] = ()) -> PackedSequence:
        """Return this sequence with the tensors in the range [`first`, `last`) replaced by `items`."""
        items = tuple(items)
        pattern = merge_partial_shapes([self.pattern, *(item.shape for item in items)])
        old, new = (
            pack_sequence(self, self.values.dtype, pattern),
            pack_sequence(StaticSequence(items), self.values.dtype, pattern),
        )
        start, stop, table = old.get_offset(first), old.get_offset(last), None
        if old.table is not None and new.table is not None:
            rows = [_slice_prefix(old.table, first), _shift_offsets(new.table, start)]
            table = ops.concat(
                [*rows, _shift_offsets(_slice_suffix(old.table, last, old.count), start + new.values.size - stop)]
            )
        values = ops.concat(
            [_slice_prefix(old.values, start), new.values, _slice_suffix(old.values, stop, old.values.size)]
        )
        return PackedSequence(values, old.count + new.count - (last - first), pattern, table)


class OptionalValue(Struct, frozen=True, eq=False):
    """An optional. `content` is its sequence, or else a sequence of its one tensor."""

    present: Dim = 0
    content: StaticSequence | PackedSequence = StaticSequence()
    holds_tensor: bool = False


class StringTensor(Struct, frozen=True, eq=False):
    """A tensor of strings, as their int64 indices in the model's StringTable."""

    indices: Tensor


class Map(Struct, frozen=True, eq=False):
    """A map, as a vector of keys and one of values. Integer keys are in ascending order."""

    keys: Tensor | StringTensor
    values: Tensor | StringTensor


class MapSequence(Struct, frozen=True, eq=False):
    """The result of ZipMap: a float32 row for each map. The keys are in the spec of the output that it becomes."""

    scores: Tensor


type TensorSequence = StaticSequence | PackedSequence
type Value = Tensor | TensorSequence | OptionalValue | StringTensor | Map | MapSequence | np.ndarray | None
"""An array is a constant of a type that tensors cannot have, and None is an omitted input."""


def _slice_prefix(x: Tensor, size: Dim) -> Tensor:
    return ops.slice_axis(x, 0, 0, size)


def _slice_suffix(x: Tensor, start: Dim, end: Dim) -> Tensor:
    return ops.slice_axis(x, 0, start, end - start)


def _shift_offsets(table: Tensor, offset: Dim) -> Tensor:
    return table + make_dims_tensor([offset, *[0] * (dims.get_bounds(table.shape[1])[0] - 1)])


def merge_partial_shapes(patterns: list[PartialShape]) -> PartialShape:
    if len(set(map(len, patterns))) > 1:
        ranks = sorted(set(map(len, patterns)))
        raise UnsupportedError(f"the tensors of a sequence of data-dependent length must have one rank, got {ranks}")
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*patterns, strict=True))


def pack_sequence(sequence: TensorSequence, dtype: np.dtype[Any], pattern: PartialShape) -> PackedSequence:
    """Pack `sequence`, whose shapes all match `pattern`. The result has a table if `pattern` contains None."""
    is_ragged = None in pattern
    if isinstance(sequence, PackedSequence):
        table = sequence.table
        if is_ragged and table is None:
            starts = ops.arange(sequence.count)[:, None] * dims.product(sequence.shape)
            table = ops.concat([starts, ops.full((sequence.count, len(pattern)), make_dims_tensor(sequence.shape))], 1)
        return PackedSequence(sequence.values, sequence.count, pattern, table)
    rows, start = [ops.zeros((0, 1 + len(pattern)), np.int64)], 0
    for item in sequence.items if is_ragged else ():
        rows.append(make_dims_tensor([[start, *item.shape]]))
        start += item.size  # type: ignore[assignment]
    values = ops.concat([ops.zeros((0,), dtype), *(item.reshape(item.size) for item in sequence.items)])
    return PackedSequence(values, sequence.count, pattern, ops.concat(rows) if is_ragged else None)


def as_packed(sequence: TensorSequence) -> PackedSequence:
    if isinstance(sequence, PackedSequence):
        return sequence
    if not sequence.items:
        raise ModelError("expected a sequence with at least one tensor, got an empty one")
    return pack_sequence(
        sequence, sequence.items[0].dtype, merge_partial_shapes([item.shape for item in sequence.items])
    )


def from_array(array: np.ndarray) -> Tensor | np.ndarray:
    if is_bfloat16(array.dtype):
        return make_constant(array.astype(np.float32))
    return make_constant(array) if is_computable(array.dtype) else array


def get_numbers(value: Value) -> Tensor:
    """Return a tensor, or the indices of a tensor of strings."""
    return value.indices if isinstance(value, StringTensor) else as_tensor(value)


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, np.ndarray):
        raise UnsupportedError(f"tensors of type {value.dtype} are not supported")
    if isinstance(value, StringTensor):
        raise UnsupportedError("strings are supported only in encoders, Equal and operators that move data")
    if not isinstance(value, Tensor):
        raise ModelError("expected a tensor, got a sequence, a map, an optional or an omitted input")
    return value


def as_sequence(value: Value) -> TensorSequence:
    if not isinstance(value, StaticSequence | PackedSequence):
        raise ModelError("expected a sequence, got a tensor, an optional or an omitted input")
    return value


def as_optional(value: Value) -> OptionalValue:
    if value is None or isinstance(value, OptionalValue):
        return value or OptionalValue()
    return (
        OptionalValue(1, value)
        if isinstance(value, StaticSequence | PackedSequence)
        else OptionalValue(1, StaticSequence((as_tensor(value),)), True)
    )


def widen_to_tensor(value: Value) -> Tensor:
    """Return `value` as a tensor. A constant of a storage-only type is converted to the nearest computable type."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "Oc":
        return as_tensor(value)
    name = value.dtype.name
    return make_constant(
        value.astype(np.uint8 if name.startswith("uint") else np.int8 if "int" in name else np.float32)
    )
