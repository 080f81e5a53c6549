"""Graph-level NNAPI validation: each operand has one producer, the graph is acyclic, and subgraph signatures match."""

import graphlib
import heapq
from collections.abc import Mapping, Sequence

from nnrt.errors import ModelError
from nnrt.frontends.nnapi.specification.binding import validate_operation
from nnrt.frontends.nnapi.specification.enumerations import FORMAT, OperandType
from nnrt.frontends.nnapi.specification.operands import describe_operand
from nnrt.graph import Lifetime, ModelGraph, Operand, Operation

_PRODUCED_LIFETIMES = (Lifetime.TEMPORARY_VARIABLE, Lifetime.SUBGRAPH_OUTPUT)
_MODEL_INPUTS = {"IF": slice(1, 3), "WHILE": slice(0, 2)}


def sort_topologically(operands: Sequence[Operand], operations: Sequence[Operation]) -> list[Operation]:
    """Sort `operations` topologically. Among those that are ready, the one added first comes first."""
    producers: dict[Operand, int] = {}
    for index, operation in enumerate(operations):
        for output in operation.outputs:
            if output.lifetime not in _PRODUCED_LIFETIMES:
                raise ModelError(
                    f"{operation.name} writes {describe_operand(output)}, which is a {output.lifetime.name}"
                )
            if output in producers:
                first = operations[producers[output]].name
                raise ModelError(f"{describe_operand(output)} is written twice: by {first} and by {operation.name}")
            producers[output] = index
    for operand in operands:
        if operand.lifetime in _PRODUCED_LIFETIMES and operand not in producers:
            reader = next((f"; {consumer.name} reads it" for consumer in operations if operand in consumer.inputs), "")
            raise ModelError(
                f"{describe_operand(operand)} is never written, and is neither a constant nor an input{reader}"
            )

    sorter = graphlib.TopologicalSorter(
        {index: [producers[x] for x in consumer.inputs if x in producers] for index, consumer in enumerate(operations)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = [operations[index] for index in error.args[1]]
        cycle_operand = next(operand for operand in cycle[0].outputs if operand in cycle[1].inputs)
        names = " -> ".join(operation.name for operation in cycle)
        raise ModelError(f"operations form a cycle through {describe_operand(cycle_operand)}: {names}") from None
    order: list[Operation] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(operations[ready[0]])
        sorter.done(heapq.heappop(ready))
    return order


def validate_and_get_required_inputs(operation: Operation, models: Mapping[Operand, ModelGraph]) -> list[Operand]:
    """Validate `operation`, attach its subgraphs, and return the inputs that must have a value."""
    if operation.domain == FORMAT and operation.kind not in _MODEL_INPUTS:
        bound = validate_operation(operation)
        return [argument.operand for argument in bound if not argument.is_output and not argument.parameter.is_optional]
    model_indexes = range(len(operation.inputs))[_MODEL_INPUTS.get(operation.kind, slice(0))]
    for index, operand in enumerate((*operation.inputs, *operation.outputs)):
        if (operand.declared.type is OperandType.MODEL) != (index in model_indexes):
            raise ModelError(f"{describe_operand(operand)} must {'' if index in model_indexes else 'not '}be a MODEL")
    if operation.domain != FORMAT:
        return [operand for operand in operation.inputs if operand.lifetime is not Lifetime.NO_VALUE]
    if len(operation.inputs) < 3 or not operation.outputs:
        counts = f"{len(operation.inputs)} and {len(operation.outputs)}"
        raise ModelError(f"expected 3 or more inputs and 1 or more outputs, got {counts}")

    first, second = (models[operation.inputs[index]] for index in model_indexes)
    operation.subgraphs = [first.main, second.main]
    arguments = operation.inputs[model_indexes.stop :]
    required = (_check_if if operation.kind == "IF" else _check_while)(operation, arguments, first, second)
    for model in (first, second):
        required += [operand for operand, spec in zip(arguments, model.inputs, strict=True) if not spec.optional]
    for operand in required:
        if operand.lifetime is Lifetime.NO_VALUE:
            raise ModelError(f"{describe_operand(operand)} has no value, but is required")
    return required


def _check_if(
    operation: Operation, arguments: list[Operand], if_true: ModelGraph, if_false: ModelGraph
) -> list[Operand]:
    _check_condition(operation.inputs[0], "the condition")
    for name, model in (("then", if_true), ("else", if_false)):
        _check_operands_match(arguments, model.main.inputs, f"the {name} model", "input")
        _check_operands_match(operation.outputs, model.main.outputs, f"the {name} model", "output")
    return operation.inputs[:1]


def _check_while(
    operation: Operation, arguments: list[Operand], condition: ModelGraph, body: ModelGraph
) -> list[Operand]:
    _check_operands_match(arguments, condition.main.inputs, "the condition model", "input")
    _check_operands_match(arguments, body.main.inputs, "the body model", "input")
    if len(condition.outputs) != 1:
        raise ModelError(f"the condition model must have 1 output, got {len(condition.outputs)}")
    _check_condition(condition.main.outputs[0], "the condition model's output")
    output_count, carry_count = len(operation.outputs), len(body.outputs)
    if not output_count <= carry_count <= len(arguments):
        raise ModelError(f"the body model must have from {output_count} to {len(arguments)} outputs, got {carry_count}")
    _check_operands_match(operation.outputs, body.main.outputs[:output_count], "the body model", "output")
    for inputs in (arguments, body.main.inputs):
        _check_operands_match(inputs[:carry_count], body.main.outputs, "the body model", "output")
    return arguments[:carry_count]


def _check_condition(operand: Operand, description: str) -> None:
    if (operand.declared.type, operand.declared.shape) != (OperandType.TENSOR_BOOL8, (1,)):
        raise ModelError(
            f"{description}, {describe_operand(operand)}, must be TENSOR_BOOL8 of shape (1,),"
            f" got {_describe_type(operand)}"
        )


def _check_operands_match(outer: Sequence[Operand], inner: Sequence[Operand], model: str, direction: str) -> None:
    if len(outer) != len(inner):
        raise ModelError(f"{model} must have {len(outer)} {direction}s, got {len(inner)}")
    for index, (a, b) in enumerate(zip(outer, inner, strict=True)):
        shapes = a.declared.shape, b.declared.shape
        shapes_match = None in shapes or (
            len(shapes[0]) == len(shapes[1])
            and all(None in pair or pair[0] == pair[1] for pair in zip(*shapes, strict=True))
        )
        if not shapes_match or (a.declared.type, a.quantization) != (b.declared.type, b.quantization):
            raise ModelError(
                f"{describe_operand(a)} is {_describe_type(a)},"
                f" but {direction} {index} of {model} is {_describe_type(b)}"
            )


def _describe_type(operand: Operand) -> str:
    quantization = f" with {operand.quantization}" if operand.quantization else ""
    return f"{operand.declared.type.name} of shape {operand.declared.shape}{quantization}"
