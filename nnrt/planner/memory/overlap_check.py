"""Verifies the offset map: no buffer is read after another buffer has overwritten it.

It shares no logic with liveness analysis. A forward dataflow analysis over every path of the schedule tracks which
buffers are still intact at their planned addresses.
"""

import math
from typing import NamedTuple

from nnrt.backend.actions import Action, Branch, Call, Copy, Loop
from nnrt.backend.buffers import Buffer
from nnrt.graph import Dim
from nnrt.planner.memory.offsets import OffsetMap


class _ByteRange(NamedTuple):
    block: object
    start: float
    stop: float

    def overlaps(self, other: _ByteRange) -> bool:
        return self.block == other.block and max(self.start, other.start) < min(self.stop, other.stop)


def check_overlaps(actions: list[Action], offsets: OffsetMap) -> None:
    """Raise AssertionError if the offsets are unsafe for the actions."""
    checker = _OverlapChecker(offsets)
    for buffer, (block, start, stop) in checker.byte_ranges.items():
        capacity = offsets.arena_bytes if block == (None, None) else block[1].size if block[1] else math.inf  # type: ignore[index]
        if start < 0 or stop > capacity:
            raise AssertionError(
                f"{buffer.name!r} has byte range [{start}, {stop}), expected one within [0, {capacity})"
            )
    checker.check_actions(actions, set())


class _OverlapChecker:
    def __init__(self, offsets: OffsetMap) -> None:
        self._clobbered_by_loop: dict[Loop, set[Buffer]] = {}
        self.byte_ranges = {
            buffer: _ByteRange(
                (placement.slot, placement.output), placement.offset, placement.offset + _get_size_bound(buffer.size)
            )
            for buffer, placement in offsets.placements.items()
        }

    def check_actions(self, actions: list[Action], intact: set[Buffer]) -> set[Buffer]:
        for action in actions:
            if isinstance(action, Branch):
                intact = self.check_actions(action.if_true, set(intact)) & self.check_actions(
                    action.if_false, set(intact)
                )
            elif isinstance(action, Loop):
                # Caching the buffers that a loop clobbers avoids a fixed-point search per enclosing iteration.
                clobbered = self._clobbered_by_loop.setdefault(action, set())
                intact -= clobbered
                while newly_clobbered := intact - self.check_actions(action.body, set(intact)):
                    clobbered |= newly_clobbered
                    intact -= newly_clobbered
            else:
                self._check_action(action, intact)
        return intact

    def _check_action(self, action: Action, intact: set[Buffer]) -> None:
        used = [buffer for buffer in (*action.reads, *action.writes) if buffer in self.byte_ranges]
        for buffer in used:
            if buffer not in intact and (buffer in action.reads or buffer not in action.defines):
                raise AssertionError(f"{action.name!r} uses {buffer.name!r} after its bytes were overwritten")
        for buffer, written in self._list_writes(action):
            for other in used:
                if (
                    other is not buffer
                    and written.overlaps(self.byte_ranges[other])
                    and not self._is_in_place(action, other, buffer)
                ):
                    raise AssertionError(
                        f"{action.name!r} writes {buffer.name!r}, which overlaps its operand {other.name!r}"
                    )
            intact -= {other for other in intact if other is not buffer and written.overlaps(self.byte_ranges[other])}
        if isinstance(action, Copy) and action.is_swap:
            intact.discard(action.source.buffer)
        intact.update(action.defines)

    def _list_writes(self, action: Action) -> list[tuple[Buffer, _ByteRange]]:
        if not isinstance(action, Copy):
            return [(buffer, self.byte_ranges[buffer]) for buffer in action.writes]
        source, target = action.source, action.target
        if target.buffer not in self.byte_ranges:  # A store to an input, which shares no memory.
            return []
        target_range = self.byte_ranges[target.buffer]
        if action.is_swap:
            return [
                (view.buffer, _ByteRange(self.byte_ranges[view.buffer].block, 0, math.inf)) for view in (source, target)
            ]
        if action.is_elided:
            source_range = self.byte_ranges[source.buffer]
            if (source_range.block, int(source_range.start) + source.offset) != (
                target_range.block,
                int(target_range.start) + target.offset,
            ):
                raise AssertionError(f"{action.name!r} elides a copy between different addresses")
            return []
        if target.is_dense and isinstance(target.offset, int):
            start = target_range.start + target.offset
            target_range = _ByteRange(
                target_range.block, start, min(target_range.stop, start + _get_size_bound(target.nbytes))
            )
        return [(target.buffer, target_range)]

    def _is_in_place(self, action: Action, read: Buffer, written: Buffer) -> bool:
        distance = self.byte_ranges[written].start - self.byte_ranges[read].start
        return isinstance(action, Call) and action.in_place.get((read, written)) == distance


def _get_size_bound(size: Dim) -> float:
    return size if isinstance(size, int) else math.inf
