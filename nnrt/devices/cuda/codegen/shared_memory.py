"""Moves the small buffers that a loop writes to shared memory, of which each block has its own copy.

Every block repeats the calls that write them. Their readers then need no grid barrier, and have a tenth of the latency.
"""

from collections.abc import Mapping, Sequence
from copy import replace

import numpy as np

from nnrt.backend import actions as act
from nnrt.backend.buffers import Address, Buffer, View
from nnrt.devices.cuda.calls import GeneratedCall
from nnrt.devices.cuda.codegen.function_writer import write_copy
from nnrt.devices.cuda.codegen.prelude import SHARED_ARENA_BYTES
from nnrt.devices.cuda.program import SHARED_ARENA, Location
from nnrt.graph import dims
from nnrt.planner.memory.coalescing import AliasGroup
from nnrt.planner.memory.liveness import Liveness
from nnrt.planner.memory.offsets import OffsetMap, plan_offsets
from nnrt.target.thresholds import thresholds

_ALIGNMENT = 16


class SharedMemoryPlanner:
    def __init__(
        self, groups: Mapping[Buffer, AliasGroup], liveness: Liveness, locations: dict[Buffer, Location]
    ) -> None:
        """It adds the buffers that it creates to `locations`."""
        self._groups, self._liveness, self._locations = groups, liveness, locations

    def relocate_buffers(self, actions: Sequence[act.Action]) -> list[act.Action]:
        """Return the lowered `actions` of one kernel, in which each outermost loop uses shared memory."""
        relocated: list[act.Action] = []
        for action in actions:
            if isinstance(action, act.Loop):
                relocated += self._relocate_loop(action)
            elif isinstance(action, act.Branch):
                if_true, if_false = map(self.relocate_buffers, action.get_blocks())
                relocated.append(replace(action, if_true=if_true, if_false=if_false))
            else:
                relocated.append(action)
        return relocated

    def _relocate_loop(self, loop: act.Loop) -> list[act.Action]:
        offsets = self._plan_offsets([action for action, _ in act.walk_actions(loop.body) if action.writes])
        moved = {buffer: replace(buffer) for buffer in offsets.placements}
        self._locations |= {moved[buffer]: Location(SHARED_ARENA, x.offset) for buffer, x in offsets.placements.items()}
        loads, stores = [], []
        for group in dict.fromkeys(map(self._groups.__getitem__, moved)):
            if group.mask & self._liveness.live_out[loop]:  # It then has its bytes of the arena throughout the loop.
                first = min(group.offsets, key=group.offsets.__getitem__)
                outer, inner = (self._create_span(buffer, group) for buffer in (first, moved[first]))
                loads.append(_create_copy(outer, inner))
                stores.append(_create_copy(inner, outer))
        return [*loads, _replace_buffers(loop, moved), *stores]

    def _plan_offsets(self, writers: Sequence[act.Action]) -> OffsetMap:
        """Return the offsets of the groups that fit, and whose `writers` every block can repeat."""
        targets = {writer: [self._groups.get(buffer) for buffer in writer.writes] for writer in writers}
        selected = {
            group: None
            for groups in targets.values()
            for group in groups
            if group and all(isinstance(x.size, int) for x in group.offsets) and group.size <= SHARED_ARENA_BYTES
        }
        while True:
            rejected = {
                group
                for writer, groups in targets.items()
                if not (_is_repeatable(writer) and all(map(selected.__contains__, groups)))
                for group in groups
                if group in selected
            }
            if not rejected:
                static_groups = [replace(group, is_dynamic=False) for group in selected]  # The GPU swaps no buffers.
                offsets = plan_offsets({x: group for group in static_groups for x in group.offsets}, _ALIGNMENT)
                if offsets.arena_bytes <= SHARED_ARENA_BYTES:
                    return offsets
                rejected = {max(selected, key=lambda group: group.size)}
            selected = {group: None for group in selected if group not in rejected}

    def _create_span(self, first: Buffer, group: AliasGroup) -> View:
        """Return the bytes of `group`, from the location of `first`."""
        view = View.from_buffer(Buffer(group.size), np.dtype(np.uint8), (group.size,))
        self._locations[view.buffer] = self._locations[first]
        return view


def _is_repeatable(writer: act.Action) -> bool:
    return not isinstance(writer, GeneratedCall) or (
        writer.function.block_count == 1 and dims.is_provably_true(writer.work <= thresholds.max_repeated_work)
    )


def _create_copy(source: View, target: View) -> GeneratedCall:
    function = write_copy(source, target)._replace(block_count=1)
    return GeneratedCall("copy", [], source.size, function=function, reads=[source.buffer], writes=[target.buffer])


def _replace_buffers(action: act.Action, moved: Mapping[Buffer, Buffer]) -> act.Action:
    def replace_address(address: Address) -> Address:
        return Address(moved.get(address.buffer, address.buffer), address.offset)

    action = replace(action)
    action.reads, action.writes = ([moved.get(x, x) for x in buffers] for buffers in (action.reads, action.writes))
    match action:
        case GeneratedCall(function=function):
            action.function = function._replace(
                addresses=list(map(replace_address, function.addresses)),
                vector_alignments=[(replace_address(x), alignment) for x, alignment in function.vector_alignments],
            )
        case act.Load():
            action.source = replace(action.source, buffer=moved.get(action.source.buffer, action.source.buffer))
        case act.Store():
            action.target = replace(action.target, buffer=moved.get(action.target.buffer, action.target.buffer))
        case act.Loop():
            action.body = [_replace_buffers(x, moved) for x in action.body]
        case act.Branch():
            action.if_true, action.if_false = ([_replace_buffers(x, moved) for x in xs] for xs in action.get_blocks())
    return action
