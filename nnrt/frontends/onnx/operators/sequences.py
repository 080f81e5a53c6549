"""Lowers the operators on sequences and optionals."""

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx import values
from nnrt.frontends.onnx.node import Node, register_lowering
from nnrt.frontends.onnx.values import (
    OptionalValue,
    PackedSequence,
    StaticSequence,
    TensorSequence,
    Value,
    as_sequence,
    as_tensor,
)
from nnrt.graph import Dim, dims
from nnrt.ir.builder import MAX_TRACKED_SIZE, make_dims_tensor, require
from nnrt.ir.operations.indexing import normalize_index
from nnrt.ir.operations.loops import build_counted_loop
from nnrt.ir.scalars import to_dim, to_dims
from nnrt.ir.shapes import normalize_axis, replace_axis, unify_dtypes
from nnrt.ir.tensor import Tensor


def get_item(sequence: TensorSequence, index: Dim) -> Tensor:
    index = normalize_index(index, sequence.count)
    if isinstance(sequence, StaticSequence) and isinstance(index, int):
        return sequence.items[index]
    return values.as_packed(sequence).get_item(index)


def insert_item(sequence: TensorSequence, item: Tensor, index: Dim | None = None) -> TensorSequence:
    count = sequence.count
    if index is None:
        index = count
    else:
        require(
            dims.all_of(index >= -count, index <= count), "position {} is out of range for {} tensors", index, count
        )
        index = dims.select(index < 0, index + count, index) if count != 0 else 0
    if isinstance(sequence, StaticSequence) and isinstance(index, int):
        unify_dtypes(item, *sequence.items[:1])
        return StaticSequence((*sequence.items[:index], item, *sequence.items[index:]))
    sequence = values.as_packed(sequence)
    unify_dtypes(item, sequence.values)
    return sequence.replace_range(index, index, [item])


def get_optional_element(value: Value) -> Value:
    optional = values.as_optional(value)
    require(optional.present, "the optional is empty")
    return get_item(optional.content, 0) if optional.holds_tensor else optional.content


@register_lowering("SequenceEmpty", "SequenceConstruct")
def _lower_sequence_construct(_: Node, *items: Tensor) -> StaticSequence:
    if items:
        unify_dtypes(*items)
    return StaticSequence(items)


@register_lowering("SequenceLength", accepts_non_tensors=True)
def _lower_sequence_length(_: Node, sequence: Value) -> Tensor:
    return make_dims_tensor(as_sequence(sequence).count)


@register_lowering("SequenceAt", accepts_non_tensors=True)
def _lower_sequence_at(_: Node, sequence: Value, index: Value) -> Tensor:
    return get_item(as_sequence(sequence), to_dim(as_tensor(index)))


@register_lowering("SequenceInsert", accepts_non_tensors=True)
def _lower_sequence_insert(_: Node, sequence: Value, item: Value, index: Value = None) -> TensorSequence:
    return insert_item(as_sequence(sequence), as_tensor(item), None if index is None else to_dim(as_tensor(index)))


@register_lowering("SequenceErase", accepts_non_tensors=True)
def _lower_sequence_erase(_: Node, value: Value, index: Value = None) -> TensorSequence:
    sequence = as_sequence(value)
    erase_index = normalize_index(-1 if index is None else to_dim(as_tensor(index)), sequence.count)
    if isinstance(sequence, StaticSequence) and isinstance(erase_index, int):
        return StaticSequence(sequence.items[:erase_index] + sequence.items[erase_index + 1 :])
    return values.as_packed(sequence).replace_range(erase_index, erase_index + 1)


@register_lowering("SplitToSequence")
def _lower_split_to_sequence(node: Node, x: Tensor, split: Tensor | None = None) -> TensorSequence:
    axis = normalize_axis(node["axis"], x.ndim)
    extent = x.shape[axis]
    # PyTorch writes `unbind` with a split of 1. ONNX Runtime then applies `keepdims`, which the specification ignores.
    if split is None or (not split.ndim and to_dim(split) == 1):
        shape = replace_axis(x.shape, axis, *[1] * bool(node["keepdims"]))
        if isinstance(extent, int) and extent <= MAX_TRACKED_SIZE:
            return StaticSequence(tuple(chunk.reshape(shape) for chunk in ops.unstack(x, axis)))
        return PackedSequence(ops.moveaxis(x, axis, 0).reshape(x.size), extent, shape)
    if not split.ndim:
        step = to_dim(split)
        require(step > 0, "expected a positive 'split', got {}", step)
        split = ops.minimum(extent - ops.arange(0, extent, step), step)
    if dims.is_provably_true(split.size <= MAX_TRACKED_SIZE) and dims.is_static(split.shape):
        return StaticSequence(tuple(ops.split(x, to_dims(split), axis)))
    return _split_dynamically(node, x, split.astype("int64"), axis)


