"""Packs constant weights into the panels that kernels/gemm/microkernel.pxd reads. Packing is always lossless."""

import contextlib
import math
import weakref
from collections.abc import Callable, Container, Hashable
from typing import Any

import numpy as np

from nnrt.backend.lowering_context import ActionBlock, LoweringContext
from nnrt.executor.memory import (
    allocate_constant,
    allocate_temporary_like,
    get_memory_order,
    release_mapped_pages,
    round_up,
)
from nnrt.executor.plan_threads import get_plan_threads
from nnrt.kernels import LANES
from nnrt.kernels.gemm.microkernel import PANEL_VECTORS
from nnrt.kernels.gemm.weight_packing import gather_panels
from nnrt.kernels.gemm.weight_scans import narrow_to_halves, scale_middle_axis, widen_halves

_packed_weights_by_plan: weakref.WeakKeyDictionary[ActionBlock, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def get_weights_key(weights: np.ndarray) -> Hashable:
    """Return a key that is equal for identical views of the same memory. It is valid while that memory is alive."""
    return weights.__array_interface__["data"], weights.dtype, weights.shape, weights.strides


def pack_cached[Packed](
    context: LoweringContext, pack: Callable[..., Packed], weights: np.ndarray, *options: Hashable
) -> Packed:
    """Return `pack(weights, *options)`, cached per plan: operations may share weights, as in an unrolled loop."""
    *_, outermost = context.block.walk_ancestors()
    cache = _packed_weights_by_plan.setdefault(outermost, {})
    key = (pack, get_weights_key(weights), options)
    # The address in the key can be reused once the array that owns the memory has been freed.
    if key not in cache or cache[key][1]() is None:
        with use_final_memory(context):
            result = pack(weights, *options)
        cache[key] = _store_arrays(context, result), weakref.ref(_get_base_array(weights))
    packed: Packed = cache[key][0]
    return packed


def use_final_memory(context: LoweringContext) -> contextlib.AbstractContextManager[None]:
    """Pack into final memory, if this is a first plan. A later one finds most of its weights stored already."""
    *_, outermost = context.block.walk_ancestors()
    constants = outermost.constants
    return constants.activate() if constants and constants.is_first_plan else contextlib.nullcontext()


def _get_base_array(array: np.ndarray) -> np.ndarray:
    return _get_base_array(array.base) if isinstance(array.base, np.ndarray) else array


def _store_arrays(context: LoweringContext, value: Any) -> Any:
    """Return `value` with each array in it, including those in tuples and lists, passed through `store_constant`."""
    if isinstance(value, np.ndarray):
        return context.store_constant(value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_store_arrays(context, item) for item in value])
    return value


