"""Teams: groups of threads in one block that share a work item, such as a row to reduce."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from nnrt.devices.cuda.codegen.function_writer import FunctionWriter
from nnrt.devices.cuda.codegen.prelude import THREAD_COUNT, WARP_SIZE
from nnrt.devices.cuda.sizes import TYPICAL_MULTIPROCESSOR_COUNT, estimate_size
from nnrt.graph import Dim

_MIN_COALESCED_THREADS = 8
_MAX_SERIAL_STEPS = 1024  # A longer sum in one thread would be less accurate than the CPU's.


def count_available_threads(writer: FunctionWriter) -> int:
    return THREAD_COUNT if writer.is_single_block else THREAD_COUNT * TYPICAL_MULTIPROCESSOR_COUNT


def choose_team_size(
    writer: FunctionWriter, item_count: Dim, step_count: Dim, has_adjacent_members: bool, vector_width: int = 1
) -> int:
    """Return the power of two that fills the available threads, and keeps memory accesses coalesced."""
    items, steps = writer.estimate_item_count(item_count), estimate_size(step_count)
    size = count_available_threads(writer) // items
    if has_adjacent_members:
        size = max(size, min(WARP_SIZE // vector_width, steps // 4), _MIN_COALESCED_THREADS)
    else:
        size = min(size, THREAD_COUNT // min(items, _MIN_COALESCED_THREADS))
    size = min(max(size, steps // _MAX_SERIAL_STEPS, 1), 2 * steps - 1, THREAD_COUNT)
    return 1 << (size.bit_length() - 1)


@dataclass
class Team:
    writer: FunctionWriter
    size: int
    mask: int
    """The bits of the thread index that differ between members."""
    member: str
    item: Dim
    is_active: str
    """Whether the team has an item. An inactive team calls the collective functions, but accesses no memory."""

    @contextlib.contextmanager
    def iterate_steps(self, step_count: Dim, unroll: int) -> Iterator[Dim]:
        """Open a loop that gives each step to one member."""
        writer = self.writer
        with writer.open_block(f"if ({self.is_active})"):
            if not isinstance(step_count, int):
                with writer.iterate_range(step_count, self.member, str(self.size), unroll=unroll) as step:
                    yield step
                return
            # With a trip count that depends on the member, the remainder's loads would wait for each other.
            round_count = -(-step_count // self.size)
            unroll = max(round_count, 1) if round_count <= 2 * unroll else unroll
            with writer.iterate_range(round_count, unroll=unroll) as round_index:
                step_text = f"{writer.format_dim(round_index * self.size)} + {self.member}"
                is_full_round = writer.format_dim(round_index < step_count // self.size)
                with writer.open_block(f"if ({is_full_round} || {step_text} < {step_count})"):
                    yield writer.bind_coordinate(step_text, step_count)

    def reduce_variable(self, variable: str, combine: str) -> None:
        """Set `variable` in every member to the combination of all members' values."""
        self.writer.emit(f"{variable} = reduce_team<{self.mask}>({variable}, {combine});")

    def open_leader_block(self) -> contextlib.AbstractContextManager[None]:
        return self.writer.open_block(f"if ({self.is_active} && {self.member} == 0)")


@contextlib.contextmanager
def iterate_teams(writer: FunctionWriter, item_count: Dim, size: int, has_adjacent_members: bool) -> Iterator[Team]:
    """Open a loop that gives each item to a team of `size`. Adjacent threads share one, or have adjacent ones."""
    team_count = used_team_count = THREAD_COUNT // size
    if has_adjacent_members and not writer.is_single_block and isinstance(item_count, int):
        # A multiprocessor's share of the bandwidth is small, so few items are spread over all of them.
        spread_count = -(-item_count // TYPICAL_MULTIPROCESSOR_COUNT)
        used_team_count = min(team_count, max(spread_count, WARP_SIZE // size, 1))
    writer.use_blocks(item_count, used_team_count)
    if has_adjacent_members:
        mask, member, team_index = size - 1, f"threadIdx.x % {size}", f"threadIdx.x / {size}"
    else:
        mask, member, team_index = (
            THREAD_COUNT - team_count,
            f"threadIdx.x / {team_count}",
            f"threadIdx.x % {team_count}",
        )
    member, team_index = writer.declare_value("int", member), writer.declare_value("int", team_index)
    with writer.iterate_range(item_count, f"block * {used_team_count}", f"block_count * {used_team_count}") as first:
        item = f"(i64){writer.format_dim(first)} + {team_index}"
        is_active = writer.declare_value(
            "bool", f"{team_index} < {used_team_count} && {item} < {writer.format_dim(item_count)}"
        )
        yield Team(writer, size, mask, member, writer.bind_coordinate(item, item_count), is_active)
