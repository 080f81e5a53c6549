"""The operations that modify their input: they keep state in a caller's array, without a copy of that array.

A store is never removed or reordered, but the operations that read the array are. So a reader must use the result of a
store or of `load_buffer`, and a later store may overwrite its values only if it follows that reader in the same graph.
"""

from collections.abc import Sequence

import numpy as np

from nnrt.graph import Dim, Operand
from nnrt.ir.attributes import StoreCacheAttributes, UpdateSliceAttributes
from nnrt.ir.builder import create_tensor, emit, make_constant, require
from nnrt.ir.operations import attention, movement  # noqa: F401  They define the pure forms of these operations.
from nnrt.ir.registry import DEFINITIONS, TensorType, define_operation
from nnrt.ir.tensor import Tensor

define_operation(
    "store_slice",
    DEFINITIONS["update_slice"].infer,
    is_data_movement=True,
    is_foldable=False,
    is_pure=False,
    attributes=UpdateSliceAttributes,
    description="(buffer, update): `update_slice` in the memory of the input `buffer`, which it returns.",
)


def _infer_store_cache(buffer: Operand, rows: Operand, starts: Operand, *, layer: int, length: Dim) -> TensorType:
    require(layer < buffer.shape[0], "layer {} is out of range for {} caches", layer, buffer.shape[0])
    require(length <= buffer.shape[3], "a buffer of {} rows cannot hold {}", buffer.shape[3], length)
    cache = create_tensor(buffer.dtype, (*buffer.shape[1:3], length, *buffer.shape[4:]))
    DEFINITIONS["update_cache"].infer(cache, rows, starts, axis=2, length=length)
    return buffer.dtype, buffer.shape


define_operation(
    "store_cache",
    _infer_store_cache,
    is_data_movement=True,
    is_foldable=False,
    is_pure=False,
    attributes=StoreCacheAttributes,
    description="(buffer, rows, starts): `update_cache` in the memory of the input `buffer[layer]`, without padding.",
)


def store_slice(buffer: Tensor, update: Tensor, starts: Sequence[Dim]) -> Tensor:
    """Write `update` into the input `buffer` at the offsets `starts`, and return the modified buffer."""
    return emit("store_slice", buffer, update, starts=tuple(starts))


def load_buffer(buffer: Tensor) -> Tensor:
    """Return `buffer` after the earlier stores. The result is not loop-invariant, so its readers are never hoisted."""
    return store_slice(buffer, make_constant(np.empty((0,) * buffer.ndim, buffer.dtype)), (0,) * buffer.ndim)
