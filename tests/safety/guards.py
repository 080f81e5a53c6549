"""A pytest plugin that allocates each temporary, constant, input and output next to a guard page.

An out-of-bounds access of one byte then causes a segmentation fault, even in a masked load or inside the arena,
which AddressSanitizer does not detect. Only addresses change: kernels and their other arguments stay as planned.

    python -m pytest -p tests.safety.guards --guard end
"""

import ctypes
import mmap
import re
from copy import replace

import numpy as np
import pytest
from msgspec.structs import astuple

from nnrt import _core
from nnrt.execution.session import Session
from nnrt.executor import dynamic_buffers
from nnrt.executor.memory import round_up
from nnrt.planner import pipeline
from nnrt.planner.memory.offsets import OffsetMap

SIDES = ("end", "start")
_PAGE_BYTES = mmap.PAGESIZE
_POISON_BYTE = 0x7F  # A huge value as a float and as an index, which exposes uninitialized reads.
_MEMORY_TEST_PATTERN = re.compile("memory|allocates|no_python|reads_views|weights.*share|share.*weights")
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class GuardedLayout(int):
    """The byte count of a mapping that contains buffers of `sizes` bytes, each between two guard pages."""

    def __new__(cls, sizes, side):
        guards, starts = [0], []
        for size in sizes:
            guards.append(guards[-1] + _PAGE_BYTES + round_up(size, _PAGE_BYTES))
            starts.append(guards[-1] - size if side == "end" else guards[-2] + _PAGE_BYTES)
        layout = super().__new__(cls, guards[-1] + _PAGE_BYTES)
        layout.guards, layout.starts = guards, starts
        return layout

    def __reduce__(self):
        return int, (int(self),)

    def allocate(self):
        block = np.frombuffer(mmap.mmap(-1, self, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
        block[: 1 << 20] = _POISON_BYTE
        for guard in self.guards:
            assert _mprotect(block.ctypes.data + guard, _PAGE_BYTES, 0) == 0
        return block


class GuardedOffsetMap(OffsetMap, frozen=True):
    """The planner's offsets, which the verifier checks. The attribute `guarded` has those that are emitted."""

    guarded: OffsetMap


def allocate_guarded(dtype, shape, side):
    nbytes = np.dtype(dtype).itemsize * int(np.prod(shape))
    layout = GuardedLayout([nbytes], side)
    return np.ndarray(shape, dtype, layout.allocate(), layout.starts[0])


def copy_to_guarded(array, side):
    copy = allocate_guarded(array.dtype, array.shape, side)
    copy[...] = array
    return copy


def _separate_groups(offsets, groups, side):
    """Return a copy of `offsets` in which each alias group has its own guarded range or dynamic buffer."""
    static_groups = [group for group in groups if not group.is_dynamic and not group.output]
    dynamic_groups = [group for group in groups if group.is_dynamic]
    layout, placements = GuardedLayout([group.size for group in static_groups], side), dict(offsets.placements)
    for group, start in zip(static_groups, layout.starts, strict=True):
        placements |= {
            buffer: replace(placements[buffer], offset=start + offset) for buffer, offset in group.offsets.items()
        }
    for slot, group in enumerate(dynamic_groups):
        placements |= {buffer: replace(placements[buffer], slot=slot) for buffer in group.offsets}
    return replace(offsets, placements=placements, arena_bytes=layout, slot_count=len(dynamic_groups))


def install(side):
    """Enable guard pages on `side` of every buffer, for the lifetime of the process."""
    plan_offsets, allocate_long_lived, execute = pipeline.plan_offsets, _core.allocate_long_lived, Session.execute

    def plan_guarded_offsets(groups, alignment):
        offsets = plan_offsets(groups, alignment)
        return GuardedOffsetMap(*astuple(offsets), _separate_groups(offsets, dict.fromkeys(groups.values()), side))

    class GuardedEmitter(pipeline.Emitter):
        def __init__(self, offsets, *arguments):
            super().__init__(offsets.guarded, *arguments)

        def emit_program(self, *arguments):
            program = super().emit_program(*arguments)
            return replace(program, constants=tuple(copy_to_guarded(x, side) for x in program.constants))

    def execute_guarded(self, inputs, *, out=None, timeout=None):
        if out is not None or any(spec.encoding for spec in (*self.inputs, *self.outputs)):
            return execute(self, inputs, out=out, timeout=timeout)
        arrays = self._gather_inputs(inputs)
        bindings = self._variants.get_or_plan(arrays).program.outputs[: len(self.outputs)]
        out = [
            None if None in binding.sizes else allocate_guarded(binding.dtype, binding.sizes, side)
            for binding in bindings
        ]
        inputs = [None if x is None else copy_to_guarded(x, side) for x in arrays[: len(self.inputs)]]
        return execute(self, inputs, out=out, timeout=timeout)

    pipeline.plan_offsets, pipeline.Emitter, Session.execute = plan_guarded_offsets, GuardedEmitter, execute_guarded
    # The arena is an empty view of its mapping, because prefaulting a frame writes to the whole array.
    _core.allocate_long_lived = lambda size: (
        size.allocate()[:0] if isinstance(size, GuardedLayout) else allocate_long_lived(size)
    )
    dynamic_buffers.set_allocator(lambda count: allocate_guarded(np.uint8, (count,), side))


def pytest_addoption(parser):
    parser.addoption("--guard", choices=SIDES, default=SIDES[0], help="the side of each buffer that has the guard page")


def pytest_configure(config):
    install(config.getoption("guard"))


def pytest_runtest_setup(item):
    if _MEMORY_TEST_PATTERN.search(item.name):
        pytest.skip("guard pages change addresses and memory usage, and run Python code in every execution")