def choose_panel_width(column_count: int) -> int:
    """Return the column count of every panel but the last, chosen so that the last is rarely a single vector."""
    vector_count = -(-column_count // LANES)
    return LANES * (3 if (vector_count in (3, 5, 6, 9) and PANEL_VECTORS == 4) or vector_count == 3 else PANEL_VECTORS)


def pack_weights(weights: np.ndarray, panel_width: int, group_count: int = 1) -> np.ndarray:
    """Pack a (K, N) matrix into a flat array of panels of `panel_width` columns. K may span several axes.

    The panel that starts at column c starts at element `c * depth`, and is dense. The last one may be narrower, and
    is padded with zeros to whole vectors. Each of `group_count` equal ranges of columns is packed like that in turn.
    """
    rows, width = np.arange(math.prod(weights.shape[:-1])), weights.shape[-1] // group_count
    packed = allocate_constant((group_count, len(rows) * round_up(width, LANES)), weights.dtype)
    for group, target in enumerate(packed):
        pack_rows(weights[..., group * width : (group + 1) * width], rows, panel_width, target)
    return packed.reshape(-1)


def pack_rows(weights: np.ndarray, row_indices: np.ndarray, panel_width: int, packed: np.ndarray) -> None:
    """Fill the flat array `packed` with the panels of the rows `row_indices`. An index out of range gives zeros."""
    assert weights.itemsize <= 4 and packed.dtype == weights.dtype, (weights.dtype, packed.dtype)
    if weights.size:
        matrices = weights.reshape(-1, *weights.shape[-2:])
        gather_panels(matrices, row_indices, panel_width, packed.view(np.uint8), get_plan_threads().address)


def copy_contiguous(array: np.ndarray) -> np.ndarray:
    """Like `np.ascontiguousarray` for at least two axes, but several times faster on a transposed array."""
    if array.flags.c_contiguous:
        return array
    result = allocate_constant(array.shape, array.dtype)
    pack_rows(array, np.arange(math.prod(array.shape[:-1])), array.shape[-1], result.reshape(-1))
    return result


def scale_last_axis(values: np.ndarray, scales: np.ndarray, *, divides: bool) -> np.ndarray | None:
    """Return the nonempty float32 `values` multiplied or divided by `scales`, or None unless the result is finite."""
    result = allocate_temporary_like(values, values.dtype)
    axes = get_memory_order(result)
    shape = (math.prod(values.shape[axis] for axis in axes[: axes.index(values.ndim - 1)]), len(scales), -1)
    source = np.ascontiguousarray(values.transpose(axes)).reshape(shape)
    target = result.transpose(axes).reshape(shape, copy=False)
    is_finite = scale_middle_axis(source, np.ascontiguousarray(scales), divides, target, get_plan_threads().address)
    release_mapped_pages(values)
    return result if is_finite else None


def widen_to_float32(values: np.ndarray) -> np.ndarray:
    """Like `values.astype(np.float32)` for float16 `values`, but several times faster."""
    result = allocate_temporary_like(values, np.dtype(np.float32))
    axes = get_memory_order(result)
    source, target = values.transpose(axes).ravel(), result.transpose(axes).reshape(-1, copy=False)
    vectorized_count = values.size - values.size % LANES
    widen_halves(source.view(np.uint8), target[:vectorized_count], get_plan_threads().address)
    target[vectorized_count:] = source[vectorized_count:]
    release_mapped_pages(values)
    return result


def pad_columns(values: np.ndarray) -> np.ndarray:
    """Zero-pad the last axis of `values`, such as a bias, to whole vectors."""
    result = np.zeros((*values.shape[:-1], round_up(values.shape[-1], LANES)), values.dtype)
    result[..., : values.shape[-1]] = values
    return result


def narrow_losslessly(weights: np.ndarray, allowed_types: Container[str]) -> tuple[str, np.ndarray]:
    """Return the name of the narrowest type that represents every float32 weight exactly, and the converted weights.

    float16 is considered only if it is in `allowed_types`.
    """
    bits = weights.view(np.uint32)
    # Both 16-bit types drop the lowest 13 bits, so the first row rejects nearly all other weights.
    if (bits[:1] & 0x1FFF).any() or (used_bits := np.bitwise_or.reduce(bits, None)) & 0x1FFF:
        return "float32", weights
    if not used_bits & 0xFFFF:
        return "bfloat16", np.right_shift(bits, 16, out=np.empty_like(bits, np.uint16), casting="unsafe")
    half = _convert_to_float16(weights) if "float16" in allowed_types else None
    return ("float32", weights) if half is None else ("float16", half)


def _convert_to_float16(weights: np.ndarray) -> np.ndarray | None:
    """Return `weights` as float16, or None if that is inexact."""
    result = np.empty_like(weights, np.float16)
    axes = get_memory_order(result)
    source, target = weights.transpose(axes).ravel(), result.transpose(axes).reshape(-1, copy=False)
    count = weights.size - weights.size % LANES
    with np.errstate(over="ignore"):
        target[count:] = source[count:]
    is_exact = narrow_to_halves(source[:count], target[:count].view(np.uint16))
    return result if is_exact and np.array_equal(target[count:], source[count:]) else None
