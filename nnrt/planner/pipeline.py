"""The planning pipeline: lowering, graph passes, partitioning, scheduling, memory planning and code generation."""

import contextlib
from collections.abc import Sequence

import numpy as np

from nnrt import passes
from nnrt.backend.actions import Action
from nnrt.backend.device import StepSettings
from nnrt.backend.interface import Backend
from nnrt.executor.memory import ConstantStore, ConstantWriter
from nnrt.executor.plan_threads import use_plan_threads
from nnrt.executor.program import Program
from nnrt.graph import ModelGraph, dims
from nnrt.planner.codegen.emission import Emitter
from nnrt.planner.codegen.float_modes import relax_float_modes
from nnrt.planner.lowering import lower_variant
from nnrt.planner.memory.coalescing import coalesce_buffers
from nnrt.planner.memory.liveness import Liveness
from nnrt.planner.memory.offsets import OffsetMap, plan_offsets
from nnrt.planner.options import InputVariant, PlannerOptions
from nnrt.planner.plan import Plan
from nnrt.planner.plan_summary import summarize_schedule
from nnrt.planner.scheduling import schedule_graph
from nnrt.planner.weight_release import prefault_packed_weights


@np.errstate(all="ignore")  # An overflow in constant folding or weight packing would also occur in the kernels.
@dims.cache_arithmetic()
def plan_program(
    model: ModelGraph, variants: Sequence[InputVariant | None], options: PlannerOptions, store: ConstantStore
) -> tuple[Program, Plan]:
    """Compile `model` for `variants`, one per input and variable. Return the program and its readable plan."""
    backend = options.host.load_backend()
    assert backend, options.host
    passes.check_skipped_names((*passes.SIMPLIFICATIONS, *backend.passes), backend.optional_algorithms)
    lowered = lower_variant(model, variants)
    graph, reasons = lowered.graph, {}
    constants = ConstantWriter(store)
    # A later plan must not delay running calls.
    threads = use_plan_threads(options.threads) if constants.is_first_plan else contextlib.nullcontext()
    with threads, prefault_packed_weights(graph, constants):
        passes.run_passes(graph, passes.SIMPLIFICATIONS)
        if options.devices is not None or any(operation.kind == "extension" for operation in graph.walk_operations()):
            from nnrt.planner.partition import partition_graph  # Most plans do not need these modules.

            devices = (options.host,) if options.devices is None else options.devices
            settings = StepSettings(options.threads, options.loop_timeout, options.cache_dir)
            reasons = partition_graph(graph, devices, options.preference, settings, options.fallback_handler)
        passes.run_passes(graph, backend.passes)

        if model.source:  # Constant folding and the passes have read some of the weights.
            model.source.release_pages()
        schedule = schedule_graph(graph, backend.create_kernel_selector(graph), options.threads, constants)
    for operation in graph.walk_operations():
        operation.detach_outputs()
    graph.operations.clear()
    relax_float_modes(schedule.actions)
    offsets, liveness = plan_memory(schedule.actions, backend)

    uses_backend = options.devices is None or any(device.load_backend() for device in options.devices)
    emitter = Emitter(offsets, backend.select_copy_kernel)
    program = emitter.emit_program(
        schedule, constants, lowered.is_input_omitted, lowered.specialized_values, lowered.updated_variables
    )
    if any(callback.create_runner for callback in program.callbacks):
        from nnrt.planner.step_transfers import add_step_tensors

        program = add_step_tensors(program, schedule)
    return program, summarize_schedule(
        schedule.actions, offsets, liveness.live_ranges, reasons, backend.name if uses_backend else None
    )


def plan_memory(actions: list[Action], backend: Backend) -> tuple[OffsetMap, Liveness]:
    """Elide the copies of `actions` that can be, and assign their temporaries to the memory space of `backend`."""
    liveness = Liveness(actions)
    offsets = plan_offsets(coalesce_buffers(actions, liveness), backend.memory_space.alignment)
    if passes.settings.verify:
        from nnrt.planner.memory.overlap_check import check_overlaps

        check_overlaps(actions, offsets)
    return offsets, liveness
