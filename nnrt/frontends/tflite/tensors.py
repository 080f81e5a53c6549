"""Converts TFLite tensors to operands, with validated types, shapes, quantization and constant values."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnrt.errors import ModelError
from nnrt.frontends.tflite.flatbuffer import Decoder, Table, get_entry
from nnrt.frontends.tflite.schema import TYPE_NAMES
from nnrt.graph import Lifetime, Operand, Quantization
from nnrt.limits import limits

_NUMPY_TYPE_NAMES = "FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL"
DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name.lower()) for name in _NUMPY_TYPE_NAMES.split()},
    "BFLOAT16": np.dtype(np.float32),
    "INT2": np.dtype(np.int8),
    "INT4": np.dtype(np.int8),
    "UINT4": np.dtype(np.uint8),
    "RESOURCE": np.dtype(np.int32),  # A handle is its variable's index.
    "COMPLEX64": np.dtype(np.uint64),  # Both parts in one element, so data movement needs no special case.
}
"""The storage dtype of each TFLite element type at run time."""
PACKED_RANGES = {"INT2": range(-2, 2), "INT4": range(-8, 8), "UINT4": range(16)}
"""The values of each sub-byte type. A file packs them from the low bits of each byte."""
_DENSE_FORMAT, _BLOCKWISE_DETAILS = 0, 2
_UNRESOLVED_BLOCKS = "blockwise quantization whose parameters are not constants"


class BlockQuantization(NamedTuple):
    """`real = scale * (quantized - zero_point)`, with float32 parameters for each block of `shape` elements."""

    shape: tuple[int, ...]
    scales: np.ndarray
    """Each axis has an entry for each block, or one for all of them."""
    zero_points: np.ndarray


class TensorDeclaration(NamedTuple):
    """A tensor's type and shape as the file declares them."""

    type: str
    shape: tuple[int, ...]
    signature: tuple[int, ...]
    """The shape signature: `shape` with -1 for each dynamic dimension."""
    has_rank: bool
    unsupported: str = ""
    """The unsupported feature that the tensor uses, if any."""
    blocks: BlockQuantization | None = None


