"""Implements `x[key]` with masks, and `x.at[key].set(value)`. The planner updates in place at the last use of `x`."""

from dataclasses import dataclass
from typing import Any

from nnrt.graph import Dim
from nnrt.ir.builder import emit
from nnrt.ir.operations import elementwise as ew
from nnrt.ir.operations.creation import TensorLike, arange, asarray
from nnrt.ir.operations.indexing import expand_index_key, index, is_mask, normalize_index, resolve_slice, scatter
from nnrt.ir.operations.movement import broadcast_to, update_slice
from nnrt.ir.operations.searching import nonzero
from nnrt.ir.scalars import to_dim
from nnrt.ir.shapes import unify_sizes
from nnrt.ir.tensor import Tensor


def select(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`, where a boolean tensor selects the coordinates of its true values."""
    items: list[Any] = []
    for item in expand_index_key(x, key):
        if is_mask(item):
            for size, extent in zip(
                item.shape, x.shape[sum(previous is not None for previous in items) :], strict=False
            ):
                unify_sizes(size, extent, "the sizes of a mask and of the indexed axes")
        items += nonzero(item) if is_mask(item) else [item]
    return index(x, tuple(items))


@dataclass(frozen=True, eq=False)
class IndexUpdater:
    """`x.at[key]`. Each method returns a new tensor. A reduction applies once per occurrence of a repeated index."""

    x: Tensor
    key: Any = ()

    def __getitem__(self, key: Any) -> IndexUpdater:
        return IndexUpdater(self.x, key)

    def get(self) -> Tensor:
        """Return `x[key]`."""
        return select(self.x, self.key)

    def set(self, value: TensorLike) -> Tensor:
        """Return `x` with `x[key]` replaced by `value`."""
        return self._apply_update(value, None)

    def add(self, value: TensorLike) -> Tensor:
        """Return `x` with `value` added to `x[key]`."""
        return self._apply_update(value, "add")

    def subtract(self, value: TensorLike) -> Tensor:
        """Return `x` with `value` subtracted from `x[key]`."""
        return self._apply_update(-asarray(value, self.x.dtype), "add")

    def multiply(self, value: TensorLike) -> Tensor:
        """Return `x` with `x[key]` multiplied by `value`."""
        return self._apply_update(value, "multiply")

    def min(self, value: TensorLike) -> Tensor:
        """Return `x` with `x[key]` replaced by its minimum with `value`."""
        return self._apply_update(value, "minimum")

    def max(self, value: TensorLike) -> Tensor:
        """Return `x` with `x[key]` replaced by its maximum with `value`."""
        return self._apply_update(value, "maximum")

    def _apply_update(self, value: TensorLike, reduction: str | None) -> Tensor:
        x, items, value = self.x, expand_index_key(self.x, self.key), asarray(value, self.x.dtype)
        if window := _match_window(x, items):
            selection = self.get()
            updated = (
                emit(reduction, selection, _broadcast_update(value, selection))
                if reduction
                else _broadcast_update(value, selection)
            )
            return update_slice(x, updated.reshape([size for _, size in window]), [start for start, _ in window])
        if len(items) == 1 and is_mask(items[0]) and items[0].shape == x.shape and not value.ndim:
            return ew.where(items[0], emit(reduction, x, value) if reduction else value, x)
        selects_whole_rows = all(isinstance(item, slice) and item == slice(None) for item in items[1:])
        if x.ndim and selects_whole_rows and isinstance(items[0], Tensor) and not is_mask(items[0]):
            rows, target = items[0], x
        else:
            rows, target = select(arange(x.size).reshape(x.shape), self.key), x.reshape(x.size)
        updates = broadcast_to(value, rows.shape + target.shape[1:]).reshape(rows.size, *target.shape[1:])
        return scatter(target, rows.reshape(rows.size), updates, reduction).reshape(x.shape)


def _broadcast_update(value: Tensor, selection: Tensor) -> Tensor:
    """Broadcast `value` to the shape of `selection`. As in NumPy, it may have extra leading axes of size 1."""
    return broadcast_to(value, (1,) * (value.ndim - selection.ndim) + selection.shape).reshape(selection.shape)


def _convert_slice_bound(bound: Any) -> Dim | None:
    return None if bound is None else to_dim(bound)


def _match_window(x: Tensor, items: list[Any]) -> list[tuple[Dim, Dim]] | None:
    """Return the start and size along each axis if `items` select a unit-stride window, else None."""
    if any(item.step is not None if isinstance(item, slice) else getattr(item, "ndim", 0) for item in items):
        return None
    return [
        resolve_slice(size, _convert_slice_bound(item.start), _convert_slice_bound(item.stop))
        if isinstance(item, slice)
        else (normalize_index(to_dim(item), size), 1)
        for item, size in zip((item for item in items if item is not None), x.shape, strict=True)
    ]
