"""A NumPy interpreter for graphs of core operations. It shares nothing with the planner or the kernels."""

import numpy as np

import nnrt
from nnrt.errors import format_message
from nnrt.frontends import dispatch
from nnrt.graph import dims
from nnrt.graph.specialization import SpecializationRequired
from nnrt.ir import builder
from nnrt.ir.variables import assign_variable, read_variable


class Interpreter:
    def __init__(self):
        self.values, self.symbols = {}, {}

    def bind_values(self, operands, values):
        for operand, value in zip(operands, values, strict=True):
            self.values[operand] = value
            for symbol, index in operand.get_defined_symbols().items():
                self.symbols[symbol] = int(value.shape[index] if index < value.ndim else value.flat[index - value.ndim])
        for operand, value in zip(operands, values, strict=True):
            self.check_type(operand, value)

    def check_type(self, operand, value):
        assert (value.dtype, value.shape) == (operand.dtype, self.resolve_symbols(operand.shape)), operand

    def resolve_symbols(self, value):
        return dims.substitute(value, self.symbols)

    def read_operands(self, operands):
        return [self.values[operand] if operand.value is None else operand.value for operand in operands]

    def run(self, graph, inputs=()):
        self.bind_values(graph.inputs, inputs)
        for operation in graph.operations:
            self.bind_values(operation.outputs, self.run_operation(operation))
        return self.read_operands(graph.outputs)

    def run_operation(self, operation):
        for condition, message, values in operation.checks:
            if not self.resolve_symbols(condition):
                raise nnrt.ExecutionError(f"{operation.name}: {format_message(message, self.resolve_symbols(values))}")
        inputs = self.read_operands(operation.inputs)
        if operation.kind == "if":
            return self.run(operation.subgraphs[0 if inputs[0] else 1])
        if operation.kind == "while":
            while inputs[0]:
                inputs = self.run(operation.subgraphs[0], inputs[1:])
            return inputs[1:]
        attributes = {name: self.resolve_symbols(value) for name, value in operation.attributes.items()}
        return self.evaluate(operation, inputs, attributes)

    def evaluate(self, operation, inputs, attributes):
        return builder.evaluate_operation(
            operation.kind, inputs, attributes, [output.dtype for output in operation.outputs]
        )


def run_function(function, *arrays):
    """Trace `function`, which returns a list of tensors, and return the interpreter's outputs for `arrays`."""
    specialized_indexes = set()
    while True:
        with builder.Scope() as scope:
            inputs = [scope.add_input(array.dtype, array.shape) for array in arrays]
            arguments = [
                builder.make_constant(arrays[index]) if index in specialized_indexes else x
                for index, x in enumerate(inputs)
            ]
            try:
                scope.graph.outputs = [nnrt.ops.asarray(result) for result in function(*arguments)]
                return Interpreter().run(scope.graph, arrays)
            except SpecializationRequired as error:
                required_indexes = {index for index, x in enumerate(inputs) if x in error.inputs}
                if not required_indexes:
                    raise
                specialized_indexes |= required_indexes


def run_model(model, arrays, state=None):
    """Interpret `model` and return its outputs. `state` maps its variables to their values, and is updated."""
    state = {} if state is None else state
    present = [np.asarray(array) for array in arrays if array is not None]

    def lower_with_state(*tensors):
        remaining = iter(tensors)
        inputs = [None if array is None else next(remaining) for array in arrays]
        for variable, value in zip(model.variables, remaining, strict=True):
            builder.get_current_scope().build.variables[variable] = value
            assign_variable(variable, value)
        return [*dispatch.lower_model(model, inputs), *map(read_variable, model.variables)]

    run_operation = run_function(
        lower_with_state, *present, *(state.get(variable, variable.initial) for variable in model.variables)
    )
    state.update(zip(model.variables, run_operation[len(model.outputs) :], strict=True))
    return run_operation[: len(model.outputs)]
