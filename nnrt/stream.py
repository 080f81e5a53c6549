"""Stream: runs a model frame by frame, and keeps the state between frames in native memory."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from nnrt.errors import InputError
from nnrt.execution import arguments
from nnrt.execution.input_variants import StreamInputs
from nnrt.execution.session import Session, make_read_only_view
from nnrt.execution.variants import Variants
from nnrt.executor.state import State
from nnrt.frontends.stream_bindings import StreamBindings, StreamConnections
from nnrt.graph import ModelGraph, TensorSpec
from nnrt.graph.specs import find_spec_index
from nnrt.io.pickle_records import Reduction, encode_arrays, reduce_to_record
from nnrt.outputs import Outputs


class StreamPlans(Struct, frozen=True):
    """The plans that all streams of one runtime with equal connections share."""

    bindings: StreamBindings
    one_frame: Variants
    many_frames: Variants
    specs: list[TensorSpec]
    """The spec of each variable."""
    defaults: list[np.ndarray | None]

    @staticmethod
    def from_connections(variants: Variants, connections: StreamConnections) -> StreamPlans:
        bindings = StreamBindings(variants.model, connections)

        def create_variants(model: ModelGraph, kind: str, batched_input_count: int) -> Variants:
            entry = variants.entry and variants.entry.derive_entry((connections, kind))
            stream_inputs = _describe_inputs(bindings, batched_input_count)
            return Variants(model, variants.options, variants.store, variants.lock, entry, stream_inputs)

        model_variables = variants.model.variables
        input_indices = (*bindings.carried, *bindings.context, *bindings.fixed)
        return StreamPlans(
            bindings,
            create_variants(bindings.one_frame, "one", 0),
            create_variants(bindings.many_frames, "many", len(bindings.free_inputs)),
            [
                *(
                    TensorSpec(variable.name, variable.initial.dtype, [None] * variable.initial.ndim)
                    for variable in model_variables
                ),
                *map(bindings.get_state_spec, input_indices),
            ],
            [
                *(make_read_only_view(variable.initial) for variable in model_variables),
                *map(bindings.defaults.get, input_indices),
            ],
        )


def _describe_inputs(bindings: StreamBindings, batched_input_count: int) -> StreamInputs:
    first_index = len(bindings.free_inputs) + len(bindings.model.variables)
    input_indexes = dict(enumerate((*bindings.carried, *bindings.context, *bindings.fixed), first_index))
    shapes, fixed_indexes = {}, []
    for index, input_index in input_indexes.items():
        spec = bindings.get_state_spec(input_index)
        shapes[index] = spec.shape
        if input_index in bindings.context and spec.shape:  # It broadcasts, so it need not equal a size of that name.
            shapes[index] = tuple(size if isinstance(size, int) else None for size in spec.shape)
        if input_index in bindings.fixed and spec.dtype.name in ("int32", "int64", "bool"):
            fixed_indexes.append(index)
    return StreamInputs(shapes, tuple(fixed_indexes), batched_input_count)


class Stream(Session):
    """A model with state that persists from one frame to the next. Create one with `Runtime.stream`.

    `execute` takes one frame, and returns the outputs that are not carried. A call that fails leaves the state
    unchanged. A stream serves one thread at a time.
    """

    def __init__(
        self, runtime: Session, plans: StreamPlans, initial_values: list[np.ndarray], values: list[np.ndarray]
    ) -> None:
        self._runtime, self._plans, self._initial_values = runtime, plans, initial_values
        super().__init__(plans.one_frame, State(values))

    def execute_many(self, inputs: Any, *, out: Any = None, timeout: float | None = None) -> Outputs:
        """Run `execute` on each frame along the first axis of `inputs`, in one native call.

        The outputs gain that axis. `out` holds arrays to write them into, and `timeout` is the limit in seconds for
        the whole call, as in `execute`.
        """
        return self._many_frames_session.execute(inputs, out=out, timeout=timeout)

    @functools.cached_property
    def _many_frames_session(self) -> Session:
        return Session(self._plans.many_frames, self._state)

    @property
    def state(self) -> dict[str, np.ndarray]:
        """Copies of the carried inputs, the contexts and the model's own variables. Assign some or all to set them."""
        variables = self._plans.bindings.state
        return {variable.name: value.copy() for variable, value in zip(variables, self._state.snapshot(), strict=False)}

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._state.assign(substitute_values(self._plans, self._state.snapshot(), values, None))

    def reset(self, initial: Mapping[str, Any] | None = None, fixed: Mapping[str, Any] | None = None) -> None:
        """Restore the stream's initial state.

        `initial` replaces initial values of the state, and `fixed` replaces values of fixed inputs. Both map names to
        arrays, and also apply to later resets.
        """
        initial_values = substitute_values(self._plans, self._initial_values, initial, fixed)
        self._state.assign(initial_values)
        self._initial_values = initial_values

    def copy(self) -> Stream:
        """Return an independent stream that continues from this stream's current state."""
        return Stream(self._runtime, self._plans, self._initial_values, self._state.snapshot())

    __copy__ = copy

    def __reduce__(self) -> Reduction:
        connections = self._plans.bindings.connections
        return reduce_to_record(
            "stream",
            runtime=self._runtime,
            carry=[(str(output_name), str(input_name)) for output_name, input_name in connections.carry],
            fixed=list(map(str, connections.fixed)),
            context=[(str(name), operator.index(length)) for name, length in connections.context],
            initial_values=encode_arrays(self._initial_values),
            values=encode_arrays(self._state.snapshot()),
        )


def substitute_values(
    plans: StreamPlans, values: list[Any], state: Mapping[str, Any] | None, fixed: Mapping[str, Any] | None
) -> list[np.ndarray]:
    """Return `values`, with validated, read-only copies of the entries of `state` and `fixed` substituted."""
    values, state_count = list(values), len(plans.bindings.state)
    for replacements, offset, specs, role in (
        (state, 0, plans.specs[:state_count], "state"),
        (fixed, state_count, plans.specs[state_count:], "fixed input"),
    ):
        for name, value in (replacements or {}).items():
            index = find_spec_index(name, specs, role)
            array = np.array(arguments.convert_input(value, specs[index]))
            arguments.check_shape(array.shape, specs[index])
            array.flags.writeable = False
            values[offset + index] = array
    for spec, value in zip(plans.specs, values, strict=True):
        if value is None:
            raise InputError(
                f"input {spec.name!r} has shape {spec.shape}, which is not static: pass its value in initial="
            )
    return values
