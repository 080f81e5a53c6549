"""Plans one step for the GPU, with the scheduler and the memory planner that the CPU uses."""

import collections
from collections.abc import Sequence

import numpy as np

from nnrt import passes
from nnrt.backend import actions as act
from nnrt.backend.buffers import Buffer, BufferKind, View
from nnrt.backend.call_labels import label_tensor
from nnrt.devices.cuda.backend import CudaBackend
from nnrt.devices.cuda.calls import GeneratedCall, LibraryCall, list_writes
from nnrt.devices.cuda.codegen.function_writer import write_copy
from nnrt.devices.cuda.codegen.graph_layout import GraphLayout, lower_actions
from nnrt.devices.cuda.codegen.kernel_writer import Module, list_reservations
from nnrt.devices.cuda.codegen.prelude import HEADER_LENGTH
from nnrt.devices.cuda.codegen.shared_memory import SharedMemoryPlanner
from nnrt.devices.cuda.program import SHARED_ARENA, CudaProgram, Location, Region, Transfer
from nnrt.graph import Dim, ModelGraph, TensorSpec, dims
from nnrt.planner.lowering import lower_variant
from nnrt.planner.memory.coalescing import coalesce_buffers
from nnrt.planner.memory.offsets import OffsetMap
from nnrt.planner.options import InputVariant, SymbolicSize
from nnrt.planner.pipeline import plan_memory
from nnrt.planner.plan import KernelCall
from nnrt.planner.scheduling import schedule_graph

_INT64 = np.dtype(np.int64)


@np.errstate(all="ignore")
@dims.cache_arithmetic()
def plan_cuda_program(model: ModelGraph, loop_timeout: float | None) -> CudaProgram:
    """Plan the step `model`. It needs no GPU, and the program runs on any."""
    backend, graph = CudaBackend(), lower_variant(model, _describe_inputs(model)).graph
    passes.run_passes(graph, backend.passes)
    schedule = schedule_graph(graph, backend.create_kernel_selector(graph), thread_count=1)
    staging = _Staging(schedule, model)
    actions = [*staging.uploads, *schedule.actions, *staging.downloads]
    offsets, liveness = plan_memory(actions, backend)
    locations = staging.locations | _locate_buffers(actions, offsets)
    has_loop = any(isinstance(action, act.Loop) for action in liveness.order)
    shared_memory = SharedMemoryPlanner(coalesce_buffers(actions, liveness) if has_loop else {}, liveness, locations)

    actions = lower_actions(actions, loop_timeout)
    all_actions = [action for action, _ in act.walk_actions(actions)]
    for action in all_actions:
        for region, size in list_reservations(action, locations):
            region.sizes.append(size)
    module = Module(locations)
    layout = GraphLayout(module, frozenset(staging.input_symbols), shared_memory)
    nodes = layout.create_nodes(actions)
    return CudaProgram(
        layout.format_source(),
        nodes,
        {buffer: location for buffer, location in locations.items() if location.region is not SHARED_ARENA},
        staging.header,
        staging.inputs,
        staging.outputs,
        staging.input_symbols,
        bool(staging.input_symbols) and any(isinstance(action, LibraryCall) for action in all_actions),
        len(module.symbol_indexes),
        list(module.failures),
        [KernelCall(x.kernel, x.name, *x.label) for x in all_actions if isinstance(x, act.Call)],
    )


def _describe_inputs(model: ModelGraph) -> list[InputVariant]:
    sizes: dict[Dim, SymbolicSize] = collections.defaultdict(SymbolicSize)
    variants = []
    for x in model.main.inputs:
        symbolic = {axis: sizes[size] for axis, size in enumerate(x.shape) if isinstance(size, dims.Expr)}
        variants.append(
            InputVariant(x.dtype, tuple(size if isinstance(size, int) else None for size in x.shape), symbolic)
        )
    return variants


