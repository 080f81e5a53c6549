"""Lowers a model that was opened from the plan cache. Its file is parsed only if a call needs an uncached plan.

`frontend_data` is a function that returns the parsed model, whose variables this model's stand for by position.
"""

from collections.abc import Callable, Sequence

from nnrt.frontends import dispatch
from nnrt.graph import ModelGraph
from nnrt.ir.builder import get_current_scope
from nnrt.ir.tensor import Tensor
from nnrt.ir.variables import assign_variable, read_variable


def lower_model(model: ModelGraph[Callable[[], ModelGraph]], inputs: Sequence[Tensor | None]) -> list[Tensor]:
    parsed_model, assigned = model.frontend_data(), get_current_scope().assigned
    initial_values = list(map(read_variable, model.variables))
    assigned.update(zip(parsed_model.variables, initial_values, strict=True))
    outputs = dispatch.lower_model(parsed_model, inputs)
    for placeholder, variable, value in zip(model.variables, parsed_model.variables, initial_values, strict=True):
        if (final_value := assigned.pop(variable)) is not value:
            assign_variable(placeholder, final_value)
    return outputs
