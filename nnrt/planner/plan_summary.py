"""Summarizes a schedule and its offsets as a Plan, with control flow flattened to jumps."""

import collections

from nnrt.backend import actions as act
from nnrt.backend.buffers import Buffer, BufferKind
from nnrt.backend.call_labels import CallLabel, label_operation
from nnrt.ir.attributes import CallbackAttributes
from nnrt.planner.memory.offsets import OffsetMap
from nnrt.planner.plan import Extent, KernelCall, Plan, Step


def summarize_schedule(
    actions: list[act.Action],
    offsets: OffsetMap,
    live_ranges: dict[Buffer, tuple[int, int]],
    reasons: dict[str, str],
    backend_name: str | None,
) -> Plan:
    """Build the Plan. If `backend_name` is None, the remaining calls are the executor's copies, and are omitted."""
    plan = Plan([], {}, {}, offsets.arena_bytes, offsets.peak_live_bytes, {}, reasons)
    _add_steps(actions, plan.steps, backend_name)
    name_counts: collections.Counter[str] = collections.Counter()
    for buffer, live_range in live_ranges.items():
        placement = offsets.placements[buffer]
        if buffer.kind is BufferKind.OUTPUT or placement.output:
            continue
        name = buffer.name or "temporary"
        name_counts[name] += 1
        name += f" #{name_counts[name]}" * (name_counts[name] > 1)
        if placement.slot is not None:
            plan.growing[name] = placement.slot
        elif isinstance(buffer.size, int):
            plan.offsets[name], plan.lifetimes[name] = Extent(placement.offset, buffer.size), live_range
    return plan


def _add_steps(actions: list[act.Action], steps: list[Step], backend_name: str | None) -> None:
    current_step: Step | None = None
    for action in actions:
        if isinstance(action, act.Branch | act.Loop):
            current_step, start = None, len(steps)
            steps.append(Step("while" if isinstance(action, act.Loop) else "if", name=action.name))
            first_block, *other_blocks = action.get_blocks()
            _add_steps(first_block, steps, backend_name)
            steps.append(goto := Step("goto", target=start))
            steps[start].target = len(steps)
            for block in other_blocks:
                _add_steps(block, steps, backend_name)
                goto.target = len(steps)
        elif isinstance(action, act.CallbackAction) and "device" in action.operation.attributes:
            current_step, attributes = None, action.operation.get_attributes(CallbackAttributes)
            steps.append(Step("execution", attributes["device"], _list_step_calls(attributes), name=action.name))
        elif backend_name and (kernel := _get_kernel_name(action)):
            if current_step is None:
                steps.append(current_step := Step("execution", backend_name))
            current_step.calls.append(KernelCall(kernel, action.name, *_get_label(action)))


def _list_step_calls(attributes: CallbackAttributes) -> list[KernelCall]:
    if "calls" in attributes:
        return list(attributes["calls"])
    return [
        KernelCall(operation.attributes.get("name", operation.kind), operation.name, *label_operation(operation))
        for operation in attributes["model"].main.operations
    ]


def _get_kernel_name(action: act.Action) -> str | None:
    if isinstance(action, act.Copy):
        return None if action.is_elided else "swap" if action.is_swap else "copy"
    return (
        action.kernel if isinstance(action, act.Call) else "python" if isinstance(action, act.CallbackAction) else None
    )


def _get_label(action: act.Action) -> CallLabel:
    if isinstance(action, act.CallbackAction):
        return label_operation(action.operation)
    assert isinstance(action, act.Call | act.Copy), action
    return action.label
