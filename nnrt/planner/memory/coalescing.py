"""Copy coalescing: elides a copy by assigning its source and target the same address.

This places a concatenation's inputs inside its result, updates carries and slices in place, appends to a growing
tensor in place, and lets kernels write directly to the caller's outputs. Two alias groups merge only if no write to
one would overwrite live bytes of the other.
"""

import bisect
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, field

from nnrt.backend.actions import Action, Call, Copy, walk_actions
from nnrt.backend.buffers import Buffer, BufferKind
from nnrt.graph import Dim, dims
from nnrt.planner.memory.liveness import Liveness
from nnrt.target.thresholds import thresholds

ByteRange = tuple[float, float]
MergeProposal = dict[Buffer, tuple["AliasGroup", int]]
"""The group and offset that each moved buffer would have after a merge."""
_get_action_index = operator.attrgetter("action_index")


class BufferWrite(NamedTuple):
    action_index: int
    """The index of the action in program order."""
    buffer: Buffer


class AliasGroup(Struct, eq=False):
    """Buffers that share one allocation, at the byte offsets in `offsets`."""

    offsets: dict[Buffer, int]
    mask: int
    live_range: tuple[int, int]
    """The first and last action index at which any member is in use."""
    output: Buffer | None
    is_dynamic: bool
    """Whether it needs a dynamic buffer, because its size is symbolic or it is swapped."""
    # Both lists are sorted, so that merging one buffer into a group of thousands needs only a binary search.
    buffers_by_end: list[Buffer]
    writes: list[BufferWrite] = field(default_factory=list)

    @staticmethod
    def from_buffer(buffer: Buffer, liveness: Liveness) -> AliasGroup:
        output, is_dynamic = buffer if buffer.kind is BufferKind.OUTPUT else None, not dims.is_static(buffer.size)
        return AliasGroup(
            {buffer: 0}, liveness.bits[buffer], liveness.live_ranges[buffer], output, is_dynamic, [buffer]
        )

    def get_end_offset(self, buffer: Buffer) -> float:
        return _get_byte_range(self.offsets[buffer], buffer.size)[1]

    def merge_group(self, other: AliasGroup, shift: int) -> None:
        self.offsets.update((buffer, offset + shift) for buffer, offset in other.offsets.items())
        self.mask |= other.mask
        self.live_range = min(self.live_range[0], other.live_range[0]), max(self.live_range[1], other.live_range[1])
        self.output, self.is_dynamic = self.output or other.output, self.is_dynamic or other.is_dynamic
        for buffer in other.buffers_by_end:
            bisect.insort(self.buffers_by_end, buffer, key=self.get_end_offset)
        for write in other.writes:
            bisect.insort(self.writes, write, key=_get_action_index)

    def find_writes(self, first: int, last: int) -> slice:
        return slice(
            bisect.bisect_left(self.writes, first, key=_get_action_index),
            bisect.bisect(self.writes, last, key=_get_action_index),
        )

    @property
    def size(self) -> Dim:
        ends = [offset + buffer.size for buffer, offset in self.offsets.items()]
        return max(ends, key=lambda end: dims.get_bounds(end)[1])


def coalesce_buffers(actions: list[Action], liveness: Liveness) -> dict[Buffer, AliasGroup]:
    """Return the alias group of each temporary and output. Set `is_elided` and `is_swap` on the copies."""
    groups = {buffer: AliasGroup.from_buffer(buffer, liveness) for buffer in liveness.buffers}
    for action_index, action in enumerate(liveness.order):
        for buffer in filter(groups.__contains__, action.writes):  # A store writes to an input.
            groups[buffer].writes.append(BufferWrite(action_index, buffer))
    coalescer = _Coalescer(groups, liveness)
    copies = [(action, depth) for action, depth in walk_actions(actions) if isinstance(action, Copy)]
    swap_copies = []
    for copy, depth in sorted(copies, key=lambda entry: -entry[1]):
        if not coalescer.try_coalesce_copy(copy) and depth and coalescer.can_swap(copy):
            groups[copy.source.buffer].is_dynamic = groups[copy.target.buffer].is_dynamic = True
            swap_copies.append(copy)
    for group in set(groups.values()):
        min_offset = min(group.offsets.values())
        group.offsets = {buffer: offset - min_offset for buffer, offset in group.offsets.items()}
    for copy, _ in copies:
        copy.is_elided = coalescer.is_identity_copy(copy, {})
    for copy in swap_copies:
        copy.is_swap = not copy.is_elided and coalescer.can_swap(copy)
    return groups


def _get_byte_range(offset: Dim, size: Dim) -> ByteRange:
    if isinstance(offset, dims.Expr):
        return 0, math.inf
    return offset, math.inf if isinstance(size, dims.Expr) else offset + size


def _get_written_range(action: Action, buffer: Buffer) -> ByteRange:
    whole = _get_byte_range(0, buffer.size)
    if isinstance(action, Copy) and action.target.is_dense:
        start, stop = _get_byte_range(action.target.offset, action.target.nbytes)
        return start, min(stop, whole[1])
    return whole