class FileBuffer:
    """A data buffer of the file. Decoded values are cached, since any number of tensors may share a buffer."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self._unpacked: dict[str, np.ndarray] = {}

    def _unpack_values(self, type_name: str, bits: int) -> np.ndarray:
        if type_name not in self._unpacked:
            # Each value moves to the high bits, so that the right shift extends the sign of a signed type.
            aligned = np.stack([self.data << shift for shift in range(8 - bits, -1, -bits)], -1)
            self._unpacked[type_name] = (aligned.view(DTYPES[type_name]) >> 8 - bits).ravel()
        return self._unpacked[type_name]

    @functools.cached_property
    def _booleans(self) -> np.ndarray:
        return self.data != 0

    @functools.cached_property
    def _widened_bfloat16(self) -> np.ndarray:
        return (self.data[: len(self.data) // 2 * 2].view(np.uint16).astype(np.uint32) << 16).view(np.float32)

    def decode_values(self, operand: Operand, count: int) -> np.ndarray:
        type_name = operand.declared.type
        item_bytes = 2 if type_name == "BFLOAT16" else operand.dtype.itemsize
        bits = len(PACKED_RANGES[type_name]).bit_length() - 1 if type_name in PACKED_RANGES else 8 * item_bytes
        byte_count = (count * bits + 7) // 8
        if len(self.data) < byte_count:
            raise ModelError(f"tensor {operand.name!r}: expected a buffer of {byte_count} bytes, got {len(self.data)}")
        if bits < 8:
            return self._unpack_values(type_name, bits)[:count]
        if type_name == "BFLOAT16":
            return self._widened_bfloat16[:count]
        if operand.dtype == bool:
            return self._booleans[:count]
        return self.data[:byte_count].view(operand.dtype)


def read_tensors(decoder: Decoder, tensors: Sequence[Table], buffers: list[FileBuffer]) -> list[Operand]:
    """Return the operands of one subgraph."""
    operands = [_read_tensor(decoder, tensor, buffers) for tensor in tensors]
    for tensor, operand in zip(tensors, operands, strict=True):
        if operand.declared.unsupported == _UNRESOLVED_BLOCKS:
            _resolve_blocks(tensor["quantization"]["details"], operand, operands)
    return operands


def _resolve_blocks(details: Table | None, operand: Operand, operands: list[Operand]) -> None:
    """Read the blockwise quantization of `operand`, whose parameters are other tensors, if those are constants."""
    if details is None or details.find_unknown_slots():
        return
    shape, description = operand.declared.shape, f"tensor {operand.name!r}, of shape {operand.declared.shape}"
    block_shape = details["block_shape"] or (*[1] * (len(shape) - 1), details["block_size"])
    if len(block_shape) != len(shape) or min(block_shape) < 1:
        raise ModelError(f"{description}: expected a positive block size for each axis, got {block_shape!r:.60}")
    grid = tuple(-(-size // block_size) for size, block_size in zip(shape, block_shape, strict=True))
    parameters = []
    for name in ("scales", "zero_points"):
        is_omitted = name == "zero_points" and details[name] == -1
        values = np.zeros((1,) * len(shape)) if is_omitted else get_entry(operands, details[name], "tensor").value
        if values is None:
            return
        if not details["block_shape"] and values.size == math.prod(grid):
            values = values.reshape(grid)  # With `block_size`, LiteRT ignores the parameters' shapes.
        if values.ndim != len(grid) or any(size not in (1, n) for size, n in zip(values.shape, grid, strict=True)):
            raise ModelError(f"{description}: expected {name} of shape {grid}, got {values.shape}")
        parameters.append(values.astype(np.float32, copy=False))
    operand.declared = operand.declared._replace(unsupported="", blocks=BlockQuantization(block_shape, *parameters))
    operand.quantization = None


def _read_tensor(decoder: Decoder, tensor: Table, buffers: list[FileBuffer]) -> Operand:
    name, shape = tensor["name"], tensor["shape"]
    type_name = TYPE_NAMES.get(tensor["type"]) or f"number {tensor['type']}"
    if len(shape) > limits.rank:
        raise ModelError(f"tensor {name!r} has rank {len(shape)}; nnrt.limits.rank is {limits.rank}")
    signature = tensor["shape_signature"]
    declared = TensorDeclaration(
        type_name, shape, signature if len(signature) == len(shape) else shape, tensor["has_rank"]
    )
    if type_name not in DTYPES:
        return Operand(name, np.dtype(object), declared=declared._replace(unsupported=f"tensors of type {type_name}"))

    operand = Operand(name, DTYPES[type_name], declared=declared)
    if operand.dtype.kind in "iu" and (parameters := tensor["quantization"]):
        if parameters["details_type"] not in (0, _BLOCKWISE_DETAILS) or parameters.find_unknown_slots():
            operand.declared = declared._replace(unsupported="multi-axis or custom quantization")
        elif parameters["details_type"]:
            operand.declared = declared._replace(unsupported=_UNRESOLVED_BLOCKS)
        operand.quantization = _read_quantization(parameters, operand)
    buffer = get_entry(buffers, tensor["buffer"], "buffer") if tensor["buffer"] else FileBuffer(np.empty(0, np.uint8))
    if tensor["is_variable"]:
        if len(buffer.data):
            operand.declared = declared._replace(unsupported="variable tensors with initial data")
        operand.lifetime = Lifetime.VARIABLE
    elif (sparsity := tensor["sparsity"]) is not None:
        set_value(operand, _densify(decoder, sparsity, operand, buffer))
    elif len(buffer.data):
        set_value(operand, buffer.decode_values(operand, get_checked_size(operand)).reshape(shape))
    return operand


def set_value(operand: Operand, value: np.ndarray) -> None:
    operand.value, operand.shape, operand.lifetime = value, value.shape, Lifetime.CONSTANT_COPY


def get_checked_size(operand: Operand) -> int:
    """Validate the declared shape of `operand`, and return its element count."""
    shape = operand.declared.shape
    if min(shape, default=0) < 0:
        raise ModelError(f"tensor {operand.name!r}: expected a static shape, got {shape}")
    if math.prod(size or 1 for size in shape) * operand.dtype.itemsize > limits.memory_bytes:
        raise ModelError(f"tensor {operand.name!r}, of shape {shape}, exceeds nnrt.limits.memory_bytes")
    return math.prod(shape)


def _read_quantization(parameters: Table, operand: Operand) -> Quantization | None:
    scales, zero_points = parameters["scale"], parameters["zero_point"] or (0,)
    if not any(scales):
        return None
    if not all(0 <= scale < math.inf for scale in scales) or max(map(abs, zero_points)) >= 2**31:
        raise ModelError(
            f"tensor {operand.name!r}: expected finite scales >= 0 and int32 zero points, "
            f"got scales {scales!r:.60} and zero points {zero_points!r:.60}"
        )
    if len(scales) == 1:
        return Quantization(scales[0], zero_points[0])
    shape = operand.declared.shape
    axis = 0 if len(shape) == 1 else parameters["quantized_dimension"]  # Old converters gave a bias its filters' axis.
    if not 0 <= axis < len(shape) or shape[axis] != len(scales) or len(zero_points) not in (1, len(scales)):
        raise ModelError(
            f"tensor {operand.name!r}, of shape {shape}, cannot have {len(scales)} scales "
            f"and {len(zero_points)} zero points along axis {axis}"
        )
    return Quantization(scales, zero_points * (len(scales) // len(zero_points)), axis)


def _densify(decoder: Decoder, sparsity: Table, operand: Operand, buffer: FileBuffer) -> np.ndarray:
    """Return the dense value of a sparse tensor.

    It is stored as a tree with one level for each axis, and then one for each axis that is split into blocks.
    A level either is dense or lists the children of each node.
    """
    shape, size = operand.declared.shape, get_checked_size(operand)
    order, blocked_axes, levels = sparsity["traversal_order"], sparsity["block_map"], sparsity["dim_metadata"]
    invalid_sparsity = ModelError(
        f"tensor {operand.name!r}: the sparsity parameters are inconsistent with shape {shape}"
    )
    if not len(order) == len(levels) == len(shape) + len(blocked_axes) or sorted(order) != list(range(len(order))):
        raise invalid_sparsity
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    extents = list(shape)
    for axis in blocked_axes:
        block = levels[order.index(len(extents))]["dense_size"]
        if not 0 <= axis < len(shape) or block < 1 or extents[axis] % block:
            raise invalid_sparsity
        extents.append(block)
        strides.append(strides[axis])
        extents[axis] //= block
        strides[axis] *= block

    flat_indices = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level["format"] == _DENSE_FORMAT:
            decoder.charge_budget(len(flat_indices) * extents[axis] // 4)
            flat_indices = (flat_indices[:, None] + np.arange(extents[axis]) * strides[axis]).ravel()
            continue
        segments, children = _read_index_vector(level["array_segments"]), _read_index_vector(level["array_indices"])
        decoder.charge_budget((len(segments) + len(children)) // 4)
        counts = np.diff(segments)
        if len(counts) != len(flat_indices) or (counts < 0).any() or counts.sum() != len(children):
            raise invalid_sparsity
        if ((children < 0) | (children >= extents[axis])).any():
            raise invalid_sparsity
        flat_indices = np.repeat(flat_indices, counts) + children * strides[axis]
    dense = np.zeros(size, operand.dtype)
    dense[flat_indices] = buffer.decode_values(operand, len(flat_indices))
    return dense.reshape(shape)


def _read_index_vector(table: Table | None) -> np.ndarray:
    return table.view_vector("values").astype(np.int64) if table else np.empty(0, np.int64)
