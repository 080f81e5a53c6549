"""Resolves and validates the `carry`, `fixed` and `context` arguments of `Runtime.stream`."""

from collections.abc import Iterable
from copy import replace
from typing import NamedTuple

import numpy as np

from nnrt.errors import InputError
from nnrt.graph import ModelGraph, Subgraph, TensorSpec, Variable
from nnrt.graph.specs import find_spec_index


class StreamConnections(NamedTuple):
    """The arguments of `Runtime.stream`, by tensor name, in hashable form."""

    carry: tuple[tuple[str, str], ...]
    fixed: tuple[str, ...]
    context: tuple[tuple[str, int], ...]


class StreamBindings:
    """A stream's variables and its one-frame and many-frame models. Tensors are identified by index in `model`."""

    def __init__(self, model: ModelGraph, connections: StreamConnections) -> None:
        self.model, self.connections = model, connections
        self.carry_pairs = [
            (find_spec_index(source, model.outputs, "output"), find_spec_index(target, model.inputs, "input"))
            for source, target in connections.carry
        ]
        fixed = [find_spec_index(name, model.inputs, "input") for name in connections.fixed]
        self._context_lengths = {
            find_spec_index(name, model.inputs, "input"): length for name, length in connections.context
        }
        self._validate_connections([*(index for _, index in self.carry_pairs), *fixed, *self._context_lengths])
        self.carried = self._create_variables(index for _, index in self.carry_pairs)
        self.fixed, self.context = self._create_variables(fixed), self._create_variables(self._context_lengths)
        self.state = [*model.variables, *self.carried.values(), *self.context.values()]
        """The variables that a user sees. The fixed inputs follow them."""
        self.defaults = {index: self._create_default(index) for index in (*self.carried, *self.context)}
        self.free_inputs = [index for index in range(len(model.inputs)) if index not in (*self.carried, *fixed)]
        self.free_outputs = [index for index in range(len(model.outputs)) if index not in dict(self.carry_pairs)]
        inputs = [self._get_frame_spec(index) for index in self.free_inputs]
        outputs = [model.outputs[index] for index in self.free_outputs]
        self.one_frame = self._create_model(inputs, outputs)
        self.many_frames = self._create_model(map(_add_frame_axis, inputs), map(_add_frame_axis, outputs))

    def _validate_connections(self, bound_indices: list[int]) -> None:
        inputs, outputs = self.model.inputs, self.model.outputs
        for index in bound_indices:
            if bound_indices.count(index) > 1:
                raise InputError(f"input {inputs[index].name!r} is named more than once in carry, fixed and context")
        for spec in (*(inputs[index] for index in bound_indices), *(outputs[index] for index, _ in self.carry_pairs)):
            if spec.encoding:
                raise InputError(f"{spec.name!r} is {spec.type_name}: a stream's state must be a plain numeric tensor")
        for source, target in ((outputs[source], inputs[target]) for source, target in self.carry_pairs):
            if (source.dtype, source.quantization) != (target.dtype, target.quantization):
                raise InputError(
                    f"output {source.name!r} cannot feed input {target.name!r}: "
                    f"expected {target.dtype} with quantization {target.quantization}, "
                    f"got {source.dtype} with quantization {source.quantization}"
                )
        for index, length in self._context_lengths.items():
            shape = inputs[index].shape
            total_length = shape[-1] if shape and isinstance(shape[-1], int) else None
            if (
                not isinstance(length, int)
                or length < 1
                or shape == ()
                or (total_length is not None and length >= total_length)
            ):
                raise InputError(f"a context of {length!r} does not fit input {inputs[index].name!r}, of shape {shape}")

    def _create_variables(self, indices: Iterable[int]) -> dict[int, Variable]:
        specs = self.model.inputs
        return {index: Variable(specs[index].name, np.zeros((), specs[index].dtype)) for index in indices}

    def _create_default(self, index: int) -> np.ndarray | None:
        """Return the representation of 0.0, or None if the shape is unknown. A context broadcasts on unknown axes."""
        spec = self.model.inputs[index]
        if spec.shape is None or (index in self.carried and not spec.is_static):
            return None
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        if index in self.context:
            shape[-1] = self._context_lengths[index]
        zeros = spec.quantize(np.zeros(shape)) if spec.quantization else np.zeros(shape, spec.dtype)
        zeros.flags.writeable = False
        return zeros

    def get_state_spec(self, index: int) -> TensorSpec:
        """Return the spec that the carried, fixed or context value of input `index` must match."""
        spec = self.model.inputs[index]
        if index not in self.context or spec.shape is None:
            return replace(spec, optional=False)
        return replace(spec, shape=(*spec.shape[:-1], self._context_lengths[index]), optional=False)

    def _get_frame_spec(self, index: int) -> TensorSpec:
        spec = self.model.inputs[index]
        if index not in self.context or not spec.shape:
            return spec
        *leading, total_length = spec.shape
        return replace(
            spec,
            shape=(*leading, total_length - self._context_lengths[index] if isinstance(total_length, int) else None),
        )

    def _create_model(self, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> ModelGraph:
        variables = [*self.state, *self.fixed.values()]
        return ModelGraph(
            Subgraph(),
            tuple(inputs),
            tuple(outputs),
            "stream",
            variables=variables,
            frontend_data=self,
            source=self.model.source,
        )


def _add_frame_axis(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=None if spec.shape is None else ("(frames)", *spec.shape))
