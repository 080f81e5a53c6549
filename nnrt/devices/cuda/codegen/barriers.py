"""Places the barriers between the actions of one kernel, where they access overlapping memory."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnrt.backend.actions import Action, Branch, Load, Loop
from nnrt.backend.buffers import Buffer
from nnrt.devices.cuda.calls import GeneratedCall, list_writes
from nnrt.devices.cuda.program import SHARED_ARENA, Location, Region


class Scope(enum.IntEnum):
    """The threads that perform an access or wait at a barrier."""

    NONE = 0
    BLOCK = 1
    """Those of the first block, or of each block for its shared memory."""
    GRID = 2


def is_repeated(action: Action, locations: Mapping[Buffer, Location]) -> bool:
    """Whether every block performs all of `action`, since it has its own copy of the symbols and of shared memory."""
    return isinstance(action, Load) or any(locations[buffer].region is SHARED_ARENA for buffer in action.writes)


class _Access(NamedTuple):
    region: Region
    start: int
    stop: float
    is_write: bool
    scope: Scope

    def conflicts_with(self, other: _Access) -> bool:
        overlaps = self.region is other.region and max(self.start, other.start) < min(self.stop, other.stop)
        return overlaps and (self.is_write or other.is_write)


type _Pending = frozenset[tuple[_Access, Scope]]
"""The accesses since the last grid barrier, each with the widest barrier that has followed it."""


class BarrierPlanner:
    def __init__(self, locations: Mapping[Buffer, Location], kernel_scope: Scope) -> None:
        self._locations, self._kernel_scope = locations, kernel_scope
        self.barriers: dict[Action, Scope] = {}
        """The barrier before each action that needs one."""

    def plan_barriers(self, actions: Sequence[Action], pending: _Pending = frozenset()) -> _Pending:
        for action in actions:
            if isinstance(action, Branch):
                pending = frozenset().union(*(self.plan_barriers(block, pending) for block in action.get_blocks()))
            elif isinstance(action, Loop):
                # A barrier before the loop keeps the preceding code from causing one in every iteration.
                self.barriers[action] = self._kernel_scope
                pending, following = frozenset(), self.plan_barriers(action.body)
                while not following <= pending:
                    pending |= following
                    following = self.plan_barriers(action.body, pending)
                pending = following
            else:
                pending = self._add_accesses(action, pending)
        return pending

    def _add_accesses(self, action: Action, pending: _Pending) -> _Pending:
        accesses, barrier = self._list_accesses(action), self.barriers.get(action, Scope.NONE)
        for earlier, separation in pending:
            for access in filter(earlier.conflicts_with, accesses):
                if (required := max(earlier.scope, access.scope)) > separation:
                    barrier = max(barrier, required)
        if barrier:
            self.barriers[action] = barrier
            pending = frozenset((access, barrier) for access, _ in pending if barrier < self._kernel_scope)
        return pending | {(access, Scope.NONE) for access in accesses}

    def _list_accesses(self, action: Action) -> list[_Access]:
        if type(action) is Action:
            return []
        is_grid_wide = is_repeated(action, self._locations) or (
            isinstance(action, GeneratedCall) and action.function.block_count > 1
        )
        accesses = []
        for buffers, is_write in ((action.reads, False), (list_writes(action), True)):
            for buffer in buffers:
                region, start = self._locations[buffer]
                if region.data is None:
                    stop = start + buffer.size if isinstance(buffer.size, int) else math.inf
                    scope = self._kernel_scope if is_grid_wide and region is not SHARED_ARENA else Scope.BLOCK
                    accesses.append(_Access(region, start, stop, is_write, scope))
        return accesses