class _Coalescer:
    def __init__(self, groups: dict[Buffer, AliasGroup], liveness: Liveness) -> None:
        self._groups, self._liveness = groups, liveness
        self._action_indexes = {action: action_index for action_index, action in enumerate(liveness.order)}

    def try_coalesce_copy(self, copy: Copy) -> bool:
        source, target = copy.source, copy.target
        if not self._is_between_groups(copy) or isinstance(target.offset, dims.Expr) or not target.is_dense:
            return False
        # A carry or a branch result covers its buffer, whose size may be expressed in other symbols.
        is_whole = source.is_whole or (
            source.offset == 0 and source.is_dense and not dims.is_static(source.buffer.size)
        )
        moved, destination = self._groups[source.buffer], self._groups[target.buffer]
        if moved is destination or not is_whole:
            return self.is_identity_copy(copy, {})
        shift = destination.offsets[target.buffer] + target.offset - moved.offsets[source.buffer]
        if len(moved.offsets) > len(destination.offsets):
            moved, destination, shift = destination, moved, -shift
        proposed = {buffer: (destination, offset + shift) for buffer, offset in moved.offsets.items()}
        if not self._fits_output(moved, destination, proposed) or self._has_interference(moved, destination, proposed):
            return False
        if self._has_interference(destination, moved, proposed):
            return False
        destination.merge_group(moved, shift)
        del destination.writes[
            destination.find_writes(self._action_indexes[copy], self._action_indexes[copy])
        ]  # The elided copy no longer writes.
        self._groups.update(dict.fromkeys(moved.offsets, destination))
        return True

    def _is_between_groups(self, copy: Copy) -> bool:
        return all(view.buffer in self._groups and not view.buffer.is_variable for view in (copy.source, copy.target))

    def _locate_buffer(self, buffer: Buffer, proposed: MergeProposal) -> tuple[AliasGroup, int]:
        return proposed.get(buffer) or (self._groups[buffer], self._groups[buffer].offsets[buffer])

    def is_identity_copy(self, copy: Copy, proposed: MergeProposal) -> bool:
        source, target = copy.source, copy.target
        if not self._is_between_groups(copy):
            return False
        (first, source_base), (second, target_base) = (
            self._locate_buffer(source.buffer, proposed),
            self._locate_buffer(target.buffer, proposed),
        )
        return (
            first is second
            and source_base + source.offset == target_base + target.offset
            and source.is_dense
            and target.is_dense
        )

    def _fits_output(self, moved: AliasGroup, destination: AliasGroup, proposed: MergeProposal) -> bool:
        """Whether the merge is valid for an output, which is the caller's array: fixed, and containing every member."""
        output = moved.output or destination.output
        if output is None:
            return True
        if (moved.output and destination.output) or moved.is_dynamic or destination.is_dynamic:
            return False
        start = self._locate_buffer(output, proposed)[1]
        non_output_group = destination if moved.output else moved
        offsets = (
            (self._locate_buffer(buffer, proposed)[1] - start, buffer.size) for buffer in non_output_group.offsets
        )
        return all(offset >= 0 and offset + size <= output.size for offset, size in offsets)

    def _has_interference(self, writing: AliasGroup, other: AliasGroup, proposed: MergeProposal) -> bool:
        """Whether, under `proposed`, a write to `writing` would overwrite live bytes of `other`."""
        for action_index, buffer in writing.writes[writing.find_writes(*other.live_range)]:
            action, live_mask = self._liveness.order[action_index], self._liveness.in_use[action_index] & other.mask
            if not live_mask or (isinstance(action, Copy) and self.is_identity_copy(action, proposed)):
                continue
            base = self._locate_buffer(buffer, proposed)[1]
            start, stop = _get_written_range(action, buffer)
            for live_buffer in self._find_live_buffers(
                other, live_mask, base + start if buffer in proposed else -math.inf
            ):
                offset = self._locate_buffer(live_buffer, proposed)[1]
                if base + stop <= offset or _get_byte_range(offset, live_buffer.size)[1] <= base + start:
                    continue
                in_place_offset = action.in_place.get((live_buffer, buffer)) if isinstance(action, Call) else None
                if (
                    in_place_offset != base - offset
                    or self._liveness.live_out[action] & self._liveness.bits[live_buffer]
                ):
                    return True
        return False

    def _find_live_buffers(self, group: AliasGroup, live: int, start: float) -> Iterable[Buffer]:
        """Return the `live` buffers of `group`. Those that end by `start` are omitted if that is faster."""
        first = bisect.bisect(group.buffers_by_end, start, key=group.get_end_offset)
        if live.bit_count() <= len(group.buffers_by_end) - first:
            return self._liveness.iterate_buffers(live)
        return (buffer for buffer in group.buffers_by_end[first:] if live & self._liveness.bits[buffer])

    def can_swap(self, copy: Copy) -> bool:
        source, target = copy.source, copy.target
        if not self._is_between_groups(copy) or not source.is_whole or target.buffer not in copy.sizes:
            return False
        first, second = self._groups[source.buffer], self._groups[target.buffer]
        if (
            first is second
            or first.output
            or second.output
            or dims.is_provably_true(source.nbytes < thresholds.min_swap_bytes)
        ):
            return False
        at_start = all(
            group.offsets[view.buffer] == min(group.offsets.values())
            for group, view in ((first, source), (second, target))
        )
        other_buffers = (first.mask | second.mask) & ~self._liveness.bits[target.buffer]
        return at_start and not self._liveness.live_out[copy] & other_buffers
