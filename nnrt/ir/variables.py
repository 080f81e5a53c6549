"""Reads and assigns variables in SSA form: control flow passes them as operands, so no operation has a side effect."""

from nnrt.errors import ModelError
from nnrt.graph import Variable
from nnrt.ir.builder import get_current_scope
from nnrt.ir.operations.creation import TensorLike, asarray
from nnrt.ir.tensor import Tensor


def read_variable(variable: Variable) -> Tensor:
    """Return the current value of `variable`. The first read adds an input to the outermost scope."""
    for scope in get_current_scope().walk_ancestors():
        if variable in scope.assigned:
            return scope.assigned[variable]
    entry_values = scope.build.variables
    if variable not in entry_values:
        entry_values[variable] = scope.add_input(variable.initial.dtype, variable.initial.shape, variable.name)
    return entry_values[variable]


def assign_variable(variable: Variable, value: TensorLike) -> None:
    """Set `variable` in the current scope to `value`, which must have the same dtype and rank."""
    value, current = asarray(value), read_variable(variable)
    if (value.dtype, value.ndim) != (current.dtype, current.ndim):
        raise ModelError(f"cannot assign {value} to the variable {current}")
    get_current_scope().assigned[variable] = value
