"""Represents the inputs and outputs that are not numeric tensors by the tensors that `Encoding` describes."""

import numpy as np

from nnrt import ops
from nnrt.errors import ModelError
from nnrt.frontends.onnx import values
from nnrt.frontends.onnx.values import Map, MapSequence, PackedSequence, StaticSequence, StringTensor, Value
from nnrt.graph import TensorSpec, dims
from nnrt.graph.specs import STRING, get_storage_dtype
from nnrt.ir.builder import make_dims_tensor
from nnrt.ir.scalars import require_static_dim, to_dim
from nnrt.ir.tensor import Tensor


def decode_input(x: Tensor, spec: TensorSpec) -> Value:
    """Return the value of input `spec` that the tensor `x` encodes."""
    if spec.kind == "sequence":
        return _decode_sequence(x, get_storage_dtype(spec.dtype))
    if spec.encoding and spec.kind == "map":
        return Map(_decode_map_row(x[0], np.dtype(spec.encoding.key_dtype)), _decode_map_row(x[1], spec.dtype))
    return StringTensor(x) if spec.dtype == STRING else x


def _decode_map_row(row: Tensor, dtype: np.dtype) -> Tensor | StringTensor:
    if dtype == STRING:
        return StringTensor(row)
    return (ops.bitcast(row, np.float64) if dtype.kind == "f" else row).astype(dtype)


def _decode_sequence(x: Tensor, dtype: np.dtype) -> StaticSequence | PackedSequence:
    if not (width := require_static_dim(x.shape[1], "the rank of a sequence's tensors")):
        return StaticSequence()
    flat = x.reshape(x.size)
    count, size = (dims.clamp(to_dim(flat[index]), 0, dims.MAX_SIZE) for index in range(2))
    table = ops.slice_axis(flat, 0, 2, count * width).reshape(count, width)
    data = ops.bitcast(flat, np.uint8 if dtype == bool else dtype)
    elements = ops.slice_axis(data.reshape(data.size), 0, (2 + count * width) * (8 // dtype.itemsize), size)
    return PackedSequence(elements.astype(dtype), count, (None,) * (width - 1), table if width > 1 else None)


def encode_output(value: Value, spec: TensorSpec) -> Tensor:
    """Return the tensor that encodes `value` as output `spec`."""
    if spec.kind == "map_sequence":
        if not isinstance(value, MapSequence):
            raise ModelError(f"expected {spec.type_name}, as the output is declared")
        return value.scores
    if spec.kind == "sequence":
        return _encode_sequence(values.as_optional(value), spec)
    if spec.optional:
        return _encode_optional(values.as_optional(value), spec)
    if spec.dtype != STRING:
        return _require_storage_dtype(values.as_tensor(value), spec) if spec.encoding else values.as_tensor(value)
    if not isinstance(value, StringTensor):
        raise ModelError("expected strings, as the output is declared")
    return value.indices


def _require_storage_dtype(x: Tensor, spec: TensorSpec) -> Tensor:
    if x.dtype != get_storage_dtype(spec.dtype):
        raise ModelError(f"expected {spec.dtype}, as the output is declared, got {x.dtype}")
    return x


def _encode_optional(optional: values.OptionalValue, spec: TensorSpec) -> Tensor:
    content = optional.content
    if content.count == 0:
        return ops.zeros((0,), get_storage_dtype(spec.dtype))
    if not optional.holds_tensor:
        raise ModelError("expected an optional tensor, as the output is declared, got a sequence")
    if isinstance(content, StaticSequence):
        return ops.slice_axis(_require_storage_dtype(content.items[0], spec)[None], 0, 0, optional.present)
    shape = content.shape if content.table is None else [to_dim(x) for x in ops.unstack(ops.sum(content.table, 0))][1:]
    return _require_storage_dtype(content.values, spec).reshape((content.count, *(dims.maximum(n, 0) for n in shape)))


def _encode_sequence(optional: values.OptionalValue, spec: TensorSpec) -> Tensor:
    sequence = optional.content
    if optional.holds_tensor:
        raise ModelError("expected a sequence, as the output is declared, got a tensor")
    if isinstance(sequence, StaticSequence):
        parts, max_rank = list(sequence.items), max((item.ndim for item in sequence.items), default=0)
        shapes = make_dims_tensor([[*item.shape, *[-1] * (max_rank - item.ndim)] for item in sequence.items])
    else:
        parts, max_rank = [sequence.values], len(sequence.pattern)
        table = sequence.table
        shapes = (
            ops.full((sequence.count, max_rank), make_dims_tensor(sequence.shape)) if table is None else table[:, 1:]
        )
    parts = [_require_storage_dtype(part, spec) for part in parts]
    header = make_dims_tensor([optional.present, sequence.count, max_rank])
    byte_parts = [x.astype(np.uint8) if x.dtype == bool else ops.bitcast(x, np.uint8) for x in (header, shapes, *parts)]
    return ops.concat([x.reshape(x.size) for x in byte_parts])