class _Staging:
    """Makes a schedule's inputs and outputs temporaries, which kernels copy from and to page-locked host memory.

    A kernel knows a size that the step itself computes, and starts sooner than a copy engine.
    """

    def __init__(self, schedule: act.Schedule, model: ModelGraph) -> None:
        self.locations: dict[Buffer, Location] = {}
        self.uploads: list[act.Action] = []
        self.downloads: list[act.Action] = []
        self.input_symbols: dict[dims.Symbol, int] = {}
        self.header = Region(is_host=True)
        self._header_length = HEADER_LENGTH
        written = {buffer for action, _ in act.walk_actions(schedule.actions) for buffer in list_writes(action)}
        self.inputs = [self._add_input(view, is_modified=view.buffer in written) for view in schedule.inputs]
        self.outputs = list(map(self._add_output, schedule.outputs, model.outputs, strict=True))
        self.header.sizes.append(_INT64.itemsize * self._header_length)

    def _create_view(self, region: Region, offset: int, dtype: np.dtype, shape: Sequence[Dim]) -> View:
        view = View.from_buffer(
            Buffer(dims.product(shape) * dtype.itemsize, kind=BufferKind.INPUT), dtype, tuple(shape)
        )
        self.locations[view.buffer] = Location(region, offset)
        return view

    def _add_transfer(self, view: View, *, is_host: bool) -> Transfer:
        transfer = Transfer(Region(is_host=is_host, sizes=[view.nbytes]), self._header_length)
        self._header_length += len(view.shape)
        return transfer

    def _stage_view(self, view: View, transfer: Transfer) -> View:
        """Make `view` a temporary, and return its counterpart in the region of `transfer`."""
        view.buffer.kind = BufferKind.TEMPORARY
        return self._create_view(transfer.region, 0, view.dtype, view.shape)

    def _get_header_view(self, index: int, length: int) -> View:
        return self._create_view(self.header, _INT64.itemsize * index, _INT64, (length,))

    def _add_input(self, view: View, *, is_modified: bool) -> Transfer:
        transfer = self._add_transfer(view, is_host=not is_modified)
        for index, symbol in enumerate(map(dims.as_symbol, view.shape), transfer.size_index):
            if symbol and symbol not in self.input_symbols:
                self.input_symbols[symbol] = index
                self.uploads.insert(0, act.Load([symbol], self._get_header_view(index, 1)))
        if is_modified:
            self.locations[view.buffer] = Location(transfer.region, 0)
            return transfer
        call = _create_transfer_call("upload", self._stage_view(view, transfer), view)
        call.writes = call.defines = [view.buffer]
        self.uploads.append(call)
        return transfer

    def _add_output(self, view: View, spec: TensorSpec) -> Transfer:
        transfer = self._add_transfer(view, is_host=True)
        target = self._stage_view(view, transfer)
        if not spec.is_static:
            self.downloads.append(
                act.Store(list(view.shape), self._get_header_view(transfer.size_index, len(view.shape)))
            )
        call = _create_transfer_call("download", view, target)
        call.reads, call.defines = [view.buffer], [target.buffer]
        self.downloads.append(call)
        return transfer


def _create_transfer_call(kernel: str, source: View, target: View) -> GeneratedCall:
    name = source.buffer.name or target.buffer.name
    label = label_tensor("", kernel, source)
    return GeneratedCall(kernel, [], source.size, function=write_copy(source, target), name=name, label=label)


def _locate_buffers(actions: list[act.Action], offsets: OffsetMap) -> dict[Buffer, Location]:
    arena, slots = Region(sizes=[offsets.arena_bytes]), [Region() for _ in range(offsets.slot_count)]
    locations = {
        buffer: Location(arena if placement.slot is None else slots[placement.slot], placement.offset)
        for buffer, placement in offsets.placements.items()
    }
    for action, _ in act.walk_actions(actions):
        locations |= {
            x: Location(Region(data=x.data), 0) for x in action.reads if x.data is not None and x not in locations
        }
    return locations
