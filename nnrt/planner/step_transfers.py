"""Finds the inputs and outputs of a program that only native steps access, so that they can stay on their device."""

import collections
from copy import replace

from nnrt.backend.actions import Action, CallbackAction, Copy, Schedule, walk_actions
from nnrt.backend.buffers import Buffer, BufferKind, View
from nnrt.executor.program import Program, StepTensor


def add_step_tensors(program: Program, schedule: Schedule) -> Program:
    """Return `program`, which was emitted from `schedule`, with the `step_tensors` of its bindings."""
    actions = [action for action, _ in walk_actions(schedule.actions)]
    callbacks = (action for action in actions if isinstance(action, CallbackAction))
    steps: dict[Action, int] = {x: i for i, x in enumerate(callbacks) if "create_runner" in x.operation.attributes}
    readers: dict[Buffer, list[Action]] = collections.defaultdict(list)
    for action in actions:
        for buffer in dict.fromkeys(action.reads):
            readers[buffer].append(action)

    def find_input_tensors(view: View) -> tuple[StepTensor, ...]:
        if view.buffer.kind is not BufferKind.INPUT or not all(x in steps for x in readers[view.buffer]):
            return ()
        uses = [
            (StepTensor(steps[step], index), x)
            for step in readers[view.buffer]
            if isinstance(step, CallbackAction)
            for index, x in enumerate(step.inputs)
            if x.buffer is view.buffer
        ]
        return tuple(tensor for tensor, _ in uses) if all(x.is_whole for _, x in uses) else ()

    # A step in a branch may not run, and an output is always a copy of its source.
    results = {
        view.buffer: StepTensor(steps[step], index)
        for step in schedule.actions
        if isinstance(step, CallbackAction) and step in steps
        for index, view in enumerate(step.outputs)
    }
    sources = {
        copy.target.buffer: results[copy.source.buffer]
        for copy in schedule.actions
        if isinstance(copy, Copy) and copy.source.buffer in results and copy.source.is_dense
        if copy.source.offset == 0 and readers[copy.source.buffer] == [copy]
    }
    outputs = [
        (sources[x.buffer],) if x.buffer in sources and not x.buffer.is_variable else () for x in schedule.outputs
    ]
    inputs = map(find_input_tensors, schedule.inputs)
    return replace(
        program,
        inputs=tuple(binding and replace(binding, step_tensors=next(inputs)) for binding in program.inputs),
        outputs=tuple(replace(x, step_tensors=tensors) for x, tensors in zip(program.outputs, outputs, strict=True)),
    )
