"""Assigns the temporary-offset map. Alias groups with disjoint live ranges share arena bytes or a dynamic buffer."""

import collections
import math

import numpy as np
from msgspec import Struct

from nnrt.backend.buffers import Buffer
from nnrt.errors import UnsupportedError
from nnrt.executor.memory import round_up
from nnrt.graph import Dim, dims
from nnrt.limits import limits
from nnrt.planner.memory.coalescing import AliasGroup

_ASSUMED_DIM_SIZE = 256


class Placement(Struct, frozen=True):
    """The location of a buffer: a byte offset in `output`, in the dynamic buffer `slot`, or else in the arena."""

    offset: int
    slot: int | None = None
    output: Buffer | None = None
    shares_slot: bool = False
    """Whether the dynamic buffer holds other buffers or a variable, which must survive when this one is defined."""


class OffsetMap(Struct, frozen=True):
    placements: dict[Buffer, Placement]
    arena_bytes: int
    peak_live_bytes: int
    slot_count: int


def plan_offsets(groups: dict[Buffer, AliasGroup], alignment: int) -> OffsetMap:
    lifetimes = {group: group.live_range for group in groups.values()}
    static_groups = [group for group in lifetimes if not group.is_dynamic and not group.output]
    _check_memory_limit("outputs", sum(group.size for group in lifetimes if group.output))
    _check_memory_limit(
        "temporaries", max((group.size for group in static_groups), default=0)
    )  # Before a sum can overflow.
    rows = [(*lifetimes[group], round_up(group.size, alignment)) for group in static_groups]  # type: ignore[arg-type]
    table = np.array(rows, np.int64).reshape(-1, 3)
    starts, arena_bytes, peak = _pack_blocks(*table.T)
    _check_memory_limit("temporaries", arena_bytes)
    bases = dict(zip(static_groups, starts.tolist(), strict=True))
    slots = _assign_slots({group: live_range for group, live_range in lifetimes.items() if group.is_dynamic})
    placements = {
        buffer: Placement(
            bases.get(group, 0) + offset, slots.get(group), group.output, len(group.offsets) > 1 or buffer.is_variable
        )
        for group in lifetimes
        for buffer, offset in group.offsets.items()
    }
    return OffsetMap(placements, arena_bytes, peak, max(slots.values(), default=-1) + 1)


def _check_memory_limit(category: str, nbytes: Dim) -> None:
    if dims.is_provably_true(nbytes > limits.memory_bytes):
        raise UnsupportedError(
            f"the {category} need {nbytes} bytes, which exceeds nnrt.limits.memory_bytes={limits.memory_bytes}"
        )


def _pack_blocks(first: np.ndarray, last: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Assign offsets to blocks that are live from `first` to `last`. Return them, the arena size and the live peak."""
    live_byte_deltas = np.zeros(last.max(initial=0) + 2, np.int64)
    np.add.at(live_byte_deltas, first, sizes)
    np.add.at(live_byte_deltas, last + 1, -sizes)
    peak = int(live_byte_deltas.cumsum().max())
    # Greedy by size nearly always reaches the lower bound `peak`. If not, retry with the blocks above it prioritized.
    priority = sizes.astype(np.float64)
    best: tuple[np.ndarray, int] | None = None
    for _ in range(max(2, min(40, 20_000 // (len(sizes) + 1)))):
        starts = _assign_best_fit(np.lexsort((first, -priority)), first, last, sizes)
        arena_bytes = int((starts + sizes).max(initial=0))
        if best is None or arena_bytes < best[1]:
            best = starts, arena_bytes
        if arena_bytes <= peak * 1.05 + 2048:
            break
        priority[starts + sizes > peak] *= 1.7
    assert best is not None
    return *best, peak


def _assign_best_fit(order: np.ndarray, first: np.ndarray, last: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Assign offsets in `order`, each in the smallest gap between the blocks whose live ranges overlap its own."""
    starts = np.zeros(len(order), np.int64)
    # Each bucket covers a range of action indexes, and lists the assigned blocks that are live in it.
    buckets: dict[int, list[tuple[int, int, int, int]]] = collections.defaultdict(list)
    bucket_length = max(math.isqrt(int(last.max(initial=0))) // 2, 1)
    for block, begin, end, size in np.stack([order, first[order], last[order], sizes[order]], 1).tolist():
        own_buckets = [buckets[index] for index in range(begin // bucket_length, end // bucket_length + 1)]
        overlapping = {
            (start, stop)
            for bucket in own_buckets
            for start, stop, other_begin, other_end in bucket
            if other_begin <= end and other_end >= begin
        }
        max_end, gaps = 0, []
        for start, stop in sorted(overlapping):
            if start - max_end >= size:
                gaps.append((start - max_end, max_end))
            max_end = max(max_end, stop)
        starts[block] = start = min(gaps)[1] if gaps else max_end
        for bucket in own_buckets:
            bucket.append((start, start + size, begin, end))
    return starts


def _assign_slots(lifetimes: dict[AliasGroup, tuple[int, int]]) -> dict[AliasGroup, int]:
    """Assign dynamic buffers first-fit by decreasing size, since each grows to the size of its largest user."""
    slots: dict[AliasGroup, int] = {}
    occupancy: list[int] = []  # For each slot, one bit per action index.
    for group in sorted(lifetimes, key=lambda group: -dims.estimate_value(group.size, _ASSUMED_DIM_SIZE)):
        first, last = lifetimes[group]
        live_mask = (2 << last) - (1 << first)
        slot = slots[group] = next(
            (slot for slot, occupied in enumerate(occupancy) if not occupied & live_mask), len(occupancy)
        )
        if slot == len(occupancy):
            occupancy.append(0)
        occupancy[slot] |= live_mask
    return slots
