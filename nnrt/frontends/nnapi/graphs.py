"""Lowers NNAPI graphs to core operations, including control flow and extensions, and enforces declared shapes."""

from collections.abc import Sequence

import numpy as np

from nnrt import extensions, ops
from nnrt.errors import InputError, ModelError, UnsupportedError, escape_unprintable
from nnrt.frontends.nnapi.node import LOWERINGS, Node
from nnrt.frontends.nnapi.specification.enumerations import FORMAT
from nnrt.frontends.nnapi.specification.operands import describe_operand
from nnrt.graph import ModelGraph, Operand, Operation, Subgraph, dims
from nnrt.ir.builder import make_constant, require, set_tensor_name, use_node_name
from nnrt.ir.operations.branches import build_if
from nnrt.ir.operations.loops import build_while
from nnrt.ops import Tensor

Values = Sequence[Tensor | None]


def lower_model(model: ModelGraph, inputs: Values) -> list[Tensor]:
    """Lower the main graph of `model` and return its outputs. None in `inputs` is an omitted input."""
    return _lower_graph(model.main, inputs)


def list_unsupported_operators(model: ModelGraph) -> list[str]:
    """Return the sorted names of the extensions that `model` uses and that are not registered."""
    kinds = {operation.kind for operation in model.main.walk_operations() if operation.domain != FORMAT}
    return sorted(escape_unprintable(kind) for kind in kinds if not extensions.find_extension(kind))


def _lower_graph(graph: Subgraph, inputs: Values) -> list[Tensor]:
    values = {
        operand: _apply_declared_shape(operand, x)
        for operand, x in zip(graph.inputs, inputs, strict=True)
        if x is not None
    }
    for operation in graph.operations:
        with use_node_name(operation.name, operation.kind):
            arguments = [
                values.get(operand) if operand.value is None else _import_constant(operand.value)
                for operand in operation.inputs
            ]
            for output, result in zip(operation.outputs, _lower_operation(operation, arguments), strict=True):
                values[output] = _apply_declared_shape(output, result)
                set_tensor_name(values[output], output.name)
    return [values[output].astype(output.dtype) for output in graph.outputs]


def _import_constant(value: np.ndarray) -> Tensor:
    """Create a constant. Memory-pool data may be unaligned, and any nonzero byte of a bool is true."""
    return make_constant(value.view(np.uint8) != 0 if value.dtype == bool else np.require(value, requirements="A"))


def _apply_declared_shape(operand: Operand, x: Tensor) -> Tensor:
    """Require `x` to have the shape that `operand` declares, and return it with the declared sizes made static."""
    declared = operand.declared.shape
    if declared is None or declared == x.shape:
        return x
    message = f"{describe_operand(operand)} is declared with shape {declared}, but has ({', '.join(['{}'] * x.ndim)})"
    size_matches = (dims.equal(size, actual) for size, actual in zip(declared, x.shape, strict=False) if size)
    require(dims.all_of(len(declared) == x.ndim, *size_matches), message, *x.shape)
    return ops.reshape(x, [size or actual for size, actual in zip(declared, x.shape, strict=True)])


def _lower_operation(operation: Operation, inputs: Values) -> list[Tensor]:
    if operation.domain == FORMAT and not operation.subgraphs:
        node = Node(operation, inputs)
        return node.finalize_outputs(LOWERINGS[operation.kind](node))
    inputs = [x if x is None else x.astype(operand.dtype) for operand, x in zip(operation.inputs, inputs, strict=True)]
    if operation.domain != FORMAT:
        return _lower_extension(operation, inputs)
    return (_lower_if if operation.kind == "IF" else _lower_while)(operation, inputs)


def _lower_if(operation: Operation, inputs: Values) -> list[Tensor]:
    if_true, if_false = operation.subgraphs
    (condition,), arguments = _require_inputs(operation, inputs[:1]), inputs[3:]
    return build_if(
        condition,
        lambda: _lower_graph(if_true, arguments),
        lambda: _lower_graph(if_false, arguments),
        defer_errors=True,
    )


def _lower_while(operation: Operation, inputs: Values) -> list[Tensor]:
    condition, body = operation.subgraphs
    carried, invariants = inputs[2 : 2 + len(body.outputs)], inputs[2 + len(body.outputs) :]
    final_carries = build_while(
        lambda carries: _lower_graph(condition, [*carries, *invariants])[0],
        lambda carries: _lower_graph(body, [*carries, *invariants]),
        _require_inputs(operation, carried),
        key=operation,
        defer_errors=True,
    )
    return final_carries[: len(operation.outputs)]


def _require_inputs(operation: Operation, inputs: Values) -> list[Tensor]:
    if any(x is None for x in inputs):
        raise InputError(f"{operation.name}: a required input is omitted")
    return [x for x in inputs if x is not None]


def _lower_extension(operation: Operation, inputs: Values) -> list[Tensor]:
    extension = extensions.find_extension(operation.kind)
    if extension is None:
        raise UnsupportedError(f"extension {escape_unprintable(operation.kind)} is not registered")
    results = extension.lower(inputs, {})
    declared, actual = ([str(x.dtype) for x in tensors] for tensors in (operation.outputs, results))
    if declared != actual:
        raise ModelError(
            f"the output types are declared as {declared}, but the shape rule of {extension} gives {actual}"
        )
    return results
