"""Lowers TFLite operations to core operations.

A lowering takes a `Node` and returns its results. They are then converted to the types that the file declares:
real values are quantized, and anything else is cast.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import replace
from typing import Any

import numpy as np
from msgspec import Struct, field

from nnrt import extensions, ops
from nnrt.errors import ModelError, UnsupportedError
from nnrt.frontends.tflite import blocks
from nnrt.frontends.tflite.options import reject_unread_options
from nnrt.frontends.tflite.schema import DOMAIN
from nnrt.frontends.tflite.tensors import PACKED_RANGES
from nnrt.graph import Dim, Lifetime, ModelGraph, Operand, Operation, Quantization, Subgraph, Variable
from nnrt.ir.builder import make_constant, set_tensor_name, use_node_name
from nnrt.ir.scalars import require_static_value, to_dim, to_dims
from nnrt.ir.variables import assign_variable, read_variable
from nnrt.ops import Tensor

type Lowering = Callable[[Node], Tensor | Sequence[Tensor]]
LOWERINGS: dict[str, Lowering] = {}
"""The lowerings of builtin operators, by operator name."""
CUSTOM_LOWERINGS: dict[str, Lowering] = {}
"""The lowerings of the custom operators that need no registered extension."""

_BLOCKWISE_INPUTS = {"BATCH_MATMUL": 1, "DEQUANTIZE": 0, "EMBEDDING_LOOKUP": 1, "FULLY_CONNECTED": 1}

ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda x: x,
    1: ops.relu,
    2: lambda x: ops.clip(x, -1, 1),
    3: lambda x: ops.clip(x, 0, 6),
    4: ops.tanh,
}


def register_lowering(*kinds: str, custom: bool = False) -> Callable[[Lowering], Lowering]:
    """Return a decorator that registers a lowering for the builtin (or, with `custom`, custom) operators `kinds`."""

    def register(lowering: Lowering) -> Lowering:
        (CUSTOM_LOWERINGS if custom else LOWERINGS).update(dict.fromkeys(kinds, lowering))
        return lowering

    return register


class ModelState(Struct):
    """The variables that all the signatures of a file share."""

    tensors: dict[Operand, Variable] = field(default_factory=dict)
    resources: list[Variable] = field(default_factory=list)
    handles: dict[str, int] = field(default_factory=dict)
    """Each resource variable's index in `resources`, by name."""
    generators: dict[Operation, Variable] = field(default_factory=dict)
    """The Philox counter of each seeded random operator."""
    initializers: list[Subgraph] = field(default_factory=list)
    subgraphs: list[Subgraph] = field(default_factory=list)
    """All of the file's subgraphs, by index."""

    def list_variables(self) -> list[Variable]:
        return [*self.tensors.values(), *self.resources, *self.generators.values()]


def get_resource_name(get_option: Callable[[str], Any]) -> str:
    """Return the name of the variable that a VAR_HANDLE's options select."""
    return "/".join(filter(None, map(get_option, ("container", "shared_name"))))


