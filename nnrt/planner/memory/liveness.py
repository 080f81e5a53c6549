"""Backward liveness analysis of buffers over a structured schedule. A set of buffers is an integer bit mask."""

from collections.abc import Iterable, Iterator

from nnrt.backend.actions import Action, Branch, Loop, walk_actions
from nnrt.backend.buffers import Buffer, BufferKind


class Liveness:
    def __init__(self, actions: list[Action]) -> None:
        self.order = [action for action, _ in walk_actions(actions)]
        accessed = (buffer for action in self.order for buffer in (*action.reads, *action.writes, *action.defines))
        self.buffers = [
            buffer for buffer in dict.fromkeys(accessed) if buffer.kind in (BufferKind.TEMPORARY, BufferKind.OUTPUT)
        ]
        self.bits = {buffer: 1 << index for index, buffer in enumerate(self.buffers)}
        self.live_out: dict[Action, int] = {}
        """The buffers that are live after each action. For a branch or a loop, those live on entry."""
        self._upward_exposed: dict[Loop, int] = {}
        self._compute_live_in(actions, 0, record=True)
        self.in_use = [
            self.live_out[action] | self.get_mask((*action.reads, *action.writes, *action.defines))
            for action in self.order
        ]
        """The buffers that are live or accessed at each index of `order`."""
        self.live_ranges = self._compute_live_ranges()
        """The first and last index of `order` at which each buffer is in use."""

    def get_mask(self, buffers: Iterable[Buffer]) -> int:
        mask = 0
        for buffer in buffers:
            mask |= self.bits.get(buffer, 0)
        return mask

    def iterate_buffers(self, mask: int) -> Iterator[Buffer]:
        while mask:
            lowest_bit = mask & -mask
            yield self.buffers[lowest_bit.bit_length() - 1]
            mask ^= lowest_bit

    def _compute_live_in(self, actions: list[Action], live: int, *, record: bool) -> int:
        """Return the live-in mask of `actions`, given their live-out mask `live`. With `record`, fill `live_out`."""
        for action in reversed(actions):
            if isinstance(action, Branch):
                if_true, if_false = (self._compute_live_in(block, live, record=record) for block in action.get_blocks())
                live = if_true | if_false
            elif isinstance(action, Loop):
                # A loop may run zero times, so it ends no live range. Upward-exposed uses span its back edge.
                if action not in self._upward_exposed:
                    self._upward_exposed[action] = self._compute_live_in(action.body, 0, record=False)
                live |= self._upward_exposed[action]
                if record:
                    self._compute_live_in(action.body, live, record=True)
            if record:
                self.live_out[action] = live
            live = live & ~self.get_mask(action.defines) | self.get_mask(action.reads)
        return live

    def _compute_live_ranges(self) -> dict[Buffer, tuple[int, int]]:
        ends: list[dict[Buffer, int]] = [{}, {}]
        masks = list(enumerate(self.in_use))
        for indexes, sweep in zip(ends, (masks, masks[::-1]), strict=True):
            seen = 0
            for index, mask in sweep:
                indexes.update(dict.fromkeys(self.iterate_buffers(mask & ~seen), index))
                seen |= mask
        return {buffer: (ends[0][buffer], ends[1][buffer]) for buffer in self.buffers}
