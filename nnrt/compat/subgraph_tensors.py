"""Exposes the tensors of a TFLite subgraph by their indices in the file, as LiteRT's `Interpreter` does."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nnrt.compat.errors import InvalidArgument
from nnrt.execution.session import make_read_only_view
from nnrt.graph import ModelGraph, Operand, Subgraph
from nnrt.runtime import Runtime

Details = dict[str, Any]


class VariableTensors:
    """Access to a runtime's variable tensors, such as the state of a fused LSTM."""

    def __init__(self, runtime: Runtime, model: ModelGraph) -> None:
        self._state = runtime._state
        self._variables = model.variables
        self._indices = {
            operand: model.variables.index(variable) for operand, variable in model.frontend_data.tensors.items()
        }
        self._views: dict[int, np.ndarray] = {}
        """Writable copies that the caller has obtained since the last `flush_writes`, by variable index."""

    def __contains__(self, operand: Operand) -> bool:
        return operand in self._indices

    def get_value(self, operand: Operand, writable: bool) -> np.ndarray:
        index = self._indices[operand]
        if index in self._views:
            return self._views[index]
        value: np.ndarray = self._state.snapshot()[index]
        return self._views.setdefault(index, value.copy()) if writable else value

    def flush_writes(self) -> None:
        """Store the writable copies in the runtime's state. As in LiteRT, they are invalid afterwards."""
        if self._views:
            values = enumerate(self._state.snapshot())
            self._state.assign(
                [make_read_only_view(self._views[i].copy()) if i in self._views else value for i, value in values]
            )
            self._views.clear()

    def reset_values(self, operands: Iterable[Operand]) -> None:
        """Restore the initial values of those of `operands` that are variable tensors."""
        indices = (self._indices[operand] for operand in operands if operand in self)
        self._views.update((index, self._variables[index].initial) for index in indices)
        self.flush_writes()


class SubgraphTensors:
    """Owns the input and output arrays of `graph`, and looks up its constants and variable tensors."""

    def __init__(self, graph: Subgraph, variables: VariableTensors) -> None:
        self.graph, self._variables = graph, variables
        self.indices = {operand: index for index, operand in enumerate(graph.operands)}
        self.inputs, self.outputs = ([self.indices[x] for x in side] for side in (graph.inputs, graph.outputs))
        self.shapes: dict[int, tuple[int, ...]] = {}
        """The shapes of the inputs that were resized."""
        self.values: dict[int, np.ndarray] = {}
        self.is_allocated = False

    def get_shape(self, index: int) -> tuple[int, ...]:
        if index in self.values:
            return self.values[index].shape
        return self.shapes.get(index, self.graph.operands[index].declared.shape)

    def resize_input(self, index: int, shape: tuple[int, ...]) -> None:
        if shape != self.get_shape(index):
            self.values.pop(index, None)
            self.shapes[index], self.is_allocated = shape, False

    def allocate_values(self) -> None:
        """Allocate the input and output arrays. As in LiteRT, this resets the subgraph's variable tensors."""
        for index in (*self.inputs, *self.outputs):
            if index not in self.values:
                self.values[index] = np.zeros(self.get_shape(index), self.graph.operands[index].dtype)
        self._variables.reset_values(self.graph.operands)
        self.is_allocated = True

    def is_uncomputed(self, index: int) -> bool:
        """Return whether the tensor is the result of an operation, and has no stored value."""
        operands = self.graph.operands
        is_stored = not 0 <= index < len(operands) or index in self.values or operands[index] in self._variables
        return not is_stored and any(operands[index] in operation.outputs for operation in self.graph.operations)

    def get_value(self, index: int, writable: bool = False) -> np.ndarray:
        """Return the tensor without a copy. With `writable`, writes to a variable tensor reach the next execution."""
        operands = self.graph.operands
        if not 0 <= index < len(operands):
            raise InvalidArgument(f"tensor index {index} is out of range: the subgraph has {len(operands)} tensors")
        if operands[index] in self._variables:
            return self._variables.get_value(operands[index], writable)
        if index in self.values:
            return _view_complex(self.values[index], operands[index])
        if index in self.inputs or index in self.outputs:
            raise InvalidArgument(f"tensor {index} is not allocated: call allocate_tensors()")
        if (value := operands[index].value) is None:
            raise InvalidArgument(
                f"tensor {index} is an intermediate tensor without a value: in subgraph 0, call get_tensor() "
                "after invoke(), with experimental_preserve_all_tensors=True"
            )
        return _view_complex(make_read_only_view(value), operands[index])

    def get_details(self, index: int) -> Details:
        operand, shape = self.graph.operands[index], self.get_shape(index)
        quantization, declared = operand.quantization, operand.declared
        scales = np.array(quantization.scale if quantization else (), np.float32, ndmin=1)
        zero_points = np.array(quantization.zero_point if quantization else (), np.int32, ndmin=1)
        return {
            "name": operand.name,
            "index": index,
            "shape": np.array(shape, np.int32),
            "shape_signature": np.array(declared.signature if -1 in declared.signature else shape, np.int32),
            "dtype": np.complex64 if operand.declared.type == "COMPLEX64" else operand.dtype.type,
            "quantization": (scales.item(), zero_points.item()) if scales.size == 1 else (0.0, 0),
            "quantization_parameters": {
                "scales": scales,
                "zero_points": zero_points,
                "quantized_dimension": (quantization and quantization.axis) or 0,
                "block_size": 0,
            },
            "sparsity_parameters": {},
        }


def _view_complex(array: np.ndarray, operand: Operand) -> np.ndarray:
    """The front end stores the bits of a complex number in an integer."""
    return array.view(np.complex64) if operand.declared.type == "COMPLEX64" else array