def _split_dynamically(node: Node, x: Tensor, sizes: Tensor, axis: int) -> PackedSequence:
    starts, count = ops.cumulative_sum(sizes) - sizes, sizes.shape[0]
    total = to_dim(ops.sum(sizes))
    require(dims.equal(total, x.shape[axis]), "expected 'split' to sum to {}, got {}", x.shape[axis], total)

    def append_chunk(index: Dim, carries: list[Tensor]) -> list[Tensor]:
        chunk = ops.slice_axis(x, axis, to_dim(starts[index]), to_dim(sizes[index]))
        return [ops.concat([carries[0], chunk.reshape(chunk.size)])]

    (flat,) = build_counted_loop(count, append_chunk, [ops.zeros((0,), x.dtype)], key=node.operation)
    shapes = [sizes if index == axis else ops.full((count,), size) for index, size in enumerate(x.shape)]
    table = ops.stack([starts * dims.product(replace_axis(x.shape, axis)), *shapes], 1)
    return PackedSequence(flat, count, (*x.shape[:axis], None, *x.shape[axis + 1 :]), table)


@register_lowering("ConcatFromSequence", accepts_non_tensors=True)
def _lower_concat_from_sequence(node: Node, value: Value) -> Tensor:
    sequence, is_stack = as_sequence(value), bool(node["new_axis"])
    if isinstance(sequence, StaticSequence):
        return (ops.stack if is_stack else ops.concat)(sequence.items, node["axis"])
    require(sequence.count > 0, "the sequence is empty")
    axis = normalize_axis(node["axis"], len(sequence.pattern) + is_stack)
    shape = sequence.get_item(0).shape
    if sequence.table is not None:
        differs = sequence.table[:, 1:] != make_dims_tensor(shape)
        must_match = [is_stack or index != axis for index in range(len(shape))]
        require(dims.negate(to_dim(ops.any(differs & must_match))), "the shapes in the sequence do not match")
        if not is_stack and sequence.pattern[axis] is None:
            return _concat_ragged(node, sequence, sequence.table[:, 1 + axis], shape, axis)
    stacked = ops.moveaxis(sequence.values.reshape((sequence.count, *shape)), 0, axis)
    return stacked if is_stack else stacked.reshape(replace_axis(shape, axis, sequence.count * shape[axis]))


def _concat_ragged(node: Node, sequence: PackedSequence, sizes: Tensor, shape: tuple[Dim, ...], axis: int) -> Tensor:
    shape = replace_axis(shape, axis, dims.maximum(to_dim(ops.sum(sizes)), 0))
    if all(size == 1 for size in shape[:axis]):
        return sequence.values.reshape(shape)

    def write_item(index: Dim, carries: list[Tensor]) -> list[Tensor]:
        (result, start), item = carries, sequence.get_item(index)
        return [
            ops.update_slice(result, item, replace_axis((0,) * len(shape), axis, to_dim(start))),
            start + item.shape[axis],
        ]

    return build_counted_loop(
        sequence.count, write_item, [ops.zeros(shape, sequence.values.dtype), 0], key=node.operation
    )[0]


@register_lowering("Optional", accepts_non_tensors=True)
def _lower_optional(_: Node, value: Value = None) -> OptionalValue:
    if isinstance(value, OptionalValue):
        raise ModelError("expected a tensor or a sequence as input, got an optional")
    return values.as_optional(value)


@register_lowering("OptionalHasElement", accepts_non_tensors=True)
def _lower_optional_has_element(_: Node, value: Value = None) -> Tensor:
    return make_dims_tensor(values.as_optional(value).present, bool)


@register_lowering("OptionalGetElement", accepts_non_tensors=True)
def _lower_optional_get_element(_: Node, value: Value) -> Value:
    return get_optional_element(value)