class Node:
    """A TFLite operation with its lowered inputs. `node[i]` is input `i` in its storage type, not dequantized."""

    def __init__(self, operation: Operation, inputs: list[Tensor | None], state: ModelState) -> None:
        self.operation, self.state = operation, state
        self.optional_inputs = inputs
        self.read_option_names: set[str] = set()

    def __len__(self) -> int:
        return len(self.optional_inputs)

    def has_input(self, index: int) -> bool:
        return index < len(self) and self.optional_inputs[index] is not None

    def __getitem__(self, index: int) -> Tensor:
        if index >= len(self) or (tensor := self.optional_inputs[index]) is None:
            raise ModelError(f"input {index} is missing")
        return tensor

    def get_inputs(self, first_index: int = 0) -> list[Tensor]:
        return [self[index] for index in range(first_index, len(self))]

    def get_ranked_input(self, index: int, *ranks: int) -> Tensor:
        if self[index].ndim not in ranks:
            expected = " or ".join(map(str, ranks))
            raise ModelError(
                f"input {index} has the wrong rank: expected rank {expected}, got shape {self[index].shape}"
            )
        return self[index]

    def get_option(self, name: str, default: Any = 0) -> Any:
        """Return option `name` and mark it as read. As in LiteRT, options are 0 if the options table is absent."""
        self.read_option_names.add(name)
        return self.operation.attributes.get(name, default)

    def get_enum_option(self, name: str, choices: dict[int, Any]) -> Any:
        if self.get_option(name) not in choices:
            raise UnsupportedError(
                f"option {name}={self.get_option(name)} is not supported: expected one of {list(choices)}"
            )
        return choices[self.get_option(name)]

    @property
    def activation(self) -> Callable[[Tensor], Tensor]:
        return self.get_enum_option("fused_activation_function", ACTIVATIONS)

    @property
    def output(self) -> Operand:
        if not self.operation.outputs:
            raise ModelError("expected at least 1 output, got 0")
        return self.operation.outputs[0]

    def get_dims(self, index: int) -> list[Dim]:
        return to_dims(self[index])

    def get_dim(self, index: int) -> Dim:
        return to_dim(self[index])

    def get_axes(self, index: int) -> list[int]:
        """Return the values of input `index`, which determine ranks or axes and so must be known at plan time."""
        if self[index].dtype.kind not in "iu":
            raise ModelError(f"input {index}: expected an integer type, got {self[index].dtype}")
        return require_static_value(self[index], f"input {index} of {self.operation.kind}").ravel().tolist()

    def get_axis(self, index: int) -> int:
        axes = self.get_axes(index)
        if len(axes) != 1:
            raise ModelError(f"input {index}: expected 1 axis, got {len(axes)} values")
        return axes[0]

    def is_complex(self, index: int) -> bool:
        return self.has_input(index) and self.operation.inputs[index].declared.type == "COMPLEX64"

    def get_quantization(self, index: int) -> Quantization | None:
        """Return the quantization of input `index`, or None for integers wider than 16 bits, such as biases."""
        return self.operation.inputs[index].quantization if self[index].dtype.itemsize <= 2 else None

    def get_blockwise_operand(self, index: int) -> Operand | None:
        """Return the file's operand for input `index`, if it has blockwise quantization."""
        operand = self.operation.inputs[index] if self.has_input(index) else None
        return operand if operand is not None and operand.declared.blocks else None

    def dequantize_input(self, index: int, rearranged: Tensor | None = None) -> Tensor:
        """Dequantize input `index` if it is quantized. If set, `rearranged` replaces the input's values."""
        if self.is_complex(index):
            raise UnsupportedError(f"input {index} has type COMPLEX64, which this operator does not support")
        values, quantization = self[index] if rearranged is None else rearranged, self.get_quantization(index)
        if quantization and quantization.axis is not None and values.shape != self[index].shape:
            raise UnsupportedError(f"input {index}: per-axis quantization is not supported by this operator")
        return ops.dequantize(values, quantization) if quantization else values

    def dequantize_weights(self, index: int, axes: Sequence[int]) -> Tensor:
        """Transpose input `index` to `axes`, then dequantize it.

        In this order the quantized weights remain a single constant.
        """
        if (operand := self.get_blockwise_operand(index)) is not None:
            return blocks.dequantize_weights(operand, self.get_ranked_input(index, len(axes)), axes)
        values, quantization = (
            ops.permute_dims(self.get_ranked_input(index, len(axes)), axes),
            self.get_quantization(index),
        )
        if quantization is None:
            return values
        if values.dtype == np.uint8 and quantization.zero_point == 0 and self.output.dtype.kind == "f":
            values = ops.bitcast(values, np.int8)  # Old converters declared int8 dynamic-range weights as uint8.
        if quantization.axis is not None:
            quantization = replace(quantization, axis=list(axes).index(quantization.axis))
        return ops.dequantize(values, quantization)

    def requantize_input(self, index: int) -> Tensor:
        """Return input `index`, requantized to the output's scale and zero point."""
        source, target = self.get_quantization(index), self.output.quantization
        if source is None or target is None or source == target:
            return self[index]
        return _convert_to_declared_type(self.dequantize_input(index), self.output)

    def assign_state(self, index: int, value: Tensor) -> None:
        """Store `value` in input `index`, if that is a variable tensor."""
        operand = self.operation.inputs[index]
        if operand in self.state.tensors:
            assign_variable(
                self.state.tensors[operand], _convert_to_declared_type(value, operand).reshape(self[index].shape)
            )

    def call_subgraph(self, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Inline the operation's subgraph `index` on `inputs`, and return its outputs."""
        return lower_subgraph(self.operation.subgraphs[index], inputs, self.state)


def lower_model(model: ModelGraph[ModelState], inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Emit the core operations of `model` on `inputs`, and return its outputs."""
    if missing := list_unsupported_operators(model):
        raise UnsupportedError(f"the model uses unsupported operators or features: {', '.join(missing)}")
    return lower_subgraph(model.main, inputs, model.frontend_data)


def lower_subgraph(graph: Subgraph, inputs: Sequence[Tensor | None], state: ModelState) -> list[Tensor]:
    if len(inputs) != len(graph.inputs):
        raise ModelError(f"subgraph {graph.name!r}: expected {len(graph.inputs)} inputs, got {len(inputs)}")
    values = dict(zip(graph.inputs, inputs, strict=True))

    def get_value(operand: Operand) -> Any:
        if operand.lifetime is Lifetime.VARIABLE:
            return read_variable(state.tensors[operand])
        if operand not in values:
            values[operand] = None if operand.value is None else make_constant(operand.value)
        return values[operand]

    for operation in graph.operations:
        with use_node_name(f"{operation.kind} {operation.name}", operation.kind):
            results = _lower_node(Node(operation, list(map(get_value, operation.inputs)), state))
            for operand, result in zip(operation.outputs, results, strict=False):
                values[operand] = tensor = _convert_to_declared_type(result, operand)
                set_tensor_name(tensor, operand.name)
                if operand.lifetime is Lifetime.VARIABLE:
                    assign_variable(state.tensors[operand], tensor)
    return list(map(get_value, graph.outputs))


def _find_lowering(operation: Operation) -> Lowering | None:
    if operation.domain == DOMAIN:
        return LOWERINGS.get(operation.kind)
    if extension := extensions.find_extension(operation.kind):
        return lambda node: extension.lower(
            node.optional_inputs, {name: node.get_option(name) for name in operation.attributes}
        )
    return CUSTOM_LOWERINGS.get(operation.kind)


def _lower_node(node: Node) -> Sequence[Tensor]:
    lowering = _find_lowering(node.operation)
    assert lowering, "unsupported operations are rejected before any is lowered"
    results = lowering(node)
    reject_unread_options(node.operation, node.read_option_names)
    results = [results] if isinstance(results, Operand) else results
    if len(results) < len(node.operation.outputs):
        raise ModelError(f"expected at most {len(results)} outputs, got {len(node.operation.outputs)}")
    return results


def _convert_to_declared_type(value: Tensor, operand: Operand) -> Tensor:
    if operand.quantization and value.dtype.kind == "f":
        value = ops.quantize(value, operand.quantization, dtype=operand.dtype)
        if value_range := PACKED_RANGES.get(operand.declared.type):
            value = ops.clip(value, value_range[0], value_range[-1])
    return value.astype(operand.dtype)


def list_unsupported_operators(model: ModelGraph[ModelState]) -> list[str]:
    """Return the names of the operators and features of `model` that cannot be lowered."""
    missing = find_unsupported([model.main, *model.frontend_data.initializers])
    if any(spec.dtype.kind == "c" for spec in (*model.inputs, *model.outputs)):
        missing.append("complex inputs or outputs")
    return missing


def find_unsupported(roots: Iterable[Subgraph]) -> list[str]:
    missing: set[str] = set()
    for graph in {graph for root in roots for graph in root.walk_subgraphs()}:
        missing.update(operation.kind for operation in graph.operations if not _find_lowering(operation))
        used = [*graph.inputs, *graph.outputs]
        used += [operand for operation in graph.operations for operand in (*operation.inputs, *operation.outputs)]
        missing.update(
            f"blockwise quantization in input {index} of {operation.kind}"
            for operation in graph.operations
            for index, operand in enumerate(operation.inputs)
            if operand.declared and operand.declared.blocks and _BLOCKWISE_INPUTS.get(operation.kind) != index
        )
        if any(x.declared and x.declared.blocks for operation in graph.operations for x in operation.outputs):
            missing.add("blockwise quantization of a result")
        missing.update(operand.declared.unsupported for operand in used if operand.declared)
    return sorted(missing - {""})
